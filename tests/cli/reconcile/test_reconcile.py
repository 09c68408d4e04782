"""`payonce reconcile` on both stores, with attempts from the real pipeline."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

import payonce
from payonce.admin.console.pending import _release_attempts, _ReleaseRequest
from payonce.budget.store import BudgetTotals
from payonce.cli import main
from payonce.cli.reconcile.spreadsheet import escape_cell
from payonce.config.settings import Settings
from payonce.formats import API_FORMATS
from payonce.ledger.reader import LedgerReader
from payonce.pipeline import reconciling
from payonce.runtime.provider import RuntimeProvider, close_all
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import StoreError
from payonce.utils.money import to_nanos
from tests.cli.reconcile.support import (
    RESPONSE,
    RESPONSE_COST,
    build_cost_csv,
    delete_budget_data,
    disk_store_only,
    get_totals,
    list_pending_ids,
    make_attempt,
    run_reconcile,
    sum_exposure,
)
from tests.reports.support import encode_lines
from tests.support import build_chat_body, read_records

pytestmark = pytest.mark.slow


def test_only_pending_attempts_are_listed():
    timed_out, completed = make_attempt(), make_attempt(response=RESPONSE)
    listed = json.loads(run_reconcile("--json"))
    assert [row["attempt_id"] for row in listed["pending"]] == [timed_out.attempt_id]
    assert to_nanos(listed["exposure_usd"]) == sum_exposure(timed_out)
    table = run_reconcile()
    assert (
        timed_out.attempt_id in table and "timeout" in table and completed.attempt_id not in table
    )


def test_completed_template_settles_attempts(data_directory):
    by_cost, by_usage, remaining = make_attempt(), make_attempt(tenant="globex"), make_attempt()
    rows = {
        row["attempt_id"].lstrip("'"): row
        for row in csv.DictReader(io.StringIO(run_reconcile("--csv")))
    }
    rows[by_cost.attempt_id] |= {"cost_usd": "0.0001", "source": "March invoice"}
    rows[by_usage.attempt_id] |= {"input_tokens": 30, "cache_read_tokens": 20, "output_tokens": 4}
    file = io.StringIO()
    writer = csv.DictWriter(file, rows[remaining.attempt_id])
    writer.writeheader()
    writer.writerows(rows.values())

    assert "Skipped 1 row" in run_reconcile(file=file.getvalue())
    assert get_totals() == BudgetTotals(to_nanos("0.00012"), 0, sum_exposure(remaining))
    assert get_totals("globex") == BudgetTotals(to_nanos("0.00002"), 0, 0)
    final = {
        attempt.attempt_id: attempt for attempt in LedgerReader([data_directory]).iter_attempts()
    }
    assert final[by_cost.attempt_id].input_tokens is None
    assert final[by_usage.attempt_id].total_tokens == 34
    assert {r["source"] for r in read_records(data_directory, "reconciliation")} == {
        "March invoice",
        "file",
    }


@disk_store_only
@pytest.mark.parametrize(
    ("file", "cost"),
    [
        ('{"attempt_id": "<id>", "cost_usd": 0.1}\n\n', "0.1"),
        ('{"attemptId": "<id>", "prompt_tokens": 1200, "completion_tokens": 0}', "0.0012"),
        ("\ufeffAttempt ID,Cost (USD)\r\n<id>,$0.25\r\n,\r\n", "0.25"),
        ("sep=;\nLate costs;\n\nattempt_id;cost_usd\n'<id>;0.125\n", "0.125"),
        ("attempt_id\tcost\tnote\n<id>\t1.5E-05\tcaf\xe9\n".encode("cp1252"), "0.000015"),
        ('attempt_id,input_tokens,output_tokens\n<id>,"1,200",5.0\n', "0.00121"),
        ("attempt_id,cost_usd\n<id>,0\n<id>,0.00\n", "0"),
    ],
)
def test_cost_file_dialects_are_parsed(file, cost):
    file = file if isinstance(file, bytes) else file.encode()
    run_reconcile(file=file.replace(b"<id>", make_attempt().attempt_id.encode()))
    assert get_totals() == BudgetTotals(to_nanos(cost), 0, 0)


@pytest.mark.parametrize(
    ("row", "expected_error"),
    [
        ("{bad},-1,,,", "is not an amount"),
        ("{bad},NaN,,,", "is not an amount"),
        ('{bad},"1,250",,,', "ambiguous"),
        ('{bad},"0,125","1,200.0",,', "write 1500 or 1.5"),
        ("{bad},\u20ac1,,,", "is not an amount of US dollars"),
        ("{bad},,1.000,1,", "is not a count"),
        ("{bad},0,5,,,", "has 6 cells"),
        ("{bad},,1.5,1,", "is not a count"),
        ("{bad},,10,,", "does not price"),
        ("{bad},,10,1,11", "must include cache reads"),
        ('{bad},"1,,,', "not valid CSV"),
        (",1,,,", "has no attempt_id"),
        ("abc,1,,,", "none of these ledgers"),
        ("{good},2,,,", "contradicts line 2"),
        ("{completed},1,,,", "already settled at $0.00002"),
    ],
)
def test_invalid_row_aborts_run_with_line_number(data_directory, row, expected_error):
    good, bad, completed = make_attempt(), make_attempt(), make_attempt(response=RESPONSE)
    row = row.format(good=good.attempt_id, bad=bad.attempt_id, completed=completed.attempt_id)
    header = "attempt_id,cost_usd,input_tokens,output_tokens,cache_read_tokens"
    output = run_reconcile(file=f"{header}\n{good.attempt_id},1,,,\n{row}\n", status=1)
    assert "line 3: " in output and expected_error in output
    assert read_records(data_directory, "reconciliation") == []
    assert get_totals() == BudgetTotals(RESPONSE_COST, 0, sum_exposure(good, bad))


@disk_store_only
def test_misspelt_counter_is_not_ignored():
    attempt_id = make_attempt().attempt_id
    file = f"attempt_id,input_tokens,output_tokens,cache_read_token\n{attempt_id},9,1,5\n"
    assert "did you mean cache_read_tokens" in run_reconcile(file=file, status=1)


@disk_store_only
def test_usage_is_not_priced_without_the_price_that_applied():
    own = {"input_cost_per_token": 1e-3, "output_cost_per_token": 1e-3}
    unpriced, negotiated = (
        make_attempt("nobody-sells-this"),
        make_attempt("gpt-4o-mini", prices=own),
    )
    rows = [f"{attempt.attempt_id},10,5" for attempt in (unpriced, negotiated)]
    output = run_reconcile(
        file="\n".join(["attempt_id,input_tokens,output_tokens", *rows]), status=1
    )
    assert "line 2: the model 'nobody-sells-this' has no price" in output
    assert "line 3: 'gpt-4o-mini' ran at the deployment's own price" in output
    assert "not counting 1 with no price" in run_reconcile(
        file=build_cost_csv(unpriced, negotiated)
    )


@disk_store_only
@pytest.mark.parametrize(
    ("endpoint_family", "input_tokens", "status", "expected"),
    [
        ("openai_images", 1000, 0, "$0.003"),
        ("batches", 1000, 0, "$0.0015"),
        ("batches", 300_000, 1, "depend on each request's length"),
    ],
)
def test_usage_of_media_and_batches_includes_output_tokens(
    data_directory, endpoint_family, input_tokens, status, expected
):
    assert endpoint_family in API_FORMATS
    price = {
        "input_cost_per_token": 1e-6,
        "output_cost_per_token": 2e-6,
        "input_cost_per_token_batches": 0.5e-6,
        "output_cost_per_token_batches": 1e-6,
        "input_cost_per_token_above_200k_tokens": 2e-6,
    }
    Path(os.environ["PAYONCE_POLICY_FILE"]).write_text(json.dumps({"prices": {"tiered": price}}))
    attempt = replace(make_attempt("tiered"), attempt_id="a1", endpoint_family=endpoint_family)
    (data_directory / "ledger" / "other.jsonl").write_bytes(encode_lines([attempt]))
    file = f"attempt_id,input_tokens,output_tokens\na1,{input_tokens},1000\n"
    assert expected in run_reconcile(file=file, status=status)


@disk_store_only
def test_template_escapes_formulas():
    make_attempt('=HYPERLINK("x");@SUM(1)')
    (row,) = csv.DictReader(io.StringIO(run_reconcile("--csv")))
    assert row["model_id"] == """'=HYPERLINK("x");'@SUM(1)"""
    assert escape_cell("123456789012345678901e34") == "'123456789012345678901e34"


def test_repeated_run_is_idempotent(data_directory):
    first, second = make_attempt(), make_attempt()
    usage = f"attempt_id,input_tokens,output_tokens\n{first.attempt_id},10,5\n"
    for _ in range(2):
        run_reconcile(file=usage)
        run_reconcile("--release", second.attempt_id)
        assert get_totals() == BudgetTotals(RESPONSE_COST, 0, 0)
        assert len(read_records(data_directory, "reconciliation")) == 2
    assert "already released" in run_reconcile(file=build_cost_csv(second), status=1)
    assert "already settled" in run_reconcile("--release", first.attempt_id, status=1)


def test_attempt_missing_from_store_is_not_charged_again():
    file = build_cost_csv(make_attempt())
    run_reconcile(file=file)
    run_sync(RuntimeProvider().start().store.budget.rebuild([]))
    run_reconcile(file=file)
    assert get_totals() == BudgetTotals()


def test_concurrent_runs_apply_once(data_directory, tmp_path):
    attempts = [make_attempt() for _ in range(200)]
    (tmp_path / "late.csv").write_text(build_cost_csv(*attempts))
    command = [sys.executable, "-m", "payonce", "reconcile", tmp_path / "late.csv"]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    outputs = [process.communicate()[0] for process in runs]
    assert [process.returncode for process in runs] == [0, 0, 0]
    assert sum("Settled 200" in output for output in outputs) == 1
    assert not any("only the ledger" in output for output in outputs)
    assert len(read_records(data_directory, "reconciliation")) == 200
    assert get_totals() == BudgetTotals(to_nanos("0.02"), 0, 0)


@pytest.mark.parametrize("failure", [StoreError("redis_down", "gone"), KeyboardInterrupt()])
@pytest.mark.parametrize("releases", [False, True])
def test_second_run_completes_interrupted_run(data_directory, monkeypatch, failure, releases):
    attempts = [make_attempt() for _ in range(3)]
    settle = reconciling.apply_settlement
    settled = []
    arguments, file = (
        (("--release", "--all"), None) if releases else ((), build_cost_csv(*attempts))
    )

    def settle_once(store, closed):
        if settled:
            raise failure
        settled.append(closed)
        return settle(store, closed)

    with monkeypatch.context() as patch:
        patch.setattr(reconciling, "apply_settlement", settle_once)
        run_reconcile(*arguments, file=file, status=1)
    assert get_totals().pending == sum_exposure(*attempts[:2])
    assert "Applied 2 attempts" in run_reconcile(*arguments, file=file)
    assert get_totals() == BudgetTotals(0 if releases else to_nanos("0.0003"), 0, 0)
    assert len(read_records(data_directory, "reconciliation")) == 3


@pytest.mark.parametrize("redis", ["redis"], indirect=True)
def test_store_outage_leaves_ledger_unchanged(redis, data_directory):
    make_attempt()
    close_all()
    redis.stop()
    try:
        assert "redis_down" in run_reconcile("--release", "--all", status=1)
    finally:
        redis.start()
    assert read_records(data_directory, "reconciliation") == []


def test_ledger_write_error_leaves_budget_unchanged(data_directory, monkeypatch):
    attempt = make_attempt()

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert "cannot write the ledger" in run_reconcile(file=build_cost_csv(attempt), status=1)
    assert list_pending_ids() == [attempt.attempt_id]
    assert get_totals().pending == sum_exposure(attempt)


def test_records_reach_a_file_when_the_ledger_goes_to_standard_output(
    data_directory, tmp_path, monkeypatch
):
    attempt = make_attempt()
    close_all()
    (file,) = data_directory.glob("ledger/*")
    log = file.rename(tmp_path / "service.log")
    monkeypatch.setenv("PAYONCE_LEDGER", "stdout")
    assert "give the collected log" in run_reconcile("--rebuild", status=1)
    run_reconcile("--ledger", log, file=build_cost_csv(attempt))
    assert [r["attempt_id"] for r in read_records(data_directory, "reconciliation")] == [
        attempt.attempt_id
    ]
    assert list_pending_ids("--ledger", log) == []


def test_release_requires_every_selector_to_match():
    released, other_model, other_tenant = (
        make_attempt("expensive"),
        make_attempt("cheap"),
        make_attempt("expensive", "globex"),
    )
    run_reconcile("--release", "--before", "1d")
    run_reconcile("--release", "--tenant", "nobody")
    run_reconcile("--release", "--tenant", "acme", "--model", "expensive", "--before", "2999-01-01")
    assert set(list_pending_ids()) == {other_model.attempt_id, other_tenant.attempt_id}
    assert get_totals() == BudgetTotals(0, 0, sum_exposure(other_model, other_tenant))
    assert released.attempt_id not in list_pending_ids("--tenant", "acme")
    run_reconcile("--release", "--all")
    assert get_totals() == BudgetTotals()


def test_running_job_is_released_only_by_its_id():
    body = {"model": "cheap", "input": "Hi", "background": True, "max_output_tokens": 100}
    with (
        payonce.request(body, tenant="acme", family="openai_responses", settings=Settings()),
        payonce.attempt(body, provider="openai") as attempt,
    ):
        attempt.finish(200, {"id": "resp_1", "object": "response", "status": "queued"})
    (job,) = list_pending_ids()
    make_attempt()
    assert "Left 1 job that may still be running" in run_reconcile("--release", "--all")
    assert list_pending_ids() == [job]
    run_reconcile("--release", job)
    assert get_totals() == BudgetTotals()


@disk_store_only
@pytest.mark.parametrize(
    "arguments",
    [
        ["--release"],
        ["--release", ""],
        ["--release", "--tenant", ""],
        ["--release", "--model", " "],
        ["--release", "--before", "soon"],
        ["--release", "--since", "soon"],
        ["--release", "--cause", ""],
        ["--release", "--all", "--reprice"],
        ["--release", "--all", "--model", "expensive"],
        ["--release", "--all", "--rebuild"],
        ["--all"],
    ],
)
def test_invalid_release_options_release_nothing(arguments):
    attempt = make_attempt()
    assert CliRunner().invoke(main, ["reconcile", *arguments], catch_exceptions=False).exit_code
    assert list_pending_ids() == [attempt.attempt_id]


def test_dry_run_changes_nothing(data_directory):
    attempt = make_attempt()
    assert "Would settle 1 " in run_reconcile("--dry-run", file=build_cost_csv(attempt))
    assert attempt.attempt_id in run_reconcile("--dry-run", "--release", "--all")
    assert read_records(data_directory, "reconciliation") == []
    assert get_totals() == BudgetTotals(0, 0, sum_exposure(attempt))


def test_reservation_of_killed_worker_can_be_settled():
    body = build_chat_body(model="cheap", max_tokens=9)
    script = f"import os, payonce\nwith payonce.attempt({body}, provider='openai'): os._exit(0)"
    subprocess.run([sys.executable, "-c", script], check=True)
    (name,) = list_pending_ids()
    run_reconcile(file=f"attempt_id,cost_usd\n{name},0.5\n")
    assert get_totals() == BudgetTotals(to_nanos("0.5"), 0, 0)


def test_rebuild_restores_lost_totals_from_every_ledger(redis, data_directory, tmp_path):
    settled, remaining, _ = (
        make_attempt(),
        make_attempt(tenant="globex"),
        make_attempt(response=RESPONSE),
    )
    make_attempt(response=RESPONSE, dir=tmp_path / "other")
    run_reconcile(file=build_cost_csv(settled))
    delete_budget_data(redis, data_directory)
    assert "$0.00014 spent" in run_reconcile(
        "--rebuild", "--dry-run", "--ledger", tmp_path / "other"
    )
    with pytest.raises(StoreError):
        get_totals()
    for _ in range(2):
        run_reconcile("--rebuild", "--ledger", tmp_path / "other", "--ledger", data_directory)
        assert get_totals() == BudgetTotals(to_nanos("0.00014"), 0, sum_exposure(remaining))
    assert get_totals("globex") == BudgetTotals(0, 0, sum_exposure(remaining))
    run_reconcile("--release", remaining.attempt_id)
    assert get_totals().pending == 0


def test_rebuild_from_incomplete_ledger_requires_force(data_directory):
    make_attempt(response=RESPONSE)
    close_all()
    (file,) = data_directory.glob("ledger/*")
    file.unlink()
    make_attempt(response=RESPONSE)
    assert "the store has $0.00002 more" in run_reconcile("--rebuild", status=1)
    assert get_totals().spent == 2 * RESPONSE_COST
    run_reconcile("--rebuild", "--force")
    assert get_totals().spent == RESPONSE_COST


@pytest.mark.parametrize(
    ("content", "expected_warning"),
    [("", "no records"), ('{"record":"attempt","sch\n', "damaged lines")],
)
def test_lost_totals_are_not_rebuilt_from_corrupt_ledger(
    redis, data_directory, content, expected_warning
):
    make_attempt(response=RESPONSE)
    delete_budget_data(redis, data_directory)
    next(data_directory.glob("ledger/*")).write_text(content)
    assert expected_warning in run_reconcile("--rebuild", status=1)
    with pytest.raises(StoreError):
        get_totals()


@pytest.mark.parametrize("redis", ["redis"], indirect=True)
def test_attempts_are_closed_from_store_after_directory_deletion(data_directory, tmp_path):
    timed_out, failed, paid = (
        make_attempt(),
        make_attempt(error=RuntimeError),
        make_attempt("expensive", "globex"),
    )
    close_all()
    old_ledger = shutil.move(data_directory / "ledger", tmp_path / "old")
    shutil.rmtree(data_directory)
    assert list_pending_ids("--tenant", "globex") == [paid.attempt_id]
    run_reconcile(file=build_cost_csv(paid))
    run_reconcile("--release", "--since", "2999-01-01")
    assert get_totals() == BudgetTotals(to_nanos("0.0001"), 0, sum_exposure(timed_out, failed))
    assert "Released 1 " in run_reconcile("--release", "--since", "1h", "--cause", " Timeout")
    assert list_pending_ids() == [failed.attempt_id]
    run_reconcile("--release", "--all")
    assert get_totals() == BudgetTotals(to_nanos("0.0001"), 0, 0)
    assert "Already closed: 1" in run_reconcile(file=build_cost_csv(paid))
    final = {
        item.attempt_id: item for item in LedgerReader([data_directory, old_ledger]).iter_attempts()
    }
    assert len(final) == 3
    closed = final[paid.attempt_id]
    assert (closed.error_class, closed.cost_usd) == ("timeout", "0.0001")


def test_console_release_matches_command(data_directory):
    released, remaining, completed = make_attempt(), make_attempt(), make_attempt(response=RESPONSE)
    names = {released.attempt_id, completed.attempt_id}
    assert [
        _release_attempts(RuntimeProvider().start(), _ReleaseRequest(names), "console")["released"]
        for _ in range(2)
    ] == [
        1,
        0,
    ]
    assert list_pending_ids() == [remaining.attempt_id]
    assert get_totals() == BudgetTotals(RESPONSE_COST, 0, sum_exposure(remaining))


@disk_store_only
def test_release_without_selector_suggests_all():
    assert "`payonce reconcile --release --all`" in run_reconcile("--release", status=2)
