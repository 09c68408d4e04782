"""Renders policy file sections with the advice applied."""

import glob
import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from payonce.config.cache_rule import MATCHERS, CacheRule
from payonce.config.policy import Policy
from payonce.reports.advice.prompt_cache import PromptCacheFinding
from payonce.reports.advice.scopes import ALL_TENANTS, RuleOwner, RuleScope
from payonce.reports.advice.search import ScopeAdvice
from payonce.reports.names import NameDirectory
from payonce.tenants.names import ELLIPSIS, build_stored_name
from payonce.utils.formatting import sanitize_text
from payonce.utils.identifiers import hash_sha256

Fields = dict[str, Any]

_SHA256 = re.compile(r"[0-9a-fA-F]{64}")
_SHA256_SUFFIX = re.compile(ELLIPSIS + "[0-9a-f]{8}")
# The name store truncates longer names, and YAML parses `_YAML_NULLS` as null.
_MAX_NAME_LENGTH = 199
_YAML_NULLS = ("~", "null", "Null", "NULL")
_REPLACE_COMMENT = "# Replace your `{}:` section with this one, which includes its entries.\n"
_SAMPLES_COMMENT = "  # This merges samples. To keep N of them distinct, add `samples: N`.\n"
_UNITS = ((86400, "d"), (3600, "h"), (60, "m"))


def render_policy(
    policy: Policy,
    findings: Mapping[RuleScope, ScopeAdvice],
    prompt_caches: Sequence[PromptCacheFinding],
    names: NameDirectory,
) -> str:
    """Render each changed section in full, since the order of its entries matters."""
    sections = ""
    if findings:
        if policy.cache:
            sections += _REPLACE_COMMENT.format("cache")
        sections += "cache:\n" + "".join(_render_cache_rules(policy.cache, findings, names))
    if prompt_caches:
        entries = [
            {"model": glob.escape(item.model), "mode": "explicit", "ttl": item.ttl}
            for item in prompt_caches
        ]
        entries += [item.model_dump(exclude_defaults=True) for item in policy.prompt_cache]
        if policy.prompt_cache:
            sections += _REPLACE_COMMENT.format("prompt_cache")
        sections += "prompt_cache:\n" + "".join(map(_render_entry, entries))
    return sections


def format_duration(seconds: float) -> str:
    for size, unit in _UNITS:
        if seconds and seconds % size == 0:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.3f}".rstrip("0").rstrip(".") + "s"


def format_owner(owner: RuleOwner, names: NameDirectory) -> str:
    if owner == ALL_TENANTS:
        return "every other tenant"
    return f"{owner.level} {sanitize_text(names.get_display_name(owner.level, owner.digest))}"


def _render_cache_rules(
    rules: Sequence[CacheRule], findings: Mapping[RuleScope, ScopeAdvice], names: NameDirectory
) -> list[str]:
    """Render `rules`, inserting each new rule before the existing rule that it narrows."""
    entries = []
    for index, rule in enumerate((*rules, CacheRule())):
        current = rule.model_dump(exclude_defaults=True)
        if rule.tenant:
            current["tenant"] = _redact_api_key(rule.tenant, names)
        is_retained = index < len(rules)
        scopes = sorted(scope for scope in findings if scope.rule_index == index)
        for scope in scopes:
            owner = scope.owner
            fields = current | _get_changed_fields(rule, findings[scope], names)
            comment = ""
            is_named_already = owner.level in current and len(scopes) == 1
            if owner != ALL_TENANTS and not is_named_already:
                fields[owner.level] = _select_rule_name(owner, names)
                if fields[owner.level] != names.get_display_name(owner.level, owner.digest):
                    comment = f"  # {format_owner(owner, names)}\n"
            if any(gain.merged_samples for gain in findings[scope].gains.values()):
                comment += _SAMPLES_COMMENT
            entries.append(comment + _render_entry(_sort_fields(fields)))
            if all(fields.get(name) == current.get(name) for name in MATCHERS):
                is_retained = False
        if is_retained:
            entries.append(_render_entry(current))
    return entries


def _get_changed_fields(rule: CacheRule, finding: ScopeAdvice, names: NameDirectory) -> Fields:
    fields: Fields = {}
    for change in finding.gains:
        if change.kind == "flag":
            fields[change.name] = True
        elif change.kind == "ttl":
            fields["ttl"] = finding.config.ttl
        else:
            name = names.get_level_names("field")[change.name].id
            fields["ignore"] = sorted([*fields.get("ignore", rule.ignore), name])
    return fields


def _select_rule_name(owner: RuleOwner, names: NameDirectory) -> str:
    """Return an alias or ID that matches only `owner`, or else its digest."""
    known = names.get_level_names(owner.level)
    if owner.digest not in known:
        return owner.digest
    name_counts = Counter(item for name in known.values() for item in {name.id, name.alias})
    for name in filter(None, (known[owner.digest].alias, known[owner.digest].id)):
        if name_counts[name] == 1 and _is_usable(name):
            return name
    return owner.digest


def _is_usable(name: str) -> bool:
    if name.startswith(ELLIPSIS):
        # A key's last four characters are not unique.
        return _SHA256_SUFFIX.fullmatch(name) is not None
    is_printable = name.isprintable() and name == name.strip()
    return is_printable and len(name) <= _MAX_NAME_LENGTH and name not in _YAML_NULLS


def _redact_api_key(tenant: str, names: NameDirectory) -> str:
    """Return `tenant`, or its SHA-256 if it is an API key, which must not be printed."""
    if _SHA256.fullmatch(tenant):
        return tenant
    hashed = hash_sha256(tenant)
    is_known_key = (
        not names.get_level_names("tenant")
        .keys()
        .isdisjoint(names.compute_digests("tenant", hashed))
    )
    if is_known_key or build_stored_name("tenant", tenant, None).id != tenant:
        return hashed
    return tenant


def _sort_fields(fields: Fields) -> Fields:
    return {name: fields[name] for name in CacheRule.model_fields if name in fields}


def _render_entry(fields: Fields) -> str:
    if "ttl" in fields:
        fields = {**fields, "ttl": format_duration(fields["ttl"])}
    dumped = yaml.safe_dump([fields], sort_keys=False, width=1000, allow_unicode=True)
    return textwrap.indent(dumped, "  ")
