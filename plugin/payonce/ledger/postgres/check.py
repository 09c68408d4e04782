"""Checks the PostgreSQL ledger read-only. `LedgerDatabase` would create the tables."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg

from payonce.config.settings import Settings
from payonce.formats.generic import UnknownRoute
from payonce.ledger.postgres.database import LedgerDatabase, list_migration_statements
from payonce.ledger.postgres.metadata import METADATA_TABLE
from payonce.ledger.postgres.tables import (
    ATTEMPTS,
    AUDIT_TABLE,
    BACKUP_TABLES,
    NAMES_TABLE,
    RECONCILIATIONS,
    RULES_TABLE,
    TABLES,
)
from payonce.ledger.reader import LedgerError
from payonce.utils.findings import CheckFinding, report_error, report_ok, report_warning

_UNPRICED_QUERY = f"""
    SELECT model_id, provider, count(*) FROM {ATTEMPTS.name} attempt
    WHERE time >= %s AND model_id IS NOT NULL AND settlement_state <> 'released'
        AND cost_usd IS NULL AND estimated_cost_usd IS NULL
        AND (endpoint_family IS DISTINCT FROM '{UnknownRoute.name}' OR usage_state = 'reported')
        AND NOT EXISTS (
            SELECT FROM {RECONCILIATIONS.name} later WHERE later.attempt_id = attempt.attempt_id
                AND (later.cost_usd IS NOT NULL OR later.settlement_state = 'released')
        )
    GROUP BY 1, 2 ORDER BY 3 DESC LIMIT 1000
"""
_GRANTED_QUERY = """
    SELECT pg_has_role(relowner, 'USAGE'), ARRAY(
        SELECT name FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS name
        WHERE has_table_privilege(oid, name)
    )
    FROM pg_class WHERE oid = to_regclass(%s)
"""
_READ_ONLY_QUERY = """
    SELECT pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool
"""
_OUTBOX_MESSAGE = "Records wait in the outbox under PAYONCE_DIR meanwhile."


def check_database(settings: Settings) -> Iterator[CheckFinding]:
    try:
        with _connect_read_only(settings.ledger) as db:
            if _fetch_scalar(db, _READ_ONLY_QUERY):
                yield report_error(
                    f"The ledger's database is read-only. {_OUTBOX_MESSAGE}",
                    "Point PAYONCE_LEDGER at the primary.",
                )
                return
            yield from list(_check_privileges(db, settings)) or [
                report_ok("The ledger's database is reachable, and this role may write to it.")
            ]
    except LedgerError as error:
        yield report_error(
            f"The ledger's database cannot be used: {error}. {_OUTBOX_MESSAGE}",
            "Start the server, or correct the address, role and password in PAYONCE_LEDGER.",
        )


def query_unpriced_attempts(url: str, since: str) -> Counter[tuple[str, str | None]]:
    """Raises LedgerError."""
    with _connect_read_only(url) as db:
        if _fetch_scalar(db, "SELECT to_regclass(%s)", ATTEMPTS.name) is None:
            return Counter()
        rows = db.execute(_UNPRICED_QUERY, [since]).fetchall()
    return Counter({(model, provider): attempts for model, provider, attempts in rows})


@contextmanager
def _connect_read_only(url: str) -> Iterator[psycopg.Connection]:
    # The constructor rejects a URL for which psycopg's error could quote part of the password.
    LedgerDatabase(url)
    try:
        with psycopg.connect(url, connect_timeout=5, prepare_threshold=None) as db:
            db.read_only = True
            db.execute("SET LOCAL statement_timeout = '20s'")
            yield db
    except psycopg.Error as error:
        raise LedgerError(str(error).partition("\n")[0]) from None


def _list_required_privileges(settings: Settings) -> dict[str, list[str]]:
    """Return the privileges that workers need, by table."""
    deletion = ["DELETE"] if settings.ledger_retention else []
    required = {table.name: ["SELECT", "INSERT", *deletion] for table in TABLES}
    required[ATTEMPTS.name].append("UPDATE")
    for name in (METADATA_TABLE, *BACKUP_TABLES):
        required[name] = ["SELECT", "INSERT", "UPDATE"]
    required[NAMES_TABLE].append("DELETE")
    required[AUDIT_TABLE] = ["SELECT", "INSERT"]
    if settings.redis_url is None:
        required[RULES_TABLE] = []
    return required


def _check_privileges(db: psycopg.Connection, settings: Settings) -> Iterator[CheckFinding]:
    may_create = _fetch_scalar(db, "SELECT has_schema_privilege(current_schema(), 'CREATE')")
    may_migrate = may_create
    lacking = {}
    for table, required in _list_required_privileges(settings).items():
        row = db.execute(_GRANTED_QUERY, [table]).fetchone()
        if row is None:
            if may_create:
                continue
            yield report_error(
                f"The ledger's role may not create the table {table}. {_OUTBOX_MESSAGE}",
                "Grant it CREATE on the schema.",
            )
            return
        is_owner, granted = row
        may_migrate = may_migrate and is_owner
        if missing := [name for name in required if name not in granted]:
            lacking[table] = ", ".join(missing)
    grants = ", and ".join(f"{missing} on {table}" for table, missing in lacking.items())
    if lacking == {NAMES_TABLE: "DELETE"}:
        yield report_warning(
            f"The ledger's role may not delete from {NAMES_TABLE}, so old names stay there.",
            f"Grant it {grants}.",
        )
    elif lacking:
        yield report_error(
            f"The ledger's role may not write to {', '.join(lacking)} as payonce must.",
            f"Grant it {grants}.",
        )
    if not may_migrate and list_migration_statements(db):
        yield report_error(
            "The ledger's database lacks columns, indexes or a view that only the owner of its "
            f"tables may add. {_OUTBOX_MESSAGE}",
            "Run `payonce report` once with the owner's role in PAYONCE_LEDGER.",
        )
    if not _fetch_scalar(db, "SELECT has_database_privilege(current_database(), 'TEMPORARY')"):
        yield report_warning(
            "The ledger's role may not create temporary tables, which reports and the console use.",
            "Grant it TEMPORARY on the database.",
        )


def _fetch_scalar(db: psycopg.Connection, query: str, *values: object) -> Any:
    ((value,),) = db.execute(query, values).fetchall()
    return value
