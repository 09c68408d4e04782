"""Builds ranked advice from recorded traffic and the current configuration."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from decimal import Decimal
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from payonce.cache.eligibility import CacheConfig, apply_cache_rule
from payonce.config.cache_rule import CacheRule
from payonce.config.ignored_fields import is_ignored
from payonce.config.policy import Policy
from payonce.config.settings import Settings
from payonce.pricing.prices import PriceResolver, PriceTable
from payonce.reports.advice import items
from payonce.reports.advice.bounded_cache import CacheCapacity
from payonce.reports.advice.items import AdviceItem
from payonce.reports.advice.policy_text import format_owner, render_policy
from payonce.reports.advice.prompt_cache import PromptCacheFinding, find_prompt_cache_savings
from payonce.reports.advice.replay import (
    CacheSimulator,
    ReplayConfig,
    ReplayScore,
    compute_actual_score,
)
from payonce.reports.advice.scopes import RuleScope, ScopeResolver
from payonce.reports.advice.search import NEGLIGIBLE_SHARE, ScopeAdvice, find_best_config
from payonce.reports.advice.traffic import (
    RecordedTraffic,
    ReplayRequest,
    RequestSource,
    ReuseProfile,
)
from payonce.reports.names import NameDirectory
from payonce.tenants.field_names import LEVEL as FIELD
from payonce.utils.money import to_usd

_HEADROOM_FACTOR = 1.25
_GIB = 1 << 30


class AdviceReport(Struct):
    # The first item is the total. The rest are sorted by saving.
    items: list[AdviceItem]
    # Environment variable assignments, and sections of the policy file.
    variables: list[str]
    policy: str
    notes: list[str]
    requests: int
    spent_usd: str | None


class _TrafficReplay(NamedTuple):
    """One configuration with no capacity limit, and at the configured capacity."""

    unbounded: CacheSimulator
    max_score: ReplayScore
    bounded: CacheSimulator
    score: ReplayScore


class CacheAdvisor:
    def __init__(
        self, traffic: RecordedTraffic, settings: Settings, policy: Policy, names: NameDirectory
    ) -> None:
        self._traffic = traffic
        self._settings = settings
        self._policy = policy
        self._names = names
        self._labels = {digest: name.id for digest, name in names.get_level_names(FIELD).items()}
        self._capacity = CacheCapacity(settings.cache_max_size, settings.cache_max_bytes)
        repeated = _select_repeated(traffic.requests)
        self._scopes = ScopeResolver(repeated, policy.cache, names)
        self._current_configs: dict[int, ReplayConfig] = {}
        self._findings = self._search_scopes(repeated)

    def build_advice(self) -> AdviceReport:
        traffic = self._traffic
        actual = compute_actual_score(traffic.requests)
        current = self._replay_traffic(self._get_current_config)
        with_defaults = current.score
        baselines = [actual]
        if not traffic.disabled_mode:
            baselines.append(with_defaults)
        advised = self._replay_traffic(self._get_advised_config) if self._findings else current
        replay, score, size_gain = _choose_capacity(advised, actual)
        gain = score.compute_gain(*baselines)

        ranked: list[AdviceItem] = []
        variables: list[str] = []
        findings = self._findings if gain.reused else {}
        if traffic.disabled_mode and gain.reused:
            ranked.append(
                items.build_enable_item(traffic, gain, with_defaults.compute_gain(actual))
            )
            variables.append("PAYONCE_CACHE_ENABLED=true")
        for scope, finding in findings.items():
            ranked += self._build_rule_items(scope, finding)
        if size_gain.reused and gain.reused:
            sizes = _build_size_variables(replay.required_capacity, self._capacity)
            ranked.append(items.build_size_item(sizes, size_gain))
            variables += sizes
        prompt_caches = self._find_prompt_cache_savings(replay.calls)
        ranked += map(items.build_prompt_cache_item, prompt_caches)
        if ranked and traffic.disabled_mode == "observe":
            variables.insert(0, "PAYONCE_MODE=enforce")

        ranked += items.list_prefix_change_items(traffic)
        ranked.sort(key=lambda item: (-Decimal(item.saving_usd or 0), -item.hits))
        gain = gain._replace(saved=gain.saved + sum(saving.saved for saving in prompt_caches))
        spent = None if traffic.spent is None else to_usd(traffic.spent)
        return AdviceReport(
            items=[items.build_item("All the advice together", gain, ""), *ranked],
            variables=variables,
            policy=render_policy(self._policy, findings, prompt_caches, self._names),
            notes=items.list_caveats(traffic),
            requests=traffic.request_count,
            spent_usd=spent,
        )

    def _search_scopes(self, repeated: list[ReplayRequest]) -> dict[RuleScope, ScopeAdvice]:
        by_scope: defaultdict[RuleScope, list[ReplayRequest]] = defaultdict(list)
        by_profile: dict[ReuseProfile, list[ReplayRequest]] = {}
        for request in repeated:
            profile = request.profile
            if profile not in by_profile:
                by_profile[profile] = by_scope[self._scopes.resolve_scope(profile.source)]
            by_profile[profile].append(request)
        findings = {}
        for scope, requests in sorted(by_scope.items()):
            rule = self._scopes.get_rule(scope)
            if rule.ttl == 0:
                continue
            disabled_flags = {name for name, is_on in rule.flags.items() if not is_on}
            finding = find_best_config(
                requests, self._get_scope_config(scope), disabled_flags, self._labels
            )
            if finding.gains:
                findings[scope] = finding
        return findings

    def _replay_traffic(
        self, get_config: Callable[[RequestSource], ReplayConfig]
    ) -> _TrafficReplay:
        """Run the eviction code only if an entry would be evicted before its last hit."""
        requests = self._traffic.requests
        unbounded = CacheSimulator(get_config)
        max_score = unbounded.replay_requests(requests)
        if not _build_size_variables(unbounded.required_capacity, self._capacity):
            return _TrafficReplay(unbounded, max_score, unbounded, max_score)
        bounded = CacheSimulator(get_config, self._capacity)
        return _TrafficReplay(unbounded, max_score, bounded, bounded.replay_requests(requests))

    def _get_scope_config(self, scope: RuleScope) -> ReplayConfig:
        if scope.rule_index not in self._current_configs:
            self._current_configs[scope.rule_index] = self._build_config(
                self._scopes.get_rule(scope)
            )
        return self._current_configs[scope.rule_index]

    def _build_config(self, rule: CacheRule) -> ReplayConfig:
        settings = self._settings
        cache_config = CacheConfig(
            True,
            settings.cache_skip_streaming,
            settings.cache_only_deterministic,
            settings.cache_ttl,
        )
        effective = apply_cache_rule(rule, cache_config, tool_calls=settings.cache_tool_calls)
        ignored: frozenset[str] = frozenset()
        if rule.ignore:
            labels = self._labels.items()
            ignored = frozenset(digest for digest, name in labels if is_ignored(name, rule.ignore))
        return ReplayConfig(effective.flags, effective.ttl, ignored, effective.sample_count)

    def _get_current_config(self, source: RequestSource) -> ReplayConfig:
        return self._get_scope_config(self._scopes.resolve_scope(source))

    def _get_advised_config(self, source: RequestSource) -> ReplayConfig:
        scope = self._scopes.resolve_scope(source)
        if scope in self._findings:
            return self._findings[scope].config
        return self._get_scope_config(scope)

    def _build_rule_items(self, scope: RuleScope, finding: ScopeAdvice) -> list[AdviceItem]:
        owner = format_owner(scope.owner, self._names)
        if scope.rule_index < len(self._policy.cache):
            owner += f" under your rule {scope.rule_index + 1}"
        return [
            items.build_rule_item(
                change, finding.config, owner, self._labels.get(change.name, ""), gain
            )
            for change, gain in finding.gains.items()
        ]

    def _find_prompt_cache_savings(self, requests: list[ReplayRequest]) -> list[PromptCacheFinding]:
        if not requests:
            return []
        prices = PriceResolver(self._policy, PriceTable(self._settings))
        return find_prompt_cache_savings(requests, self._policy, prices)


def _choose_capacity(
    replay: _TrafficReplay, actual: ReplayScore
) -> tuple[CacheSimulator, ReplayScore, ReplayScore]:
    """Return the simulator with the advised capacity, its score, and the gain from resizing."""
    max_score = replay.max_score
    remaining_gain = max_score.compute_gain(replay.score, actual)
    if (
        remaining_gain.saved <= max_score.saved * NEGLIGIBLE_SHARE
        and remaining_gain.reused <= max_score.reused * NEGLIGIBLE_SHARE
    ):
        return replay.bounded, replay.score, ReplayScore()
    return replay.unbounded, max_score, remaining_gain


def _select_repeated(requests: list[ReplayRequest]) -> list[ReplayRequest]:
    """Return the requests that can be or cause a hit: repeated keys, and embeddings."""
    counts = Counter(map(attrgetter("key"), requests))
    del counts[None]
    return [request for request in requests if counts[request.key] > 1 or request.inputs]


def _build_size_variables(needed: CacheCapacity, capacity: CacheCapacity) -> list[str]:
    variables = []
    if needed.responses > capacity.responses:
        size = math.ceil(needed.responses * _HEADROOM_FACTOR)
        step = 10 ** max(len(str(size)) - 2, 0)
        variables.append(f"PAYONCE_CACHE_MAX_SIZE={math.ceil(size / step) * step}")
    if needed.bytes > capacity.bytes:
        size = math.ceil(needed.bytes * _HEADROOM_FACTOR / _GIB)
        variables.append(f"PAYONCE_CACHE_MAX_BYTES={size}GiB")
    return variables
