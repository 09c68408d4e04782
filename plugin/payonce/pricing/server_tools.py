"""The estimated cost of server tools."""

from typing import NamedTuple

from payonce.formats.openai_responses_tools import LARGEST_IMAGE_TOKENS, get_image_model
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_str, parse_count
from payonce.pricing.cost import estimate_usage_cost, find_related_price
from payonce.pricing.fees import DEFAULT_FEE
from payonce.pricing.price import ModelPrice
from payonce.pricing.prices import PriceResolver
from payonce.pricing.rates import UNITS_PER_NANO

_DEFAULT_USES = 5
_DEFAULT_IMAGE_COUNT = 2
_MAX_USES = 1_000
_IMAGE_PROMPT_TOKENS = 5_000
_ADVISOR_OUTPUT_TOKENS = 8_000
# The citation tokens that a search model is assumed to read.
_CITATION_TOKENS = 100_000


class ToolCostEstimate(NamedTuple):
    uses: int = 0
    # Fees and the calls to other models, in `UNIT`s.
    amount: int = 0


def estimate_tool_cost(
    body: Json, tools: list[Json], input_tokens: int, price: ModelPrice, prices: PriceResolver
) -> ToolCostEstimate:
    """`tools` is empty if a request field or the model itself enables search."""
    limit = parse_count(body.get("max_tool_calls"))
    configured = [parse_count(tool.get("max_uses")) for tool in tools]
    default_uses = _DEFAULT_USES if None in configured or not configured else 0
    uses = min(limit or sum(filter(None, configured)) + default_uses, _MAX_USES)
    if price.is_free:
        return ToolCostEstimate(uses)

    searches = 1 if price.search_fee_per_prompt else uses
    search_fee = max(price.search_fees.values(), default=DEFAULT_FEE)
    amount = _CITATION_TOKENS * price.fees.get("citation_token", 0)
    amount += searches * max(search_fee, price.fees.get("file_search", 0))
    if any(_is_maps_tool(tool) for tool in tools):
        amount += searches * price.fees.get("maps", DEFAULT_FEE)
    if any(tool.get("type") in ("code_interpreter", "shell") for tool in tools):
        amount += price.fees.get("code_session", DEFAULT_FEE)
    if any(tool.get("type") == "image_generation" for tool in tools):
        amount += min(limit or _DEFAULT_IMAGE_COUNT, _MAX_USES) * _estimate_image_cost(
            tools, price, prices
        )
    advisors = [tool for tool in tools if as_str(tool.get("type")).startswith("advisor")]
    for tool in advisors[:_DEFAULT_USES]:
        use_count = min(parse_count(tool.get("max_uses")) or _DEFAULT_USES, _MAX_USES)
        amount += use_count * _estimate_advisor_cost(tool, input_tokens, price, prices)
    return ToolCostEstimate(uses, amount)


def _is_maps_tool(tool: Json) -> bool:
    return "googleMaps" in tool or "google_maps" in tool or tool.get("type") == "google_maps"


def _estimate_image_cost(tools: list[Json], price: ModelPrice, prices: PriceResolver) -> int:
    image_usage = TokenUsage(
        input_tokens=_IMAGE_PROMPT_TOKENS,
        image_input_tokens=_IMAGE_PROMPT_TOKENS,
        output_tokens=LARGEST_IMAGE_TOKENS,
        image_output_tokens=LARGEST_IMAGE_TOKENS,
    )
    usage = TokenUsage(is_billed_per_unit=True, delegated=((get_image_model(tools), image_usage),))
    return estimate_usage_cost(usage, price, prices) * UNITS_PER_NANO


def _estimate_advisor_cost(
    tool: Json, input_tokens: int, price: ModelPrice, prices: PriceResolver
) -> int:
    """The advisor reads the full conversation each time."""
    advisor = find_related_price(as_str(tool.get("model")), price, prices)
    rates = (advisor if advisor.has_output else price).get_max_rates(input_tokens)
    input_rate = max(rates.write, rates.write_1h) if tool.get("caching") else rates.input
    output_tokens = parse_count(tool.get("max_tokens")) or _ADVISOR_OUTPUT_TOKENS
    return input_tokens * input_rate + output_tokens * rates.output
