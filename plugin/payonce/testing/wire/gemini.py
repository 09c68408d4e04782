"""Gemini generateContent and streamGenerateContent."""

from msgspec.json import encode

from ..calls import Json
from ..mock_response import TOOL_NAME, MockResponse
from .framing import SSE, STREAM_ERROR_MESSAGE, EncodedStream, inject_error

_FINISH_REASONS = {"stop": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY", "tool_call": "STOP"}
_ERROR_TYPE_BY_STATUS = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def build_error(status: int, message: str) -> Json:
    type_name = _ERROR_TYPE_BY_STATUS.get(
        status, "INTERNAL" if status >= 500 else "INVALID_ARGUMENT"
    )
    return {"error": {"code": status, "message": message, "status": type_name}}


def build_body(response: MockResponse) -> Json:
    return _build_chunk(response, _build_parts(response, [response.text]), is_last=True)


def build_stream(response: MockResponse) -> EncodedStream:
    *parts, last_part = _build_parts(response, response.deltas)
    chunks = [_build_chunk(response, [part], is_last=False) for part in parts]
    chunks.append(_build_chunk(response, [last_part], is_last=True))
    events = [
        encode(chunk)
        for chunk in inject_error(response, chunks, build_error(500, STREAM_ERROR_MESSAGE))
    ]
    if "alt=sse" in response.call.query.split("&"):
        return EncodedStream(SSE, [b"data: %s\r\n\r\n" % event for event in events])
    elements = [(b",\r\n" if index else b"[") + event for index, event in enumerate(events)]
    elements[-1] += b"]"
    return EncodedStream("application/json", elements)


def _build_parts(response: MockResponse, texts: list[str]) -> list[Json]:
    parts: list[Json] = [{"text": text} for text in texts]
    if response.finish == "tool_call":
        parts = [{"functionCall": {"name": TOOL_NAME, "args": response.arguments}}]
    if response.reasoning:
        parts[0]["thoughtSignature"] = response.signature
        parts.insert(0, {"text": response.reasoning, "thought": True})
    return parts


def _build_chunk(response: MockResponse, parts: list[Json], *, is_last: bool) -> Json:
    candidate: Json = {"content": {"role": "model", "parts": parts}, "index": 0}
    counters = {"promptTokenCount": response.input_tokens, "totalTokenCount": response.input_tokens}
    if is_last:
        candidate["finishReason"] = _FINISH_REASONS[response.finish]
        counters |= {
            "cachedContentTokenCount": response.cache_read_tokens or 0,
            "candidatesTokenCount": response.output_tokens - response.reasoning_tokens,
            "thoughtsTokenCount": response.reasoning_tokens,
            "totalTokenCount": response.total_tokens,
        }
    return {
        "candidates": [candidate],
        **response.build_usage({name: n for name, n in counters.items() if n}, "usageMetadata"),
        "modelVersion": response.model,
        "responseId": f"gen-{response.serial}",
    }
