"""Which rules apply to an attempt, and which spend counts against them."""

import pytest

from payonce.budget.cardinality import MAX_MODELS_PER_TENANT
from payonce.budget.records import iter_pending_attempts
from payonce.config.settings import Settings
from payonce.tenants.callers import HostLimit, Identity
from payonce.utils.concurrency import run_sync
from payonce.utils.identifiers import LEVELS
from payonce.utils.money import NANO
from tests.backends.support import run_in_processes, run_in_threads
from tests.budget.support import ANN, BudgetWorker

BOB = Identity("b", key="b" * 64, user="b", team="b", org="b", end_user="b")


@pytest.mark.parametrize("level", LEVELS)
async def test_each_id_at_a_level_has_its_own_budget(start_worker, level):
    worker = start_worker({"per": level, "limit": 2})
    assert [await worker.spend_usd() for _ in range(3)] == [200, 200, 402]
    assert worker.last_refusal.details["budget"] == level
    assert await worker.spend_usd(identity=BOB) == 200


async def test_refusal_at_one_level_reserves_nothing_at_another(start_worker):
    worker = start_worker({"per": "team", "limit": 3}, {"per": "user", "limit": 1})
    assert [await worker.spend_usd() for _ in range(5)] == [200] + [402] * 4
    users = [Identity("acme", team="t1", user=name) for name in "abc"]
    assert [await worker.spend_usd(identity=user) for user in users] == [200, 200, 402]


@pytest.mark.parametrize("name", ["t1", "search"])
async def test_named_rule_overrides_the_general_rule_of_its_period(start_worker, name):
    worker = start_worker(
        {"per": "team", "limit": 1, "period": "month"},
        {"per": "team", "name": name, "limit": 5, "period": "month"},
        {"per": "team", "limit": 3, "period": "day"},
    )
    search = Identity("acme", team="t1", aliases={"team": "search"})
    assert [await worker.spend_usd(usd, search) for usd in (3, 1)] == [200, 402]
    assert [await worker.spend_usd(usd, search, day="2031-04-02") for usd in (2, 1)] == [200, 402]
    assert await worker.spend_usd(2, BOB) == 402


@pytest.mark.parametrize(
    ("period", "last_day", "next_day"),
    [
        ("day", "2031-03-31", "2031-04-01"),
        ("week", "2031-04-06", "2031-04-07"),
        ("month", "2031-03-01", "2031-04-01"),
    ],
)
async def test_budget_resets_at_the_start_of_its_period(start_worker, period, last_day, next_day):
    worker = start_worker({"per": "org", "limit": 1, "period": period})
    days = ("2031-03-31", last_day, next_day)
    assert [await worker.spend_usd(day=day) for day in days] == [200, 402, 200]


async def test_new_model_rule_counts_earlier_spend(start_worker):
    worker = start_worker()
    for model in ("gpt-5", "azure/GPT-5-mini", "claude-haiku-4-5"):
        await worker.spend_usd(record={"model_id": model})
    worker.set_rules({"per": "user", "model": "GPT-5*", "limit": 3, "period": "week"})
    assert [await worker.spend_usd(day="2031-04-03") for _ in range(2)] == [200, 402]
    assert "user budget for gpt-5*" in worker.last_refusal.message
    assert await worker.spend_usd(9, record={"model_id": "claude-haiku-4-5"}) == 200


async def test_end_user_cardinality_is_limited_only_in_redis(start_worker, settings, monkeypatch):
    monkeypatch.setattr("payonce.budget.cardinality.MAX_NAMES_PER_LEVEL", 2)
    worker = start_worker()
    users = [Identity("acme", end_user=name) for name in "abc"]
    for user in users:
        await worker.spend_usd(identity=user)
    worker.set_rules({"per": "end_user", "limit": 1})
    third_user_status = 200 if settings.redis_url else 402
    assert [await worker.spend_usd(identity=user) for user in users * 2] == [
        402,
        402,
        third_user_status,
        402,
        402,
        402,
    ]


async def test_invalid_model_names_do_not_hide_spend_from_a_later_rule(start_worker):
    worker = start_worker()
    for index in range(MAX_MODELS_PER_TENANT):
        await worker.settle_attempt(
            await worker.reserve_usd(None, record={"model_id": f"x{index}"}), "released"
        )
    await worker.spend_usd()
    worker.set_rules({"per": "team", "model": "gpt-5", "limit": 1})
    assert await worker.spend_usd() == 402


@pytest.mark.parametrize(
    "model", ["AZURE/GPT-5 ", "bedrock/us.openai.gpt-5", "a/" * 150 + "gpt-5", " " * 300 + "gpt-5"]
)
async def test_model_rule_matches_every_spelling_of_the_model(start_worker, model):
    worker = start_worker({"per": "team", "model": "gpt-5", "limit": 0})
    assert await worker.spend_usd(record={"model_id": model}) == 402


async def test_models_above_the_cardinality_limit_still_count_against_their_rule(start_worker):
    worker = start_worker({"per": "tenant", "model": "gpt-*", "limit": 120})
    for index in range(120):
        for prefix in ("gpt", "other"):
            await worker.reserve_usd(record={"model_id": f"{prefix}-{index}"})
    assert await worker.spend_usd(record={"model_id": "gpt-next"}) == 429
    assert await worker.spend_usd(record={"model_id": "other-next"}) == 200
    reservations = await worker.store.budget.list_reservations()
    assert len({reservation.models for reservation in reservations}) == MAX_MODELS_PER_TENANT + 2


async def test_model_rule_applies_to_retries_but_not_fallbacks(start_worker):
    worker = start_worker({"per": "tenant", "model": "chat", "limit": 0})
    retry = {"model_alias": "chat", "fallback_reason": "http_500", "is_fallback": False}
    assert await worker.spend_usd(record=retry) == 402
    assert await worker.spend_usd(record=retry | {"is_fallback": True}) == 200


async def test_call_without_a_tenant_counts_only_against_the_total(start_worker):
    worker = start_worker(budget_total=2, budget_per_tenant=0)
    assert [await worker.spend_usd(identity="") for _ in range(3)] == [200, 200, 402]


async def test_reserve_returns_the_lowest_remaining_budget(start_worker):
    worker = start_worker({"per": "team", "limit": 5}, {"per": "user", "limit": 3}, budget_total=9)
    await worker.spend_usd()
    await worker.reserve_usd("0.5")
    assert worker.remaining_budget == 1.5 * NANO
    unlimited = start_worker()
    await unlimited.reserve_usd()
    assert unlimited.remaining_budget is None


@pytest.mark.parametrize("limit", [0, 1])
async def test_reject_if_exhausted_refuses_only_unpriced_attempts(start_worker, limit):
    worker = start_worker(budget_per_tenant=limit)
    assert await worker.spend_usd(None, reject_if_exhausted=True) == (200 if limit else 402)
    await worker.spend_usd(limit)
    assert await worker.spend_usd(None, reject_if_exhausted=True) == 402
    assert await worker.spend_usd(0, reject_if_exhausted=True) == 200
    assert await worker.spend_usd(5, enforce=False) == 200


async def test_would_refuse_reserves_nothing(start_worker):
    worker = start_worker(budget_per_tenant=1)
    record = await worker.reserve_usd(enforce=False)
    assert await worker.budgets.would_refuse(record, worker.resolve_caller(ANN)) is None
    await worker.settle_attempt(record, cost_usd="0.5")
    assert (await worker.budgets.would_refuse(record, worker.resolve_caller(ANN))).status == 402
    assert await worker.spend_usd("0.5") == 200


async def test_pending_exposure_counts_until_another_worker_settles_it(start_worker):
    worker = start_worker({"per": "team", "limit": 1})
    record = await worker.reserve_usd()
    await worker.settle_attempt(record, "pending", exposure_usd="0.25", error_class="timeout")
    assert [await worker.spend_usd(usd) for usd in ("0.8", "0.1")] == [402, 200]
    other = start_worker()
    (pending_record,) = iter_pending_attempts(other.store.budget)
    assert (pending_record.time, pending_record.error_class, pending_record.model_id) == (
        record.time,
        "timeout",
        "gpt-5",
    )
    await other.settle_attempt(pending_record, cost_usd="0.05")
    assert await worker.spend_usd("0.85") == 200
    assert not list(iter_pending_attempts(other.store.budget))


async def test_host_limit_counts_spend_that_the_host_has_not_recorded(start_worker):
    async def spend_with_host_limit(worker, host_spent_usd, window="first"):
        limit = HostLimit("team", "t1", 10 * NANO, host_spent_usd * NANO, window=window)
        return await worker.spend_usd(caller=worker.resolve_caller(ANN, limits=(limit,)))

    first, second, third = start_worker(), start_worker(), start_worker()
    assert [
        await spend_with_host_limit(first, 7),
        await spend_with_host_limit(second, 7),
        await spend_with_host_limit(first, 8),
    ] == [200] * 3
    assert await spend_with_host_limit(third, 7) == 402
    assert [third.last_refusal.details[name] for name in ("limit", "spent")] == ["10", "10"]
    assert await spend_with_host_limit(third, 0, window="second") == 200
    # The operator has reset the host's spend to 0.
    assert [await spend_with_host_limit(first, 10), await spend_with_host_limit(first, 0)] == [
        402,
        200,
    ]


def _race_at_each_level(store, index):
    def count_admitted(worker, day):
        statuses = run_in_threads(50, lambda _: run_sync(worker.spend_usd(day=day)))
        return statuses.count(200)

    worker = BudgetWorker(store, Settings(), ())
    counts = []
    for index, level in enumerate(LEVELS, 1):
        worker.set_rules(*({"per": each, "limit": 3 if each == level else 99} for each in LEVELS))
        counts.append(count_admitted(worker, f"2031-04-0{index}"))
    worker.set_rules({"per": "team", "model": "gpt-*", "period": "week", "limit": 3})
    return [*counts, count_admitted(worker, "2031-04-20")]


@pytest.mark.slow
def test_3_of_200_in_four_processes_are_admitted_at_every_level(settings):
    counts = run_in_processes(_race_at_each_level, settings)
    assert [sum(level) for level in zip(*counts, strict=True)] == [3] * 7
