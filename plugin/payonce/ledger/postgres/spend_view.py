"""The view `payonce_spend`, for BI tools: typed attempts with names and reconciliations."""

from payonce.ledger.postgres.tables import ATTEMPTS, NAMES_TABLE, RECONCILIATIONS
from payonce.ledger.records import COUNTERS, ESTIMATE
from payonce.utils.identifiers import LEVELS

SPEND_VIEW = "payonce_spend"


def convert_to_nanos(field: str) -> str:
    """Return the SQL for a recorded amount in nanodollars, or null if it is invalid."""
    is_amount = f"{field} ~ '^[0-9]+([.][0-9]+)?([eE]-[0-9][0-9]?)?$'"
    return f"CASE WHEN {is_amount} THEN ceil(CAST({field} AS numeric) * 1000000000) END"


def _convert_to_usd(state: str, field: str) -> str:
    return f"CASE WHEN state = '{state}' THEN {convert_to_nanos(field)} * 0.000000001 END"


_CALLER_COLUMNS = ", ".join(
    f"coalesce({level}_name.alias, {level}_name.id) AS {level}_name, "
    f'{level}_name.id AS {level}_id, attempt."{level}" AS {level}_digest'
    for level in LEVELS
)
_NAME_JOINS = " ".join(
    f'LEFT JOIN {NAMES_TABLE} AS {level}_name ON {level}_name.digest = attempt."{level}"'
    for level in (*LEVELS, "session")
)
_TOKEN_COLUMNS = ", ".join(f"coalesce(later.{name}, attempt.{name}) AS {name}" for name in COUNTERS)

# The choice of a reconciliation must match `LedgerReader.iter_records`.
CREATE_SPEND_VIEW = f"""
    CREATE VIEW {SPEND_VIEW} AS
    SELECT CAST(nullif(attempt.time, '') AS timestamptz) AS time, attempt.attempt_id, request_id,
        {_CALLER_COLUMNS},
        session_name.alias AS session_name, attempt.session AS session_digest,
        ARRAY(
            SELECT DISTINCT coalesce(alias, id, tag) FROM unnest(tags) AS tag
            LEFT JOIN {NAMES_TABLE} ON digest = tag ORDER BY 1
        ) AS tags,
        coalesce(model_alias, model_id) AS model, model_id, provider, is_fallback, state,
        {_TOKEN_COLUMNS},
        {_convert_to_usd("settled", "cost")} AS cost_usd,
        {_convert_to_usd("settled", "coalesce(provider_cost, cost)")} AS provider_cost_usd,
        {_convert_to_usd("pending", "coalesce(exposure_usd, estimated_cost_usd)")} AS pending_usd,
        later.source IS NOT DISTINCT FROM '{ESTIMATE}' AS is_estimate,
        later.source AS reconciled_by
    FROM {ATTEMPTS.name} AS attempt
    LEFT JOIN (
        SELECT DISTINCT ON (attempt_id) * FROM {RECONCILIATIONS.name}
        ORDER BY attempt_id, settlement_state = 'settled' AND cost_usd IS NULL, time,
            settlement_state, source
    ) AS later ON later.attempt_id = attempt.attempt_id AND (
        attempt.settlement_state = 'pending'
        OR (attempt.settlement_state = 'settled' AND attempt.cost_usd IS NULL)
    )
    CROSS JOIN LATERAL (
        SELECT coalesce(later.settlement_state, attempt.settlement_state) AS state,
            CASE WHEN later.source IS NULL THEN attempt.cost_usd ELSE later.cost_usd END AS cost,
            CASE WHEN later.source IS NULL THEN attempt.provider_cost_usd
                ELSE later.provider_cost_usd END AS provider_cost
    ) AS resolved
    {_NAME_JOINS}
"""
