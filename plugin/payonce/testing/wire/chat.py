"""OpenAI Chat Completions, and the legacy Completions."""

import time

from ..calls import Json
from ..mock_response import TOOL_NAME, MockResponse, remove_none_values
from .framing import (
    DONE,
    SSE,
    STREAM_ERROR_MESSAGE,
    EncodedStream,
    encode_json,
    encode_sse,
    inject_error,
)

_FINISH_REASONS = {"stop": "stop", "length": "length", "refusal": "stop", "tool_call": "tool_calls"}
_LEGACY_FINISH_REASONS = _FINISH_REASONS | {"refusal": "content_filter", "tool_call": "stop"}
_ERROR_TYPE_BY_STATUS = {401: "authentication_error", 429: "rate_limit_error"}


def build_error(status: int, message: str) -> Json:
    type_name = _ERROR_TYPE_BY_STATUS.get(
        status, "server_error" if status >= 500 else "invalid_request_error"
    )
    return {"error": {"message": message, "type": type_name, "param": None, "code": None}}


def build_body(response: MockResponse) -> Json:
    message: Json = {"role": "assistant", "content": None, "refusal": None}
    if response.reasoning:
        message["reasoning_content"] = response.reasoning
    if response.finish == "tool_call":
        message["tool_calls"] = [_build_tool_call(response)]
    else:
        message[_get_text_field(response)] = response.text
    choice = {"message": message, "finish_reason": _FINISH_REASONS[response.finish]}
    return _build_completion(
        response, _build_common_fields(response, "chatcmpl", "chat.completion"), choice
    )


def build_stream(response: MockResponse) -> EncodedStream:
    deltas: list[Json] = [{"role": "assistant", "content": ""}]
    if response.reasoning:
        deltas.append({"reasoning_content": response.reasoning})
    if response.finish == "tool_call":
        deltas.append({"tool_calls": [{"index": 0, **_build_tool_call(response)}]})
    else:
        deltas += [{_get_text_field(response): text} for text in response.deltas]
    steps: list[Json] = [{"delta": delta, "finish_reason": None} for delta in deltas]
    steps.append({"delta": {}, "finish_reason": _FINISH_REASONS[response.finish]})
    return _encode_chunks(
        response, _build_common_fields(response, "chatcmpl", "chat.completion.chunk"), steps
    )


def build_legacy_body(response: MockResponse) -> Json:
    choice = {"text": response.text, "finish_reason": _LEGACY_FINISH_REASONS[response.finish]}
    return _build_completion(
        response, _build_common_fields(response, "cmpl", "text_completion"), choice
    )


def build_legacy_stream(response: MockResponse) -> EncodedStream:
    steps: list[Json] = [{"text": text, "finish_reason": None} for text in response.deltas]
    steps.append({"text": "", "finish_reason": _LEGACY_FINISH_REASONS[response.finish]})
    return _encode_chunks(
        response, _build_common_fields(response, "cmpl", "text_completion"), steps
    )


def _build_common_fields(response: MockResponse, prefix: str, type_name: str) -> Json:
    return {
        "id": f"{prefix}-{response.serial}",
        "object": type_name,
        "created": int(time.time()),
        "model": response.model,
    }


def _build_choices(response: MockResponse, choice: Json) -> list[Json]:
    return [{"index": index, **choice, "logprobs": None} for index in range(response.choice_count)]


def _build_completion(response: MockResponse, common_fields: Json, choice: Json) -> Json:
    return {**common_fields, "choices": _build_choices(response, choice), **_build_usage(response)}


def _encode_chunks(response: MockResponse, common_fields: Json, steps: list[Json]) -> EncodedStream:
    events = [
        {**common_fields, "choices": [choice]}
        for step in steps
        for choice in _build_choices(response, step)
    ]
    options = response.request.get("stream_options")
    if (
        isinstance(options, dict)
        and options.get("include_usage")
        and (usage := _build_usage(response))
    ):
        events = [{**event, "usage": None} for event in events]
        events.append({**common_fields, "choices": [], **usage})
    return EncodedStream(
        SSE,
        [
            *map(
                encode_sse, inject_error(response, events, build_error(500, STREAM_ERROR_MESSAGE))
            ),
            DONE,
        ],
    )


def _get_text_field(response: MockResponse) -> str:
    return "refusal" if response.finish == "refusal" else "content"


def _build_tool_call(response: MockResponse) -> Json:
    function = {"name": TOOL_NAME, "arguments": encode_json(response.arguments)}
    return {"id": f"call_{response.serial}", "type": "function", "function": function}


def _build_usage(response: MockResponse) -> Json:
    cache = remove_none_values(
        {
            "cached_tokens": response.cache_read_tokens,
            "cache_write_tokens": response.cache_write_tokens,
        }
    )
    thinking = {"reasoning_tokens": response.reasoning_tokens} if response.reasoning else None
    return response.build_usage(
        {
            "prompt_tokens": response.input_tokens,
            "completion_tokens": response.output_tokens,
            "total_tokens": response.total_tokens,
            "prompt_tokens_details": cache or None,
            "completion_tokens_details": thinking,
        }
    )
