"""Describes a request's outcome and the ledger's reason codes in words."""

from collections.abc import Mapping
from typing import Any

from payonce.utils.formatting import sanitize_text

_BYPASS_REASONS = {
    "disabled": "the cache is off",
    "observe": "observe mode serves nothing from the cache",
    "cache_salt": "the request has a cache salt",
    "no_store": "the request or a cache rule forbids storing",
    "no_cache": "the request asked for a fresh response",
    "streaming": "no cache rule allows streams",
    "temperature": "the temperature is not 0",
    "temperature_omitted": "the request has no temperature, so the provider samples",
    "multiple_choices": "the request asks for several choices",
    "remote_url": "the provider would fetch a URL",
    "provider_state": "the request stores or reads state at the provider",
    "server_tools": "the provider runs a tool for it",
    "media_output": "the request asks for images or audio",
    "background": "it is a background job",
    "other_route": "this route is only counted",
    "unreadable_body": "the request body could not be parsed",
    "too_large": "the request body is over the size limit",
    "no_room": "too many request bodies were in memory",
    "baseline": "it was drawn into the baseline cohort",
    "unknown_caller": "it has no tenant",
    "not_authorized": "`authorize` rejected the caller",
    "not_vouched": "the caller's credentials could not be confirmed",
    "answered_by_host": "the host responded before the lookup",
    "unwatched_route": "the LiteLLM patch that this route needs is off",
    "cache_fault": "the cache store failed",
    "no_middleware": "the call did not pass through the middleware",
}
_NOT_STORED_REASONS = {
    "error": "it was an error",
    "refused": "the model refused, or a filter applied",
    "empty": "it had no content",
    "truncated": "it reached the output limit",
    "tool_call": "it calls a tool",
    "cut": "its stream ended early",
    "incomplete": "it had no known finish reason",
    "invalid_json": "it was not the JSON that the request asked for",
    "media": "it contains an image or audio",
    "fallback": "it came from another model",
    "too_large": "it was over PAYONCE_CACHE_MAX_ENTRY_BYTES",
    "unreadable_answer": "it could not be parsed",
    "host_no_store": "its Cache-Control or Vary header forbids that",
    "no_store": "its ttl was 0",
    "purged": "the cache was purged meanwhile",
    "disabled": "the cache was switched off meanwhile",
    "cache_fault": "the cache store failed",
}
_REFUSAL_REASONS = {
    "budget_exceeded": "the estimate did not fit a budget",
    "no_price": "a budget applies, and the model has no price or no known output limit",
    "unknown_batch_input": "the batch's input did not pass through payonce",
    "budget_busy": "calls in flight had reserved the rest of a budget",
    "budget_unavailable": "the budget store could not be read",
    "state_not_portable": "the request points to state at another provider",
    "invalid_request": "the request body could not be parsed",
    "request_too_large": "the request body is over the size limit",
}
_REASONS_BY_OUTCOME = {"bypass": _BYPASS_REASONS, "refused": _REFUSAL_REASONS}


def describe_reason(reason: str | None, outcome: str) -> str:
    """Return the description followed by the code, which the manual lists."""
    description = _REASONS_BY_OUTCOME.get(outcome, _NOT_STORED_REASONS).get(reason or "")
    return f"{description} ({reason})" if description else sanitize_text(reason)


def describe_outcome(request: Mapping[str, Any] | None) -> str:
    """`request` is a request record's row in the view `ledger`."""
    if request is None:
        return "The ledger has only its attempts: it is still running, or its worker died."
    outcome, reason = request["outcome"], request["reason"]
    if outcome == "hit":
        age = "" if request["entry_age"] is None else f" {request['entry_age']:,.1f} s earlier"
        return f"Hit: served from a response that was stored{age}."
    if outcome == "joined":
        return "Joined: an identical request was in flight, and this one got its response."
    if outcome == "refused":
        return f"Refused: {describe_reason(reason, outcome)}."
    if outcome == "bypass":
        summary = f"Bypassed the cache: {describe_reason(reason, outcome)}."
        return summary + (" It would have been a hit." if request["would_hit"] else "")
    summary = "Miss: no usable response was stored for this request and tenant."
    if outcome == "partial":
        summary = f"Partial hit: {request['inputs_reused'] or 0:,} inputs came from the cache."
    if reason:
        return f"{summary} The response was not stored: {describe_reason(reason, outcome)}."
    return summary
