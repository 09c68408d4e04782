"""Parsing of price entries in LiteLLM's format."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from payonce.formats.values import as_dict, as_dict_list, as_str
from payonce.pricing.periods import OffPeakSchedule, parse_timestamp
from payonce.pricing.price import ModelPrice
from payonce.pricing.rates import (
    UNIT,
    RateKey,
    RateTable,
    is_rate_key,
    parse_amount,
    parse_amounts,
    parse_rate_table,
    parse_size,
    parse_tiered_rates,
    rescale_rates,
)
from payonce.utils.lru import memoize

PriceEntry = Mapping[str, Any]

# Maps a key to the name in `TokenUsage.uses` that it prices, and the quantity that it covers.
FEE_KEYS = {
    "citation_cost_per_token": ("citation_token", 1),
    "google_maps_grounding_cost_per_query": ("maps", 1),
    "file_search_cost_per_1k_calls": ("file_search", 1000),
    "code_interpreter_cost_per_session": ("code_session", 1),
    "input_cost_per_image": ("input_image", 1),
    "output_cost_per_image": ("output_image", 1),
    "input_cost_per_character": ("character", 1),
    "input_cost_per_second": ("second", 1),
    "output_cost_per_second": ("output_second", 1),
    "output_cost_per_video_per_second": ("output_second", 1),
    "input_cost_per_audio_per_second": ("audio_second", 1),
    "input_cost_per_video_per_second": ("video_second", 1),
}
SEARCH_FEE_KEY = "search_context_cost_per_query"
_SEARCH_SIZES = ("low", "medium", "high")
_OPENAI_UPLIFT_KEYS = {
    "eu": "regional_processing_uplift_multiplier_eu",
    "us": "regional_processing_uplift_multiplier_us",
    "gov": "fedramp_uplift_multiplier",
}
_VERTEX_UPLIFT_KEY = "regional_endpoint_uplift_multiplier"
_OTHER_KEYS = frozenset(
    {
        *(
            "litellm_provider",
            "alias_of",
            "mode",
            "max_tokens",
            "max_input_tokens",
            "max_output_tokens",
        ),
        *("tiered_pricing", "off_peak_pricing", "scheduled_pricing", "provider_specific_entry"),
        *(SEARCH_FEE_KEY, "web_search_billing_unit", "token_count_framing"),
        "guardrail_cost_per_unit",
        *(*FEE_KEYS, *_OPENAI_UPLIFT_KEYS.values(), _VERTEX_UPLIFT_KEY),
    }
)
# Provider-wide fees that the table does not list for each model.
_OPENAI_FEES = {"file_search": 25 * UNIT // 10_000, "code_session": 3 * UNIT // 100}
_PROVIDER_FEES = {"openai": _OPENAI_FEES, "azure": _OPENAI_FEES}


@memoize(2048)
def is_price_key(key: str) -> bool:
    return key in _OTHER_KEYS or is_rate_key(key)


def apply_entry(price: ModelPrice, entry: PriceEntry) -> ModelPrice:
    """Return `price` with the values of `entry` overriding its own."""
    configured = parse_rate_table(entry) | parse_tiered_rates(entry.get("tiered_pricing"))
    if any(price.rate_table.get(rate_key) != rate for rate_key, rate in configured.items()):
        price = replace(price, scheduled=(), off_peak=None)
    if configured and not any(configured.values()):
        price = replace(price, search_fees={}, fees={})
    provider = price.provider or as_str(entry.get("litellm_provider")) or None
    rate_table = rescale_rates(price.rate_table, configured) | configured
    if provider == "fireworks_ai" and RateKey("input") in rate_table:
        # Fireworks discounts cache reads by 50%, which the table does not list for each model.
        rate_table.setdefault(RateKey("read"), rate_table[RateKey("input")] // 2)
    provider_fees = (
        _PROVIDER_FEES.get(provider or "", {}) if rate_table.get(RateKey("output")) else {}
    )
    limit = parse_size(entry.get("max_output_tokens")) or parse_size(entry.get("max_tokens"))
    return replace(
        price,
        provider=provider,
        rate_table=rate_table,
        scheduled=_parse_scheduled_rates(entry) or price.scheduled,
        off_peak=_parse_off_peak(entry) or price.off_peak,
        search_fees=price.search_fees | _parse_search_fees(entry.get(SEARCH_FEE_KEY)),
        search_fee_per_prompt=_is_search_billed_per_prompt(price, entry),
        fees=provider_fees | price.fees | _parse_fees(entry),
        multipliers=price.multipliers | parse_amounts(entry.get("provider_specific_entry")),
        uplift=_parse_uplift(entry, price.region) or price.uplift,
        max_input_tokens=parse_size(entry.get("max_input_tokens")) or price.max_input_tokens,
        max_output_tokens=limit or price.max_output_tokens,
        hidden_prompt_tokens=parse_size(entry.get("token_count_framing"))
        or price.hidden_prompt_tokens,
    )


def _parse_scheduled_rates(entry: PriceEntry) -> tuple[tuple[float, RateTable], ...]:
    changes = []
    for change in as_dict_list(entry.get("scheduled_pricing")):
        start = parse_timestamp(change.get("effective_at"))
        if start:
            changes.append((start, parse_rate_table(change)))
    return tuple(sorted(changes, key=lambda change: change[0]))


def _parse_off_peak(entry: PriceEntry) -> tuple[OffPeakSchedule, RateTable] | None:
    rules = as_dict(entry.get("off_peak_pricing"))
    return (OffPeakSchedule(rules), parse_rate_table(rules)) if rules else None


def _parse_search_fees(configured: object) -> dict[str, int]:
    for_any_size = parse_amount(configured)
    if for_any_size is not None:
        return dict.fromkeys(_SEARCH_SIZES, for_any_size)
    return {
        key.removeprefix("search_context_size_"): fee
        for key, fee in parse_amounts(configured).items()
    }


def _is_search_billed_per_prompt(price: ModelPrice, entry: PriceEntry) -> bool:
    if entry.get("web_search_billing_unit"):
        return bool(entry["web_search_billing_unit"] == "per_prompt")
    if price.provider:
        return price.search_fee_per_prompt
    return as_str(entry.get("litellm_provider")).startswith(("gemini", "vertex_ai-language"))


def _parse_fees(entry: PriceEntry) -> dict[str, int]:
    fees = parse_amounts(entry.get("guardrail_cost_per_unit"))
    for key, (name, quantity) in FEE_KEYS.items():
        fee = parse_amount(entry.get(key))
        if fee is not None:
            fees[name] = fee // quantity
    # Video seconds are only reserved, never settled, so a scheduled increase applies immediately.
    for change in as_dict_list(entry.get("scheduled_pricing")):
        scheduled_fee = parse_amount(change.get("output_cost_per_second"))
        if scheduled_fee:
            fees["output_second"] = max(scheduled_fee, fees.get("output_second", 0))
    # Many image models list their output image price under `input_cost_per_image`.
    if entry.get("mode") == "image_generation" and "input_cost_per_token" not in entry:
        image_fee = fees.get("output_image") or fees.get("input_image")
        fees |= {"output_image": image_fee} if image_fee else {}
    return fees


def _parse_uplift(entry: PriceEntry, region: str | None) -> int | None:
    if region in (None, "global"):
        return None
    openai_key = _OPENAI_UPLIFT_KEYS.get(region or "", "")
    return parse_amount(entry.get(openai_key) or entry.get(_VERTEX_UPLIFT_KEY))
