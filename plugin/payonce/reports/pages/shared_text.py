"""Text shared by the full report and the chargeback."""

from decimal import Decimal

from payonce.ledger.reader import ScanStats
from payonce.reports.local_time import format_local_time
from payonce.reports.pages.content import NextStep, PageHeadline
from payonce.reports.selection import RecordFilter
from payonce.utils.formatting import format_count, format_dollars, format_minute, sanitize_text


def format_scope(selection: RecordFilter, first: str | None, last: str | None) -> str:
    period = "No records"
    if first and last:
        first, last = (_format_local_minute(time, selection) for time in (first, last))
        period = f"{first} to {last} {selection.timezone}"
    return " · ".join([period, *describe_filters(selection)])


def _format_local_minute(time: str, selection: RecordFilter) -> str:
    return format_minute(format_local_time(time, selection.timezone))


def describe_filters(selection: RecordFilter) -> list[str]:
    parts = []
    if selection.since:
        parts.append(f"since {_format_local_minute(selection.since, selection)}")
    if selection.until:
        parts.append(f"before {_format_local_minute(selection.until, selection)}")
    # Omit the tenant's name, which may be an API key.
    if selection.tenant_digests is not None:
        parts.append("one tenant")
    for level in selection.digests:
        parts.append(selection.labels.get(level) or f"one {level.replace('_', ' ')}")
    for name in ("model", "provider", "outcome", "reason"):
        if value := getattr(selection, name):
            parts.append(f"{name} {sanitize_text(value)}")
    return parts


def build_spend_headline(
    cost: str | None, requests: int, unpriced: int, pending: str | None, worst_case: str | None
) -> PageHeadline:
    amount = format_dollars(cost)
    if unpriced and not Decimal(cost or 0):
        amount = "unknown"
    elif unpriced:
        amount = f"at least {amount}"
    detail = f"On {format_count(requests, 'request')}."
    if Decimal(pending or 0) and pending == worst_case:
        detail += f" Up to {format_dollars(pending)} more is pending."
    elif Decimal(pending or 0):
        detail += f" Another {format_dollars(pending)} is pending,"
        detail += f" and at worst {format_dollars(worst_case)}."
    return PageHeadline("Spent", amount, detail)


def describe_estimates(estimated_usd: str) -> list[str]:
    if estimated_usd == "0":
        return []
    return [
        f"The cost includes {format_dollars(estimated_usd)} of estimates, for attempts that "
        "were settled at their exposure."
    ]


def list_reconcile_steps(pending_attempts: int, repriceable_attempts: int) -> list[NextStep]:
    """Return the commands that finalize pending and unpriced amounts."""
    steps = []
    if repriceable_attempts:
        attempts = format_count(repriceable_attempts, "attempt")
        advice = f"Put the missing prices in the policy file, then price {attempts}"
        steps.append(NextStep(advice, "payonce reconcile --reprice"))
    if pending_attempts:
        attempts = format_count(pending_attempts, "pending attempt")
        steps.append(NextStep(f"Close {attempts}, to make the amounts final", "payonce reconcile"))
    return steps


def format_provenance(stats: ScanStats) -> str:
    source = format_count(stats.files, "file")
    if not stats.files:
        source = "the ledger"
    parts = [f"Read {format_count(stats.records, 'record')} from {source}."]
    if stats.duplicates:
        parts.append(f"Ignored {format_count(stats.duplicates, 'duplicate')}.")
    if stats.reconciled_attempts:
        parts.append(f"Reconciliation closed {format_count(stats.reconciled_attempts, 'attempt')}.")
    if stats.non_record_line_count:
        parts.append(
            f"Skipped {format_count(stats.non_record_line_count, 'line')} of other output."
        )
    return " ".join([*parts, *describe_skipped_lines(stats)])


def describe_skipped_lines(stats: ScanStats) -> list[str]:
    """Return one sentence about truncated and malformed lines, or an empty list."""
    counts = {
        "truncated last line": stats.truncated_line_count,
        "damaged record": stats.malformed_line_count,
    }
    skipped = " and ".join(format_count(number, noun) for noun, number in counts.items() if number)
    if not skipped:
        return []
    locations = ", ".join(sanitize_text(location, 200) for location in stats.locations)
    if sum(counts.values()) > len(stats.locations):
        locations += " and elsewhere"
    return [f"Skipped {skipped}, at {locations}."]
