"""Request routing that the ASGI middleware and the LiteLLM proxy's middleware share."""

import re
from collections.abc import Awaitable
from fnmatch import fnmatchcase
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from payonce.admin.routes import AdminRouter
from payonce.asgi import stored_responses
from payonce.asgi.authorization_cache import AuthorizationCache, may_change_keys
from payonce.asgi.encodings import restrict_accept_encoding
from payonce.asgi.uploads import BatchUpload, is_upload
from payonce.cache.headers import HeaderClassifier
from payonce.formats import API_FORMATS, ApiEndpoint, as_forwarded, find_endpoint
from payonce.formats.base import ApiFormat
from payonce.formats.free_routes import is_free_route
from payonce.formats.sockets import SocketFormat, UnknownSocket, resolve_socket_formats
from payonce.pipeline.request import get_services
from payonce.runtime.provider import RuntimeProvider
from payonce.runtime.runtime import Runtime
from payonce.utils.concurrency import run_in_thread
from payonce.utils.lru import memoize

# Scope key: a payonce middleware handles this request, so a nested one must skip it.
HANDLED_SCOPE_KEY = "payonce.taken"

_MAX_CACHED_PATHS = 2048
# SGLang runs a model for a PUT to these paths, as for a POST.
_INFERENCE_PUT_PATH = re.compile(r"/(generate|encode|classify)/?$", re.IGNORECASE)


class BaseMiddleware:
    """A subclass implements `handle`, which receives each model call."""

    # The format of a route that is neither known nor free. With None, such a route is not metered.
    default_format: ApiFormat | None = None

    def __init__(
        self,
        app: ASGIApp,
        provider: RuntimeProvider,
        leases: AuthorizationCache[Any] | None,
        *,
        can_cache: bool,
    ) -> None:
        self.app = app
        self.runtime_provider = provider
        self.header_classifier = HeaderClassifier(
            provider.settings.cache_key_headers, provider.settings.auth_header
        )
        self._leases = leases
        self._admin = AdminRouter.from_settings(provider.settings, can_cache=can_cache)
        self._get_endpoint = memoize(_MAX_CACHED_PATHS)(self._find_endpoint)

    async def handle(
        self, runtime: Runtime, endpoint: ApiEndpoint, scope: Scope, receive: Receive, send: Send
    ) -> None:
        raise NotImplementedError

    async def handle_socket(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.route_request(scope, receive, send)

    def route_request(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Return the handler's coroutine. This is synchronous to save a frame on each await."""
        if scope["type"] != "http":
            if scope["type"] == "websocket" and HANDLED_SCOPE_KEY not in scope:
                return self.handle_socket(scope, receive, send)
            if scope["type"] == "lifespan":
                receive, send = self._wrap_lifespan(receive, send)
            return self.app(scope, receive, send)
        path, method, default_format = scope["path"], scope["method"], self.default_format
        is_inference_put = method == "PUT" and default_format and _INFERENCE_PUT_PATH.search(path)
        endpoint = None
        if (method == "POST" or is_inference_put) and HANDLED_SCOPE_KEY not in scope:
            endpoint = self._get_endpoint(path, scope.get("root_path", ""))
        if endpoint is None or endpoint.api_format is default_format:
            return self._handle_other_route(endpoint, scope, receive, send)
        if runtime := self.runtime_provider.running:
            return self.handle(runtime, endpoint, scope, receive, send)
        return self._start_and_handle(endpoint, scope, receive, send)

    async def _start_and_handle(
        self, endpoint: ApiEndpoint, scope: Scope, receive: Receive, send: Send
    ) -> None:
        await self.handle(await self.runtime_provider.get_runtime(), endpoint, scope, receive, send)

    async def _handle_other_route(
        self, endpoint: ApiEndpoint | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Handle a path in no known format. `endpoint` is set if `default_format` applies."""
        path, method, get_runtime = (
            scope["path"],
            scope["method"],
            self.runtime_provider.get_runtime,
        )
        if self._admin is not None and path.endswith(self._admin.path_suffixes):
            return await self._admin.serve(await get_runtime(), scope, receive, send)
        if stored_responses.may_be_stored_response_path(path):
            runtime = await get_runtime()
            wrapped_send = await stored_responses.wrap_send(runtime, method, path, send)
            if wrapped_send is not send and not runtime.is_observe_mode:
                restrict_accept_encoding(scope)
            send = wrapped_send
        elif is_upload(scope):
            runtime = await get_runtime()
            services = get_services(runtime).attempts
            upload = BatchUpload(services, runtime.body_limiter, scope, receive, send)
            return await upload.run(self.app)
        elif self._leases and HANDLED_SCOPE_KEY not in scope and may_change_keys(method, path):
            send = self._wrap_key_change(self._leases, send)
        if endpoint is not None:
            return await self._start_and_handle(endpoint, scope, receive, send)
        return await self.app(scope, receive, send)

    def _find_endpoint(self, path: str, root_path: str) -> ApiEndpoint | None:
        name = self._get_configured_format(path, root_path)
        if name == "none":
            return None
        default = None
        if self.default_format is not None and not is_free_route(path):
            default = ApiEndpoint(self.default_format, path)
        endpoint = find_endpoint(path, default)
        if name is None or (endpoint and endpoint.api_format.name == name):
            return endpoint
        return ApiEndpoint(API_FORMATS[name], path, alternative=default)

    def _find_socket_formats(self, scope: Scope, model: str) -> tuple[SocketFormat, ...]:
        """`model` is the one that the query names, if any. Empty for a socket that is free."""
        path, default = scope["path"], self.default_format
        if self._get_configured_format(path, scope.get("root_path", "")) == "none":
            return ()
        is_metered = default is not None and default.matches_body({"model": model})
        known = resolve_socket_formats(path, names_a_model=bool(model))
        return known or ((UnknownSocket(),) if is_metered else ())

    def _get_configured_format(self, path: str, root_path: str) -> str | None:
        """Return the format name that `PAYONCE_ROUTES` assigns to `path`, if any."""
        outer = as_forwarded(path).lower()
        inner = outer.removeprefix(root_path.lower().rstrip("/"))
        for route, name in self.runtime_provider.settings.routes.items():
            if fnmatchcase(outer, route.lower()) or fnmatchcase(inner, route.lower()):
                return name
        return None

    def _wrap_key_change(self, leases: AuthorizationCache[Any], send: Send) -> Send:
        async def end_leases_and_send(message: Message) -> None:
            # Rejected requests are excluded, or any client could end all leases repeatedly.
            if message.get("status") not in (None, 401, 403, 404, 405):
                leases.end_all()
                (await self.runtime_provider.get_runtime()).cache_config.record_key_change()
            await send(message)

        return end_leases_and_send

    def _wrap_lifespan(self, receive: Receive, send: Send) -> tuple[Receive, Send]:
        """Start and stop the runtime with the app. The messages are forwarded unchanged."""

        async def receive_and_start() -> Message:
            message = await receive()
            if message["type"] == "lifespan.startup":
                try:
                    await run_in_thread(self.runtime_provider.start)
                except Exception as error:
                    await send({"type": "lifespan.startup.failed", "message": str(error)})
                    raise
            runtime = self.runtime_provider.running
            if runtime is not None and message["type"] == "lifespan.shutdown":
                runtime.detached_calls.end_all_calls()
            elif runtime is not None and runtime.budgets.has_any:
                runtime.detached_calls.install_signal_handlers()
            return message

        async def stop_and_send(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown"):
                await run_in_thread(self.runtime_provider.stop)
            await send(message)

        return receive_and_start, stop_and_send
