"""Budgets that the host stores, such as LiteLLM's `max_budget`.

The host's spend lags behind. So a budget counts payonce's own spend, which is current, plus the
largest recent difference between the host's spend and payonce's.
"""

from collections.abc import Iterator, Mapping
from hashlib import sha256

import msgspec
from msgspec import Struct

from payonce.budget.rules import ActiveBudgetRule, AppliedBudget
from payonce.budget.store import BudgetStore
from payonce.ledger.digests import KeyedDigests
from payonce.ledger.writer import get_period_name
from payonce.tenants.callers import BudgetAccount, HostLimit, ResolvedCaller, get_limit_scope
from payonce.tenants.names import NameStore, NameWriter, StoredName, build_stored_name
from payonce.utils.lru import ThreadSafeLRUCache

# LiteLLM writes its spend within about a minute.
_MAX_LAG_SECONDS = 120
# The level of the name store that contains `_HostBudgetSnapshot` values.
_SNAPSHOT_LEVEL = "host_budget"


class _HostBudgetSnapshot(Struct, frozen=True):
    """A host's budget as of its last paid request, stored for `payonce budgets`."""

    rule: ActiveBudgetRule
    scope: str
    # The digest whose name is displayed. The snapshot itself contains no name.
    name_digest: str
    day: str
    # `rule.limit` minus the spend that only the host has counted.
    amount: int


class HostBudgetTracker:
    def __init__(self, store: BudgetStore, name_store: NameStore) -> None:
        self._store = store
        self._writer = NameWriter(name_store)
        self._last_spent = ThreadSafeLRUCache[int](10_000)

    async def build_budgets(
        self, caller: ResolvedCaller, digests: KeyedDigests, day: str
    ) -> list[AppliedBudget]:
        """Return a budget for each enforced limit of `caller`."""
        budgets = []
        for limit in caller.limits:
            # A team member's id contains the user's id, which is stored only under its own digest.
            name_level, entity_id = limit.level, limit.id
            if limit.level == "team_member" and caller.identity.user:
                name_level, entity_id = "user", caller.identity.user
            name_digest = digests.hash_name(name_level, entity_id)
            name = build_stored_name(name_level, entity_id, None)
            display_name = next(
                (each.display_name for each in caller.accounts if each.digest == name_digest), None
            )
            if display_name is None:
                self._writer.add_if_changed(name_digest, name)
            scope = get_limit_scope(caller, limit, digests)
            account = BudgetAccount(limit.level, scope, None, display_name or name.display_name)
            budget = await self._build_budget(limit, account, day)
            snapshot = _HostBudgetSnapshot(
                budget.rule, scope, name_digest, day, budget.limit.amount
            )
            key = sha256(f"{_SNAPSHOT_LEVEL} {scope} {limit.duration}".encode()).hexdigest()
            self._writer.add_if_changed(
                key, StoredName(_SNAPSHOT_LEVEL, msgspec.json.encode(snapshot).decode())
            )
            if limit.is_enforced:
                budgets.append(budget)
        return budgets

    def flush_snapshots(self) -> None:
        self._writer.flush()

    async def _build_budget(
        self, limit: HostLimit, account: BudgetAccount, day: str
    ) -> AppliedBudget:
        budget = AppliedBudget.from_rule(
            day, ActiveBudgetRule(limit.level, limit.period, limit.limit, "host"), account
        )
        period = budget.limit.period
        key = f"host {account.digest} {period} {limit.window}{limit.duration}"
        was_reset = False
        if period not in limit.offsets:
            was_reset = limit.spent < (self._last_spent.get(key) or 0)
            self._last_spent.put(key, limit.spent)
            totals = await self._store.get_totals(account.digest, period)
            limit.offsets[period] = limit.spent - totals.spent
        offset = limit.offsets[period]
        previous = await self._store.set_marker(key, offset, _MAX_LAG_SECONDS, replace=was_reset)
        if previous is not None and not was_reset:
            offset = max(offset, previous)
        return budget._replace(limit=budget.limit._replace(amount=limit.limit - offset))


def list_host_budgets(names: Mapping[str, StoredName], day: str) -> Iterator[AppliedBudget]:
    """Yield the host's budgets that had a paid request in the period that contains `day`."""
    for entry in names.values():
        if entry.level != _SNAPSHOT_LEVEL:
            continue
        snapshot = msgspec.json.decode(entry.id, type=_HostBudgetSnapshot)
        name = names.get(snapshot.name_digest)
        display_name = name.display_name if name else snapshot.name_digest
        rule = snapshot.rule
        budget = AppliedBudget.from_rule(
            day, rule, BudgetAccount(rule.per, snapshot.scope, None, display_name)
        )
        if budget.limit.period == get_period_name(snapshot.day, rule.period):
            yield budget._replace(limit=budget.limit._replace(amount=snapshot.amount))
