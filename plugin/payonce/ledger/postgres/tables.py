"""One table for each record type. Columns are derived from the record class's fields."""

import msgspec
from msgspec import inspect

from payonce.ledger.reader import AnyRecord
from payonce.ledger.records import (
    WORKER_DIED,
    AttemptRecord,
    ReconciliationRecord,
    RequestRecord,
    StoredEntry,
)

_SQL_TYPES: dict[type[inspect.Type], str] = {
    inspect.BoolType: "boolean",
    inspect.IntType: "bigint",
    inspect.FloatType: "double precision",
    # Byte order, as in ledger files, regardless of the database locale.
    inspect.StrType: 'text COLLATE "C"',
    inspect.LiteralType: 'text COLLATE "C"',
}


class LedgerTable:
    """`key` is the primary key's column list, which identifies duplicate records.

    A row that matches the SQL condition `provisional` is replaced by a later record with its key.
    """

    def __init__(
        self, record_type: type[AnyRecord], key: str, provisional: str | None = None
    ) -> None:
        type_info = inspect.type_info(record_type)
        assert isinstance(type_info, inspect.StructType)
        self.record_type = record_type
        self.name = f"payonce_{type_info.tag}"
        self.columns = {field.name: _define_column(field) for field in type_info.fields}
        self.decode = msgspec.json.Decoder(record_type).decode
        self._key = key
        self._provisional = provisional

    def build_migration(self, existing: set[str]) -> list[str]:
        """Return the DDL statements that update a table with the columns `existing`."""
        missing = [sql for name, sql in self.columns.items() if name not in existing]
        if not existing:
            return [
                f"CREATE TABLE {self.name} ({', '.join(missing)}, PRIMARY KEY ({self._key}))",
                f"CREATE INDEX ON {self.name} (time)",
            ]
        return [f"ALTER TABLE {self.name} ADD COLUMN {column}" for column in missing]

    def build_insert_statement(self) -> str:
        """Return an idempotent INSERT whose parameter is a JSON array of records."""
        names = [f'"{name}"' for name in self.columns]
        columns = ", ".join(names)
        insert = (
            f"INSERT INTO {self.name} AS stored ({columns}) "
            f"SELECT DISTINCT ON ({self._key}) {columns} "
            f"FROM json_populate_recordset(NULL::{self.name}, %s::json) ORDER BY {self._key}"
        )
        if self._provisional is None:
            return f"{insert} ON CONFLICT DO NOTHING"
        replacements = ", ".join(f"{name} = excluded.{name}" for name in names)
        return (
            f"{insert}, ({self._provisional}) IS TRUE "
            f"ON CONFLICT ({self._key}) DO UPDATE SET {replacements} "
            f"WHERE stored.{self._provisional} AND (excluded.{self._provisional}) IS NOT TRUE"
        )


def _define_column(field: inspect.Field) -> str:
    column = f'"{field.name}" {_get_sql_type(field.type)}'
    # Rows that predate a field get its default, as lines in a ledger file do.
    if isinstance(field.default, str | int | float):
        return f"{column} DEFAULT '{field.default}'"
    return column


def _get_sql_type(field_type: inspect.Type) -> str:
    if isinstance(field_type, inspect.UnionType):
        choices = [
            member for member in field_type.types if not isinstance(member, inspect.NoneType)
        ]
        if len(choices) == 1:
            return _get_sql_type(choices[0])
    if isinstance(field_type, inspect.VarTupleType) and isinstance(
        field_type.item_type, inspect.StrType
    ):
        return "text[]"
    return _SQL_TYPES.get(type(field_type), "jsonb")


ATTEMPTS = LedgerTable(AttemptRecord, "attempt_id", provisional=f"error_class = '{WORKER_DIED}'")
REQUESTS = LedgerTable(RequestRecord, "request_id")
RECONCILIATIONS = LedgerTable(ReconciliationRecord, "attempt_id, time, source")
TABLES = (
    ATTEMPTS,
    REQUESTS,
    LedgerTable(StoredEntry, "entry_id"),
    RECONCILIATIONS,
)

# For `payonce explain`, by name. Only LiteLLM sets `host_request_id`, so its indexes omit nulls.
INDEXES = {
    f"{table.name}_{column}": (
        f"CREATE INDEX {table.name}_{column} ON {table.name} ({column}) WHERE {column} IS NOT NULL"
    )
    for table, column in [
        (ATTEMPTS, "request_id"),
        (ATTEMPTS, "host_request_id"),
        (REQUESTS, "host_request_id"),
    ]
}

# Backups of the budget rules and names in Redis. These tables contain no ledger records.
RULES_TABLE = "payonce_rule"
NAMES_TABLE = "payonce_name"
BACKUP_TABLES = {
    RULES_TABLE: (
        f"CREATE TABLE {RULES_TABLE} (store_id text PRIMARY KEY, prefix text NOT NULL, "
        "revision bigint NOT NULL, rules text NOT NULL)"
    ),
    NAMES_TABLE: (
        f'CREATE TABLE {NAMES_TABLE} (digest text COLLATE "C" PRIMARY KEY, level text NOT NULL, '
        "id text NOT NULL, alias text, added timestamptz NOT NULL)"
    ),
}

# `record` is the JSON of an audit record. It is text, because `jsonb` rejects an escaped NUL.
AUDIT_TABLE = "payonce_audit"
CREATE_AUDIT_TABLE = (
    f"CREATE TABLE {AUDIT_TABLE} (position bigint GENERATED ALWAYS AS IDENTITY, "
    'id text PRIMARY KEY, time text COLLATE "C" NOT NULL, source text NOT NULL, '
    "record text NOT NULL)"
)
