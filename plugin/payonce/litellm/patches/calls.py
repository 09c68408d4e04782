"""Wraps the `original_function` inside each of LiteLLM's `@client` decorators.

The public hooks skip sync calls and the SDK's retries, omit positional arguments, and do not report
a cancelled call or a closed stream.
"""

import inspect
import sys
from types import CellType, FunctionType
from typing import Any

import litellm

from payonce.litellm import call_types
from payonce.litellm.admission import get_or_open_call, is_fallback_dispatcher
from payonce.litellm.arguments import Kwargs, bind_arguments
from payonce.litellm.attempt_tracker import AttemptTracker
from payonce.litellm.base import get_active_callback
from payonce.litellm.patches.base import LiteLLMPatch, wrap_with_coroutine
from payonce.litellm.provider_call import ProviderCall
from payonce.litellm.routing import run_routed_request

_CELL_NAME = "original_function"
_REQUIRED_FUNCTIONS = frozenset({"completion", "acompletion", "embedding", "aembedding"})
# LiteLLM imports the modules of these only when they are first used.
_LAZY_FUNCTIONS = (
    "completion",
    "embedding",
    "responses",
    "rerank",
    "anthropic_messages",
    "image_generation",
)
_is_async_by_name: dict[str, bool] = {}


def is_wrapped(function_name: str) -> bool:
    return PATCH.is_enabled and function_name in _is_async_by_name


def is_wrapped_and_sync(function_name: str) -> bool:
    return is_wrapped(function_name) and not _is_async_by_name[function_name]


def _apply_patch() -> None:
    for name in _LAZY_FUNCTIONS:
        getattr(litellm, name, None)
    cells = _find_cells()
    missing = _REQUIRED_FUNCTIONS - {cell.cell_contents.__name__ for cell in cells}
    if missing:
        raise LookupError(f"no wrapper around {', '.join(sorted(missing))}")
    for cell in cells:
        function = cell.cell_contents
        _is_async_by_name[function.__name__] = inspect.iscoroutinefunction(function)
        cell.cell_contents = _wrap_function(function)


def _find_cells() -> list[CellType]:
    """Patching the closure cell also affects callers that have already imported the function."""
    cells = {}
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith("litellm."):
            continue
        for value in list(getattr(module, "__dict__", {}).values()):
            if type(value) is not FunctionType or not value.__closure__:
                continue
            code = value.__code__
            if code.co_qualname.startswith("client.<locals>.") and _CELL_NAME in code.co_freevars:
                cell = value.__closure__[code.co_freevars.index(_CELL_NAME)]
                if not call_types.is_free(
                    call_types.normalize_call_type(cell.cell_contents.__name__)
                ):
                    cells[id(cell)] = cell
    return list(cells.values())


def _wrap_function(function: Any) -> Any:
    call_type = call_types.normalize_call_type(function.__name__)

    async def handle_call(run: Any, /, *args: Any, **kwargs: Any) -> Any:
        callback = get_active_callback()
        if callback is None or not PATCH.is_enabled:
            return await run(*args, **kwargs)
        bound_kwargs = bind_arguments(function, args, kwargs)
        if is_fallback_dispatcher(call_type, bound_kwargs):
            return await run_routed_request(
                callback, bound_kwargs, None, lambda: run(**bound_kwargs)
            )
        call = await get_or_open_call(callback, call_type, bound_kwargs)
        if call is None:
            return await run(*args, **kwargs)
        if not call.is_admitted:
            bound_kwargs = await call.admit(is_wrapped=True)
        return await _run_call(call, run, bound_kwargs)

    return wrap_with_coroutine(
        handle_call, function, is_async=inspect.iscoroutinefunction(function)
    )


async def _run_call(call: ProviderCall, function: Any, kwargs: Kwargs) -> Any:
    call.is_observed = True
    embeddings = call.partial_embeddings
    try:
        token = call.activate()
        try:
            outgoing = embeddings.remove_cached_inputs(kwargs) if embeddings else kwargs
            result = await function(**outgoing)
        finally:
            call.deactivate(token)
    except BaseException as error:
        await call.tracker.record_failure(error)
        if not (call.tracker.attempt and call.tracker.attempt.usage_was_rejected):
            await call.raise_failure(error)
        # The provider rejected only the `stream_options` that payonce added, so retry without it.
        call.tracker = AttemptTracker()
        await call.admit(is_wrapped=True)
        return await _run_call(call, function, call.restore_stream_options(kwargs))
    result = await call.on_result(result, kwargs)
    if embeddings is None:
        return result
    if embeddings.must_resend:
        full_call = ProviderCall(call.request, call.call_type, call.api_format, kwargs)
        await full_call.open(call.request.context.runtime)
        return await _run_call(full_call, function, await full_call.admit(is_wrapped=True))
    return embeddings.merge_result(result)


PATCH = LiteLLMPatch(
    "calls",
    apply=_apply_patch,
    lost_features="sync calls get no hits and are checked only as they are sent; a cancelled call "
    "is recorded late; streams are neither stored nor asked for their usage",
)
