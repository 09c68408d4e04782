"""A fallback request has only the fields that its target supports."""

import pytest

from tests.asgi.proxies import create_fallback_app
from tests.asgi.sample_requests import build_request
from tests.support import build_chat_body

PRIMARY_TARGET = {
    "provider": "bedrock",
    "model": "us.anthropic.claude-sonnet-4-5",
    "account": "us-east-1",
}
THINKING = {"type": "thinking", "thinking": "Hm", "signature": "sealed"}
TOOL_USE = {"type": "tool_use", "id": "t", "name": "f", "input": {}}
HINT = {"cache_control": {"type": "ephemeral"}}


async def get_fallback_body(create_harness, target, body, path="/v1/chat/completions"):
    harness = create_harness(create_fallback_app(PRIMARY_TARGET, target))
    harness.provider.script(times=1, status=503)
    assert (await harness.post(body, path)).status_code == 200
    return harness.provider.calls[1].body


@pytest.mark.parametrize(
    ("target", "is_preserved"),
    [
        (
            {**PRIMARY_TARGET, "account": "eu-west-1", "model": "eu.anthropic.claude-sonnet-4-5"},
            True,
        ),
        ({"provider": "vertex_ai", "model": "claude-sonnet-4-5@20250929"}, True),
        ({"provider": "anthropic", "model": "claude-opus-4-8"}, True),
        ({"provider": "moonshot", "model": "kimi-k2"}, False),
        ({"provider": "vllm", "model": "qwen-claude-distill"}, False),
    ],
)
async def test_thinking_and_cache_control_are_forwarded_only_to_claude_models(
    create_harness, target, is_preserved
):
    message = {"role": "assistant", "content": [THINKING, TOOL_USE | HINT]}
    client_request = build_request(
        "anthropic_messages", messages=[message], fallback_credit_token="t"
    )
    sent = await get_fallback_body(create_harness, target, *client_request)
    assert sent["messages"][0]["content"] == (
        [THINKING, TOOL_USE | HINT] if is_preserved else [TOOL_USE]
    )
    assert "fallback_credit_token" not in sent


async def test_hints_and_signatures_are_removed_from_extra_body_and_tool_call_ids(create_harness):
    signed = "call_1__thought__c2VhbGVk"
    messages = [{"role": "assistant", "tool_calls": [{"id": signed}]}, {"tool_call_id": signed}]
    client_request = build_chat_body(
        messages=messages, extra_body={"prompt_cache_key": "k", "top_k": 3}
    )
    sent = await get_fallback_body(
        create_harness, {"provider": "openai", "model": "gpt-4o"}, client_request
    )
    assert sent["extra_body"] == {"top_k": 3}
    assert (
        sent["messages"][0]["tool_calls"][0]["id"]
        == sent["messages"][1]["tool_call_id"]
        == "call_1"
    )
