"""Vertex AI predict: embeddings and Imagen."""

import re

from payonce.formats.openai_media import MediaRoute
from payonce.formats.parse_state import ResponseParseState
from payonce.formats.tokens import estimate_text_tokens
from payonce.formats.uncached import mark_complete
from payonce.formats.usage import TokenUsage
from payonce.formats.values import (
    Json,
    as_dict,
    as_dict_list,
    as_str,
    coerce_count,
    parse_count,
    sum_counts,
)

VERTEX_MODEL_PREFIX = r"(?:/publishers/[^/]+/models|/locations/[^/]+/endpoints)/(?!count-tokens)"


_IMAGEN_DEFAULT_IMAGE_COUNT = 4


class VertexPredict(MediaRoute):
    """Other servers also use `/models/NAME:predict`, so the path must identify Google."""

    name = "vertex_predict"
    provider_family = "vertex_ai"
    provider = "vertex_ai"
    path = re.compile(rf"(?:{VERTEX_MODEL_PREFIX}|/models/(?=imagen-))(?P<model>[^/]+):predict$")
    prompt_fields = ("instances",)

    def get_worst_case_usages(self, body: Json) -> list[TokenUsage]:
        instances = as_dict_list(body.get("instances"))
        texts = (as_str(each.get(name)) for each in instances for name in ("content", "text"))
        each = (
            coerce_count(as_dict(body.get("parameters")).get("sampleCount"))
            or _IMAGEN_DEFAULT_IMAGE_COUNT
        )
        return [
            TokenUsage(input_tokens=sum(map(estimate_text_tokens, texts)), output_tokens=0),
            TokenUsage(
                is_billed_per_unit=True, uses={"output_image": each * max(len(instances), 1)}
            ),
        ]

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        predictions = as_dict_list(response.get("predictions"))
        statistics = (
            as_dict(as_dict(each.get("embeddings")).get("statistics")) for each in predictions
        )
        counters = {
            "token_count": sum_counts(
                *(parse_count(each.get("token_count")) for each in statistics)
            ),
            "images": sum(
                as_str(each.get("mimeType")).startswith("image/") for each in predictions
            ),
        }
        mark_complete(state, {name: n for name, n in counters.items() if n})

    def parse_usage(self, raw: Json) -> TokenUsage:
        if images := parse_count(raw.get("images")):
            return TokenUsage(is_billed_per_unit=True, uses={"output_image": images})
        tokens = parse_count(raw.get("token_count"))
        return TokenUsage(input_tokens=tokens, total_tokens=tokens)
