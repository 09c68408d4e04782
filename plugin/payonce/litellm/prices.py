"""LiteLLM's current prices, including registered models, discounts and margins."""

import os
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import litellm

from payonce.formats.values import Json, as_dict, as_str
from payonce.pricing.entries import is_price_key
from payonce.pricing.price import PriceMarkup
from payonce.pricing.rates import UNIT, is_rate_key
from payonce.pricing.regions import parse_region
from payonce.utils.money import to_nanos


class LiteLLMCost(NamedTuple):
    nanos: int
    # The part of `nanos` that `cost_margin_config` added.
    margin: int


class LivePriceTable:
    def get_entry(self, name: str) -> Json | None:
        entry = litellm.model_cost.get(name)
        if not isinstance(entry, Mapping):
            return None
        fields = dict(entry)
        if _is_repriced(entry):
            fields.pop("scheduled_pricing", None)
        return {
            key: value for key, value in fields.items() if value is not None and is_price_key(key)
        }

    def get_version(self, names: tuple[str, ...]) -> object:
        """LiteLLM mutates `model_cost` in place, so the entries themselves are the version."""
        entries = list(map(litellm.model_cost.get, names))
        return (entries, _get_setting("cost_discount_config"), _get_setting("cost_margin_config"))

    def get_markup(self, provider: str, model: str, region: str | None) -> PriceMarkup:
        margins = _get_setting("cost_margin_config")
        margin = margins.get(provider, margins.get("global")) or 0
        if not isinstance(margin, dict):
            margin = {"percentage": margin}
        discount_factor = 1 - _parse_decimal(_find_discount(provider, model, region))
        factor = discount_factor * (1 + _parse_decimal(margin.get("percentage")))
        fixed = _parse_decimal(margin.get("fixed_amount"))
        return PriceMarkup(*(max(int(part * UNIT), 0) for part in (factor, fixed, discount_factor)))


LIVE_TABLE = LivePriceTable()


def get_region(kwargs: Mapping[str, Any], provider: str | None = None) -> str | None:
    """Return the provider region from the call's arguments or the environment."""
    provider = provider or as_str(kwargs.get("custom_llm_provider")) or as_str(kwargs.get("model"))
    region = None
    if provider.startswith("vertex_ai"):
        region = (
            kwargs.get("vertex_location")
            or kwargs.get("vertex_ai_location")
            or litellm.vertex_location
            or os.environ.get("VERTEXAI_LOCATION")
            or os.environ.get("VERTEX_LOCATION")
        )
    elif provider.startswith("bedrock"):
        region = (
            kwargs.get("aws_region_name")
            or os.environ.get("AWS_REGION_NAME")
            or os.environ.get("AWS_REGION")
        )
    base = kwargs.get("api_base") or kwargs.get("base_url") or litellm.api_base
    return as_str(region).lower() or parse_region(as_str(base))


def _is_repriced(entry: object) -> bool:
    """Whether `register_model` set a price, which `scheduled_pricing` must not override."""
    registered = getattr(entry, "registered_fields", ())
    return "scheduled_pricing" not in registered and any(map(is_rate_key, registered))


def _get_setting(name: str) -> Json:
    return as_dict(getattr(litellm, name, None))


def _parse_decimal(value: object) -> Decimal:
    try:
        number = Decimal(str(value))
    except ArithmeticError:
        return Decimal(0)
    return number if number.is_finite() else Decimal(0)


def _find_discount(provider: str, model: str, region: str | None) -> object:
    """Return the discount of the model, else of the longest pattern, else of `provider`."""
    discounts = _get_setting("cost_discount_config")
    bare_model = model.removeprefix(f"{provider}/").removeprefix(f"{region}/")
    names = (f"{provider}/{region}/{bare_model}", f"{provider}/{bare_model}")
    for name in names:
        if name in discounts:
            return discounts[name]
    patterns = [
        key
        for key in discounts
        if fnmatchcase(names[1], key) or (key.count("/") > 1 and fnmatchcase(names[0], key))
    ]
    return discounts.get(max(patterns, key=lambda key: len(key.replace("*", "")), default=provider))


def calculate_litellm_cost(logging_obj: Any, result: object) -> LiteLLMCost | None:
    """LiteLLM passes this cost to its loggers too, but only after the caller has the response."""
    for name in ("response_cost_calculator", "_response_cost_calculator"):
        with suppress(Exception):
            cost = getattr(logging_obj, name)(result=result)
            return _parse_cost(cost, getattr(logging_obj, "cost_breakdown", None))
    return None


def read_logged_cost(details: Json) -> LiteLLMCost | None:
    breakdown = as_dict(details.get("standard_logging_object")).get("cost_breakdown")
    return _parse_cost(details.get("response_cost"), breakdown)


def _parse_cost(cost: object, breakdown: object) -> LiteLLMCost | None:
    """Return None for a `cost` of 0, which LiteLLM reports for a model that it cannot price."""
    total = _parse_decimal(cost)
    if total <= 0:
        return None
    margin = min(_parse_decimal(as_dict(breakdown).get("margin_total_amount")), total)
    return LiteLLMCost(to_nanos(f"{total:.9f}"), to_nanos(f"{margin:.9f}"))
