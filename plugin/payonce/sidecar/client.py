"""A pool of connections to one upstream, over TLS and through a forward proxy if it needs them."""

import asyncio
import socket
import ssl
from base64 import b64encode
from collections import deque
from contextvars import Context
from functools import cache

import aiohappyeyeballs
from yarl import URL

from payonce.cache.entry import Headers
from payonce.sidecar.address import UpstreamAddress
from payonce.sidecar.connection import UpstreamConnection

CONNECT_TIMEOUT = 10
# Below the 5 s after which uvicorn and Node close an idle connection. A request that races with
# that close fails, and requests are never retried.
_KEEP_ALIVE_TIMEOUT = 4
# The delay before the host's next address is tried as well (RFC 8305).
_HAPPY_EYEBALLS_DELAY = 0.25


class UpstreamClient:
    def __init__(self, address: UpstreamAddress) -> None:
        self.address = address
        # Each with its expiry time, the oldest first.
        self._idle_connections: deque[tuple[float, UpstreamConnection]] = deque()
        self._expiry_timer: asyncio.TimerHandle | None = None
        self._target_prefix = b""
        self._fixed_headers = [(b"host", str(address.url.host_port_subcomponent).encode())]
        if address.proxy and address.url.scheme == "http":
            self._target_prefix = str(address.url.origin()).encode()
            self._fixed_headers += _build_proxy_headers(address.proxy)

    def serialize_head(self, method: str, target: bytes, headers: Headers) -> bytes:
        """Add `Host`, and what a forward proxy needs."""
        return _serialize_head(method, self._target_prefix + target, self._fixed_headers + headers)

    def take_idle_connection(self) -> UpstreamConnection | None:
        while self._idle_connections:
            _, connection = self._idle_connections.pop()
            if connection.is_reusable and not connection.transport.is_closing():
                return connection
        return None

    async def open_connection(self) -> UpstreamConnection:
        # A transport retains the context in which it was created, which would retain a request.
        return await asyncio.create_task(self._connect_upstream(), context=Context())

    async def _connect_upstream(self) -> UpstreamConnection:
        url, proxy = self.address.url, self.address.proxy
        connection = await _connect_directly(proxy or url)
        if proxy is None or url.scheme == "http":
            return connection
        try:
            return await _open_tunnel(connection, url, proxy)
        except BaseException:
            connection.close()
            raise

    def release_connection(self, connection: UpstreamConnection) -> None:
        """Keep `connection` only if the entire request was sent and the entire response read."""
        has_unread_body = connection.read_body()
        if (
            not connection.is_reusable
            or has_unread_body
            or connection.transport.get_write_buffer_size()
        ):
            connection.close()
            return
        # They may contain a caller's cookies.
        connection.headers = []
        expiry_time = asyncio.get_running_loop().time() + _KEEP_ALIVE_TIMEOUT
        self._idle_connections.append((expiry_time, connection))
        if self._expiry_timer is None:
            self._close_expired_connections()

    def close(self) -> None:
        while connection := self.take_idle_connection():
            connection.close()
        if self._expiry_timer:
            self._expiry_timer.cancel()
            self._expiry_timer = None

    def _close_expired_connections(self) -> None:
        loop, idle = asyncio.get_running_loop(), self._idle_connections
        while idle and idle[0][0] <= loop.time():
            idle.popleft()[1].close()
        self._expiry_timer = None
        if idle:
            # An empty context, because the current one refers to a request.
            self._expiry_timer = loop.call_at(
                idle[0][0], self._close_expired_connections, context=Context()
            )


async def _connect_directly(url: URL) -> UpstreamConnection:
    loop = asyncio.get_running_loop()
    context = await asyncio.to_thread(_load_ssl_context) if url.scheme == "https" else None
    addresses = await loop.getaddrinfo(url.raw_host, url.port, type=socket.SOCK_STREAM)
    connected_socket = await aiohappyeyeballs.start_connection(
        addresses, happy_eyeballs_delay=_HAPPY_EYEBALLS_DELAY
    )
    _, connection = await loop.create_connection(
        UpstreamConnection,
        sock=connected_socket,
        ssl=context,
        server_hostname=_get_server_name(url) if context else None,
    )
    return connection


async def _open_tunnel(
    proxy_connection: UpstreamConnection, url: URL, proxy: URL
) -> UpstreamConnection:
    context = await asyncio.to_thread(_load_ssl_context)
    authority = f"{url.host_subcomponent}:{url.port}".encode()
    headers = [(b"host", authority), *_build_proxy_headers(proxy)]
    proxy_connection.write_request("CONNECT", _serialize_head("CONNECT", authority, headers))
    await proxy_connection.read_headers()
    if proxy_connection.status >= 300:
        raise ConnectionRefusedError(f"the proxy's status for CONNECT is {proxy_connection.status}")
    connection = UpstreamConnection()
    transport = await asyncio.get_running_loop().start_tls(
        proxy_connection.transport, connection, context, server_hostname=_get_server_name(url)
    )
    if transport is None:
        raise ConnectionResetError("the tunnel closed after the TLS handshake")
    connection.connection_made(transport)
    return connection


@cache
def _load_ssl_context() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    return context


def _get_server_name(url: URL) -> str:
    return str(url.raw_host).rstrip(".")


def _build_proxy_headers(proxy: URL) -> Headers:
    if proxy.user is None and proxy.password is None:
        return []
    credentials = f"{proxy.user or ''}:{proxy.password or ''}".encode()
    return [(b"Proxy-Authorization", b"Basic " + b64encode(credentials))]


def _serialize_head(method: str, target: bytes, headers: Headers) -> bytes:
    lines = [b"%b %b HTTP/1.1" % (method.encode(), target), *map(b": ".join, headers)]
    content = b"".join(lines)
    if b"\r" in content or b"\n" in content:
        raise ValueError("the request's target or one of its headers contains a line break")
    return b"\r\n".join(lines) + b"\r\n\r\n"
