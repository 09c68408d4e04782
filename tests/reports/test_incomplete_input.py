"""`report` and `advise` warn when their input is incomplete."""

import pytest
from click.testing import CliRunner

from payonce.cli import main
from payonce.ledger.periods import PeriodReader
from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.records import AttemptRecord, ReconciliationRecord, RequestRecord
from tests.postgres_server import PostgresServer
from tests.reports.support import encode_lines

RECONCILIATION = ReconciliationRecord(
    time="2026-03-09T00:00:00.000Z",
    attempt_id="2",
    settlement_state="settled",
    source="invoice",
    cost_usd="7",
)


def build_day_records(number):
    time = f"2026-03-0{number}T12:00:00.000Z"
    return [
        AttemptRecord(time=time, attempt_id=str(number), request_id=str(number)),
        RequestRecord(time=time, request_id=str(number), outcome="miss"),
    ]


@pytest.fixture
def ledger_directory(tmp_path):
    ledger_directory = tmp_path / ".payonce" / "ledger"
    ledger_directory.mkdir(parents=True)
    for number in (1, 2, 3):
        (ledger_directory / f"2026-03-0{number}-{'a' * 12}-0000.jsonl").write_bytes(
            encode_lines(build_day_records(number))
        )
    return ledger_directory


def run_command(*arguments, **options):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result


def test_period_reader_skips_only_earlier_worker_files(ledger_directory):
    (ledger_directory / "2026-03-01-to-09.jsonl").write_bytes(encode_lines([RECONCILIATION]))
    reader = PeriodReader([ledger_directory], "2026-03-02T06:00", "2026-03-03")
    assert [(item.attempt_id, item.cost_usd) for item in reader.iter_attempts()] == [("2", "7")]
    assert reader.stats.files == 3


def test_an_empty_period_is_reported_as_empty(ledger_directory):
    assert "No requests" in run_command("advise", "--since", "2026-04-01").stdout
    assert "No requests" in run_command("advise", "--since", "2026-04-01", "--json").stderr
    assert "No records match" in run_command("report", "--month", "2026-04", "--csv").stderr


def test_advise_reports_malformed_lines_from_stdin():
    printed = run_command(
        "advise", "-", input=encode_lines(build_day_records(1)) + b'{"record":"delivery"}\n'
    ).stdout
    assert "Replayed 1 request" in printed
    assert "Skipped 1 damaged record" in printed


@pytest.mark.parametrize("command", ["report", "advise"])
def test_local_files_produce_a_warning_with_a_stdout_ledger(ledger_directory, command):
    assert "collected log" in run_command(command, env={"PAYONCE_LEDGER": "stdout"}).stderr


@pytest.mark.slow
def test_file_records_missing_from_postgres_produce_a_warning(ledger_directory):
    with PostgresServer() as postgres:
        database = LedgerDatabase(postgres.url)
        database.insert([*build_day_records(2), *build_day_records(3), RECONCILIATION])
        env = {"PAYONCE_LEDGER": postgres.url}
        for command in ("report", "advise"):
            assert "not in PostgreSQL" in run_command(command, env=env).stderr
            assert not run_command(command, "--since", "2026-03-02", env=env).stderr
        advice = run_command("advise", "--since", "2026-03-02", "--until", "2026-03-02", env=env)
        assert "Replayed 1 request, which cost $7.00" in advice.stdout
        database.insert(build_day_records(1))
        assert not run_command("report", env=env).stderr
