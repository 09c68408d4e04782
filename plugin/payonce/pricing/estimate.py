"""What a request implies about its cost: the cold-cache estimate and the pricing options.

docs/pricing.md specifies the rules.
"""

import re
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from payonce.formats.base import ApiFormat, CacheHints, RequestScan
from payonce.formats.block_filter import INJECTED_HINTS
from payonce.formats.blocks import PASSTHROUGH_FIELDS, list_passthrough_objects
from payonce.formats.models import has_per_call_search_fee, is_claude, requires_explicit_cache_hint
from payonce.formats.openai_responses_tools import (
    IMAGE_TOOL,
    get_image_model,
    get_image_variant,
    get_search_context_size,
)
from payonce.formats.output_limits import CONFIG_FIELDS, LIMIT_FIELDS
from payonce.formats.tokens import (
    IMAGE_TOKENS,
    PromptSize,
    measure_embedding_input,
    measure_request,
    measure_rerank_request,
    measure_text_request,
)
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_dict, as_dict_list, as_str, coerce_count
from payonce.pricing.cost import (
    apply_surcharges,
    calculate_cost,
    convert_to_nanos,
    find_related_price,
    select_max_rates,
)
from payonce.pricing.price import ModelPrice, normalize_tier
from payonce.pricing.prices import PriceResolver
from payonce.pricing.rates import TokenRates, round_to_nanos
from payonce.pricing.server_tools import estimate_tool_cost

# Keeps the cost of any output limit within a 64-bit integer.
MAX_OUTPUT_TOKENS = 10**10
DEFAULT_CONTEXT_WINDOW = 200_000

_SERVER_TOOL_TOKENS = 10_000
# The likely size of a provider-side conversation or file whose size is unknown.
_LIKELY_UNKNOWN_TOKENS = 20_000
# gpt-4o-mini counts 33 times as many tokens for an image, so that it costs as much as on gpt-4o.
_IMAGE_TOKENS_4O_MINI = 50_000
_4O_MINI = re.compile(r"(^|[/:])gpt-4o-mini(-\d{4}-\d\d-\d\d)?$")
_MAX_FALLBACKS = 20
# The most expensive model that Anthropic selects for `"fallbacks": "default"`.
_DEFAULT_FALLBACK = "claude-opus-4-8"
# A cheaper tier applies only if the response confirms it, since a provider may ignore the request.
_PREMIUM_TIERS = ("priority", "ultrafast")

_FALLBACK_FIELDS = frozenset({"models", "fallbacks", *PASSTHROUGH_FIELDS})
_TIER_FIELDS = frozenset({"service_tier", "serviceTier", *PASSTHROUGH_FIELDS})
_OPTION_FIELDS = _FALLBACK_FIELDS | _TIER_FIELDS | {"tools", "web_search_options"}
_RESPONSE_POINTERS = ("previous_response_id", "previous_interaction_id")
_FILE_POINTERS = frozenset({"file_id", "fileUri", "file_uri", "s3Location", "uri"})
# The content behind these pointers reaches the model only through a server tool.
_TOOL_POINTERS = frozenset({"vector_store_ids", "container"})
_UNPRICED = ModelPrice("")
_POLICY_LOCATION = "under `prices` in the policy file"


class ColdCacheEstimate(Struct, frozen=True):
    input_tokens: int
    output_tokens: int | None
    # Nanodollars.
    cost: int | None
    # The error message for the client, if `cost` is None although the model has a price.
    unpriced: str | None = None
    # Slightly above the count that the provider is expected to report.
    likely_input_tokens: int = 0
    # The part of `cost` for server tools.
    tool_cost: int = 0


class RequestPricingOptions(NamedTuple):
    """Outlives the request body. Background jobs store it as an array, so keep the field order."""

    one_hour_cache: bool = False
    service_tier: str | None = None
    # The model searches on every call, and the response does not count that search.
    has_per_call_search_fee: bool = False
    search_context_size: str | None = None
    image_model: str = IMAGE_TOOL
    image_variant: str | None = None
    has_fallbacks: bool = False
    # Usage that follows from the request alone, for a response that reports none.
    fixed_usage: TokenUsage | None = None


DEFAULT_PRICING_OPTIONS = RequestPricingOptions()


class _GenerationRequest(Struct, frozen=True):
    """A chat request, measured once for the requested model and its provider-side fallbacks."""

    api_format: ApiFormat
    body: Json
    scan: RequestScan
    prompt: PromptSize
    # The tokens of the previous response that the request continues.
    history_tokens: int
    # Part of the input is stored at the provider and may fill the context window.
    has_unknown_input: bool
    is_live: bool


def estimate_request_cost(
    api_format: ApiFormat,
    body: Json,
    scan: RequestScan,
    price: ModelPrice | None,
    prices: PriceResolver,
    known_history: int | None = None,
) -> ColdCacheEstimate:
    """`known_history` is the token count of the previous response that `body` refers to."""
    if api_format.service in ("embedding", "rerank"):
        return _estimate_retrieval(api_format, body, price)
    if api_format.service != "chat":
        return _estimate_media(api_format, body, price, prices)
    if scan.texts is not None:
        prompt = measure_text_request(scan.texts)
    else:
        prompt = measure_request(body, api_format.prompt_fields + api_format.prefix_fields)
    request = _GenerationRequest(
        api_format,
        body,
        scan,
        prompt,
        known_history or 0,
        _has_unknown_input(scan.pointers, prompt, known_history is not None),
        api_format.is_live(scan, price.model if price else ""),
    )
    estimate = _estimate_generation(request, price, prices)
    if price is None or estimate.cost is None or _FALLBACK_FIELDS.isdisjoint(body):
        return estimate
    return _add_fallback_costs(estimate, request, price, prices)


def get_service_tier(body: Json) -> str:
    if _TIER_FIELDS.isdisjoint(body):
        return ""
    for part in reversed(list_passthrough_objects(body)):
        if tier := part.get("service_tier") or part.get("serviceTier"):
            return as_str(as_dict(tier).get("type") or tier)
    return ""


def parse_pricing_options(
    api_format: ApiFormat, body: Json, scan: RequestScan, model: str
) -> RequestPricingOptions:
    if api_format.service == "media":
        return RequestPricingOptions(
            image_variant=get_image_variant(body), fixed_usage=api_format.get_fixed_usage(body)
        )
    has_search_fee = has_per_call_search_fee(model)
    has_options = scan.hints or scan.blocks or has_search_fee or not _OPTION_FIELDS.isdisjoint(body)
    if api_format.service != "chat" or not has_options:
        return DEFAULT_PRICING_OPTIONS
    tier = normalize_tier(get_service_tier(body))
    search_options = as_dict(body.get("web_search_options"))
    return RequestPricingOptions(
        one_hour_cache=_has_long_ttl(scan.hints),
        service_tier=tier if tier in _PREMIUM_TIERS else None,
        has_per_call_search_fee=has_search_fee,
        search_context_size=get_search_context_size([search_options, *scan.server_tools]),
        image_model=get_image_model(scan.server_tools),
        has_fallbacks=any(as_str(each["model"]) for each in api_format.get_fallback_requests(body)),
    )


def apply_pricing_options(usage: TokenUsage, options: RequestPricingOptions) -> TokenUsage:
    """Complete `usage` from `options`. Values that the response reports take precedence."""
    if options == DEFAULT_PRICING_OPTIONS:
        return usage
    searches = usage.web_searches
    if options.has_per_call_search_fee and (usage.search_context_size or not searches):
        searches = 1
    written_1h = usage.cache_write_1h_tokens
    if written_1h is None and options.one_hour_cache:
        written_1h = usage.cache_write_tokens
    return replace(
        usage,
        cache_write_1h_tokens=written_1h,
        service_tier=usage.service_tier or options.service_tier,
        web_searches=searches,
        search_context_size=usage.search_context_size or options.search_context_size,
        variant=options.image_variant if "output_image" in usage.uses else None,
        delegated=tuple(
            (options.image_model if model == IMAGE_TOOL else model, part)
            for model, part in usage.delegated
        ),
    )


def _estimate_retrieval(
    api_format: ApiFormat, body: Json, price: ModelPrice | None
) -> ColdCacheEstimate:
    search_units = 1
    if api_format.service == "rerank":
        tokens, search_units = measure_rerank_request(body)
    else:
        value = next(filter(None, map(body.get, api_format.prompt_fields)), None)
        prompt = measure_embedding_input(value)
        limits = price or _UNPRICED
        tokens = prompt.text + _count_media_tokens(prompt, limits)
        if prompt.reference_count:
            tokens += limits.max_input_tokens or DEFAULT_CONTEXT_WINDOW
    cost = None
    if price:
        rates = price.get_max_rates(tokens, get_service_tier(body))
        amount = apply_surcharges(max(tokens * rates.input, search_units * rates.query), price)
        cost = convert_to_nanos(amount + rates.request, price)
    return ColdCacheEstimate(tokens, 0, cost, None, _scale_to_likely(tokens))


def _estimate_media(
    api_format: ApiFormat, body: Json, price: ModelPrice | None, prices: PriceResolver
) -> ColdCacheEstimate:
    if price is None:
        return ColdCacheEstimate(0, None, None)
    usages = api_format.get_worst_case_usages(body)
    if get_service_tier(body) == "batch":
        usages = [replace(usage, service_tier="batch") for usage in usages]
    costs = [calculate_cost(usage, price, prices, billed_output=True) for usage in usages]
    max_cost = max((cost for cost in costs if cost is not None), default=None)
    return ColdCacheEstimate(0, None, max_cost)


def _add_fallback_costs(
    estimate: ColdCacheEstimate,
    request: _GenerationRequest,
    price: ModelPrice,
    prices: PriceResolver,
) -> ColdCacheEstimate:
    """Anthropic may bill every model that it tries. A router bills only the one that responds."""
    costs = [estimate.cost or 0]
    for fallback in request.api_format.get_fallback_requests(request.body)[:_MAX_FALLBACKS]:
        model = fallback["model"]
        fallback_price = find_related_price(model or _DEFAULT_FALLBACK, price, prices)
        if fallback_price.model == price.model or not (model or fallback_price.has_input):
            fallback_price = price
        if not fallback_price.has_input:
            reason = (
                f"The fallback model {model[:200]!r} has no price. Give it one {_POLICY_LOCATION}."
            )
            return replace(estimate, cost=None, unpriced=reason)
        body = request.body | {name: value for name, value in fallback.items() if value is not None}
        result = _estimate_generation(replace(request, body=body), fallback_price, prices)
        if result.cost is None:
            return replace(estimate, cost=None, unpriced=result.unpriced)
        costs.append(result.cost if model else max(result.cost, costs[0]))
    is_routed = any("models" in part for part in list_passthrough_objects(request.body))
    return replace(estimate, cost=max(costs) if is_routed else sum(costs))


def _estimate_generation(
    request: _GenerationRequest, price: ModelPrice | None, prices: PriceResolver
) -> ColdCacheEstimate:
    body, prompt, limits = request.body, request.prompt, price or _UNPRICED
    outputs = _get_max_output_tokens(request, limits)
    text_tokens = prompt.text + limits.hidden_prompt_tokens + request.history_tokens
    free_context = max((limits.max_input_tokens or DEFAULT_CONTEXT_WINDOW) - text_tokens, 0)
    media_tokens = min(_count_media_tokens(prompt, limits), free_context)
    inputs = text_tokens + (free_context if request.has_unknown_input else media_tokens)
    likely = _scale_to_likely(prompt.text + limits.hidden_prompt_tokens - prompt.excess)
    likely += request.history_tokens + media_tokens // 2
    if request.has_unknown_input:
        likely = min(likely + _LIKELY_UNKNOWN_TOKENS, inputs)

    tool_amount = 0
    if request.is_live:
        tools = request.scan.server_tools
        use_count, tool_amount = estimate_tool_cost(body, tools, inputs, limits, prices)
        # Claude bills the full prompt again after each use.
        inputs += use_count * (_SERVER_TOOL_TOKENS + (inputs if is_claude(limits.model) else 0))

    if price is None:
        return ColdCacheEstimate(inputs, outputs, None, None, likely)
    if not price.has_output:
        reason = (
            f"{price.model!r} has no output price. "
            f"Set output_cost_per_token for it {_POLICY_LOCATION}."
        )
        return ColdCacheEstimate(inputs, outputs, None, reason, likely)
    rates = select_max_rates(price, inputs, get_service_tier(body))
    # Image and video models may generate media even if the request does not specify it.
    output_rate = max(rates.output, rates.reasoning, rates.image_output, rates.video_output)
    if rates.audio_output > output_rate and request.api_format.has_media_output(body):
        output_rate = rates.audio_output
    if outputs is None and output_rate:
        field = next(iter(request.api_format.limit_fields), "max_tokens")
        reason = (
            f"The request sets no output limit and the maximum of {price.model!r} is unknown. "
            f"Set `{field}` in the request, or max_output_tokens {_POLICY_LOCATION}."
        )
        return ColdCacheEstimate(inputs, None, None, reason, likely)

    input_rate = _get_input_rate(rates, price, request)
    amount = inputs * input_rate + (outputs or 0) * output_rate
    if media_tokens or prompt.audio or prompt.audio_reference_count:
        audio = inputs - text_tokens if prompt.audio_reference_count else min(prompt.audio, inputs)
        amount += audio * max(rates.audio_input - input_rate, 0)
        amount += media_tokens * max(max(rates.image_input, rates.video_input) - input_rate, 0)
    surcharges = (as_str(body.get("speed")), as_str(body.get("inference_geo")))
    amount = apply_surcharges(amount, price, surcharges) + rates.request + tool_amount
    tool_cost = round_to_nanos(tool_amount) if tool_amount else 0
    cost = convert_to_nanos(amount, price)
    return ColdCacheEstimate(inputs, outputs, cost, None, likely, tool_cost)


def _scale_to_likely(max_tokens: int) -> int:
    """The byte weights overestimate most text, and are nearly exact only for dense text."""
    return -(-max_tokens * 9 // 10)


def _count_media_tokens(prompt: PromptSize, price: ModelPrice) -> int:
    is_4o_mini = prompt.image_count and _4O_MINI.search(price.model)
    image_tokens = _IMAGE_TOKENS_4O_MINI if is_4o_mini else IMAGE_TOKENS
    return prompt.image_count * image_tokens + prompt.audio + prompt.files


def _get_max_output_tokens(request: _GenerationRequest, price: ModelPrice) -> int | None:
    body = request.body
    _, choices, limit = request.api_format.get_sampling_params(body)
    if limit:
        # A gateway may forward a provider's native limit field, which overrides the format's.
        for source in (body, *map(as_dict, map(body.get, CONFIG_FIELDS.intersection(body)))):
            for name in LIMIT_FIELDS.intersection(source):
                limit = max(limit, coerce_count(source[name]) or 0)
    else:
        limit = price.max_output_tokens
    return min(limit * choices, MAX_OUTPUT_TOKENS) if limit else None


def _has_unknown_input(pointers: list[str], prompt: PromptSize, is_history_known: bool) -> bool:
    for name in pointers:
        # An image has a fixed size. Any other file is included in `reference_count`.
        is_image = prompt.image_count and name in _FILE_POINTERS
        is_known_response = is_history_known and name in _RESPONSE_POINTERS
        if not (is_image or is_known_response or name in _TOOL_POINTERS):
            return True
    return prompt.reference_count > 0


def _get_input_rate(rates: TokenRates, price: ModelPrice, request: _GenerationRequest) -> int:
    hints = request.scan.hints
    if INJECTED_HINTS in request.body:
        points = as_dict_list(request.body[INJECTED_HINTS])
        hints = hints + [("cache_control", point.get("control")) for point in points]
    if not hints and (rates.write <= rates.input or requires_explicit_cache_hint(price.model)):
        return rates.input
    return max(rates.input, rates.write, rates.write_1h if _has_long_ttl(hints) else 0)


def _has_long_ttl(hints: CacheHints) -> bool:
    """Whether a hint has a `ttl` of one hour or more, which selects the `write_1h` rate."""
    return any(as_str(as_dict(value).get("ttl")).endswith("h") for _, value in hints)
