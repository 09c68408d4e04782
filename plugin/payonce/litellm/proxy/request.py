"""The state of one HTTP request in the proxy. The callback adds its caller and its first call."""

from contextlib import suppress
from contextvars import ContextVar
from string import punctuation
from time import perf_counter
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec.structs import replace
from starlette.types import Message, Scope, Send

from payonce.asgi.auth import identify_by_credentials
from payonce.asgi.connection import ClientConnection
from payonce.asgi.responses import get_cors_headers, refuse_request, send_refusal
from payonce.budget.refusal import Refused
from payonce.cache.controls import NO_CONTROLS, merge_header_controls
from payonce.cache.entry import CacheEntry
from payonce.cache.headers import HeaderClassifier, get_header, hash_credentials
from payonce.config.settings import Settings
from payonce.formats import ApiEndpoint
from payonce.formats.base import ApiFormat
from payonce.formats.meter import ResponseMeter, is_accepted
from payonce.formats.values import Json, as_dict, as_str
from payonce.litellm import arguments, deployments
from payonce.litellm.arguments import Kwargs
from payonce.litellm.proxy import callers
from payonce.litellm.proxy.lease import LeaseRenewal
from payonce.litellm.refusal import build_client_refusal
from payonce.litellm.request_info import InitialCall
from payonce.pipeline.parsing import build_unreadable_body
from payonce.pipeline.request import RequestContext
from payonce.pipeline.request_info import RequestInfo
from payonce.runtime.runtime import Runtime

# Splits a JSON object into raw fields without decoding their values.
_split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_NOT_REPORTED = "unseen"

current_proxy_request: ContextVar["ProxyRequest | None"] = ContextVar(
    "payonce_client", default=None
)


def find_proxy_request(kwargs: Kwargs) -> "ProxyRequest | None":
    """Return the proxy request that owns this call, or None for an auxiliary call."""
    proxy_request = current_proxy_request.get()
    return proxy_request if proxy_request is not None and proxy_request.owns_call(kwargs) else None


def get_current_auth(kwargs: Kwargs) -> Any:
    """Return the auth object of the current proxy request, or else the one in `kwargs`."""
    proxy_request = current_proxy_request.get()
    if proxy_request is not None and proxy_request.is_open and proxy_request.auth is not None:
        return proxy_request.auth
    return callers.get_auth(kwargs)


def build_request_target(settings: Settings, scope: Scope) -> object:
    """Include the port, so that proxies that share a directory by default do not share entries."""
    server = None if settings.is_store_chosen else scope.get("server")
    return (scope["path"], scope.get("query_string"), server and server[1])


class ProxyRequest:
    """LiteLLM parses the request, so `body` is read only for the fields that LiteLLM removes."""

    def __init__(
        self,
        runtime: Runtime,
        header_classifier: HeaderClassifier,
        scope: Scope,
        send: Send,
        endpoint: ApiEndpoint | None = None,
        connection: ClientConnection | None = None,
        body: bytes | None = None,
        renewal: LeaseRenewal | None = None,
    ) -> None:
        self.context: RequestContext | None = None
        self.endpoint = endpoint
        self.path: str = scope["path"]
        self._runtime = runtime
        self._header_classifier = header_classifier
        self._scope = scope
        self._send = send
        self._connection = connection
        self._body = body
        self._renewal = renewal
        self._started = perf_counter()
        self.auth: Any = None
        self._call_id: str | None = None
        self._status: int | None = None
        self._uncacheable_reason: str | None = _NOT_REPORTED
        self.is_open = True
        self._is_replaced = False
        self._usage_filter: ResponseMeter | None = None

    def set_auth(self, auth: Any, call_id: str | None) -> None:
        if self.auth is None:
            self.auth = auth
            self._call_id = call_id

    def owns_call(self, kwargs: Kwargs) -> bool:
        if not self.is_open:
            return False
        if self.auth is None and "/queue/" in self.path and "proxy_server_request" in kwargs:
            self.auth = callers.build_queue_auth(kwargs)
            # The queue route skips the proxy's checks, so disable caching.
            self._body = None
        if self.auth is None:
            return False
        if self._call_id is None:
            return "proxy_server_request" in kwargs or "litellm_logging_obj" in kwargs
        # Some releases assign a new call id when they translate a Gemini call to a chat call.
        is_gemini = self.endpoint is not None and self.endpoint.api_format.name == "gemini_generate"
        has_same_id = self._call_id == kwargs.get("litellm_call_id")
        return has_same_id or (is_gemini and "proxy_server_request" in kwargs)

    async def open_context(self, call: InitialCall, router: Any) -> RequestContext | None:
        """The cache key covers both the client's body and the changes by the proxy's hooks.

        Return None if this request ended, or another call opened it, while `call` was parsed.
        """
        runtime, scope, auth = self._runtime, self._scope, self.auth
        removed_fields = self._find_removed_fields(call.body)
        parsed_body = await call.parse_body(runtime, removed_fields or {})
        if self.context or not self.is_open:
            return None
        headers = self._header_classifier.classify_headers(
            scope["headers"], scope.get("query_string", b"")
        )
        level_and_name = callers.resolve_tenant(auth, runtime.settings.litellm_tenant)
        level, tenant = level_and_name or ("key", "+".join(hash_credentials(headers.credentials)))
        tenant = tenant or auth.team_id or ""
        may_reuse = bool(tenant) and removed_fields is not None
        caller = callers.resolve_caller(
            runtime, auth, call.kwargs, tenant or "anonymous", may_reuse=may_reuse
        )
        if self.endpoint:
            # A route may call LiteLLM in a different format from that of its response.
            parsed_body = replace(parsed_body, api_format=self.endpoint.api_format)
        # Custom authentication may assign one key to callers that differ by user or team.
        tenant_scope = (level, auth.user_id, auth.team_id) if level == "key" else level
        added = self._header_classifier.classify_headers(arguments.get_extra_headers(call.kwargs))
        route = (tenant_scope, call.route, added.keyed, hash_credentials(added.credentials))
        session_name = headers.session_name or as_str(call.kwargs.get("litellm_session_id"))
        info = RequestInfo(
            parsed_body,
            runtime.callers.assign_session(caller, session_name),
            merge_header_controls(parsed_body.controls, headers.controls),
            headers.keyed,
            (build_request_target(runtime.settings, scope), route),
            scope["headers"],
            call.call_id,
        )
        self.context = RequestContext(runtime, info, self._started)
        if self._connection:
            self._connection.watch(self.context.wait_while_detached)
        if self._renewal and router and may_reuse:
            group_deployments = deployments.list_deployments(router, parsed_body.model)
            self._renewal.evaluate_request(auth, call, group_deployments, info, route)
        return self.context

    async def look_up_cache(self) -> CacheEntry | None:
        assert self.context is not None
        if self._renewal:
            await self._renewal.read_generation()
        return await self.context.look_up()

    def set_uncacheable_reason(self, uncacheable_reason: str | None) -> None:
        self._uncacheable_reason = uncacheable_reason

    def hide_usage(self, api_format: ApiFormat) -> None:
        """Remove the usage chunk, which payonce requested, from a pass-through's stream."""
        self._usage_filter = ResponseMeter(api_format, hide_usage=True)

    async def send(self, message: Message) -> None:
        if self._is_replaced:
            return
        request = self.context
        if message["type"] == "http.response.start":
            self._status = status = message["status"]
            if request and request.refusal and status >= 400:
                # LiteLLM reports the first error, although the refusal ended the request.
                await self._send_refusal(message.get("headers", ()))
                return
            if request is None and status == 500 and self._is_malformed():
                await self._reject_malformed()
                return
            if request:
                added_headers = request.build_response_headers(status)
                message = {**message, "headers": [*message.get("headers", ()), *added_headers]}
            if self._usage_filter and get_header(message.get("headers", ()), b"content-length"):
                self._usage_filter = None
        elif self._usage_filter and self._status == 200:
            chunk = self._usage_filter.feed(message.get("body", b""))
            if not message.get("more_body"):
                chunk += self._usage_filter.end()
            message = {**message, "body": chunk}
        if self._renewal:
            await self._renewal.on_message(message, request)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.close()
        await self._send(message)

    async def send_pending_refusal(self) -> bool:
        """Send an unsent refusal. Return whether the client has received one."""
        if self._status is None and self.context and self.context.refusal:
            await self._send_refusal()
        elif self._status is None and self._is_malformed():
            await self._reject_malformed()
        return self._is_replaced

    async def _send_refusal(self, headers: Any = ()) -> None:
        assert self.context is not None and self.context.refusal is not None
        self._is_replaced = True
        self.is_open = False
        headers = get_cors_headers(headers)
        if call_id := self.context.info.host_request_id:
            # A client can choose the id, and a header value must not contain control characters.
            headers.append((b"x-litellm-call-id", quote(call_id, safe=punctuation).encode()))
        await refuse_request(
            self._send, self.context, build_client_refusal(self.context.refusal), headers
        )

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        request = self.context or self._create_host_response_context()
        if request is None:
            return
        uncacheable_reason = self._uncacheable_reason
        if uncacheable_reason == _NOT_REPORTED:
            # No call reported its end: it was a pass-through, was interrupted, or was never made.
            last = request.attempts[-1] if request.attempts else None
            is_truncated = last is not None and last.meter is not None and not last.succeeded
            uncacheable_reason = "cut" if is_truncated else None
        request.close(self._status, is_accepted(self._status, uncacheable_reason))

    def _is_malformed(self) -> bool:
        """LiteLLM responds with 500 to JSON that is not an object, which client SDKs then retry."""
        is_object = self._body is None or self._body.lstrip()[:1] == b"{"
        return not (is_object or self._runtime.is_observe_mode)

    async def _reject_malformed(self) -> None:
        assert self.endpoint is not None
        self._is_replaced = True
        self._status = 400
        refusal = Refused("The body is not a JSON object.", code="invalid_request", status=400)
        await send_refusal(self._send, self.endpoint.api_format, refusal, [])

    def _create_host_response_context(self) -> RequestContext | None:
        """For a model request that the proxy rejected itself, for example for an invalid key."""
        if self.endpoint is None:
            return None
        runtime, scope = self._runtime, self._scope
        level_and_name = self.auth and callers.resolve_tenant(
            self.auth, runtime.settings.litellm_tenant
        )
        if level_and_name:
            caller = callers.resolve_caller(
                runtime, self.auth, {}, level_and_name[1], may_reuse=False
            )
        else:
            headers = self._header_classifier.classify_headers(
                scope["headers"], scope.get("query_string", b"")
            )
            auth_result = identify_by_credentials(scope, headers.credentials, may_reuse=False)
            caller = auth_result.resolve_caller(runtime, is_accepted=False)
        info = RequestInfo(build_unreadable_body(self.endpoint, ""), caller, NO_CONTROLS)
        return RequestContext(runtime, info, self._started, "answered_by_host")

    def _find_removed_fields(self, body: Json | str) -> Json | None:
        """Return the client's fields that are missing from `body`, or None if they are unknown."""
        raw = self._body
        self._body = None
        if raw is None:
            return None
        with suppress(ValueError, RecursionError):
            fields = _split_fields(raw)
            removed_names = fields.keys() - as_dict(body).keys()
            return {name: msgspec.json.decode(fields[name]) for name in removed_names}
        return None
