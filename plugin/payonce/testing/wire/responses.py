"""OpenAI Responses."""

import time
from collections.abc import Iterator

from ..calls import Json
from ..mock_response import TOOL_NAME, MockResponse
from .framing import SSE, STREAM_ERROR_MESSAGE, EncodedStream, encode_json, encode_sse, inject_error


def build_body(response: MockResponse) -> Json:
    truncated = response.finish == "length"
    counters = {
        "input_tokens": response.input_tokens,
        "input_tokens_details": {
            "cached_tokens": response.cache_read_tokens or 0,
            "cache_write_tokens": response.cache_write_tokens or 0,
        },
        "output_tokens": response.output_tokens,
        "output_tokens_details": {"reasoning_tokens": response.reasoning_tokens},
        "total_tokens": response.total_tokens,
    }
    return {
        "id": f"resp_{response.serial}",
        "object": "response",
        "created_at": int(time.time()),
        "model": response.model,
        "status": "incomplete" if truncated else "completed",
        "background": response.request.get("background") is True,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if truncated else None,
        "output": list(_iter_items(response)),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": None,
        **response.build_usage(counters),
    }


def build_compaction(response: MockResponse) -> Json:
    item = {"id": f"cmp_{response.serial}", "type": "compaction"}
    output = [item | {"encrypted_content": response.signature}]
    return build_body(response) | {"object": "response.compaction", "output": output}


def build_stream(response: MockResponse) -> EncodedStream:
    final = build_body(response)
    initial: Json = final | {
        "status": "in_progress",
        "incomplete_details": None,
        "output": [],
        "usage": None,
    }
    steps = [("created", {"response": initial}), ("in_progress", {"response": initial})]
    for index, item in enumerate(final["output"]):
        steps += _iter_item_events(response, index, item)
    steps.append((final["status"], {"response": final}))
    failure = {
        "type": "error",
        "code": "server_error",
        "message": STREAM_ERROR_MESSAGE,
        "param": None,
    }
    events = inject_error(response, [{"type": f"response.{k}", **v} for k, v in steps], failure)
    return EncodedStream(
        SSE, [encode_sse(e | {"sequence_number": i}, e["type"]) for i, e in enumerate(events)]
    )


def _iter_items(response: MockResponse) -> Iterator[Json]:
    if response.reasoning:
        yield {
            "id": f"rs_{response.serial}",
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": response.reasoning}],
            "encrypted_content": response.signature,
        }
    if response.finish == "tool_call":
        yield {
            "id": f"fc_{response.serial}",
            "type": "function_call",
            "status": "completed",
            "call_id": f"call_{response.serial}",
            "name": TOOL_NAME,
            "arguments": encode_json(response.arguments),
        }
        return
    part: Json = {"type": "output_text", "text": response.text, "annotations": []}
    if response.finish == "refusal":
        part = {"type": "refusal", "refusal": response.text}
    yield {
        "id": f"msg_{response.serial}",
        "type": "message",
        "status": "incomplete" if response.finish == "length" else "completed",
        "role": "assistant",
        "content": [part],
    }


def _iter_item_events(response: MockResponse, index: int, item: Json) -> Iterator[tuple[str, Json]]:
    index_fields: Json = {"item_id": item["id"], "output_index": index}

    def build_added_event(**empty: object) -> tuple[str, Json]:
        return "output_item.added", {"output_index": index, "item": item | empty}

    if item["type"] == "function_call":
        yield build_added_event(arguments="", status="in_progress")
        yield "function_call_arguments.delta", index_fields | {"delta": item["arguments"]}
        yield (
            "function_call_arguments.done",
            index_fields | {"name": TOOL_NAME, "arguments": item["arguments"]},
        )
    elif item["type"] == "reasoning":
        [part] = item["summary"]
        index_fields["summary_index"] = 0
        yield build_added_event(summary=[])
        yield "reasoning_summary_part.added", index_fields | {"part": part | {"text": ""}}
        yield "reasoning_summary_text.delta", index_fields | {"delta": part["text"]}
        yield "reasoning_summary_text.done", index_fields | {"text": part["text"]}
        yield "reasoning_summary_part.done", index_fields | {"part": part}
    else:
        [part] = item["content"]
        index_fields["content_index"] = 0
        type_name = part["type"]
        field, text_at = (
            ("refusal", index_fields)
            if type_name == "refusal"
            else ("text", index_fields | {"logprobs": []})
        )
        yield build_added_event(content=[], status="in_progress")
        yield "content_part.added", index_fields | {"part": part | {field: ""}}
        for text in response.deltas:
            yield f"{type_name}.delta", text_at | {"delta": text}
        yield f"{type_name}.done", text_at | {field: response.text}
        yield "content_part.done", index_fields | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}
