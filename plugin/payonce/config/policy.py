"""The schema of the policy file."""

import re
from collections import Counter
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from payonce.config.budget_rule import BudgetRule
from payonce.config.cache_rule import CacheRule
from payonce.config.section import PolicySection, fold_keys
from payonce.formats import API_FORMATS
from payonce.utils.errors import suggest_name
from payonce.utils.units import CaseInsensitive, Seconds, Usd

_PRICE_KEY = re.compile(
    r"((input|output)_cost_per_(token|audio_token|image_token|reasoning_token|query|request)"
    r"|(input|output)_cost_per_video_token|cache_read_input_(audio|image)_token_cost"
    r"|cache_(read|creation)_input_token_cost(_above_1hr)?)"
    r"(_above_\d+k_tokens)?(_priority|_flex|_batches)?|max_(input|output)_tokens"
    r"|(search_context|google_maps_grounding)_cost_per_query|citation_cost_per_token"
    r"|file_search_cost_per_1k_calls|code_interpreter_cost_per_session|(input|output)_cost_per_image"
    r"|input_cost_per_(character|second|(audio|video)_per_second)|output_cost_per_second"
)
# Detects a price per million tokens that was entered as a price per token.
_MAX_TOKEN_PRICE = Decimal("0.01")


def validate_prices(prices: dict[str, dict[str, Decimal]]) -> dict[str, dict[str, Decimal]]:
    prices = {model: fold_keys(entry) for model, entry in prices.items()}
    for model, entry in prices.items():
        for key, value in entry.items():
            if not _PRICE_KEY.fullmatch(key):
                common_keys = ["input_cost_per_token", "output_cost_per_token", "max_output_tokens"]
                raise ValueError(f"{model}: unknown key {key!r}{suggest_name(key, common_keys)}")
            if "cost" in key and "token" in key and value > _MAX_TOKEN_PRICE:
                raise ValueError(
                    f"{model}: {key} is the price of one token; "
                    f"for ${value} a million, write {value}e-6"
                )
    return prices


class PromptCachePolicy(PolicySection):
    model: str = "*"
    endpoint_family: Annotated[str | None, CaseInsensitive] = None
    mode: Annotated[Literal["explicit", "implicit", "none"], CaseInsensitive]
    hint: Annotated[Literal["cache_control", "prompt_cache_key"] | None, CaseInsensitive] = None
    ttl: Seconds | None = None
    min_prefix_tokens: int = Field(0, ge=0)
    expected_evidence: tuple[
        Annotated[Literal["cache_read_tokens", "cache_write_tokens"], CaseInsensitive], ...
    ] = ()
    stable_prefix_revision: str | None = None

    @field_validator("endpoint_family")
    @classmethod
    def _validate_family(cls, name: str | None) -> str | None:
        if name is not None and name not in API_FORMATS:
            raise ValueError(f"expected one of {', '.join(API_FORMATS)}")
        return name

    @model_validator(mode="after")
    def _validate_ttl(self) -> Self:
        """Restrict `ttl` only if it is sent in a `cache_control` hint."""
        may_be_sent = self.mode == "explicit" and self.hint != "prompt_cache_key"
        if may_be_sent and self.ttl not in (None, 300, 3600):
            raise ValueError("`cache_control` offers a ttl of 5m or 1h")
        return self


class TenantPolicy(PolicySection):
    budget: Usd


class RevisionPolicy(PolicySection):
    cache: str | None = None
    prompt_builder: str | None = None
    stable_prefix: str | None = None


class FallbackPolicy(PolicySection):
    cache_writes: bool = True


class Policy(PolicySection):
    # LiteLLM's price keys, in US dollars for one token.
    prices: dict[str, dict[str, Usd]] = {}
    aliases: dict[str, str] = {}
    tenants: dict[str, TenantPolicy] = {}
    budgets: tuple[BudgetRule, ...] = ()
    cache: tuple[CacheRule, ...] = ()
    revisions: RevisionPolicy = RevisionPolicy()
    fallback: FallbackPolicy = FallbackPolicy()
    prompt_cache: tuple[PromptCachePolicy, ...] = ()

    @field_validator("prices", "aliases")
    @classmethod
    def _reject_duplicate_models(cls, models: dict[str, Any]) -> dict[str, Any]:
        for name, count in Counter(map(str.lower, models)).most_common(1):
            if count > 1:
                raise ValueError(f"{name!r} appears twice; model names ignore letter case")
        return models

    _validate_prices = field_validator("prices")(validate_prices)

    def find_prompt_cache_policy(self, family: str, *models: str) -> PromptCachePolicy | None:
        """Return the first policy that matches `family` and any name in `models`."""
        for policy in self.prompt_cache:
            if policy.endpoint_family in (None, family) and any(
                fnmatchcase(model.lower(), policy.model.lower()) for model in models
            ):
                return policy
        return None
