"""Who is calling `payonce serve`, and the evidence that authorizes a cache hit for them."""

from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from payonce.asgi.auth import AuthResult, CallerAuthenticator
from payonce.asgi.authorization_cache import AuthorizationCache, LeaseKey
from payonce.asgi.subrequest import AuthDecision, SubrequestAuthorizer, get_other_headers
from payonce.cache.entry import CacheEntry
from payonce.cache.headers import Credentials, RequestHeaders, get_header, is_credential_name
from payonce.config.settings import Settings
from payonce.pipeline.request import RequestContext
from payonce.runtime.runtime import Runtime
from payonce.sidecar.credentials import find_credentials, get_query_fields, is_placeholder
from payonce.sidecar.success_log import MAX_AGE_SECONDS, SuccessLog

# How long a 2xx authorizes a caller that sent a secret. For others it is MAX_AGE_SECONDS.
_SECRET_MAX_AGE_SECONDS = 60
# Machines that share a Redis have slightly different clocks.
_MAX_CLOCK_SKEW_SECONDS = 5
# If the auth route is inconclusive, a caller's hits query it at most at this interval.
_MIN_LEASE_SECONDS = 1
# A restricted key, or no such route.
_INCONCLUSIVE_STATUSES = (403, 404, 405)
# Scope key: the request, and the entry that it gets in place of the upstream's 2xx response.
_DEFERRED_HIT = "payonce.deferred_hit"


class KeylessAuth(CallerAuthenticator):
    """`--auth none`: the tenant is the client's address, whatever credentials it sends."""

    def __init__(self) -> None:
        self.mode = "none"

    async def identify(
        self, runtime: Runtime, scope: Scope, credentials: Credentials
    ) -> AuthResult:
        return self._identify_unnamed(runtime, scope, (), may_reuse=True, is_verified=True)


class UpstreamAuth(CallerAuthenticator):
    """The default: the tenant is the caller's credential or address, and the upstream decides."""

    def __init__(self, target: str) -> None:
        self.mode = "subrequest"
        self._target = target

    def create_subrequests(self, app: ASGIApp, settings: Settings) -> SubrequestAuthorizer:
        return UpstreamAuthorizer(app, settings, SuccessLog(self._target))

    async def identify(
        self, runtime: Runtime, scope: Scope, credentials: Credentials
    ) -> AuthResult:
        if len(credentials) == 1 and not is_placeholder(credentials[0][1]):
            return self._identify_unnamed(runtime, scope, credentials, may_reuse=True)
        fields = find_credentials(scope["headers"], scope.get("query_string", b""))
        secrets = tuple(fields.get_tenant_secrets())
        auth_result = self._identify_unnamed(runtime, scope, secrets, may_reuse=True)
        if auth_result.payers and all(is_placeholder(value) for _, value in credentials):
            # Browsers send several tokens or cookies, and must not share one `per: key` budget.
            return auth_result._replace(identity=auth_result.identity.copy_with(key=None))
        return auth_result


class UpstreamAuthorizer(SubrequestAuthorizer):
    """Uses the auth route or, if that is inconclusive, a recent 2xx to a real request."""

    def __init__(self, app: ASGIApp, settings: Settings, successes: SuccessLog) -> None:
        super().__init__(app, settings)
        self.leases = AuthorizationCache[bool](max(settings.auth_lease, _MIN_LEASE_SECONDS))
        self._successes = successes

    async def authorize_hit(
        self, scope: Scope, headers: RequestHeaders, request: RequestContext
    ) -> bool:
        decision = await self.check_caller(scope, headers, request)
        if decision == "unsure" and request.cache.entry and _is_sampled_reuse(request):
            scope[_DEFERRED_HIT] = (request, request.cache.entry)
        return decision == "accepted"

    def wrap_call(
        self,
        app: ASGIApp,
        send: Send,
        scope: Scope,
        headers: RequestHeaders,
        request: RequestContext,
    ) -> tuple[ASGIApp, Send]:
        runtime = request.runtime
        if not runtime.cache_config.current.enabled:
            return app, send
        name = self._successes.build_name(
            runtime.digests, self._build_lease_key(scope, headers, request)
        )

        async def record_status(message: Message, app_send: Send) -> None:
            if 200 <= message["status"] < 300:
                await self._successes.record_success(runtime.store.cache, name, runtime.clock())
            elif message["status"] in (401, 403):
                self.end_lease(scope, headers, request)
                await self._successes.record_rejection(runtime.store.cache, name)
            await app_send(message)

        def call_app(app_scope: Scope, receive: Receive, app_send: Send) -> Awaitable[None]:
            # Before the response is stored, because the requests that joined it need the evidence.
            def send_message(message: Message) -> Awaitable[None]:
                return (
                    record_status(message, app_send) if "status" in message else app_send(message)
                )

            return app(app_scope, receive, send_message)

        deferred_request, entry = scope.pop(_DEFERRED_HIT, (None, None))
        if deferred_request is request:
            send = _replace_successful_response(send, request, entry)
        return call_app, send

    async def _authorize_caller(
        self, scope: Scope, headers: RequestHeaders, request: RequestContext
    ) -> tuple[AuthDecision, float]:
        runtime, query = request.runtime, scope.get("query_string", b"")
        fields = find_credentials(scope["headers"], query)
        other_fields = [pair for pair in fields.all_fields if pair not in fields.tenant_fields]
        for pair in get_other_headers(headers) + get_query_fields(query):
            if not is_credential_name(pair[0]):
                other_fields.append(pair)
        result = await self.route.check_credentials(scope, fields.tenant_fields, other_fields)
        if result.is_authorized:
            return "accepted", self._get_lease_seconds(result)
        if result.status == 401:
            return "rejected", 0
        is_open = result.status < 300 or result.rejects_invalid is False
        if not (is_open or result.status in _INCONCLUSIVE_STATUSES):
            return "unsure", 0
        name = self._successes.build_name(
            runtime.digests, self._build_lease_key(scope, headers, request)
        )
        success_time = await self._successes.get_success_time(runtime.store.cache, name)
        if success_time is None:
            return "unsure", 0
        age = runtime.clock() - success_time
        max_age = _SECRET_MAX_AGE_SECONDS if fields.has_secret else MAX_AGE_SECONDS
        if not -_MAX_CLOCK_SKEW_SECONDS <= age <= max_age:
            return "unsure", 0
        return "accepted", max_age - age

    def _build_lease_key(
        self, scope: Scope, headers: RequestHeaders, request: RequestContext
    ) -> LeaseKey:
        info = request.info
        fields = find_credentials(scope["headers"], scope.get("query_string", b""))
        host = get_header(headers.keyed, b"host")
        key = (info.caller.tenant, fields.all_fields, host, scope["path"], info.parsed_body.model)
        if fields.has_placeholder:
            # Anyone can send a placeholder, so the upstream may have accepted the address.
            return (*key, (scope.get("client") or ("",))[0])
        return key


def _is_sampled_reuse(request: RequestContext) -> bool:
    runtime, info = request.runtime, request.info
    model, service = info.parsed_body.model, info.parsed_body.api_format.service
    policy = runtime.cache_rules.resolve_policy(
        runtime.cache_config.current, info.caller, model, service
    )
    is_allowed = "any_temperature" in policy.flags and service == "chat"
    return is_allowed or info.parsed_body.cacheability.sampling_reason is not None


def _replace_successful_response(send: Send, request: RequestContext, entry: CacheEntry) -> Send:
    """Return a `send` that sends `entry` instead of a 2xx response, and passes others on."""
    is_replaced = False

    async def send_entry(message: Message) -> None:
        nonlocal is_replaced
        if message["type"] == "http.response.start" and 200 <= message["status"] < 300:
            is_replaced = True
            age = max(request.runtime.clock() - entry.stored_at, 0)
            headers = [*entry.headers, *request.build_response_headers(entry.status)]
            headers.append((b"age", b"%d" % age))
            await send({"type": "http.response.start", "status": entry.status, "headers": headers})
        elif not is_replaced:
            await send(message)
        elif message["type"] == "http.response.body" and not message.get("more_body"):
            # Not earlier, or the client would disconnect before the upstream reports usage.
            await send({"type": "http.response.body", "body": entry.body})

    return send_entry
