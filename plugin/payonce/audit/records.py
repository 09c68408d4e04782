"""The audit record. The format is stored: add fields, but never rename or redefine one."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from payonce.budget.rules import ActiveBudgetRule, iter_configured_rules
from payonce.config.policy import Policy
from payonce.config.settings import Settings
from payonce.ledger.digests import KeyedDigests
from payonce.ledger.records import AttemptRecord, ReconciliationRecord
from payonce.tenants.names import get_name_digests
from payonce.utils.money import to_usd

AUDIT_SCHEMA = 1

AuditSource = Literal["admin_api", "console", "command", "policy_file", "settings"]
CONFIGURED_SOURCES = ("policy_file", "settings")


class AuditChange(Struct, kw_only=True):
    """No field may contain a caller's name."""

    action: str
    # What was changed, apart from its name.
    target: dict[str, Any] = {}
    # The digests that its name can refer to.
    digests: tuple[str, ...] = ()
    old: Any = None
    new: Any = None


class AuditRecord(AuditChange, kw_only=True):
    schema: int = AUDIT_SCHEMA
    id: str
    time: str
    source: str
    host: str
    # PAYONCE_REDIS_PREFIX, which distinguishes services that share a ledger.
    service: str


SourcedChange = tuple[str, AuditChange]
# The value of each configured item, as the change that would create it.
Configuration = Mapping[bytes, SourcedChange]


def describe_rule_change(old: ActiveBudgetRule | None, new: ActiveBudgetRule | None) -> AuditChange:
    rule = new or old
    assert rule is not None
    target = {"per": rule.per, "period": rule.reset_period, "model": rule.model}
    old_value, new_value = (
        each and {"limit": to_usd(each.limit), "on_limit": each.on_limit} for each in (old, new)
    )
    return AuditChange(
        action="budget",
        target={name: value for name, value in target.items() if value},
        digests=rule.digests,
        old=old_value,
        new=new_value,
    )


def describe_reconciliation(attempt: AttemptRecord, record: ReconciliationRecord) -> AuditChange:
    return AuditChange(
        action="release" if record.settlement_state == "released" else "settle",
        target={"attempt_id": attempt.attempt_id},
        digests=(attempt.tenant,) if attempt.tenant else (),
        old={
            "state": attempt.settlement_state,
            "usd": attempt.exposure_usd or attempt.estimated_cost_usd,
        },
        new={"state": record.settlement_state, "usd": record.cost_usd},
    )


def build_configuration(settings: Settings, policy: Policy, digests: KeyedDigests) -> Configuration:
    """Return the budgets of `settings` and every item of `policy`."""
    # Of two rules for one budget the lower limit applies, so it is written last.
    rules = sorted(iter_configured_rules(settings, policy, digests), key=lambda rule: -rule.limit)
    items: list[SourcedChange] = []
    for rule in rules:
        change = describe_rule_change(None, rule)
        # An alert rule does not replace an enforced one.
        if not rule.is_enforced:
            change.target["on_limit"] = rule.on_limit
        items.append(("settings" if rule.source == "settings" else "policy_file", change))
    items += [("policy_file", change) for change in _iter_policy_items(policy, digests)]
    return {_build_item_key(*item): item for item in items}


def compare_configuration(
    history: Iterable[AuditRecord], configuration: Configuration
) -> list[SourcedChange]:
    """Return the changes from the configuration that `history` results in to `configuration`."""
    recorded: dict[bytes, SourcedChange] = {
        _build_item_key(record.source, record): (record.source, record) for record in history
    }
    changes = []
    for key, (source, item) in {**recorded, **configuration}.items():
        old = recorded[key][1].new if key in recorded else None
        new = item.new if key in configuration else None
        if old != new:
            change = AuditChange(
                action=item.action, target=item.target, digests=item.digests, old=old, new=new
            )
            changes.append((source, change))
    return changes


def _iter_policy_items(policy: Policy, digests: KeyedDigests) -> Iterator[AuditChange]:
    sections = policy.model_dump(mode="json", exclude={"tenants", "budgets"}, exclude_defaults=True)
    for rule in sections.get("cache", ()):
        for level in rule.keys() & {"tenant", "team"}:
            rule[level] = get_name_digests(digests, level, rule[level])[0]
    for section, items in sections.items():
        for key, value in items.items() if isinstance(items, dict) else enumerate(items):
            yield AuditChange(action="policy", target={section: key}, new=value)


def _build_item_key(source: str, change: AuditChange) -> bytes:
    return msgspec.json.encode(
        (source, change.action, change.target, change.digests), order="sorted"
    )
