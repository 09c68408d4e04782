"""OpenAI Chat Completions and compatible servers."""

import re
from types import NoneType
from typing import Any, ClassVar

from msgspec import Struct, ValidationError, convert
from msgspec.json import Decoder
from msgspec.structs import replace

from payonce.formats.anthropic_messages import AnthropicMessages, parse_fallbacks
from payonce.formats.base import ApiFormat, has_media_modality, parse_output_format
from payonce.formats.blocks import add_cache_control
from payonce.formats.models import is_claude
from payonce.formats.parse_state import FinishReason, ResponseParseState
from payonce.formats.usage import TokenUsage, parse_dollars
from payonce.formats.values import (
    Count,
    InvalidBodyError,
    Json,
    as_dict,
    as_dict_list,
    as_str,
    parse_count,
    sum_counts,
)

_CACHE_READS = (
    "prompt_cache_hit_tokens",
    "num_cached_tokens",
    "cached_tokens",
    "cache_read_input_tokens",
)
# Compatible servers return their own term for `stop`: `eos` at Together, `eos_token` in TGI.
_NATIVE_STOPS = ("stop", "end_turn", "stop_sequence", "complete", "completed", "eos", "eos_token")
# A message with no other field is plain text, as nearly every event of a stream is.
_TEXT_FIELDS = frozenset({"role", "content", "reasoning_content", "reasoning"})
_TOOL_CALL_FIELDS = _TEXT_FIELDS | {"refusal", "tool_calls"}


class _TextChoice(Struct, forbid_unknown_fields=True, gc=False):
    delta: Json
    index: Count = 0
    finish_reason: None = None
    logprobs: None = None


class _TextChunk(Struct, forbid_unknown_fields=True, gc=False):
    """A stream event that only appends text, reasoning or tool arguments to one choice."""

    choices: tuple[_TextChoice]
    id: str = ""
    object: str = ""
    created: int = 0
    model: str = ""
    service_tier: str | None = None
    system_fingerprint: str | None = None
    obfuscation: str = ""
    usage: None = None


class _PromptDetails(Struct, forbid_unknown_fields=True, frozen=True):
    cached_tokens: Count | None = None
    audio_tokens: Count | None = None


class _CompletionDetails(Struct, forbid_unknown_fields=True, frozen=True):
    reasoning_tokens: Count | None = None
    audio_tokens: Count | None = None
    accepted_prediction_tokens: Count | None = None
    rejected_prediction_tokens: Count | None = None


class _StandardUsage(Struct, forbid_unknown_fields=True):
    """A usage object without the extensions of compatible servers."""

    prompt_tokens: Count
    completion_tokens: Count
    total_tokens: Count
    prompt_tokens_details: _PromptDetails = _PromptDetails()
    completion_tokens_details: _CompletionDetails = _CompletionDetails()


_decode_text_chunk = Decoder(_TextChunk).decode


class OpenAIChat(ApiFormat):
    name = "openai_chat"
    provider_family = "openai"
    path = re.compile(r"/chat/completions$")
    prompt_fields: ClassVar[tuple[str, ...]] = ("messages",)
    prefix_fields: ClassVar[tuple[str, ...]] = ("tools", "functions")
    limit_fields = ("max_completion_tokens", "max_tokens")
    choice_fields = ("n", "best_of")
    history_fields = ("previous_response_id", "conversation", "cachedContent", "cached_content")
    state_fields = ("container",)
    live_fields = (
        *("web_search_options", "search_parameters", "plugins", "data_sources"),
        *("enable_search", "mcp_servers", "vector_store_ids"),
    )
    # Gateways forward Anthropic's client tools.
    client_tools = ("function", *AnthropicMessages.client_tools)
    default_hint = "prompt_cache_key"
    requires_include_usage = True
    finish_reasons: ClassVar[dict[str, FinishReason]] = {
        **dict.fromkeys(_NATIVE_STOPS, "complete"),
        "length": "truncated",
        "model_length": "truncated",
        "max_tokens": "truncated",
        "content_filter": "refused",
        "tool_calls": "tool_call",
        "function_call": "tool_call",
        "tool_use": "tool_call",
        "error": "error",
    }

    def validate_request(self, body: Json) -> None:
        super().validate_request(body)
        if not isinstance(body.get("messages"), (list, NoneType)):
            raise InvalidBodyError("`messages` must be a list")

    def get_block_pointer(self, block: Json) -> str | None:
        return "audio.id" if "audio" in block and as_dict(block["audio"]).get("id") else None

    def has_live_field(self, body: Json) -> bool:
        venice = as_dict(body.get("venice_parameters")).get("enable_web_search")
        return venice in ("on", "auto") or super().has_live_field(body)

    def is_server_tool(self, tool: Json) -> bool:
        if "type" in tool or "function" in tool or "input_schema" in tool:
            return super().is_server_tool(tool)
        # Gemini's native tools pass through this format without a `type`.
        return not ("functionDeclarations" in tool or "function_declarations" in tool)

    def get_fallback_requests(self, body: Json) -> list[Json]:
        found = super().get_fallback_requests(body) + parse_fallbacks(
            as_dict(body.get("extra_body"))
        )
        if "fallbacks" in body and is_claude(as_str(body.get("model"))):
            # A top-level `fallbacks` may be a gateway option, unless both models are Claude.
            listed = parse_fallbacks({"fallbacks": body["fallbacks"]})
            found += [each for each in listed if not each["model"] or is_claude(each["model"])]
        return found

    def has_media_output(self, body: Json) -> bool:
        return has_media_modality(body.get("modalities"))

    def get_json_schema(self, body: Json) -> Json | None:
        return parse_output_format(body.get("response_format"))

    def get_output_texts(self, event: Json) -> list[tuple[int, str]]:
        texts = []
        for choice in as_dict_list(event.get("choices")):
            content = as_dict(choice.get("message") or choice.get("delta")).get("content")
            parts = as_dict_list(content) or [{"text": content or choice.get("text")}]
            texts += [
                (parse_count(choice.get("index")) or 0, as_str(part.get("text"))) for part in parts
            ]
        return texts

    def get_prompt_prefix(self, body: Json) -> list[Any]:
        prefix, messages = super().get_prompt_prefix(body), body.get("messages")
        for message in messages if isinstance(messages, list) else ():
            if not isinstance(message, dict) or message.get("role") not in ("system", "developer"):
                break
            prefix.append(message)
        return prefix

    def add_cache_breakpoint(
        self, field: str, part: Json, marker: Json, model: str
    ) -> list[Json] | None:
        if part.get("role") == "tool":
            # Gateways put it on the `tool_result` block. Anthropic rejects it inside that block.
            return [{**part, "cache_control": marker}]
        return add_cache_control(field, part, marker)

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        self.read_event(response, state)
        state.terminal = True

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        if usage := event.get("usage") or as_dict(event.get("x_groq")).get("usage"):
            state.raw_usage = as_dict(usage)
            state.service_tier = as_str(event.get("service_tier")) or None
            state.billing["cost"] = event.get("cost")
        for choice in as_dict_list(event.get("choices")):
            self._read_choice(choice, state)
            # Kimi reports usage here.
            if "usage" in choice and not usage:
                state.raw_usage = as_dict(choice["usage"]) or state.raw_usage

    def read_text_event(self, data: bytes, state: ResponseParseState) -> bool:
        try:
            (choice,) = _decode_text_chunk(data).choices
        except (ValueError, RecursionError):
            return False
        text = choice.delta.get("content")
        if type(text) is not str or len(choice.delta) > 1:
            self._read_choice({"delta": choice.delta, "index": choice.index}, state)
            return True
        state.output.append(text)
        if text and not text.isspace():
            state.has_content = True
            state.unfinished_choices.add(choice.index)
        return True

    def _read_choice(self, choice: Json, state: ResponseParseState) -> None:
        message = as_dict(choice.get("message") or choice.get("delta"))
        index = parse_count(choice.get("index")) or 0
        content = message.get("content") or choice.get("text")
        state.output.append(message or content)
        if content and not as_str(content).isspace():
            state.has_content = True
            state.unfinished_choices.add(index)
        if not _TEXT_FIELDS.issuperset(message):
            _read_non_text_fields(message, state)
        if choice.get("error"):
            state.finish_reasons.add("error")
        if reason := choice.get("finish_reason"):
            state.unfinished_choices.discard(index)
            state.finish_reasons.add(self.map_finish_reason(as_str(reason).lower()))
            # LiteLLM turns a reason that it does not know, or an error, into `stop`.
            native = as_dict(choice.get("provider_specific_fields")).get("native_finish_reason")
            if native and reason == "stop" and as_str(native).lower() not in _NATIVE_STOPS:
                state.finish_reasons.add("incomplete")

    def read_done(self, state: ResponseParseState) -> None:
        state.terminal = True

    def parse_usage(self, raw: Json) -> TokenUsage:
        if standard_usage := _parse_standard_usage(raw):
            return standard_usage
        inputs = as_dict(raw.get("prompt_tokens_details"))
        outputs = as_dict(raw.get("completion_tokens_details"))
        prompt = parse_count(raw.get("prompt_tokens"))
        completion = parse_count(raw.get("completion_tokens"))
        reported_total = parse_count(raw.get("total_tokens"))
        audio = parse_count(inputs.get("audio_tokens"))
        reasoning = parse_count(outputs.get("reasoning_tokens"))
        is_perplexity = "citation_tokens" in raw or "num_search_queries" in raw
        if prompt is not None and completion is not None and reported_total is not None:
            # Some servers count audio (Mistral) or reasoning (xAI, Gemini) in the total alone.
            rest = max(reported_total - prompt - completion, 0)
            if rest == audio:
                prompt += rest
            else:
                completion += rest
        if is_perplexity and reasoning is None and completion is not None:
            reasoning = parse_count(raw.get("reasoning_tokens"))
            if completion == raw.get("completion_tokens"):
                # Perplexity excludes reasoning from both `completion_tokens` and the total.
                completion += reasoning or 0
                reported_total = sum_counts(prompt, completion)
        writes = as_dict(inputs.get("cache_creation_token_details") or raw.get("cache_creation"))
        tools = as_dict(raw.get("server_tool_use") or raw.get("server_tool_use_details"))
        return TokenUsage(
            input_tokens=prompt,
            output_tokens=completion,
            total_tokens=reported_total,
            cache_read_tokens=parse_count(inputs.get("cached_tokens"), *map(raw.get, _CACHE_READS)),
            cache_write_tokens=parse_count(
                inputs.get("cache_write_tokens"),
                inputs.get("cache_creation_tokens"),
                inputs.get("cache_creation_input_tokens"),
                raw.get("cache_creation_input_tokens"),
            ),
            cache_write_1h_tokens=parse_count(writes.get("ephemeral_1h_input_tokens")),
            reasoning_tokens=reasoning,
            audio_input_tokens=audio,
            audio_output_tokens=parse_count(outputs.get("audio_tokens")),
            image_output_tokens=parse_count(outputs.get("image_tokens")),
            video_output_tokens=parse_count(outputs.get("video_tokens")),
            citation_tokens=parse_count(raw.get("citation_tokens")),
            web_searches=parse_count(
                tools.get("web_search_requests"),
                inputs.get("web_search_requests"),
                raw.get("num_search_queries"),
                as_dict(raw.get("server_side_tool_usage_details")).get("web_search_calls"),
            ),
            search_context_size=as_str(raw.get("search_context_size"))[:20] or None,
            surcharges=tuple(filter(None, map(as_str, map(raw.get, ("inference_geo", "speed"))))),
            explicit_cache=inputs.get("cache_type") == "ephemeral",
        )

    def add_billing_details(self, usage: TokenUsage, state: ResponseParseState) -> TokenUsage:
        if not (state.billing.get("cost") or state.occurrences):
            return usage
        # Venice reports `cost` outside the usage object.
        cost = parse_dollars(as_dict(state.billing.get("cost")).get("usd"))
        if cost:
            usage = replace(usage, reported_cost=cost)
        if usage.web_searches is None and (searches := state.count_occurrences("web_search")):
            usage = replace(usage, web_searches=searches)
        if not usage.image_output_tokens and (images := state.count_occurrences("image")):
            usage = replace(usage, uses=usage.uses | {"output_image": images})
        return usage


def _parse_standard_usage(raw: Json) -> TokenUsage | None:
    """Fast path of `parse_usage`. Return None for any other shape, or an inconsistent total."""
    try:
        usage = convert(raw, _StandardUsage)
    except ValidationError:
        return None
    if usage.total_tokens != usage.prompt_tokens + usage.completion_tokens:
        return None
    return TokenUsage(
        input_tokens=usage.prompt_tokens,
        output_tokens=usage.completion_tokens,
        total_tokens=usage.total_tokens,
        cache_read_tokens=usage.prompt_tokens_details.cached_tokens,
        audio_input_tokens=usage.prompt_tokens_details.audio_tokens,
        reasoning_tokens=usage.completion_tokens_details.reasoning_tokens,
        audio_output_tokens=usage.completion_tokens_details.audio_tokens,
    )


def _read_non_text_fields(message: Json, state: ResponseParseState) -> None:
    if message.get("refusal"):
        state.finish_reasons.add("refused")
    if message.get("tool_calls") or as_dict(message.get("function_call")).get("name"):
        state.finish_reasons.add("tool_call")
    if _TOOL_CALL_FIELDS.issuperset(message):
        return
    if message.get("images") or as_dict(message.get("audio")).get("data"):
        state.finish_reasons.add("media")
    for _ in as_dict_list(message.get("images")):
        state.record_occurrence("image", state.count_occurrences("image"))
    if any(each.get("type") == "url_citation" for each in as_dict_list(message.get("annotations"))):
        state.record_occurrence("web_search")
    # Groq lists the tools that it ran.
    for tool in as_dict_list(message.get("executed_tools")):
        if "search" in as_str(tool.get("type")):
            state.record_occurrence("web_search", tool.get("index"))


def add_stream_usage_option(body: Json) -> Json | None:
    """Return a copy of `body` with `include_usage`, or None if it is already set."""
    options = as_dict(body.get("stream_options"))
    if options.get("include_usage"):
        return None
    return {**body, "stream_options": {**options, "include_usage": True}}


def is_usage_only(event: Json) -> bool:
    return (
        bool(event.get("usage"))
        and not event.get("error")
        and not any(
            choice.get("finish_reason")
            or choice.get("text")
            or any(as_dict(choice.get("delta")).values())
            for choice in as_dict_list(event.get("choices"))
        )
    )
