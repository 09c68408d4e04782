"""`payonce report`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from payonce.cli._common import handle_errors, pause_garbage_collection, print_json
from payonce.cli._options import STDIO_PATH, resolve_period, selection_options, sources_argument
from payonce.utils.errors import suggest_name
from payonce.utils.money import to_nanos

if TYPE_CHECKING:
    from payonce.reports.pages.content import PageContent
    from payonce.reports.spend import SpendBreakdown
    from payonce.reports.summary import FullReport


def _parse_groups(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[str]:
    if not values:
        return []
    from payonce.reports.spend import GROUPS

    normalized = ",".join(values).lower().replace("-", "_").split(",")
    names = [name.strip() for name in normalized if name.strip()]
    for name in names or [""]:
        if name not in GROUPS:
            hint = suggest_name(name, list(GROUPS)) or "."
            raise click.BadParameter(f"cannot group by {name!r}{hint} Use: {', '.join(GROUPS)}")
    return list(dict.fromkeys(names))


def _parse_amount(ctx: click.Context, param: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    digits = value.strip().removeprefix("$")
    if not re.fullmatch(r"[0-9]{1,15}(\.[0-9]*)?|\.[0-9]+", digits):
        raise click.BadParameter(f"{value!r} is not an amount of dollars, such as 8 or 12.50")
    return to_nanos(digits)


def _validate_html_path(
    ctx: click.Context, param: click.Parameter, value: Path | None
) -> Path | None:
    # In `--html ledger.jsonl` the user may mean a source, which must not be overwritten.
    if value and value.is_file() and value.suffix not in (".html", ".htm"):
        raise click.BadParameter(f"{value} exists and is not an .html file; not overwriting it")
    return value


@click.command()
@sources_argument
@click.option(
    "--by",
    metavar="GROUPS",
    multiple=True,
    callback=_parse_groups,
    help="Who spent what, by any of: tenant, key, user, team, org, end_user, session, tag, "
    "model, provider, day, hour. Separate several with commas.",
)
@selection_options
@click.option(
    "--operating-cost",
    metavar="USD",
    callback=_parse_amount,
    help="What serving the cache cohort cost apart from the models, cache included.",
)
@click.option(
    "--baseline-operating-cost",
    metavar="USD",
    callback=_parse_amount,
    help="The same for the baseline cohort.",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV; by tenant unless --by is given.")
@click.option("--focus", is_flag=True, help="Print the settled spend as FinOps FOCUS 1.2 CSV.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--html",
    "html_path",
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    callback=_validate_html_path,
    help="Write one self-contained page to FILE, or print it.",
)
@pause_garbage_collection()
def report(
    sources: Sequence[Path],
    by: list[str],
    month: tuple[str, str] | None,
    since: str | None,
    until: str | None,
    secret_dirs: Sequence[Path],
    operating_cost: int | None,
    baseline_operating_cost: int | None,
    as_csv: bool,
    focus: bool,
    as_json: bool,
    html_path: Path | None,
    **filters: str | None,
) -> None:
    """Show what was spent, by whom, and what the cache saved.

    SOURCES are PAYONCE_DIRs, ledger directories or ledger files (plain or gzip), or - for
    standard input. The default is the database in $PAYONCE_LEDGER, else $PAYONCE_DIR, or
    .payonce. Times are in $PAYONCE_TIMEZONE, or UTC.

    \b
    Examples:
      payonce report --since 7d
      payonce report --by team,model --month 2027-01 --csv
    """
    from payonce.cli._ledger_input import open_selection
    from payonce.ledger.reader import LedgerError
    from payonce.reports.focus import export_focus
    from payonce.reports.name_lookup import UnknownNameError
    from payonce.reports.saving import OperatingCosts
    from payonce.reports.spend import query_spend
    from payonce.reports.summary import build_report

    period = resolve_period(month, since, until)
    if as_csv and as_json:
        raise click.UsageError("give either --csv or --json")
    if (as_csv or as_json) and html_path == STDIO_PATH:
        raise click.UsageError("with --json or --csv, --html needs a file to write to")
    if as_csv and not by:
        by = ["tenant"]
    operating_costs = OperatingCosts(operating_cost, baseline_operating_cost)
    if focus and (by or as_json or html_path or operating_costs != OperatingCosts()):
        raise click.UsageError("--focus does not go with --by, another format or operating costs")
    if by and operating_costs != OperatingCosts():
        raise click.UsageError("operating costs cannot be grouped: omit --by and --csv")

    with handle_errors(LedgerError, UnknownNameError, OSError):
        with open_selection(sources, secret_dirs, period, filters, by) as opened:
            ledger, selection, names = opened
            if focus:
                export = export_focus(ledger, selection, names)
            elif by:
                breakdown = query_spend(ledger, selection, by, names)
            else:
                summary = build_report(ledger, selection, operating_costs, names)
        # Print after the ledger is closed, so that a pager holds no transaction open.
        if focus:
            click.echo(export.csv.encode(errors="replace"), nl=False)
            for warning in export.warnings:
                click.echo(f"Note: {warning}", err=True)
        elif by:
            _print_chargeback(breakdown, html_path, as_json=as_json, as_csv=as_csv)
        else:
            _print_report(summary, html_path, as_json=as_json)


def _print_report(report: "FullReport", html_path: Path | None, *, as_json: bool) -> None:
    import msgspec

    from payonce.reports.pages.full_report import build_report_content
    from payonce.reports.pages.terminal import print_terminal

    if html_path:
        _write_html(build_report_content(report), report, html_path)
    if as_json:
        print_json(msgspec.to_builtins(report))
    elif not html_path:
        print_terminal(build_report_content(report))


def _print_chargeback(
    breakdown: "SpendBreakdown", html_path: Path | None, *, as_json: bool, as_csv: bool
) -> None:
    from payonce.reports.pages import chargeback
    from payonce.reports.pages.terminal import print_terminal

    if html_path:
        _write_html(chargeback.build_chargeback_content(breakdown), None, html_path)
    if as_json:
        print_json(chargeback.build_chargeback_json(breakdown))
    elif as_csv:
        click.echo(chargeback.render_chargeback_csv(breakdown).encode(errors="replace"), nl=False)
        for warning in chargeback.list_warnings(breakdown):
            click.echo(f"Note: {warning}", err=True)
    elif not html_path:
        print_terminal(chargeback.build_chargeback_content(breakdown))


def _write_html(content: "PageContent", report: "FullReport | None", path: Path) -> None:
    from payonce.reports.pages.html import render_html

    page = render_html(content, report).encode()
    if path == STDIO_PATH:
        click.echo(page, nl=False)
    else:
        path.write_bytes(page)
        click.echo(f"Wrote {path}", err=True)
