"""One request: its caller, why it hit or missed, and each attempt with its cost."""

import msgspec
from msgspec import Struct

from payonce.ledger.records import COUNTERS, ESTIMATE, RefusingBudget
from payonce.reports.ledger import LedgerView
from payonce.reports.local_time import format_local_time
from payonce.reports.name_lookup import UnknownNameError
from payonce.reports.names import NameDirectory
from payonce.reports.reasons import describe_outcome, describe_reason
from payonce.reports.requests import LedgerRow, RequestRow, build_request_row, sort_attempts
from payonce.reports.saving import to_optional_usd
from payonce.reports.sql import SqlSession
from payonce.utils.formatting import format_dollars, sanitize_text

_MAX_LISTED_IDS = 5


class AttemptDetail(Struct, kw_only=True):
    """An attempt with its reconciliation applied. An amount is None if unknown or inapplicable."""

    attempt_id: str
    time: str
    provider: str | None
    model: str | None
    is_fallback: bool | None
    status: int | None
    error_class: str | None
    latency_ms: float | None
    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    state: str
    cost_usd: str | None
    provider_cost_usd: str | None
    pending_usd: str | None
    # The worst case that was reserved, for an attempt that was recorded as pending or refused.
    estimated_cost_usd: str | None
    cost_source: str | None
    # The `source` of the reconciliation that applies.
    reconciled_by: str | None
    cost_text: str
    prefix_change: str | None
    # The lower output limit that a budget imposed.
    output_limit: int | None
    refused_by: RefusingBudget | None
    refusal: str | None


class RequestExplanation(Struct, kw_only=True):
    request: RequestRow
    summary: str
    latency_ms: float | None
    endpoint_family: str | None
    host_request_id: str | None
    # For a reused response: the request that paid for it, and its settled cost.
    source_request_id: str | None
    saved_usd: str | None
    attempts: list[AttemptDetail]


def explain_request(
    ledger: LedgerView, request_id: str, names: NameDirectory, timezone: str = "UTC"
) -> RequestExplanation:
    """`request_id` may also be the host's id of the request, or an attempt's id."""
    sql = ledger.sql
    request_id = request_id.strip().encode(errors="replace").decode().replace("\0", "?")
    records = _find_records(sql, "request_id", request_id)
    records = records or _find_records(sql, "request_id", _resolve_other_id(sql, request_id))
    attempts = sort_attempts(records)
    request = next((item for item in records if item["record"] == "delivery"), None)
    first = request or attempts[0]
    source = _find_source_attempt(sql, first)
    saved = first["reused"]
    if source and saved is None and first["inputs_reused"] is None:
        saved = source["settled"]
    host_ids = (item["host_request_id"] for item in [first, *attempts])
    return RequestExplanation(
        request=build_request_row(records, names, timezone),
        summary=describe_outcome(request),
        latency_ms=request["latency_ms"] if request else None,
        endpoint_family=first["endpoint_family"],
        host_request_id=next(filter(None, host_ids), None),
        source_request_id=source["request_id"] if source else None,
        saved_usd=to_optional_usd(saved if first["would_hit"] is None else None),
        attempts=[_build_attempt_detail(attempt, names, timezone) for attempt in attempts],
    )


def _find_records(sql: SqlSession, column: str, id_: str, kind: str = "") -> list[LedgerRow]:
    condition = sql.build_id_condition(column, id_)
    if kind:
        condition += f" AND record = '{kind}'"
    # The condition may compare only a hash of the id.
    rows = sql.iter_rows(f"SELECT * FROM ledger WHERE {condition}")
    return [row for row in rows if row[column] == id_]


def _resolve_other_id(sql: SqlSession, other_id: str) -> str:
    records = _find_records(sql, "host_request_id", other_id)
    records = records or _find_records(sql, "attempt_id", other_id, "attempt")
    request_ids: list[str] = sorted({item["request_id"] for item in records})
    displayed = sanitize_text(other_id, 200)
    if not request_ids:
        raise UnknownNameError(
            f'no request with the id "{displayed}" is in the ledger; expected the value of '
            "X-PayOnce-Request-Id or x-litellm-call-id, or an id from `payonce requests`"
        )
    if len(request_ids) > 1:
        listed = ", ".join(map(sanitize_text, request_ids[:_MAX_LISTED_IDS]))
        raise UnknownNameError(
            f'{len(request_ids):,} requests have the call id "{displayed}"; '
            f"give one of their own ids, such as {listed}"
        )
    return request_ids[0]


def _find_source_attempt(sql: SqlSession, request: LedgerRow) -> LedgerRow | None:
    """Return the attempt that paid for the entry that a hit or a join read."""
    if not request["entry_id"]:
        return None
    entries = _find_records(sql, "entry_id", request["entry_id"], "entry")
    if not entries or not entries[0]["attempt_id"]:
        return None
    return next(iter(_find_records(sql, "attempt_id", entries[0]["attempt_id"], "attempt")), None)


def _build_attempt_detail(attempt: LedgerRow, names: NameDirectory, timezone: str) -> AttemptDetail:
    copied = (
        *("attempt_id", "provider", "is_fallback", "status", "error_class", "latency_ms"),
        *(*COUNTERS, "state", "cost_source", "reconciled_by", "prefix_change", "output_limit"),
    )
    budget = msgspec.json.decode(attempt["refused_by"] or "null", type=RefusingBudget | None)
    return AttemptDetail(
        **{name: attempt[name] for name in copied},
        time=format_local_time(attempt["time"], timezone),
        model=attempt["model_id"] or attempt["model_alias"],
        cost_usd=to_optional_usd(attempt["settled"]),
        provider_cost_usd=to_optional_usd(attempt["settled"] and attempt["provider_cost"]),
        pending_usd=to_optional_usd(attempt["pending"]),
        estimated_cost_usd=to_optional_usd(attempt["worst_case"]),
        cost_text=_format_cost(attempt),
        refused_by=budget,
        refusal=_describe_refusal(attempt, budget, names),
    )


def _format_cost(attempt: LedgerRow) -> str:
    if attempt["state"] in ("refused", "released"):
        return f"not billed ({attempt['state']})"
    if attempt["unpriced"]:
        return "unknown (pending)" if attempt["state"] == "pending" else "unknown (no price)"
    if attempt["state"] == "pending":
        return f"{format_dollars(to_optional_usd(attempt['pending']))} pending"
    cost = format_dollars(to_optional_usd(attempt["settled"]))
    return f"{cost} estimated" if attempt["reconciled_by"] == ESTIMATE else cost


def _describe_refusal(
    attempt: LedgerRow, budget: RefusingBudget | None, names: NameDirectory
) -> str | None:
    if attempt["state"] == "refused":
        action, reason = "Refused", attempt["error_class"]
    elif attempt["would_refuse"]:
        action, reason = "Would have been refused", attempt["would_refuse"]
    else:
        return None
    if budget is None:
        return f"{action}: {describe_reason(reason, 'refused')}."
    subject = f"the {sanitize_text(budget.per).replace('_', ' ')} budget"
    if budget.scope:
        subject += f" of {sanitize_text(names.get_scope_name(budget.scope))}"
    if budget.model:
        subject += f" for {sanitize_text(budget.model)}"
    limit = _format_recorded_amount(budget.limit_usd)
    if budget.period:
        limit += f" per {sanitize_text(budget.period)}"
    amounts = {
        "spent": budget.spent_usd,
        "held": budget.held_usd,
        "pending": budget.pending_usd,
        "estimate": to_optional_usd(attempt["worst_case"]),
    }
    totals = (f"{name} {_format_recorded_amount(usd)}" for name, usd in amounts.items() if usd)
    return f"{action} by {subject}: limit {limit}, {', '.join(totals)}."


def _format_recorded_amount(usd: str) -> str:
    """Print every digit, since rounded amounts may appear to fit the limit."""
    return f"${sanitize_text(usd)}"
