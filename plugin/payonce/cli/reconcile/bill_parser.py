"""Parses the rows of a bill into charges by day and model."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from typing import NamedTuple, TypeVar

from payonce.cli.reconcile import ReconcileError, raise_for_errors
from payonce.cli.reconcile.bill_file import BillFile, read_bill_file
from payonce.cli.reconcile.bill_layouts import BillLayout
from payonce.cli.reconcile.spreadsheet import DateParser, NumberParser

T = TypeVar("T")

_ONE_DAY = timedelta(days=1)
# Daylight saving makes a day this much shorter or longer.
_CLOCK_CHANGE = timedelta(hours=1)
_MAX_DAY = _ONE_DAY + _CLOCK_CHANGE
_TOTAL_LABEL = re.compile(
    r"\b((sub)?total[es]?|summe|gesamt\w*|all models|(amount|balance) due)\b|^(all|sum)$", re.I
)
# Beside a model's name, only a whole cell is a label.
_TOTAL_CELL = re.compile(r"(grand |sub-?)?total:?", re.I)
# All but the model in `batch api | gpt-5, cached input` or `gpt-image-1 image, output`.
_LINE_ITEM_DETAILS = re.compile(r"^.*\| ?|( (text|image|audio|video))?,.*")


class BillCharge(NamedTuple):
    start: datetime
    # None if the bill does not give the end of the charge's period.
    end: datetime | None
    provider: str | None
    model: str
    usd: Decimal
    input_tokens: int
    output_tokens: int


class ProviderBill(NamedTuple):
    layout: BillLayout
    charges: list[BillCharge]
    # The start of each of the bill's days in order, then the end of the last.
    day_starts: dict[date, datetime]
    # What was read and what was skipped, for the user.
    notes: list[str]


def read_bill(text: str, columns: Mapping[str, str], zone: tzinfo) -> ProviderBill:
    """`zone` applies to the times that have no offset."""
    file, layout = read_bill_file(text, columns)
    layout = layout._replace(
        models=tuple(name for name in layout.models if name in file.titles),
        inputs=tuple(name for name in layout.inputs if name in file.titles),
        output=layout.output if layout.output in file.titles else "",
    )
    parser = _ChargeParser(file, layout, zone)
    charges, labels, errors, totals = {}, {}, [], []
    for location, row in file.rows.items():
        try:
            if isinstance(row, str):
                raise ValueError(row)
            if parser.is_undated_total(row):
                totals.append(location)
            elif not parser.is_comment(row):
                charges[location] = parser.parse_charge(row)
                label = next(filter(_TOTAL_CELL.fullmatch, row.values()), charges[location].model)
                labels[location] = label or " ".join(row.values())
        except ValueError as error:
            errors.append(f"{location}: {error}")
    if not errors:
        # In a provider's export, a charge with no model is a tool's, not a total.
        is_export = bool(layout.provider or layout.provider_column)
        dated_totals, errors = _find_dated_totals(charges, labels, is_export=is_export)
        totals += dated_totals
        for location in dated_totals:
            del charges[location]
    raise_for_errors(errors, "the bill cannot be read:")
    if not charges:
        raise ReconcileError("the bill has no rows")

    day_starts = _find_day_starts(list(charges.values()), zone)
    first, *_, end = day_starts
    names = (layout.day, *layout.models[:1], layout.cost, *layout.inputs, layout.output)
    titles = ", ".join(file.titles[name] for name in names if name)
    notes = [f"Read {titles} from the bill, {first} to {end - _ONE_DAY}."]
    if totals:
        notes.append(f"Skipped as totals: {', '.join(totals[:20])}.")
    if any(each.end and each.end - each.start > _MAX_DAY for each in charges.values()):
        notes.append("A charge for several days is shown on its first day; compare the totals.")
    if file.has_more:
        notes.append("Warning: the bill's last page says has_more. Fetch the rest and append it.")
    return ProviderBill(layout, list(charges.values()), day_starts, notes)


def normalize_provider_name(name: str) -> str:
    # LiteLLM calls OpenAI's older endpoint `text-completion-openai`.
    return name.lower().removeprefix("text-completion-")


class _ChargeParser:
    def __init__(self, file: BillFile, layout: BillLayout, zone: tzinfo) -> None:
        self._titles = file.titles
        self._layout = layout
        self._zone = UTC if layout.day.endswith("utc") else zone
        self._number_columns = (layout.cost, *layout.inputs, layout.output)
        # In an unknown layout, the end of a row's period may be inclusive or exclusive.
        self._unread_end = "" if layout.end else layout.day.replace("start", "end")
        rows = [row for row in file.rows.values() if isinstance(row, dict)]
        self._numbers = NumberParser(
            (row[name] for row in rows for name in self._number_columns if name in row),
            file.delimiter,
        )
        self._dates = DateParser(
            row[name]
            for row in rows
            for name in (layout.day, layout.end, self._unread_end)
            if name in row
        )

    def is_undated_total(self, row: dict[str, str]) -> bool:
        day = row.get(self._layout.day)
        return bool(_TOTAL_LABEL.search(day or " ".join(row.values())))

    def is_comment(self, row: dict[str, str]) -> bool:
        if any(name in row for name in self._number_columns):
            return False
        # A dated row without a cost is an error or an idle day.
        return not row.get(self._layout.day, "")[:1].isdigit() and len(row) < 2

    def parse_charge(self, row: dict[str, str]) -> BillCharge:
        layout = self._layout
        currency = row.get(layout.currency, "USD")
        if currency.upper() not in ("USD", "$", "US$"):
            raise ValueError(f"is in {currency[:20]!r}; the ledger is in US dollars, so convert it")
        usd = Decimal(0)
        if layout.cost in row:
            usd = self._parse_cell(row, layout.cost, self._numbers.parse_dollars)
        # A provider's export leaves idle days blank. In other files, a blank may be missing data.
        elif layout.provider is None:
            raise ValueError(f"{self._titles[layout.cost]} is blank; write 0 if nothing was billed")
        start = self._parse_time(row, layout.day)
        if self._unread_end in row and self._parse_time(row, self._unread_end) - start > _MAX_DAY:
            raise ValueError(
                f"covers several days, up to its {self._titles[self._unread_end]}; "
                "export the bill by day"
            )
        return BillCharge(
            start,
            self._parse_time(row, layout.end) if layout.end in row else None,
            layout.provider or normalize_provider_name(row.get(layout.provider_column, "")) or None,
            self._parse_model(row),
            usd / 100 if layout.is_in_cents else usd,
            sum(self._parse_count(row, name) for name in layout.inputs),
            self._parse_count(row, layout.output),
        )

    def _parse_model(self, row: dict[str, str]) -> str:
        name = next((name for name in self._layout.models if name in row), None)
        if name is None:
            return ""
        return _LINE_ITEM_DETAILS.sub("", row[name]) if name == "lineitem" else row[name]

    def _parse_time(self, row: dict[str, str], name: str) -> datetime:
        parsed = self._parse_cell(row, name, self._dates.parse_time)
        return parsed if parsed.tzinfo else parsed.replace(tzinfo=self._zone)

    def _parse_count(self, row: dict[str, str], name: str) -> int:
        return self._parse_cell(row, name, self._numbers.parse_count) if name in row else 0

    def _parse_cell(self, row: dict[str, str], name: str, parse: Callable[[str], T]) -> T:
        cell = row.get(name, "")
        try:
            return parse(cell)
        except ValueError as error:
            raise ValueError(f"{self._titles[name]} {cell[:40]!r} {error}") from None


def _find_dated_totals(
    charges: Mapping[str, BillCharge], labels: Mapping[str, str], *, is_export: bool
) -> tuple[list[str], list[str]]:
    """Return the rows that total a day or the bill, and an error for each uncertain one."""
    has_models = not is_export and any(charge.model for charge in charges.values())
    is_label = _TOTAL_CELL.fullmatch if is_export else _TOTAL_LABEL.search
    labelled = {location for location, label in labels.items() if is_label(label)}
    candidates = [
        location
        for location, charge in charges.items()
        if location in labelled or (has_models and not charge.model and charge.usd)
    ]
    items: dict[datetime | None, list[Decimal]] = defaultdict(list)
    for location in charges.keys() - candidates:
        items[charges[location].start].append(charges[location].usd)
        items[None].append(charges[location].usd)
    sums = {start: sum(amounts) for start, amounts in items.items()}
    totals, errors = [], []
    for location in candidates:
        charge = charges[location]
        # Each row may have been rounded to a cent.
        tolerance = Decimal("0.005") if location in labelled else 0
        is_sum = any(
            abs(charge.usd - sums[start]) <= tolerance * len(items[start])
            for start in (charge.start, None)
            if start in sums
        )
        if location in labelled and is_sum:
            totals.append(location)
        elif is_sum or (location in labelled and sums):
            errors.append(f"{location}: may be a total; remove it, or give it a model's name")
    return totals, errors


def _find_day_starts(charges: list[BillCharge], zone: tzinfo) -> dict[date, datetime]:
    """Use the bill's own days if each of its rows covers whole days, else the days of `zone`."""
    periods = dict.fromkeys((charge.start, charge.end) for charge in charges)
    if not all(
        end - start >= _ONE_DAY - _CLOCK_CHANGE if end else start.time() == time()
        for start, end in periods
    ):
        last = max(end - timedelta.resolution if end else start for start, end in periods)
        periods = dict.fromkeys(
            (datetime.combine(instant.astimezone(zone).date(), time(), zone), None)
            for instant in (min(start for start, _ in periods), last)
        )
    known: dict[date, datetime] = {}
    for start, _ in periods:
        if known.setdefault(day := _get_day(start, zone), start) != start:
            raise ReconcileError(
                f"the bill's day {day} starts at both {known[day].isoformat()} and "
                f"{start.isoformat()}; give a bill for each time zone"
            )
    for start, end in sorted(periods, key=lambda period: period[1] is None):
        end = end or start + _ONE_DAY
        known.setdefault(_get_day(end, zone), end)
    day, end_day = min(known), max(known)
    day_starts = {day: known[day]}
    while day < end_day:
        day_starts[day + _ONE_DAY] = known.get(day + _ONE_DAY) or day_starts[day] + _ONE_DAY
        day += _ONE_DAY
    return day_starts


def _get_day(start: datetime, zone: tzinfo) -> date:
    """Return the date of the local midnight `start`, which may be given in another zone."""
    for local in (start, start.astimezone(zone)):
        if local.time() == time():
            return local.date()
    # This covers the offsets from -10:00 to +13:00.
    return (start.astimezone(UTC) + timedelta(hours=13)).date()
