"""Makes a crashed worker's reservations pending, and writes their ledger records."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from payonce.budget.records import build_settlement_update, scan_pending
from payonce.budget.store import BudgetStore, HeartbeatStore, Reservation
from payonce.ledger.reader import LedgerError
from payonce.ledger.records import WORKER_DIED, AttemptRecord
from payonce.ledger.writer import FileLedger
from payonce.utils.concurrency import run_sync
from payonce.utils.files import get_inode, open_private_file, try_lock

# Seconds between heartbeats, and between calls of `recover_reservations`.
RECOVERY_INTERVAL = 2
# A longer gap in a worker's own heartbeats means a store outage or a clock jump, which expires
# every heartbeat. Other workers then have the grace period to renew theirs.
_MAX_HEARTBEAT_GAP = 10
_RECONNECT_GRACE_PERIOD = 5
# Applies to a reservation whose owner has neither a lock file nor a heartbeat.
_MAX_RESERVATION_AGE = 3600
# A dead worker's last store write may still be in transit, so its lock file stays this long.
_MIN_LOCK_FILE_AGE = 60
# Seconds by which the ledger search starts before the oldest reservation.
_LEDGER_SEARCH_MARGIN = 60
# Seconds between searches of a shared ledger for the records of recovered attempts.
_LEDGER_SEARCH_INTERVAL = 15


class CrashRecovery:
    """Detects dead workers: by a lock file in the same directory, else by an expired heartbeat."""

    def __init__(self, directory: Path, worker_id: str) -> None:
        self._directory = directory / "run" / "workers"
        self._worker_id = worker_id
        self._lock_fd: int | None = None
        # Recovered attempts that this worker has written to the ledger but not yet settled.
        self._recorded_ids: set[str] = set()
        self._live_workers: set[str] = set()
        self._expired_workers: set[str] = set()
        # Seconds on the store's clock.
        self._last_heartbeat = self._connected_since = 0.0

    def acquire_worker_lock(self) -> None:
        path = self._directory / self._worker_id
        if self._lock_fd is None or get_inode(path) != os.fstat(self._lock_fd).st_ino:
            self.close()
            # Lock before renaming: other workers treat an unlocked file as a dead worker.
            temporary_path = path.with_name(f".{self._worker_id}")
            lock_fd = open_private_file(temporary_path)
            try:
                fcntl.flock(lock_fd, fcntl.LOCK_EX)
                temporary_path.replace(path)
            except OSError:
                os.close(lock_fd)
                raise
            self._lock_fd = lock_fd

    def send_heartbeat(self, store: BudgetStore) -> None:
        if not isinstance(store, HeartbeatStore):
            return
        # Stays empty if the store fails, so that recovery never acts on an outdated snapshot.
        self._expired_workers = set()
        now, heartbeats = run_sync(store.send_heartbeat(self._worker_id))
        if not 0 <= now - self._last_heartbeat <= _MAX_HEARTBEAT_GAP:
            self._connected_since = now
        self._last_heartbeat = now
        if now - self._connected_since >= _RECONNECT_GRACE_PERIOD:
            self._expired_workers = {name for name, each in heartbeats.items() if each.is_expired}
        self._live_workers = heartbeats.keys() - self._expired_workers

    def recover_reservations(self, store: BudgetStore, ledger: FileLedger) -> int:
        """Return the number of dead workers' attempts that had no ledger record."""
        interrupted_count = 0
        lock_paths = {path.name: path for path in self._directory.glob("[!.]*")}
        for worker_id, path in lock_paths.items():
            with suppress(FileNotFoundError), path.open("rb") as file:
                # Acquiring the lock proves that the worker is dead, and excludes other recoveries.
                if worker_id != self._worker_id and try_lock(file.fileno()):
                    reservations = run_sync(store.list_reservations())
                    orphans = [each for each in reservations if each.owner == worker_id]
                    interrupted_count += self._settle_orphans(orphans, store, ledger)
                    if time.time() - path.stat().st_mtime > _MIN_LOCK_FILE_AGE:
                        _settle_recorded_attempts(store, ledger, worker_id)
                        path.unlink()
        for reservation in run_sync(store.list_reservations()):
            owner = reservation.owner
            is_remote = owner not in lock_paths and owner != self._worker_id
            age = time.time() - reservation.created_at
            is_abandoned = owner not in self._live_workers and age > _MAX_RESERVATION_AGE
            if is_remote and (owner in self._expired_workers or is_abandoned):
                interrupted_count += self._settle_orphans([reservation], store, ledger)
        if ledger.is_shared and self._acquire_search_lease(store):
            _settle_recorded_attempts(store, ledger)
        return interrupted_count

    def close(self) -> None:
        if self._lock_fd is not None:
            os.close(self._lock_fd)
            self._lock_fd = None

    def _acquire_search_lease(self, store: BudgetStore) -> bool:
        """Return True for one of the workers that send heartbeats, once in each interval."""
        interval_index = int(self._last_heartbeat // _LEDGER_SEARCH_INTERVAL)
        if not interval_index:
            return False
        ttl = 2 * _LEDGER_SEARCH_INTERVAL
        previous_index = run_sync(store.set_marker("recovery", interval_index, ttl, replace=True))
        return previous_index != interval_index

    def _settle_orphans(
        self, orphans: list[Reservation], store: BudgetStore, ledger: FileLedger
    ) -> int:
        """The ledger write precedes settlement, so the ledger may have an orphan's outcome."""
        if not orphans:
            return 0
        start_time = min(orphan.created_at for orphan in orphans) - _LEDGER_SEARCH_MARGIN
        attempt_ids = {orphan.attempt_id for orphan in orphans}
        ledger_records = ledger.find_attempts(orphans[0].owner, attempt_ids, start_time)
        records_by_id = {}
        try:
            for ledger_record in ledger_records:
                records_by_id[ledger_record.attempt_id] = ledger_record
        except LedgerError:
            # With heartbeats, `_settle_recorded_attempts` corrects the estimate after the outage.
            if not isinstance(store, HeartbeatStore):
                raise
        for orphan in orphans:
            record = records_by_id.get(orphan.attempt_id)
            if record is None:
                record = msgspec.structs.replace(
                    msgspec.json.decode(orphan.record_json, type=AttemptRecord),
                    error_class=WORKER_DIED,
                    cache_state="unknown",
                )
                if orphan.attempt_id not in self._recorded_ids:
                    self._recorded_ids.add(orphan.attempt_id)
                    ledger.write(record)
            update = build_settlement_update(record)
            if record.error_class == WORKER_DIED:
                reservation = msgspec.structs.replace(update.reservation, owner=orphan.owner)
                update = update._replace(reservation=reservation)
            run_sync(store.settle(update, only_from=("held",)))
            self._recorded_ids.discard(orphan.attempt_id)
        return len(orphans) - len(records_by_id)


def _settle_recorded_attempts(store: BudgetStore, ledger: FileLedger, worker_id: str = "*") -> None:
    """Correct attempts that were made pending without access to their owner's record."""
    if not isinstance(store, HeartbeatStore):
        return
    # Only crash recovery sets the owner of a pending attempt.
    attempt_ids = {each.attempt_id for each, _, _ in scan_pending(store) if each.owner}
    if not attempt_ids:
        return
    # The ledger logs its own outage, and the next search retries.
    with suppress(LedgerError):
        for record in ledger.find_attempts(worker_id, attempt_ids, 0):
            if record.error_class != WORKER_DIED:
                run_sync(store.settle(build_settlement_update(record), only_from=("pending",)))
