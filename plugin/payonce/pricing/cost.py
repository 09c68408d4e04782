"""The cost of a call, calculated from its reported usage. Each token is priced once."""

from operator import attrgetter
from typing import Literal, NamedTuple

from payonce.formats.openai_responses_tools import IMAGE_TOOL
from payonce.formats.usage import TokenUsage
from payonce.pricing.fees import DEFAULT_FEE, calculate_fees
from payonce.pricing.price import STANDARD_TIERS, ModelPrice
from payonce.pricing.prices import PriceResolver
from payonce.pricing.rates import UNIT, UNITS_PER_NANO, TokenRates
from payonce.utils.money import to_nanos

# The most expensive image model, used if neither the request nor the response names one.
_DEFAULT_IMAGE_MODEL = "gpt-image-1"
# Usage that sets no other field takes the short path of `calculate_cost`.
_TEXT_USAGE_FIELDS = (
    *("input_tokens", "output_tokens", "total_tokens", "cache_read_tokens", "reasoning_tokens"),
    *("calls", "service_tier"),
)
_get_other_fields = attrgetter(*set(TokenUsage.__struct_fields__).difference(_TEXT_USAGE_FIELDS))


class CalculatedCost(NamedTuple):
    nanos: int
    source: Literal["operator", "provider", "table"]
    revision: str | None
    # `nanos` before the host's margin.
    provider_nanos: int


def resolve_cost(
    usage: TokenUsage,
    price: ModelPrice | None,
    prices: PriceResolver,
    *,
    billed_output: bool,
    at: float | None = None,
) -> CalculatedCost | None:
    """Use the operator's price, else the cost that the provider reports, else the table."""
    reported = None
    if usage.reported_cost is not None:
        nanos = to_nanos(usage.reported_cost)
        reported = CalculatedCost(nanos, "provider", None, nanos)
    if price is None:
        return reported
    billed_price = _find_part_price(usage.fallback_model, price, prices)
    if reported and not billed_price.is_operator_defined:
        return reported
    cost = calculate_cost(usage, price, prices, billed_output=billed_output, at=at)
    if cost is None:
        return reported
    provider_cost = cost
    if (provider_price := price.without_margin) is not price:
        provider_cost = (
            calculate_cost(usage, provider_price, prices, billed_output=billed_output, at=at) or 0
        )
    if billed_price.is_operator_defined:
        return CalculatedCost(cost, "operator", billed_price.revision, provider_cost)
    return CalculatedCost(cost, "table", billed_price.revision, provider_cost)


def calculate_cost(
    usage: TokenUsage,
    price: ModelPrice,
    prices: PriceResolver,
    *,
    billed_output: bool,
    at: float | None = None,
) -> int | None:
    """Return nanodollars, or None if a counter or a rate is missing. `at` is the call's time."""
    amount = _price_text_usage(usage, price) if billed_output else None
    if amount is not None:
        return convert_to_nanos(amount, price)
    total = 0
    for part, part_price in _list_priced_parts(usage, price, prices):
        amount = _price_tokens(part, part_price, billed_output, at)
        fees = calculate_fees(part, part_price)
        if amount is None or fees is None:
            return None
        # An extrapolated rate may be reserved, but never recorded as the cost.
        if (part.input_tokens or 0) >= part_price.long_context and amount != _price_tokens(
            part, part_price.without_extrapolation, billed_output, at
        ):
            return None
        total += amount + fees
    return convert_to_nanos(total, price)


def estimate_usage_cost(usage: TokenUsage, price: ModelPrice, prices: PriceResolver) -> int:
    """Like `calculate_cost`, with a high default for each missing price."""
    total = 0
    for part, part_price in _list_priced_parts(usage, price, prices):
        amount = _price_tokens(part, part_price, True, None)
        if amount is None:
            model = IMAGE_TOOL if part.image_output_tokens else None
            amount = _price_tokens(part, _find_part_price(model, price, prices), True, None)
        total += (amount or 0) + (calculate_fees(part, part_price, DEFAULT_FEE) or 0)
    return convert_to_nanos(total, price)


def calculate_token_cost(
    price: ModelPrice,
    input_tokens: int,
    output_tokens: int,
    *,
    cache_read_tokens: int = 0,
    tier: str | None = None,
) -> int:
    """Return nanodollars for estimated counts, at the highest rate that can apply to each.

    `input_tokens` includes `cache_read_tokens`.
    """
    rates = select_max_rates(price, input_tokens, tier)
    read = min(cache_read_tokens, input_tokens)
    output_rate = max(rates.output, rates.reasoning, rates.image_output, rates.video_output)
    amount = read * rates.read + (input_tokens - read) * rates.input + output_tokens * output_rate
    return convert_to_nanos(apply_surcharges(amount, price) + rates.request + rates.query, price)


def select_max_rates(price: ModelPrice, input_tokens: int, tier: str | None) -> TokenRates:
    """`price.get_max_rates`, with a short path for `price.standard_rates`."""
    if price.standard_rates and tier in STANDARD_TIERS and input_tokens < price.long_context:
        return price.standard_rates
    return price.get_max_rates(input_tokens, tier)


def apply_surcharges(amount: int, price: ModelPrice, names: tuple[str, ...] = ()) -> int:
    """Apply the multipliers in `names` and the regional uplift to an `amount` for tokens."""
    for name in names:
        amount = amount * price.multipliers.get(name.lower(), UNIT) // UNIT
    return amount * price.uplift // UNIT


def convert_to_nanos(amount: int, price: ModelPrice) -> int:
    """Apply the host's markup to an `amount` in `UNIT`s, and round up to nanodollars."""
    factor, fixed, _ = price.markup
    return -(-(amount * factor // UNIT + fixed) // UNITS_PER_NANO)


def find_related_price(model: str, price: ModelPrice, prices: PriceResolver) -> ModelPrice:
    """Return the price of `model` in the region of `price`, preferably at the same provider."""
    for provider in (price.provider, None):
        related = prices.resolve_price(model, provider, None, price.region)
        if related.rate_table or related.fees:
            break
    return related


def _price_text_usage(usage: TokenUsage, price: ModelPrice) -> int | None:
    """Return None unless `usage` has only text tokens and `price.standard_rates` apply."""
    rates, inputs, outputs = price.standard_rates, usage.input_tokens, usage.output_tokens
    if rates is None or inputs is None or outputs is None or inputs >= price.long_context:
        return None
    if usage.service_tier not in STANDARD_TIERS or any(_get_other_fields(usage)):
        return None
    read = usage.cache_read_tokens or 0
    amount = read * rates.read + max(inputs - read, 0) * rates.input
    amount += _price_counter(outputs, rates.output, (usage.reasoning_tokens, rates.reasoning))
    return apply_surcharges(amount, price) + usage.calls * rates.request


def _list_priced_parts(
    usage: TokenUsage, price: ModelPrice, prices: PriceResolver
) -> list[tuple[TokenUsage, ModelPrice]]:
    """Return `usage` and each delegated call, with the price of its model."""
    parts = []
    for model, part in ((usage.fallback_model, usage), *usage.delegated):
        part_price = _find_part_price(model, price, prices)
        if part.variant:
            part_price = _find_variant_price(part_price, part.variant, prices)
        parts.append((part, part_price))
    return parts


def _find_part_price(model: str | None, price: ModelPrice, prices: PriceResolver) -> ModelPrice:
    if not model:
        return price
    name = _DEFAULT_IMAGE_MODEL if model == IMAGE_TOOL else model
    related = find_related_price(name, price, prices)
    # `price` may include a deployment's overrides, which a lookup by name does not find.
    return price if related.model == price.model else related


def _find_variant_price(price: ModelPrice, variant: str, prices: PriceResolver) -> ModelPrice:
    """The table prices some image models by quality and size, or by size alone."""
    if price.is_operator_defined:
        return price
    quality, _, size = variant.partition("/")
    model = price.model.removeprefix(f"{price.provider}/")
    for prefix in (f"{quality or 'standard'}/{size}", size):
        listed = find_related_price(f"{prefix}/{model}", price, prices)
        if prefix in listed.model and "output_image" in listed.fees:
            return listed
    return price


def _price_tokens(
    usage: TokenUsage, price: ModelPrice, billed_output: bool, at: float | None
) -> int | None:
    inputs = usage.input_tokens
    outputs = usage.output_tokens if billed_output else 0
    if usage.is_waived or usage.is_billed_per_unit:
        return 0
    if not price.has_input:
        return None
    if usage.total_tokens is not None:
        if outputs is None and inputs is not None:
            outputs = max(usage.total_tokens - inputs, 0)
        elif inputs is None and not billed_output:
            inputs = usage.total_tokens
    billed_inputs = max((inputs or 0) - (usage.free_input_tokens or 0), 0)
    rates = price.get_rates(billed_inputs // usage.calls, usage.service_tier, at)

    is_by_query = not billed_output or not (rates.input or rates.output)
    if rates.query and is_by_query and (usage.search_units is not None or not rates.input):
        if usage.search_units is None:
            return None
        return usage.search_units * rates.query + rates.request
    if (inputs is None and rates.input) or (outputs is None and rates.output):
        return None
    if not price.has_output:
        priced_outputs = usage.image_output_tokens if price.has_rate("image_output") else 0
        if outputs != (priced_outputs or 0):
            return None
    amount = _price_input(usage, billed_inputs, rates) + _price_counter(
        outputs or 0,
        rates.output,
        (usage.audio_output_tokens, rates.audio_output),
        (usage.image_output_tokens, rates.image_output),
        (usage.video_output_tokens, rates.video_output),
        (usage.reasoning_tokens, rates.reasoning),
    )
    return apply_surcharges(amount, price, usage.surcharges) + usage.calls * rates.request


def _price_input(usage: TokenUsage, tokens: int, rates: TokenRates) -> int:
    read = usage.cache_read_tokens or 0
    written_1h = usage.cache_write_1h_tokens or 0
    written = max(usage.cache_write_tokens or 0, written_1h)
    cached_audio = usage.cached_audio_tokens or 0
    cached_images = usage.cached_image_tokens or 0
    cached_video = usage.cached_video_tokens or 0
    read_amount = _price_counter(
        read,
        rates.explicit_read if usage.explicit_cache else rates.read,
        (cached_audio, rates.audio_read),
        (cached_images, rates.image_read),
    )
    uncached_amount = _price_counter(
        max(tokens - read - written, 0),
        rates.input,
        ((usage.audio_input_tokens or 0) - cached_audio, rates.audio_input),
        ((usage.image_input_tokens or 0) - cached_images, rates.image_input),
        ((usage.video_input_tokens or 0) - cached_video, rates.video_input),
    )
    write_amount = _price_counter(written, rates.write, (written_1h, rates.write_1h))
    return read_amount + uncached_amount + write_amount


def _price_counter(tokens: int, rate: int, *parts: tuple[int | None, int]) -> int:
    """Price each (tokens, rate) pair in `parts`, and the remainder of `tokens` at `rate`."""
    amount = 0
    for part_tokens, part_rate in parts:
        if part_tokens and part_tokens > 0:
            part_tokens = min(part_tokens, tokens)
            amount += part_tokens * part_rate
            tokens -= part_tokens
    return amount + tokens * rate
