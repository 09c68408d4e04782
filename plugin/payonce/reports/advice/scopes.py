"""Partitions traffic into scopes, each of which can get its own cache rule."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from payonce.config.cache_rule import CacheRule
from payonce.reports.advice.traffic import ReplayRequest, RequestSource, ReuseProfile
from payonce.reports.names import NameDirectory

# Limits the number of advised rules. Above it, tenants are grouped by team, and the remainder share
# one rule.
MAX_OWNERS = 20


class RuleOwner(NamedTuple):
    """The tenant or team that a rule applies to. `rank` sorts the most specific first."""

    rank: int
    level: str
    digest: str


ALL_TENANTS = RuleOwner(2, "", "")


class RuleScope(NamedTuple):
    # The index of the first matching policy rule, or the rule count if none matches.
    rule_index: int
    owner: RuleOwner


class ScopeResolver:
    """`repeated_requests` can be or cause a cache hit: repeated keys, and embeddings."""

    def __init__(
        self,
        repeated_requests: Sequence[ReplayRequest],
        rules: Sequence[CacheRule],
        names: NameDirectory,
    ) -> None:
        self._rules = rules
        self._scopes: dict[RequestSource, RuleScope] = {}
        self._tenant_names = _map_names_by_digest(names, "tenant", (rule.tenant for rule in rules))
        self._team_names = _map_names_by_digest(names, "team", (rule.team for rule in rules))
        weights: defaultdict[ReuseProfile, int] = defaultdict(int)
        for request in repeated_requests:
            weights[request.profile] += request.cost + 1
        self._is_grouped_by_team = len({profile.source.tenant for profile in weights}) > MAX_OWNERS
        weight_by_owner: Counter[RuleOwner] = Counter()
        for profile, weight in weights.items():
            weight_by_owner[self._get_narrowest_owner(profile.source)] += weight
        self._owners = {owner for owner, _ in weight_by_owner.most_common(MAX_OWNERS)}

    def resolve_scope(self, source: RequestSource) -> RuleScope:
        if source not in self._scopes:
            owner = self._get_narrowest_owner(source)
            if owner not in self._owners:
                owner = ALL_TENANTS
            self._scopes[source] = RuleScope(self._find_rule_index(source), owner)
        return self._scopes[source]

    def get_rule(self, scope: RuleScope) -> CacheRule:
        if scope.rule_index < len(self._rules):
            return self._rules[scope.rule_index]
        return CacheRule()

    def _get_narrowest_owner(self, source: RequestSource) -> RuleOwner:
        if self._is_grouped_by_team and source.team:
            return RuleOwner(1, "team", source.team)
        return RuleOwner(0, "tenant", source.tenant)

    def _find_rule_index(self, source: RequestSource) -> int:
        tenant_names = self._tenant_names[source.tenant] | {source.tenant}
        team_names = self._team_names[source.team] | {source.team}
        for index, rule in enumerate(self._rules):
            if rule.matches_request(tenant_names, team_names, source.model, source.service):
                return index
        return len(self._rules)


def _map_names_by_digest(
    names: NameDirectory, level: str, rule_names: Iterable[str | None]
) -> defaultdict[str | None, set[str | None]]:
    """Map digests to names. Includes `rule_names`, since only an API key's suffix is stored."""
    name_variants: defaultdict[str | None, set[str | None]] = defaultdict(set)
    for digest, name in names.get_level_names(level).items():
        name_variants[digest] |= {name.id, name.alias}
    for user_input in filter(None, rule_names):
        for digest in names.compute_digests(level, user_input):
            name_variants[digest].add(user_input)
    return name_variants
