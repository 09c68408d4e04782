"""Converts a refusal to an error on which a Router falls back without a retry or a cooldown."""

import httpx
import litellm

from payonce.budget.refusal import Refused

# A Router retries on 5xx and 403, and cools a deployment down on those, on 402 and on 429.
FALLBACK_STATUS = 422


def get_client_status(refusal: Refused) -> int:
    return FALLBACK_STATUS if refusal.status == 402 else refusal.status


def build_client_refusal(refusal: Refused) -> Refused:
    """Return a copy with the status that the proxy's clients receive."""
    return Refused(
        refusal.message,
        code=refusal.code,
        reason=refusal.reason,
        status=get_client_status(refusal),
        details=refusal.details,
        retry_after=refusal.retry_after,
    )


class LiteLLMRefusal(litellm.exceptions.UnprocessableEntityError, Refused):  # type: ignore[misc]
    """`status` is the refusal's HTTP status. Inside a Router, `status_code` is always 422."""

    def __init__(self, refusal: Refused, model: str, *, in_router: bool = False) -> None:
        # An enclosing middleware responds with `refusal`, so its status must match.
        refusal.status = get_client_status(refusal)
        response = httpx.Response(
            FALLBACK_STATUS, request=httpx.Request("POST", "http://localhost/")
        )
        super().__init__(refusal.message, model=model, llm_provider="payonce", response=response)
        self.code = refusal.code
        self.reason = refusal.reason
        self.details = refusal.details
        self.retry_after = refusal.retry_after
        self.status = refusal.status
        if refusal.retry_after is not None and not in_router:
            self.status_code = refusal.status  # type: ignore[assignment]


class RefusalSignal(BaseException):
    """Aborts a refused call from a logging hook, where LiteLLM catches every `Exception`.

    The innermost patch catches it and raises `refusal`.
    """

    def __init__(self, refusal: LiteLLMRefusal) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal


def build_refusal_response(refusal: Refused, request: httpx.Request) -> httpx.Response:
    """Return a response that a provider's SDK does not retry. The call then raises `refusal`."""
    error = {"error": {"message": refusal.message, "code": refusal.code}}
    return httpx.Response(400, headers={"x-should-retry": "false"}, json=error, request=request)
