"""In-process counters. Each maintenance tick adds their increments to a shared file."""

import threading
import time
from bisect import bisect_left
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from payonce.utils.files import SharedJsonFile
from payonce.utils.log import log

# A metric's name, then its label values.
Series = tuple[str, ...]

LATENCY_BOUNDS = (0.000025, 0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.05, 0.25, 1.0)
MAX_MODELS = 200
OTHER_MODEL = "other"

_LATENCY_BUCKETS = [("latency", str(index)) for index in range(len(LATENCY_BOUNDS) + 1)]
_LATENCY_SUM = ("latency_nanoseconds",)
_ERROR_LOG_GAP_SECONDS = 60


class MetricCounters:
    def __init__(self, directory: Path) -> None:
        self.counts: defaultdict[Series, int] = defaultdict(int)
        self.gauges: dict[str, int] = {}
        self._file = SharedJsonFile(
            directory / "run" / "metrics.json", list[tuple[Series, int]], list
        )
        self._published: dict[Series, int] = {}
        self._shared_rows: list[tuple[Series, int]] = []
        self._publish_lock = threading.Lock()
        self._totals: dict[Series, int] = {}
        self._models: set[str] = set()
        self._last_error_times: dict[str, float] = {}

    def get_model_label(self, model: str, *, is_successful: bool) -> str:
        """A model gets its own label after a successful call, which bounds label cardinality."""
        if model in self._models:
            return model
        if not is_successful or len(self._models) >= MAX_MODELS:
            return OTHER_MODEL
        self._models.add(model)
        self.counts["model", model] += 1
        return model

    def add_latency(self, seconds: float) -> None:
        self.counts[_LATENCY_BUCKETS[bisect_left(LATENCY_BOUNDS, seconds)]] += 1
        self.counts[_LATENCY_SUM] += int(seconds * 1e9)

    def record_error(self, name: str, detail: object) -> None:
        """Count every error. Log it only if `name` has not occurred in the last minute."""
        self.counts["faults", name] += 1
        now = time.monotonic()
        if now - self._last_error_times.get(name, float("-inf")) > _ERROR_LOG_GAP_SECONDS:
            log.error("payonce fault %s: %s", name, detail)
        self._last_error_times[name] = now

    def publish_counts(self) -> None:
        # After a write error the increments stay in memory, where `read_totals` includes them.
        with suppress(OSError), self._publish_lock:
            counts = self.counts.copy()
            if counts == self._published:
                return
            shared = self._file.update(lambda rows: list(self._merge_counts(rows, counts).items()))
            self._published = counts
            self._shared_rows = shared
            self._totals = dict(shared)
            self._models.update(series[1] for series, _ in shared if series[0] == "model")

    def read_totals(self, *, wait: bool = False) -> dict[Series, int]:
        """Return the totals of all current and past workers on this machine."""
        # During `publish_counts`, this worker's increments would count twice. A host may scrape on
        # its event loop, so without `wait` the previous totals are returned.
        if self._publish_lock.acquire(blocking=wait):
            # If the file is unreadable, its last contents keep the counters monotonic.
            with suppress(OSError):
                self._shared_rows = self._file.read()
            self._totals = self._merge_counts(self._shared_rows, self.counts.copy())
            self._publish_lock.release()
        return self._totals

    def _merge_counts(
        self, rows: list[tuple[Series, int]], counts: dict[Series, int]
    ) -> dict[Series, int]:
        totals = dict(rows)
        for series, count in counts.items():
            totals[series] = totals.get(series, 0) + count - self._published.get(series, 0)
        return totals
