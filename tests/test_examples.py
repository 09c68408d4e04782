"""Runs each example as its docstring describes, against the mock provider."""

import json
import os
import re
import subprocess
import sys

import httpx
import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from payonce.config.policy_file import load_policy
from payonce.pricing.prices import PriceResolver
from payonce.telemetry.counters import MetricCounters
from tests.pricing.tables import BUNDLED
from tests.redis_server import wait_until
from tests.support import (
    ROOT,
    build_auth_headers,
    build_chat_body,
    create_litellm_server,
    create_uvicorn_server,
    read_records,
)

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
CLIENTS = {"CLIENT_KEYS": '{"key-1": "acme", "key-2": "globex", "key-3": "trial"}'}
CACHED = {"PAYONCE_CACHE_ENABLED": "true", "PAYONCE_POLICY_FILE": str(EXAMPLES / "policy.yaml")}
PRIMARY, FALLBACK = "gpt-4o-mini", "mistral-large-latest"


def post_chat(server, key="key-1", **fields):
    return server.client.post(
        "/v1/chat/completions", json=build_chat_body(**fields), headers=build_auth_headers(key)
    )


def read_attempt_states(server, response):
    def read_request_records(kind):
        name = response.headers["x-payonce-request-id"]
        return [r for r in read_records(server.directory, kind) if r["request_id"] == name]

    wait_until(lambda: read_request_records("delivery"))
    attempts = read_request_records("attempt")
    attempts.sort(key=lambda record: record["route_attempt"])
    return [(record["model_id"], record["settlement_state"]) for record in attempts]


@pytest.fixture(scope="module")
def gateway(served_provider, tmp_path_factory):
    env = {"UPSTREAM_URL": f"{served_provider.url}/v1", "UPSTREAM_KEY": "upstream-key"}
    env |= {"PAYONCE_BUDGET_TOTAL": 100, "PAYONCE_ADMIN_READ_TOKEN": "read-token"}
    directory = tmp_path_factory.mktemp("gateway")
    with create_uvicorn_server(
        directory, "examples.fastapi_app:app", env | CLIENTS | CACHED
    ) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(served_provider, tmp_path_factory):
    env = {"PRIMARY_URL": f"{served_provider.url}/v1", "PRIMARY_KEY": "primary-key"}
    env |= {"FALLBACK_URL": f"{served_provider.url}/other/v1", "FALLBACK_KEY": "fallback-key"}
    env |= {"UPSTREAM_TIMEOUT": 2, "PAYONCE_BUDGET_PER_REQUEST": "0.01"}
    directory = tmp_path_factory.mktemp("proxy")
    with create_uvicorn_server(
        directory, "examples.fallback_proxy:app", env | CLIENTS | CACHED
    ) as server:
        yield server


def test_the_fastapi_app_reuses_a_response_only_for_its_tenant(gateway, provider):
    first, repeated, other, unknown = (
        post_chat(gateway, key) for key in ("key-1", "key-1", "key-2", "no")
    )
    assert repeated.content == first.content != other.content
    assert repeated.headers["cache-status"].startswith("payonce; hit")
    assert unknown.status_code == 401
    assert [call.headers["authorization"] for call in provider.calls] == ["Bearer upstream-key"] * 2


def test_the_fastapi_app_settles_streams_and_embeddings(gateway, provider):
    stream = post_chat(gateway, stream=True)
    assert stream.text.endswith("data: [DONE]\n\n")
    assert read_attempt_states(gateway, stream) == [(PRIMARY, "settled")]
    body = {"model": "text-embedding-3-small", "input": "a"}
    vectors = gateway.client.post("/v1/embeddings", json=body, headers=build_auth_headers("key-1"))
    assert read_attempt_states(gateway, vectors) == [("text-embedding-3-small", "settled")]


def test_the_policy_gives_prices_and_a_tenant_its_own_budget(gateway, provider):
    assert post_chat(gateway, "key-3").json()["error"]["code"] == "budget_exceeded"
    assert provider.count() == 0
    prices = PriceResolver(load_policy(EXAMPLES / "policy.yaml"), BUNDLED)
    assert prices.find_price("house-model") and prices.find_price("prod-chat")


def test_the_fallback_proxy_caches_the_primary_response(proxy, provider):
    first, repeated = (post_chat(proxy, model="chat", max_tokens=9) for _ in range(2))
    assert first.json()["choices"] and repeated.content == first.content
    assert read_attempt_states(proxy, first) == [(PRIMARY, "settled")]
    assert provider.count() == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("failure", "state"), [({"hang": True}, "pending"), ({"status": 503}, "released")]
)
def test_the_fallback_proxy_records_both_attempts(proxy, provider, stream, failure, state):
    provider.script(PRIMARY, **failure)
    provider.script(FALLBACK, text="Lisbon", events=1)
    response = post_chat(proxy, model="chat", max_tokens=50, stream=stream, prompt_cache_key="hint")
    assert "Lisbon" in response.text
    assert ("prompt_tokens" in response.text) is not stream
    assert read_attempt_states(proxy, response) == [(PRIMARY, state), (FALLBACK, "settled")]
    assert ["prompt_cache_key" in call.body for call in provider.calls] == [True, False]
    assert provider.calls[1].headers["authorization"] == "Bearer fallback-key"


def test_the_fallback_proxy_returns_the_refusal_of_its_fallback(proxy, provider):
    provider.script(PRIMARY, status=500)
    response = post_chat(proxy, model="chat", max_tokens=10_000)
    assert (response.status_code, response.json()["error"]["code"]) == (402, "budget_exceeded")
    assert read_attempt_states(proxy, response) == [(PRIMARY, "released"), (FALLBACK, "refused")]
    assert provider.count() == 1


def test_the_fallback_proxy_does_not_fall_back_after_a_truncated_stream(proxy, provider):
    provider.script(PRIMARY, cut_after=2)
    with pytest.raises(httpx.RemoteProtocolError):
        post_chat(proxy, model="chat", max_tokens=50, stream=True)
    assert provider.count() == 1


def test_the_litellm_config_caches_and_falls_back(provider, tmp_path):
    env = {"OPENAI_BASE_URL": f"{provider.url}/v1", "ANTHROPIC_BASE_URL": provider.url}
    env |= {"OPENAI_API_KEY": "a", "ANTHROPIC_API_KEY": "b", "LITELLM_MASTER_KEY": "sk-example-key"}
    env |= {"PAYONCE_CACHE_ENABLED": "true", "PAYONCE_BUDGET_PER_TENANT": 5}
    with (
        create_litellm_server(tmp_path, EXAMPLES / "config.yaml", env) as server,
        openai.OpenAI(base_url=server.url, api_key="sk-example-key") as client,
    ):
        first, repeated = (
            client.chat.completions.create(**build_chat_body(model="chat")) for _ in range(2)
        )
        assert (repeated.choices, provider.count()) == (first.choices, 1)
        provider.script(PRIMARY, status=500)
        fallback = post_chat(server, "sk-example-key", text="Another", model="chat")
        expected = [(PRIMARY, "released"), ("claude-haiku-4-5", "settled")]
        assert read_attempt_states(server, fallback) == expected


@pytest.mark.parametrize(
    ("budget", "outcomes"), [("5", ["miss", "hit", "miss"]), ("0", ["refused"] * 3)]
)
def test_the_sdk_script_pays_once_for_each_tenant(provider, tmp_path, budget, outcomes):
    env = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": "a", **CACHED}
    env |= {"PAYONCE_DIR": str(tmp_path), "PAYONCE_BUDGET_TOTAL": budget}
    command = [sys.executable, EXAMPLES / "sdk.py"]
    output = subprocess.check_output(command, env=os.environ | env, text=True)
    assert [record["outcome"] for record in read_records(tmp_path, "delivery")] == outcomes
    assert provider.count() == outcomes.count("miss")
    assert output.count("refused (budget_exceeded)") == outcomes.count("refused")


def iter_queries():
    """Each expression, with the text that shows its labels."""
    dashboard = json.loads((EXAMPLES / "dashboard.json").read_text())
    yield dashboard["templating"]["list"][1]["query"], ""
    for panel in dashboard["panels"]:
        yield from ((each["expr"], each.get("legendFormat", "")) for each in panel["targets"])
    for rule in yaml.safe_load((EXAMPLES / "alerts.yaml").read_text())["groups"][0]["rules"]:
        yield rule["expr"], " ".join(rule.get("annotations", {}).values())


def test_the_dashboard_and_the_rules_name_only_metrics_and_labels_that_exist(gateway, provider):
    provider.script(input_tokens=10_000)
    post_chat(gateway, text="An overrun", max_tokens=1)
    post_chat(gateway, text="An overrun", max_tokens=1)
    post_chat(gateway, text="A bypass", temperature=1)
    post_chat(gateway, model="no-price")
    # Joins and faults are hard to cause from outside, so they come as another worker's counts.
    other_worker = MetricCounters(gateway.directory)
    other_worker.counts.update({("joined", "chat", PRIMARY): 1, ("faults", "budget_lost"): 1})
    other_worker.publish_counts()
    page = gateway.client.get("/payonce/metrics", headers=build_auth_headers("read-token")).text
    served = {
        sample.name: {"job", "instance", *sample.labels}
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    }
    served["fault:payonce_store_faults:new5m"] = served["payonce_store_faults_total"]
    source = "".join(path.read_text() for path in (ROOT / "plugin").rglob("*.py"))

    for query, label_text in iter_queries():
        metrics = set(re.findall(r"[\w:]*payonce_[\w:]+", query))
        assert metrics and metrics <= served.keys(), query
        for metric, matchers in re.findall(r"([\w:]+)\{(.*?)\}", query):
            for label, values in re.findall(r'(\w+)[=!~]+"(.*?)"', matchers):
                assert label in served[metric], query
                assert label == "job" or all(f'"{v}"' in source for v in values.split("|")), query
        labels = re.findall(r"\w+", " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", query)))
        labels += re.findall(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", label_text)
        assert set(labels) <= set().union(*map(served.get, metrics)), query
