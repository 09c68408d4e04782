"""The actions of `payonce reconcile`: list, settle, release, reprice and rebuild."""

from collections.abc import Iterator
from contextlib import contextmanager

import click
from rich.console import Console

from payonce.cli._common import handle_errors, print_warning
from payonce.cli._runtime import open_runtime
from payonce.cli.reconcile import ReconcileError, output
from payonce.cli.reconcile.command import ReconcileOptions
from payonce.cli.reconcile.cost_file import read_cost_file
from payonce.cli.reconcile.ledgers import AttemptFilter, LedgerSet, find_attempts
from payonce.cli.reconcile.plan import ReconcilePlan, apply_plan, plan_closing, plan_settlement
from payonce.cli.reconcile.rebuild import preview_rebuild, rebuild_totals
from payonce.cli.reconcile.reprice import apply_repricing, describe_repricing, plan_repricing
from payonce.cli.reconcile.spreadsheet import unescape_cell
from payonce.config.directory import SECRET_FILE
from payonce.config.settings import Settings
from payonce.ledger.digests import KeyedDigests
from payonce.ledger.reader import LedgerError, list_ledger_files
from payonce.reports.selection import parse_bound
from payonce.runtime.runtime import Runtime
from payonce.runtime.secret import list_secrets
from payonce.utils.money import to_usd


def run_action(options: ReconcileOptions) -> None:
    with handle_errors(ReconcileError, LedgerError, OSError):
        settings = Settings()
        _check_sources(settings, options)
        if options.bill is not None:
            # Only a bill needs DuckDB, which is slow to import.
            from payonce.cli.reconcile.bill import check_bill

            check_bill(_read_input(options.bill), settings, options)
            return
        with _open_ledgers(settings, options) as (runtime, ledgers):
            if options.rebuild:
                _rebuild_budgets(runtime, ledgers, options)
            elif options.reprice:
                _reprice_attempts(runtime, ledgers, options)
            elif options.release or options.settle:
                _close_attempts(runtime, ledgers, options)
            elif options.arguments:
                _settle_from_file(runtime, ledgers, options)
            else:
                _list_pending(runtime, ledgers, options)


def _check_sources(settings: Settings, options: ReconcileOptions) -> None:
    for path in options.ledgers:
        files = list_ledger_files([path])
        # Reject pipes, because a rebuild reads each source twice.
        if not files or not files[0].is_file():
            raise ReconcileError(f"no ledger files in {path}")
    if options.ledgers:
        return
    needs_complete_ledger = (
        options.bill or options.reprice or (options.rebuild and not options.force)
    )
    if settings.ledger == "stdout":
        message = "the ledger goes to standard output: give the collected log with --ledger"
        if needs_complete_ledger:
            raise ReconcileError(message)
        print_warning(f"{message}.")
    is_local = settings.ledger in ("files", "stdout")
    if is_local and not settings.dir.is_dir() and (needs_complete_ledger or not settings.redis_url):
        raise ReconcileError(f"no ledger at {settings.dir}: set PAYONCE_DIR, or give --ledger")


@contextmanager
def _open_ledgers(
    settings: Settings, options: ReconcileOptions
) -> Iterator[tuple[Runtime, LedgerSet]]:
    with open_runtime(settings) as runtime:
        ledgers = LedgerSet(runtime.settings, options.ledgers)
        try:
            yield runtime, ledgers
        finally:
            if ledgers.scan_stats.locations:
                where = ", ".join(ledgers.scan_stats.locations)
                print_warning(f"skipped truncated or malformed ledger lines: {where}")


def _read_input(file: str) -> str:
    with click.open_file(file, encoding="utf-8-sig", errors="replace") as stream:
        text: str = stream.read()
    return text


def _build_filter(runtime: Runtime, options: ReconcileOptions) -> AttemptFilter:
    tenant_digests = None
    if options.tenant is not None:
        paths = [path.resolve() for path in (runtime.settings.dir, *options.ledgers)]
        candidates = (location for path in paths for location in (path, *path.parents[:2]))
        data_directories = (
            location for location in candidates if (location / SECRET_FILE).is_file()
        )
        secrets = [runtime.digests.secret, *list_secrets(runtime.settings.secret, data_directories)]
        name = options.tenant.strip()
        tenant_digests = frozenset(
            digest for secret in secrets for digest in KeyedDigests(secret).get_tenant_digests(name)
        )
    try:
        return AttemptFilter(
            ids=frozenset(unescape_cell(name).lower() for name in options.arguments),
            since=options.since and parse_bound(options.since, timezone=runtime.settings.timezone),
            before=options.before
            and parse_bound(options.before, timezone=runtime.settings.timezone),
            model=options.model and options.model.strip(),
            cause=options.cause and "_".join(options.cause.lower().split()),
            tenant_digests=tenant_digests,
        )
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _list_pending(runtime: Runtime, ledgers: LedgerSet, options: ReconcileOptions) -> None:
    attempt_filter = _build_filter(runtime, options)
    attempts = find_attempts(ledgers, runtime.store.budget).by_id.values()
    pending = [item for item in attempts if item.settlement_state == "pending"]
    pending = sorted(filter(attempt_filter.matches, pending), key=lambda attempt: attempt.time)
    if options.json:
        click.echo(output.format_pending_json(pending))
    elif options.csv:
        click.echo(output.format_csv_template(pending), nl=False)
    elif pending:
        Console().print(output.build_pending_table(pending))
        click.echo(f"\n{output.summarize_pending(pending)}.")
        click.echo("For a file to fill in: payonce reconcile --csv")
    else:
        click.echo("No pending attempts.")


def _settle_from_file(runtime: Runtime, ledgers: LedgerSet, options: ReconcileOptions) -> None:
    file = read_cost_file(_read_input(options.arguments[0]))
    with ledgers.acquire_lock():
        _execute_plan(runtime, ledgers, plan_settlement(runtime, ledgers, file), options)


def _close_attempts(runtime: Runtime, ledgers: LedgerSet, options: ReconcileOptions) -> None:
    attempt_filter = _build_filter(runtime, options)
    with ledgers.acquire_lock():
        plan = plan_closing(runtime, ledgers, attempt_filter, at_exposure=options.settle)
        if options.dry_run and plan.changes:
            Console().print(output.build_pending_table([attempt for attempt, _ in plan.changes]))
        _execute_plan(runtime, ledgers, plan, options)


def _execute_plan(
    runtime: Runtime, ledgers: LedgerSet, plan: ReconcilePlan, options: ReconcileOptions
) -> None:
    result = None
    if not options.dry_run:
        result = apply_plan(runtime, ledgers, plan)
    click.echo("\n".join(output.describe_result(plan, result, is_release=options.release)))


def _reprice_attempts(runtime: Runtime, ledgers: LedgerSet, options: ReconcileOptions) -> None:
    attempt_filter = _build_filter(runtime, options)
    with ledgers.acquire_lock():
        plan = plan_repricing(runtime, ledgers, attempt_filter)
        if not options.dry_run:
            apply_repricing(runtime.store.budget, ledgers, runtime.audit, plan)
    click.echo("\n".join(describe_repricing(plan, dry_run=options.dry_run)))


def _rebuild_budgets(runtime: Runtime, ledgers: LedgerSet, options: ReconcileOptions) -> None:
    with ledgers.acquire_lock():
        period, totals, warnings = preview_rebuild(runtime, ledgers)
        if warnings and not options.force:
            raise ReconcileError(
                f"{'; '.join(warnings)}. Spend that is missing could be spent again: add every "
                "machine's ledger with --ledger, or accept that with --force."
            )
        verb = "Would rebuild"
        if not options.dry_run:
            if runtime.durability is not None:
                # Imports redis, which is an optional dependency.
                from payonce.cli.reconcile.restore import restore_backups

                rule_count, name_count = restore_backups(
                    runtime.durability, runtime.settings, ledgers.extra_paths
                )
                click.echo(f"Admin API rules in force: {rule_count}. Names restored: {name_count}.")
            totals = rebuild_totals(runtime, ledgers, period)
            verb = "Rebuilt"
    click.echo(
        f"{verb} the budgets. For {period}: "
        f"${to_usd(totals.spent)} spent and ${to_usd(totals.pending)} pending."
    )
    if runtime.settings.redis_url and not ledgers.extra_paths and ledgers.database is None:
        click.echo("That is this machine's ledger alone. If others share the Redis, add --ledger.")
