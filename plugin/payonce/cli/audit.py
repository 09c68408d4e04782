"""`payonce audit`."""

from collections.abc import Sequence
from pathlib import Path

import click

from payonce.cli._common import create_console, handle_errors, print_json, print_warning
from payonce.cli._options import since_option, until_option, validate_time_range


@click.command()
@click.argument(
    "directories", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@since_option
@until_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def audit(
    directories: Sequence[Path], since: str | None, until: str | None, as_csv: bool, as_json: bool
) -> None:
    """List changes to budgets, config and cache.

    Run it with the service's PAYONCE_ settings. DIRECTORIES are copies of other machines'
    PAYONCE_DIR, which a ledger in PostgreSQL makes unnecessary.
    """
    from payonce.audit.stores import AuditFile
    from payonce.cli._runtime import load_service_settings, open_runtime
    from payonce.ledger.reader import LedgerError
    from payonce.reports import audit_listing
    from payonce.reports.pages.terminal import print_table
    from payonce.utils.concurrency import run_sync
    from payonce.utils.errors import StoreError

    validate_time_range(since, until)
    if as_csv and as_json:
        raise click.UsageError("give either --csv or --json")
    with handle_errors(LedgerError, OSError), open_runtime(load_service_settings()) as runtime:
        files = [AuditFile(directory) for directory in (runtime.settings.dir, *directories)]
        for file in files[1:]:
            if not file.path.is_file():
                raise click.ClickException(f"no audit log at {file.path}")
        # Files first, since a worker deletes its file after it has sent the records.
        records = [record for file in files for record in file.read_records()]
        if runtime.audit.table is not None:
            records = runtime.audit.table.read_records() + records
        try:
            stored_names = run_sync(runtime.store.names.get_all())
        except StoreError as error:
            stored_names = {}
            print_warning(f"the names cannot be read ({error}), so digests are shown instead.")
    for file in files:
        for line_number in file.malformed_lines:
            print_warning(f"skipped the malformed line {file.path}:{line_number}")
    names = audit_listing.index_names(
        stored_names, runtime.budgets.rules.current.all, runtime.policy, runtime.digests
    )
    rows = audit_listing.list_changes(records, names, since, until)
    if as_json:
        print_json({"changes": rows})
    elif as_csv:
        click.echo(audit_listing.render_changes_csv(rows).encode(errors="replace"), nl=False)
    elif rows:
        print_table(audit_listing.build_changes_table(rows), create_console())
    else:
        click.echo("No changes.")
