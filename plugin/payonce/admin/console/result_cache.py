"""Caches console query results in the store, so that all viewers and workers share them."""

import asyncio
import socket
import time
from contextlib import suppress
from hashlib import blake2s, sha256

import msgspec
from cachetools import TTLCache

from payonce.admin.console.process import ConsoleQuery, ConsoleQueryResult, QueryProcess
from payonce.cache.entry import decrypt_value, encrypt_value
from payonce.cache.key import CacheKey
from payonce.cache.store import CacheStore
from payonce.formats.values import Json
from payonce.utils.errors import StoreError

# A query is not repeated for this multiple of its own duration, up to `_MAX_COOLDOWN` seconds.
_COOLDOWN_FACTOR = 4
_MAX_COOLDOWN = 60
_RESULT_TTL = 600
_MAX_LOCAL_RESULTS = 32
_RESULT_TIMEOUT = 1
# A worker renews a query's `:busy` key at this interval, so that no other worker runs it.
_HEARTBEAT_INTERVAL = 2
# A queued query is skipped if no viewer has polled it for this long.
_ABANDONED_AFTER = 5


class EncryptedMetadata:
    """Results contain names, which `payonce erase` could not remove from the store's free pages."""

    def __init__(self, store: CacheStore, secret: bytes) -> None:
        self._store = store
        self._key = CacheKey("", blake2s(key=secret, person=b"console").digest())

    async def read_value(self, name: str) -> bytes | None:
        with suppress(StoreError):
            if value := await self._store.get_metadata(name):
                return decrypt_value(value, self._key)
        return None

    async def write_value(self, name: str, value: bytes, ttl: float) -> None:
        with suppress(StoreError):
            await self._store.set_metadata(name, encrypt_value(value, self._key), ttl)


class QueryResultCache:
    """Returns a result of any age. A stale result starts a refresh in the background."""

    def __init__(self, max_age: float) -> None:
        self._max_age = max_age
        self.process = QueryProcess()
        self._process_lock = asyncio.Lock()
        self._running: dict[str, asyncio.Task[None]] = {}
        self._poll_times: dict[str, float] = {}
        # This worker's results, used while the store is unavailable.
        self._latest: TTLCache[str, ConsoleQueryResult] = TTLCache(_MAX_LOCAL_RESULTS, _RESULT_TTL)

    async def get_result(
        self, store: EncryptedMetadata, query: ConsoleQuery, *, is_forced: bool
    ) -> Json:
        """With `is_forced`, refresh the result even if it is not stale."""
        name = _build_metadata_key(query)
        result = await self._load_result(store, name)
        is_stale = is_forced or self._is_stale(result)
        if is_forced or (is_stale and not await store.read_value(f"{name}:busy")):
            self._start_refresh(store, name, query)
        if name in self._running:
            self._poll_times[name] = time.monotonic()
            if result is None or is_forced:
                await asyncio.wait([self._running[name]], timeout=_RESULT_TIMEOUT)
                result = await self._load_result(store, name)
        is_refreshing = name in self._running or self._is_stale(result)
        if result is None:
            return {"figures": None, "error": None, "ageSeconds": None, "isRefreshing": True}
        return {
            "figures": msgspec.Raw(result.data),
            "error": result.error,
            # The result has no record that was written after its query started.
            "ageSeconds": round(time.time() - result.end_time + result.duration),
            "isRefreshing": is_refreshing,
        }

    def _is_stale(self, result: ConsoleQueryResult | None) -> bool:
        if result is None:
            return True
        cooldown = min(result.duration * _COOLDOWN_FACTOR, _MAX_COOLDOWN)
        return abs(time.time() - result.end_time) > max(self._max_age, cooldown)

    async def _load_result(self, store: EncryptedMetadata, name: str) -> ConsoleQueryResult | None:
        stored = await store.read_value(name)
        results = [
            self._latest.get(name),
            msgspec.msgpack.decode(stored, type=ConsoleQueryResult) if stored else None,
        ]
        return max(filter(None, results), key=lambda result: result.end_time, default=None)

    def _start_refresh(self, store: EncryptedMetadata, name: str, query: ConsoleQuery) -> None:
        if name not in self._running:
            self._running[name] = asyncio.create_task(self._refresh_result(store, name, query))

    async def _refresh_result(
        self, store: EncryptedMetadata, name: str, query: ConsoleQuery
    ) -> None:
        try:
            async with self._process_lock:
                if time.monotonic() - self._poll_times[name] < _ABANDONED_AFTER:
                    await self._run_query(store, name, query)
        finally:
            del self._running[name], self._poll_times[name]

    async def _run_query(self, store: EncryptedMetadata, name: str, query: ConsoleQuery) -> None:
        running = asyncio.create_task(self.process.run_query(query))
        while not running.done():
            await store.write_value(f"{name}:busy", b"1", _HEARTBEAT_INTERVAL * 2)
            await asyncio.wait([running], timeout=_HEARTBEAT_INTERVAL)
        result = msgspec.structs.replace(running.result(), end_time=time.time())
        self._latest[name] = result
        await store.write_value(name, msgspec.msgpack.encode(result), _RESULT_TTL)


def _build_metadata_key(query: ConsoleQuery) -> str:
    """Include the ledger's location: machines that share Redis may have separate ledger files."""
    ledger = query.settings.ledger
    if ledger == "files":
        ledger = f"{socket.gethostname()}:{query.settings.dir}"
    identity = repr((ledger, query.settings.timezone, query.kind, query[2:]))
    return f"console-result:{sha256(identity.encode()).hexdigest()[:32]}"
