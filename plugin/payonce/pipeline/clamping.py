"""`on_limit: clamp`: lowers an attempt's output limit until its worst case fits the budget."""

from fractions import Fraction

from payonce.cache.headers import get_header, has_body_signature
from payonce.formats.output_limits import lower_output_limit
from payonce.pipeline.admission import set_estimate
from payonce.pipeline.costing import OutgoingBody
from payonce.pipeline.plan import AttemptPlan
from payonce.pricing.estimate import ColdCacheEstimate

MIN_OUTPUT_LIMIT = 8192


def calculate_output_limit(available_amount: int, input_cost: Fraction, rate: Fraction) -> int:
    """Return the tokens, at `rate` each, that half of the amount left after the input pays for."""
    return max((available_amount - input_cost) // (2 * rate), MIN_OUTPUT_LIMIT)


def _find_fixed_limit_cause(plan: AttemptPlan) -> str | None:
    """Return why the upstream would reject a body with another output limit, if it would."""
    info, is_host_call = plan.info, plan.route.is_host_call
    if is_host_call and has_body_signature(info.headers):
        return "the body is signed"
    is_chatgpt = is_host_call and (
        get_header(info.headers, b"chatgpt-account-id")
        or "/backend-api/" in str(info.request_target)
    )
    if is_chatgpt or plan.route.target.provider == "chatgpt":
        return "ChatGPT's backend accepts no output limit"
    return None


def describe_clamp(plan: AttemptPlan) -> str | None:
    """Return a sentence for a refusal that says why a lower output limit did not prevent it."""
    record = plan.record
    if cause := _find_fixed_limit_cause(plan):
        return f"Its output limit cannot be lowered, because {cause}."
    if not (plan.options.may_clamp and plan.estimate.is_text):
        return None
    return (
        f"The estimate is for {record.input_budget} input tokens with no prompt-cache discount and "
        f"{record.output_budget} output tokens. No limit is lowered below {MIN_OUTPUT_LIMIT}."
    )


def clamp_plan(plan: AttemptPlan, available_amount: int) -> bool:
    """Lower the body and estimate of `plan` for `available_amount`. Return False if impossible."""
    estimate = plan.estimate
    current_limit = (estimate.output_limit or 0) // estimate.choice_count
    if not estimate.is_text or current_limit <= MIN_OUTPUT_LIMIT or _find_fixed_limit_cause(plan):
        return False
    # The cost is linear in the limit, so two estimates give the input's cost and the output's rate.
    outgoing, cold = _estimate_with_limit(plan, MIN_OUTPUT_LIMIT)
    if cold.cost is None or cold.cost >= estimate.reserved_amount:
        return False
    rate = Fraction(estimate.reserved_amount - cold.cost, current_limit - MIN_OUTPUT_LIMIT)
    limit = calculate_output_limit(available_amount, cold.cost - MIN_OUTPUT_LIMIT * rate, rate)
    if limit > MIN_OUTPUT_LIMIT:
        outgoing, cold = _estimate_with_limit(plan, limit)
    plan.record.output_limit = limit
    set_estimate(plan, outgoing, cold)
    return True


def _estimate_with_limit(plan: AttemptPlan, limit: int) -> tuple[OutgoingBody, ColdCacheEstimate]:
    api_format = plan.route.api_format
    body = lower_output_limit(api_format, plan.body, limit)
    scan = api_format.scan_request(body)
    outgoing = OutgoingBody(body, scan, scan.pointers, plan.estimate.is_streamed, plan.hides_usage)
    return outgoing, plan.calculator.estimate_cost(outgoing, plan.history_tokens, ())
