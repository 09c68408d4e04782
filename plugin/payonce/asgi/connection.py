"""The client's side of a request: reading and parsing its body, and detecting a disconnect."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from time import perf_counter
from typing import Literal

from blake3 import blake3
from msgspec.structs import replace
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope

from payonce.asgi.decompression import decompress_body
from payonce.cache.controls import remove_salt
from payonce.cache.headers import RequestHeaders, get_header
from payonce.config.settings import Settings
from payonce.formats import ApiEndpoint
from payonce.formats.values import InvalidBodyError, Json, as_dict, decode_request_json
from payonce.pipeline.parsing import (
    ParsedRequestBody,
    analyze_body,
    build_unreadable_body,
    is_large_body,
    parse_body,
)
from payonce.runtime.body_limiter import UNCOUNTED_BYTES, BodyMemoryLimiter
from payonce.runtime.runtime import Runtime
from payonce.utils.concurrency import run_in_thread
from payonce.utils.lru import ThreadSafeLRUCache

# A call that ends sooner needs no task to listen for a disconnect.
_WATCH_DELAY_SECONDS = 0.1
# An upload that has reserved memory must send this many bytes in this time.
_WINDOW_BYTES = 64 << 10
_WINDOW_SECONDS = 20
# Memory is reserved before decompression, in these steps, so a small body reserves little.
_DECOMPRESSION_LIMITS = (256 << 10, 4 << 20)
_MEMORY_LIMIT_MESSAGE = "too many large bodies are arriving"
_MAX_PARSED_BODIES = 2048
# The digests of this many embedding inputs use as much memory as one parsed body.
_INPUTS_PER_PARSED_BODY = 16
_MAX_CACHED_PATH_LENGTH = 256

BodyReadStatus = Literal["complete", "too_large", "no_room"]


class ClientConnection:
    """Reads the body before the app does. `receive` then replays it."""

    # These defaults are class attributes, so that a cache hit does not initialize them.
    size = 0
    read_status: BodyReadStatus | None = None
    # The `perf_counter` value at which `read_body` returned.
    read_time = 0.0
    is_disconnected = False
    _is_complete = False
    _is_authenticated = False
    _has_reserved_memory = False
    _digest = b""
    # The `Content-Encoding` with which `parse_body` decompressed the body.
    _encoding = ""
    _listener_count = 0
    _window_end = 0
    _window_timeout = 0.0
    _on_disconnect: Callable[[], Awaitable[None]] | None = None
    _timer: asyncio.TimerHandle | None = None
    _watcher: asyncio.Task[Message] | None = None

    def __init__(self, receive: Receive, max_bytes: int, limiter: BodyMemoryLimiter) -> None:
        self._receive = receive
        self._max_bytes = max_bytes
        self._limiter = limiter
        self._chunks: list[bytes] = []

    async def read_body(self, content_length: bytes, *, is_authenticated: bool) -> None:
        """Read up to `max_bytes` and set `read_status`, or raise ClientDisconnect."""
        status: BodyReadStatus = "complete"
        self._is_authenticated = is_authenticated
        is_long_number = len(content_length) > 3 and content_length.isdigit()
        if is_long_number and float(content_length) > self._max_bytes:
            status = "too_large"
        while status == "complete" and not self._is_complete:
            receive = self._receive_with_timeout if self._has_reserved_memory else self._receive
            message = await receive()
            if message["type"] != "http.request":
                raise ClientDisconnect
            chunk = message.get("body", b"")
            self._chunks.append(chunk)
            self.size += len(chunk)
            self._is_complete = not message.get("more_body")
            if self.size > self._max_bytes:
                status = "too_large"
            elif not (self._is_complete or await self._reserve_memory(self.size)):
                status = "no_room"
        self.read_status, self.read_time = status, perf_counter()

    def get_body_digest(self) -> bytes:
        """Return the digest of the body that the client sent."""
        if not self._digest:
            digest = blake3()
            for chunk in self._chunks:
                digest.update(chunk)
            self._digest = digest.digest()
        return self._digest

    def get_body(self) -> bytes:
        if len(self._chunks) != 1:
            self._chunks = [b"".join(self._chunks)]
        return self._chunks[0]

    def replace_body(self, body: bytes) -> None:
        self._chunks = [body]

    async def parse_body(
        self,
        endpoint: ApiEndpoint,
        headers: RequestHeaders,
        scope: Scope,
        settings: Settings,
        executor: Executor,
    ) -> tuple[ParsedRequestBody, Json | None]:
        """Return the analysis of the body, and its fields if it is a JSON object or a form."""
        if self.read_status == "too_large":
            message = f"the body is larger than {self._max_bytes} bytes"
            return build_unreadable_body(endpoint, message, "too_large"), None
        if self.read_status == "no_room":
            return build_unreadable_body(endpoint, _MEMORY_LIMIT_MESSAGE, "no_room"), None
        body = self.get_body()
        if headers.is_encoded:
            encoding = get_header(scope["headers"], b"content-encoding")
            result = await self._decompress_body(endpoint, encoding, executor)
            if isinstance(result, ParsedRequestBody):
                return result, None
            body = result
        if not endpoint.api_format.needs_price:
            content_type = get_header(scope["headers"], b"content-type")
            if (fields := endpoint.api_format.parse_form_fields(body, content_type)) is not None:
                # A form is forwarded unchanged, so its fields must not trigger a rewrite.
                fields = remove_salt(fields)
                return analyze_body(endpoint, fields, settings), fields
        if is_large_body(body, endpoint.api_format.service):
            return await run_in_thread(parse_body, endpoint, body, settings, True, pool=executor)
        return parse_body(endpoint, body, settings)

    async def decode_body(self, parsed_body: ParsedRequestBody, executor: Executor) -> Json | None:
        """Decode the JSON object again, for a retry or for a cached `parsed_body`."""
        if parsed_body.parse_error and not parsed_body.has_salt_field:
            return None
        raw = self.get_body()
        if self._encoding:
            arguments = (raw, self._encoding, self._max_bytes)
            decompressed = await run_in_thread(decompress_body, *arguments, pool=executor)
            # `parse_body` has already decompressed these bytes within the limit.
            assert decompressed is not None
            raw = decompressed
        if parsed_body.is_large:
            body, _ = await run_in_thread(decode_request_json, raw, pool=executor)
        else:
            body, _ = decode_request_json(raw)
        return as_dict(body)

    async def receive(self) -> Message:
        """The app's `receive`."""
        if self._chunks:
            body, self._chunks = b"".join(self._chunks), []
            if self._has_reserved_memory:
                self._release_memory()
            return {"type": "http.request", "body": body, "more_body": not self._is_complete}
        if self._watcher is not None:
            return await asyncio.shield(self._watcher)
        self._listener_count += 1
        try:
            return await self._receive_message()
        finally:
            self._listener_count -= 1
            if self._on_disconnect is not None:
                self.watch(self._on_disconnect)

    def watch(
        self, on_disconnect: Callable[[], Awaitable[None]], *, immediately: bool = False
    ) -> None:
        """Listen for a disconnect, which most apps do not do.

        The app receives the disconnect once `on_disconnect` has returned. If the app cancels its
        `receive` before that, its next one calls `on_disconnect` again.
        """
        self._on_disconnect = on_disconnect
        if immediately:
            self._start_watcher()
        elif self._timer is None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_WATCH_DELAY_SECONDS, self._start_watcher)

    def close(self) -> None:
        self._on_disconnect = None
        self._chunks = []
        if self._has_reserved_memory:
            self._release_memory()
        # The contexts of the timer and the task may refer to this object. That cycle would keep
        # all of the request's objects alive until the next garbage collection.
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._watcher is not None:
            self._watcher.cancel()
            self._watcher = None

    def _start_watcher(self) -> None:
        if self._watcher is not None or self.is_disconnected or not self._is_complete:
            return
        if not self._listener_count:
            self._watcher = asyncio.create_task(self._receive_message())
        elif self._timer is not None:
            # Only one task may await the next message. When the app's `receive` ends, it restarts
            # the timer.
            self._timer.cancel()
            self._timer = None

    async def _receive_message(self) -> Message:
        if not self.is_disconnected:
            message = await self._receive()
            if message["type"] != "http.disconnect":
                return message
            self.is_disconnected = True
        if self._on_disconnect is not None:
            await self._on_disconnect()
        return {"type": "http.disconnect"}

    async def _receive_with_timeout(self) -> Message:
        if self.size >= self._window_end:
            self._window_end, self._window_timeout = self.size + _WINDOW_BYTES, _WINDOW_SECONDS
        start_time = perf_counter()
        try:
            async with asyncio.timeout(self._window_timeout):
                return await self._receive()
        except TimeoutError:
            raise ClientDisconnect from None
        finally:
            self._window_timeout -= perf_counter() - start_time

    async def _decompress_body(
        self, endpoint: ApiEndpoint, encoding: str, executor: Executor
    ) -> bytes | ParsedRequestBody:
        """Return the decompressed body, or a `ParsedRequestBody` with the error."""
        max_bytes, compressed = self._max_bytes, self.get_body()
        for limit in (*(size for size in _DECOMPRESSION_LIMITS if size < max_bytes), max_bytes):
            if not await self._reserve_memory(max(self.size, limit)):
                return build_unreadable_body(endpoint, _MEMORY_LIMIT_MESSAGE, "no_room")
            try:
                body = await run_in_thread(
                    decompress_body, compressed, encoding, limit, pool=executor
                )
            except InvalidBodyError as error:
                if compressed.startswith(b"{"):
                    # Most servers ignore the header, so they accept JSON that is labelled `utf-8`.
                    return compressed
                return build_unreadable_body(endpoint, str(error))
            if body is not None:
                self._encoding = encoding
                await self._reserve_memory(max(self.size, len(body)))
                return body
        message = f"the decompressed body is larger than {max_bytes} bytes"
        parsed_body = build_unreadable_body(endpoint, message, "too_large")
        return replace(parsed_body, is_decompression_bomb=True)

    async def _reserve_memory(self, size: int) -> bool:
        """Reserve `size` bytes until the app reads the body. Return False on timeout."""
        if size <= UNCOUNTED_BYTES:
            return True
        self._has_reserved_memory = True
        return await self._limiter.reserve_memory(
            self, size, is_authenticated=self._is_authenticated
        )

    def _release_memory(self) -> None:
        self._limiter.release_memory(self)
        self._has_reserved_memory = False


class BodyParser:
    """Caches parsed bodies by digest, since hashing a body is much cheaper than parsing it."""

    def __init__(self) -> None:
        self._cache: ThreadSafeLRUCache[ParsedRequestBody] = ThreadSafeLRUCache(_MAX_PARSED_BODIES)

    async def parse_cached(
        self,
        runtime: Runtime,
        endpoint: ApiEndpoint,
        client: ClientConnection,
        headers: RequestHeaders,
        scope: Scope,
    ) -> tuple[ParsedRequestBody, Json | None]:
        """Like `ClientConnection.parse_body`, but the fields are None for a cached result."""
        key = None
        is_plain_body = client.read_status == "complete" and not headers.is_encoded
        may_hit = runtime.cache_config.current.enabled and endpoint.api_format.needs_price
        if is_plain_body and may_hit and len(endpoint.path) <= _MAX_CACHED_PATH_LENGTH:
            key = (endpoint.path, client.get_body_digest())
            if (cached := self._cache.get(key)) is not None:
                return cached, None
        parsed_body, body = await client.parse_body(
            endpoint, headers, scope, runtime.settings, runtime.large_body_executor
        )
        if key is not None:
            size = 1 + len(parsed_body.json_schema or b"") // 1024
            if parsed_body.batch is not None:
                size += len(parsed_body.batch.lengths) // _INPUTS_PER_PARSED_BODY
            self._cache.put(key, parsed_body, size)
        return parsed_body, body
