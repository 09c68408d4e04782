"""The backup of the name store in PostgreSQL."""

import time
from collections.abc import Collection, Mapping

from payonce.ledger.postgres.database import LedgerDatabase, execute_with_rows
from payonce.ledger.postgres.tables import NAMES_TABLE
from payonce.tenants.names import MAX_NAMES_PER_LEVEL, StoredName
from payonce.utils.concurrency import run_in_thread

_TRIM_INTERVAL = 600
# Sorted, so that two workers lock rows in the same order.
_UPSERT = f"""
    INSERT INTO {NAMES_TABLE}
    SELECT digest, level, id, alias, now()
    FROM json_populate_recordset(NULL::{NAMES_TABLE}, %s::json) ORDER BY digest
    ON CONFLICT (digest) DO UPDATE
    SET id = excluded.id, alias = excluded.alias, added = excluded.added
"""
_TRIM = f"""
    DELETE FROM {NAMES_TABLE} WHERE digest IN (
        SELECT digest FROM (
            SELECT digest, row_number() OVER (PARTITION BY level ORDER BY added DESC) AS rank
            FROM {NAMES_TABLE}
        ) AS ranked WHERE rank > %s
    )
"""


class PostgresNameStore:
    """Every method raises `LedgerError` if the database fails."""

    def __init__(self, database: LedgerDatabase) -> None:
        self._database = database
        self._next_trim_time = 0.0

    async def add(self, names: Mapping[str, StoredName]) -> None:
        await run_in_thread(self._upsert_names, names)

    async def get_all(self) -> dict[str, StoredName]:
        return await run_in_thread(self._select_names, None)

    async def delete(self, digests: Collection[str]) -> None:
        await run_in_thread(self._delete_names, digests)

    async def is_empty(self) -> bool:
        return not await run_in_thread(self._select_names, 1)

    def _upsert_names(self, names: Mapping[str, StoredName]) -> None:
        rows = [{"digest": digest, **name._asdict()} for digest, name in names.items()]
        with self._database.connect() as connection:
            execute_with_rows(connection, _UPSERT, rows)
            if time.monotonic() > self._next_trim_time:
                # Set first, so that a role without DELETE fails once in each interval.
                self._next_trim_time = time.monotonic() + _TRIM_INTERVAL
                connection.execute(_TRIM, [MAX_NAMES_PER_LEVEL])

    def _delete_names(self, digests: Collection[str]) -> None:
        with self._database.connect() as connection:
            connection.execute(f"DELETE FROM {NAMES_TABLE} WHERE digest = ANY(%s)", [list(digests)])

    def _select_names(self, limit: int | None) -> dict[str, StoredName]:
        query = f"SELECT digest, level, id, alias FROM {NAMES_TABLE} LIMIT %s"
        with self._database.connect() as connection:
            return {
                digest: StoredName(*name) for digest, *name in connection.execute(query, [limit])
            }
