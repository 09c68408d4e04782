"""Wraps the Router's entry points.

No public hook reports which calls form one request, or that the Router has stopped retrying.
"""

import functools
from typing import Any

import litellm

from payonce.formats.values import as_dict
from payonce.litellm.base import get_active_callback
from payonce.litellm.patches.base import LiteLLMPatch, wrap_with_coroutine
from payonce.litellm.routing import current_routed_request, run_routed_request

# The Python Router sends every call through one method. Its Rust successor has only entry points.
_FALLBACK_LOOP = "async_function_with_fallbacks"
_ENTRY_POINTS = (
    *("completion", "text_completion", "embedding", "responses", "image_generation"),
    *("acompletion", "atext_completion", "aembedding", "aresponses", "arerank"),
    *("anthropic_messages", "aanthropic_messages", "agenerate_content", "agenerate_content_stream"),
    *("aimage_generation", "aimage_edit", "aspeech", "atranscription", "acompact_responses"),
    "allm_passthrough_route",
)


def _apply_patch() -> None:
    router = litellm.Router
    if hasattr(router, _FALLBACK_LOOP):
        names = [_FALLBACK_LOOP]
    else:
        names = [name for name in _ENTRY_POINTS if hasattr(router, name)]
    if not names:
        raise LookupError("litellm.Router has none of the expected methods")
    for name in names:
        method = wrap_with_coroutine(
            _handle_router_call, getattr(router, name), is_async=name.startswith("a")
        )
        setattr(router, name, method)


async def _handle_router_call(method: Any, router: Any, /, *args: Any, **kwargs: Any) -> Any:
    callback = get_active_callback()
    if callback is None or not PATCH.is_enabled:
        return await method(router, *args, **kwargs)
    if kwargs.get("caching") is False:
        # Below this point the caller's `caching=False` is indistinguishable from the default.
        kwargs["cache"] = as_dict(kwargs.get("cache")) | {"no-store": True}
    run = functools.partial(method, router, *args, **kwargs)
    is_fallback = bool(kwargs.get("fallback_depth")) or kwargs.get("attempted_targets") is not None
    if is_fallback and current_routed_request.get():
        return await run()
    if args:
        kwargs = {"model": args[0], **kwargs}
    return await run_routed_request(callback, kwargs, router, run)


PATCH = LiteLLMPatch(
    "router",
    apply=_apply_patch,
    lost_features="outside the proxy, each attempt of a Router is a separate request, so the "
    "per-request budget covers one attempt, and a refused fallback raises the first failure",
)
