"""The cache store on local disk. It replaces a database that is corrupt or deleted."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from zlib import crc32

from msgspec import Struct

from payonce.backends.sqlite import (
    SQLITE_ERRORS,
    GroupCommitter,
    LockRetry,
    WalCheckpointer,
    classify_sqlite_error,
    delete_database,
)
from payonce.cache.disk_tables import CacheTables, EntryLabels
from payonce.cache.eviction import ENTRY_TABLES, RESPONSES_TABLE, VECTORS_TABLE
from payonce.cache.single_flight import SingleFlightLockFile
from payonce.cache.store import (
    MAX_INVALIDATED_RESPONSES,
    LockResult,
    build_model_labels,
    hash_label,
    hash_model_name,
    split_into_batches,
)
from payonce.config.settings import Settings
from payonce.utils.concurrency import run_in_thread, run_sync, sleep
from payonce.utils.errors import StoreError
from payonce.utils.files import create_private_directory, get_inode, lock_file, open_private_file

T = TypeVar("T")

_BATCH_SIZE = 500
# About 1 MB, which is read on the event loop.
_VECTOR_BATCH_SIZE = 100
_VERSION_SLOT_COUNT = 1 << 14
_VERSION_BYTES = 8
_GENERATION_BYTES = 16


class _PendingWrite(Struct, gc=False):
    table: str
    values: dict[str, bytes]
    labels: EntryLabels
    ttl: float
    generation: bytes


class _TokenFile:
    """Random tokens in fixed slots, by which processes signal changes. A key selects a slot."""

    def __init__(self, path: Path, slot_count: int, token_bytes: int) -> None:
        self._path = path
        self._slot_count = slot_count
        self._token_bytes = token_bytes
        self._descriptor = -1

    def read_token(self, key: str = "") -> bytes:
        """Read from the open descriptor, which is stale if the file was replaced."""
        offset = crc32(key.encode()) % self._slot_count * self._token_bytes
        try:
            return os.pread(self._descriptor, self._token_bytes, offset)
        except OSError:
            return b""

    def read_current_token(self) -> bytes:
        """Read the first slot by path."""
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            return b""
        try:
            return os.read(descriptor, self._token_bytes)
        finally:
            os.close(descriptor)

    def renew_tokens(self, keys: Iterable[str]) -> None:
        # Opened by path: if the file was replaced, other workers may already read the new one.
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            for key in keys:
                offset = crc32(key.encode()) % self._slot_count * self._token_bytes
                os.pwrite(descriptor, os.urandom(self._token_bytes), offset)
        finally:
            os.close(descriptor)

    def renew_all_tokens(self) -> None:
        with open(open_private_file(self._path), "wb", buffering=0) as file:
            file.write(os.urandom(self._slot_count * self._token_bytes))

    def is_stale(self) -> bool:
        return self._descriptor < 0 or get_inode(self._path) != os.fstat(self._descriptor).st_ino

    def reopen(self) -> None:
        self.close()
        self._descriptor = open_private_file(self._path)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class DiskCache:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._database = settings.dir / "cache" / "cache.db"
        # Outside the database, so that locks and purges survive its replacement.
        self._run_directory = settings.dir / "run"
        # Renewed by each purge, under the database's write lock.
        self._generation = _TokenFile(self._run_directory / "generation", 1, _GENERATION_BYTES)
        # A key's version is renewed after each change to its entry is committed.
        self._versions = _TokenFile(
            self._run_directory / "stamps", _VERSION_SLOT_COUNT, _VERSION_BYTES
        )
        self._locks: SingleFlightLockFile | None = None
        self._tables: CacheTables | None = None
        self._database_inode: int | None = None
        # The arguments of `restore_sample_index` calls that found the database locked.
        self._pending_restores: deque[tuple[str, int]] = deque(maxlen=_BATCH_SIZE)
        self._is_corrupt = False
        self._open_error = StoreError("cache_locked", "the cache database is not open yet")
        self._open_thread: threading.Thread | None = None
        self._read_retry = LockRetry("cache", 0.1)
        self._write_retry = LockRetry("cache", 1)
        self._purge_retry = LockRetry("cache", 5)
        self._committer = GroupCommitter(self._commit_writes, self._write_retry)
        self._checkpointer = WalCheckpointer(self._database, interval=5)

    async def get(self, key: str) -> bytes | None:
        tables = self._get_tables()
        try:
            return tables.read_response(key)
        except SQLITE_ERRORS:
            return await self._run_with_retry(self._read_retry, tables.read_response, key)

    def get_entry_version(self, key: str) -> bytes:
        return b"" if self._tables is None else self._versions.read_token(key)

    async def put(
        self,
        key: str,
        value: bytes,
        tenant: str,
        ttl: float,
        generation: bytes,
        *,
        response_models: tuple[str, ...] = (),
        response_id: str | None = None,
    ) -> bool:
        models = build_model_labels(key.rpartition(":")[0], response_models)
        labels = (tenant, models, hash_label(response_id) if response_id else None)
        write = _PendingWrite(RESPONSES_TABLE, {key: value}, labels, ttl, generation)
        try:
            return await self._committer.submit_write(write)
        except StoreError as error:
            self._record_error(error)
            raise

    async def get_vectors(self, keys: Sequence[str]) -> list[bytes | None]:
        tables = self._get_tables()
        values: dict[str, bytes] = {}
        for start in range(0, len(keys), _VECTOR_BATCH_SIZE):
            if start:
                await sleep(0)
            batch = keys[start : start + _VECTOR_BATCH_SIZE]
            values |= await self._run_with_retry(self._read_retry, tables.read_vectors, batch)
        return [values.get(key) for key in keys]

    async def put_vectors(
        self,
        values: Mapping[str, bytes],
        tenant: str,
        ttl: float,
        generation: bytes,
        *,
        response_models: tuple[str, ...] = (),
    ) -> bool:
        key_prefix = next(iter(values), "").rpartition(":")[0]
        labels = (tenant, build_model_labels(key_prefix, response_models), None)
        for index, batch in enumerate(split_into_batches(values, self._settings.cache_max_bytes)):
            if index:
                await sleep(0)
            write = _PendingWrite(VECTORS_TABLE, batch, labels, ttl, generation)
            if not all(await self._run_with_retry(self._write_retry, self._commit_writes, [write])):
                return False
        return True

    async def delete(self, keys: Sequence[str]) -> None:
        tables = self._get_tables()
        for start in range(0, len(keys), _BATCH_SIZE):
            batch = keys[start : start + _BATCH_SIZE]
            await self._run_with_retry(self._purge_retry, tables.delete_responses, batch)
            await self._run_with_retry(self._purge_retry, self._versions.renew_tokens, batch)

    async def invalidate_response(self, response_id: str) -> None:
        tables = self._get_tables()
        response_hash = hash_label(response_id)

        def mark_invalidated() -> list[str]:
            with tables.begin_transaction():
                if tables.add_invalidated_response(response_hash) >= MAX_INVALIDATED_RESPONSES:
                    self._generation.renew_all_tokens()
                    tables.clear_invalidated_responses()
                return tables.find_response_keys(response_hash)

        await self.delete(await self._run_with_retry(self._purge_retry, mark_invalidated))

    async def set_metadata(self, name: str, value: bytes, ttl: float) -> None:
        write_metadata = self._get_tables().write_metadata
        await self._run_with_retry(self._write_retry, write_metadata, hash_label(name), value, ttl)

    async def get_metadata(self, name: str) -> bytes | None:
        read_metadata = self._get_tables().read_metadata
        return await self._run_with_retry(self._read_retry, read_metadata, hash_label(name))

    async def take_sample_index(self, key: str, count: int, ttl: float) -> int:
        tables = self._get_tables()

        def take_index() -> int:
            self._flush_restores(tables)
            return tables.take_sample_index(hash_label(key), count)

        return await self._run_with_retry(self._write_retry, take_index)

    def restore_sample_index(self, key: str, index: int) -> None:
        self._pending_restores.append((hash_label(key), index))
        with suppress(StoreError, *SQLITE_ERRORS):
            self._flush_restores(self._get_tables())

    async def get_generation(self) -> bytes:
        return await self._run_with_retry(self._read_retry, self._generation.read_current_token)

    async def acquire_lock(self, key: str) -> LockResult:
        # A stale generation is safe: `_commit_writes` reads it by path and rejects the write.
        generation = self._generation.read_token()
        try:
            token, is_acquired = self._get_locks().acquire_lock(key)
        except OSError as error:
            raise self._read_retry.build_store_error(error) from error
        return LockResult(token, is_acquired, generation)

    async def is_locked(self, key: str, token: bytes) -> bool:
        return await self._run_with_retry(self._read_retry, self._get_locks().is_locked, key, token)

    def release_lock(self, key: str, token: bytes) -> None:
        if self._locks:
            self._locks.release_lock(token)

    async def purge(
        self, service: str | None, model: str | None, tenant: str | None, *, dry_run: bool = False
    ) -> int:
        return await run_in_thread(
            lambda: run_sync(self._purge_entries(service, model, tenant, dry_run))
        )

    async def count_entries(self) -> int:
        return await self._run_with_retry(self._read_retry, self._get_tables().count_live_responses)

    def run_maintenance(self) -> None:
        try:
            if self._generation.is_stale():
                self._generation.reopen()
            if self._locks is None or self._locks.is_replaced():
                self._close_locks()
                self._locks = SingleFlightLockFile(self._run_directory / "fills")
            tables = self._tables
            is_replaced = get_inode(self._database) != self._database_inode
            if tables is None or self._is_corrupt or is_replaced:
                self._reopen_database()
            else:
                self._checkpointer.run_maintenance()
                self._flush_restores(tables)
                for table in ENTRY_TABLES:
                    tables.delete_expired_rows(table, _BATCH_SIZE)
            if self._versions.is_stale():
                self._versions.close()
                self._versions.renew_all_tokens()
                self._versions.reopen()
        except SQLITE_ERRORS as error:
            self._is_corrupt |= classify_sqlite_error(error) == "corrupt"
            if classify_sqlite_error(error) != "locked":
                raise self._read_retry.build_store_error(error) from error

    def close(self) -> None:
        self._close_locks()
        self._versions.close()
        self._generation.close()
        tables, self._tables = self._tables, None
        if tables is not None:
            tables.close()

    def _flush_restores(self, tables: CacheTables) -> None:
        # Another thread may empty the queue after the loop's check.
        with suppress(IndexError):
            while self._pending_restores:
                restore = self._pending_restores.popleft()
                try:
                    tables.restore_sample_index(*restore)
                except SQLITE_ERRORS:
                    self._pending_restores.appendleft(restore)
                    raise

    def _commit_writes(self, writes: list[_PendingWrite]) -> list[bool]:
        """Apply `writes` in one transaction. Return whether each was stored."""
        tables = self._get_tables()
        results = []
        changed_keys = []
        with tables.begin_transaction() as db:
            # The generation cannot change while this transaction has the write lock.
            generation = self._generation.read_current_token()
            for write in writes:
                _, _, response_hash = write.labels
                is_storable = (
                    write.generation == generation
                    and sum(map(len, write.values.values())) <= self._settings.cache_max_bytes
                    and not (response_hash and tables.is_invalidated(response_hash))
                )
                results.append(is_storable)
                if is_storable:
                    changed_keys += tables.write_entries(
                        db, write.table, write.values, write.labels, write.ttl
                    )
                    if write.table == RESPONSES_TABLE:
                        changed_keys += write.values
            # The `with` block would compile the statement again for each transaction.
            db.execute("COMMIT")
        if changed_keys:
            self._versions.renew_tokens(changed_keys)
        return results

    async def _purge_entries(
        self, service: str | None, model: str | None, tenant: str | None, dry_run: bool
    ) -> int:
        tables = self._get_tables()
        retry = self._purge_retry
        model_hash = None if model is None else hash_model_name(model)

        async def find_rows(table: str) -> dict[int, bool]:
            filters = (service, model_hash, tenant)
            return await self._run_with_retry(retry, tables.find_matching_rows, table, *filters)

        if dry_run:
            return sum([sum((await find_rows(table)).values()) for table in ENTRY_TABLES])

        def renew_generation() -> None:
            # Under the write lock, each `put` either is committed or will see the new generation.
            with tables.begin_transaction():
                self._generation.renew_all_tokens()

        await self._run_with_retry(retry, renew_generation)
        purged_count = 0
        try:
            for table in ENTRY_TABLES:
                is_live_by_rowid = await find_rows(table)
                rowids = list(is_live_by_rowid)
                for start in range(0, len(rowids), _BATCH_SIZE):
                    batch = rowids[start : start + _BATCH_SIZE]
                    await self._run_with_retry(retry, tables.delete_rows, table, batch)
                purged_count += sum(is_live_by_rowid.values())
        finally:
            await self._run_with_retry(retry, self._versions.renew_all_tokens)
        return purged_count

    async def _run_with_retry(self, retry: LockRetry, function: Callable[..., T], *args: Any) -> T:
        try:
            return await retry.run(function, *args)
        except StoreError as error:
            self._record_error(error)
            raise

    def _record_error(self, error: StoreError) -> None:
        self._is_corrupt |= error.error_code == "cache_corrupt"

    def _get_tables(self) -> CacheTables:
        if self._tables is None:
            raise StoreError(self._open_error.error_code, self._open_error)
        return self._tables

    def _get_locks(self) -> SingleFlightLockFile:
        if self._locks is None:
            raise StoreError("cache_unavailable", "cannot open the single-flight lock file")
        return self._locks

    def _close_locks(self) -> None:
        locks, self._locks = self._locks, None
        if locks is not None:
            locks.close()

    def _reopen_database(self) -> None:
        """Open in a separate thread, because diskcache blocks for 60 s on a locked database."""
        was_open = self._tables is not None
        previous_error = self._open_error
        if was_open:
            error_code = "cache_corrupt" if self._is_corrupt else "cache_deleted"
            self._open_error = StoreError(error_code, "starting an empty cache")
            self._tables = None
        if not (self._open_thread and self._open_thread.is_alive()):
            self._open_thread = threading.Thread(
                target=self._open_database, name="payonce-open", daemon=True
            )
            self._open_thread.start()
            self._open_thread.join(2)
        if was_open or self._tables is None or self._open_error is not previous_error:
            raise StoreError(self._open_error.error_code, self._open_error)

    def _open_database(self, retry_count: int = 1) -> None:
        try:
            create_private_directory(self._database.parent)
            with lock_file(self._run_directory / "cache.lock"):
                inode = get_inode(self._database)
                # A different inode means that another worker has already replaced the database.
                # A missing database may have left a WAL file, which would corrupt a new one.
                if inode is None or (self._is_corrupt and inode == self._database_inode):
                    delete_database(self._database)
                self._is_corrupt = False
                if not self._generation.read_current_token():
                    self._generation.renew_all_tokens()
                if not self._database.exists():
                    self._database.touch(0o600)
                self._database_inode = get_inode(self._database)
                limits = (self._settings.cache_max_size, self._settings.cache_max_bytes)
                tables = run_sync(self._purge_retry.run(CacheTables, self._database, *limits))
                # Invalidates entries that this worker read from a deleted database.
                self._versions.renew_all_tokens()
                self._tables = tables
        except (StoreError, OSError) as error:
            self._open_error = (
                error
                if isinstance(error, StoreError)
                else self._read_retry.build_store_error(error)
            )
            self._is_corrupt = self._open_error.error_code == "cache_corrupt"
            if self._is_corrupt and retry_count:
                self._open_database(retry_count - 1)
