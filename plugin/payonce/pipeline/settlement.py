"""The settle step, which ends an attempt in one of three states.

`settled`: its usage or cost is known. `released`: it was not billed. `pending`: its cost is
unknown, so its exposure, a high estimate of that cost, counts against the budgets.
"""

import msgspec
from msgspec import Struct

from payonce.budget.failure_billing import is_failure_unbilled
from payonce.config.policy import PromptCachePolicy
from payonce.fallback.conversations import DEFAULT_TTL
from payonce.formats.error_billing import ErrorFields, may_reject_stream_options, parse_error_fields
from payonce.formats.meter import ResponseMeter
from payonce.formats.usage import TokenUsage
from payonce.ledger.records import COUNTERS, AttemptRecord, CacheOutcome
from payonce.pipeline.failures import CLIENT_CLOSED_REQUEST, NEVER_SENT, ClassifiedError
from payonce.pipeline.plan import AttemptPlan
from payonce.telemetry.counters import MetricCounters
from payonce.utils.money import to_nanos, to_usd

NO_ERROR = ClassifiedError()

_MAX_RESPONSE_ID_LENGTH = 512
_TOKEN_LABELS = tuple((field, field.removesuffix("_tokens")) for field in COUNTERS)


class HostReportedUsage(Struct, frozen=True):
    """The host's data about a call whose response no meter could read."""

    # Only counts that the provider reported, never the host's estimate.
    usage: TokenUsage | None = None
    usage_source: str | None = None
    # Nanodollars. Used if payonce cannot calculate the cost.
    cost: int | None = None
    # The part of `cost` that is the host's margin.
    margin: int = 0
    response_id: str = ""


_NO_HOST_USAGE = HostReportedUsage()


class AttemptOutcome(Struct, frozen=True):
    status: int | None
    meter: ResponseMeter | None
    failure: ClassifiedError
    seconds: float
    host_usage: HostReportedUsage | None = None

    @property
    def has_upstream_status(self) -> bool:
        """False if there is no status, or the host chose it for a connection that failed."""
        status = self.status or self.failure.status
        if status is None or status == CLIENT_CLOSED_REQUEST:
            return False
        return status < 400 or self.failure.error_class is None

    def parse_error(self, status: int) -> ErrorFields:
        body = (self.meter.body if self.meter else None) or self.failure.body
        return parse_error_fields(status, body, self.failure.error_type)


def settle_record(plan: AttemptPlan, record: AttemptRecord, outcome: AttemptOutcome) -> int:
    """Complete `record` from `outcome`, and return its cost or exposure in nanodollars."""
    meter, host_usage = outcome.meter, outcome.host_usage or _NO_HOST_USAGE
    record.status = status = outcome.status or outcome.failure.status
    record.error_class = _get_error_class(status, outcome)
    record.latency_ms = round(outcome.seconds * 1000, 3)
    response_id = host_usage.response_id or (meter.state.response_id if meter else "")
    record.provider_response_id = response_id[:_MAX_RESPONSE_ID_LENGTH] or None

    amount = 0
    if status is not None and 200 <= status < 300:
        amount = _charge_usage(plan, record, meter, host_usage)
        if record.settlement_state == "settled":
            return amount
    else:
        meter = None
        record.cache_state, record.usage_source = "unknown", None
    if _is_unbilled(plan, status, outcome):
        release_record(record)
        return 0
    estimate, stats = plan.estimate, plan.services.usage_stats
    exposure = plan.calculator.calculate_exposure(estimate, stats, meter, outcome.seconds)
    exposure = max(exposure, min(amount, estimate.reserved_amount))
    if record.estimated_cost_usd is not None:
        record.exposure_usd = to_usd(exposure)
    return exposure


def release_record(record: AttemptRecord) -> None:
    record.settlement_state = "released"
    record.exposure_usd = None


def _charge_usage(
    plan: AttemptPlan,
    record: AttemptRecord,
    meter: ResponseMeter | None,
    host_usage: HostReportedUsage,
) -> int:
    """Mark `record` as settled and return its cost, if the cost is known.

    Otherwise return the probable cost of the reported usage, or 0.
    """
    calculator, is_host_call = plan.calculator, plan.route.is_host_call
    if meter and (billed_model := meter.billed_model):
        if billed_model != calculator.model:
            calculator.set_response_model(billed_model, is_host_call=is_host_call)
        calculator.record_price(record)

    usage = meter.usage if meter else None
    if meter and usage:
        _record_usage(plan, record, usage, "host_response" if is_host_call else "provider")
        record.raw_usage = meter.state.raw_usage
    elif usage := host_usage.usage:
        _record_usage(plan, record, usage, host_usage.usage_source or "host_confirmed")
        record.raw_usage = None
    else:
        record.cache_state, record.usage_source = "unknown", host_usage.usage_source

    billed_usage = None
    if usage or (meter and meter.finished and meter.uncacheable_reason != "error"):
        billed_usage = calculator.get_billed_usage(usage)
    if plan.turn:
        policy = plan.prompt_cache_policy
        ttl = (policy and policy.ttl) or DEFAULT_TTL
        plan.turn.record_response(record, billed_usage, calculator.price, ttl)
    cost, margin = None, 0
    if billed_usage and (charge := calculator.calculate_cost(billed_usage, plan.services.clock())):
        cost, record.cost_source = charge.nanos, charge.source
        margin = charge.nanos - charge.provider_nanos
    elif host_usage.cost is not None and not (usage and _has_fees(usage) and calculator.price):
        cost, record.cost_source = host_usage.cost, "litellm"
        margin = host_usage.margin
    elif usage and billed_usage:
        # Repricing needs these details. Usage on a model with no price settles with no cost.
        record.usage_details = msgspec.to_builtins(billed_usage)
        if calculator.price is not None:
            return max(calculator.estimate_usage_cost(billed_usage), host_usage.cost or 0)
    else:
        return 0
    record.settlement_state = "settled"
    record.exposure_usd = None
    if cost is not None:
        record.cost_usd = to_usd(cost)
        record.provider_cost_usd = to_usd(cost - margin) if margin else record.cost_usd
    return cost or 0


def _record_usage(plan: AttemptPlan, record: AttemptRecord, usage: TokenUsage, source: str) -> None:
    policy = plan.prompt_cache_policy
    record.usage_state = "reported"
    record.usage_source = source
    record.input_tokens = usage.input_tokens
    record.output_tokens = usage.output_tokens
    record.cache_read_tokens = usage.cache_read_tokens
    record.cache_write_tokens = usage.cache_write_tokens
    record.total_tokens = usage.total_tokens
    record.cache_outcome = _get_cache_outcome(usage, policy)
    record.cache_state = "warm" if usage.cache_read_tokens else "cold_assumed"
    if policy:
        missing = tuple(name for name in policy.expected_evidence if getattr(usage, name) is None)
        record.cache_evidence_missing = missing or None
    plan.services.usage_stats.record_usage(plan.estimate, usage)
    if plan.breakpoints:
        plan.breakpoints.record_usage(usage, plan.services.clock())


def _get_cache_outcome(usage: TokenUsage, policy: PromptCachePolicy | None) -> CacheOutcome:
    """Classify the provider's prompt caching. An absent counter gives `unknown`, not `miss`."""
    if usage.cache_read_tokens:
        return "read_write" if usage.cache_write_tokens else "read"
    if usage.cache_write_tokens:
        return "write"
    if policy:
        too_short = usage.input_tokens is not None and usage.input_tokens < policy.min_prefix_tokens
        if policy.mode == "none" or too_short:
            return "ineligible"
    return "unknown" if usage.cache_read_tokens is None else "miss"


def _has_fees(usage: TokenUsage) -> bool:
    """LiteLLM prices an unknown fee at 0, so its cost for such usage would be too low."""
    return not usage.is_billed_per_unit and bool(
        usage.web_searches or usage.uses or usage.delegated
    )


def _get_error_class(status: int | None, outcome: AttemptOutcome) -> str | None:
    meter, error_class = outcome.meter, outcome.failure.error_class
    if status is not None and not 200 <= status < 300:
        return error_class if error_class in (NEVER_SENT, "timeout") else f"http_{status}"
    if meter is None:
        return error_class
    uncacheable_reason = meter.uncacheable_reason
    if uncacheable_reason == "error":
        return "provider_error"
    return None if meter.finished else error_class or uncacheable_reason


def _is_unbilled(plan: AttemptPlan, status: int | None, outcome: AttemptOutcome) -> bool:
    error_class = outcome.failure.error_class
    if error_class == NEVER_SENT:
        return status is None or status >= 300
    if status is None:
        return False
    if status < 300:
        return outcome.meter is not None and outcome.meter.failed_before_output
    release_statuses = plan.services.settings.budget_release_statuses
    if release_statuses is not None and status >= 400:
        return status in release_statuses
    # The host chose this status for an exception, so the provider may have billed the call.
    if error_class is not None and status >= 500:
        return False
    return is_failure_unbilled(
        status,
        outcome.parse_error(status),
        outcome.seconds,
        is_unauthenticated=not plan.info.caller.is_accepted,
        is_from_app=outcome.failure.is_from_app,
    )


def is_usage_option_rejected(record: AttemptRecord, outcome: AttemptOutcome, amount: int) -> bool:
    """Whether the added `stream_options` may have caused the failure in `outcome`."""
    status, is_from_app = record.status, outcome.failure.is_from_app
    # An app's error that was not released may follow a paid call, which a retry would repeat.
    if status is None or record.error_class is None or (is_from_app and amount):
        return False
    return may_reject_stream_options(status, outcome.parse_error(status), is_from_app=is_from_app)


def count_attempt(
    counters: MetricCounters, record: AttemptRecord, cost: int, *, is_first_result: bool
) -> None:
    """Update the metrics. Usage that arrives after a disconnect is a second result."""
    counts, has_usage = counters.counts, record.usage_state == "reported"
    model = counters.get_model_label(record.model_id or "", is_successful=has_usage)
    if is_first_result:
        counts["attempts", model, record.settlement_state] += 1
    if record.cost_usd is not None:
        counts["cost", model] += cost
        if record.estimated_cost_usd and cost > to_nanos(record.estimated_cost_usd):
            counts["overruns", model] += 1
    if has_usage:
        counts["prompt_cache", model, record.cache_outcome] += 1
        for field, label in _TOKEN_LABELS:
            token_count = getattr(record, field)
            if token_count is not None:
                counts["tokens", model, label] += token_count
