"""Running the gateway under uvicorn, in one process or several."""

import copy
import gc
import json
import logging
import os
import pkgutil
from collections.abc import Sequence
from typing import Any, NamedTuple

import click
import uvicorn
from starlette.types import ASGIApp

from payonce.config.settings import Settings
from payonce.sidecar.address import UpstreamAddress, is_loopback
from payonce.sidecar.connection import UpstreamDisconnectError
from payonce.sidecar.gateway import create_gateway
from payonce.sidecar.relay import RelayApp
from payonce.utils.errors import ConfigError
from payonce.utils.log import log

# uvicorn starts each worker from an import path, so the target is passed in the environment.
_TARGET_VARIABLE = "_PAYONCE_SERVE_TARGET"
SERVER_OPTIONS: dict[str, Any] = {
    # It cannot be detected, because the gateway's `__call__` is not a coroutine function.
    "interface": "asgi3",
    # A query string may contain an API key, and the ledger already records each call.
    "access_log": False,
    # The gateway applies FORWARDED_ALLOW_IPS itself, because it needs the peer's address.
    "proxy_headers": False,
    # The upstream's `Server` header is forwarded.
    "server_header": False,
    # Above the 60 s idle timeout of load balancers, so that they close a connection first.
    "timeout_keep_alive": 75,
}


class ServeTarget(NamedTuple):
    """What each worker serves. Exactly one of `upstream` and `app` is set."""

    upstream: str | None
    app: str | None
    is_keyless: bool
    # None if the Host header is not checked.
    allowed_hosts: Sequence[str] | None

    @property
    def name(self) -> str:
        if self.upstream is not None:
            return str(_parse_upstream(self.upstream))
        return (self.app or "").strip()

    def load_app(self) -> ASGIApp:
        if self.upstream is not None:
            return RelayApp(_parse_upstream(self.upstream))
        return _import_app(self.name)

    def build_gateway(self, settings: Settings) -> ASGIApp:
        return create_gateway(
            self.load_app(),
            settings,
            self.name,
            is_keyless=self.is_keyless,
            allowed_hosts=self.allowed_hosts,
        )


def run_server(
    target: ServeTarget, host: str, port: int, workers: int, shutdown_timeout: int
) -> None:
    # Build once here, so that a ConfigError is reported once and not by each worker.
    settings = Settings()
    target.build_gateway(settings)
    if target.upstream is not None:
        address = _parse_upstream(target.upstream)
        if is_loopback(address.url.host or "") and address.url.port == port:
            raise ConfigError(f"--port {port} is the upstream's own port; choose another")
    origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    click.echo(f"payonce is starting on {origin}, in front of {target.name}", err=True)
    if settings.admin_token or settings.admin_read_token:
        click.echo(f"The console is at {origin}/payonce/console", err=True)

    os.environ[_TARGET_VARIABLE] = json.dumps(target)
    uvicorn.run(
        f"{__name__}:create_app",
        factory=True,
        host=host,
        port=port,
        workers=workers,
        log_config=_build_log_config(),
        timeout_graceful_shutdown=shutdown_timeout,
        **SERVER_OPTIONS,
    )


def add_server_log_filters() -> None:
    server_log = logging.getLogger("uvicorn.error")
    server_log.addFilter(_strip_disconnect_traceback)
    server_log.addFilter(_drop_websocket_log_record)


def create_app() -> ASGIApp:
    add_server_log_filters()
    target = ServeTarget(*json.loads(os.environ[_TARGET_VARIABLE]))
    app = target.build_gateway(Settings())
    if target.upstream is not None:
        _configure_garbage_collector()
    return app


def _configure_garbage_collector() -> None:
    """At the default threshold, requests in flight trigger collections constantly."""
    gc.freeze()
    gc.set_threshold(50_000)


def _parse_upstream(upstream: str) -> UpstreamAddress:
    try:
        return UpstreamAddress(upstream)
    except ConfigError as error:
        raise ConfigError(f"--upstream: {error}") from None


def _import_app(reference: str) -> ASGIApp:
    try:
        app: ASGIApp = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"--app: cannot load {reference}: {error}") from error
    if not callable(app):
        raise ConfigError(f"--app: {reference} is not an ASGI app; expected module:app")
    return app


def _build_log_config() -> dict[str, Any]:
    config = copy.deepcopy(uvicorn.config.LOGGING_CONFIG)
    config["loggers"][log.name] = {"handlers": ["default"], "level": "INFO", "propagate": False}
    return config


def _drop_websocket_log_record(record: logging.LogRecord) -> bool:
    """uvicorn logs a WebSocket's query, and any key in it, even with its access log off."""
    return '"WebSocket %s"' not in str(record.msg)


def _strip_disconnect_traceback(record: logging.LogRecord) -> bool:
    """Log an `UpstreamDisconnectError` as one line, without a traceback."""
    if record.exc_info and isinstance(record.exc_info[1], UpstreamDisconnectError):
        record.msg = str(record.exc_info[1])
        record.exc_info = None
    return True
