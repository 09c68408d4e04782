"""Constructs and schedules a worker's backups, shared outbox and ledger marker."""

import threading
from collections.abc import Callable

from payonce.backends.redis_scripts import get_names_backup_path
from payonce.budget.postgres_rules import PostgresRuleBackup
from payonce.config.settings import Settings
from payonce.ledger.postgres.metadata import get_store_id
from payonce.ledger.sources import get_ledger_database
from payonce.ledger.writer import ErrorCallback, FileLedger
from payonce.runtime.durability.backup import NameBackup, RuleBackup
from payonce.runtime.durability.markers import MARKER_INTERVAL, MarkerPublisher
from payonce.runtime.maintenance import PeriodicTask, run_task
from payonce.runtime.redis_stores import RedisStoreSet
from payonce.runtime.stores import StoreSet
from payonce.tenants.postgres_store import PostgresNameStore
from payonce.tenants.sqlite_store import SqliteNameStore

_BACKUP_INTERVAL = 1
_START_TIMEOUT = 6
_STOP_TIMEOUT = 3


class DurabilityTasks:
    """`periodic_tasks` use only Redis, and run on the worker's maintenance thread.

    The rest has its own thread, so that a PostgreSQL timeout never delays a heartbeat.
    """

    def __init__(
        self,
        settings: Settings,
        store: StoreSet,
        ledger: FileLedger,
        on_error: ErrorCallback,
        *,
        is_server: bool,
    ) -> None:
        assert isinstance(store, RedisStoreSet)
        self.store = store
        self.periodic_tasks: list[PeriodicTask] = []
        self.postgres_rules: PostgresRuleBackup | None = None
        self.sync_rules: Callable[[], None] = lambda: None
        self.drain_records: Callable[[], None] = lambda: None
        self._on_error = on_error
        database = get_ledger_database(settings)
        if database is None:
            self.names = NameBackup(store.names, SqliteNameStore(get_names_backup_path(settings)))
        else:
            # These import psycopg, which is an optional dependency.
            from payonce.ledger.postgres.writer import PostgresLedger
            from payonce.runtime.durability.outbox import SharedOutbox

            assert isinstance(ledger, PostgresLedger)
            self.names = NameBackup(store.names, PostgresNameStore(database))
            store_id = get_store_id(settings)
            self.postgres_rules = PostgresRuleBackup(database, store_id, settings.redis_prefix)
            self.sync_rules = RuleBackup(store.rules, self.postgres_rules).sync_rules
            outbox = SharedOutbox(ledger, store.outbox, database, on_error)
            self.drain_records = outbox.drain_records
            self.periodic_tasks.append(PeriodicTask(outbox.push_unsent_records))
        if is_server:
            publisher = MarkerPublisher(ledger, store.ledger_markers, store.budget)
            self.periodic_tasks.append(PeriodicTask(publisher.publish_marker, MARKER_INTERVAL))
        self._has_started = threading.Event()
        self._is_stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._run_backups, name="payonce-backup", daemon=True
        )

    def start_thread(self) -> None:
        """Return once the rules' backup has been read, or has failed."""
        self._thread.start()
        self._has_started.wait(_START_TIMEOUT)

    def stop_thread(self) -> None:
        self._is_stopping.set()
        # The ledger's last send may have failed since the last maintenance tick.
        for task in self.periodic_tasks:
            run_task(task.run, self._on_error)
        self._thread.join(_STOP_TIMEOUT)

    def _run_backups(self) -> None:
        run_task(self.sync_rules, self._on_error)
        self._has_started.set()
        is_last_pass = False
        while not is_last_pass:
            is_last_pass = self._is_stopping.wait(_BACKUP_INTERVAL)
            name_tasks = (self.names.delete_erased_names, self.names.save_names)
            for task in (self.sync_rules, *name_tasks, self.drain_records):
                run_task(task, self._on_error)
