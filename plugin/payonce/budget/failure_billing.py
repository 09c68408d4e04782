"""Decides whether the provider billed a call that failed without reporting usage."""

from payonce.formats.error_billing import BAD_REQUEST_STATUSES, ErrorFields, classify_error_billing

# A failure within these durations is too fast to follow a billed response.
_QUICK_SERVER_ERROR_SECONDS = 2
_QUICK_REJECTION_SECONDS = 0.1
# The statuses with which an app may reject a response that was already billed, as a guardrail does.
_GUARDRAIL_STATUSES = frozenset({400, 403, 406, 409, 422, 424, 446, 451})
_CLIENT_CLOSED_REQUEST = 499


def is_failure_unbilled(
    status: int, fields: ErrorFields, seconds: float, *, is_unauthenticated: bool, is_from_app: bool
) -> bool:
    """Return whether a call that failed with `status` and `fields` after `seconds` was not billed.

    `is_from_app` is true for an app's own response, which may follow a paid upstream call.
    """
    if status < 400:
        return status >= 300
    if status == _CLIENT_CLOSED_REQUEST:
        return False
    billing = classify_error_billing(status, fields)
    if billing == "free" and is_from_app and status in BAD_REQUEST_STATUSES and fields.is_generic:
        # An app that rejects a billed response uses the same generic error type as a provider.
        return seconds <= _QUICK_SERVER_ERROR_SECONDS
    if billing is not None:
        return billing == "free"
    # Authentication may be slow, and a rejected key must not count against the total budget.
    if status >= 500 or (status == 403 and is_unauthenticated):
        return seconds <= _QUICK_SERVER_ERROR_SECONDS
    return status not in _GUARDRAIL_STATUSES or seconds <= _QUICK_REJECTION_SECONDS
