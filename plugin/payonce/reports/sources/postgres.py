"""Opens a SQL session over the PostgreSQL ledger."""

from collections.abc import Iterator
from contextlib import contextmanager

from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.postgres.spend_view import convert_to_nanos
from payonce.ledger.postgres.tables import TABLES
from payonce.ledger.reader import ScanStats
from payonce.reports.sources.columns import (
    AMOUNT_FIELDS,
    BOOLEAN_FIELDS,
    FLOAT_FIELDS,
    HASH_COLUMNS,
    INTEGER_FIELDS,
    TEXT_FIELDS,
    build_column_list,
)
from payonce.reports.sql import SqlSession

_RECORD_TYPES = {table.name.removeprefix("payonce_"): table.record_type for table in TABLES}
_TYPES = {
    **dict.fromkeys((*TEXT_FIELDS, *AMOUNT_FIELDS), "text"),
    **dict.fromkeys(INTEGER_FIELDS, "bigint"),
    **dict.fromkeys(FLOAT_FIELDS, "double precision"),
    **dict.fromkeys(BOOLEAN_FIELDS, "boolean"),
}


class PostgresSession(SqlSession):
    def _analyze_table(self, table: str) -> None:
        self.execute(f"ANALYZE {table}")


@contextmanager
def open_postgres_session(database: LedgerDatabase) -> Iterator[SqlSession]:
    # Rolling back drops the temporary tables, also behind a pooler that keeps the connection.
    with database.connect() as connection, connection.transaction(force_rollback=True):
        session = PostgresSession(connection)
        session.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        session.execute("SET LOCAL standard_conforming_strings = on")
        session.execute("SET LOCAL statement_timeout = 0")
        session.execute("SET LOCAL work_mem = '64MB'")
        # The planner underestimates these views, and a nested loop over a large one is quadratic.
        session.execute("SET LOCAL enable_nestloop = off")
        # Compiling these wide queries takes longer than running them.
        session.execute("SET LOCAL jit = off")
        union = " UNION ALL ".join(map(_build_table_query, _RECORD_TYPES))
        session.execute(f"CREATE TEMPORARY VIEW records AS {union}")
        # Primary keys already prevent duplicates, so only reconciled attempts are listed.
        session.execute("""
            CREATE TEMPORARY VIEW repeated AS
            SELECT DISTINCT 0 AS part, attempt_id AS id_key FROM payonce_reconciliation
        """)
        yield session


def count_records(session: SqlSession) -> ScanStats:
    counts = " + ".join(f"(SELECT count(*) FROM payonce_{kind})" for kind in _RECORD_TYPES)
    [record_count] = session.fetch_column(f"SELECT {counts}")
    return ScanStats(records=record_count)


def _build_table_query(kind: str) -> str:
    fields = ", ".join(f'{_build_field_expression(kind, name)} AS "{name}"' for name in _TYPES)
    hashes = ", ".join(f"0 AS {key}" for key in HASH_COLUMNS.values())
    return f"""
        SELECT {build_column_list(convert_to_nanos)}, 0 AS part, {hashes},
            CASE WHEN record = 'attempt' THEN attempt_id END AS "position",
            CASE WHEN record IN ('attempt', 'reconciliation') THEN attempt_id END AS id_key
        FROM (SELECT {fields} FROM payonce_{kind}) AS fields
    """


def _build_field_expression(kind: str, name: str) -> str:
    if name == "record":
        return f"CAST('{kind}' AS text)"
    if name not in _RECORD_TYPES[kind].__struct_fields__:
        return f"CAST(NULL AS {_TYPES[name]})"
    if name in ("tags", "refused_by"):
        return f"CAST(to_json({name}) AS text)"
    return f'"{name}"'
