"""Copies the admin API's rules and the names from Redis to the ledger's storage."""

from collections.abc import Collection
from itertools import islice

from payonce.budget.postgres_rules import PostgresRuleBackup
from payonce.budget.redis_rules import RedisRuleStore
from payonce.budget.store import RuleSnapshot
from payonce.tenants.erasures import build_tombstones, find_erased_digests
from payonce.tenants.names import StoredName
from payonce.tenants.postgres_store import PostgresNameStore
from payonce.tenants.redis_store import RedisNameStore
from payonce.tenants.sqlite_store import SqliteNameStore
from payonce.utils.concurrency import run_sync

_RESTORE_BATCH_SIZE = 1000


class RuleBackup:
    """Syncs with PostgreSQL. `RedisRuleStore` keeps the copy in `PAYONCE_DIR` itself."""

    def __init__(self, rules: RedisRuleStore, backup: PostgresRuleBackup) -> None:
        self._rules = rules
        self._backup = backup
        self._stored: RuleSnapshot | None = None
        self._written_revision = -1
        rules.has_unread_backup = True

    def sync_rules(self) -> None:
        if self._stored is None:
            self._stored = self._backup.read_snapshot()
        if self._stored is not None:
            self._rules.adopt_snapshot(self._stored)
        self._rules.has_unread_backup = False
        current = self._rules.snapshot
        if current is not None and current.revision > self._written_revision:
            self._backup.write_snapshot(current)
            self._written_revision = current.revision


class NameBackup:
    def __init__(self, names: RedisNameStore, backup: SqliteNameStore | PostgresNameStore) -> None:
        self.is_local = isinstance(backup, SqliteNameStore)
        self._names = names
        self._backup = backup
        self._is_initialized = False
        self._awaiting_deletion: set[str] = set()

    def queue_deletion(self, digests: Collection[str]) -> None:
        self._awaiting_deletion.update(digests)

    def delete_erased_names(self) -> None:
        """The tombstones are saved too, because Redis may lose them before a rebuild."""
        if digests := self._awaiting_deletion.copy():
            run_sync(self._backup.delete(digests))
            run_sync(self._backup.add(build_tombstones(digests)))
            self._awaiting_deletion -= digests

    def save_names(self) -> None:
        """Copy the names that this worker has added. An empty backup gets all names first."""
        if not self._is_initialized:
            if run_sync(self._backup.is_empty()) and (names := run_sync(self._names.get_all())):
                run_sync(self._backup.add(names))
            self._is_initialized = True
        unsaved = self._names.awaiting_backup
        if batch := unsaved.copy():
            run_sync(self._backup.add(batch))
        for digest, name in batch.items():
            if unsaved.get(digest) is name:
                del unsaved[digest]

    def read_names(self) -> dict[str, StoredName]:
        return run_sync(self._backup.get_all())


def restore_names(store: RedisNameStore, backup: dict[str, StoredName]) -> int:
    """Add the names that `store` lacks and that were never erased, and return their count."""
    stored = run_sync(store.get_all())
    excluded = find_erased_digests(backup).union(find_erased_digests(stored), stored)
    missing = {digest: name for digest, name in backup.items() if digest not in excluded}
    items = iter(missing.items())
    while batch := dict(islice(items, _RESTORE_BATCH_SIZE)):
        run_sync(store.add(batch))
    return len(missing)
