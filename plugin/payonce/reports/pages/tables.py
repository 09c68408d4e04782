"""Builds the tables of the full report and the chargeback."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import TypeVar

from payonce.reports.names import format_name
from payonce.reports.observed import ObserveModeSummary
from payonce.reports.pages.content import PageTable
from payonce.reports.spend import SpendRow
from payonce.reports.summary import FullReport, ModelTraffic, TrafficSummary
from payonce.utils.formatting import format_dollars, format_percent, format_quantity, sanitize_text

_Row = TypeVar("_Row")

_MAX_ROWS = 12


def build_table(
    title: str,
    header: Sequence[str],
    rows: Sequence[_Row],
    format_row: Callable[[_Row], Sequence[str]],
    *,
    name_column_count: int = 1,
    get_bar: Callable[[_Row], float] | None = None,
    footnote: str = "",
) -> PageTable:
    displayed = rows[:_MAX_ROWS]
    if len(rows) > len(displayed):
        footnote = (
            f"And {len(rows) - len(displayed):,} more: --json has them all. {footnote}".strip()
        )
    bars = []
    if get_bar:
        bars = [get_bar(row) for row in displayed]
    return PageTable(
        title=title,
        header=header,
        rows=[format_row(row) for row in displayed],
        name_column_count=name_column_count,
        bars=bars,
        footnote=footnote,
    )


def format_cells(*values: str | int) -> Sequence[str]:
    return [_format_cell(value) for value in values]


def _format_cell(value: str | int) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return value


def format_lower_bound(usd: str | None, excluded_count: int, missing: str) -> str:
    if usd is None or (excluded_count and not Decimal(usd)):
        return missing
    if excluded_count:
        return f"≥ {format_dollars(usd)}"
    return format_dollars(usd)


_SPEND_HEADER = ("Requests", "Hits", "Input", "Output", "Cost", "Pending", "Saved")


def build_spend_table(
    title: str, by: Sequence[str], rows: Sequence[SpendRow], total: SpendRow
) -> PageTable:
    """Build a table with all of `rows` and a total."""
    lines = [
        (*map(sanitize_text, map(format_name, row.group, row.ids)), *_format_spend_cells(row))
        for row in rows
    ]
    return PageTable(
        title=title,
        header=(*map(_format_title, by), *_SPEND_HEADER),
        rows=lines,
        total=("Total", *[""] * (len(by) - 1), *_format_spend_cells(total)),
        name_column_count=len(by),
        bars=list(map(_create_bar_scale(rows), rows)),
        footnote="Input and output are tokens. Saved is what the reused responses first cost.",
    )


def _format_spend_cells(row: SpendRow) -> Sequence[str]:
    return format_cells(
        row.requests,
        row.hits,
        format_quantity(row.input_tokens),
        format_quantity(row.output_tokens),
        format_lower_bound(_round_to_cents(row.cost_usd), row.unpriced_attempts, "no price"),
        format_dollars(_round_to_cents(row.pending_usd), "no price"),
        format_lower_bound(_round_to_cents(row.saved_usd), row.uncounted_reuses, "unknown"),
    )


def _round_to_cents(usd: str | None) -> str | None:
    """Round for column alignment. An amount below $0.10 is unchanged."""
    if usd is None or Decimal(usd) < Decimal("0.1"):
        return usd
    return f"{Decimal(usd):.2f}"


def _create_bar_scale(rows: Sequence[SpendRow]) -> Callable[[SpendRow], float]:
    max_cost = max((float(row.cost_usd or 0) for row in rows), default=0) or 1
    return lambda row: float(row.cost_usd or 0) / max_cost


def _format_title(group: str) -> str:
    return group.replace("_", " ").capitalize()


def _build_spender_table(report: FullReport) -> PageTable:
    rows = report.spenders
    if all(row.group == (None,) for row in rows):
        rows = []
    return build_table(
        "Who spent most",
        (_format_title(report.spenders_by), *_SPEND_HEADER),
        rows,
        lambda row: (sanitize_text(row.group[0]), *_format_spend_cells(row)),
        get_bar=_create_bar_scale(rows),
        footnote="Saved is what the reused responses first cost. For other groupings, give --by.",
    )


_NOT_CACHED = {
    "bypass": "bypassed",
    "miss": "not stored",
    "partial": "not stored",
    "refused": "refused",
}


def build_saving_table(report: FullReport) -> PageTable:
    saving = report.saving
    model = [saving.model_cost_without_cache_usd, saving.model_cost_with_cache_usd]
    operating = [saving.operating_cost_without_cache_usd, saving.operating_cost_with_cache_usd]
    totals = [Decimal(a) + Decimal(b or 0) for a, b in zip(model, operating, strict=True)]
    footnote = f"The baseline cohort is scaled to the cache cohort's {saving.requests:,} requests."
    if saving.method == "modelled":
        footnote = (
            f"Hits avoided {format_dollars(saving.avoided_by_hits_usd)} and joins "
            f"{format_dollars(saving.avoided_by_joins_usd)}."
        )
        if report.total.inputs_reused:
            footnote += (
                f" Partial hits avoided {format_dollars(saving.avoided_by_partial_hits_usd)}."
            )
    return PageTable(
        title="How the saving adds up",
        header=("", "Without cache (estimate)", "With cache"),
        rows=[
            ("Model cost", *map(format_dollars, model)),
            ("Operating cost", *(format_dollars(cost, "not stated") for cost in operating)),
            ("Total", *map(format_dollars, totals)),
        ],
        footnote=footnote,
    )


def build_detail_tables(report: FullReport) -> list[PageTable]:
    """Return the non-empty tables."""
    tables = [
        _build_spender_table(report),
        _build_traffic_table(report),
        _build_model_table(report),
        _build_not_cached_table(report),
        _build_entry_table(report),
        _build_prompt_cache_table(report),
        _build_prefix_change_table(report),
        _build_prefix_table(report),
    ]
    if report.observed:
        tables.insert(0, _build_refusal_table(report.observed))
    return [table for table in tables if table.rows]


_TRAFFIC: dict[str, Callable[[TrafficSummary], str | int]] = {
    "Requests": lambda traffic: traffic.requests,
    "Accepted deliveries": lambda traffic: traffic.accepted,
    "Hits": lambda traffic: traffic.outcomes["hit"],
    "Joins": lambda traffic: traffic.outcomes["joined"],
    "Partial hits": lambda traffic: traffic.outcomes.get("partial", 0),
    "Embedding inputs reused": lambda traffic: traffic.inputs_reused,
    "Misses": lambda traffic: traffic.outcomes["miss"],
    "Bypassed": lambda traffic: traffic.outcomes["bypass"],
    "Refused": lambda traffic: traffic.outcomes["refused"],
    "Hit rate": lambda traffic: format_percent(traffic.hit_rate),
    "Attempts dispatched": lambda traffic: traffic.dispatched_attempts,
    "Retries and fallbacks": lambda traffic: traffic.retries_and_fallbacks,
    "Attempts refused": lambda traffic: traffic.refused_attempts,
    "Attempts with no price": lambda traffic: traffic.unpriced_attempts,
    "Attempt rate": lambda traffic: _format_attempt_rate(traffic.attempt_rate),
    "Settled cost": lambda traffic: format_lower_bound(
        traffic.settled_cost_usd, traffic.unpriced_attempts, "no price"
    ),
    "Pending exposure": lambda traffic: _format_pending(traffic, traffic.pending_exposure_usd),
    "Pending at worst": lambda traffic: _format_pending(traffic, traffic.pending_worst_case_usd),
    "Operating cost": lambda traffic: format_dollars(traffic.operating_cost_usd, "not stated"),
    "Cost per accepted delivery": lambda traffic: _format_unit_cost(traffic),
}


def _build_refusal_table(observed: ObserveModeSummary) -> PageTable:
    return build_table(
        "What would have been refused",
        ("Reason", "Requests", "Attempts", "They cost"),
        observed.would_refuse,
        lambda row: format_cells(
            sanitize_text(row.reason),
            row.requests,
            row.attempts,
            format_dollars(row.cost_usd, "unknown"),
        ),
    )


def _build_traffic_table(report: FullReport) -> PageTable:
    columns = {"All traffic": report.total}
    columns |= {f"{name.capitalize()} cohort": cohort for name, cohort in report.cohorts.items()}
    cells = dict(_TRAFFIC)
    if "partial" not in report.total.outcomes:
        del cells["Partial hits"]
    if not report.total.inputs_reused:
        del cells["Embedding inputs reused"]
    return PageTable(
        title="Traffic and cost",
        header=("", *columns),
        rows=[format_cells(label, *map(cell, columns.values())) for label, cell in cells.items()],
        footnote="Hit rate = hits / requests looked up. Attempt rate = attempts / requests.",
    )


def _format_attempt_rate(rate: float | None) -> str:
    if rate is None:
        return "undefined"
    return f"{rate:.3f}"


def _format_unit_cost(traffic: TrafficSummary) -> str:
    if not traffic.accepted:
        return "undefined"
    return format_lower_bound(
        traffic.cost_per_accepted_delivery_usd, traffic.unpriced_attempts, "no price"
    )


def _format_pending(traffic: TrafficSummary, usd: str) -> str:
    if traffic.pending_attempts and traffic.unpriced_attempts and not Decimal(usd):
        return "no price"
    return format_dollars(usd)


def _build_model_table(report: FullReport) -> PageTable:
    def format_row(row: ModelTraffic) -> Sequence[str]:
        traffic = row.traffic
        return format_cells(
            sanitize_text(row.model),
            traffic.requests,
            format_percent(traffic.hit_rate, "-"),
            traffic.dispatched_attempts,
            format_lower_bound(traffic.settled_cost_usd, traffic.unpriced_attempts, "no price"),
            _format_pending(traffic, traffic.pending_exposure_usd),
        )

    header = ("Model", "Requests", "Hit rate", "Attempts", "Settled", "Pending")
    return build_table("Models", header, report.models, format_row)


def _build_not_cached_table(report: FullReport) -> PageTable:
    return build_table(
        "Why requests were not cached",
        ("Reason", "Outcome", "Requests", "Of all"),
        report.not_cached,
        lambda row: format_cells(
            sanitize_text(row.reason),
            _NOT_CACHED[row.outcome],
            row.requests,
            format_percent(row.requests / report.total.requests),
        ),
        name_column_count=2,
        get_bar=lambda row: row.requests / report.not_cached[0].requests,
    )


def _build_entry_table(report: FullReport) -> PageTable:
    return build_table(
        "Entries never reused",
        ("Model", "Stored", "Never reused", "Share", "Size", "Still live"),
        report.entries,
        lambda row: format_cells(
            sanitize_text(row.model),
            row.stored,
            row.never_reused,
            format_percent(row.never_reused / row.stored),
            format_quantity(row.never_reused_bytes, " ") + "B",
            row.never_reused_still_live,
        ),
        get_bar=lambda row: row.never_reused / row.stored,
    )


def _build_prompt_cache_table(report: FullReport) -> PageTable:
    return build_table(
        "Provider prompt cache",
        ("Model and endpoint", "Calls", "Reads", "Writes", "Unknown", "Input", "Read", "Written"),
        report.prompt_cache,
        lambda row: format_cells(
            f"{sanitize_text(row.model)}\n{sanitize_text(row.endpoint)}",
            row.calls,
            _format_reported_count(row.reads, row.cache_read_tokens),
            _format_reported_count(row.writes, row.cache_write_tokens),
            row.unknown,
            *map(
                format_quantity, (row.input_tokens, row.cache_read_tokens, row.cache_write_tokens)
            ),
        ),
        footnote="Input, read and written are tokens. A dash means that the provider did not say.",
    )


def _build_prefix_change_table(report: FullReport) -> PageTable:
    return build_table(
        "What broke the prompt cache",
        ("Model", "Changed part", "Turns", "Share", "Estimated cost"),
        report.prefix_changes,
        lambda row: format_cells(
            sanitize_text(row.model),
            sanitize_text(row.part),
            row.changed_turns,
            format_percent(row.changed_turns / row.turns),
            format_dollars(row.cost_usd, "unknown"),
        ),
        name_column_count=2,
        footnote="The first part of a prompt that differed from the conversation's previous one.",
    )


def _build_prefix_table(report: FullReport) -> PageTable:
    return build_table(
        "Prefixes that keep changing",
        ("Model and endpoint", "Prompt", "Calls", "Prefixes", "Revisions", "Written"),
        report.changing_prefixes,
        lambda row: format_cells(
            f"{sanitize_text(row.model)}\n{sanitize_text(row.endpoint)}",
            sanitize_text(row.prompt_version),
            row.calls,
            row.prefixes,
            row.declared_revisions,
            format_quantity(row.cache_write_tokens),
        ),
        name_column_count=2,
        footnote="A new prefix is never read from cache. Look for a timestamp or id early in it.",
    )


def _format_reported_count(calls: int, tokens: int | None) -> str | int:
    if tokens is None:
        return "-"
    return calls
