"""Several groupings of one selection, for the console."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal

from msgspec import Struct

from payonce.reports.ledger import LedgerView
from payonce.reports.local_time import format_period_label
from payonce.reports.names import NameDirectory
from payonce.reports.queries import NotCachedRow, ReportQueries
from payonce.reports.reasons import describe_reason
from payonce.reports.saving import OperatingCosts, SavingEstimate, estimate_saving
from payonce.reports.selection import RecordFilter
from payonce.reports.spend import SpendRow, query_spend

Period = Literal["day", "hour"]

# Two days, one of which may have 25 hours.
_MAX_HOURLY_RANGE = timedelta(hours=49)
# Above this, the periods without records are not listed.
_MAX_FILLED_RANGE = timedelta(days=400)


class MissRow(Struct):
    """The requests with one `outcome` and `reason`, which no stored response fully served."""

    outcome: str
    reason: str | None
    requests: int
    # The words of `payonce explain` for `reason`.
    description: str | None


class SpendOverview(Struct):
    total: SpendRow
    # The same as in the full report.
    saving: SavingEstimate
    period: Period
    # The labels of the selection's days or hours. `timeline` omits those without a record.
    periods: list[str]
    timeline: list[SpendRow]
    by: dict[str, list[SpendRow]]
    misses: list[MissRow]


def build_overview(
    ledger: LedgerView, selection: RecordFilter, by: Sequence[str], names: NameDirectory
) -> SpendOverview:
    """`selection` must have both `since` and `until`."""
    start, end = (
        datetime.fromisoformat(bound or "").replace(tzinfo=UTC)
        for bound in (selection.since, selection.until)
    )
    period: Period = "hour" if end - start <= _MAX_HOURLY_RANGE else "day"
    timeline = query_spend(ledger, selection, [period], names)
    labels = [row.group[0] or "" for row in timeline.rows]
    if end - start <= _MAX_FILLED_RANGE:
        labels = _list_period_labels(start, end, period, selection.timezone)
    queries = ReportQueries(ledger.sql, selection)
    total = queries.query_total()
    return SpendOverview(
        total=timeline.total,
        saving=estimate_saving(
            total, queries.query_by_cohort(), queries.query_cost_squares, OperatingCosts()
        ),
        period=period,
        periods=labels,
        timeline=timeline.rows,
        by={group: query_spend(ledger, selection, [group], names).rows for group in by},
        misses=_build_miss_rows(
            queries.query_not_cached(), {"miss": total.miss, "partial": total.partial}
        ),
    )


def _build_miss_rows(not_cached: list[NotCachedRow], counts: dict[str, int]) -> list[MissRow]:
    """Add a row for the requests of each outcome in `counts` that have no reason."""
    rows = [
        MissRow(
            row.outcome,
            row.reason,
            row.requests,
            row.reason and describe_reason(row.reason, row.outcome),
        )
        for row in not_cached
    ]
    for outcome, count in counts.items():
        if remainder := count - sum(row.requests for row in not_cached if row.outcome == outcome):
            rows.append(MissRow(outcome, None, remainder, None))
    return sorted(rows, key=lambda row: -row.requests)


def _list_period_labels(start: datetime, end: datetime, period: Period, timezone: str) -> list[str]:
    # Daylight saving can shift the hours by 30 minutes.
    step = timedelta(minutes=30)
    times = (start + step * index for index in range((end - start) // step))
    return list(dict.fromkeys(format_period_label(time, period, timezone) for time in times))
