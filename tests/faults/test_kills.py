"""Workers that get `kill -9`."""

import os
import signal
from decimal import Decimal

import pytest

from tests.faults.harness import collect_outcomes, get_budget
from tests.faults.invariants import assert_invariants
from tests.redis_server import wait_until
from tests.support import read_records

pytestmark = pytest.mark.slow


def test_a_reservation_outlives_a_kill_and_a_restart_as_pending_exposure(harness):
    server = harness.serve(PAYONCE_BUDGET_TOTAL="2.5")
    harness.send_request(server)
    harness.provider.script(times=1, hang=True)
    interrupted = harness.start_request(server)
    harness.provider.wait_for(2)
    server.stop(signal.SIGKILL)
    server.start()
    assert interrupted.result() is None
    assert_invariants(harness, "worker_died")
    (record,) = [r for r in read_records(server.directory, "attempt") if r["error_class"]]
    assert (record["error_class"], record["settlement_state"]) == ("worker_died", "pending")
    assert record["input_tokens"] is record["cost_usd"] is None
    assert Decimal(get_budget(server)["pending"]) > 1


def test_workers_that_are_killed_under_load_lose_no_attempt(harness):
    server = harness.serve(workers=3, preload=True)
    harness.provider.script(delay=0.05)
    for _ in range(4):
        worker_pid, before = server.client.get("/pid").json(), harness.provider.count()
        load = harness.start_mixed_load(server, 20) + [
            harness.start_request(server) for _ in range(40)
        ]
        harness.provider.wait_for(before + 15)
        os.kill(worker_pid, signal.SIGKILL)
        collect_outcomes(load)
    assert_invariants(harness)


def test_a_killed_leader_frees_its_joiners(harness):
    live_server, leader = harness.start_server_pair()
    harness.provider.script(times=1, hang=True)
    harness.start_request(leader, "Same")
    harness.provider.wait_for(1)
    joiners = [harness.start_request(live_server, "Same") for _ in range(5)]
    assert harness.send_request(live_server) == "miss"
    assert not any(joiner.done() for joiner in joiners)
    leader.stop(signal.SIGKILL)
    assert set(collect_outcomes(joiners)) <= {"miss", "joined", "hit"}
    leader.start()
    assert_invariants(harness)


def test_a_paused_replica_settles_the_reservation_that_became_pending(redis_harness):
    harness, (live_server, paused) = redis_harness, redis_harness.start_server_pair()
    harness.provider.script(times=1, hang=True)
    request = harness.start_request(paused)
    harness.provider.wait_for(1)
    paused.process.send_signal(signal.SIGSTOP)
    (worker_id,) = (path.name for path in paused.directory.glob("run/workers/*"))

    def expire_heartbeat():
        client, key = harness.redis.client, "payonce:{budget}:heartbeats"
        ((member, _),) = client.zscan_iter(key, f"{worker_id} *")
        client.zadd(key, {member: client.time()[0] * 1000})
        return Decimal(get_budget(live_server)["pending"]) > 1

    wait_until(expire_heartbeat)
    paused.process.send_signal(signal.SIGCONT)
    harness.provider.release()
    assert request.result() == "miss"
    assert_invariants(harness, "worker_died")
    assert get_budget(live_server)["pending"] == "0"
