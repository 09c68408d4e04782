"""Pricing of an attempt from its ledger record, with the current price table."""

from datetime import datetime

import msgspec

from payonce.formats import API_FORMATS
from payonce.formats.parse_state import ResponseParseState
from payonce.formats.usage import TokenUsage
from payonce.ledger.records import AttemptRecord
from payonce.pricing.cost import CalculatedCost, resolve_cost
from payonce.pricing.price import ModelPrice, parse_revision
from payonce.pricing.prices import PriceResolver


def resolve_attempt_price(attempt: AttemptRecord, prices: PriceResolver) -> ModelPrice:
    region = parse_revision(attempt.pricing_revision).region
    return prices.resolve_price(attempt.model_id or "", attempt.provider, None, region)


def reprice_attempt(attempt: AttemptRecord, prices: PriceResolver) -> CalculatedCost | None:
    """Return None if no usage was reported or a price is still missing."""
    if attempt.usage_state != "reported":
        return None
    api_format = API_FORMATS.get(attempt.endpoint_family or "")
    return resolve_cost(
        _restore_usage(attempt),
        resolve_attempt_price(attempt, prices),
        prices,
        billed_output=api_format is None or api_format.bills_output,
        at=datetime.fromisoformat(attempt.time).timestamp(),
    )


def _restore_usage(attempt: AttemptRecord) -> TokenUsage:
    if attempt.usage_details:
        return msgspec.convert(attempt.usage_details, TokenUsage)
    recorded_usage = TokenUsage(
        input_tokens=attempt.input_tokens,
        output_tokens=attempt.output_tokens,
        cache_read_tokens=attempt.cache_read_tokens,
        cache_write_tokens=attempt.cache_write_tokens,
        total_tokens=attempt.total_tokens,
    )
    # A gateway may have translated the call, so `raw_usage` may be in any format.
    api_formats = sorted(
        API_FORMATS.values(), key=lambda each: each.name != attempt.endpoint_family
    )
    for api_format in api_formats:
        usage = api_format.get_total_usage(ResponseParseState(raw_usage=attempt.raw_usage))
        counters = (usage.input_tokens, usage.output_tokens)
        if not usage.is_empty and counters == (
            recorded_usage.input_tokens,
            recorded_usage.output_tokens,
        ):
            return usage
    return recorded_usage
