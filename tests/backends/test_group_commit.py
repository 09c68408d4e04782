"""The disk stores commit the writes of concurrent tasks in one transaction."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from payonce.budget.store import TOTAL, BudgetLimit, BudgetTotals, SettlementUpdate
from payonce.utils.errors import StoreError
from tests.backends.support import (
    DAY,
    HIGH_LIMITS,
    build_key,
    build_reservation,
    get_entry,
    get_totals,
)

pytestmark = pytest.mark.anyio


async def test_concurrent_reservations_each_get_their_own_result(disk_store):
    limits = [BudgetLimit(TOTAL, DAY, 450)]
    results = await asyncio.gather(
        *(disk_store.budget.reserve(build_reservation(n), limits) for n in range(100))
    )
    assert [result.is_reserved for result in results] == [True] * 45 + [False] * 55
    assert [result.totals[0].held for result in results[:46]] == list(range(0, 460, 10))
    assert get_totals(disk_store) == BudgetTotals(held=450)


async def test_concurrent_writes_produce_less_wal_than_sequential_writes(disk_store, tmp_path):
    wal_path = tmp_path / "budget.db-wal"
    await disk_store.budget.reserve(build_reservation("first"), HIGH_LIMITS)
    initial_size = wal_path.stat().st_size
    await asyncio.gather(
        *(disk_store.budget.reserve(build_reservation(n), HIGH_LIMITS) for n in range(30))
    )
    grouped_size = wal_path.stat().st_size
    for number in range(30, 60):
        await disk_store.budget.reserve(build_reservation(number), HIGH_LIMITS)
    assert 0 < 5 * (grouped_size - initial_size) < wal_path.stat().st_size - grouped_size


async def test_a_task_that_writes_alone_yields_before_every_third_write(disk_store):
    loop, yielded = asyncio.get_running_loop(), []
    for number in range(9):
        callback = loop.call_soon(yielded.append, number)
        await disk_store.budget.reserve(build_reservation(number), HIGH_LIMITS)
        callback.cancel()
    assert [number - yielded[0] for number in yielded] == [0, 3, 6]
    assert get_totals(disk_store) == BudgetTotals(held=90)


async def test_failed_write_does_not_fail_its_group(disk_store, tmp_path):
    await disk_store.budget.reserve(build_reservation("running"), HIGH_LIMITS)
    with closing(sqlite3.connect(tmp_path / "budget.db")) as db, db:
        db.execute("INSERT INTO lost VALUES (NULL)")
    settled, refused = await asyncio.gather(
        disk_store.budget.settle(SettlementUpdate(build_reservation("running"), "settled", 7)),
        disk_store.budget.reserve(build_reservation("next"), HIGH_LIMITS),
        return_exceptions=True,
    )
    assert settled is True
    assert isinstance(refused, StoreError) and refused.error_code == "budget_lost"
    assert await disk_store.budget.list_reservations() == []


async def test_settlement_is_committed_if_its_task_is_cancelled(disk_store):
    await disk_store.budget.reserve(build_reservation("running"), HIGH_LIMITS)
    settle_task = asyncio.create_task(
        disk_store.budget.settle(SettlementUpdate(build_reservation("running"), "settled", 7))
    )
    await asyncio.sleep(0)
    assert get_totals(disk_store) == BudgetTotals(held=10)
    settle_task.cancel()
    await asyncio.wait([settle_task])
    assert get_totals(disk_store) == BudgetTotals(spent=7)


async def test_stale_generation_rejects_only_its_own_write(disk_store):
    old = await disk_store.cache.get_generation()
    await disk_store.cache.purge(None, None, None)
    new = await disk_store.cache.get_generation()
    stored = await asyncio.gather(
        disk_store.cache.put(build_key(1), b"old", "t", 600, old),
        disk_store.cache.put(build_key(2), b"new", "t", 600, new),
    )
    assert stored == [False, True]
    assert [get_entry(disk_store, build_key(1)), get_entry(disk_store, build_key(2))] == [
        None,
        b"new",
    ]
