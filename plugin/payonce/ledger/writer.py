"""Ledger writers, and the UTC timestamps and period names of records.

Each worker has its own files, so no write waits for another process.
"""

import os
import re
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from payonce.ledger.records import AttemptRecord, LedgerRecord, ReconciliationRecord
from payonce.ledger.report_cache import delete_copies_before
from payonce.utils.files import lock_file, open_private_file

ErrorCallback = Callable[[str, object], None]

BILLING_RECORD_TYPES = (AttemptRecord, ReconciliationRecord)
MAX_FILE_BYTES = 256 << 20
# In records. Half of it is reserved for `BILLING_RECORD_TYPES`.
MAX_BACKLOG = 100_000
_STALL_TIMEOUT = 2
# A parser's depth limit varies by Python version and thread, and every reader must parse each line.
_MAX_USAGE_DEPTH = 32
_ATTEMPT_LINE = re.compile(rb'\{"record":"attempt",.*?"attempt_id":"([^"]*)".*\n')

_MILLISECONDS = [f"{n:03d}Z" for n in range(1000)]

_encode = msgspec.json.Encoder().encode


@lru_cache(maxsize=8)
def _format_second(epoch: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S.", time.gmtime(epoch))


def format_timestamp(epoch: float) -> str:
    seconds = int(epoch)
    return _format_second(seconds) + _MILLISECONDS[int((epoch - seconds) * 1000)]


def get_period_name(day: str, period: str) -> str:
    """Return the name of the `period` that contains `day`, a date or a timestamp.

    For example 2027-01-04 (day), 2027-W01 (week) or 2027-01 (month).
    """
    if period == "day":
        return day[:10]
    if period == "week":
        return _get_week_name(day[:10])
    return day[:7]


@lru_cache(maxsize=8)
def _get_week_name(day: str) -> str:
    calendar = date.fromisoformat(day).isocalendar()
    return f"{calendar.year}-W{calendar.week:02d}"


def get_first_active_day(day: str) -> str:
    """Return the start of the week or the month that contains `day`, whichever is earlier."""
    monday = date.fromisoformat(_get_week_name(day[:10]))
    return min(monday.isoformat(), f"{day[:7]}-01")


class FileLedger:
    """`write` appends without buffering. After a disk error, records queue in a backlog."""

    directory_name = "ledger"
    # Whether `find_attempts` also returns the records of other machines.
    is_shared = False

    def __init__(
        self, directory: Path, worker_id: str, clock: Callable[[], float], on_error: ErrorCallback
    ) -> None:
        # The last written attempt that was not refused.
        self.last_attempt: AttemptRecord | None = None
        self._directory = directory / self.directory_name
        self._worker_id = worker_id
        self._clock = clock
        self._on_error = on_error
        # Guards `_descriptor`: once another thread closes it, the number may belong to a socket.
        self._lock = threading.RLock()
        self._descriptor: int | None = None
        # Sorts after every timestamp of the open file's day, and before the next day.
        self._day_end = ""
        self._file_count = 0
        self._backlog: deque[bytes] = deque()
        self._closed = False

    def write(self, record: LedgerRecord) -> None:
        line = encode_record(record)
        with self._lock:
            if record.time > self._day_end:
                self._close_file()
            if self._backlog or not self._append_line(line):
                self._add_to_backlog(record, line)
            if type(record) in BILLING_RECORD_TYPES:
                self._track_record(record)
            if self._closed:
                self.close()

    def run_maintenance(self) -> None:
        with self._lock:
            if self._descriptor is not None:
                stat = os.fstat(self._descriptor)
                if not stat.st_nlink:
                    self._on_error("ledger_deleted", "the open ledger file was deleted")
                is_previous_day = not self._day_end.startswith(self._get_current_day())
                if is_previous_day or not stat.st_nlink or stat.st_size > MAX_FILE_BYTES:
                    self._close_file()
        while self._flush_backlog_line():
            pass

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.run_maintenance()
            self._close_file()
            self._flush_to_stderr()

    def reset_after_fork(self) -> None:
        """Close the inherited descriptor, which would keep the parent's file locked."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def delete_before(self, day: str) -> None:
        for path in self._directory.glob("????-??-??-*.jsonl"):
            if path.name[:10] < day:
                path.unlink(missing_ok=True)
        delete_copies_before(self._directory, day)

    def get_metadata(self) -> Mapping[str, list[int]] | None:
        """Return the shared metadata as of connection time. A file ledger has none."""
        return None

    def set_metadata(self, name: str, numbers: list[int]) -> None:
        """Publish `numbers` to workers that start later. A no-op for a file ledger."""

    def find_attempts(
        self, worker_id: str, attempt_ids: Collection[str], since: float
    ) -> Iterator[AttemptRecord]:
        """Yield the matching attempts from the worker's files modified after `since`."""
        for path in self._directory.glob(f"*-{worker_id}-*.jsonl"):
            with suppress(OSError):
                if path.stat().st_mtime >= since:
                    yield from _scan_attempts(path, attempt_ids)

    def find_recent_attempt(self) -> AttemptRecord | None:
        """Return an attempt from the most recently modified file that has one, of any worker."""
        with suppress(OSError):
            paths = self._directory.glob("????-??-??-*.jsonl")
            for path in sorted(paths, key=os.path.getmtime, reverse=True):
                for attempt in _scan_attempts(path, None):
                    return attempt
        return None

    def _track_record(self, record: LedgerRecord) -> None:
        if type(record) is AttemptRecord and record.settlement_state != "refused":
            self.last_attempt = record

    def _add_to_backlog(self, record: LedgerRecord, line: bytes) -> None:
        capacity = MAX_BACKLOG
        if type(record) not in BILLING_RECORD_TYPES:
            capacity //= 2
        if len(self._backlog) < capacity:
            self._backlog.append(line)
        else:
            self._on_error("ledger_dropped", f"{len(self._backlog)} records are waiting")

    def _flush_backlog_line(self) -> bool:
        with self._lock:
            if not self._backlog or not self._append_line(self._backlog[0]):
                return False
            self._backlog.popleft()
            return True

    def _flush_to_stderr(self) -> None:
        if self._backlog:
            lines = self._backlog
            self._backlog = deque()
            self._on_error("ledger_dropped", f"{len(lines)} records follow on stderr")
            with suppress(OSError, ValueError):
                sys.stderr.write(b"".join(lines).decode())

    def _append_line(self, line: bytes) -> bool:
        try:
            descriptor = self._descriptor
            if descriptor is None:
                descriptor = self._open_file()
            written = os.write(descriptor, line)
            if written == len(line):
                return True
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - written)
            raise OSError("the disk is full")
        except OSError as error:
            self._on_error("ledger_unwritable", error)
            # Reuse an empty file, or each failure would create another.
            with suppress(OSError):
                if self._descriptor is not None and not os.fstat(self._descriptor).st_size:
                    return False
            self._close_file()
            return False

    def _open_file(self) -> int:
        day = self._get_current_day()
        name = f"{day}-{self._worker_id}-{self._file_count:04d}.jsonl"
        self._descriptor = open_private_file(self._directory / name, os.O_WRONLY | os.O_APPEND)
        self._day_end = f"{day}~"
        self._file_count += 1
        return self._descriptor

    def _close_file(self) -> None:
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            try:
                os.close(descriptor)
            except OSError as error:
                self._on_error("ledger_dropped", error)

    def _get_current_day(self) -> str:
        return format_timestamp(self._clock())[:10]


class StdoutLedger(FileLedger):
    """Writes from a thread, because a write to a full pipe blocks."""

    def __init__(
        self, directory: Path, worker_id: str, clock: Callable[[], float], on_error: ErrorCallback
    ) -> None:
        super().__init__(directory, worker_id, clock, on_error)
        self._lock_path = directory / "run" / "stdout.lock"
        self._backlog_changed = threading.Condition(self._lock)
        self._writing_since: float | None = None
        self._thread = threading.Thread(
            target=self._drain_backlog, name="payonce-ledger", daemon=True
        )
        self._thread.start()

    def write(self, record: LedgerRecord) -> None:
        line = encode_record(record)
        with self._lock:
            self._add_to_backlog(record, line)
            self._track_record(record)
            self._backlog_changed.notify()
            if self._closed:
                self._flush_to_stderr()

    def run_maintenance(self) -> None:
        since = self._writing_since
        if since is not None and time.monotonic() - since > _STALL_TIMEOUT:
            self._on_error(
                "ledger_unwritable", f"a write to stdout has blocked for over {_STALL_TIMEOUT} s"
            )

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._backlog_changed.notify()
        self._thread.join(5)
        with self._lock:
            self._flush_to_stderr()

    def _drain_backlog(self) -> None:
        while batch := self._pop_batch():
            self._writing_since = time.monotonic()
            with ExitStack() as stack:
                # Only a write longer than PIPE_BUF needs the lock, so continue if locking fails.
                with suppress(OSError):
                    stack.enter_context(lock_file(self._lock_path))
                try:
                    _write_stdout(batch)
                except OSError as error:
                    self._on_error("ledger_dropped", error)
            self._writing_since = None

    def _pop_batch(self) -> bytes:
        """Return lines up to PIPE_BUF bytes, so that the host's log cannot interleave with them."""
        with self._lock:
            self._backlog_changed.wait_for(lambda: self._backlog or self._closed)
            batch = b""
            lines = self._backlog
            while lines and (not batch or len(batch) + len(lines[0]) <= select.PIPE_BUF):
                batch += lines.popleft()
            return batch


def _scan_attempts(path: Path, attempt_ids: Collection[str] | None) -> Iterator[AttemptRecord]:
    """Yield the attempts in `attempt_ids`, or all of them if it is None."""
    with path.open("rb") as file:
        # In chunks, because a regex search holds the GIL and so stalls the event loop.
        while chunk := file.read(1 << 18) + file.readline():
            for line in _ATTEMPT_LINE.finditer(chunk):
                with suppress(ValueError):
                    if attempt_ids is None or line[1].decode() in attempt_ids:
                        yield msgspec.json.decode(line[0], type=AttemptRecord)


def encode_record(record: LedgerRecord) -> bytes:
    """Return the record's line. A `raw_usage` deeper than `_MAX_USAGE_DEPTH` is dropped."""
    if type(record) is AttemptRecord and record.raw_usage and _is_too_deep(record.raw_usage):
        record = msgspec.structs.replace(record, raw_usage=None)
    return _encode(record) + b"\n"


def _is_too_deep(usage: dict[str, Any]) -> bool:
    level: list[Any] = [usage]
    for _ in range(_MAX_USAGE_DEPTH):
        level = [
            value
            for node in level
            for value in (node.values() if type(node) is dict else node)
            if type(value) is dict or type(value) is list
        ]
        if not level:
            return False
    return True


def _write_stdout(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(1, data) :]
        except BlockingIOError:
            select.select([], [1], [])
