"""Classification of the exceptions that HTTP client libraries raise for a failed call."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from payonce.formats.values import Json, as_dict

NEVER_SENT = "not_sent"
DISCONNECTED = "disconnected"
UNREADABLE = "unreadable_answer"
ERROR_TYPE_HEADER = "x-amzn-errortype"
# The status with which a host reports that its client disconnected.
CLIENT_CLOSED_REQUEST = 499

_CONNECTION_ERRORS = frozenset(
    {
        *("ConnectionRefusedError", "gaierror", "ConnectTimeout", "PoolTimeout"),
        *("ClientConnectorError", "ConnectionTimeoutError", "ConnectTimeoutError"),
        *("NewConnectionError", "EndpointConnectionError"),
    }
)
# A response arrived and could not be parsed. The exception's status, such as aiohttp's 400, is
# the library's own and not the provider's.
_PARSE_ERRORS = frozenset({"HttpProcessingError", "DecodingError", "APIResponseValidationError"})


class ClassifiedError(NamedTuple):
    """An error's class for the ledger, or else the status and body of the provider's response."""

    error_class: str | None = None
    status: int | None = None
    body: bytes | Json | str = b""
    # The value of `ERROR_TYPE_HEADER` in the response.
    error_type: str = ""
    # The response is an app's own, not a provider's, so a paid call may have preceded it.
    is_from_app: bool = False


def get_error_type(headers: Mapping[str, str] | None) -> str:
    values = (value for name, value in (headers or {}).items() if name.lower() == ERROR_TYPE_HEADER)
    return next(values, "")


def classify_exception(error: BaseException | ClassifiedError | str | None) -> ClassifiedError:
    if isinstance(error, ClassifiedError):
        return error
    if not isinstance(error, BaseException):
        return ClassifiedError(error)
    # A task group wraps what a stream raises.
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, asyncio.CancelledError | GeneratorExit):
        return ClassifiedError(DISCONNECTED)
    chain = list(_iter_causes(error))
    names = {base.__name__ for cause in chain for base in type(cause).__mro__}
    # Some transports report a reset in mid-request as ConnectError too, with the reset as cause.
    if names & _CONNECTION_ERRORS or type(chain[-1]).__name__ == "ConnectError":
        return ClassifiedError(NEVER_SENT)
    if any("Timeout" in name for name in names):
        return ClassifiedError("timeout")
    if "ClientDisconnect" in names:
        return ClassifiedError(DISCONNECTED)
    if names & _PARSE_ERRORS:
        return ClassifiedError(UNREADABLE)
    return _extract_response(error) or ClassifiedError(type(error).__name__)


def _extract_response(error: BaseException) -> ClassifiedError | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        # botocore keeps the parsed response.
        status = as_dict(response.get("ResponseMetadata")).get("HTTPStatusCode")
        body = {"__type": as_dict(response.get("Error")).get("Code")}
        is_error_status = isinstance(status, int) and status >= 400
        return ClassifiedError(None, status, body) if is_error_status else None
    for source, name in ((error, "status_code"), (response, "status_code"), (error, "status")):
        status = getattr(source, name, None)
        if isinstance(status, int) and status >= 400:
            # `content` raises for a response that was not read.
            content = getattr(response, "_content", None) or _get_litellm_fields(error, status)
            headers = getattr(error if response is None else response, "headers", None)
            return ClassifiedError(None, status, content, get_error_type(headers))
    return None


def _get_litellm_fields(error: BaseException, status: int) -> Json:
    """Return the class of a LiteLLM exception as `type`, where LiteLLM has dropped the body.

    LiteLLM also reports a lost connection or an unparsable response as 422 or 5xx.
    """
    if status in (400, 403) and hasattr(error, "llm_provider"):
        return {"type": type(error).__name__, "code": getattr(error, "code", None)}
    return {}


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Skips `__context__`, which in a fallback loop is the previous attempt's exception."""
    for _ in range(10):
        if error is None:
            return
        yield error
        if type(error).__module__.startswith("httpcore"):
            return
        # requests and urllib keep the cause as an argument or as `reason`.
        inner = (error.__cause__, getattr(error, "reason", None), *error.args[:1])
        error = next((each for each in inner if isinstance(each, BaseException)), None)
