"""The callback that users register. Budget enforcement needs only these public LiteLLM hooks."""

import asyncio
from contextlib import suppress
from typing import Any

import litellm
from litellm.integrations.custom_logger import CustomLogger
from msgspec.structs import replace

from payonce.config.settings import Settings
from payonce.formats.values import Json
from payonce.litellm import call_types, compat, sockets, streams, unadmitted
from payonce.litellm.admission import admit_at_hook
from payonce.litellm.arguments import Kwargs
from payonce.litellm.base import (
    BaseCallback,
    TranscriptSource,
    get_active_callback,
    get_proxy_server,
)
from payonce.litellm.isolation import isolate_hook
from payonce.litellm.patches import calls, http, proxy, rust
from payonce.litellm.prices import read_logged_cost
from payonce.litellm.provider_call import ProviderCall, current_call, get_call_details
from payonce.litellm.proxy import budget_source, callers
from payonce.litellm.proxy.request import current_proxy_request
from payonce.pipeline.context import get_open_request
from payonce.runtime.provider import RuntimeProvider
from payonce.runtime.runtime import Clock
from payonce.utils.concurrency import run_sync
from payonce.utils.log import log


class PayOnceCallback(BaseCallback):
    """Caches, budgets and records LiteLLM's model calls while it is in `litellm.callbacks`.

    `transcript` lets a request that refers to provider-stored history fall back to another
    provider.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        clock: Clock | None = None,
        transcript: TranscriptSource | None = None,
    ) -> None:
        super().__init__(RuntimeProvider(settings, clock), transcript)
        self._has_logged_misconfiguration = False
        compat.install_patches()
        self.warn_if_litellm_cache_enabled()
        if get_proxy_server():
            self.runtime_provider.start()
            proxy.install_proxy_middleware(self.runtime_provider)
            # Check after 1 s, because the proxy has not read the rest of its config file yet.
            with suppress(RuntimeError):
                asyncio.get_running_loop().call_later(1, self._check_configuration)

    def __init_subclass__(cls) -> None:
        """The proxy skips this hook in a class that only inherits it."""
        cls.async_pre_call_hook = cls.async_pre_call_hook  # type: ignore[method-assign]

    @isolate_hook
    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: dict[str, Any], call_type: Any
    ) -> None:
        """Called after the proxy has authenticated a request."""
        auth = user_api_key_dict
        if self.runtime_provider.settings.budget_source == "litellm":
            runtime = await self.runtime_provider.get_runtime()
            await budget_source.load_limits(auth, data, runtime.counters.record_error)
        proxy_request = current_proxy_request.get()
        request = get_open_request()
        if proxy_request:
            proxy_request.set_auth(auth, data.get("litellm_call_id"))
        elif request is None:
            proxy.install_proxy_middleware(self.runtime_provider)
        elif not request.info.caller.may_reuse:
            # A middleware around the proxy owns this request and has not identified its caller.
            caller = callers.resolve_auxiliary_caller(request.runtime, auth, data)
            request.set_info(replace(request.info, caller=caller))
        if call_types.normalize_call_type(call_type) == "pass_through_endpoint":
            if proxy_request:
                await unadmitted.admit_pass_through(self, proxy_request, data)
            else:
                await sockets.attach_call(self, "pass_through_endpoint", data, auth)

    @isolate_hook
    async def async_pre_call_deployment_hook(self, kwargs: Kwargs, call_type: Any) -> Kwargs:
        return await _admit_if_last_hook(self, kwargs, call_type)

    @isolate_hook
    async def async_post_call_success_deployment_hook(
        self, request_data: Kwargs, response: Any, call_type: Any
    ) -> None:
        call = _find_unobserved_call(request_data, call_type)
        if call and not streams.is_stream(response):
            await call.on_result(response, request_data)

    @isolate_hook
    async def async_post_call_failure_deployment_hook(
        self, request_data: Any, exception: Exception, call_type: Any, fallback_depth: Any = None
    ) -> None:
        call = _find_unobserved_call(request_data, call_type)
        if call:
            await call.on_end(exception)

    @isolate_hook
    def log_pre_api_call(self, model: Any, messages: Any, kwargs: Any) -> None:
        callback = get_active_callback()
        if callback:
            is_last_checkpoint = rust.in_sync_rust.get() or not http.PATCH.is_enabled
            run_sync(unadmitted.check_outgoing_call(callback, kwargs, check_now=is_last_checkpoint))

    @isolate_hook
    def log_success_event(self, kwargs: Json, *args: Any, **extra: Any) -> None:
        self._check_configuration()
        run_sync(_finish_logged_call(kwargs, None))

    @isolate_hook
    async def async_log_success_event(self, kwargs: Json, *args: Any, **extra: Any) -> None:
        self._check_configuration()
        await _finish_logged_call(kwargs, None)

    @isolate_hook
    def log_failure_event(self, kwargs: Json, *args: Any, **extra: Any) -> None:
        run_sync(_finish_logged_call(kwargs, kwargs.get("exception") or RuntimeError()))

    @isolate_hook
    async def async_log_failure_event(self, kwargs: Json, *args: Any, **extra: Any) -> None:
        await _finish_logged_call(kwargs, kwargs.get("exception") or RuntimeError())

    def _check_configuration(self) -> None:
        """A callback in `success_callback`, or passed to one call, receives only success events."""
        self.warn_if_litellm_cache_enabled()
        if get_active_callback() is None and not self._has_logged_misconfiguration:
            self._has_logged_misconfiguration = True
            log.error(
                "payonce: the callback is not in `litellm.callbacks` (in config.yaml, "
                "`litellm_settings.callbacks`), so nothing is cached, budgeted or recorded."
            )


class _TrailingAdmissionHook(CustomLogger):
    """Admits a call after the hooks that follow the callback, since they may change or block it."""

    def __init__(self) -> None:
        super().__init__()
        # LiteLLM deduplicates callbacks whose attributes are equal.
        self.position = len(litellm.callbacks)

    @isolate_hook
    async def async_pre_call_deployment_hook(self, kwargs: Kwargs, call_type: Any) -> Kwargs:
        return await _admit_if_last_hook(self, kwargs, call_type)


async def _admit_if_last_hook(hook: CustomLogger, kwargs: Kwargs, call_type: Any) -> Kwargs:
    callback = get_active_callback()
    if callback is None:
        return kwargs
    last = next(filter(_has_deployment_hook, reversed(litellm.callbacks)))
    if last is not hook:
        if not isinstance(last, _TrailingAdmissionHook | PayOnceCallback):
            litellm.callbacks.append(_TrailingAdmissionHook())
        return kwargs
    logged_call_type = getattr(kwargs.get("litellm_logging_obj"), "call_type", "")
    name = str(getattr(call_type, "value", None) or logged_call_type)
    if calls.is_wrapped_and_sync(name):
        # For a sync call LiteLLM runs this hook on another event loop, so the `calls` patch admits
        # it.
        return kwargs
    return await admit_at_hook(callback, name, kwargs, is_wrapped=calls.is_wrapped(name))


def _has_deployment_hook(callback: object) -> bool:
    inherited = CustomLogger.async_pre_call_deployment_hook
    return getattr(type(callback), "async_pre_call_deployment_hook", inherited) is not inherited


def _find_unobserved_call(kwargs: Kwargs, call_type: Any) -> ProviderCall | None:
    call = current_call.get()
    if call is None or call.is_observed or not call.is_admitted:
        return None
    if not call.matches_details(get_call_details(kwargs)):
        return None
    return call if call.call_type == call_types.normalize_call_type(call_type) else None


async def _finish_logged_call(details: Json, error: BaseException | None) -> None:
    """End a call that no patch or other hook has ended."""
    callback = get_active_callback()
    if callback is None:
        return
    call = await unadmitted.record_unadmitted_call(callback, details)
    if call is None or not call.is_open or call.is_observed:
        return
    tracker = call.tracker
    cost = None
    if tracker.attempt and error is None:
        tracker.read_logged_response(details)
        cost = None if call.is_cacheable else read_logged_cost(details)
    if tracker.attempt or tracker.announced_url is not None:
        await call.on_end(error, cost)
