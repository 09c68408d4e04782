"""Bedrock InvokeModel and Vertex AI rawPredict."""

import base64
import re

from msgspec.structs import replace

from payonce.formats.anthropic_messages import AnthropicMessages
from payonce.formats.base import ApiFormat, SamplingParams
from payonce.formats.bedrock_converse import BedrockConverse, get_guardrail_usage
from payonce.formats.openai_chat import OpenAIChat
from payonce.formats.parse_state import ResponseParseState
from payonce.formats.uncached import UncachedFormat, mark_complete, select_fields
from payonce.formats.usage import TokenUsage, get_header_counters
from payonce.formats.values import (
    Json,
    as_dict,
    as_dict_list,
    as_str,
    coerce_count,
    parse_count,
    sum_counts,
)
from payonce.formats.vertex_predict import VERTEX_MODEL_PREFIX

_MESSAGES = AnthropicMessages()
_CHAT = OpenAIChat()
_CONVERSE = BedrockConverse()
_METRICS = "amazon-bedrock-invocationMetrics"
# The counter names of Bedrock, Llama and Titan, in that order.
_INPUT_COUNTERS = ("inputTokenCount", "prompt_token_count", "inputTextTokenCount")
_OUTPUT_COUNTERS = ("outputTokenCount", "generation_token_count", "tokenCount")


class VendorNativeFormat(UncachedFormat):
    """The request and the response are in the native format of the model's vendor."""

    prompt_fields = ("messages", "prompt", "inputText", "message", "texts")
    prefix_fields = ("tools", "toolConfig", "system")
    client_tools = OpenAIChat.client_tools

    def get_sampling_params(self, body: Json) -> SamplingParams:
        nested = as_dict(body.get("inferenceConfig") or body.get("textGenerationConfig"))
        names = ("max_tokens", "max_completion_tokens", "max_gen_len", "max_tokens_to_sample")
        nested_names = ("maxTokens", "max_new_tokens", "maxTokenCount")
        limit = parse_count(*map(body.get, names), *map(nested.get, nested_names))
        return SamplingParams(None, coerce_count(body.get("n")) or 1, limit or None)

    def get_fallback_requests(self, body: Json) -> list[Json]:
        return _MESSAGES.get_fallback_requests(body)

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        _read_guardrail_trace(response, state)
        header_counters = get_header_counters(state.billing_headers)
        api_format = _detect_response_format(response)
        if api_format:
            api_format.read_response(response, state)
            state.raw_usage = state.raw_usage or header_counters or None
            return
        results = as_dict_list(response.get("results"))
        counters = select_fields(response, *_INPUT_COUNTERS, *_OUTPUT_COUNTERS)
        if results:
            counters["tokenCount"] = sum_counts(
                *(parse_count(each.get("tokenCount")) for each in results)
            )
        # An embeddings response repeats its input under `images`.
        if isinstance(response.get("images"), list) and "embeddings" not in response:
            counters["images"] = len(response["images"])
        mark_complete(state, counters | header_counters)

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        _read_guardrail_trace(event, state)
        api_format = _detect_response_format(event)
        if api_format:
            api_format.read_event(event, state)
        elif _METRICS not in event:
            state.output.append(event)
        if _METRICS in event and not (state.terminal and state.raw_usage):
            mark_complete(state, state.raw_usage or as_dict(event[_METRICS]))

    def read_done(self, state: ResponseParseState) -> None:
        state.terminal = True

    def parse_usage(self, raw: Json) -> TokenUsage:
        api_format = _detect_usage_format(raw)
        if api_format:
            return api_format.parse_usage(raw)
        if images := parse_count(raw.get("images")):
            return TokenUsage(is_billed_per_unit=True, uses={"output_image": images})
        uncached_tokens = parse_count(*map(raw.get, _INPUT_COUNTERS))
        read = parse_count(raw.get("cacheReadInputTokenCount"))
        written = parse_count(raw.get("cacheWriteInputTokenCount"))
        return TokenUsage(
            input_tokens=None
            if uncached_tokens is None
            else sum_counts(uncached_tokens, read, written),
            output_tokens=parse_count(*map(raw.get, _OUTPUT_COUNTERS)),
            cache_read_tokens=read,
            cache_write_tokens=written,
        )

    def add_billing_details(self, usage: TokenUsage, state: ResponseParseState) -> TokenUsage:
        api_format = _detect_usage_format(state.raw_usage or {})
        if api_format:
            usage = api_format.add_billing_details(usage, state)
        guardrail_usage = get_guardrail_usage(state.billing.get("invoke_guardrail", {}))
        return replace(usage, delegated=usage.delegated + guardrail_usage)


class BedrockInvoke(VendorNativeFormat):
    name = "bedrock_invoke"
    provider_family = "bedrock"
    provider = "bedrock"
    path = re.compile(r"/model/(?P<model>[^.:]+[.:].+)/invoke(?P<stream>-with-response-stream)?$")

    def decode_response(self, document: bytes) -> object:
        """Each event of a stream is wrapped in base64."""
        event = super().decode_response(document)
        wrapped = as_str(as_dict(event).get("bytes"))
        return super().decode_response(base64.b64decode(wrapped)) if wrapped else event

    def build_error_body(self, status: int, code: str, message: str, details: Json) -> Json:
        return _CONVERSE.build_error_body(status, code, message, details)


class VertexRawPredict(VendorNativeFormat):
    name = "vertex_raw_predict"
    provider_family = "vertex_ai"
    provider = "vertex_ai"
    path = re.compile(VERTEX_MODEL_PREFIX + r"(?P<model>[^/]+):(?:r|(?P<stream>streamR))awPredict$")

    def build_error_body(self, status: int, code: str, message: str, details: Json) -> Json:
        return _MESSAGES.build_error_body(status, code, message, details)


def _read_guardrail_trace(response: Json, state: ResponseParseState) -> None:
    if trace := as_dict(as_dict(response.get("amazon-bedrock-trace")).get("guardrail")):
        state.billing["invoke_guardrail"] = trace


def _detect_response_format(response: Json) -> ApiFormat | None:
    if as_str(response.get("type")).startswith(("message", "content_block", "ping")):
        return _MESSAGES
    if "choices" in response:
        return _CHAT
    return _CONVERSE if "stopReason" in response else None


def _detect_usage_format(raw: Json) -> ApiFormat | None:
    if "prompt_tokens" in raw:
        return _CHAT
    if "input_tokens" in raw:
        return _MESSAGES
    return _CONVERSE if "inputTokens" in raw else None
