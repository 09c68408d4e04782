"""The ASGI middleware, which takes one model call from its caller's identity to its response."""

import itertools
import re
from collections.abc import Hashable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from payonce.asgi.auth import Authorize, AuthResult, CallerAuthenticator, identify_by_credentials
from payonce.asgi.base import BaseMiddleware
from payonce.asgi.connection import BodyParser, ClientConnection
from payonce.asgi.embeddings import EmbeddingsAppCall
from payonce.asgi.forwarding import AppCall, CallerChecks
from payonce.asgi.responses import send_auth_error, send_cached_response
from payonce.asgi.sockets.session import SocketSession, get_query_model
from payonce.asgi.uncaught_refusals import UncaughtRefusals
from payonce.cache.controls import merge_header_controls
from payonce.cache.headers import HeaderClassifier, RequestHeaders
from payonce.cache.key import CacheKey
from payonce.config.settings import Settings
from payonce.formats import ApiEndpoint, select_endpoint
from payonce.formats.base import ApiFormat
from payonce.pipeline.context import attempt_reporters, current_request, instrument_thread_pools
from payonce.pipeline.parsing import ParsedRequestBody
from payonce.pipeline.plan import AdmissionOptions
from payonce.pipeline.request import HitAuthorizer, RequestContext
from payonce.pipeline.request_info import RequestInfo
from payonce.runtime.provider import RuntimeProvider
from payonce.runtime.runtime import Clock, Runtime
from payonce.tenants.callers import ResolvedCaller
from payonce.utils.errors import ConfigError
from payonce.utils.lru import MAX_KEY_BYTES, ThreadSafeLRUCache, estimate_size

_MAX_DIRECT_ROUTES = 1024
# `RepeatedRequestCache` counts its size in units of one body's memory.
_BYTES_PER_UNIT = 400
_MAX_UNITS = 1 << 17
_UNITS_PER_SENDER = 8
_UNITS_PER_INFO = 4

_PRICE_REQUIRED = AdmissionOptions(needs_price=True, may_clamp=True)
_PRICE_OPTIONAL = AdmissionOptions(needs_price=False, may_clamp=True)
_serial_numbers = itertools.count()


class PayOnceMiddleware:
    """Caches, budgets and records the model calls that pass through an ASGI app.

    `authorize` gets the connection and returns the tenant's id or an Identity, returns None for an
    unknown caller, or raises HTTPException. `settings` defaults to the environment, `clock` to the
    system's. The rest are for `payonce serve`: `auth` replaces `authorize` and PAYONCE_AUTH,
    host names that match `host_aliases` share cache entries, and `target` names the upstream.
    `default_format` meters the routes that are neither known nor free.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        authorize: Authorize | None = None,
        settings: Settings | None = None,
        clock: Clock | None = None,
        auth: CallerAuthenticator | None = None,
        host_aliases: re.Pattern[bytes] | None = None,
        target: str = "",
        default_format: ApiFormat | None = None,
    ) -> None:
        self.app = app
        self._route_request: ASGIApp
        instrument_thread_pools()
        try:
            self.runtime_provider = provider = RuntimeProvider(settings, clock, is_middleware=True)
            handler = ModelCallHandler(app, provider, authorize, auth, host_aliases, target)
            handler.default_format = default_format
            self._route_request = handler.route_request
        except ConfigError as error:
            if not _is_added_by_starlette(app):
                raise
            self._route_request = partial(_fail_startup, error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        inherited_request = current_request.get()
        if inherited_request is None or inherited_request.is_open:
            return await self._route_request(scope, receive, send)
        # A server can start a request in the context of the previous one on its connection.
        token = current_request.set(None)
        try:
            return await self._route_request(scope, receive, send)
        finally:
            current_request.reset(token)


class ModelCall(Struct):
    """An HTTP request whose caller is identified and whose body has been read."""

    endpoint: ApiEndpoint
    scope: Scope
    headers: RequestHeaders
    client: ClientConnection
    auth_result: AuthResult
    request_target: object

    def resolve_caller(self, runtime: Runtime, is_accepted: bool, end_user: str) -> ResolvedCaller:
        caller = self.auth_result.resolve_caller(runtime, is_accepted, end_user)
        session_name = self.headers.session_name
        return runtime.callers.assign_session(caller, session_name) if session_name else caller


class ModelCallHandler(BaseMiddleware):
    def __init__(
        self,
        app: ASGIApp,
        provider: RuntimeProvider,
        authorize: Authorize | None,
        auth: CallerAuthenticator | None,
        host_aliases: re.Pattern[bytes] | None,
        target: str,
    ) -> None:
        settings = provider.settings
        # `AppCall` handles the refusals of model calls, so it needs no `UncaughtRefusals`.
        self._model_app = app
        app = UncaughtRefusals(app)
        self._auth = auth or CallerAuthenticator(settings, authorize)
        self._subrequests = self._auth.create_subrequests(app, settings)
        leases = self._subrequests.leases if self._subrequests else None
        super().__init__(app, provider, leases, can_cache=self._auth.mode is not None)
        self.header_classifier = HeaderClassifier(
            settings.cache_key_headers, settings.auth_header, host_aliases
        )
        self._body_parser = BodyParser()
        self._repeated_requests = RepeatedRequestCache()
        # The formats and models for which the app has called a provider with no inner adapter.
        self._direct_routes: ThreadSafeLRUCache[bool] = ThreadSafeLRUCache(_MAX_DIRECT_ROUTES)
        # Apps that share the default directory by coincidence must not share entries.
        self._is_isolated = not settings.is_store_chosen
        self._app_name = target
        if self._is_isolated:
            self._app_name += f" {next(_serial_numbers)} {getattr(authorize, '__qualname__', '')}"

    async def handle(
        self, runtime: Runtime, endpoint: ApiEndpoint, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Identify the caller and read the body. Serve a repeated request without parsing it."""
        query = scope.get("query_string", b"")
        headers = self.header_classifier.classify_headers(scope["headers"], query)
        client = ClientConnection(receive, runtime.settings.max_request_bytes, runtime.body_limiter)
        try:
            if endpoint.api_format.has_ambiguous_path:
                # The body decides whether this is a model call. If not, `authorize` must not run.
                await client.read_body(headers.length, is_authenticated=False)
                _, body = await client.parse_body(
                    endpoint, headers, scope, runtime.settings, runtime.large_body_executor
                )
                if (selected := select_endpoint(endpoint, body)) is None:
                    return await self.app(scope, client.receive, send)
                endpoint = selected
            try:
                auth_result = await self._auth.identify(runtime, scope, headers.credentials)
            except HTTPException as error:
                return await send_auth_error(send, runtime, endpoint, scope, headers, error)
            if client.read_status is None:
                is_authenticated = auth_result.is_verified or auth_result.is_accepted(runtime)
                await client.read_body(headers.length, is_authenticated=is_authenticated)
            host, port = (self._is_isolated and scope.get("server")) or (None, None)
            request_target = (scope["path"], query, self._app_name, port or host)

            sender = None
            is_plain_body = client.read_status == "complete" and not headers.is_encoded
            if is_plain_body and runtime.cache_config.current.enabled:
                sender = (auth_result, request_target, *headers.keyed, None, *headers.controls)
                digest = client.get_body_digest()
                if known := self._repeated_requests.find_request(
                    runtime.key_version, sender, digest
                ):
                    info = known[0]
                    if headers.session_name or info.caller.session:
                        caller = runtime.callers.assign_session(info.caller, headers.session_name)
                        info = replace(info, caller=caller)
                    request = RequestContext(runtime, info, client.read_time, key=known[1])
                    entry = await request.peek()
                    if entry and not entry.vary_headers:
                        authorize_hit = self._create_hit_authorizer(request, scope, headers)
                        if authorize_hit is None or await authorize_hit():
                            return await send_cached_response(send, request, entry)

            call = ModelCall(endpoint, scope, headers, client, auth_result, request_target)
            request = await self._serve_call(runtime, call, send)
            if sender is not None and request.key_version is runtime.key_version:
                self._repeated_requests.add_request(request, sender, digest)
            return None
        except ClientDisconnect:
            return None
        finally:
            client.close()

    async def _serve_call(self, runtime: Runtime, call: ModelCall, send: Send) -> RequestContext:
        """Parse and look up the request, forward a miss to the app, and return it closed."""
        scope, headers, client, auth_result = (
            call.scope,
            call.headers,
            call.client,
            call.auth_result,
        )
        parsed_body, body = await self._body_parser.parse_cached(
            runtime, call.endpoint, client, headers, scope
        )
        is_authenticated = auth_result.is_verified or auth_result.is_accepted(runtime)
        caller = call.resolve_caller(runtime, is_authenticated, parsed_body.user)
        controls = merge_header_controls(parsed_body.controls, headers.controls)
        info = RequestInfo(
            parsed_body, caller, controls, headers.keyed, call.request_target, scope["headers"]
        )
        request = RequestContext(runtime, info, client.read_time)
        try:
            authorize_hit = self._create_hit_authorizer(request, scope, headers)
            on_wait = partial(client.watch, request.wait_while_detached, immediately=True)
            if (entry := await request.look_up(authorize_hit, on_wait=on_wait)) is not None:
                await send_cached_response(send, request, entry)
            elif not request.is_disconnected:
                app, checks = self._model_app, CallerChecks(authorize_hit)
                if self._auth.mode is not None and not auth_result.may_reuse:
                    checks = CallerChecks(_deny_caller)
                elif self._subrequests and not is_authenticated and runtime.budgets.has_total:
                    checks = await self._check_caller(request, call, authorize_hit)
                if self._subrequests:
                    app, send = self._subrequests.wrap_call(app, send, scope, headers, request)
                call_class = EmbeddingsAppCall if request.is_split else AppCall
                options = self._select_host_call_options(runtime.settings, parsed_body)
                app_call = call_class(request, client, body, scope, send, options, checks)
                # A parsed body is too large to keep during the call.
                del body
                try:
                    await app_call.run(app)
                    if app_call.must_retry:
                        app_call = app_call.create_retry()
                        await app_call.run(app)
                finally:
                    if request.is_open:
                        request.close(app_call.status, app_call.is_accepted)
                self._update_caches(request, call, app_call)
        finally:
            if request.is_open:
                request.close(None, False)
        return request

    async def handle_socket(self, scope: Scope, receive: Receive, send: Send) -> None:
        formats = self._find_socket_formats(scope, get_query_model(scope))
        if not formats:
            return await self.app(scope, receive, send)
        runtime = await self.runtime_provider.get_runtime()
        headers = self.header_classifier.classify_headers(
            scope["headers"], scope.get("query_string", b"")
        )
        try:
            auth_result = await self._auth.identify(runtime, scope, headers.credentials)
        except (HTTPException, KeyError, AttributeError, AssertionError):
            # `authorize` may be written for HTTP alone: it reads the method, or state that an HTTP
            # middleware sets, or builds a `Request`. The app still checks its own sockets.
            auth_result = identify_by_credentials(scope, headers.credentials, may_reuse=False)
        session = SocketSession(runtime, auth_result, formats, scope, receive, send)
        return await session.run(self.app)

    def _create_hit_authorizer(
        self, request: RequestContext, scope: Scope, headers: RequestHeaders
    ) -> HitAuthorizer | None:
        if self._subrequests is None:
            return None
        return partial(self._subrequests.authorize_hit, scope, headers, request)

    async def _check_caller(
        self, request: RequestContext, call: ModelCall, authorize_hit: HitAuthorizer | None
    ) -> CallerChecks:
        """Authenticate by subrequest, since authenticated callers have priority in the total."""
        assert self._subrequests is not None
        auth_status = await self._subrequests.check_caller(call.scope, call.headers, request)
        if auth_status == "accepted":
            info = request.info
            caller = call.resolve_caller(request.runtime, True, info.parsed_body.user)
            request.set_info(replace(info, caller=caller))
        return CallerChecks(authorize_hit, is_rejected=auth_status == "rejected")

    def _select_host_call_options(
        self, settings: Settings, parsed_body: ParsedRequestBody
    ) -> AdmissionOptions | None:
        """Return None if the app reports all its attempts, so that none covers the entire call."""
        if settings.host_attempts:
            return None
        # A name with no price may be a Router's group, whose calls the callback prices.
        may_be_reported = attempt_reporters and any(
            is_enabled() for is_enabled in attempt_reporters
        )
        route = (parsed_body.api_format.name, parsed_body.model)
        if may_be_reported and self._direct_routes.get(route) is None:
            return _PRICE_OPTIONAL
        return _PRICE_REQUIRED if parsed_body.api_format.needs_price else _PRICE_OPTIONAL

    def _update_caches(self, request: RequestContext, call: ModelCall, app_call: AppCall) -> None:
        """Record what the app's status shows about the caller and the route."""
        runtime, parsed_body, status = (
            request.runtime,
            request.info.parsed_body,
            app_call.status or 0,
        )
        tenant = call.auth_result.identity.tenant
        if 200 <= status < 300:
            if attempt_reporters and request.host_call in request.attempts:
                self._direct_routes.put((parsed_body.api_format.name, parsed_body.model), True)
            if not request.info.caller.is_accepted:
                runtime.caller_auth_cache.accept(tenant)
                # Resolving an authenticated caller stores its names for reports.
                call.resolve_caller(runtime, True, parsed_body.user)
        elif status == 401:
            runtime.caller_auth_cache.reject(tenant)
        if self._subrequests and status in (401, 403, 429):
            self._subrequests.end_lease(call.scope, call.headers, request)


class SenderRequests(Struct):
    # The size of the sender's headers, path and query, of which each info has a copy.
    header_units: int
    # The info and the cache key of each body, by the body's digest.
    requests: dict[bytes, tuple[RequestInfo, CacheKey]] = {}
    # Bodies that differ only in their prompt share one info.
    infos: dict[ParsedRequestBody, RequestInfo] = {}


class RepeatedRequestCache:
    """Maps a sender and a body digest to a cache key, so that a hit needs no parsing.

    A sender is every other input of the key and the caller. The dicts are cleared when full,
    because an LRU cache would make a hit a tenth slower.
    """

    def __init__(self) -> None:
        self._senders: dict[Hashable, SenderRequests] = {}
        self._units = 0
        self._key_version: object = None

    def find_request(
        self, key_version: object, sender: Hashable, digest: bytes
    ) -> tuple[RequestInfo, CacheKey] | None:
        """The returned info is incomplete, and suffices only for `RequestContext.peek`."""
        known = self._senders.get(sender)
        if known is None or self._key_version is not key_version:
            return None
        return known.requests.get(digest)

    def add_request(self, request: RequestContext, sender: Hashable, digest: bytes) -> None:
        info, cache, body = request.info, request.cache, request.info.parsed_body
        if cache.entry is None or not info.caller.is_accepted:
            return
        # These lookups are random, or depend on more than the sender and the body.
        if cache.entry.vary_headers or body.batch or cache.cohort:
            return
        max_units = min(2 * cache.services.settings.cache_max_size + 1000, _MAX_UNITS)
        if self._units >= max_units or self._key_version is not request.key_version:
            self._senders, self._units, self._key_version = {}, 0, request.key_version
        known = self._senders.get(sender)
        if known is None:
            sender_bytes = estimate_size(sender)
            if sender_bytes > MAX_KEY_BYTES:
                return
            known = self._senders[sender] = SenderRequests(sender_bytes // _BYTES_PER_UNIT)
            self._units += _UNITS_PER_SENDER + known.header_units
        summary = ParsedRequestBody(
            body.api_format, body.model, body.cacheability, b"", body.controls, user=body.user
        )
        shared_info = known.infos.get(summary)
        if shared_info is None:
            shared_info = known.infos[summary] = replace(info, parsed_body=summary, headers=[])
            self._units += _UNITS_PER_INFO + known.header_units
        self._units += digest not in known.requests
        known.requests[digest] = (shared_info, cache.key)


async def _deny_caller() -> bool:
    return False


async def _fail_startup(error: ConfigError, scope: Scope, receive: Receive, send: Send) -> None:
    """Stop the server with `lifespan.startup.failed`.

    Starlette builds its middleware inside the lifespan call, where servers take an exception to
    mean that the app has no lifespan, and start anyway.
    """
    if scope["type"] == "lifespan":
        await receive()
        await send({"type": "lifespan.startup.failed", "message": str(error)})
    raise error


def _is_added_by_starlette(app: object) -> bool:
    """Whether `app` wraps Starlette's innermost middleware, as it does in `add_middleware`."""
    while app is not None and not isinstance(app, ExceptionMiddleware):
        app = getattr(app, "app", None)
    return app is not None
