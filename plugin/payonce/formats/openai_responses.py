"""OpenAI Responses."""

import re
from typing import ClassVar, Literal

from msgspec import Struct
from msgspec.json import Decoder

from payonce.formats.base import ApiFormat, parse_output_format
from payonce.formats.openai_responses_tools import add_tool_usage, record_tool_call
from payonce.formats.parse_state import RUNNING_STATUSES, FinishReason, ResponseParseState
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_dict, as_dict_list, as_str, parse_count

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")

# Delta events have already carried the content of these item types.
_STREAMED_ITEMS = ("message", "function_call", "custom_tool_call")


class _TextDeltaEvent(Struct, gc=False):
    type: Literal[
        "response.output_text.delta",
        "response.reasoning_text.delta",
        "response.reasoning_summary_text.delta",
        "response.function_call_arguments.delta",
        "response.custom_tool_call_input.delta",
    ]
    delta: str
    error: None = None


_decode_text_delta = Decoder(_TextDeltaEvent).decode


class OpenAIResponses(ApiFormat):
    name = "openai_responses"
    provider_family = "openai"
    path = re.compile(r"/responses$")
    stores_responses = True
    prompt_fields = ("input",)
    prefix_fields = ("tools", "instructions")
    limit_fields = ("max_output_tokens",)
    history_fields = ("previous_response_id", "conversation")
    state_fields = ("prompt",)
    live_fields = ("plugins", "search_parameters")
    client_tools = (
        *("function", "custom", "namespace", "tool_search"),
        *("local_shell", "apply_patch", "computer"),
    )
    default_hint = "prompt_cache_key"
    # The values of `incomplete_details.reason`.
    finish_reasons: ClassVar[dict[str, FinishReason]] = {
        "max_output_tokens": "truncated",
        "max_tokens": "truncated",
        "max_messages": "truncated",
        "content_filter": "refused",
    }

    def get_block_pointer(self, block: Json) -> str | None:
        type_name = block.get("type")
        if type_name == "item_reference" or (type_name is None and block.keys() == {"id"}):
            return "item_reference"
        # Unlike encrypted reasoning, this item replaces earlier turns and cannot be removed.
        if type_name == "compaction":
            return "compaction"
        has_container = as_str(block.get("container")) or type_name == "container_reference"
        return "container" if has_container else None

    def is_server_tool(self, tool: Json) -> bool:
        if tool.get("type") == "shell":
            return as_dict(tool.get("environment")).get("type") not in (None, "local")
        if tool.get("type") == "video_read":
            return tool.get("execution") != "client"
        return super().is_server_tool(tool)

    def get_json_schema(self, body: Json) -> Json | None:
        return parse_output_format(as_dict(body.get("text")).get("format"))

    def get_output_texts(self, event: Json) -> list[tuple[int, str]]:
        if event.get("type") == "response.output_text.delta":
            return [(0, as_str(event.get("delta")))]
        parts = [
            part
            for item in as_dict_list(event.get("output"))
            for part in as_dict_list(item.get("content"))
        ]
        return [
            (0, as_str(part.get("text"))) for part in parts if part.get("type") == "output_text"
        ]

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        state.output.append(response.get("output"))
        self._read_response(response, state)

    def _read_response(self, response: Json, state: ResponseParseState) -> None:
        state.terminal = True
        state.raw_usage = as_dict(response.get("usage")) or None
        state.service_tier = as_str(response.get("service_tier")) or None
        status = response.get("status")
        state.is_running = status in RUNNING_STATUSES
        if status == "incomplete":
            reason = as_dict(response.get("incomplete_details")).get("reason")
            state.finish_reasons.add(self.map_finish_reason(reason) if reason else "truncated")
        elif status == "failed" or response.get("error"):
            state.finish_reasons.add("error")
        else:
            state.finish_reasons.add("complete" if status == "completed" else "incomplete")
        # A stream's last event repeats its items, except on servers that leave them out.
        if items := as_dict_list(response.get("output")):
            state.occurrences.clear()
        for item in items:
            self._read_item(item, state)
        state.billing["tool_usage"] = as_dict(response.get("tool_usage"))
        state.billing["tools"] = [
            t for t in as_dict_list(response.get("tools")) if self.is_server_tool(t)
        ]

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        type_name = event.get("type")
        if "delta" in event:
            is_audio = type_name in ("response.audio.delta", "response.output_audio.delta")
            state.output.append({"data": event["delta"]} if is_audio else event["delta"])
        elif type_name in _LAST_EVENTS:
            response = as_dict(event.get("response"))
            if not response.get("usage") and not state.count_output_tokens():
                state.output.append(response.get("output"))
            self._read_response(response, state)
        elif type_name == "response.output_item.done":
            item = as_dict(event.get("item"))
            if item.get("type") not in _STREAMED_ITEMS:
                state.output.append(item)
            self._read_item(item, state)
        elif type_name == "response.output_item.added":
            # Reasoning and tools are billed from this event on, even without visible output.
            if (item_type := as_dict(event.get("item")).get("type")) != "message":
                state.output.append(item_type)
        elif type_name in ("response.created", "response.queued"):
            # A background job continues after its stream is closed.
            state.is_running = as_dict(event.get("response")).get("background") is True

    def read_text_event(self, data: bytes, state: ResponseParseState) -> bool:
        try:
            state.output.append(_decode_text_delta(data).delta)
        except (ValueError, RecursionError):
            return False
        return True

    def _read_item(self, item: Json, state: ResponseParseState) -> None:
        type_name = as_str(item.get("type"))
        if type_name.endswith(("_call", "_approval_request")):
            record_tool_call(item, state)
            state.finish_reasons.add("tool_call")
        elif type_name == "message":
            for part in as_dict_list(item.get("content")):
                if part.get("type") == "refusal":
                    state.finish_reasons.add("refused")
                elif as_str(part.get("text")).strip():
                    state.has_content = True

    def parse_usage(self, raw: Json) -> TokenUsage:
        inputs = as_dict(raw.get("input_tokens_details"))
        return TokenUsage(
            input_tokens=parse_count(raw.get("input_tokens")),
            output_tokens=parse_count(raw.get("output_tokens")),
            total_tokens=parse_count(raw.get("total_tokens")),
            cache_read_tokens=parse_count(inputs.get("cached_tokens")),
            cache_write_tokens=parse_count(inputs.get("cache_write_tokens")),
            cache_write_1h_tokens=parse_count(
                as_dict(inputs.get("cache_write_tokens_details")).get("ttl_12h_tokens")
            ),
            reasoning_tokens=parse_count(
                as_dict(raw.get("output_tokens_details")).get("reasoning_tokens")
            ),
        )

    def add_billing_details(self, usage: TokenUsage, state: ResponseParseState) -> TokenUsage:
        return add_tool_usage(usage, state)
