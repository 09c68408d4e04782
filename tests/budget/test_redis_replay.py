"""Workers replay the budget writes that a failover or an older snapshot drops."""

import random
from contextlib import ExitStack

import pytest

from payonce.budget.store import TOTAL, BudgetLimit, BudgetTotals, SettlementUpdate
from payonce.config.settings import Settings
from payonce.utils.concurrency import run_sync
from tests.backends.support import (
    DAY,
    build_reservation,
    get_error_code,
    get_totals,
    open_ready_store,
    reserve_budget,
    settle_reservation,
    wait_for_recovery,
)
from tests.redis_server import RedisServer, SentinelGroup, wait_until

pytest.importorskip("redis", reason="payonce[redis] is not installed")

pytestmark = pytest.mark.slow

BUDGET_STATE_KEY = "payonce:{budget}:book"


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path / "server") as server:
        yield server


@pytest.fixture
def open_machine(server, tmp_path):
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(
            open_ready_store(Settings(dir=tmp_path / name, redis_url=server.url))
        )


def restore_snapshot(server, *stores):
    server.restart()
    for store in stores:
        wait_for_recovery(store)


def is_budget_lost(store):
    return get_error_code(store.budget.get_totals(TOTAL, DAY)) == "budget_lost"


def advance_clock(server, store, seconds):
    server.client.hincrby(BUDGET_STATE_KEY, "clock", seconds * 1000)
    store.run_maintenance()


@pytest.mark.parametrize("seed", range(3))
def test_replay_restores_the_totals_after_any_sequence_of_writes(server, open_machine, seed):
    rng = random.Random(seed)
    stores = [open_machine(name) for name in "ab"]
    for _ in range(3):
        snapshot_index = rng.randrange(200)
        for index in range(250):
            if index == snapshot_index:
                server.client.save()
            number = rng.randrange(300)
            store, reservation = stores[number % 2], build_reservation(number, 1 + number)
            action = rng.choice(["reserve", "reserve", "refuse", "withdraw", "pending", "settled"])
            if action in ("reserve", "refuse"):
                reserve_budget(
                    store, reservation, [BudgetLimit(TOTAL, DAY, 10**9 * (action == "reserve"))]
                )
            elif action == "withdraw":
                run_sync(store.budget.withdraw(reservation.attempt_id))
            else:
                settle_reservation(
                    store, reservation, action, number, rng.choice([None, ("held",)])
                )
        expected = get_totals(stores[0])
        restore_snapshot(server, *rng.sample(stores, 2))
        assert get_totals(stores[0]) == expected


def test_new_writes_do_not_mask_a_lost_write(server, open_machine):
    slow, fast = open_machine("slow"), open_machine("fast")
    server.client.save()
    settle_reservation(slow, build_reservation("lost"), "settled", 100)
    restore_snapshot(server, fast)
    for number in range(10):
        settle_reservation(fast, build_reservation(number), "settled", 1)
    wait_for_recovery(slow)
    assert get_totals(fast) == BudgetTotals(spent=110)


def test_a_replayed_reservation_may_exceed_the_limit(server, open_machine):
    slow, fast = open_machine("slow"), open_machine("fast")
    limits = [BudgetLimit(TOTAL, DAY, 10)]
    server.client.save()
    reserve_budget(slow, build_reservation(1), limits)
    restore_snapshot(server, fast)
    reserve_budget(fast, build_reservation(2), limits)
    wait_for_recovery(slow)
    assert get_totals(fast) == BudgetTotals(held=20)


@pytest.mark.parametrize(("gap_seconds", "is_loss_expected"), [(200, False), (301, True)])
@pytest.mark.parametrize("survivor_name", ["writer", "reader"])
def test_a_gap_of_over_five_minutes_is_a_loss(
    server, open_machine, survivor_name, gap_seconds, is_loss_expected
):
    stores = {name: open_machine(name) for name in ("writer", "reader")}
    server.client.save()
    settle_reservation(stores["writer"], build_reservation(1), "settled", 5)
    advance_clock(server, stores[survivor_name], gap_seconds)
    restore_snapshot(server, stores[survivor_name])
    assert is_budget_lost(stores[survivor_name]) == is_loss_expected


@pytest.mark.parametrize(("lost_count", "is_loss_expected"), [(5, False), (50, True)])
def test_more_lost_writes_than_the_journal_retains_are_a_loss(
    server, open_machine, monkeypatch, lost_count, is_loss_expected
):
    monkeypatch.setattr("payonce.budget.redis_journal.MAX_JOURNAL_BYTES", 10_000)
    store = open_machine("a")
    for number in range(50 + lost_count):
        if number == 50:
            server.client.save()
        settle_reservation(store, build_reservation(number), "settled", 1)
    restore_snapshot(server, store)
    assert is_budget_lost(store) == is_loss_expected


def test_writes_from_before_a_rebuild_are_not_replayed(server, open_machine):
    store = open_machine("a")
    for number in range(5):
        settle_reservation(store, build_reservation(number), "settled", 100)
    run_sync(
        open_machine("b").budget.rebuild([SettlementUpdate(build_reservation(0), "settled", 1)])
    )
    server.client.save()
    settle_reservation(store, build_reservation("lost"), "settled", 2)
    restore_snapshot(server, store)
    assert get_totals(store) == BudgetTotals(spent=3)


@pytest.mark.parametrize("is_replayed", [True, False])
def test_a_starting_process_waits_for_running_workers_to_replay(
    server, open_machine, monkeypatch, is_replayed
):
    monkeypatch.setattr("payonce.budget.redis_store._SAVE_INTERVAL", 0)
    running = open_machine("a")
    run_sync(running.budget.send_heartbeat("running"))
    server.client.save()
    settle_reservation(running, build_reservation(1), "settled", 5)
    running.run_maintenance()
    server.restart()
    starting = open_machine("a")
    assert not is_budget_lost(starting)
    if is_replayed:
        wait_for_recovery(running)
    starting.budget._verification_deadline = 0
    starting.run_maintenance()
    assert is_budget_lost(starting) != is_replayed


def test_a_planned_failover_moves_the_connection_before_the_old_primary_is_demoted(tmp_path):
    with (
        SentinelGroup(tmp_path) as redis,
        open_ready_store(Settings(dir=tmp_path, redis_url=redis.url)) as store,
    ):
        old_primary = redis.primary
        settle_reservation(store, build_reservation(1), "settled", 5)
        redis.wait_for_replication()
        redis.stop_replication()
        # Sentinel can no longer demote it, as in a network partition.
        old_primary.client.execute_command("ACL SETUSER default -slaveof -replicaof -client|kill")
        settle_reservation(store, build_reservation(2), "settled", 1)
        redis.run_planned_failover()

        def get_spent_on_new_primary():
            get_error_code(store.run_maintenance)
            return redis.primary.client.hget(BUDGET_STATE_KEY, f"spent {DAY} *")

        wait_until(lambda: get_spent_on_new_primary() == b"6")
        assert old_primary.client.info()["role"] == "master"
        assert get_totals(store) == BudgetTotals(spent=6)


def expire_replay_timeout(store):
    store.budget._checkpoints._deadline = 0
    store.run_maintenance()


@pytest.mark.parametrize("is_write_dropped", [True, False])
@pytest.mark.parametrize("observer_role", ["peer", "successor"])
def test_a_dropped_write_of_a_stopped_worker_is_a_loss(
    server, open_machine, observer_role, is_write_dropped
):
    stopped = open_machine("a")
    run_sync(stopped.budget.send_heartbeat("stopped"))
    observer = open_machine("b") if observer_role == "peer" else None
    server.client.save()
    settle_reservation(stopped, build_reservation("dropped"), "settled", 100)
    if observer:
        observer.run_maintenance()
    if not is_write_dropped:
        server.client.save()
    server.restart()
    stopped.budget._client.close()
    stopped.close()
    observer = observer or open_machine("a")
    wait_for_recovery(observer)
    for number in range(10):
        settle_reservation(observer, build_reservation(number), "settled", 1)
    observer.run_maintenance()
    assert not is_budget_lost(observer)
    expire_replay_timeout(observer)
    assert is_budget_lost(observer) == is_write_dropped


def test_a_machine_that_starts_after_newer_writes_detects_its_dropped_write(server, open_machine):
    stopped = open_machine("a")
    server.client.save()
    settle_reservation(stopped, build_reservation("dropped"), "settled", 100)
    stopped.close()
    server.restart()
    other = open_machine("b")
    for number in range(10):
        settle_reservation(other, build_reservation(number), "settled", 1)
    expire_replay_timeout(open_machine("a"))
    assert is_budget_lost(other)


@pytest.mark.parametrize("is_reply_lost", [True, False])
def test_a_dropped_write_of_a_running_worker_is_no_loss(server, open_machine, is_reply_lost):
    writer, observer = open_machine("a"), open_machine("b")
    settle_reservation(writer, build_reservation(1), "settled", 1)
    server.client.save()
    if is_reply_lost:
        sequence = server.client.hincrby(BUDGET_STATE_KEY, "changes", 1)
        server.client.zadd("payonce:{budget}:checkpoints", {writer.budget._writer_id: sequence})
    else:
        settle_reservation(writer, build_reservation(2), "settled", 1)
    observer.run_maintenance()
    restore_snapshot(server, writer, observer, writer)
    expire_replay_timeout(observer)
    assert not is_budget_lost(observer)
