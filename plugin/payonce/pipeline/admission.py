"""The first half of the reserve step: build an attempt's record, body and estimate."""

from random import Random

from msgspec.structs import replace

from payonce.budget import refusal
from payonce.budget.refusal import Refused
from payonce.cache.controls import remove_salt
from payonce.cache.headers import get_header
from payonce.config.budget_rule import ANY_MODEL, build_model_names
from payonce.fallback.conversations import build_outline
from payonce.fallback.target import (
    adapt_body_for_target,
    get_portable_fields,
)
from payonce.formats.batches import BatchCreation
from payonce.formats.clients import get_agent_id
from payonce.formats.models import is_claude
from payonce.formats.openai_chat import add_stream_usage_option
from payonce.formats.output_limits import lower_output_limit
from payonce.formats.values import InvalidBodyError, Json, as_str, coerce_field, replace_surrogates
from payonce.ledger.records import AttemptRecord, Cohort
from payonce.ledger.writer import format_timestamp
from payonce.pipeline.costing import CostCalculator, CostEstimate, OutgoingBody
from payonce.pipeline.plan import AdmissionOptions, AttemptPlan, AttemptRoute, AttemptServices
from payonce.pipeline.prompt_cache import add_hints
from payonce.pipeline.provider_responses import BatchInput
from payonce.pipeline.request_info import RequestInfo
from payonce.pricing.batches import parse_max_cost
from payonce.pricing.estimate import ColdCacheEstimate, get_service_tier
from payonce.utils.concurrency import run_in_thread
from payonce.utils.money import to_nanos, to_usd

# Far above any real call, and low enough that sums are exact in every store.
_MAX_RESERVATION = to_nanos(100_000)
# The assumed duration of a call whose worker crashed.
_CRASHED_CALL_SECONDS = 60
# The shortest prompts that providers cache.
_MIN_CACHED_TOKENS = 1024
_MIN_CLAUDE_CACHED_TOKENS = 512
_UNKNOWN_BATCH_INPUT = (
    "The input of this batch did not pass through payonce, so its cost cannot be checked against "
    "the budget. Upload the file through the proxy, or set the X-PayOnce-Max-Cost header to the "
    "US dollars to reserve."
)
_INVALID_MAX_COST = "X-PayOnce-Max-Cost must be US dollars above 0 and below 100000, such as 12.50"


def generate_id(rng: Random) -> str:
    """Return the id of a request, an attempt or a cache entry."""
    return rng.getrandbits(96).to_bytes(12).hex()


def create_plan(
    services: AttemptServices,
    info: RequestInfo,
    route: AttemptRoute,
    options: AdmissionOptions,
    request_id: str,
    fingerprint: str | None,
    cohort: Cohort | None,
) -> AttemptPlan:
    caller, controls, target, api_format = (
        info.caller,
        info.controls,
        route.target,
        route.api_format,
    )
    requested_model, revisions = info.parsed_body.model, services.policy.revisions
    policy = None
    if services.policy.prompt_cache:
        policy = services.policy.find_prompt_cache_policy(
            api_format.name, target.model, requested_model
        )
    record = AttemptRecord(
        time=format_timestamp(services.clock()),
        attempt_id=generate_id(services.rng),
        request_id=request_id,
        request_fingerprint=fingerprint,
        tenant=caller.tenant,
        payers=None if caller.payers in ((caller.tenant,), ()) else caller.payers,
        key=caller.key,
        user=caller.user,
        team=caller.team,
        org=caller.org,
        end_user=caller.end_user,
        tags=caller.tags,
        session=caller.session.digest if caller.session else None,
        cohort=cohort,
        route_attempt=route.number,
        attempt_scope="host_call" if route.is_host_call else "upstream_call",
        is_fallback=target.is_fallback,
        fallback_reason=route.previous_error or ("host_decision" if target.is_fallback else None),
        provider=target.provider,
        provider_family=api_format.provider_family,
        endpoint_family=api_format.name,
        model_alias=requested_model or None,
        prompt_version=controls.prompt_version,
        prompt_builder_revision=controls.builder_revision or revisions.prompt_builder,
        stable_prefix_revision=controls.prefix_revision
        or (policy.stable_prefix_revision if policy else None)
        or revisions.stable_prefix,
        host_request_id=info.host_request_id,
    )
    calculator = CostCalculator(services.prices, services.aliases, target, api_format)
    calculator.record_price(record)
    return AttemptPlan(services, info, route, options, policy, calculator, record)


async def prepare_plan(plan: AttemptPlan, body: Json | None) -> None:
    """Set the body, estimate and refusal of `plan`. `body` is None if it is unreadable."""
    services, api_format = plan.services, plan.route.api_format
    try:
        if body is None:
            raise InvalidBodyError(plan.info.parsed_body.parse_error)
        batch = None
        if plan.options.output_limit:
            plan.record.output_limit = plan.options.output_limit
            body = lower_output_limit(api_format, body, plan.options.output_limit)
        if response_id := api_format.get_previous_response_id(body):
            plan.history_tokens = await services.metadata.get_history_tokens(response_id)
        if isinstance(api_format, BatchCreation):
            batch = await services.metadata.load_batch_input(body)
        if plan.info.parsed_body.is_large:
            await run_in_thread(_estimate_cost, plan, body, batch, pool=services.executor)
            return
        try:
            _estimate_cost(plan, body, batch)
        except UnicodeError:
            # `payonce.attempt` passes its caller's strings, which may contain lone surrogates.
            _estimate_cost(plan, replace_surrogates(body), batch)
    except (InvalidBodyError, RecursionError, UnicodeError, TypeError) as error:
        plan.refusal = _build_unreadable_refusal(plan, str(error))
        plan.body = (body or {}) if services.is_observe_mode else remove_salt(body or {})


def _estimate_cost(plan: AttemptPlan, body: Json, batch: BatchInput | None) -> None:
    record, calculator, route = plan.record, plan.calculator, plan.route
    outgoing = _build_outgoing_body(plan, body)
    rejection = None
    if route.crosses_accounts and outgoing.pointers:
        rejection = refusal.build_not_portable_refusal(outgoing.pointers, route.target.model)

    cold = calculator.estimate_cost(outgoing, plan.history_tokens, batch.files if batch else ())
    if not route.target.model:
        # `estimate_cost` may have selected the model of a batch's requests, or a default model.
        calculator.record_price(record)
    if batch:
        cold, batch_refusal = _apply_max_cost(plan, cold, batch)
        if batch_refusal and _is_enforced(plan):
            rejection = rejection or batch_refusal
    if rejection is None and cold.cost is None and plan.options.needs_price and _is_enforced(plan):
        rejection = Refused(calculator.format_no_price_message(cold), reason="no_price")
    plan.refusal = rejection
    set_estimate(plan, outgoing, cold)


def set_estimate(plan: AttemptPlan, outgoing: OutgoingBody, cold: ColdCacheEstimate) -> None:
    """Make `outgoing` the body of `plan`, and `cold` its reservation."""
    record, calculator, body = plan.record, plan.calculator, outgoing.body
    api_format, model = plan.route.api_format, plan.route.target.model
    min_tokens = _MIN_CLAUDE_CACHED_TOKENS if is_claude(model) else _MIN_CACHED_TOKENS
    if cold.likely_input_tokens >= min_tokens and api_format.service == "chat":
        _compare_prefix(plan, outgoing)
    record.input_budget = cold.input_tokens
    record.output_budget = cold.output_tokens
    is_streamed = plan.info.parsed_body.cacheability.streamed or outgoing.is_streamed
    if cold.cost is None:
        plan.estimate = CostEstimate(model=model, is_streamed=is_streamed)
    else:
        is_text = api_format.service == "chat" and not api_format.has_media_output(body)
        prefix_digest = record.stable_prefix_digest
        plan.estimate = estimate = CostEstimate(
            reserved_amount=min(cold.cost, _MAX_RESERVATION),
            likely_input_tokens=cold.likely_input_tokens,
            output_limit=cold.output_tokens,
            choice_count=api_format.get_sampling_params(body).choices,
            is_streamed=is_streamed,
            service_tier=get_service_tier(body) or None,
            tool_cost=cold.tool_cost,
            is_text=is_text and not body.get("background"),
            model=model,
            prefix_key=prefix_digest and (record.tenant, model, prefix_digest),
        )
        record.estimated_cost_usd = to_usd(estimate.reserved_amount)
        # The store keeps a copy of the record, which crash recovery writes with this exposure.
        stats = plan.services.usage_stats
        exposure = calculator.calculate_exposure(estimate, stats, None, _CRASHED_CALL_SECONDS)
        record.exposure_usd = to_usd(exposure)
    plan.body, plan.hides_usage = body, outgoing.hides_usage


def _build_outgoing_body(plan: AttemptPlan, original: Json) -> OutgoingBody:
    """Adapt a copy of `original` to the target. In observe mode the body is unchanged."""
    services, route, policy = plan.services, plan.route, plan.prompt_cache_policy
    api_format, target, record = route.api_format, route.target, plan.record
    api_format.validate_request(original)
    scan = api_format.scan_request(original)
    pointers = scan.pointers
    record.previous_state_present = bool(pointers)
    may_rewrite = not services.is_observe_mode
    is_primary_target = not (route.crosses_accounts or target.is_fallback)
    may_write_cache = is_primary_target or services.policy.fallback.cache_writes

    body = original
    if may_rewrite:
        body = remove_salt(body)
        if route.crosses_accounts:
            primary_target = replace(
                route.primary_target, model=route.primary_target.model or as_str(body.get("model"))
            )
            portable_fields = get_portable_fields(target, primary_target, services.prices)
            body = adapt_body_for_target(api_format, body, portable_fields, route.transcript)
        if not may_write_cache:
            body = api_format.remove_hints(body)
    if route.crosses_accounts and pointers:
        pointers = api_format.scan_request(body).pointers
    record.state_pointer_forwarded = bool(pointers)

    if prefix_digest := api_format.hash_prompt_prefix(body):
        record.stable_prefix_digest = services.digests.compute_fingerprint(prefix_digest)
    if body is not original:
        scan = api_format.scan_request(body)
    if policy and policy.mode == "explicit" and may_rewrite and may_write_cache and not scan.hints:
        body = add_hints(plan, policy, body)
        scan = api_format.scan_request(body)
    if scan.hints:
        record.cache_requested = "explicit"
        record.cache_hint_sent = ",".join(sorted({name for name, _ in scan.hints}))
    else:
        record.cache_requested = "implicit" if policy and policy.mode == "implicit" else "none"

    is_streamed = coerce_field(body, "stream", bool) is True
    usage_body = None
    may_add_usage = may_rewrite and route.may_add_stream_usage and api_format.requires_include_usage
    if is_streamed and may_add_usage and (services.settings.stream_usage or _is_enforced(plan)):
        usage_body = add_stream_usage_option(body)
    return OutgoingBody(usage_body or body, scan, pointers, is_streamed, bool(usage_body))


def _compare_prefix(plan: AttemptPlan, outgoing: OutgoingBody) -> None:
    """Set `plan.turn`, and the record's `prefix_change`."""
    services, api_format, record = plan.services, plan.route.api_format, plan.record
    # With provider-side history, the body has only the end of the conversation.
    if any(name in api_format.history_fields for name in outgoing.pointers):
        return
    outline = plan.outline or build_outline(api_format, outgoing.body)
    agent_id = get_agent_id(plan.info.headers) if record.session else None
    plan.turn = services.conversations.compare_prefix(record, outline, agent_id, services.clock())


def _is_enforced(plan: AttemptPlan) -> bool:
    """Whether a budget can refuse the attempt."""
    names = build_model_names(plan.info.parsed_body.model, plan.route.target.model)
    if isinstance(plan.route.api_format, BatchCreation) and not names:
        names = ANY_MODEL
    return plan.options.enforce and plan.services.budgets.applies_to(plan.info.caller, names)


def _apply_max_cost(
    plan: AttemptPlan, estimate: ColdCacheEstimate, batch: BatchInput
) -> tuple[ColdCacheEstimate, Refused | None]:
    """Raise `estimate` to the stated cost. Also return the refusal that applies under a budget."""
    text = (plan.options.max_cost or get_header(plan.info.headers, b"x-payonce-max-cost")).strip()
    if max_cost := parse_max_cost(text):
        return replace(estimate, cost=max(max_cost, estimate.cost or 0)), None
    if text:
        return estimate, refusal.build_invalid_body_refusal(_INVALID_MAX_COST)
    if batch.is_complete:
        return estimate, None
    return estimate, Refused(_UNKNOWN_BATCH_INPUT, reason="unknown_batch_input")


def _build_unreadable_refusal(plan: AttemptPlan, message: str) -> Refused | None:
    """Return None if the attempt may proceed without an estimate."""
    bypass_reason = plan.info.parsed_body.cacheability.bypass_reason
    is_enforced = _is_enforced(plan)
    needs_price = is_enforced and plan.options.needs_price
    if needs_price and bypass_reason == "no_room":
        return refusal.build_unavailable_refusal(message)
    is_enforced_batch = is_enforced and isinstance(plan.route.api_format, BatchCreation)
    if needs_price or is_enforced_batch or plan.route.crosses_accounts:
        return refusal.build_invalid_body_refusal(message, too_large=bypass_reason == "too_large")
    return None
