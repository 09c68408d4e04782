"""Selects the disk or Redis implementation of all stores.

A store's coroutines wait only through `payonce.utils.concurrency`, have a timeout, and raise
`StoreError` on any failure.
"""

from typing import Protocol

from payonce.backends.service_state import ServiceStore
from payonce.budget.store import BudgetStore, RuleStore
from payonce.cache.store import CacheStore
from payonce.config.settings import Settings
from payonce.runtime.disk_stores import DiskStoreSet
from payonce.tenants.names import NameStore
from payonce.utils.errors import ConfigError


class StoreSet(Protocol):
    @property
    def cache(self) -> CacheStore: ...

    @property
    def budget(self) -> BudgetStore: ...

    @property
    def rules(self) -> RuleStore: ...

    @property
    def names(self) -> NameStore: ...

    @property
    def service(self) -> ServiceStore: ...

    def run_maintenance(self) -> None:
        """Expire and repair stored data. Called at start-up and on every maintenance tick."""

    def close(self) -> None:
        """Deregister this worker and close all files and connections."""

    def reset_after_fork(self) -> None:
        """Drop inherited handles in a forked child, without releasing the parent's locks."""


def open_store(settings: Settings) -> StoreSet:
    if settings.redis_url is None:
        return DiskStoreSet(settings)
    try:
        from payonce.runtime.redis_stores import RedisStoreSet
    except ImportError as error:
        raise ConfigError("PAYONCE_REDIS_URL needs `pip install 'redis[hiredis]'`") from error
    return RedisStoreSet(settings)
