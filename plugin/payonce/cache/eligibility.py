"""Whether a request may use the cache. Bypass reasons appear in the `Cache-Status` header."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from payonce.cache.controls import CacheControls
from payonce.config.cache_rule import CacheRule
from payonce.config.settings import Settings
from payonce.formats.base import ApiFormat
from payonce.formats.values import Json
from payonce.tenants.callers import Identity, ResolvedCaller
from payonce.tenants.names import build_stored_name
from payonce.utils.identifiers import hash_sha256
from payonce.utils.lru import memoize

_MAX_CACHED_POLICIES = 4096
# The cache flag that allows storing a response with each `uncacheable_reason`.
FLAG_BY_UNCACHEABLE_REASON: dict[str | None, str] = {
    "tool_call": "tool_calls",
    "truncated": "truncated",
}


class CacheConfig(NamedTuple):
    """The cache settings that can change while the service runs."""

    enabled: bool
    skip_streaming: bool
    only_deterministic: bool
    ttl: float


class EffectiveCachePolicy(NamedTuple):
    """The cache settings, overridden by the first cache rule that matches a request."""

    enabled: bool
    flags: frozenset[str]
    multiple_choices: bool
    ttl: float
    ignore: tuple[str, ...] = ()
    # The number of responses that are stored for one sampled request.
    sample_count: int = 1


class CacheabilityInfo(NamedTuple):
    """The properties of a request body that affect its eligibility."""

    streamed: bool = False
    # No setting overrides it. Only `remote_url` has a cache flag, so it is checked last.
    bypass_reason: str | None = None
    sampling_reason: str | None = None
    output_limit: int | None = None


class CachePolicyResolver:
    def __init__(self, rules: Sequence[CacheRule], settings: Settings) -> None:
        self._rules = rules
        self._cache_tool_calls = settings.cache_tool_calls
        self._get_default_policy = lru_cache(8)(self._build_default_policy)
        self._get_caller_policy = memoize(_MAX_CACHED_POLICIES)(self._find_caller_policy)

    def resolve_policy(
        self, config: CacheConfig, caller: ResolvedCaller, model: str, service: str
    ) -> EffectiveCachePolicy:
        if not self._rules:
            return self._get_default_policy(config)
        return self._get_caller_policy(
            config, caller.identity, caller.tenant, caller.team, model, service
        )

    def _build_default_policy(self, config: CacheConfig) -> EffectiveCachePolicy:
        return apply_cache_rule(CacheRule(), config, tool_calls=self._cache_tool_calls)

    def _find_caller_policy(
        self,
        config: CacheConfig,
        identity: Identity,
        tenant_digest: str | None,
        team_digest: str | None,
        model: str,
        service: str,
    ) -> EffectiveCachePolicy:
        tenant_hash = hash_sha256(identity.tenant)
        tenant_names = {identity.tenant, tenant_hash, identity.aliases.get("tenant"), tenant_digest}
        # The id that reports show for a tenant that is an API key.
        tenant_names.add(build_stored_name("tenant", identity.tenant, None).id)
        team_names = {identity.team, identity.aliases.get("team"), team_digest}
        for rule in self._rules:
            if rule.matches_request(tenant_names, team_names, model, service):
                return apply_cache_rule(rule, config, tool_calls=self._cache_tool_calls)
        return self._get_default_policy(config)


def apply_cache_rule(
    rule: CacheRule, config: CacheConfig, *, tool_calls: bool
) -> EffectiveCachePolicy:
    default_flags = {
        "any_temperature": bool(rule.samples) or not config.only_deterministic,
        "streams": not config.skip_streaming,
        "tool_calls": tool_calls,
    }
    flags = frozenset(
        name for name, is_enabled in (default_flags | rule.flags).items() if is_enabled
    )
    ttl = config.ttl if rule.ttl is None else rule.ttl
    multiple_choices = "any_temperature" in flags and default_flags["any_temperature"]
    return EffectiveCachePolicy(
        config.enabled, flags, multiple_choices, ttl, rule.ignore, rule.samples or 1
    )


def assess_cacheability(
    api_format: ApiFormat, body: Json, model: str, streamed: bool, *, omitted_is_zero: bool
) -> CacheabilityInfo:
    temperature, choices, output_limit = api_format.get_sampling_params(body)
    scan = api_format.scan_request(body)
    bypass_reason = None
    sampling_reason = None
    if not api_format.needs_price:
        bypass_reason = "other_route"
    elif body.get("background"):
        bypass_reason = "background"
    elif body.get("store") is True or scan.pointers:
        bypass_reason = "provider_state"
    elif api_format.is_live(scan, model):
        bypass_reason = "server_tools"
    elif api_format.has_media_output(body):
        bypass_reason = "media_output"
    elif scan.has_remote_url:
        bypass_reason = "remote_url"
    if api_format.service == "chat":
        if choices > 1:
            sampling_reason = "multiple_choices"
        elif temperature is None and not omitted_is_zero:
            sampling_reason = "temperature_omitted"
        elif temperature:
            sampling_reason = "temperature"
    return CacheabilityInfo(streamed, bypass_reason, sampling_reason, output_limit)


def get_required_flags(cacheability: CacheabilityInfo, controls: CacheControls) -> list[str]:
    """Return the cache flags that must be enabled for the request to be eligible."""
    flags = []
    if cacheability.bypass_reason == "remote_url":
        flags.append("remote_urls")
    if cacheability.streamed:
        flags.append("streams")
    if cacheability.sampling_reason and not controls.allow_reuse:
        flags.append("any_temperature")
    return flags


def get_bypass_reason(
    cacheability: CacheabilityInfo, controls: CacheControls, policy: EffectiveCachePolicy
) -> str | None:
    flags = policy.flags
    if not policy.enabled:
        return "disabled"
    if controls.salted:
        return "cache_salt"
    if controls.no_store or policy.ttl == 0:
        return "no_store"
    if cacheability.bypass_reason and not (
        cacheability.bypass_reason == "remote_url" and "remote_urls" in flags
    ):
        return cacheability.bypass_reason
    if cacheability.streamed and "streams" not in flags:
        return "streaming"
    if cacheability.sampling_reason == "multiple_choices" and not policy.multiple_choices:
        return cacheability.sampling_reason
    if "any_temperature" in flags or controls.allow_reuse:
        return None
    return cacheability.sampling_reason
