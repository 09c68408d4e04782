"""A limit on the total memory of the request bodies that a worker reads before its app does."""

import threading
import time
from collections import defaultdict

from payonce.utils.concurrency import sleep

# A server buffers about this much for each connection anyway.
UNCOUNTED_BYTES = 256 << 10

_MAX_SMALL_BODY_BYTES = 4 << 20
_MIN_POOL_BYTES = 64 << 20
_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 0.02


class BodyMemoryLimiter:
    """Has four pools: for small and large bodies of authenticated and unauthenticated callers.

    The oldest body in a pool may always grow, so partly read bodies cannot deadlock.
    """

    def __init__(self, max_body_bytes: int) -> None:
        self._large_pool_bytes = max(max_body_bytes, _MIN_POOL_BYTES)
        # The size of each body, by (is_authenticated, is_large).
        self._pools: defaultdict[tuple[bool, bool], dict[object, int]] = defaultdict(dict)
        self._lock = threading.Lock()

    async def reserve_memory(self, owner: object, size: int, *, is_authenticated: bool) -> bool:
        """Wait until the body of `owner` may have `size` bytes. Return False on timeout."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not self._try_reserve(owner, size, is_authenticated):
            if time.monotonic() > deadline:
                return False
            await sleep(_POLL_SECONDS)
        return True

    def release_memory(self, owner: object) -> None:
        with self._lock:
            for sizes in self._pools.values():
                sizes.pop(owner, None)

    def _try_reserve(self, owner: object, size: int, is_authenticated: bool) -> bool:
        is_large = size > _MAX_SMALL_BODY_BYTES
        capacity = self._large_pool_bytes if is_large else _MIN_POOL_BYTES
        with self._lock:
            sizes = self._pools[is_authenticated, is_large]
            previous_size = sizes.setdefault(owner, 0)
            is_oldest = next(iter(sizes)) is owner
            if not is_oldest and sum(sizes.values()) - previous_size + size > capacity:
                return False
            self._pools[is_authenticated, not is_large].pop(owner, None)
            sizes[owner] = size
            return True
