"""Identification of the caller, and whether it may receive cached responses."""

import inspect
import ipaddress
import pkgutil
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple
from uuid import UUID

from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Scope

from payonce.asgi.subrequest import SubrequestAuthorizer
from payonce.cache.headers import Credentials, get_header, hash_credentials, mask_credentials
from payonce.config.settings import AUTH_MODES, AUTH_REQUIRED_MESSAGE, Settings
from payonce.runtime.runtime import Runtime
from payonce.tenants.callers import Identity, ResolvedCaller, add_end_user
from payonce.utils.errors import ConfigError
from payonce.utils.lru import memoize

Authorize = Callable[[HTTPConnection], Awaitable[object] | object]

# Scope key: the request was forwarded, but has no X-Forwarded-For from FORWARDED_ALLOW_IPS.
UNTRUSTED_FORWARDING = "payonce.untrusted_forwarding"

# A union in the `isinstance` call would be built again for each request.
_NAME_TYPES = (Identity, str, int, UUID, type(None))


class AuthResult(NamedTuple):
    """The caller's identity, as known before the body is read."""

    identity: Identity
    # The tenants to charge, where that is not just the identity's.
    payers: tuple[str, ...]
    may_reuse: bool
    # If False, the caller is unauthenticated until the app has sent it a 2xx.
    is_verified: bool

    def is_accepted(self, runtime: Runtime) -> bool:
        return self.is_verified or runtime.caller_auth_cache.is_accepted(self.identity.tenant)

    def resolve_caller(
        self, runtime: Runtime, is_accepted: bool, end_user: str = ""
    ) -> ResolvedCaller:
        identity = add_end_user(self.identity, end_user) if end_user else self.identity
        return runtime.callers.resolve_caller(
            identity, may_reuse=self.may_reuse, is_accepted=is_accepted, payers=self.payers
        )


class CallerAuthenticator:
    """Identifies callers by `authorize`, or else by the mode in `PAYONCE_AUTH`."""

    def __init__(self, settings: Settings, authorize: Authorize | None) -> None:
        if authorize is None and settings.auth not in (None, *AUTH_MODES):
            authorize = _load_function(settings.auth or "")
        self.mode = "function" if authorize else settings.auth
        self._authorize = authorize and _wrap_as_async(authorize)
        self._header = (settings.auth_header or "").encode()
        is_observe_mode = settings.mode == "observe"
        # Observe mode serves no cached response, so unverified credentials suffice.
        self._may_reuse_unverified = is_observe_mode and self.mode is None
        if settings.cache_enabled and self.mode is None and not is_observe_mode:
            raise ConfigError(AUTH_REQUIRED_MESSAGE)
        if settings.auth_lease and self.mode not in (None, "subrequest"):
            raise ConfigError(
                "PAYONCE_AUTH_LEASE needs PAYONCE_AUTH=subrequest, or the LiteLLM proxy"
            )

    def create_subrequests(self, app: ASGIApp, settings: Settings) -> SubrequestAuthorizer | None:
        return SubrequestAuthorizer(app, settings) if self.mode == "subrequest" else None

    async def identify(
        self, runtime: Runtime, scope: Scope, credentials: Credentials
    ) -> AuthResult:
        """An HTTPException from the app's `authorize` function propagates."""
        name: object = None
        if self._authorize:
            name = await self._authorize(HTTPConnection(scope))
        elif self.mode == "trusted":
            name = self._header and get_header(scope["headers"], self._header).strip()
            if not name:
                return self._identify_unnamed(
                    runtime, scope, credentials, may_reuse=True, is_verified=True
                )
        elif self.mode == "subrequest":
            may_reuse = bool(hash_credentials(credentials))
            return self._identify_unnamed(runtime, scope, credentials, may_reuse=may_reuse)
        elif self.mode == "user":
            name = _get_user_identity(runtime, scope)
        # `True`, or an object with the default repr, would put unrelated callers in one tenant.
        if type(name) is bool or not isinstance(name, _NAME_TYPES):
            raise TypeError(f"a tenant id must be a string, not {type(name).__name__}")
        if name is not None and (result := _identify_named(name, credentials)):
            return result
        return self._identify_unnamed(
            runtime, scope, credentials, may_reuse=self._may_reuse_unverified
        )

    def _identify_unnamed(
        self,
        runtime: Runtime,
        scope: Scope,
        credentials: Credentials,
        *,
        may_reuse: bool,
        is_verified: bool = False,
    ) -> AuthResult:
        if UNTRUSTED_FORWARDING in scope and not hash_credentials(credentials):
            # The peer may be a proxy for many clients, which must not share entries.
            may_reuse = False
            detail = (
                "a forwarded request has no credential and no X-Forwarded-For from a peer in "
                "FORWARDED_ALLOW_IPS, so it is charged to its peer and gets no cache hits"
            )
            runtime.counters.record_error("proxy_untrusted", detail)
        return identify_by_credentials(
            scope, credentials, may_reuse=may_reuse, is_verified=is_verified
        )


def identify_by_credentials(
    scope: Scope, credentials: Credentials, *, may_reuse: bool, is_verified: bool = False
) -> AuthResult:
    """Identify a caller that the app has not named, by its API keys or else by its address."""
    if keys := hash_credentials(credentials):
        return _identify_by_keys(keys, mask_credentials(credentials), may_reuse, is_verified)
    if client := scope.get("client"):
        return AuthResult(_identify_address(client[0]), (), may_reuse, is_verified)
    return AuthResult(Identity("anonymous"), (), False, is_verified)


@memoize(4096)
def _identify_address(address: str) -> Identity:
    """`address` may be arbitrary text from X-Forwarded-For, and must not equal a key's SHA-256."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return Identity(f"address:{address}")
    if isinstance(parsed, ipaddress.IPv6Address):
        # One client is one tenant, whichever IP version it connects with.
        if parsed.ipv4_mapped:
            return Identity(str(parsed.ipv4_mapped))
        if parsed.is_loopback:
            return Identity("127.0.0.1")
    return Identity(address)


@memoize(4096)
def _identify_named(
    name: str | Identity | int | UUID, credentials: Credentials
) -> AuthResult | None:
    keys = hash_credentials(credentials)
    identity = name if isinstance(name, Identity) else Identity(name)
    if not identity.tenant:
        return None
    if identity.key is None and len(keys) == 1:
        aliases = {"key": mask_credentials(credentials), **identity.aliases}
        identity = identity.copy_with(key=keys[0], aliases=aliases)
    elif identity.key is None and keys:
        # The valid key is unknown, and a fake one must not create a new key budget.
        identity = identity.copy_with(key=f"several keys of {identity.tenant}")
    return AuthResult(identity, (), True, True)


@memoize(4096)
def _identify_by_keys(
    keys: tuple[str, ...], key_suffix: str | None, may_reuse: bool, is_verified: bool
) -> AuthResult:
    if len(keys) == 1:
        identity = Identity(keys[0], key=keys[0], aliases={"tenant": key_suffix, "key": key_suffix})
        return AuthResult(identity, (), may_reuse, is_verified)
    # The valid key is unknown. All must match for a hit and each is charged, so adding a fake
    # key gives neither another tenant's responses nor a new budget.
    return AuthResult(Identity("+".join(keys), key="several keys"), keys, may_reuse, is_verified)


def _get_user_identity(runtime: Runtime, scope: Scope) -> object:
    if "user" not in scope:
        runtime.counters.record_error(
            "auth_user_missing", "add AuthenticationMiddleware after ours"
        )
        return None
    try:
        return scope["user"].identity if scope["user"].is_authenticated else None
    except NotImplementedError:
        # Starlette's BaseUser leaves it undefined, as does SimpleUser in older releases.
        runtime.counters.record_error("auth_user_missing", "give the user class an `identity`")
        return None


def _load_function(reference: str) -> Authorize:
    try:
        function: Authorize = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"PAYONCE_AUTH: cannot load {reference}: {error}") from error
    if not callable(function):
        raise ConfigError(f"PAYONCE_AUTH: {reference} is not a function")
    return function


def _wrap_as_async(function: Authorize) -> Callable[[HTTPConnection], Awaitable[object]]:
    if inspect.iscoroutinefunction(function):
        return function
    return partial(_call_in_thread, function)


async def _call_in_thread(function: Authorize, connection: HTTPConnection) -> object:
    result = await run_in_threadpool(function, connection)
    return await result if inspect.isawaitable(result) else result
