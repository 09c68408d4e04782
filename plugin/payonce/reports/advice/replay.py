"""Replays recorded requests through a simulated cache."""

from collections.abc import Callable, Hashable, Iterable
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct

from payonce.cache.eviction import RESPONSES_TABLE, VECTORS_TABLE
from payonce.ledger.reuse import MAX_INPUTS, SHORT_DIGEST
from payonce.reports.advice.bounded_cache import BoundedCache, CacheCapacity
from payonce.reports.advice.traffic import ReplayRequest, RequestSource, ReuseProfile


class ReplayConfig(NamedTuple):
    """The effective cache configuration under one rule and the settings."""

    flags: frozenset[str]
    ttl: float
    # Digests of the ignored label names.
    ignored: frozenset[str]
    sample_count: int = 1


class ReplayScore(NamedTuple):
    # Nanodollars.
    saved: int = 0
    hits: int = 0
    # Like `hits`, but a partial hit adds the share of its inputs that was reused.
    reused: float = 0
    # The part of `reused` whose cost is not known.
    unpriced: float = 0
    # The hits that give a sampled request an earlier response instead of a sample of its own.
    merged_samples: int = 0

    def compute_gain(self, *others: "ReplayScore") -> "ReplayScore":
        """Return each field's excess over its maximum in `others`, or 0."""
        gains = [max(own - max(rest), 0) for own, *rest in zip(self, *others, strict=True)]
        return ReplayScore._make(gains)


class _ProfileConfig(Struct):
    """A `ReplayConfig` resolved for one `ReuseProfile`."""

    may_read: bool
    ttl: float
    max_age: float
    # The number of entries that a request rotates through. 0 if it is not sampled.
    sample_count: int
    # Picks the values of the labels that are not ignored. None if there is no such label.
    get_keyed_labels: Callable[[tuple[str, ...]], Hashable] | None


# Store time, expiry time, and the response count and bytes written before the entry.
_SimulatedEntry = tuple[float, float, int, int]


class CacheSimulator:
    """A simulated cache. Without a `capacity`, it evicts nothing."""

    def __init__(
        self,
        get_config: Callable[[RequestSource], ReplayConfig],
        capacity: CacheCapacity | None = None,
    ) -> None:
        self._get_config = get_config
        self._entries: dict[Hashable, _SimulatedEntry] = {}
        self._bounded_cache = BoundedCache(capacity, self._entries) if capacity else None
        # After the replay: a capacity at which no entry is evicted before its last hit.
        self.required_capacity = CacheCapacity(0, 0)
        # Misses that could use the provider's prompt cache.
        self.calls: list[ReplayRequest] = []

    def replay_requests(self, requests: Iterable[ReplayRequest]) -> ReplayScore:
        """Call once. The loop has no function call for a response, since it dominates `advise`."""
        saved = hits = merged_samples = 0
        partial_hits = unpriced = 0.0
        responses_written = bytes_written = responses_needed = bytes_needed = 0
        entries, bounded_cache = self._entries, self._bounded_cache
        configs: dict[ReuseProfile, _ProfileConfig] = {}
        sample_indexes: dict[Hashable, int] = {}
        for request in requests:
            try:
                config = configs[request.profile]
            except KeyError:
                config = configs[request.profile] = self._resolve_profile(request.profile)
            key: Hashable = request.key
            if key is not None and config.may_read:
                if config.get_keyed_labels:
                    key = (key, config.get_keyed_labels(request.label_values))
                if config.sample_count > 1:
                    index = sample_indexes.get(key, 0)
                    sample_indexes[key] = (index + 1) % config.sample_count
                    key = (key, index)
                now = request.time
                if request.inputs:
                    share, size, oldest = self._serve_inputs(request, key, config, bytes_written)
                    bytes_needed = max(bytes_needed, bytes_written - oldest)
                    bytes_written += size
                    saved += round(request.cost * share)
                    hits += share == 1
                    partial_hits += share % 1
                    unpriced += 0 if request.is_priced else share
                    continue
                entry = entries.get(key)
                if entry is not None and now < entry[1] and now - entry[0] < config.max_age:
                    saved += request.cost
                    hits += 1
                    if config.sample_count == 1:
                        merged_samples += 1
                    if not request.is_priced:
                        unpriced += 1
                    if responses_written - entry[2] > responses_needed:
                        responses_needed = responses_written - entry[2]
                    if bytes_written - entry[3] > bytes_needed:
                        bytes_needed = bytes_written - entry[3]
                    continue
                if ttl := config.ttl:
                    if bounded_cache:
                        bounded_cache.insert_rows(RESPONSES_TABLE, (key,), request.bytes, now, ttl)
                    entries[key] = (now, now + ttl, responses_written, bytes_written)
                    responses_written += 1
                    bytes_written += request.bytes
            if request.call:
                self.calls.append(request)
        self.required_capacity = CacheCapacity(responses_needed, bytes_needed)
        entries.clear()
        self._bounded_cache = None
        return ReplayScore(saved, hits, hits + partial_hits, unpriced, merged_samples)

    def _serve_inputs(
        self, request: ReplayRequest, key: Hashable, config: _ProfileConfig, bytes_written: int
    ) -> tuple[float, int, int]:
        """Return the share served, the bytes stored, and `bytes_written` at the oldest hit."""
        now, inputs = request.time, request.inputs or ""
        found = []
        missing: dict[Hashable, None] = {}
        oldest = bytes_written
        for start in range(0, len(inputs), SHORT_DIGEST):
            input_key = hash((key, inputs[start : start + SHORT_DIGEST]))
            entry = self._entries.get(input_key)
            if entry is not None and now < entry[1] and now - entry[0] < config.max_age:
                found.append(True)
                oldest = min(oldest, entry[3])
            else:
                # A duplicate within a batch is sent once.
                found.append(input_key in missing)
                if config.ttl:
                    missing[input_key] = None
        size = request.bytes // len(found)
        if missing and self._bounded_cache:
            self._bounded_cache.insert_rows(VECTORS_TABLE, list(missing), size, now, config.ttl)
        self._entries |= dict.fromkeys(missing, (now, now + config.ttl, 0, bytes_written))
        share = sum(found) / len(found)
        if len(found) == MAX_INPUTS and share < 1:
            # The last inputs of a sample may fall just outside an earlier batch's sample.
            first_half = found[: MAX_INPUTS // 2]
            share = max(share, min(sum(first_half), len(first_half) - 0.5) / len(first_half))
        return share, size * len(missing), oldest

    def _resolve_profile(self, profile: ReuseProfile) -> _ProfileConfig:
        config = self._get_config(profile.source)
        ttl = min(config.ttl, profile.lifetime)
        if not profile.store_flags <= config.flags:
            ttl = 0
        indexes = [index for index, name in enumerate(profile.labels) if name not in config.ignored]
        return _ProfileConfig(
            profile.read_flags <= config.flags,
            ttl,
            profile.max_age,
            config.sample_count if profile.is_sampled else 0,
            itemgetter(*indexes) if indexes else None,
        )


def compute_actual_score(requests: Iterable[ReplayRequest]) -> ReplayScore:
    """Return the score of the hits that the ledger recorded."""
    saved = 0
    hits = 0
    reused = 0.0
    unpriced = 0
    merged_samples = 0
    for request in requests:
        saved += request.saved
        if request.was_hit:
            hits += 1
            reused += 1
            unpriced += not request.is_priced
            merged_samples += request.profile.is_sampled
        elif request.saved:
            reused += request.saved / request.cost
    return ReplayScore(saved, hits, reused, unpriced, merged_samples)
