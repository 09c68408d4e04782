"""The queries of the full report, and their row types. Amounts are nanodollars."""

from typing import get_args

from msgspec import Struct

from payonce.ledger.records import COUNTERS, Cohort, RequestOutcome
from payonce.reports.entry_costs import (
    HAS_SAVING,
    IS_REUSE,
    build_entry_cost_table,
    build_savings_source,
)
from payonce.reports.selection import RecordFilter
from payonce.reports.sql import SqlSession, quote_literal

Name = str | None


class ReportTotals(Struct):
    """Request and attempt totals for a cohort, a model, an hour or the full ledger."""

    name: Name = None
    requests: int = 0
    accepted: int = 0
    hit: int = 0
    joined: int = 0
    partial: int = 0
    miss: int = 0
    bypass: int = 0
    refused: int = 0
    dispatched: int = 0
    refused_attempts: int = 0
    later_attempts: int = 0
    host_calls: int = 0
    pending_attempts: int = 0
    unpriced_attempts: int = 0
    repriceable_attempts: int = 0
    settled: int = 0
    estimated: int = 0
    pending: int = 0
    pending_worst_case: int = 0
    saved_by_hits: int = 0
    saved_by_joins: int = 0
    saved_by_partial_hits: int = 0
    inputs_reused: int = 0
    # Reuses whose response has no settled cost, and the pending amount for those responses.
    unvalued_reuses: int = 0
    unvalued_pending: int = 0
    # Records that were written in observe mode, and records that name a team.
    observed: int = 0
    with_team: int = 0

    @property
    def saved(self) -> int:
        return self.saved_by_hits + self.saved_by_joins + self.saved_by_partial_hits


class NotCachedRow(Struct):
    outcome: RequestOutcome
    reason: Name
    requests: int


class EntryReuseRow(Struct):
    model: Name
    stored: int
    never_reused: int
    never_reused_bytes: int
    never_reused_still_live: int


class PromptCacheRow(Struct):
    """The calls dispatched to one model on one endpoint. Tokens are None unless reported."""

    model: Name
    endpoint: Name
    calls: int
    reads: int
    writes: int
    unknown: int
    unpriced: int
    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None


class PrefixChurnRow(Struct):
    """The calls that should share a prefix. Each tenant may have one of its own."""

    model: Name
    endpoint: Name
    prompt_version: Name
    calls: int
    tenants: int
    prefixes: int
    declared_revisions: int
    cache_write_tokens: int | None


OUTCOMES: tuple[RequestOutcome, ...] = get_args(RequestOutcome)
# Ten million dollars. The square of a larger cost could overflow.
_MAX_SQUARED = 10**16


def _build_sum(column: str, where: str = "true") -> str:
    return f"coalesce(sum({column}) FILTER (WHERE {where}), 0)"


def _build_square(amount: str) -> str:
    capped = f"CASE WHEN {amount} > {_MAX_SQUARED} THEN {_MAX_SQUARED} ELSE {amount} END"
    return f"({capped}) * ({capped})"


_DISPATCHED = "state <> 'refused'"
_TOTALS: dict[str, str] = {
    "requests": _build_sum("n", "record = 'delivery'"),
    "accepted": _build_sum("accepted"),
    **{str(outcome): _build_sum("n", f"outcome = '{outcome}'") for outcome in OUTCOMES},
    "dispatched": _build_sum("n", _DISPATCHED),
    "refused_attempts": _build_sum("n", "state = 'refused'"),
    "later_attempts": _build_sum("later_attempts", _DISPATCHED),
    "host_calls": _build_sum("host_calls", _DISPATCHED),
    "pending_attempts": _build_sum("n", "state = 'pending'"),
    "unpriced_attempts": _build_sum("unpriced"),
    "repriceable_attempts": _build_sum("unpriced", "state = 'settled'"),
    "settled": _build_sum("settled"),
    "estimated": _build_sum("estimated"),
    "pending": _build_sum("pending"),
    "pending_worst_case": _build_sum("pending_worst_case"),
    "saved_by_hits": _build_sum("saved", "outcome = 'hit'"),
    "saved_by_joins": _build_sum("saved", "outcome = 'joined'"),
    "saved_by_partial_hits": _build_sum("saved", f"NOT {IS_REUSE}"),
    "inputs_reused": _build_sum("inputs_reused"),
    "unvalued_reuses": _build_sum("unvalued"),
    "unvalued_pending": _build_sum("source_pending", IS_REUSE),
    "observed": _build_sum("observed"),
    "with_team": _build_sum("with_team"),
}
_MODEL = "coalesce(nullif(model_id, ''), model_alias)"


class ReportQueries:
    """Aggregates the selected records into one hourly table, which most queries read."""

    def __init__(self, sql: SqlSession, selection: RecordFilter) -> None:
        self._sql = sql
        self._selected = selection.build_condition(sql)
        self._selected_entries = selection.build_entry_condition(sql)
        tokens = ", ".join(f"sum({name}) AS {name}" for name in COUNTERS)
        # A local hour may begin at any quarter hour.
        hour = 'substr("time", 1, 13)' if selection.timezone == "UTC" else "quarter_hour"
        self._hourly_table = sql.get_temporary_table(f"""
            SELECT {hour} AS hour, record, cohort, model_alias, outcome, reason,
                state, model_id, endpoint_family,
                count(*) AS n,
                min(nullif("time", '')) AS first_time,
                max(nullif("time", '')) AS last_time,
                count(nullif(accepted, false)) AS accepted,
                count(nullif(route_attempt > 1, false)) AS later_attempts,
                count(nullif(host_call, false)) AS host_calls,
                count(nullif(unpriced, false)) AS unpriced,
                sum(settled) AS settled,
                sum(estimated) AS estimated,
                sum(pending) AS pending,
                sum(pending_worst_case) AS pending_worst_case,
                sum(saved) AS saved,
                count(nullif({HAS_SAVING}, false)) - count(saved) AS unvalued,
                sum({_build_square("saved")}) AS saved_squares,
                sum(CASE WHEN saved IS NULL THEN source_pending END) AS source_pending,
                sum(CASE WHEN {HAS_SAVING} THEN inputs_reused END) AS inputs_reused,
                {tokens},
                count(nullif(cache_read_tokens > 0, false)) AS reads,
                count(nullif(cache_write_tokens > 0, false)) AS writes,
                count(coalesce(cache_read_tokens, cache_write_tokens)) AS cache_reported,
                count(would_hit) + count(would_refuse) AS observed,
                count(team) AS with_team
            FROM {build_savings_source(sql)} WHERE {self._selected}
            GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9
        """)

    def query_time_range(self) -> tuple[str | None, str | None]:
        [first] = self._sql.fetch_column(f"SELECT min(first_time) FROM {self._hourly_table}")
        [last] = self._sql.fetch_column(f"SELECT max(last_time) FROM {self._hourly_table}")
        return first, last

    def query_total(self) -> ReportTotals:
        [total] = self._query_totals("NULL", "")
        return total

    def query_by_cohort(self) -> dict[Name, ReportTotals]:
        by_name = {totals.name: totals for totals in self._query_totals("cohort", "GROUP BY 1")}
        return {name: by_name.get(name, ReportTotals(name)) for name in ("cache", "baseline", None)}

    def query_by_model(self) -> list[ReportTotals]:
        rows = self._query_totals("model_alias", "WHERE record <> 'entry' GROUP BY 1")
        return sorted(
            rows, key=lambda row: (-row.settled, -row.requests, row.name or "", repr(row))
        )

    def query_by_hour(self) -> list[ReportTotals]:
        return self._query_totals("hour", "GROUP BY 1")

    def query_cost_squares(self) -> dict[Cohort, int]:
        """Return, by cohort, the sum of each request's squared cost without the cache."""
        rows = self._sql.fetch_rows(
            dict,
            f"""
            SELECT cohort, sum(square) AS squares FROM (
                SELECT cohort, {_build_square("sum(coalesce(settled, reused))")} AS square
                FROM ledger
                WHERE {self._selected} AND cohort IS NOT NULL
                    AND (state = 'settled'
                        OR (cohort = 'cache' AND {HAS_SAVING} AND NOT {IS_REUSE}))
                GROUP BY cohort, request_id
                UNION ALL
                SELECT cohort, saved_squares FROM {self._hourly_table}
                WHERE cohort = 'cache' AND {IS_REUSE}
            ) AS requests GROUP BY cohort
            """,
        )
        by_name = {row["cohort"]: row["squares"] for row in rows}
        return {cohort: by_name.get(cohort) or 0 for cohort in get_args(Cohort)}

    def query_entries(self, now: str) -> list[EntryReuseRow]:
        """Omit models with reused embeddings: no record lists the entries that supplied them."""
        unused = "source_entry_id IS NULL"
        live = f'deadline COLLATE "C" > {quote_literal(now)}'
        rows = self._sql.fetch_rows(
            EntryReuseRow,
            f"""
            SELECT model_alias AS model, count(*) AS stored,
                {_build_sum("1", unused)} AS never_reused,
                {_build_sum("bytes", unused)} AS never_reused_bytes,
                {_build_sum("1", f"{unused} AND {live}")} AS never_reused_still_live
            FROM ledger LEFT JOIN {build_entry_cost_table(self._sql)} ON source_entry_id = entry_id
            WHERE {self._selected_entries} AND coalesce(model_alias, '') NOT IN (
                SELECT DISTINCT coalesce(model_alias, '') FROM records WHERE inputs_reused > 0
            )
            GROUP BY 1
            """,
        )
        return sorted(rows, key=lambda row: (-row.never_reused, row.model or "", repr(row)))

    def query_not_cached(self) -> list[NotCachedRow]:
        rows = self._sql.fetch_rows(
            NotCachedRow,
            f"""
            SELECT outcome, reason, sum(n) AS requests FROM {self._hourly_table}
            WHERE outcome IN ('bypass', 'refused')
                OR (outcome IN ('miss', 'partial') AND reason <> '')
            GROUP BY 1, 2
            """,
        )
        return sorted(
            rows, key=lambda row: (-row.requests, row.outcome, row.reason or "", repr(row))
        )

    def query_prompt_cache(self) -> list[PromptCacheRow]:
        rows = self._sql.fetch_rows(
            PromptCacheRow,
            f"""
            SELECT {_MODEL} AS model, endpoint_family AS endpoint, sum(n) AS calls,
                sum(reads) AS reads, sum(writes) AS writes, sum(n - cache_reported) AS "unknown",
                sum(unpriced) AS unpriced,
                {", ".join(f"sum({name}) AS {name}" for name in COUNTERS)}
            FROM {self._hourly_table} WHERE state IN ('settled', 'pending') GROUP BY 1, 2
            """,
        )
        return sorted(rows, key=lambda row: (-row.calls, repr(row)))

    def query_changing_prefixes(self) -> list[PrefixChurnRow]:
        """Return prompts whose prefix changed on at least 4, and at least 20%, of calls.

        Each tenant's first call is excluded.
        """
        rows = self._sql.fetch_rows(
            PrefixChurnRow,
            f"""
            WITH prefixes AS (
                SELECT {_MODEL} AS model, endpoint_family AS endpoint, prompt_version, tenant,
                    stable_prefix_revision AS revision, count(*) AS calls,
                    count(DISTINCT stable_prefix_digest)
                        + max(CASE WHEN stable_prefix_digest IS NULL THEN 1 ELSE 0 END) AS prefixes,
                    sum(cache_write_tokens) AS written
                FROM ledger
                WHERE {self._selected} AND state IN ('settled', 'pending')
                    AND (stable_prefix_digest <> '' OR stable_prefix_revision <> '')
                GROUP BY 1, 2, 3, 4, 5
            ), prompts AS (
                SELECT model, endpoint, prompt_version, sum(calls) AS calls,
                    count(DISTINCT coalesce('=' || tenant, '')) AS tenants,
                    sum(prefixes) AS prefixes,
                    count(DISTINCT nullif(revision, '')) AS declared_revisions,
                    sum(written) AS cache_write_tokens
                FROM prefixes GROUP BY 1, 2, 3
            )
            SELECT * FROM prompts
            WHERE prefixes - tenants >= 4 AND (prefixes - tenants) * 5 >= calls - tenants
            """,
        )
        return sorted(rows, key=lambda row: (-row.calls, repr(row)))

    def _query_totals(self, name: str, clauses: str) -> list[ReportTotals]:
        sums = ", ".join(f'{total} AS "{column}"' for column, total in _TOTALS.items())
        return self._sql.fetch_rows(
            ReportTotals, f"SELECT {name} AS name, {sums} FROM {self._hourly_table} {clauses}"
        )
