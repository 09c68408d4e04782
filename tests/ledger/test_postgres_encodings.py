"""The PostgreSQL outbox with every kind of server encoding, and reports on a replica."""

import time

import pytest

from payonce.budget.postgres_rules import PostgresRuleBackup
from payonce.budget.store import RuleSnapshot
from payonce.config.settings import Settings
from payonce.ledger import open_ledger
from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.records import AttemptRecord
from payonce.tenants.names import StoredName
from payonce.tenants.postgres_store import PostgresNameStore
from payonce.utils.concurrency import run_sync
from tests.postgres_server import PostgresServer
from tests.reports.support import run_json_report, run_report

pytestmark = pytest.mark.slow

MODEL_NAMES = ["a\0b", "é", "模型\\", "\U0001f600", "\\u0000\x01", "plain"]
UNICODE_NAMES = ["a\ufffdb", *MODEL_NAMES[1:]]
# By server encoding: `MODEL_NAMES` as they are read back.
EXPECTED_NAMES = {
    "UTF8": UNICODE_NAMES,
    "SQL_ASCII": UNICODE_NAMES,
    "LATIN1": [r"a\ufffdb", "é", "\\u6a21\\u578b\\", r"\U0001f600", "\\u0000\x01", "plain"],
    "EUC_JP": [r"a\ufffdb", "é", "模型\\", r"\U0001f600", "\\u0000\x01", "plain"],
}


@pytest.fixture(scope="module")
def server():
    with PostgresServer() as server:
        yield server


def build_attempt(index, model_name):
    return AttemptRecord(
        time="2031-03-01T00:00:00.000Z",
        attempt_id=str(index),
        request_id="r",
        model_alias=model_name,
        raw_usage={model_name: model_name},
        settlement_state="settled",
        cost_usd="1",
    )


def write_attempts(url, directory, model_names):
    """Send one attempt for each name through the outbox. Return the errors by name."""
    errors = {}
    ledger = open_ledger(Settings(ledger=url, dir=directory), "w", time.time, errors.__setitem__)
    for index, model_name in enumerate(model_names):
        ledger.write(build_attempt(index, model_name))
    ledger.close()
    return errors


@pytest.mark.parametrize("encoding", EXPECTED_NAMES)
def test_every_record_arrives_in_any_server_encoding(server, tmp_path, encoding):
    url = server.create_database(encoding)
    assert write_attempts(url, tmp_path, MODEL_NAMES) == {}
    stored = sorted(LedgerDatabase(url), key=lambda record: record.attempt_id)
    assert stored == [build_attempt(*pair) for pair in enumerate(EXPECTED_NAMES[encoding])]
    assert run_json_report("--by", "model", env={"PAYONCE_LEDGER": url})["total"]["cost_usd"] == "6"


@pytest.mark.parametrize("encoding", EXPECTED_NAMES)
def test_backups_are_written_in_any_server_encoding(server, encoding):
    database = LedgerDatabase(server.create_database(encoding))
    names = PostgresNameStore(database)
    run_sync(
        names.add({str(index): StoredName("tag", text) for index, text in enumerate(MODEL_NAMES)})
    )
    stored = run_sync(names.get_all())
    assert [stored[digest].id for digest in sorted(stored)] == EXPECTED_NAMES[encoding]
    rules = PostgresRuleBackup(database, "store", "prefix")
    snapshot = RuleSnapshot(1, {text: text for text in MODEL_NAMES})
    rules.write_snapshot(snapshot)
    assert rules.read_snapshot() == snapshot


def test_client_encoding_in_the_url_is_ignored(server, tmp_path):
    url = f"{server.create_database()}?client_encoding=latin1"
    assert write_attempts(url, tmp_path, ["模型"]) == {}
    assert [record.model_alias for record in LedgerDatabase(url)] == ["模型"]


def test_a_constraint_violation_blocks_no_other_record(server, tmp_path, capsys):
    url = server.create_database()
    LedgerDatabase(url).insert([])
    server.execute_query(url, "ALTER TABLE payonce_attempt ADD CHECK (model_alias <> 'forbidden')")
    assert set(write_attempts(url, tmp_path, ["forbidden", "plain"])) == {"ledger_dropped"}
    assert [record.model_alias for record in LedgerDatabase(url)] == ["plain"]
    assert '"model_alias":"forbidden"' in capsys.readouterr().err


def test_a_report_on_a_replica_fails_with_a_read_only_error():
    with PostgresServer() as replica:
        empty_url, url = replica.create_database(), replica.create_database()
        LedgerDatabase(url).insert([build_attempt(0, "plain")])
        replica.restart_as_standby()
        for ledger_url in (url, empty_url):
            output = run_report(env={"PAYONCE_LEDGER": ledger_url}, status=1).output
            assert "read-only database, such as a replica. Point it at the primary" in output
