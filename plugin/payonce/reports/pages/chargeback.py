"""Renders a chargeback as page content, CSV or JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from payonce.reports.pages import shared_text
from payonce.reports.pages.content import NextStep, PageContent, PageHeadline
from payonce.reports.pages.csv_output import render_csv
from payonce.reports.pages.tables import build_spend_table
from payonce.reports.spend import SpendBreakdown, SpendRow
from payonce.utils.formatting import format_count, format_dollars
from payonce.utils.identifiers import LEVELS

_VALUE_COLUMNS = (
    "requests",
    "hits",
    "input_tokens",
    "output_tokens",
    "cost_usd",
    "pending_usd",
    "saved_usd",
)


def build_chargeback_content(breakdown: SpendBreakdown) -> PageContent:
    scope = shared_text.format_scope(
        breakdown.selection, breakdown.first_record, breakdown.last_record
    )
    provenance = shared_text.format_provenance(breakdown.stats)
    if not breakdown.rows:
        return PageContent(scope=scope, provenance=provenance)
    total = breakdown.total
    spent = shared_text.build_spend_headline(
        total.cost_usd,
        total.requests,
        total.unpriced_attempts,
        total.pending_usd,
        total.pending_worst_case_usd,
    )
    saved = PageHeadline(
        "Saved",
        format_dollars(total.saved_usd, "unknown"),
        f"With {format_count(total.hits, 'hit')}, before the cache's operating cost.",
    )
    steps = shared_text.list_reconcile_steps(total.pending_attempts, total.repriceable_attempts)
    steps.append(
        NextStep("Check the cost against a provider's bill", "payonce reconcile --bill FILE")
    )
    steps.append(NextStep("Rank the changes that would save more", "payonce advise"))
    title = "By " + ", ".join(breakdown.by).replace("_", " ")
    return PageContent(
        scope=scope,
        provenance=provenance,
        headlines=[spent, saved],
        steps=steps,
        caveats=list(_iter_caveats(breakdown)),
        tables=[build_spend_table(title, breakdown.by, breakdown.rows, total)],
    )


def list_warnings(breakdown: SpendBreakdown) -> list[str]:
    """Return the caveats that accompany CSV and JSON output."""
    return [*_iter_caveats(breakdown), *shared_text.describe_skipped_lines(breakdown.stats)]


def render_chargeback_csv(breakdown: SpendBreakdown) -> str:
    """Omits the total row, so that columns can be summed. An empty cell means unknown."""
    id_columns = [f"{group}_id" for group in breakdown.by if group in LEVELS]
    rows = (_get_cells(breakdown.by, row).values() for row in breakdown.rows)
    return render_csv([*breakdown.by, *_VALUE_COLUMNS, *id_columns], rows)


def build_chargeback_json(breakdown: SpendBreakdown) -> dict[str, Any]:
    document: dict[str, Any] = msgspec.to_builtins(breakdown)
    for name in ("group", "ids", "keys"):
        del document["total"][name]
    document["rows"] = [_get_cells(breakdown.by, row) for row in breakdown.rows]
    document["warnings"] = list_warnings(breakdown)
    return document


def _iter_caveats(breakdown: SpendBreakdown) -> Iterator[str]:
    total = breakdown.total
    if not breakdown.rows:
        yield f"No records match. {shared_text.format_provenance(breakdown.stats)}"
    if breakdown.requests_with_several_tags:
        requests = format_count(breakdown.requests_with_several_tags, "request")
        cost = format_dollars(total.cost_usd, "unknown")
        yield (
            f"The rows add up to more than the total of {cost}: "
            f"several tags are on {requests}, counted in full under each tag."
        )
    yield from shared_text.describe_estimates(total.estimated_usd)
    if total.unpriced_attempts:
        attempts = format_count(total.unpriced_attempts, "attempt")
        yield f"The amounts leave out {attempts} with no price."
    if total.attempts_without_usage:
        attempts = format_count(total.attempts_without_usage, "attempt")
        yield f"The tokens leave out {attempts} with no reported usage."
    if total.uncounted_reuses:
        reuses = format_count(total.uncounted_reuses, "reused response")
        yield f"The saving leaves out {reuses} with no settled cost in this ledger."
    if total.would_hit:
        yield (
            f"In observe mode, {format_count(total.would_hit, 'more request')} would have hit. "
            "Leave out --by and --csv to see what that would have saved."
        )


def _get_cells(by: Sequence[str], row: SpendRow) -> dict[str, int | str | None]:
    """The ids come last, so that the other columns keep their positions."""
    ids = zip(by, row.ids, strict=True)
    return {
        **dict(zip(by, row.group, strict=True)),
        **{name: getattr(row, name) for name in _VALUE_COLUMNS},
        **{f"{group}_id": id_ for group, id_ in ids if group in LEVELS},
    }
