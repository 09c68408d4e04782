"""Real servers lose Redis's data, or are killed with their directory while PostgreSQL is down."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.reader import LedgerReader
from tests.faults.harness import collect_outcomes, get_budget
from tests.postgres_server import PostgresServer
from tests.redis_server import wait_until as wait_until

pytestmark = pytest.mark.slow


def test_attempts_of_a_killed_pod_reach_postgresql_after_its_outage(redis_harness):
    postgres = redis_harness.enter_context(PostgresServer())
    killed, live_server = redis_harness.start_server_pair(
        PAYONCE_LEDGER=postgres.url, PAYONCE_SECRET="ab" * 32
    )
    with postgres.stop_temporarily():
        assert (
            collect_outcomes([redis_harness.start_request(killed) for _ in range(64)])
            == ["miss"] * 64
        )
        killed.stop(signal.SIGKILL)
        shutil.rmtree(killed.directory)
    reader = LedgerReader([LedgerDatabase(postgres.url)])
    wait_until(lambda: len(list(reader.iter_attempts())) == 64)
    assert {attempt.cost_usd for attempt in reader.iter_attempts()} == {"0.00501"}
    assert get_budget(live_server)["spent"] == "0.32064"


def test_a_rebuild_stops_without_the_ledger_of_a_running_machine(redis_harness):
    first, second = redis_harness.start_server_pair()
    assert [redis_harness.send_request(first), redis_harness.send_request(second)] == [
        "miss",
        "miss",
    ]
    redis_harness.redis.client.flushall()
    command = [sys.executable, "-m", "payonce", "reconcile", "--rebuild"]
    result = subprocess.run(command, env=os.environ | first.env, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"running machine is missing or outdated ({socket.gethostname()})" in result.stderr
    assert redis_harness.send_request(first) == 503
    redis_harness.rebuild_budget()
    assert get_budget(first)["spent"] == "0.01002"
