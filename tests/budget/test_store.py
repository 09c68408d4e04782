"""The `BudgetStore` contract, for SQLite and Redis."""

import asyncio
from contextlib import suppress

import pytest

from payonce.budget.store import TOTAL, BudgetLimit, BudgetTotals, Reservation, SettlementUpdate
from payonce.utils.concurrency import run_sync
from tests.backends.support import (
    DAY,
    HIGH_LIMITS,
    MONTH,
    build_reservation,
    get_error_code,
    get_totals,
    open_ready_store,
    reserve_budget,
    run_in_processes,
    run_in_threads,
    settle_reservation,
)


def test_exceeding_a_limit_reserves_nothing(store):
    settle_reservation(store, build_reservation(1), "settled", 1)
    settle_reservation(store, build_reservation(2), "pending", 2)
    reserve_budget(store, build_reservation(3, 4))
    limits = [BudgetLimit(TOTAL, DAY, 100), BudgetLimit("t", MONTH, 10), BudgetLimit("t", DAY, 10)]
    assert reserve_budget(store, build_reservation(4, 4), limits) == (
        limits[1],
        BudgetTotals(spent=1, held=4, pending=2),
    )
    assert reserve_budget(store, build_reservation(4, 3), limits) is None
    assert get_totals(store) == BudgetTotals(1, 7, 2)


def test_an_attempt_counts_in_the_day_and_month_that_admitted_it(store):
    for day in (DAY, "2026-03-31", "2026-04-01"):
        reserve_budget(store, build_reservation(day, day=day))
        settle_reservation(
            store, build_reservation(day, day="2026-04-02", payers=("other",)), "settled", 7
        )
    spent = [
        get_totals(store, "t", period).spent for period in (DAY, MONTH, "2026-04", "2026-04-02")
    ]
    assert spent == [7, 14, 7, 0]
    assert get_totals(store, "other", MONTH) == BudgetTotals()


def test_the_largest_amounts_are_exact(store):
    max_amount = 9 * 10**15
    limits = [BudgetLimit(TOTAL, DAY, max_amount)]
    assert reserve_budget(store, build_reservation(1, max_amount - 1), limits) is None
    assert reserve_budget(store, build_reservation(2, 2), limits) == (
        limits[0],
        BudgetTotals(held=max_amount - 1),
    )
    assert reserve_budget(store, build_reservation(3, 1), limits) is None
    settle_reservation(store, build_reservation(1), "settled", max_amount - 1)
    settle_reservation(store, build_reservation(3), "settled", max_amount - 2)
    assert get_totals(store) == BudgetTotals(spent=2 * max_amount - 3)


def test_reserve_after_release_has_no_effect(store):
    assert settle_reservation(store, build_reservation(1), "released", 0)
    assert reserve_budget(store, build_reservation(1)) is None
    assert get_totals(store) == BudgetTotals()


def test_list_reservations_round_trips_every_field(store):
    reservation = Reservation(
        "a", DAY, ("t", "é"), 9 * 10**15 - 1, "worker", 1.5, bytes(range(256))
    )
    for each in (reservation, build_reservation("b")):
        reserve_budget(store, each, [])
    settle_reservation(store, build_reservation("b"), "pending", 10)
    assert run_sync(store.budget.list_reservations()) == [reservation]


def _reserve_in_threads(store, index):
    limits = [BudgetLimit("t", MONTH, 50)]
    return run_in_threads(
        25, lambda task_index: reserve_budget(store, build_reservation((index, task_index)), limits)
    ).count(None)


@pytest.mark.slow
def test_exactly_5_of_100_threads_in_four_processes_reserve(settings):
    assert sum(run_in_processes(_reserve_in_threads, settings)) == 5
    with open_ready_store(settings) as store:
        assert get_totals(store) == BudgetTotals(held=50)


def test_exactly_5_of_100_tasks_on_four_loops_reserve(store):
    async def reserve_concurrently(index):
        limits = [BudgetLimit(TOTAL, DAY, 50)]
        calls = (
            store.budget.reserve(build_reservation((index, task_index)), limits)
            for task_index in range(25)
        )
        return sum(result.is_reserved for result in await asyncio.gather(*calls))

    assert sum(run_in_threads(4, lambda index: asyncio.run(reserve_concurrently(index)))) == 5


def _settle_attempts(store, index):
    return sum(
        settle_reservation(store, build_reservation(attempt_id), "settled", 3)
        for attempt_id in range(100)
    )


@pytest.mark.slow
def test_racing_processes_settle_each_attempt_once(settings, store):
    for attempt_id in range(50):
        reserve_budget(store, build_reservation(attempt_id))
    assert sum(run_in_processes(_settle_attempts, settings)) == 100
    assert get_totals(store) == BudgetTotals(spent=300)


def test_rebuild_preserves_concurrent_settlements_while_refusing_reservations(store):
    settle_reservation(store, build_reservation("stale"), "settled", 999)
    reserve_budget(store, build_reservation("live"))
    reserve_budget(store, build_reservation("concurrent"))

    def iter_updates():
        assert (
            get_error_code(store.budget.reserve(build_reservation("new"), HIGH_LIMITS))
            == "budget_lost"
        )
        assert reserve_budget(store, build_reservation("unlimited", 0), []) is None
        settle_reservation(store, build_reservation("concurrent"), "settled", 5)
        yield SettlementUpdate(build_reservation("concurrent"), "settled", 5)
        yield from (
            SettlementUpdate(build_reservation(attempt_id), "settled", 1)
            for attempt_id in range(1200)
        )

    run_sync(store.budget.rebuild(iter_updates()))
    assert get_totals(store) == get_totals(store, "t", MONTH) == BudgetTotals(spent=1205, held=10)


def test_interrupted_rebuild_leaves_the_totals_lost(store):
    with pytest.raises(ZeroDivisionError):
        run_sync(store.budget.rebuild(1 / 0 for _ in range(1)))
    assert get_error_code(store.budget.get_totals(TOTAL, DAY)) == "budget_lost"


def test_rebuild_fails_if_a_later_rebuild_started(store):
    def iter_updates():
        yield SettlementUpdate(build_reservation(1), "settled", 1)
        with suppress(ZeroDivisionError):
            run_sync(store.budget.rebuild(1 / 0 for _ in range(1)))

    assert get_error_code(store.budget.rebuild(iter_updates())) == "budget_lost"
    assert get_error_code(store.budget.get_totals(TOTAL, DAY)) == "budget_lost"
