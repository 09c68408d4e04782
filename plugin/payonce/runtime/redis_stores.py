"""The stores for several machines: Redis or Valkey, standalone or as a cluster."""

import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path

import msgspec

from payonce.backends.redis_client import RedisPipelineClient
from payonce.backends.redis_scripts import (
    SECRET_KEY,
    build_key_prefix,
    get_local_state_path,
    load_script,
)
from payonce.backends.redis_url import SentinelEndpoint, parse_endpoint
from payonce.backends.service_state import ServiceState, get_supervisor_id
from payonce.budget.redis_rules import RedisRuleStore
from payonce.budget.redis_store import RedisBudgetStore
from payonce.cache.redis_store import RedisCache
from payonce.config.settings import Settings
from payonce.ledger.redis_outbox import RedisLedgerMarkers, RedisOutbox
from payonce.tenants.redis_store import RedisNameStore
from payonce.utils.concurrency import run_in_thread, run_sync
from payonce.utils.errors import StoreError
from payonce.utils.files import SharedJsonFile

_JOIN, _UPDATE, _LEAVE = (
    load_script("backends/now", "runtime/workers", f"runtime/{step}")
    for step in ("join", "update", "leave")
)
_SECRET, _PING = load_script("backends/now", "runtime/secret"), load_script("runtime/ping")


class RedisServiceStore:
    def __init__(self, client: RedisPipelineClient, marker_path: Path, server: str) -> None:
        self._client = client
        self._keys = client.build_keys("state", "workers")
        self._server = server.encode()
        # When the server first stored this machine's secret, keyed by `_hash_secret`.
        self._marker_file = SharedJsonFile(marker_path, dict[str, int], dict)
        self._first_use_times: dict[str, int] = {}
        with suppress(OSError):
            self._first_use_times = self._marker_file.read()
        self._worker_id = os.urandom(8).hex()
        self._supervisor = get_supervisor_id()
        self._has_joined = False
        self._last_fields: dict[str, str] = {}

    async def join(self) -> None:
        await self._client.run_script(_JOIN, self._keys, self._worker_id, self._supervisor)
        self._has_joined = True

    async def update(self, config: Mapping[str, int], counts: Mapping[str, int]) -> ServiceState:
        changes = [
            {f"{part}:{name}": str(int(value)) for name, value in values.items()}
            for part, values in (("config", config), ("counts", counts))
        ]
        flat_fields, workers = await self._client.run_script(
            _UPDATE,
            self._keys,
            self._worker_id if self._has_joined else "",
            self._supervisor,
            msgspec.json.encode([self._last_fields, *changes]),
        )
        fields = {
            k.decode(): v.decode() for k, v in zip(flat_fields[::2], flat_fields[1::2], strict=True)
        }
        if self._has_joined:
            self._last_fields = fields
        return ServiceState(
            _select_fields(fields, "config:"), _select_fields(fields, "counts:"), workers
        )

    async def agree_on_secret(self, local_secret: bytes, *, is_private: bool = False) -> bytes:
        """The older secret wins, or a new machine could change all digests after a data loss."""
        since = self._first_use_times.get(self._hash_secret(local_secret), "")
        secret, since = await self._client.run_script(
            _SECRET, self._client.build_keys(SECRET_KEY), local_secret, since, int(is_private)
        )
        if not secret:
            return b""
        first_use_times = {self._hash_secret(secret): int(since)}
        if first_use_times != self._first_use_times:
            self._first_use_times = first_use_times
            with suppress(OSError):
                await run_in_thread(self._marker_file.update, lambda _: first_use_times)
        return bytes(secret)

    def run_maintenance(self) -> None:
        run_sync(self._client.run_probe(_PING, self._keys))

    def close(self) -> None:
        if self._has_joined:
            self._has_joined = False
            self._client.send_script(_LEAVE, self._keys, self._worker_id, self._supervisor)

    def _hash_secret(self, secret: bytes) -> str:
        return sha256(self._server + secret).hexdigest()


def _select_fields(fields: dict[str, str], prefix: str) -> dict[str, int]:
    return {k.removeprefix(prefix): int(v) for k, v in fields.items() if k.startswith(prefix)}


class RedisStoreSet:
    def __init__(self, settings: Settings) -> None:
        assert settings.redis_url is not None
        endpoint = parse_endpoint(settings.redis_url.get_secret_value())
        self._stop_event = threading.Event()
        if isinstance(endpoint, SentinelEndpoint):
            threading.Thread(
                target=endpoint.watch_primary,
                args=(self._stop_event,),
                name="payonce-sentinel",
                daemon=True,
            ).start()
        cache = RedisPipelineClient(endpoint, build_key_prefix(settings, "cache"), 0.25)
        self.cache = RedisCache(cache, settings)
        budget = RedisPipelineClient(
            endpoint, build_key_prefix(settings, "budget"), 1.5, self.cache.shrink
        )
        service = RedisPipelineClient(
            endpoint, build_key_prefix(settings, "service"), 0.5, self.cache.shrink
        )
        self._clients = [cache, budget, service]
        self.budget = RedisBudgetStore(
            budget,
            get_local_state_path(settings, "budget"),
            get_local_state_path(settings, "checkpoints"),
        )
        can_be_set = settings.admin_token is not None
        rules_file = get_local_state_path(settings, "rules")
        self.rules = RedisRuleStore(budget, rules_file, endpoint.name, can_be_set=can_be_set)
        self.names = RedisNameStore(budget)
        self.outbox = RedisOutbox(budget)
        self.ledger_markers = RedisLedgerMarkers(budget)
        self.service = RedisServiceStore(
            service, get_local_state_path(settings, "secret"), endpoint.name
        )

    def run_maintenance(self) -> None:
        with ExitStack() as stack:
            stack.callback(self.service.run_maintenance)
            stack.callback(self.budget.run_maintenance)
            self.cache.run_maintenance()

    def close(self) -> None:
        self._stop_event.set()
        for close in (self.cache.close, self.budget.close, self.service.close):
            with suppress(StoreError):
                close()
        for client in self._clients:
            client.close()

    def reset_after_fork(self) -> None:
        for client in self._clients:
            client.reset_after_fork()
