"""The SQLite name store. It is not on the request path, so each call opens a connection."""

import os
import sqlite3
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from payonce.backends.sqlite import build_placeholders, fork_guard
from payonce.tenants.erasures import TOMBSTONE_LEVEL
from payonce.tenants.names import MAX_NAMES_PER_LEVEL, StoredName
from payonce.utils.concurrency import run_in_thread
from payonce.utils.errors import StoreError
from payonce.utils.files import open_private_file

T = TypeVar("T")

_SCHEMA = """
    PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS names (
        digest TEXT PRIMARY KEY, level TEXT NOT NULL, id TEXT NOT NULL, alias TEXT,
        added REAL NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS by_age ON names (level, added);
"""
_DISPLAY_NAME = "coalesce(nullif(alias, ''), id)"
# Not in `_SCHEMA`: a file of an earlier release must stay readable when it cannot be written.
_CREATE_NAME_INDEX = f"CREATE INDEX IF NOT EXISTS by_name ON names ({_DISPLAY_NAME})"
_TRIM = """
    DELETE FROM names WHERE digest IN (
        SELECT digest FROM names WHERE level = ? ORDER BY added DESC LIMIT -1 OFFSET ?
    )
"""


class SqliteNameStore:
    def __init__(self, database: Path) -> None:
        self._database = database

    async def add(self, names: Mapping[str, StoredName]) -> None:
        await run_in_thread(self._run_with_connection, lambda db: _insert_names(db, names))

    async def get_all(self) -> dict[str, StoredName]:
        if not self._database.exists():
            return {}
        return await run_in_thread(self._run_with_connection, _select_names)

    async def find_names(
        self, level: str, digests: Collection[str], display_names: Collection[str]
    ) -> dict[str, StoredName]:
        if not self._database.exists():
            return {}
        # The unary plus keeps SQLite from scanning the whole level through `by_age`.
        condition = (
            f"+level = ? AND (digest IN ({build_placeholders(digests)})"
            f" OR {_DISPLAY_NAME} IN ({build_placeholders(display_names)}))"
        )
        return await run_in_thread(
            self._run_with_connection,
            lambda db: _select_names(db, condition, level, *digests, *display_names),
        )

    async def delete(self, digests: Collection[str]) -> None:
        if self._database.exists():
            await run_in_thread(self._run_with_connection, lambda db: _delete_names(db, digests))

    async def read_tombstones(self, after: float) -> dict[str, float]:
        if not self._database.exists():
            return {}
        query = "SELECT id, added FROM names WHERE level = ? AND added > ?"
        return await run_in_thread(
            self._run_with_connection, lambda db: dict(db.execute(query, (TOMBSTONE_LEVEL, after)))
        )

    def compact_file(self) -> None:
        """Remove what rows that were replaced without `secure_delete` have left in free pages."""
        self._run_with_connection(lambda db: db.execute("VACUUM"))

    async def is_empty(self) -> bool:
        if not self._database.exists():
            return True
        query = "SELECT 1 FROM names LIMIT 1"
        return not await run_in_thread(
            self._run_with_connection, lambda db: db.execute(query).fetchall()
        )

    def read_added_since(self, since: float, levels: Sequence[str]) -> dict[str, StoredName]:
        if not self._database.exists():
            return {}
        condition = f"added >= ? AND level IN ({build_placeholders(levels)})"
        return self._run_with_connection(lambda db: _select_names(db, condition, since, *levels))

    def _run_with_connection(self, action: Callable[[sqlite3.Connection], T]) -> T:
        try:
            if not self._database.exists():
                os.close(open_private_file(self._database))
            with fork_guard.lock, closing(sqlite3.connect(self._database, timeout=1)) as db:
                db.executescript(_SCHEMA)
                return action(db)
        except (sqlite3.Error, OSError) as error:
            raise StoreError("names_unavailable", f"{self._database}: {error}") from error


def _insert_names(db: sqlite3.Connection, names: Mapping[str, StoredName]) -> None:
    now = time.time()
    rows = [(digest, *name, now) for digest, name in names.items()]
    with db:
        db.execute(_CREATE_NAME_INDEX)
        db.executemany("REPLACE INTO names VALUES (?, ?, ?, ?, ?)", rows)
        for level in {name.level for name in names.values()}:
            db.execute(_TRIM, (level, MAX_NAMES_PER_LEVEL))


def _delete_names(db: sqlite3.Connection, digests: Collection[str]) -> None:
    with db:
        cursor = db.executemany("DELETE FROM names WHERE digest = ?", zip(digests))
    # A page split can leave a copy of a row in the unused part of a page.
    if cursor.rowcount > 0:
        db.execute("VACUUM")


def _select_names(
    db: sqlite3.Connection, condition: str = "1", *values: object
) -> dict[str, StoredName]:
    rows = db.execute(f"SELECT digest, level, id, alias FROM names WHERE {condition}", values)
    return {digest: StoredName(*name) for digest, *name in rows}
