"""The ledger in a real PostgreSQL: no record is lost or duplicated."""

import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import msgspec
import pytest

from payonce.config.settings import Settings
from payonce.ledger import open_ledger
from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.reader import LedgerError, LedgerReader
from payonce.ledger.records import AttemptRecord, ReconciliationRecord, RequestRecord, StoredEntry
from payonce.utils.errors import ConfigError
from tests.postgres_server import PASSWORD, PostgresServer
from tests.redis_server import HOST, wait_until

pytestmark = pytest.mark.slow
TIME = "2031-03-01T00:00:00.000Z"


@pytest.fixture(scope="module")
def server():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def url(server):
    return server.create_database()


@pytest.fixture
def errors():
    return {}


@pytest.fixture
def start_ledger(url, tmp_path, errors):
    """Return a function that opens a worker's ledger."""
    with ExitStack() as stack:

        def start_ledger(worker="w", machine="a", url=url):
            settings = Settings(ledger=url, dir=tmp_path / machine)
            ledger = open_ledger(settings, worker, time.time, errors.__setitem__)
            stack.callback(ledger.close)
            return ledger

        yield start_ledger


def build_attempt(name, time=TIME, **fields):
    return AttemptRecord(time=time, attempt_id=str(name), request_id="r", **fields)


def read_stored_ids(url):
    return sorted(record.attempt_id for record in LedgerDatabase(url))


def test_every_record_type_round_trips(start_ledger, url, errors, tmp_path):
    records = [
        build_attempt(
            "a",
            model_id="'); DROP TABLE payonce_attempt; -- %s \\u0000 \U0001f600",
            payers=("p", "q,{}"),
            raw_usage={"details": {"cached": None}, "cost": 0.25},
            cost_usd="0.000000001",
            latency_ms=0.1,
        ),
        RequestRecord(time=TIME, request_id="r", outcome="hit", accepted=True, tags=()),
        StoredEntry(time=TIME, entry_id="e", bytes=1 << 40),
        ReconciliationRecord(
            time=TIME, attempt_id="a", settlement_state="released", source="operator"
        ),
    ]
    ledger = start_ledger()
    for record in records:
        ledger.write(record)
    ledger.close()
    assert list(LedgerDatabase(url)) == records
    assert not errors and not list(tmp_path.glob("a/*/*"))


def test_files_and_postgres_resolve_shuffled_duplicates_identically(url, tmp_path):
    rng = random.Random(7)
    records = []
    for name in range(200):
        state = rng.choice(["settled", "pending", "released"])
        worker_record = build_attempt(
            name, settlement_state=state, cost_usd=rng.choice([None, "1"])
        )
        records += rng.choices([worker_record, build_attempt(name, error_class="worker_died")], k=3)
        for day in range(rng.randrange(3)):
            reconciliation = ReconciliationRecord(
                time=f"2031-04-0{day + 1}",
                attempt_id=str(name),
                settlement_state="settled",
                source="file",
                cost_usd=rng.choice([None, "2", "3"]),
            )
            records += [reconciliation, reconciliation]
    rng.shuffle(records)
    (tmp_path / "day.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(records))
    for first in range(0, len(records), 150):
        LedgerDatabase(url).insert(records[first : first + 150])
    from_files = sorted(LedgerReader([tmp_path]).iter_records(), key=repr)
    assert sorted(LedgerReader([LedgerDatabase(url)]).iter_records(), key=repr) == from_files
    assert len(from_files) == 200


def test_concurrent_migrations_of_an_empty_database_succeed(url):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: LedgerDatabase(url).insert([build_attempt(name)]), range(8)))
    assert read_stored_ids(url) == list("01234567")


def test_workers_that_share_an_outbox_lose_nothing(start_ledger, url, errors):
    def write_records(worker):
        ledger = start_ledger(f"w{worker}")
        for number in range(300):
            ledger.write(build_attempt(f"{worker}-{number}"))
            time.sleep(0.002)
        ledger.close()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_records, range(4)))
    assert len(read_stored_ids(url)) == 1200
    assert not errors


def test_migration_adds_missing_columns(server, url):
    LedgerDatabase(url).insert([build_attempt("old")])
    server.execute_query(url, "DROP VIEW payonce_spend")
    server.execute_query(url, "ALTER TABLE payonce_attempt DROP exposure_usd, DROP cache_state")
    server.execute_query(url, "ALTER TABLE payonce_attempt ADD from_a_later_version text")
    LedgerDatabase(url).insert([build_attempt("new", exposure_usd="1")])
    assert list(LedgerDatabase(url)) == [
        build_attempt("old"),
        build_attempt("new", exposure_usd="1"),
    ]


def test_records_are_sent_after_a_database_outage(server, start_ledger, url, errors):
    ledger = start_ledger()
    ledger.write(build_attempt("before"))
    wait_until(lambda: read_stored_ids(url))
    server.stop()
    try:
        for number in range(2500):
            ledger.write(build_attempt(number))
        wait_until(lambda: errors)
        with pytest.raises(LedgerError):
            list(ledger.find_attempts("dead", ["x"], 0))
    finally:
        server.start()
    wait_until(lambda: len(read_stored_ids(url)) == 2501)
    assert set(errors) == {"ledger_unreachable"}


@pytest.mark.parametrize(
    "crash_patch",
    [
        "writer.PostgresLedger._run = lambda self: None",
        "pathlib.Path.unlink = lambda path: os.kill(os.getpid(), 9)",
    ],
    ids=["before sending", "between the commit and its acknowledgement"],
)
def test_a_killed_workers_records_arrive_once(start_ledger, url, tmp_path, crash_patch):
    script = f"""
import os, pathlib, time
from payonce.ledger import open_ledger
from payonce.ledger.postgres import writer
from payonce.ledger.records import AttemptRecord
from payonce.config.settings import Settings
{crash_patch}
settings = Settings(ledger={url!r}, dir={str(tmp_path / "a")!r})
ledger = open_ledger(settings, "dead", time.time, print)
with ledger._lock:
    for name in "abc":
        ledger.write(AttemptRecord(attempt_id=name, request_id="r"))
ledger._thread.join()
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert list(tmp_path.glob("a/outbox/*"))
    found = start_ledger().find_attempts("dead", {"a", "z"}, 0)
    assert {record.attempt_id for record in found} == {"a"}
    wait_until(lambda: not list(tmp_path.glob("a/outbox/*")))
    assert read_stored_ids(url) == ["a", "b", "c"]
    other_machine = start_ledger(machine="b").find_attempts("dead", {"b"}, 0)
    assert [record.attempt_id for record in other_machine] == ["b"]


def test_a_rejected_record_blocks_no_other_record(start_ledger, url, errors, capsys):
    ledger = start_ledger()
    ledger.write(build_attempt("nul", model_alias="a\0b", raw_usage={"\0": "\\\0"}))
    ledger.write(build_attempt("huge", input_tokens=2**63))
    ledger.write(build_attempt("plain"))
    ledger.close()
    assert read_stored_ids(url) == ["nul", "plain"]
    assert set(errors) == {"ledger_dropped"}
    assert '"attempt_id":"huge"' in capsys.readouterr().err


def test_a_record_written_after_close_is_not_lost(start_ledger, url, capsys):
    ledger = start_ledger()
    ledger.close()
    ledger.write(build_attempt("late"))
    ledger.write(build_attempt("later"))
    assert capsys.readouterr().err.count('"record":"attempt"') == 2
    start_ledger("next").close()
    assert read_stored_ids(url) == ["late", "later"]


def test_an_authentication_failure_retains_records_without_logging_the_password(
    start_ledger, url, errors, capsys
):
    ledger = start_ledger(url=url.replace(PASSWORD, "hunter2"))
    ledger.write(build_attempt("kept"))
    wait_until(lambda: errors)
    ledger.close()
    printed = capsys.readouterr().err
    assert "authentication failed" in str(errors["ledger_unreachable"])
    assert "hunter2" not in f"{errors}{printed}"
    assert '"attempt_id":"kept"' in printed and "ledger_unsent" in errors
    start_ledger("next").close()
    assert read_stored_ids(url) == ["kept"]


@pytest.mark.parametrize("password", ["hunter@two", "hunter/two", "hunter%two", "hunter/two?x"])
def test_a_password_that_breaks_the_url_is_not_quoted(server, password):
    with pytest.raises(ConfigError, match="%40") as error:
        LedgerDatabase(f"postgresql://payonce:{password}@{HOST}:{server.port}/postgres")
    assert "hunter" not in str(error.value) and "two" not in str(error.value)


def test_retention_deletes_earlier_days(start_ledger, url):
    old = [build_attempt(number, "2031-02-28T23:59:59.999Z") for number in range(6000)]
    LedgerDatabase(url).insert([*old, build_attempt("kept")])
    start_ledger().delete_before("2031-03")
    wait_until(lambda: read_stored_ids(url) == ["kept"])


def test_an_attempt_is_sent_before_the_send_interval(start_ledger, url, monkeypatch):
    monkeypatch.setattr("payonce.ledger.postgres.writer.SEND_INTERVAL", 3600)
    ledger = start_ledger()
    for name in "abc":
        ledger.write(build_attempt(name))
        wait_until(lambda name=name: name in read_stored_ids(url))
