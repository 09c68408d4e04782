"""Budget rules from the settings, the policy file and the admin API, and which of them apply."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from payonce.budget.scopes import RULE_DEPENDENT_PERIODS, build_scope, get_stored_period
from payonce.budget.store import TOTAL, BudgetLimit, BudgetTotals
from payonce.config.budget_rule import NO_PERIOD, BudgetRule, LimitAction, matches_model_names
from payonce.config.policy import Policy
from payonce.config.settings import Settings
from payonce.formats.values import Json
from payonce.ledger.digests import KeyedDigests
from payonce.tenants.callers import BudgetAccount
from payonce.tenants.names import get_name_digests, mask_key, may_be_api_key
from payonce.utils.money import to_nanos, to_usd

TOTAL_ACCOUNT = BudgetAccount("total", TOTAL, None, "total")


class ActiveBudgetRule(Struct, frozen=True):
    """The admin API's rules are serialized by field name, so no field may be renamed."""

    per: str
    period: str
    # Nanodollars.
    limit: int
    source: Literal["settings", "policy", "api", "host"]
    model: str = ""
    # None for a rule that applies to every name at its level. An API key is masked.
    name: str | None = None
    # The digests that `name` can refer to.
    digests: tuple[str, ...] = ()
    # The policy file's aliases of the models that `model` matches. Set when the rule is loaded.
    model_aliases: tuple[str, ...] = ()
    on_limit: LimitAction = "reject"

    @property
    def is_enforced(self) -> bool:
        return self.on_limit != "alert"

    @property
    def reset_period(self) -> str | None:
        return None if self.period == NO_PERIOD else self.period

    @property
    def patterns(self) -> str:
        """The first argument of `matches_model_names`."""
        return "\n".join((self.model, *self.model_aliases))

    def to_json(self) -> Json:
        return {
            "per": self.per,
            "name": self.name,
            "model": self.model or None,
            "period": self.reset_period,
            "limit": to_usd(self.limit),
            "on_limit": self.on_limit,
            "source": self.source,
        }


class AppliedBudget(NamedTuple):
    """A rule, applied to one account in one period."""

    rule: ActiveBudgetRule
    account: BudgetAccount
    limit: BudgetLimit

    @classmethod
    def from_rule(
        cls, timestamp: str, rule: ActiveBudgetRule, account: BudgetAccount
    ) -> "AppliedBudget":
        """`timestamp` may end after its hour, or after its date unless `rule` is hourly."""
        scope = build_scope(account.digest, rule.period, timestamp)
        period = get_stored_period(rule.period, timestamp)
        return cls(rule, account, BudgetLimit(scope, period, rule.limit, rule.patterns))

    @property
    def period_name(self) -> str | None:
        """Such as 2027-01-04T14 or 2027-01. None for a budget with no period."""
        if self.rule.period == "hour":
            return f"{self.limit.period}T{self.limit.scope[-2:]}"
        return self.limit.period or None

    @property
    def host_spend(self) -> int:
        """The spend that the host has counted and the store has not. 0 unless it is the host's."""
        return self.rule.limit - self.limit.amount

    def add_host_spend(self, totals: BudgetTotals) -> BudgetTotals:
        return totals._replace(spent=totals.spent + self.host_spend)


class BudgetRuleSet:
    """An immutable, indexed set of rules."""

    def __init__(
        self, rules: Iterable[ActiveBudgetRule], aliases_by_id: Mapping[str, frozenset[str]]
    ) -> None:
        """`aliases_by_id` maps an id's digest to the digests of the aliases that it has had."""
        self.all = tuple(rules)
        self.aliases_by_id = aliases_by_id
        self.named_digests = frozenset(digest for rule in self.all for digest in rule.digests)
        self.levels = {rule.per for rule in self.all}
        self.has_enforced = any(rule.is_enforced for rule in self.all)
        self.has_alerts = not all(rule.is_enforced for rule in self.all)
        # The levels and periods whose scopes are charged in addition to the default ones.
        self.extra_periods = frozenset(
            (rule.per, rule.period)
            for rule in self.all
            if rule.period in RULE_DEPENDENT_PERIODS and rule.per != "session"
        )
        self.model_patterns = {rule.patterns for rule in self.all if rule.model}
        # By level for a rule with no name, else by each digest.
        self._index: dict[str, list[ActiveBudgetRule]] = {}
        for rule in self.all:
            for key in rule.digests or (rule.per,):
                self._index.setdefault(key, []).append(rule)

    def find_account_rules(self, account: BudgetAccount) -> list[ActiveBudgetRule]:
        """Return the rule with the highest precedence for each period and model.

        Alert rules compete only with each other, so that adding one never lifts a limit.
        """
        candidates: list[ActiveBudgetRule] = []
        former_aliases = self.aliases_by_id.get(account.digest, ())
        for key in (account.level, account.digest, account.alias_digest, *former_aliases):
            candidates += self._index.get(key or "", ())
        selected: dict[tuple[str, str, bool], ActiveBudgetRule] = {}
        for rule in sorted(candidates, key=get_precedence):
            selected.setdefault((rule.period, rule.model, rule.is_enforced), rule)
        return list(selected.values())

    def find_budgets(
        self, accounts: Sequence[BudgetAccount], models: str, timestamp: str
    ) -> list[AppliedBudget]:
        return [
            AppliedBudget.from_rule(timestamp, rule, account)
            for account in accounts
            for rule in self.find_account_rules(account)
            if matches_model_names(rule.patterns, models)
        ]


def get_precedence(rule: ActiveBudgetRule) -> tuple[bool, bool, int]:
    """Sort named rules first, then those of the admin API, then by ascending limit."""
    return (rule.name is None, rule.source != "api", rule.limit)


def iter_configured_rules(
    settings: Settings, policy: Policy, digests: KeyedDigests
) -> Iterator[ActiveBudgetRule]:
    period = settings.budget_period
    for level, usd in (("total", settings.budget_total), ("tenant", settings.budget_per_tenant)):
        if usd is not None:
            yield ActiveBudgetRule(level, period, to_nanos(usd), "settings")
    tenant_rules = [
        BudgetRule.model_construct(per="tenant", name=name.strip(), limit=tenant.budget)
        for name, tenant in policy.tenants.items()
    ]
    for rule in (*tenant_rules, *policy.budgets):
        name = rule.name
        name_digests = () if name is None else get_name_digests(digests, rule.per, name)
        if name and may_be_api_key(rule.per, name):
            name = mask_key(name)
        limit = to_nanos(rule.limit)
        yield ActiveBudgetRule(
            rule.per,
            rule.resolve_period(period),
            limit,
            "policy",
            rule.model or "",
            name,
            name_digests,
            on_limit=rule.on_limit,
        )
