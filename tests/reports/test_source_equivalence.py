"""The SQL agrees with the first release, with the reader, and between its two databases."""

import json
import shutil
from collections import Counter

import pytest

from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.reader import LedgerReader
from payonce.reports.billing import query_expected_charges
from payonce.reports.ledger import open_files, open_postgres
from payonce.reports.selection import RecordFilter
from payonce.utils.money import to_nanos
from tests.postgres_server import PostgresServer
from tests.reports.support import encode_lines, generate_records, run_csv_report, run_json_report
from tests.upgrade_data import GOLDEN_DIRECTORY, select_expected_keys

OPTIONS = [
    ("--operating-cost", "3", "--baseline-operating-cost", "1"),
    ("--since", "2026-02-28T05:00", "--until", "2026-03-02"),
    ("--model", "it's"),
    ("--model", "claude"),
]


@pytest.fixture(scope="module")
def golden_directory(tmp_path_factory):
    """Four ledgers with duplicates and damaged lines, each with version 0.1.0's reports of it."""
    directory = tmp_path_factory.mktemp("golden")
    shutil.unpack_archive(GOLDEN_DIRECTORY / "0.1.0" / "reports.tar.xz", directory, filter="data")
    return directory


@pytest.fixture(scope="module")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("ledger_name", "0123")
def test_reports_match_the_golden_files(golden_directory, ledger_name):
    directory = golden_directory / ledger_name
    for case in json.loads((directory / "expected.json").read_text()):
        expected = case["report"]
        actual = run_json_report(directory, *case["options"])
        assert expected["reading"]["duplicates"] and expected["reading"]["damaged_lines"]
        # Version 0.1.0 leaves tied rows in input order.
        for report in (expected, actual):
            report["not_cached"].sort(key=repr)
        assert select_expected_keys(actual, expected) == expected


@pytest.mark.parametrize("seed", range(2))
def test_sql_resolves_records_as_the_reader_does(tmp_path, seed):
    (tmp_path / "day.jsonl").write_bytes(encode_lines(generate_records(seed)))
    reader = LedgerReader([tmp_path])
    expected = Counter()
    for attempt in reader.iter_attempts():
        day = attempt.time[:10]
        if attempt.settlement_state == "settled":
            expected[day, "cost_usd"] += to_nanos(attempt.cost_usd or 0)
        if attempt.settlement_state == "pending":
            pending = attempt.exposure_usd or attempt.estimated_cost_usd or 0
            expected[day, "pending_usd"] += to_nanos(pending)

    report = run_json_report(tmp_path, "--by", "day")
    found = {
        (row["day"], name): to_nanos(row[name]) for row in report["rows"] for _, name in expected
    }
    assert found == expected
    assert report["reading"]["duplicates"] == reader.stats.duplicates
    assert report["reading"]["reconciled_attempts"] == reader.stats.reconciled_attempts


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_postgres_and_files_give_the_same_report(postgres, tmp_path, seed):
    records = generate_records(seed)
    (tmp_path / "day.jsonl").write_bytes(encode_lines(records))
    url = postgres.create_database()
    LedgerDatabase(url).insert(records)
    environment = {"PAYONCE_LEDGER": url}

    for options in [*OPTIONS, ("--model", "é\\"), ("--provider", "azure")]:
        from_files = run_json_report(tmp_path, *options)
        from_database = run_json_report(*options, env=environment)
        assert from_files["total"]["requests"]
        assert from_files | {"reading": None} == from_database | {"reading": None}
    for by in ("team,model", "tag,day", "provider,tenant", "key,user,org,end_user"):
        assert run_csv_report(tmp_path, "--by", by) == run_csv_report("--by", by, env=environment)
    with open_files([tmp_path]) as files, open_postgres(LedgerDatabase(url)) as database:
        assert query_expected_charges(files, RecordFilter()) == query_expected_charges(
            database, RecordFilter()
        )
