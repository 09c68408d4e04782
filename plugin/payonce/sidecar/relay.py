"""An ASGI app that forwards every request to one upstream, without retries or redirects."""

import asyncio
from collections.abc import Awaitable
from importlib import import_module

from starlette.types import Message, Receive, Scope, Send

from payonce.asgi.forwarding import FAILURE, IS_UNSENT, RELAYED
from payonce.asgi.responses import send_bytes, send_json
from payonce.cache.headers import get_header, remove_headers
from payonce.pipeline.failures import CLIENT_CLOSED_REQUEST, NEVER_SENT, ClassifiedError
from payonce.sidecar.address import UpstreamAddress
from payonce.sidecar.client import CONNECT_TIMEOUT, UpstreamClient
from payonce.sidecar.connection import (
    BODYLESS_STATUSES,
    UpstreamConnection,
    UpstreamDisconnectError,
)
from payonce.sidecar.headers import build_request_headers, build_response_headers
from payonce.utils.log import log

_BODYLESS_METHODS = ("GET", "HEAD", "OPTIONS", "TRACE")
# A response that is complete sooner needs no task to listen for the client's disconnect.
_WATCH_DELAY_SECONDS = 0.02


class RelayApp:
    def __init__(self, address: UpstreamAddress) -> None:
        self._address = address
        self._client = UpstreamClient(address)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "http":
            if scope["method"] in ("OPTIONS", "TRACE") and not _decrement_max_forwards(scope):
                return send_bytes(send, 200 if scope["method"] == "OPTIONS" else 501, b"", [])
            scope[RELAYED] = True
            return _RelayedCall(self._client, scope, receive, send).run()
        if scope["type"] == "websocket":
            return self._relay_websocket(scope, receive, send)
        return self._run_lifespan(receive, send)

    async def close(self) -> None:
        self._client.close()

    async def _relay_websocket(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Only WebSockets need aiohttp, whose import would block the event loop.
        module = await asyncio.to_thread(import_module, "payonce.sidecar.websocket")
        await module.relay_websocket(self._address, scope, receive, send)

    async def _run_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self.close()
        await send({"type": "lifespan.shutdown.complete"})


class _RelayedCall:
    _connection: UpstreamConnection | None = None
    _connect_timeout: asyncio.Timeout | None = None
    _watch_timer: asyncio.TimerHandle | None = None
    # Sends the rest of the request's body, if any, and then waits for the client to disconnect.
    _watcher: asyncio.Task[None] | None = None
    _is_client_disconnected = False

    def __init__(
        self, upstream: UpstreamClient, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._upstream = upstream
        self._scope = scope
        self._receive = receive
        self._send = send
        scope[IS_UNSENT] = True

    async def run(self) -> None:
        message = await self._receive()
        if message["type"] != "http.request":
            await self._end_unsent()
            return
        is_upload = bool(message.get("more_body"))
        try:
            connection = self._upstream.take_idle_connection() or await self._connect(is_upload)
            self._connection = connection
            self._send_request(connection, message, is_upload)
            await connection.read_headers()
        except OSError as error:
            # The frames that connect refer to their error. That cycle would retain the request.
            error.__traceback__ = None
            if not self._is_client_disconnected:
                await self._send_bad_gateway(error)
            elif self._scope[IS_UNSENT]:
                await self._end_unsent()
        else:
            try:
                await self._send_response(connection)
            except Exception as error:
                # The upstream has responded, so this must not be classified as an unsent request.
                self._scope[FAILURE] = ClassifiedError(type(error).__name__)
                raise
        finally:
            # Both refer to `self`. Those cycles would retain the request's body.
            if self._watch_timer:
                self._watch_timer.cancel()
                self._watch_timer = None
            if self._watcher:
                self._watcher.cancel()
                self._watcher = None
            if self._connection and is_upload:
                # The response may have preceded the end of the upload.
                self._connection.close()
            elif self._connection:
                self._upstream.release_connection(self._connection)
            self._connection = None

    async def _connect(self, is_upload: bool) -> UpstreamConnection:
        if not is_upload:
            self._start_watcher()
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT) as self._connect_timeout:
                return await self._upstream.open_connection()
        finally:
            self._connect_timeout = None

    def _send_request(
        self, connection: UpstreamConnection, message: Message, is_upload: bool
    ) -> None:
        if self._is_client_disconnected:
            raise ConnectionAbortedError
        scope, method, body = self._scope, self._scope["method"], message.get("body", b"")
        headers = build_request_headers(scope["headers"])
        length = get_header(scope["headers"], b"content-length") if is_upload else str(len(body))
        if not length:
            headers.append((b"transfer-encoding", b"chunked"))
        elif length != "0" or method not in _BODYLESS_METHODS:
            headers.append((b"content-length", length.encode()))
        target = self._upstream.address.build_target(scope)
        head = self._upstream.serialize_head(method, target, headers)
        connection.write_request(method, head if is_upload else head + body)
        scope[IS_UNSENT] = False
        if is_upload:
            self._watcher = asyncio.create_task(self._send_upload(connection, message, not length))
        elif not self._watcher:
            loop = asyncio.get_running_loop()
            self._watch_timer = loop.call_later(_WATCH_DELAY_SECONDS, self._start_watcher)

    async def _send_upload(
        self, connection: UpstreamConnection, message: Message, is_chunked: bool
    ) -> None:
        try:
            while message["type"] == "http.request":
                body = message.get("body", b"")
                if is_chunked:
                    body = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
                    body += b"" if message.get("more_body") else b"0\r\n\r\n"
                await connection.write_body(body)
                message = await self._receive()
            self._is_client_disconnected = True
        finally:
            # Otherwise the upstream would wait for the rest of a truncated body.
            connection.close()

    def _start_watcher(self) -> None:
        self._watcher = self._watcher or asyncio.create_task(self._watch_client())

    async def _watch_client(self) -> None:
        """Abort the upstream call, but never interrupt `send`, which settles the attempt."""
        await self._receive()
        self._is_client_disconnected = True
        if self._connection:
            self._connection.close()
        elif self._connect_timeout and not self._connect_timeout.expired():
            self._connect_timeout.reschedule(0)

    async def _send_response(self, connection: UpstreamConnection) -> None:
        if self._is_client_disconnected:
            return
        headers = build_response_headers(connection.headers, self._upstream.address)
        if connection.status in BODYLESS_STATUSES:
            # The ASGI server would expect a body of this length, but these statuses have none.
            headers = remove_headers(headers, b"content-length")
        if not connection.is_complete:
            self._start_watcher()
        send = self._send
        await send({"type": "http.response.start", "status": connection.status, "headers": headers})
        while not connection.is_complete:
            if chunk := connection.read_body():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                continue
            try:
                await connection.wait_for_data()
            except ConnectionError:
                if self._is_client_disconnected:
                    return
                # Raising makes the ASGI server abort the client's connection too.
                raise UpstreamDisconnectError(
                    f"{self._upstream.address} closed the connection mid-response"
                ) from None
        chunk = connection.read_body()
        await send({"type": "http.response.body", "body": chunk, "more_body": False})

    async def _end_unsent(self) -> None:
        """Send a 499, which tells the middleware that nothing can have been billed."""
        self._scope[FAILURE] = NEVER_SENT
        await send_bytes(self._send, CLIENT_CLOSED_REQUEST, b"", [])

    async def _send_bad_gateway(self, error: Exception) -> None:
        # Only whether the request was sent decides if it may have been billed.
        is_unsent = self._scope[IS_UNSENT]
        self._scope[FAILURE] = ClassifiedError(NEVER_SENT if is_unsent else type(error).__name__)
        if is_unsent:
            code = "upstream_unreachable"
            message = "payonce could not connect to the upstream server"
            log.warning(
                "payonce could not connect to %s: %s",
                self._upstream.address,
                _describe_error(error),
            )
        else:
            code = "upstream_failed"
            message = "the upstream server received the request but sent no valid response"
            log.warning(
                "payonce got no response from %s: %s",
                self._upstream.address,
                _describe_error(error),
            )
        body = {"error": {"message": message, "type": code, "code": code}}
        await send_json(self._send, 502, body, [])


def _decrement_max_forwards(scope: Scope) -> bool:
    """Return False if `Max-Forwards` is 0, which forbids forwarding (RFC 9110, 7.6.2)."""
    value = get_header(scope["headers"], b"max-forwards")
    if not (value.isdecimal() and len(value) < 10):
        return True
    other_headers = remove_headers(scope["headers"], b"max-forwards")
    scope["headers"] = [*other_headers, (b"max-forwards", b"%d" % (int(value) - 1))]
    return int(value) > 0


def _describe_error(error: Exception) -> str:
    return str(error) or type(error).__name__
