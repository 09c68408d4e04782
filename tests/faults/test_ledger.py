"""A ledger that cannot be written, is deleted, rotates, expires, or goes to standard output."""

import shutil
import time
from datetime import UTC, datetime

import pytest

from tests.faults.harness import collect_outcomes, wait_for_fault
from tests.faults.invariants import assert_invariants
from tests.support import read_records

pytestmark = pytest.mark.slow


def test_records_are_buffered_while_the_ledger_is_unwritable(harness):
    server = harness.serve()
    (server.directory / "ledger").touch()
    assert set(collect_outcomes(harness.start_mixed_load(server))) <= {"hit", "miss", "joined"}
    (server.directory / "ledger").unlink()
    assert_invariants(harness, "ledger_unwritable")
    assert len(read_records(server.directory, "delivery")) == len(harness.exchanges)


def test_records_still_buffered_at_shutdown_are_written_to_the_log(disk_harness):
    server = disk_harness.serve()
    (server.directory / "ledger").touch()
    disk_harness.send_request(server)
    server.stop()
    wait_for_fault(server, "ledger_dropped")
    (server.directory / "ledger").unlink()
    log_copy = disk_harness.directory / "log-copy.jsonl"
    log_copy.write_text(server.log)
    server.start()
    assert_invariants(disk_harness, ledgers=[server.directory, log_copy])


def test_a_deleted_ledger_is_reported_and_recreated(disk_harness):
    server = disk_harness.serve()
    disk_harness.send_request(server)
    backup = shutil.copytree(server.directory / "ledger", disk_harness.directory / "backup")
    shutil.rmtree(server.directory / "ledger")
    wait_for_fault(server, "ledger_deleted")
    assert_invariants(disk_harness, "ledger_deleted", ledgers=[server.directory, backup])


def test_workers_do_not_interleave_records_on_standard_output(disk_harness):
    server = disk_harness.serve(workers=3, preload=True, PAYONCE_LEDGER="stdout")
    collect_outcomes(disk_harness.start_mixed_load(server, 200))
    (log,) = server.directory.parent.glob("server-*.log")
    assert_invariants(disk_harness, ledgers=[log])
    server.stop()
    assert server.log.count('{"record":"delivery"') == len(disk_harness.exchanges)
    assert not (server.directory / "ledger").exists()


def test_retention_deletes_old_days_but_never_the_current_month(disk_harness):
    ledger = disk_harness.directory / "a" / "payonce" / "ledger"
    ledger.mkdir(parents=True)
    names = ["2031-02-28-old-0000.jsonl", "2031-03-01-old-0000.jsonl", "2031-03-19-old-0000.jsonl"]
    for name in [*names, "notes.jsonl"]:
        (ledger / name).touch()
    offset = datetime(2031, 3, 20, 12, tzinfo=UTC).timestamp() - time.time()
    expected_files = {
        ("", "day"): names,
        ("2d", "month"): names[1:],
        # A budget rule may be monthly even if PAYONCE_BUDGET_PERIOD is `day`.
        ("2d", "day"): names[1:],
    }
    for (retention, period), expected in expected_files.items():
        env = {"PAYONCE_LEDGER_RETENTION": retention, "PAYONCE_BUDGET_PERIOD": period}
        disk_harness.serve(CLOCK_OFFSET=offset, **env).stop()
        assert sorted(path.name for path in ledger.iterdir()) == [*expected, "notes.jsonl"]
