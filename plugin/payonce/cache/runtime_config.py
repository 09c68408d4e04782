"""The current cache configuration: the settings, overridden through the admin API."""

import threading
from collections import Counter
from collections.abc import Mapping

from payonce.backends.service_state import ServiceState, ServiceStore
from payonce.cache.eligibility import CacheConfig
from payonce.config.settings import Settings
from payonce.telemetry.counters import MetricCounters
from payonce.utils.errors import StoreError

_SHARED_COUNTS = ("hit", "miss", "joined", "key_changes")


class RuntimeCacheConfig:
    def __init__(self, settings: Settings, store: ServiceStore, counters: MetricCounters) -> None:
        self._store = store
        self._counters = counters
        self.current = self._defaults = CacheConfig(
            # Observe mode records what an enabled cache would do.
            settings.cache_enabled or settings.mode == "observe",
            settings.cache_skip_streaming,
            settings.cache_only_deterministic,
            settings.cache_ttl,
        )
        # The number of requests, across all workers, that may have changed the host's API keys.
        self.key_changes = 0
        self._published_counts: Counter[str] = Counter()
        self._publish_lock = threading.Lock()

    def record_key_change(self) -> None:
        """Other workers clear their authorization caches on their next maintenance run."""
        self._counters.counts["key_changes",] += 1

    async def update_config(self, config: Mapping[str, int]) -> ServiceState:
        """Set fields of `CacheConfig` for every worker, and return the shared state."""
        return self._apply_state(await self._store.update(config, {}))

    async def publish_counts(self) -> None:
        """Add the new counts to the shared state. Call only through `run_sync`: it takes a lock."""
        with self._publish_lock:
            counts: Counter[str] = Counter()
            for (name, *_), count in self._counters.counts.copy().items():
                if name in _SHARED_COUNTS:
                    counts[name] += count
            previous_counts, self._published_counts = self._published_counts, counts
            try:
                self._apply_state(await self._store.update({}, counts - previous_counts))
            except StoreError as error:
                # After an uncertain failure, resending the counts could add them twice.
                if not error.uncertain:
                    self._published_counts = previous_counts
                raise

    def _apply_state(self, state: ServiceState) -> ServiceState:
        self.current = self._defaults._replace(**state.config)  # type: ignore[arg-type]
        self.key_changes = state.counts.get("key_changes", 0)
        return state
