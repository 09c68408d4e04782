"""Unit tests of the ledger writers, for faults that are hard to reproduce through a server."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime

import pytest

from payonce.ledger import writer
from payonce.ledger.records import AttemptRecord, RequestRecord
from payonce.ledger.writer import FileLedger, StdoutLedger, format_timestamp
from payonce.testing import Clock
from tests.redis_server import wait_until
from tests.support import read_records


class WriterHarness:
    def __init__(self, directory, ledger_class=FileLedger):
        self.clock, self.faults = Clock(datetime(2031, 3, 31, 23, 59, 59)), []
        self.ledger = ledger_class(
            directory, "w", self.clock, lambda name, _: self.faults.append(name)
        )

    def write_request_record(self, name):
        self.ledger.write(
            RequestRecord(time=format_timestamp(self.clock()), request_id=name, outcome="hit")
        )


@contextmanager
def redirect_stdout_to_pipe():
    read_fd, write_fd = os.pipe()
    saved = os.dup(1)
    os.dup2(write_fd, 1)
    os.close(write_fd)
    try:
        with open(read_fd, "rb") as pipe:
            yield pipe
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def test_threads_lose_no_record_while_files_rotate_by_size(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_FILE_BYTES", 1000)
    harness, interval = WriterHarness(tmp_path), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            for number in range(10_000):
                pool.submit(harness.write_request_record, str(number))
                if number % 100 == 0:
                    pool.submit(harness.ledger.run_maintenance)
    finally:
        sys.setswitchinterval(interval)
    harness.ledger.close()
    assert sorted(int(record["request_id"]) for record in read_records(tmp_path)) == [
        *range(10_000)
    ]
    assert len(list(tmp_path.glob("ledger/*"))) > 1
    assert not harness.faults


def test_retention_does_not_delete_a_record_written_after_midnight(tmp_path):
    harness = WriterHarness(tmp_path)
    harness.write_request_record("March")
    harness.clock.advance(1)
    harness.write_request_record("April")
    harness.ledger.delete_before("2031-04-01")
    assert [record["request_id"] for record in read_records(tmp_path)] == ["April"]


def test_request_records_do_not_evict_attempts_from_the_backlog(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_BACKLOG", 10)
    harness = WriterHarness(tmp_path)
    (tmp_path / "ledger").touch()
    for number in range(20):
        harness.write_request_record(str(number))
    harness.ledger.write(AttemptRecord(attempt_id="paid", request_id="r"))
    (tmp_path / "ledger").unlink()
    harness.ledger.run_maintenance()
    assert [record["attempt_id"] for record in read_records(tmp_path, "attempt")] == ["paid"]
    assert set(harness.faults) == {"ledger_unwritable", "ledger_dropped"}


@pytest.mark.parametrize("blocks", [True, False])
@pytest.mark.slow
def test_a_stalled_pipe_is_reported_and_loses_no_record_on_an_unwritable_disk(tmp_path, blocks):
    (tmp_path / "run").touch()
    with redirect_stdout_to_pipe() as pipe:
        os.set_blocking(1, blocks)
        harness = WriterHarness(tmp_path, StdoutLedger)
        for number in range(2000):
            harness.write_request_record(str(number))
        wait_until(lambda: harness.ledger.run_maintenance() or harness.faults)
        assert set(harness.faults) == {"ledger_unwritable"}
        assert all(b'"request_id":"%d"' % number in pipe.readline() for number in range(2000))
        harness.ledger.close()


def test_a_record_that_comes_after_shutdown_is_not_lost(tmp_path, capfd):
    for ledger_class in (FileLedger, StdoutLedger):
        harness = WriterHarness(tmp_path, ledger_class)
        harness.ledger.close()
        harness.write_request_record(ledger_class.__name__)
    assert [record["request_id"] for record in read_records(tmp_path)] == ["FileLedger"]
    assert '"request_id":"StdoutLedger"' in capfd.readouterr().err


def test_an_attempt_whose_raw_usage_is_too_deep_to_write_keeps_its_counters(tmp_path):
    raw = {}
    for _ in range(20_000):
        raw = {"details": raw}
    attempt = AttemptRecord(attempt_id="a", request_id="r", input_tokens=7, raw_usage=raw)
    WriterHarness(tmp_path).ledger.write(attempt)
    assert [(r["input_tokens"], r["raw_usage"]) for r in read_records(tmp_path)] == [(7, None)]


@pytest.mark.parametrize(("depth", "is_written"), [(32, True), (33, False)])
def test_raw_usage_has_one_depth_limit_on_every_python(tmp_path, depth, is_written):
    details = 1
    for _ in range(depth - 1):
        details = [details]
    raw = {"details": details}
    WriterHarness(tmp_path).ledger.write(
        AttemptRecord(attempt_id="a", request_id="r", raw_usage=raw)
    )
    assert [record["raw_usage"] for record in read_records(tmp_path)] == [
        raw if is_written else None
    ]
