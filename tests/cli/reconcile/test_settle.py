"""`payonce reconcile --settle`, and settlement files in other locales."""

import json
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from click.testing import CliRunner

from payonce.cli import main
from payonce.utils.money import to_nanos, to_usd
from tests.cli.reconcile.support import (
    RESPONSE,
    RESPONSE_COST,
    disk_store_only,
    get_totals,
    list_pending_ids,
    make_attempt,
    run_reconcile,
    sum_exposure,
)
from tests.support import read_records


def test_settle_moves_the_selected_exposure_to_spent(data_directory):
    selected, remaining = make_attempt(), make_attempt("expensive")
    assert "Would settle 1" in run_reconcile("--settle", "--model", "cheap", "--dry-run")
    assert get_totals().spent == 0
    assert "marked as an estimate" in run_reconcile("--settle", "--model", "cheap")
    assert "Already closed: 1" in run_reconcile("--settle", selected.attempt_id)
    totals = get_totals()
    assert (totals.spent, totals.pending) == (sum_exposure(selected), sum_exposure(remaining))
    [record] = read_records(data_directory, "reconciliation")
    assert (record["source"], record["input_tokens"]) == ("estimate", None)


@disk_store_only
def test_reports_mark_the_estimated_part_of_the_cost():
    pending, _ = make_attempt(), make_attempt(response=RESPONSE)
    run_reconcile("--settle", "--all")
    exposure = sum_exposure(pending)
    for options in ([], ["--by", "model"]):
        total = json.loads(CliRunner().invoke(main, ["report", "--json", *options]).stdout)["total"]
        assert total["estimated_usd"] == to_usd(exposure)
        assert total.get("cost_usd", total.get("settled_cost_usd")) == to_usd(
            exposure + RESPONSE_COST
        )
        assert "of estimates" in CliRunner().invoke(main, ["report", *options]).stdout


@disk_store_only
def test_since_and_before_are_in_the_configured_time_zone(monkeypatch):
    attempt = make_attempt()
    local_time = datetime.fromisoformat(attempt.time).astimezone(ZoneInfo("Asia/Kolkata"))
    bound = f"{local_time:%Y-%m-%dT%H:%M}"
    assert list_pending_ids("--before", bound) == [attempt.attempt_id]
    monkeypatch.setenv("PAYONCE_TIMEZONE", "Asia/Kolkata")
    assert list_pending_ids("--before", bound) == []
    assert list_pending_ids("--since", bound) == [attempt.attempt_id]


@disk_store_only
def test_settle_leaves_an_attempt_with_no_price():
    attempt = make_attempt("unlisted-model")
    assert "Left 1 attempt with no price" in run_reconcile("--settle", "--all")
    assert list_pending_ids() == [attempt.attempt_id]


@disk_store_only
def test_settle_rejects_a_released_attempt():
    attempt = make_attempt()
    run_reconcile("--release", "--all")
    assert "already released" in run_reconcile("--settle", attempt.attempt_id, status=1)


@disk_store_only
@pytest.mark.parametrize("arguments", [["--settle"], ["--settle", "--release", "--all"]])
def test_settle_rejects_an_unclear_selection(arguments):
    attempt = make_attempt()
    assert "--settle" in run_reconcile(*arguments, status=2)
    assert list_pending_ids() == [attempt.attempt_id]


@disk_store_only
def test_settlement_file_may_have_decimal_commas(data_directory):
    run_reconcile(file=f"attempt_id;cost;input_tokens\n{make_attempt().attempt_id};0,125;1.200\n")
    assert get_totals().spent == to_nanos("0.125")
    assert read_records(data_directory, "reconciliation")[0]["input_tokens"] == 1200
