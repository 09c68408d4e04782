"""Builds the full report. These structs define the keys of `report --json`."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from zoneinfo import ZoneInfo

from msgspec import Struct, field

from payonce.ledger.reader import ScanStats
from payonce.ledger.records import RequestOutcome
from payonce.reports.ledger import LedgerView
from payonce.reports.local_time import to_local_time
from payonce.reports.names import NameDirectory
from payonce.reports.observed import ObserveModeSummary, query_observe_mode
from payonce.reports.prefix_changes import PrefixChangeRow, query_prefix_changes
from payonce.reports.queries import (
    OUTCOMES,
    EntryReuseRow,
    Name,
    NotCachedRow,
    PrefixChurnRow,
    PromptCacheRow,
    ReportQueries,
    ReportTotals,
)
from payonce.reports.saving import (
    OperatingCosts,
    SavingEstimate,
    compute_ratio,
    estimate_saving,
    to_optional_usd,
)
from payonce.reports.selection import RecordFilter
from payonce.reports.spend import SpendRow, query_spend
from payonce.utils.money import to_usd

_MAX_PERIODS = 72
_PERIOD_HOURS = (1, 3, 6, 24, 24 * 7, 24 * 28)


class TrafficSummary(Struct, kw_only=True):
    """A rate or unit cost is None if its denominator is 0."""

    requests: int
    accepted: int
    outcomes: dict[RequestOutcome, int]
    eligible_lookups: int
    hit_rate: float | None
    join_rate: float | None
    dispatched_attempts: int
    attempt_rate: float | None
    retries_and_fallbacks: int
    refused_attempts: int
    pending_attempts: int
    unpriced_attempts: int
    # The unpriced attempts that are settled, and so have usage for `reconcile --reprice`.
    repriceable_attempts: int
    host_call_count: int = field(name="whole_host_calls")
    settled_cost_usd: str
    # The part of `settled_cost_usd` that `reconcile --settle` closed at its exposure.
    estimated_usd: str
    pending_exposure_usd: str
    pending_worst_case_usd: str
    inputs_reused: int
    operating_cost_usd: str | None
    cost_per_accepted_delivery_usd: str | None


class ModelTraffic(Struct):
    model: Name
    traffic: TrafficSummary


class TimelinePeriod(Struct):
    start: str
    outcomes: dict[RequestOutcome, int]
    settled_cost_usd: str
    pending_exposure_usd: str


class FullReport(Struct, kw_only=True):
    selection: RecordFilter
    first_record: str | None
    last_record: str | None
    saving: SavingEstimate
    # None unless some of the traffic was recorded in observe mode.
    observed: ObserveModeSummary | None
    total: TrafficSummary
    # By team where the ledger has teams, and otherwise by tenant.
    spenders_by: str
    spenders: list[SpendRow]
    cohorts: dict[str, TrafficSummary]
    models: list[ModelTraffic]
    not_cached: list[NotCachedRow]
    entries: list[EntryReuseRow]
    prompt_cache: list[PromptCacheRow]
    changing_prefixes: list[PrefixChurnRow]
    prefix_changes: list[PrefixChangeRow]
    period_hours: int
    timeline: list[TimelinePeriod]
    stats: ScanStats = field(name="reading")


def build_report(
    ledger: LedgerView,
    selection: RecordFilter | None = None,
    operating: OperatingCosts | None = None,
    names: NameDirectory | None = None,
) -> FullReport:
    selection = selection or RecordFilter()
    operating = operating or OperatingCosts()
    queries = ReportQueries(ledger.sql, selection)
    total = queries.query_total()
    by_cohort = queries.query_by_cohort()
    saving = estimate_saving(total, by_cohort, queries.query_cost_squares, operating)
    # Only embeddings have partial hits, so omit that outcome if its count is 0.
    outcomes = [outcome for outcome in OUTCOMES if outcome != "partial" or total.partial]

    cohorts = {}
    # Without a baseline cohort, the baseline's operating cost was never actually paid.
    operating_cost = operating.cache
    if saving.method == "cohort":
        cohorts["cache"] = _summarize_traffic(by_cohort["cache"], outcomes, operating.cache)
        cohorts["baseline"] = _summarize_traffic(
            by_cohort["baseline"], outcomes, operating.baseline
        )
        if operating.baseline is not None:
            operating_cost = (operating_cost or 0) + operating.baseline
    observed = None
    if total.observed:
        observed = query_observe_mode(ledger.sql, selection)
    spenders_by = "tenant"
    if total.with_team:
        spenders_by = "team"

    first, last = queries.query_time_range()
    period_hours, timeline = _build_timeline(queries.query_by_hour(), outcomes, selection.timezone)
    return FullReport(
        selection=selection,
        first_record=first,
        last_record=last,
        saving=saving,
        observed=observed,
        total=_summarize_traffic(total, outcomes, operating_cost),
        spenders_by=spenders_by,
        spenders=query_spend(ledger, selection, [spenders_by], names or NameDirectory()).rows,
        cohorts=cohorts,
        models=[
            ModelTraffic(row.name, _summarize_traffic(row, outcomes))
            for row in queries.query_by_model()
        ],
        not_cached=queries.query_not_cached(),
        entries=queries.query_entries(now=datetime.now(UTC).isoformat()),
        prompt_cache=queries.query_prompt_cache(),
        changing_prefixes=queries.query_changing_prefixes(),
        prefix_changes=query_prefix_changes(ledger.sql, selection),
        period_hours=period_hours,
        timeline=timeline,
        stats=ledger.stats,
    )


def _summarize_traffic(
    totals: ReportTotals, outcomes: Sequence[RequestOutcome], operating: int | None = None
) -> TrafficSummary:
    lookups = totals.hit + totals.joined + totals.partial + totals.miss
    unit_cost = None
    if totals.accepted:
        unit_cost = round(Fraction(totals.settled + (operating or 0), totals.accepted))
    return TrafficSummary(
        requests=totals.requests,
        accepted=totals.accepted,
        outcomes={outcome: getattr(totals, outcome) for outcome in outcomes},
        eligible_lookups=lookups,
        hit_rate=compute_ratio(totals.hit, lookups),
        join_rate=compute_ratio(totals.joined, lookups),
        dispatched_attempts=totals.dispatched,
        attempt_rate=compute_ratio(totals.dispatched, totals.requests),
        retries_and_fallbacks=totals.later_attempts,
        refused_attempts=totals.refused_attempts,
        pending_attempts=totals.pending_attempts,
        unpriced_attempts=totals.unpriced_attempts,
        repriceable_attempts=totals.repriceable_attempts,
        host_call_count=totals.host_calls,
        settled_cost_usd=to_usd(totals.settled),
        estimated_usd=to_usd(totals.estimated),
        pending_exposure_usd=to_usd(totals.pending),
        pending_worst_case_usd=to_usd(totals.pending_worst_case),
        inputs_reused=totals.inputs_reused,
        operating_cost_usd=to_optional_usd(operating),
        cost_per_accepted_delivery_usd=to_optional_usd(unit_cost),
    )


def _build_timeline(
    by_hour: Sequence[ReportTotals], outcomes: Sequence[RequestOutcome], timezone: str
) -> tuple[int, list[TimelinePeriod]]:
    """Return the period length in hours and all periods on the local clock, even empty ones."""
    hours: dict[int, list[ReportTotals]] = {}
    for totals in by_hour:
        if local_time := to_local_time(totals.name, timezone):
            number = (local_time.replace(tzinfo=None) - datetime.min) // timedelta(hours=1)
            hours.setdefault(number, []).append(totals)
    if not hours:
        return 1, []
    min_width = (max(hours) - min(hours)) // _MAX_PERIODS + 1
    width = next((width for width in _PERIOD_HOURS if width >= min_width), min_width)
    numbers = range(min(hours) // width, max(hours) // width + 1)
    members: dict[int, list[ReportTotals]] = {number: [] for number in numbers}
    for number, hour in hours.items():
        members[number // width].extend(hour)
    return width, [
        TimelinePeriod(
            _format_start(datetime.min + timedelta(hours=number * width), timezone),
            {outcome: sum(getattr(hour, outcome) for hour in period) for outcome in outcomes},
            to_usd(sum(hour.settled for hour in period)),
            to_usd(sum(hour.pending for hour in period)),
        )
        for number, period in members.items()
    ]


def _format_start(start: datetime, timezone: str) -> str:
    if timezone == "UTC":
        return start.isoformat() + "Z"
    return start.replace(tzinfo=ZoneInfo(timezone)).isoformat()
