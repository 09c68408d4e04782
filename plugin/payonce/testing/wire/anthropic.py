"""Anthropic Messages."""

from collections.abc import Iterator

from ..calls import Json
from ..mock_response import TOOL_NAME, MockResponse
from .framing import SSE, STREAM_ERROR_MESSAGE, EncodedStream, encode_json, encode_sse, inject_error

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "refusal": "refusal",
    "tool_call": "tool_use",
}
_ERROR_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def build_error(status: int, message: str) -> Json:
    type_name = _ERROR_TYPE_BY_STATUS.get(
        status, "api_error" if status >= 500 else "invalid_request_error"
    )
    return {"type": "error", "error": {"type": type_name, "message": message}, "request_id": None}


def build_body(response: MockResponse) -> Json:
    return {
        "id": f"msg_{response.serial}",
        "type": "message",
        "role": "assistant",
        "model": response.model,
        "content": [block for block, _, _ in _iter_blocks(response)],
        "stop_reason": _STOP_REASONS[response.finish],
        "stop_sequence": None,
        **_build_usage(response, response.output_tokens),
    }


def build_stream(response: MockResponse) -> EncodedStream:
    initial: Json = build_body(response) | {"content": [], "stop_reason": None}
    events = [
        {
            "type": "message_start",
            "message": initial | _build_usage(response, min(1, response.output_tokens)),
        }
    ]
    stop_fields: Json = {"stop_reason": _STOP_REASONS[response.finish], "stop_sequence": None}
    for index, (block, empty, deltas) in enumerate(_iter_blocks(response)):
        index_fields: Json = {"index": index}
        events.append(
            {"type": "content_block_start", **index_fields, "content_block": block | empty}
        )
        events += [
            {"type": "content_block_delta", **index_fields, "delta": delta} for delta in deltas
        ]
        events.append({"type": "content_block_stop", **index_fields})
    usage = response.build_usage({"output_tokens": response.output_tokens})
    events += [{"type": "message_delta", "delta": stop_fields, **usage}, {"type": "message_stop"}]
    return EncodedStream(
        SSE,
        [
            encode_sse(e, e["type"])
            for e in inject_error(response, events, build_error(529, STREAM_ERROR_MESSAGE))
        ],
    )


def _iter_blocks(response: MockResponse) -> Iterator[tuple[Json, Json, list[Json]]]:
    """Yield each block, the fields that start empty in a stream, and their deltas."""
    if response.reasoning:
        yield (
            {"type": "thinking", "thinking": response.reasoning, "signature": response.signature},
            {"thinking": "", "signature": ""},
            [
                {"type": "thinking_delta", "thinking": response.reasoning},
                {"type": "signature_delta", "signature": response.signature},
            ],
        )
    if response.finish == "tool_call":
        call_id = f"toolu_{response.serial}"
        yield (
            {"type": "tool_use", "id": call_id, "name": TOOL_NAME, "input": response.arguments},
            {"input": {}},
            [{"type": "input_json_delta", "partial_json": encode_json(response.arguments)}],
        )
    else:
        yield (
            {"type": "text", "text": response.text},
            {"text": ""},
            [{"type": "text_delta", "text": text} for text in response.deltas],
        )


def _build_usage(response: MockResponse, output: int) -> Json:
    return response.build_usage(
        {
            "input_tokens": response.uncached_tokens,
            "cache_creation_input_tokens": response.cache_write_tokens,
            "cache_read_input_tokens": response.cache_read_tokens,
            "output_tokens": output,
        }
    )
