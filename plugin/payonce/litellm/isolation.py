"""In observe mode, an unexpected exception in payonce's code never fails a LiteLLM request.

It is recorded as the fault `litellm_integration`, and the request continues without payonce. In
enforce mode it propagates, because continuing would skip the budget check.
"""

import functools
import inspect
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from payonce.budget.refusal import Refused
from payonce.litellm.base import get_active_callback
from payonce.utils.log import log

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])
AsyncFunction = Callable[..., Coroutine[Any, Any, Any]]


def isolate_hook(hook: Function) -> Function:
    """Decorate a function that only observes. After a suppressed exception it returns None."""

    def call_sync(*args: Any, **kwargs: Any) -> Any:
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            return _record_or_raise(error)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        try:
            return await hook(*args, **kwargs)
        except Exception as error:
            return _record_or_raise(error)

    wrapper = call_async if inspect.iscoroutinefunction(hook) else call_sync
    return cast(Function, functools.wraps(hook)(wrapper))


def isolate_methods(observer: T) -> T:
    """Apply `isolate_hook` to every method of `observer`."""
    return cast(T, _IsolatedObserver(observer)) if observer and _is_observe_mode() else observer


def isolate_wrapper(wrapper: AsyncFunction) -> AsyncFunction:
    """Decorate `wrapper(run, *args, **kwargs)`, where `run(*args, **kwargs)` is LiteLLM's code.

    If `wrapper` fails, the caller gets the result or exception of `run`, which is called only if
    `wrapper` has not called it.
    """

    def call_wrapper(run: Any, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        if _is_observe_mode():
            return _run_isolated(wrapper, run, args, kwargs)
        return wrapper(run, *args, **kwargs)

    return call_wrapper


def bind_isolation(wrapper: AsyncFunction) -> AsyncFunction:
    """Like `isolate_wrapper`, but check the mode once, for a `wrapper` that runs per chunk."""
    return isolate_wrapper(wrapper) if _is_observe_mode() else wrapper


async def _run_isolated(wrapper: AsyncFunction, run: Any, args: Any, kwargs: Any) -> Any:
    outcome: dict[str, Any] = {}

    async def run_and_record(*args: Any, **kwargs: Any) -> Any:
        outcome.clear()
        try:
            result = outcome["result"] = await run(*args, **kwargs)
        except BaseException as error:
            outcome["error"] = error
            raise
        return result

    try:
        try:
            return await wrapper(run_and_record, *args, **kwargs)
        except Exception as error:
            if error is outcome.get("error"):
                raise
            _record_or_raise(error)
        if "error" in outcome:
            raise outcome["error"]
        return outcome["result"] if outcome else await run(*args, **kwargs)
    finally:
        # The exception's traceback refers to this frame, which would be a reference cycle.
        outcome.clear()


class _IsolatedObserver:
    def __init__(self, observer: object) -> None:
        self._observer = observer

    def __getattr__(self, name: str) -> Any:
        value = isolate_hook(getattr)(self._observer, name)
        return isolate_hook(value) if callable(value) else value


def _is_observe_mode() -> bool:
    callback = get_active_callback()
    return callback is not None and callback.runtime_provider.settings.mode == "observe"


def _record_or_raise(error: Exception) -> Any:
    callback = get_active_callback()
    if callback is None or not _is_observe_mode() or isinstance(error, Refused):
        raise error
    # The exception's message is omitted, because it may quote a prompt or a credential.
    frames = "".join(traceback.format_tb(error.__traceback__))
    detail = f"{type(error).__name__}, suppressed in observe mode\n{frames}"
    if runtime := callback.runtime_provider.running:
        runtime.counters.record_error("litellm_integration", detail)
    else:
        log.error("payonce fault litellm_integration: %s", detail)
