"""Queueing for a budget that open reservations block, and the priority of waiters."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from payonce.budget.refusal import AdmissionCancelled, Refused
from payonce.budget.store import TOTAL, BudgetTotals
from payonce.utils.concurrency import run_sync
from tests.backends.support import run_in_threads
from tests.budget.support import DAY


async def start_blocked_task(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0.03)
    assert not task.done()
    return task


async def test_budget_blocked_only_by_reservations_returns_429(start_worker):
    worker = start_worker(budget_per_tenant=1)
    await worker.reserve_usd()
    assert await worker.spend_usd(wait=0.05) == 429
    assert (worker.last_refusal.code, worker.last_refusal.retry_after) == ("budget_busy", 2)
    assert await worker.spend_usd(2, wait=600) == 402


async def test_waiters_reserve_in_fifo_order_with_only_the_head_polling(start_worker):
    worker = start_worker(budget_per_tenant="1.5")
    first = await worker.reserve_usd()
    order = []

    async def run_attempt(index):
        record = await worker.reserve_usd(wait=600)
        order.append(index)
        await worker.settle_attempt(record, cost_usd="0.001")

    calls = [await start_blocked_task(run_attempt(0))]
    reserve_calls = []
    reserve = worker.store.budget.reserve
    worker.store.budget.reserve = lambda reservation, *args: (
        reserve_calls.append(reservation) or reserve(reservation, *args)
    )
    calls += [asyncio.create_task(run_attempt(index)) for index in range(1, 200)]
    await asyncio.sleep(0.1)
    assert len({reservation.attempt_id for reservation in reserve_calls}) <= 1
    await worker.settle_attempt(first, "released")
    await asyncio.gather(*calls)
    assert order == list(range(200))


async def test_release_in_another_worker_unblocks_a_waiter(start_worker):
    worker, other = start_worker(budget_total=1), start_worker(budget_total=1)
    record = await other.reserve_usd()
    task = await start_blocked_task(worker.spend_usd(wait=600))
    await other.settle_attempt(record, "released")
    assert await task == 200


async def test_waiting_attempt_does_not_block_attempts_of_other_sizes_or_tenants(start_worker):
    worker = start_worker({"per": "tenant", "name": "exhausted", "limit": 0}, budget_total="1.5")
    record = await worker.reserve_usd()
    expensive_task = await start_blocked_task(worker.spend_usd(wait=600))
    assert await worker.spend_usd("0.1", wait=600) == 200
    assert await worker.spend_usd(identity="exhausted", wait=600) == 402
    await worker.settle_attempt(record, cost_usd="1")
    assert await expensive_task == 402


async def test_cancelled_waiter_leaves_no_reservation(start_worker):
    worker = start_worker(budget_per_tenant=1)
    record = await worker.reserve_usd()
    disconnect_event = asyncio.Event()
    disconnected = await start_blocked_task(
        worker.reserve_usd(wait=600, is_cancelled=disconnect_event.is_set)
    )
    cancelled = await start_blocked_task(worker.reserve_usd(wait=600))
    last = await start_blocked_task(worker.reserve_usd(wait=600))
    disconnect_event.set()
    cancelled.cancel()
    with pytest.raises(AdmissionCancelled):
        await disconnected
    await worker.settle_attempt(record, "released")
    await worker.settle_attempt(await last, "released")
    await asyncio.to_thread(worker.budgets.run_maintenance)
    assert await worker.store.budget.get_totals(TOTAL, DAY) == BudgetTotals()


def test_waiters_in_threads_all_reserve(start_worker):
    worker = start_worker(budget_per_tenant="1.5")

    async def run_attempt():
        await worker.settle_attempt(await worker.reserve_usd(wait=600), cost_usd="0.001")

    run_in_threads(20, lambda _: run_sync(run_attempt()))
    assert run_sync(worker.store.budget.get_totals(TOTAL, DAY)) == BudgetTotals(spent=20_000_000)


@pytest.mark.slow
@pytest.mark.parametrize("estimate_usd", ["10", "3.3"])
async def test_invalid_keys_do_not_starve_callers_in_any_worker(start_worker, estimate_usd):
    flooded, other = start_worker(budget_total=10), start_worker(budget_total=10)

    async def send_invalid_keys(connection):
        for index in range(10**9):
            caller = flooded.resolve_caller(f"invalid-{connection}-{index}", is_accepted=False)
            try:
                record = await flooded.reserve_usd(estimate_usd, caller=caller, wait=10)
            except Refused:
                continue
            await asyncio.sleep(0.05)
            await flooded.budgets.withdraw(record)

    async def run_attempt(worker, caller, wait):
        await worker.settle_attempt(
            await worker.reserve_usd(2, caller=caller, wait=wait), "released"
        )

    flood_tasks = [asyncio.create_task(send_invalid_keys(connection)) for connection in range(6)]
    try:
        await asyncio.sleep(0.1)
        for worker in (flooded, other):
            for wait in (0, 10):
                await asyncio.gather(
                    *(run_attempt(worker, worker.resolve_caller("acme"), wait) for _ in range(4))
                )
            await run_attempt(worker, worker.resolve_caller("new-tenant", is_accepted=False), 10)
    finally:
        for task in flood_tasks:
            task.cancel()
        await asyncio.gather(*flood_tasks, return_exceptions=True)


async def test_unauthenticated_callers_can_reserve_exactly_the_total(start_worker):
    worker = start_worker(budget_total=3)
    callers = [worker.resolve_caller(f"new-{index}", is_accepted=False) for index in range(20)]
    coroutines = (worker.reserve_usd(caller=caller) for caller in callers)
    results = await asyncio.gather(*coroutines, return_exceptions=True)
    assert sum(not isinstance(result, Refused) for result in results) == 3


async def test_withdrawn_unauthenticated_attempts_leave_no_rows(start_worker, settings):
    def count_rows():
        if settings.redis_url:
            client = pytest.importorskip("redis").Redis.from_url(
                settings.redis_url.get_secret_value()
            )
            prefix = f"{settings.redis_prefix}:{{budget}}:"
            return client.hlen(prefix + "book"), client.zcard(prefix + "due")
        with closing(sqlite3.connect(settings.dir / "budget.db")) as db:
            tables = ("attempts", "totals", "model_totals")
            return [db.execute(f"SELECT count(*) FROM {table}").fetchone() for table in tables]

    worker = start_worker(budget_total=5, budget_per_tenant=5)
    await worker.spend_usd()
    await worker.budgets.withdraw(await worker.reserve_usd())
    initial_row_counts = count_rows()
    for index in range(100):
        caller = worker.resolve_caller(f"invalid-{index}", is_accepted=False)
        record = await worker.reserve_usd(caller=caller, record={"model_alias": f"model-{index}"})
        await worker.budgets.withdraw(record)
    assert count_rows() == initial_row_counts
    await asyncio.to_thread(worker.callers.run_maintenance)
    assert not any("invalid" in name.id for name in (await worker.store.names.get_all()).values())


async def test_unauthenticated_callers_are_refused_at_half_the_total_pending(start_worker):
    worker = start_worker(budget_total=10)
    for index in range(5):
        caller = worker.resolve_caller(f"invalid-{index}", is_accepted=False)
        await worker.settle_attempt(
            await worker.reserve_usd(caller=caller), "pending", exposure_usd="1"
        )
    assert (
        await worker.spend_usd(caller=worker.resolve_caller("one-more", is_accepted=False)) == 402
    )
    assert worker.last_refusal.details == {"budget": "total"}
    assert await worker.spend_usd(5) == 200
