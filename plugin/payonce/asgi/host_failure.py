"""Inference of an unobserved provider call's result from the app's error or exception."""

import dis
from typing import NamedTuple

import pydantic

from payonce.cache.entry import Headers
from payonce.cache.headers import get_header, has_body_signature
from payonce.formats.error_billing import (
    classify_error_billing,
    may_reject_stream_options,
    parse_error_fields,
)
from payonce.pipeline.attempt import AttemptError
from payonce.pipeline.failures import (
    ERROR_TYPE_HEADER,
    NEVER_SENT,
    UNREADABLE,
    ClassifiedError,
    classify_exception,
)
from payonce.pipeline.request import RequestContext

# An exception this early in an unauthenticated request is attributed to the app's key check.
_KEY_LOOKUP_SECONDS = 0.1
# These error classes show that a request reached the provider.
_ERRORS_AFTER_SENDING = ("timeout", UNREADABLE, "RemoteProtocolError")


class HostFailure(NamedTuple):
    """An error status, or an exception before the app sent any body."""

    status: int | None
    headers: Headers
    body: bytes
    error: AttemptError
    seconds: float
    # False in `payonce serve`, where the response is the upstream server's.
    is_from_app: bool

    def classify_error(
        self, request: RequestContext, *, is_caller_rejected: bool
    ) -> ClassifiedError:
        failure = classify_exception(self.error)
        if failure.status is not None:
            return (
                ClassifiedError(NEVER_SENT)
                if is_caller_rejected and _may_be_free(failure)
                else failure
            )
        error_type = get_header(self.headers, ERROR_TYPE_HEADER.encode())
        failure = failure._replace(error_type=error_type, is_from_app=self.is_from_app)
        if failure.error_class in _ERRORS_AFTER_SENDING:
            return failure
        # A request that the key check rejected must not count against the total budget.
        if is_caller_rejected and _may_be_free(
            ClassifiedError(None, self.status, self.body, error_type)
        ):
            return ClassifiedError(NEVER_SENT)
        has_added_field = request.host_call is not None and request.host_call.hides_usage
        if has_added_field and _may_be_unknown_field_error(self.error):
            # Like a 500 that the app returns, it is released only if it comes early.
            return ClassifiedError(status=500, is_from_app=True)
        is_early_exception = (
            isinstance(self.error, Exception) and self.seconds < _KEY_LOOKUP_SECONDS
        )
        if is_early_exception and not request.info.caller.is_accepted:
            return ClassifiedError(NEVER_SENT)
        return failure

    def should_retry_without_usage(self, request: RequestContext) -> bool:
        """Return whether to call the app again without the `stream_options` that payonce added."""
        attempts = request.attempts
        if any(attempt.amount and not attempt.usage_was_rejected for attempt in attempts):
            return False
        if any(attempt.usage_was_rejected for attempt in attempts):
            return True
        host_call = request.host_call
        if host_call is None or not host_call.hides_usage:
            return False
        return self.status in (400, 401, 403) and has_body_signature(request.info.headers)


def is_relayed_usage_rejection(chunk: bytes) -> bool:
    """Whether the first `chunk` of a 200 is a provider's error about `stream_options`."""
    return chunk.startswith(b"{") and may_reject_stream_options(
        200, parse_error_fields(200, chunk), is_from_app=True
    )


def is_index_error(error: Exception) -> bool:
    return ExceptionGroup("", [error]).subgroup(IndexError) is not None


def _may_be_free(failure: ClassifiedError) -> bool:
    status = failure.status or 500
    fields = parse_error_fields(status, failure.body, failure.error_type)
    return classify_error_billing(status, fields) != "billed"


def _may_be_unknown_field_error(error: AttemptError) -> bool:
    """Whether the added `stream_options` may have raised `error`, before any paid call."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_may_be_unknown_field_error, error.exceptions))
    if isinstance(error, pydantic.ValidationError):
        return any("stream_options" in detail["loc"] for detail in error.errors())
    if isinstance(error, TypeError):
        return _is_raised_by_unpacking_call(error)
    # Other validators, such as msgspec and marshmallow, share no attribute that names the field.
    return type(error).__name__ == "ValidationError"


def _is_raised_by_unpacking_call(error: TypeError) -> bool:
    """Whether `function(**body)` raised `error` while binding arguments, before `function` ran."""
    traceback = error.__traceback__
    if traceback is None:
        return False
    while traceback.tb_next is not None:
        traceback = traceback.tb_next
    return traceback.tb_frame.f_code.co_code[traceback.tb_lasti] == dis.opmap["CALL_FUNCTION_EX"]
