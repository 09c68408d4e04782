"""Finds the fewest configuration changes that turn nearly all repeats in a scope into hits."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Literal, NamedTuple

from payonce.cache.label_fields import has_label_name, may_identify_user
from payonce.config.cache_rule import CACHE_FLAGS
from payonce.reports.advice.replay import (
    CacheSimulator,
    ReplayConfig,
    ReplayScore,
    compute_actual_score,
)
from payonce.reports.advice.traffic import ReplayRequest

_HOUR = 3600
_DAY = 86400
_CANDIDATE_TTLS = (_HOUR, 6 * _HOUR, _DAY, 3 * _DAY, 7 * _DAY, 30 * _DAY)
# Each change has a risk, so changes that together gain at most this share are omitted.
NEGLIGIBLE_SHARE = 0.01
# An unknown field with fewer distinct values may affect the response.
_MIN_LABEL_CARDINALITY = 20
_MAX_LABELS = 12


class ConfigChange(NamedTuple):
    kind: Literal["flag", "ignore", "ttl"]
    # A flag name, or the digest of a label name.
    name: str = ""


class ScopeAdvice(NamedTuple):
    config: ReplayConfig
    # The marginal gain of each change, with all the others applied.
    gains: dict[ConfigChange, ReplayScore]


class _FlagPartition(NamedTuple):
    """All requests of the keys that depend on `store_flags` and on no other cache flag."""

    store_flags: frozenset[str]
    # The distinct values of the requests' `read_flags`.
    read_flags: set[frozenset[str]]
    requests: list[ReplayRequest]
    scores: dict[ReplayConfig, ReplayScore]


def find_best_config(
    requests: Sequence[ReplayRequest],
    current: ReplayConfig,
    disabled_flags: Collection[str],
    label_names: Mapping[str, str],
) -> ScopeAdvice:
    """`requests` are sorted by time. `disabled_flags`, which a rule sets to false, stay off."""

    @cache
    def compute_score(config: ReplayConfig) -> ReplayScore:
        scores = [compute_partition_score(partition, config) for partition in partitions]
        return ReplayScore._make(map(sum, zip(*scores, strict=True)))

    def compute_partition_score(partition: _FlagPartition, config: ReplayConfig) -> ReplayScore:
        """Replay only if `config` differs from earlier ones in what `partition` depends on."""
        if not any(flags <= config.flags for flags in partition.read_flags):
            return ReplayScore()
        config = config._replace(flags=config.flags & partition.store_flags)
        if config not in partition.scores:
            simulator = CacheSimulator(lambda source: config)
            partition.scores[config] = simulator.replay_requests(partition.requests)
        return partition.scores[config]

    def is_sufficient(config: ReplayConfig) -> bool:
        remaining_gain = max_score.compute_gain(compute_score(config))
        return (
            remaining_gain.saved <= max_score.saved * NEGLIGIBLE_SHARE
            and remaining_gain.reused <= max_score.reused * NEGLIGIBLE_SHARE
        )

    partitions = _partition_by_flags(requests)
    needed = {name for partition in partitions for name in partition.store_flags}
    flags = needed.intersection(CACHE_FLAGS).difference(disabled_flags)
    # A TTL beyond the first that exceeds the traffic's duration gains nothing more.
    duration = requests[-1].time - requests[0].time
    ttls = [current.ttl]
    for ttl in _CANDIDATE_TTLS:
        if ttl > ttls[-1] and ttls[-1] <= duration:
            ttls.append(ttl)
    config = current._replace(
        flags=current.flags | flags,
        ttl=ttls[-1],
        ignored=current.ignored | _find_changing_labels(requests, label_names),
    )
    max_score = compute_score(config)

    index = bisect_left(ttls, True, key=lambda ttl: is_sufficient(config._replace(ttl=ttl)))
    config = config._replace(ttl=ttls[index])
    for change in _list_changes(config, current):
        if is_sufficient(_revert_change(config, change, current)):
            config = _revert_change(config, change, current)

    actual = compute_actual_score(requests)
    if not compute_score(config).compute_gain(actual).reused:
        return ScopeAdvice(current, {})
    gains = {
        change: compute_score(config).compute_gain(
            compute_score(_revert_change(config, change, current)), actual
        )
        for change in _list_changes(config, current)
    }
    return ScopeAdvice(config, gains)


def _partition_by_flags(requests: Sequence[ReplayRequest]) -> list[_FlagPartition]:
    """With no capacity limit, keys do not affect each other, so the partitions' scores add up."""
    flags_by_key: dict[int | None, frozenset[str]] = {}
    for request in requests:
        flags = request.profile.store_flags
        if not flags <= flags_by_key.setdefault(request.key, flags):
            flags_by_key[request.key] |= flags
    partitions = {
        flags: _FlagPartition(flags, set(), [], {})
        for flags in dict.fromkeys(flags_by_key.values())
    }
    for request in requests:
        partition = partitions[flags_by_key[request.key]]
        partition.requests.append(request)
        partition.read_flags.add(request.profile.read_flags)
    return list(partitions.values())


def _list_changes(config: ReplayConfig, current: ReplayConfig) -> list[ConfigChange]:
    changes = [ConfigChange("ignore", name) for name in sorted(config.ignored - current.ignored)]
    changes += [ConfigChange("flag", name) for name in sorted(config.flags - current.flags)]
    if config.ttl != current.ttl:
        changes.append(ConfigChange("ttl"))
    return changes


def _revert_change(
    config: ReplayConfig, change: ConfigChange, current: ReplayConfig
) -> ReplayConfig:
    if change.kind == "flag":
        return config._replace(flags=config.flags - {change.name})
    if change.kind == "ignore":
        return config._replace(ignored=config.ignored - {change.name})
    return config._replace(ttl=current.ttl)


def _find_changing_labels(
    requests: Sequence[ReplayRequest], label_names: Mapping[str, str]
) -> set[str]:
    """Return the labels that vary between otherwise equal requests and appear safe to ignore."""
    latest: dict[int | None, ReplayRequest] = {}
    changes: defaultdict[str, int] = defaultdict(int)
    values: defaultdict[str, set[str]] = defaultdict(set)
    for request in requests:
        before = latest.get(request.key, request)
        latest[request.key] = request
        if before.label_values == request.label_values:
            continue
        names = request.profile.labels
        if names == before.profile.labels:
            # The common case, which needs no sets.
            for index, name in enumerate(names):
                old_value, new_value = before.label_values[index], request.label_values[index]
                if old_value != new_value:
                    changes[name] += 2
                    if len(values[name]) < _MIN_LABEL_CARDINALITY:
                        values[name].update((old_value, new_value))
            continue
        for name, value in _get_labels(before) ^ _get_labels(request):
            changes[name] += 1
            if len(values[name]) < _MIN_LABEL_CARDINALITY:
                values[name].add(value)
    changing = [
        name
        for name in changes.keys() & label_names.keys()
        if not may_identify_user(label_names[name])
        and (len(values[name]) >= _MIN_LABEL_CARDINALITY or has_label_name(label_names[name]))
    ]
    changing.sort(key=lambda name: (-changes[name], name))
    return set(changing[:_MAX_LABELS])


def _get_labels(request: ReplayRequest) -> set[tuple[str, str]]:
    # Passing `strict` would triple the cost of `zip`.
    return set(zip(request.profile.labels, request.label_values))  # noqa: B905
