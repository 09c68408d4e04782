"""Ledger record types. The format is stored: add fields, but never rename or redefine one.

Times are ISO 8601 in UTC with milliseconds. Amounts are decimal strings of US dollars.
"""

from typing import Any, Literal

from msgspec import Struct

SCHEMA = 1
# The `error_class` of a record that crash recovery wrote for a dead worker.
WORKER_DIED = "worker_died"
# The `source` of a reconciliation that settles an attempt at its exposure.
ESTIMATE = "estimate"
# The token counters that attempts and reconciliations share.
COUNTERS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")

RequestOutcome = Literal["hit", "joined", "partial", "miss", "bypass", "refused"]
Cohort = Literal["cache", "baseline"]
SettlementState = Literal["settled", "pending", "released", "refused"]
CacheOutcome = Literal["read", "write", "read_write", "miss", "ineligible", "unknown"]


class LedgerRecord(Struct, tag_field="record", kw_only=True, gc=False):
    schema: int = SCHEMA
    time: str = ""


class RequestRecord(LedgerRecord, tag="delivery", kw_only=True):
    """One client request."""

    request_id: str
    request_fingerprint: str | None = None
    tenant: str | None = None
    # Digests, like `tenant`. The name store maps them to names.
    key: str | None = None
    user: str | None = None
    team: str | None = None
    org: str | None = None
    end_user: str | None = None
    tags: tuple[str, ...] | None = None
    session: str | None = None
    outcome: RequestOutcome
    # Why it was bypassed or refused, or why a miss was not stored.
    reason: str | None = None
    accepted: bool = False
    entry_id: str | None = None
    entry_age: float | None = None
    # Set on eligible requests, and only while a baseline share is configured.
    cohort: Cohort | None = None
    status: int | None = None
    latency_ms: float | None = None
    endpoint_family: str | None = None
    model_alias: str | None = None
    prompt_version: str | None = None
    # Embeddings: the input count, how many came from the cache, and their original cost.
    inputs: int | None = None
    inputs_reused: int | None = None
    reused_usd: str | None = None
    # Observe mode: whether the request would have been a hit.
    would_hit: bool | None = None
    host_request_id: str | None = None
    # A serialized `ReuseInfo`, for `payonce advise`.
    reuse: dict[str, Any] | None = None


class StoredEntry(LedgerRecord, tag="entry", kw_only=True):
    """One cached response."""

    entry_id: str
    attempt_id: str | None = None
    tenant: str | None = None
    model_alias: str | None = None
    bytes: int = 0
    deadline: str = ""
    revision: str | None = None


class RefusingBudget(Struct, frozen=True, kw_only=True, gc=False):
    """The budget that refused an attempt, with its totals at that time."""

    # An identity level, `session`, `tag`, `total`, `request`, or a level of the host.
    per: str
    # The digest of the name at that level. Null for `total` and `request`.
    scope: str | None = None
    # `hour`, `day`, `week` or `month`. Null for a budget that never resets.
    period: str | None = None
    # The rule's model pattern.
    model: str | None = None
    limit_usd: str
    spent_usd: str
    held_usd: str
    pending_usd: str


class AttemptRecord(LedgerRecord, tag="attempt", kw_only=True):
    """One upstream call, or the refusal of one. `time` is when it was admitted or refused."""

    attempt_id: str
    request_id: str
    request_fingerprint: str | None = None
    tenant: str | None = None
    # Set if a tenant budget other than that of `tenant` was charged, or a host budget that has no
    # field below.
    payers: tuple[str, ...] | None = None
    # Digests, like `tenant`. The name store maps them to names.
    key: str | None = None
    user: str | None = None
    team: str | None = None
    org: str | None = None
    end_user: str | None = None
    tags: tuple[str, ...] | None = None
    session: str | None = None
    cohort: Cohort | None = None
    route_attempt: int = 1
    # `host_call`: the host reported no attempts, so this record covers all its upstream calls.
    attempt_scope: Literal["upstream_call", "host_call"] = "upstream_call"
    is_fallback: bool | None = None
    fallback_reason: str | None = None
    provider: str | None = None
    provider_family: str | None = None
    endpoint_family: str | None = None
    model_alias: str | None = None
    model_id: str | None = None
    prompt_version: str | None = None
    prompt_builder_revision: str | None = None
    stable_prefix_revision: str | None = None
    stable_prefix_digest: str | None = None
    # The conversation's previous attempt, if this worker knows it, and the first part of the prompt
    # that differs from it.
    previous_attempt_id: str | None = None
    prefix_change: str | None = None
    # An estimate of the part of `cost_usd` that a prompt cache would have saved with no change.
    prefix_change_usd: str | None = None
    status: int | None = None
    error_class: str | None = None
    latency_ms: float | None = None
    cache_requested: Literal["explicit", "implicit", "none"] = "none"
    cache_hint_sent: str = "none"
    cache_state: Literal["cold_assumed", "warm", "unknown"] = "cold_assumed"
    cache_outcome: CacheOutcome = "unknown"
    cache_evidence_missing: tuple[str, ...] | None = None
    previous_state_present: bool = False
    state_pointer_forwarded: bool = False
    usage_state: Literal["reported", "unavailable"] = "unavailable"
    usage_source: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    total_tokens: int | None = None
    raw_usage: dict[str, Any] | None = None
    # For unpriced usage: the other billing details, so that it can be priced later.
    usage_details: dict[str, Any] | None = None
    input_budget: int | None = None
    output_budget: int | None = None
    # The reserved worst-case cost. Null, like `cost_usd`, for a model with no price.
    estimated_cost_usd: str | None = None
    # The amount charged while the attempt is pending. If null, `estimated_cost_usd` is charged.
    exposure_usd: str | None = None
    cost_usd: str | None = None
    # `cost_usd` before the host's margin. Older records lack it, and `cost_usd` then applies.
    provider_cost_usd: str | None = None
    cost_source: str | None = None
    pricing_revision: str | None = None
    settlement_state: SettlementState = "pending"
    provider_response_id: str | None = None
    host_request_id: str | None = None
    # Observe mode: the reason for which the attempt would have been refused.
    would_refuse: str | None = None
    refused_by: RefusingBudget | None = None
    # The lower output limit that `on_limit: clamp` sent in place of the client's.
    output_limit: int | None = None


class ReconciliationRecord(LedgerRecord, tag="reconciliation", kw_only=True):
    """Settles or releases a pending attempt. The earliest one for an attempt applies."""

    attempt_id: str
    settlement_state: Literal["settled", "released"]
    source: str
    cost_usd: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    pricing_revision: str | None = None
    # If null, `cost_usd` applies.
    provider_cost_usd: str | None = None
