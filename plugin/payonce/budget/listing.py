"""Budget status for the admin API and the CLI. These functions block on the stores."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from payonce.budget.host_limits import list_host_budgets
from payonce.budget.rule_manager import BudgetRuleManager
from payonce.budget.rules import TOTAL_ACCOUNT, ActiveBudgetRule, AppliedBudget, BudgetRuleSet
from payonce.budget.store import BudgetStore, BudgetTotals
from payonce.formats.values import Json
from payonce.ledger.digests import KeyedDigests
from payonce.tenants.callers import BudgetAccount
from payonce.tenants.names import StoredName, get_name_digests
from payonce.utils.concurrency import run_sync
from payonce.utils.identifiers import hash_sha256
from payonce.utils.money import to_usd

# Small enough that one script does not block Redis for long.
_READ_BATCH_SIZE = 100


class _BudgetRow(NamedTuple):
    budget: AppliedBudget
    totals: BudgetTotals
    has_unknown_name: bool = False

    @property
    def used_fraction(self) -> float:
        limit = self.budget.rule.limit
        return (self.totals.spent + self.totals.pending) / limit if limit else 1

    def get_sort_key(self) -> tuple[float, int, str]:
        return (-self.used_fraction, -self.totals.held, self.budget.account.display_name)

    def to_json(self) -> Json:
        rule, account, _ = self.budget
        return {
            "per": rule.per,
            "name": None if account == TOTAL_ACCOUNT else account.display_name,
            "model": rule.model or None,
            "period": rule.reset_period,
            "current": self.budget.period_name,
            "limit": to_usd(rule.limit),
            **self.totals.to_usd_dict(),
            "remaining": to_usd(max(0, rule.limit - sum(self.totals))),
            "used": self.used_fraction,
            "digest": None if account == TOTAL_ACCOUNT else account.digest,
            "ruleDigest": next(iter(rule.digests), None),
            "unknownName": self.has_unknown_name,
            "rule": rule.to_json(),
        }


def list_budgets(
    store: BudgetStore, manager: BudgetRuleManager, timestamp: str, level: str | None, max_rows: int
) -> Json:
    """List the budgets that are named or in use, in descending order of the fraction used."""
    run_sync(manager.reload_rules())
    manager.sync_aliases()
    selected_rules = (rule for rule in manager.current.all if level in (None, rule.per))
    rules = BudgetRuleSet(selected_rules, manager.current.aliases_by_id)
    names = run_sync(manager.name_store.get_all())
    accounts = [TOTAL_ACCOUNT, *_iter_accounts(names, manager.digests, rules.levels)]
    budgets = [
        AppliedBudget.from_rule(timestamp, rule, account)
        for account in accounts
        for rule in rules.find_account_rules(account)
    ]
    rows = [
        row
        for row in _read_rows(store, budgets)
        if any(row.totals) or row.budget.rule.name or row.budget.account == TOTAL_ACCOUNT
    ]
    host_budgets = [
        each for each in list_host_budgets(names, timestamp) if level in (None, each.rule.per)
    ]
    for budget, totals, _ in _read_rows(store, host_budgets):
        rows.append(_BudgetRow(budget, budget.add_host_spend(totals)))
    rows += _read_unmatched_rules(store, rules, accounts, timestamp)
    top_rows = heapq.nsmallest(max_rows, rows, key=_BudgetRow.get_sort_key)
    return {
        "budgets": [row.to_json() for row in top_rows],
        "count": len(rows),
        "rules": [rule.to_json() for rule in rules.all],
    }


def get_budget_status(
    store: BudgetStore, manager: BudgetRuleManager, timestamp: str, period: str, tenant: str | None
) -> Json:
    """Return the budget of `tenant`, or the total one, preferring a rule with this `period`."""
    run_sync(manager.reload_rules())
    accounts = [TOTAL_ACCOUNT]
    if tenant is not None:
        digests = get_name_digests(manager.digests, "tenant", tenant)
        aliases = (tenant, hash_sha256(tenant))
        names = run_sync(manager.name_store.find_names("tenant", digests, aliases))
        accounts = [
            account
            for account in _iter_accounts(names, manager.digests, {"tenant"})
            if account.digest in digests or account.alias_digest in digests
        ]
        accounts += [BudgetAccount("tenant", digest, None, tenant) for digest in digests]
    candidates = []
    for account in accounts:
        rules = manager.current.find_account_rules(account)
        rules = [rule for rule in rules if rule.is_enforced and not rule.model]
        rule = min(rules, key=lambda rule: rule.period != period, default=None)
        unlimited_rule = ActiveBudgetRule(account.level, period, 0, "settings")
        budget = AppliedBudget.from_rule(timestamp, rule or unlimited_rule, account)
        (totals,) = run_sync(store.get_totals_by_limit([budget.limit]))
        period_name = budget.period_name
        score = (any(totals), bool(rule and rule.name))
        limit = to_usd(rule.limit) if rule else None
        candidates.append((score, {"period": period_name, "limit": limit, **totals.to_usd_dict()}))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _iter_accounts(
    names: Mapping[str, StoredName], digests: KeyedDigests, levels: set[str]
) -> Iterator[BudgetAccount]:
    for digest, name in names.items():
        if name.level in levels:
            alias_digest = digests.hash_name(name.level, name.alias) if name.alias else None
            yield BudgetAccount(name.level, digest, alias_digest, name.display_name)


def _read_unmatched_rules(
    store: BudgetStore, rules: BudgetRuleSet, accounts: list[BudgetAccount], timestamp: str
) -> Iterator[_BudgetRow]:
    """Yield rules whose name is not in the name store. Without spend, it is probably a typo."""
    known_digests = {digest for each in accounts for digest in (each.digest, each.alias_digest)}
    known_digests.update(*(rules.aliases_by_id.get(each.digest, ()) for each in accounts))
    for rule in rules.all:
        if rule.name is None or known_digests.intersection(rule.digests):
            continue
        candidates = [BudgetAccount(rule.per, digest, None, rule.name) for digest in rule.digests]
        if rule in rules.find_account_rules(candidates[0]):
            budgets = [AppliedBudget.from_rule(timestamp, rule, account) for account in candidates]
            totals = max((row.totals for row in _read_rows(store, budgets)), key=sum)
            yield _BudgetRow(budgets[0], totals, has_unknown_name=not any(totals))


def _read_rows(store: BudgetStore, budgets: Sequence[AppliedBudget]) -> Iterator[_BudgetRow]:
    for start in range(0, len(budgets), _READ_BATCH_SIZE):
        batch = budgets[start : start + _READ_BATCH_SIZE]
        totals = run_sync(store.get_totals_by_limit([budget.limit for budget in batch]))
        yield from map(_BudgetRow, batch, totals)
