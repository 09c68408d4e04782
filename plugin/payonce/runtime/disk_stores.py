"""The stores for one machine: files under `PAYONCE_DIR`, shared by its workers."""

import fcntl
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from payonce.backends.service_state import ServiceState, get_supervisor_id
from payonce.backends.sqlite import fork_guard
from payonce.budget.rule_file import FileRuleStore
from payonce.budget.sqlite.store import SqliteBudgetStore
from payonce.cache.disk_store import DiskCache
from payonce.config.settings import Settings
from payonce.tenants.sqlite_store import SqliteNameStore
from payonce.utils.concurrency import run_in_thread
from payonce.utils.errors import StoreError
from payonce.utils.files import SharedJsonFile, open_private_file, try_lock


class _StoredServiceState(ServiceState):
    supervisor: str = ""


class DiskServiceStore:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file = SharedJsonFile(
            directory / "service.json", _StoredServiceState, _StoredServiceState
        )
        self._lock_descriptor: int | None = None

    async def join(self) -> None:
        try:
            await run_in_thread(self._join_service)
        except OSError as error:
            self.close()
            raise StoreError("service_state", error) from error

    async def update(self, config: Mapping[str, int], counts: Mapping[str, int]) -> ServiceState:
        def apply_update(state: _StoredServiceState) -> _StoredServiceState:
            state.config.update(config)
            for name, count in counts.items():
                state.counts[name] = state.counts.get(name, 0) + count
            return state

        try:
            return (
                await run_in_thread(self._file.update, apply_update)
                if config or counts
                else self._file.read()
            )
        except OSError as error:
            raise StoreError("service_state", error) from error

    async def agree_on_secret(self, local_secret: bytes, *, is_private: bool = False) -> bytes:
        return local_secret

    def close(self) -> None:
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def _join_service(self) -> None:
        """Each worker holds a shared lock, so only the first can acquire it exclusively."""
        self._lock_descriptor = open_private_file(self._directory / "workers.lock")
        if try_lock(self._lock_descriptor):
            supervisor_id = get_supervisor_id()
            self._file.update(
                lambda old: (
                    old
                    if supervisor_id and old.supervisor == supervisor_id
                    else _StoredServiceState(supervisor=supervisor_id)
                )
            )
        fcntl.flock(self._lock_descriptor, fcntl.LOCK_SH)


RULES_FILE = "budget-rules.json"
NAMES_FILE = "names.db"


class DiskStoreSet:
    def __init__(self, settings: Settings) -> None:
        self.cache = DiskCache(settings)
        self.budget = SqliteBudgetStore(settings.dir)
        self.rules = FileRuleStore(settings.dir / RULES_FILE)
        self.names = SqliteNameStore(settings.dir / NAMES_FILE)
        self.service = DiskServiceStore(settings.dir / "run")

    def run_maintenance(self) -> None:
        with fork_guard.lock, ExitStack() as stack:
            stack.callback(self.cache.run_maintenance)
            self.budget.run_maintenance()

    def close(self) -> None:
        self.cache.close()
        self.budget.close()
        self.service.close()

    # Closing is safe in a forked child: the parent keeps its locks, and SQLite does not checkpoint
    # a database that another process has open.
    reset_after_fork = close
