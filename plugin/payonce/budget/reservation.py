"""The slow path of a reservation: refuse it, or queue it until other reservations end."""

import threading
import time
from bisect import insort
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import NamedTuple

from msgspec import Struct

from payonce.budget.alerts import BudgetAlerter
from payonce.budget.refusal import (
    AdmissionCancelled,
    ClampRequired,
    Refused,
    build_budget_refusal,
    build_refusing_budget,
)
from payonce.budget.rules import AppliedBudget
from payonce.budget.store import (
    TOTAL,
    UNAUTHENTICATED,
    BudgetLimit,
    BudgetStore,
    BudgetTotals,
    Reservation,
    ReserveResult,
)
from payonce.utils.concurrency import wait_for_future

# A settlement in another worker notifies no waiter here, so the head of each queue polls the store.
_POLL_INTERVAL = 0.025
_CANCELLATION_CHECK_INTERVAL = 0.25
# Minimum timeout for an authenticated caller that is blocked only by unauthenticated callers'
# reservations. Overrides a lower `PAYONCE_BUDGET_WAIT`.
_MIN_AUTHENTICATED_TIMEOUT = 2

# Scope, period, model patterns, the amount's bit length, and whether the caller is authenticated.
QueueKey = tuple[str, str, str, int, bool]


class ReservationRequest(Struct, frozen=True):
    reservation: Reservation
    # The amount that must be available: `reservation.amount`, or 1 for an unpriced attempt.
    required_amount: int
    # The total budget, if there is one, comes last.
    budgets: list[AppliedBudget]
    # The arguments of `BudgetStore.reserve`.
    limits: list[BudgetLimit]
    rank: int | None
    is_authenticated: bool
    # The caller can lower the output limit, and so handles `ClampRequired`.
    may_clamp: bool


class InsufficientBudget(NamedTuple):
    budget: AppliedBudget
    totals: BudgetTotals
    # True if the budget would be exceeded even without any open reservation.
    is_final: bool

    def build_refusal(self, estimate: int) -> Refused:
        rule, account, _ = self.budget
        totals = self.budget.add_host_spend(self.totals)
        scope = None if account.digest == TOTAL else account.digest
        # Only `payonce run` gives a tag's budget no period.
        level = "run" if rule.per == "tag" and rule.reset_period is None else rule.per
        budget = build_refusing_budget(
            level, rule.limit, totals, scope, rule.reset_period, rule.model or None
        )
        refusal = build_budget_refusal(budget, estimate, is_busy=not self.is_final)
        refusal.is_from_clamp_rule = rule.on_limit == "clamp"
        return refusal


def find_insufficient_budget(
    budgets: list[AppliedBudget], totals_by_budget: list[BudgetTotals], required_amount: int
) -> InsufficientBudget:
    """Return the first exhausted budget, or else the first that open reservations block."""
    pairs = list(zip(budgets, totals_by_budget, strict=True))
    for budget, totals in pairs:
        if totals.spent + totals.pending + required_amount > budget.limit.amount:
            return InsufficientBudget(budget, totals, is_final=True)
    for budget, totals in pairs:
        if sum(totals) + required_amount > budget.limit.amount:
            return InsufficientBudget(budget, totals, is_final=False)
    # An attempt with a lower rank has claimed the rest of the total budget.
    return InsufficientBudget(*pairs[-1], is_final=False)


class BudgetWaiter:
    def __init__(self, request: ReservationRequest) -> None:
        self.arrival_time = time.monotonic()
        self.queue_key: QueueKey | None = None
        self.signal: Future[None] = Future()
        self._category = (request.required_amount.bit_length(), request.is_authenticated)

    def build_queue_key(self, limit: BudgetLimit) -> QueueKey:
        return (limit.scope, limit.period, limit.model, *self._category)


class WaitQueues:
    """FIFO queues for each budget. Each size class has its own, to avoid head-of-line blocking."""

    def __init__(self) -> None:
        self.waiters_by_key: dict[QueueKey, list[BudgetWaiter]] = {}
        # Reentrant, since a finalizer may end an attempt at any point. Never held across a wait.
        self._lock = threading.RLock()

    def join_existing_queue(self, waiter: BudgetWaiter, limits: Iterable[BudgetLimit]) -> None:
        for limit in limits:
            if waiter.build_queue_key(limit) in self.waiters_by_key:
                self.join_queue(waiter, limit)
                return

    def join_queue(self, waiter: BudgetWaiter, limit: BudgetLimit) -> None:
        key = waiter.build_queue_key(limit)
        with self._lock:
            if waiter.queue_key != key:
                self.leave_queue(waiter)
                queue = self.waiters_by_key.setdefault(key, [])
                insort(queue, waiter, key=lambda each: each.arrival_time)
                waiter.queue_key = key

    def leave_queue(self, waiter: BudgetWaiter) -> None:
        with self._lock:
            key, waiter.queue_key = waiter.queue_key, None
            if key is None:
                return
            queue = self.waiters_by_key[key]
            was_head = queue[0] is waiter
            queue.remove(waiter)
            if not queue:
                del self.waiters_by_key[key]
            elif was_head:
                self._notify_head(queue)

    def is_head(self, waiter: BudgetWaiter) -> bool:
        """Also true for a waiter that is in no queue."""
        with self._lock:
            return waiter.queue_key is None or self.waiters_by_key[waiter.queue_key][0] is waiter

    async def wait_for_signal(self, waiter: BudgetWaiter, timeout: float) -> None:
        interval = _POLL_INTERVAL
        if not self.is_head(waiter):
            interval = max(interval, min(timeout, _CANCELLATION_CHECK_INTERVAL))
        await wait_for_future(waiter.signal, interval)
        waiter.signal = Future()

    def notify_scopes(self, scopes: set[str]) -> None:
        with self._lock:
            for key, queue in list(self.waiters_by_key.items()):
                if key[0] in scopes:
                    self._notify_head(queue)

    def _notify_head(self, queue: list[BudgetWaiter]) -> None:
        signal = queue[0].signal
        if not signal.done():
            signal.set_result(None)


class BudgetReserver:
    def __init__(self, store: BudgetStore, alerter: BudgetAlerter | None) -> None:
        self.queues = WaitQueues()
        self._store = store
        self._alerter = alerter

    async def wait_and_reserve(
        self,
        request: ReservationRequest,
        result: ReserveResult | None,
        timeout: float,
        is_cancelled: Callable[[], bool],
    ) -> ReserveResult:
        """Retry until the store accepts `request`, or raise `Refused` or `AdmissionCancelled`.

        `result` is the store's response to the first try, or None if there was no try yet.
        """
        waiter = BudgetWaiter(request)
        elapsed = 0.0
        try:
            if result is None:
                self.queues.join_existing_queue(waiter, request.limits)
                if not self.queues.is_head(waiter):
                    # Refuse an exhausted budget now, not on reaching the head of the queue.
                    totals = await self._store.get_totals_by_limit(request.limits)
                    self._check_insufficient_budget(request, totals)
                    elapsed = time.monotonic() - waiter.arrival_time
            while True:
                if result is None and (elapsed >= timeout or self.queues.is_head(waiter)):
                    result = await self._store.reserve(
                        request.reservation, request.limits, request.rank
                    )
                if result is not None:
                    if result.is_reserved:
                        return result
                    insufficient = self._check_insufficient_budget(request, result.totals)
                    limit = insufficient.budget.limit
                    if elapsed >= timeout and not await self._may_extend_wait(
                        request, limit, elapsed
                    ):
                        raise insufficient.build_refusal(request.reservation.amount)
                    self.queues.join_queue(waiter, limit)
                    result = None
                await self.queues.wait_for_signal(waiter, timeout - elapsed)
                if is_cancelled():
                    raise AdmissionCancelled
                elapsed = time.monotonic() - waiter.arrival_time
        finally:
            self.queues.leave_queue(waiter)

    async def _may_extend_wait(
        self, request: ReservationRequest, limit: BudgetLimit, elapsed: float
    ) -> bool:
        """Return whether `_MIN_AUTHENTICATED_TIMEOUT` applies and has not expired."""
        is_eligible = limit.scope == TOTAL and request.is_authenticated
        if not is_eligible or elapsed > _MIN_AUTHENTICATED_TIMEOUT:
            return False
        totals, unauthenticated_totals = await self._store.get_totals_by_limit(
            [limit, limit._replace(scope=UNAUTHENTICATED)]
        )
        return sum(totals) - unauthenticated_totals.held + request.required_amount <= limit.amount

    def _check_insufficient_budget(
        self, request: ReservationRequest, totals_by_budget: list[BudgetTotals]
    ) -> InsufficientBudget:
        """Raise `Refused` if waiting cannot help. Otherwise return the budget to wait for."""
        if request.may_clamp:
            pairs = zip(request.budgets, totals_by_budget, strict=True)
            amounts = (b.limit.amount - sum(t) for b, t in pairs if b.rule.on_limit == "clamp")
            available_amount = min(amounts, default=request.required_amount)
            if available_amount < request.required_amount:
                raise ClampRequired(available_amount)
        insufficient = find_insufficient_budget(
            request.budgets, totals_by_budget, request.required_amount
        )
        budget, totals, is_final = insufficient
        if not is_final:
            return insufficient
        # Otherwise an invalid key with an estimate above the limit could trigger an alert.
        is_mostly_spent = 2 * (totals.spent + totals.pending) > budget.limit.amount
        if self._alerter and (request.is_authenticated or is_mostly_spent):
            self._alerter.record_refusal(budget, totals)
        raise insufficient.build_refusal(request.reservation.amount)
