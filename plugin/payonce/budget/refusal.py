"""The `Refused` exception, and a constructor for each reason to refuse an attempt."""

from payonce.budget.store import BudgetTotals
from payonce.formats.values import Json
from payonce.ledger.records import AttemptRecord, RefusingBudget
from payonce.utils.money import to_usd

# The code of the response to `Cache-Control: only-if-cached` when there is no hit.
NOT_CACHED = "not_cached"

_BUSY_RETRY_AFTER = 2
_UNAVAILABLE_RETRY_AFTER = 5


class Refused(Exception):
    """Clients match on `code`. `reason` is more specific, for the ledger and metrics."""

    # For the ledger, if a budget's limit is the cause.
    budget: RefusingBudget | None = None
    # That budget has `on_limit: clamp`.
    is_from_clamp_rule = False

    def __init__(
        self,
        message: str,
        *,
        code: str = "budget_exceeded",
        reason: str | None = None,
        status: int = 402,
        details: Json | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.status = status
        self.reason = reason or code
        self.details = details or {}
        # Seconds for the `Retry-After` header, or None if a retry would not succeed.
        self.retry_after = retry_after

    def append_sentence(self, sentence: str) -> None:
        self.message += f" {sentence}"
        self.args = (self.message,)


class ClampRequired(Exception):
    """The estimate exceeds a budget with `on_limit: clamp`. Nothing is reserved."""

    def __init__(self, available_amount: int) -> None:
        self.available_amount = available_amount


class AdmissionCancelled(Exception):
    """The request ended while its attempt was waiting for budget. Nothing is reserved."""


def build_refusing_budget(
    per: str,
    limit: int,
    totals: BudgetTotals,
    scope: str | None = None,
    period: str | None = None,
    model: str | None = None,
) -> RefusingBudget:
    amounts = {f"{name}_usd": amount for name, amount in totals.to_usd_dict().items()}
    return RefusingBudget(
        per=per, scope=scope, period=period, model=model, limit_usd=to_usd(limit), **amounts
    )


def build_budget_refusal(
    budget: RefusingBudget, estimate: int, *, is_busy: bool = False
) -> Refused:
    """`is_busy` means that `estimate` would fit without the open reservations."""
    amounts = {name: getattr(budget, f"{name}_usd") for name in ("limit", *BudgetTotals._fields)}
    amounts["estimate"] = to_usd(estimate)
    subject, details = f"the {budget.per} budget", {"budget": budget.per}
    if budget.model:
        subject, details = f"{subject} for {budget.model}", details | {"model": budget.model}
    subject += ": " + ", ".join(f"{name} ${amount}" for name, amount in amounts.items())
    refusal = Refused(f"This attempt would exceed {subject}.", details=details | amounts)
    if is_busy:
        refusal = Refused(
            f"Try again shortly. Calls in flight have reserved the rest of {subject}.",
            code="budget_busy",
            status=429,
            details=refusal.details,
            retry_after=_BUSY_RETRY_AFTER,
        )
    refusal.budget = budget
    return refusal


def describe_attempt(record: AttemptRecord) -> str:
    """Return a sentence that names the model of `record`, and whether it was a fallback."""
    if not record.is_fallback:
        return f"The model is {record.model_id}."
    has_other_model = record.model_alias not in (None, record.model_id)
    origin = f" from {record.model_alias}" if has_other_model else ""
    return f"The model is {record.model_id}, as a fallback{origin}."


def build_unavailable_refusal(cause: str) -> Refused:
    return Refused(
        f"The budget cannot be checked ({cause}), so paid work is refused.",
        code="budget_unavailable",
        status=503,
        retry_after=_UNAVAILABLE_RETRY_AFTER,
    )


def redact_total_amounts(refusal: Refused | None = None) -> Refused:
    """Return a refusal without amounts: an unauthenticated caller must not see the total spend."""
    refusal = refusal or Refused("")
    return Refused(
        "This attempt would exceed the total budget.",
        code=refusal.code,
        status=refusal.status,
        details={"budget": "total"},
        retry_after=refusal.retry_after,
    )


def build_not_portable_refusal(pointers: list[str], model: str) -> Refused:
    return Refused(
        f"{model} cannot resolve {', '.join(pointers)}, which another provider or account stores.",
        code="state_not_portable",
        status=422,
    )


def build_invalid_body_refusal(cause: str, *, too_large: bool = False) -> Refused:
    return Refused(
        f"This request cannot be checked against the budget: {cause}.",
        code="request_too_large" if too_large else "invalid_request",
        status=413 if too_large else 400,
    )
