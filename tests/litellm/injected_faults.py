"""Makes one function of payonce's LiteLLM integration raise. Also loaded inside the proxy."""

import inspect
from contextlib import contextmanager
from pkgutil import resolve_name
from unittest import mock

# Each is called by a different hook or patch, or at a different stage of a call.
CALL_TARGETS = [
    "call_types:normalize_call_type",
    "call_types:get_paid_format",
    "routed_request:RoutedRequest.open",
    "routed_request:RoutedRequest.admit_attempt",
    "routed_request:RoutedRequest.on_call_end",
    "routed_request:RoutedRequest.close",
    "attempt_tracker:AttemptTracker.set_announced_url",
    "patches.http:_admit_post",
    "provider_call:ProviderCall.on_result",
    "provider_call:ProviderCall.on_chunk",
    "provider_call:ProviderCall.on_end",
    "response_observer:ResponseObserver.on_headers",
    "response_observer:ResponseObserver.on_chunk",
]
PROXY_TARGETS = [
    "proxy.budget_source:load_limits",
    "proxy.callers:resolve_caller",
    "proxy.request:ProxyRequest.__init__",
    "proxy.request:ProxyRequest.set_auth",
    "proxy.request:ProxyRequest.send",
    "proxy.request:ProxyRequest.close",
]


class InjectedError(Exception):
    pass


@contextmanager
def inject_fault(target):
    """Yield a list that gets one item each time the target raises."""
    module, _, path = target.partition(":")
    owner_path, _, name = path.rpartition(".")
    owner = resolve_name(f"payonce.litellm.{module}:{owner_path}")
    calls = []

    def raise_error(*args, **kwargs):
        calls.append(target)
        raise InjectedError(target)

    async def raise_error_async(*args, **kwargs):
        raise_error()

    is_async = inspect.iscoroutinefunction(getattr(owner, name))
    with mock.patch.object(owner, name, raise_error_async if is_async else raise_error):
        yield calls
