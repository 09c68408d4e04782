"""The unmodified proxy, with the callback registered only in config.yaml."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from hashlib import sha256

import anthropic
import openai
import pytest
from click.testing import CliRunner

from payonce.cli import main
from payonce.ledger.digests import KeyedDigests, load_secret
from tests import shared_server
from tests.agent_workload import assert_policy_follows_prefix
from tests.disconnecting_client import open_request, read_until
from tests.litellm.proxy.conftest import GUARDRAIL_STAGES
from tests.litellm.versions.hosts import normalize_response
from tests.redis_server import wait_until
from tests.support import ADMIN, build_auth_headers, build_chat_body, read_records

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
REQUESTS = {
    "chat": (CHAT, build_chat_body()),
    "chat_to_anthropic": (CHAT, build_chat_body(model="claude")),
    "completions": ("/v1/completions", {"model": "instruct", "prompt": "Hi", "temperature": 0}),
    "responses": ("/v1/responses", {"model": "gpt-4o-mini", "input": "Hi", "temperature": 0}),
    "responses_to_anthropic": (
        "/v1/responses",
        {"model": "claude", "input": "Hi", "temperature": 0},
    ),
    "messages": ("/v1/messages", build_chat_body(model="claude", max_tokens=50)),
    "messages_to_openai": ("/v1/messages", build_chat_body(max_tokens=50)),
    "embeddings": ("/v1/embeddings", {"model": "embed", "input": ["a", "b"]}),
    "rerank": ("/v1/rerank", {"model": "rerank", "query": "q", "documents": ["a", "b"]}),
}
STREAMING = [kind for kind in REQUESTS if kind not in ("embeddings", "rerank")]
ZERO_BUDGET_KEY = "sk-broke"
GEMINI_BODY = {"contents": [{"parts": [{"text": "Hi"}]}]}
GEMINI_LIMIT = {"generationConfig": {"maxOutputTokens": 60_000}}


@pytest.fixture(scope="module")
def proxy(start_proxy, tmp_path_factory):
    directory = tmp_path_factory.mktemp("proxy")
    policy = directory / "policy.yaml"
    policy.write_text(
        f"tenants:\n  {sha256(ZERO_BUDGET_KEY.encode()).hexdigest()}: {{budget: 0}}\n"
        "prompt_cache: [{model: claude, mode: explicit, min_prefix_tokens: 3000}]\n"
        f"cache: [{json.dumps(shared_server.RULE)}]\n"
    )
    with start_proxy(
        directory,
        cache_enabled=True,
        cache_skip_streaming=False,
        budget_per_tenant=100,
        policy_file=policy,
    ) as proxy:
        yield proxy


def post(proxy, key, body, path=CHAT, headers=()):
    return proxy.client.post(path, json=body, headers={**build_auth_headers(key), **dict(headers)})


def read_tenant_records(proxy, key, kind, at_least=0):
    tenant = KeyedDigests(load_secret(proxy.directory)).hash_tenant(
        sha256(key.encode()).hexdigest()
    )

    def read():
        return [
            record for record in read_records(proxy.directory, kind) if record["tenant"] == tenant
        ]

    wait_until(lambda: len(read()) >= at_least)
    return read()


def read_logged_calls(proxy, user, at_least):
    def read():
        lines = (proxy.directory.parent / "spend").read_text().splitlines()
        return [fields for name, fields in map(json.loads, lines) if name == user]

    wait_until(lambda: (proxy.directory.parent / "spend").exists() and len(read()) >= at_least)
    return read()


def create_openai_client(proxy, key):
    return openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=key, max_retries=0)


@pytest.mark.parametrize("check", shared_server.CHECKS)
def test_shared_server_behaviour(proxy, provider, check):
    check(proxy.client, provider)


def test_ten_identical_requests_are_billed_once(proxy, provider, key):
    create = create_openai_client(proxy, key).chat.completions.with_raw_response.create
    responses = [create(**build_chat_body(user=key)) for _ in range(10)]
    assert len({response.content for response in responses}) == provider.count() == 1
    statuses = [response.headers["cache-status"].split("; ")[1] for response in responses]
    assert statuses == ["fwd=miss"] + ["hit"] * 9
    request_records = read_tenant_records(proxy, key, "delivery")
    assert [d["request_id"] for d in request_records] == [
        r.headers["x-payonce-request-id"] for r in responses
    ]
    (attempt,) = read_tenant_records(proxy, key, "attempt")
    costs = [fields["response_cost"] for fields in read_logged_calls(proxy, key, 10)]
    assert (len(costs), sum(costs)) == (10, pytest.approx(float(attempt["cost_usd"])))


def test_each_hit_is_logged_at_no_cost_with_its_own_saved_cost(proxy, provider, key):
    for output_tokens in (10, 5000):
        provider.reset()
        provider.script(output_tokens=output_tokens)
        user = f"{key}-{output_tokens}"
        for _ in range(2):
            post(proxy, key, build_chat_body(user, user=user))
        logged_calls = read_logged_calls(proxy, user, 2)
        hit, miss = sorted(logged_calls, key=lambda fields: fields["response_cost"])
        expected = {"cache_hit": True, "response_cost": 0}
        assert hit == expected | {"saved_cache_cost": pytest.approx(miss["response_cost"])}


@pytest.mark.parametrize(
    ("kind", "stream"), [(k, False) for k in REQUESTS] + [(k, True) for k in STREAMING]
)
def test_every_endpoint_replays_its_original_response(proxy, provider, key, kind, stream):
    path, body = REQUESTS[kind]
    body = {**body, "stream": True} if stream else body
    provider.script("rerank-v3.5", raw_usage={"search_units": 1})
    provider.script(reasoning=None if kind == "completions" else "Thinking.", cache_read_tokens=4)
    first, second = (post(proxy, key, body, path) for _ in range(2))
    assert (first.status_code, provider.count()) == (200, 1)
    assert second.headers["cache-status"].startswith("payonce; hit")
    assert float(second.headers.get("x-litellm-response-cost", 0)) == 0
    assert normalize_response(second) == normalize_response(first)
    assert second.content == first.content or path == "/v1/responses"
    assert [a["settlement_state"] for a in read_tenant_records(proxy, key, "attempt")] == [
        "settled"
    ]
    assert [d["accepted"] for d in read_tenant_records(proxy, key, "delivery", 2)] == [True, True]


def test_sdks_parse_a_replayed_stream_identically(proxy, provider, key):
    provider.script(reasoning="Thinking.", cache_read_tokens=4)
    body = build_chat_body(stream=True, stream_options={"include_usage": True})
    first, second = (
        list(create_openai_client(proxy, key).chat.completions.create(**body)) for _ in range(2)
    )
    assert first == second
    assert second[-1].usage.prompt_tokens_details.cached_tokens == 4

    def stream_message():
        client = anthropic.Anthropic(base_url=proxy.url, api_key=key)
        request = {"model": "claude", "messages": HELLO, "max_tokens": 50}
        with client.messages.stream(**request, extra_body={"temperature": 0}) as stream:
            return stream.get_final_message()

    assert stream_message() == stream_message()
    assert provider.count() == 2


@pytest.mark.parametrize("kind", ["chat", "responses", "messages"])
def test_forged_fields_do_not_return_another_tenants_response(proxy, provider, key, kind):
    path, body = REQUESTS[kind]
    post(proxy, key, body, path)
    hit = post(proxy, key, body, path)
    hashed = sha256(key.encode()).hexdigest()
    known = (
        hit.headers.get("x-litellm-cache-key")
        or read_tenant_records(proxy, key, "entry")[0]["entry_id"]
    )
    forged = {"user_api_key": hashed, "user_api_key_hash": hashed, "payonce_tenant": hashed}
    forged_bodies = [
        {},
        {"cache_key": known},
        {"preset_cache_key": known},
        {"metadata": forged},
        {"litellm_metadata": forged},
        {"litellm_call_id": hit.headers["x-litellm-call-id"]},
    ]
    for fields in forged_bodies:
        response = post(proxy, f"{key}-other", {**body, **fields}, path)
        assert not response.is_success or normalize_response(response) != normalize_response(hit)


def test_revoked_key_gets_401_for_a_cached_request(proxy, provider, key):
    create_openai_client(proxy, key).chat.completions.create(**build_chat_body())
    (proxy.directory.parent / key).touch()
    with pytest.raises(openai.AuthenticationError):
        create_openai_client(proxy, key).chat.completions.create(**build_chat_body())
    assert [d["status"] for d in read_tenant_records(proxy, key, "delivery", 2)] == [200, 401]


def test_rate_limited_key_gets_429_for_a_cached_request(proxy, provider, key):
    statuses = [post(proxy, f"{key}-limited", build_chat_body()).status_code for _ in range(6)]
    assert (statuses[0], statuses[-1], provider.count()) == (200, 429, 1)


def test_key_that_lost_model_access_is_refused_a_cached_response(proxy, provider, key):
    def post_with_models(*models):
        identity = {"x-test-identity": json.dumps({"api_key": key, "models": models})}
        return post(proxy, key, build_chat_body(), headers=identity)

    proxy.client.put("/test/model-access", params={"is_checked": True})
    try:
        responses = [post_with_models(name) for name in ("gpt-4o-mini", "gpt-4o-mini", "claude")]
    finally:
        proxy.client.put("/test/model-access", params={"is_checked": False})
    assert [response.status_code for response in responses] == [200, 200, 403]
    assert provider.count() == 1


def test_request_that_the_router_rejects_gets_no_cached_response(proxy, provider, key):
    statuses = [post(proxy, key, build_chat_body()).status_code for _ in range(2)]
    marker_file = proxy.directory.parent / "unavailable-gpt-4o-mini"
    marker_file.touch()
    try:
        rejected = post(proxy, key, build_chat_body())
    finally:
        marker_file.unlink()
    assert (statuses, rejected.is_error, provider.count()) == ([200, 200], True, 1)


@pytest.mark.parametrize("stage", GUARDRAIL_STAGES)
def test_guardrail_blocks_a_cached_response(proxy, provider, key, stage):
    body = build_chat_body(user=key, guardrails=[stage])
    statuses = [post(proxy, key, body).status_code for _ in range(2)]
    (proxy.directory.parent / f"blocked-{key}").touch()
    blocked = post(proxy, key, body)
    assert (statuses, blocked.status_code, provider.count()) == ([200, 200], 400, 1)
    assert f"blocked by {stage}" in blocked.text


def test_guardrail_runs_once_on_each_hit(proxy, provider, key):
    for _ in range(2):
        content = post(proxy, key, build_chat_body(guardrails=["signature"])).json()["choices"][0][
            "message"
        ]["content"]
        assert content.count("Checked.") == 1
    assert provider.count() == 1


def test_cache_controls_set_the_cache_status(proxy, provider, key):
    def get_cache_status(body, headers=()):
        return post(proxy, key, body, headers=headers).headers["cache-status"]

    assert get_cache_status(build_chat_body()) == "payonce; fwd=miss"
    assert get_cache_status(build_chat_body(options={"cacheSalt": "s"})).endswith(
        "detail=cache_salt"
    )
    assert provider.calls[1].body == provider.calls[0].body
    assert get_cache_status(build_chat_body(cache={"no-cache": True})).endswith("detail=no_cache")
    assert get_cache_status(build_chat_body(), {"Cache-Control": "no-store"}).endswith(
        "detail=no_store"
    )
    assert get_cache_status(build_chat_body(temperature=None)).endswith(
        "detail=temperature_omitted"
    )
    assert (
        get_cache_status(build_chat_body(num_ctx=2048))
        == get_cache_status(build_chat_body(num_ctx=8192))
        == "payonce; fwd=miss"
    )
    assert get_cache_status(dict(reversed(build_chat_body().items()))).startswith("payonce; hit")


@pytest.mark.parametrize("script", [{"finish": "length"}, {"cut_after": 3}, {"error_after": 3}])
def test_incomplete_stream_is_not_stored(proxy, provider, key, script):
    provider.script(events=5, **script)
    post(proxy, key, build_chat_body(stream=True))
    assert [d["accepted"] for d in read_tenant_records(proxy, key, "delivery", 1)] == [False]
    assert (
        len(read_tenant_records(proxy, key, "attempt")),
        read_tenant_records(proxy, key, "entry"),
    ) == (1, [])


@pytest.mark.parametrize("leader_fails", [False, True])
def test_single_flight_followers_get_a_response(proxy, provider, key, leader_fails):
    provider.script(times=1, delay=1, status=500 if leader_fails else 200)
    with ThreadPoolExecutor(20) as pool:
        responses = list(pool.map(lambda _: post(proxy, key, build_chat_body()), range(20)))
    assert sum(response.is_success for response in responses) == 20 - leader_fails
    assert leader_fails or provider.count() == 1


def test_timeout_stays_pending_after_a_fallback(proxy, provider, key):
    provider.script("gpt-4o", hang=True)
    assert post(proxy, key, build_chat_body(model="primary", prompt_cache_key="mine")).is_success
    primary, fallback = (call.body for call in provider.calls)
    assert ("prompt_cache_key" in primary, "prompt_cache_key" in fallback) == (True, False)
    assert fallback["messages"][0]["content"][0]["text"] == "Hello"
    first, second = read_tenant_records(proxy, key, "attempt")
    assert first["request_fingerprint"] == second["request_fingerprint"]
    assert (first["usage_state"], first["input_tokens"]) == ("unavailable", None)
    assert (first["settlement_state"], second["settlement_state"]) == ("pending", "settled")
    assert read_tenant_records(proxy, key, "entry") == []
    budget = proxy.client.get(f"/api/config/budget?tenant={key}", headers=ADMIN).json()["data"]
    assert (budget["pending"], budget["spent"]) == (first["exposure_usd"], second["cost_usd"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["chat", "responses", "messages"])
def test_refused_last_fallback_returns_422(proxy, provider, kind, stream):
    provider.script("local", status=500)
    path, body = REQUESTS[kind]
    response = post(proxy, ZERO_BUDGET_KEY, {**body, "model": "free", "stream": stream}, path)
    assert (response.status_code, response.json()["error"]["code"]) == (422, "budget_exceeded")
    assert response.json().get("type") == ("error" if kind == "messages" else None)
    assert {"limit", "spent", "held", "estimate"} <= response.json()["error"].keys()
    assert [call.model for call in provider.calls] == ["local"]
    error = response.json()["error"]
    assert error["type"] == ("billing_error" if kind == "messages" else "budget_exceeded")
    assert error["message"].endswith("claude-sonnet-4-5, as a fallback from free.")
    refused = read_tenant_records(proxy, ZERO_BUDGET_KEY, "attempt")[-1]
    assert refused["host_request_id"] == response.headers["x-litellm-call-id"]
    assert (refused["refused_by"]["per"], refused["refused_by"]["limit_usd"]) == ("tenant", "0")


@pytest.mark.parametrize(
    ("path", "body", "limit_usd"),
    [
        (CHAT, {"model": "claude", "messages": HELLO}, "0.3"),
        ("/v1/responses", {"model": "claude", "input": "Hi", "stream": True}, "0.3"),
        ("/v1/messages", {"model": "claude", "messages": HELLO, "max_tokens": 32_000}, "0.3"),
        ("/v1beta/models/gemini:generateContent", GEMINI_BODY, "0.05"),
        ("/v1beta/models/gemini:streamGenerateContent", GEMINI_BODY | GEMINI_LIMIT, "0.05"),
        ("/v1beta/models/claude:generateContent", GEMINI_BODY, "0.3"),
    ],
)
def test_session_clamp_reaches_the_provider(proxy, provider, key, path, body, limit_usd):
    rule = {"per": "session", "name": key, "limit": limit_usd, "on_limit": "clamp"}
    proxy.client.put("/api/config/budget", json=rule, headers=ADMIN).raise_for_status()
    response = post(proxy, key, body, path, {"x-payonce-session": key}).raise_for_status()
    (call,) = provider.calls
    sent_limit = call.body.get("max_tokens") or call.body["generationConfig"]["maxOutputTokens"]
    assert 9000 < sent_limit == int(response.headers["x-payonce-output-limit"]) < 10_000


def test_end_user_budget_covers_every_session_of_claude_code(proxy, provider, key):
    for session_id in "12":
        user_id = json.dumps({"device_id": key, "session_id": session_id})
        body = build_chat_body(
            session_id, model="claude", max_tokens=9, metadata={"user_id": user_id}
        )
        post(proxy, key, body, "/v1/messages").raise_for_status()
    first, second = read_tenant_records(proxy, key, "attempt", 2)
    assert first["end_user"] == second["end_user"] is not None


def test_previous_response_id_is_not_sent_to_another_provider(proxy, provider, key):
    body = {"model": "primary", "input": "Hi", "max_output_tokens": 20}
    earlier = post(proxy, key, body, "/v1/responses").json()["id"]
    provider.script("gpt-4o", status=503)
    response = post(proxy, key, {**body, "previous_response_id": earlier}, "/v1/responses")
    assert (response.status_code, response.json()["error"]["code"]) == (422, "state_not_portable")
    assert provider.count("claude-sonnet-4-5") == 0


@pytest.mark.parametrize("kind", ["chat", "messages"])
@pytest.mark.parametrize(
    "fields",
    [
        {"no-log": True},
        {"input_cost_per_token": 0, "output_cost_per_token": 0},
        {"model_info": {"input_cost_per_token": 0, "output_cost_per_token": 0}},
        {"base_model": "ollama/llama3"},
        {"caching": False, "cache": {"no-cache": True}},
        {"fallbacks": ["claude"]},
        {"fallbacks": []},
        {"_payonce_call": 1},
    ],
)
def test_client_fields_do_not_bypass_the_budget(proxy, provider, kind, fields):
    path, body = REQUESTS[kind]
    assert not post(proxy, ZERO_BUDGET_KEY, {**body, **fields}, path).is_success
    assert provider.count() == 0


def test_no_log_request_is_recorded_in_the_ledger(proxy, provider, key):
    post(proxy, key, build_chat_body(**{"no-log": True}))
    assert Decimal(read_tenant_records(proxy, key, "attempt")[0]["cost_usd"]) > 0


def test_native_gemini_call_is_budgeted(proxy, provider, key):
    path, body = (
        "/v1beta/models/gemini:generateContent",
        {"contents": [{"parts": [{"text": "Hi"}]}]},
    )
    assert (post(proxy, ZERO_BUDGET_KEY, body, path).status_code, provider.count()) == (422, 0)
    assert post(proxy, key, body, path).is_success
    (attempt,) = read_tenant_records(proxy, key, "attempt")
    assert (attempt["attempt_scope"], attempt["settlement_state"]) == ("upstream_call", "settled")


@pytest.mark.parametrize("kind", ["chat", "messages"])
def test_disconnect_during_a_stream_stays_pending(proxy, provider, key, kind):
    provider.script(events=8, hang_after=5)
    path, body = REQUESTS[kind]
    with proxy.client.stream(
        "POST", path, json={**body, "stream": True}, headers=build_auth_headers(key)
    ) as r:
        next(r.iter_bytes())
    (attempt,) = read_tenant_records(proxy, key, "attempt", 1)
    assert (attempt["usage_state"], attempt["settlement_state"]) == ("unavailable", "pending")


def wait_for_reconciliation(proxy, attempt):
    def find_reconciliations():
        written = read_records(proxy.directory, "reconciliation")
        return [record for record in written if record["attempt_id"] == attempt["attempt_id"]]

    wait_until(find_reconciliations)
    (reconciliation,) = find_reconciliations()
    return reconciliation


def test_usage_replaces_the_exposure_after_a_disconnect(proxy, provider, key):
    provider.script(times=1, hang=True, input_tokens=0, output_tokens=16_000)
    with open_request(proxy.port, build_chat_body(), key=key):
        provider.wait_for(1)
    (attempt,) = read_tenant_records(proxy, key, "attempt", 1)
    assert attempt["settlement_state"] == "pending"
    provider.release()
    assert wait_for_reconciliation(proxy, attempt)["cost_usd"] == "0.0096"
    read_tenant_records(proxy, key, "delivery", 1)
    with open_request(proxy.port, build_chat_body(), key=key) as connection:
        read_until(connection, b"payonce; hit")


def test_usage_is_recorded_if_litellm_reads_a_stream_after_a_disconnect(proxy, provider, key):
    provider.script(events=8, hang_after=6, input_tokens=0, output_tokens=16_000)
    path, body = REQUESTS["responses"]
    with open_request(proxy.port, body | {"stream": True}, path, key=key) as connection:
        read_until(connection, b"output_text.delta")
    (attempt,) = read_tenant_records(proxy, key, "attempt", 1)
    # A round trip, during which LiteLLM cancels its reader.
    proxy.client.get("/health/liveliness")
    provider.release()
    assert wait_for_reconciliation(proxy, attempt)["cost_usd"] == "0.0096"


def test_stream_is_read_to_its_usage_after_a_disconnect(proxy, provider, key):
    provider.script(events=2, hang_after=4, input_tokens=0, output_tokens=16_000)
    with open_request(proxy.port, build_chat_body(stream=True), key=key) as connection:
        read_until(connection, b'"stop"')
    proxy.client.get("/health/liveliness")
    provider.release()
    (attempt,) = read_tenant_records(proxy, key, "attempt", 1)
    assert (attempt["settlement_state"], attempt["cost_usd"]) == ("settled", "0.0096")


def test_malformed_body_returns_400(proxy, provider, key):
    headers = {**build_auth_headers(key), "content-type": "application/json"}
    surrogate_body = json.dumps(build_chat_body("\ud800")).encode()
    for content in (b"{", b"[]", surrogate_body):
        assert proxy.client.post(CHAT, content=content, headers=headers).status_code == 400
    assert provider.count() == 0


def test_admin_routes_work_on_the_default_proxy(proxy, provider, key):
    cache = "/api/config/cache/response"
    for other in (key, f"{key}-other"):
        post(proxy, other, build_chat_body())
    assert proxy.client.get(cache, headers=build_auth_headers(key)).status_code == 401
    assert proxy.client.get(cache, headers=ADMIN).json()["data"]["size"] >= 2
    purged = proxy.client.delete(f"{cache}?model=gpt-4o-mini&tenant={key}", headers=ADMIN)
    assert purged.json()["data"] == {"deleted": 1}
    for other in (key, f"{key}-other"):
        post(proxy, other, build_chat_body())
    assert provider.count() == 3
    metrics = proxy.client.get("/payonce/metrics", headers=ADMIN).text
    assert 'payonce_response_cache_hits_total{model="gpt-4o-mini",service="chat"}' in metrics


@pytest.mark.parametrize(
    ("shared", "field"), [({}, "team_id"), ({"api_key": "sk-shared"}, "user_id"), ({}, "key_alias")]
)
def test_callers_distinguished_by_custom_auth_share_no_entries(proxy, provider, key, shared, field):
    for name in "ab":
        headers = {"x-test-identity": json.dumps({**shared, field: name})}
        proxy.client.post(CHAT, json=build_chat_body(key), headers=headers).raise_for_status()
    assert provider.count() == 2


@pytest.mark.parametrize("has_token_as_key", [False, True])
def test_refreshed_jwt_keeps_the_budget_and_entries_of_its_subject(
    proxy, provider, key, has_token_as_key
):
    def post_with_new_token(text, issuer="https://id.example", subject=key):
        claims = {"iss": issuer, "sub": subject, "is_key": has_token_as_key}
        token = f"e30.{json.dumps(claims).encode().hex()}.{secrets.token_hex(8)}"
        return post(proxy, token, build_chat_body(text))

    original = post_with_new_token("First").raise_for_status().json()
    rule = {"per": "tenant", "name": f"https://id.example#{key}", "limit": "0.000001"}
    proxy.client.put("/api/config/budget", json=rule, headers=ADMIN).raise_for_status()
    assert post_with_new_token("Second").json()["error"]["budget"] == "tenant"
    assert post_with_new_token("First").json()["id"] == original["id"]
    for other in ({"issuer": "https://other.example"}, {"subject": f"{key}-other"}):
        assert (
            post_with_new_token("First", **other).raise_for_status().json()["id"] != original["id"]
        )
    assert provider.count() == 3


def test_client_cannot_override_the_azure_deployment(proxy, provider, key):
    assert post(proxy, key, build_chat_body(model="azure")).is_success
    response = post(proxy, key, build_chat_body(model="azure", deployment_id="gpt-4o"))
    assert (response.status_code, provider.count()) == (422, 1)


def test_translated_gemini_call_is_one_attempt(proxy, provider, key):
    body = {"contents": [{"parts": [{"text": "Hi"}]}], "generationConfig": {"temperature": 0}}
    for _ in range(2):
        post(proxy, key, body, "/v1beta/models/gpt-4o-mini:generateContent").raise_for_status()
    states = [attempt["settlement_state"] for attempt in read_tenant_records(proxy, key, "attempt")]
    assert states == ["settled"] * provider.count()


def test_queue_route_is_charged_to_its_caller(proxy, provider, key):
    path, body = (
        "/queue/chat/completions",
        build_chat_body(priority=0, metadata={"user_api_key_hash": "x"}),
    )
    assert (post(proxy, ZERO_BUDGET_KEY, body, path).status_code, provider.count()) == (422, 0)
    assert post(proxy, key, body, path).is_success
    assert (
        len(read_tenant_records(proxy, key, "attempt"))
        == len(read_tenant_records(proxy, key, "delivery"))
        == 1
    )


def test_translating_route_records_accepted_responses(proxy, provider, key):
    for _ in range(2):
        post(proxy, key, REQUESTS["responses"][1], "/cursor/chat/completions").raise_for_status()
    assert [d["accepted"] for d in read_tenant_records(proxy, key, "delivery", 2)] == [True, True]
    assert provider.count() == 1


def test_wrong_forwarded_provider_key_is_a_miss(proxy, provider, key):
    path, body = REQUESTS["messages"]
    for provider_key in ("right", "wrong", "right"):
        headers = {"x-litellm-api-key": key, "x-api-key": provider_key}
        proxy.client.post(path, json=body, headers=headers).raise_for_status()
    assert provider.count() == 2


@pytest.mark.parametrize(
    ("name", "calls"),
    [("host", 2), ("x-route", 2), ("x-claude-code-session-id", 1), ("idempotency-key", 1)],
)
def test_only_known_irrelevant_headers_are_excluded_from_the_key(proxy, provider, key, name, calls):
    for value in ("one.example", "two.example"):
        post(proxy, key, build_chat_body(), headers={name: value}).raise_for_status()
    assert provider.count() == calls


def test_invalid_keys_write_a_bounded_number_of_records(proxy, provider):
    before = len(read_records(proxy.directory))
    assert {post(proxy, f"made-up-{n}", build_chat_body()).status_code for n in range(150)} == {401}
    assert len(read_records(proxy.directory)) - before <= 20


@pytest.mark.parametrize("stream", [False, True])
def test_miss_has_the_remaining_budget_header(proxy, provider, key, stream):
    response = post(proxy, key, build_chat_body(stream=stream))
    assert 99 < Decimal(response.headers["x-payonce-budget-remaining"]) < 100


def test_attempt_records_the_identity_and_litellm_call_id(proxy, provider, key):
    identity = {
        "api_key": key,
        "user_id": "u",
        "team_id": "t",
        "team_alias": "search",
        "org_id": "o",
    }
    body = build_chat_body(user="ann", metadata={"tags": ["beta"]})
    response = post(proxy, key, body, headers={"x-test-identity": json.dumps(identity)})
    (attempt,) = read_tenant_records(proxy, key, "attempt")
    assert all(attempt[level] for level in ("key", "user", "team", "org", "end_user", "tags"))
    assert attempt["host_request_id"] == response.headers["x-litellm-call-id"]


def test_budget_for_a_team_alias_is_enforced(proxy, provider, key):
    rule = {"per": "team", "name": f"alias-{key}", "limit": 0}
    proxy.client.put("/api/config/budget", json=rule, headers=ADMIN).raise_for_status()
    identity = {"api_key": key, "team_id": "t-2", "team_alias": rule["name"]}
    response = post(
        proxy, key, build_chat_body(), headers={"x-test-identity": json.dumps(identity)}
    )
    assert (response.status_code, response.json()["error"]["budget"]) == (422, "team")


@pytest.mark.parametrize("block_count", [1, 2100])
def test_multi_model_request_records_each_model_separately(proxy, provider, key, block_count):
    """With 2,100 blocks, the two calls are analyzed in a thread and race to open the request."""
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}] * block_count}]
    provider.script("gpt-4o-mini", delay=0.3, text="From GPT")
    post(proxy, key, build_chat_body(model="gpt-4o-mini,claude", messages=messages))
    states = [
        attempt["settlement_state"] for attempt in read_tenant_records(proxy, key, "attempt", 2)
    ]
    assert states == ["settled", "settled"]
    assert len({record["request_id"] for record in read_tenant_records(proxy, key, "attempt")}) == 1
    assert "From GPT" in post(proxy, key, build_chat_body(messages=messages)).text


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
def test_an_explicit_policy_follows_the_prefix(proxy, provider, key, path):
    assert_policy_follows_prefix(
        provider,
        lambda body: post(proxy, key, body | {"model": "claude"}, path),
        lambda: read_tenant_records(proxy, key, "attempt", at_least=6),
        is_chat=path == CHAT,
    )


def test_explain_finds_a_miss_and_a_hit_by_call_id(proxy, provider, key):
    call_ids = [post(proxy, key, build_chat_body()).headers["x-litellm-call-id"] for _ in range(2)]
    read_tenant_records(proxy, key, "delivery", at_least=2)
    for call_id, outcome in zip(call_ids, ("miss", "hit"), strict=True):
        result = CliRunner().invoke(main, ["explain", call_id, str(proxy.directory), "--json"])
        assert json.loads(result.stdout)["request"]["outcome"] == outcome


def test_request_tags_cannot_displace_the_tags_of_a_key(proxy, provider, key):
    headers = {"x-test-identity": json.dumps({"api_key": key, "metadata": {"tags": ["nightly"]}})}
    for tags in ([], [f"request-{index}" for index in range(20)]):
        post(proxy, key, build_chat_body(str(tags), metadata={"tags": tags}), headers=headers)
    first, second = read_tenant_records(proxy, key, "attempt")
    assert first["tags"] and set(first["tags"]) <= set(second["tags"])


def test_litellm_session_id_in_the_body_names_the_session(proxy, provider, key):
    post(proxy, key, build_chat_body("first", litellm_session_id="run-1"))
    post(proxy, key, build_chat_body("second"), headers={"x-payonce-session": "run-1"})
    post(proxy, key, build_chat_body("third"))
    first, second, third = (each["session"] for each in read_tenant_records(proxy, key, "attempt"))
    assert (first, third) == (second, None)
