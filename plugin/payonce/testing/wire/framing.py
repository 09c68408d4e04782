"""Stream encoding that the wire formats share."""

from typing import NamedTuple

from msgspec.json import encode

from ..calls import Json
from ..mock_response import MockResponse

SSE = "text/event-stream; charset=utf-8"
DONE = b"data: [DONE]\n\n"
STREAM_ERROR_MESSAGE = "The stream failed."


class EncodedStream(NamedTuple):
    content_type: str
    events: list[bytes]


def encode_sse(data: Json, name: str | None = None) -> bytes:
    common_fields = b"event: %s\n" % name.encode() if name else b""
    return b"%sdata: %s\n\n" % (common_fields, encode(data))


def encode_json(value: Json) -> str:
    return encode(value).decode()


def inject_error(response: MockResponse, events: list[Json], failure: Json) -> list[Json]:
    """Return `events`, truncated and followed by `failure` if `error_after` is set."""
    after = response.behaviour.error_after
    if after is None:
        return events
    return [*events[:after], failure | (response.behaviour.error or {})]
