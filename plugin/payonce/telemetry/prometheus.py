"""Exposes the counters and gauges as Prometheus metrics."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import REGISTRY
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from payonce.telemetry.counters import LATENCY_BOUNDS, MetricCounters, Series
from payonce.utils.money import NANO

_BY_MODEL = ("service", "model")
# Internal counter name -> (metric name, label names, description).
_COUNTERS = {
    "hit": ("response_cache_hits", _BY_MODEL, "Requests served from the cache"),
    "miss": ("response_cache_misses", _BY_MODEL, "Lookups that were forwarded to the host"),
    "joined": ("response_cache_joins", _BY_MODEL, "Requests served by a single flight"),
    "bypass": ("response_cache_bypasses", ("reason",), "Requests that made no lookup"),
    "attempts": ("attempts", ("model", "outcome"), "Upstream attempts, by settlement state"),
    "tokens": ("tokens", ("model", "kind"), "Tokens that providers reported"),
    "cost": ("settled_cost_usd", ("model",), "Cost of settled attempts"),
    "overruns": ("estimate_overruns", ("model",), "Attempts that cost more than their estimate"),
    "refusals": ("refusals", ("reason",), "Attempts that were refused"),
    "strangers_rejected": ("strangers_rejected", (), "Unauthenticated requests that were rejected"),
    "prompt_cache": ("prompt_cache_outcomes", ("model", "outcome"), "Prompt-cache evidence"),
    "faults": ("store_faults", ("fault",), "Faults of the stores, the ledger and the clock"),
}
_GAUGES = {
    "size": ("response_cache_entries", "Entries in the cache"),
    "spent": ("budget_spent_usd", "Settled cost in the current budget period"),
    "held": ("budget_held_usd", "Reserved for attempts in flight"),
    "pending": ("pending_exposure_usd", "Estimated cost of this period's pending attempts"),
    "limit": ("budget_limit_usd", "The total budget, if one is set"),
}


class PayOnceCollector(Collector):
    def __init__(self, source: Callable[[], MetricCounters | None], *, wait: bool = False) -> None:
        self._source = source
        self._wait = wait

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        counters = self._source()
        if counters is None:
            return
        rows: defaultdict[str, dict[Series, int]] = defaultdict(dict)
        for (name, *labels), count in counters.read_totals(wait=self._wait).items():
            rows[name][tuple(labels)] = count
        for name, (metric_name, label_names, description) in _COUNTERS.items():
            counter = CounterMetricFamily(f"payonce_{metric_name}", description, labels=label_names)
            for values, count in sorted(rows[name].items()):
                counter.add_metric(values, _convert_units(metric_name, count))
            yield counter
        for name, value in counters.gauges.items():
            metric_name, description = _GAUGES[name]
            yield GaugeMetricFamily(
                f"payonce_{metric_name}", description, _convert_units(metric_name, value)
            )
        bounds = [*map(str, LATENCY_BOUNDS), "+Inf"]
        counts = accumulate(rows["latency"].get((str(i),), 0) for i in range(len(bounds)))
        yield HistogramMetricFamily(
            "payonce_added_latency_seconds",
            "Time spent in payonce before a response is served or the host is called",
            buckets=list(zip(bounds, counts, strict=True)),
            sum_value=rows["latency_nanoseconds"].get((), 0) / 1e9,
        )


def _convert_units(metric_name: str, count: int) -> float:
    return count / NANO if metric_name.endswith("_usd") else count


_current: list[MetricCounters] = []
collector = PayOnceCollector(lambda: _current[0] if _current else None)


def register_collector(counters: MetricCounters) -> None:
    """Expose `counters` on the default registry, replacing any registered earlier."""
    if not _current:
        REGISTRY.register(collector)
    _current[:] = [counters]
