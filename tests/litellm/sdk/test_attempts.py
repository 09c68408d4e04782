import asyncio
import contextlib
import copy
import json

import httpx
import litellm
import openai
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from payonce import PayOnceMiddleware, Refused
from payonce.cache.disk_store import DiskCache
from payonce.testing import serve
from tests.litellm.sdk.calls import (
    CLAUDE,
    GPT,
    MESSAGES,
    build_deployment,
    call,
    list_call_variants,
    run_function,
)
from tests.redis_server import HOST, find_free_ports, wait_until
from tests.support import build_auth_headers, build_chat_body, read_records

pytestmark = pytest.mark.slow

SYNC_AND_ASYNC = pytest.mark.parametrize("name", ["completion", "acompletion"])


def create_router(provider, primary=GPT, fallback=CLAUDE, primary_params=(), **options):
    models = [
        build_deployment("primary", primary, provider, **dict(primary_params)),
        build_deployment("backup", fallback, provider),
    ]
    return litellm.Router(
        models, fallbacks=[{"primary": ["backup"]}], **{"num_retries": 0, **options}
    )


def send_call(router, name="acompletion", **extra):
    return run_function(
        router, name, **{"model": "primary", "messages": MESSAGES, "temperature": 0, **extra}
    )


def read_settlement_states(directory):
    attempts = sorted(
        read_records(directory, "attempt"), key=lambda a: (a["time"], a["route_attempt"])
    )
    return [attempt["settlement_state"] for attempt in attempts]


@SYNC_AND_ASYNC
@pytest.mark.parametrize("stream", [False, True])
def test_timeout_stays_pending_after_its_fallback_settles(
    enable_callback, provider, tmp_path, name, stream
):
    enable_callback(budget_total="10", cache_skip_streaming=False)
    provider.script("gpt-4o-mini", hang=True)
    router = create_router(provider, primary_params={"timeout": 1, "stream_timeout": 1})
    send_call(router, name, stream=stream, prompt_cache_key="mine")
    first, second = read_records(tmp_path, "attempt")
    assert (first["error_class"], first["usage_state"]) == ("timeout", "unavailable")
    assert (first["input_tokens"], first["cost_usd"], first["settlement_state"]) == (
        None,
        None,
        "pending",
    )
    assert (second["route_attempt"], second["fallback_reason"]) == (2, "timeout")
    assert (second["provider"], second["settlement_state"]) == ("anthropic", "settled")
    assert first["request_fingerprint"] == second["request_fingerprint"]
    assert ["prompt_cache_key" in call.body for call in provider.calls] == [True, False]
    (request_record,) = read_records(tmp_path, "delivery")
    assert (request_record["accepted"], request_record["reason"]) == (True, "fallback")


def test_primary_is_used_after_it_recovers(enable_callback, provider):
    enable_callback()
    provider.script("gpt-4o-mini", times=1, status=503)
    router = create_router(provider)
    models = [send_call(router)["model"] for _ in range(3)]
    assert models == ["claude-sonnet-4-5", "gpt-4o-mini", "gpt-4o-mini"]
    assert provider.count() == 3


@SYNC_AND_ASYNC
def test_refused_fallback_raises_its_refusal(enable_callback, provider, tmp_path, name):
    enable_callback(budget_total="0")
    provider.script("local", status=500)
    free = {"input_cost_per_token": 0, "output_cost_per_token": 0}
    router = create_router(provider, "openai/local", primary_params=free, allowed_fails=0)
    with pytest.raises(Refused) as raised:
        send_call(router, name)
    assert (raised.value.status_code, raised.value.code) == (422, "budget_exceeded")
    assert [call.model for call in provider.calls] == ["local"]
    assert read_settlement_states(tmp_path) == ["released", "refused"]
    assert [d["outcome"] for d in read_records(tmp_path, "delivery")] == ["refused"]


def test_refusal_falls_back_without_a_cooldown(enable_callback, provider, tmp_path):
    enable_callback(budget_per_request="0.02")
    router = create_router(provider, CLAUDE, GPT, allowed_fails=0, num_retries=2)
    assert send_call(router)["model"] == "gpt-4o-mini"
    assert send_call(router, max_tokens=10)["model"] == "claude-sonnet-4-5"
    assert read_settlement_states(tmp_path) == ["refused", "settled", "settled"]


def test_refusal_is_recorded_with_status_422(enable_callback, provider, tmp_path):
    enable_callback(budget_total="0")
    with pytest.raises(Refused):
        call(provider)
    assert [d["status"] for d in read_records(tmp_path, "delivery")] == [422]


def test_unpriced_model_is_named_in_the_refusal(enable_callback, provider):
    enable_callback(budget_total="10")
    provider.script("gpt-4o-mini", status=503)
    with pytest.raises(Refused, match="'unheard-of' has no price"):
        send_call(create_router(provider, fallback="openai/unheard-of"))
    assert provider.count() == 1


def test_deployment_price_is_used(enable_callback, provider, tmp_path):
    enable_callback(budget_total="10")
    price = {"input_cost_per_token": 1e-6, "output_cost_per_token": 2e-6}
    send_call(create_router(provider, "openai/private", primary_params=price), max_tokens=50)
    (attempt,) = read_records(tmp_path, "attempt")
    assert attempt["cost_usd"] == "0.00002"


@SYNC_AND_ASYNC
def test_each_router_retry_is_an_attempt_of_one_request(enable_callback, provider, tmp_path, name):
    enable_callback(budget_total="10")
    provider.script(times=1, status=503)
    provider.script(times=1, status=504)
    models = [build_deployment("primary", GPT, provider, api_key=key) for key in "ab"]
    send_call(litellm.Router(models, num_retries=2, disable_cooldowns=True), name)
    assert read_settlement_states(tmp_path) == ["released", "pending", "settled"]
    assert len({record.get("request_id") for record in read_records(tmp_path)} - {None}) == 1


@pytest.mark.parametrize(("kind", "mode"), list_call_variants(["chat", "embeddings"]))
def test_retries_inside_the_provider_sdk_are_attempts(
    enable_callback, provider, tmp_path, kind, mode
):
    enable_callback(budget_total="10")
    provider.script(times=1, status=504)
    call(provider, kind, mode)
    assert provider.count() == 2
    assert read_settlement_states(tmp_path) == ["pending", "settled"]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_provider_sdk_retry_is_checked_against_the_budget(
    enable_callback, provider, tmp_path, mode
):
    enable_callback(budget_per_request="0.01")
    provider.script(status=504)
    with pytest.raises(Refused, match="request budget"):
        call(provider, mode=mode)
    assert provider.count() == 1
    assert read_settlement_states(tmp_path) == ["pending", "refused"]


def test_custom_client_retries_are_attempts(enable_callback, provider, tmp_path):
    enable_callback()
    provider.script(times=1, status=504)
    call(provider, mode="sync", client=openai.OpenAI(base_url=f"{provider.url}/v1", api_key="k"))
    assert read_settlement_states(tmp_path) == ["pending", "settled"]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_sdk_fallbacks_are_attempts(enable_callback, provider, tmp_path, mode):
    enable_callback(budget_total="10")
    provider.script("gpt-4o-mini", status=400)
    call(provider, mode=mode, fallbacks=["openai/gpt-4o"])
    attempts = read_records(tmp_path, "attempt")
    assert [attempt["model_id"] for attempt in attempts] == ["gpt-4o-mini", "gpt-4o"]
    assert len(read_records(tmp_path, "delivery")) == 1
    assert read_records(tmp_path, "entry") == []


@pytest.mark.parametrize(("kind", "mode"), list_call_variants(["chat", "chat_to_anthropic"]))
def test_refused_connection_releases_its_reservation(
    enable_callback, provider, tmp_path, kind, mode
):
    enable_callback(budget_total="10")
    with pytest.raises(openai.APIError):
        call(provider, kind, mode, api_base=f"http://{HOST}:{find_free_ports(1)[0]}", max_retries=0)
    assert read_settlement_states(tmp_path) == ["released"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("kind", "mode"), list_call_variants(["chat", "responses", "chat_to_gemini"])
)
def test_unreported_usage_is_unknown(enable_callback, provider, tmp_path, kind, mode, stream):
    enable_callback(budget_total="10")
    provider.script(usage=False)
    try:
        call(provider, kind, mode, stream=stream)
    except openai.APIError:
        assert kind == "chat_to_gemini", "only Gemini responses without usage make LiteLLM raise"
    (attempt,) = read_records(tmp_path, "attempt")
    assert (attempt["input_tokens"], attempt["settlement_state"]) == (None, "pending")


def test_token_counts_come_from_the_provider(enable_callback, provider, tmp_path):
    enable_callback(cache_enabled=False)
    provider.script(times=1, raw_usage={"input_tokens": 0, "output_tokens": 0})
    provider.script(input_tokens=130_213, cache_read_tokens=128_955, cache_write_tokens=1_253)
    call(provider, "chat_to_anthropic")
    call(provider, "chat_to_anthropic")
    zero, cached = read_records(tmp_path, "attempt")
    assert (zero["input_tokens"], zero["cache_read_tokens"], zero["cost_usd"]) == (0, None, "0")
    assert (cached["input_tokens"], cached["raw_usage"]["input_tokens"]) == (130_213, 5)
    assert cached["cache_outcome"] == "read_write"


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_stream_usage_requested_for_a_budget_is_hidden(enable_callback, provider, tmp_path, mode):
    enable_callback(stream_usage=False)
    baseline_chunks = call(provider, mode=mode, stream=True)
    enable_callback(budget_total="10")
    chunks = call(provider, mode=mode, stream=True)
    assert ["stream_options" in call.body for call in provider.calls] == [False, True]
    assert [chunk.get("usage") for chunk in chunks] == [None] * len(baseline_chunks)
    assert read_settlement_states(tmp_path) == ["pending", "settled"]


@pytest.mark.parametrize(
    ("counted", "source"), [(True, "host_confirmed"), (False, "host_estimate")]
)
def test_unknown_format_usage_is_verified_against_the_response(
    enable_callback, tmp_path, monkeypatch, counted, source
):
    # Simulate an unknown API format with Ollama's.
    monkeypatch.setattr("payonce.litellm.patches.http.resolve_api_format", lambda path: None)

    async def serve_ollama(request):
        counts = {"prompt_eval_count": 31, "eval_count": 17} if counted else {}
        message = {"role": "assistant", "content": "Hi there"}
        return JSONResponse({"model": "llama3", "message": message, "done": True, **counts})

    enable_callback()
    with serve(Starlette(routes=[Route("/api/chat", serve_ollama, methods=["POST"])])) as url:
        litellm.completion("ollama_chat/llama3", MESSAGES, api_base=url)
    (attempt,) = read_records(tmp_path, "attempt")
    assert (attempt["usage_source"], attempt["input_tokens"]) == (source, 31 if counted else None)
    assert attempt["settlement_state"] == ("settled" if counted else "pending")


@SYNC_AND_ASYNC
@pytest.mark.parametrize("events", [0, 1, 3])
def test_interrupted_stream_stays_pending(enable_callback, provider, tmp_path, name, events):
    enable_callback(budget_total="10", cache_skip_streaming=False)
    provider.script("gpt-4o-mini", events=5, cut_after=events)
    try:
        send_call(create_router(provider), name, stream=True)
    except openai.APIError:
        assert events == 3, "a stream that breaks before its first content falls back"
    assert read_settlement_states(tmp_path) == ["pending", "settled"][: provider.count()]
    assert read_records(tmp_path, "entry") == []
    assert len(read_records(tmp_path, "delivery")) == 1


def test_cancelled_call_stays_pending(enable_callback, provider, tmp_path):
    enable_callback(budget_total="10")
    provider.script(hang=True)

    async def cancel_call():
        task = asyncio.create_task(create_router(provider).acompletion("primary", MESSAGES))
        await asyncio.to_thread(provider.wait_for, 1)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel_call())
    assert read_settlement_states(tmp_path) == ["pending"]
    assert [d["accepted"] for d in read_records(tmp_path, "delivery")] == [False]


@SYNC_AND_ASYNC
def test_fallback_omits_cache_hints_and_signed_reasoning(enable_callback, provider, name):
    enable_callback()
    provider.script("claude-sonnet-4-5", status=529)
    thinking = [{"type": "thinking", "thinking": "Hm.", "signature": "sealed"}]
    hinted = [{"type": "text", "text": "Rules", "cache_control": {"type": "ephemeral"}}]
    messages = [
        {"role": "system", "content": hinted},
        {"role": "user", "content": "One"},
        {"role": "assistant", "content": "Two", "thinking_blocks": thinking},
        {"role": "user", "content": "Three"},
    ]
    schema = {"type": "object", "properties": {"cache_control": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    before = copy.deepcopy(messages)
    send_call(create_router(provider, CLAUDE, GPT), name, messages=messages, tools=tools)
    primary, fallback = (call.body for call in provider.calls)
    assert "ephemeral" in json.dumps(primary)
    assert "ephemeral" not in json.dumps(fallback) and "sealed" not in json.dumps(fallback)
    assert [m["content"] for m in fallback["messages"][1:]] == ["One", "Two", "Three"]
    assert fallback["tools"][0]["function"]["parameters"] == schema
    assert messages == before


@pytest.mark.parametrize("has_transcript", [False, True])
def test_previous_response_id_falls_back_only_with_a_transcript(
    enable_callback, provider, has_transcript
):
    history = [{"role": "user", "content": "Earlier"}, {"role": "user", "content": "Now"}]
    enable_callback(transcript=lambda body, tenant: history if has_transcript else None)
    provider.script("gpt-4o-mini", status=503)
    router = create_router(provider, fallback="openai/gpt-4o")
    request = {"model": "primary", "input": "Now", "previous_response_id": "resp_1"}
    if has_transcript:
        run_function(router, "aresponses", **request)
        assert provider.calls[1].body["input"] == history
        assert "previous_response_id" not in provider.calls[1].body
    else:
        with pytest.raises(Refused) as raised:
            run_function(router, "aresponses", **request)
        assert (raised.value.code, provider.count()) == ("state_not_portable", 1)


@pytest.mark.parametrize(
    "mock",
    [
        {"mock_response": "Made up"},
        {"mock_tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
    ],
)
def test_mocked_call_records_no_attempt(enable_callback, provider, tmp_path, mock):
    enable_callback(budget_total="0")
    call(provider, **mock)
    assert (provider.count(), read_records(tmp_path, "attempt")) == (0, [])


def test_middleware_with_callback_records_each_attempt_once(enable_callback, provider, tmp_path):
    settings = enable_callback(auth="trusted", budget_total="0.05").runtime_provider.settings
    router = create_router(provider)

    async def complete(request):
        return JSONResponse((await router.acompletion(**await request.json())).model_dump())

    app = Starlette(routes=[Route("/v1/chat/completions", complete, methods=["POST"])])
    with serve(PayOnceMiddleware(app, settings=settings)) as url:
        path, headers = f"{url}/v1/chat/completions", build_auth_headers("a")
        for _ in range(10):
            assert httpx.post(
                path, json=build_chat_body(model="primary"), headers=headers
            ).is_success
        assert (len(read_records(tmp_path, "delivery")), read_settlement_states(tmp_path)) == (
            10,
            ["settled"],
        )
        provider.script(status=503)
        refused = httpx.post(path, json=build_chat_body("New", model="primary"), headers=headers)
    assert (refused.status_code, refused.json()["error"]["code"]) == (422, "budget_exceeded")
    assert read_settlement_states(tmp_path) == ["settled", "released", "refused"]
    assert {a["attempt_scope"] for a in read_records(tmp_path, "attempt")} == {"upstream_call"}


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("chat", {"fallbacks": []}),
        ("messages", {"fallbacks": [GPT]}),
        ("messages", {"model_list": [{}]}),
        ("responses", {"model_list": [{}], "messages": []}),
    ],
)
def test_ignored_fallbacks_do_not_skip_the_budget(enable_callback, provider, kind, extra):
    enable_callback(budget_total="0")
    with pytest.raises(Refused):
        call(provider, kind, **extra)
    assert provider.count() == 0


def test_model_alias_resolves_to_its_model(enable_callback, provider, tmp_path, monkeypatch):
    enable_callback(budget_total="10")
    call(provider)
    monkeypatch.setattr(litellm, "model_alias_map", {GPT: "openai/gpt-4o"})
    call(provider)
    priced = [attempt["model_id"] for attempt in read_records(tmp_path, "attempt")]
    assert priced == [call.model for call in provider.calls] == ["gpt-4o-mini", "gpt-4o"]


@pytest.mark.parametrize("kind", ["chat", "responses"])
def test_call_with_two_models_has_no_price(enable_callback, provider, kind):
    enable_callback(budget_total="10")
    with pytest.raises(Refused, match="'gpt-4o or gpt-4o-mini' has no price"):
        call(provider, kind, model="openai/gpt-4o", extra_body={"model": "gpt-4o-mini"})


def test_output_limit_in_extra_body_is_sent_at_top_level(enable_callback, provider, tmp_path):
    enable_callback(budget_total="10")
    call(provider, "messages", max_tokens=5000, extra_body={"max_tokens": 1})
    (attempt,) = read_records(tmp_path, "attempt")
    assert provider.calls[0].body["max_tokens"] == attempt["output_budget"]


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("failures", [2, 3])
def test_sdk_retries_produce_one_request_record(
    enable_callback, provider, tmp_path, mode, failures
):
    enable_callback()
    provider.script(times=failures, status=503)
    with contextlib.suppress(openai.APIError):
        call(provider, "chat_to_anthropic", mode, num_retries=2)
    assert len(read_settlement_states(tmp_path)) == provider.count() == 3
    assert [d["accepted"] for d in read_records(tmp_path, "delivery")] == [failures == 2]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_missing_credential_releases_its_reservation(
    enable_callback, provider, tmp_path, monkeypatch, mode
):
    enable_callback(budget_total="10")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with pytest.raises(openai.APIError):
        call(provider, mode=mode, api_key=None)
    assert (provider.count(), read_settlement_states(tmp_path)) == (0, ["released"])


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(("last", "expected"), [("c", ("settled", 21)), ("bad", ("pending", None))])
def test_embedding_sent_in_parts_is_one_attempt(
    enable_callback, provider, tmp_path, mode, last, expected
):
    async def serve_titan(request):
        if (await request.json())["inputText"] == "bad":
            return JSONResponse({"message": "Slow down"}, 429)
        return JSONResponse({"embedding": [0.5], "inputTextTokenCount": 7})

    enable_callback(budget_total="10")
    model = {"model": "bedrock/amazon.titan-embed-text-v2:0", "aws_region_name": "us-east-1"}
    app = Starlette(routes=[Route("/{path:path}", serve_titan, methods=["POST"])])
    with serve(app) as url, contextlib.suppress(litellm.RateLimitError):
        call(provider, "embeddings", mode, **model, api_base=url, input=["a", "b", last])
    (attempt,) = read_records(tmp_path, "attempt")
    assert (attempt["settlement_state"], attempt["input_tokens"]) == expected


def test_callback_in_success_callback_logs_an_error(enable_callback, provider, caplog):
    litellm.success_callback, litellm.callbacks = [enable_callback()], []
    call(provider, mode="sync")
    wait_until(lambda: "not in `litellm.callbacks`" in caplog.text)


def test_cancellation_during_storage_closes_the_request(
    enable_callback, provider, tmp_path, monkeypatch
):
    enable_callback(budget_total="10")
    put = DiskCache.put

    async def cancel_then_put(*args, **kwargs):
        asyncio.current_task().cancel()
        return await put(*args, **kwargs)

    monkeypatch.setattr(DiskCache, "put", cancel_then_put)
    params = build_deployment("own", GPT, provider)["litellm_params"]
    # The traceback keeps the call's objects alive, so `__del__` cannot close the request.
    with pytest.raises(asyncio.CancelledError) as _error_info:
        asyncio.run(litellm.acompletion(**params, messages=MESSAGES, temperature=0))
    assert read_settlement_states(tmp_path) == ["settled"]
    assert len(read_records(tmp_path, "delivery")) == len(read_records(tmp_path, "entry")) == 1


@pytest.mark.parametrize("name", ["completion", "acompletion"])
def test_caching_false_bypasses_the_cache_through_a_router(enable_callback, provider, name):
    enable_callback()
    router = create_router(provider)
    send_call(router, name)
    send_call(router, name)
    assert provider.count() == 1
    send_call(router, name, caching=False)
    assert provider.count() == 2
    assert provider.calls[1].body == provider.calls[0].body
