"""The ledger fields that reports read, and the columns derived from them."""

from collections.abc import Callable

from payonce.ledger.records import COUNTERS, WORKER_DIED
from payonce.utils.identifiers import LEVELS

_COPIED_TEXTS = (
    "record",
    "request_id",
    "attempt_id",
    "host_request_id",
    *LEVELS,
    "session",
    # As JSON text, which is faster to group by than a list.
    "tags",
    # As JSON text.
    "refused_by",
    "outcome",
    "reason",
    "cohort",
    "model_alias",
    "model_id",
    "provider",
    "endpoint_family",
    "prompt_version",
    "stable_prefix_revision",
    "stable_prefix_digest",
    "deadline",
    "would_refuse",
    "error_class",
    "cost_source",
    "prefix_change",
    "source",
)
INTEGER_FIELDS = (*COUNTERS, "route_attempt", "bytes", "inputs_reused", "status", "output_limit")
FLOAT_FIELDS = ("latency_ms", "entry_age")

TEXT_FIELDS = (
    *_COPIED_TEXTS,
    "time",
    "entry_id",
    "previous_attempt_id",
    "attempt_scope",
    "settlement_state",
)
BOOLEAN_FIELDS = ("accepted", "would_hit", "is_fallback")
AMOUNT_FIELDS = (
    "cost_usd",
    "estimated_cost_usd",
    "exposure_usd",
    "reused_usd",
    "prefix_change_usd",
    "provider_cost_usd",
)
COPIED_FIELDS = (*_COPIED_TEXTS, *INTEGER_FIELDS, *FLOAT_FIELDS, *BOOLEAN_FIELDS)
# Only Parquet has values in these: a scan of 64-bit hashes is many times faster than one of IDs.
HASH_COLUMNS = {"request_id": "request_key", "host_request_id": "host_key"}

RECORD_ID = """
    CASE record WHEN 'delivery' THEN request_id WHEN 'entry' THEN entry_id ELSE attempt_id END
"""


def build_id_key(record: str, id_: str) -> str:
    """Return DuckDB's expression for `id_key`. A reconciliation shares its attempt's key."""
    return f"hash({id_}, {record} = 'delivery', {record} = 'entry')"


def build_column_list(convert_amount: Callable[[str], str]) -> str:
    """`convert_amount` returns the SQL that converts a field to nanodollars."""
    copied = ", ".join(f'"{name}"' for name in COPIED_FIELDS)
    tokens = ", ".join(f"coalesce(CAST({name} AS text), 'None'), ','" for name in COUNTERS)
    return f"""
        {copied},
        "time" COLLATE "C" AS "time",
        CASE WHEN record = 'entry' OR outcome IN ('hit', 'joined') THEN entry_id END AS entry_id,
        CASE WHEN record IN ('attempt', 'reconciliation')
            THEN coalesce(settlement_state, 'pending') END AS state,
        attempt_scope = 'host_call' AS host_call,
        error_class = '{WORKER_DIED}' AS worker_died,
        {convert_amount("cost_usd")} AS cost,
        {convert_amount("coalesce(provider_cost_usd, cost_usd)")} AS provider_cost,
        CASE WHEN coalesce(settlement_state, 'pending') IN ('pending', 'refused')
            THEN {convert_amount("estimated_cost_usd")} END AS worst_case,
        {convert_amount("exposure_usd")} AS exposure,
        {convert_amount("reused_usd")} AS reused,
        previous_attempt_id IS NOT NULL AS has_previous,
        {convert_amount("prefix_change_usd")} AS prefix_change_cost,
        -- Orders reconciliations with equal times independently of the file order.
        CASE WHEN record = 'reconciliation' THEN concat(
            settlement_state, '''', source, '''', coalesce(cost_usd, 'None'), '''', {tokens}
        ) END COLLATE "C" AS tie_break
    """
