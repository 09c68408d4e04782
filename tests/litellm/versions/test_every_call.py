"""Every paid call is budgeted, on every route."""

import asyncio
import contextlib
import re
import subprocess
import sys
from decimal import Decimal

import httpx
import litellm
import pytest
from litellm.integrations.custom_logger import CustomLogger
from litellm.types.utils import CallTypes

from payonce import Refused
from payonce.litellm import call_types
from tests.litellm.sdk.calls import GPT, MESSAGES, build_deployment, call, run_function
from tests.litellm.versions.hosts import ZERO_BUDGET_KEY, ProxyHost
from tests.redis_server import wait_until
from tests.support import ADMIN, ROOT, build_auth_headers, build_chat_body, read_records

pytestmark = pytest.mark.slow

CONTENTS = [{"role": "user", "parts": [{"text": "Hi"}]}]
CLAUDE_BODY = {"model": "claude-sonnet-4-5", "messages": MESSAGES, "max_tokens": 9}
PROXY_ROUTES = {
    "/v1/images/generations": {"json": {"model": "image", "prompt": "A cat"}},
    "/v1/audio/speech": {"json": {"model": "voice", "input": "Hello", "voice": "alloy"}},
    "/v1/audio/transcriptions": {"data": {"model": "ears"}, "files": {"file": ("a.wav", b"RIFF")}},
    "/v1/responses/compact": {"json": {"model": "responses", "input": "Hello"}},
    "/v1beta/models/chat_to_gemini:generateContent": {"json": {"contents": CONTENTS}},
    "/v1beta/models/chat_to_gemini:streamGenerateContent": {"json": {"contents": CONTENTS}},
    "/anthropic/v1/messages": {"json": CLAUDE_BODY},
    "/anthropic/v1/messages?streamed": {"json": {**CLAUDE_BODY, "stream": True}},
}
NEWER_ROUTES = {
    "/v1/models/chat_to_gemini:generateContent": {"contents": CONTENTS},
    "/v1/models/chat_to_gemini:streamGenerateContent": {"contents": CONTENTS},
    "/v1/interactions": {"model": "chat_to_gemini", "input": "Hi"},
    "/v1beta/decisions": {
        "model": "judge",
        "input": [{"type": "text", "text": "Hi"}],
        "questions": {"mood": {"type": "score", "instructions": "?", "criteria": ["low", "high"]}},
    },
}


def test_every_litellm_call_type_is_classified():
    names = {call_types.normalize_call_type(member) for member in CallTypes}
    assert sorted(name for name in names if not call_types.is_known(name)) == []


@pytest.mark.parametrize("path", PROXY_ROUTES)
def test_paid_proxy_route_is_budgeted(server, provider, key, path):
    host = ProxyHost(server, provider)
    refused = server.client.post(
        path, headers=build_auth_headers(ZERO_BUDGET_KEY), **PROXY_ROUTES[path]
    )
    assert (refused.status_code, provider.count()) == (422, 0)
    assert "would exceed the tenant budget" in refused.text
    server.client.post(
        path, headers=build_auth_headers(key), **PROXY_ROUTES[path]
    ).raise_for_status()
    _, attempt = host.read_new_records("attempt", 2)
    assert (attempt["settlement_state"], provider.count()) == ("settled", 1)
    assert Decimal(attempt["cost_usd"]) > 0
    assert [
        request_record["accepted"] for request_record in host.read_new_records("delivery", 2)
    ] == [False, True]


@pytest.mark.parametrize("path", NEWER_ROUTES)
def test_newer_paid_proxy_route_is_refused_on_an_exhausted_budget(server, provider, path):
    refused = server.client.post(
        path, headers=build_auth_headers(ZERO_BUDGET_KEY), json=NEWER_ROUTES[path]
    )
    assert provider.count() == 0
    if refused.status_code in (404, 405):
        pytest.skip("this LiteLLM has no such route")
    assert "would exceed the tenant budget" in refused.text


@pytest.mark.parametrize("stream_options", [None, {"include_usage": True}])
def test_openai_pass_through_stream_is_settled(server, provider, key, stream_options):
    host = ProxyHost(server, provider)
    body = build_chat_body(stream=True, stream_options=stream_options)
    response = server.client.post(
        "/openai_passthrough/v1/chat/completions", json=body, headers=build_auth_headers(key)
    )
    (attempt,) = host.read_new_records("attempt", 1)
    assert (attempt["settlement_state"], attempt["output_tokens"]) == ("settled", 5)
    assert ("completion_tokens" in response.text) == bool(stream_options)
    assert response.text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize(("status", "expected_state"), [(200, "settled"), (429, "released")])
def test_messages_stream_from_gemini_is_settled_by_the_provider_response(
    server, provider, key, status, expected_state
):
    """LiteLLM yields `message_start` before it sends the request."""
    host = ProxyHost(server, provider)
    provider.script(status=status)
    body = {**CLAUDE_BODY, "model": "chat_to_gemini", "stream": True}
    with contextlib.suppress(httpx.RemoteProtocolError):
        server.client.post("/v1/messages", json=body, headers=build_auth_headers(key))
    (attempt,) = host.read_new_records("attempt", 1)
    assert (attempt["status"], attempt["settlement_state"]) == (status, expected_state)


def test_free_pass_through_call_is_forwarded(server, provider):
    server.client.post(
        "/anthropic/v1/messages/count_tokens",
        json=CLAUDE_BODY,
        headers=build_auth_headers(ZERO_BUDGET_KEY),
    )
    assert provider.count() == 1


def generate_content(provider):
    router = litellm.Router(
        [build_deployment("fast", "gemini/gemini-2.5-flash", provider)], num_retries=0
    )
    return run_function(router, "agenerate_content", model="fast", contents=CONTENTS)


def send_pass_through(provider):
    from litellm.passthrough.main import allm_passthrough_route

    request = {"method": "POST", "endpoint": "v1/chat/completions", "api_base": provider.url}
    body = {"model": "gpt-4o-mini", "messages": MESSAGES}
    model = {"model": "hosted_vllm/gpt-4o-mini", "api_key": "k"}
    return asyncio.run(allm_passthrough_route(**request, **model, json=body))


def generate_image(provider):
    connection = build_deployment("sdk", "openai/gpt-image-1", provider)["litellm_params"]
    return litellm.image_generation("A cat", **connection)


@pytest.mark.parametrize("send_call", [generate_content, send_pass_through, generate_image])
def test_paid_sdk_call_is_budgeted(enable_callback, provider, tmp_path, send_call):
    enable_callback(budget_total="10")
    send_call(provider)
    (attempt,) = read_records(tmp_path, "attempt", at_least=1)
    assert attempt["settlement_state"] == "settled"
    enable_callback(budget_total="0")
    with pytest.raises(Refused):
        send_call(provider)
    assert provider.count() == 1


@pytest.mark.parametrize("name", ["ocr", "aocr"])
def test_unknown_format_is_refused_on_an_exhausted_budget(enable_callback, provider, name):
    """The newest releases make these in Rust, the sync one with no deployment hook."""
    enable_callback(budget_total="0")
    connection = build_deployment("sdk", "mistral/mistral-ocr-latest", provider)["litellm_params"]
    document = {"type": "image_url", "image_url": "data:image/png;base64,AAAA"}
    with pytest.raises(Refused):
        run_function(litellm, name, document=document, **connection)
    assert provider.count() == 0


def test_unknown_format_call_can_fall_back(enable_callback, provider, monkeypatch):
    enable_callback(budget_total="10")
    monkeypatch.setattr(call_types, "get_api_format", lambda name: None)
    provider.script(times=1, status=404)
    deployments = [build_deployment(name, GPT, provider) for name in ("primary", "backup")]
    router = litellm.Router(deployments, fallbacks=[{"primary": ["backup"]}], num_retries=0)
    run_function(router, "acompact_responses", model="primary", input="Hello")
    assert provider.count() == 2


@pytest.mark.parametrize(("margins", "expected"), [({}, "0.000075"), ({"global": 0.2}, "0.00009")])
def test_unknown_format_is_recorded_at_litellm_cost(
    enable_callback, provider, tmp_path, monkeypatch, margins, expected
):
    monkeypatch.setattr(litellm, "cost_margin_config", margins)
    enable_callback(budget_total="10")
    monkeypatch.setattr(call_types, "get_api_format", lambda name: None)
    monkeypatch.setattr("payonce.litellm.patches.http.resolve_api_format", lambda path: None)
    connection = build_deployment("sdk", "openai/tts-1", provider)["litellm_params"]
    run_function(litellm, "aspeech", input="Hello", voice="alloy", **connection)
    (attempt,) = read_records(tmp_path, "attempt", at_least=1)
    assert (attempt["cost_usd"], attempt["cost_source"]) == (expected, "litellm")
    assert attempt["provider_cost_usd"] == "0.000075"


def test_unchecked_call_enables_checks_for_its_kind(
    enable_callback, provider, tmp_path, caplog, monkeypatch
):
    """Simulate a route that has no hook and does not use httpx."""
    from payonce.litellm import unadmitted
    from payonce.litellm.patches import calls, http
    from payonce.litellm.refusal import RefusalSignal

    async def skip_observer(request):
        return None

    monkeypatch.setattr(calls.PATCH, "is_enabled", False)
    monkeypatch.setattr(http, "_create_observer", skip_observer)
    monkeypatch.setattr(unadmitted, "_unchecked_kinds", {})
    enable_callback(budget_total="0")
    call(provider, mode="sync")
    (attempt,) = read_records(tmp_path, "attempt", at_least=1)
    assert (attempt["settlement_state"], attempt["input_tokens"]) == ("settled", 10)
    assert "(completion) reached its provider without a budget check" in caplog.text
    with pytest.raises(RefusalSignal, match="would exceed the total budget"):
        call(provider, mode="sync")
    assert provider.count() == 1


@pytest.mark.parametrize("kind", ["chat", "responses", "messages", "embeddings"])
@pytest.mark.parametrize("mock", ["Made up", {"made": "up"}, True])
def test_ignored_mock_does_not_bypass_the_budget(enable_callback, provider, kind, mock):
    enable_callback(budget_total="0")
    with contextlib.suppress(Exception):
        call(provider, kind, mock_response=mock)
    assert provider.count() == 0


def test_health_check_passes_on_an_exhausted_budget(server, provider):
    host = ProxyHost(server, provider)
    rule = {"per": "team", "name": "litellm-internal-health-check", "limit": 0}
    server.client.put("/api/config/budget", json=rule, headers=ADMIN).raise_for_status()
    health = server.client.get(
        "/health", params={"model": "chat"}, headers=build_auth_headers("sk-any")
    ).json()
    assert (health["healthy_count"], health["unhealthy_count"]) == (1, 0)
    (attempt,) = host.read_new_records("attempt", 1)
    assert attempt["settlement_state"] == "settled"


def test_admission_runs_after_later_hooks(enable_callback, provider, tmp_path):
    class PromptRewriteHook(CustomLogger):
        text = "One"

        async def async_pre_call_deployment_hook(self, kwargs, call_type):
            if self.text is None:
                raise ValueError("blocked")
            return {**kwargs, "messages": [{"role": "user", "content": self.text}]}

    enable_callback(budget_total="10")
    hook = PromptRewriteHook()
    litellm.callbacks.append(hook)
    for hook.text in ("One", "Two", "One"):
        call(provider)
    hook.text = None
    with pytest.raises(ValueError, match="blocked"):
        call(provider)
    assert provider.count() == len(read_records(tmp_path, "attempt")) == 2


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("settings", [{"cache_enabled": False}, {"mode": "observe"}])
def test_litellm_cache_is_used_while_payonce_is_not_caching(
    enable_callback, provider, tmp_path, mode, settings
):
    litellm_cache = litellm.cache = litellm.Cache()
    enable_callback(budget_total="10", **settings)
    call(provider, mode=mode)
    wait_until(lambda: litellm_cache.cache.cache_dict)
    call(provider, mode=mode)
    assert provider.count() == len(read_records(tmp_path, "attempt")) == 1


@pytest.mark.parametrize("kind", ["chat", "messages"])
def test_litellm_cache_is_unused_while_payonce_is_caching(enable_callback, provider, kind):
    litellm_cache = litellm.cache = litellm.Cache()
    enable_callback()
    for key in ("a", "b"):
        call(provider, kind, api_key=key)
    assert (provider.count(), litellm_cache.cache.cache_dict) == (2, {})


def run_with_change(change, provider, tmp_path):
    program = f"""
import litellm, litellm.utils
{change}
from payonce import Settings
from payonce.litellm import PayOnceCallback
from payonce.litellm.compat import list_disabled_patches
litellm.callbacks = [PayOnceCallback(Settings(dir={str(tmp_path)!r}, budget_total=0))]
print([disabled.patch for disabled in list_disabled_patches()])
try:
    litellm.completion("{GPT}", {MESSAGES}, api_base="{provider.url}/v1", api_key="k")
except Exception as error:
    print(error)
"""
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)


def test_startup_logs_the_lost_features_of_an_incompatible_patch(provider, tmp_path):
    process = run_with_change("litellm.Router = None", provider, tmp_path)
    assert "['router']" in process.stdout
    assert "would exceed the total budget" in process.stdout
    assert len(re.findall("patch `router` is off .* Lost: ", process.stderr)) == 1


def test_startup_fails_without_a_required_hook(provider, tmp_path):
    hook = "litellm.integrations.custom_logger.CustomLogger.async_pre_call_deployment_hook"
    process = run_with_change(f"del {hook}", provider, tmp_path)
    assert process.returncode == 1
    assert "it has no `async_pre_call_deployment_hook`" in process.stderr
