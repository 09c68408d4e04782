"""Parses the CSV or JSON Lines file that reports the cost or usage of pending attempts."""

import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from payonce.cli.reconcile import ReconcileError
from payonce.cli.reconcile.spreadsheet import (
    NumberParser,
    normalize_title,
    read_sheet,
)
from payonce.formats import API_FORMATS
from payonce.formats.usage import TokenUsage
from payonce.ledger.records import COUNTERS, AttemptRecord, ReconciliationRecord
from payonce.pipeline.repricing import resolve_attempt_price
from payonce.pricing.cost import calculate_cost
from payonce.pricing.price import ModelPrice, parse_revision
from payonce.pricing.prices import PriceResolver
from payonce.utils.money import to_nanos, to_usd

COUNT_COLUMNS = (
    *COUNTERS,
    *("cache_write_1h_tokens", "reasoning_tokens", "audio_input_tokens", "audio_output_tokens"),
    *("image_output_tokens", "search_units", "web_searches"),
)
_ALIASES = {
    "cost": "cost_usd",
    "prompt_tokens": "input_tokens",
    "completion_tokens": "output_tokens",
    "cached_tokens": "cache_read_tokens",
}
_COLUMN_NAMES = {
    column_name.replace("_", ""): _ALIASES.get(column_name, column_name)
    for column_name in (
        "attempt_id",
        "cost_usd",
        "service_tier",
        "source",
        *COUNT_COLUMNS,
        *_ALIASES,
    )
}
_decode = json.JSONDecoder(parse_float=str, parse_int=str, object_pairs_hook=tuple).decode

# A line number, and the line's cells or a parse error message.
InputRow = tuple[int, dict[str, str] | str]


_MAX_SOURCE_LENGTH = 200
_MAX_ATTEMPT_USD = 100_000
_PRICE_REMEDIATION = "give cost_usd, or put its price in the file that PAYONCE_POLICY_FILE names"


class ReportedCost(NamedTuple):
    """The cost or usage in one input row. Methods raise ValueError if the row is invalid."""

    cost: int | None
    usage: TokenUsage
    source: str

    @classmethod
    def from_row(cls, row: dict[str, str], parser: NumberParser) -> Self | None:
        """Return None if `row` has neither a cost nor token counts."""
        numbers: dict[str, Any] = {}
        for name, cell in row.items():
            try:
                if name == "cost_usd":
                    numbers[name] = _parse_cost(cell, parser)
                elif name in COUNT_COLUMNS:
                    numbers[name] = parser.parse_count(cell)
            except ValueError as error:
                raise ValueError(f"{name} {cell[:40]!r} {error}") from None
        if not numbers:
            return None
        cost = numbers.pop("cost_usd", None)
        usage = TokenUsage(**numbers, service_tier=row.get("service_tier", "").strip() or None)
        cached = (usage.cache_read_tokens or 0) + (usage.cache_write_tokens or 0)
        if usage.input_tokens is not None and cached > usage.input_tokens:
            raise ValueError("input_tokens must include cache reads and writes")
        return cls(cost, usage, row.get("source", "file").strip()[:_MAX_SOURCE_LENGTH])

    def matches_attempt(self, closed: AttemptRecord) -> bool:
        """Without a cost, compare token counts, since prices may have changed after settlement."""
        if self.cost is None:
            counts = ((name, getattr(self.usage, name)) for name in COUNTERS)
            same = all(count in (None, getattr(closed, name)) for name, count in counts)
            return same and closed.settlement_state == "settled"
        return self.cost == to_nanos(closed.cost_usd or 0)

    def build_record(self, attempt: AttemptRecord, prices: PriceResolver) -> ReconciliationRecord:
        cost = self.cost
        revision = None
        if cost is None:
            cost, revision = self._calculate_cost(attempt, prices)
        return ReconciliationRecord(
            attempt_id=attempt.attempt_id,
            settlement_state="settled",
            source=self.source,
            cost_usd=to_usd(cost),
            pricing_revision=revision,
            **{name: getattr(self.usage, name) for name in COUNTERS},
        )

    def _calculate_cost(self, attempt: AttemptRecord, prices: PriceResolver) -> tuple[int, str]:
        model = attempt.model_id or ""
        price = resolve_attempt_price(attempt, prices)
        if not price.has_input:
            raise ValueError(f"the model {model!r} has no price; {_PRICE_REMEDIATION}")
        if description := describe_unavailable_price(attempt, price):
            raise ValueError(f"{model!r} ran {description}; {_PRICE_REMEDIATION}")
        api_format = API_FORMATS.get(attempt.endpoint_family or "")
        usage = self.usage
        if api_format and api_format.service == "batch":
            if (usage.input_tokens or 0) >= price.long_context:
                raise ValueError(
                    f"the rates of {model!r} depend on each request's length, which a batch's "
                    "total does not show; give cost_usd"
                )
            usage = replace(usage, service_tier=usage.service_tier or "batch")
        cost = calculate_cost(
            usage,
            price,
            prices,
            billed_output=api_format is None or api_format.bills_output,
            at=datetime.fromisoformat(attempt.time).timestamp(),
        )
        if cost is None:
            raise ValueError(
                f"this usage does not price {model!r}; give input_tokens and output_tokens "
                "(search_units for rerank), or cost_usd"
            )
        return cost, price.revision


def describe_unavailable_price(attempt: AttemptRecord, price: ModelPrice) -> str | None:
    """Return None unless `attempt` ran at rates that `price` neither includes nor overrides."""
    source, has_markup, _ = parse_revision(attempt.pricing_revision)
    if source == "deployment" and not price.has_policy_rates:
        return "at the deployment's own price"
    if price.is_operator_defined:
        return None
    if source == "policy":
        return "at the policy's own price"
    return "with LiteLLM's discount or margin" if has_markup else None


class CostFile(NamedTuple):
    rows: list[InputRow]
    numbers: NumberParser


def read_cost_file(text: str) -> CostFile:
    rows, delimiter = (list(_iter_json_rows(text)), "") if is_json(text) else _read_csv_rows(text)
    cells = (
        cell
        for _, row in rows
        if isinstance(row, dict)
        for name, cell in row.items()
        if name == "cost_usd" or name in COUNT_COLUMNS
    )
    return CostFile(rows, NumberParser(cells, delimiter))


def _parse_cost(cell: str, parser: NumberParser) -> int:
    amount = parser.parse_dollars(cell)
    # A settlement is final, so the other rows are not enough to read `1,250` as thousands.
    if amount >= 1000 and re.fullmatch(r"\D*\d+[.,]\d{3}\D*", cell):
        raise ValueError("is ambiguous: write it without a thousands separator")
    if not 0 <= amount <= _MAX_ATTEMPT_USD:
        raise ValueError(f"is not an amount from 0 to {_MAX_ATTEMPT_USD} US dollars")
    return to_nanos(amount)


def is_json(text: str) -> bool:
    return bool(re.match(r"\s*(\{|\[\s*[{\]])", text))


def _iter_json_rows(text: str) -> Iterator[InputRow]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            pairs = _decode(line)
        except (ValueError, RecursionError):
            pairs = None
        if not isinstance(pairs, tuple):
            yield number, "expected one complete JSON object on each line"
            continue
        names = _resolve_columns(tuple(key for key, _ in pairs))
        yield (
            number,
            _select_known_cells(names, ("" if value is None else str(value) for _, value in pairs)),
        )


def _read_csv_rows(text: str) -> tuple[list[InputRow], str]:
    """Return the rows and the delimiter."""
    sheet = read_sheet(text, lambda titles: "attemptid" in titles)
    if sheet is None:
        raise ReconcileError(
            "found no header with attempt_id and a cost or usage column; the file must be CSV or "
            "JSON Lines in UTF-8, and `payonce reconcile --csv` prints one to fill in"
        )
    names = _resolve_columns(tuple(sheet.titles))
    rows: list[InputRow] = [
        (number, cells if isinstance(cells, str) else _select_known_cells(names, cells))
        for number, cells in sheet.rows
    ]
    return rows, sheet.delimiter


@lru_cache(maxsize=256)
def _resolve_columns(titles: tuple[str, ...]) -> list[str | None]:
    """Map titles to column names. An unknown title is None, or an error if it resembles a count."""
    names = [_COLUMN_NAMES.get(normalize_title(title)) for title in titles]
    for title, name in zip(titles, names, strict=True):
        if name and names.count(name) > 1:
            raise ReconcileError(f"{name} is given twice")
        if not name and normalize_title(title) != "totaltokens":
            for suggestion in get_close_matches(
                normalize_title(title), _COLUMN_NAMES, n=1, cutoff=0.75
            ):
                if _COLUMN_NAMES[suggestion] in COUNT_COLUMNS:
                    raise ReconcileError(
                        f"unknown column {title!r}; did you mean {_COLUMN_NAMES[suggestion]}?"
                    )
    return names


def _select_known_cells(names: list[str | None], cells: Iterable[str]) -> dict[str, str]:
    return {name: cell for name, cell in zip(names, cells, strict=False) if name and cell.strip()}
