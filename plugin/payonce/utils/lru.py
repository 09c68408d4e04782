"""In-memory LRU caches that are bounded in bytes, because clients choose their keys."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from hashlib import sha256
from time import monotonic
from typing import Any, Generic, TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# A larger key is never cached, so a cache's entry limit is also a limit in bytes.
MAX_KEY_BYTES = 4096
_BYTES_PER_ITEM = 16


def estimate_size(key: object) -> int:
    """Return the approximate size of `key` in bytes. A composite class defines `__sizeof__`."""
    if isinstance(key, (str, bytes)):
        return _BYTES_PER_ITEM + len(key)
    if isinstance(key, (tuple, list, frozenset)):
        return _BYTES_PER_ITEM + sum(map(estimate_size, key))
    return sys.getsizeof(key)


def compute_digest(key: tuple[object, ...]) -> bytes:
    """Return a fixed-size replacement for `key`, which may contain only built-in types."""
    return sha256(repr(key).encode()).digest()


class _OversizedKeyError(Exception):
    """Carries a result past `lru_cache`, which does not cache a call that raises."""


def memoize(max_entries: int) -> Callable[[Callable[[*Ts], T]], Callable[[*Ts], T]]:
    """Like `lru_cache`, but positional arguments above `MAX_KEY_BYTES` are not cached."""

    def decorate_function(function: Callable[[*Ts], T]) -> Callable[[*Ts], T]:
        @lru_cache(max_entries)
        def compute_result(*arguments: Any) -> T:
            result = function(*arguments)
            if estimate_size(arguments) > MAX_KEY_BYTES:
                raise _OversizedKeyError(result)
            return result

        def get_result(*arguments: *Ts) -> T:
            try:
                return compute_result(*arguments)
            except _OversizedKeyError as error:
                result: T = error.args[0]
                return result

        return get_result

    return decorate_function


class ThreadSafeLRUCache(Generic[T]):
    """An LRU cache whose item sizes add up to at most `max_size`.

    With `ttl`, an item expires that many seconds after its `put`. This does not use cachetools,
    which makes several Python calls for each access.
    """

    def __init__(self, max_size: int, *, ttl: float | None = None) -> None:
        self._max_size = max_size
        self._ttl = ttl
        self._total_size = 0
        # Each item is (value, size, time of `put`). The least recently used is first.
        self._items: OrderedDict[Hashable, tuple[T, int, float]] = OrderedDict()
        # Reentrant, because a finalizer may run at any point.
        self._lock = threading.RLock()

    def get(self, key: Hashable) -> T | None:
        # A miss needs no lock, since one dict lookup is atomic.
        if key not in self._items:
            return None
        with self._lock:
            item = self._items.get(key)
            if item is None or (self._ttl is not None and item[2] + self._ttl <= monotonic()):
                self.delete(key)
                return None
            self._items.move_to_end(key)
            return item[0]

    def get_first(self, keys: Iterable[Hashable]) -> T | None:
        """Return the value of the first of `keys` that is present."""
        with self._lock:
            return self.get(next(filter(self._items.__contains__, keys), None))

    def put(self, key: Hashable, value: T, size: int = 1) -> None:
        """Store `value`, unless `size` exceeds `max_size / 4` or `key` exceeds `MAX_KEY_BYTES`."""
        with self._lock:
            previous = self._items.pop(key, None)
            if previous is not None:
                self._total_size -= previous[1]
            elif estimate_size(key) > MAX_KEY_BYTES:
                return
            if size > self._max_size // 4:
                return
            self._items[key] = (value, size, monotonic())
            self._total_size += size
            while self._total_size > self._max_size:
                _, (_, evicted_size, _) = self._items.popitem(last=False)
                self._total_size -= evicted_size

    def delete(self, key: Hashable) -> None:
        with self._lock:
            item = self._items.pop(key, None)
            if item is not None:
                self._total_size -= item[1]

    def clear(self) -> None:
        with self._lock:
            self._total_size = 0
            self._items.clear()
