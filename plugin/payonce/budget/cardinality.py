"""Limits the store rows that client-chosen end users, tags, sessions and models create in a day.

Above the limit, a worker distinguishes only the names that the active rules distinguish. End users
are limited only in Redis: on disk, a row is smaller than the attempt's ledger record.
"""

from collections import defaultdict

from msgspec.structs import replace

from payonce.budget.rules import BudgetRuleSet
from payonce.config.budget_rule import matches_model_names
from payonce.ledger.records import AttemptRecord
from payonce.tenants.callers import BudgetAccount, ResolvedCaller
from payonce.utils.lru import ThreadSafeLRUCache

MAX_NAMES_PER_LEVEL = 1000
MAX_MODELS_PER_TENANT = 200
# Across all tenants.
_MAX_MODEL_HASHES = 100_000


class CardinalityLimiter:
    def __init__(self, *, limit_end_users: bool) -> None:
        self._limit_end_users = limit_end_users
        self._digests_by_group = defaultdict[str, set[str]](set)
        self._models_by_tenant = ThreadSafeLRUCache[set[int]](_MAX_MODEL_HASHES)
        # For each set of matching patterns, the first models that exceeded the limit.
        self._representatives: dict[frozenset[str], str] = {frozenset(): ""}

    def remove_untracked_names(
        self, record: AttemptRecord, caller: ResolvedCaller, rules: BudgetRuleSet
    ) -> AttemptRecord:
        """Return `record` without the names for which the store should keep no totals."""
        if record.end_user and not self._admit_end_user(record.end_user, caller, rules):
            record = replace(record, end_user=None)
        if caller.session and not self._admit_account(caller.session, rules):
            record = replace(record, session=None)
        if record.tags:
            accounts = (account for account in caller.accounts if account.level == "tag")
            tags = tuple(each.digest for each in accounts if self._admit_account(each, rules))
            record = replace(record, tags=tags)
        return record

    def _admit_end_user(self, digest: str, caller: ResolvedCaller, rules: BudgetRuleSet) -> bool:
        if not self._limit_end_users or "end_user" in rules.levels:
            return True
        has_host_limit = any(limit.level == "end_user" for limit in caller.limits)
        return has_host_limit or self.admit_digest("end_user", digest)

    def _admit_account(self, account: BudgetAccount, rules: BudgetRuleSet) -> bool:
        is_admitted = self.admit_digest(account.level, account.digest)
        return is_admitted or bool(rules.find_account_rules(account))

    def admit_digest(self, group: str, digest: str) -> bool:
        """Return whether `digest` is among the first `MAX_NAMES_PER_LEVEL` of `group`."""
        digests = self._digests_by_group[group]
        if len(digests) < MAX_NAMES_PER_LEVEL:
            digests.add(digest)
        return digest in digests

    def resolve_models(
        self, models: str, tenant: str | None, rules: BudgetRuleSet, *, is_priced: bool
    ) -> str:
        """Return `models`, or above the limit a representative that matches the same rules."""
        # Unpriced models have their own quota, so that invalid names cannot displace priced ones.
        key = (tenant, is_priced)
        model_hashes = self._models_by_tenant.get(key) or set()
        if hash(models) in model_hashes:
            return models
        if len(model_hashes) < MAX_MODELS_PER_TENANT:
            model_hashes.add(hash(models))
            self._models_by_tenant.put(key, model_hashes, len(model_hashes))
            return models
        patterns = _find_matching_patterns(models, rules)
        representative = self._representatives.setdefault(patterns, models)
        if _find_matching_patterns(representative, rules) != patterns:
            # A newer rule distinguishes `models` from `representative`.
            representative = self._representatives[patterns] = models
        return representative


def _find_matching_patterns(models: str, rules: BudgetRuleSet) -> frozenset[str]:
    return frozenset(
        pattern for pattern in rules.model_patterns if matches_model_names(pattern, models)
    )
