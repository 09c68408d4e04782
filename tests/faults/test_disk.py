"""A disk that is full, and a directory that is read-only."""

import resource
import sys
from contextlib import contextmanager

import pytest

from tests.faults.harness import collect_outcomes
from tests.faults.invariants import assert_invariants
from tests.support import read_records

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and capabilities"),
]


@contextmanager
def simulate_full_disk(server, max_file_bytes=0):
    pid, kind = server.process.pid, resource.RLIMIT_FSIZE
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (max_file_bytes, before[1]))
    yield
    resource.prlimit(pid, kind, before)


@contextmanager
def make_read_only(directory):
    modes = {path: path.stat().st_mode for path in (directory, *directory.rglob("*"))}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        yield
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


def test_a_full_disk_serves_hits_and_admits_only_what_it_can_reserve(harness):
    server = harness.serve(LOG_THROUGH_A_PIPE=1)
    harness.send_request(server, "Stored")
    harness.provider.script(times=1, hang=True)
    in_flight = harness.start_request(server)
    harness.provider.wait_for(2)
    # 100 bytes is less than one record, so the write is partial.
    with simulate_full_disk(server, max_file_bytes=100):
        harness.provider.release()
        assert in_flight.result() == "miss"
        assert harness.send_request(server, "Stored") == "hit"
        expected = {503} if harness.store == "disk" else {"miss", "hit", "joined"}
        assert set(collect_outcomes(harness.start_mixed_load(server))) <= expected
    disk_faults = ["budget_unavailable", "cache_unavailable"] if harness.store == "disk" else []
    assert_invariants(harness, "ledger_unwritable", *disk_faults)
    assert len(read_records(server.directory, "delivery")) == len(harness.exchanges)


def test_without_a_budget_a_full_disk_refuses_nothing_and_the_totals_catch_up(disk_harness):
    server = disk_harness.serve(LOG_THROUGH_A_PIPE=1, PAYONCE_BUDGET_TOTAL="")
    with simulate_full_disk(server):
        assert set(collect_outcomes(disk_harness.start_mixed_load(server))) == {"miss"}
    assert_invariants(disk_harness, "ledger_unwritable", "cache_unavailable")


@pytest.mark.parametrize("used_before", [False, True])
def test_a_read_only_directory_stops_start_up_and_loses_nothing(harness, used_before):
    directory = harness.directory / "a" / "payonce"
    directory.mkdir(parents=True)
    if used_before:
        earlier = harness.serve()
        harness.send_request(earlier)
        earlier.stop()
    with (
        make_read_only(directory),
        pytest.raises(AssertionError, match="PAYONCE_DIR: cannot write to"),
    ):
        harness.serve(OBEY_PERMISSIONS=1)
    harness.serve(OBEY_PERMISSIONS=1)
    assert_invariants(harness)


@pytest.mark.parametrize(("name", "store"), [("budget.db", "budget"), ("cache/cache.db", "cache")])
def test_a_database_that_was_read_only_at_start_up_recovers_when_writable(
    disk_harness, name, store
):
    earlier = disk_harness.serve()
    earlier.stop()
    (earlier.directory / name).chmod(0o400)
    server = disk_harness.serve(OBEY_PERMISSIONS=1)
    assert disk_harness.send_request(server) == (503 if store == "budget" else "miss")
    for path in server.directory.glob(f"{name}*"):
        path.chmod(0o600)
    assert_invariants(disk_harness, f"{store}_unavailable")
