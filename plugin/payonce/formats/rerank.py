"""Rerank, as Cohere, Voyage, Jina and llama.cpp serve it."""

import re

from payonce.formats.base import ApiFormat
from payonce.formats.parse_state import ResponseParseState
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_dict, parse_count


class RerankFormat(ApiFormat):
    name = "rerank"
    provider_family = "rerank"
    service = "rerank"
    path = re.compile(r"/rerank$")
    prompt_fields = ("documents", "query")
    # Documents are user data with arbitrary fields.
    block_fields = ()

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        state.terminal = True
        state.raw_usage = as_dict(response.get("meta")) | as_dict(response.get("usage")) or None
        state.finish_reasons.add("complete")
        state.has_content = bool(response.get("results") or response.get("data"))

    def parse_usage(self, raw: Json) -> TokenUsage:
        billed = as_dict(raw.get("billed_units"))
        tokens = parse_count(raw.get("total_tokens"), billed.get("total_tokens"))
        return TokenUsage(
            input_tokens=parse_count(raw.get("prompt_tokens"), tokens),
            total_tokens=tokens,
            search_units=parse_count(billed.get("search_units"), raw.get("search_units")),
        )
