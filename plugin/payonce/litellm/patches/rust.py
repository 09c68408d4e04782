"""Wraps the dispatch to LiteLLM's Rust client, which still makes the call.

Such a call bypasses the other patches, and no hook can return its result or read its stream.
"""

import importlib
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

import litellm

from payonce.litellm.admission import CacheHitSignal, CallEntryPoint, current_entry_point
from payonce.litellm.base import get_active_callback
from payonce.litellm.isolation import isolate_wrapper
from payonce.litellm.patches.base import LiteLLMPatch
from payonce.litellm.provider_call import current_call
from payonce.litellm.refusal import RefusalSignal
from payonce.utils.concurrency import run_sync, suspend_sync_mode

_MODULE = "litellm.rust_bridge.runtime"

in_sync_rust: ContextVar[bool] = ContextVar("payonce_in_sync_rust", default=False)


def _has_rust_routes() -> bool:
    try:
        return find_spec(_MODULE) is not None
    except ImportError:
        return False


def _apply_patch() -> None:
    runtime: Any = importlib.import_module(_MODULE)
    arun, run = runtime.arun, runtime.run

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        native = kwargs.get("native")
        if native and PATCH.is_enabled and get_active_callback():
            kwargs["native"] = lambda hook: _run_native(native, hook)
        return await arun(*args, **kwargs)

    def run_blocking(*args: Any, **kwargs: Any) -> Any:
        native = kwargs.get("native")
        if native and PATCH.is_enabled and get_active_callback():
            kwargs["native"] = lambda hook: _run_native_sync(native, hook)
        return run(*args, **kwargs)

    runtime.arun = run_async
    runtime.run = run_blocking


def _run_native_sync(native: Any, hook: Any) -> Any:
    """A sync call has no deployment hook, so `log_pre_api_call` admits it."""

    async def run_native(hook: Any) -> Any:
        with suspend_sync_mode():
            return native(hook)

    token = in_sync_rust.set(True)
    try:
        return run_sync(_run_native(run_native, hook))
    finally:
        in_sync_rust.reset(token)


@isolate_wrapper
async def _run_native(native: Any, hook: Any) -> Any:
    """`native` runs the deployment hook, which sets `current_call` in this context."""
    outer_call = current_call.get()
    token = current_entry_point.set(CallEntryPoint(litellm.anthropic_messages, is_rust=True))
    try:
        result = await native(hook)
    except CacheHitSignal as hit:
        return hit.response
    except RefusalSignal as signal:
        raise signal.refusal from None
    except BaseException as error:
        call = current_call.get()
        if call is not None and call is not outer_call:
            await call.raise_failure(error)
        raise
    else:
        call = current_call.get()
        if call is not None and call is not outer_call:
            return await call.on_result(result)
        return result
    finally:
        current_entry_point.reset(token)
        current_call.set(outer_call)


PATCH = LiteLLMPatch(
    "rust",
    apply=_apply_patch,
    is_needed=_has_rust_routes,
    lost_features="on LiteLLM's Rust routes no cache hit is served, and a stream stays pending",
)
