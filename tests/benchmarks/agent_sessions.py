"""The requests of a coding agent's session, and a response stream, in three API formats.

Every request repeats the tools, the instructions and the conversation, and adds one tool call and
its result. The Messages session is shaped like Claude Code's, and the Responses one like Codex's.
"""

import json
import random

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
TURN_COUNT = 64
# In every turn. Replacing it gives a session that shares only its tools and instructions.
SESSION_PLACEHOLDER = "#" * 10

_TOOL_COUNT = 24
# The size of a TLS record.
_CHUNK_BYTES = 16_384
_PROSE = "the of and a to in is that for it with on be this from file test return value"
_WORDS = _PROSE.split()
_CODE = [*_WORDS, "self._items", "(key,", "None)", "=", '"name"', "[0]", "def", "if", "42", "{key}"]
_HINT = {"cache_control": {"type": "ephemeral"}}


def build_session(path, turn_count=TURN_COUNT, seed=0):
    """Return the body of each turn. At `TURN_COUNT`, their mean size is about 250 KB."""
    rng = random.Random(seed)
    tools = [_generate_tool(rng, index) for index in range(_TOOL_COUNT)]
    instructions = _generate_prose(rng, 12_000)
    steps = [_generate_step(rng, index) for index in range(turn_count)]
    build_body = {CHAT: _build_chat, MESSAGES: _build_messages, RESPONSES: _build_responses}[path]
    task = f"Fix the tests of {SESSION_PLACEHOLDER}."
    return [
        {"stream": True} | build_body(tools, instructions, task, steps[: count + 1])
        for count in range(turn_count)
    ]


def _generate_prose(rng, length):
    return " ".join(rng.choices(_WORDS, k=length // 3))[:length]


def _generate_tool(rng, index):
    properties = {
        f"field_{number}": {"type": "string", "description": _generate_prose(rng, 100)}
        for number in range(6)
    }
    schema = {"type": "object", "properties": properties, "required": ["field_1"]}
    return f"tool_{index}", _generate_prose(rng, 1300), schema


def _generate_step(rng, index):
    """Return a call's id, the assistant's text, the call's arguments and its result."""
    line_count = rng.choice((3, 10, 30, 100, 330))
    lines = (f"{n:4}\t    {' '.join(rng.choices(_CODE, k=8))}" for n in range(line_count))
    arguments = {"field_1": f"src/{SESSION_PLACEHOLDER}/{index}.py"}
    result = f"{arguments['field_1']} — read\n" + "\n".join(lines)
    return f"call_{SESSION_PLACEHOLDER}_{index}", _generate_prose(rng, 200), arguments, result


def _build_chat(tools, instructions, task, steps):
    messages = [{"role": "system", "content": instructions}, {"role": "user", "content": task}]
    for call_id, text, arguments, result in steps:
        function = {"name": "tool_1", "arguments": json.dumps(arguments)}
        call = {"id": call_id, "type": "function", "function": function}
        messages.append({"role": "assistant", "content": text, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    functions = [{"name": name, "description": text, "parameters": s} for name, text, s in tools]
    return {
        "model": "gpt-4o-mini",
        "messages": messages,
        "tools": [{"type": "function", "function": function} for function in functions],
        "stream_options": {"include_usage": True},
    }


def _build_messages(tools, instructions, task, steps):
    messages = [{"role": "user", "content": [{"type": "text", "text": task}]}]
    for call_id, text, arguments, result in steps:
        call = {"type": "tool_use", "id": call_id, "name": "tool_1", "input": arguments}
        output = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": text}, call]})
        messages.append({"role": "user", "content": [output]})
    output |= _HINT
    nonce = f"x-anthropic-billing-header: cc_version=2.1; cch={len(steps):05x};"
    user = {"device_id": "d" * 64, "account_uuid": "", "session_id": SESSION_PLACEHOLDER}
    return {
        "model": "claude-haiku-4-5",
        "messages": messages,
        "system": [{"type": "text", "text": nonce}, {"type": "text", "text": instructions} | _HINT],
        "tools": [
            {"name": name, "description": text, "input_schema": s} for name, text, s in tools
        ],
        "metadata": {"user_id": json.dumps(user)},
        "max_tokens": 32_000,
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
    }


def _build_responses(tools, instructions, task, steps):
    items = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": task}]}]
    for call_id, text, arguments, result in steps:
        call = {"call_id": call_id, "name": "tool_1", "arguments": json.dumps(arguments)}
        items += [
            {"type": "reasoning", "id": f"rs_{call_id}", "summary": [], "encrypted_content": text},
            {"type": "function_call", "id": f"fc_{call_id}", **call},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]
    return {
        "model": "gpt-5-mini",
        "instructions": instructions,
        "input": items,
        "tools": [
            {"type": "function", "name": name, "description": text, "parameters": schema}
            for name, text, schema in tools
        ],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": SESSION_PLACEHOLDER,
        "client_metadata": {"x-codex-installation-id": "installation"},
    }


def build_messages_stream(delta_count):
    usage = {"input_tokens": 9, "cache_creation_input_tokens": 900, "output_tokens": 1}
    usage |= {"cache_read_input_tokens": 60_000, "service_tier": "standard"}
    message = {"id": "msg_1", "model": "claude-haiku-4-5", "content": [], "usage": usage}
    deltas = [{"type": "text_delta", "text": f" word{n}"} for n in range(delta_count)]
    stop = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": delta_count}}
    return [
        _encode_event("message_start", message=message),
        _encode_event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        *(_encode_event("content_block_delta", index=0, delta=delta) for delta in deltas),
        _encode_event("content_block_stop", index=0),
        _encode_event("message_delta", **stop),
        _encode_event("message_stop"),
    ]


def build_responses_stream(delta_count):
    """Three events repeat the tools and instructions, and arrive in several chunks each."""
    (request,) = build_session(RESPONSES, 1)
    response = {"id": "resp_1", "model": "gpt-5-mini", "status": "in_progress", "output": []}
    response |= {"instructions": request["instructions"], "tools": request["tools"]}
    texts = [f" word{n}" for n in range(delta_count)]
    content = [{"type": "output_text", "text": "".join(texts)}]
    item = {"type": "message", "id": "msg_1", "role": "assistant", "content": content}
    usage = {"input_tokens": 60_000, "output_tokens": delta_count}
    completed = response | {"status": "completed", "output": [item], "usage": usage}
    position = {"item_id": "msg_1", "output_index": 0, "content_index": 0, "logprobs": []}
    events = [
        _encode_event("response.created", response=response),
        _encode_event("response.in_progress", response=response),
        _encode_event("response.output_item.added", item=item | {"content": []}),
        *(
            _encode_event("response.output_text.delta", sequence_number=n, delta=text, **position)
            for n, text in enumerate(texts)
        ),
        _encode_event("response.output_item.done", item=item),
        _encode_event("response.completed", response=completed),
    ]
    return [
        event[start : start + _CHUNK_BYTES]
        for event in events
        for start in range(0, len(event), _CHUNK_BYTES)
    ]


def _encode_event(name, **fields):
    data = json.dumps({"type": name, **fields}, separators=(",", ":"))
    return f"event: {name}\ndata: {data}\n\n".encode()
