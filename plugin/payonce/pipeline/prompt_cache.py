"""Adds the hints of an `explicit` prompt cache policy to an attempt's body."""

from payonce.cache.headers import has_body_signature
from payonce.config.policy import PromptCachePolicy
from payonce.fallback.conversations import (
    DEFAULT_TTL,
    build_outline,
)
from payonce.fallback.hints import add_breakpoints, select_hint
from payonce.formats.block_filter import INJECTED_HINTS
from payonce.formats.tokens import estimate_token_count
from payonce.formats.values import Json
from payonce.pipeline.plan import AttemptPlan


def add_hints(plan: AttemptPlan, policy: PromptCachePolicy, body: Json) -> Json:
    """Apply `policy` to `body`, which has no hints."""
    services, target, record = plan.services, plan.route.target, plan.record
    model = services.prices.resolve_price(target.model, target.provider).model
    api_format = plan.route.api_format
    hint = select_hint(api_format, policy, model)
    is_signed = plan.route.is_host_call and has_body_signature(plan.info.headers)
    if hint is None or is_signed or body.get(INJECTED_HINTS):
        return body
    if hint != "prompt_cache_key":
        plan.outline = outline = build_outline(api_format, body)
        plan.breakpoints = breakpoints = services.planner.plan_breakpoints(
            (record.tenant, target.provider, model),
            outline.digests,
            outline.sizes,
            outline.instruction_count,
            services.clock(),
            policy.ttl or DEFAULT_TTL,
        )
        return add_breakpoints(api_format, body, outline, breakpoints.positions, policy, model)
    prefix = api_format.encode_prompt_prefix(body)
    if not prefix or estimate_token_count(prefix).at_most < policy.min_prefix_tokens:
        return body
    name = f"{record.tenant or ''}{record.stable_prefix_digest}"
    return {**body, hint: services.digests.compute_fingerprint(name.encode())}
