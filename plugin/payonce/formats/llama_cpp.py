"""llama.cpp's native routes."""

import re

from payonce.formats.parse_state import ResponseParseState
from payonce.formats.rerank import RerankFormat
from payonce.formats.uncached import UncachedFormat, mark_complete, select_fields
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_dict, parse_count


class LlamaRoute(UncachedFormat):
    provider_family = "llama_cpp"
    has_ambiguous_path = True

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        counters = select_fields(response, "tokens_evaluated", "tokens_predicted")
        mark_complete(state, counters | select_fields(as_dict(response.get("timings")), "cache_n"))

    def parse_usage(self, raw: Json) -> TokenUsage:
        return TokenUsage(
            input_tokens=parse_count(raw.get("tokens_evaluated")),
            output_tokens=parse_count(raw.get("tokens_predicted")),
            cache_read_tokens=parse_count(raw.get("cache_n")),
        )


class LlamaCompletion(LlamaRoute):
    name = "llama_cpp_completion"
    path = re.compile(r"/(completion|infill)$")
    prompt_fields = ("prompt", "input_prefix", "input_suffix", "input_extra")
    limit_fields = ("n_predict", "max_tokens")
    choice_fields = ("n_cmpl", "n")
    identifying_fields = (("prompt",), ("input_prefix",), ("input_suffix",))

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        state.output.append(event.get("content"))
        if event.get("stop") is not True:
            return
        # A list of prompts gets one last event for each.
        previous = state.raw_usage or {}
        self.read_response(event, state)
        latest = state.raw_usage or {}
        if latest is not previous:
            state.raw_usage = {
                name: (parse_count(tokens) or 0) + (parse_count(previous.get(name)) or 0)
                for name, tokens in latest.items()
            }


class LlamaEmbedding(LlamaRoute):
    name = "llama_cpp_embedding"
    service = "embedding"
    path = re.compile(r"/embedding$")
    prompt_fields = ("content", "input")
    identifying_fields = (("content",), ("input",))


class LlamaRerank(UncachedFormat, RerankFormat):
    name = "llama_cpp_rerank"
    path = re.compile(r"/reranking$")
    has_ambiguous_path = True
    identifying_fields = (("query", "documents"), ("query", "texts"))
