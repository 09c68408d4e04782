"""Replaces the caching handler that LiteLLM creates for each call.

No hook can return a result. The public `litellm.cache` can, but it is a singleton, the proxy stores
its rate limits in it, and it rebuilds streams with different chunks.
"""

import functools
import inspect
from typing import Any
from weakref import WeakKeyDictionary

import litellm.utils
from pydantic import BaseModel

from payonce.litellm import call_types
from payonce.litellm.admission import (
    CallEntryPoint,
    current_entry_point,
    is_fallback_dispatcher,
    is_same_call,
    open_call,
)
from payonce.litellm.arguments import Kwargs, bind_arguments
from payonce.litellm.base import BaseCallback, get_active_callback
from payonce.litellm.patches import calls
from payonce.litellm.patches.base import LiteLLMPatch
from payonce.litellm.provider_call import current_call, get_logged_call
from payonce.litellm.replay import HANDLER_METHODS, replay_cached_response
from payonce.utils.concurrency import run_sync

_PRICE_METHOD = "uncached_price"


def _apply_patch() -> None:
    from litellm.caching.caching_handler import CachingHandlerResponse, LLMCachingHandler
    from litellm.litellm_core_utils.litellm_logging import Logging

    # Releases that import the handler lazily keep it under another name.
    attributes = vars(litellm.utils)
    is_lazy = "_get_cached_llm_caching_handler" in attributes
    attribute = "_LLMCachingHandler" if is_lazy else "LLMCachingHandler"
    if attribute not in attributes:
        raise LookupError(f"litellm.utils has no {attribute}")
    for name in HANDLER_METHODS:
        getattr(LLMCachingHandler, name)

    class DisabledCachingHandler(LLMCachingHandler):
        """Neither reads nor writes LiteLLM's own cache, whose keys ignore tenants."""

        async def async_get_cache(self, **options: Any) -> Any:  # type: ignore[override]
            return CachingHandlerResponse()

        def sync_get_cache(self, **options: Any) -> Any:  # type: ignore[override]
            return CachingHandlerResponse()

        def should_store_result_in_cache(self, *args: Any, **kwargs: Any) -> bool:
            return False

        # Their names in older releases.
        _async_get_cache: Any = async_get_cache
        _sync_get_cache: Any = sync_get_cache
        _should_store_result_in_cache = should_store_result_in_cache

    class PayOnceCachingHandler(DisabledCachingHandler):
        """Serves hits from payonce's cache."""

        def __init__(
            self, callback: BaseCallback, function: Any, kwargs: Kwargs, start: Any
        ) -> None:
            super().__init__(function, kwargs, start)
            self._callback = callback
            self._hidden_controls: Kwargs = {}
            if inspect.iscoroutinefunction(function):
                current_entry_point.set(CallEntryPoint(function, is_rust=False))
                return
            # The sync wrapper skips the handler unless `cache` and `caching` allow a lookup.
            for name in kwargs.keys() & {"cache", "caching"}:
                self._hidden_controls[name] = kwargs.pop(name)
            kwargs["caching"] = True

        async def async_get_cache(self, **options: Any) -> Any:  # type: ignore[override]
            args = options.get("args") or ()
            response = await _get_cached_result(
                self._callback, self.original_function, args, options["kwargs"]
            )
            return CachingHandlerResponse(cached_result=response)

        def sync_get_cache(self, **options: Any) -> Any:  # type: ignore[override]
            options["kwargs"].update(self._hidden_controls)
            return run_sync(self.async_get_cache(**options))

        _async_get_cache: Any = async_get_cache
        _sync_get_cache: Any = sync_get_cache

    def create_handler(original_function: Any, request_kwargs: Kwargs, start_time: Any) -> Any:
        callback = get_active_callback()
        if not (callback and callback.is_caching and PATCH.is_enabled):
            return LLMCachingHandler(original_function, request_kwargs, start_time)
        if call_types.is_cacheable(call_types.normalize_call_type(original_function.__name__)):
            return PayOnceCachingHandler(callback, original_function, request_kwargs, start_time)
        if litellm.cache is not None:
            return DisabledCachingHandler(original_function, request_kwargs, start_time)
        return LLMCachingHandler(original_function, request_kwargs, start_time)

    setattr(litellm.utils, attribute, create_handler)
    if calculate_price := getattr(Logging, _PRICE_METHOD, None):
        setattr(Logging, _PRICE_METHOD, _memoize_hit_price(calculate_price))


def _memoize_hit_price(calculate_price: Any) -> Any:
    """The proxy builds a hit's log payload twice, and each time calculates the cost it saved."""
    prices: WeakKeyDictionary[Any, tuple[object, object]] = WeakKeyDictionary()

    @functools.wraps(calculate_price)
    def get_price(logging_obj: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
        usage = getattr(result, "usage", None)
        details = logging_obj.model_call_details
        is_hit = details.get("cache_hit") is True and get_logged_call(details) is not None
        if args or kwargs or not (is_hit and PATCH.is_enabled and isinstance(usage, BaseModel)):
            return calculate_price(logging_obj, result, *args, **kwargs)
        key = (getattr(result, "id", None), usage.model_dump_json(warnings=False))
        previous_key, price = prices.get(logging_obj, (None, None))
        if key != previous_key:
            price = calculate_price(logging_obj, result)
            prices[logging_obj] = (key, price)
        return price

    return get_price


async def _get_cached_result(
    callback: BaseCallback, function: Any, args: Any, kwargs: Kwargs
) -> object:
    """Return the cached result, if any. For most async calls the deployment hook did the lookup."""
    call_type = call_types.normalize_call_type(function.__name__)
    bound_kwargs = bind_arguments(function, args, kwargs)
    call = current_call.get()
    if call is None or not is_same_call(call, call_type, kwargs):
        # Without the `calls` patch, nothing could store the response after a miss.
        if is_fallback_dispatcher(call_type, bound_kwargs) or not calls.is_wrapped(
            function.__name__
        ):
            return None
        call = await open_call(callback, call_type, bound_kwargs)
        if call is None:
            return None
        await call.look_up_cache()
    return await replay_cached_response(call, function, bound_kwargs)


PATCH = LiteLLMPatch(
    "hits",
    apply=_apply_patch,
    lost_features="no cache hit is served on LiteLLM's Python routes, and sync calls may use "
    "LiteLLM's own cache",
)
