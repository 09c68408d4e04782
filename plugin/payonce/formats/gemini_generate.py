"""Gemini generateContent, on the Gemini API and Vertex AI. Fields are in camel or snake case."""

import re
from typing import ClassVar

from msgspec.structs import replace

from payonce.formats.base import ApiFormat, has_media_modality
from payonce.formats.parse_state import FinishReason, ResponseParseState
from payonce.formats.usage import TokenUsage, parse_quantities
from payonce.formats.values import Json, as_dict, as_dict_list, as_str, parse_count, sum_counts

_CLIENT_TOOLS = ("functionDeclarations", "function_declarations", "computerUse", "computer_use")
_REFUSALS = (
    *("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
    *("IMAGE_SAFETY", "IMAGE_RECITATION", "IMAGE_PROHIBITED_CONTENT"),
)


class GeminiGenerateContent(ApiFormat):
    name = "gemini_generate"
    provider_family = "gemini"
    path = re.compile(
        r"/(?:models|tunedModels|endpoints)/(?P<model>.+):(?:g|(?P<stream>streamG))enerateContent$"
    )
    prompt_fields = ("contents",)
    prefix_fields = ("tools", "systemInstruction", "system_instruction")
    sampling_fields = ("generationConfig", "generation_config")
    limit_fields = ("maxOutputTokens", "max_output_tokens")
    choice_fields = ("candidateCount", "candidate_count")
    history_fields = ("cachedContent", "cached_content")
    state_fields = ("continuationToken", "continuation_token")
    terminates_on_close = True
    finish_reasons: ClassVar[dict[str, FinishReason]] = {
        "STOP": "complete",
        "MAX_TOKENS": "truncated",
        "CONTINUATION": "truncated",
        **dict.fromkeys(_REFUSALS, "refused"),
    }

    def is_server_tool(self, tool: Json) -> bool:
        return any(value is not None and name not in _CLIENT_TOOLS for name, value in tool.items())

    def has_media_output(self, body: Json) -> bool:
        return any(
            has_media_modality(as_dict(body.get(config)).get(name))
            for config in self.sampling_fields
            for name in ("responseModalities", "response_modalities")
        )

    def get_json_schema(self, body: Json) -> Json | None:
        config = as_dict(body.get("generationConfig") or body.get("generation_config"))
        mime_type = config.get("responseMimeType") or config.get("response_mime_type")
        if mime_type != "application/json":
            return None
        # `responseSchema` is an OpenAPI schema, so it requires only valid JSON here.
        return as_dict(config.get("responseJsonSchema") or config.get("response_json_schema"))

    def get_output_texts(self, event: Json) -> list[tuple[int, str]]:
        return [
            (parse_count(candidate.get("index")) or 0, as_str(part.get("text")))
            for candidate in as_dict_list(event.get("candidates"))
            for part in as_dict_list(as_dict(candidate.get("content")).get("parts"))
            if not part.get("thought")
        ]

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        self.read_event(response, state)
        state.terminal = True

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        state.raw_usage = as_dict(event.get("usageMetadata")) or state.raw_usage
        if as_dict(event.get("promptFeedback")).get("blockReason"):
            state.finish_reasons.add("refused")
        for candidate in as_dict_list(event.get("candidates")):
            index = parse_count(candidate.get("index")) or 0
            for part in as_dict_list(as_dict(candidate.get("content")).get("parts")):
                _read_part(part, index, state)
            if "groundingMetadata" in candidate:
                _read_grounding(as_dict(candidate["groundingMetadata"]), state)
            if as_dict(candidate.get("urlContextMetadata")).get("urlMetadata"):
                state.record_occurrence("tool_with_billed_tokens")
            if reason := candidate.get("finishReason"):
                state.unfinished_choices.discard(index)
                state.finish_reasons.add(self.map_finish_reason(reason))

    def parse_usage(self, raw: Json) -> TokenUsage:
        thoughts = parse_count(raw.get("thoughtsTokenCount"))
        traffic = as_str(raw.get("trafficType")).removeprefix("ON_DEMAND").strip("_")
        return TokenUsage(
            input_tokens=sum_counts(
                parse_count(raw.get("promptTokenCount")),
                parse_count(raw.get("toolUsePromptTokenCount")),
            ),
            output_tokens=sum_counts(parse_count(raw.get("candidatesTokenCount")), thoughts),
            total_tokens=parse_count(raw.get("totalTokenCount")),
            cache_read_tokens=parse_count(raw.get("cachedContentTokenCount")),
            reasoning_tokens=thoughts,
            service_tier=(as_str(raw.get("serviceTier")) or traffic).lower() or None,
            **parse_modality_tokens(
                raw.get("promptTokensDetails"),
                raw.get("cacheTokensDetails"),
                raw.get("candidatesTokensDetails"),
            ),
        )

    def add_billing_details(self, usage: TokenUsage, state: ResponseParseState) -> TokenUsage:
        if not state.occurrences:
            return usage
        searches = state.count_occurrences("search_call") or state.count_occurrences("search_query")
        maps = max(state.count_occurrences("maps_query"), state.count_occurrences("maps"))
        uses = {"maps": maps, "file_search": state.count_occurrences("retrieval")}
        free_tokens = None
        if not state.count_occurrences("tool_with_billed_tokens"):
            if searches or maps:
                free_tokens = parse_count(as_dict(state.raw_usage).get("toolUsePromptTokenCount"))
            if not (
                usage.image_output_tokens or usage.audio_output_tokens or usage.video_output_tokens
            ):
                uses["output_image"] = state.count_occurrences("media")
        return replace(
            usage,
            web_searches=searches or None,
            uses=usage.uses | parse_quantities(uses),
            free_input_tokens=free_tokens,
        )

    def build_error_body(self, status: int, code: str, message: str, details: Json) -> Json:
        return {
            "error": {
                "code": status,
                "message": message,
                "status": code,
                "details": [{"reason": code, **details}],
            }
        }


def parse_modality_tokens(inputs: object, cached: object, outputs: object) -> Json:
    """Return the media fields of `TokenUsage` from Gemini's lists of tokens by modality."""
    fields: Json = {}
    for rows, name in ((inputs, "{}_input"), (cached, "cached_{}"), (outputs, "{}_output")):
        for row in as_dict_list(rows):
            modality = as_str(row.get("modality")).lower()
            if modality in ("audio", "image", "video"):
                tokens = parse_count(row.get("tokenCount"), row.get("tokens"))
                fields[f"{name.format(modality)}_tokens"] = tokens
    return fields


def _read_part(part: Json, choice: int, state: ResponseParseState) -> None:
    state.output.append(part)
    if part.get("functionCall"):
        state.finish_reasons.add("tool_call")
    elif as_str(part.get("text")).strip() and not part.get("thought"):
        state.has_content = True
        state.unfinished_choices.add(choice)
    elif part.get("inlineData"):
        state.finish_reasons.add("media")
        # Audio spans many parts, while each image is one part.
        is_image = as_str(as_dict(part["inlineData"]).get("mimeType")).startswith("image/")
        if not part.get("thought"):
            state.record_occurrence(
                "media", state.count_occurrences("media") if is_image else "sound"
            )
    elif part.get("executableCode"):
        state.record_occurrence("tool_with_billed_tokens")
    elif as_str(as_dict(part.get("toolCall")).get("toolType")).startswith("GOOGLE_SEARCH"):
        _record_queries("search_call", as_dict(part["toolCall"].get("args")).get("queries"), state)


def _read_grounding(grounding: Json, state: ResponseParseState) -> None:
    sources = {
        type_name for chunk in as_dict_list(grounding.get("groundingChunks")) for type_name in chunk
    }
    used_maps = "maps" in sources or bool(grounding.get("googleMapsWidgetContextToken"))
    if used_maps:
        state.record_occurrence("maps")
    type_name = "maps_query" if used_maps and "web" not in sources else "search_query"
    _record_queries(type_name, grounding.get("webSearchQueries"), state)
    _record_queries("search_query", grounding.get("imageSearchQueries"), state)
    if grounding.get("retrievalQueries") and not used_maps:
        state.record_occurrence("retrieval")


def _record_queries(type_name: str, queries: object, state: ResponseParseState) -> None:
    """Neither a repeated nor an empty query is billed."""
    for query in queries if isinstance(queries, list) else ():
        if as_str(query):
            state.record_occurrence(type_name, query)
