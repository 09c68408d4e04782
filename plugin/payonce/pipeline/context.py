"""Attribution of a call to the request in its context."""

import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

from msgspec.structs import replace

from payonce.pipeline.request import RequestContext
from payonce.runtime.provider import has_middleware
from payonce.runtime.runtime import Runtime
from payonce.tenants.callers import Identity, ResolvedCaller

_UNATTRIBUTED_DETAIL = (
    "a model call has no request in its context, so it counts against the total budget only and "
    "is not cached. Pass `part_of=` to `payonce.attempt`, or name a tenant with "
    "`payonce.request(body, tenant=...)` or LiteLLM's `metadata={'payonce_tenant': ...}`"
)

# The request that the middleware, or `payonce.request`, is handling in this context.
current_request: ContextVar[RequestContext | None] = ContextVar("payonce_request", default=None)

# Each adapter that reports attempts adds a function that returns whether it is enabled.
attempt_reporters: list[Callable[[], object]] = []


def get_open_request() -> RequestContext | None:
    """A context can outlive its request, in a task that was left running or a reused connection."""
    request = current_request.get()
    return request if request is not None and request.is_open else None


def resolve_unattributed_caller(
    runtime: Runtime, previous_request: RequestContext | None = None
) -> ResolvedCaller | None:
    """Return the caller to charge for a call with no open request and no tenant. It gets no hits.

    None in a process with no middleware, where the adapter's own default applies.
    """
    previous_request = previous_request or current_request.get()
    if previous_request is not None and previous_request.runtime is runtime:
        # Work that outlives a response belongs to the same tenant.
        return replace(previous_request.info.caller, may_reuse=False)
    if has_middleware():
        runtime.counters.record_error("call_unattributed", _UNATTRIBUTED_DETAIL)
        return runtime.callers.resolve_caller(Identity(""), may_reuse=False)
    return None


@cache
def instrument_thread_pools() -> None:
    """Patch `ThreadPoolExecutor.submit`, once, to propagate only `current_request`."""
    original_submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit
    # This subclass (Python 3.14 and later) pickles its tasks, and a request is not picklable.
    excluded_class = getattr(concurrent.futures, "InterpreterPoolExecutor", ())

    @wraps(original_submit)
    def submit(
        executor: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        if not isinstance(executor, excluded_class):
            # None is propagated too: under `-X thread_inherit_context`, a pool thread inherits the
            # context of the request that started it.
            function = partial(_run_in_request, current_request.get(), function)
        return original_submit(executor, function, *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[assignment]


def _run_in_request(
    request: RequestContext | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    token = current_request.set(request)
    try:
        return function(*args, **kwargs)
    finally:
        current_request.reset(token)
