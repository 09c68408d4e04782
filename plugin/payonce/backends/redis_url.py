"""Parsing of `PAYONCE_REDIS_URL`: a server, a cluster node or a Sentinel service."""

import re
import threading
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlencode, urlsplit

from redis import ConnectionPool, Redis, Sentinel, SSLConnection, exceptions
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from payonce.utils.errors import ConfigError

Address = tuple[str, int]

# In seconds. It decides when an unresponsive connection is replaced; calls have their own timeout.
_SOCKET_TIMEOUT = 2
_FIXED_OPTIONS: dict[str, Any] = {
    "socket_timeout": _SOCKET_TIMEOUT,
    "socket_connect_timeout": _SOCKET_TIMEOUT,
    "protocol": 2,
    "decode_responses": False,
    "health_check_interval": 0,
    # A command whose reply was lost may have run, so it must not be sent again.
    "retry": Retry(NoBackoff(), 0),
}
_IGNORED_OPTIONS = ("max_connections", "timeout", "retry_on_timeout", "retry_on_error")
_SENTINEL_PORT = 26379
_SENTINEL_POLL_INTERVAL = 0.5
_INVALID_URL_MESSAGE = (
    "PAYONCE_REDIS_URL: expected redis[s]://[[user]:password@]host[:port][/db], unix:///path or "
    "redis[s]+sentinel://[[user]:password@]host[:port][,host[:port]]/service[/db], with the "
    "password percent-encoded and only redis-py's options"
)


class RedisEndpoint:
    """The address of one server. `options` are those of redis-py's connection pool."""

    def __init__(self, parts: SplitResult, url: str) -> None:
        if parts.scheme == "unix":
            is_complete = bool(parts.path)
        else:
            is_complete = bool(parts.hostname and re.fullmatch(r"/?\d*", parts.path))
        if not is_complete:
            raise ValueError("the URL has no server address")
        url_options: dict[str, Any] = parse_url(url)  # type: ignore[no-untyped-call]
        options = {
            name: value for name, value in url_options.items() if name not in _IGNORED_OPTIONS
        }
        self.options: dict[str, Any] = options | _FIXED_OPTIONS
        self.name = " ".join(str(url_options.get(part)) for part in ("host", "port", "path", "db"))
        # Raises for an unknown option, without connecting.
        ConnectionPool(**self.options).make_connection()

    def create_client(self, address: Address | None = None) -> Redis:
        """Create a client for the URL's server, or for the node at `address`."""
        options = self.options.copy()
        if address is not None:
            options["host"], options["port"] = address
        return Redis(connection_pool=ConnectionPool(**options))


class SentinelEndpoint:
    """A primary discovered through Sentinel. The URL's user and password are the primary's."""

    def __init__(self, parts: SplitResult) -> None:
        user_info, _, hosts = parts.netloc.rpartition("@")
        service, _, database = parts.path.removeprefix("/").partition("/")
        self._service = unquote(service)
        self._addresses = [_parse_sentinel_address(host.strip()) for host in hosts.split(",")]
        if not self._service:
            raise ValueError("the URL has no service name")
        query = dict(parse_qsl(parts.query))
        sentinel_credentials = {
            "username": query.pop("sentinel_username", None),
            "password": query.pop("sentinel_password", None),
        }
        scheme = parts.scheme.removesuffix("+sentinel")
        url = f"{scheme}://{user_info}@primary/{database}?{urlencode(query)}"
        self.primary = RedisEndpoint(urlsplit(url), url)
        options = self.primary.options.copy()
        del options["host"]
        options["ssl"] = options.pop("connection_class", None) is SSLConnection
        self._sentinel_options = options | sentinel_credentials | {"db": 0}
        self.name = f"sentinel {self._service} {options.get('db')}"
        # Set by `watch_primary`. None while no sentinel names a reachable primary.
        self.primary_address: Address | None = None

    def discover_primary(self) -> Address:
        address: Address = self._create_sentinel().discover_master(self._service)
        return address

    def watch_primary(self, stop_event: threading.Event) -> None:
        """Needs its own thread, since an unreachable sentinel blocks for the socket timeout."""
        sentinel = self._create_sentinel()
        while not stop_event.wait(_SENTINEL_POLL_INTERVAL):
            try:
                self.primary_address = sentinel.discover_master(self._service)
            except exceptions.RedisError:
                self.primary_address = None

    def _create_sentinel(self) -> Sentinel:
        return Sentinel(self._addresses, sentinel_kwargs=self._sentinel_options)


def parse_endpoint(url: str) -> RedisEndpoint | SentinelEndpoint:
    try:
        parts = urlsplit(url)
        parse_qsl(parts.query, strict_parsing=True)
        if parts.fragment:
            raise ValueError("the URL has a fragment")
        if parts.scheme.endswith("+sentinel"):
            return SentinelEndpoint(parts)
        return RedisEndpoint(parts, url)
    except (ValueError, TypeError, exceptions.RedisError):
        # The error may quote part of a password.
        raise ConfigError(_INVALID_URL_MESSAGE) from None


def _parse_sentinel_address(host: str) -> Address:
    parts = urlsplit(f"//{host}")
    if not parts.hostname:
        raise ValueError("the sentinel address has no host")
    return parts.hostname, parts.port or _SENTINEL_PORT
