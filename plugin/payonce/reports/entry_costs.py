"""Tables that join a request to the attempts that paid for its response.

They cover all records, since an entry may predate the period of a report.
"""

from payonce.reports.sources.columns import build_id_key
from payonce.reports.sql import SqlSession, quote_literal

IS_REUSE = "outcome IN ('hit', 'joined')"
# Includes partial embedding hits, except in observe mode, where nothing is served.
HAS_SAVING = f"({IS_REUSE} OR (inputs_reused > 0 AND accepted AND would_hit IS NULL))"
# A dependency of every `get_incremental_table` over `ledger`.
_CORRECTIONS = "SELECT * FROM corrections"


def build_entry_cost_table(sql: SqlSession) -> str:
    """Return a table of each reused entry and the cost of the attempt that stored it."""
    reused = _build_reused_entry_table(sql)
    entries = _select_records_by_id(sql, reused, "entry", "entry_id, attempt_id")
    attempts = _select_records_by_id(
        sql, entries, "attempt", "attempt_id, cohort, settled, pending, provider"
    )
    return sql.get_cached_table(f"""
        SELECT entries.entry_id AS source_entry_id, attempts.settled AS source_cost,
            attempts.pending AS source_pending, attempts.provider AS source_provider
        FROM {entries} AS entries LEFT JOIN {attempts} AS attempts
            ON attempts.attempt_id = entries.attempt_id AND cohort IS DISTINCT FROM 'baseline'
    """)


def build_savings_source(sql: SqlSession) -> str:
    """Return `ledger` as a FROM item with `saved`, the original cost of a reused response."""
    # Embeddings record their own amount, since an entry may contain other requests' inputs.
    return f"""(
        SELECT *, CASE
            WHEN {IS_REUSE} AND inputs_reused IS NULL THEN coalesce(reused, source_cost)
            WHEN {HAS_SAVING} THEN reused
        END AS saved
        FROM ledger LEFT JOIN {build_entry_cost_table(sql)} ON source_entry_id = entry_id
    ) AS ledger"""


def get_savings_dependencies(sql: SqlSession) -> tuple[str, str]:
    """Return the dependencies of an incremental table that reads `saved`."""
    return (
        _CORRECTIONS,
        f"""
        SELECT part, entry_id, source_cost FROM {_build_reused_entry_table(sql)}
        JOIN {build_entry_cost_table(sql)} ON source_entry_id = entry_id
    """,
    )


def build_last_provider_table(sql: SqlSession) -> str:
    """Return a table of each request and the provider of its last dispatched attempt."""
    return sql.get_cached_table("""
        SELECT request_id AS routed_request_id,
            substr(max(lpad(CAST(coalesce(route_attempt, 1) AS text), 6, '0') || provider), 7)
                AS last_provider
        FROM ledger WHERE record = 'attempt' AND state <> 'refused'
        GROUP BY request_id
    """)


def _build_reused_entry_table(sql: SqlSession) -> str:
    query = f"SELECT DISTINCT part, entry_id FROM ledger WHERE record = 'delivery' AND {IS_REUSE}"
    return sql.get_incremental_table(query, _CORRECTIONS)


def _select_records_by_id(sql: SqlSession, table: str, kind: str, columns: str) -> str:
    """Return a table of the records of type `kind` whose IDs are in `table`."""
    id_column = f"{kind}_id"
    query = f"""
        SELECT part, {columns} FROM ledger
        WHERE record = {quote_literal(kind)} AND {id_column} IN (SELECT {id_column} FROM {table})
    """
    # A lookup by `id_key` is many times faster than by ID.
    keys = f"SELECT {build_id_key(quote_literal(kind), id_column)} FROM {table}"
    dependency = f"SELECT part, id_key FROM records WHERE id_key IN ({keys})"
    return sql.get_incremental_table(query, _CORRECTIONS, dependency)
