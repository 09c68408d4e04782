"""Finish reasons and tool types that only some providers use."""

import json

import pytest

from tests.asgi.harness import create_static_app
from tests.support import build_chat_body


@pytest.mark.parametrize(
    ("finish_reason", "expected"),
    [("eos", "hit"), ("eos_token", "hit"), ("STOP", "hit"), ("abort", "miss"), ("length", "miss")],
)
async def test_only_a_natural_stop_is_stored(create_harness, finish_reason, expected):
    choice = {"index": 0, "message": {"content": "Hi"}, "finish_reason": finish_reason}
    harness = create_harness(create_static_app(json.dumps({"choices": [choice]}).encode()))
    assert await harness.post_twice() == ["miss", expected]


@pytest.mark.parametrize("tool_type", ["wait_20261101", "browser_toolset_20260801"])
async def test_anthropic_client_tool_is_cached_with_no_server_tool_estimate(harness, tool_type):
    for tool in ({"type": tool_type}, {"type": "bash_20250124"}):
        body = build_chat_body(model="metered", max_tokens=10, tools=[tool])
        assert await harness.post_twice(body, "/v1/messages") == ["miss", "hit"]
    estimate, baseline = harness.read_column("attempt", "input_budget")
    assert estimate == pytest.approx(baseline, abs=20)
