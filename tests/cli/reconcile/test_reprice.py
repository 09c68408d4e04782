"""`payonce reconcile --reprice`: spend on a model that had no price."""

import json
import os
from pathlib import Path

import pytest

from payonce.budget.store import BudgetTotals
from payonce.cli.reconcile import reprice
from payonce.ledger.reader import LedgerReader
from payonce.runtime.provider import close_all
from payonce.utils.errors import StoreError
from tests.cli.reconcile.support import (
    RESPONSE,
    RESPONSE_COST,
    add_price,
    delete_budget_data,
    get_totals,
    make_attempt,
    run_reconcile,
)
from tests.support import read_records

pytestmark = pytest.mark.slow


def raise_store_error(store, attempt):
    raise StoreError("redis_down", "gone")


def test_new_price_is_applied_once(redis, data_directory):
    repriced = make_attempt("homemade", "globex", response=RESPONSE)
    make_attempt("another", response=RESPONSE)
    make_attempt("homemade")
    make_attempt(response=RESPONSE)
    assert "Still no price for 1 attempt on homemade" in run_reconcile("--reprice")
    add_price("homemade")
    assert "Would price 1 attempt at $0.00002" in run_reconcile("--reprice", "--dry-run")
    assert get_totals() == BudgetTotals(RESPONSE_COST, 0, 0)
    for _ in range(2):
        assert "Still no price for 1 attempt on another" in run_reconcile("--reprice")
        assert get_totals() == BudgetTotals(2 * RESPONSE_COST, 0, 0)
        assert get_totals("globex").spent == RESPONSE_COST
        assert len(read_records(data_directory, "reconciliation")) == 1
    final = {
        attempt.attempt_id: attempt for attempt in LedgerReader([data_directory]).iter_attempts()
    }
    assert final[repriced.attempt_id].cost_usd == "0.00002"
    assert final[repriced.attempt_id].usage_source == repriced.usage_source

    delete_budget_data(redis, data_directory)
    run_reconcile("--rebuild")
    run_reconcile("--reprice")
    assert get_totals() == BudgetTotals(2 * RESPONSE_COST, 0, 0)


def test_table_rates_do_not_replace_the_rates_of_a_deployment():
    usage = RESPONSE["usage"] | {"server_tool_use": {"web_search_requests": 1}}
    rates = {"input_cost_per_token": 1e-3, "output_cost_per_token": 1e-3}
    attempt = make_attempt("gpt-4", response=RESPONSE | {"usage": usage}, prices=rates)
    assert attempt.settlement_state == "pending"
    policy_path = Path(os.environ["PAYONCE_POLICY_FILE"])
    fee = {"search_context_cost_per_query": 0.01}

    close_all()
    policy_path.write_text(json.dumps({"prices": {"gpt-4": fee}}))
    assert "Still no price for 1 attempt on gpt-4" in run_reconcile("--reprice")
    close_all()
    policy_path.write_text(json.dumps({"prices": {"gpt-4": fee | rates}}))
    assert "Priced 1 attempt at $0.025" in run_reconcile("--reprice")


def test_second_run_updates_store_after_interruption(monkeypatch):
    make_attempt("homemade", response=RESPONSE)
    close_all()
    add_price("homemade")

    with monkeypatch.context() as patch:
        patch.setattr(reprice, "apply_settlement", raise_store_error)
        assert "run the same command again" in run_reconcile("--reprice", status=1)
    assert get_totals() == BudgetTotals()
    run_reconcile("--reprice")
    assert get_totals() == BudgetTotals(RESPONSE_COST, 0, 0)


def test_expired_interrupted_run_requires_rebuild(monkeypatch):
    make_attempt("homemade", response=RESPONSE)
    close_all()
    add_price("homemade")

    with monkeypatch.context() as patch:
        patch.setattr(reprice, "apply_settlement", raise_store_error)
        run_reconcile("--reprice", status=1)
    monkeypatch.setattr(reprice, "_SAFE_TO_REPEAT_SECONDS", 0)
    assert "--rebuild" in run_reconcile("--reprice", status=1)
    run_reconcile("--rebuild")
    assert get_totals() == BudgetTotals(RESPONSE_COST, 0, 0)
    assert "No attempt to price" in run_reconcile("--reprice")

    make_attempt("another", response=RESPONSE)
    close_all()
    add_price("another")
    for _ in range(2):
        run_reconcile("--reprice")
    assert get_totals() == BudgetTotals(2 * RESPONSE_COST, 0, 0)
