"""One HTTP/1.1 connection to the upstream. httptools parses its responses."""

import asyncio
from typing import cast

import httptools

from payonce.cache.entry import Headers
from payonce.cache.headers import get_header

MAX_HEADER_BYTES = 1 << 16
MAX_HEADER_COUNT = 1000
BODYLESS_STATUSES = (204, 304)
# Reading pauses above this many unread bytes. If none of them is body, the response is invalid.
_MAX_BUFFER_BYTES = 1 << 18
# llama.cpp closes a keep-alive connection after a stream, which would fail the next request.
_LLAMA_CPP_HEADER = (b"server", b"llama.cpp")


class UpstreamDisconnectError(ConnectionError):
    """The connection closed before the response was complete."""


class InvalidResponseError(ConnectionError):
    """The response is not valid HTTP, or its headers exceed the limits."""


class UpstreamConnection(asyncio.Protocol):
    """Carries one request at a time. Bytes that no request asked for close the connection."""

    transport: asyncio.Transport
    # Of the current response. The status is 0 until its headers are complete.
    status = 0
    headers: Headers
    is_complete = True
    is_reusable = False
    _is_head_request = False
    _buffer_size = 0
    _error_type: type[ConnectionError] | None = None
    _read_waiter: asyncio.Future[None] | None = None

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._chunks: list[bytes] = []
        # A builtin as the callback saves a Python call for each chunk of a stream.
        self.on_body = self._chunks.append
        self._writable = asyncio.Event()
        self._writable.set()
        self._parser = httptools.HttpResponseParser(self)
        # Clients accept these deviations, so a server that has them must also work behind payonce.
        self._parser.set_dangerous_leniencies(
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    def write_request(self, method: str, data: bytes) -> None:
        """`data` is the request's head, and any part of its body."""
        if self.transport.is_closing():
            raise UpstreamDisconnectError("the connection closed before the request was sent")
        self.status, self.headers, self._buffer_size = 0, [], 0
        self.is_complete = self.is_reusable = False
        self._is_head_request = method == "HEAD"
        self.transport.write(data)

    async def write_body(self, data: bytes) -> None:
        """Wait while the write buffer is full. A closed connection discards `data`."""
        if not self.transport.is_closing():
            self.transport.write(data)
            await self._writable.wait()

    async def read_headers(self) -> None:
        while not self.status:
            await self.wait_for_data()

    def read_body(self) -> bytes:
        """Return the bytes of the body that have arrived since the last call."""
        if not self._chunks:
            return b""
        body = b"".join(self._chunks)
        self._chunks.clear()
        if self._buffer_size > _MAX_BUFFER_BYTES and not self.transport.is_closing():
            self.transport.resume_reading()
        self._buffer_size = 0
        return body

    def wait_for_data(self) -> asyncio.Future[None]:
        if self._error_type:
            raise self._error_type
        self._read_waiter = self._loop.create_future()
        return self._read_waiter

    def close(self, error_type: type[ConnectionError] = UpstreamDisconnectError) -> None:
        """Discard unsent bytes. `wait_for_data` then raises the first `error_type`."""
        self._error_type = self._error_type or error_type
        self.is_reusable = False
        self.transport.abort()
        self._writable.set()
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._read_waiter and not self._read_waiter.done():
            self._read_waiter.set_result(None)

    # Callbacks of the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._error_type:
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close(InvalidResponseError)
        self._buffer_size += len(data)
        if self._buffer_size > _MAX_BUFFER_BYTES and not (self.is_complete or self._error_type):
            if self._chunks:
                self.transport.pause_reading()
            else:
                self.close(InvalidResponseError)
        self._wake_reader()

    def eof_received(self) -> None:
        self.is_reusable = False

    def connection_lost(self, exc: Exception | None) -> None:
        if self.status and not (self.is_complete or exc or self._error_type):
            # A body with no framing ends with its connection (RFC 9112, 6.3).
            is_chunked = "chunked" in get_header(self.headers, b"transfer-encoding").lower()
            self.is_complete = not (is_chunked or get_header(self.headers, b"content-length"))
        self.close()
        # The parser refers to `self`. That cycle would retain the response.
        del self._parser

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    # Callbacks of the parser, which turns their exceptions into an `HttpParserError`

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise InvalidResponseError

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(name) + len(value) > MAX_HEADER_BYTES:
            raise InvalidResponseError
        # Trailers are dropped.
        if not self.status:
            self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if not 100 <= status < 600 or len(self.headers) > MAX_HEADER_COUNT:
            raise InvalidResponseError
        if status < 200:
            self.headers = []
        else:
            self.status = status
            # The parser expects a body even after HEAD, so it may never complete the message.
            self.is_complete = self._is_head_request

    def on_message_complete(self) -> None:
        if self.status:
            self.is_complete = True
            self.is_reusable = (
                self._parser.should_keep_alive()
                and _LLAMA_CPP_HEADER not in self.headers
                # A body that the server sends anyway would be parsed as the next response.
                and self.status not in BODYLESS_STATUSES
            )
