"""Gemini embedContent and batchEmbedContents."""

import re

from payonce.formats.gemini_generate import parse_modality_tokens
from payonce.formats.parse_state import ResponseParseState
from payonce.formats.uncached import UncachedFormat, mark_complete
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_dict, parse_count


class GeminiEmbed(UncachedFormat):
    name = "gemini_embed"
    provider_family = "gemini"
    service = "embedding"
    path = re.compile(r"/models/(?P<model>[^/]+):(embedContent|batchEmbedContents)$")
    prompt_fields = ("requests", "content")

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        mark_complete(state, as_dict(response.get("usageMetadata")))

    def parse_usage(self, raw: Json) -> TokenUsage:
        details = raw.get("promptTokenDetails") or raw.get("promptTokensDetails")
        input_tokens = parse_count(raw.get("promptTokenCount"))
        return TokenUsage(input_tokens=input_tokens, **parse_modality_tokens(details, None, None))
