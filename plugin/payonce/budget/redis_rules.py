"""Stores the admin API's budget rules in Redis.

Each machine has a backup file, for starting during a Redis outage and for restoring lost rules.
"""

import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from payonce.backends.redis_client import RedisPipelineClient
from payonce.backends.redis_scripts import load_script
from payonce.budget.store import RuleSnapshot
from payonce.utils.concurrency import run_in_thread
from payonce.utils.errors import StoreError
from payonce.utils.files import SharedJsonFile

_READ_RULES = load_script("budget/rules/read")
_WRITE_RULES = load_script("backends/now", "budget/rules/write")
_REVISION_FIELD = "revision"
_NO_RULES = RuleSnapshot(0, {})


def open_rule_backup_file(path: Path) -> SharedJsonFile[dict[str, RuleSnapshot]]:
    """Keyed by server, so that only a rebuild restores one server's rules to another."""
    return SharedJsonFile(path, dict[str, RuleSnapshot], dict)


class RedisRuleStore:
    """`can_be_set` is False in a service that has no write token."""

    def __init__(
        self, client: RedisPipelineClient, backup_path: Path, server: str, *, can_be_set: bool
    ) -> None:
        # The newest from Redis or a backup. None until one of them has been read.
        self.snapshot: RuleSnapshot | None = None
        # True while a backup in PostgreSQL may have rules that Redis has lost.
        self.has_unread_backup = False
        self._client = client
        self._keys = client.build_keys("rules")
        self._server = server
        self._backup_file = open_rule_backup_file(backup_path)
        self._can_be_set = can_be_set
        self._snapshot_lock = threading.Lock()
        with suppress(OSError):
            self.snapshot = self._backup_file.read().get(server)
        self._saved_snapshot = self.snapshot

    def get_last_known(self) -> Mapping[str, str] | None:
        if self.snapshot is not None:
            return self.snapshot.rules
        return None if self._can_be_set else _NO_RULES.rules

    def adopt_snapshot(self, snapshot: RuleSnapshot) -> RuleSnapshot:
        """Keep and return the newer snapshot. `get_all` then restores it to Redis."""
        with self._snapshot_lock:
            if self.snapshot is None or snapshot.revision > self.snapshot.revision:
                self.snapshot = snapshot
            return self.snapshot

    async def get_all(self) -> Mapping[str, str]:
        return (await self._sync_snapshot()).rules

    async def put(self, key: str, rule: str | None) -> None:
        # Restore lost rules first: this write's newer revision would supersede the backup.
        snapshot = await self._sync_snapshot()
        if self.has_unread_backup and not snapshot.revision:
            raise StoreError(
                "ledger_unreachable",
                "Redis has no rules and their backup in PostgreSQL cannot be read; "
                "a change now would overwrite that backup",
            )
        await self._write_rules({key: rule or ""}, restored_revision=0)

    async def _sync_snapshot(self) -> RuleSnapshot:
        snapshot = self.snapshot or _NO_RULES
        revision, fields = await self._client.run_script(_READ_RULES, self._keys, snapshot.revision)
        if revision < snapshot.revision:
            await self._write_rules(snapshot.rules, restored_revision=snapshot.revision)
        elif revision > snapshot.revision:
            texts = [field.decode() for field in fields]
            rules = dict(zip(texts[::2], texts[1::2], strict=True))
            del rules[_REVISION_FIELD]
            snapshot = RuleSnapshot(revision, rules)
        snapshot = self.adopt_snapshot(snapshot)
        if snapshot is not self._saved_snapshot:
            self._saved_snapshot = snapshot
            # `PAYONCE_DIR` may be read-only.
            with suppress(OSError):
                await run_in_thread(
                    self._backup_file.update,
                    lambda snapshots: self._merge_snapshot(snapshots, snapshot),
                )
        return snapshot

    def _merge_snapshot(
        self, snapshots: dict[str, RuleSnapshot], snapshot: RuleSnapshot
    ) -> dict[str, RuleSnapshot]:
        if snapshots.get(self._server, snapshot).revision > snapshot.revision:
            return snapshots
        if not snapshot.revision:
            # Connecting to an empty server must not discard another server's rules.
            return snapshots | {self._server: snapshot}
        return {self._server: snapshot}

    async def _write_rules(self, rules: Mapping[str, str], *, restored_revision: int) -> None:
        await self._client.run_script(
            _WRITE_RULES, self._keys, restored_revision, msgspec.json.encode(rules)
        )
