"""Gemini Interactions."""

import re
from typing import ClassVar

from msgspec.structs import replace

from payonce.formats.base import ApiFormat, has_media_modality
from payonce.formats.gemini_generate import parse_modality_tokens
from payonce.formats.parse_state import RUNNING_STATUSES, FinishReason, ResponseParseState
from payonce.formats.usage import TokenUsage, parse_quantities
from payonce.formats.values import Json, as_dict, as_dict_list, as_str, parse_count, sum_counts

_TOOL_NAMES = {"google_maps": "maps", "retrieval": "file_search"}
_LIVE_SECONDS = ("total_audio_seconds", "total_audio_video_seconds", "total_standby_seconds")


class GeminiInteractions(ApiFormat):
    name = "gemini_interactions"
    provider_family = "gemini"
    path = re.compile(r"/interactions$")
    stores_responses = True
    prompt_fields = ("input",)
    prefix_fields = ("tools", "system_instruction")
    sampling_fields = ("generation_config",)
    limit_fields = ("max_output_tokens",)
    history_fields = ("previous_interaction_id", "cached_content")
    state_fields = ("continuation_token", "environment")
    live_fields = ("agent", "webhook_config")
    client_tools = ("function", "computer_use", "tool_search")
    finish_reasons: ClassVar[dict[str, FinishReason]] = {
        "completed": "complete",
        "incomplete": "truncated",
        "budget_exceeded": "truncated",
        "requires_continuation": "truncated",
        "requires_action": "tool_call",
        "failed": "error",
    }

    def get_block_pointer(self, block: Json) -> str | None:
        uri = as_str(block.get("uri"))
        return "uri" if uri.startswith("gs://") or "/files/" in uri else None

    def has_media_output(self, body: Json) -> bool:
        formats = body.get("response_format")
        kinds = [
            each.get("type")
            for each in as_dict_list(formats if isinstance(formats, list) else [formats])
        ]
        is_media_format = any(type_name in ("image", "audio", "video") for type_name in kinds)
        return is_media_format or has_media_modality(body.get("response_modalities"))

    def get_json_schema(self, body: Json) -> Json | None:
        formats = body.get("response_format")
        for output_format in as_dict_list(formats if isinstance(formats, list) else [formats]):
            if output_format.get("mime_type") == "application/json":
                return as_dict(output_format.get("schema"))
        return {} if body.get("response_mime_type") == "application/json" else None

    def get_output_texts(self, event: Json) -> list[tuple[int, str]]:
        steps = event.get("steps") or event.get("outputs")
        return [
            (0, as_str(part.get("text")))
            for step in as_dict_list(steps or [event.get("delta") or event.get("step")])
            for part in (
                as_dict_list(step.get("content")) if step.get("type") == "model_output" else [step]
            )
            if part.get("type") == "text"
        ]

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        state.terminal = True
        state.is_running = response.get("status") in RUNNING_STATUSES
        state.raw_usage = as_dict(response.get("usage")) or None
        state.service_tier = as_str(response.get("service_tier")) or None
        state.finish_reasons.add(self.map_finish_reason(response.get("status")))
        for step in as_dict_list(response.get("steps") or response.get("outputs")):
            _read_step(step, state)

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        if event.get("event_type") == "interaction.completed":
            self.read_response(as_dict(event.get("interaction")), state)
        elif "interaction" in event:
            state.is_running = as_dict(event["interaction"]).get("background") is True
        else:
            _read_step(as_dict(event.get("delta") or event.get("step")), state)

    def parse_usage(self, raw: Json) -> TokenUsage:
        thoughts = parse_count(raw.get("total_thought_tokens"))
        tools = {
            _TOOL_NAMES.get(as_str(tool.get("type")), as_str(tool.get("type"))): tool.get("count")
            for tool in as_dict_list(raw.get("grounding_tool_count"))
        }
        searches = parse_count(tools.pop("google_search", None))
        live_seconds = {name: raw.get(name) for name in _LIVE_SECONDS}
        return TokenUsage(
            input_tokens=sum_counts(
                parse_count(raw.get("total_input_tokens")),
                parse_count(raw.get("total_tool_use_tokens")),
            ),
            output_tokens=sum_counts(parse_count(raw.get("total_output_tokens")), thoughts),
            total_tokens=parse_count(raw.get("total_tokens")),
            cache_read_tokens=parse_count(raw.get("total_cached_tokens")),
            reasoning_tokens=thoughts,
            web_searches=searches,
            uses=parse_quantities(tools | live_seconds),
            **parse_modality_tokens(
                raw.get("input_tokens_by_modality"),
                raw.get("cached_tokens_by_modality"),
                raw.get("output_tokens_by_modality"),
            ),
        )

    def add_billing_details(self, usage: TokenUsage, state: ResponseParseState) -> TokenUsage:
        is_grounded = usage.web_searches or "maps" in usage.uses
        if not is_grounded or state.count_occurrences("tool_with_billed_tokens"):
            return usage
        retrieved = parse_count(as_dict(state.raw_usage).get("total_tool_use_tokens"))
        return replace(usage, free_input_tokens=retrieved)

    def build_error_body(self, status: int, code: str, message: str, details: Json) -> Json:
        return {"error": {"code": code, "message": message, **details}}


def _read_step(step: Json, state: ResponseParseState) -> None:
    for part in as_dict_list(step.get("content")) if step.get("type") == "model_output" else [step]:
        type_name = part.get("type")
        if type_name != "user_input":
            state.output.append(part)
        if type_name == "function_call":
            state.finish_reasons.add("tool_call")
        elif type_name in ("url_context_call", "code_execution_call", "file_search_call"):
            state.record_occurrence("tool_with_billed_tokens")
        elif type_name in ("image", "audio", "video"):
            state.finish_reasons.add("media")
        elif type_name == "text" and as_str(part.get("text")).strip():
            state.has_content = True
