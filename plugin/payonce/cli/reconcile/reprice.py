"""`payonce reconcile --reprice`: prices usage that was recorded while its model had no price."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from payonce.audit.log import AuditLog
from payonce.audit.records import AuditChange
from payonce.budget.store import BudgetStore
from payonce.cli.reconcile import ReconcileError
from payonce.cli.reconcile.cost_file import describe_unavailable_price
from payonce.cli.reconcile.ledgers import AttemptFilter, LedgerSet
from payonce.cli.reconcile.plan import build_store_failure
from payonce.ledger.reader import REPRICE, apply_reconciliation, lacks_cost
from payonce.ledger.records import COUNTERS, AttemptRecord, ReconciliationRecord
from payonce.ledger.writer import format_timestamp
from payonce.pipeline.reconciling import apply_settlement, build_late_price_update
from payonce.pipeline.repricing import reprice_attempt, resolve_attempt_price
from payonce.runtime.runtime import Runtime
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import StoreError
from payonce.utils.formatting import format_count, sanitize_text
from payonce.utils.money import to_nanos, to_usd

# The store deduplicates settlements for an hour, so repeating one within this time is safe.
_SAFE_TO_REPEAT_SECONDS = 45 * 60
# The start time (ms) of the earliest run that may not have updated the store, or 0.
_UNFINISHED_MARKER = "unfinished-reprice"
_MARKER_TTL_SECONDS = 35 * 86400


@dataclass
class RepricePlan:
    # The start time of this run, or of the interrupted run that it resumes.
    started_ms: int
    records: list[ReconciliationRecord] = field(default_factory=list)
    # Priced attempts, including those of a recent run that may not have updated the store.
    to_settle: list[AttemptRecord] = field(default_factory=list)
    still_unpriced: Counter[str] = field(default_factory=Counter)


def plan_repricing(
    runtime: Runtime, ledgers: LedgerSet, attempt_filter: AttemptFilter
) -> RepricePlan:
    attempts = ledgers.read_reconcilable_attempts().values()
    now = runtime.clock()
    repeat_cutoff = format_timestamp(now - _SAFE_TO_REPEAT_SECONDS)
    unfinished = run_sync(
        runtime.store.budget.set_marker(_UNFINISHED_MARKER, 0, _MARKER_TTL_SECONDS)
    )
    # Subtract 1 ms, so that rounding cannot put `started_ms` after this run's records.
    plan = RepricePlan(started_ms=unfinished or int(now * 1000) - 1)
    for attempt in attempts:
        repriced_at = ledgers.get_reprice_time(attempt.attempt_id) or ""
        if repriced_at > repeat_cutoff:
            plan.to_settle.append(attempt)
        elif unfinished and repriced_at >= format_timestamp(unfinished / 1000):
            raise ReconcileError(
                f"the --reprice of {repriced_at} was interrupted, so the budgets may lack its "
                "prices, and it is too long ago to repeat safely. The ledger has them: run "
                "`payonce reconcile --rebuild`, and then this command again"
            )
        if not attempt_filter.matches(attempt) or not _is_repriceable(attempt):
            continue
        cost = reprice_attempt(attempt, runtime.prices)
        price = resolve_attempt_price(attempt, runtime.prices)
        if cost is None or describe_unavailable_price(attempt, price):
            plan.still_unpriced[attempt.model_id or "unknown"] += 1
            continue
        record = ReconciliationRecord(
            time=format_timestamp(now),
            attempt_id=attempt.attempt_id,
            settlement_state="settled",
            source=REPRICE,
            cost_usd=to_usd(cost.nanos),
            pricing_revision=cost.revision,
            **{name: getattr(attempt, name) for name in COUNTERS},
        )
        plan.records.append(record)
        plan.to_settle.append(apply_reconciliation(attempt, record))
    return plan


def apply_repricing(
    store: BudgetStore, ledgers: LedgerSet, audit: AuditLog, plan: RepricePlan
) -> None:
    # If the store is down, this raises before the ledger is changed.
    _set_unfinished_marker(store, plan.started_ms)
    if plan.records:
        ledgers.write_records(plan.records)
        changes = [
            AuditChange(
                action="reprice",
                target={"attempt_id": record.attempt_id},
                old={"usd": None},
                new={"usd": record.cost_usd},
            )
            for record in plan.records
        ]
        audit.record_changes("command", changes)
    try:
        for attempt in plan.to_settle:
            # Close a pending attempt at zero cost first, so that one update applies to all.
            apply_settlement(store, replace(attempt, cost_usd=None))
            run_sync(store.settle(build_late_price_update(attempt)))
        clear_unfinished_marker(store)
    except StoreError as error:
        raise build_store_failure(error) from None


def clear_unfinished_marker(store: BudgetStore) -> None:
    _set_unfinished_marker(store, 0)


def _set_unfinished_marker(store: BudgetStore, milliseconds: int) -> None:
    run_sync(store.set_marker(_UNFINISHED_MARKER, milliseconds, _MARKER_TTL_SECONDS, replace=True))


def describe_repricing(plan: RepricePlan, *, dry_run: bool) -> Iterator[str]:
    if plan.records:
        verb = "Priced"
        if dry_run:
            verb = "Would price"
        total = sum(to_nanos(record.cost_usd or 0) for record in plan.records)
        yield f"{verb} {format_count(len(plan.records), 'attempt')} at ${to_usd(total)}."
    else:
        yield "No attempt to price."
    for model, attempts in plan.still_unpriced.most_common(20):
        yield f"Still no price for {format_count(attempts, 'attempt')} on {sanitize_text(model)}."
    if plan.still_unpriced:
        yield "Put the prices in the file that PAYONCE_POLICY_FILE names."


def _is_repriceable(attempt: AttemptRecord) -> bool:
    if not lacks_cost(attempt) or attempt.usage_state != "reported":
        return False
    # An interrupted call reports only part of its usage.
    return attempt.settlement_state == "settled" or attempt.error_class is None
