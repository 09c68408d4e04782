"""Groups the calls of a Router, or of the SDK's fallback loop, into one `RoutedRequest`."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar, Token
from typing import Any

from payonce.litellm import streams
from payonce.litellm.arguments import Kwargs
from payonce.litellm.base import BaseCallback
from payonce.litellm.proxy.request import find_proxy_request
from payonce.litellm.refusal import RefusalSignal
from payonce.litellm.routed_request import RoutedRequest

# The request of the Router, or of the `fallbacks=` call, that is running in this context.
current_routed_request: ContextVar[RoutedRequest | None] = ContextVar(
    "payonce_routing", default=None
)


def get_or_create_request(
    callback: BaseCallback, kwargs: Kwargs, previous_request: RoutedRequest | None
) -> RoutedRequest:
    """`previous_request` belongs to the last call that used the same logging object."""
    running = current_routed_request.get()
    # A Router sets `model_info` on its own calls. Other calls, such as a guardrail's, are separate.
    if running and running.is_open and (running.router is None or "model_info" in kwargs):
        return running
    if previous_request and previous_request.is_open:
        return previous_request
    return RoutedRequest(callback, find_proxy_request(kwargs))


async def run_routed_request(
    callback: BaseCallback, kwargs: Kwargs, router: Any, run: Callable[[], Awaitable[Any]]
) -> Any:
    """Run `run`, whose calls form one request, and close that request afterwards."""
    proxy_request = find_proxy_request(kwargs)
    request = RoutedRequest(callback, proxy_request, kwargs, router)
    token = current_routed_request.set(request)
    try:
        result = await run()
    except BaseException as error:
        refusal = request.refusal
        request.close()
        # A Router raises the first error, although the refusal ended the request.
        if refusal and isinstance(error, Exception | RefusalSignal):
            raise request.build_refusal(refusal, leaves_router=True) from error
        raise
    finally:
        current_routed_request.reset(token)
    if streams.is_stream(result) and proxy_request is None:
        stream = streams.observe_stream(result, _RoutingScope(request))
        request.close_with_stream(stream, is_routed=True)
        return stream
    request.close()
    return result


class _RoutingScope:
    """Sets `current_routed_request` during stream reads, which may cause a fallback."""

    def __init__(self, request: RoutedRequest) -> None:
        self._request = request

    def activate(self) -> Token[Any]:
        return current_routed_request.set(self._request)

    def deactivate(self, token: Token[Any]) -> None:
        current_routed_request.reset(token)

    def on_chunk(self, chunk: object) -> None:
        pass

    def get_drain_timeout(self) -> float:
        return 0

    async def on_end(self, error: BaseException | None) -> None:
        self._request.close(is_interrupted=error is not None)
