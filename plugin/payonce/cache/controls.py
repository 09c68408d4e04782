"""Cache directives: those of a request's headers and body, and those of a response's headers."""

import re
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from payonce.cache.entry import Headers
from payonce.cache.headers import get_header
from payonce.config.header_names import LABEL_HEADERS
from payonce.formats.values import Json, as_dict

_SALT_FIELD = "cacheSalt"
_MAX_LABEL_LENGTH = 200


class CacheControls(Struct, frozen=True, gc=False):
    salted: bool = False
    no_store: bool = False
    no_cache: bool = False
    only_if_cached: bool = False
    max_age: float | None = None
    ttl: float | None = None
    allow_reuse: bool = False
    revision: str | None = None
    prompt_version: str | None = None
    prefix_revision: str | None = None
    builder_revision: str | None = None


NO_CONTROLS = CacheControls()


def parse_body_controls(body: Json) -> CacheControls:
    if "cache" not in body and "options" not in body and _SALT_FIELD not in body:
        return NO_CONTROLS
    salts = (body.get(_SALT_FIELD), as_dict(body.get("options")).get(_SALT_FIELD))
    salted = any(salt is not None and str(salt).strip() for salt in salts)
    if not (directives := as_dict(body.get("cache"))):
        return CacheControls(salted=True) if salted else NO_CONTROLS
    return CacheControls(
        salted=salted,
        no_store=bool(directives.get("no-store")) or directives.get("use-cache") is False,
        no_cache=bool(directives.get("no-cache")),
        max_age=parse_seconds(directives.get("s-maxage", directives.get("s-max-age"))),
        ttl=parse_seconds(directives.get("ttl")),
    )


def merge_header_controls(
    controls: CacheControls, headers: Iterable[tuple[bytes, bytes]]
) -> CacheControls:
    """Apply `headers` to `controls`. Of two conflicting values, the stricter one applies."""
    for name, raw_value in headers:
        value = raw_value.decode("latin-1").strip()
        if name == b"cache-control":
            for directive, argument in parse_directives(value):
                if directive == "no-store":
                    controls = replace(controls, no_store=True)
                elif directive == "no-cache":
                    controls = replace(controls, no_cache=True)
                elif directive == "only-if-cached":
                    controls = replace(controls, only_if_cached=True)
                elif directive == "max-age":
                    ages = (parse_seconds(argument), controls.max_age)
                    controls = replace(controls, max_age=min(a for a in ages if a is not None))
        elif name == b"x-payonce-reuse":
            controls = replace(controls, allow_reuse=value.lower() == "allow")
        elif name == b"x-payonce-revision":
            revisions = f"{controls.revision}, {value}" if controls.revision else value
            controls = replace(controls, revision=revisions or None)
        elif name in LABEL_HEADERS:
            controls = replace(controls, **{LABEL_HEADERS[name]: value[:_MAX_LABEL_LENGTH] or None})
    return controls


def parse_directives(cache_control: str) -> list[tuple[str, str]]:
    parts = (directive.partition("=") for directive in cache_control.lower().split(","))
    return [(name.strip(), argument.strip().strip('"')) for name, _, argument in parts]


def has_salt_field(body: Json) -> bool:
    return _SALT_FIELD in body or ("options" in body and _SALT_FIELD in as_dict(body["options"]))


def remove_salt(body: Json) -> Json:
    if not has_salt_field(body):
        return body
    body = {name: value for name, value in body.items() if name != _SALT_FIELD}
    if _SALT_FIELD in as_dict(body.get("options")):
        body["options"] = {
            name: value for name, value in body["options"].items() if name != _SALT_FIELD
        }
        if not body["options"]:
            del body["options"]
    return body


def parse_seconds(value: object) -> float | None:
    """Return 0, which prevents reuse, for a value that is not a non-negative number."""
    if value is None:
        return None
    return float(str(value)) if re.fullmatch(r"[0-9]{1,30}(\.[0-9]+)?", str(value)) else 0


class ResponseCacheDirectives(NamedTuple):
    # Set if the response must not be stored.
    rejection_reason: str | None = None
    lifetime: float | None = None
    # The request headers that a later request must match to be served this response.
    vary_headers: tuple[bytes, ...] = ()
    # `Cache-Control` forbids storing the response, and `override_no_store` allows it.
    is_overridden: bool = False


_NO_DIRECTIVES = ResponseCacheDirectives()
_DIRECTIVE_HEADERS = frozenset({b"cache-control", b"vary", b"x-litellm-attempted-fallbacks"})


def parse_cache_directives(
    headers: Headers, *, override_no_store: bool = False
) -> ResponseCacheDirectives:
    if _DIRECTIVE_HEADERS.isdisjoint([name.lower() for name, _ in headers]):
        return _NO_DIRECTIVES
    if get_header(headers, b"x-litellm-attempted-fallbacks") not in ("", "0"):
        return ResponseCacheDirectives("fallback")
    directives = dict(parse_directives(get_header(headers, b"cache-control")))
    vary_names = {name for name, _ in parse_directives(get_header(headers, b"vary"))}
    # Servers send `no-cache` with every event stream, to keep proxies from buffering it.
    if "event-stream" in get_header(headers, b"content-type").lower():
        directives.pop("no-cache", None)
    is_forbidden = not directives.keys().isdisjoint(("no-store", "no-cache", "private"))
    lifetime = parse_seconds(directives.get("s-maxage", directives.get("max-age")))
    if lifetime is not None:
        lifetime -= parse_seconds(get_header(headers, b"age")) or 0
        if lifetime <= 0:
            is_forbidden, lifetime = True, None
    if "*" in vary_names or (is_forbidden and not override_no_store):
        return ResponseCacheDirectives("host_no_store")
    # A response is stored uncompressed, which every client accepts.
    names = sorted(name.encode("latin-1") for name in vary_names - {"", "accept-encoding"})
    return ResponseCacheDirectives(None, lifetime, tuple(names), is_forbidden)


def compute_vary_digest(request_headers: Headers, names: tuple[bytes, ...]) -> bytes:
    """Hash the values of the headers `names`, because one of them may be a credential."""
    if not names:
        return b""
    values = [get_header(request_headers, name) for name in names]
    return sha256(msgspec.msgpack.encode(values)).digest()
