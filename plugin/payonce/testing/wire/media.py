"""OpenAI's images, speech and transcription."""

import time

from ..calls import Json
from ..mock_response import MockResponse

# One transparent pixel.
_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAA"
    "DUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)
_AUDIO_SECONDS = 60


def build_images(response: MockResponse) -> Json:
    body = {"created": int(time.time()), "data": [{"b64_json": _PNG}] * response.choice_count}
    if "dall-e" in response.model:
        return body
    details = {"text_tokens": response.input_tokens, "image_tokens": 0}
    return body | response.build_usage(
        _build_token_counts(response) | {"input_tokens_details": details}
    )


def build_speech(response: MockResponse) -> bytes:
    return b"ID3" + response.text.encode()


def build_transcription(response: MockResponse) -> Json:
    counters: Json = {"type": "duration", "seconds": _AUDIO_SECONDS}
    if "whisper" not in response.model:
        details = {"text_tokens": 0, "audio_tokens": response.input_tokens}
        counters = _build_token_counts(response) | {
            "type": "tokens",
            "input_token_details": details,
        }
    return {"text": response.text, **response.build_usage(counters)}


def _build_token_counts(response: MockResponse) -> Json:
    return {
        "input_tokens": response.input_tokens,
        "output_tokens": response.output_tokens,
        "total_tokens": response.total_tokens,
    }
