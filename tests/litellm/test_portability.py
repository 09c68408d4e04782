"""A tool turn's thinking blocks are preserved if the fallback model accepts them."""

import json

import litellm
import pytest

from tests.litellm.sdk.calls import CLAUDE, build_deployment, run_function

pytestmark = pytest.mark.slow

SONNET = "anthropic.claude-sonnet-4-5-20250929-v1:0"
PROFILE = "bedrock/converse/arn:aws:bedrock:{}:111122223333:application-inference-profile/abc123"
SIGNATURE = "c2VhbGVk"
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": SIGNATURE}
RULES = [{"type": "text", "text": "Rules", "cache_control": {"type": "ephemeral"}}]
SCHEMA = {"type": "object", "properties": {}}
CALL = {"id": "t1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
AS_CHAT = {
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "messages": [
        {"role": "system", "content": RULES},
        {"role": "user", "content": "One"},
        {"role": "assistant", "thinking_blocks": [THINKING], "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "t1", "content": "Two"},
    ],
}
USE = {"type": "tool_use", "id": "t1", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "t1", "content": "Two"}
AS_MESSAGES = {
    "system": RULES,
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "messages": [
        {"role": "user", "content": "One"},
        {"role": "assistant", "content": [THINKING, USE]},
        {"role": "user", "content": [RESULT]},
    ],
}
ROUTES = {
    "regions": (f"bedrock/converse/us.{SONNET}", f"bedrock/converse/eu.{SONNET}"),
    "invoke": (f"bedrock/invoke/us.{SONNET}", f"bedrock/invoke/eu.{SONNET}"),
    "to a cloud": (CLAUDE, f"bedrock/converse/eu.{SONNET}"),
    "from a cloud": (f"bedrock/converse/us.{SONNET}", CLAUDE),
    "accounts": (CLAUDE, CLAUDE),
    "profiles": (PROFILE.format("us-east-1"), PROFILE.format("eu-west-1")),
    "to a profile": (CLAUDE, PROFILE.format("eu-west-1")),
}


def run_fallback(provider, models, function, **request):
    """Return the request body that the fallback received."""
    provider.reset()
    provider.script(status=503, times=1)
    names, regions = ("primary", "backup"), ("us-east-1", "eu-west-1")
    deployments = [
        build_deployment(
            name, model, provider, **{"aws_region_name": region} if "bedrock" in model else {}
        )
        for name, model, region in zip(names, models, regions, strict=True)
    ]
    router = litellm.Router(deployments, fallbacks=[{"primary": ["backup"]}], num_retries=0)
    run_function(router, function, model="primary", max_tokens=2000, **request)
    assert provider.count() == 2
    return provider.calls[1].body


@pytest.mark.parametrize(
    ("function", "body"),
    [("completion", AS_CHAT), ("acompletion", AS_CHAT), ("aanthropic_messages", AS_MESSAGES)],
    ids=["sync", "async", "messages"],
)
@pytest.mark.parametrize("route", ROUTES)
def test_fallback_to_claude_receives_an_unchanged_body(
    enable_callback, provider, route, function, body
):
    expected_body = run_fallback(provider, ROUTES[route], function, **body)
    assert SIGNATURE in json.dumps(expected_body)
    enable_callback()
    assert run_fallback(provider, ROUTES[route], function, **body) == expected_body


def test_fallback_to_gemini_receives_the_thought_signature(enable_callback, provider):
    enable_callback()
    signed = f"t1__thought__{SIGNATURE}"
    messages = [
        {"role": "user", "content": "One"},
        {"role": "assistant", "tool_calls": [CALL | {"id": signed}]},
        {"role": "tool", "tool_call_id": signed, "content": "Two"},
    ]
    models = ("gemini/gemini-3-pro-preview", "gemini/gemini-3-flash-preview")
    assert SIGNATURE in json.dumps(run_fallback(provider, models, "acompletion", messages=messages))
