"""Splitting a byte stream into events, independently of chunk boundaries."""

import re
import struct
from typing import Protocol

from msgspec import Struct

MAX_EVENT_BYTES = 32 << 20


class StreamFramingError(ValueError):
    """The framing is invalid, so the rest of the stream cannot be parsed."""


class StreamEvent(Struct, gc=False):
    # Unmodified: the concatenated `raw` values equal the stream.
    raw: bytes
    data: bytes
    is_error: bool = False


class StreamFraming(Protocol):
    pending: bytearray

    def feed(self, chunk: bytes) -> list[StreamEvent]: ...

    def finish(self) -> list[StreamEvent]:
        """Return the events that are still buffered at the end of the stream."""
        ...


class ServerSentEvents:
    # Two consecutive line endings. A trailing CR may be half of a CRLF, so it does not match.
    _END = re.compile(rb"\n\n|\n\r\n|[\r\n]\r(?=[^\n])|\r\r\n")
    # Equivalent for data without CR, and several times faster.
    _LF_END = re.compile(rb"\n\n")

    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        pending = self.pending
        if not pending and chunk.endswith(b"\n\n") and b"\r" not in chunk:
            return [self._parse_event(raw + b"\n\n") for raw in chunk[:-2].split(b"\n\n")]
        resume = max(len(pending) - 2, 0)
        pending += chunk
        events = []
        start = 0
        pattern = self._LF_END if pending.find(b"\r", resume) < 0 else self._END
        for match in pattern.finditer(pending, resume):
            events.append(self._parse_event(bytes(pending[start : match.end()])))
            start = match.end()
        del pending[:start]
        return events

    def finish(self) -> list[StreamEvent]:
        rest = bytes(self.pending)
        self.pending = bytearray()
        return [self._parse_event(rest)] if rest else []

    @staticmethod
    def _parse_event(raw: bytes) -> StreamEvent:
        # Nearly every event is one `data` line, which can be long, after an optional `event` line.
        start = raw.find(b"\n") + 1 if raw.startswith(b"event:") else 0
        is_last_line = raw.find(b"\n", start) == len(raw) - 2 and raw.endswith(b"\n")
        if is_last_line and raw.startswith(b"data:", start) and b"\r" not in raw:
            return StreamEvent(raw, raw[start + 5 : -2].strip(), raw[6:start].strip() == b"error")
        data = []
        is_error = False
        for line in raw.splitlines():
            if line.startswith(b"data:"):
                data.append(line[5:])
            elif line.startswith(b"event:"):
                is_error = line[6:].strip() == b"error"
        return StreamEvent(raw, b"\n".join(data).strip(), is_error)


class JsonArray:
    """Gemini without `alt=sse`: one JSON array, sent an element at a time."""

    _OUTSIDE_STRING = re.compile(rb'["{}]')
    _STRING_BODY = re.compile(rb'(?:[^"\\]++|\\.)*+', re.S)

    def __init__(self) -> None:
        self.pending = bytearray()
        self._position = self._depth = 0
        self._in_string = False

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        pending = self.pending
        pending += chunk
        events = []
        start = 0
        position = self._position
        while True:
            if self._in_string:
                body = self._STRING_BODY.match(pending, position)
                position = body.end() if body else position
                if pending[position : position + 1] != b'"':
                    break
                position += 1
                self._in_string = False
            mark = self._OUTSIDE_STRING.search(pending, position)
            if mark is None:
                position = len(pending)
                break
            position = mark.end()
            symbol = mark[0]
            if symbol == b'"':
                self._in_string = True
                continue
            self._depth += 1 if symbol == b"{" else -1
            if self._depth == 0:
                raw = bytes(pending[start:position])
                events.append(StreamEvent(raw, raw.lstrip(b"[, \t\r\n")))
                start = position
        del pending[:start]
        self._position = position - start
        return events

    def finish(self) -> list[StreamEvent]:
        if self.pending.strip(b"[ \t\r\n") != b"]":
            raise StreamFramingError("the array is not closed")
        return [StreamEvent(bytes(self.pending), b"")]


class JsonObjects(JsonArray):
    """One JSON object after another, as Ollama streams them. There may be only one."""

    def finish(self) -> list[StreamEvent]:
        if self.pending.strip():
            raise StreamFramingError("the last JSON object is truncated")
        return [StreamEvent(bytes(self.pending), b"")]


class OpaqueBody:
    """Audio or plain text. `finish` emits one empty object as the terminal event."""

    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        return [StreamEvent(chunk, b"")]

    def finish(self) -> list[StreamEvent]:
        return [StreamEvent(b"", b"{}")]


class AwsEventStream:
    """Frames of: total length, header length, checksum, headers, payload, checksum."""

    _LENGTHS = struct.Struct(">II")
    _PRELUDE = 12
    _CHECKSUM = 4
    _IS_EVENT = b"\x0d:message-type\x07\x00\x05event"

    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        pending = self.pending
        pending += chunk
        events = []
        start = 0
        while len(pending) - start >= self._PRELUDE:
            size, header_size = self._LENGTHS.unpack_from(pending, start)
            payload_at = self._PRELUDE + header_size
            if size < payload_at + self._CHECKSUM:
                raise StreamFramingError("a frame is shorter than its headers")
            if len(pending) - start < size:
                break
            raw = bytes(pending[start : start + size])
            is_error = self._IS_EVENT not in raw[self._PRELUDE : payload_at]
            events.append(StreamEvent(raw, raw[payload_at : -self._CHECKSUM], is_error))
            start += size
        del pending[:start]
        return events

    def finish(self) -> list[StreamEvent]:
        if self.pending:
            raise StreamFramingError("the last frame is truncated")
        return []


def detect_framing(first_byte: bytes) -> StreamFraming:
    """Servers send wrong content types, so the first byte of the stream selects the framing."""
    if first_byte == b"[":
        return JsonArray()
    return AwsEventStream() if first_byte < b"\t" else ServerSentEvents()
