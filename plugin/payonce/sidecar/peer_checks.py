"""Validates the `Host` and `X-Forwarded-For` headers for `payonce serve`."""

import ipaddress
import re
from collections.abc import Awaitable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from payonce.asgi.auth import UNTRUSTED_FORWARDING
from payonce.asgi.responses import send_json
from payonce.utils.lru import memoize

_LOOPBACK_NAMES = rb"localhost\.?|host\.docker\.internal|127(\.\d+){3}|0\.0\.0\.0|\[::1\]"
# `Host` values that share cache entries. An app may route by the subdomain of `*.localhost`.
APP_HOST_ALIASES = re.compile(_LOOPBACK_NAMES)
RELAY_HOST_ALIASES = re.compile(_LOOPBACK_NAMES + rb"|.*\.localhost\.?")

_LOCAL_HOST_PATTERNS = ("localhost", "*.localhost", "host.docker.internal")
_CLIENT_ADDRESS_HEADERS = frozenset(
    {b"x-forwarded-for", b"forwarded", b"x-real-ip", b"x-client-ip"}
    | {b"true-client-ip", b"cf-connecting-ip"}
)
_PORT = re.compile(r":\d*$")


class AllowedHostMiddleware:
    """Rejects a `Host` that could come from DNS rebinding: any name that is not allowed."""

    def __init__(self, app: ASGIApp, allowed_hosts: Iterable[str]) -> None:
        self._app = app
        self._patterns = (*_LOCAL_HOST_PATTERNS, *map(_normalize_host, allowed_hosts))
        self._is_allowed = memoize(256)(self._match_host)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        for name, value in scope.get("headers", ()):
            if name == b"host" and not self._is_allowed(value):
                return _reject_host(scope, send, value.decode("latin-1"))
        return self._app(scope, receive, send)

    def _match_host(self, header_value: bytes) -> bool:
        host = _normalize_host(header_value.decode("latin-1"))
        return _is_ip_address(host) or any(fnmatchcase(host, each) for each in self._patterns)


class ClientAddressMiddleware:
    """Applies `X-Forwarded-For` from `trusted_proxies`, and marks any other forwarded request."""

    def __init__(self, app: Any, trusted_proxies: str) -> None:
        self._app: ASGIApp = app
        check_address: Any = self._check_forwarded_address
        proxy_headers: Any = ProxyHeadersMiddleware(check_address, trusted_proxies.strip())
        self._proxy_headers: ASGIApp = proxy_headers
        self._is_trusted = memoize(4096)(proxy_headers.trusted_hosts.__contains__)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        names = dict(scope.get("headers", ()))
        is_trusted = self._is_trusted((scope.get("client") or (None,))[0])
        # uvicorn keeps the proxy's own address if the list element that it selects is empty.
        addresses = names.get(b"x-forwarded-for")
        is_applied = is_trusted and addresses and all(map(bytes.strip, addresses.split(b",")))
        if not (is_applied or _CLIENT_ADDRESS_HEADERS.isdisjoint(names)):
            scope[UNTRUSTED_FORWARDING] = True
        return (self._proxy_headers if is_trusted else self._app)(scope, receive, send)

    def _check_forwarded_address(
        self, scope: Scope, receive: Receive, send: Send
    ) -> Awaitable[None]:
        """A proxy that hides addresses, as Squid can, sends `unknown` for all of its clients."""
        if (client := scope.get("client")) and not _is_ip_address(client[0]):
            scope[UNTRUSTED_FORWARDING] = True
        return self._app(scope, receive, send)


@memoize(256)
def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
    except ValueError:
        return False
    return True


def _normalize_host(host: str) -> str:
    return _PORT.sub("", host.strip().lower()).removesuffix(".")


async def _reject_host(scope: Scope, send: Send, host: str) -> None:
    message = (
        f"The Host {host[:255]!r} is not allowed. "
        "To allow it, start payonce serve with --allowed-host and that name."
    )
    error = {"message": message, "type": "invalid_request_error", "code": "host_not_allowed"}

    async def send_for_scope(event: Any) -> None:
        prefix = "websocket." if scope["type"] == "websocket" else ""
        await send({**event, "type": prefix + event["type"]})

    await send_json(send_for_scope, 403, {"error": error}, [])
