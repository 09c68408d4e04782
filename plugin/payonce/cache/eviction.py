"""The eviction policy of the disk store, which `payonce advise` also runs in its simulation.

`evict_entries` in lua/index.lua is the same policy for Redis.
"""

from collections.abc import Collection
from typing import Any, Protocol
from zlib import crc32

from msgspec import Struct

RESPONSES_TABLE = "Cache"
VECTORS_TABLE = "Vectors"
ENTRY_TABLES = (RESPONSES_TABLE, VECTORS_TABLE)


class EvictionCandidate(Struct, gc=False):
    """A tuple of these fields sorts in eviction order: expired rows first, then the oldest."""

    is_live: bool
    stored_at: float
    table: str
    # Increases with each insert into `table`.
    rowid: int
    key: Any
    size: int
    max_rowid: int


class EvictionIndex(Protocol):
    def find_victim(self, tables: tuple[str, ...], min_rowid: int) -> EvictionCandidate | None:
        """Return an expired row of `tables`, or else the oldest with at least `min_rowid`."""

    def delete_victim(self, victim: EvictionCandidate) -> None: ...

    def record_eviction(self, key: Any, max_rowid: int) -> None: ...

    def was_evicted_since(self, key: Any, rowid: int) -> bool:
        """Whether `key` was last recorded with a `max_rowid` of at least `rowid`."""


def evict_entries(
    index: EvictionIndex,
    table: str,
    keys: Collection[Any],
    excess_count: float,
    excess_bytes: float,
) -> list[Any]:
    """Free `excess_count` responses and `excess_bytes`, before `keys` are inserted into `table`.

    Returns the keys of the evicted responses.
    """
    evicted_keys = []
    is_cyclic = None
    while excess_count > 0 or excess_bytes > 0:
        victim = index.find_victim((RESPONSES_TABLE,) if excess_count > 0 else ENTRY_TABLES, 0)
        if victim is None:
            break
        if victim.is_live and victim.table == table:
            if is_cyclic is None:
                # Whether a key was evicted while the newer half of the table was inserted.
                middle_rowid = (victim.rowid + victim.max_rowid) // 2
                is_cyclic = any(index.was_evicted_since(key, middle_rowid) for key in keys)
            if is_cyclic:
                # `excess_bytes` differs for each victim, and keeps the selection deterministic.
                random_value = crc32(b"%d %d" % (victim.max_rowid, max(excess_bytes, 0)))
                offset = random_value % (victim.max_rowid - victim.rowid + 1)
                victim = index.find_victim((table,), victim.rowid + offset) or victim
            index.record_eviction(victim.key, victim.max_rowid)
        index.delete_victim(victim)
        excess_bytes -= victim.size
        if victim.table == RESPONSES_TABLE:
            excess_count -= 1
            evicted_keys.append(victim.key)
    return evicted_keys
