"""Caches which tenants the host has accepted, and rate-limits ledger lines for other callers."""

import time

from payonce.utils.lru import ThreadSafeLRUCache

_MAX_ACCEPTED_CALLERS = 50_000
# The ledger records a sample of rejected keys. The metrics count every request.
_MAX_REJECTIONS_PER_HOUR = 20
# Higher, since a valid caller's first request can be refused by a budget.
_MAX_REFUSALS_PER_HOUR = 400


class CallerAuthCache:
    def __init__(self) -> None:
        self._accepted = ThreadSafeLRUCache[bool](_MAX_ACCEPTED_CALLERS)
        self._hour = 0
        self._rejection_count = 0
        self._refusal_count = 0

    def is_accepted(self, tenant: str) -> bool:
        return self._accepted.get(tenant) is not None

    def accept(self, tenant: str) -> None:
        self._accepted.put(tenant, True)

    def reject(self, tenant: str) -> None:
        self._accepted.delete(tenant)

    def may_record(self, *, is_refusal: bool, line_count: int = 1) -> bool:
        """Whether an unauthenticated caller may have `line_count` more ledger lines this hour."""
        hour = int(time.monotonic() // 3600)
        if hour != self._hour:
            self._hour = hour
            self._rejection_count = self._refusal_count = 0
        if is_refusal:
            self._refusal_count += line_count
            return self._refusal_count <= _MAX_REFUSALS_PER_HOUR
        self._rejection_count += line_count
        return self._rejection_count <= _MAX_REJECTIONS_PER_HOUR
