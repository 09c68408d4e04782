"""Caches the host's authorization of a caller for `PAYONCE_AUTH_LEASE` seconds."""

import re
import time
from typing import Generic, TypeVar

from payonce.utils.lru import ThreadSafeLRUCache, compute_digest

T = TypeVar("T")
# It contains credentials, so only its digest is stored.
LeaseKey = tuple[object, ...]

_MAX_LEASES = 20_000
# Paths of the routes with which hosts manage keys, their owners and their limits.
_MANAGEMENT_PATH = re.compile(
    r"(?<![a-z])(keys?|tokens?|teams?|users?|customers?|organizations?|projects?|budgets?"
    r"|guardrails?|polic(y|ies)|config|model|scim|credentials?|access_groups?|tags?|logout)(?![a-z])",
    re.I,
)
_TOKEN_COUNT_SUFFIXES = ("count_tokens", "token_counter", "input_tokens", "count-tokens")


class AuthorizationCache(Generic[T]):
    def __init__(self, ttl: float) -> None:
        self._ttl = ttl
        self._leases: ThreadSafeLRUCache[tuple[float, T]] = ThreadSafeLRUCache(_MAX_LEASES)
        self._cleared_time = float("-inf")
        self._key_changes: int | None = None

    def get(self, key: LeaseKey, key_changes: int) -> T | None:
        """Return the unexpired value. A change of the `key_changes` count ends all leases."""
        if key_changes != self._key_changes:
            if self._key_changes is not None:
                self.end_all()
            self._key_changes = key_changes
        lease = self._leases.get(compute_digest(key))
        if lease is None or time.perf_counter() >= lease[0]:
            return None
        return lease[1]

    def grant(
        self, key: LeaseKey, value: T, start_time: float, max_ttl: float = float("inf")
    ) -> None:
        """The TTL counts from `start_time`, the `perf_counter` value before the host's check."""
        if start_time > self._cleared_time:
            self._leases.put(compute_digest(key), (start_time + min(self._ttl, max_ttl), value))

    def end(self, key: LeaseKey) -> None:
        self._leases.delete(compute_digest(key))

    def end_all(self) -> None:
        self._leases.clear()
        self._cleared_time = time.perf_counter()


def may_change_keys(method: str, path: str) -> bool:
    is_write = method not in ("GET", "HEAD", "OPTIONS") and not path.endswith(_TOKEN_COUNT_SUFFIXES)
    return is_write and _MANAGEMENT_PATH.search(path) is not None
