"""The state machine of one upstream call, from its reservation to its settlement."""

import threading
from collections.abc import Sequence
from copy import copy
from enum import Enum
from time import perf_counter

from msgspec.structs import replace

from payonce.budget.refusal import (
    AdmissionCancelled,
    ClampRequired,
    Refused,
    build_budget_refusal,
    build_refusing_budget,
    build_unavailable_refusal,
    describe_attempt,
)
from payonce.budget.store import BudgetTotals
from payonce.config.budget_rule import build_model_names
from payonce.formats.meter import ResponseMeter, is_accepted
from payonce.formats.values import Json
from payonce.ledger.records import AttemptRecord
from payonce.pipeline import clamping, disconnects
from payonce.pipeline.admission import generate_id, prepare_plan
from payonce.pipeline.failures import DISCONNECTED, NEVER_SENT, ClassifiedError, classify_exception
from payonce.pipeline.plan import AttemptPlan
from payonce.pipeline.settlement import (
    NO_ERROR,
    AttemptOutcome,
    HostReportedUsage,
    count_attempt,
    is_usage_option_rejected,
    release_record,
    settle_record,
)
from payonce.utils.concurrency import run_in_thread
from payonce.utils.money import to_nanos, to_usd

# The `buffer_limit` of a meter for an error response, whose body shows whether it was billed.
ERROR_BYTES = 1 << 16

_NO_SECRET_MESSAGE = "the digest secret has not been loaded from PAYONCE_DIR or Redis yet"

AttemptError = BaseException | ClassifiedError | str | None


class AttemptState(Enum):
    """ADMITTING leads to RUNNING, REFUSED or WITHDRAWN, and RUNNING to ENDED or WITHDRAWN."""

    ADMITTING = "admitting"
    RUNNING = "running"
    ENDED = "ended"
    REFUSED = "refused"
    WITHDRAWN = "withdrawn"


class Attempt:
    """Created by `RequestContext.admit`. The host calls `take_body`, `set_response`, `finish`."""

    state = AttemptState.ADMITTING
    status: int | None = None
    meter: ResponseMeter | None = None
    # Nanodollars that count against the request's budget: the reservation, cost or exposure.
    amount = 0
    wait_seconds = 0.0
    # The body requests a usage chunk that the client did not request and must not receive.
    hides_usage = False
    # The call failed, possibly because of the added `stream_options`.
    usage_was_rejected = False
    # It was still open when the request's latest attempt, other than a side call, started.
    overlaps_latest = False
    # Nanodollars in the tightest budget after the reservation.
    _available_budget: int | None = None
    _has_waited = False
    _is_cancelled = False
    # The ledger has this attempt's record, so a later result is written as a reconciliation.
    _is_recorded = False
    # The record at a disconnect. Usage that arrives later replaces it.
    _pending_record: AttemptRecord | None = None
    # For an unauthenticated caller under a total budget: the maximum exposure, in nanodollars,
    # if no upstream status arrives.
    _max_exposure: int | None = None
    # `_pending_record` has `_max_exposure` in place of its full exposure.
    _is_exposure_capped = False

    def __init__(self, plan: AttemptPlan, span: object) -> None:
        """`span` is the host's tracing span."""
        self.record = plan.record
        self.route = route = plan.route
        self.target = route.target
        self.api_format = route.api_format
        self.is_host_call = route.is_host_call
        self._plan = plan
        self._services = plan.services
        self._caller = plan.info.caller
        self._span = span
        self._start_time = perf_counter()
        # Never held across an await. Reentrant, because a finalizer can run at any point.
        self._lock = threading.RLock()

    @property
    def is_open(self) -> bool:
        return self.state is AttemptState.RUNNING or self.state is AttemptState.ADMITTING

    @property
    def succeeded(self) -> bool:
        if self.state is not AttemptState.ENDED or self.record.error_class:
            return False
        return is_accepted(self.status, self.meter.uncacheable_reason if self.meter else None)

    @property
    def failed(self) -> bool:
        return self.state in (AttemptState.ENDED, AttemptState.REFUSED) and not self.succeeded

    @property
    def remaining_budget(self) -> int | None:
        """Nanodollars in the tightest budget, with this attempt counted at `amount`."""
        if self._available_budget is None:
            return None
        return max(self._available_budget + self._plan.estimate.reserved_amount - self.amount, 0)

    # Reserve

    async def reserve_budget(
        self, body: Json | None, timeout: float, earlier: Sequence["Attempt"]
    ) -> None:
        """Reserve the estimated cost of `body` within `timeout` seconds, or raise Refused.

        `earlier` are the request's previous attempts, which count against its per-request limit.
        """
        plan, services, caller = self._plan, self._services, self._caller
        try:
            await prepare_plan(plan, body)
            self.amount, self.hides_usage = plan.estimate.reserved_amount, plan.hides_usage
            refusal = plan.refusal
            if plan.options.enforce and refusal is None:
                if services.budgets.per_request is not None:
                    refusal = self._check_request_limit(services.budgets.per_request, earlier)
                is_unavailable = not services.secret.is_usable and services.budgets.has_any
                if refusal is None and is_unavailable and not services.budgets.allows_store_errors:
                    refusal = build_unavailable_refusal(_NO_SECRET_MESSAGE)
            if plan.options.enforce and services.is_observe_mode:
                await self._record_would_refuse(refusal)
            elif refusal:
                raise refusal
            await self._reserve_estimate(timeout)
        except Refused as error:
            self._record_refusal(error)
            raise
        except BaseException as error:
            self.state = AttemptState.WITHDRAWN
            if isinstance(error, AdmissionCancelled):
                raise _build_request_ended_refusal() from None
            raise
        with self._lock:
            # Whether an attempt may outlive its request must not depend on the store's latency.
            may_outlive_request = plan.options.ends_itself and not self._has_waited
            is_cancelled = self._is_cancelled and not may_outlive_request
            self.state = AttemptState.RUNNING
        if is_cancelled:
            await self.withdraw()
            raise _build_request_ended_refusal()
        if services.budgets.has_total and not caller.is_accepted:
            try:
                self._max_exposure = await services.budgets.get_max_exposure(self.record)
            except BaseException:
                self.abandon(NEVER_SENT)
                raise
        self._start_time = perf_counter()

    async def _reserve_estimate(self, timeout: float) -> None:
        """Other attempts may reserve in between, so the output limit can be lowered repeatedly."""
        options, services = self._plan.options, self._services
        may_clamp, wait_start = options.may_clamp, perf_counter()
        while True:
            try:
                self._available_budget = await services.budgets.reserve(
                    self.record,
                    self._caller,
                    enforce=options.enforce and not services.is_observe_mode,
                    wait=max(timeout - self.wait_seconds, 0),
                    is_cancelled=self._poll_cancellation,
                    reject_if_exhausted=self.record.estimated_cost_usd is None,
                    may_clamp=may_clamp,
                )
                return
            except ClampRequired as required:
                may_clamp = await self._clamp_plan(self._plan, required.available_amount)
                self.amount = self._plan.estimate.reserved_amount
            finally:
                if self._has_waited:
                    self.wait_seconds = perf_counter() - wait_start

    async def _clamp_plan(self, plan: AttemptPlan, available_amount: int) -> bool:
        if plan.info.parsed_body.is_large:
            pool = self._services.executor
            return await run_in_thread(clamping.clamp_plan, plan, available_amount, pool=pool)
        return clamping.clamp_plan(plan, available_amount)

    def cancel_admission(self) -> None:
        with self._lock:
            self._is_cancelled = True

    def take_body(self) -> Json:
        """Return the body to send, once. A parsed body is too large to keep during the call."""
        body, self._plan.body = self._plan.body, {}
        return body

    def _poll_cancellation(self) -> bool:
        """The budget service calls this only while it waits for budget."""
        self._has_waited = True
        return self._is_cancelled

    def _check_request_limit(self, limit: int, earlier: Sequence["Attempt"]) -> Refused | None:
        spent = reserved = pending = 0
        for attempt in earlier:
            if attempt.is_open:
                reserved += attempt.amount
            elif attempt.record.settlement_state == "settled":
                spent += attempt.amount
            elif attempt.state is AttemptState.ENDED:
                pending += attempt.amount
        if spent + reserved + pending + self.amount <= limit:
            return None
        totals = BudgetTotals(spent, reserved, pending)
        return build_budget_refusal(build_refusing_budget("request", limit, totals), self.amount)

    async def _record_would_refuse(self, refusal: Refused | None) -> None:
        refusal = refusal or await self._services.budgets.would_refuse(
            self.record, self._caller, reject_if_exhausted=self.record.estimated_cost_usd is None
        )
        if refusal and refusal.is_from_clamp_rule and self._plan.options.may_clamp:
            plan = replace(self._plan, record=copy(self.record))
            if await self._clamp_plan(plan, 0):
                refusal = await self._services.budgets.would_refuse(plan.record, self._caller)
        if refusal:
            self.record.would_refuse, self.record.refused_by = refusal.reason, refusal.budget

    def _record_refusal(self, refusal: Refused) -> None:
        record, services = self.record, self._services
        if record.model_id and (refusal.budget or record.is_fallback):
            refusal.append_sentence(describe_attempt(record))
        if refusal.is_from_clamp_rule and (sentence := clamping.describe_clamp(self._plan)):
            refusal.append_sentence(sentence)
        record.refused_by, record.output_limit = refusal.budget, None
        record.settlement_state = "refused"
        record.error_class = refusal.reason
        record.state_pointer_forwarded = False
        record.cache_hint_sent = "none"
        record.exposure_usd = None
        self.amount = 0
        self.state = AttemptState.REFUSED
        services.counters.counts["refusals", refusal.reason] += 1
        count_attempt(services.counters, record, 0, is_first_result=True)
        if self._caller.is_accepted or services.auth_cache.may_record(is_refusal=True):
            services.ledger.write(record)
            if self._span is not None:
                services.tracing.record_span(self._span, record)

    # Settle

    def set_response(
        self,
        status: int | None,
        meter: ResponseMeter | None = None,
        *,
        provider_family: str | None = None,
    ) -> None:
        """Call when the response starts. For an error, `meter` should buffer `ERROR_BYTES`."""
        if self.state is AttemptState.RUNNING:
            self.status = status
            self.meter = meter
            if provider_family:
                self.record.provider_family = provider_family

    async def finish(
        self, error: AttemptError = None, host_usage: HostReportedUsage | None = None
    ) -> None:
        """Write the record and settle the reservation. `error` is why the call failed, if it did.

        Only the first call has an effect, unless it was a disconnect and usage has arrived since.
        """
        if not self._record_result(error, host_usage):
            return
        services, record = self._services, self.record
        is_released = record.settlement_state == "released"
        if is_released and self._is_unauthenticated_rejection and self._pending_record is None:
            await self._withdraw_reservation()
            return
        try:
            await services.budgets.settle(record)
        finally:
            # This must also run after a cancellation, or no poll could settle the job.
            if record.provider_response_id and self.meter:
                if self.meter.state.is_running:
                    await services.metadata.record_job(record, self._plan.calculator)
                elif self.api_format.stores_responses and services.budgets.has_any:
                    await services.metadata.record_history(record)

    def abandon(self, error: AttemptError, host_usage: HostReportedUsage | None = None) -> None:
        """Like `finish`, for code that cannot await. The maintenance thread settles."""
        if self._record_result(error, host_usage):
            self._services.budgets.defer_settlement(self.record)

    async def withdraw(self) -> None:
        """Release the reservation of a call that will not be made. No record is written."""
        with self._lock:
            if self.state is not AttemptState.RUNNING:
                return
            self.state = AttemptState.WITHDRAWN
        self.amount = 0
        release_record(self.record)
        if self._pending_record is None:
            await self._withdraw_reservation()
            return
        if self._is_recorded:
            self._write_reconciliation()
        await self._services.budgets.settle(self.record)

    def _record_result(self, error: AttemptError, host_usage: HostReportedUsage | None) -> bool:
        """Write the ledger record, from which crash recovery can redo the settlement.

        Returns False if the attempt has no new result to settle.
        """
        record, services = self.record, self._services
        with self._lock:
            is_first_result = self.state is AttemptState.RUNNING
            if not (is_first_result or self._has_late_usage):
                return False
            self.state = AttemptState.ENDED
            failure = NO_ERROR if error is None else classify_exception(error)
            seconds = perf_counter() - self._start_time
            outcome = AttemptOutcome(self.status, self.meter, failure, seconds, host_usage)
            self.amount = settle_record(self._plan, record, outcome)
        self.status = record.status
        if record.error_class or record.settlement_state != "settled":
            self._handle_failure(outcome)

        if self._is_recorded:
            if record.settlement_state != "pending":
                self._write_reconciliation()
        elif (
            self._caller.is_accepted
            or not self.is_record_optional
            or services.auth_cache.may_record(is_refusal=False)
        ):
            self._is_recorded = True
            services.ledger.write(record)
        elif not (self.amount and self._is_budgeted):
            # With no ledger record and no budget, nothing needs the pending amount.
            self.amount = 0
            release_record(record)
        count_attempt(services.counters, record, self.amount, is_first_result=is_first_result)
        if self._span is not None and is_first_result and self._is_recorded:
            services.tracing.record_span(self._span, record)
        return True

    # Failures and disconnects

    def _handle_failure(self, outcome: AttemptOutcome) -> None:
        record = self.record
        if self._exceeds_max_exposure(self.amount, outcome):
            self._set_exposure(self._max_exposure or 0)
        if self.hides_usage:
            self.usage_was_rejected = is_usage_option_rejected(record, outcome, self.amount)
        if record.settlement_state == "pending":
            if self._is_exposure_capped and 200 <= (record.status or 0) < 300:
                self._release_capped_record()
            if self._pending_record is not None:
                # Neither the ledger nor the store changes the amount of a pending attempt.
                self._set_exposure(to_nanos(self._pending_record.exposure_usd or 0))
            elif record.error_class == DISCONNECTED:
                self._pending_record = copy(record)
        if self._is_unauthenticated_rejection:
            self._services.budgets.count_unauthenticated_rejection()

    def _release_capped_record(self) -> None:
        """A 2xx status lifts the cap. A pending amount is final, so the attempt gets a new id."""
        capped_record, services = self._pending_record, self._services
        assert capped_record is not None
        release_record(capped_record)
        if self._is_recorded:
            services.ledger.write(disconnects.build_reconciliation(capped_record, services.clock()))
        services.budgets.defer_settlement(capped_record)
        self.record.attempt_id = generate_id(services.rng)
        self._pending_record, self._is_recorded, self._is_exposure_capped = None, False, False

    def _exceeds_max_exposure(self, amount: int, outcome: AttemptOutcome) -> bool:
        limit = self._max_exposure
        return limit is not None and amount > limit and not outcome.has_upstream_status

    def _set_exposure(self, amount: int) -> None:
        self.amount = amount
        if self.record.estimated_cost_usd is not None:
            self.record.exposure_usd = to_usd(amount)

    def handle_request_close(self, *, is_accepted: bool) -> None:
        """End the attempt as disconnected, unless its host is still going to finish it."""
        self.cancel_admission()
        is_over = self.meter is not None and (self.meter.finished or not is_accepted)
        if is_over or not self._plan.options.ends_itself:
            self.abandon(DISCONNECTED)

    def get_detach_timeout(self) -> float:
        """Return the seconds for which the call should continue after a disconnect, or 0."""
        if self.state is not AttemptState.RUNNING:
            return 0
        if disconnects.has_finish_reason(self.meter):
            return disconnects.STREAM_USAGE_TIMEOUT
        is_billed = disconnects.is_billed_after_disconnect(self.record, self._plan.estimate)
        # A capped exposure may be 0, so a valid key must get its status and become authenticated.
        needs_status = self.is_host_call and self._max_exposure is not None and not self.status
        if (is_billed or needs_status) and self._is_budgeted:
            return disconnects.DETACHED_CALL_TIMEOUT
        return 0

    async def mark_pending(self) -> None:
        """Replace the reservation with the exposure at a disconnect. The attempt keeps running."""
        if not self._is_budgeted or disconnects.has_finish_reason(self.meter):
            return
        services = self._services
        with self._lock:
            if self.state is not AttemptState.RUNNING or (self.status or 0) >= 300:
                return
            record = copy(self.record)
            seconds = perf_counter() - self._start_time
            outcome = AttemptOutcome(
                self.status, self.meter, ClassifiedError(DISCONNECTED), seconds
            )
            exposure = settle_record(self._plan, record, outcome)
            if record.settlement_state != "pending":
                return
            if self._exceeds_max_exposure(exposure, outcome):
                self._is_exposure_capped = True
                record.exposure_usd = to_usd(self._max_exposure or 0)
            self._pending_record = record
            is_optional = not self._caller.is_accepted and disconnects.is_early_disconnect(record)
            # The second line is the reconciliation.
            if not is_optional or services.auth_cache.may_record(is_refusal=False, line_count=2):
                self._is_recorded = True
                services.ledger.write(record)
        await services.budgets.settle(record)

    async def _withdraw_reservation(self) -> None:
        if await self._services.budgets.withdraw(self.record):
            # This worker was paused, and another one recorded the attempt as pending.
            release_record(self.record)
            self._write_reconciliation()

    def _write_reconciliation(self) -> None:
        services = self._services
        services.ledger.write(disconnects.build_reconciliation(self.record, services.clock()))

    @property
    def is_record_optional(self) -> bool:
        """Whether its ledger lines count against the hourly limit for unauthenticated callers."""
        if self._caller.is_accepted:
            return False
        return self._is_unauthenticated_rejection or disconnects.is_early_disconnect(self.record)

    @property
    def _is_unauthenticated_rejection(self) -> bool:
        if self._caller.is_accepted or self.record.settlement_state != "released":
            return False
        return 300 <= (self.status or 0) < 500 or self.record.error_class == NEVER_SENT

    @property
    def _has_late_usage(self) -> bool:
        """The host kept reading after a disconnect had ended the attempt, and reached the usage."""
        if self.state is not AttemptState.ENDED or self.record.error_class != DISCONNECTED:
            return False
        return self.meter is not None and self.meter.usage is not None

    @property
    def _is_budgeted(self) -> bool:
        names = build_model_names(self.record.model_alias, self.target.model)
        return self._services.budgets.applies_to(self._caller, names)


def _build_request_ended_refusal() -> Refused:
    message = "The request ended while this attempt was being admitted, so it was not made."
    return Refused(message, code="request_ended", status=499)
