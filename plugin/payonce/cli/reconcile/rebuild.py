"""`payonce reconcile --rebuild`: restores the budget totals from the ledgers."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from payonce.audit.records import AuditChange
from payonce.budget.cardinality import CardinalityLimiter
from payonce.budget.records import build_settlement_update
from payonce.budget.scopes import NO_PERIOD_RETENTION_DAYS
from payonce.budget.store import TOTAL, BudgetTotals, SettlementUpdate
from payonce.cli.reconcile.ledgers import LedgerSet
from payonce.cli.reconcile.reprice import clear_unfinished_marker
from payonce.config.budget_rule import NO_PERIOD
from payonce.ledger.writer import format_timestamp, get_first_active_day, get_period_name
from payonce.pipeline.reconciling import build_late_price_update
from payonce.runtime.runtime import Runtime
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import StoreError
from payonce.utils.identifiers import LEVELS
from payonce.utils.money import to_usd

_SECONDS_PER_HOUR = 3600
_SECONDS_PER_DAY = 86400
# This process may lack the rules that need these scopes, such as that of a `payonce run`.
_RUN_PERIODS = frozenset({("tag", NO_PERIOD)})
_RECENT_PERIODS = _RUN_PERIODS | {(level, "hour") for level in (*LEVELS, "tag")}


class RebuildPreview(NamedTuple):
    period: str
    totals: BudgetTotals
    # Indications that the ledgers are incomplete, so that a rebuild would undercount spend.
    warnings: list[str]


def preview_rebuild(runtime: Runtime, ledgers: LedgerSet) -> RebuildPreview:
    """Compute the totals read-only, so that an unreadable ledger fails before they are reset."""
    budget_period = runtime.settings.budget_period
    period = get_period_name(format_timestamp(runtime.clock()), budget_period)
    # Read the store first: the ledger is written before settlement, so it can only be ahead.
    stored = _read_stored_totals(runtime, period)
    # The host name of each marker, by attempt id.
    unmatched_markers = {}
    if runtime.durability is not None:
        from payonce.cli.reconcile.restore import collect_markers

        unmatched_markers = {
            marker.attempt_id: marker.hostname
            for marker in collect_markers(runtime.durability)
            if marker.time >= _get_first_day(runtime)
        }
    amounts = Counter[str]()
    for reservation, state, amount in _iter_settlements(runtime, ledgers, unmatched_markers):
        if get_period_name(reservation.day, budget_period) == period:
            amounts[state] += amount
    totals = BudgetTotals(amounts["settled"], 0, amounts["pending"])
    warnings = []
    if unmatched_markers:
        hostnames = ", ".join(sorted(set(unmatched_markers.values())))
        warnings.append(f"the ledger of a running machine is missing or outdated ({hostnames})")
    missing = stored.spent + stored.pending - sum(totals)
    if missing > 0:
        warnings.append(f"the store has ${to_usd(missing)} more for {period} than these ledgers")
    if not ledgers.scan_stats.records:
        warnings.append("these ledgers have no records")
    if ledgers.scan_stats.malformed_line_count:
        warnings.append(f"a ledger has damaged lines ({', '.join(ledgers.scan_stats.locations)})")
    return RebuildPreview(period, totals, warnings)


def rebuild_totals(runtime: Runtime, ledgers: LedgerSet, period: str) -> BudgetTotals:
    old = None
    with suppress(StoreError):
        old = run_sync(runtime.store.budget.get_totals(TOTAL, period)).to_usd_dict()
    run_sync(runtime.store.budget.rebuild(_iter_settlements(runtime, ledgers, {})))
    clear_unfinished_marker(runtime.store.budget)
    totals = run_sync(runtime.store.budget.get_totals(TOTAL, period))
    change = AuditChange(
        action="rebuild", target={"period": period}, old=old, new=totals.to_usd_dict()
    )
    runtime.audit.record_changes("command", [change])
    return totals


def _get_first_day(runtime: Runtime) -> str:
    # Earlier days are in no active budget period. The one-day margin allows for clock skew.
    return get_first_active_day(format_timestamp(runtime.clock() - _SECONDS_PER_DAY)[:10])


def _iter_settlements(
    runtime: Runtime, ledgers: LedgerSet, unmatched_markers: dict[str, str]
) -> Iterator[SettlementUpdate]:
    """Yield lazily, so that the files are listed only after the store has reset its totals.

    Removes the id of each attempt that it reads from `unmatched_markers`.
    """
    now, first_day = runtime.clock(), _get_first_day(runtime)
    first_session_day = format_timestamp(now - NO_PERIOD_RETENTION_DAYS * _SECONDS_PER_DAY)[:10]
    first_hour = format_timestamp(now - _SECONDS_PER_HOUR)[:13]
    run_sync(runtime.budgets.rules.reload_rules())
    has_session_rule = "session" in runtime.budgets.rules.current.levels
    limiter = CardinalityLimiter(limit_end_users=False)
    for attempt in ledgers.iter_attempts_since(min(first_day, first_session_day)):
        unmatched_markers.pop(attempt.attempt_id, None)
        day, session = attempt.time[:10], attempt.session
        if session and not (has_session_rule or limiter.admit_digest(day, session)):
            attempt = replace(attempt, session=None)
        if day < first_day and not attempt.session:
            continue
        extra_periods = _RECENT_PERIODS if attempt.time >= first_hour else _RUN_PERIODS
        if ledgers.get_reprice_time(attempt.attempt_id):
            yield build_late_price_update(attempt, extra_periods)
        elif attempt.settlement_state != "refused":
            yield build_settlement_update(attempt, extra_periods)


def _read_stored_totals(runtime: Runtime, period: str) -> BudgetTotals:
    try:
        return run_sync(runtime.store.budget.get_totals(TOTAL, period))
    except StoreError:
        # Lost or corrupt totals are expected here. Any other error recurs in `rebuild_totals`.
        return BudgetTotals()
