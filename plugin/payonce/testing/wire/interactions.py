"""Gemini Interactions."""

import time
from collections.abc import Iterator

from ..calls import Json
from ..mock_response import TOOL_NAME, MockResponse
from .framing import (
    DONE,
    SSE,
    STREAM_ERROR_MESSAGE,
    EncodedStream,
    encode_json,
    encode_sse,
    inject_error,
)

_STATUS_BY_FINISH_REASON = {
    "stop": "completed",
    "length": "incomplete",
    # The format has no status for a refusal.
    "refusal": "failed",
    "tool_call": "requires_action",
}


def build_error(status: int, message: str) -> Json:
    code = "api_error" if status >= 500 else "invalid_request"
    return {"error": {"code": code, "message": message}}


def build_body(response: MockResponse) -> Json:
    return _build_summary(response) | {
        "steps": [
            initial_fields | remaining_fields
            for initial_fields, remaining_fields, _ in _iter_steps(response)
        ]
    }


def build_stream(response: MockResponse) -> EncodedStream:
    initial = _build_common_fields(response) | {"status": "in_progress"}
    events: list[Json] = [{"event_type": "interaction.created", "interaction": initial}]
    for index, (initial_fields, _, deltas) in enumerate(_iter_steps(response)):
        events.append({"event_type": "step.start", "index": index, "step": initial_fields})
        events += [{"event_type": "step.delta", "index": index, "delta": d} for d in deltas]
        events.append({"event_type": "step.stop", "index": index})
    events.append({"event_type": "interaction.completed", "interaction": _build_summary(response)})
    events = inject_error(
        response, events, {"event_type": "error", **build_error(500, STREAM_ERROR_MESSAGE)}
    )
    return EncodedStream(
        SSE, [*(encode_sse(e, e["event_type"]) for e in events), b"event: done\n" + DONE]
    )


def _build_common_fields(response: MockResponse) -> Json:
    return {"id": f"v1_{response.serial}", "object": "interaction", "model": response.model}


def _build_summary(response: MockResponse) -> Json:
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    counters = {
        "total_input_tokens": response.input_tokens,
        "total_cached_tokens": response.cache_read_tokens or 0,
        "total_output_tokens": response.output_tokens - response.reasoning_tokens,
        "total_thought_tokens": response.reasoning_tokens,
        "total_tool_use_tokens": 0,
        "total_tokens": response.total_tokens,
    }
    status_fields = {
        "status": _STATUS_BY_FINISH_REASON[response.finish],
        "created": now,
        "updated": now,
    }
    return _build_common_fields(response) | status_fields | response.build_usage(counters)


def _iter_steps(response: MockResponse) -> Iterator[tuple[Json, Json, list[Json]]]:
    """Yield each step's initial fields, its remaining fields, and the deltas for those."""
    if response.reasoning:
        summary = {"type": "text", "text": response.reasoning}
        yield (
            {"type": "thought"},
            {"summary": [summary], "signature": response.signature},
            [
                {"type": "thought_summary", "content": summary},
                {"type": "thought_signature", "signature": response.signature},
            ],
        )
    if response.finish == "tool_call":
        yield (
            {
                "type": "function_call",
                "id": f"fc_{response.serial}",
                "name": TOOL_NAME,
                "arguments": {},
            },
            {"arguments": response.arguments},
            [{"type": "arguments_delta", "arguments": encode_json(response.arguments)}],
        )
    else:
        yield (
            {"type": "model_output"},
            {"content": [{"type": "text", "text": response.text}]},
            [{"type": "text", "text": text} for text in response.deltas],
        )
