"""The SQL view `ledger`: records without duplicates, and with reconciliations applied."""

__lazy_modules__ = ["payonce.ledger.postgres.database", "payonce.reports.sources.postgres"]

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from payonce.config.settings import Settings
from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.reader import ScanStats
from payonce.ledger.records import COUNTERS, ESTIMATE
from payonce.ledger.sources import get_ledger_database
from payonce.reports.local_time import QUARTER_HOUR_KEY
from payonce.reports.sources.columns import COPIED_FIELDS, HASH_COLUMNS, RECORD_ID
from payonce.reports.sources.postgres import count_records, open_postgres_session
from payonce.reports.sql import OnProgress, SqlSession

# The records that spend reports count.
IS_COUNTED = "(record = 'delivery' OR state IN ('settled', 'pending'))"

# The columns of `records` that no reconciliation changes.
_UNCHANGED_COLUMNS = (
    *(name for name in COPIED_FIELDS if name not in COUNTERS),
    *("time", "entry_id", "host_call", "reused", "worst_case", "exposure", "part", "id_key"),
    *("has_previous", "prefix_change_cost"),
    *HASH_COLUMNS.values(),
)

_COMPARED_RECORDS = f"""
    SELECT part, record, {RECORD_ID} AS id, "position", "time", tie_break, worker_died, state, cost,
        provider_cost, source, {", ".join(COUNTERS)}
    FROM records
"""

# A row for each duplicate record and each reconciled attempt. The rules must match
# `LedgerReader.iter_records`.
_CORRECTIONS = f"""
    WITH ranked AS MATERIALIZED (
        SELECT *, row_number() OVER (
            PARTITION BY record, id
            ORDER BY
                -- Among an attempt's reconciliations: priced ones first, then the earliest.
                record = 'reconciliation' AND state = 'settled' AND cost IS NULL,
                CASE WHEN record = 'reconciliation' THEN "time" END,
                tie_break,
                -- The worker's first record wins. If it has none, crash recovery's last does.
                CASE WHEN worker_died THEN "position" END DESC NULLS FIRST,
                "position"
        ) AS rank
        FROM {{records}} AS compared
    )
    SELECT own.part, own."position", own.rank > 1 AS is_duplicate, evidence.state, evidence.cost,
        evidence.provider_cost, evidence.source,
        {", ".join(f"evidence.{name}" for name in COUNTERS)}
    FROM ranked AS own
    LEFT JOIN (SELECT * FROM ranked WHERE record = 'reconciliation' AND rank = 1) AS evidence
        ON evidence.id = CASE
            WHEN own.record = 'attempt' AND own.rank = 1
                AND (own.state = 'pending' OR (own.state = 'settled' AND own.cost IS NULL))
            THEN own.id
        END
    WHERE own.rank > 1 OR evidence.id IS NOT NULL
"""
# The same for the one row `stored`, through PostgreSQL's primary keys.
_ROW_CORRECTIONS = f"""LATERAL (
    SELECT * FROM (
        {_CORRECTIONS.format(records=f"({_COMPARED_RECORDS} WHERE id_key = stored.id_key)")}
    ) AS found
    WHERE stored.state = 'pending' OR (stored.state = 'settled' AND stored.cost IS NULL)
)"""


class LedgerView(Struct, frozen=True):
    """`sql` has the view `ledger`, with a row for each request, attempt and entry.

    Amounts are nanodollars, and null if unknown or not applicable: `settled` for a settled attempt,
    `pending` and `pending_worst_case` for a pending one. `estimated` is `settled` if that is the
    attempt's exposure, and `provider_cost` is `cost` before the host's margin.
    """

    sql: SqlSession
    stats: ScanStats


@contextmanager
def open_ledger(
    settings: Settings, threads: int | None = None, *, is_lookup: bool = False
) -> Iterator[LedgerView]:
    """Open the ledger that `settings` configures. `threads` limits DuckDB."""
    database = get_ledger_database(settings)
    if database is not None:
        opened = open_postgres(database, is_lookup=is_lookup)
    elif settings.dir.is_dir():
        opened = open_files([settings.dir], threads)
    else:
        opened = open_files([], threads)
    with opened as ledger:
        yield ledger


@contextmanager
def open_files(
    sources: Sequence[Path], threads: int | None = None, progress: OnProgress | None = None
) -> Iterator[LedgerView]:
    """Each source is a PAYONCE_DIR, a ledger directory or a file."""
    # Imported lazily, since PostgreSQL does not need DuckDB.
    from payonce.reports.sources.files import open_file_session

    with open_file_session(sources, threads, progress) as (session, stats):
        yield _create_ledger_view(session, stats)


@contextmanager
def open_postgres(database: LedgerDatabase, *, is_lookup: bool = False) -> Iterator[LedgerView]:
    """`is_lookup` suits queries for few rows: no whole table is read, and `stats` is empty."""
    with open_postgres_session(database) as session:
        if is_lookup:
            _define_ledger(session, _ROW_CORRECTIONS)
            yield LedgerView(session, ScanStats())
        else:
            yield _create_ledger_view(session, count_records(session))


def _create_ledger_view(sql: SqlSession, stats: ScanStats) -> LedgerView:
    repeated_records = sql.get_incremental_table(
        f"{_COMPARED_RECORDS} WHERE id_key IN (SELECT id_key FROM repeated)",
        "SELECT * FROM repeated",
    )
    corrections = sql.get_cached_table(_CORRECTIONS.format(records=repeated_records))
    sql.execute(f"CREATE TEMPORARY VIEW corrections AS SELECT * FROM {corrections}")
    _define_ledger(sql, "corrections")
    [duplicate_count] = sql.fetch_column("SELECT count(*) FROM corrections WHERE is_duplicate")
    [reconciled_count] = sql.fetch_column("SELECT count(*) FROM corrections WHERE NOT is_duplicate")
    return LedgerView(
        sql, replace(stats, duplicates=duplicate_count, reconciled_attempts=reconciled_count)
    )


def _define_ledger(sql: SqlSession, corrections: str) -> None:
    unchanged = ", ".join(f'stored."{name}"' for name in _UNCHANGED_COLUMNS)
    tokens = ", ".join(f"coalesce(correction.{name}, stored.{name}) AS {name}" for name in COUNTERS)
    sql.execute(f"""
        CREATE TEMPORARY VIEW ledger AS
        SELECT *, {QUARTER_HOUR_KEY} AS quarter_hour,
            CASE WHEN state = 'settled' THEN cost END AS settled,
            CASE WHEN state = 'settled' AND reconciled_by = '{ESTIMATE}' THEN cost END AS estimated,
            CASE WHEN state = 'pending' THEN coalesce(exposure, worst_case) END AS pending,
            CASE WHEN state = 'pending' THEN coalesce(worst_case, exposure) END
                AS pending_worst_case,
            (state = 'settled' AND cost IS NULL)
                OR (state = 'pending' AND exposure IS NULL AND worst_case IS NULL) AS unpriced
        FROM (
            SELECT {unchanged}, {tokens}, correction.source AS reconciled_by,
                coalesce(correction.state, stored.state) AS state,
                CASE WHEN correction.state IS NULL THEN stored.cost ELSE correction.cost END
                    AS cost,
                CASE WHEN correction.state IS NULL THEN stored.provider_cost
                    ELSE correction.provider_cost END AS provider_cost
            FROM records AS stored
            LEFT JOIN {corrections} AS correction ON correction."position" = stored."position"
            WHERE stored.record <> 'reconciliation' AND correction.is_duplicate IS NOT TRUE
        ) AS corrected
    """)
