"""Authorizing a cache hit with an in-process GET to the host's `PAYONCE_AUTH_ROUTE`."""

import asyncio
import secrets
import time
from typing import Literal, NamedTuple
from urllib.parse import urlencode

from starlette.types import ASGIApp, Message, Scope, Send

from payonce.asgi.authorization_cache import AuthorizationCache, LeaseKey
from payonce.cache.entry import Headers
from payonce.cache.headers import (
    CREDENTIAL_PARAMETER,
    RequestHeaders,
    is_credential_name,
    remove_headers,
)
from payonce.config.header_names import CREDENTIAL_HEADERS
from payonce.config.settings import Settings
from payonce.pipeline.request import RequestContext
from payonce.utils.lru import ThreadSafeLRUCache, compute_digest

AuthDecision = Literal["accepted", "rejected", "unsure"]

# In a list of headers, a name with this prefix is a query parameter.
QUERY_PREFIX = b"?"

_TIMEOUT_SECONDS = 10
# A route that is known to be open cannot authorize anyone, so a busy host must not delay hits.
_OPEN_ROUTE_TIMEOUT_SECONDS = 1
_RECHECK_SECONDS = 60
_MAX_SIGNATURES = 4096
_SERVER_KEYS = ("asgi", "http_version", "scheme", "server", "client", "root_path", "app")
_COPIED_HEADERS = (b"host", b"user-agent")
_OMITTED_HEADERS = (
    *(*CREDENTIAL_HEADERS, CREDENTIAL_PARAMETER, *_COPIED_HEADERS),
    *(b"cookie", b"content-type"),
)


class RouteResult(NamedTuple):
    # The status for the caller's credentials. 500 after an exception or a timeout.
    status: int
    # Whether the route rejects invalid credentials in the same request. None if unknown.
    rejects_invalid: bool | None
    is_rate_limited: bool

    @property
    def is_authorized(self) -> bool:
        return self.status < 300 and self.rejects_invalid is True


class AuthRoute:
    """A GET route of `app` that may check credentials."""

    def __init__(self, app: ASGIApp, path: str) -> None:
        self.path = path
        self._app = app
        self._rejects_invalid: ThreadSafeLRUCache[bool] = ThreadSafeLRUCache(
            _MAX_SIGNATURES, ttl=_RECHECK_SECONDS
        )

    async def check_credentials(
        self, scope: Scope, credentials: Headers, other_headers: Headers
    ) -> RouteResult:
        """Send `credentials`, which identify the tenant. After a 2xx, also send invalid ones."""
        # A valid secret among `other_headers` may get invalid `credentials` through.
        other_secrets = [pair for pair in other_headers if is_credential_name(pair[0])]
        names = [sorted(name for name, _ in pairs) for pairs in (credentials, other_headers)]
        signature = compute_digest((names, other_secrets))
        rejects_invalid = self._rejects_invalid.get(signature)
        timeout = _OPEN_ROUTE_TIMEOUT_SECONDS if rejects_invalid is False else _TIMEOUT_SECONDS
        status, headers = await self._send_get(scope, credentials + other_headers, timeout)
        if status < 300 and rejects_invalid is None:
            invalid_status: int | None = status
            if credentials:
                invalid_status = await self.send_invalid_credentials(
                    scope, credentials, other_headers
                )
            if invalid_status is not None:
                rejects_invalid = invalid_status >= 400
                self._rejects_invalid.put(signature, rejects_invalid)
        is_limited = any(b"ratelimit" in name.lower().replace(b"-", b"") for name, _ in headers)
        return RouteResult(status, rejects_invalid, is_limited)

    async def send_invalid_credentials(
        self, scope: Scope, credentials: Headers, other_headers: Headers
    ) -> int | None:
        """Return the status for random values shaped like `credentials`, or None if unavailable."""
        invalid = [(name, _generate_invalid_credential(value)) for name, value in credentials]
        status, _ = await self._send_get(scope, invalid + other_headers, _TIMEOUT_SECONDS)
        return None if status >= 500 or status in (408, 429) else status

    async def _send_get(self, outer: Scope, fields: Headers, timeout: float) -> tuple[int, Headers]:
        path = outer.get("root_path", "").rstrip("/") + self.path
        query = [(name[1:], value) for name, value in fields if name.startswith(QUERY_PREFIX)]
        headers = [pair for pair in outer["headers"] if pair[0] in _COPIED_HEADERS]
        headers += [pair for pair in fields if not pair[0].startswith(QUERY_PREFIX)]
        scope = {
            **{key: outer[key] for key in _SERVER_KEYS if key in outer},
            "type": "http",
            "method": "GET",
            "path": path,
            "raw_path": path.encode(),
            "query_string": urlencode(query).encode(),
            "headers": headers,
            "state": dict(outer.get("state", {})),
        }
        start: Message = {"status": 500}
        unread = [{"type": "http.request", "body": b""}]
        done = asyncio.Event()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await done.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                start.update(message)
            elif not message.get("more_body"):
                done.set()

        try:
            async with asyncio.timeout(timeout):
                await self._app(scope, receive, send)
        except Exception:
            return 500, []
        return start["status"], list(start.get("headers", ()))


class SubrequestAuthorizer:
    """Authorizes hits under `PAYONCE_AUTH=subrequest`."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.route = AuthRoute(app, settings.auth_route)
        self.leases = AuthorizationCache[bool](settings.auth_lease) if settings.auth_lease else None
        self._lease_seconds = settings.auth_lease

    async def authorize_hit(
        self, scope: Scope, headers: RequestHeaders, request: RequestContext
    ) -> bool:
        return await self.check_caller(scope, headers, request) == "accepted"

    async def check_caller(
        self, scope: Scope, headers: RequestHeaders, request: RequestContext
    ) -> AuthDecision:
        runtime, lease_key = request.runtime, self._build_lease_key(scope, headers, request)
        if self.leases and self.leases.get(lease_key, runtime.cache_config.key_changes):
            return "accepted"
        start_time = time.perf_counter()
        decision, lease_seconds = await self._authorize_caller(scope, headers, request)
        if decision == "accepted":
            runtime.caller_auth_cache.accept(request.info.caller.identity.tenant)
            if self.leases and lease_seconds:
                self.leases.grant(lease_key, True, start_time, lease_seconds)
        return decision

    def end_lease(self, scope: Scope, headers: RequestHeaders, request: RequestContext) -> None:
        if self.leases:
            self.leases.end(self._build_lease_key(scope, headers, request))

    def wrap_call(
        self,
        app: ASGIApp,
        send: Send,
        scope: Scope,
        headers: RequestHeaders,
        request: RequestContext,
    ) -> tuple[ASGIApp, Send]:
        """Return the `app` and `send` with which to forward `request`."""
        return app, send

    async def _authorize_caller(
        self, scope: Scope, headers: RequestHeaders, request: RequestContext
    ) -> tuple[AuthDecision, float]:
        """Return the authentication status, and how many seconds it may be cached."""
        result = await self.route.check_credentials(
            scope, get_key_fields(headers), get_other_headers(headers)
        )
        if result.is_authorized:
            return "accepted", self._get_lease_seconds(result)
        if result.status < 300:
            detail = f"{self.route.path} did not reject an invalid credential"
            request.runtime.counters.record_error("auth_route_open", detail)
        is_rejected = result.status >= 400 and result.status not in (404, 405, 429)
        return "rejected" if is_rejected else "unsure", 0

    def _get_lease_seconds(self, result: RouteResult) -> float:
        return 0 if result.is_rate_limited else self._lease_seconds

    def _build_lease_key(
        self, scope: Scope, headers: RequestHeaders, request: RequestContext
    ) -> LeaseKey:
        info = request.info
        return (info.caller.tenant, headers.credentials, scope["path"], info.parsed_body.model)


def get_key_fields(headers: RequestHeaders) -> Headers:
    """Return the API keys, with `QUERY_PREFIX` on the one from the query."""
    return [
        (QUERY_PREFIX + name if name == CREDENTIAL_PARAMETER else name, value)
        for name, value in headers.credentials
    ]


def get_other_headers(headers: RequestHeaders) -> Headers:
    """Return the headers of the cache key that a subrequest repeats: no API key or cookie."""
    return remove_headers(headers.keyed, *_OMITTED_HEADERS)


def _generate_invalid_credential(credential: bytes) -> bytes:
    """Keep the scheme and a prefix such as `sk-`, to detect a route that checks only the format."""
    scheme, space, secret = credential.strip().rpartition(b" ")
    prefix = secret[: max(secret.rfind(b"-", 0, 8), secret.rfind(b"_", 0, 8)) + 1]
    length = max(len(secret) - len(prefix), 12)
    return scheme + space + prefix + secrets.token_hex(length)[:length].encode()
