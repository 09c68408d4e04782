"""Token rates as integers: parsing from LiteLLM's keys, and selection for a call."""

import re
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from payonce.formats.values import as_dict_list
from payonce.utils.money import NANO

# Rates count 10^-18 dollars, since a token can cost less than a nanodollar.
UNIT = 10**18
UNITS_PER_NANO = UNIT // NANO


class TokenRates(NamedTuple):
    input: int
    output: int
    read: int
    explicit_read: int
    audio_read: int
    image_read: int
    write: int
    write_1h: int
    audio_input: int
    image_input: int
    video_input: int
    reasoning: int
    audio_output: int
    image_output: int
    video_output: int
    query: int
    request: int


_KIND_BY_KEY = {
    "input_cost_per_token": "input",
    "output_cost_per_token": "output",
    "cache_read_input_token_cost": "read",
    "explicit_cache_read_input_token_cost": "explicit_read",
    "cache_read_input_audio_token_cost": "audio_read",
    "cache_read_input_image_token_cost": "image_read",
    "cache_creation_input_token_cost": "write",
    # A model offers one long cache lifetime: an hour at Anthropic, twelve at OpenAI.
    "cache_creation_input_token_cost_above_1hr": "write_1h",
    "cache_creation_input_token_cost_above_12hr": "write_1h",
    "input_cost_per_audio_token": "audio_input",
    "input_cost_per_image_token": "image_input",
    "input_cost_per_video_token": "video_input",
    "output_cost_per_reasoning_token": "reasoning",
    "output_cost_per_audio_token": "audio_output",
    "output_cost_per_image_token": "image_output",
    "output_cost_per_video_token": "video_output",
    "input_cost_per_query": "query",
    "output_cost_per_query": "query",
    "input_cost_per_request": "request",
    "output_cost_per_request": "request",
}
# Legacy keys, which apply only if an entry lacks the current key.
_LEGACY_KEYS = {
    "input_cost_per_token_cache_hit": "read",
    "cache_read_input_token_cost_per_audio_token": "audio_read",
}
# Maps a rate kind to the kind that it defaults to.
_PARENT_KINDS = {
    **dict.fromkeys(("read", "write", "audio_input", "image_input", "video_input"), "input"),
    **dict.fromkeys(("explicit_read", "audio_read", "image_read"), "read"),
    **dict.fromkeys(("reasoning", "audio_output", "image_output", "video_output"), "output"),
    "write_1h": "write",
}
_RATE_KEY = re.compile(rf"({'|'.join(_KIND_BY_KEY)})(?:_above_(\d{{1,6}})k_tokens)?(?:_([a-z]+))?")


class RateKey(NamedTuple):
    kind: str
    # The prompt size above which the rate applies.
    above: int = 0
    tier: str = ""


RateTable = dict[RateKey, int]


def is_rate_key(key: str) -> bool:
    return key in _LEGACY_KEYS or _RATE_KEY.fullmatch(key) is not None


def round_to_nanos(amount: int) -> int:
    return -(-amount // UNITS_PER_NANO)


def resolve_rates(
    rate_table: RateTable, threshold: int, tier: str, discount: RateTable, *, extrapolate: bool
) -> TokenRates:
    listed: dict[str, int] = {}
    # The highest threshold wins, and within a threshold the tier's rate.
    for rate_key, rate in sorted(rate_table.items()):
        if rate_key.above <= threshold and rate_key.tier == tier:
            listed[rate_key.kind] = rate
        elif rate_key.above <= threshold and not rate_key.tier:
            listed[rate_key.kind] = (
                _apply_tier_premium(rate, rate_key.kind, tier, rate_table) if extrapolate else rate
            )
    if (
        tier
        and RateKey("output", 0, tier) in rate_table
        and RateKey("reasoning", 0, tier) not in rate_table
    ):
        listed.pop("reasoning", None)
    listed |= {rate_key.kind: rate for rate_key, rate in discount.items()}
    for kind in TokenRates._fields:
        listed.setdefault(kind, listed.get(_PARENT_KINDS.get(kind, ""), 0))
    return TokenRates(**listed)


def _apply_tier_premium(rate: int, kind: str, tier: str, rate_table: RateTable) -> int:
    """Scale `rate` by the tier's premium over the standard rate. Discounts are not extrapolated."""
    standard = rate_table.get(RateKey(kind), 0)
    in_tier = rate_table.get(RateKey(kind, 0, tier), 0)
    if 0 < standard < in_tier:
        return -(-rate * in_tier // standard)
    return rate


def rescale_rates(old: RateTable, new: RateTable) -> RateTable:
    """Scale each rate in `old` by the change of its base rate in `new`."""
    scaled = {}
    for rate_key, rate in old.items():
        base = _find_base_key(rate_key.kind, new)
        if base is None:
            scaled[rate_key] = rate
        elif old.get(base):
            scaled[rate_key] = -(-rate * new[base] // old[base])
    return scaled


def _find_base_key(kind: str, rate_table: RateTable) -> RateKey | None:
    if RateKey(kind) in rate_table:
        return RateKey(kind)
    # A price for tokens replaces one for queries or requests.
    if kind in ("query", "request"):
        return _find_base_key("input", rate_table)
    if kind in _PARENT_KINDS:
        return _find_base_key(_PARENT_KINDS[kind], rate_table)
    return None


def parse_rate_table(entry: Mapping[str, Any], threshold: int = 0) -> RateTable:
    rate_table: RateTable = {}
    legacy: RateTable = {}
    for key, rate in parse_amounts(entry).items():
        match = _RATE_KEY.fullmatch(key)
        if key in _LEGACY_KEYS:
            legacy[RateKey(_LEGACY_KEYS[key], threshold)] = rate
        elif match:
            rate_key = RateKey(
                _KIND_BY_KEY[match[1]], int(match[2] or 0) * 1000 or threshold, match[3] or ""
            )
            rate_table[rate_key] = rate_table.get(rate_key, 0) + rate
    return legacy | rate_table


def parse_tiered_rates(tiers: object) -> RateTable:
    """Parse `tiered_pricing`, in which a range does not inherit the previous range's rates."""
    rate_table: RateTable = {}
    for tier in as_dict_list(tiers):
        bounds = tier.get("range")
        threshold = parse_size(bounds[0]) if isinstance(bounds, list) and bounds else 0
        range_rates = parse_rate_table(tier, threshold)
        if RateKey("input", threshold) not in range_rates:
            continue
        for kind in ("read", "write", "write_1h", "reasoning"):
            parent = RateKey(_PARENT_KINDS[kind], threshold)
            if parent in range_rates:
                range_rates.setdefault(RateKey(kind, threshold), range_rates[parent])
        rate_table |= range_rates
    return rate_table


def parse_amounts(values: object) -> dict[str, int]:
    """Return the items of `values` that are amounts of money, in `UNIT`s."""
    if not isinstance(values, Mapping):
        return {}
    parsed = {key: parse_amount(value) for key, value in values.items()}
    return {key: value for key, value in parsed.items() if value is not None}


def parse_amount(value: object) -> int | None:
    if not isinstance(value, int | float | str | Decimal):
        return None
    try:
        number = Decimal(str(value))
        if not 0 <= number < 10**10:
            return None
    except InvalidOperation:
        return None
    # Rounding to the nearest removes float error, as in 3.0000000000000004e-07.
    return max(round(number * UNIT), int(number > 0))


def parse_size(value: object) -> int:
    return (parse_amount(value) or 0) // UNIT
