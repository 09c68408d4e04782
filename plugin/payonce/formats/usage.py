"""Provider-independent usage, from response bodies and headers. An unknown count is None."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

from msgspec import Struct, field
from msgspec.structs import replace

from payonce.formats.values import Json, as_dict, parse_count

# The counters have the names of Bedrock's invocation metrics.
_COUNTER_HEADERS = {
    b"x-amzn-bedrock-input-token-count": "inputTokenCount",
    b"x-amzn-bedrock-output-token-count": "outputTokenCount",
    b"x-amzn-bedrock-cache-read-input-token-count": "cacheReadInputTokenCount",
    b"x-amzn-bedrock-cache-write-input-token-count": "cacheWriteInputTokenCount",
}
_FIELD_BY_HEADER = {
    **_COUNTER_HEADERS,
    b"x-amzn-bedrock-service-tier": "service_tier",
    b"x-gemini-service-tier": "service_tier",
    b"x-amzn-bedrock-performanceconfig-latency": "latency",
    # Azure's Responses API names only the deployment in its body.
    b"x-ms-served-model": "model",
    b"x-edenai-cost": "cost",
}
_MAX_VALUE_LENGTH = 200
_COUNTER_PATTERN = re.compile(r"[0-9]{1,10}")
_DECIMAL_PATTERN = re.compile(r"[0-9]{1,9}(\.[0-9]+)?([eE]-[0-9]{1,2})?")
_QUANTITY_NAME_BY_FIELD = {
    "image_count": "input_image",
    "audio_length_seconds": "audio_second",
    "video_length_seconds": "video_second",
    "google_maps_grounding_requests": "maps",
}
_MAX_NAME_LENGTH = 64
_MAX_QUANTITY = 10**10
_MAX_COST = 100_000
_TICKS_PER_DOLLAR = 10**10


class TokenUsage(Struct, kw_only=True, omit_defaults=True):
    # Includes cache reads and writes.
    input_tokens: int | None = None
    # Includes reasoning.
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    total_tokens: int | None = None

    # The number of batch requests that the counters sum.
    calls: int = 1

    # Parts of the counters above that can have a price of their own.
    cache_write_1h_tokens: int | None = None
    reasoning_tokens: int | None = None
    # These three include cache reads.
    audio_input_tokens: int | None = None
    image_input_tokens: int | None = None
    video_input_tokens: int | None = None
    cached_audio_tokens: int | None = None
    cached_image_tokens: int | None = None
    cached_video_tokens: int | None = None
    # Input that is counted but not billed: the results of Gemini's grounding.
    free_input_tokens: int | None = None
    audio_output_tokens: int | None = None
    image_output_tokens: int | None = None
    video_output_tokens: int | None = None

    # Not included in the counters above.
    citation_tokens: int | None = None
    search_units: int | None = None
    web_searches: int | None = None
    # The quantities of other items with a fee, such as `maps` or `file_search`.
    uses: dict[str, float] = {}
    # Only `uses` are billed, and no tokens. `name` is the key in the ledger's `usage_details`.
    is_billed_per_unit: bool = field(default=False, name="by_the_piece")

    # An image's quality and size, as the prefix of a price table entry.
    variant: str | None = None
    search_context_size: str | None = None
    service_tier: str | None = None
    # Anthropic's `inference_geo` and `speed`, which select a price multiplier.
    surcharges: tuple[str, ...] = ()
    # The cache was read at a breakpoint that the request set.
    explicit_cache: bool = False
    # The provider-side fallback model that generated these tokens.
    fallback_model: str | None = None
    # Nested calls that the provider made, by model. "" is the requested model.
    delegated: tuple[tuple[str, "TokenUsage"], ...] = ()
    # A refusal whose tokens the provider does not bill.
    is_waived: bool = False
    # The cost in US dollars, if the provider reports it.
    reported_cost: Decimal | None = None

    def __post_init__(self) -> None:
        if self.total_tokens is None and None not in (self.input_tokens, self.output_tokens):
            self.total_tokens = (self.input_tokens or 0) + (self.output_tokens or 0)

    @property
    def is_empty(self) -> bool:
        counts = (self.input_tokens, self.output_tokens, self.search_units, self.reported_cost)
        return counts == (None, None, None, None) and not self.is_billed_per_unit


def add_gateway_fields(usage: TokenUsage, raw: Json, service_tier: str | None) -> TokenUsage:
    """Add the fields that gateways add to the usage object of any format."""
    details = as_dict(raw.get("prompt_tokens_details"))
    has_details = details and any(map(details.get, details.keys() - {"cached_tokens"}))
    if not has_details and "cost" not in raw and "cost_in_usd_ticks" not in raw:
        if usage.service_tier or not service_tier:
            return usage
        return replace(usage, service_tier=service_tier)
    cached = as_dict(details.get("cached_tokens_details"))
    uses = {name: details[key] for key, name in _QUANTITY_NAME_BY_FIELD.items() if details.get(key)}
    counters = {
        "audio_input_tokens": parse_count(details.get("audio_tokens")),
        "image_input_tokens": parse_count(details.get("image_tokens")),
        "video_input_tokens": parse_count(details.get("video_tokens")),
        "cached_audio_tokens": parse_count(cached.get("audio_tokens")),
        "cached_image_tokens": parse_count(cached.get("image_tokens")),
    }
    return replace(
        usage,
        service_tier=usage.service_tier or service_tier,
        reported_cost=parse_reported_cost(raw),
        uses=usage.uses | parse_quantities(uses),
        **{name: tokens for name, tokens in counters.items() if tokens is not None},
    )


def parse_quantities(reported: Json) -> dict[str, float]:
    """Return the items of `reported` that are numbers above 0 and below `_MAX_QUANTITY`."""
    return {
        name[:_MAX_NAME_LENGTH]: value
        for name, value in reported.items()
        if type(value) in (int, float) and 0 < value < _MAX_QUANTITY
    }


def parse_reported_cost(raw: Json) -> Decimal | None:
    """Return the cost that OpenRouter, Perplexity or xAI reports in a usage object."""
    if "cost_in_usd_ticks" in raw:
        return parse_dollars(raw["cost_in_usd_ticks"], _TICKS_PER_DOLLAR) or None
    if "cost" not in raw:
        return None
    if isinstance(raw["cost"], dict):
        if raw["cost"].get("currency") not in (None, "USD", "usd"):
            return None
        return parse_dollars(raw["cost"].get("total_cost")) or None
    cost = parse_dollars(raw["cost"])
    if raw.get("is_byok") is True:
        # With the customer's own key, `cost` is OpenRouter's fee and the provider bills the rest.
        upstream = parse_dollars(as_dict(raw.get("cost_details")).get("upstream_inference_cost"))
        if not upstream:
            return None
        return upstream + (cost or 0)
    if "is_byok" in raw or "cost_details" in raw:
        return cost
    # Other gateways write 0 for a model whose price they do not know.
    return cost or None


def parse_dollars(value: object, units_per_dollar: int = 1) -> Decimal | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    if not 0 <= value < _MAX_COST * units_per_dollar:
        return None
    # Rounding to twelve digits removes float error, as in 0.30000000000000004.
    return Decimal(f"{value:.12g}") / units_per_dollar


def parse_billing_headers(headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    return {
        field_name: value[:_MAX_VALUE_LENGTH].decode("latin-1").strip()
        for name, value in headers
        if (field_name := _FIELD_BY_HEADER.get(name.lower()))
    }


def encode_headers(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode(errors="replace")) for name, value in headers.items()]


def get_header_counters(fields: dict[str, str]) -> Json:
    """Return no counters if all are 0, as they are for a model that is not billed by the token."""
    names = [
        name
        for name in _COUNTER_HEADERS.values()
        if _COUNTER_PATTERN.fullmatch(fields.get(name, ""))
    ]
    counters = {name: int(fields[name]) for name in names}
    return counters if any(counters.values()) else {}


def apply_billing_headers(usage: TokenUsage, fields: dict[str, str]) -> TokenUsage:
    """A tier or cost in the response body takes precedence over one in `fields`."""
    cost = usage.reported_cost
    if cost is None and _DECIMAL_PATTERN.fullmatch(fields.get("cost", "")):
        cost = parse_dollars(float(fields["cost"])) or None
    uses = usage.uses
    if fields.get("latency") == "optimized":
        uses = uses | {"optimized_latency": 1}
    tier = usage.service_tier or fields.get("service_tier")
    return replace(usage, service_tier=tier, reported_cost=cost, uses=uses)
