"""Serves hits without entering the proxy, for a caller that it has recently authorized.

The callback stores LiteLLM's result before any hook changes it, so that hooks can run on a hit.
Under a lease, a copy of the final HTTP response is stored too. A lease is granted only if the proxy
has no per-request check, such as a rate limit or a guardrail.
"""

import math
import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from time import perf_counter
from typing import Any, NamedTuple

import litellm
from litellm.integrations.custom_guardrail import CustomGuardrail
from litellm.integrations.custom_logger import CustomLogger
from msgspec.structs import replace
from starlette.types import Message, Scope

from payonce.asgi.authorization_cache import AuthorizationCache
from payonce.cache.controls import (
    compute_vary_digest,
    merge_header_controls,
    parse_cache_directives,
)
from payonce.cache.entry import CacheEntry, Headers, pack_entry, select_replay_headers
from payonce.cache.headers import RequestHeaders, get_header
from payonce.formats.base import ApiFormat
from payonce.formats.meter import ResponseMeter
from payonce.formats.values import Json, as_dict
from payonce.litellm.arguments import Kwargs, get_metadata
from payonce.litellm.base import BaseCallback, get_proxy_server
from payonce.litellm.request_info import InitialCall
from payonce.pipeline.lookup import build_cache_key
from payonce.pipeline.parsing import ParsedRequestBody
from payonce.pipeline.request import RequestContext
from payonce.pipeline.request_info import RequestInfo
from payonce.runtime.runtime import Runtime
from payonce.tenants.callers import ResolvedCaller
from payonce.utils.errors import StoreError

_RESTRICTION_PATTERN = re.compile(
    r"(rpm|tpm|tpd)_limit|max_parallel|throttle|guardrail|policies|pipelines"
)
_INSPECTING_HOOKS = (
    "async_pre_call_hook",
    "async_moderation_hook",
    "async_pre_call_deployment_hook",
)
# LiteLLM's built-in hooks only enforce limits that `_has_restriction` finds in the auth object.
_BUILTIN_HOOK_MODULES = (
    "litellm.proxy.hooks.",
    "litellm_enterprise.proxy.hooks.",
    "litellm.router",
    "payonce.",
)


def get_lease_ttl(
    auth: Any, api_format: ApiFormat, kwargs: Kwargs, deployments: list[Json]
) -> float:
    """Return the maximum lease duration in seconds. No lease is granted if it is not positive."""
    settings = getattr(get_proxy_server(), "general_settings", {})
    applied = {
        name: get_metadata(kwargs).get(name) for name in ("guardrails", "applied_guardrails")
    }
    sources = [vars(auth), settings, applied, kwargs.get("guardrails") and {"guardrails": True}]
    sources += [deployment["litellm_params"] for deployment in deployments]
    if any(map(_has_restriction, sources)) or any(map(_inspects_requests, litellm.callbacks)):
        return 0
    # A hook that rewrites the prompt may rewrite it differently next time.
    client_body = as_dict(as_dict(kwargs.get("proxy_server_request")).get("body"))
    if any(client_body.get(name) != kwargs.get(name) for name in api_format.prompt_fields):
        return 0
    return _get_expiry_time(auth) - time.time()


def _get_expiry_time(auth: Any) -> float:
    """Return the earlier of the key's `expires` and the JWT's `exp`, as a Unix time."""
    jwt_expiry = as_dict(vars(auth).get("jwt_claims")).get("exp")
    try:
        expiry_time = math.inf if jwt_expiry is None else float(jwt_expiry)
    except (TypeError, ValueError):
        return 0
    expires = auth.expires
    if isinstance(expires, str):
        expires = datetime.fromisoformat(expires)
    if expires is None:
        return expiry_time
    return min(expiry_time, float(expires.replace(tzinfo=expires.tzinfo or UTC).timestamp()))


def _has_restriction(settings: object, depth: int = 2) -> bool:
    """Match keys by name, `depth` levels down, since metadata and budget tables contain limits."""
    for name, value in as_dict(settings).items():
        if value is None or value is False or value in ([], {}, ""):
            continue
        if _RESTRICTION_PATTERN.search(str(name)) or (depth and _has_restriction(value, depth - 1)):
            return True
    return False


def _inspects_requests(callback: object) -> bool:
    if isinstance(callback, CustomGuardrail):
        return bool(callback.default_on)
    if isinstance(callback, BaseCallback) or not isinstance(callback, CustomLogger):
        return False
    callback_class = type(callback)
    if callback_class.__module__.startswith(_BUILTIN_HOOK_MODULES):
        return (
            "dynamic_rate" in callback_class.__module__
            or "RateLimitingCheck" in callback_class.__name__
        )
    return any(
        getattr(callback_class, hook) is not getattr(CustomLogger, hook)
        for hook in _INSPECTING_HOOKS
    )


# Custom authentication may read any header, so the lease key includes all headers but these.
_PER_REQUEST_HEADERS = frozenset(
    {
        *(b"content-length", b"cache-control", b"x-request-id", b"x-correlation-id"),
        *(b"traceparent", b"tracestate", b"baggage", b"sentry-trace", b"x-amzn-trace-id"),
        *(b"x-litellm-call-id", b"x-litellm-trace-id", b"x-stainless-retry-count"),
    }
)
# Larger embedding batches are rarely repeated exactly, and copies would evict their vectors.
_MAX_COPIED_INPUTS = 16


class AuthLease(NamedTuple):
    caller: ResolvedCaller
    # The route to which the proxy resolved the model name for this caller.
    route: object


class LeaseRenewal:
    """Serves one request from its caller's lease, or else renews the lease and stores a copy."""

    def __init__(
        self,
        runtime: Runtime,
        leases: AuthorizationCache[AuthLease],
        scope: Scope,
        request_target: object,
        headers: RequestHeaders,
        parsed_body: ParsedRequestBody,
    ) -> None:
        self._runtime = runtime
        self._leases = leases
        self._all_headers = scope["headers"]
        self._request_target = request_target
        self._headers = headers
        # A copy is a complete response, so embeddings are not split by input.
        self._parsed_body = replace(parsed_body, batch=None)
        self._started = perf_counter()
        stable_headers = tuple(
            [pair for pair in scope["headers"] if pair[0] not in _PER_REQUEST_HEADERS]
        )
        address = (scope.get("client") or "?")[0]
        self._lease_key = (
            stable_headers,
            address,
            request_target,
            parsed_body.model,
            parsed_body.user,
        )
        self._lease: AuthLease | None = None
        self._lease_ttl = 0.0
        # The deployments' models, so that purging one of them also deletes the copy.
        self._models: tuple[str, ...] = ()
        self._generation: bytes | None = None
        self._response_headers: Headers = []
        self._meter: ResponseMeter | None = None

    async def find_leased_hit(self) -> tuple[RequestContext, CacheEntry] | None:
        lease = self._leases.get(self._lease_key, self._runtime.cache_config.key_changes)
        if lease is None:
            return None
        request = RequestContext(self._runtime, self._build_request_info(lease), self._started)
        entry = await request.peek()
        return None if entry is None else (request, entry)

    def evaluate_request(
        self,
        auth: Any,
        call: InitialCall,
        deployments: list[Json],
        info: RequestInfo,
        route: object,
    ) -> None:
        """Decide whether this request, which the proxy has authorized, qualifies for a lease."""
        self._lease_ttl = get_lease_ttl(auth, call.api_format, call.kwargs, deployments)
        # A purge by model must find the entry and its copy under the same name.
        if self._lease_ttl > 0 and info.parsed_body.model == self._parsed_body.model:
            self._lease = AuthLease(info.caller, route)
            models = [deployment["litellm_params"].get("model") for deployment in deployments]
            self._models = tuple(filter(None, [call.kwargs.get("model"), *models]))
        else:
            self._leases.end(self._lease_key)

    async def read_generation(self) -> None:
        """Call before the lookup, so that any later purge prevents the copy from being stored."""
        if self._lease:
            with suppress(StoreError):
                self._generation = await self._runtime.store.cache.get_generation()

    async def on_message(self, message: Message, request: RequestContext | None) -> None:
        if message["type"] == "http.response.start":
            self._on_start(message["status"], list(message.get("headers", ())), request)
        elif message["type"] == "http.response.body" and self._meter and request:
            self._meter.feed(bytes(message.get("body", b"")))
            if not message.get("more_body"):
                self._meter.end()
                with suppress(StoreError):
                    await self._store_copy(request, self._meter)

    def _on_start(self, status: int, headers: Headers, request: RequestContext | None) -> None:
        if status in (401, 403, 429):
            self._leases.end(self._lease_key)
        elif self._lease and request and status < 300:
            self._leases.grant(self._lease_key, self._lease, self._started, self._lease_ttl)
            if _should_store_copy(request):
                buffer_limit = self._runtime.settings.cache_max_entry_bytes
                encoding = get_header(headers, b"content-encoding")
                self._meter = ResponseMeter(
                    self._parsed_body.api_format, encoding, buffer_limit=buffer_limit
                )
                self._response_headers = headers

    async def _store_copy(self, request: RequestContext, meter: ResponseMeter) -> None:
        """The copy has the id and the deadline of the request's cache entry."""
        runtime, entry, body = self._runtime, request.cache.entry, meter.body
        directives = parse_cache_directives(self._response_headers)
        if entry is None or body is None or self._lease is None or self._generation is None:
            return
        ttl = min(entry.expires_at - runtime.clock(), directives.lifetime or float("inf"))
        if (
            meter.uncacheable_reason not in (None, "tool_call")
            or directives.rejection_reason
            or ttl <= 0
        ):
            return
        key = build_cache_key(runtime.key_scope, self._build_request_info(self._lease))
        copy = replace(
            entry,
            expires_at=runtime.clock() + ttl,
            headers=select_replay_headers(self._response_headers, body),
            body=body,
            vary_headers=directives.vary_headers,
            vary_digest=compute_vary_digest(self._all_headers, directives.vary_headers),
        )
        tenant = self._lease.caller.tenant or ""
        await runtime.store.cache.put(
            key.name,
            pack_entry(copy, key),
            tenant,
            ttl,
            self._generation,
            response_models=self._models,
            response_id=_get_response_id(request),
        )

    def _build_request_info(self, lease: AuthLease) -> RequestInfo:
        headers = self._headers
        controls = merge_header_controls(self._parsed_body.controls, headers.controls)
        request_target = (self._request_target, headers.credentials, lease.route)
        return RequestInfo(
            self._parsed_body,
            self._runtime.callers.assign_session(lease.caller, headers.session_name),
            controls,
            headers.keyed,
            request_target,
            self._all_headers,
        )


def _get_response_id(request: RequestContext) -> str | None:
    """Return the id of a provider-stored response, so that its deletion also deletes the copy."""
    if request.attempts and request.info.parsed_body.api_format.stores_responses:
        return request.attempts[-1].record.provider_response_id
    return None


def _should_store_copy(request: RequestContext) -> bool:
    if request.info.parsed_body.api_format.stores_responses and not _get_response_id(request):
        return False
    cache = request.cache
    if cache.has_samples:
        return False
    batch = request.info.parsed_body.batch
    if cache.outcome == "bypass":
        matches_entry = cache.reason == "no_cache"
    else:
        # A hit on the copy reports the entry's cost as saved, so that must cover the same inputs.
        matches_entry = batch is None or cache.outcome == "miss"
    return matches_entry and (batch is None or len(batch.lengths) <= _MAX_COPIED_INPUTS)
