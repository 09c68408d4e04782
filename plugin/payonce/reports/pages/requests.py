"""Renders a list of requests, and one request's explanation, as text, CSV or JSON."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import IO, Any

import msgspec

from payonce.ledger.records import COUNTERS
from payonce.reports.explanation import AttemptDetail, RequestExplanation
from payonce.reports.names import CALLER_LEVELS, format_name
from payonce.reports.pages.content import PageTable
from payonce.reports.pages.csv_output import render_csv, write_csv
from payonce.reports.requests import RequestList, RequestRow
from payonce.utils.formatting import format_count, format_dollars, format_quantity, sanitize_text
from payonce.utils.identifiers import LEVELS

_ROW_COLUMNS = [name for name in RequestRow.__struct_fields__ if name != "ids"]
_CSV_HEADER = [*_ROW_COLUMNS, *(f"{level}_id" for level in LEVELS)]
# The table has one column for the caller: the first of these levels that the request has.
_LEVELS_BY_PRECEDENCE = ("team", "user", "key", "tenant")


def render_requests_csv(requests: RequestList) -> str:
    return render_csv(_CSV_HEADER, map(_iter_csv_cells, requests.rows))


def write_requests_csv(output: IO[str], rows: Iterable[RequestRow]) -> None:
    write_csv(output, _CSV_HEADER, map(_iter_csv_cells, rows))


def _iter_csv_cells(row: RequestRow) -> Iterator[object]:
    """An empty cell means unknown. Tags are separated by commas."""
    for name in _ROW_COLUMNS:
        yield ",".join(row.tags) if name == "tags" else getattr(row, name)
    yield from map(row.ids.get, LEVELS)


def build_requests_json(requests: RequestList) -> dict[str, Any]:
    document: dict[str, Any] = msgspec.to_builtins(requests)
    del document["stats"]
    return document


def build_requests_table(requests: RequestList) -> PageTable:
    rows = requests.rows
    title = format_count(requests.request_count, "request")
    if len(rows) < requests.request_count:
        title = f"The {len(rows):,} most expensive of {title}"
    footnotes = ["`payonce explain REQUEST_ID` shows one request."]
    if any(row.is_split for row in rows):
        footnotes.insert(0, "* Crosses a bound of the period. Only its attempts inside count.")
    return PageTable(
        title=title,
        header=("Request", "Time", "Caller", "Model", "Outcome", "Input", "Output", "Cost"),
        rows=[
            (
                sanitize_text(row.request_id),
                _format_second(row.time),
                sanitize_text(
                    next(filter(None, (getattr(row, name) for name in _LEVELS_BY_PRECEDENCE)), None)
                ),
                sanitize_text(row.model),
                row.outcome or "unknown",
                format_quantity(row.input_tokens),
                format_quantity(row.output_tokens),
                format_request_cost(row) + "*" * row.is_split,
            )
            for row in rows
        ],
        name_column_count=5,
        footnote=" ".join(footnotes),
    )


def format_request_cost(row: RequestRow) -> str:
    """Return the settled, pending and unknown parts, such as `$0.01 + $0.20 pending`."""
    parts = []
    if Decimal(row.cost_usd or 0):
        parts.append(format_dollars(row.cost_usd) + " estimated" * bool(row.estimated_attempts))
    if row.pending_attempts and row.pending_usd:
        parts.append(f"{format_dollars(row.pending_usd)} pending")
    if row.unpriced_attempts:
        parts.append("unknown")
    return " + ".join(parts) or format_dollars("0")


def render_explanation(explanation: RequestExplanation) -> str:
    row = explanation.request
    fields = {
        "Request": row.request_id,
        "Call id": explanation.host_request_id,
        "Time": row.time,
        **{
            level.replace("_", " ").capitalize(): format_name(
                getattr(row, level), row.ids.get(level)
            )
            for level in CALLER_LEVELS
        },
        "Tags": ", ".join(row.tags),
        "Model": row.model,
        "Endpoint": explanation.endpoint_family,
        "Response": _format_response(row.status, None, explanation.latency_ms),
        "Cost": format_request_cost(row),
        "Saved": explanation.saved_usd and format_dollars(explanation.saved_usd),
        "Paid for by": explanation.source_request_id,
    }
    lines = [*_format_fields(fields, ""), "", explanation.summary]
    for number, attempt in enumerate(explanation.attempts, 1):
        heading = f"Attempt {number}: {sanitize_text(attempt.model)}"
        if attempt.provider:
            heading += f" at {sanitize_text(attempt.provider)}"
        if attempt.is_fallback:
            heading += ", a fallback"
        lines += ["", heading, *_format_fields(_get_attempt_fields(attempt), "  ")]
        if attempt.refusal:
            lines.append(f"  {attempt.refusal}")
    return "\n".join(lines)


def _get_attempt_fields(attempt: AttemptDetail) -> dict[str, str | None]:
    fields: dict[str, str | None] = {"Id": attempt.attempt_id, "Time": attempt.time}
    if attempt.state == "refused":
        return fields
    tokens = [
        f"{count:,} {name.removesuffix('_tokens').replace('_', ' ')}"
        for name in COUNTERS
        if (count := getattr(attempt, name)) is not None
    ]
    cost = attempt.cost_text
    if attempt.provider_cost_usd != attempt.cost_usd:
        cost += f", or {format_dollars(attempt.provider_cost_usd)} before the markup"
    return fields | {
        "Response": _format_response(attempt.status, attempt.error_class, attempt.latency_ms),
        "Tokens": ", ".join(tokens) or "not reported",
        "Cost": cost,
        "Reconciled": attempt.reconciled_by and f"by {attempt.reconciled_by}",
        "Prefix": attempt.prefix_change and f"changed at {attempt.prefix_change}",
        "Clamped": (attempt.output_limit and f"to {attempt.output_limit:,} output tokens") or None,
    }


def _format_fields(fields: dict[str, str | None], indent: str) -> list[str]:
    return [
        f"{indent}{label:<12} {sanitize_text(value, 500)}"
        for label, value in fields.items()
        if value
    ]


def _format_response(status: int | None, error_class: str | None, latency_ms: float | None) -> str:
    parts = [str(status or "no status"), error_class]
    if latency_ms is not None:
        parts.append(f"{latency_ms:,.0f} ms")
    return ", ".join(filter(None, parts))


def _format_second(time: str) -> str:
    return sanitize_text(time[:19].replace("T", " "))
