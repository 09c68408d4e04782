"""Ollama's native routes."""

import re

from payonce.formats.base import SamplingParams
from payonce.formats.framing import JsonObjects, StreamFraming
from payonce.formats.parse_state import ResponseParseState
from payonce.formats.uncached import UncachedFormat, mark_complete, select_fields
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_dict, parse_count

_OLLAMA_COUNTERS = ("prompt_eval_count", "prompt_eval_cached_count", "eval_count")


class OllamaRoute(UncachedFormat):
    provider_family = "ollama"
    provider = "ollama"
    has_ambiguous_path = True

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        mark_complete(state, select_fields(response, *_OLLAMA_COUNTERS))

    def parse_usage(self, raw: Json) -> TokenUsage:
        inputs, cached, outputs = (parse_count(raw.get(name)) for name in _OLLAMA_COUNTERS)
        return TokenUsage(input_tokens=inputs, output_tokens=outputs, cache_read_tokens=cached)

    def build_error_body(self, status: int, code: str, message: str, details: Json) -> Json:
        return {"error": message, "code": code, **details}


class OllamaChat(OllamaRoute):
    name = "ollama_chat"
    path = re.compile(r"/api/(chat|generate)$")
    prompt_fields = ("messages", "prompt")
    prefix_fields = ("tools", "system")
    identifying_fields = (("model", "messages"), ("model", "prompt"))

    def get_sampling_params(self, body: Json) -> SamplingParams:
        return SamplingParams(
            None, 1, parse_count(as_dict(body.get("options")).get("num_predict")) or None
        )

    def select_framing(self, first_bytes: bytes) -> StreamFraming | None:
        return (
            JsonObjects() if first_bytes.startswith(b"{") else super().select_framing(first_bytes)
        )

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        state.output.append(event.get("message") or select_fields(event, "response", "thinking"))
        if event.get("done") is True:
            self.read_response(event, state)


class OllamaEmbed(OllamaRoute):
    name = "ollama_embed"
    service = "embedding"
    path = re.compile(r"/api/embed$")
    prompt_fields = ("input",)
    identifying_fields = (("model", "input"),)


class OllamaEmbeddings(OllamaEmbed):
    """Ollama's older route. With `input` in the body, the path is OpenAI's under a prefix."""

    name = "ollama_embeddings"
    path = re.compile(r"/api/embeddings$")
    prompt_fields = ("prompt",)
    identifying_fields = (("model", "prompt"),)

    def matches_body(self, body: Json) -> bool:
        return "input" not in body and super().matches_body(body)
