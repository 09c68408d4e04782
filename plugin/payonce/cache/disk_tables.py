"""The SQL of the disk cache: diskcache's table of responses, the added tables, and eviction."""

import os
import sqlite3
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from zlib import crc32

import diskcache
from diskcache.core import MODE_RAW

from payonce.backends.sqlite import ThreadLocalConnections, build_placeholders
from payonce.cache.eviction import (
    ENTRY_TABLES,
    RESPONSES_TABLE,
    VECTORS_TABLE,
    EvictionCandidate,
    evict_entries,
)
from payonce.cache.store import MAX_METADATA_ITEMS
from payonce.utils.files import open_private_file

# Vectors add to diskcache's `size` setting, but not to its `count`. `Forgotten` contains the
# hashes of invalidated response ids, and `Notes` contains metadata.
_SCHEMA_ADDITIONS = """
    BEGIN IMMEDIATE;
    ALTER TABLE Cache ADD COLUMN models TEXT;
    ALTER TABLE Cache ADD COLUMN response TEXT;
    CREATE INDEX Cache_response ON Cache (response) WHERE response IS NOT NULL;
    CREATE TABLE Forgotten (response TEXT UNIQUE);
    CREATE TABLE Vectors (
        rowid INTEGER PRIMARY KEY, key TEXT UNIQUE, raw INTEGER, store_time REAL, expire_time REAL,
        tag TEXT, models TEXT, response TEXT, size INTEGER, mode INTEGER, value BLOB
    );
    CREATE INDEX Vectors_expire_time ON Vectors (expire_time);
    CREATE TRIGGER Vectors_insert AFTER INSERT ON Vectors BEGIN
        UPDATE Settings SET value = value + NEW.size WHERE key = 'size';
    END;
    CREATE TRIGGER Vectors_delete AFTER DELETE ON Vectors BEGIN
        UPDATE Settings SET value = value - OLD.size WHERE key = 'size';
    END;
    CREATE TABLE Notes (rowid INTEGER PRIMARY KEY, name TEXT UNIQUE, deadline REAL, value BLOB);
    COMMIT;
"""
# `queue` has one byte for each sample index.
_SAMPLES_SCHEMA = """
    CREATE TABLE IF NOT EXISTS Samples (rowid INTEGER PRIMARY KEY, name TEXT UNIQUE, queue BLOB)
"""
_INSERT_BY_TABLE = {
    table: f"""
        INSERT INTO {table}
            (key, raw, store_time, expire_time, tag, models, response, size, mode, value)
        VALUES (?, 1, ?, ?, ?, ?, ?, ?, {MODE_RAW}, ?)"""
    for table in ENTRY_TABLES
}
# A key is `rc:{service}:{model}:{digest}`. Rows from version 0.1.0 have no `models`, so they
# match every model.
_PURGE_CONDITION = """
    (:service IS NULL OR substr(key, 4, length(:service) + 1) = :service || ':')
    AND (:tenant IS NULL OR tag = :tenant)
    AND (:model IS NULL OR models IS NULL OR instr(models, :model))
"""
_SELECT_USAGE = """
    SELECT (SELECT value FROM Settings WHERE key = 'count'),
           (SELECT value FROM Settings WHERE key = 'size')
"""
# Selects two `EvictionCandidate` rows: the first that expired before ?1, and the first with
# rowid >= ?2.
_CANDIDATE_COLUMNS = """expire_time >= ?1, store_time, '{0}', rowid, CAST(key AS TEXT), size,
                        (SELECT max(rowid) FROM {0}) FROM {0}"""
_SELECT_CANDIDATES = f"""
    SELECT * FROM (SELECT {_CANDIDATE_COLUMNS} WHERE expire_time < ?1 LIMIT 1)
    UNION ALL SELECT * FROM (SELECT {_CANDIDATE_COLUMNS} WHERE rowid >= ?2 ORDER BY rowid LIMIT 1)
"""
_SELECT_CANDIDATES_BY_TABLES: dict[tuple[str, ...], str] = {
    tables: " UNION ALL ".join(map(_SELECT_CANDIDATES.format, tables))
    for tables in ((RESPONSES_TABLE,), (VECTORS_TABLE,), ENTRY_TABLES)
}

_EVICTION_SLOT_COUNT = 1 << 19
# The CRC-32 of the evicted key, and the table's highest rowid at that time.
_EVICTION_RECORD = struct.Struct("<IQ")

# The tenant, the result of `build_model_labels`, and the hash of the response id.
EntryLabels = tuple[str, str, str | None]


class _DiskEvictionIndex:
    """Recently evicted keys are in a sparse file. A table would add pages to every commit."""

    def __init__(self, connections: ThreadLocalConnections, path: Path) -> None:
        self._connections = connections
        self._descriptor = open_private_file(path)

    def find_victim(self, tables: tuple[str, ...], min_rowid: int) -> EvictionCandidate | None:
        query = _SELECT_CANDIDATES_BY_TABLES[tables]
        rows = self._connections.get().execute(query, (time.time(), min_rowid)).fetchall()
        return EvictionCandidate(*min(rows)) if rows else None

    def delete_victim(self, victim: EvictionCandidate) -> None:
        query = f"DELETE FROM {victim.table} WHERE rowid = ?"
        self._connections.get().execute(query, (victim.rowid,))

    def record_eviction(self, key: str, max_rowid: int) -> None:
        checksum = crc32(key.encode())
        record = _EVICTION_RECORD.pack(checksum, max_rowid)
        with suppress(OSError):
            os.pwrite(self._descriptor, record, self._get_offset(checksum))

    def was_evicted_since(self, key: str, rowid: int) -> bool:
        checksum = crc32(key.encode())
        record = os.pread(self._descriptor, _EVICTION_RECORD.size, self._get_offset(checksum))
        if len(record) < _EVICTION_RECORD.size:
            return False
        recorded_checksum, recorded_rowid = _EVICTION_RECORD.unpack(record)
        return bool(recorded_checksum == checksum and recorded_rowid >= rowid)

    def _get_offset(self, checksum: int) -> int:
        return checksum % _EVICTION_SLOT_COUNT * _EVICTION_RECORD.size

    # There is no `close`, because another thread may still be writing to a replaced database.
    def __del__(self) -> None:
        with suppress(AttributeError):
            os.close(self._descriptor)


class CacheTables(diskcache.Cache):
    """The constructor can block for 60 s on a locked database. No other method blocks.

    Rows are accessed with SQL, because diskcache's methods unpickle values, follow file names
    stored in a row, and cannot enforce exact limits or purge by model.
    """

    def __init__(self, database: Path, max_count: int, max_bytes: int) -> None:
        self._connections = ThreadLocalConnections(database)
        self._eviction_index = _DiskEvictionIndex(
            self._connections, database.with_name("evictions")
        )
        self._max_count = max_count
        self._max_bytes = max_bytes
        super().__init__(  # type: ignore[no-untyped-call]
            str(database.parent),
            timeout=0,
            eviction_policy="none",
            statistics=0,
            cull_limit=0,
            sqlite_auto_vacuum=0,
            sqlite_cache_size=512,
            # Reading a memory-mapped file that was truncated raises SIGBUS.
            sqlite_mmap_size=0,
        )
        if not self._fetch_rows("SELECT 1 FROM sqlite_master WHERE name = 'Vectors'"):
            with self._con as db:
                db.executescript(_SCHEMA_ADDITIONS)
        self._fetch_rows(_SAMPLES_SCHEMA)

    @property
    def _con(self) -> sqlite3.Connection:
        """Overrides diskcache's connection."""
        return self._connections.get()

    def close(self) -> None:
        self._connections.close()

    def begin_transaction(self) -> sqlite3.Connection:
        """Take the write lock. Use the result in a `with` block, which commits or rolls back."""
        db = self._connections.get()
        db.execute("BEGIN IMMEDIATE")
        return db

    def read_response(self, key: str) -> bytes | None:
        """Return b"" for a row whose value is not raw bytes."""
        query = "SELECT mode, value FROM Cache WHERE key = ? AND raw = 1 AND expire_time > ?"
        rows = self._connections.get().execute(query, (key, time.time())).fetchall()
        if not rows:
            return None
        mode, value = rows[0]
        return value if mode == MODE_RAW and type(value) is bytes else b""

    def read_vectors(self, keys: Sequence[str]) -> dict[str, bytes]:
        query = f"""SELECT key, value FROM Vectors WHERE key IN ({build_placeholders(keys)})
                    AND +expire_time > ? AND typeof(value) = 'blob'"""
        return dict(self._fetch_rows(query, (*keys, time.time())))

    def write_entries(
        self,
        db: sqlite3.Connection,
        table: str,
        values: Mapping[str, bytes],
        labels: EntryLabels,
        ttl: float,
    ) -> list[str]:
        """Insert `values` in the transaction `db`. Return the keys of the evicted responses."""
        for key in values:
            # Eviction follows rowid order, so a replaced entry needs a new row.
            db.execute(f"DELETE FROM {table} WHERE key = ? AND raw = 1", (key,))
        # Evicting first lets the new rows reuse the freed pages, so the commit writes fewer.
        evicted_keys = self._evict_entries(db, table, values)
        now = time.time()
        for key, value in values.items():
            db.execute(_INSERT_BY_TABLE[table], (key, now, now + ttl, *labels, len(value), value))
        return evicted_keys

    def delete_responses(self, keys: Sequence[str]) -> None:
        self._fetch_rows(f"DELETE FROM Cache WHERE key IN ({build_placeholders(keys)})", keys)

    def find_response_keys(self, response_hash: str) -> list[str]:
        query = "SELECT key FROM Cache WHERE response = ?"
        return [key for (key,) in self._fetch_rows(query, (response_hash,))]

    def add_invalidated_response(self, response_hash: str) -> int:
        """Return the number of invalidated responses, including this one."""
        self._fetch_rows("INSERT OR IGNORE INTO Forgotten VALUES (?)", (response_hash,))
        return int(self._fetch_rows("SELECT count(*) FROM Forgotten")[0][0])

    def is_invalidated(self, response_hash: str) -> bool:
        query = "SELECT 1 FROM Forgotten WHERE response = ?"
        return bool(self._fetch_rows(query, (response_hash,)))

    def clear_invalidated_responses(self) -> None:
        self._fetch_rows("DELETE FROM Forgotten")

    def write_metadata(self, name: str, value: bytes, ttl: float) -> None:
        with self.begin_transaction() as db:
            row = (name, time.time() + ttl, value)
            rowid = db.execute("INSERT OR REPLACE INTO Notes VALUES (NULL, ?, ?, ?)", row).lastrowid
            db.execute("DELETE FROM Notes WHERE rowid <= ? - ?", (rowid, MAX_METADATA_ITEMS))

    def read_metadata(self, name: str) -> bytes | None:
        query = "SELECT CAST(value AS BLOB) FROM Notes WHERE name = ? AND deadline > ?"
        rows = self._fetch_rows(query, (name, time.time()))
        return bytes(rows[0][0]) if rows else None

    def take_sample_index(self, name: str, count: int) -> int:
        with self.begin_transaction() as db:
            queue = self._read_sample_queue(name)
            if len(queue) != count:
                queue = bytes(range(count))
            row = (name, queue[1:] + queue[:1])
            rowid = db.execute("INSERT OR REPLACE INTO Samples VALUES (NULL, ?, ?)", row).lastrowid
            db.execute("DELETE FROM Samples WHERE rowid <= ? - ?", (rowid, MAX_METADATA_ITEMS))
        return queue[0]

    def restore_sample_index(self, name: str, index: int) -> None:
        with self.begin_transaction() as db:
            before, found, after = self._read_sample_queue(name).partition(bytes([index]))
            row = (found + before + after, name)
            db.execute("UPDATE Samples SET queue = ? WHERE name = ?", row)

    def _read_sample_queue(self, name: str) -> bytes:
        rows = self._fetch_rows("SELECT CAST(queue AS BLOB) FROM Samples WHERE name = ?", (name,))
        return bytes(rows[0][0]) if rows else b""

    def delete_expired_rows(self, table: str, limit: int) -> None:
        # SELECT first, because a DELETE takes the write lock even if it matches no row.
        query = f"SELECT rowid FROM {table} WHERE expire_time < ? LIMIT ?"
        if rows := self._fetch_rows(query, (time.time(), limit)):
            self.delete_rows(table, [rowid for (rowid,) in rows])

    def find_matching_rows(
        self, table: str, service: str | None, model: str | None, tenant: str | None
    ) -> dict[int, bool]:
        """Map the rowid of each match to whether it is unexpired."""
        parameters = {"service": service, "model": model, "tenant": tenant, "now": time.time()}
        query = f"SELECT rowid, expire_time > :now FROM {table} WHERE {_PURGE_CONDITION}"
        return dict(self._fetch_rows(query, parameters))

    def delete_rows(self, table: str, rowids: Sequence[int]) -> None:
        query = f"DELETE FROM {table} WHERE rowid IN ({build_placeholders(rowids)})"
        self._fetch_rows(query, rowids)

    def count_live_responses(self) -> int:
        query = """SELECT (SELECT value FROM Settings WHERE key = 'count')
                        - (SELECT count(*) FROM Cache WHERE expire_time < ?)"""
        return int(self._fetch_rows(query, (time.time(),))[0][0])

    def _fetch_rows(self, query: str, parameters: Sequence[Any] | dict[str, Any] = ()) -> list[Any]:
        return self._connections.get().execute(query, parameters).fetchall()

    def _evict_entries(
        self, db: sqlite3.Connection, table: str, values: Mapping[str, bytes]
    ) -> list[str]:
        """Evict until `values` fits in `table`. Return the keys of the evicted responses."""
        response_count, total_bytes = db.execute(_SELECT_USAGE).fetchall()[0]
        if table == RESPONSES_TABLE:
            response_count += len(values)
        total_bytes += sum(map(len, values.values()))
        excess_count, excess_bytes = response_count - self._max_count, total_bytes - self._max_bytes
        if excess_count <= 0 and excess_bytes <= 0:
            return []
        return evict_entries(self._eviction_index, table, values, excess_count, excess_bytes)
