"""Relaying a WebSocket to the upstream, message by message."""

import asyncio
from contextlib import suppress
from http import HTTPStatus

import aiohttp
from aiohttp import http_writer
from multidict import CIMultiDict
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from payonce.cache.entry import Headers
from payonce.sidecar.address import UpstreamAddress
from payonce.sidecar.client import CONNECT_TIMEOUT
from payonce.sidecar.connection import MAX_HEADER_BYTES, MAX_HEADER_COUNT
from payonce.sidecar.headers import build_request_headers, build_response_headers

_NORMAL_CLOSURE = 1000
_SERVER_ERROR = 1011
# These describe a close that carried no code, or a lost connection. They may not be sent.
_UNSENDABLE_CODES = {0: _NORMAL_CLOSURE, 1005: _NORMAL_CLOSURE, 1006: _SERVER_ERROR}
_HANDSHAKE_HEADERS = (b"sec-websocket-", b"content-length")
_MAX_DENIAL_BYTES = 1 << 20
_DENIAL_TIMEOUT_SECONDS = 10


class _HandshakeDeniedError(Exception):
    """The upstream responded to the handshake with a status other than 101."""

    def __init__(self, response: Response) -> None:
        self.response = response


async def relay_websocket(
    address: UpstreamAddress, scope: Scope, receive: Receive, send: Send
) -> None:
    client = WebSocket(scope, receive, send)
    accept_headers: Headers = []

    async def capture_handshake(
        request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """`ws_connect` follows redirects, and hides the headers of a 101 and the body of a 4xx."""
        response = await handler(request)
        headers = [(name.lower(), value) for name, value in response.raw_headers]
        headers = _drop_handshake_headers(build_response_headers(headers, address))
        if response.status != HTTPStatus.SWITCHING_PROTOCOLS:
            denial = Response(await _read_denial_body(response), response.status)
            denial.raw_headers += headers
            raise _HandshakeDeniedError(denial)
        accept_headers.extend(headers)
        return response

    async with _open_session(capture_handshake) as session:
        try:
            upstream = await session.ws_connect(
                address.build_url(scope),
                headers=_build_handshake_headers(scope["headers"]),
                protocols=scope.get("subprotocols", ()),
                proxy=address.proxy,
                max_msg_size=0,
            )
        except _HandshakeDeniedError as denied:
            await client.send_denial_response(denied.response)
            return
        except (aiohttp.ClientError, TimeoutError):
            await client.send_denial_response(Response(status_code=HTTPStatus.BAD_GATEWAY))
            return
        await client.accept(upstream.protocol, accept_headers)
        directions = [
            asyncio.create_task(_forward_to_upstream(client, upstream)),
            asyncio.create_task(_forward_to_client(upstream, client)),
        ]
        try:
            await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for direction in directions:
                direction.cancel()


def _open_session(middleware: aiohttp.ClientMiddlewareType) -> aiohttp.ClientSession:
    """`trust_env` stays off: it would send the passwords in ~/.netrc on behalf of any caller."""
    session = aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_TIMEOUT),
        skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
        auto_decompress=False,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
        max_headers=MAX_HEADER_COUNT,
        middlewares=[middleware],
    )
    # aiohttp sends a GET again if the connection drops, and has no public switch.
    session._retry_connection = False
    return session


def _build_handshake_headers(headers: Headers) -> list[tuple[str, str]]:
    return [
        (name.decode(), value.decode() if value.isascii() else _Latin1Value(value, "latin-1"))
        for name, value in build_request_headers(_drop_handshake_headers(headers))
    ]


class _Latin1Value(str):
    """A header value in which each character represents one byte."""


def _serialize_headers(status_line: str, headers: CIMultiDict[str]) -> bytes:
    serialized = _serialize_as_utf8(status_line, headers)
    if serialized.isascii() or _Latin1Value not in map(type, headers.values()):
        return serialized
    return serialized.decode().encode("latin-1")


# Header values are opaque bytes (RFC 9110, 5.5), but aiohttp can write only UTF-8 and has no hook.
# The replacement differs only for a request that contains a `_Latin1Value`.
_serialize_as_utf8 = http_writer._serialize_headers
http_writer._serialize_headers = _serialize_headers


def _drop_handshake_headers(headers: Headers) -> Headers:
    """Each of the two connections negotiates and frames its own handshake."""
    return [pair for pair in headers if not pair[0].startswith(_HANDSHAKE_HEADERS)]


async def _read_denial_body(response: aiohttp.ClientResponse) -> bytes:
    """Read at most `_MAX_DENIAL_BYTES`, then close `response`."""
    try:
        async with asyncio.timeout(_DENIAL_TIMEOUT_SECONDS):
            return await response.content.readexactly(_MAX_DENIAL_BYTES)
    except asyncio.IncompleteReadError as error:
        return error.partial
    finally:
        response.close()


async def _forward_to_upstream(
    client: WebSocket, upstream: aiohttp.ClientWebSocketResponse
) -> None:
    with suppress(ConnectionError):
        message = await client.receive()
        while message["type"] == "websocket.receive":
            if message.get("text") is None:
                await upstream.send_bytes(message["bytes"])
            else:
                await upstream.send_str(message["text"])
            message = await client.receive()
        reason = message.get("reason") or ""
        await upstream.close(code=_normalize_close_code(message["code"]), message=reason.encode())


async def _forward_to_client(upstream: aiohttp.ClientWebSocketResponse, client: WebSocket) -> None:
    with suppress(WebSocketDisconnect):
        message = await upstream.receive()
        while message.type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
            if message.type == aiohttp.WSMsgType.TEXT:
                await client.send_text(message.data)
            else:
                await client.send_bytes(message.data)
            message = await upstream.receive()
        if message.type == aiohttp.WSMsgType.CLOSE:
            await client.close(_normalize_close_code(message.data), message.extra)
        elif message.type != aiohttp.WSMsgType.CLOSING:
            await client.close(_SERVER_ERROR)


def _normalize_close_code(code: int) -> int:
    return _UNSENDABLE_CODES.get(code, code)
