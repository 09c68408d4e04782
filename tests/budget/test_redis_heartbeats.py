"""Recovery of the reservations of a worker on another machine."""

import os
import socket
import time
from contextlib import ExitStack, closing

import msgspec
import pytest

from payonce.budget.records import build_settlement_update
from payonce.budget.recovery import CrashRecovery
from payonce.budget.store import BudgetTotals, Reservation, WorkerHeartbeat
from payonce.config.settings import Settings
from payonce.ledger.records import AttemptRecord
from payonce.ledger.writer import FileLedger
from payonce.utils.concurrency import run_sync
from payonce.utils.money import NANO
from tests.backends.support import DAY, get_totals, open_ready_store, reserve_budget
from tests.redis_server import RedisServer, wait_until
from tests.support import read_records

pytestmark = pytest.mark.slow

HEARTBEATS_KEY = "payonce:{budget}:heartbeats"


class SimulatedMachine(ExitStack):
    def __init__(self, directory, server, worker_id):
        super().__init__()
        self.directory, self.worker_id, self._server = directory, worker_id, server
        self.store = self.enter_context(
            open_ready_store(Settings(dir=directory, redis_url=server.url))
        )
        self.ledger = self.enter_context(
            closing(FileLedger(directory, worker_id, time.time, print))
        )
        self.recovery = self.enter_context(closing(CrashRecovery(directory, worker_id)))
        self.recovery.acquire_worker_lock()
        self.recovery.send_heartbeat(self.store.budget)

    def reserve_dollar(self, age_seconds=0):
        record_json = msgspec.json.encode(build_record(exposure_usd="0.3"))
        created_at = time.time() - age_seconds
        reserve_budget(
            self.store,
            Reservation("attempt", DAY, (), NANO, self.worker_id, created_at, record_json),
        )

    def expire_heartbeat(self):
        member = f"{self.worker_id} {socket.gethostname()}"
        self._server.client.zincrby(HEARTBEATS_KEY, -20_000, member)

    def run_recovery(self):
        self.recovery.send_heartbeat(self.store.budget)
        return self.recovery.recover_reservations(self.store.budget, self.ledger)


def build_record(**fields):
    return AttemptRecord(
        time=DAY, attempt_id="attempt", request_id="r", estimated_cost_usd="1", **fields
    )


@pytest.fixture
def start_machine(tmp_path):
    with RedisServer(tmp_path / "redis") as server, ExitStack() as stack:
        yield lambda worker_id, directory=None: stack.enter_context(
            SimulatedMachine(directory or tmp_path / worker_id, server, worker_id)
        )


@pytest.fixture
def no_grace_period(monkeypatch):
    monkeypatch.setattr("payonce.budget.recovery._RECONNECT_GRACE_PERIOD", 0)


@pytest.mark.usefixtures("no_grace_period")
def test_a_reservation_of_any_age_stays_held_until_the_heartbeat_expires(start_machine):
    owner, survivor = start_machine("owner"), start_machine("survivor")
    owner.reserve_dollar(age_seconds=7200)
    assert survivor.run_recovery() == 0
    owner.expire_heartbeat()
    assert survivor.run_recovery() == 1
    assert get_totals(survivor.store) == BudgetTotals(pending=NANO * 3 // 10)
    assert [record["error_class"] for record in read_records(survivor.directory)] == ["worker_died"]


def test_recovery_waits_for_the_grace_period_after_an_outage(start_machine, monkeypatch):
    monkeypatch.setattr("payonce.budget.recovery._RECONNECT_GRACE_PERIOD", 600)
    owner, survivor = start_machine("owner"), start_machine("survivor")
    owner.reserve_dollar()
    owner.expire_heartbeat()
    survivor.recovery._connected_since -= 700
    survivor.recovery._last_heartbeat -= 60
    assert survivor.run_recovery() == 0
    survivor.recovery._connected_since -= 700
    assert survivor.run_recovery() == 1


@pytest.mark.usefixtures("no_grace_period")
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"settlement_state": "settled", "cost_usd": "2"}, BudgetTotals(spent=2 * NANO)),
        ({"settlement_state": "pending", "exposure_usd": "1"}, BudgetTotals(pending=NANO)),
        ({"settlement_state": "released"}, BudgetTotals()),
    ],
)
@pytest.mark.parametrize("is_killed", [False, True])
def test_the_owners_record_replaces_the_estimate(start_machine, is_killed, fields, expected):
    owner, survivor = start_machine("owner"), start_machine("survivor")
    owner.reserve_dollar()
    owner.expire_heartbeat()
    assert survivor.run_recovery() == 1
    record = build_record(**fields)
    owner.ledger.write(record)
    if is_killed:
        owner.close()
        os.utime(owner.directory / "run" / "workers" / "owner", (0, 0))
        start_machine("successor", owner.directory).run_recovery()
    else:
        run_sync(owner.store.budget.settle(build_settlement_update(record)))
    assert get_totals(survivor.store) == expected


def test_closing_a_store_expires_its_heartbeat(start_machine):
    stopped, running = start_machine("stopped"), start_machine("running")
    stopped.close()
    expected = {
        "stopped": WorkerHeartbeat("stopped", socket.gethostname(), is_expired=True),
        "running": WorkerHeartbeat("running", socket.gethostname(), is_expired=False),
    }
    running.run_recovery()
    wait_until(lambda: run_sync(running.store.budget.read_heartbeats()).heartbeats == expected)
