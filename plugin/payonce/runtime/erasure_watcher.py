"""Deletes a worker's copies of the names that `payonce erase` has erased."""

import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from payonce.tenants.names import NameStore
from payonce.utils.concurrency import run_sync

if TYPE_CHECKING:
    from payonce.runtime.durability.backup import NameBackup

ERASURE_POLL_INTERVAL = 1


class ErasureWatcher:
    """`on_erased` receives the digests that were erased after this worker started."""

    def __init__(
        self,
        name_store: NameStore,
        on_erased: Callable[[Collection[str]], None],
        backup: "NameBackup | None",
    ) -> None:
        self._name_store = name_store
        self._on_erased = on_erased
        self._backup = backup
        self._start_time = time.time()
        # The time of the latest tombstone that was applied. It is the same in every worker.
        self.latest_time: float | None = None

    def apply_tombstones(self) -> None:
        times = run_sync(self._name_store.read_tombstones(self.latest_time or 0))
        earliest_time = self._start_time if self.latest_time is None else 0
        if erased := [digest for digest, added in times.items() if added >= earliest_time]:
            self._on_erased(erased)
            # This worker may have flushed a buffered name after the command deleted it.
            run_sync(self._name_store.delete(erased))
        if self._backup is not None:
            # A machine that was down has missed the earlier erasures.
            self._backup.queue_deletion(times if self._backup.is_local else erased)
        self.latest_time = max(times.values(), default=self.latest_time or 0)
