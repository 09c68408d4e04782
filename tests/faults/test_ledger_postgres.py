"""Pods with a read-only directory, Redis and PostgreSQL, while the database or a worker dies."""

import signal

import pytest

from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.reader import LedgerReader
from payonce.ledger.records import RequestRecord
from payonce.utils.money import to_nanos
from tests.faults.harness import collect_outcomes, get_budget, get_fault_codes, wait_for_fault
from tests.postgres_server import PASSWORD, PostgresServer
from tests.redis_server import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def postgres(redis_harness):
    return redis_harness.enter_context(PostgresServer())


@pytest.fixture
def start_pod(redis_harness, postgres):
    def start_pod(name, **options):
        pod_directory = redis_harness.directory / name
        (pod_directory / "app").mkdir(parents=True, mode=0o555)
        (pod_directory / "tmp").mkdir()
        env = {"PAYONCE_LEDGER": postgres.url, "PAYONCE_SECRET": "ab" * 32, "OBEY_PERMISSIONS": 1}
        env |= {"PAYONCE_DIR": pod_directory / "app" / ".payonce", "TMPDIR": pod_directory / "tmp"}
        return redis_harness.serve(name, **env, **options)

    return start_pod


def assert_records_consistent(harness, postgres, server):
    """Assert that the clients, the provider, the ledger and the budget totals agree."""
    reader = LedgerReader([LedgerDatabase(postgres.url)])
    wait_until(
        lambda: (
            sum(type(r) is RequestRecord for r in reader.iter_records()) >= len(harness.exchanges)
        )
    )
    assert sum(type(record) is RequestRecord for record in reader.scan()) == len(harness.exchanges)
    attempts = list(reader.iter_attempts())
    assert len(attempts) == harness.provider.count()
    spent = sum(to_nanos(attempt.cost_usd or 0) for attempt in attempts)
    wait_until(lambda: to_nanos(get_budget(server)["spent"]) == spent > 0)
    return attempts


def test_read_only_pods_share_one_ledger_and_log_no_fault(redis_harness, postgres, start_pod):
    servers = [start_pod("a", workers=2), start_pod("b")]
    for server in servers:
        assert set(collect_outcomes(redis_harness.start_mixed_load(server, 20))) <= {
            "miss",
            "hit",
            "joined",
        }
    attempts = assert_records_consistent(redis_harness, postgres, servers[0])
    assert len({attempt.tenant for attempt in attempts}) == 5
    for server in servers:
        assert not get_fault_codes(server) - {"redis_timeout"}
    assert not list(redis_harness.directory.glob("?/app/*"))


def test_a_worker_killed_during_a_database_outage_loses_no_record(
    redis_harness, postgres, start_pod
):
    server = start_pod("a")
    postgres.stop()
    assert [redis_harness.send_request(server) for _ in range(10)] == ["miss"] * 10
    wait_for_fault(server, "ledger_unreachable")
    redis_harness.provider.script(times=1, hang=True)
    redis_harness.start_request(server)
    redis_harness.provider.wait_for(11)
    server.stop(signal.SIGKILL)
    server.start()
    assert redis_harness.send_request(server) == "miss"
    postgres.start()
    wait_for_fault(server, "worker_died")
    wait_until(
        lambda: len(list(LedgerReader([LedgerDatabase(postgres.url)]).iter_attempts())) == 12
    )
    attempts = assert_records_consistent(redis_harness, postgres, server)
    assert [a.error_class for a in attempts if a.error_class] == ["worker_died"]
    assert PASSWORD not in server.log
