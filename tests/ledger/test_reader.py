import gzip
from itertools import permutations

import msgspec
import pytest

from payonce.ledger.reader import LedgerError, LedgerReader
from payonce.ledger.records import AttemptRecord, ReconciliationRecord, RequestRecord, StoredEntry


def encode_lines(*records):
    return msgspec.json.Encoder().encode_lines(records)


def build_hit(name="r"):
    return RequestRecord(request_id=name, outcome="hit")


def build_attempt(state, **fields):
    return AttemptRecord(attempt_id="a", request_id="r", settlement_state=state, **fields)


def build_reconciliation(time="2026-03-01", state="settled", **fields):
    return ReconciliationRecord(
        time=time, attempt_id="a", settlement_state=state, source="invoice", **fields
    )


@pytest.fixture
def read_ledger(tmp_path):
    def read_ledger(content):
        (tmp_path / "day.jsonl").write_bytes(content)
        reader = LedgerReader([tmp_path])
        return list(reader.iter_records()), reader.stats

    return read_ledger


@pytest.fixture
def resolve_attempt(read_ledger):
    """Return a function that resolves records to one attempt, in every order."""

    def resolve_attempt(*records):
        first, *others = (read_ledger(encode_lines(*order))[0] for order in permutations(records))
        assert len(first) == 1
        assert all(other == first for other in others)
        return first[0]

    return resolve_attempt


def test_duplicate_files_are_counted_once(tmp_path):
    records = [build_hit(), StoredEntry(entry_id="e"), build_attempt("settled", cost_usd="1")]
    (tmp_path / "ledger").mkdir()
    (tmp_path / "ledger/day.jsonl").write_bytes(encode_lines(*records))
    (tmp_path / "ledger/copy.jsonl.gz").write_bytes(gzip.compress(encode_lines(*records)))
    reader = LedgerReader([tmp_path, tmp_path / "ledger", tmp_path / "ledger/day.jsonl"])
    assert list(reader.iter_records()) == records
    assert (reader.stats.files, reader.stats.duplicates) == (2, 3)
    assert list(reader.iter_attempts()) == records[2:]


@pytest.mark.parametrize("state", ["settled", "pending", "released"])
def test_a_worker_record_overrides_a_crash_recovery_record(resolve_attempt, state):
    worker_record = build_attempt(state, payers=("team",), raw_usage={"prompt_tokens": 3})
    assert (
        resolve_attempt(build_attempt("pending", error_class="worker_died"), worker_record)
        == worker_record
    )


def test_a_recovered_attempt_can_be_reconciled(resolve_attempt):
    recovered = build_attempt("pending", error_class="worker_died", estimated_cost_usd="5")
    assert resolve_attempt(recovered, recovered) == recovered
    assert (
        resolve_attempt(recovered, build_reconciliation(state="released")).settlement_state
        == "released"
    )


def test_the_earliest_reconciliation_settles_a_pending_attempt(resolve_attempt):
    closed = resolve_attempt(
        build_attempt("pending", estimated_cost_usd="5"),
        build_reconciliation("2026-03-02", cost_usd="3"),
        build_reconciliation("2026-03-01", cost_usd="2", input_tokens=7, output_tokens=4),
    )
    assert (closed.settlement_state, closed.cost_usd, closed.total_tokens) == ("settled", "2", 11)
    assert closed.cache_read_tokens is None


def test_simultaneous_reconciliations_give_one_result_in_any_order(resolve_attempt):
    resolve_attempt(
        build_attempt("pending"),
        build_reconciliation(cost_usd="3"),
        build_reconciliation(cost_usd="2"),
    )


@pytest.mark.parametrize("state", ["settled", "released", "refused"])
def test_a_reconciliation_does_not_change_a_final_attempt(resolve_attempt, state):
    recovered = build_attempt("pending", error_class="worker_died")
    closed = build_attempt(state, cost_usd="0")
    assert resolve_attempt(closed, recovered, build_reconciliation(cost_usd="9")) == closed


@pytest.mark.parametrize("state", ["settled", "pending"])
def test_a_priced_reconciliation_overrides_an_earlier_unpriced_one(resolve_attempt, state):
    closed = resolve_attempt(
        build_attempt(state),
        build_reconciliation("2026-03-01"),
        build_reconciliation("2026-03-02", cost_usd="2"),
    )
    assert (closed.settlement_state, closed.cost_usd) == ("settled", "2")


def test_a_truncated_last_line_is_counted_in_stats(read_ledger):
    records, stats = read_ledger(encode_lines(build_hit("1"), build_hit("2"))[:-20])
    assert records == [build_hit("1")]
    assert (stats.truncated_line_count, stats.locations) == (1, ["day.jsonl:2"])


def test_a_complete_last_record_needs_no_newline(read_ledger):
    assert read_ledger(encode_lines(build_hit()).rstrip())[0] == [build_hit()]


def test_a_truncated_archive_yields_its_complete_records(read_ledger):
    archive = gzip.compress(encode_lines(*(build_hit(str(n)) for n in range(3000))))
    records, stats = read_ledger(archive[:-100])
    assert 2500 < len(records) < 3000
    assert (stats.truncated_line_count, stats.locations) == (
        1,
        [f"day.jsonl:{len(records) + 1}"],
    )


def test_a_corrupt_archive_raises_with_its_path(read_ledger):
    with pytest.raises(LedgerError, match=r"cannot read .*day\.jsonl"):
        read_ledger(b"\x1f\x8bnot gzip after all")


def test_records_are_extracted_from_host_logs(read_ledger):
    logs = b'INFO: started\n\n{"level":"info","schema":9}\n[1]\n\xff\xfe\n'
    records, stats = read_ledger(
        logs + encode_lines(build_hit("1")) + b"proxy-1 | " + encode_lines(build_hit("2"))
    )
    assert records == [build_hit("1"), build_hit("2")]
    assert (stats.non_record_line_count, stats.malformed_line_count, stats.records) == (
        4,
        0,
        2,
    )


@pytest.mark.parametrize(
    "line",
    [
        encode_lines(build_hit())[:40] + b"\n",
        b'{"record":"delivery","schema":1,"outcome":"hit"}\n',
        *(
            encode_lines(build_attempt("settled", cost_usd=usd))
            for usd in ("NaN", "1e999999", "", "-1")
        ),
        encode_lines(build_attempt("pending", estimated_cost_usd="much")),
        encode_lines(build_reconciliation(cost_usd="$3")),
    ],
)
def test_a_malformed_line_is_reported_with_its_line_number(read_ledger, line):
    records, stats = read_ledger(
        encode_lines(*(build_hit(str(n)) for n in range(2000))) + line + encode_lines(build_hit())
    )
    assert len(records) == 2001
    assert (stats.malformed_line_count, stats.locations) == (1, ["day.jsonl:2001"])


def test_a_large_unknown_field_is_ignored(read_ledger):
    line = encode_lines(msgspec.to_builtins(build_hit()) | {"later": "x" * 1_000_000})
    assert read_ledger(line + encode_lines(build_hit("2")))[0] == [build_hit(), build_hit("2")]


@pytest.mark.parametrize(
    "line",
    [
        encode_lines(RequestRecord(schema=2, request_id="r", outcome="hit")),
        b'{"schema":2,"record":"credit"}\n',
    ],
)
def test_a_newer_schema_is_an_error(read_ledger, line):
    with pytest.raises(LedgerError, match=r"day\.jsonl:2 has schema 2.*upgrade"):
        read_ledger(encode_lines(build_hit()) + line)
