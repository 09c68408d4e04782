"""Fees other than tokens: searches, other tools, and media priced by the unit."""

import re

from msgspec.structs import replace

from payonce.formats.usage import TokenUsage
from payonce.pricing.price import ModelPrice
from payonce.pricing.rates import UNIT

# The highest search fee in the price table.
DEFAULT_FEE = 35 * UNIT // 1000
# A larger quantity counts a smaller unit than a tool call, such as tokens or seconds.
_MAX_DEFAULT_FEE_USES = 20
# If the response also counts tokens, these quantities duplicate that charge,
# unless the model has a price for them.
_ALSO_COUNTED_AS_TOKENS = ("input_image", "audio_second", "video_second")
_MODEL_ROUTER = re.compile(r"model[-_]router", re.IGNORECASE)
_MODEL_ROUTER_ENTRY = "azure_ai/model_router"


def is_model_router(model: str) -> bool:
    """Whether `model` names Azure's model router, by the rule that LiteLLM uses."""
    return _MODEL_ROUTER.search(model) is not None


def add_router_fee(usage: TokenUsage) -> TokenUsage:
    """The router charges for each input token, on top of the model that it selects."""
    routing = TokenUsage(input_tokens=usage.input_tokens, output_tokens=0)
    return replace(usage, delegated=(*usage.delegated, (_MODEL_ROUTER_ENTRY, routing)))


def calculate_fees(
    usage: TokenUsage, price: ModelPrice, default_fee: int | None = None
) -> int | None:
    """Return `UNIT`s, or None if `usage` has an item without a price and `default_fee` is None."""
    if not (usage.web_searches or usage.uses or usage.citation_tokens):
        return 0
    charges: list[tuple[float, int | None]] = [
        (usage.citation_tokens or 0, price.fees.get("citation_token")),
        (_count_billed_queries(usage.web_searches or 0, price), _get_search_fee(usage, price)),
    ]
    for name, quantity in usage.uses.items():
        if name in _ALSO_COUNTED_AS_TOKENS and name not in price.fees and usage.input_tokens:
            continue
        if name == "maps":
            quantity = _count_billed_queries(quantity, price)
        charges.append((quantity, price.fees.get(name)))
    total = 0
    for quantity, fee in charges:
        if quantity and fee is None and not price.is_free:
            if default_fee is None:
                return None
            fee = default_fee
            quantity = min(quantity, _MAX_DEFAULT_FEE_USES)
        total += round(quantity * 1000) * (fee or 0) // 1000
    return total


def _count_billed_queries(queries: float, price: ModelPrice) -> float:
    return min(queries, 1) if price.search_fee_per_prompt else queries


def _get_search_fee(usage: TokenUsage, price: ModelPrice) -> int | None:
    default_size = "low" if price.provider == "perplexity" else "medium"
    fee = price.search_fees.get(usage.search_context_size or default_size)
    if fee is None:
        return max(price.search_fees.values(), default=None)
    return fee
