"""Restriction of `Accept-Encoding` to the encodings that a meter can read."""

from starlette.types import Scope

from payonce.cache.controls import parse_directives
from payonce.cache.entry import Headers
from payonce.cache.headers import get_header, remove_headers
from payonce.formats.meter import READABLE_ENCODINGS
from payonce.utils.lru import memoize


def restrict_accept_encoding(scope: Scope) -> None:
    """A response in an unreadable encoding could be neither settled nor stored."""
    if value := select_accept_encoding(get_header(scope["headers"], b"accept-encoding"), False):
        scope["headers"] = replace_accept_encoding(scope["headers"], value)


@memoize(64)
def select_accept_encoding(accept_encoding: str, rewrites_body: bool) -> bytes | None:
    """Return the header's new value, or None if every encoding in it is readable."""
    codings = parse_directives(accept_encoding.replace(";", "="))
    readable = ("identity",) if rewrites_body else READABLE_ENCODINGS
    if all(name in readable for name, _ in codings if name):
        return None
    names = [name for name, quality in codings if name in readable and not _is_zero(quality)]
    return ", ".join(names or ["identity"]).encode()


def replace_accept_encoding(headers: Headers, value: bytes) -> Headers:
    return [*remove_headers(headers, b"accept-encoding"), (b"accept-encoding", value)]


def _is_zero(quality: str) -> bool:
    return bool(quality) and not quality.removeprefix("q").strip("=0. ")
