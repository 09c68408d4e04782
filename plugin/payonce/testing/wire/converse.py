"""Bedrock Converse, and the binary event stream of converse-stream."""

import struct
import zlib
from collections.abc import Iterator

from msgspec.json import encode

from ..calls import Json
from ..mock_response import TOOL_NAME, MockResponse
from .framing import STREAM_ERROR_MESSAGE, EncodedStream, encode_json, inject_error

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "refusal": "content_filtered",
    "tool_call": "tool_use",
}
_ERROR_TYPE_BY_STATUS = {
    401: "UnrecognizedClientException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    408: "ModelTimeoutException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}
_STRING_HEADER_TYPE = 7


def build_error(status: int, message: str) -> Json:
    return {"message": message}


def build_error_headers(status: int) -> dict[str, str]:
    fallback = "InternalServerException" if status >= 500 else "ValidationException"
    return {"x-amzn-errortype": _ERROR_TYPE_BY_STATUS.get(status, fallback)}


def build_body(response: MockResponse) -> Json:
    message = {"role": "assistant", "content": [block for block, _, _ in _iter_blocks(response)]}
    return {
        "output": {"message": message},
        "stopReason": _STOP_REASONS[response.finish],
        **_build_metadata(response),
    }


def build_stream(response: MockResponse) -> EncodedStream:
    events: list[Json] = [{"messageStart": {"role": "assistant"}}]
    for index, (_, start, deltas) in enumerate(_iter_blocks(response)):
        index_fields: Json = {"contentBlockIndex": index}
        if start:
            events.append({"contentBlockStart": index_fields | {"start": start}})
        events += [{"contentBlockDelta": index_fields | {"delta": delta}} for delta in deltas]
        events.append({"contentBlockStop": index_fields})
    events.append({"messageStop": {"stopReason": _STOP_REASONS[response.finish]}})
    events.append({"metadata": _build_metadata(response)})
    events = inject_error(
        response, events, {"internalServerException": build_error(500, STREAM_ERROR_MESSAGE)}
    )
    return EncodedStream(
        "application/vnd.amazon.eventstream", [_encode_frame(event) for event in events]
    )


def _iter_blocks(response: MockResponse) -> Iterator[tuple[Json, Json | None, list[Json]]]:
    """Yield each block, its start event (or None) and its deltas."""
    if response.reasoning:
        text, signature = {"text": response.reasoning}, {"signature": response.signature}
        yield (
            {"reasoningContent": {"reasoningText": text | signature}},
            None,
            [{"reasoningContent": text}, {"reasoningContent": signature}],
        )
    if response.finish == "tool_call":
        tool: Json = {"toolUseId": f"tooluse_{response.serial}", "name": TOOL_NAME}
        yield (
            {"toolUse": tool | {"input": response.arguments}},
            {"toolUse": tool},
            [{"toolUse": {"input": encode_json(response.arguments)}}],
        )
    else:
        yield {"text": response.text}, None, [{"text": delta} for delta in response.deltas]


def _build_metadata(response: MockResponse) -> Json:
    counters = {
        "inputTokens": response.uncached_tokens,
        "outputTokens": response.output_tokens,
        "totalTokens": response.total_tokens,
        "cacheReadInputTokens": response.cache_read_tokens,
        "cacheWriteInputTokens": response.cache_write_tokens,
    }
    return response.build_usage(counters) | {"metrics": {"latencyMs": 1}}


def _encode_frame(event: Json) -> bytes:
    [(name, data)] = event.items()
    type_name = "exception" if name.endswith("Exception") else "event"
    fields = {
        f":{type_name}-type": name,
        ":content-type": "application/json",
        ":message-type": type_name,
    }
    headers = b"".join(
        bytes([len(k)]) + k.encode() + struct.pack(">BH", _STRING_HEADER_TYPE, len(v)) + v.encode()
        for k, v in fields.items()
    )
    payload = encode(data)
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    return _append_crc(_append_crc(prelude) + headers + payload)


def _append_crc(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
