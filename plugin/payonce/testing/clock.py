"""A clock that tests control."""

import time
from datetime import UTC, datetime


class Clock:
    """A manually advanced replacement for `time.time`. A naive datetime is read as UTC."""

    def __init__(self, now: float | datetime | None = None) -> None:
        self.set(time.time() if now is None else now)

    def __call__(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        self._now += seconds

    def set(self, now: float | datetime) -> None:
        if isinstance(now, datetime):
            now = now.replace(tzinfo=now.tzinfo or UTC).timestamp()
        self._now: float = float(now)
