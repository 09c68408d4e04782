"""Routes admin requests, checks their tokens and encodes their responses."""

# Only a service with an admin token loads these.
__lazy_modules__ = [
    "payonce.admin.budgets",
    "payonce.admin.cache",
    "payonce.admin.console.page",
    "payonce.admin.console.routes",
    "payonce.admin.requests",
]

import hmac
from hashlib import sha256
from typing import Self

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import SecretStr
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from payonce.admin.budgets import BUDGET_ROUTES
from payonce.admin.cache import build_cache_routes
from payonce.admin.console.page import PAGE_SUFFIXES, build_page
from payonce.admin.console.routes import build_console_routes
from payonce.admin.requests import AdminRequestError, AdminRoute
from payonce.config.settings import Settings
from payonce.runtime.runtime import Runtime
from payonce.telemetry.prometheus import PayOnceCollector
from payonce.utils.concurrency import run_in_thread
from payonce.utils.errors import StoreError

_ERROR_CODES = {
    400: "INVALID_REQUEST",
    401: "UNAUTHORIZED",
    403: "FORBIDDEN",
    405: "METHOD_NOT_ALLOWED",
    503: "STORE_UNAVAILABLE",
}


class AdminRouter:
    @classmethod
    def from_settings(cls, settings: Settings, *, can_cache: bool) -> Self | None:
        has_token = settings.admin_token or settings.admin_read_token
        return cls(settings, can_cache=can_cache) if has_token else None

    def __init__(self, settings: Settings, *, can_cache: bool) -> None:
        self._write_token = _hash_token(settings.admin_token)
        self._read_token = _hash_token(settings.admin_read_token)
        # Keyed by path suffix, then by method.
        self._routes: dict[str, dict[str, AdminRoute]] = {
            **build_cache_routes(can_cache=can_cache),
            **BUDGET_ROUTES,
            **build_console_routes(),
            "/payonce/metrics": {"GET": AdminRoute(_get_metrics)},
        }
        self.path_suffixes: tuple[str, ...] = (*self._routes, *PAGE_SUFFIXES)

    async def serve(self, runtime: Runtime, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].endswith(PAGE_SUFFIXES):
            body, headers = await run_in_thread(build_page)
            response = Response(body, headers=headers)
        else:
            response = await self._handle_request(runtime, Request(scope, receive))
        await response(scope, receive, send)

    async def _handle_request(self, runtime: Runtime, request: Request) -> Response:
        path = request.scope["path"]
        headers = {"cache-control": "no-store", "content-type": "application/json"}
        methods = next(value for suffix, value in self._routes.items() if path.endswith(suffix))
        try:
            self._check_token(request, methods.get(request.method))
            if request.method not in methods:
                headers["allow"] = ", ".join(methods)
                raise AdminRequestError(f"use {' or '.join(methods)}", 405)
            data = await methods[request.method](runtime, request)
        except (AdminRequestError, StoreError) as error:
            status = error.status if isinstance(error, AdminRequestError) else 503
            if status == 401:
                headers["www-authenticate"] = "Bearer"
            body = {"success": False, "errorCode": _ERROR_CODES[status], "message": str(error)}
            return Response(msgspec.json.encode(body), status, headers)
        if isinstance(data, bytes):
            return Response(data, headers=headers | {"content-type": CONTENT_TYPE_LATEST})
        return Response(msgspec.json.encode({"success": True, "data": data}), headers=headers)

    def _check_token(self, request: Request, route: AdminRoute | None) -> None:
        scheme, _, token = request.headers.get("authorization", "").strip().partition(" ")
        # Compare digests, so that timing does not reveal the token's length.
        token_digest = sha256(token.strip().encode("latin-1")).digest()
        is_write_token = hmac.compare_digest(token_digest, self._write_token)
        is_read_token = hmac.compare_digest(token_digest, self._read_token)
        if scheme.lower() != "bearer" or not (is_write_token or is_read_token):
            raise AdminRequestError("send an admin token as a bearer token", 401)
        if not (is_write_token or request.method == "GET" or (route and route.is_read_only)):
            raise AdminRequestError("this token may only read", 403)
        request.state.may_write = is_write_token


def _hash_token(token: SecretStr | None) -> bytes:
    return b"" if token is None else sha256(token.get_secret_value().encode()).digest()


async def _get_metrics(runtime: Runtime, request: Request) -> bytes:
    await runtime.read_gauges()
    return await run_in_thread(
        generate_latest, PayOnceCollector(lambda: runtime.counters, wait=True)
    )
