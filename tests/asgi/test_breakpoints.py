"""The breakpoints that an `explicit` policy adds, against the mock provider's prompt cache."""

from decimal import Decimal

import pytest

from tests.agent_workload import (
    EXPLICIT_POLICY,
    INSTRUCTIONS,
    MESSAGES,
    MODEL,
    PROMPT_CACHE,
    build_agent_body,
    build_tool_turn,
    count_breakpoints,
)
from tests.asgi.harness import CHAT
from tests.reports.advice.support import get_advice_items, get_total_cost

MARKER = {"type": "ephemeral"}


@pytest.fixture
def harness(create_harness):
    return create_harness(policy=EXPLICIT_POLICY, cache_enabled=False)


async def send_bodies(harness, bodies, path=MESSAGES, *, delay=0, **behaviour):
    harness.provider.script(**behaviour or PROMPT_CACHE)
    for body in bodies:
        harness.clock.advance(delay)
        assert (await harness.post(body, path)).status_code == 200
    return harness.read_records("attempt")


def list_hinted_calls(harness):
    return [index for index, call in enumerate(harness.provider.calls) if count_breakpoints(call)]


def get_read_share(attempt):
    return attempt["cache_read_tokens"] / attempt["input_tokens"]


async def test_a_breakpoint_covers_the_tool_turns(harness):
    first, second = await send_bodies(harness, map(build_agent_body, (54, 55)))
    assert len(harness.provider.calls[0].raw) > 176_000
    assert first["cache_write_tokens"] > 0.95 * first["input_tokens"]
    assert second["cache_read_tokens"] == first["cache_write_tokens"]


async def test_a_turn_longer_than_the_lookback_reads_the_previous_turn(harness):
    before, after = build_agent_body(3), build_agent_body(3)
    after["messages"] += build_tool_turn("parallel", *map(str, range(30)))
    first, second = await send_bodies(harness, [before, after])
    assert second["cache_read_tokens"] == first["cache_write_tokens"]


async def test_hints_stop_for_a_timestamp_in_the_system_prompt(harness):
    bodies = [build_agent_body(n, system=f"It is 12:{n:02}. {INSTRUCTIONS}") for n in range(20)]
    attempts = await send_bodies(harness, bodies)
    assert list_hinted_calls(harness) == [0, 1]
    uncached_cost = sum(each["input_tokens"] * 3 + 5 * 15 for each in attempts) / Decimal(10**6)
    assert get_total_cost(harness) < uncached_cost * Decimal("1.02")
    changes = [item["change"] for item in get_advice_items(harness)]
    assert changes[1].startswith("`system[0]` changed on 100.0% of turns, which cost $")


async def test_hints_resume_when_the_prefix_is_stable_again(harness):
    bodies = [build_agent_body(n, system=f"{min(n, 5)} {INSTRUCTIONS}") for n in range(9)]
    attempts = await send_bodies(harness, bodies)
    assert list_hinted_calls(harness) == [0, 1, 6, 7, 8]
    assert get_read_share(attempts[-1]) > 0.85


async def test_the_blocks_before_a_changing_one_are_still_read(harness):
    systems = [
        [{"type": "text", "text": text} for text in (INSTRUCTIONS, str(n))] for n in range(6)
    ]
    attempts = await send_bodies(harness, [build_agent_body(2, system=each) for each in systems])
    tokens = [(each["cache_read_tokens"], each["cache_write_tokens"]) for each in attempts]
    assert tokens[2:] == [(len(INSTRUCTIONS) // 4, 0)] * 4


async def test_single_turn_requests_stop_writing_their_messages(harness):
    bodies = [build_agent_body(0, task=f"Document {n}. " * 500) for n in range(6)]
    attempts = await send_bodies(harness, bodies)
    assert [each["cache_outcome"] for each in attempts[2:]] == ["read"] * 4


async def test_an_agent_that_clears_old_results_writes_only_its_stable_messages(harness):
    bodies = [build_agent_body(n) for n in range(1, 14)]
    for body in bodies:
        for message in body["messages"][2:-6:2]:
            message["content"][0]["content"] = "[cleared]"
    attempts = await send_bodies(harness, bodies)
    assert all(0 < each["cache_write_tokens"] < 100 for each in attempts[-4:])


async def test_hints_stop_for_calls_that_are_further_apart_than_the_ttl(harness):
    await send_bodies(harness, map(build_agent_body, range(6)), delay=301)
    assert list_hinted_calls(harness) == [0, 1]


async def test_hints_pause_while_the_provider_only_writes(harness):
    bodies = [build_agent_body(0, system=INSTRUCTIONS[:2000], task=str(n)) for n in range(103)]
    await send_bodies(harness, bodies, cache_read_tokens=0, cache_write_tokens=500)
    assert list_hinted_calls(harness) == [0, 1, 2, 3, 101, 102]


async def test_a_slow_tenant_keeps_reading_instructions_that_another_keeps_cached(harness):
    harness.provider.script(**PROMPT_CACHE)
    for n in range(12):
        harness.clock.advance(200)
        await harness.post(build_agent_body(0, task=str(n)), MESSAGES, key=f"sk-{n % 2}")
    assert all(harness.read_column("attempt", "cache_read_tokens")[1:])


@pytest.mark.parametrize(
    "block",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "sealed"},
        {"type": "text", "text": ""},
        {"type": "unknown"},
    ],
)
async def test_a_block_that_rejects_a_breakpoint_gets_none(harness, block):
    body = build_agent_body(1)
    body["messages"].append({"role": "assistant", "content": [block]})
    await send_bodies(harness, [body])
    *_, result, last = harness.provider.calls[0].body["messages"]
    assert (result["content"][-1]["cache_control"], last["content"]) == (MARKER, [block])


@pytest.mark.parametrize(
    "fields",
    [
        {"cache_control": MARKER},
        {"system": [{"type": "text", "text": INSTRUCTIONS, "cache_control": MARKER}]},
        {"cache_control_injection_points": [{"location": "message", "index": -1}]},
    ],
)
async def test_a_request_with_its_own_hint_is_unchanged(harness, fields):
    body = build_agent_body(2, **fields)
    await send_bodies(harness, [body])
    assert harness.provider.calls[0].body == body


async def test_min_prefix_tokens_applies_to_each_breakpoint(create_harness):
    rule = {"mode": "explicit", "min_prefix_tokens": 6000}
    harness = create_harness(policy={"prompt_cache": [rule]})
    await send_bodies(harness, [build_agent_body(5)])
    [call] = harness.provider.calls
    assert (call.body["system"], count_breakpoints(call)) == (INSTRUCTIONS, 1)


async def test_a_chat_tool_message_has_its_breakpoint_outside_its_content(harness):
    messages = [
        {"role": "user", "content": INSTRUCTIONS},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function"}]},
        {"role": "tool", "tool_call_id": "1", "content": "Done"},
    ]
    await send_bodies(harness, [{"model": MODEL, "messages": messages}], CHAT)
    expected = [*messages[:2], messages[2] | {"cache_control": MARKER}]
    assert harness.provider.calls[0].body["messages"] == expected


@pytest.mark.parametrize(
    ("model", "block", "expected"),
    [
        ("anthropic.claude-sonnet-4-5-20250929-v1:0", {"toolResult": {"toolUseId": "1"}}, 2),
        ("anthropic.claude-sonnet-4-5-20250929-v1:0", {"document": {"format": "md"}}, 1),
        ("amazon.nova-pro-v1:0", {"toolResult": {"toolUseId": "1"}}, 1),
        ("amazon.nova-pro-v1:0", {"text": "Hi"}, 2),
    ],
)
async def test_a_cache_point_follows_only_blocks_that_accept_one(harness, model, block, expected):
    body = {
        "toolConfig": {"tools": [{"toolSpec": {"name": "read"}}]},
        "system": [{"text": INSTRUCTIONS}],
        "messages": [{"role": "user", "content": [block]}],
    }
    await send_bodies(harness, [body], f"/model/{model}/converse")
    [call] = harness.provider.calls
    assert (count_breakpoints(call), call.body["toolConfig"]) == (expected, body["toolConfig"])


async def test_a_completions_prompt_stays_a_string(harness):
    body = {"model": MODEL, "prompt": INSTRUCTIONS, "max_tokens": 50}
    await harness.post(body, "/v1/completions")
    assert harness.provider.calls[0].body == body


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"authorization": "AWS4-HMAC-SHA256 Credential=AKID/20310314, Signature=ab"}, []),
        ({"content-digest": "sha-256=:abc:"}, []),
        ({"x-vercel-proxy-signature": "Bearer ab"}, [0]),
    ],
)
async def test_a_signed_body_gets_no_hint(harness, headers, expected):
    await harness.post(build_agent_body(3), MESSAGES, headers=headers)
    assert (harness.provider.count(), list_hinted_calls(harness)) == (1, expected)
