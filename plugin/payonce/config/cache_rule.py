"""A cache rule: the requests that it matches, and the cache options that it sets for them."""

from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from payonce.config.ignored_fields import HEADER_PREFIX, validate_ignored_field
from payonce.config.section import PolicySection, fold_keys
from payonce.formats.base import ServiceType
from payonce.utils.identifiers import hash_sha256
from payonce.utils.units import CaseInsensitive, Seconds

MAX_RULE_TTL = 365 * 86400
# The stores encode a sample's index in one byte.
MAX_SAMPLES = 256
CACHE_FLAGS = (
    *("any_temperature", "streams", "tool_calls", "truncated", "remote_urls"),
    "override_no_store",
)
MATCHERS = ("tenant", "team", "model", "service")


class CacheRule(PolicySection):
    """An unset field falls back to the settings."""

    tenant: str | None = None
    team: str | None = None
    model: str | None = None
    service: Annotated[ServiceType | None, CaseInsensitive] = None
    any_temperature: Annotated[bool | None, CaseInsensitive] = None
    samples: Annotated[int | None, Field(ge=1, le=MAX_SAMPLES)] = None
    streams: Annotated[bool | None, CaseInsensitive] = None
    tool_calls: Annotated[bool | None, CaseInsensitive] = None
    truncated: Annotated[bool | None, CaseInsensitive] = None
    remote_urls: Annotated[bool | None, CaseInsensitive] = None
    override_no_store: Annotated[bool | None, CaseInsensitive] = None
    ttl: Seconds | None = None
    ignore: Annotated[tuple[str, ...], Field(max_length=64)] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _reject_blank_matchers(cls, values: Any, validate: Any) -> Any:
        """A template's unset variable must not turn one tenant's rule into everyone's."""
        rule = validate(values)
        if isinstance(values, dict):
            for name, value in fold_keys(values).items():
                if name in MATCHERS and value is not None and not getattr(rule, name):
                    raise ValueError(f"`{name}` is blank; leave it out to match every {name}")
        return rule

    @model_validator(mode="after")
    def _reject_contradictory_samples(self) -> Self:
        if self.samples and self.any_temperature is False:
            raise ValueError("`samples` reuses sampled responses; remove `any_temperature: false`")
        return self

    @field_validator("service", mode="before")
    @classmethod
    def _normalize_service(cls, service: Any) -> Any:
        if isinstance(service, str):
            return service.strip().lower().removesuffix("s")
        return service

    @field_validator("ttl")
    @classmethod
    def _validate_ttl(cls, ttl: float | None) -> float | None:
        if ttl is not None and ttl > MAX_RULE_TTL:
            raise ValueError("at most 365d")
        return ttl

    @field_validator("ignore", mode="before")
    @classmethod
    def _parse_ignore_list(cls, names: Any) -> Any:
        if isinstance(names, str):
            return names.split(",")
        if isinstance(names, list):
            return [_normalize_ignore_item(name) for name in names]
        return names

    @field_validator("ignore")
    @classmethod
    def _validate_ignore_list(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        cleaned = set()
        for name in filter(None, names):
            kind, colon, header = name.partition(":")
            if colon and f"{kind.strip().lower()}:" == HEADER_PREFIX:
                name = HEADER_PREFIX + header.strip().lower()
            reason = validate_ignored_field(name)
            if reason:
                raise ValueError(f"cannot ignore {name!r}: {reason}")
            cleaned.add(name)
        return tuple(sorted(cleaned))

    @cached_property
    def flags(self) -> dict[str, bool]:
        """The `CACHE_FLAGS` that this rule sets explicitly."""
        return {
            name: getattr(self, name) for name in CACHE_FLAGS if getattr(self, name) is not None
        }

    def matches_request(
        self, tenant_names: set[str | None], team_names: set[str | None], model: str, service: str
    ) -> bool:
        """`tenant_names` and `team_names` contain the caller's id, alias and digest."""
        if self.tenant is not None and tenant_names.isdisjoint(self._tenant_name_variants):
            return False
        if self.team is not None and self.team not in team_names:
            return False
        if self.model is not None and not fnmatchcase(model.lower(), self.model.lower()):
            return False
        return self.service in (None, service)

    @cached_property
    def _tenant_name_variants(self) -> set[str]:
        """A tenant that is an API key is identified by the key's SHA-256."""
        name = self.tenant or ""
        name_variants = {name, hash_sha256(name)}
        if len(name) == 64:
            name_variants.add(name.lower())
        return name_variants


def _normalize_ignore_item(item: Any) -> Any:
    """YAML reads `header: x-session`, with its space, as a mapping."""
    if isinstance(item, dict) and len(item) == 1:
        [(kind, name)] = item.items()
        return f"{kind}:{name}"
    return item
