"""Parses the upstream's URL, and maps request paths to and from it."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit, urlunsplit
from urllib.request import getproxies, proxy_bypass

from starlette.types import Scope
from yarl import URL

from payonce.utils.errors import ConfigError

_EXAMPLE = "such as http://127.0.0.1:8080"


class UpstreamAddress:
    def __init__(self, text: str) -> None:
        self.url = _parse_url(text.strip())
        self.proxy = _find_proxy(self.url)
        self._origin = str(self.url.origin())
        self._prefix = self.url.raw_path.rstrip("/")

    def __str__(self) -> str:
        return self._origin + self._prefix

    def build_target(self, scope: Scope) -> bytes:
        """The path and query are forwarded verbatim. They cannot change the host."""
        path: bytes = scope["raw_path"]
        if not path.startswith(b"/"):
            path = b"/" + path
        prefix = self._prefix.encode()
        # A base URL that was copied from an SDK's settings already ends in /v1.
        if path.startswith(b"/v1/"):
            prefix = prefix.removesuffix(b"/v1")
        query: bytes = scope["query_string"]
        return prefix + path + b"?" + query if query else prefix + path

    def build_url(self, scope: Scope) -> URL:
        return URL(self._origin + self.build_target(scope).decode("latin-1"), encoded=True)

    def rewrite_location(self, location: str) -> str:
        """Invert `build_target`: a URL under the upstream's becomes a path on this server.

        Any other `location` is returned unchanged.
        """
        try:
            parts = urlsplit(location)
            port = parts.port
        except ValueError:
            return location
        if parts.netloc:
            # A server behind a TLS terminator may give its own URL the wrong scheme.
            is_same_port = port == self.url.port or (port is None and self.url.is_default_port())
            if parts.hostname != self.url.raw_host or not is_same_port:
                return location
        elif not parts.path.startswith("/"):
            return location
        if not f"{parts.path}/".startswith(f"{self._prefix}/"):
            return location
        path = parts.path.removeprefix(self._prefix.removesuffix("/v1")) or "/"
        # A reference that starts with `//` would name a host.
        path = f"/.{path}" if path.startswith("//") else path
        return urlunsplit(("", "", path, parts.query, parts.fragment))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _parse_url(text: str) -> URL:
    try:
        url = URL(text)
        is_web_address = url.scheme in ("http", "https") and url.host and url.port
    except ValueError:
        is_web_address = False
    # The messages do not quote the URL, which may contain a password.
    if not is_web_address or " " in text:
        raise ConfigError(f"expected a URL that starts with http:// or https://, {_EXAMPLE}")
    if url.user or url.password:
        raise ConfigError("leave the user and password out: each caller sends its own key")
    if url.query_string or url.fragment:
        raise ConfigError(f"expected a URL with no ? or #, {_EXAMPLE}")
    return url


def _find_proxy(url: URL) -> URL | None:
    """Return the forward proxy that the environment configures for `url`."""
    proxies = getproxies()
    configured = proxies.get(url.scheme)
    if not configured or is_loopback(url.host or "") or _is_excluded(url, proxies.get("no", "")):
        return None
    with suppress(ValueError):
        proxy = URL(configured if "://" in configured else f"http://{configured}")
        if proxy.scheme in ("http", "https") and proxy.host and proxy.port:
            return proxy
    # The message omits the value, which may contain a password.
    raise ConfigError(f"{url.scheme.upper()}_PROXY must be HOST:PORT or an http(s):// URL")


def _is_excluded(url: URL, no_proxy: str) -> bool:
    """`proxy_bypass` matches names and ports. IP networks are matched here."""
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(url.host or "") in ipaddress.ip_network(entry.strip(), False):
                return True
    host = f"[{url.host}]" if ":" in (url.host or "") else url.host
    return bool(proxy_bypass(f"{host}:{url.port}"))
