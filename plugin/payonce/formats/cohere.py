"""Cohere's native chat, generate and embed routes."""

import re

from payonce.formats.framing import JsonObjects, StreamFraming
from payonce.formats.parse_state import ResponseParseState
from payonce.formats.uncached import UncachedFormat, mark_complete
from payonce.formats.usage import TokenUsage, parse_quantities
from payonce.formats.values import Json, as_dict, parse_count, sum_counts


class CohereRoute(UncachedFormat):
    provider_family = "cohere"
    provider = "cohere"
    has_ambiguous_path = True

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        mark_complete(state, as_dict(response.get("usage") or response.get("meta")))

    def parse_usage(self, raw: Json) -> TokenUsage:
        billed = as_dict(raw.get("billed_units"))
        image_tokens = parse_count(billed.get("image_tokens"))
        images = {} if image_tokens else parse_quantities({"input_image": billed.get("images")})
        inputs = sum_counts(parse_count(billed.get("input_tokens")), image_tokens)
        return TokenUsage(
            input_tokens=inputs,
            output_tokens=parse_count(billed.get("output_tokens")),
            image_input_tokens=image_tokens,
            uses=images,
            is_billed_per_unit=bool(images) and not inputs,
        )

    def build_error_body(self, status: int, code: str, message: str, details: Json) -> Json:
        return {"message": message, "code": code, **details}


class CohereChat(CohereRoute):
    name = "cohere_chat"
    path = re.compile(r"/v[12]/(chat|generate)$")
    prompt_fields = ("messages", "message", "prompt", "chat_history", "preamble")
    prefix_fields = ("tools",)
    limit_fields = ("max_tokens",)
    choice_fields = ("num_generations",)
    identifying_fields = (
        *(("model", "messages"), ("model", "message"), ("model", "prompt")),
        *(("message", "chat_history"), ("message", "preamble")),
    )

    def select_framing(self, first_bytes: bytes) -> StreamFraming | None:
        return (
            JsonObjects() if first_bytes.startswith(b"{") else super().select_framing(first_bytes)
        )

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        if event.get("type") == "message-end":
            self.read_response(as_dict(event.get("delta")), state)
        elif event.get("is_finished") is True:
            self.read_response(as_dict(event.get("response")), state)
        elif "type" in event or "is_finished" in event:
            state.output.append(event.get("delta") or event.get("text"))
        else:
            self.read_response(event, state)


class CohereEmbed(CohereRoute):
    name = "cohere_embed"
    service = "embedding"
    path = re.compile(r"/v[12]/embed$")
    prompt_fields = ("texts", "inputs", "images")
    identifying_fields = (
        *(("model", "texts"), ("model", "inputs"), ("model", "images")),
        ("texts", "input_type"),
    )
