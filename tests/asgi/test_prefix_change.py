"""The `prefix_change` of an attempt, and its cost."""

from decimal import Decimal

import pytest

from tests.agent_workload import INSTRUCTIONS, MESSAGES, MODEL, PROMPT_CACHE, build_agent_body
from tests.asgi.harness import CHAT, get_fields

SESSION = {"x-payonce-session": "run"}
MARKER = {"cache_control": {"type": "ephemeral"}}
TOOLS = [{"name": name, "input_schema": {"maximum": 1 << 70}} for name in "abcd"]


@pytest.fixture
def harness(create_harness):
    return create_harness(cache_enabled=False)


async def send_bodies(harness, *bodies, path=MESSAGES, **options):
    """Return the last attempt record."""
    for body in bodies:
        assert (await harness.post(body, path, **options)).status_code == 200
    return harness.read_records("attempt")[-1]


def build_system(*texts, **last_fields):
    blocks = [{"type": "text", "text": text} for text in texts]
    return [*blocks[:-1], blocks[-1] | last_fields]


def build_text_messages(count, content_field="content", wrap=str):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], content_field: wrap(f"Message {n}")} for n in range(count)]


@pytest.mark.parametrize("headers", [SESSION, {}])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, None),
        ({"model": "claude-haiku-4-5"}, "model"),
        ({"tools": [*TOOLS[:3], {"name": "e"}]}, "tools[3]"),
        ({"tools": TOOLS[:2]}, "tools[2]"),
        ({"tools": [*TOOLS, {"name": "e"}]}, "tools[4]"),
        ({"system": build_system(INSTRUCTIONS, "12:01")}, "system[1]"),
        ({"task": "Another task."}, "messages[0]"),
    ],
)
async def test_the_first_part_that_differs_is_recorded(harness, headers, fields, expected):
    first = await send_bodies(harness, build_agent_body(2, tools=TOOLS), headers=headers)
    body = build_agent_body(3, **{"tools": TOOLS} | fields)
    second = await send_bodies(harness, body, headers=headers)
    names = ("previous_attempt_id", "prefix_change")
    assert get_fields(first, *names) == (None, None)
    assert get_fields(second, *names) == (first["attempt_id"], expected)


@pytest.mark.parametrize(
    ("path", "build_body", "expected"),
    [
        (
            CHAT,
            lambda text, count: {
                "model": "gpt-4o-mini",
                "messages": [{"role": "system", "content": text}, *build_text_messages(count)],
            },
            "messages[0]",
        ),
        (
            "/v1/responses",
            lambda text, count: {
                "model": "gpt-4o-mini",
                "instructions": text,
                "input": build_text_messages(count),
            },
            "instructions[0]",
        ),
        (
            "/v1beta/models/gemini-2.5-flash:generateContent",
            lambda text, count: {
                "systemInstruction": {"parts": [{"text": "Rules"}, {"text": text}]},
                "contents": build_text_messages(count, "parts", lambda each: [{"text": each}]),
            },
            "systemInstruction[1]",
        ),
        (
            "/model/amazon.nova-pro-v1:0/converse",
            lambda text, count: {
                "system": [{"text": text}, *[{"cachePoint": {"type": "default"}}] * (count == 1)],
                "messages": build_text_messages(count, wrap=lambda each: [{"text": each}]),
            },
            "system[0]",
        ),
    ],
)
async def test_each_format_names_its_own_field(harness, path, build_body, expected):
    bodies = [build_body(INSTRUCTIONS + end, count) for end, count in [("", 1), ("", 3), ("!", 5)]]
    await send_bodies(harness, *bodies, path=path)
    assert all(harness.read_column("attempt", "previous_attempt_id")[1:])
    assert harness.read_column("attempt", "prefix_change") == [None, None, expected]


async def test_a_moved_breakpoint_is_not_a_change(harness):
    before = build_agent_body(1, system=build_system(INSTRUCTIONS, **MARKER))
    before["messages"][0]["content"] = build_system("Fix the tests.", **MARKER)
    result = before["messages"][2]["content"][0]
    result |= {"content": build_system(result["content"]), **MARKER}
    attempt = await send_bodies(harness, before, build_agent_body(2))
    assert attempt["previous_attempt_id"] and attempt["prefix_change"] is None


async def test_a_billing_nonce_is_not_a_change(harness):
    systems = [build_system(f"x-anthropic-billing-header: cch={n};", INSTRUCTIONS) for n in "12"]
    attempt = await send_bodies(harness, *(build_agent_body(1, system=each) for each in systems))
    assert attempt["previous_attempt_id"] and attempt["prefix_change"] is None


@pytest.mark.parametrize(
    ("session_header", "agent_header"),
    [("x-claude-code-session-id", "x-claude-code-agent-id"), ("session-id", "thread-id")],
)
async def test_the_agents_of_a_session_are_separate(harness, session_header, agent_header):
    for turn_count, agent in [(0, "a"), (0, "b"), (1, "a"), (1, "b")]:
        headers = {session_header: "run", agent_header: agent}
        await send_bodies(harness, build_agent_body(turn_count, task=agent), headers=headers)
    ids = harness.read_column("attempt", "attempt_id")
    assert harness.read_column("attempt", "previous_attempt_id") == [None, None, *ids[:2]]


@pytest.mark.parametrize("headers", [SESSION, {}])
async def test_another_tenants_request_is_never_the_previous_one(harness, headers):
    await send_bodies(harness, build_agent_body(1), headers=headers)
    attempt = await send_bodies(harness, build_agent_body(2), headers=headers, key="sk-bob")
    assert attempt["previous_attempt_id"] is None


async def test_a_failed_attempt_is_not_the_previous_one(harness):
    first = await send_bodies(harness, build_agent_body(1), headers=SESSION)
    harness.provider.script(times=1, status=500)
    body = build_agent_body(2, system=f"12:01 {INSTRUCTIONS}")
    await harness.post(body, MESSAGES, headers=SESSION)
    retry = await send_bodies(harness, body, headers=SESSION)
    assert retry["previous_attempt_id"] == first["attempt_id"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [(MESSAGES, {}), ("/v1/responses", {"instructions": INSTRUCTIONS, "conversation": "conv_1"})],
)
async def test_a_short_or_partly_stored_prompt_is_not_compared(harness, path, fields):
    field = "messages" if path == MESSAGES else "input"
    bodies = [{"model": MODEL, field: [{"role": "user", "content": n}], **fields} for n in "12"]
    attempt = await send_bodies(harness, *bodies, path=path, headers=SESSION)
    assert attempt["previous_attempt_id"] is None


async def test_the_cost_of_a_change_is_close_to_the_measured_difference(harness):
    harness.provider.script(**PROMPT_CACHE)
    last_attempts = []
    for task, second_time in [("Stable", "12:00"), ("Changing", "12:01")]:
        systems = [build_system(f"{task} {time}", INSTRUCTIONS) for time in ("12:00", second_time)]
        bodies = [build_agent_body(9 + n, system=systems[n], task=task, **MARKER) for n in (0, 1)]
        last_attempts.append(await send_bodies(harness, *bodies, key=task))
    stable, changed = last_attempts
    difference = Decimal(changed["cost_usd"]) - Decimal(stable["cost_usd"])
    assert stable["prefix_change_usd"] is None
    assert Decimal(changed["prefix_change_usd"]) == pytest.approx(difference, rel=Decimal("0.05"))


@pytest.mark.parametrize(
    ("fields", "delay", "behaviour", "expected"),
    [
        pytest.param({"system": f"!{INSTRUCTIONS}"}, 301, PROMPT_CACHE, "0", id="expired"),
        pytest.param({"task": "Unrelated"}, 0, PROMPT_CACHE, "0", id="another conversation"),
        pytest.param({"model": "claude-opus-4-5"}, 0, PROMPT_CACHE, "0", id="model comparison"),
        pytest.param({"system": f"!{INSTRUCTIONS}"}, 0, {}, None, id="no counters"),
    ],
)
async def test_a_change_with_no_known_loss_has_no_cost(harness, fields, delay, behaviour, expected):
    harness.provider.script(**behaviour)
    await send_bodies(harness, build_agent_body(0), headers=SESSION)
    harness.clock.advance(delay)
    attempt = await send_bodies(harness, build_agent_body(0, **fields), headers=SESSION)
    assert attempt["prefix_change"] and attempt["prefix_change_usd"] == expected
