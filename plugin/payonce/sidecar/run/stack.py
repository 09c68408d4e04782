"""The runtime and the ASGI stack of one run, served by uvicorn on an existing listener."""

import asyncio
import socket
import threading
from collections.abc import Iterable, Sequence
from decimal import Decimal

import uvicorn
import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from payonce.asgi.auth import AuthResult, CallerAuthenticator, identify_by_credentials
from payonce.asgi.middleware import PayOnceMiddleware
from payonce.cache.headers import Credentials
from payonce.config.budget_rule import BudgetRule
from payonce.config.settings import Settings
from payonce.formats.generic import UnknownRoute
from payonce.ledger.records import LedgerRecord
from payonce.runtime.detached_calls import DetachedCalls
from payonce.runtime.runtime import Runtime
from payonce.sidecar.cassette.cassette import Cassette
from payonce.sidecar.cassette.middleware import CassetteMiddleware
from payonce.sidecar.relay import RelayApp
from payonce.sidecar.run.providers import UPSTREAM, ProviderRoute
from payonce.sidecar.run.router import RunRouter
from payonce.sidecar.run.summary import RunSummary
from payonce.sidecar.server import SERVER_OPTIONS, add_server_log_filters

# For the streams that are read to their usage after the command has exited.
_USAGE_TIMEOUT = 1


class RunAuth(CallerAuthenticator):
    """The router has checked the token. The tenant is the API key, and `tag` names the run."""

    def __init__(self, tag: str) -> None:
        self.mode = "trusted"
        self._tags = (tag,)

    async def identify(
        self, runtime: Runtime, scope: Scope, credentials: Credentials
    ) -> AuthResult:
        result = identify_by_credentials(scope, credentials, may_reuse=True, is_verified=True)
        return result._replace(identity=result.identity.copy_with(tags=self._tags))


def serve_routes(
    routes: Sequence[ProviderRoute],
    listener: socket.socket,
    stop_event: threading.Event,
    *,
    settings: Settings,
    token: str,
    tag: str,
    budget: Decimal | None,
    summary: RunSummary,
    cassette: Cassette | None,
) -> None:
    """Block until `stop_event` is set and every attempt is recorded."""
    relays: dict[ProviderRoute, RelayApp] = {}

    async def relay_request(scope: Scope, receive: Receive, send: Send) -> None:
        if (upstream := scope[UPSTREAM]) not in relays:
            relays[upstream] = RelayApp(upstream)
        await relays[upstream](scope, receive, send)

    middleware = PayOnceMiddleware(
        relay_request, settings=settings, auth=RunAuth(tag), default_format=UnknownRoute()
    )
    apps: dict[ProviderRoute, ASGIApp] = dict.fromkeys(routes, middleware)
    if cassette:
        for route in routes:
            apps[route] = CassetteMiddleware(middleware, cassette, route.provider.name, summary)
    runtime = middleware.runtime_provider.start()
    try:
        _summarize_records(runtime, summary)
        if budget is not None:
            rule = BudgetRule(per="tag", name=tag, limit=budget, on_limit="clamp")
            runtime.budgets.rules.add_local_rule(rule)
        is_replay = bool(cassette and cassette.options.is_replay)
        router = RunRouter(token, apps, summary, is_replay=is_replay)
        uvloop.run(
            _serve_app(router, listener, stop_event, runtime.detached_calls, relays.values())
        )
    finally:
        middleware.runtime_provider.stop()


def _summarize_records(runtime: Runtime, summary: RunSummary) -> None:
    write_record = runtime.ledger.write

    def write_and_summarize(record: LedgerRecord) -> None:
        write_record(record)
        summary.add_record(record)

    runtime.ledger.write = write_and_summarize  # type: ignore[method-assign]


async def _serve_app(
    app: ASGIApp,
    listener: socket.socket,
    stop_event: threading.Event,
    detached_calls: DetachedCalls,
    relays: Iterable[RelayApp],
) -> None:
    add_server_log_filters()
    # With no `log_config`, only warnings and errors reach the stderr that the command shares.
    config = uvicorn.Config(
        app, lifespan="off", log_config=None, timeout_graceful_shutdown=5, **SERVER_OPTIONS
    )
    server = uvicorn.Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    serving.add_done_callback(lambda _: stop_event.set())
    await asyncio.to_thread(stop_event.wait)
    # Only a process that the command left running can still be connected.
    for connection in list(server.server_state.connections):
        connection.transport.close()
    server.should_exit = True
    await asyncio.wait([serving], timeout=_USAGE_TIMEOUT)
    detached_calls.end_all_calls()
    await serving
    # A request that uvicorn has cancelled must settle before the stores close.
    await asyncio.gather(*server.server_state.tasks, return_exceptions=True)
    for relay in relays:
        await relay.close()
