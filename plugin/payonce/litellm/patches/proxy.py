"""Wraps the proxy's middleware stack in `ProxyMiddleware`.

Starlette rejects `add_middleware` by the time the proxy loads its callbacks, and no hook receives
the client's original body or can set the status of every error.
"""

from payonce.litellm.base import get_active_callback, get_proxy_server
from payonce.litellm.patches.base import LiteLLMPatch
from payonce.litellm.proxy.middleware import IsolatedProxyMiddleware, ProxyMiddleware
from payonce.runtime.provider import RuntimeProvider


def install_proxy_middleware(runtime_provider: RuntimeProvider) -> None:
    proxy = get_proxy_server()
    PATCH.install()
    if proxy is None or not PATCH.is_enabled:
        return
    stack = proxy.app.middleware_stack
    if isinstance(stack, ProxyMiddleware | IsolatedProxyMiddleware):
        if stack.runtime_provider is runtime_provider:
            return
        stack = stack.proxy
    middleware_class = (
        IsolatedProxyMiddleware if runtime_provider.settings.mode == "observe" else ProxyMiddleware
    )
    proxy.app.middleware_stack = middleware_class(
        stack, runtime_provider, lambda: PATCH.is_enabled and get_active_callback()
    )


def _check_middleware_stack() -> None:
    proxy = get_proxy_server()
    if proxy is None or not callable(proxy.app.middleware_stack):
        raise TypeError("the proxy's app has no middleware stack")


PATCH = LiteLLMPatch(
    "proxy",
    apply=_check_middleware_stack,
    is_needed=lambda: get_proxy_server() is not None,
    lost_features="the proxy serves no cache hit, and has no payonce headers, admin routes or "
    "leases; every refusal has status 422",
)
