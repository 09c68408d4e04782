"""The Parquet cache never changes a report's result."""

import gzip
import os
import random
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from payonce.ledger.records import AttemptRecord, ReconciliationRecord, RequestRecord, StoredEntry
from payonce.ledger.report_cache import get_cache_path
from payonce.ledger.writer import FileLedger
from payonce.reports.ledger import open_files
from payonce.reports.sources import files
from payonce.reports.sources.parquet_cache import ParquetCacheDirectory
from tests.reports.support import encode_lines, generate_records, run_csv_report, run_json_report

pytestmark = pytest.mark.slow

TIME = "2026-03-01T12:00:00.000Z"


def build_settled_attempt(name, usd, **fields):
    fields = {"settlement_state": "settled", "cost_usd": usd} | fields
    return AttemptRecord(time=TIME, attempt_id=name, request_id=name, **fields)


@pytest.fixture
def data_directory(tmp_path):
    data_directory = tmp_path / "it's [a] h*me=1"
    (data_directory / "ledger").mkdir(parents=True)
    write_ledger_file(
        data_directory,
        "a",
        build_settled_attempt("1", "1"),
        build_settled_attempt("2", None, settlement_state="pending"),
    )
    return data_directory


def write_ledger_file(data_directory, name, *records, mode="wb"):
    path = data_directory / "ledger" / f"{name}.jsonl"
    with path.open(mode) as file:
        file.write(encode_lines(records))
    return path


def query_total(data_directory, column="cost_usd"):
    return run_json_report(data_directory, "--by", "day")["total"][column]


def test_only_files_that_changed_are_parsed_again(data_directory, monkeypatch):
    query_total(data_directory)
    parsed = []
    convert = files.convert_to_parquet
    monkeypatch.setattr(
        files, "convert_to_parquet", lambda *args: parsed.extend(args[1]) or convert(*args)
    )
    added = write_ledger_file(data_directory, "b", build_settled_attempt("3", "2"))
    assert (query_total(data_directory), parsed) == ("3", [added])
    assert sorted(os.listdir(data_directory / "ledger")) == ["a.jsonl", "b.jsonl"]


def test_late_records_invalidate_cached_days(data_directory):
    write_ledger_file(
        data_directory,
        "a",
        RequestRecord(time=TIME, request_id="h", outcome="hit", entry_id="e"),
        mode="ab",
    )
    assert (query_total(data_directory), query_total(data_directory, "saved_usd")) == ("1", None)
    reconciliation = ReconciliationRecord(
        attempt_id="2", settlement_state="settled", source="s", cost_usd="4"
    )
    late = write_ledger_file(
        data_directory,
        "b",
        build_settled_attempt("1", "1"),
        reconciliation,
        StoredEntry(entry_id="e", attempt_id="2"),
    )
    assert (query_total(data_directory), query_total(data_directory, "saved_usd")) == ("5", "4")
    late.unlink()
    assert (query_total(data_directory), query_total(data_directory, "saved_usd")) == ("1", None)
    assert not list((data_directory / "ledger.compact").glob("b.*"))


def test_small_files_of_one_month_share_a_parquet_file(tmp_path, monkeypatch):
    (tmp_path / "ledger").mkdir()
    days = ["2026-02-28", "2026-03-01", "2026-03-02", "2026-03-03"]
    paths = [write_ledger_file(tmp_path, day, build_settled_attempt(day, "1")) for day in days]
    monkeypatch.setattr(files, "_MAX_PARTITION_BYTES", 2 * paths[0].stat().st_size)
    assert query_total(tmp_path) == "4"
    copies = tmp_path.glob("ledger.compact/2026-*.parquet")
    assert sorted(path.name[:10] for path in copies) == ["2026-02-28", "2026-03-01", "2026-03-03"]

    run_json_report(tmp_path, "--by", "end_user")
    paths[2].unlink()
    assert query_total(tmp_path) == "3"
    cached_parts = [part for parts in read_cached_partitions(tmp_path).values() for part in parts]
    assert {file for part in cached_parts for file in part.files} == {*paths[:2], paths[3]}


@pytest.mark.parametrize("last_line", [b"", b'{"record":"attempt","attempt_id'])
def test_files_that_share_a_parquet_file_give_the_result_of_separate_files(
    tmp_path, monkeypatch, last_line
):
    (tmp_path / "ledger").mkdir()
    records = generate_records(1, requests=60)
    for index in range(3):
        path = write_ledger_file(tmp_path, f"2026-03-0{index + 1}", *records[index::2])
        # The first record of an ID applies, so the order of the files matters.
        duplicate = encode_lines([build_settled_attempt("duplicate", str(index + 1))])
        path.write_bytes(path.read_bytes() + duplicate + last_line)
    path.with_suffix(".jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    shared = run_json_report(tmp_path, "--by", "day,team")
    monkeypatch.setattr(files, "_MAX_PARTITION_BYTES", 0)
    assert run_json_report(tmp_path, "--by", "day,team") == shared


@pytest.mark.parametrize("seed", range(2))
def test_cached_results_equal_uncached_results_after_each_change(tmp_path, seed):
    (tmp_path / "ledger").mkdir()
    rng = random.Random(seed)
    records = generate_records(seed, requests=120)
    for name in "bcdefghi":
        write_ledger_file(tmp_path, name, *[records.pop() for _ in range(30)])
    changes = [
        lambda: write_ledger_file(tmp_path, "i", records.pop(), mode="ab"),
        lambda: write_ledger_file(tmp_path, "c", *records[::3], mode="ab"),
        lambda: write_ledger_file(tmp_path, "j", *records[1::3]),
        lambda: write_ledger_file(tmp_path, "e", *records[::2]),
        lambda: write_ledger_file(tmp_path, "a", *records[2::3]),
        lambda: (tmp_path / "ledger" / "j.jsonl").unlink(),
        lambda: (tmp_path / "ledger" / "d.jsonl").unlink(),
    ]
    run_json_report(tmp_path, "--by", "day")
    for change in changes:
        change()
        by = rng.choice(["team,model,day", "tag,tenant", "end_user,day"])
        # Individually named files are not cached, and this bound disables daily sums.
        uncached = run_json_report(
            *sorted(tmp_path.glob("ledger/*")), "--by", by, "--since", "2020-01-01T01"
        )
        updated = run_json_report(tmp_path, "--by", by)
        assert updated | {"selection": None} == uncached | {"selection": None}


def test_an_append_recomputes_only_its_partition(data_directory):
    write_ledger_file(data_directory, "b", build_settled_attempt("3", "2"))
    query_total(data_directory)
    before = read_cached_partitions(data_directory)
    write_ledger_file(data_directory, "b", build_settled_attempt("4", "4"), mode="ab")
    assert query_total(data_directory) == "7"
    after = read_cached_partitions(data_directory)
    assert before and after.keys() == before.keys()
    for name, (first, second) in after.items():
        assert first == before[name][0] and second != before[name][1]


def read_cached_partitions(data_directory):
    directory = ParquetCacheDirectory(data_directory / "ledger.compact")
    names = {path.name.split(".")[0] for path in directory.path.glob("result_*")}
    return {
        name: directory.find_latest(name).parts
        for name in names
        if directory.find_latest(name).parts
    }


def test_cached_sums_of_a_deleted_file_are_removed(data_directory):
    deleted = write_ledger_file(data_directory, "b", build_settled_attempt("3", "2"))
    run_json_report(data_directory, "--by", "end_user")
    deleted.unlink()
    query_total(data_directory)
    assert {
        file.name
        for parts in read_cached_partitions(data_directory).values()
        for part in parts
        for file in part.files
    } == {"a.jsonl"}


@pytest.mark.parametrize("is_symlink", [False, True])
def test_retention_deletes_the_copies_and_sums_of_expired_files(tmp_path, is_symlink):
    directory = tmp_path / ("volume" if is_symlink else "ledger")
    directory.mkdir()
    if is_symlink:
        (tmp_path / "ledger").symlink_to(directory)
    for day in ("2026-02-28", "2026-03-01"):
        write_ledger_file(tmp_path, f"{day}-a", build_settled_attempt(day, "1"))
    ledger = FileLedger(tmp_path, "worker", time.time, print)
    assert query_total(tmp_path) == "2"
    with open_files([tmp_path]) as view:
        ledger.delete_before("2026-03-01")
        assert view.sql.fetch_column("SELECT count(*) FROM ledger") == [2]
    ledger.delete_before("2026-03-01")
    assert {path.name[:10] for path in get_cache_path(directory).iterdir()} == {"2026-03-01"}
    assert query_total(tmp_path) == "1"


def test_daily_sums_are_not_cached_for_a_high_cardinality_level(data_directory):
    write_ledger_file(
        data_directory,
        "b",
        *[build_settled_attempt(f"u{n}", "1", user=f"u{n}", team="t") for n in range(20_000)],
    )
    by_team = run_json_report(data_directory, "--by", "team", "--since", "2026-03-01")
    assert [row["cost_usd"] for row in by_team["rows"]] == ["20000", "1"]
    assert (
        max(path.stat().st_size for path in data_directory.glob("ledger.compact/result_*")) < 20_000
    )
    assert len(run_csv_report(data_directory, "--by", "user")) == 20_001


def test_a_truncated_timestamp_does_not_exclude_its_day(data_directory):
    write_ledger_file(
        data_directory, "a", replace(build_settled_attempt("3", "2"), time="2026-03-01"), mode="ab"
    )
    assert (
        run_json_report(data_directory, "--by", "day", "--since", "2026-03-01")["total"]["cost_usd"]
        == "1"
    )


def test_an_edit_with_unchanged_size_and_mtime_invalidates_the_cache(data_directory):
    path = write_ledger_file(data_directory, "a", build_settled_attempt("1", "1"))
    before = path.stat()
    assert query_total(data_directory) == "1"
    write_ledger_file(data_directory, "a", build_settled_attempt("1", "9"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert query_total(data_directory) == "9"


@pytest.mark.parametrize("damage", [lambda data: data[:20], lambda data: bytes(len(data))])
def test_corrupt_parquet_files_are_rebuilt(data_directory, damage):
    query_total(data_directory)
    for path in (data_directory / "ledger.compact").glob("*.parquet"):
        path.write_bytes(damage(path.read_bytes()))
    assert query_total(data_directory) == "1"


def test_a_parquet_file_in_use_is_not_deleted(data_directory):
    with open_files([data_directory]) as earlier:
        write_ledger_file(data_directory, "a", build_settled_attempt("3", "2"), mode="ab")
        assert query_total(data_directory) == "3"
        assert earlier.sql.fetch_column("SELECT sum(settled) FROM ledger") == [10**9]
    assert len(list((data_directory / "ledger.compact").glob("a.*.parquet"))) == 1


def test_an_unusable_cache_directory_does_not_change_the_result(data_directory):
    (data_directory / "ledger.compact").write_text("not a directory")
    assert query_total(data_directory) == "1"


@pytest.mark.parametrize("has_copies", [False, True])
def test_a_read_only_directory_works(data_directory, has_copies):
    if has_copies:
        query_total(data_directory)
    write_ledger_file(data_directory, "b", build_settled_attempt("3", "2"))
    command = [sys.executable, "-m", "payonce", "report", data_directory, "--csv"]
    if os.geteuid() == 0:
        # Root ignores file modes unless it drops CAP_DAC_OVERRIDE.
        command = ["setpriv", "--bounding-set=-dac_override", *command]
    before = sorted(data_directory.rglob("*"))
    directories = [data_directory, *filter(os.path.isdir, before)]
    for directory in directories:
        directory.chmod(0o500)
    try:
        output = subprocess.check_output(command, text=True)
    finally:
        for directory in directories:
            directory.chmod(0o700)
    assert output.splitlines()[1] == ",0,0,,,3,,0,"
    assert sorted(data_directory.rglob("*")) == before


def test_duckdb_extension_downloads_are_disabled(data_directory):
    with open_files([data_directory]) as ledger:
        query = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
        assert ledger.sql.fetch_column(query) == ["false", "false"]


@pytest.mark.parametrize(
    "field",
    ['"input_tokens":"12"', '"input_tokens":11.5', '"output_tokens":true'],
)
def test_a_non_integer_token_count_is_a_malformed_line(data_directory, field):
    line = '"record":"attempt","attempt_id":"3","request_id":"3","settlement_state":"settled"'
    (data_directory / "ledger" / "b.jsonl").write_text(f'{{{line},"cost_usd":"5",{field}}}\n')
    report = run_json_report(data_directory, "--by", "day")
    assert report["total"]["cost_usd"] == "1"
    assert report["reading"]["damaged_lines"] == 1
