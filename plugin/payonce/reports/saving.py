"""The net saving: measured against the baseline cohort, or modelled where there is none."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from math import sqrt
from statistics import NormalDist
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from payonce.ledger.records import Cohort
from payonce.reports.queries import Name, ReportTotals
from payonce.utils.money import to_nanos, to_usd

MIN_BASELINE = 10
_Z = NormalDist().inv_cdf(0.975)


class OperatingCosts(Struct, frozen=True):
    """Nanodollars over the selected traffic, as stated by the user. None is not zero."""

    cache: int | None = None
    baseline: int | None = None


class SavingEstimate(Struct, kw_only=True):
    method: Literal["cohort", "modelled"]
    net_usd: str
    share_of_baseline: float | None
    interval_95_usd: tuple[str, str] | None = None
    # The minimum and maximum net saving after the pending attempts settle.
    pending_range_usd: tuple[str, str]
    requests: int
    model_cost_without_cache_usd: str
    model_cost_with_cache_usd: str
    operating_cost_without_cache_usd: str | None
    operating_cost_with_cache_usd: str | None
    avoided_by_hits_usd: str | None = None
    avoided_by_joins_usd: str | None = None
    avoided_by_partial_hits_usd: str | None = None
    # Excluded reuses: outside the cohort or, if modelled, of an entry with no settled cost.
    uncounted_reuses: int = 0
    acceptance_differs: bool = False


class _CostMoments(Struct):
    """Moments of the per-request cost."""

    count: int
    total: int
    squares: int

    def compute_variance(self) -> float:
        spread = self.count * self.squares - self.total**2
        return max(spread, 0) / (self.count * (self.count - 1))


def estimate_saving(
    total: ReportTotals,
    cohorts: Mapping[Name, ReportTotals],
    cost_squares: Callable[[], Mapping[Cohort, int]],
    operating: OperatingCosts,
) -> SavingEstimate:
    """`cost_squares` reads the ledger once more, so it is called only for an interval."""
    cache = cohorts["cache"]
    baseline = cohorts["baseline"]
    if not (cache.requests and baseline.requests):
        return _model_saving(total, operating)

    scale = Fraction(cache.requests, baseline.requests)
    saving = _compare_costs(
        "cohort",
        cache,
        round(baseline.settled * scale),
        OperatingCosts(operating.cache, operating.baseline and round(operating.baseline * scale)),
        pending=(-cache.pending, round(baseline.pending * scale)),
    )
    interval = None
    if baseline.requests >= MIN_BASELINE:
        net = to_nanos(saving.net_usd)
        margin = _compute_margin(cache, baseline, cost_squares())
        interval = (to_usd(net - margin), to_usd(net + margin))
    outside = cohorts[None]
    return replace(
        saving,
        interval_95_usd=interval,
        uncounted_reuses=outside.hit + outside.joined + outside.partial,
        acceptance_differs=_is_acceptance_different(cache, baseline),
    )


def _model_saving(total: ReportTotals, operating: OperatingCosts) -> SavingEstimate:
    cost_without_cache = total.settled + total.saved
    return replace(
        _compare_costs(
            "modelled", total, cost_without_cache, operating, pending=(0, total.unvalued_pending)
        ),
        avoided_by_hits_usd=to_usd(total.saved_by_hits),
        avoided_by_joins_usd=to_usd(total.saved_by_joins),
        avoided_by_partial_hits_usd=to_usd(total.saved_by_partial_hits),
        uncounted_reuses=total.unvalued_reuses,
    )


def _compare_costs(
    method: Literal["cohort", "modelled"],
    actual: ReportTotals,
    model_cost_without: int,
    operating: OperatingCosts,
    pending: tuple[int, int],
) -> SavingEstimate:
    cost_without_cache = model_cost_without + (operating.baseline or 0)
    net = cost_without_cache - actual.settled - (operating.cache or 0)
    return SavingEstimate(
        method=method,
        net_usd=to_usd(net),
        share_of_baseline=compute_ratio(net, cost_without_cache),
        pending_range_usd=(to_usd(net + pending[0]), to_usd(net + pending[1])),
        requests=actual.requests,
        model_cost_without_cache_usd=to_usd(model_cost_without),
        model_cost_with_cache_usd=to_usd(actual.settled),
        operating_cost_without_cache_usd=to_optional_usd(operating.baseline),
        operating_cost_with_cache_usd=to_optional_usd(operating.cache),
    )


def to_optional_usd(nanos: int | None) -> str | None:
    if nanos is None:
        return None
    return to_usd(nanos)


def compute_ratio(numerator: int, denominator: int) -> float | None:
    if not denominator:
        return None
    return numerator / denominator


def _compute_margin(
    cache: ReportTotals, baseline: ReportTotals, squares: Mapping[Cohort, int]
) -> int:
    """Return the half-width of the 95% interval.

    The cache cohort's actual cost is known. The only error comes from using the baseline mean as
    its cost without the cache. Cohorts are assigned per request, so this is the difference of two
    independent sample means, even if requests repeat.
    """
    sample = _CostMoments(baseline.requests, baseline.settled, squares["baseline"])
    # A small baseline often misses rare expensive requests, which understates its variance. Pool it
    # with the cache cohort, valuing each reuse at its entry's original cost.
    pooled = _CostMoments(
        sample.count + cache.requests - cache.unvalued_reuses,
        sample.total + cache.settled + cache.saved,
        sample.squares + squares["cache"],
    )
    variance = max(sample.compute_variance(), pooled.compute_variance())
    error = sqrt(variance * (1 / baseline.requests + 1 / cache.requests))
    return round(_compute_t_quantile(baseline.requests - 1) * error * cache.requests)


def _compute_t_quantile(degrees_of_freedom: int) -> float:
    """Student's 97.5% quantile by Fisher's expansion: within 0.2% from 9 degrees of freedom."""
    first = (_Z**3 + _Z) / 4
    second = (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    return _Z + first / degrees_of_freedom + second / degrees_of_freedom**2


def _is_acceptance_different(cache: ReportTotals, baseline: ReportTotals) -> bool:
    """Test for a difference that is significant at 95% and above one percentage point."""
    rate = (cache.accepted + baseline.accepted) / (cache.requests + baseline.requests)
    error = sqrt(rate * (1 - rate) * (1 / cache.requests + 1 / baseline.requests))
    difference = abs(cache.accepted / cache.requests - baseline.accepted / baseline.requests)
    return difference > max(_Z * error, 0.01)
