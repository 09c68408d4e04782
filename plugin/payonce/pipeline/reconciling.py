"""Reconciliation of pending attempts. The ledger is written before the budgets are updated."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from payonce.budget.records import build_settlement_update
from payonce.budget.scopes import ExtraPeriods
from payonce.budget.store import BudgetStore, SettlementUpdate
from payonce.ledger.reader import apply_reconciliation
from payonce.ledger.records import AttemptRecord, ReconciliationRecord
from payonce.ledger.writer import format_timestamp
from payonce.pipeline.provider_responses import ProviderMetadata
from payonce.utils.concurrency import run_sync

Change = tuple[AttemptRecord, ReconciliationRecord]

# The cause of an attempt that is pending because its successful response had no usage.
NO_USAGE = "no_usage"


def get_pending_cause(attempt: AttemptRecord) -> str:
    if attempt.error_class is not None:
        return attempt.error_class
    # Older stores saved only the id, day, payers and amount of a pending attempt.
    if not attempt.request_id:
        return "unknown"
    return NO_USAGE


def plan_releases(
    metadata: ProviderMetadata, pending: Iterable[AttemptRecord], *, include_running_jobs: bool
) -> tuple[list[Change], int]:
    """Return the releases for the `pending` attempts, and the number of jobs that were skipped.

    A release is final, so the cost that a running job reports later would be lost.
    This blocks on the store.
    """
    changes = []
    skipped_job_count = 0
    for attempt in pending:
        response_id = attempt.provider_response_id
        if not include_running_jobs and response_id and run_sync(metadata.has_job(response_id)):
            skipped_job_count += 1
            continue
        release = ReconciliationRecord(
            attempt_id=attempt.attempt_id, settlement_state="released", source="operator"
        )
        changes.append((attempt, release))
    return changes, skipped_job_count


def apply_changes(
    store: BudgetStore,
    clock: Callable[[], float],
    changes: list[Change],
    write_records: Callable[[list[ReconciliationRecord]], object],
) -> int:
    """Write the reconciliations, then update the budgets. This blocks on the store.

    Returns the number of attempts that the store did not have as held or pending.
    """
    if changes:
        now = format_timestamp(clock())
        write_records([replace(record, time=now) for _, record in changes])
    return sum(
        not apply_settlement(store, apply_reconciliation(attempt, record))
        for attempt, record in changes
    )


def apply_settlement(store: BudgetStore, closed: AttemptRecord) -> bool:
    """Return False for an attempt that the store lacks, which it may have charged and pruned."""
    return run_sync(store.settle(build_settlement_update(closed), only_from=("held", "pending")))


def build_late_price_update(
    priced: AttemptRecord, extra_periods: ExtraPeriods = frozenset()
) -> SettlementUpdate:
    """A settlement at no cost is final in the store, so a later price needs its own id."""
    return build_settlement_update(
        replace(priced, attempt_id=f"{priced.attempt_id}:priced"), extra_periods
    )
