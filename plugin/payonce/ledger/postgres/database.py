"""Connections, migrations, inserts and queries for the PostgreSQL ledger.

psycopg is optional, so it is imported lazily. No error message contains the password.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import msgspec

from payonce.ledger.postgres import metadata
from payonce.ledger.postgres.spend_view import CREATE_SPEND_VIEW, SPEND_VIEW
from payonce.ledger.postgres.tables import (
    ATTEMPTS,
    AUDIT_TABLE,
    BACKUP_TABLES,
    CREATE_AUDIT_TABLE,
    INDEXES,
    RECONCILIATIONS,
    TABLES,
    LedgerTable,
)
from payonce.ledger.reader import AnyRecord, LedgerError
from payonce.ledger.records import SCHEMA
from payonce.utils.errors import ConfigError

if TYPE_CHECKING:
    from psycopg import Connection

# Parameters in the URL override these.
_DEFAULT_PARAMETERS = {
    "application_name": "payonce",
    "connect_timeout": "5",
    "keepalives_idle": "30",
    "tcp_user_timeout": "15000",
}
_MIGRATION_LOCK = int.from_bytes(b"payonce")
_RECONCILE_LOCK = _MIGRATION_LOCK + 1
_BATCH_SIZE = 5000
_NON_ASCII = re.compile(r"[^\x00-\x7f]")
# SQLSTATE classes that a row's content causes: feature not supported, data exception,
# integrity constraint violation and program limit exceeded.
_ROW_ERROR_CLASSES = ("0A", "22", "23", "54")
_READ_ONLY_ERROR = (
    "PAYONCE_LEDGER names a read-only database, such as a replica. Point it at the primary: "
    "workers write records, and reports need temporary tables, which a replica cannot create"
)
_INVALID_URL_ERROR = (
    "PAYONCE_LEDGER: expected postgresql://user:password@host:port/database, "
    "with any @, / or % in the password written as %40, %2F or %25"
)


class RecordRejectedError(LedgerError):
    """The database permanently rejects a record because of its content."""


class LedgerDatabase:
    """Opens a connection for each operation. Iteration yields every stored record."""

    def __init__(self, url: str) -> None:
        try:
            import psycopg
        except ImportError as error:
            raise ConfigError("PAYONCE_LEDGER needs `pip install 'psycopg[binary]'`") from error
        try:
            url_parameters = psycopg.conninfo.conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            # psycopg's message would quote the URL, including the password.
            raise ConfigError(_INVALID_URL_ERROR) from None
        location = "".join(str(url_parameters.get(part, "")) for part in ("host", "port", "dbname"))
        # An unescaped "@" moves part of the password here, where a connection error would print it.
        if "@" in location:
            raise ConfigError(_INVALID_URL_ERROR)
        self._parameters: dict[str, Any] = {
            **_DEFAULT_PARAMETERS,
            **url_parameters,
            "client_encoding": "utf8",
        }

    @contextmanager
    def connect(self) -> Iterator["Connection"]:
        """Open an autocommit connection and migrate the schema.

        Converts psycopg errors in the block to `LedgerError`.
        """
        import psycopg

        try:
            # Prepared statements do not survive a pooler such as PgBouncer.
            with psycopg.connect(
                autocommit=True, prepare_threshold=None, **self._parameters
            ) as connection:
                _migrate_schema(connection)
                yield connection
        except psycopg.errors.ReadOnlySqlTransaction:
            raise LedgerError(_READ_ONLY_ERROR) from None
        except psycopg.Error as error:
            raise LedgerError(f"the ledger's database failed: {_format_error(error)}") from None

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the advisory lock that serializes `payonce reconcile` across machines."""
        with self.connect() as connection, connection.transaction():
            connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [_RECONCILE_LOCK])
            yield

    def insert(self, records: Iterable[AnyRecord]) -> None:
        with self.connect() as connection:
            insert_records(connection, list(records))

    def read_metadata(self) -> metadata.SharedMetadata:
        with self.connect() as connection:
            return metadata.read_metadata(connection)

    def __iter__(self) -> Iterator[AnyRecord]:
        return self._select_records([(table, "true") for table in TABLES])

    def find_records_between(self, since: str, until: str) -> Iterator[AnyRecord]:
        """Yield the records in the range, and all reconciliations, which may postdate it."""
        conditions = dict.fromkeys(TABLES, "time >= %(since)s AND time < %(until)s")
        conditions[RECONCILIATIONS] = "true"
        return self._select_records(list(conditions.items()), since=since, until=until)

    def find_attempts_by_id(self, attempt_ids: Collection[str]) -> Iterator[AnyRecord]:
        return self._select_records(
            [(ATTEMPTS, "attempt_id = ANY(%(ids)s)")], ids=list(attempt_ids)
        )

    def find_attempts_since(self, time: str) -> Iterator[AnyRecord]:
        """Yield the attempts from `time` onward, and all reconciliations."""
        return self._select_records(
            [(ATTEMPTS, "time >= %(time)s"), (RECONCILIATIONS, "true")], time=time
        )

    def find_unpriced_attempts(self, extra_ids: Collection[str]) -> Iterator[AnyRecord]:
        """Yield pending or unpriced attempts, those in `extra_ids`, and all reconciliations."""
        condition = (
            "settlement_state = 'pending' OR attempt_id = ANY(%(ids)s) "
            "OR (settlement_state = 'settled' AND cost_usd IS NULL)"
        )
        return self._select_records(
            [(ATTEMPTS, condition), (RECONCILIATIONS, "true")], ids=list(extra_ids)
        )

    def _select_records(
        self, conditions: Sequence[tuple[LedgerTable, str]], **values: object
    ) -> Iterator[AnyRecord]:
        with self.connect() as connection, connection.transaction():
            connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            connection.execute("SET LOCAL lock_timeout = '5s'")
            for table, condition in conditions:
                query = f"SELECT row_to_json(r)::text FROM {table.name} r WHERE {condition}"
                with connection.cursor("records") as cursor:
                    cursor.itersize = _BATCH_SIZE
                    for (row,) in cursor.execute(query, values):
                        yield _decode_row(table, row)


def insert_records(connection: "Connection", records: Sequence[AnyRecord]) -> None:
    """Insert `records` in one transaction, ignoring duplicates."""
    import psycopg

    try:
        with connection.transaction():
            for table in TABLES:
                rows = [record for record in records if type(record) is table.record_type]
                if rows:
                    execute_with_rows(connection, table.build_insert_statement(), rows)
    except psycopg.Error as error:
        if (error.sqlstate or "").startswith(_ROW_ERROR_CLASSES):
            raise RecordRejectedError(_format_error(error)) from None
        raise


def execute_with_rows(connection: "Connection", statement: str, rows: Sequence[object]) -> None:
    """Execute `statement` with `rows` as its one JSON parameter, in any server encoding.

    A row that the encoding cannot represent is stored with its non-ASCII characters escaped.
    """
    import psycopg

    text = _encode_rows(rows)
    if text.isascii():
        connection.execute(statement, [text])
        return
    with connection.transaction():
        try:
            with connection.transaction():
                connection.execute(statement, [text])
        except psycopg.errors.UntranslatableCharacter:
            if len(rows) == 1:
                connection.execute(statement, [_NON_ASCII.sub(_escape_character, text)])
                return
            middle = len(rows) // 2
            execute_with_rows(connection, statement, rows[:middle])
            execute_with_rows(connection, statement, rows[middle:])


def delete_batch_before(connection: "Connection", day: str) -> int:
    """Delete up to `_BATCH_SIZE` rows before `day` from each table. Return the row count."""
    deleted_count = 0
    for table in TABLES:
        oldest = f"SELECT ctid FROM {table.name} WHERE time < %s LIMIT {_BATCH_SIZE}"
        statement = f"DELETE FROM {table.name} WHERE ctid = ANY(ARRAY({oldest}))"
        deleted_count += connection.execute(statement, [day]).rowcount
    return deleted_count


def _migrate_schema(connection: "Connection") -> None:
    # Check first, so that a role without DDL privileges can use an up-to-date schema.
    if not list_migration_statements(connection):
        return
    with connection.transaction():
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [_MIGRATION_LOCK])
        # An ALTER TABLE that waits for a long report would block every writer.
        connection.execute("SET LOCAL lock_timeout = '2s'")
        for statement in list_migration_statements(connection):
            connection.execute(statement)


def list_migration_statements(connection: "Connection") -> list[str]:
    query = (
        "SELECT relname::text, attname::text FROM pg_class "
        "JOIN pg_attribute ON attrelid = pg_class.oid "
        "WHERE relname = ANY(%s) AND pg_table_is_visible(pg_class.oid)"
    )
    creations = {
        metadata.METADATA_TABLE: metadata.CREATE_METADATA_TABLE,
        AUDIT_TABLE: CREATE_AUDIT_TABLE,
        **BACKUP_TABLES,
    }
    derived = {**INDEXES, SPEND_VIEW: CREATE_SPEND_VIEW}
    names = [*creations, *derived, *(table.name for table in TABLES)]
    columns = connection.execute(query, [names]).fetchall()
    existing = {name for name, _ in columns}
    statements = [statement for name, statement in creations.items() if name not in existing]
    for table in TABLES:
        statements += table.build_migration(
            {column for name, column in columns if name == table.name}
        )
    return statements + [statement for name, statement in derived.items() if name not in existing]


def _encode_rows(rows: Sequence[object]) -> str:
    text = msgspec.json.encode(rows).decode()
    # PostgreSQL text cannot contain NUL, which a client can put in a model name. Escaped
    # backslashes are rewritten first, so that a literal "u0000" after one is preserved. U+FFFD is
    # sent unescaped, because a SQL_ASCII database rejects its JSON escape.
    return text.replace("\\\\", "\\u005c").replace("\\u0000", "\ufffd")


def _escape_character(match: re.Match[str]) -> str:
    """Return the character's Python escape, with the backslash doubled for a JSON string."""
    return "\\" + match[0].encode("unicode_escape").decode()


def _decode_row(table: LedgerTable, row: str) -> AnyRecord:
    try:
        record: AnyRecord = table.decode(row)
    except msgspec.DecodeError as error:
        raise LedgerError(f"a row of {table.name} is not a record: {error}") from None
    if record.schema > SCHEMA:
        raise LedgerError(f"{table.name} has rows of schema {record.schema}: upgrade payonce")
    return record


def _format_error(error: Exception) -> str:
    return str(error).partition("\n")[0]
