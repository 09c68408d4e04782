"""Logging at start-up whether the upstream checks keys, and whether budgets depend on that."""

from collections.abc import Awaitable, Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from payonce.asgi.subrequest import AuthRoute
from payonce.runtime.provider import RuntimeProvider
from payonce.utils.log import log

_KEY_FORMAT = [(b"authorization", b"Bearer sk-" + b"0" * 32)]
_SUBREQUEST_SCOPE = {
    "asgi": {"version": "3.0"},
    "http_version": "1.1",
    "scheme": "http",
    "server": ("localhost", 80),
    # Reserved for documentation, so no app trusts it as it might 127.0.0.1. It is never dialled.
    "client": ("192.0.2.1", 1024),
    "headers": [(b"host", b"localhost"), (b"user-agent", b"payonce")],
}


class StartupCheckMiddleware:
    """`route` is None under `--auth none`."""

    def __init__(
        self, app: ASGIApp, runtime_provider: RuntimeProvider, route: AuthRoute | None
    ) -> None:
        self._app = app
        self._runtime_provider = runtime_provider
        self._route = route

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] != "lifespan":
            return self._app(scope, receive, send)

        async def check_then_send(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                levels = (await self._runtime_provider.get_runtime()).budgets.rules.current.levels
                if self._route is None:
                    _log_keyless_mode(levels)
                else:
                    await _log_route_behavior(self._route, scope, levels)
            await send(message)

        return self._app(scope, receive, check_then_send)


def _log_keyless_mode(budget_levels: Collection[str]) -> None:
    log.info("With --auth none, keys are ignored and each client address is a tenant.")
    if "key" in budget_levels:
        log.warning("With --auth none, `per: key` budgets limit nothing. Use `per: tenant`.")


async def _log_route_behavior(
    route: AuthRoute, lifespan_scope: Scope, budget_levels: Collection[str]
) -> None:
    scope = {**_SUBREQUEST_SCOPE, "state": lifespan_scope.get("state", {})}
    status = await route.send_invalid_credentials(scope, _KEY_FORMAT, [])
    # Google rejects an invalid key with 400.
    if status in (400, 401, 403):
        log.info("GET %s rejects an invalid key, so it authorizes each cache hit.", route.path)
        return
    if status is None:
        log.info("GET %s is unavailable, and is tried again before a cache hit.", route.path)
    else:
        log.info(
            "GET %s does not reject an invalid key, so a cache hit needs a recent 2xx to the same "
            "credentials. Set PAYONCE_AUTH_ROUTE to a route that checks keys, or use --auth none "
            "if the upstream has no keys.",
            route.path,
        )
    if "total" not in budget_levels and ("tenant" in budget_levels or "key" in budget_levels):
        log.warning(
            "Keys cannot be checked at GET %s, and only per-key budgets are set. If the upstream "
            "accepts any key, each new key gets a new budget. Set PAYONCE_BUDGET_TOTAL, or use "
            "--auth none to budget by client address.",
            route.path,
        )
