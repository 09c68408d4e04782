"""The ASGI stack of `payonce serve`: the middleware around a relay or the user's app.

Each layer's `__call__` is synchronous and returns the next layer's coroutine. A coroutine of its
own would be resumed for each event of a stream.
"""

import os
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

from starlette.types import ASGIApp

from payonce.asgi.auth import CallerAuthenticator
from payonce.asgi.middleware import PayOnceMiddleware
from payonce.asgi.subrequest import AuthRoute
from payonce.config.settings import Settings
from payonce.formats.generic import UnknownAppRoute, UnknownRoute
from payonce.runtime.runtime import Clock
from payonce.sidecar.authorization import KeylessAuth, UpstreamAuth
from payonce.sidecar.cors import RefusalCorsMiddleware
from payonce.sidecar.lifespan import LifespanAdapter
from payonce.sidecar.peer_checks import (
    APP_HOST_ALIASES,
    RELAY_HOST_ALIASES,
    AllowedHostMiddleware,
    ClientAddressMiddleware,
)
from payonce.sidecar.relay import RelayApp
from payonce.sidecar.startup_check import StartupCheckMiddleware
from payonce.utils.errors import ConfigError
from payonce.utils.log import log


def create_gateway(
    app: ASGIApp,
    settings: Settings,
    target: str,
    *,
    is_keyless: bool = False,
    allowed_hosts: Iterable[str] | None = None,
    clock: Clock | None = None,
) -> ASGIApp:
    """Unless `settings` say otherwise, the cache is on and `app` itself authorizes hits.

    `target` names `app` in cache keys, so that two apps on one store do not share entries.
    `is_keyless` is `--auth none`. `allowed_hosts` are accepted in `Host` beside the local names;
    with None, `Host` is not checked.
    """
    if is_keyless and settings.auth is not None:
        raise ConfigError(f"--auth none conflicts with PAYONCE_AUTH={settings.auth}; set only one")
    is_relay = isinstance(app, RelayApp)
    settings = _apply_defaults(settings, target)
    if not is_relay:
        app = LifespanAdapter(app)
    auth: CallerAuthenticator | None = None
    if settings.auth is None:
        auth = KeylessAuth() if is_keyless else UpstreamAuth(target)
    middleware = PayOnceMiddleware(
        app,
        settings=settings,
        clock=clock,
        auth=auth,
        host_aliases=RELAY_HOST_ALIASES if is_relay else APP_HOST_ALIASES,
        target=target,
        default_format=UnknownRoute() if is_relay else UnknownAppRoute(),
    )
    stack: ASGIApp = RefusalCorsMiddleware(middleware, app)
    if auth is None:
        log.info("Cache hits are authorized by PAYONCE_AUTH=%s.", settings.auth)
    else:
        route = None if is_keyless else AuthRoute(app, settings.auth_route)
        stack = StartupCheckMiddleware(stack, middleware.runtime_provider, route)
    stack = ClientAddressMiddleware(stack, os.environ.get("FORWARDED_ALLOW_IPS", ""))
    return stack if allowed_hosts is None else AllowedHostMiddleware(stack, allowed_hosts)


def _apply_defaults(settings: Settings, target: str) -> Settings:
    defaults: dict[str, Any] = {"cache_enabled": True}
    url = urlsplit(target)
    if url.hostname == "openrouter.ai":
        # Its list of models is public. The relay prepends the path of `target`.
        defaults["auth_route"] = "/v1/key" if url.path.startswith("/api") else "/api/v1/key"
    unset = defaults.keys() - settings.model_fields_set
    return settings.model_copy(update={name: defaults[name] for name in unset})
