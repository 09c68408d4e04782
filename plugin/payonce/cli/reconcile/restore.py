"""The Redis-only steps of a rebuild: reading the ledger markers and restoring the backups."""

import time
from collections.abc import Sequence
from pathlib import Path

from payonce.backends.redis_scripts import get_local_state_path, get_names_backup_path
from payonce.budget.redis_rules import open_rule_backup_file
from payonce.config.settings import Settings
from payonce.ledger.redis_outbox import LedgerMarker
from payonce.runtime.durability.backup import restore_names
from payonce.runtime.durability.markers import MARKER_INTERVAL
from payonce.runtime.durability.tasks import DurabilityTasks
from payonce.runtime.maintenance import TICK_SECONDS
from payonce.tenants.names import StoredName
from payonce.tenants.sqlite_store import SqliteNameStore
from payonce.utils.concurrency import run_sync


def collect_markers(tasks: DurabilityTasks) -> list[LedgerMarker]:
    """Read the markers, and move the records queued in Redis to PostgreSQL for the rebuild."""
    # Redis may have restarted just now: workers need to reconnect and publish again.
    time.sleep(4 * MARKER_INTERVAL)
    markers = run_sync(tasks.store.ledger_markers.read_markers())
    tasks.drain_records()
    return markers


def restore_backups(
    tasks: DurabilityTasks, settings: Settings, ledger_paths: Sequence[Path]
) -> tuple[int, int]:
    """Return the count of admin API rules in force, and of the names that were restored.

    Each of `ledger_paths` is a PAYONCE_DIR, its ledger directory or a file in that.
    """
    directories = [
        directory
        for path in map(Path.resolve, ledger_paths)
        for directory in (path, *path.parents[:2])
        if (directory / "redis").is_dir()
    ]
    rules = tasks.store.rules
    previous_rules = run_sync(rules.get_all())
    names: dict[str, StoredName] = {}
    for directory in dict.fromkeys([*directories, settings.dir]):
        machine_settings = settings.model_copy(update={"dir": directory})
        for snapshot in (
            open_rule_backup_file(get_local_state_path(machine_settings, "rules")).read().values()
        ):
            rules.adopt_snapshot(snapshot)
        names |= run_sync(SqliteNameStore(get_names_backup_path(machine_settings)).get_all())
    if tasks.postgres_rules is not None:
        rules.adopt_snapshot(tasks.postgres_rules.read_latest_snapshot())
        names |= tasks.names.read_names()
    current_rules = run_sync(rules.get_all())
    restored_name_count = restore_names(tasks.store.names, names)
    if current_rules != previous_rules:
        # Workers must load the rules before the rebuilt totals admit a call.
        time.sleep(3 * TICK_SECONDS)
    return len(current_rules), restored_name_count
