"""The body fields (dotted paths) and headers that a cache rule may exclude from the key."""

import re
from collections.abc import Collection

from payonce.config.header_names import CONTROL_HEADERS, CREDENTIAL_HEADERS
from payonce.formats import API_FORMATS

HEADER_PREFIX = "header:"
MAX_PATH_SEGMENTS = 4

_HEADER_NAME = re.compile(r"[a-z0-9!#$%&'+.^_`|~-]+")
_CREDENTIAL = re.compile(
    r"(^|[-_.])(api[-_]?key|key|token|auth|authorization|jwt|secret|password|credentials?)$"
)
# Their names end like a credential's, but they only label a request.
_LABELS = ("prompt_cache_key", "cache-key", "cache_key", "idempotency_key", "routing-key")
# SDKs and gateways merge what is in these into the request that the provider gets.
_WRAPPERS = ("extra_body", "additionalModelRequestFields")
_PROMPT_FIELDS = frozenset(
    name
    for api_format in API_FORMATS.values()
    for name in (*api_format.prompt_fields, *api_format.prefix_fields)
    if api_format.needs_price
)
_MODEL_FIELDS = ("model", "models", "modelId", "model_id")
_FORMAT_FIELDS = ("stream", "encoding_format", "dimensions")


def validate_ignored_field(name: str) -> str | None:
    """Return why `name` cannot be ignored, or None.

    `name` is a dotted path, or `header:` and a lower-case header name.
    """
    if name.startswith(HEADER_PREFIX):
        return _validate_ignored_header(name.removeprefix(HEADER_PREFIX))
    segments = name.split(".")
    if "" in segments or "*" in name or "[" in name or ":" in segments[0]:
        return "expected a field such as metadata.run_id, or header:NAME"
    if len(segments) > MAX_PATH_SEGMENTS:
        return f"a path has at most {MAX_PATH_SEGMENTS} steps"
    if segments[0] in _WRAPPERS:
        segments = segments[1:]
    if not segments:
        return "it may contain the model or the prompt; name a field inside it"
    if segments[0] in _MODEL_FIELDS:
        return "the model is always part of the key"
    if segments[0] in _PROMPT_FIELDS:
        return "the prompt is always part of the key"
    if segments[0] in _FORMAT_FIELDS:
        return "the response would have the wrong format"
    if is_credential(segments[-1]):
        return "a credential is always part of the key"
    return None


def is_credential(name: str) -> bool:
    name = name.lower()
    return _CREDENTIAL.search(name) is not None and not name.endswith(_LABELS)


def format_header_name(name: bytes) -> str:
    """Return `name` in the form that a rule's `ignore` list uses."""
    return HEADER_PREFIX + name.decode("latin-1")


def is_ignored(name: str, ignored: Collection[str]) -> bool:
    """Whether a field or header is listed, or is inside a field that is."""
    if name in ignored:
        return True
    if "." not in name or name.startswith(HEADER_PREFIX):
        return False
    return any(name.startswith(f"{outer}.") for outer in ignored)


def _validate_ignored_header(name: str) -> str | None:
    if not _HEADER_NAME.fullmatch(name):
        return "expected one complete header name after header:"
    if name.encode() in CREDENTIAL_HEADERS or name == "cookie" or is_credential(name):
        return "a credential is always part of the key"
    if name.encode() in CONTROL_HEADERS:
        return "that header controls the cache"
    return None
