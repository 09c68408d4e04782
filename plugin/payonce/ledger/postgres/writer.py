"""The PostgreSQL writer: records are appended to an outbox file, which a thread sends.

A file is deleted only after the database has committed all of it, and inserts are idempotent. If a
worker is killed, the next one resends its files. A worker locks the file that it writes or sends.
"""

import fcntl
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import count, islice
from pathlib import Path

import msgspec
from psycopg import Connection

from payonce.ledger.postgres.database import (
    LedgerDatabase,
    RecordRejectedError,
    delete_batch_before,
    insert_records,
)
from payonce.ledger.postgres.metadata import SharedMetadata, read_metadata, write_metadata
from payonce.ledger.reader import AnyRecord, LedgerError, LedgerReader
from payonce.ledger.records import AttemptRecord, LedgerRecord, ReconciliationRecord
from payonce.ledger.writer import ErrorCallback, FileLedger
from payonce.utils.files import try_lock

SEND_INTERVAL = 0.25
# Attempts and reconciliations trigger a send immediately, but at most once in this many seconds.
_MIN_SEND_INTERVAL = 0.05
_RETRY_DELAY = 1
_FIRST_CONNECT_TIMEOUT = 6
_BATCH_SIZE = 1000
_CLOSE_TIMEOUT = 5
# Without a completed send pass for this long, the database counts as stalled.
_STALL_TIMEOUT = 1
_MAX_TRACKED_RECORDS = 20_000


class PostgresLedger(FileLedger):
    directory_name = "outbox"
    is_shared = True

    def __init__(
        self,
        database: LedgerDatabase,
        directory: Path,
        worker_id: str,
        clock: Callable[[], float],
        on_error: ErrorCallback,
    ) -> None:
        super().__init__(directory, worker_id, clock, on_error)
        # Called for each tracked record while `is_stalled`. It must not block.
        self.on_stalled_write: Callable[[LedgerRecord], None] = lambda record: None
        # Attempts and reconciliations that only this machine has, each with a sequence number.
        self._unsent: deque[tuple[int, LedgerRecord]] = deque(maxlen=_MAX_TRACKED_RECORDS)
        self._sequence = count()
        self._last_pass_time = time.monotonic()
        self._database = database
        self._consecutive_failures = 0
        self._expired_before: str | None = None
        self._printed_paths: set[Path] = set()
        self._metadata: SharedMetadata | None = None
        self._local_metadata: dict[str, list[int]] = {}
        self._sent_metadata: dict[str, list[int]] = {}
        self._connect_attempted = threading.Event()
        self._send_requested = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="payonce-ledger", daemon=True)
        self._thread.start()

    @property
    def is_stalled(self) -> bool:
        idle_seconds = time.monotonic() - self._last_pass_time
        return self._consecutive_failures > 0 or idle_seconds > _STALL_TIMEOUT

    def get_unsent_records(self) -> list[tuple[int, LedgerRecord]]:
        with self._lock:
            return list(self._unsent)

    def discard_unsent_records(self, last_sequence: int) -> None:
        """Stop tracking records up to `last_sequence`. Their outbox files are unaffected."""
        with self._lock:
            while self._unsent and self._unsent[0][0] <= last_sequence:
                self._unsent.popleft()

    def get_metadata(self) -> SharedMetadata | None:
        """Return None until a connection succeeds. The first call waits for one connect attempt."""
        self._connect_attempted.wait(_FIRST_CONNECT_TIMEOUT)
        self._connect_attempted.set()
        return self._metadata

    def set_metadata(self, name: str, numbers: list[int]) -> None:
        self._local_metadata[name] = numbers

    def close(self) -> None:
        """Flush the outbox. Runs again after each record that is written after closing."""
        with self._lock:
            was_open = not self._closed
            super().close()
        if was_open:
            self._stopping.set()
            self._send_requested.set()
            deadline = time.monotonic() + _CLOSE_TIMEOUT
            self._thread.join(_CLOSE_TIMEOUT)
            # Another worker may be sending one of this worker's files.
            while (
                self._list_own_files()
                and not self._consecutive_failures
                and time.monotonic() < deadline
            ):
                time.sleep(0.02)
        if was_open or not self._thread.is_alive():
            self._print_unsent()

    def delete_before(self, day: str) -> None:
        self._expired_before = day

    def find_attempts(
        self, worker_id: str, attempt_ids: Collection[str], since: float
    ) -> Iterator[AttemptRecord]:
        """Raise `LedgerError` if the database is unreachable, since the result may be partial."""
        # Read the outbox first: a record leaves it only after it is in the database.
        yield from super().find_attempts(worker_id, attempt_ids, since)
        if self._consecutive_failures > 1:
            raise LedgerError("the ledger's database cannot be reached")
        yield from LedgerReader([self._database.find_attempts_by_id(attempt_ids)]).iter_attempts()

    def _track_record(self, record: LedgerRecord) -> None:
        super()._track_record(record)
        if record is self.last_attempt or type(record) is ReconciliationRecord:
            self._unsent.append((next(self._sequence), record))
            if self.is_stalled:
                self.on_stalled_write(record)
        if not self._send_requested.is_set():
            self._send_requested.set()

    def _open_file(self) -> int:
        while True:
            descriptor = super()._open_file()
            # Another worker may have sent and deleted the empty file before we could lock it.
            if _lock_if_present(descriptor):
                return descriptor
            self._close_file()

    def _close_file(self) -> None:
        if self._descriptor is not None:
            _unlock_file(self._descriptor)
        super()._close_file()

    def _run(self) -> None:
        while True:
            is_last_attempt = self._stopping.is_set()
            try:
                with self._database.connect() as connection:
                    self._metadata = read_metadata(connection)
                    self._connect_attempted.set()
                    self._send_until_stopped(connection)
                return
            except Exception as error:
                self._connect_attempted.set()
                self._consecutive_failures += 1
                if self._consecutive_failures == 1:
                    for _, record in self.get_unsent_records():
                        self.on_stalled_write(record)
                # The first failure may be only a dropped idle connection.
                if self._consecutive_failures > 1:
                    self._on_error("ledger_unreachable", error)
                    self._stopping.wait(_RETRY_DELAY)
            if is_last_attempt:
                return

    def _send_until_stopped(self, connection: Connection) -> None:
        while True:
            self._send_requested.clear()
            is_last_pass = self._stopping.is_set()
            with self._lock:
                self._close_file()
                last_sequence = next(self._sequence)
            for path in sorted(self._directory.glob("*.jsonl")):
                self._send_file(connection, path)
            self.discard_unsent_records(last_sequence)
            self._send_metadata(connection)
            self._last_pass_time = time.monotonic()
            self._consecutive_failures = 0
            if is_last_pass:
                return
            self._apply_retention(connection)
            self._stopping.wait(_MIN_SEND_INTERVAL)
            self._send_requested.wait(SEND_INTERVAL - _MIN_SEND_INTERVAL)

    def _send_metadata(self, connection: Connection) -> None:
        for name, numbers in self._local_metadata.copy().items():
            if self._sent_metadata.get(name) != numbers:
                write_metadata(connection, name, numbers)
                self._sent_metadata[name] = numbers

    def _send_file(self, connection: Connection, path: Path) -> None:
        try:
            with path.open("rb") as file, ExitStack() as stack:
                stack.callback(_unlock_file, file.fileno())
                if _lock_if_present(file.fileno()):
                    records = LedgerReader([path]).scan()
                    while batch := list(islice(records, _BATCH_SIZE)):
                        insert_or_print(connection, batch, self._on_error)
                    path.unlink()
        except FileNotFoundError:
            # Another worker has sent it.
            pass
        except (OSError, LedgerError) as error:
            # An unreadable file must not block the others.
            self._on_error("ledger_unwritable", error)

    def _apply_retention(self, connection: Connection) -> None:
        day = self._expired_before
        if day is None:
            return
        # Cleared first, so that a role without DELETE fails once an hour instead of on every pass.
        self._expired_before = None
        deadline = time.monotonic() + SEND_INTERVAL
        while delete_batch_before(connection, day):
            if time.monotonic() > deadline:
                self._expired_before = day
                return

    def _list_own_files(self) -> set[Path]:
        return set(self._directory.glob(f"*-{self._worker_id}-*.jsonl"))

    def _print_unsent(self) -> None:
        """Copy unsent records to stderr, since the outbox may be deleted with its pod."""
        for path in sorted(self._list_own_files() - self._printed_paths):
            self._printed_paths.add(path)
            self._on_error(
                "ledger_unsent", f"unsent records remain in {path.parent}, and follow on stderr"
            )
            with suppress(OSError, ValueError), path.open(encoding="utf-8") as file:
                sys.stderr.writelines(file)


def insert_or_print(
    connection: Connection, records: Sequence[AnyRecord], on_error: ErrorCallback
) -> None:
    """Insert `records`. One that the database rejects is printed on stderr and blocks no other."""
    try:
        insert_records(connection, records)
    except RecordRejectedError as error:
        if len(records) == 1:
            on_error("ledger_dropped", f"the record that follows on stderr: {error}")
            sys.stderr.write(msgspec.json.encode(records[0]).decode() + "\n")
            return
        middle = len(records) // 2
        insert_or_print(connection, records[:middle], on_error)
        insert_or_print(connection, records[middle:], on_error)


def _lock_if_present(descriptor: int) -> bool:
    return try_lock(descriptor) and os.fstat(descriptor).st_nlink > 0


def _unlock_file(descriptor: int) -> None:
    """Unlock explicitly: after a fork, closing the descriptor would not release the lock."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
