"""How long a call continues after a disconnect, and the record of usage that arrives afterwards."""

from payonce.formats.meter import ResponseMeter
from payonce.ledger.records import COUNTERS, AttemptRecord, ReconciliationRecord
from payonce.ledger.writer import format_timestamp
from payonce.pipeline.costing import CostEstimate
from payonce.pipeline.failures import CLIENT_CLOSED_REQUEST, DISCONNECTED

DETACHED_CALL_TIMEOUT = 600
# Usage follows a stream's finish reason without further generation.
STREAM_USAGE_TIMEOUT = 5
# These providers document that a disconnect cancels a foreground Responses call.
_PROVIDERS_THAT_CANCEL_RESPONSES = ("openai", "azure")


def has_finish_reason(meter: ResponseMeter | None) -> bool:
    """Whether every choice that `meter` has read has ended, so that only usage can follow."""
    return (
        meter is not None
        and bool(meter.state.finish_reasons)
        and not meter.state.unfinished_choices
    )


def is_billed_after_disconnect(record: AttemptRecord, estimate: CostEstimate) -> bool:
    """Whether the provider may bill a complete response although the connection was closed."""
    # An unknown route has no estimate, but its usage is charged if the model has a price.
    is_priced_by_usage = record.estimated_cost_usd is None and record.pricing_revision is not None
    if estimate.is_streamed or not (estimate.reserved_amount or is_priced_by_usage):
        return False
    is_foreground_response = record.endpoint_family == "openai_responses" and estimate.is_text
    return not (is_foreground_response and record.provider in _PROVIDERS_THAT_CANCEL_RESPONSES)


def is_early_disconnect(record: AttemptRecord) -> bool:
    """Whether the client disconnected before the upstream status arrived."""
    if record.status is None:
        return record.error_class == DISCONNECTED
    return record.status == CLIENT_CLOSED_REQUEST


def build_reconciliation(record: AttemptRecord, now: float) -> ReconciliationRecord:
    """Close a pending ledger record with the settled or released state of `record`."""
    return ReconciliationRecord(
        time=format_timestamp(now),
        attempt_id=record.attempt_id,
        settlement_state="settled" if record.settlement_state == "settled" else "released",
        source="provider",
        cost_usd=record.cost_usd,
        provider_cost_usd=record.provider_cost_usd,
        pricing_revision=record.pricing_revision,
        **{name: getattr(record, name) for name in COUNTERS},
    )
