"""The price of one attempt: its estimate before the call, and its cost or exposure afterwards."""

from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from payonce.fallback.decision import is_same_model
from payonce.fallback.target import UpstreamTarget
from payonce.formats.base import ApiFormat, RequestScan
from payonce.formats.meter import ResponseMeter
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_str
from payonce.ledger.records import AttemptRecord
from payonce.pipeline.parsing import MAX_MODEL_NAME
from payonce.pricing.batches import BatchSize, estimate_batch, find_batch_price
from payonce.pricing.cost import (
    CalculatedCost,
    calculate_token_cost,
    estimate_usage_cost,
    find_related_price,
    resolve_cost,
)
from payonce.pricing.entries import is_price_key
from payonce.pricing.estimate import (
    ColdCacheEstimate,
    RequestPricingOptions,
    apply_pricing_options,
    estimate_request_cost,
    parse_pricing_options,
)
from payonce.pricing.fees import add_router_fee, is_model_router
from payonce.pricing.price import ModelPrice
from payonce.pricing.prices import PriceResolver
from payonce.utils.lru import ThreadSafeLRUCache

_MAX_MODELS = 1024
_MAX_PREFIXES = 8192
_OUTPUT_SAMPLE_COUNT = 50
# The shortest prompt cache lifetime among providers.
_PROMPT_CACHE_SECONDS = 300
_DEFAULT_OUTPUT_TOKENS = 1000
_MIN_OUTPUT_TOKENS = 100
_OUTPUT_TOKENS_PER_SECOND = 50
_MIN_SAMPLE_COUNT = 20
_NO_USAGE = TokenUsage()
_NO_PRICING_OPTIONS = RequestPricingOptions()


class OutgoingBody(Struct, frozen=True):
    """The body for one target, with the parts of it that affect the price."""

    body: Json
    scan: RequestScan
    # The references to provider-side state that remain in `body`.
    pointers: list[str]
    is_streamed: bool
    hides_usage: bool


class CostEstimate(Struct, frozen=True):
    """The inputs of `calculate_exposure` that are known before the call."""

    reserved_amount: int = 0
    likely_input_tokens: int = 0
    output_limit: int | None = None
    choice_count: int = 1
    is_streamed: bool = False
    service_tier: str | None = None
    # The part of `reserved_amount` that is for the provider's tools.
    tool_cost: int = 0
    # False for embeddings, media and background jobs, whose exposure is `reserved_amount`.
    is_text: bool = False
    model: str = ""
    # Identifies the tenant's prompt prefix on this model, if the prompt has one.
    prefix_key: Hashable = None


class DeferredPricing(NamedTuple):
    """What another worker needs to price a job. It is stored as a JSON array, in this order."""

    model: str
    provider: str | None
    region: str | None
    target_prices: Json
    uses_host_table: bool
    options: RequestPricingOptions


class UsageStats:
    """The recent usage in this worker, from which the exposure of a failed call is estimated."""

    def __init__(self) -> None:
        self.output_counts: ThreadSafeLRUCache[deque[int]] = ThreadSafeLRUCache(_MAX_MODELS)
        # The cache read tokens of the latest call, by `CostEstimate.prefix_key`.
        self.prefix_reads: ThreadSafeLRUCache[int] = ThreadSafeLRUCache(
            _MAX_PREFIXES, ttl=_PROMPT_CACHE_SECONDS
        )

    def record_usage(self, estimate: CostEstimate, usage: TokenUsage) -> None:
        if usage.output_tokens is not None:
            samples = self.output_counts.get(estimate.model)
            if samples is None:
                samples = deque(maxlen=_OUTPUT_SAMPLE_COUNT)
                self.output_counts.put(estimate.model, samples)
            samples.append(usage.output_tokens // estimate.choice_count)
        if estimate.prefix_key and usage.cache_read_tokens:
            self.prefix_reads.put(estimate.prefix_key, usage.cache_read_tokens)
        elif estimate.prefix_key:
            self.prefix_reads.delete(estimate.prefix_key)


class CostCalculator:
    """`model` and `price` start as the target's, and change if another model responds."""

    # The request listed fallback models, and the provider used one of them.
    _is_provider_fallback = False
    _body_model = ""

    def __init__(
        self,
        prices: PriceResolver,
        aliases: Mapping[str, str],
        target: UpstreamTarget,
        api_format: ApiFormat,
        options: RequestPricingOptions = _NO_PRICING_OPTIONS,
    ) -> None:
        self._prices = prices if target.table is None else prices.bind_table(target.table)
        self._aliases = aliases
        self._target = target
        self._api_format = api_format
        self._options = options
        self.model = target.model
        self.price = self._target_price = self._find_price(target.model, target.prices)

    def record_price(self, record: AttemptRecord) -> None:
        record.model_id = self.model[:MAX_MODEL_NAME] or None
        if self._is_provider_fallback:
            record.is_fallback = True
            record.fallback_reason = "provider_decision"
        if self.price:
            record.pricing_revision = self.price.revision
            if record.provider is None or record.attempt_scope == "host_call":
                record.provider = self.price.provider

    def estimate_cost(
        self, outgoing: OutgoingBody, history_tokens: int | None, files: Sequence[BatchSize]
    ) -> ColdCacheEstimate:
        api_format, body, scan = self._api_format, outgoing.body, outgoing.scan
        if not self.model and (default_model := api_format.get_default_model(body)):
            self.price = self._find_price(default_model, self._target.prices)
            # A provider with no price for `default_model` has another default.
            self.model = default_model if self.price else ""
        name = self.price.model if self.price else self.model
        self._options = parse_pricing_options(api_format, body, scan, name)
        self._body_model = as_str(body.get("model"))[:MAX_MODEL_NAME]
        if api_format.service == "batch":
            estimate, model = estimate_batch(api_format, body, files, self.price, self._prices)
            if model and not self.model:
                # Budget rules for the model of the batch's requests then apply.
                self.model = model
                self.price = find_batch_price(model, self._prices)
            return estimate
        return estimate_request_cost(
            api_format, body, scan, self.price, self._prices, history_tokens
        )

    def format_no_price_message(self, estimate: ColdCacheEstimate) -> str:
        if not self.model:
            return "The request has no `model`, so it has no price and cannot run under a budget."
        return estimate.unpriced or (
            f"The model {self.model[:MAX_MODEL_NAME]!r} has no price, so it cannot run under a "
            "budget. Give it one under `prices` or `aliases` in the policy file."
        )

    def set_response_model(self, model: str, *, is_host_call: bool) -> None:
        """Switch to the price of the `model` that the response names, if it has one."""
        if model == self.model:
            return
        price = self.price
        if price and is_same_model(self.model, model, self._aliases):
            self.price = self._find_snapshot_price(price, model)
            return
        if price and not is_host_call and is_same_model(self._body_model, model, self._aliases):
            # The provider echoed the name in the body, which the host has already resolved.
            return
        self._is_provider_fallback = self._options.has_fallbacks
        if price and price.is_operator_defined and not (is_host_call or self._is_provider_fallback):
            return
        if price and not is_host_call:
            new_price: ModelPrice | None = find_related_price(model, price, self._prices)
        else:
            new_price = self._find_price(model, None) or self._prices.find_price(model)
        if new_price and new_price.has_input:
            self.model = model
            self.price = new_price

    def get_billed_usage(self, reported: TokenUsage | None) -> TokenUsage | None:
        """Return the `reported` usage plus the charges that only the request shows."""
        if reported is None:
            return self._options.fixed_usage
        if self.model != self._target.model:
            priced_model = self._target_price.model if self._target_price else ""
            # The price of the selected model does not include a model router's fee.
            if is_model_router(f"{self._target.model} {priced_model}"):
                reported = add_router_fee(reported)
        return apply_pricing_options(reported, self._options)

    def calculate_cost(self, usage: TokenUsage, now: float) -> CalculatedCost | None:
        """Return None if part of `usage` has no price."""
        price, bills_output = self._select_price(usage), self._api_format.bills_output
        return resolve_cost(usage, price, self._prices, billed_output=bills_output, at=now)

    def estimate_usage_cost(self, usage: TokenUsage) -> int:
        """Return the probable cost of `usage` for which `calculate_cost` returned None."""
        price = self._select_price(usage)
        return estimate_usage_cost(usage, price, self._prices) if price else 0

    def calculate_exposure(
        self, estimate: CostEstimate, stats: UsageStats, meter: ResponseMeter | None, seconds: float
    ) -> int:
        """Return a high estimate of an unknown cost, in nanodollars, up to the reserved amount."""
        if self.price is None or not estimate.is_text or (meter and meter.state.is_running):
            return estimate.reserved_amount
        reported = (meter.running_usage if meter else None) or _NO_USAGE

        input_tokens, cache_read_tokens = reported.input_tokens, reported.cache_read_tokens or 0
        if input_tokens is None:
            input_tokens = estimate.likely_input_tokens
            cache_read_tokens = min(stats.prefix_reads.get(estimate.prefix_key) or 0, input_tokens)

        output_tokens = max(
            meter.observed_output_tokens if meter else 0, reported.output_tokens or 0
        )
        if not (meter and meter.finished and meter.uncacheable_reason != "error"):
            samples = list(stats.output_counts.get(estimate.model) or ())
            tokens_per_choice = output_tokens // estimate.choice_count
            output_tokens += estimate.choice_count * _estimate_unobserved_output_tokens(
                seconds, tokens_per_choice, samples, is_streamed=estimate.is_streamed
            )
        if estimate.output_limit is not None:
            output_tokens = min(output_tokens, estimate.output_limit)

        cost = calculate_token_cost(
            self.price,
            input_tokens,
            output_tokens,
            cache_read_tokens=cache_read_tokens,
            tier=estimate.service_tier,
        )
        if meter and (meter.state.counts or reported.web_searches) and not meter.finished:
            # A tool ran, and the usage that counts its fees did not arrive.
            cost += estimate.tool_cost
        return min(cost, estimate.reserved_amount)

    def build_deferred_pricing(self) -> DeferredPricing:
        target = self._target
        prices = {key: value for key, value in (target.prices or {}).items() if is_price_key(key)}
        model, uses_host_table = self.model[:MAX_MODEL_NAME], target.table is not None
        return DeferredPricing(
            model, target.provider, target.region, prices, uses_host_table, self._options
        )

    def _select_price(self, usage: TokenUsage) -> ModelPrice | None:
        # Such usage names the fallback model, and omits the target model that declined.
        return self._target_price if usage.fallback_model and self._target_price else self.price

    def _find_price(self, model: str, overrides: Mapping[str, object] | None) -> ModelPrice | None:
        target = self._target
        providers = dict.fromkeys((target.provider or self._api_format.provider, target.provider))
        for provider in providers:
            price = self._prices.resolve_price(model, provider, overrides, target.region)
            if price.has_input or (price.fees and not self._api_format.needs_price):
                return price
        return None

    def _find_snapshot_price(self, price: ModelPrice, model: str) -> ModelPrice:
        """Return the price of the dated snapshot `model`, or `price` if it has none."""
        prefix, slash, base_name = price.model.rpartition("/")
        if price.is_operator_defined or not model.startswith(f"{base_name}-"):
            return price
        name = prefix + slash + model
        snapshot = self._prices.find_price(name, self._target.provider, None, price.region)
        return snapshot if snapshot and snapshot.model == name else price


def _estimate_unobserved_output_tokens(
    seconds: float, observed_tokens: int, recent_outputs: Sequence[int], *, is_streamed: bool
) -> int:
    """Estimate the tokens that the model generated for one choice beyond `observed_tokens`.

    `recent_outputs` has the token counts of the model's recent complete responses.
    """
    mean = sum(recent_outputs) // len(recent_outputs) if recent_outputs else 0
    elapsed_tokens = int(_OUTPUT_TOKENS_PER_SECOND * seconds)
    if not is_streamed:
        # The provider does not detect the disconnect, so it may generate a complete response.
        return max(_DEFAULT_OUTPUT_TOKENS + elapsed_tokens, mean)
    remaining_tokens = _DEFAULT_OUTPUT_TOKENS
    if observed_tokens and len(recent_outputs) >= _MIN_SAMPLE_COUNT:
        # Even a provider that ignores the disconnect generates only the rest of the response.
        remaining_tokens = min(max(mean - observed_tokens, _MIN_OUTPUT_TOKENS), remaining_tokens)
    return remaining_tokens + elapsed_tokens
