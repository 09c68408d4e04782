"""Routes whose response may report usage in any known format."""

import re
from typing import ClassVar

from msgspec.structs import replace

from payonce.formats.anthropic_messages import AnthropicMessages
from payonce.formats.base import ApiFormat, SamplingParams, ServiceType
from payonce.formats.bedrock_converse import BedrockConverse
from payonce.formats.cohere import CohereChat
from payonce.formats.framing import JsonObjects, OpaqueBody, StreamFraming
from payonce.formats.gemini_generate import GeminiGenerateContent
from payonce.formats.gemini_interactions import GeminiInteractions
from payonce.formats.llama_cpp import LlamaCompletion
from payonce.formats.ollama import OllamaChat
from payonce.formats.openai_chat import OpenAIChat
from payonce.formats.openai_responses import OpenAIResponses
from payonce.formats.parse_state import ResponseParseState
from payonce.formats.rerank import RerankFormat
from payonce.formats.uncached import UncachedFormat, mark_complete, select_fields
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_dict, as_str, parse_count

_CHAT = OpenAIChat()
# The first of these fields that a usage object has identifies its format.
_FORMAT_BY_USAGE_FIELD: dict[str, ApiFormat] = {
    "prompt_tokens": _CHAT,
    "input_tokens_details": OpenAIResponses(),
    "input_tokens": AnthropicMessages(),
    "promptTokenCount": GeminiGenerateContent(),
    "total_input_tokens": GeminiInteractions(),
    "inputTokens": BedrockConverse(),
    "prompt_eval_count": OllamaChat(),
    "tokens_evaluated": LlamaCompletion(),
    "billed_units": CohereChat(),
    "total_tokens": RerankFormat(),
}
_ENVELOPE_FIELDS = ("response", "message", "interaction")
_TOP_LEVEL_COUNTERS = ("prompt_eval_count", "eval_count", "tokens_evaluated", "tokens_predicted")
_SGLANG_COUNTERS = ("prompt_tokens", "completion_tokens", "cached_tokens")
_SSE_PREFIXES = (b"data:", b"event:", b"id:", b"retry:", b":")
_OUTPUT_TOKENS_PER_QUESTION = 100


class GenericFormat(UncachedFormat):
    provider_family = "other"
    terminates_on_close = True

    def select_framing(self, first_bytes: bytes) -> StreamFraming | None:
        if first_bytes.startswith(b"{"):
            return JsonObjects()
        return (
            super().select_framing(first_bytes)
            if first_bytes.startswith((b"[", *_SSE_PREFIXES))
            else OpaqueBody()
        )

    def decode_response(self, document: bytes) -> object:
        """An empty body, as in a 204, is a complete response."""
        return super().decode_response(document or b"{}")

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        mark_complete(state, find_usage(response))

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        if "choices" in event:
            _CHAT.read_event(event, state)
            if not event.get("usage"):
                return
        state.has_content = True
        state.unfinished_choices.clear()
        state.finish_reasons.add("complete")
        # A stream's counters are cumulative, so the latest value of each replaces the earlier one.
        if usage := find_usage(event) or _sum_sglang_usage(as_dict(event.get("meta_info")), state):
            state.raw_usage = (state.raw_usage or {}) | usage

    def read_done(self, state: ResponseParseState) -> None:
        state.terminal = True

    def parse_usage(self, raw: Json) -> TokenUsage:
        for field, api_format in _FORMAT_BY_USAGE_FIELD.items():
            if field in raw:
                usage = api_format.parse_usage(raw)
                # A total lets usage with no output counter be priced by its input.
                return replace(
                    usage, total_tokens=parse_count(usage.total_tokens, usage.input_tokens)
                )
        return TokenUsage()


class UnknownRoute(GenericFormat):
    """A route of a proxied upstream that has no format and is not known to be free."""

    name = "unknown_route"
    # Matches no path: `find_endpoint` receives this format as its default.
    path = re.compile(r"(?!)")
    # No estimate: `get_worst_case_usages` returns an empty list.
    service: ClassVar[ServiceType] = "media"
    prompt_fields = ()

    def matches_body(self, body: Json) -> bool:
        return True


class UnknownAppRoute(UnknownRoute):
    """The same for `payonce serve --app`, where most routes are not model calls."""

    has_ambiguous_path = True

    def matches_body(self, body: Json) -> bool:
        return bool(as_str(body.get("model")))


class SageMakerInvocations(GenericFormat):
    """The SageMaker route of vLLM and SGLang. It accepts the body of any OpenAI route."""

    name = "invocations"
    path = re.compile(r"/invocations$")
    has_ambiguous_path = True
    identifying_fields = (("model",), ("messages",), ("prompt", "max_tokens"), ("prompt", "stream"))
    prompt_fields = ("messages", "prompt", "input")
    prefix_fields = OpenAIChat.prefix_fields
    limit_fields = OpenAIChat.limit_fields
    choice_fields = OpenAIChat.choice_fields
    requires_include_usage = True


class DecisionsFormat(GenericFormat):
    """Typed questions about one input, as served by OpenAI, Google, vLLM and llama.cpp."""

    name = "decisions"
    path = re.compile(r"/(decisions|systemone)$")
    has_ambiguous_path = True
    identifying_fields = (("model", "questions"),)
    prompt_fields = ("input", "state", "questions")

    def get_sampling_params(self, body: Json) -> SamplingParams:
        questions = body.get("questions")
        question_count = len(questions) if isinstance(questions, list | dict) else 1
        return SamplingParams(None, 1, question_count * _OUTPUT_TOKENS_PER_QUESTION)

    def add_billing_details(self, usage: TokenUsage, state: ResponseParseState) -> TokenUsage:
        """The price table lists this route's rates as a tier: `output_cost_per_token_decisions`."""
        return replace(usage, service_tier="decisions")


def find_usage(event: Json) -> Json:
    """Return the non-null usage fields of a response or stream event, or an empty dict."""
    for source in (event, *(as_dict(event.get(field)) for field in _ENVELOPE_FIELDS)):
        usage = as_dict(source.get("usage") or source.get("usageMetadata"))
        if usage:
            return select_fields(usage, *usage)
    return select_fields(event, *_TOP_LEVEL_COUNTERS) or select_fields(
        as_dict(event.get("meta")), "billed_units"
    )


def _sum_sglang_usage(meta_info: Json, state: ResponseParseState) -> Json:
    """SGLang reports cumulative counters for each sequence of a batch, under the sequence's id."""
    latest = {
        name: parse_count(meta_info[name]) or 0
        for name in select_fields(meta_info, *_SGLANG_COUNTERS)
    }
    if not latest:
        return {}
    previous = state.billing.setdefault("sequences", {}).setdefault(as_str(meta_info.get("id")), {})
    totals = {
        name: (parse_count(as_dict(state.raw_usage).get(name)) or 0)
        + tokens
        - previous.get(name, 0)
        for name, tokens in latest.items()
    }
    previous.update(latest)
    return totals
