"""Converts a ledger record to a span in the GenAI conventions, without content or names."""

from datetime import datetime
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider, set_span_in_context

from payonce.formats import API_FORMATS
from payonce.ledger.records import AttemptRecord, RequestRecord

_OPERATIONS = {
    "openai_completions": "text_completion",
    "gemini_generate": "generate_content",
    "gemini_interactions": "generate_content",
}
# Price table provider names that the conventions spell differently.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "bedrock_converse": "aws.bedrock",
    "cohere_chat": "cohere",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai",
    "watsonx": "ibm.watsonx.ai",
    "xai": "x_ai",
}


class SpanWriter:
    def __init__(self, provider: TracerProvider) -> None:
        self._tracer = provider.get_tracer("payonce")

    def emit_span(self, parent: Span, record: AttemptRecord | RequestRecord) -> None:
        operation = _get_operation_name(record.endpoint_family)
        record_time = round(datetime.fromisoformat(record.time).timestamp() * 1000) * 1_000_000
        duration = round((record.latency_ms or 0) * 1_000_000)
        if isinstance(record, AttemptRecord):
            name = f"{operation} {record.model_id or ''}"
            kind = SpanKind.CLIENT
            start = record_time
            attributes = _build_attempt_attributes(record)
        else:
            name = f"payonce {operation} {record.model_alias or ''}"
            kind = SpanKind.INTERNAL
            # A request record's `time` is the end of the request.
            start = record_time - duration
            attributes = _build_request_attributes(record)
        attributes["gen_ai.operation.name"] = operation
        attributes["payonce.request_id"] = record.request_id
        span = self._tracer.start_span(
            name.strip(),
            context=set_span_in_context(parent, Context()),
            kind=kind,
            attributes={key: value for key, value in attributes.items() if value is not None},
            start_time=start,
        )
        if attributes["error.type"] is not None:
            span.set_status(StatusCode.ERROR)
        span.end(start + duration)


def _get_operation_name(format_name: str | None) -> str:
    if format_name in _OPERATIONS:
        return _OPERATIONS[format_name]
    api_format = API_FORMATS.get(format_name or "")
    if api_format is None:
        return format_name or "other"
    if api_format.service == "embedding":
        return "embeddings"
    return api_format.service


def _build_attempt_attributes(attempt: AttemptRecord) -> dict[str, Any]:
    provider = attempt.provider or attempt.provider_family
    return {
        "gen_ai.provider.name": _PROVIDERS.get(provider or "", provider),
        "gen_ai.request.model": attempt.model_id,
        "gen_ai.response.id": attempt.provider_response_id,
        "gen_ai.usage.input_tokens": attempt.input_tokens,
        "gen_ai.usage.output_tokens": attempt.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": attempt.cache_read_tokens,
        "gen_ai.usage.cache_write.input_tokens": attempt.cache_write_tokens,
        "error.type": attempt.error_class,
        "http.response.status_code": attempt.status,
        "payonce.attempt_id": attempt.attempt_id,
        "payonce.route_attempt": attempt.route_attempt,
        "payonce.fallback_reason": attempt.fallback_reason,
        "payonce.settlement_state": attempt.settlement_state,
        "payonce.cost_usd": _parse_dollars(attempt.cost_usd),
        "payonce.exposure_usd": _parse_dollars(attempt.exposure_usd),
    }


def _build_request_attributes(record: RequestRecord) -> dict[str, Any]:
    """Omit token counts: the attempt spans have them, and a sum must count them once."""
    error = None
    if record.outcome == "refused":
        error = record.reason or "refused"
    elif record.status is not None and record.status >= 500:
        error = f"http_{record.status}"
    return {
        "gen_ai.request.model": record.model_alias,
        "error.type": error,
        "http.response.status_code": record.status,
        "payonce.outcome": record.outcome,
        "payonce.reason": record.reason,
    }


def _parse_dollars(amount: str | None) -> float | None:
    if amount is None:
        return None
    return float(amount)
