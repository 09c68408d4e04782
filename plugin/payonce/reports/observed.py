"""The hits and refusals that observe mode predicts."""

from msgspec import Struct

from payonce.reports.selection import RecordFilter
from payonce.reports.sql import SqlSession
from payonce.utils.money import to_usd


class ObservedRefusal(Struct):
    """A request is listed under each reason for which one of its attempts would be refused."""

    reason: str
    requests: int
    attempts: int
    cost_usd: str | None


class ObserveModeSummary(Struct):
    would_hit: int
    # Embeddings requests of which only some inputs would have been reused.
    would_hit_in_part: int
    # None when none of those requests has a settled cost.
    would_save_usd: str | None
    # Pending or unpriced attempts, which `would_save_usd` excludes.
    uncounted_attempts: int
    would_refuse_requests: int
    would_refuse: list[ObservedRefusal]


def query_observe_mode(sql: SqlSession, selection: RecordFilter) -> ObserveModeSummary:
    selected = selection.build_condition(sql)
    hits = f"FROM ledger WHERE {selected} AND would_hit"
    [would_hit] = sql.fetch_column(f"SELECT count(*) {hits}")
    [paid] = sql.fetch_rows(
        dict,
        f"""
        SELECT sum(settled) AS cost, count(*) - count(settled) AS uncounted FROM ledger
        WHERE state IN ('settled', 'pending') AND request_id IN (SELECT request_id {hits})
        """,
    )
    [partial_hits] = sql.fetch_rows(
        dict,
        f"""
        SELECT count(*) AS requests, coalesce(sum(reused), 0) AS cost,
            count(*) - count(reused) AS uncounted
        FROM ledger WHERE {selected} AND NOT would_hit AND inputs_reused > 0
        """,
    )
    saved = {name: (paid[name] or 0) + partial_hits[name] for name in ("cost", "uncounted")}
    refusals = f"FROM ledger WHERE {selected} AND would_refuse IS NOT NULL"
    [refused] = sql.fetch_column(f"SELECT count(DISTINCT request_id) {refusals}")
    rows = sql.fetch_rows(
        dict,
        f"""
        SELECT would_refuse AS reason, count(DISTINCT request_id) AS requests,
            count(*) AS attempts, sum(settled) AS cost,
            count(*) FILTER (WHERE state = 'pending' OR unpriced) AS uncounted
        {refusals} GROUP BY 1
        """,
    )
    reasons = [
        ObservedRefusal(row["reason"], row["requests"], row["attempts"], _format_cost(row))
        for row in rows
    ]
    reasons.sort(key=lambda row: (-row.requests, row.reason))
    return ObserveModeSummary(
        would_hit,
        partial_hits["requests"],
        _format_cost(saved),
        saved["uncounted"],
        refused,
        reasons,
    )


def _format_cost(row: dict[str, int]) -> str | None:
    if row["uncounted"] and not row["cost"]:
        return None
    return to_usd(row["cost"] or 0)
