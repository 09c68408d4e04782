"""Creates one `ProviderCall` for a LiteLLM call, in whichever hook or patch runs first."""

from contextvars import ContextVar
from typing import Any, NamedTuple

import litellm

from payonce.litellm import call_types, sockets
from payonce.litellm.arguments import Kwargs
from payonce.litellm.base import BaseCallback
from payonce.litellm.provider_call import (
    ProviderCall,
    current_call,
    get_call_details,
    get_logged_call,
)
from payonce.litellm.replay import replay_cached_response
from payonce.litellm.routing import get_or_create_request


class CallEntryPoint(NamedTuple):
    """The LiteLLM function that was called. Set by the patches that can return a cached result."""

    function: Any
    is_rust: bool


class CacheHitSignal(BaseException):
    """Returns a hit through LiteLLM's Rust client, which would log an `Exception` as a failure."""

    def __init__(self, response: object) -> None:
        self.response = response


current_entry_point: ContextVar[CallEntryPoint | None] = ContextVar(
    "payonce_entrance", default=None
)


async def admit_at_hook(
    callback: BaseCallback, function_name: str, kwargs: Kwargs, *, is_wrapped: bool
) -> Kwargs:
    """Look up the cache and admit the call. Return the arguments to send, or raise `Refused`.

    `is_wrapped` means that the `calls` patch also wraps this function.
    """
    entry_point = current_entry_point.get()
    current_entry_point.set(None)
    is_rust = entry_point is not None and entry_point.is_rust
    call_type = call_types.normalize_call_type(function_name)
    if is_fallback_dispatcher(call_type, kwargs):
        return kwargs
    if _lacks_arguments(call_type, kwargs):
        # The hook gets no positional arguments. The call is admitted by a patch or when it is sent.
        return kwargs
    if is_wrapped and not is_rust and litellm.cache is not None and not callback.is_caching:
        # LiteLLM's own cache is checked next, and a hit there needs no reservation.
        return kwargs

    call = await open_call(callback, call_type, kwargs)
    if call is None:
        return kwargs
    if entry_point is not None and call_types.is_cacheable(call_type):
        await call.look_up_cache()
    if entry_point is not None and is_rust:
        response = await replay_cached_response(call, entry_point.function, kwargs)
        if response is not None:
            raise CacheHitSignal(response)
    if call.entry is not None:
        # The `hits` patch serves the entry next.
        return kwargs
    kwargs = await call.admit(is_wrapped=is_wrapped)
    if litellm.cache is not None and callback.is_caching:
        # LiteLLM's cache keys ignore tenants.
        return {**kwargs, "cache": {"no-cache": True, "no-store": True}}
    return kwargs


async def get_or_open_call(
    callback: BaseCallback, call_type: str, kwargs: Kwargs
) -> ProviderCall | None:
    call = current_call.get()
    if call is not None and is_same_call(call, call_type, kwargs):
        return call
    return await open_call(callback, call_type, kwargs)


async def open_call(callback: BaseCallback, call_type: str, kwargs: Kwargs) -> ProviderCall | None:
    """Return None for a free call, a metered WebSocket, or a translation of an open call."""
    parent = current_call.get()
    if parent is not None and _is_translated_call(parent, call_type, kwargs):
        parent.is_translated |= call_type != parent.call_type
        return None
    if await sockets.attach_call(callback, call_type, kwargs):
        return None
    api_format = call_types.get_paid_format(call_type, kwargs)
    if api_format is None:
        return None
    runtime = await callback.runtime_provider.get_runtime()
    callback.warn_if_litellm_cache_enabled()
    if parent is not None and _is_unreported_retry(parent, kwargs):
        await parent.on_end(RuntimeError("LiteLLM retried the call without reporting its error"))
    if parent is not None and parent.is_running:
        request = parent.request
    else:
        parent = None
        previous_call = get_logged_call(get_call_details(kwargs))
        request = get_or_create_request(
            callback, kwargs, previous_call.request if previous_call else None
        )
    call = ProviderCall(request, call_type, api_format, kwargs, parent)
    await call.open(runtime)
    return call


def is_same_call(call: ProviderCall, call_type: str, kwargs: Kwargs) -> bool:
    """Whether `kwargs` are the arguments of `call`, which has not been sent yet."""
    is_match = call_type == call.call_type and call.matches_details(get_call_details(kwargs))
    return is_match and call.is_open and not (call.is_observed or call.tracker.is_sent)


def _is_translated_call(call: ProviderCall, call_type: str, kwargs: Kwargs) -> bool:
    """Whether `kwargs` are `call` again, converted to the API that its provider supports."""
    if not call.is_open or call.tracker.is_sent or not call.is_admitted:
        return False
    shares_details = call.matches_details(get_call_details(kwargs))
    if not call.is_running:
        return shares_details and call_type != call.call_type
    api_format = call_types.get_api_format(call_type)
    is_same_service = api_format is not None and api_format.service == call.api_format.service
    return shares_details or is_same_service or not call.is_cacheable


def _is_unreported_retry(call: ProviderCall, kwargs: Kwargs) -> bool:
    return call.is_open and not call.is_observed and call.matches_details(get_call_details(kwargs))


def is_fallback_dispatcher(call_type: str, kwargs: Kwargs) -> bool:
    """Whether this call only runs the SDK's fallback loop, whose calls are admitted one by one.

    This must never be true for a call that reaches a provider itself.
    """
    if call_type != "completion":
        return False
    if kwargs.get("fallbacks") or kwargs.get("model_list"):
        return True
    # Only `resolve_fallbacks` distinguishes the loop over `model_fallbacks` from a call in that
    # loop.
    resolve = getattr(litellm.main, "resolve_fallbacks", None)
    return bool(litellm.model_fallbacks and resolve and resolve(kwargs))


def _lacks_arguments(call_type: str, kwargs: Kwargs) -> bool:
    api_format = call_types.get_api_format(call_type)
    if api_format is None or not call_types.is_cacheable(call_type):
        return False
    return "model" not in kwargs or kwargs.keys().isdisjoint(api_format.prompt_fields)
