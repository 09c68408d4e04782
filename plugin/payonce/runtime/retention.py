"""Deletes expired ledger records, except for a day after the system clock has jumped."""

import time
from collections.abc import Callable

from payonce.ledger.writer import ErrorCallback, FileLedger, format_timestamp, get_first_active_day

_CLOCK_JUMP_SECONDS = 60
_SUSPENSION_SECONDS = 86400


class LedgerRetention:
    def __init__(
        self,
        ledger: FileLedger,
        retention_seconds: float | None,
        clock: Callable[[], float],
        on_error: ErrorCallback,
    ) -> None:
        self._ledger = ledger
        self._retention_seconds = retention_seconds
        self._clock = clock
        self._on_error = on_error
        self._clock_offset = clock() - time.monotonic()
        self._suspended_until = 0.0

    def detect_clock_jump(self) -> None:
        offset = self._clock() - time.monotonic()
        jump = offset - self._clock_offset
        self._clock_offset = offset
        if abs(jump) > _CLOCK_JUMP_SECONDS:
            self._suspended_until = time.monotonic() + _SUSPENSION_SECONDS
            self._on_error("clock_jump", f"the clock moved by {jump:+.0f} s")

    def delete_expired_records(self) -> None:
        """Records of the current budget periods are retained, because a rebuild needs them."""
        if self._retention_seconds and time.monotonic() > self._suspended_until:
            now = self._clock()
            cutoff_day = format_timestamp(max(now - self._retention_seconds, 0))[:10]
            self._ledger.delete_before(
                min(cutoff_day, get_first_active_day(format_timestamp(now)[:10]))
            )
