"""Agent conversations in the Messages format, for tests of the provider's prompt cache."""

import json
import random

from tests.reports.advice.workloads import WorkloadStep, generate_text

MESSAGES = "/v1/messages"
MODEL = "claude-sonnet-4-5"
PROMPT_CACHE = {"prompt_cache": 1024}
EXPLICIT_POLICY = {"prompt_cache": [{"mode": "explicit"}]}
INSTRUCTIONS = "Follow the rules. " * 780


def build_tool_turn(name, *results):
    """Return an assistant message with a tool call for each of `results`, and the reply."""
    ids = [f"{name}_{index}" for index in range(len(results))]
    calls = [{"type": "tool_use", "id": id_, "name": "read", "input": {}} for id_ in ids]
    outputs = [
        {"type": "tool_result", "tool_use_id": id_, "content": result}
        for id_, result in zip(ids, results, strict=True)
    ]
    return [{"role": "assistant", "content": calls}, {"role": "user", "content": outputs}]


def build_agent_body(turn_count, *, task="Fix the tests.", result_bytes=3000, **fields):
    messages = [{"role": "user", "content": task}]
    for index in range(turn_count):
        messages += build_tool_turn(f"call_{index}", f"{index:09} " * (result_bytes // 10))
    body = {"model": MODEL, "max_tokens": 100, "system": INSTRUCTIONS, "messages": messages}
    return body | fields


def count_breakpoints(call):
    return call.raw.count(b'"cache_control"') + call.raw.count(b'"cachePoint"')


def generate_agent_traffic(seed):
    """Return interleaved conversations, and the tokens that a perfect prompt cache would read.

    Some turns have more parallel tool calls than the provider's lookback covers.
    """
    rng = random.Random(seed)
    system = generate_text(rng, rng.randint(1000, 2500))
    tools = [
        {"name": f"tool_{index}", "description": generate_text(rng, 60), "input_schema": {}}
        for index in range(rng.randint(2, 8))
    ]
    fields = {"model": MODEL, "max_tokens": 100, "tools": tools, "system": system}
    conversation_count = rng.randint(3, 5)
    schedule = [index for index in range(conversation_count) for _ in range(rng.randint(4, 12))]
    rng.shuffle(schedule)
    conversations, steps, readable_tokens = {}, [], 0
    for number, index in enumerate(schedule):
        previous = conversations.get(index, [])
        if steps:
            readable_tokens += len(json.dumps([tools, system, previous], separators=",:")) // 4
        if previous:
            results = [
                generate_text(rng, rng.randint(20, 400)) for _ in range(rng.choice([1, 1, 2, 14]))
            ]
            conversations[index] = previous + build_tool_turn(f"call_{number}", *results)
        else:
            conversations[index] = [{"role": "user", "content": generate_text(rng, 200)}]
        body = fields | {"messages": conversations[index]}
        headers = {"x-payonce-session": f"run-{index}"} if index % 2 else {}
        steps.append(
            WorkloadStep(rng.uniform(1, 8), "acme", number, body, MESSAGES, headers, PROMPT_CACHE)
        )
    return steps, readable_tokens


def build_chat_turns(turn_count, system=INSTRUCTIONS):
    """Return an agent's conversation in the Chat format."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Fix it."}]
    for index in range(turn_count):
        function = {"name": "read", "arguments": "{}"}
        call = {"id": f"call_{index}", "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": f"{index:09} " * 300},
        ]
    return messages


def assert_policy_follows_prefix(provider, send_turn, read_attempts, *, is_chat=False):
    """Send two stable turns and then four with a timestamp, through a host with the policy."""
    provider.script(**PROMPT_CACHE)
    for index, time in enumerate((0, 0, 1, 2, 3, 4)):
        system = f"It is 12:0{time}. {INSTRUCTIONS}"
        body = build_agent_body(index + 10, system=system)
        if is_chat:
            body = {"model": MODEL, "messages": build_chat_turns(index + 10, system)}
        send_turn(body)
    attempts = read_attempts()
    assert attempts[1]["cache_read_tokens"] > 0.8 * attempts[1]["input_tokens"]
    assert [count_breakpoints(call) for call in provider.calls] == [2, 3, 2, 2, 0, 0]
    part = "messages[0]" if is_chat else "system[0]"
    assert [each["prefix_change"] for each in attempts] == [None, None, *[part] * 4]
