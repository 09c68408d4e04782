"""One request to LiteLLM, including the calls of its retries and fallbacks."""

import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import litellm

from payonce.budget.refusal import Refused
from payonce.cache.entry import CacheEntry
from payonce.formats.base import ApiFormat
from payonce.formats.meter import ResponseMeter, is_accepted
from payonce.formats.values import Json, as_dict, as_str, parse_count
from payonce.litellm import arguments, call_types, deployments, request_info
from payonce.litellm.arguments import Kwargs
from payonce.litellm.base import BaseCallback
from payonce.litellm.embeddings import PartialEmbeddingCall
from payonce.litellm.proxy import callers
from payonce.litellm.proxy.request import ProxyRequest, get_current_auth
from payonce.litellm.refusal import LiteLLMRefusal, get_client_status
from payonce.pipeline.attempt import Attempt
from payonce.pipeline.context import get_open_request
from payonce.pipeline.plan import AdmissionOptions
from payonce.pipeline.request import RequestContext
from payonce.pipeline.storing import UpstreamResponse
from payonce.runtime.runtime import Runtime

_ALIASED_FORMATS = ("openai_chat", "openai_completions")
_RETRY_POLICY_PARAMS = ("retry_policy", "context_window_fallback_dict")


class RoutedRequest:
    """Its context is closed by `proxy_request`, by an enclosing middleware, or else by this object.

    `router_kwargs` are the arguments of the Router or `fallbacks=` call that makes its calls.
    """

    def __init__(
        self,
        callback: BaseCallback,
        proxy_request: ProxyRequest | None = None,
        router_kwargs: Kwargs | None = None,
        router: Any = None,
    ) -> None:
        self.router = router
        self._callback = callback
        self._proxy_request = proxy_request
        self._is_routed = router_kwargs is not None
        self._model = as_str(as_dict(router_kwargs).get("model"))
        self._connection = (
            None if router_kwargs is None else arguments.get_connection_params(router_kwargs)
        )
        self._context: RequestContext | None = None
        # Listed for the cache key, and reused to price the first attempt.
        self._group_deployments: list[Json] = []
        self._is_middleware_owned = False
        self._may_store = True
        self._is_lookup_done = False
        self._is_in_router = router is not None
        self._uncacheable_reason: str | None = "error"
        self._retries_left = 0

    def __del__(self) -> None:
        """LiteLLM has no hook for the end of its own retries."""
        self._defer_close()

    @property
    def context(self) -> RequestContext:
        assert self._context is not None, "a request is opened by its first call"
        return self._context

    @property
    def is_open(self) -> bool:
        return self._context is None or self._context.is_open

    @property
    def refusal(self) -> Refused | None:
        return self._context.refusal if self._context else None

    @property
    def is_observe_mode(self) -> bool:
        return self.context.runtime.is_observe_mode

    def defer_callback(self, callback: Callable[[], object]) -> None:
        """Queue `callback` for later, because `__del__` must not acquire a lock."""
        self.context.runtime.deferred_callbacks.append(callback)

    def close_with_stream(self, stream: object, *, is_routed: bool) -> None:
        """Close this request if `stream`, the caller's result, is garbage-collected before its end.

        `__del__` may never run, because a pooled connection retains the call's context variables.
        `is_routed` is true for the result of a Router or `fallbacks=`, and false for a call's.
        """
        # A strong reference would leak `stream`, which a refusal's traceback can refer to.
        request_ref = weakref.ref(self)

        def close_request() -> None:
            if request := request_ref():
                request._defer_close()

        if self._owns_context and is_routed == self._is_routed:
            weakref.finalize(stream, close_request)

    def _defer_close(self) -> None:
        if self._context and self._context.is_open and self._owns_context:
            self.defer_callback(partial(_close_context, self._context, "cut"))

    async def open(
        self,
        runtime: Runtime,
        call_type: str,
        api_format: ApiFormat,
        kwargs: Kwargs,
        body: Json | str,
        *,
        is_large: bool,
    ) -> None:
        """Create the request context on the first call; later calls reuse it.

        `body` is the parsed JSON, or an error message if parsing failed. If `is_large`, it is
        analyzed in a thread, and a concurrent call may create the context meanwhile.
        """
        self._is_in_router = self._is_in_router or "model_group" in arguments.get_metadata(kwargs)
        if self._context is not None:
            return
        if self._proxy_request and self._proxy_request.context:
            # The proxy has split the client's request, and the cache key covers only the first
            # part.
            self._context = self._proxy_request.context
            self._may_store = False
            self._is_lookup_done = True
            return
        if self._proxy_request is None:
            self._context = get_open_request()
        if self._context is not None:
            self._is_middleware_owned = True
            self._may_store = False
            self._is_lookup_done = True
            self._model = self._model or as_str(kwargs.get("model"))
            await self._context.mark_attempts_reported(api_format)
            return
        if self._proxy_request and not self._is_routed:
            metadata = arguments.get_metadata(kwargs)
            self._model = as_str(
                metadata.get("original_model_group") or metadata.get("model_group")
            )
        self._model = self._model or as_str(kwargs.get("model"))
        route_key = self._build_route_key(api_format, kwargs)
        call = request_info.InitialCall(api_format, self._model, kwargs, body, route_key, is_large)
        if proxy_request := self._proxy_request:
            context = await proxy_request.open_context(call, self._router)
            if context is None:
                if proxy_request.context is None:
                    # The call has outlived its proxy request, so it needs a context of its own.
                    self._proxy_request = None
                await self.open(runtime, call_type, api_format, kwargs, body, is_large=is_large)
                return
            self._context = context
        else:
            info = await request_info.build_request_info(
                runtime, self._callback.header_classifier, call, get_current_auth(kwargs)
            )
            if self._context is not None:
                return
            self._context = RequestContext(runtime, info, perf_counter())
        if not call_types.is_cacheable(call_type):
            self._is_lookup_done = True
            self._context.bypass_cache("other_route")

    async def look_up_cache(self, *, can_serve: bool) -> CacheEntry | None:
        """Only the first call of a request looks up the cache."""
        if self._is_lookup_done:
            return None
        self._is_lookup_done = True
        request = self.context
        if not can_serve and self._callback.is_caching:
            request.bypass_cache("unwatched_route")
            return None
        if self._proxy_request:
            return await self._proxy_request.look_up_cache()
        # A stream may never be consumed, so streaming requests do not join a single flight.
        return await request.look_up(join=not request.info.parsed_body.cacheability.streamed)

    def on_cache_hit(self, started: float) -> None:
        self.context.record_latency(started)
        self._set_uncacheable_reason(None)
        if not self._is_routed:
            self.close()

    def record_latency(self, started: float) -> None:
        if len(self.context.attempts) == 1 and not self._is_middleware_owned:
            self.context.record_latency(started)

    def split_embeddings(
        self, kwargs: Kwargs, body: Json, *, is_wrapped: bool
    ) -> PartialEmbeddingCall | None:
        """Return None unless this is an embeddings request that is cached per input."""
        request = self.context
        if self._is_middleware_owned or request.info.parsed_body.batch is None:
            return None
        # Only the `calls` patch can merge cached vectors into the result.
        may_split = is_wrapped and not self._is_fallback(kwargs)
        return PartialEmbeddingCall(request, kwargs, body, may_split=may_split)

    async def admit_attempt(
        self, api_format: ApiFormat, kwargs: Kwargs, body: Json | None, options: AdmissionOptions
    ) -> Attempt:
        request = self.context
        is_fallback = self._is_fallback(kwargs)
        alias = arguments.get_model_alias(kwargs)
        if alias and api_format.name in _ALIASED_FORMATS:
            kwargs = {**kwargs, "model": alias}
        if self._proxy_request is None and callers.is_health_check(callers.get_auth(kwargs)):
            options = options._replace(enforce=False)
        transcript = None
        if self._callback.transcript:
            tenant = request.info.caller.identity.tenant
            transcript = partial(_get_transcript, self._callback.transcript, tenant)
        target = deployments.build_target(self._router, kwargs, self._group_deployments)
        self._group_deployments = []
        return await request.admit(
            target,
            body,
            fallback=is_fallback,
            api_format=api_format,
            transcript=transcript,
            options=options,
        )

    def build_refusal(self, refusal: Refused, *, leaves_router: bool = False) -> LiteLLMRefusal:
        in_router = self._is_in_router and not leaves_router
        return LiteLLMRefusal(refusal, self._model, in_router=in_router)

    def get_buffer_limit(self, kwargs: Kwargs) -> int:
        """Return 0 if a middleware stores the response, or another model group sent it."""
        if not self._may_store or self._is_other_model_group(kwargs):
            return 0
        return self.context.cache.max_response_bytes

    async def on_call_end(
        self,
        kwargs: Kwargs,
        error: BaseException | None,
        result_meter: ResponseMeter | None,
        provider_meter: ResponseMeter | None,
        embeddings: PartialEmbeddingCall | None,
    ) -> None:
        """`result_meter` has read LiteLLM's result, and `provider_meter` the original response."""
        uncacheable_reason = (
            "error" if error else _get_uncacheable_reason(result_meter, provider_meter)
        )
        self._set_uncacheable_reason(uncacheable_reason)
        meter = provider_meter or result_meter
        if error is None and meter and self._may_store:
            body = result_meter.body if result_meter and self.get_buffer_limit(kwargs) else None
            if body is None and uncacheable_reason is None and self._is_other_model_group(kwargs):
                uncacheable_reason = "fallback"
            state = meter.state
            response = UpstreamResponse(
                200, [], body, uncacheable_reason, state.model, state.response_id
            )
            if embeddings is None:
                await self.context.store(response)
            else:
                decoded_body = result_meter.decoded_body if result_meter and body else None
                self._set_uncacheable_reason(await embeddings.store(response, decoded_body))
                if embeddings.must_resend:
                    return
        if self._is_routed or not self._owns_context:
            return
        if isinstance(error, Exception) and self._may_be_retried(kwargs):
            self.context.release_lock()
        else:
            self.close()

    def on_call_cancelled(self) -> None:
        """Handle a cancellation during settlement or storage. LiteLLM does not retry it."""
        if not self._is_routed:
            self.close(is_interrupted=True)

    def close(self, *, is_interrupted: bool = False) -> None:
        if self._context and self._owns_context:
            _close_context(self._context, "cut" if is_interrupted else self._uncacheable_reason)

    @property
    def _owns_context(self) -> bool:
        return self._proxy_request is None and not self._is_middleware_owned

    @property
    def _router(self) -> Any:
        return self.router or deployments.get_proxy_router()

    def _is_fallback(self, kwargs: Kwargs) -> bool:
        is_other_model = not self._is_in_router and kwargs.get("model") != self._model
        return bool(kwargs.get("fallback_depth")) or (is_other_model and not self._proxy_request)

    def _is_other_model_group(self, kwargs: Kwargs) -> bool:
        group = arguments.get_metadata(kwargs).get("original_model_group")
        return bool(self._router) and group not in (None, self._model)

    def _set_uncacheable_reason(self, uncacheable_reason: str | None) -> None:
        self._uncacheable_reason = uncacheable_reason
        if self._proxy_request:
            self._proxy_request.set_uncacheable_reason(uncacheable_reason)

    def _build_route_key(self, api_format: ApiFormat, kwargs: Kwargs) -> object:
        """Return the cache key's part that identifies the upstream, but not the deployment."""
        if (
            not self._callback.is_caching
            and self._callback.runtime_provider.settings.mode != "observe"
        ):
            return self._model
        connection = self._connection
        if connection is None:
            connection = arguments.get_connection_params(kwargs)
        self._group_deployments = deployments.list_deployments(self._router, self._model)
        return (
            api_format.name,
            self._model,
            connection,
            deployments.describe_group(self._group_deployments),
        )

    def _may_be_retried(self, kwargs: Kwargs) -> bool:
        """Call once per failed call. LiteLLM makes its retries with `num_retries=0`."""
        num_retries = parse_count(kwargs.get("num_retries") or litellm.num_retries) or 0
        self._retries_left = max(self._retries_left - 1, num_retries)
        has_retries = self._retries_left or any(map(kwargs.get, _RETRY_POLICY_PARAMS))
        return bool(has_retries) and not (self.refusal or self._is_in_router)


def _get_transcript(source: Any, tenant: str, body: Json) -> Any:
    return source(body, tenant)


def _get_uncacheable_reason(
    result_meter: ResponseMeter | None, provider_meter: ResponseMeter | None
) -> str | None:
    if result_meter is None:
        return (
            provider_meter.uncacheable_reason
            if provider_meter and provider_meter.api_format.needs_price
            else None
        )
    # LiteLLM may validly convert a tool call to JSON text, but it also hides bad finish reasons.
    if provider_meter and provider_meter.uncacheable_reason not in (None, "tool_call", "empty"):
        return provider_meter.uncacheable_reason
    return result_meter.uncacheable_reason


def _close_context(request: RequestContext, uncacheable_reason: str | None) -> None:
    status: int | None
    if request.refusal:
        status = get_client_status(request.refusal)
    elif request.attempts:
        status = request.attempts[-1].status
    else:
        status = None if uncacheable_reason == "error" else 200
    request.close(status, is_accepted(status, uncacheable_reason))
