"""`payonce reconcile --bill`: compares a provider's bill with the ledger, by day and model."""

import csv
import io
import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from payonce.cli._common import print_warning
from payonce.cli.reconcile.bill_layouts import parse_columns
from payonce.cli.reconcile.bill_parser import ProviderBill, normalize_provider_name, read_bill
from payonce.cli.reconcile.command import ReconcileOptions
from payonce.cli.reconcile.spreadsheet import escape_cell
from payonce.config.settings import Settings
from payonce.reports.billing import ExpectedCharge, query_expected_charges
from payonce.reports.ledger import open_files, open_ledger
from payonce.reports.pages.shared_text import describe_estimates
from payonce.reports.saving import to_optional_usd
from payonce.reports.selection import RecordFilter
from payonce.utils.formatting import format_count, sanitize_text
from payonce.utils.money import NANO, to_usd

_SNAPSHOT_SUFFIX = re.compile(r"[-@](20[0-9]{2}-?[0-9]{2}-?[0-9]{2}|latest)$")


_TITLES = {
    "billed_usd": "Billed $",
    "ledger_usd": "Ledger $",
    "difference_usd": "Difference $",
    "pending_usd": "Pending $",
    "billed_input_tokens": "Billed in",
    "ledger_input_tokens": "Ledger in",
    "billed_output_tokens": "Billed out",
    "ledger_output_tokens": "Ledger out",
}


@dataclass
class ComparisonRow:
    """The billed and recorded amounts of one day and model."""

    day: str
    model: str
    billed_usd: Decimal = Decimal(0)
    billed_input_tokens: int = 0
    billed_output_tokens: int = 0
    spends: list[ExpectedCharge] = field(default_factory=list)

    @property
    def billed_nanos(self) -> int:
        # Round after summing, since a bill's rows are more precise than a nanodollar.
        return round(self.billed_usd * NANO)

    def sum_ledger_field(self, field_name: str) -> int | None:
        values = [getattr(spend, field_name) for spend in self.spends]
        known = [value for value in values if value is not None]
        if self.spends and not known:
            return None
        return sum(known)


class BillComparison(NamedTuple):
    rows: list[ComparisonRow]
    total: ComparisonRow
    # The providers whose spend on those days is excluded.
    other_providers: list[str]


def check_bill(text: str, settings: Settings, options: ReconcileOptions) -> None:
    bill = read_bill(text, *_parse_bill_options(options))
    since, *_, until = map(_format_utc, bill.day_starts.values())
    if not options.ledgers:
        ledger_context = open_ledger(settings)
    elif settings.ledger not in ("files", "stdout"):
        raise click.UsageError("with a ledger in PostgreSQL, --ledger does not go with --bill")
    elif settings.dir.is_dir():
        ledger_context = open_files([settings.dir, *options.ledgers])
    else:
        ledger_context = open_files(options.ledgers)
    with ledger_context as ledger:
        spends = query_expected_charges(ledger, RecordFilter(since, until))
    comparison = compare_bill(bill, spends, options.provider and options.provider.strip().lower())

    if options.json:
        click.echo(_format_json(bill, comparison))
    elif options.csv:
        click.echo(_format_csv(bill, comparison), nl=False)
    else:
        # A fixed width, because a narrow terminal would truncate the amounts.
        Console(width=250).print(_build_table(bill, comparison))
    click.echo("\n".join(_list_warnings(bill, comparison)), err=True)
    if ledger.stats.locations:
        where = ", ".join(ledger.stats.locations)
        print_warning(f"skipped truncated or malformed ledger lines: {where}")


def _parse_bill_options(options: ReconcileOptions) -> tuple[dict[str, str], tzinfo]:
    try:
        columns = parse_columns(options.columns) if options.columns else {}
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--columns") from None
    try:
        return columns, ZoneInfo(options.timezone.strip()) if options.timezone else UTC
    except (KeyError, ValueError, OSError):
        message = f"{options.timezone!r} is not an IANA time zone, such as Europe/Paris"
        raise click.BadParameter(message, param_hint="--timezone") from None


def compare_bill(
    bill: ProviderBill, spends: Sequence[ExpectedCharge], provider: str | None
) -> BillComparison:
    """Match charges to ledger spend by day and model, or by day if the bill has no models."""
    providers = _select_providers(bill, spends, provider)
    charges = [each for each in bill.charges if each.usd or each.input_tokens or each.output_tokens]
    if provider and any(charge.provider == provider for charge in bill.charges):
        charges = [charge for charge in charges if charge.provider == provider]
    by_model = any(charge.model for charge in charges) or not charges
    billed_models = {_normalize_model(charge.model) for charge in charges}
    days = list(map(str, bill.day_starts))
    day_starts = list(map(_format_utc, bill.day_starts.values()))[:-1]
    rows: dict[tuple[str, str], ComparisonRow] = {}
    total = ComparisonRow("total", "")
    other_providers = set()

    def get_row(start: str, model: str) -> ComparisonRow:
        day = days[max(bisect_right(day_starts, start) - 1, 0)]
        if not by_model:
            model = ""
        return rows.setdefault((day, _normalize_model(model)), ComparisonRow(day, model))

    for spend in spends:
        model = spend.model or ""
        if (
            not providers
            or _get_provider(spend) in providers
            or (spend.provider is None and _normalize_model(model) in billed_models)
        ):
            get_row(spend.start, model).spends.append(spend)
            total.spends.append(spend)
        else:
            other_providers.add(spend.provider or "unknown")
    for charge in charges:
        for row in (get_row(_format_utc(charge.start), charge.model), total):
            row.billed_usd += charge.usd
            row.billed_input_tokens += charge.input_tokens
            row.billed_output_tokens += charge.output_tokens
    return BillComparison([rows[key] for key in sorted(rows)], total, sorted(other_providers))


def _select_providers(
    bill: ProviderBill, spends: Sequence[ExpectedCharge], provider: str | None
) -> set[str]:
    """Return the providers whose attempts the bill covers. An empty set means all."""
    if provider := provider or bill.layout.provider:
        return {provider}
    billed = {charge.provider or "" for charge in bill.charges}
    # A cloud's FOCUS export says `Microsoft` or `AWS`, which are not the ledger's names.
    return billed if billed <= set(map(_get_provider, spends)) else set()


def _get_provider(spend: ExpectedCharge) -> str:
    return normalize_provider_name(spend.provider or "unknown")


def _format_utc(instant: datetime) -> str:
    return f"{instant.astimezone(UTC):%Y-%m-%dT%H:%M}"


@cache
def _normalize_model(name: str) -> str:
    """Return the same key for a model id, its dated snapshots and its display name."""
    name = _SNAPSHOT_SUFFIX.sub("", name.strip().lower().rpartition("/")[2])
    parts = re.findall(r"[^\W_]+", name)
    if parts[:1] == ["claude"]:
        # `claude-3-5-haiku` is shown as `Claude Haiku 3.5`, and `claude-opus-4-0` has no `.0`.
        parts = sorted((word for word in parts if word != "0"), key=str.isdigit)
    return "-".join(parts)


def _format_json(bill: ProviderBill, comparison: BillComparison) -> str:
    rows = [
        {"day": row.day, "model": row.model or None, **_get_row_values(bill, row)}
        for row in comparison.rows
    ]
    return json.dumps({"rows": rows, "total": _get_row_values(bill, comparison.total)})


def _format_csv(bill: ProviderBill, comparison: BillComparison) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(["day", "model", *_get_row_values(bill, comparison.total)])
    for row in comparison.rows:
        writer.writerow(
            [
                row.day,
                escape_cell(sanitize_text(row.model, 200)),
                *_get_row_values(bill, row).values(),
            ]
        )
    return buffer.getvalue()


def _build_table(bill: ProviderBill, comparison: BillComparison) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    is_utc = all(_format_utc(start).endswith("T00:00") for start in bill.day_starts.values())
    table.add_column("Day (UTC)" if is_utc else "Day", no_wrap=True)
    table.add_column("Model", no_wrap=True)
    for name in _get_row_values(bill, comparison.total):
        table.add_column(_TITLES[name], justify="right", no_wrap=True)
    for row in (*comparison.rows, comparison.total):
        cells = [_format_value(field_name) for field_name in _get_row_values(bill, row).values()]
        model = ""
        if row.model:
            model = sanitize_text(row.model, 40)
        table.add_row(*map(Text, (row.day, model, *cells)))
    return table


def _list_warnings(bill: ProviderBill, comparison: BillComparison) -> Iterator[str]:
    yield from bill.notes
    day, start = next(iter(bill.day_starts.items()))
    if not _format_utc(start).endswith("T00:00"):
        yield f"Days are the bill's own: {day} starts at {_format_utc(start)} UTC."
    yield from describe_estimates(to_usd(comparison.total.sum_ledger_field("estimated") or 0))
    if comparison.other_providers:
        others = ", ".join(map(sanitize_text, comparison.other_providers))
        yield f"Left out what the ledger has from {others}; --provider chooses another."
    unpriced = sum(spend.unpriced_attempts for spend in comparison.total.spends)
    if bill.layout.cost and unpriced:
        yield f"The ledger has {format_count(unpriced, 'attempt')} with no price; see --reprice."


def _get_row_values(bill: ProviderBill, row: ComparisonRow) -> dict[str, str | int | None]:
    """Return only the columns for which the bill has data."""
    values: dict[str, str | int | None] = {}
    if bill.layout.cost:
        cost = row.sum_ledger_field("cost")
        difference = None
        if cost is not None:
            difference = row.billed_nanos - cost
        values["billed_usd"] = to_optional_usd(row.billed_nanos)
        values["ledger_usd"] = to_optional_usd(cost)
        values["difference_usd"] = to_optional_usd(difference)
        values["pending_usd"] = to_optional_usd(row.sum_ledger_field("pending"))
    if bill.layout.inputs:
        values["billed_input_tokens"] = row.billed_input_tokens
        values["ledger_input_tokens"] = row.sum_ledger_field("input_tokens")
    if bill.layout.output:
        values["billed_output_tokens"] = row.billed_output_tokens
        values["ledger_output_tokens"] = row.sum_ledger_field("output_tokens")
    return values


def _format_value(field_name: str | int | None) -> str:
    if field_name is None:
        return "unknown"
    if isinstance(field_name, int):
        return f"{field_name:,}"
    return f"{Decimal(field_name):,.6f}"
