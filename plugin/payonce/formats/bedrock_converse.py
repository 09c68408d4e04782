"""Bedrock Converse."""

import re
from typing import ClassVar

import msgspec
from msgspec.structs import replace

from payonce.formats.anthropic_messages import AnthropicMessages
from payonce.formats.base import ApiFormat
from payonce.formats.models import is_claude
from payonce.formats.parse_state import FinishReason, ResponseParseState
from payonce.formats.usage import TokenUsage, parse_quantities
from payonce.formats.values import Json, as_dict, as_dict_list, as_str, parse_count, sum_counts

# The entry in the price table.
_GUARDRAILS = "bedrock/guardrails"


class BedrockConverse(ApiFormat):
    name = "bedrock_converse"
    provider_family = "bedrock"
    path = re.compile(r"/model/(?P<model>.+)/converse(?P<stream>-stream)?$")
    prompt_fields = ("messages",)
    prefix_fields = ("toolConfig", "system")
    sampling_fields = ("inferenceConfig",)
    limit_fields = ("maxTokens",)
    state_fields = ("promptVariables",)
    client_tools = AnthropicMessages.client_tools
    default_hint = "cachePoint"
    finish_reasons: ClassVar[dict[str, FinishReason]] = {
        "end_turn": "complete",
        "stop_sequence": "complete",
        "max_tokens": "truncated",
        "model_context_window_exceeded": "truncated",
        "guardrail_intervened": "refused",
        "content_filtered": "refused",
        "tool_use": "tool_call",
    }

    def is_server_tool(self, tool: Json) -> bool:
        # Anthropic tools pass through `additionalModelRequestFields`, with their `type`.
        return "systemTool" in tool or super().is_server_tool(tool)

    def add_cache_breakpoint(
        self, field: str, part: Json, marker: Json, model: str
    ) -> list[Json] | None:
        point = {"cachePoint": {**marker, "type": "default"}}
        if field == "system":
            return [part, point]
        blocks = as_dict_list(part.get("content"))
        # Bedrock rejects one after a document or reasoning, and only Claude accepts one everywhere.
        names = ("text", "image", "toolUse", "toolResult") if is_claude(model) else ("text",)
        if field == "messages" and blocks and any(map(blocks[-1].get, names)):
            return [{**part, "content": [*part["content"], point]}]
        return None

    def get_json_schema(self, body: Json) -> Json | None:
        text_format = as_dict(as_dict(body.get("outputConfig")).get("textFormat"))
        if text_format.get("type") != "json_schema":
            return None
        schema = as_dict(as_dict(text_format.get("structure")).get("jsonSchema")).get("schema")
        try:
            return as_dict(msgspec.json.decode(as_str(schema)))
        except (ValueError, RecursionError):
            return {}

    def get_output_texts(self, event: Json) -> list[tuple[int, str]]:
        content = as_dict(as_dict(event.get("output")).get("message")).get("content")
        return [
            (0, as_str(block.get("text")))
            for block in as_dict_list(content or [event.get("delta")])
        ]

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        self._read_metadata(response, state)
        state.finish_reasons.add(self.map_finish_reason(response.get("stopReason")))
        for block in as_dict_list(
            as_dict(as_dict(response.get("output")).get("message")).get("content")
        ):
            _read_block(block, state)

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        if "stopReason" in event:
            state.finish_reasons.add(self.map_finish_reason(event["stopReason"]))
        elif "usage" in event or "metrics" in event:
            self._read_metadata(event, state)
        else:
            _read_block(as_dict(event.get("delta") or event.get("start")), state)

    def _read_metadata(self, source: Json, state: ResponseParseState) -> None:
        state.terminal = True
        state.raw_usage = as_dict(source.get("usage")) or None
        state.service_tier = as_str(as_dict(source.get("serviceTier")).get("type")) or None
        trace = as_dict(source.get("trace"))
        state.model = (
            as_str(as_dict(trace.get("promptRouter")).get("invokedModelId")) or state.model
        )
        state.billing["guardrail"] = as_dict(trace.get("guardrail"))
        state.billing["latency"] = as_dict(source.get("performanceConfig")).get("latency")

    def parse_usage(self, raw: Json) -> TokenUsage:
        uncached_tokens = parse_count(raw.get("inputTokens"))
        read = parse_count(raw.get("cacheReadInputTokens"))
        written = parse_count(raw.get("cacheWriteInputTokens"))
        details = as_dict_list(raw.get("cacheDetails"))
        return TokenUsage(
            input_tokens=None
            if uncached_tokens is None
            else sum_counts(uncached_tokens, read, written),
            output_tokens=parse_count(raw.get("outputTokens")),
            total_tokens=parse_count(raw.get("totalTokens")),
            cache_read_tokens=read,
            cache_write_tokens=written,
            cache_write_1h_tokens=sum_counts(
                *(parse_count(row.get("inputTokens")) for row in details if row.get("ttl") == "1h")
            ),
        )

    def add_billing_details(self, usage: TokenUsage, state: ResponseParseState) -> TokenUsage:
        uses = parse_quantities(as_dict(as_dict(state.raw_usage).get("serverToolUsage")))
        searches = parse_count(
            uses.pop("webSearchRequests", None), state.count_occurrences("web_search") or None
        )
        if state.billing.get("latency") == "optimized":
            # Optimized latency has a surcharge that the price table does not list.
            uses["optimized_latency"] = 1
        guardrail_usage = get_guardrail_usage(state.billing.get("guardrail", {}))
        return replace(
            usage, web_searches=searches, uses=usage.uses | uses, delegated=guardrail_usage
        )

    def build_error_body(self, status: int, code: str, message: str, details: Json) -> Json:
        return {"message": message, "code": code, **details}


def get_guardrail_usage(trace: Json) -> tuple[tuple[str, TokenUsage], ...]:
    """`trace` is a guardrail trace of Converse or of InvokeModel, whose keys differ."""
    by_guardrail = [as_dict(trace.get("inputAssessment") or trace.get("input"))]
    by_guardrail += as_dict_list(trace.get("outputs"))
    assessments = as_dict_list([value for each in by_guardrail for value in each.values()])
    for listed in as_dict(trace.get("outputAssessments")).values():
        assessments += as_dict_list(listed)
    units = (
        parse_quantities(as_dict(as_dict(a.get("invocationMetrics")).get("usage")))
        for a in assessments
    )
    return tuple(
        (_GUARDRAILS, TokenUsage(is_billed_per_unit=True, uses=uses)) for uses in units if uses
    )


def _read_block(block: Json, state: ResponseParseState) -> None:
    state.output.append(block)
    if as_dict(block.get("toolUse")).get("name") == "nova_grounding":
        state.record_occurrence("web_search", block["toolUse"].get("toolUseId"))
    if block.get("toolUse"):
        state.finish_reasons.add("tool_call")
    elif as_str(block.get("text")).strip() or block.get("citationsContent"):
        state.has_content = True
