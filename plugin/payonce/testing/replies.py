"""Encodes a mock response or error as HTTP status, headers and chunks."""

import zlib
from dataclasses import dataclass, replace

from msgspec.json import encode

from .calls import Call, Json
from .mock_response import MockResponse
from .prompt_cache import find_breakpoint_error, find_hint_names
from .scripts import MockBehaviour
from .wire import FORMATS, WireFormat


@dataclass(frozen=True, slots=True)
class HttpReply:
    """An encoded response. `pause_index` and `abort_index` are indexes into `chunks`."""

    status: int
    headers: dict[str, str]
    chunks: list[bytes]
    pause_index: int | None = None
    abort_index: int | None = None

    def add_headers(self, headers: dict[str, str]) -> "HttpReply":
        return replace(self, headers=self.headers | headers)


def build_json_reply(status: int, body: Json) -> HttpReply:
    return _build_reply(status, encode(body), {})


def build_error_reply(call: Call, status: int, message: str, body: Json | None = None) -> HttpReply:
    wire_format = FORMATS[call.family or "openai_chat"]
    data = encode(body or wire_format.build_error(status, message))
    return _build_reply(status, data, wire_format.build_error_headers(status))


def build_rejection(call: Call, behaviour: MockBehaviour) -> HttpReply | None:
    status = behaviour.status
    if call.family is None:
        return build_error_reply(call, 404, f"No such endpoint: {call.path}")
    if call.body is None:
        return build_error_reply(call, 400, "The request body is not a JSON object.")
    if status != 200:
        message = f"The mock provider was scripted to return {status}."
        if status in (400, 422):
            message = f"Malformed input request. {message}"
        return build_error_reply(call, status, message, behaviour.error)
    unknown = [name for name in behaviour.reject_fields if name in call.body]
    if behaviour.reject_hints:
        unknown += find_hint_names(call.body)
    if unknown:
        return build_error_reply(call, 400, f"Unknown parameter: '{unknown[0]}'.", behaviour.error)
    if behaviour.prompt_cache is not None and (error := find_breakpoint_error(call.body)):
        return build_error_reply(call, 400, error)
    return None


def render_reply(response: MockResponse) -> HttpReply:
    call, behaviour = response.call, response.behaviour
    wire_format = FORMATS[call.family or "openai_chat"]
    gzip = behaviour.gzip and "gzip" in call.headers.get("accept-encoding", "")
    if not (call.streamed and wire_format.build_stream):
        return _render_non_streaming(response, wire_format, gzip)
    content_type, chunks = wire_format.build_stream(response)
    headers = {"content-type": content_type}
    if gzip:
        headers["content-encoding"] = "gzip"
        chunks = _compress_chunks(chunks)
    return HttpReply(200, headers, chunks, behaviour.hang_after, behaviour.cut_after)


def _render_non_streaming(response: MockResponse, wire_format: WireFormat, gzip: bool) -> HttpReply:
    behaviour = response.behaviour
    body = wire_format.build_body(response)
    if behaviour.error_after is not None:
        body = behaviour.error or wire_format.build_error(500, "The response failed.")
    headers = {}
    if isinstance(body, bytes):
        data = body
        headers["content-type"] = "audio/mpeg"
    else:
        data = encode(body)
    if gzip:
        [data] = _compress_chunks([data])
        headers["content-encoding"] = "gzip"
    reply = _build_reply(200, data, headers)
    if behaviour.hang_after is None and behaviour.cut_after is None:
        return reply
    halves = [data[: len(data) // 2], data[len(data) // 2 :]]
    pause_index = None if behaviour.hang_after is None else 1
    abort_index = None if behaviour.cut_after is None else 1
    return HttpReply(200, reply.headers, halves, pause_index, abort_index)


def _build_reply(status: int, data: bytes, headers: dict[str, str]) -> HttpReply:
    default_headers = {"content-type": "application/json", "content-length": str(len(data))}
    return HttpReply(status, default_headers | headers, [data])


def _compress_chunks(chunks: list[bytes]) -> list[bytes]:
    # Each event is flushed, so that a client can read it before the next one arrives.
    compressor = zlib.compressobj(wbits=31)
    compressed = [
        compressor.compress(chunk) + compressor.flush(zlib.Z_SYNC_FLUSH) for chunk in chunks
    ]
    compressed[-1] += compressor.flush()
    return compressed
