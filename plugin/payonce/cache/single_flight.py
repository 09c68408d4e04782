"""Single flight: concurrent misses on one key share one provider call.

In each process, the first request for a key either becomes the leader or polls the leader in
another process. The process's other requests for that key wait for it.
"""

import fcntl
import itertools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from hashlib import blake2s
from pathlib import Path

from payonce.cache.store import CacheStore
from payonce.utils.concurrency import sleep, wait_for_future
from payonce.utils.files import get_inode, open_private_file
from payonce.utils.lru import ThreadSafeLRUCache

_MIN_POLL_INTERVAL = 0.005
_MAX_POLL_INTERVAL = 0.05
_MAX_TRACKED_KEYS = 4096
_UNCACHEABLE_TTL = 30
# A follower that disconnects after waiting this many seconds indicates a hung leader.
_HUNG_LEADER_THRESHOLD = 0.5

_TOKEN_SLOT_COUNT = 1 << 14
_KEY_HASH_BYTES = 7
_NONCE_BYTES = 9
_TOKEN_BYTES = _KEY_HASH_BYTES + _NONCE_BYTES


class SingleFlightLock:
    """This process's flight for one key. It is removed from `active_locks` on release."""

    # The cache generation from before the provider call.
    generation = b""
    # The store's lock token. None while the leader is in another process.
    token: bytes | None = None
    is_released = False
    # True if the flight ended without a result, so that one follower must take over.
    is_abandoned = False

    def __init__(
        self, name: str, store: CacheStore, active_locks: dict[str, "SingleFlightLock"]
    ) -> None:
        self.name = name
        self._store = store
        self._active_locks = active_locks
        self._release_guard = threading.Lock()
        # Only followers create a Future. It is a list so that racing threads agree on item 0.
        self._futures: list[Future[None]] = []

    def release(self, *, is_abandoned: bool = False) -> None:
        """End the flight. Only the first call, from any thread, has an effect."""
        if not self._release_guard.acquire(blocking=False):
            return
        if self.token is not None:
            self._store.release_lock(self.name, self.token)
        del self._active_locks[self.name]
        self.is_abandoned = is_abandoned
        self.is_released = True
        if self._futures:
            self._futures[0].set_result(None)

    async def wait_for_release(self, deadline: float, should_wait: Callable[[], bool]) -> None:
        if not self._futures:
            self._futures.append(Future())
        while not self.is_released and time.monotonic() < deadline and should_wait():
            await wait_for_future(self._futures[0], _MAX_POLL_INTERVAL)


class SingleFlight:
    def __init__(self, store: CacheStore, timeout: float) -> None:
        self._store = store
        self._timeout = timeout
        self._active_locks: dict[str, SingleFlightLock] = {}
        self._uncacheable_keys = ThreadSafeLRUCache[bool](_MAX_TRACKED_KEYS, ttl=_UNCACHEABLE_TTL)
        # The lock name to use in place of a key whose leader appears to be hung.
        self._replacement_names = ThreadSafeLRUCache[str](_MAX_TRACKED_KEYS, ttl=timeout)

    def is_uncacheable(self, key: str) -> bool:
        """Whether a recent response for `key` was uncacheable, which makes waiting pointless."""
        return self._uncacheable_keys.get(key) is not None

    def mark_uncacheable(self, key: str) -> None:
        self._uncacheable_keys.put(key, True)

    async def acquire_or_wait(
        self, key: str, should_wait: Callable[[], bool]
    ) -> SingleFlightLock | None:
        """Return a lock that the caller must release, or None after waiting for another leader.

        `should_wait` is polled during a wait, and ends it by returning False.
        """
        started_at = time.monotonic()
        deadline = started_at + self._timeout
        while True:
            name = self._replacement_names.get(key) or key
            new_lock = SingleFlightLock(name, self._store, self._active_locks)
            lock = self._active_locks.setdefault(name, new_lock)
            if lock is new_lock:
                if await self._acquire_store_lock(lock, deadline, should_wait):
                    return lock
                break
            await lock.wait_for_release(deadline, should_wait)
            if not (lock.is_abandoned and should_wait()):
                break
        if time.monotonic() - started_at > _HUNG_LEADER_THRESHOLD and not should_wait():
            # Without a new name, the client's retry would wait for the same hung leader.
            self._replacement_names.put(key, f"{name}+")
        return None

    async def _acquire_store_lock(
        self, lock: SingleFlightLock, deadline: float, should_wait: Callable[[], bool]
    ) -> bool:
        """If another process is the leader, wait for it, release `lock` and return False."""
        try:
            result = await self._store.acquire_lock(lock.name)
            if result.is_acquired:
                lock.token = result.token
                lock.generation = result.generation
                return True
            is_finished = await self._poll_leader(lock.name, result.token, deadline, should_wait)
        except BaseException as error:
            lock.release(is_abandoned=not isinstance(error, Exception))
            raise
        lock.release(is_abandoned=not is_finished)
        return False

    async def _poll_leader(
        self, name: str, token: bytes, deadline: float, should_wait: Callable[[], bool]
    ) -> bool:
        """Wait for another process's lock. Return False if `should_wait` ended the wait."""
        interval = _MIN_POLL_INTERVAL
        while time.monotonic() < deadline and await self._store.is_locked(name, token):
            if not should_wait():
                return False
            await sleep(interval)
            interval = min(interval * 1.5, _MAX_POLL_INTERVAL)
        return True


class SingleFlightLockFile:
    """The disk store's locks. The kernel releases those of a process that exits.

    A key locks the byte at the offset of its hash. The leader also writes a token (the hash and a
    nonce) to the key's slot, so that a follower can tell one acquisition from the next.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = open_private_file(path)
        self._nonces = itertools.count(int.from_bytes(os.urandom(_NONCE_BYTES - 1)))

    def acquire_lock(self, key: str) -> tuple[bytes, bool]:
        """Return the leader's token, and whether the caller is the leader."""
        key_hash = _hash_key(key)
        if not self._try_lock(key_hash):
            return self._read_token(key_hash), False
        token = key_hash + next(self._nonces).to_bytes(_NONCE_BYTES)
        self._write_token(key_hash, token)
        return token, True

    def is_locked(self, key: str, token: bytes) -> bool:
        key_hash = _hash_key(key)
        if self._try_lock(key_hash):
            self.release_lock(key_hash)
            return False
        return self._read_token(key_hash) in (token, b"") or not token

    def release_lock(self, token: bytes) -> None:
        key_hash = token[:_KEY_HASH_BYTES]
        # Cleared first, so that a follower of the next leader cannot read this leader's token.
        self._write_token(key_hash, bytes(_TOKEN_BYTES))
        with suppress(OSError, ValueError):
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, int.from_bytes(key_hash))

    def is_replaced(self) -> bool:
        return get_inode(self._path) != os.fstat(self._descriptor).st_ino

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)

    def _try_lock(self, key_hash: bytes) -> bool:
        offset = int.from_bytes(key_hash)
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _read_token(self, key_hash: bytes) -> bytes:
        """Return b"" if the leader has not written it yet, or another key overwrote the slot."""
        token = os.pread(self._descriptor, _TOKEN_BYTES, _get_slot_offset(key_hash))
        return token if token.startswith(key_hash) else b""

    def _write_token(self, key_hash: bytes, token: bytes) -> None:
        with suppress(OSError):
            os.pwrite(self._descriptor, token, _get_slot_offset(key_hash))


def _hash_key(key: str) -> bytes:
    return blake2s(key.encode(), digest_size=_KEY_HASH_BYTES).digest()


def _get_slot_offset(key_hash: bytes) -> int:
    return int.from_bytes(key_hash) % _TOKEN_SLOT_COUNT * _TOKEN_BYTES
