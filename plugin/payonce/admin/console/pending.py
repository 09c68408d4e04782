"""Listing and releasing the attempts whose cost is unknown."""

import heapq
import threading
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice, starmap
from typing import Annotated

import msgspec
from cachetools import TTLCache
from starlette.requests import Request

from payonce.admin.requests import decode_body, get_audit_source, parse_parameters
from payonce.audit.records import AuditSource, describe_reconciliation
from payonce.budget.records import iter_pending_attempts
from payonce.budget.store import BudgetStore
from payonce.formats.values import Json
from payonce.ledger.records import AttemptRecord, ReconciliationRecord
from payonce.pipeline.reconciling import apply_changes, get_pending_cause, plan_releases
from payonce.pipeline.request import get_services
from payonce.runtime.runtime import Runtime
from payonce.tenants.names import NameStore
from payonce.utils.concurrency import run_in_thread, run_sync
from payonce.utils.log import log
from payonce.utils.money import to_nanos, to_usd

_MAX_LISTED = 100
_MAX_RELEASED = 10_000
_MAX_RELEASE_BYTES = _MAX_RELEASED * 100
_NAME_TTL = 300


class _ReleaseRequest(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    attempt_ids: Annotated[set[str], msgspec.Meta(min_length=1)]
    include_running_jobs: bool = False


class PendingAttemptLister:
    def __init__(self) -> None:
        # Reading the entire name store is too expensive for every poll.
        self._names: TTLCache[str, str | None] = TTLCache(_MAX_LISTED * 10, _NAME_TTL)
        self._lock = threading.Lock()
        self._erasure_time: float | None = None

    def discard_erased_names(self, erasure_time: float | None) -> None:
        with self._lock:
            if erasure_time != self._erasure_time:
                self._erasure_time = erasure_time
                self._names.clear()

    def list_attempts(self, budget_store: BudgetStore, name_store: NameStore) -> Json:
        """Return the latest attempts, and the totals of all attempts by cause."""
        attempts = list(iter_pending_attempts(budget_store))
        listed = heapq.nlargest(_MAX_LISTED, attempts, key=lambda attempt: attempt.time)
        names = self._get_display_names(
            name_store, {_get_payer_digest(attempt) for attempt in listed}
        )
        rows = [
            _serialize_attempt(attempt, names[_get_payer_digest(attempt)]) for attempt in listed
        ]
        return {"attempts": rows, "causes": _summarize_causes(attempts)}

    def _get_display_names(self, name_store: NameStore, digests: set[str]) -> dict[str, str | None]:
        with self._lock:
            if any(digest not in self._names for digest in digests):
                stored_names = run_sync(name_store.get_all())
                for digest in digests:
                    self._names[digest] = (
                        stored_names[digest].display_name if digest in stored_names else None
                    )
            return {digest: self._names.get(digest) for digest in digests}


async def list_pending(lister: PendingAttemptLister, runtime: Runtime, request: Request) -> Json:
    await run_in_thread(lister.discard_erased_names, runtime.erasures.latest_time)
    return await run_in_thread(lister.list_attempts, runtime.store.budget, runtime.store.names)


async def preview_release(runtime: Runtime, request: Request) -> Json:
    cause, attempt_id = parse_parameters(request, "cause", "attemptId")
    return await run_in_thread(_preview_release, runtime, cause, attempt_id)


async def release_attempts(runtime: Runtime, request: Request) -> Json:
    release = await decode_body(request, _ReleaseRequest, _MAX_RELEASE_BYTES)
    return await run_in_thread(_release_attempts, runtime, release, get_audit_source(request))


def _preview_release(runtime: Runtime, cause: str | None, attempt_id: str | None) -> Json:
    """Return the ids that a release of `cause`, of `attempt_id` or of all attempts would name."""
    selected = (
        attempt
        for attempt in iter_pending_attempts(runtime.store.budget)
        if cause in (None, get_pending_cause(attempt)) and attempt_id in (None, attempt.attempt_id)
    )
    changes, skipped_job_count = plan_releases(
        get_services(runtime).attempts.metadata,
        islice(selected, _MAX_RELEASED),
        include_running_jobs=attempt_id is not None,
    )
    return {
        "attemptIds": [attempt.attempt_id for attempt, _ in changes],
        "exposure": _sum_exposure(attempt for attempt, _ in changes),
        "runningJobs": skipped_job_count,
        "omittedCount": sum(1 for _ in selected),
    }


def _release_attempts(runtime: Runtime, request: _ReleaseRequest, source: AuditSource) -> Json:
    def write_records(records: list[ReconciliationRecord]) -> None:
        for record in records:
            runtime.ledger.write(record)
        runtime.audit.record_changes(source, starmap(describe_reconciliation, changes))

    pending = iter_pending_attempts(runtime.store.budget)
    changes, skipped_job_count = plan_releases(
        get_services(runtime).attempts.metadata,
        (attempt for attempt in pending if attempt.attempt_id in request.attempt_ids),
        include_running_jobs=request.include_running_jobs,
    )
    apply_changes(runtime.store.budget, runtime.clock, changes, write_records)
    log.warning("payonce released %d pending attempts from the console", len(changes))
    return {"released": len(changes), "runningJobs": skipped_job_count}


def _summarize_causes(attempts: Iterable[AttemptRecord]) -> list[Json]:
    by_cause = defaultdict(list)
    for attempt in attempts:
        by_cause[get_pending_cause(attempt)].append(attempt)
    return [
        {"cause": cause, "count": len(members), "exposure": _sum_exposure(members)}
        for cause, members in sorted(by_cause.items(), key=lambda item: (-len(item[1]), item[0]))
    ]


def _sum_exposure(attempts: Iterable[AttemptRecord]) -> str | None:
    """Return None if no attempt has a price."""
    amounts = (attempt.exposure_usd or attempt.estimated_cost_usd for attempt in attempts)
    known = [to_nanos(amount) for amount in amounts if amount is not None]
    return to_usd(sum(known)) if known else None


def _get_payer_digest(attempt: AttemptRecord) -> str:
    return attempt.team or attempt.tenant or ""


def _serialize_attempt(attempt: AttemptRecord, payer_name: str | None) -> Json:
    return {
        "id": attempt.attempt_id,
        "requestId": attempt.request_id,
        "time": attempt.time,
        "who": payer_name,
        "model": attempt.model_id or attempt.model_alias,
        "cause": get_pending_cause(attempt),
        "exposure": _sum_exposure([attempt]),
    }
