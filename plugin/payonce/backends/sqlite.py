"""SQLite for use on an event loop.

No call blocks on a database lock: `LockRetry` polls instead. `WalCheckpointer` syncs to disk on
the maintenance thread.
"""

__lazy_modules__ = ["asyncio"]

import asyncio
import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sized
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import quote
from weakref import WeakSet

import diskcache
from msgspec import Struct, field

from payonce.utils.concurrency import sleep, thread_mode
from payonce.utils.errors import StoreError
from payonce.utils.files import open_private_file, try_lock

T = TypeVar("T")
Write = TypeVar("Write")
Result = TypeVar("Result")

SQLITE_ERRORS = (sqlite3.Error, OSError, diskcache.Timeout, UnicodeDecodeError)

_CONNECTION_PRAGMAS = f"""
    PRAGMA synchronous = NORMAL;
    PRAGMA wal_autocheckpoint = 0;
    PRAGMA journal_size_limit = {8 << 20};
"""
# Setting application_id rewrites the first page, even if the value does not change.
_APPEND_WAL_PAGE = f"{_CONNECTION_PRAGMAS} PRAGMA application_id = 0;"
_MAX_WAL_BYTES = 16 << 20
# Limits how long other workers wait for the write lock.
_MAX_WRITES_PER_TRANSACTION = 32
# A request's settlement and cache entry follow its reservation.
_MAX_DIRECT_WRITES = 2


class _ConnectionHandle:
    """Closes its connection when the thread ends, which includes the threads lost in a fork.

    A bare `sqlite3.Connection` would stay open until the next garbage collection.
    """

    def __init__(self, connection: sqlite3.Connection, version: int) -> None:
        self.connection = connection
        self.version = version

    def __del__(self) -> None:
        self.connection.close()


def _build_uri(database: Path) -> str:
    # `Path.as_uri` imports urllib.request, which takes a twentieth of a command's start-up.
    return f"file://{quote(os.fsencode(database))}?mode=rw"


class ThreadLocalConnections:
    def __init__(self, database: Path) -> None:
        self._uri = _build_uri(database)
        self._local = threading.local()
        self._version = 0

    def get(self) -> sqlite3.Connection:
        handle: _ConnectionHandle | None = getattr(self._local, "handle", None)
        if handle is None or handle.version != self._version:
            self._local.handle = handle = None
            version = self._version
            connection = sqlite3.connect(
                self._uri, timeout=0, isolation_level=None, check_same_thread=False, uri=True
            )
            handle = _ConnectionHandle(connection, version)
            connection.executescript(_CONNECTION_PRAGMAS)
            self._local.handle = handle
        return handle.connection

    def invalidate_all(self) -> None:
        """Make every thread reconnect on its next `get`."""
        self._version += 1

    def close(self) -> None:
        """Close the calling thread's connection."""
        self._local.handle = None


_registry_lock = threading.RLock()
_thread_locks: "WeakSet[threading.RLock]" = WeakSet()
_acquired_locks: "list[threading.RLock]" = []


class _ForkGuard(threading.local):
    """`os.fork` waits for every thread's `lock`: a child cannot close a connection in use."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        with _registry_lock:
            _thread_locks.add(self.lock)


fork_guard = _ForkGuard()


def _acquire_thread_locks() -> None:
    _registry_lock.acquire()
    acquired = [lock for lock in list(_thread_locks) if lock.acquire(timeout=2)]
    _acquired_locks.extend([_registry_lock, *acquired])


def _release_thread_locks() -> None:
    while _acquired_locks:
        _acquired_locks.pop().release()


os.register_at_fork(
    before=_acquire_thread_locks,
    after_in_parent=_release_thread_locks,
    after_in_child=_release_thread_locks,
)


def classify_sqlite_error(error: BaseException) -> str:
    """Return "locked", "full", "corrupt" or "unavailable"."""
    if isinstance(error, diskcache.Timeout) or str(error).startswith("cannot rollback"):
        # diskcache raises Timeout for any failed BEGIN, and repeats SQLite's automatic rollback.
        return classify_sqlite_error(error.__context__) if error.__context__ else "locked"
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_PROTOCOL")):
        return "locked"
    if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")):
        return "corrupt"
    if name == "SQLITE_FULL":
        return "full"
    return "unavailable"


class LockRetry:
    """Retries a call on a locked database for up to `timeout` seconds.

    After a timeout, calls fail without retrying for another `timeout` seconds.
    """

    def __init__(self, store_name: str, timeout: float) -> None:
        self._store_name = store_name
        self._timeout = timeout
        self._timed_out_at = float("-inf")

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        started_at = None
        delay = 0.0005
        while True:
            try:
                with fork_guard.lock:
                    return function(*args)
            except SQLITE_ERRORS as error:
                now = time.monotonic()
                started_at = started_at or now
                is_locked = classify_sqlite_error(error) == "locked"
                if not is_locked or now - self._timed_out_at < self._timeout:
                    raise self.build_store_error(error) from error
                if now - started_at > self._timeout:
                    self._timed_out_at = now
                    raise self.build_store_error(error) from error
            await sleep(delay)
            delay = min(delay * 2, 0.01)

    def build_store_error(self, error: BaseException) -> StoreError:
        error_code = f"{self._store_name}_{classify_sqlite_error(error)}"
        return StoreError(error_code, error.__context__ or error)


class _WriteGroup(Struct):
    # Emptied when the group is committed.
    writes: list[Any] = field(default_factory=list)
    # Stays empty if the transaction fails.
    results: list[Any] = field(default_factory=list)


class _ThreadWriteGroup(threading.local):
    group: _WriteGroup | None = None


class _LatestWriter(threading.local):
    """The task that made this thread's latest write, to any database."""

    task_id = 0
    direct_write_count = 0

    def should_wait(self) -> bool:
        """False if no other task has written since this one did, which makes a group unlikely."""
        task_id = id(asyncio.current_task())
        if task_id == self.task_id and self.direct_write_count < _MAX_DIRECT_WRITES:
            self.direct_write_count += 1
            return False
        self.task_id, self.direct_write_count = task_id, 0
        return True


_latest_writer = _LatestWriter()


class GroupCommitter(Generic[Write, Result]):
    """Commits the writes of one event loop iteration together, as a commit costs more than a write.

    `commit` applies a list of writes in one transaction, and must be idempotent. No transaction
    is open across an `await`. A write is committed even if its task is cancelled.
    """

    def __init__(self, commit: Callable[[list[Write]], list[Result]], retry: LockRetry) -> None:
        self._commit = commit
        self._retry = retry
        self._local = _ThreadWriteGroup()

    async def submit_write(self, write: Write) -> Result:
        if not thread_mode.is_sync and _latest_writer.should_wait():
            group = self._local.group
            if group is None or not 0 < len(group.writes) < _MAX_WRITES_PER_TRANSACTION:
                group = self._local.group = _WriteGroup()
            index = len(group.writes)
            group.writes.append(write)
            try:
                await asyncio.sleep(0)
            finally:
                # The first task to resume commits for the whole group.
                if group.writes:
                    self._commit_group(group)
            if group.results:
                result: Result = group.results[index]
                return result
        return (await self._retry.run(self._commit, [write]))[0]

    def _commit_group(self, group: _WriteGroup) -> None:
        writes, group.writes = group.writes, []
        # After a failure each task retries its write alone, and raises only its own error.
        with suppress(Exception), fork_guard.lock:
            group.results = self._commit(writes)


class WalCheckpointer:
    """Checkpoints the write-ahead log (WAL) every `interval` seconds, which syncs it to disk.

    SQLite before 3.51.3 can lose commits if a writer resets the WAL just as a checkpoint starts
    (https://sqlite.org/wal.html#walresetbug). A writer resets only a fully checkpointed WAL. So
    checkpoints are serialized by a file lock, and each first appends a page to the WAL.

    The write that resets the WAL syncs its header. That write is made here, and not on an event
    loop. Other writers wait for it, so their lock timeout must exceed a disk sync.
    """

    def __init__(self, database: Path, interval: float) -> None:
        self._database = database
        self._wal_path = Path(f"{database}-wal")
        # Its mtime is set to the WAL's mtime at each checkpoint.
        self._lock_path = Path(f"{database}-checkpoint")
        self._interval = interval
        self._checked_at = time.monotonic()

    def run_maintenance(self) -> None:
        try:
            wal_stat = self._wal_path.stat()
        except FileNotFoundError:
            return
        is_oversized = wal_stat.st_size > _MAX_WAL_BYTES
        if not is_oversized and time.monotonic() - self._checked_at < self._interval:
            return
        self._checked_at = time.monotonic()
        lock_descriptor = open_private_file(self._lock_path)
        try:
            has_changed = os.fstat(lock_descriptor).st_mtime_ns != wal_stat.st_mtime_ns
            if (has_changed or is_oversized) and try_lock(lock_descriptor):
                self._run_checkpoint(lock_descriptor, "PASSIVE")
                if is_oversized:
                    # Under constant writes only TRUNCATE empties the WAL. It blocks writers.
                    self._run_checkpoint(lock_descriptor, "TRUNCATE")
        finally:
            # `os.close` alone would not unlock a descriptor that a forked child has inherited.
            fcntl.flock(lock_descriptor, fcntl.LOCK_UN)
            os.close(lock_descriptor)

    def _run_checkpoint(self, lock_descriptor: int, mode: str) -> None:
        uri = _build_uri(self._database)
        with closing(sqlite3.connect(uri, timeout=0.1, isolation_level=None, uri=True)) as db:
            try:
                db.executescript(_APPEND_WAL_PAGE)
            except sqlite3.OperationalError as error:
                # A WAL that cannot grow already has pages to checkpoint, which frees its space.
                if classify_sqlite_error(error) != "full":
                    raise
            data_version = db.execute("PRAGMA data_version").fetchall()
            mtime_ns = self._wal_path.stat().st_mtime_ns
            db.execute(f"PRAGMA wal_checkpoint({mode})")
            with suppress(sqlite3.OperationalError):
                db.executescript(_APPEND_WAL_PAGE)
                reset_mtime_ns = self._wal_path.stat().st_mtime_ns
                # That page needs no checkpoint, but another connection's commit does.
                if db.execute("PRAGMA data_version").fetchall() == data_version:
                    mtime_ns = reset_mtime_ns
            os.utime(lock_descriptor, ns=(mtime_ns, mtime_ns))


def build_placeholders(values: Sized) -> str:
    return ",".join("?" * len(values))


def delete_database(path: Path) -> None:
    for suffix in ("-wal", "-shm", ""):
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").unlink()
