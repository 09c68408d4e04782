"""The cache store in Redis. Its keys share one hash slot, so limits and purges are exact."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from payonce.backends.redis_client import RedisOutOfMemoryError, RedisPipelineClient
from payonce.backends.redis_node import ExecuteCommands
from payonce.backends.redis_scripts import LuaScript, ScriptArgument, ScriptCall, load_script
from payonce.cache.store import (
    MAX_INVALIDATED_RESPONSES,
    MAX_METADATA_ITEMS,
    LockResult,
    build_model_labels,
    hash_label,
    hash_model_name,
    split_into_batches,
)
from payonce.config.settings import Settings
from payonce.utils.concurrency import run_sync
from payonce.utils.log import log


def _load_index_script(name: str) -> LuaScript:
    """The script's reply starts with the dropped keys, whose values the caller must free."""
    return load_script("backends/now", "cache/index", f"cache/{name}")


_GET = load_script("cache/get")
_GET_MANY = load_script("cache/get_many")
_ACQUIRE_LOCK = load_script("cache/acquire_lock")
_UPDATE_LOCK = load_script("cache/update_lock")
_FREE_VALUES = load_script("cache/free_values")
_VERIFY_PRIMARY = load_script("backends/primary_id", "cache/verify_primary")
_SET_METADATA = load_script("backends/now", "cache/metadata", "cache/set_metadata")
_GET_METADATA = load_script("backends/now", "cache/get_metadata")
_TAKE_SAMPLE_INDEX = load_script("backends/now", "cache/metadata", "cache/take_sample_index")
_RESTORE_SAMPLE_INDEX = load_script("cache/restore_sample_index")
_PUT = _load_index_script("put")
_DELETE = _load_index_script("delete")
_INVALIDATE_RESPONSE = _load_index_script("invalidate_response")
_PURGE = _load_index_script("purge")
_GET_GENERATION = _load_index_script("get_generation")
_COUNT_ENTRIES = _load_index_script("count_entries")
_SHRINK = _load_index_script("shrink")
_MAINTENANCE = _load_index_script("maintenance")

# index.lua describes each key.
_INDEX_KEYS = (
    *("index", "order", "vectors", "deadlines"),
    *("responses", "forgotten", "evicted", "discarded"),
)
_LOCK_TTL_MS = 3000
_PURGE_TIMEOUT = 5
_VECTORS_TIMEOUT = 1
_BATCH_SIZE = 100


class RedisCache:
    def __init__(self, client: RedisPipelineClient, settings: Settings) -> None:
        self._client = client
        self._index_keys = client.build_keys(*_INDEX_KEYS)
        self._index_key = self._index_keys[0]
        self._discarded_key = self._index_keys[-1]
        self._metadata_keys = client.build_keys("index", "notes", "note-deadlines")
        self._sample_keys = client.build_keys("index", "samples", "sample-deadlines")
        self._primary_keys = client.build_keys(
            "index", "deadlines", "discarded", "orphans", "primary-id"
        )
        self._max_size = settings.cache_max_size
        self._max_bytes = int(settings.cache_max_bytes)
        # The server needs memory to receive a command, so this follows the cache's capacity.
        self._max_command_bytes = self._max_bytes
        # The prefix of this process's lock tokens.
        self._process_id = os.urandom(8)
        self._owned_locks: dict[bytes, bytes] = {}
        # The current id of the primary (see primary_id.lua), and that at this process's last purge.
        self._primary_id = self._purge_primary_id = b""
        client.set_connect_hook(self._verify_primary)

    async def get(self, key: str) -> bytes | None:
        name = key.encode()
        value: bytes | None = await self._client.run_script(
            _GET, (self._index_key, self._client.prefix + name), name
        )
        return value

    def get_entry_version(self, key: str) -> bytes:
        return b""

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
        response_hash = hash_label(response_id) if response_id else ""
        labels = f"{build_model_labels(key.rpartition(':')[0], response_models)} {tenant}"
        args = ("response", labels, response_hash, _to_milliseconds(ttl), generation)
        return await self._put_values({key: value}, args, None)

    async def get_vectors(self, keys: Sequence[str]) -> list[bytes | None]:
        values: list[bytes | None] = []
        for names in _split_names([key.encode() for key in keys]):
            declared_keys = [self._index_key, *self._build_value_keys(names)]
            values += await self._client.run_script(
                _GET_MANY, declared_keys, *names, timeout=_VECTORS_TIMEOUT
            )
        return values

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
        labels = f"{build_model_labels(key_prefix, response_models)} {tenant}"
        args = ("vector", labels, "", _to_milliseconds(ttl), generation)
        for batch in split_into_batches(values, self._max_command_bytes // 2):
            if not await self._put_values(batch, args, _VECTORS_TIMEOUT):
                return False
        return True

    async def delete(self, keys: Sequence[str]) -> None:
        for names in _split_names([key.encode() for key in keys]):
            await self._run_index_script(_DELETE, *names)

    async def invalidate_response(self, response_id: str) -> None:
        await self._run_index_script(
            _INVALIDATE_RESPONSE, hash_label(response_id), MAX_INVALIDATED_RESPONSES
        )

    async def set_metadata(self, name: str, value: bytes, ttl: float) -> None:
        ttl_ms = _to_milliseconds(ttl)
        await self._client.run_script(
            _SET_METADATA, self._metadata_keys, hash_label(name), value, ttl_ms, MAX_METADATA_ITEMS
        )

    async def get_metadata(self, name: str) -> bytes | None:
        value: bytes | None = await self._client.run_script(
            _GET_METADATA, self._metadata_keys, hash_label(name)
        )
        return value

    async def take_sample_index(self, key: str, count: int, ttl: float) -> int:
        args = (hash_label(key), bytes(range(count)), _to_milliseconds(ttl), MAX_METADATA_ITEMS)
        try:
            return int(await self._client.run_script(_TAKE_SAMPLE_INDEX, self._sample_keys, *args))
        except RedisOutOfMemoryError:
            await self.shrink()
            raise

    def restore_sample_index(self, key: str, index: int) -> None:
        self._client.send_script(
            _RESTORE_SAMPLE_INDEX, self._sample_keys[1:2], hash_label(key), bytes([index])
        )

    async def get_generation(self) -> bytes:
        return bytes((await self._run_index_script(_GET_GENERATION))[0])

    async def acquire_lock(self, key: str) -> LockResult:
        lock_key = self._build_lock_key(key)
        new_token = self._process_id + os.urandom(8)
        token, generation = await self._client.run_script(
            _ACQUIRE_LOCK, (self._index_key, lock_key), new_token, self._process_id, _LOCK_TTL_MS
        )
        if not generation:
            generation = await self.get_generation()
        if token == new_token:
            self._owned_locks[lock_key] = token
        return LockResult(token, token == new_token, generation)

    async def is_locked(self, key: str, token: bytes) -> bool:
        return bool(
            await self._client.run_script(
                _UPDATE_LOCK, [self._build_lock_key(key)], token, "EXISTS"
            )
        )

    def release_lock(self, key: str, token: bytes) -> None:
        lock_key = self._build_lock_key(key)
        self._owned_locks.pop(lock_key, None)
        self._client.send_script(_UPDATE_LOCK, [lock_key], token, "DEL")

    async def purge(
        self, service: str | None, model: str | None, tenant: str | None, *, dry_run: bool = False
    ) -> int:
        if model is not None:
            model = hash_model_name(model)
        filters = [_encode_filter(part) for part in (service, model, tenant)]
        purged_count = 0
        for kind in ("response", "vector"):
            serial_range = [0, -1]
            while serial_range:
                count, *serial_range = await self._run_index_script(
                    _PURGE, kind, *serial_range, *filters, int(dry_run), timeout=_PURGE_TIMEOUT
                )
                purged_count += count
                if not dry_run:
                    self._purge_primary_id = self._primary_id
        return purged_count

    async def count_entries(self) -> int:
        return int((await self._run_index_script(_COUNT_ENTRIES))[0])

    async def shrink(self) -> None:
        """Lower the cache's capacity after an out-of-memory error, and wait for the eviction."""
        await self._run_index_script(_SHRINK, timeout=_PURGE_TIMEOUT)
        # Calls run in order, so this one returns after the values are freed.
        await self.get_generation()

    def run_maintenance(self) -> None:
        # A provider's proxy can keep the connection open through a failover.
        probe = self._client.run_probe(
            _VERIFY_PRIMARY,
            self._primary_keys,
            self._purge_primary_id,
            on_reply=self._record_primary,
        )
        run_sync(probe)
        locks = self._owned_locks.copy()
        keys = [*self._index_keys, *locks]
        args = (*self._build_index_args(), _LOCK_TTL_MS, *locks.values())
        dropped, capacity = run_sync(self._client.run_probe(_MAINTENANCE, keys, *args))
        self._max_command_bytes = min(self._max_bytes, capacity // 4)
        if dropped:
            self._free_values(dropped)
            # Wait until the values are freed, or the next run would count them as foreign keys.
            run_sync(self.get_generation())

    def close(self) -> None:
        for lock_key, token in self._owned_locks.copy().items():
            self._client.send_script(_UPDATE_LOCK, [lock_key], token, "DEL")
        self._owned_locks.clear()

    def _verify_primary(self, execute_commands: ExecuteCommands) -> None:
        command = ScriptCall(_VERIFY_PRIMARY, self._primary_keys, [self._purge_primary_id])
        self._record_primary(execute_commands([command])[0])

    def _record_primary(self, reply: tuple[bytes, int]) -> None:
        self._primary_id, dropped_count = reply
        if not self._purge_primary_id.startswith(self._primary_id):
            self._purge_primary_id = b""
        if dropped_count:
            log.warning(
                "payonce: dropped %d cache entries, because Redis restarted or failed over",
                dropped_count,
            )

    async def _put_values(
        self, values: dict[str, bytes], args: Sequence[ScriptArgument], timeout: float | None
    ) -> bool:
        if sum(map(len, values.values())) > self._max_command_bytes:
            return False
        keys = self._build_value_keys(key.encode() for key in values)
        pairs = [item for pair in values.items() for item in pair]
        try:
            reply = await self._run_index_script(_PUT, *args, *pairs, keys=keys, timeout=timeout)
        except RedisOutOfMemoryError:
            await self.shrink()
            raise
        return bool(reply[0])

    async def _run_index_script(
        self,
        script: LuaScript,
        *args: ScriptArgument,
        keys: Sequence[bytes] = (),
        timeout: float | None = None,
    ) -> list[Any]:
        dropped, *reply = await self._client.run_script(
            script, [*self._index_keys, *keys], *self._build_index_args(), *args, timeout=timeout
        )
        self._free_values(dropped)
        return list(reply)

    def _free_values(self, dropped: list[bytes]) -> None:
        for names in _split_names(dropped):
            keys = [self._index_key, self._discarded_key, *self._build_value_keys(names)]
            self._client.send_script(_FREE_VALUES, keys, *names)

    def _build_index_args(self) -> tuple[ScriptArgument, ...]:
        return os.urandom(12), self._max_size, self._max_bytes

    def _build_value_keys(self, names: Iterable[bytes]) -> list[bytes]:
        return [self._client.prefix + name for name in names]

    def _build_lock_key(self, key: str) -> bytes:
        return self._client.prefix + b"fill:" + key.encode()


def _split_names(names: list[bytes]) -> Iterator[list[bytes]]:
    for start in range(0, len(names), _BATCH_SIZE):
        yield names[start : start + _BATCH_SIZE]


def _to_milliseconds(seconds: float) -> int:
    return max(int(seconds * 1000), 1)


def _encode_filter(value: str | None) -> str:
    return "" if value is None else f"={value}"
