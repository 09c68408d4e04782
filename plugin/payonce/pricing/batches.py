"""The cost estimate of a batch: the sum of the estimates of its priced requests."""

import re
from collections.abc import Iterable

import msgspec

from payonce.formats.base import ApiFormat
from payonce.formats.batches import parse_batch_item
from payonce.formats.usage import TokenUsage
from payonce.formats.values import (
    Json,
    as_dict,
    as_str,
    decode_request_json,
    has_too_many_values,
    sum_counts,
)
from payonce.pricing.cost import convert_to_nanos
from payonce.pricing.estimate import (
    DEFAULT_CONTEXT_WINDOW,
    MAX_OUTPUT_TOKENS,
    ColdCacheEstimate,
    estimate_request_cost,
)
from payonce.pricing.fees import calculate_fees
from payonce.pricing.price import ModelPrice
from payonce.pricing.prices import PriceResolver
from payonce.utils.money import to_nanos

_MAX_COST = re.compile(r"[0-9]{1,5}(\.[0-9]{1,9})?")


class BatchSize(msgspec.Struct, omit_defaults=True):
    """Totals of batch requests. Stored by field name for each file, so do not rename fields."""

    # Totals of the requests whose model has a price. `cost` is in nanodollars.
    cost: int | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    first_model: str = ""
    # Totals of the other requests, which are priced by the batch's `model`.
    other_input_tokens: int = 0
    other_output_tokens: int = 0
    longest_other_input: int = 0
    others_without_limit: int = 0
    # Images and seconds of video, by their names in `TokenUsage.uses`.
    other_uses: dict[str, float] = {}
    # The number of lines that exceeded the parser's limits.
    unread: int = 0

    def add_lines(self, lines: Iterable[bytes], prices: PriceResolver) -> None:
        for line in lines:
            if has_too_many_values(line):
                self.add_unread()
                continue
            try:
                item, _ = decode_request_json(line)
            except (ValueError, RecursionError):
                continue
            if request := parse_batch_item(as_dict(item)):
                self.add_request(*request, None, prices)

    def add_unread(self) -> None:
        self.unread += 1

    def add_request(
        self,
        api_format: ApiFormat,
        body: Json,
        batch_price: ModelPrice | None,
        prices: PriceResolver,
    ) -> None:
        model = as_str(body.get("model"))
        price = find_batch_price(model, prices) or batch_price
        try:
            scan = api_format.scan_request(body)
            item_estimate = estimate_request_cost(api_format, body, scan, price, prices)
        except (ValueError, TypeError, RecursionError):
            # The provider rejects only the malformed request and runs the others.
            return
        if price and item_estimate.cost is not None:
            self.cost = (self.cost or 0) + item_estimate.cost
            self.input_tokens += item_estimate.input_tokens
            self.output_tokens += item_estimate.output_tokens or 0
            self.first_model = self.first_model or price.model
            return
        if api_format.service == "media":
            for usage in api_format.get_worst_case_usages(body):
                self.other_input_tokens += usage.input_tokens or 0
                self.other_output_tokens += usage.output_tokens or 0
                self.other_uses = _add_uses(self.other_uses, usage.uses)
            return
        self.other_input_tokens += item_estimate.input_tokens
        self.longest_other_input = max(self.longest_other_input, item_estimate.input_tokens)
        if item_estimate.output_tokens is None:
            self.others_without_limit += 1
        else:
            self.other_output_tokens += item_estimate.output_tokens

    def add_totals(self, other: "BatchSize") -> "BatchSize":
        return BatchSize(
            sum_counts(self.cost, other.cost),
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.first_model or other.first_model,
            self.other_input_tokens + other.other_input_tokens,
            self.other_output_tokens + other.other_output_tokens,
            max(self.longest_other_input, other.longest_other_input),
            self.others_without_limit + other.others_without_limit,
            _add_uses(self.other_uses, other.other_uses),
            self.unread + other.unread,
        )

    def estimate_cost(
        self, batch_price: ModelPrice | None, prices: PriceResolver
    ) -> ColdCacheEstimate:
        price = batch_price or find_batch_price(self.first_model, prices)
        if price is None or not (self.other_input_tokens or self.other_uses or self.unread):
            return ColdCacheEstimate(self.input_tokens, self.output_tokens, self.cost)
        window = price.max_input_tokens or DEFAULT_CONTEXT_WINDOW
        inputs = self.other_input_tokens + self.unread * window
        without_limit = self.others_without_limit + self.unread
        outputs = self.other_output_tokens + without_limit * (price.max_output_tokens or 0)
        rates = price.get_max_rates(window if self.unread else self.longest_other_input, "batch")
        output_rate = max(rates.output, rates.reasoning, rates.image_output)
        fees = calculate_fees(TokenUsage(uses=self.other_uses), price) or 0
        cost = convert_to_nanos(max(inputs * rates.input + outputs * output_rate, fees), price)
        return ColdCacheEstimate(
            self.input_tokens + inputs, self.output_tokens + outputs, (self.cost or 0) + cost
        )


def find_batch_price(model: str, prices: PriceResolver) -> ModelPrice | None:
    """Unlike `PriceResolver.find_price`, accept a model priced only by the image or the second."""
    price = prices.resolve_price(model)
    return price if price.has_input or price.fees else None


def parse_max_cost(value: str) -> int | None:
    """Return a positive amount of US dollars in nanodollars, or None if `value` is not one."""
    return (to_nanos(value) or None) if _MAX_COST.fullmatch(value) else None


def _add_uses(left: dict[str, float], right: dict[str, float]) -> dict[str, float]:
    return left | {name: left.get(name, 0) + amount for name, amount in right.items()}


def estimate_batch(
    api_format: ApiFormat,
    body: Json,
    files: Iterable[BatchSize],
    price: ModelPrice | None,
    prices: PriceResolver,
) -> tuple[ColdCacheEstimate, str]:
    """Return the estimate and the first model that a request names. `price` is the batch's."""
    inline_size = BatchSize()
    for request in api_format.get_batched_requests(body):
        inline_size.add_request(*request, price, prices)
    batch_sizes = (inline_size, *files)
    model = next((size.first_model for size in batch_sizes if size.first_model), "")
    parts = [size.estimate_cost(price, prices) for size in batch_sizes]
    priced = [part for part in parts if part.cost is not None]
    if not priced:
        return ColdCacheEstimate(0, None, None), model
    total = ColdCacheEstimate(
        sum(part.input_tokens for part in priced),
        min(sum(part.output_tokens or 0 for part in priced), MAX_OUTPUT_TOKENS),
        sum(part.cost or 0 for part in priced),
    )
    return total, model
