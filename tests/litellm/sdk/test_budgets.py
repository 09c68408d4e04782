"""Temporary refusals, settlement of failed calls, and observe mode."""

import asyncio
import json

import litellm
import pytest

from payonce import Refused
from tests.litellm.sdk.calls import CLAUDE, GPT, MESSAGES, build_deployment, call, run_function
from tests.litellm.sdk.test_attempts import create_router, read_settlement_states, send_call
from tests.redis_server import HOST, find_free_ports
from tests.support import read_records

pytestmark = pytest.mark.slow


def test_busy_budget_returns_429_without_a_cooldown(enable_callback, provider):
    enable_callback(budget_total="0.015", budget_wait="0.1s", cache_enabled=False)
    provider.script(times=1, hang=True)
    deployments = [build_deployment("fast", GPT, provider, api_key=key) for key in "ab"]
    router = litellm.Router(deployments, allowed_fails=0, num_retries=0)

    async def send_concurrently():
        first = asyncio.create_task(router.acompletion("fast", MESSAGES))
        await asyncio.to_thread(provider.wait_for, 1)
        refused = [router.acompletion("fast", MESSAGES) for _ in range(8)]
        errors = await asyncio.gather(*refused, return_exceptions=True)
        provider.release()
        await first
        await router.acompletion("fast", MESSAGES)
        return errors

    errors = asyncio.run(send_concurrently())
    assert {(e.status_code, e.code, e.retry_after > 0) for e in errors} == {
        (429, "budget_busy", True)
    }
    assert provider.count() == 2


def test_unavailable_store_returns_503_without_a_cooldown(enable_callback, provider):
    pytest.importorskip("redis")
    enable_callback(budget_total="10", redis_url=f"redis://{HOST}:{find_free_ports(1)[0]}")
    deployments = [build_deployment("primary", GPT, provider, api_key=key) for key in "ab"]
    router = litellm.Router(deployments, allowed_fails=0, num_retries=0)
    for _ in range(5):
        with pytest.raises(Refused) as raised:
            send_call(router)
        assert (raised.value.status_code, raised.value.code) == (503, "budget_unavailable")
    litellm.callbacks = []
    send_call(router)
    assert provider.count() == 1


@pytest.mark.parametrize("name", ["completion", "acompletion"])
def test_error_as_first_stream_event_is_released(enable_callback, provider, tmp_path, name):
    enable_callback(budget_total="5")
    provider.script("claude-sonnet-4-5", error_after=0)
    send_call(create_router(provider, CLAUDE, GPT), name, stream=True)
    assert read_settlement_states(tmp_path) == ["released", "settled"]


def test_abandoned_streams_do_not_exhaust_a_budget(enable_callback, provider, tmp_path):
    enable_callback(budget_total="5")
    provider.script(events=20, hang_after=6)
    connection = build_deployment("sdk", "anthropic/claude-opus-4-5", provider)["litellm_params"]

    async def abandon_streams():
        for _ in range(50):
            stream = await litellm.acompletion(
                messages=MESSAGES, max_tokens=64_000, stream=True, **connection
            )
            await anext(stream)
            await stream.aclose()

    asyncio.run(abandon_streams())
    assert read_settlement_states(tmp_path) == ["pending"] * 50


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_rejected_stream_options_are_omitted_on_retry(enable_callback, provider, tmp_path, mode):
    enable_callback(budget_total="10")
    provider.script(reject_fields=("stream_options",))
    for _ in range(2):
        assert call(provider, mode=mode, stream=True)
    assert ["stream_options" in call.body for call in provider.calls] == [True, False] * 2
    assert read_settlement_states(tmp_path) == ["released", "pending"] * 2


def test_background_job_is_reconciled_once(enable_callback, provider, tmp_path):
    enable_callback(budget_total="10")
    job = call(provider, "responses", background=True)
    connection = {"api_base": f"{provider.url}/v1", "api_key": "k"}
    for _ in range(3):
        run_function(litellm, "aget_responses", response_id=job["id"], **connection)
    assert [r["settlement_state"] for r in read_records(tmp_path, "reconciliation")] == ["settled"]


def test_deleted_response_is_not_served(enable_callback, provider):
    enable_callback()
    response = call(provider, "responses")
    connection = {"api_base": f"{provider.url}/v1", "api_key": "k"}
    run_function(litellm, "adelete_responses", response_id=response["id"], **connection)
    assert call(provider, "responses")["id"] != response["id"]


@pytest.mark.parametrize("kind", ["chat", "responses", "messages"])
@pytest.mark.parametrize("stream", [False, True])
def test_observe_mode_forwards_over_budget_requests_unchanged(
    enable_callback, provider, tmp_path, kind, stream
):
    litellm.callbacks = []
    call(provider, kind, stream=stream)
    enable_callback(mode="observe", budget_total="0", cache_skip_streaming=False)
    for _ in range(2):
        call(provider, kind, stream=stream)
    assert len({call.raw for call in provider.calls}) == 1
    assert provider.count() == 3
    assert [d["would_hit"] for d in read_records(tmp_path, "delivery")] == [False, True]
    assert [a["would_refuse"] for a in read_records(tmp_path, "attempt")] == ["budget_exceeded"] * 2


def test_claude_thinking_is_sent_to_another_bedrock_region(enable_callback, provider):
    enable_callback(budget_total="10")
    provider.script(times=1, status=503)
    model = "bedrock/converse/{}.anthropic.claude-sonnet-4-5-20250929-v1:0"
    deployments = [
        build_deployment("primary", model.format("us"), provider, aws_region_name="us-east-1"),
        build_deployment("backup", model.format("eu"), provider, aws_region_name="eu-west-1"),
    ]
    router = litellm.Router(deployments, fallbacks=[{"primary": ["backup"]}], num_retries=0)
    rules = [{"type": "text", "text": "Rules", "cache_control": {"type": "ephemeral"}}]
    thinking = [{"type": "thinking", "thinking": "Hm.", "signature": "sealed"}]
    tool_call = {"id": "t1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": rules},
        {"role": "user", "content": "One"},
        {
            "role": "assistant",
            "content": None,
            "thinking_blocks": thinking,
            "tool_calls": [tool_call],
        },
        {"role": "tool", "tool_call_id": "t1", "content": "Two"},
    ]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    budget = {"type": "enabled", "budget_tokens": 1024}
    send_call(
        router, messages=messages, tools=tools, thinking=budget, max_tokens=2000, temperature=1
    )
    primary, fallback = (call.body for call in provider.calls)
    assert fallback == primary
    assert "sealed" in json.dumps(fallback) and "cachePoint" in json.dumps(fallback)
