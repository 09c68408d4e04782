"""Store operations that raise `StoreError`, before or after applying the change."""

import time
from contextlib import closing

import msgspec
import pytest

from payonce.budget.recovery import CrashRecovery
from payonce.budget.store import TOTAL, BudgetTotals, Reservation
from payonce.cache.runtime_config import RuntimeCacheConfig
from payonce.config.settings import Settings
from payonce.ledger.records import AttemptRecord
from payonce.ledger.writer import FileLedger
from payonce.runtime.stores import open_store
from payonce.telemetry.counters import MetricCounters
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import StoreError
from payonce.utils.money import NANO
from tests.budget.support import BudgetWorker
from tests.support import read_records

DAY = "2031-03-01"


@pytest.fixture
def store(tmp_path):
    with closing(open_store(Settings(dir=tmp_path))) as store:
        store.run_maintenance()
        yield store


def fail_once(component, name, *, uncertain):
    method = getattr(component, name)

    async def raise_store_error(*args, **options):
        delattr(component, name)
        if uncertain:
            await method(*args, **options)
        raise StoreError("redis_timeout", "no reply", uncertain=uncertain)

    setattr(component, name, raise_store_error)


def build_attempt_record(name, **fields):
    return AttemptRecord(
        time=DAY, attempt_id=name, request_id="r", estimated_cost_usd="1", **fields
    )


def create_reservation(store, name, owner, age=0):
    serialized_record = msgspec.json.encode(build_attempt_record(name))
    run_sync(
        store.budget.reserve(
            Reservation(name, DAY, (), NANO, owner, time.time() - age, serialized_record), []
        )
    )


def open_file_ledger(directory, worker):
    return closing(FileLedger(directory, worker, time.time, print))


def simulate_worker_death(directory, worker):
    with closing(CrashRecovery(directory, worker)) as recovery:
        recovery.acquire_worker_lock()


@pytest.mark.parametrize("uncertain", [True, False])
def test_counts_are_published_exactly_once(store, tmp_path, uncertain):
    counters = MetricCounters(tmp_path)
    runtime = RuntimeCacheConfig(Settings(dir=tmp_path), store.service, counters)
    counters.counts["hit", "chat", "model"] += 3
    fail_once(store.service, "update", uncertain=uncertain)
    with pytest.raises(StoreError):
        run_sync(runtime.publish_counts())
    run_sync(runtime.publish_counts())
    assert run_sync(runtime.update_config({})).counts == {"hit": 3}


@pytest.mark.parametrize("uncertain", [True, False])
def test_a_dead_workers_attempt_is_recorded_once(store, tmp_path, uncertain):
    create_reservation(store, "cut off", "dead")
    simulate_worker_death(tmp_path, "dead")
    fail_once(store.budget, "settle", uncertain=uncertain)
    recovery = CrashRecovery(tmp_path, "live")
    with open_file_ledger(tmp_path, "live") as live_ledger:
        with pytest.raises(StoreError):
            recovery.recover_reservations(store.budget, live_ledger)
        recovery.recover_reservations(store.budget, live_ledger)
    assert [r["error_class"] for r in read_records(tmp_path)] == ["worker_died"]
    assert run_sync(store.budget.get_totals(TOTAL, DAY)) == BudgetTotals(pending=NANO)


def test_an_attempt_that_was_recorded_many_files_before_the_death_settles_as_recorded(
    store, tmp_path
):
    with open_file_ledger(tmp_path, "dead") as dead_ledger:
        dead_ledger.close()
        for name in "abcde":
            create_reservation(store, name, "dead")
            dead_ledger.write(
                build_attempt_record(name, settlement_state="settled", cost_usd="0.2")
            )
    simulate_worker_death(tmp_path, "dead")
    assert len(list(tmp_path.glob("ledger/*"))) == 5
    with open_file_ledger(tmp_path, "live") as live_ledger:
        assert CrashRecovery(tmp_path, "live").recover_reservations(store.budget, live_ledger) == 0
    assert run_sync(store.budget.get_totals(TOTAL, DAY)) == BudgetTotals(spent=NANO)


def test_only_a_remote_workers_reservations_expire_by_age(store, tmp_path):
    create_reservation(store, "old and local", "neighbour", age=7200)
    create_reservation(store, "young", "elsewhere")
    create_reservation(store, "old", "elsewhere", age=7200)
    with (
        closing(CrashRecovery(tmp_path, "neighbour")) as neighbour,
        open_file_ledger(tmp_path, "live") as live_ledger,
    ):
        neighbour.acquire_worker_lock()
        CrashRecovery(tmp_path, "live").recover_reservations(store.budget, live_ledger)
    assert [r["attempt_id"] for r in read_records(tmp_path)] == ["old"]


def test_a_worker_death_is_detected_after_its_lock_file_was_deleted(store, tmp_path):
    create_reservation(store, "cut off", "dead")
    with closing(CrashRecovery(tmp_path, "dead")) as dead_worker:
        dead_worker.acquire_worker_lock()
        (tmp_path / "run" / "workers" / "dead").unlink()
        dead_worker.acquire_worker_lock()
    with open_file_ledger(tmp_path, "live") as live_ledger:
        assert CrashRecovery(tmp_path, "live").recover_reservations(store.budget, live_ledger) == 1


def test_a_free_attempt_runs_while_the_budget_cannot_be_checked(store, tmp_path):
    worker = BudgetWorker(store, Settings(dir=tmp_path, budget_total=1), ())
    fail_once(store.budget, "reserve", uncertain=False)
    run_sync(worker.reserve_usd(0))
    assert worker.counters.counts["faults", "redis_timeout"] == 1


def test_an_uncertain_reservation_is_refused_and_released(store, tmp_path):
    worker = BudgetWorker(store, Settings(dir=tmp_path, budget_total=1), ())
    fail_once(store.budget, "reserve", uncertain=True)
    assert run_sync(worker.spend_usd()) == 503
    worker.budgets.run_maintenance()
    assert run_sync(worker.spend_usd()) == 200
