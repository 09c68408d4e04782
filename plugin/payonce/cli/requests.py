"""`payonce requests`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from payonce.cli._common import (
    create_console,
    handle_errors,
    pause_garbage_collection,
    print_json,
    print_warning,
)
from payonce.cli._options import resolve_period, selection_options, sources_argument

_DEFAULT_TABLE_ROWS = 20
_BUFFER_SIZE = 1 << 20


@click.command()
@sources_argument
@selection_options
@click.option(
    "--limit",
    metavar="COUNT",
    type=click.IntRange(min=1),
    help=f"The number of requests. The default is {_DEFAULT_TABLE_ROWS}, or all in CSV and JSON.",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@pause_garbage_collection()
def requests(
    sources: Sequence[Path],
    month: tuple[str, str] | None,
    since: str | None,
    until: str | None,
    secret_dirs: Sequence[Path],
    limit: int | None,
    as_csv: bool,
    as_json: bool,
    **filters: str | None,
) -> None:
    """List requests, most expensive first.

    SOURCES and the filters are those of `payonce report`.

    \b
    Examples:
      payonce requests --since 14:00 --until 15:00
      payonce requests --team search --outcome refused --since 7d --csv
    """
    from payonce.cli._ledger_input import open_selection
    from payonce.ledger.reader import LedgerError
    from payonce.reports.name_lookup import UnknownNameError
    from payonce.reports.pages import requests as pages
    from payonce.reports.pages import shared_text, terminal
    from payonce.reports.requests import list_requests, query_requests

    period = resolve_period(month, since, until)
    if as_csv and as_json:
        raise click.UsageError("give either --csv or --json")
    if not (limit or as_csv or as_json):
        limit = _DEFAULT_TABLE_ROWS
    with (
        handle_errors(LedgerError, UnknownNameError, OSError),
        # CSV is printed after the ledger is closed, so that a pager holds no transaction open.
        tempfile.SpooledTemporaryFile(
            _BUFFER_SIZE, "w+", encoding="utf-8", errors="replace", newline=""
        ) as csv_file,
    ):
        with open_selection(sources, secret_dirs, period, filters, is_lookup=True) as opened:
            ledger, selection, names = opened
            if as_csv:
                _, rows = query_requests(ledger, selection, names, limit)
                pages.write_requests_csv(csv_file, rows)
            else:
                request_list = list_requests(ledger, selection, names, limit)
        for warning in shared_text.describe_skipped_lines(ledger.stats):
            print_warning(warning)
        if as_csv:
            csv_file.seek(0)
            while text := csv_file.read(_BUFFER_SIZE):
                click.echo(text.encode(), nl=False)
            return
    if as_json:
        print_json(pages.build_requests_json(request_list))
    elif request_list.rows:
        terminal.print_table(pages.build_requests_table(request_list), create_console())
    else:
        click.echo(" · ".join(["No requests", *shared_text.describe_filters(selection)]))
