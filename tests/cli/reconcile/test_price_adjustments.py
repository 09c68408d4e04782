"""Usage is priced later with the region that applied, and never without the host's markup."""

import json
import os
from pathlib import Path

import pytest

from payonce.pricing.price import PriceMarkup
from payonce.pricing.prices import PriceTable
from payonce.pricing.rates import UNIT
from payonce.runtime.provider import close_all
from tests.cli.reconcile.support import (
    RESPONSE,
    add_price,
    disk_store_only,
    make_attempt,
    run_reconcile,
)

pytestmark = [pytest.mark.slow, disk_store_only]

RATES = {"input_cost_per_token": 1e-3, "output_cost_per_token": 2e-3, "litellm_provider": "openai"}


@pytest.fixture(autouse=True)
def _set_price_table(tmp_path, monkeypatch):
    table = {
        "uplifted": RATES | {"regional_processing_uplift_multiplier_eu": 1.1},
        "listed": RATES,
        "openai/eu/listed": RATES | {"input_cost_per_token": 3e-3},
    }
    (tmp_path / "table.json").write_text(json.dumps(table))
    monkeypatch.setenv("PAYONCE_PRICE_TABLE", str(tmp_path / "table.json"))


def build_usage_csv(attempt):
    return f"attempt_id,input_tokens,output_tokens\n{attempt.attempt_id},10,5\n"


@pytest.mark.parametrize(("model", "expected"), [("uplifted", "0.022"), ("listed", "0.04")])
def test_usage_is_priced_in_the_region_of_its_attempt(model, expected):
    assert make_attempt(model, region="eu", response=RESPONSE).cost_usd == expected
    assert f"${expected}" in run_reconcile(file=build_usage_csv(make_attempt(model, region="eu")))


@pytest.mark.parametrize("region", ["a@b+markup", "\ud800"], ids=["separators", "surrogate"])
def test_usage_in_an_invalid_region_is_priced_at_the_base_rates(region):
    assert "$0.02" in run_reconcile(file=build_usage_csv(make_attempt("listed", region=region)))


def test_reprice_uses_the_region_of_its_attempt():
    usage = RESPONSE["usage"] | {"server_tool_use": {"web_search_requests": 1}}
    attempt = make_attempt("uplifted", region="eu", response=RESPONSE | {"usage": usage})
    assert attempt.settlement_state == "pending"
    close_all()
    policy = {"prices": {"uplifted": {"search_context_cost_per_query": 0.01}}}
    Path(os.environ["PAYONCE_POLICY_FILE"]).write_text(json.dumps(policy))
    assert "Priced 1 attempt at $0.032" in run_reconcile("--reprice")


@pytest.mark.parametrize("region", [None, "eu"])
def test_usage_with_a_markup_is_priced_only_by_the_policy_file(monkeypatch, region):
    with monkeypatch.context() as patch:
        patch.setattr(PriceTable, "get_markup", lambda *arguments: PriceMarkup(2 * UNIT))
        file = build_usage_csv(make_attempt("listed", region=region))
        close_all()
    assert "ran with LiteLLM's discount or margin" in run_reconcile(file=file, status=1)
    close_all()
    add_price("listed")
    assert "$0.00002" in run_reconcile(file=file)
