"""A worker's recent budget writes, for replay after a failover drops them.

Each write has a sequence number: the server's change count after it. The server stores the last
one of each writer as its checkpoint. Replication preserves order, so a new primary has exactly the
writes up to its checkpoint.
"""

from collections import OrderedDict, deque
from typing import NamedTuple

from payonce.backends.redis_scripts import LuaScript

RETENTION_MS = 300_000
MAX_JOURNAL_BYTES = 32 << 20
# The Python objects around an entry's arguments.
_ENTRY_OVERHEAD_BYTES = 500


class WritePosition(NamedTuple):
    """The version of the budget state. It decreases only if the server has lost writes."""

    epoch: int = 0
    changes: int = 0


class JournaledWrite(NamedTuple):
    """An idempotent command. `attempt_id` is empty for a batch of settlements."""

    script: LuaScript
    args: tuple[bytes, ...]
    attempt_id: str = ""
    is_reservation: bool = False


class _JournalEntry(NamedTuple):
    sequence: int
    clock_ms: int
    size_bytes: int
    write: JournaledWrite


class WriteJournal:
    """Not thread-safe: only the connection's thread changes it, in the order of the replies."""

    def __init__(self, position: WritePosition) -> None:
        self.position = position
        # The budget state's clock in the last reply.
        self.clock_ms = 0
        self.replay_queue: deque[JournaledWrite] = deque()
        # A reservation is keyed by its attempt id, any other write by its sequence number.
        self._entries: OrderedDict[str | int, _JournalEntry] = OrderedDict()
        self._size_bytes = 0
        self._evicted_sequence = 0

    def update_position(self, position: WritePosition, clock_ms: int) -> None:
        if position.epoch > self.position.epoch:
            # The totals were lost or rebuilt, so the ledger supersedes these writes.
            self._entries.clear()
            self.replay_queue.clear()
            self._size_bytes = self._evicted_sequence = 0
        self.position = max(self.position, position)
        self.clock_ms = clock_ms
        self._evict_entries()

    def append_write(self, write: JournaledWrite, sequence: int) -> None:
        """A settlement or withdrawal replaces its attempt's reservation, which is far larger."""
        if reservation := self._entries.pop(write.attempt_id, None):
            self._size_bytes -= reservation.size_bytes
        size_bytes = _ENTRY_OVERHEAD_BYTES + sum(map(len, write.args))
        key = write.attempt_id if write.is_reservation else sequence
        self._entries[key] = _JournalEntry(sequence, self.clock_ms, size_bytes, write)
        self._size_bytes += size_bytes

    def get_sequence_range(self) -> tuple[int, int]:
        """The lowest checkpoint that a replay can start from, and the last write's sequence."""
        if not self._entries:
            return 0, 0
        return self._evicted_sequence, next(reversed(self._entries.values())).sequence

    def rewind_to(self, checkpoint: int) -> None:
        """Moves the writes after `checkpoint` to the front of `replay_queue`."""
        while self.get_sequence_range()[1] > checkpoint:
            _, entry = self._entries.popitem()
            self._size_bytes -= entry.size_bytes
            self.replay_queue.appendleft(entry.write)

    def _evict_entries(self) -> None:
        while self._entries:
            oldest = next(iter(self._entries.values()))
            is_expired = self.clock_ms - oldest.clock_ms > RETENTION_MS
            if not is_expired and self._size_bytes <= MAX_JOURNAL_BYTES:
                return
            self._entries.popitem(last=False)
            self._size_bytes -= oldest.size_bytes
            self._evicted_sequence = oldest.sequence
