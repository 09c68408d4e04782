import os
import sqlite3
import time
from contextlib import closing

import pytest

from payonce.runtime.provider import RuntimeProvider
from payonce.utils.errors import ConfigError
from tests.cli.doctor.support import (
    OTHER_SECRET,
    SECRET,
    build_attempt,
    get_only_finding,
    list_findings,
    read_files,
    record_spend,
    run_service,
    set_settings,
)

pytestmark = pytest.mark.slow


def test_used_directory_passes_without_modification(data_directory):
    run_service(build_attempt("gpt-4o", time.time(), cost_usd="0.01"))
    before = read_files(data_directory)
    assert list_findings("problem") == list_findings("warning") == []
    assert any("budget.db is intact" in finding for finding in list_findings("ok"))
    assert read_files(data_directory) == before


def test_totals_of_a_running_service_are_read():
    record_spend(RuntimeProvider().start())
    assert any("budget.db is intact" in finding for finding in list_findings("ok"))


@pytest.mark.parametrize(
    "content", [None, b"", b"not a database" * 500], ids=["gone", "empty", "junk"]
)
def test_lost_totals_are_reported_without_repair(data_directory, content):
    run_service()
    for path in data_directory.glob("budget.db*"):
        path.unlink()
    if content is not None:
        (data_directory / "budget.db").write_bytes(content)
    before = read_files(data_directory)
    assert "payonce reconcile --rebuild" in get_only_finding("problem")
    assert read_files(data_directory) == before


def test_totals_marked_as_lost_are_reported(data_directory):
    run_service()
    (data_directory / "budget.db").unlink()
    RuntimeProvider().start()
    assert "are lost" in get_only_finding("problem")


def test_newer_schema_version_requires_upgrade(data_directory):
    run_service()
    with closing(sqlite3.connect(data_directory / "budget.db")) as db:
        db.execute("PRAGMA user_version = 99")
    assert "Upgrade payonce" in get_only_finding("problem")


def test_corrupt_admin_rules_are_a_problem(data_directory):
    run_service()
    (data_directory / "budget-rules.json").write_text("{")
    assert "admin API" in get_only_finding("problem")


def test_ledger_that_cannot_be_written_is_a_problem(data_directory):
    data_directory.mkdir()
    (data_directory / "ledger").write_text("")
    assert "ledger cannot be written" in get_only_finding("problem")


@pytest.mark.parametrize(("first", "then"), [("", SECRET), (SECRET, ""), (SECRET, OTHER_SECRET)])
def test_secret_that_stops_a_worker_is_a_problem(first, then):
    set_settings(secret=first)
    run_service()
    assert list_findings("problem") == []
    set_settings(secret=then)
    assert "PAYONCE_SECRET" in get_only_finding("problem")
    with pytest.raises(ConfigError):
        RuntimeProvider().start()


def test_damaged_or_lost_secret_file_is_a_problem(data_directory):
    run_service(build_attempt("gpt-4o", time.time(), cost_usd="0.01"))
    (data_directory / "secret").write_text("abc")
    assert "64 hex digits" in get_only_finding("problem")
    (data_directory / "secret").unlink()
    assert "is missing" in get_only_finding("problem")
    assert not (data_directory / "secret").exists()


def test_secret_that_anyone_can_read_is_a_warning(data_directory):
    run_service()
    os.chmod(data_directory, 0o755)
    os.chmod(data_directory / "secret", 0o644)
    assert "chmod 600" in get_only_finding("warning")
