"""The price of one model, and the interface of a price table."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

from payonce.formats.values import Json
from payonce.pricing.periods import OffPeakSchedule
from payonce.pricing.rates import UNIT, RateKey, RateTable, TokenRates, resolve_rates

# The values of `service_tier` that providers use for the tier without a price suffix.
STANDARD_TIERS = frozenset({None, "", "default", "standard", "auto"})
_TIER_ALIASES = {"fast": "priority", "batch": "batches"}


class PriceMarkup(NamedTuple):
    """A host's combined discount and margin, in `UNIT`s."""

    factor: int = UNIT
    fixed: int = 0
    # The part of `factor` that the provider grants, and so the only part that its bill shows.
    discount_factor: int = UNIT


NO_MARKUP = PriceMarkup()


class PriceRevision(NamedTuple):
    """The parts of a `pricing_revision`, which is `SOURCE:DIGEST[+markup][@REGION]`."""

    source: str
    has_markup: bool
    region: str | None


def parse_revision(revision: str | None) -> PriceRevision:
    name, _, region = (revision or "").partition("@")
    return PriceRevision(name.partition(":")[0], name.endswith("+markup"), region or None)


class PriceSource(Protocol):
    """A price table in LiteLLM's format."""

    def get_entry(self, name: str) -> Json | None: ...

    def get_version(self, names: tuple[str, ...]) -> object:
        """Return a value that changes when the entries in `names` or the markups change."""
        ...

    def get_markup(self, provider: str, model: str, region: str | None, /) -> PriceMarkup: ...


@dataclass(frozen=True)
class ModelPrice:
    model: str
    revision: str = ""
    # The operator configured this price, so it overrides a cost that the provider reports.
    is_operator_defined: bool = False
    # The policy file states rates, and not only fees or limits.
    has_policy_rates: bool = False
    provider: str | None = None
    region: str | None = None
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None
    # The tokens of a system prompt that the provider adds, if the table lists one.
    hidden_prompt_tokens: int = 0
    rate_table: RateTable = field(default_factory=dict)
    # Rate changes with their start timestamps, in chronological order.
    scheduled: tuple[tuple[float, RateTable], ...] = ()
    off_peak: tuple[OffPeakSchedule, RateTable] | None = None
    # Keyed by search context size: low, medium or high.
    search_fees: dict[str, int] = field(default_factory=dict)
    # Searches and map lookups cost one fee for each call, regardless of their number.
    search_fee_per_prompt: bool = False
    # Keyed by the names in `TokenUsage.uses`, plus `citation_token`.
    fees: dict[str, int] = field(default_factory=dict)
    # Keyed by the names in `TokenUsage.surcharges`.
    multipliers: dict[str, int] = field(default_factory=dict)
    # The multiplier of token prices in `region`.
    uplift: int = UNIT
    markup: PriceMarkup = NO_MARKUP
    # Apply a tier's premium above a context threshold that has no rate for that tier.
    extrapolates_tiers: bool = True

    def has_rate(self, kind: str) -> bool:
        return RateKey(kind) in self.rate_table

    @cached_property
    def has_input(self) -> bool:
        return self.has_rate("input") or self.has_rate("query") or self.has_rate("request")

    @cached_property
    def has_output(self) -> bool:
        return self.has_rate("output") or (self.has_rate("request") and not self.has_rate("input"))

    @cached_property
    def is_free(self) -> bool:
        return bool(self.rate_table) and not any(self.rate_table.values())

    @cached_property
    def long_context(self) -> float:
        """The lowest context threshold, in input tokens."""
        return min(filter(None, self._thresholds), default=float("inf"))

    @cached_property
    def standard_rates(self) -> TokenRates | None:
        """The rates for `STANDARD_TIERS` below `long_context`, if constant and per token."""
        if self.scheduled or self.off_peak or not (self.has_input and self.has_output):
            return None
        rates = self.get_rates(0)
        return None if rates.query or (self._tiers & STANDARD_TIERS) - {""} else rates

    @cached_property
    def without_extrapolation(self) -> "ModelPrice":
        return replace(self, extrapolates_tiers=False)

    @cached_property
    def without_margin(self) -> "ModelPrice":
        discount = self.markup.discount_factor
        markup = PriceMarkup(discount, 0, discount)
        return self if markup == self.markup else replace(self, markup=markup)

    def get_rates(
        self, input_tokens: int, tier: str | None = None, at: float | None = None
    ) -> TokenRates:
        """Return the rates at timestamp `at`. Without one, scheduled increases apply."""
        threshold, tier = self._find_threshold(input_tokens), self._find_tier(tier)
        if at is None and self.scheduled:
            return _combine_max_rates(self._list_scheduled_rates(threshold, tier))
        change_count = 0
        is_off_peak = False
        if at is not None and (self.scheduled or self.off_peak):
            change_count = sum(start <= at for start, _ in self.scheduled)
            is_off_peak = self.off_peak is not None and self.off_peak[0].contains_time(at)
        key = (threshold, tier, change_count, is_off_peak)
        if key not in self._rate_cache:
            self._rate_cache[key] = self._resolve_rates(*key)
        return self._rate_cache[key]

    def get_max_rates(self, input_tokens: int, tier: str | None = None) -> TokenRates:
        """Return the highest rates at any time for a prompt of at most `input_tokens`."""
        max_threshold, tier = key = (self._find_threshold(input_tokens), self._find_tier(tier))
        if key not in self._rate_cache:
            # A provider may ignore a request for a cheaper tier, except in a batch.
            tiers = {tier} if tier == "batches" else {tier, ""}
            candidates = []
            for threshold in self._thresholds:
                for name in tiers if threshold <= max_threshold else ():
                    candidates += self._list_scheduled_rates(threshold, name)
            self._rate_cache[key] = _combine_max_rates(candidates)
        return self._rate_cache[key]

    @cached_property
    def _rate_cache(self) -> dict[object, TokenRates]:
        return {}

    @cached_property
    def _thresholds(self) -> list[int]:
        return sorted({0, *(key.above for key in self.rate_table)}, reverse=True)

    @cached_property
    def _tiers(self) -> set[str]:
        return {key.tier for key in self.rate_table}

    def _list_scheduled_rates(self, threshold: int, tier: str) -> list[TokenRates]:
        change_counts = range(len(self.scheduled) + 1)
        return [self._resolve_rates(threshold, tier, count, False) for count in change_counts]

    def _resolve_rates(
        self, threshold: int, tier: str, change_count: int, is_off_peak: bool
    ) -> TokenRates:
        table = self.rate_table
        for _, change in self.scheduled[:change_count]:
            table = table | change
        discount = self.off_peak[1] if is_off_peak and self.off_peak else {}
        return resolve_rates(table, threshold, tier, discount, extrapolate=self.extrapolates_tiers)

    def _find_threshold(self, input_tokens: int) -> int:
        # xAI's long-context price starts at the threshold. Other providers' starts above it.
        size = input_tokens + (self.provider == "xai")
        for threshold in self._thresholds:
            if size > threshold:
                return threshold
        return 0

    def _find_tier(self, name: str | None) -> str:
        tier = normalize_tier(name) if name else ""
        return tier if tier in self._tiers else ""


def normalize_tier(name: str) -> str:
    """Return the price table's name for a service tier."""
    tier = name.lower().removeprefix("service_tier_")
    return _TIER_ALIASES.get(tier, tier)


def _combine_max_rates(candidates: list[TokenRates]) -> TokenRates:
    return TokenRates(*map(max, zip(*candidates, strict=True)))
