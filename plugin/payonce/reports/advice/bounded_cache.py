"""The rows of a simulated cache, to which the real eviction policy applies."""

import heapq
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from payonce.cache.eviction import ENTRY_TABLES, RESPONSES_TABLE, EvictionCandidate, evict_entries
from payonce.reports.advice.traffic import UNBOUNDED


class CacheCapacity(NamedTuple):
    responses: float = UNBOUNDED
    bytes: float = UNBOUNDED


class _SimulatedTable:
    def __init__(self) -> None:
        # The key, store time and size of each row, by rowid.
        self.rows: dict[int, tuple[Hashable, float, int]] = {}
        self.rowids: dict[Hashable, int] = {}
        # No row has a lower rowid.
        self.min_rowid = 1
        self.max_rowid = 0


class BoundedCache:
    """An `EvictionIndex` in memory. It deletes from `entries` each key that it evicts."""

    def __init__(self, capacity: CacheCapacity, entries: dict[Hashable, Any]) -> None:
        self._max_responses, self._max_bytes = capacity
        self._entries = entries
        self._tables = {name: _SimulatedTable() for name in ENTRY_TABLES}
        # A heap of the expiry time, table and rowid of each row, which may be deleted already.
        self._deadlines: list[tuple[float, str, int]] = []
        self._eviction_rowids: dict[Hashable, int] = {}
        self._total_bytes = 0

    def insert_rows(
        self, name: str, keys: Sequence[Hashable], size: int, now: float, ttl: float
    ) -> None:
        """Call before adding `keys` to `entries`. `size` is that of each row."""
        table, deadlines = self._tables[name], self._deadlines
        # As the store's maintenance does.
        while deadlines and deadlines[0][0] < now:
            _, expired_name, rowid = heapq.heappop(deadlines)
            self._delete_row(self._tables[expired_name], rowid)
        for key in keys:
            if key in table.rowids:
                self._delete_row(table, table.rowids[key])
        self._total_bytes += size * len(keys)
        excess_count = len(table.rows) + 1 - self._max_responses if name == RESPONSES_TABLE else 0
        if excess_count > 0 or self._total_bytes > self._max_bytes:
            evict_entries(self, name, keys, excess_count, self._total_bytes - self._max_bytes)
        for key in keys:
            table.rowids[key] = table.max_rowid = rowid = table.max_rowid + 1
            table.rows[rowid] = (key, now, size)
            heapq.heappush(deadlines, (now + ttl, name, rowid))

    def find_victim(self, tables: tuple[str, ...], min_rowid: int) -> EvictionCandidate | None:
        victim = None
        for name in tables:
            table = self._tables[name]
            rowid = min_rowid or table.min_rowid
            while rowid not in table.rows and rowid <= table.max_rowid:
                rowid += 1
            if not min_rowid:
                table.min_rowid = rowid
            if rowid in table.rows:
                key, stored_at, size = table.rows[rowid]
                if victim is None or stored_at < victim.stored_at:
                    victim = EvictionCandidate(
                        True, stored_at, name, rowid, key, size, table.max_rowid
                    )
        return victim

    def delete_victim(self, victim: EvictionCandidate) -> None:
        self._delete_row(self._tables[victim.table], victim.rowid)

    def record_eviction(self, key: Hashable, max_rowid: int) -> None:
        self._eviction_rowids[key] = max_rowid

    def was_evicted_since(self, key: Hashable, rowid: int) -> bool:
        return self._eviction_rowids.get(key, -1) >= rowid

    def _delete_row(self, table: _SimulatedTable, rowid: int) -> None:
        if row := table.rows.pop(rowid, None):
            key, _, size = row
            del table.rowids[key], self._entries[key]
            self._total_bytes -= size
