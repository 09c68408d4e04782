"""A job that LiteLLM polls is priced as the call that started it."""

import json

import litellm
import pytest

from tests.asgi.test_jobs import MAX_COST, build_batch_status
from tests.litellm.fixed_response import serve_fixed_response
from tests.litellm.sdk.calls import run_function
from tests.support import read_records

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with serve_fixed_response() as server:
        yield server


def test_background_job_uses_its_custom_price_with_litellm_discount(
    enable_callback, provider, tmp_path, monkeypatch
):
    monkeypatch.setattr(litellm, "cost_discount_config", {"openai": 0.5})
    enable_callback(budget_total=100)
    provider.script(input_tokens=0, output_tokens=1000)
    connection = {"api_base": f"{provider.url}/v1", "api_key": "dummy"}
    for price_overrides in ({}, {"input_cost_per_token": 1e-6, "output_cost_per_token": 4e-5}):
        job = litellm.responses(
            "Hi", "openai/gpt-5", background=True, **connection, **price_overrides
        )
        litellm.get_responses(job.id, **connection)
    reconciliations = read_records(tmp_path, "reconciliation", at_least=2)
    assert [record["cost_usd"] for record in reconciliations] == ["0.005", "0.02"]


@pytest.mark.parametrize("prefix", ["", "a"], ids=["sync", "async"])
def test_batch_is_reconciled_by_its_final_poll(enable_callback, server, tmp_path, prefix):
    enable_callback(budget_total=100)
    connection = {"api_base": f"http://127.0.0.1:{server.server_port}/v1", "api_key": "dummy"}
    source = {"input_file_id": "file-1", "endpoint": "/v1/responses", "completion_window": "24h"}
    common = source | {"id": "batch_1", "object": "batch", "created_at": 1}
    server.response_body = json.dumps(common | {"status": "validating"}).encode()
    run_function(litellm, f"{prefix}create_batch", **source, **connection, extra_headers=MAX_COST)
    ended = build_batch_status("completed", 1_000_000, 100_000, 1000) | common | {"model": "gpt-5"}
    ended["request_counts"] |= {"failed": 0, "total": 1000}
    server.response_body = json.dumps(ended).encode()
    for _ in range(2):
        run_function(litellm, f"{prefix}retrieve_batch", batch_id="batch_1", **connection)
    assert [record["cost_usd"] for record in read_records(tmp_path, "reconciliation")] == ["1.125"]


@pytest.mark.parametrize("prefix", ["", "a"], ids=["sync", "async"])
def test_background_interaction_is_reconciled_by_its_poll(
    enable_callback, provider, tmp_path, prefix
):
    enable_callback(budget_total=100)
    provider.script(input_tokens=0, output_tokens=1000)
    connection = {"api_base": provider.url, "api_key": "dummy"}
    arguments = {"model": "gemini/gemini-2.5-flash", "input": "Hi", "background": True}
    job = run_function(litellm.interactions, f"{prefix}create", **arguments, **connection)
    (attempt,) = read_records(tmp_path, "attempt", at_least=1)
    assert attempt["settlement_state"] == "pending"
    for _ in range(2):
        run_function(litellm.interactions, f"{prefix}get", interaction_id=job["id"], **connection)
    assert [record["cost_usd"] for record in read_records(tmp_path, "reconciliation")] == ["0.0025"]
    assert len(read_records(tmp_path, "attempt")) == 1
