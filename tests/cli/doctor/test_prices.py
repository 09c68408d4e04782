import json
import os
import time
from pathlib import Path

import pytest
import yaml

from tests.cli.doctor.support import (
    build_attempt,
    get_only_finding,
    list_findings,
    run_doctor,
    run_service,
    set_settings,
    write_policy,
)

DAY = 86400


def write_config(*params, **model_info):
    models = [{"model_name": "chat", "litellm_params": p, "model_info": model_info} for p in params]
    config = {"model_list": models, "litellm_settings": {"callbacks": "payonce.litellm.callback"}}
    Path("config.yaml").write_text(yaml.safe_dump(config))


def write_refreshed_table(data_directory):
    data_directory.mkdir()
    path = data_directory / "prices.json"
    path.write_text(json.dumps({"brand-new": {"input_cost_per_token": 1e-6}}))
    return path


def test_unpriced_model_is_a_problem_under_enforced_budget():
    write_config({"model": "azure/ours", "api_key": "hunter2"}, {"model": "azure/ours"})
    assert "`chat` (azure/ours) has no price" in get_only_finding("warning")
    set_settings(budget_per_tenant=5)
    assert "base_model" in get_only_finding("problem")
    assert "hunter2" not in get_only_finding("problem")
    set_settings(mode="observe")
    assert list_findings("problem") == []


@pytest.mark.parametrize(
    ("params", "model_info"),
    [
        ({"model": "gpt-4o"}, {}),
        ({"model": "os.environ/OUR_MODEL"}, {}),
        ({"model": "openai/gpt-image-1"}, {}),
        ({"model": "mistral/mistral-ocr-latest"}, {}),
        ({"model": "openai/tts-1"}, {}),
        ({"model": "openai/whisper-1"}, {}),
        ({"model": "cohere/rerank-v3.5"}, {}),
        ({"model": "azure/ours"}, {"base_model": "azure/gpt-4o"}),
        ({"model": "openai/ours"}, {"input_cost_per_token": 0, "output_cost_per_token": 0}),
        ({"model": "openai/ours", "input_cost_per_token": "1e-6"}, {}),
        ({"model": "azure/aliased"}, {}),
    ],
)
def test_each_price_source_is_recognized(params, model_info):
    os.environ["OUR_MODEL"] = "openai/gpt-4o"
    write_policy("aliases: {aliased: gpt-4o}")
    write_config(params, **model_info)
    assert "Models in LiteLLM's config that have a price: 1 of 1. None" in list_findings("ok")


def test_wildcard_model_is_skipped():
    set_settings(budget_total=5)
    write_config({"model": "openai/*"})
    assert list_findings("problem") == list_findings("warning") == []
    assert "wildcard" in list_findings("skipped")[0]


def test_included_models_are_checked():
    write_config({"model": "gpt-4o"})
    Path("more.yaml").write_text("model_list: [{model_name: x, litellm_params: {model: nobody}}]")
    with open("config.yaml", "a") as config:
        config.write("include: [more.yaml]\n")
    assert "`x` (nobody)" in get_only_finding("warning")


def test_refreshed_price_is_ignored_with_local_cost_map(data_directory):
    write_refreshed_table(data_directory)
    write_config({"model": "brand-new"})
    assert "has no price" in get_only_finding("warning")
    del os.environ["LITELLM_LOCAL_MODEL_COST_MAP"]
    assert list_findings("warning") == []


@pytest.mark.parametrize(
    ("policy", "status", "expected_text"),
    [
        ("aliases: {fast: gpt-4o-mimi}", "problem", "`fast` leads to `gpt-4o-mimi`"),
        ("prices: {ours: {output_cost_per_token: 1e-6}}", "problem", "input_cost_per_token"),
        ("budgets: [{per: team, model: gpt-4o-mimi, limit: 1}]", "warning", "`gpt-4o-mimi`"),
    ],
)
def test_unpriced_policy_model_is_reported(policy, status, expected_text):
    set_settings(budget_total=5)
    write_policy(policy)
    assert expected_text in get_only_finding(status)


def test_budget_must_cover_a_configured_model():
    write_config({"model": "openai/gpt-4o"})
    rules = [{"per": "team", "model": model, "limit": 1} for model in ("gpt-4*", "Chat", "gtp*")]
    write_policy(yaml.safe_dump({"budgets": rules}))
    assert "`gtp*` covers no model" in get_only_finding("warning")


def test_stale_or_corrupt_price_table_is_a_warning(data_directory):
    table = write_refreshed_table(data_directory)
    os.utime(table, (0, time.time() - 45.5 * DAY))
    assert "refreshed 45 days ago. Run `payonce prices refresh`" in get_only_finding("warning")
    table.write_text("<html>")
    assert "is ignored" in get_only_finding("warning")


def test_recent_unpriced_models_are_listed():
    now = time.time()
    run_service(
        build_attempt("mystery", now),
        build_attempt("mystery", now, settlement_state="refused"),
        build_attempt("mystery", now, settlement_state="released"),
        build_attempt("gpt-4o", now, settlement_state="pending", endpoint_family="unknown_route"),
        build_attempt("long-ago", now - 8 * DAY),
        build_attempt("gpt-4o", now, settlement_state="pending", estimated_cost_usd="1"),
    )
    assert "`mystery` had no price in 2 attempts" in get_only_finding("warning")
    write_policy("aliases: {mystery: gpt-4o}")
    assert "It has one now. Run `payonce reconcile --reprice`" in get_only_finding("warning")


@pytest.mark.slow
def test_control_characters_in_model_name_are_replaced():
    run_service(build_attempt("[red]\x1b[2J\nx", time.time()))
    assert "`[red]?[2J x` had no price" in run_doctor("--skip-litellm").stdout
