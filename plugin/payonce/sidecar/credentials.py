"""Finding the credentials in a request to an upstream whose authentication scheme is unknown."""

import re
from typing import NamedTuple

from payonce.asgi.subrequest import QUERY_PREFIX
from payonce.cache.entry import Headers
from payonce.cache.headers import CREDENTIAL_PARAMETER, is_credential_name, parse_query_parameters
from payonce.cache.neutral_headers import is_balancer_cookie
from payonce.config.header_names import CREDENTIAL_HEADERS

_KEY_FIELDS = CREDENTIAL_HEADERS | {QUERY_PREFIX + CREDENTIAL_PARAMETER}
# SDKs require a key, so the manuals of keyless servers tell their users to send one of these.
_PLACEHOLDER = re.compile(
    rb"(bearer *)?(sk-)?"
    rb"(empty|ollama|lm-?studio|no-key(-required)?|not[-_]?(needed|required|used)|unused"
    rb"|none|null|n/?a|dummy([-_]key)?|placeholder|anything|key|x*|-)",
    re.IGNORECASE,
)
# Each tenant field is charged, so a value that users share would give them one budget. These
# exclude `sidebar_state`, `next-auth.callback-url`, `has_session=false` and `X-Auth-Method`.
_SESSION_COOKIE_NAME = re.compile(
    rb"(sess|session|sid|token|auth|key|jwt)([-_.]?(id|cookie))?([-_.]?v?\d+)?$", re.IGNORECASE
)
_FLAG_VALUE = re.compile(rb".{0,4}|false|undefined|deleted", re.IGNORECASE)
_ATTRIBUTE_NAME = re.compile(
    rb"(type|method|scheme|mode|provider|issuer|realm|version|ur[il]|groups?|roles?|scopes?"
    rb"|limit|budget|count)$",
    re.IGNORECASE,
)


class CallerCredentials(NamedTuple):
    """Each field is a header, or a query parameter with `QUERY_PREFIX`."""

    # API keys, cookies, and fields named for a key or token.
    all_fields: Headers
    # The subset that identifies the tenant. Empty for a caller known only by address.
    tenant_fields: Headers
    # Whether a value in `tenant_fields` is a placeholder.
    has_placeholder: bool = False

    @property
    def has_secret(self) -> bool:
        """Whether any value is not a placeholder, and so could be revoked."""
        return not all(is_placeholder(value) for _, value in self.all_fields)

    def get_tenant_secrets(self) -> Headers:
        """Return `tenant_fields`, with each Cookie header reduced to its session values."""
        secrets = [pair for pair in self.tenant_fields if pair[0] != b"cookie"]
        return secrets or [(b"cookie", value) for value in _find_sessions(self.tenant_fields)]


def find_credentials(headers: Headers, query: bytes) -> CallerCredentials:
    """The tenant is the first present of: API keys, tokens, session cookies, placeholder keys."""
    keys: Headers = []
    tokens: Headers = []
    cookies: Headers = []
    fields = headers + get_query_fields(query) if query else headers
    for name, value in fields:
        if name in _KEY_FIELDS:
            keys.append((name, value))
        elif name == b"cookie":
            if own_cookies := b"; ".join(_split_cookies(value)):
                cookies.append((name, own_cookies))
        elif is_credential_name(name):
            tokens.append((name, value))
    all_fields = keys + tokens + cookies
    if secrets := _select_secrets(keys) or _select_secrets(_remove_attributes(tokens)):
        return CallerCredentials(all_fields, secrets)
    tenant_fields = cookies if _find_sessions(cookies) else keys
    has_placeholder = any(is_placeholder(value) for _, value in tenant_fields)
    return CallerCredentials(all_fields, tenant_fields, has_placeholder)


def get_query_fields(query: bytes) -> Headers:
    return [(QUERY_PREFIX + name, value) for name, value in parse_query_parameters(query)]


def is_placeholder(credential: bytes) -> bool:
    return _PLACEHOLDER.fullmatch(credential) is not None


def _select_secrets(fields: Headers) -> Headers:
    return [pair for pair in fields if not is_placeholder(pair[1])]


def _remove_attributes(fields: Headers) -> Headers:
    return [pair for pair in fields if not _ATTRIBUTE_NAME.search(pair[0])]


def _split_cookies(header_value: bytes) -> list[bytes]:
    cookies = (cookie.strip() for cookie in header_value.split(b";"))
    return [cookie for cookie in cookies if cookie and not is_balancer_cookie(cookie)]


def _find_sessions(cookie_headers: Headers) -> list[bytes]:
    cookies = (cookie for _, value in cookie_headers for cookie in _split_cookies(value))
    pairs = (cookie.partition(b"=") for cookie in cookies)
    return [
        value.strip(b'"')
        for name, _, value in pairs
        if _SESSION_COOKIE_NAME.search(name) and not _FLAG_VALUE.fullmatch(value)
    ]
