"""Classification of an error response by status and structured fields, never by its message."""

import re
from typing import Literal, NamedTuple

import msgspec

from payonce.formats.values import Json, as_dict, as_dict_list, as_str

ErrorBilling = Literal["free", "billed"]

BAD_REQUEST_STATUSES = (400, 422)

_MAX_BODY_BYTES = 1 << 20
_MAX_CODE_LENGTH = 200
_TIMEOUT_STATUSES = (408, 504, 524)
_UNSTARTED_STATUSES = (401, 402, 404, 405, 413, 415, 429)
# An app may wrap a provider's 400 in one of these.
_WRAPPING_STATUSES = (500, 502)

# Codes are compared in lower case and without separators: `content_filter` is `contentfilter`.
_SEPARATORS = re.compile(r"[^a-z0-9]")
_BILLED_CODE = re.compile(
    r"content(filter|policy|safety|blocked)|guardrail|moderation|responsibleai|jailbreak"
    r"|policyviolation|invalidprompt|promptinjection|datainspection|(response|output)blocked"
    # The model generated output that the provider could not parse.
    r"|toolusefailed|jsonvalidatefailed|outputparsefailed"
    r"|timeout|timedout|deadlineexceeded|^(408|504|524)$"
)
_SERVER_ERROR_CODE = re.compile(
    r"servererror|internalserver|^(apierror|internal|unknown)$|overloaded|unavailable|capacity"
    r"|ratelimit|resourceexhausted|throttling|notimplemented|notsupported"
)
# A numeric code is the provider's status, in a body that an app relays under another status.
_GENERIC_CODE = re.compile(
    r"(invalidrequest|invalidargument|badrequest|validation)?(error)?|400|422"
)


class ErrorFields(NamedTuple):
    """The structured fields of an error, in any provider's format."""

    # The normalized `type`, `code`, `status` and `x-amzn-errortype`, except the HTTP status itself.
    codes: tuple[str, ...] = ()
    param: str = ""

    @property
    def is_generic(self) -> bool:
        """True if no field identifies a cause more specific than "bad request"."""
        return not self.param and all(map(_GENERIC_CODE.fullmatch, self.codes))


def parse_error_fields(status: int, body: bytes | Json | str, error_type: str = "") -> ErrorFields:
    """`error_type` is the value of the `x-amzn-errortype` response header."""
    document = _parse_document(body)
    outer = as_dict(document.get("response")) or as_dict(document.get("detail")) or document
    error = as_dict(outer.get("error")) or outer
    values = [error.get(name) for name in ("type", "code", "status", "__type")]
    # Azure nests a code. Bedrock appends a URL to the header's value, after a colon.
    values += [as_dict(error.get("innererror")).get("code"), error_type.partition(":")[0]]
    codes = [
        _SEPARATORS.sub("", str(value)[:_MAX_CODE_LENGTH].lower())
        for value in values
        if isinstance(value, str | int)
    ]
    # The LiteLLM proxy serializes a missing `type` or `param` as "None".
    param = as_str(error.get("param")) if error.get("param") != "None" else ""
    return ErrorFields(
        tuple(code for code in codes if code not in ("", "none", str(status))),
        param or _get_validation_location(document),
    )


def classify_error_billing(status: int, fields: ErrorFields) -> ErrorBilling | None:
    """Return None if `status` and `fields` are inconclusive. An error event has `status` 200."""
    if status in _UNSTARTED_STATUSES:
        return "free"
    if status in _TIMEOUT_STATUSES or any(map(_BILLED_CODE.search, fields.codes)):
        return "billed"
    if 400 <= status < 500:
        return "free" if fields.codes or fields.param else None
    # A gateway also reports a lost upstream connection as a 5xx, with a code of its own.
    return "free" if any(map(_SERVER_ERROR_CODE.search, fields.codes)) else None


def may_reject_stream_options(status: int, fields: ErrorFields, *, is_from_app: bool) -> bool:
    """Return whether the `stream_options` that payonce added may have caused this error."""
    if classify_error_billing(status, fields) == "billed":
        return False
    if fields.param:
        return not {"stream_options", "include_usage"}.isdisjoint(fields.param.split("."))
    if status in BAD_REQUEST_STATUSES:
        return True
    if status == 200:
        # An app that has started a stream can relay the provider's error body but not its status.
        return is_from_app and bool(fields.codes) and fields.is_generic
    return is_from_app and status in _WRAPPING_STATUSES and fields.is_generic


def _parse_document(body: bytes | Json | str) -> Json:
    if isinstance(body, dict):
        return body
    try:
        document = msgspec.json.decode(body[:_MAX_BODY_BYTES])
    except (ValueError, RecursionError):
        return {}
    # Gemini wraps the error of a stream in a list.
    return next(iter(as_dict_list(document)), as_dict(document))


def _get_validation_location(document: Json) -> str:
    """Return the first `loc` of a FastAPI validation error, which Mistral nests in `message`."""
    errors = as_dict_list(document.get("detail") or as_dict(document.get("message")).get("detail"))
    location = errors[0].get("loc") if errors else None
    return ".".join(map(as_str, location)) if isinstance(location, list) else ""
