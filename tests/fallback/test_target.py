from copy import deepcopy

import pytest

from payonce.fallback.target import adapt_body_for_target
from payonce.formats import API_FORMATS

HINT = {"cache_control": {"type": "ephemeral"}}
# The user's own data, under the names of hints and encrypted fields.
DATA = {"type": "reasoning", "signature": "J. Doe", "cache_control": "max-age=60", "file_id": "7"}
TEXT = {"type": "text", "text": "Hi"}
USE = {"type": "tool_use", "id": "t", "name": "f", "input": DATA}
TOOL = {"name": "f", "input_schema": {"properties": DATA}}
CALL = {"functionCall": {"name": "f", "args": DATA}}
RESULT = {"toolResult": {"content": [{"json": DATA}]}}


def build_message(*content, key="content"):
    return {"role": "assistant", key: list(content)}


CASES = {
    "anthropic_messages": (
        {
            **HINT,
            "system": [TEXT | HINT],
            "tools": [TOOL | HINT],
            "messages": [
                build_message({"type": "redacted_thinking", "data": "x"}),
                build_message(
                    {"type": "thinking", "thinking": "Hm", "signature": "x"}, TEXT, USE | HINT
                ),
            ],
        },
        {"system": [TEXT], "tools": [TOOL], "messages": [build_message(TEXT, USE)]},
    ),
    "openai_chat": (
        {
            "prompt_cache_key": "k",
            "prompt_cache_retention": "24h",
            "metadata": DATA,
            "messages": [
                build_message(TEXT | {"prompt_cache_breakpoint": {}}) | {"thinking_blocks": [{}]}
            ],
        },
        {"metadata": DATA, "messages": [build_message(TEXT)]},
    ),
    "openai_responses": (
        {
            "input": [
                {"type": "reasoning", "id": "rs_1", "encrypted_content": "x"},
                {"type": "function_call", "id": "fc_1", "call_id": "c"},
            ]
        },
        {"input": [{"type": "function_call", "call_id": "c"}]},
    ),
    "gemini_generate": (
        {
            "contents": [
                build_message(
                    {"text": "Hm", "thought": True}, CALL | {"thoughtSignature": "x"}, key="parts"
                )
            ]
        },
        {"contents": [build_message(CALL, key="parts")]},
    ),
    "bedrock_converse": (
        {
            "toolConfig": {"tools": [{"toolSpec": TOOL}, {"cachePoint": {}}]},
            "messages": [build_message({"reasoningContent": {}}, RESULT, {"cachePoint": {}})],
        },
        {"toolConfig": {"tools": [{"toolSpec": TOOL}]}, "messages": [build_message(RESULT)]},
    ),
    "rerank": ({"documents": [DATA]}, {"documents": [DATA]}),
}


@pytest.mark.parametrize("name", CASES)
def test_adapt_body_removes_only_provider_specific_fields(name):
    body, expected = CASES[name]
    before = deepcopy(body)
    assert adapt_body_for_target(API_FORMATS[name], body) == expected
    assert body == before
    assert API_FORMATS[name].scan_request(body).pointers == []


def test_remove_hints_preserves_reasoning_and_cache_salt():
    kept = {"cache_salt": "acme", "messages": [build_message(TEXT) | {"thinking_blocks": [{}]}]}
    assert API_FORMATS["openai_chat"].remove_hints(kept | {"prompt_cache_key": "k"}) == kept
