"""`BudgetService`: reserves an attempt's estimate and settles its cost."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

import msgspec

from payonce.budget.alerts import BudgetAlerter
from payonce.budget.cardinality import CardinalityLimiter
from payonce.budget.host_limits import HostBudgetTracker
from payonce.budget.records import (
    build_settlement_update,
    encode_compact_record,
    get_model_names,
    get_payers,
)
from payonce.budget.refusal import (
    AdmissionCancelled,
    ClampRequired,
    Refused,
    build_unavailable_refusal,
    redact_total_amounts,
)
from payonce.budget.reservation import BudgetReserver, ReservationRequest, find_insufficient_budget
from payonce.budget.rule_manager import BudgetRuleManager
from payonce.budget.rules import TOTAL_ACCOUNT, AppliedBudget
from payonce.budget.store import (
    TOTAL,
    UNAUTHENTICATED,
    BudgetStore,
    Reservation,
    RuleStore,
    SettlementUpdate,
)
from payonce.config.policy import Policy
from payonce.config.settings import Settings
from payonce.ledger.digests import KeyedDigests
from payonce.ledger.records import AttemptRecord
from payonce.ledger.writer import format_timestamp, get_period_name
from payonce.telemetry.counters import MetricCounters
from payonce.tenants.callers import BudgetAccount, ResolvedCaller
from payonce.tenants.names import NameStore
from payonce.utils.concurrency import run_sync, would_block_event_loop
from payonce.utils.errors import StoreError
from payonce.utils.lru import memoize
from payonce.utils.money import to_nanos

# Whether a rule applies does not depend on the date.
_ARBITRARY_DAY = "2000-01-01"
_MAX_CACHE_ENTRIES = 16_384
# A cache miss saves the caller's aliases again, which prevents their eviction from the name store.
_CACHE_TTL = 60
_MAX_DEFERRED_UPDATES = 100_000
_DEFERRED_UPDATES_PER_TICK = 1000


class BudgetService:
    """The request pipeline's interface to the budgets. Amounts are nanodollars."""

    def __init__(
        self,
        store: BudgetStore,
        rule_store: RuleStore,
        name_store: NameStore,
        settings: Settings,
        counters: MetricCounters,
        worker_id: str,
        clock: Callable[[], float],
    ) -> None:
        self.rules = BudgetRuleManager(rule_store, name_store, settings)
        self.has_total = settings.budget_total is not None
        self.per_request: int | None = None
        if settings.budget_per_request is not None:
            self.per_request = to_nanos(settings.budget_per_request)
        self.allows_store_errors = settings.budget_on_store_error == "allow"
        self._total_limit = to_nanos(settings.budget_total or 0)
        self._store = store
        self._settings = settings
        self._counters = counters
        self._worker_id = worker_id
        self._clock = clock
        self._deferred_updates: deque[SettlementUpdate] = deque()
        self._host_budgets = HostBudgetTracker(store, name_store)
        url = settings.alert_url.get_secret_value() if settings.alert_url else None
        self._alerter = BudgetAlerter(url, store, counters.record_error)
        self._has_alert_url = url is not None
        self._reserver = BudgetReserver(store, self._alerter if url else None)
        self._start_day(_ARBITRARY_DAY)

    def apply_policy(self, policy: Policy, digests: KeyedDigests) -> None:
        self.rules.apply_policy(policy, digests)

    @property
    def has_any(self) -> bool:
        if self.per_request is not None or self._settings.budget_source:
            return True
        return self.rules.current.has_enforced

    def applies_to(self, caller: ResolvedCaller, models: str) -> bool:
        """Whether a budget can refuse. `models` is from `build_model_names`, or `ANY_MODEL`."""
        if self.per_request is not None or self.has_total or caller.limits:
            return True
        return self.has_any and bool(self._select_budgets(caller, models, _ARBITRARY_DAY))

    async def reserve(
        self,
        record: AttemptRecord,
        caller: ResolvedCaller,
        *,
        enforce: bool = True,
        wait: float = 0,
        is_cancelled: Callable[[], bool] = lambda: False,
        reject_if_exhausted: bool = False,
        may_clamp: bool = False,
    ) -> int | None:
        """Reserve the estimate. Return the lowest remaining budget, or None if none applies.

        Waits up to `wait` seconds for other reservations to end, polling `is_cancelled`. After
        `Refused` or `AdmissionCancelled`, nothing is reserved. `reject_if_exhausted` refuses an
        attempt without an estimate once a budget is spent. An attempt that no budget applies to
        is admitted even if the store fails. With `may_clamp`, it can raise `ClampRequired`.
        """
        reservation = self._build_reservation(record, caller)
        required_amount = 0
        if enforce:
            required_amount = _get_required_amount(record, reservation, reject_if_exhausted)
        if required_amount and not (self.rules.is_loaded or self.allows_store_errors):
            raise build_unavailable_refusal("budget_rules")
        is_limited = bool(required_amount and caller.limits)
        available_amount = None
        try:
            budgets = []
            if required_amount:
                budgets = await self._collect_budgets(caller, reservation.models, record.time)
            is_limited = bool(budgets)
            if is_limited:
                request = _build_request(reservation, required_amount, budgets, caller, may_clamp)
                available_amount = await self._reserve_within_limits(request, wait, is_cancelled)
            else:
                await self._store.reserve(reservation, ())
        except StoreError as error:
            self._counters.record_error(error.error_code, error)
            # If the attempt proceeds, its settlement inserts it once the store is available.
            if is_limited and not self.allows_store_errors:
                if error.uncertain:
                    self._defer_update(SettlementUpdate(reservation, "released", 0))
                raise build_unavailable_refusal(error.error_code) from error
        except (Refused, AdmissionCancelled, ClampRequired):
            raise
        except BaseException:
            self._defer_update(SettlementUpdate(reservation, "released", 0))
            raise
        if required_amount and self.rules.current.has_alerts:
            budgets = self._select_budgets(caller, reservation.models, record.time, enforced=False)
            self._alerter.watch_budgets(record.attempt_id, budgets)
        return available_amount

    async def would_refuse(
        self, record: AttemptRecord, caller: ResolvedCaller, *, reject_if_exhausted: bool = False
    ) -> Refused | None:
        """A dry run of `reserve`. It ignores open reservations, which `reserve` would wait for."""
        reservation = self._build_reservation(record, caller)
        required_amount = _get_required_amount(record, reservation, reject_if_exhausted)
        if not required_amount:
            return None
        try:
            budgets = await self._collect_budgets(caller, reservation.models, record.time)
            if not budgets:
                return None
            totals = await self._store.get_totals_by_limit([budget.limit for budget in budgets])
        except StoreError as error:
            self._counters.record_error(error.error_code, error)
            return None if self.allows_store_errors else build_unavailable_refusal(error.error_code)
        insufficient = find_insufficient_budget(budgets, totals, required_amount)
        return insufficient.build_refusal(reservation.amount) if insufficient.is_final else None

    async def get_max_exposure(self, record: AttemptRecord) -> int:
        """Return the amount that an unauthenticated caller's reserved attempt may leave pending.

        The other reservations of such callers count in full, since each may become pending too.
        """
        period = get_period_name(record.time[:10], self._settings.budget_period)
        try:
            totals = await self._store.get_totals(UNAUTHENTICATED, period)
        except StoreError as error:
            self._counters.record_error(error.error_code, error)
            return 0
        reserved_by_others = max(totals.held - to_nanos(record.estimated_cost_usd or 0), 0)
        # Just under half, at which `_check_unauthenticated_share` would refuse every new caller.
        max_share = (self._total_limit - 1) // 2
        return max(max_share - totals.pending - reserved_by_others, 0)

    async def settle(self, record: AttemptRecord) -> None:
        """If the store fails, the maintenance thread retries the settlement."""
        await self._apply_update(self._build_update(record))
        if self._has_alert_url or self.rules.current.has_alerts:
            self._alerter.record_settlement(record)

    def defer_settlement(self, record: AttemptRecord) -> None:
        self._defer_update(self._build_update(record))
        self._alerter.record_settlement(record)

    async def withdraw(self, record: AttemptRecord) -> bool:
        """Delete the reservation. Return whether crash recovery had recorded the attempt."""
        update = SettlementUpdate(build_settlement_update(record).reservation, "released", 0)
        return await self._apply_update(update, withdraw=True)

    def count_unauthenticated_rejection(self) -> None:
        self._counters.counts["strangers_rejected",] += 1

    async def read_gauges(self) -> dict[str, int]:
        """Return the limit and totals of the total budget, omitting those that cannot be read."""
        gauges = {"limit": self._total_limit} if self.has_total else {}
        period = get_period_name(format_timestamp(self._clock()), self._settings.budget_period)
        try:
            gauges |= (await self._store.get_totals(TOTAL, period))._asdict()
        except StoreError as error:
            # Lost totals need no rebuild if no budget is configured.
            if self.has_any or error.error_code != "budget_lost":
                self._counters.record_error(error.error_code, error)
        return gauges

    def run_maintenance(self) -> None:
        if time.monotonic() > self._cache_expiry:
            self._reset_caches()
        # The callbacks run in reverse order, even if an earlier step raises.
        with ExitStack() as steps:
            steps.callback(self._alerter.run_maintenance)
            steps.callback(self._host_budgets.flush_snapshots)
            steps.callback(self.rules.sync_aliases)
            steps.callback(self._flush_deferred_updates)
            run_sync(self.rules.reload_rules())

    def close(self) -> None:
        if self._deferred_updates:
            detail = f"{len(self._deferred_updates)} at shutdown; run `payonce reconcile --rebuild`"
            self._counters.record_error("settlement_dropped", detail)
        self._alerter.close()

    def _build_reservation(self, record: AttemptRecord, caller: ResolvedCaller) -> Reservation:
        day = record.time[:10]
        if day != self._day:
            self._start_day(day)
        rules, tracked_record = self.rules.current, record
        if record.end_user or record.session or record.tags:
            tracked_record = self._cardinality.remove_untracked_names(record, caller, rules)
        payers = get_payers(tracked_record, rules.extra_periods)
        if self.has_total and not caller.is_accepted:
            payers += (UNAUTHENTICATED,)
        amount = to_nanos(record.estimated_cost_usd or 0)
        models = self._get_charged_models(
            self.rules.version, get_model_names(record), record.tenant, amount > 0
        )
        return Reservation(
            record.attempt_id,
            day,
            payers,
            amount,
            self._worker_id,
            time.time(),
            encode_compact_record(record),
            models,
        )

    async def _collect_budgets(
        self, caller: ResolvedCaller, models: str, timestamp: str
    ) -> list[AppliedBudget]:
        budgets = self._select_budgets(caller, models, timestamp)
        if caller.limits:
            day = timestamp[:10]
            return await self._host_budgets.build_budgets(caller, self.rules.digests, day) + budgets
        return budgets

    def _select_budgets(
        self, caller: ResolvedCaller, models: str, timestamp: str, *, enforced: bool = True
    ) -> list[AppliedBudget]:
        """Return the rules' budgets that can refuse, or else those that only alert."""
        hour, rules = timestamp[:13], self.rules.current
        budgets = self._get_budgets(
            self.rules.version, caller.accounts, models, hour, caller.is_accepted, enforced
        )
        if caller.session and "session" in rules.levels:
            found = rules.find_budgets((caller.session,), models, hour)
            return [each for each in found if each.rule.is_enforced == enforced] + budgets
        return budgets

    async def _reserve_within_limits(
        self, request: ReservationRequest, timeout: float, is_cancelled: Callable[[], bool]
    ) -> int:
        reservation = request.reservation
        if UNAUTHENTICATED in reservation.payers:
            await self._check_unauthenticated_share(reservation.day)
        result = None
        # An attempt that is able to wait must not overtake the queued ones.
        if not self._reserver.queues.waiters_by_key or timeout <= 0 or would_block_event_loop():
            result = await self._store.reserve(reservation, request.limits, request.rank)
        if result is None or not result.is_reserved:
            if would_block_event_loop():
                timeout = 0
            result = await self._reserver.wait_and_reserve(request, result, timeout, is_cancelled)
        if self._has_alert_url:
            self._alerter.record_reservation(reservation, request.budgets, result.totals)
        pairs = zip(request.budgets, result.totals, strict=True)
        available_amount = min([budget.limit.amount - sum(totals) for budget, totals in pairs])
        return max(available_amount - reservation.amount, 0)

    async def _check_unauthenticated_share(self, day: str) -> None:
        """Refuse unauthenticated callers once their pending amount is half the total budget."""
        period = get_period_name(day, self._settings.budget_period)
        pending = (await self._store.get_totals(UNAUTHENTICATED, period)).pending
        if pending and 2 * pending >= self._total_limit:
            raise redact_total_amounts()

    def _build_update(self, record: AttemptRecord) -> SettlementUpdate:
        update = build_settlement_update(record, self.rules.current.extra_periods)
        reservation = update.reservation
        models = ""
        if update.amount:
            version = self.rules.version
            models = self._get_charged_models(version, reservation.models, record.tenant, True)
        if models == reservation.models:
            return update
        return update._replace(reservation=msgspec.structs.replace(reservation, models=models))

    async def _apply_update(self, update: SettlementUpdate, *, withdraw: bool = False) -> bool:
        """Return whether `withdraw` found the attempt already recorded by crash recovery."""
        was_recovered = False
        try:
            if withdraw:
                was_recovered = await self._store.withdraw(update.reservation.attempt_id)
            if was_recovered or not withdraw:
                await self._store.settle(update)
        except StoreError as error:
            self._counters.record_error(error.error_code, error)
            self._defer_update(update)
        except BaseException:
            self._defer_update(update)
            raise
        queues = self._reserver.queues
        if queues.waiters_by_key:
            queues.notify_scopes({TOTAL, *update.reservation.payers})
        return was_recovered

    def _defer_update(self, update: SettlementUpdate) -> None:
        """If this worker dies before the retry, crash recovery settles from the ledger."""
        if len(self._deferred_updates) < _MAX_DEFERRED_UPDATES:
            self._deferred_updates.append(update)
        else:
            self._counters.record_error("settlement_dropped", "run `payonce reconcile --rebuild`")

    def _flush_deferred_updates(self) -> None:
        for _ in range(min(len(self._deferred_updates), _DEFERRED_UPDATES_PER_TICK)):
            run_sync(self._store.settle(self._deferred_updates[0]))
            self._deferred_updates.popleft()

    def _start_day(self, day: str) -> None:
        self._cardinality = CardinalityLimiter(limit_end_users=self._settings.redis_url is not None)
        self._reset_caches()
        self._day = day

    def _reset_caches(self) -> None:
        """Both caches have `rules.version` in their keys, so a rule change applies at once."""
        self._get_budgets = memoize(_MAX_CACHE_ENTRIES)(self._find_budgets)
        self._get_charged_models = memoize(_MAX_CACHE_ENTRIES // 16)(self._resolve_charged_models)
        self._cache_expiry = time.monotonic() + _CACHE_TTL

    def _find_budgets(
        self,
        rules_version: int,
        accounts: tuple[BudgetAccount, ...],
        models: str,
        hour: str,
        record_aliases: bool,
        enforced: bool,
    ) -> list[AppliedBudget]:
        if record_aliases:
            self.rules.record_aliases(accounts)
        budgets = self.rules.current.find_budgets((*accounts, TOTAL_ACCOUNT), models, hour)
        return [budget for budget in budgets if budget.rule.is_enforced == enforced]

    def _resolve_charged_models(
        self, rules_version: int, models: str, tenant: str | None, is_priced: bool
    ) -> str:
        rules = self.rules.current
        return self._cardinality.resolve_models(models, tenant, rules, is_priced=is_priced)


def _get_required_amount(
    record: AttemptRecord, reservation: Reservation, reject_if_exhausted: bool
) -> int:
    """Without an estimate, requiring one nanodollar tests whether a budget is exhausted."""
    if record.estimated_cost_usd is None:
        return int(reject_if_exhausted)
    return reservation.amount


def _build_request(
    reservation: Reservation,
    required_amount: int,
    budgets: list[AppliedBudget],
    caller: ResolvedCaller,
    may_clamp: bool,
) -> ReservationRequest:
    limits = [budget.limit for budget in budgets]
    if margin := required_amount - reservation.amount:
        limits = [limit._replace(amount=limit.amount - margin) for limit in limits]
    rank = None
    if limits[-1].scope == TOTAL:
        # Authenticated callers have priority. The others follow in order of arrival.
        rank = 0 if caller.is_accepted else int(reservation.created_at * 1000)
    return ReservationRequest(
        reservation, required_amount, budgets, limits, rank, caller.is_accepted, may_clamp
    )
