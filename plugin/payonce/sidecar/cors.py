"""CORS headers for the refusals of `payonce serve`, according to the upstream's own policy."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from payonce.asgi.responses import get_cors_headers
from payonce.cache.entry import Headers
from payonce.cache.headers import get_header

_PREFLIGHT_TIMEOUT_SECONDS = 2
_COPIED_HEADERS = (b"access-control-allow-origin", b"access-control-allow-credentials")
_EXPOSED_HEADERS = b"retry-after, x-should-retry, x-payonce-request-id"


class RefusalCorsMiddleware:
    """Lets a browser read a refusal from `app` if `upstream` allows the request's origin.

    A refusal shows budget amounts, so the origin is never reflected without that preflight.
    """

    def __init__(self, app: ASGIApp, upstream: ASGIApp) -> None:
        self._app = app
        self._upstream = upstream

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] != "http" or b"origin" not in dict(scope["headers"]):
            return self._app(scope, receive, send)
        # Copied before `app` runs, because routers modify the scope.
        preflight_scope = _build_preflight_scope(scope)

        async def send_with_cors(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] >= 400:
                headers = list(message.get("headers", ()))
                if get_header(headers, b"x-payonce-request-id") and not get_cors_headers(headers):
                    headers += await self._fetch_cors_headers(preflight_scope)
                    message = {**message, "headers": headers}
            await send(message)

        return self._app(scope, receive, send_with_cors)

    async def _fetch_cors_headers(self, preflight_scope: Scope) -> Headers:
        allowed: Headers = []
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request"})

        async def collect_headers(message: Message) -> None:
            headers = message.get("headers", ())
            allowed.extend(pair for pair in headers if pair[0].lower() in _COPIED_HEADERS)

        # The refusal must be sent even if the preflight fails.
        with suppress(Exception):
            async with asyncio.timeout(_PREFLIGHT_TIMEOUT_SECONDS):
                await self._upstream(preflight_scope, messages.get, collect_headers)
        if not get_header(allowed, b"access-control-allow-origin"):
            return []
        return [
            *allowed,
            (b"access-control-expose-headers", _EXPOSED_HEADERS),
            (b"vary", b"origin"),
        ]


def _build_preflight_scope(scope: Scope) -> Scope:
    headers = [pair for pair in scope["headers"] if pair[0] in (b"host", b"origin")]
    headers.append((b"access-control-request-method", scope["method"].encode()))
    return {**scope, "method": "OPTIONS", "headers": headers}
