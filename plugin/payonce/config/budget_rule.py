"""A budget rule, as the policy file and the admin API give it, and the models that it covers."""

import glob
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from payonce.config.section import PolicySection, fold_keys
from payonce.utils.errors import suggest_name
from payonce.utils.identifiers import BUDGET_LEVELS, BudgetLevel
from payonce.utils.lru import memoize
from payonce.utils.units import Usd

BudgetPeriod = Literal["hour", "day", "week", "month"]
LimitAction = Literal["reject", "clamp", "alert"]

# The period of a budget that never resets: a session's, or that of `payonce run`.
NO_PERIOD = "none"

# The model names of a batch whose model is unknown. Every pattern matches it. No client can send
# it, because `build_model_names` returns only lower case. The Redis scripts have the same constant.
ANY_MODEL = "ANY"

_CHOICES = {
    "per": BUDGET_LEVELS,
    "period": get_args(BudgetPeriod),
    "on_limit": get_args(LimitAction),
}
_MAX_MODEL_NAME = 200
# `-2025-10-06`, Vertex's `@20250929` or Bedrock's `-20250929-v1:0`.
_SNAPSHOT_SUFFIX = re.compile(r"(?<=.)[-@]20\d\d-?\d\d-?\d\d(-v\d:\d)?$")
# Bedrock's region and vendor prefix, as in `us.anthropic.claude-sonnet-4-5`.
_DOTTED_PREFIX = re.compile(r"^(?:[a-z-]+[0-9]*\.)+(?=[a-z])")


class BudgetSelector(PolicySection):
    """Identifies a budget. A later rule with the same selector replaces an earlier one."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    per: BudgetLevel
    period: BudgetPeriod | None = None
    name: Annotated[str, Field(max_length=1000)] | None = None
    model: Annotated[str, Field(max_length=_MAX_MODEL_NAME)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _reject_blank_values(cls, values: Any) -> Any:
        """An unset template variable must not turn one team's limit into everyone's."""
        if isinstance(values, dict):
            for key, value in fold_keys(values).items():
                if key in ("name", "model") and not str(value).strip():
                    raise ValueError(f"{key} is blank; leave it out to cover every {key}")
        return values

    @field_validator("per", "period", "on_limit", mode="before", check_fields=False)
    @classmethod
    def _validate_choice(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None:
            return None
        choices = _CHOICES[str(info.field_name)]
        (folded,) = fold_keys({str(value): None})
        if folded not in choices:
            hint = suggest_name(folded, list(choices))
            raise ValueError(f"{str(value)[:50]!r} is not one of {', '.join(choices)}{hint}")
        return folded

    @field_validator("model")
    @classmethod
    def _validate_pattern(cls, model: str | None) -> str | None:
        """Reject a list of patterns: it would be treated as one name and match no model."""
        if model and ("," in model or "|" in model):
            raise ValueError("give one pattern, such as gpt-5*, and another rule for each other")
        return model and model.lower()

    @model_validator(mode="after")
    def _reject_session_period(self) -> Self:
        if self.per == "session" and self.period:
            raise ValueError("a session's budget has no period; leave `period` out")
        return self

    def resolve_period(self, default_period: str) -> str:
        return self.period or (NO_PERIOD if self.per == "session" else default_period)


class BudgetRule(BudgetSelector):
    limit: Usd
    on_limit: LimitAction = "reject"


@memoize(1024)
def build_model_names(*models: str | None) -> str:
    """Return the names that a rule's `model` pattern is matched against, newline-separated."""
    names: set[str] = set()
    for model in filter(None, models):
        # Also match without the provider prefix: `gpt-5*` covers `azure/gpt-5`.
        last_part = _normalize_name(model.rpartition("/")[2])
        for name in (_normalize_name(model), last_part, _DOTTED_PREFIX.sub("", last_part)):
            names.update((name, _SNAPSHOT_SUFFIX.sub("", name)))
    return "\n".join(sorted(names))


def join_model_names(names: str, other_names: str) -> str:
    """Merge two results of `build_model_names`. Known names replace `ANY_MODEL`."""
    if names == ANY_MODEL:
        return other_names or names
    if other_names in (names, ANY_MODEL):
        return names or other_names
    return "\n".join(dict.fromkeys(filter(None, f"{names}\n{other_names}".split("\n"))))


@memoize(4096)
def matches_model_names(patterns: str, names: str) -> bool:
    """Both arguments are newline-separated. Empty `patterns` match every model."""
    if not patterns or names == ANY_MODEL:
        return True
    return any(
        fnmatchcase(name, pattern)
        for pattern in patterns.split("\n")
        for name in filter(None, names.split("\n"))
    )


def find_covered_aliases(pattern: str, aliases: Mapping[str, str]) -> tuple[str, ...]:
    """Return, as escaped patterns, the aliases that resolve to a model that `pattern` matches."""
    targets = {name.lower(): model.lower() for name, model in aliases.items()}
    patterns = []
    for alias in targets:
        resolved = []
        name = alias
        while name in targets and targets[name] not in resolved:
            name = targets[name]
            resolved.append(name)
        if matches_model_names(pattern, build_model_names(*resolved)):
            patterns.append(glob.escape(_normalize_name(alias.rpartition("/")[2])))
    return tuple(patterns)


def _normalize_name(name: str) -> str:
    return name.strip()[:_MAX_MODEL_NAME].lower().encode(errors="replace").decode()
