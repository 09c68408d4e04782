"""The middleware around the LiteLLM proxy: admin routes, response headers and leased hits."""

from collections import deque
from collections.abc import Callable
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from payonce.asgi.authorization_cache import AuthorizationCache
from payonce.asgi.base import HANDLED_SCOPE_KEY, BaseMiddleware
from payonce.asgi.connection import BodyParser, ClientConnection
from payonce.asgi.responses import send_cached_response
from payonce.asgi.sockets.session import SocketSession
from payonce.cache.headers import get_header
from payonce.formats import ApiEndpoint
from payonce.formats.sockets import resolve_socket_formats
from payonce.litellm.isolation import isolate_wrapper
from payonce.litellm.proxy.lease import AuthLease, LeaseRenewal
from payonce.litellm.proxy.request import ProxyRequest, build_request_target, current_proxy_request
from payonce.litellm.refusal import RefusalSignal
from payonce.runtime.provider import RuntimeProvider
from payonce.runtime.runtime import Runtime


class ProxyMiddleware(BaseMiddleware):
    def __init__(
        self, proxy: ASGIApp, runtime_provider: RuntimeProvider, is_enabled: Callable[[], object]
    ) -> None:
        self.proxy = proxy
        self._is_enabled = is_enabled
        self._body_parser = BodyParser()
        self._auth_leases: AuthorizationCache[AuthLease] | None = None
        if runtime_provider.settings.auth_lease:
            self._auth_leases = AuthorizationCache(runtime_provider.settings.auth_lease)
        super().__init__(self._handle_other, runtime_provider, self._auth_leases, can_cache=True)

    async def handle(
        self, runtime: Runtime, endpoint: ApiEndpoint, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if not self._is_enabled():
            return await self.proxy(scope, receive, send)
        if not endpoint.api_format.needs_price:
            proxy_request = ProxyRequest(runtime, self.header_classifier, scope, send, endpoint)
            return await self._forward_request(proxy_request, scope, receive)
        connection = ClientConnection(
            receive, runtime.settings.max_request_bytes, runtime.body_limiter
        )
        try:
            await self._handle_model_call(runtime, endpoint, scope, connection, send)
        except ClientDisconnect:
            return None
        finally:
            connection.close()

    async def handle_socket(self, scope: Scope, receive: Receive, send: Send) -> None:
        socket_formats = resolve_socket_formats(scope["path"], names_a_model=True)
        if not (socket_formats and self._is_enabled()):
            return await self.proxy(scope, receive, send)
        runtime = await self.runtime_provider.get_runtime()
        return await SocketSession(runtime, None, socket_formats, scope, receive, send).run(
            self.proxy
        )

    async def _handle_model_call(
        self,
        runtime: Runtime,
        endpoint: ApiEndpoint,
        scope: Scope,
        connection: ClientConnection,
        send: Send,
    ) -> None:
        length = get_header(scope["headers"], b"content-length").encode()
        await connection.read_body(length, is_authenticated=False)
        body = None
        renewal = None
        if connection.read_status == "complete" and runtime.cache_config.current.enabled:
            body = connection.get_body()
        if body is not None and self._auth_leases and not runtime.is_observe_mode:
            headers = self.header_classifier.classify_headers(
                scope["headers"], scope.get("query_string", b"")
            )
            parsed_body, _ = await self._body_parser.parse_cached(
                runtime, endpoint, connection, headers, scope
            )
            request_target = build_request_target(runtime.settings, scope)
            renewal = LeaseRenewal(
                runtime, self._auth_leases, scope, request_target, headers, parsed_body
            )
            hit = await renewal.find_leased_hit()
            if hit is not None:
                return await send_cached_response(send, *hit)
        proxy_request = ProxyRequest(
            runtime, self.header_classifier, scope, send, endpoint, connection, body, renewal
        )
        return await self._forward_request(proxy_request, scope, connection.receive)

    async def _handle_other(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Track every POST, since any route may make a paid call."""
        if scope.get("method") != "POST" or HANDLED_SCOPE_KEY in scope or not self._is_enabled():
            return await self.proxy(scope, receive, send)
        proxy_request = ProxyRequest(
            await self.runtime_provider.get_runtime(), self.header_classifier, scope, send
        )
        return await self._forward_request(proxy_request, scope, receive)

    async def _forward_request(
        self, proxy_request: ProxyRequest, scope: Scope, receive: Receive
    ) -> None:
        token = current_proxy_request.set(proxy_request)
        try:
            await self.proxy(scope, receive, proxy_request.send)
        except (Exception, RefusalSignal, BaseExceptionGroup):
            # A route may raise a refusal, before or after Starlette has sent a 500 response for it.
            if not await proxy_request.send_pending_refusal():
                raise
        finally:
            proxy_request.close()
            current_proxy_request.reset(token)


# The scope key of the function that passes this request on to LiteLLM.
_FORWARD = "payonce.forward"


class IsolatedProxyMiddleware:
    """`ProxyMiddleware` for observe mode, where an exception in it must not fail the request."""

    def __init__(
        self, proxy: ASGIApp, runtime_provider: RuntimeProvider, is_enabled: Callable[[], object]
    ) -> None:
        self.proxy = proxy
        self.runtime_provider = runtime_provider
        self._middleware = ProxyMiddleware(_forward_request, runtime_provider, is_enabled)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Messages that the middleware has read. If it fails before forwarding, LiteLLM needs them.
        unforwarded: deque[Message] = deque()
        is_forwarded = False
        send_to_client, receive_from_client = send, receive

        async def receive_and_buffer() -> Message:
            message = await receive_from_client()
            if not is_forwarded:
                unforwarded.append(message)
            return message

        async def receive_buffered() -> Message:
            return unforwarded.popleft() if unforwarded else await receive()

        async def run_middleware(proxy: ASGIApp, *_: object) -> None:
            async def forward(scope: Scope, inner_receive: Receive, inner_send: Send) -> None:
                nonlocal is_forwarded
                is_forwarded = True
                unforwarded.clear()

                @isolate_wrapper
                async def send_isolated(tracked_send: Send, message: Message) -> None:
                    nonlocal send_to_client
                    send_to_client = tracked_send
                    await inner_send(message)

                @isolate_wrapper
                async def receive_isolated(tracked_receive: Receive) -> Message:
                    nonlocal receive_from_client
                    receive_from_client = tracked_receive
                    return await inner_receive()

                # On a WebSocket, the middleware parses and reserves for each received message.
                is_socket = scope["type"] == "websocket"
                await proxy(
                    scope,
                    partial(receive_isolated, receive) if is_socket else inner_receive,
                    partial(send_isolated, send),
                )

            scope[_FORWARD] = forward
            await self._middleware(
                scope, receive_and_buffer, lambda message: send_to_client(message)
            )

        await isolate_wrapper(run_middleware)(self.proxy, scope, receive_buffered, send)


async def _forward_request(scope: Scope, receive: Receive, send: Send) -> None:
    await scope.pop(_FORWARD)(scope, receive, send)
