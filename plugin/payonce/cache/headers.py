"""Classification of request headers. The cache key covers all that may affect a response."""

import re
from collections.abc import Iterable, Sequence
from hashlib import sha256
from operator import itemgetter
from urllib.parse import parse_qsl

from msgspec import Struct

from payonce.cache.entry import Headers
from payonce.cache.neutral_headers import is_balancer_cookie, is_neutral_header
from payonce.config.header_names import CONTROL_HEADERS, CREDENTIAL_HEADERS
from payonce.formats.clients import SESSION_HEADERS
from payonce.utils.lru import memoize

CREDENTIAL_PARAMETER = b"key"
# In order of precedence.
_SESSION_HEADERS = (b"x-payonce-session", *SESSION_HEADERS)

Credentials = tuple[tuple[bytes, bytes], ...]

_NEUTRAL, _CREDENTIAL, _LENGTH, _HOST, _MEDIA_TYPE, _KEYED, _CONTROL, _SESSION, _OTHER = range(9)
_KIND_BY_HEADER = {
    b"content-length": _LENGTH,
    b"host": _HOST,
    b"accept": _MEDIA_TYPE,
    b"content-type": _MEDIA_TYPE,
    **dict.fromkeys((b"content-encoding", b"cookie", b"forwarded", b"x-forwarded-host"), _OTHER),
    **dict.fromkeys(CREDENTIAL_HEADERS, _CREDENTIAL),
    **dict.fromkeys(CONTROL_HEADERS, _CONTROL),
    **dict.fromkeys(_SESSION_HEADERS, _SESSION),
}
# Values of `Accept` and `Content-Type` that are equivalent to plain JSON.
_DEFAULT_MEDIA_TYPES = frozenset(
    {b"*/*", b"application/json", b"application/json; charset=utf-8"}
    | {b"application/json;charset=utf-8", b"application/json; charset=UTF-8"}
)
_MAX_NAMES = 1024
_MAX_NAME_BYTES = 256
_MIN_MASKED_KEY_LENGTH = 12
_PORT = re.compile(rb":\d*(?=$|,)")
_FORWARDED_HOST = re.compile(rb'\bhost="?([^";,]*)', re.I)
# A host may identify its caller by such a header, and forward a credential to the provider.
_CALLER_IDENTITY_NAME = re.compile(
    rb"(?<![a-z])(api)?(key|token|auth|authorization|jwt|secret|cookie"
    rb"|tenant|user|customer|account|session)\b"
)
_CREDENTIAL_NAME = re.compile(
    rb"(key|token|auth|authorization|authentication|jwt|secret|password|credentials?)(?![a-z])"
    rb"|^cookie$"
)
_NON_SECRET_KEY_NAME = re.compile(rb"(cache|routing|websocket)[-_]key$")
# Vercel adds its proxy signature to every request, and it does not cover the body.
_SIGNATURE_HEADER = re.compile(rb"(?<!proxy-)signature|digest|content-(md5|sha256)|hmac", re.I)
_SIGV4_KEY = re.compile(rb"AWS4-\S+\s+Credential=([^/]+)")

_get_name = itemgetter(0)


class RequestHeaders(Struct, gc=False):
    credentials: Credentials
    # The headers that the cache key covers, sorted by name.
    keyed: Headers
    controls: Headers
    is_encoded: bool
    length: bytes
    session_name: str


class HeaderClassifier:
    """The full value of each header in `key_headers` is part of the key, even a neutral one.

    `tenant_header` contains the tenant id, set by a gateway that has authenticated the caller.
    Host names that match `host_aliases` share one cache key.
    """

    def __init__(
        self,
        key_headers: Iterable[str],
        tenant_header: str | None = None,
        host_aliases: re.Pattern[bytes] | None = None,
    ) -> None:
        self._host_aliases = host_aliases
        self._get_host_key = memoize(256)(self._build_host_key)
        self._tenant_header = (tenant_header or "").encode()
        self._key_headers = {name.encode() for name in key_headers}
        # A dict, not an LRU cache, because it is read for every header of every request.
        self._kinds: dict[bytes, int] = {}

    def classify_headers(
        self, headers: Sequence[tuple[bytes, bytes]], query: bytes = b""
    ) -> RequestHeaders:
        kinds = self._kinds
        credentials: Credentials = ()
        keyed: Headers = []
        control_headers: Headers = []
        is_encoded = has_custom_header = False
        length = b""
        session_name = ""
        for name, value in headers:
            kind = kinds.get(name)
            if kind is None:
                kind = self._classify_name(name)
            if kind == _NEUTRAL:
                continue
            if kind == _CREDENTIAL:
                credentials += ((name.lower(), value),)
            elif kind == _LENGTH:
                length = value
            elif kind == _HOST:
                keyed.append((b"host", self._get_host_key(value)))
            elif kind == _MEDIA_TYPE:
                if value not in _DEFAULT_MEDIA_TYPES:
                    keyed.append((name.lower(), value))
            elif kind == _KEYED:
                keyed.append((name.lower(), value))
                has_custom_header = True
            elif kind == _CONTROL:
                control_headers.append((name.lower(), value))
            elif kind == _SESSION:
                session_name = session_name or get_session_name(headers)
                if name.lower() in self._key_headers:
                    keyed.append((name.lower(), value))
                    has_custom_header = True
            elif name.lower() == b"content-encoding":
                is_encoded = is_encoded or value.strip().lower() not in (b"", b"identity")
            elif part := _extract_key_value(name.lower(), value):
                keyed.append((name.lower(), part))
                has_custom_header = True
        if query:
            credentials += tuple(
                p for p in parse_query_parameters(query) if p[0] == CREDENTIAL_PARAMETER
            )
        if credentials and (has_custom_header or len(credentials) > 1 or self._key_headers):
            keyed += self._select_key_credentials(credentials, keyed)
        if len(keyed) > 1:
            keyed.sort(key=_get_name)
        return RequestHeaders(credentials, keyed, control_headers, is_encoded, length, session_name)

    def _select_key_credentials(self, credentials: Credentials, keyed: Headers) -> Headers:
        """With several credentials, any may be a provider's key, so the key covers them all."""
        has_multiple = len(hash_credentials(credentials)) > 1
        has_multiple = has_multiple or any(
            _may_identify_caller(name) and name != self._tenant_header for name, _ in keyed
        )
        return [
            (name, sha256(_extract_secret(value)).digest())
            for name, value in credentials
            if has_multiple or name in self._key_headers
        ]

    def _build_host_key(self, header_value: bytes) -> bytes:
        host = _strip_port(header_value)
        return b"localhost" if self._host_aliases and self._host_aliases.fullmatch(host) else host

    def _classify_name(self, raw_name: bytes) -> int:
        name = raw_name.lower()
        kind = _KIND_BY_HEADER.get(name, _NEUTRAL if is_neutral_header(name) else _KEYED)
        is_interpreted = kind in (_CREDENTIAL, _CONTROL, _SESSION, _LENGTH)
        if name in self._key_headers and not (is_interpreted or name == b"content-encoding"):
            kind = _KEYED
        if len(self._kinds) < _MAX_NAMES and len(name) <= _MAX_NAME_BYTES:
            self._kinds[raw_name] = kind
        return kind


def parse_query_parameters(query: bytes) -> Headers:
    pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in pairs]


def hash_credentials(credentials: Credentials) -> tuple[str, ...]:
    """Return the SHA-256 of each distinct secret, whichever header contained it."""
    if len(credentials) == 1:
        secret = _extract_secret(credentials[0][1])
        return (sha256(secret).hexdigest(),) if secret else ()
    secrets = {_extract_secret(value) for _, value in credentials}
    return tuple(sorted(sha256(secret).hexdigest() for secret in secrets if secret))


def mask_credentials(credentials: Credentials) -> str | None:
    """Return the key's last 4 characters, or None below `_MIN_MASKED_KEY_LENGTH`."""
    secret = max((_extract_secret(value) for _, value in credentials), key=len, default=b"")
    return "…" + secret[-4:].decode("latin-1") if len(secret) >= _MIN_MASKED_KEY_LENGTH else None


@memoize(_MAX_NAMES)
def is_credential_name(name: bytes) -> bool:
    """Whether a header or query parameter is a cookie, or is named for a key or token."""
    name = name.lower()
    return bool(_CREDENTIAL_NAME.search(name)) and not (
        _NON_SECRET_KEY_NAME.search(name) or is_neutral_header(name)
    )


def get_header(headers: Sequence[tuple[bytes, bytes]], name: bytes) -> str:
    # Most lookups find nothing, and this test has no Python loop.
    if name not in b" ".join(map(_get_name, headers)).lower():
        return ""
    return b", ".join([value for key, value in headers if key.lower() == name]).decode("latin-1")


def get_session_name(headers: Iterable[tuple[bytes, bytes]]) -> str:
    """Return `X-PayOnce-Session`, else the client's own session id, else an empty string."""
    values = {name.lower(): value for name, value in headers}
    names = (values.get(name, b"").strip() for name in _SESSION_HEADERS)
    return next(filter(None, names), b"").decode(errors="backslashreplace")


def has_body_signature(headers: Headers) -> bool:
    return any(
        _SIGNATURE_HEADER.search(name) or value.startswith(b"AWS4-") for name, value in headers
    )


def remove_headers(headers: Iterable[tuple[bytes, bytes]], *names: bytes) -> Headers:
    return [pair for pair in headers if pair[0].lower() not in names]


def _extract_secret(credential: bytes) -> bytes:
    """Remove the `Bearer` scheme, or a SigV4 signature, which changes with each request."""
    if sigv4_match := _SIGV4_KEY.match(credential):
        return sigv4_match[1]
    scheme, _, rest = credential.strip().partition(b" ")
    return rest.strip() if scheme.lower() == b"bearer" else credential.strip()


def _extract_key_value(name: bytes, value: bytes) -> bytes:
    if name == b"cookie":
        cookies = (cookie.strip() for cookie in value.split(b";"))
        return b"; ".join(cookie for cookie in cookies if not is_balancer_cookie(cookie))
    if name == b"forwarded":
        value = b",".join(_FORWARDED_HOST.findall(value))
    return _strip_port(value)


def _strip_port(host: bytes) -> bytes:
    return _PORT.sub(b"", host.strip().lower())


@memoize(_MAX_NAMES)
def _may_identify_caller(name: bytes) -> bool:
    return _CALLER_IDENTITY_NAME.search(name.replace(b"_", b"-")) is not None
