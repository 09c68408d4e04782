"""OpenAI image generation, speech synthesis and transcription."""

import re

from payonce.formats.base import SamplingParams
from payonce.formats.framing import OpaqueBody, ServerSentEvents, StreamFraming
from payonce.formats.openai_responses_tools import (
    LARGEST_IMAGE_TOKENS,
    get_image_variant,
    parse_image_usage,
)
from payonce.formats.parse_state import ResponseParseState
from payonce.formats.tokens import estimate_text_tokens
from payonce.formats.uncached import UPLOADED_BYTES, UncachedFormat, mark_complete, select_fields
from payonce.formats.usage import TokenUsage, parse_quantities
from payonce.formats.values import Json, as_dict, as_dict_list, as_str, coerce_count, parse_count

_EDITED_IMAGE_TOKENS = 10_000
_AUDIO_TOKENS_PER_CHARACTER = 2
# 32 kbit/s, about the lowest bit rate of uploaded speech.
_AUDIO_BYTES_PER_SECOND = 4_000
_AUDIO_TOKENS_PER_SECOND = 20
_TRANSCRIPT_TOKENS_PER_SECOND = 5


class MediaRoute(UncachedFormat):
    provider_family = "openai"
    service = "media"
    prompt_fields = ("prompt",)

    def get_sampling_params(self, body: Json) -> SamplingParams:
        return SamplingParams(None, coerce_count(body.get("n")) or 1, None)

    def has_media_output(self, body: Json) -> bool:
        return True

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        mark_complete(state, as_dict(response.get("usage")))

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        if not event or as_str(event.get("type")).endswith((".done", ".completed")):
            self.read_response(event, state)

    def select_framing(self, first_bytes: bytes) -> StreamFraming | None:
        if first_bytes.startswith((b"data:", b"event:")):
            return ServerSentEvents()
        return None if re.match(rb'\{\s*("|\}|$)', first_bytes) else OpaqueBody()


class ImageGeneration(MediaRoute):
    name = "openai_images"
    path = re.compile(r"/images/(generations|edits|variations)$")

    def get_worst_case_usages(self, body: Json) -> list[TokenUsage]:
        images = self.get_sampling_params(body).choices
        is_edit = any(name in body for name in (UPLOADED_BYTES, "image", "images"))
        input_image_tokens = _EDITED_IMAGE_TOKENS if is_edit else 0
        image_tokens = images * LARGEST_IMAGE_TOKENS
        by_token = TokenUsage(
            input_tokens=estimate_text_tokens(as_str(body.get("prompt"))) + input_image_tokens,
            image_input_tokens=input_image_tokens,
            output_tokens=image_tokens,
            image_output_tokens=image_tokens,
        )
        by_image = TokenUsage(
            is_billed_per_unit=True, uses={"output_image": images}, variant=get_image_variant(body)
        )
        return [by_token, by_image]

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        reported = as_dict(response.get("usage"))
        if not reported.get("output_tokens") and (images := as_dict_list(response.get("data"))):
            reported = {**reported, "images": len(images)}
        mark_complete(state, reported)

    def parse_usage(self, raw: Json) -> TokenUsage:
        if raw.get("output_tokens"):
            return parse_image_usage(raw)
        uses = parse_quantities({"output_image": raw.get("images")})
        return TokenUsage(is_billed_per_unit=bool(uses), uses=uses)


class SpeechSynthesis(MediaRoute):
    name = "openai_speech"
    path = re.compile(r"/audio/speech$")
    prompt_fields = ("input",)

    def get_worst_case_usages(self, body: Json) -> list[TokenUsage]:
        input_text = as_str(body.get("input"))
        audio_tokens = len(input_text) * _AUDIO_TOKENS_PER_CHARACTER
        by_token = TokenUsage(
            input_tokens=estimate_text_tokens(input_text + as_str(body.get("instructions"))),
            output_tokens=audio_tokens,
            audio_output_tokens=audio_tokens,
        )
        return [by_token, *filter(None, [self.get_fixed_usage(body)])]

    def get_fixed_usage(self, body: Json) -> TokenUsage | None:
        characters = len(as_str(body.get("input")))
        return (
            TokenUsage(is_billed_per_unit=True, uses={"character": characters})
            if characters
            else None
        )

    def parse_usage(self, raw: Json) -> TokenUsage:
        audio_tokens = parse_count(raw.get("output_tokens"))
        inputs = parse_count(raw.get("input_tokens"))
        return TokenUsage(
            input_tokens=inputs, output_tokens=audio_tokens, audio_output_tokens=audio_tokens
        )


class AudioTranscription(MediaRoute):
    name = "openai_transcription"
    path = re.compile(r"/audio/(transcriptions|translations)$")

    def get_worst_case_usages(self, body: Json) -> list[TokenUsage]:
        seconds = (parse_count(body.get(UPLOADED_BYTES)) or 0) // _AUDIO_BYTES_PER_SECOND + 1
        audio_tokens = seconds * _AUDIO_TOKENS_PER_SECOND
        by_token = TokenUsage(
            input_tokens=audio_tokens + estimate_text_tokens(as_str(body.get("prompt"))),
            audio_input_tokens=audio_tokens,
            output_tokens=seconds * _TRANSCRIPT_TOKENS_PER_SECOND,
        )
        return [by_token, TokenUsage(is_billed_per_unit=True, uses={"second": seconds})]

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        mark_complete(state, as_dict(response.get("usage")) or select_fields(response, "duration"))

    def parse_usage(self, raw: Json) -> TokenUsage:
        seconds = parse_quantities({"second": raw.get("seconds") or raw.get("duration")})
        if seconds:
            return TokenUsage(is_billed_per_unit=True, uses=seconds)
        return TokenUsage(
            input_tokens=parse_count(raw.get("input_tokens"), raw.get("prompt_tokens")),
            output_tokens=parse_count(raw.get("output_tokens"), raw.get("completion_tokens")),
            audio_input_tokens=parse_count(
                as_dict(raw.get("input_token_details")).get("audio_tokens")
            ),
        )
