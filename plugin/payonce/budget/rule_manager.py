"""Reloads the active budget rules, and changes the admin API's rules for every worker."""

import itertools
import threading
from collections.abc import Collection, Iterable, Mapping

import msgspec

from payonce.budget.aliases import AliasHistory
from payonce.budget.rules import (
    ActiveBudgetRule,
    BudgetRuleSet,
    get_precedence,
    iter_configured_rules,
)
from payonce.budget.store import RuleStore
from payonce.config.budget_rule import NO_PERIOD, BudgetRule, BudgetSelector, find_covered_aliases
from payonce.config.policy import Policy
from payonce.config.settings import Settings
from payonce.ledger.digests import KeyedDigests
from payonce.tenants.callers import BudgetAccount
from payonce.tenants.names import (
    ELLIPSIS,
    NameStore,
    StoredName,
    get_name_digests,
    mask_key,
    may_be_api_key,
)
from payonce.utils.errors import StoreError
from payonce.utils.money import to_nanos

MAX_API_RULES = 10_000

_decode_rule = msgspec.json.Decoder(ActiveBudgetRule).decode


class RuleError(Exception):
    """A rule change was rejected. The active rules are unchanged."""


class _ResolvedName(msgspec.Struct):
    """The name in a rule, resolved against the name store."""

    # Masked if it may be an API key.
    name: str | None = None
    digests: tuple[str, ...] = ()
    # `digests`, plus the alias's digest if the name is an id, or the id's if it is an alias.
    equivalent_digests: frozenset[str] = frozenset()
    is_known: bool = True


class BudgetRuleManager:
    def __init__(self, store: RuleStore, name_store: NameStore, settings: Settings) -> None:
        stored_rules = store.get_last_known()
        # False until the admin API's rules have been read once.
        self.is_loaded = stored_rules is not None
        # A new, unique value after each change to `current` or to the alias history.
        self.version = 0
        self._versions = itertools.count(1)
        self.name_store = name_store
        self._store = store
        self._settings = settings
        self._stored_rules: Mapping[str, str] = stored_rules or {}
        # The maintenance thread and an admin route may both rebuild the rule set.
        self._lock = threading.Lock()
        self._alias_history = AliasHistory(name_store)
        self._local_rules: tuple[BudgetRule, ...] = ()
        self.apply_policy(Policy(), KeyedDigests(b""))

    def add_local_rule(self, rule: BudgetRule) -> None:
        """Enforce `rule` in this process alone, and with no period unless it has one."""
        self._local_rules += (rule.model_copy(update={"period": rule.period or NO_PERIOD}),)
        self.apply_policy(self._policy, self.digests)

    def apply_policy(self, policy: Policy, digests: KeyedDigests) -> None:
        self.digests = digests
        self._policy = policy
        policy = policy.model_copy(update={"budgets": (*policy.budgets, *self._local_rules)})
        self._configured_rules = list(iter_configured_rules(self._settings, policy, digests))
        self._rebuild_rule_set()

    async def reload_rules(self) -> None:
        try:
            self._apply_stored_rules(await self._store.get_all())
        except StoreError:
            # A backup may have become readable since start-up.
            if (stored_rules := self._store.get_last_known()) is not None:
                self._apply_stored_rules(stored_rules)
            raise

    def record_aliases(self, accounts: Iterable[BudgetAccount]) -> None:
        if self._alias_history.record_accounts(accounts, self.current.named_digests):
            self.version = next(self._versions)

    def sync_aliases(self) -> None:
        """Load and save the alias history. It blocks, so call it outside the event loop."""
        if self._alias_history.load_aliases(self.digests, self.current.named_digests):
            self.version = next(self._versions)
        self._alias_history.flush_aliases()

    async def put_rule(self, requested: BudgetRule) -> tuple[ActiveBudgetRule, bool]:
        """Return the stored rule, and whether any request has used its name."""
        await self.reload_rules()
        resolved = await self._resolve_name(requested)
        period = requested.resolve_period(self._settings.budget_period)
        limit = to_nanos(requested.limit)
        model = requested.model or ""
        rule = ActiveBudgetRule(
            requested.per,
            period,
            limit,
            "api",
            model,
            resolved.name,
            resolved.digests,
            on_limit=requested.on_limit,
        )
        replaced = self._find_replaced_rules(requested, resolved, period)
        if len(self._stored_rules) >= MAX_API_RULES and not replaced:
            raise RuleError(
                f"the admin API's limit of {MAX_API_RULES} rules is reached; "
                "add further rules to the policy file"
            )
        key = _build_rule_key(rule)
        await self._store.put(key, msgspec.json.encode(rule).decode())
        await self._remove_rules([old for old in replaced if _build_rule_key(old) != key])
        return rule, resolved.is_known

    async def preview_rule(self, requested: BudgetRule) -> tuple[ActiveBudgetRule | None, bool]:
        """Return the rule that `requested` would supersede, and whether its name is known."""
        await self.reload_rules()
        resolved = await self._resolve_name(requested)
        period = requested.resolve_period(self._settings.budget_period)
        digests = resolved.equivalent_digests
        replaced = self._find_replaced_rules(requested, resolved, period)
        # A rule for an unknown name supersedes no rule that has applied to any request.
        candidates = [
            rule
            for rule in self.current.all
            if (rule.per, rule.period, rule.model) == (requested.per, period, requested.model or "")
            and (digests.intersection(rule.digests) if rule.name else resolved.is_known)
            and (rule.is_enforced == (requested.on_limit != "alert") or rule in replaced)
        ]
        return min(candidates, key=get_precedence, default=None), resolved.is_known

    async def delete_rule(self, selector: BudgetSelector) -> list[ActiveBudgetRule]:
        await self.reload_rules()
        rules = self._find_api_rules(selector, await self._resolve_name(selector))
        # Without a period, the selector means its only matching rule, or else the default period.
        if selector.period or len(rules) > 1:
            period = selector.resolve_period(self._settings.budget_period)
            rules = [rule for rule in rules if rule.period == period]
        await self._remove_rules(rules)
        return rules

    async def _remove_rules(self, rules: list[ActiveBudgetRule]) -> None:
        for rule in rules:
            await self._store.put(_build_rule_key(rule), None)
        await self.reload_rules()

    def _find_replaced_rules(
        self, requested: BudgetRule, resolved: _ResolvedName, period: str
    ) -> list[ActiveBudgetRule]:
        """Raise RuleError if `requested` is an alert rule that would replace an enforced one."""
        rules = [old for old in self._find_api_rules(requested, resolved) if old.period == period]
        if requested.on_limit == "alert" and any(old.is_enforced for old in rules):
            raise RuleError(
                "an alert rule would replace this budget's enforced rule and lift its limit; "
                "delete that rule first, or add the alert rule to the policy file"
            )
        return rules

    def _find_api_rules(
        self, selector: BudgetSelector, resolved: _ResolvedName
    ) -> list[ActiveBudgetRule]:
        """Return the admin API's rules with this level, name and model, in any period."""
        return [
            rule
            for rule in self.current.all
            if (rule.source, rule.per, rule.model) == ("api", selector.per, selector.model or "")
            and (
                (rule.name is None and resolved.name is None)
                or resolved.equivalent_digests.intersection(rule.digests)
            )
        ]

    async def _resolve_name(self, selector: BudgetSelector) -> _ResolvedName:
        level = selector.per
        name = selector.name
        if name is None:
            return _ResolvedName()
        rules = (rule for rule in self.current.all if rule.per == level and name in rule.digests)
        # A digest from the budget listing, which is unique where a masked key or an alias is not.
        named_rule = next(rules, None)
        if named_rule and named_rule.name:
            name = named_rule.name
        digests = get_name_digests(self.digests, level, name)
        rule_digests = named_rule.digests if named_rule else ()
        name_variants = (name, name.replace("...", ELLIPSIS))
        names = await self.name_store.find_names(
            level, (name, *digests, *rule_digests), name_variants
        )
        alias_matches = [digest for digest, each in names.items() if each.alias == name]
        if rule_digests:
            digests = rule_digests
        elif name in names:
            name, digests = names[name].id, (name,)
        elif ELLIPSIS in name.replace("...", ELLIPSIS) and digests[0] not in names:
            digests = self._resolve_masked_key(level, name, names)
            alias_matches = []
        elif digests[0] in names:
            name = names[digests[0]].id
        elif not alias_matches:
            # `may_be_api_key` is a heuristic, so also look up the name's SHA-256.
            is_known_key = any(digest in names for digest in digests[1:])
            if level == "key" or is_known_key or may_be_api_key(level, name):
                name = mask_key(name)

        equivalent_digests = set(digests)
        matches = alias_matches + [digest for digest in digests if digest in names]
        if len(matches) == 1:
            alias = names[matches[0]].alias
            equivalent_digests.add(matches[0])
            if alias:
                names = await self.name_store.find_names(level, (), (alias,))
                if sum(each.alias == alias for each in names.values()) == 1:
                    equivalent_digests.add(self.digests.hash_name(level, alias))
        return _ResolvedName(name, digests, frozenset(equivalent_digests), is_known=bool(matches))

    def _resolve_masked_key(
        self, level: str, name: str, names: dict[str, StoredName]
    ) -> tuple[str, ...]:
        """Return the digests of the only key whose masked form is `name`."""
        name_variants = (name, name.replace("...", ELLIPSIS))
        matches: set[tuple[str, ...]] = {
            (digest,) for digest, each in names.items() if each.display_name in name_variants
        } or {
            rule.digests
            for rule in self.current.all
            if rule.per == level and rule.name in name_variants
        }
        if len(matches) != 1:
            raise RuleError(
                f"{name!r} matches {len(matches)} {level}s; pass the full key or its SHA-256"
            )
        return matches.pop()

    def _apply_stored_rules(self, stored_rules: Mapping[str, str]) -> None:
        if stored_rules is not self._stored_rules:
            self._stored_rules = stored_rules
            self._rebuild_rule_set()
        self.is_loaded = True

    def _rebuild_rule_set(self) -> None:
        with self._lock:
            rules = [*self._configured_rules, *map(_decode_rule, self._stored_rules.values())]
            aliases = {
                pattern: find_covered_aliases(pattern, self._policy.aliases)
                for pattern in {rule.model for rule in rules if rule.model}
            }
            rules = [
                msgspec.structs.replace(rule, model_aliases=aliases.get(rule.model, ()))
                for rule in rules
            ]
            self.current = BudgetRuleSet(rules, self._alias_history.aliases_by_id)
            self.version = next(self._versions)


async def remove_rule_names(store: RuleStore, digests: Collection[str]) -> int:
    """Replace the name of each rule for `digests` with its digest, and return the rule count.

    Rules match by digest, so they stay in force.
    """
    rule_count = 0
    for key, text in (await store.get_all()).items():
        rule = _decode_rule(text)
        if any(digest in digests for digest in rule.digests):
            unnamed = msgspec.structs.replace(rule, name=rule.digests[0])
            await store.put(key, msgspec.json.encode(unnamed).decode())
            rule_count += 1
    return rule_count


def _build_rule_key(rule: ActiveBudgetRule) -> str:
    return " ".join((rule.per, *rule.digests[:1], rule.period, rule.model))
