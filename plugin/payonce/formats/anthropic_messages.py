"""Anthropic Messages."""

import re
from typing import ClassVar, Literal

from msgspec import Struct
from msgspec.json import Decoder
from msgspec.structs import replace

from payonce.formats.base import ApiFormat, parse_output_format
from payonce.formats.blocks import add_cache_control, list_passthrough_objects
from payonce.formats.parse_state import FinishReason, ResponseParseState
from payonce.formats.usage import TokenUsage, parse_quantities
from payonce.formats.values import Json, as_dict, as_dict_list, as_str, parse_count, sum_counts

# A refusal in one of these categories is not billed if it comes before any output.
_UNBILLED_REFUSALS = (None, "cyber", "cryptanalysis", "general_harms")
# Free, or billed by the hour.
_TOOLS_WITH_NO_FEE = ("web_fetch", "tool_search", "code_execution", "bash_code", "text_editor")
_MAX_FALLBACK_STEPS = 100


class _BlockDeltaEvent(Struct, forbid_unknown_fields=True, gc=False):
    """A stream event that appends text, thinking or tool arguments."""

    type: Literal["content_block_delta"]
    index: int
    delta: dict[str, str]


_decode_block_delta = Decoder(_BlockDeltaEvent).decode


class AnthropicMessages(ApiFormat):
    name = "anthropic_messages"
    provider_family = "anthropic"
    # The pattern includes the version, because unrelated APIs also have `/messages`.
    path = re.compile(r"/v1/messages$")
    prompt_fields = ("messages",)
    prefix_fields = ("tools", "system")
    limit_fields = ("max_tokens",)
    history_fields = ("thread",)
    state_fields = ("container",)
    live_fields = ("mcp_servers",)
    client_tools = (
        *("custom", "bash", "text_editor", "computer", "browser_toolset"),
        *("memory", "tool_search", "wait_"),
    )
    default_hint = "cache_control"
    finish_reasons: ClassVar[dict[str, FinishReason]] = {
        "end_turn": "complete",
        "stop_sequence": "complete",
        "max_tokens": "truncated",
        "model_context_window_exceeded": "truncated",
        "pause_turn": "truncated",
        "refusal": "refused",
        "tool_use": "tool_call",
    }

    def get_fallback_requests(self, body: Json) -> list[Json]:
        return super().get_fallback_requests(body) + parse_fallbacks(body)

    def add_cache_breakpoint(
        self, field: str, part: Json, marker: Json, model: str
    ) -> list[Json] | None:
        return add_cache_control(field, part, marker)

    def get_json_schema(self, body: Json) -> Json | None:
        output_format = as_dict(body.get("output_config")).get("format")
        return parse_output_format(output_format or body.get("output_format"))

    def get_output_texts(self, event: Json) -> list[tuple[int, str]]:
        blocks = as_dict_list(
            event.get("content") or [event.get("delta") or event.get("content_block")]
        )
        return [(0, as_str(block.get("text"))) for block in blocks]

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        state.terminal = True
        state.raw_usage = as_dict(response.get("usage")) or None
        self._read_stop(response, state)
        for block in as_dict_list(response.get("content")):
            _read_block(block, state)

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        match event.get("type"):
            case "content_block_delta":
                _read_block(as_dict(event.get("delta")), state)
            case "content_block_start":
                _read_block(as_dict(event.get("content_block")), state)
            case "message_start":
                state.raw_usage = as_dict(as_dict(event.get("message")).get("usage")) or None
                if state.raw_usage:
                    # This value is a placeholder. `message_delta` has the final count.
                    state.raw_usage.pop("output_tokens", None)
            case "message_delta":
                updated = {k: v for k, v in as_dict(event.get("usage")).items() if v is not None}
                state.raw_usage = {**(state.raw_usage or {}), **updated} or None
                if as_dict(event.get("delta")).get("stop_reason"):
                    self._read_stop(event["delta"], state)
            case "message_stop":
                state.terminal = True

    def read_text_event(self, data: bytes, state: ResponseParseState) -> bool:
        try:
            delta = _decode_block_delta(data).delta
        except ValueError:
            return False
        text = delta.get("text")
        if text and state.has_content and len(delta) == 2 and delta.get("type") == "text_delta":
            state.output.append(text)
        else:
            _read_block(delta, state)
        return True

    def _read_stop(self, source: Json, state: ResponseParseState) -> None:
        state.finish_reasons.add(self.map_finish_reason(source.get("stop_reason")))
        if source.get("stop_reason") == "refusal":
            state.billing["refusal"] = as_dict(source.get("stop_details")).get("category")
        steps = as_dict_list(as_dict(state.raw_usage).get("iterations"))
        if any(step.get("type") == "fallback_message" for step in steps):
            state.fell_back = True

    def parse_usage(self, raw: Json) -> TokenUsage:
        steps = as_dict_list(raw["iterations"]) if "iterations" in raw else []
        usage = _sum_usage([raw, *(step for step in steps if step.get("type") == "compaction")])
        usage.service_tier = as_str(raw.get("service_tier")) or None
        region, speed = as_str(raw.get("inference_geo")), as_str(raw.get("speed"))
        usage.surcharges = tuple(filter(None, (region, speed)))
        if details := as_dict(raw.get("output_tokens_details")):
            usage.reasoning_tokens = parse_count(details.get("thinking_tokens"))
        if tools := as_dict(raw.get("server_tool_use")):
            usage.web_searches = parse_count(tools.get("web_search_requests"))
            usage.uses = {
                name: count
                for name, count in parse_quantities(tools).items()
                if name != "web_search_requests" and not name.startswith(_TOOLS_WITH_NO_FEE)
            }
        if steps:
            usage.fallback_model, declined = _split_fallback_steps(steps)
            calls = [(model, parts, usage.surcharges) for model, parts in declined]
            calls += [
                (as_str(step.get("model")), [step], (region,) if region else ())
                for step in steps
                if step.get("type") == "advisor_message"
            ]
            usage.delegated = tuple(
                (model, replace(_sum_usage(parts), surcharges=surcharges))
                for model, parts, surcharges in calls
            )
        return usage

    def add_billing_details(self, usage: TokenUsage, state: ResponseParseState) -> TokenUsage:
        if not (state.billing or usage.fallback_model):
            return usage
        _, declined = _split_fallback_steps(
            as_dict_list(as_dict(state.raw_usage).get("iterations"))
        )
        categories = state.billing.get("hops", []) + [None] * len(declined)
        delegated = list(usage.delegated)
        for index in range(len(declined)):
            model, attempt_usage = delegated[index]
            if attempt_usage.output_tokens == 0 and categories[index] in _UNBILLED_REFUSALS:
                delegated[index] = (model, replace(attempt_usage, is_waived=True))
        is_unbilled = state.billing.get("refusal", "none") in _UNBILLED_REFUSALS
        is_waived = is_unbilled and not usage.output_tokens and not state.has_content
        return replace(usage, is_waived=is_waived, delegated=tuple(delegated))

    def build_error_body(self, status: int, code: str, message: str, details: Json) -> Json:
        # After a 402 or 422 of any other type, Claude Code tries older models.
        is_final = code in ("budget_exceeded", "state_not_portable")
        error_type = "billing_error" if is_final else code
        return {
            "type": "error",
            "error": {"type": error_type, "code": code, "message": message, **details},
        }


def parse_fallbacks(body: Json) -> list[Json]:
    """Return Anthropic's `fallbacks`. For `"default"`, the `model` is an empty string."""
    found: list[Json] = []
    for part in list_passthrough_objects(body):
        if part.get("fallbacks") == "default":
            found.append({"model": ""})
        found += [
            entry for entry in as_dict_list(part.get("fallbacks")) if as_str(entry.get("model"))
        ]
    return found


def _split_fallback_steps(steps: list[Json]) -> tuple[str | None, list[tuple[str, list[Json]]]]:
    """Return the fallback model of the top-level usage, and the steps of each earlier model."""
    by_model: dict[str, list[Json]] = {}
    for step in steps:
        if step.get("type") in ("message", "fallback_message"):
            by_model.setdefault(as_str(step.get("model")), []).append(step)
    fell_back = any(step.get("type") == "fallback_message" for step in steps)
    if not fell_back and len(by_model.keys() - {""}) < 2:
        return None, []
    *declined, (served_by, _) = by_model.items()
    return served_by or None, declined


def _read_block(block: Json, state: ResponseParseState) -> None:
    if block.get("type") == "fallback":
        state.fell_back = True
        refusal_categories = state.billing.setdefault("hops", [])
        if len(refusal_categories) < _MAX_FALLBACK_STEPS:
            refusal_categories.append(as_dict(block.get("trigger")).get("category"))
        return
    state.output.append(block)
    if as_str(block.get("text")).strip():
        state.has_content = True
    elif block.get("type") == "tool_use":
        state.finish_reasons.add("tool_call")
    elif block.get("type") == "server_tool_use":
        state.record_occurrence("server_tool")


def _sum_usage(parts: list[Json]) -> TokenUsage:
    counters = [_parse_counters(part) for part in parts]
    uncached, read, written, written_1h, outputs = (
        counters[0] if len(counters) == 1 else map(sum_counts, *counters)
    )
    return TokenUsage(
        input_tokens=None if uncached is None else uncached + (read or 0) + (written or 0),
        output_tokens=outputs,
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=written_1h,
    )


def _parse_counters(raw: Json) -> tuple[int | None, ...]:
    return (
        parse_count(raw.get("input_tokens")),
        parse_count(raw.get("cache_read_input_tokens")),
        parse_count(raw.get("cache_creation_input_tokens")),
        parse_count(as_dict(raw.get("cache_creation")).get("ephemeral_1h_input_tokens")),
        parse_count(raw.get("output_tokens")),
    )
