"""When the upstream last gave a caller's real request a 2xx, in any worker."""

from contextlib import suppress

from msgspec import Struct

from payonce.cache.store import CacheStore
from payonce.ledger.digests import KeyedDigests
from payonce.utils.errors import StoreError
from payonce.utils.lru import ThreadSafeLRUCache

MAX_AGE_SECONDS = 600

_MAX_LOCAL_ENTRIES = 20_000
# A busy caller is written to the store at this interval, not with every response.
_WRITE_INTERVAL_SECONDS = 10
_REJECTED = b"rejected"


class _LocalEntry(Struct, gc=False):
    success_time: float
    write_time: float


class SuccessLog:
    """Entries are named by `build_name`. A `StoreError` only costs other workers' hits."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._local_entries: ThreadSafeLRUCache[_LocalEntry] = ThreadSafeLRUCache(
            _MAX_LOCAL_ENTRIES
        )

    def build_name(self, digests: KeyedDigests, key: tuple[object, ...]) -> str:
        return f"success:{digests.compute_fingerprint(repr((self._target, key)).encode())}"

    async def get_success_time(self, store: CacheStore, name: str) -> float | None:
        """Return None if there was no 2xx, or a rejection followed it."""
        stored = None
        with suppress(StoreError):
            stored = await store.get_metadata(name)
        if stored == _REJECTED:
            self._local_entries.delete(name)
            return None
        times = [float(stored)] if stored else []
        if local_entry := self._local_entries.get(name):
            times.append(local_entry.success_time)
        return max(times, default=None)

    async def record_success(self, store: CacheStore, name: str, now: float) -> None:
        entry = self._local_entries.get(name)
        if entry and 0 <= now - entry.write_time < _WRITE_INTERVAL_SECONDS:
            entry.success_time = now
            return
        self._local_entries.put(name, _LocalEntry(now, now))
        with suppress(StoreError):
            await store.set_metadata(name, repr(now).encode(), MAX_AGE_SECONDS)

    async def record_rejection(self, store: CacheStore, name: str) -> None:
        # An unauthenticated caller must not be able to cause writes to the store.
        if await self.get_success_time(store, name) is not None:
            self._local_entries.delete(name)
            with suppress(StoreError):
                await store.set_metadata(name, _REJECTED, MAX_AGE_SECONDS)
