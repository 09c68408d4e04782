"""Plans and applies settlements and releases. All input is validated before the first write."""

from dataclasses import dataclass, field
from itertools import starmap

from msgspec.structs import replace

from payonce.audit.records import describe_reconciliation
from payonce.cli.reconcile import ReconcileError, raise_for_errors
from payonce.cli.reconcile.cost_file import CostFile, ReportedCost
from payonce.cli.reconcile.ledgers import (
    AttemptFilter,
    LedgerSet,
    ReconcilableAttempts,
    find_attempts,
)
from payonce.cli.reconcile.spreadsheet import unescape_cell
from payonce.ledger.records import ESTIMATE, WORKER_DIED, AttemptRecord, ReconciliationRecord
from payonce.pipeline.reconciling import Change, apply_changes, apply_settlement, plan_releases
from payonce.pipeline.request import get_services
from payonce.runtime.runtime import Runtime
from payonce.utils.errors import StoreError

_UNKNOWN_ATTEMPT_MESSAGE = (
    "is in none of these ledgers, nor pending in the store; add its ledger with --ledger"
)


@dataclass
class ReconcilePlan:
    attempts: ReconcilableAttempts
    changes: list[Change] = field(default_factory=list)
    # Applied to the store again, in case an earlier run stopped after writing the ledger.
    closed: list[AttemptRecord] = field(default_factory=list)
    blank_row_count: int = 0
    # Batches and background jobs that are not closed, because polling will settle them.
    running_job_count: int = 0
    # Attempts that have no exposure to be settled at.
    unpriced_count: int = 0


@dataclass
class ReconcileResult:
    ledger_location: str | None = None
    missing_in_store_count: int = 0
    repaired_count: int = 0


def plan_settlement(runtime: Runtime, ledgers: LedgerSet, file: CostFile) -> ReconcilePlan:
    errors: list[tuple[int, str]] = []
    blank_row_count = 0
    reported_by_id: dict[str, tuple[int, ReportedCost]] = {}
    for line, row in file.rows:
        try:
            if isinstance(row, str):
                raise ValueError(row)
            reported = ReportedCost.from_row(row, file.numbers)
            if reported is None:
                blank_row_count += any(map(str.isalnum, row.get("attempt_id", "")))
                continue
            name = unescape_cell(row.get("attempt_id", "")).lower()
            if not name:
                raise ValueError("has no attempt_id")
            first_line, previous = reported_by_id.setdefault(name, (line, reported))
            if previous != reported:
                raise ValueError(f"contradicts line {first_line}")
        except ValueError as error:
            errors.append((line, str(error)))
    if not (reported_by_id or errors):
        raise ReconcileError("no row has a cost_usd, or input_tokens and output_tokens")

    plan = ReconcilePlan(
        find_attempts(ledgers, runtime.store.budget, reported_by_id),
        blank_row_count=blank_row_count,
    )
    for name, (line, reported) in reported_by_id.items():
        attempt = plan.attempts.by_id.get(name)
        try:
            if attempt is None:
                raise ValueError(f"attempt {name[:40]!r} {_UNKNOWN_ATTEMPT_MESSAGE}")
            if attempt.settlement_state == "pending":
                plan.changes.append((attempt, reported.build_record(attempt, runtime.prices)))
            elif reported.matches_attempt(attempt):
                plan.closed.append(attempt)
            else:
                raise ValueError(f"{_describe_closed_attempt(attempt)}; remove this row")
        except ValueError as error:
            errors.append((line, str(error)))
    raise_for_errors(
        [f"line {line}: {text}" for line, text in sorted(errors)], "nothing was changed:"
    )
    return plan


def plan_closing(
    runtime: Runtime, ledgers: LedgerSet, attempt_filter: AttemptFilter, *, at_exposure: bool
) -> ReconcilePlan:
    """Release the selected attempts, or with `at_exposure` settle them as estimates."""
    plan = ReconcilePlan(find_attempts(ledgers, runtime.store.budget, attempt_filter.ids))
    unknown = attempt_filter.ids - plan.attempts.by_id.keys()
    errors = [f"attempt {name!r} {_UNKNOWN_ATTEMPT_MESSAGE}" for name in sorted(unknown)]
    pending = []
    for attempt in filter(attempt_filter.matches, plan.attempts.by_id.values()):
        conflicts = attempt.settlement_state == "settled"
        if at_exposure:
            conflicts = attempt.cost_source != ESTIMATE
        if attempt.settlement_state == "pending":
            pending.append(attempt)
        elif attempt_filter.ids and conflicts:
            errors.append(_describe_closed_attempt(attempt))
        elif attempt.settlement_state == "released" or attempt.cost_usd is not None:
            plan.closed.append(attempt)
    raise_for_errors(errors, "nothing was changed:")
    plan.changes, plan.running_job_count = plan_releases(
        get_services(runtime).attempts.metadata,
        pending,
        include_running_jobs=bool(attempt_filter.ids),
    )
    if at_exposure:
        estimates = [
            (attempt, replace(record, settlement_state="settled", source=ESTIMATE, cost_usd=cost))
            for attempt, record in plan.changes
            if (cost := get_exposure(attempt)) is not None
        ]
        plan.changes, plan.unpriced_count = estimates, len(plan.changes) - len(estimates)
    return plan


def get_exposure(attempt: AttemptRecord) -> str | None:
    return attempt.exposure_usd or attempt.estimated_cost_usd


def apply_plan(runtime: Runtime, ledgers: LedgerSet, plan: ReconcilePlan) -> ReconcileResult:
    result = ReconcileResult()
    store = runtime.store.budget

    def write_records(reconciliations: list[ReconciliationRecord]) -> None:
        # Marked like the records of crash recovery, so that the worker's own record has priority.
        unrecorded = [
            replace(attempt, error_class=WORKER_DIED)
            for attempt, _ in plan.changes
            if attempt.attempt_id in plan.attempts.only_in_store
        ]
        result.ledger_location = ledgers.write_records([*unrecorded, *reconciliations])
        runtime.audit.record_changes("command", starmap(describe_reconciliation, plan.changes))

    try:
        result.missing_in_store_count = apply_changes(
            store, runtime.clock, plan.changes, write_records
        )
        result.repaired_count = sum(apply_settlement(store, attempt) for attempt in plan.closed)
    except StoreError as error:
        raise build_store_failure(error) from None
    return result


def build_store_failure(error: StoreError) -> ReconcileError:
    return ReconcileError(
        f"the ledger is up to date, but the budget store failed ({error.error_code}: {error}); "
        "run the same command again now"
    )


def _describe_closed_attempt(attempt: AttemptRecord) -> str:
    cost = "" if attempt.cost_usd is None else f" at ${attempt.cost_usd}"
    return (
        f"attempt {attempt.attempt_id} is already {attempt.settlement_state}{cost}, which is final"
    )
