import random
from itertools import accumulate
from statistics import median

import pytest

from payonce.reports.queries import ReportTotals
from payonce.reports.saving import OperatingCosts, estimate_saving
from payonce.utils.money import to_nanos

REQUESTS, QUESTIONS, LIFETIME = 1000, 400, 300
POPULARITY = list(accumulate(1 / rank for rank in range(1, QUESTIONS + 1)))


def simulate_traffic(rng, baseline_share, skew):
    """The cohorts' totals and squared costs, and what the reused requests would have cost.

    Popularity follows Zipf's law, questions differ in cost by orders of magnitude, response costs
    vary, entries expire, some responses cannot be stored and some calls are billed twice.
    """
    typical = [2e6 * rng.lognormvariate(0, skew) for _ in range(QUESTIONS)]
    cohorts = {name: ReportTotals(name) for name in ("cache", "baseline", None)}
    squares = {"cache": 0, "baseline": 0}
    stored, saved = {}, 0
    for now, question in enumerate(
        rng.choices(range(QUESTIONS), cum_weights=POPULARITY, k=REQUESTS)
    ):
        calls = 2 if rng.random() < 0.05 else 1
        costs = [int(typical[question] * rng.lognormvariate(0, 0.4)) for _ in range(calls)]
        cohort = "baseline" if rng.random() < baseline_share else "cache"
        totals = cohorts[cohort]
        totals.requests += 1
        stored_at, source_cost = stored.get(question, (-LIFETIME, 0))
        if cohort == "cache" and now - stored_at < LIFETIME:
            totals.saved_by_hits += source_cost
            squares[cohort] += source_cost**2
            saved += sum(costs)
            continue
        totals.settled += sum(costs)
        squares[cohort] += sum(costs) ** 2
        if cohort == "cache" and rng.random() < 0.9:
            stored[question] = now, costs[-1]
    return cohorts, squares, saved


@pytest.mark.parametrize(("share", "skew"), [(0.5, 0.5), (0.1, 1.2), (0.03, 1.8)])
def test_the_95_percent_interval_covers_the_true_saving(share, skew):
    rng = random.Random(5)
    runs, covered_count, errors = 200, 0, []
    for _ in range(runs):
        cohorts, squares, true_saving = simulate_traffic(rng, share, skew)
        saving = estimate_saving(ReportTotals(), cohorts, squares.copy, OperatingCosts())
        low, high = map(to_nanos, saving.interval_95_usd)
        covered_count += low <= true_saving <= high
        errors.append(abs(to_nanos(saving.net_usd) - true_saving) / ((high - low) / 2))
    assert covered_count / runs >= 0.9
    # An exact interval gives 0.34. A needlessly wide one would give far less.
    assert median(errors) > 0.22
