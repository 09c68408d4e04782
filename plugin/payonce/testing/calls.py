"""Parses a request to the mock provider."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

Json = dict[str, Any]

_FORMAT_BY_PATH_SUFFIX = {
    "/chat/completions": "openai_chat",
    "/completions": "openai_completions",
    "/responses": "openai_responses",
    "/embeddings": "openai_embeddings",
    "/messages": "anthropic_messages",
    ":generateContent": "gemini_generate",
    ":streamGenerateContent": "gemini_generate",
    "/interactions": "gemini_interactions",
    "/converse": "bedrock_converse",
    "/converse-stream": "bedrock_converse",
    "/rerank": "rerank",
    "/responses/compact": "openai_compaction",
    "/images/generations": "openai_images",
    "/images/edits": "openai_images",
    "/audio/speech": "openai_speech",
    "/audio/transcriptions": "openai_transcription",
    "/audio/translations": "openai_transcription",
    ":rawPredict": "anthropic_messages",
    ":streamRawPredict": "anthropic_messages",
    "/invoke": "anthropic_messages",
}
_MODEL_IN_PATH = re.compile(
    r"/models/(.+):\w+$|/model/(.+)/(?:converse(?:-stream)?|invoke)$|/(?:deployments|engines)/([^/]+)/"
)

_FORM_FIELD = re.compile(rb'form-data; name="(\w+)"\r\n\r\n([ -~]*)\r\n')


@dataclass(frozen=True, slots=True)
class Call:
    """One received POST. Header names are lower case; `family` is None on an unknown path."""

    path: str
    headers: dict[str, str]
    body: Json | None
    raw: bytes
    model: str | None
    family: str | None
    query: str = ""

    @property
    def streamed(self) -> bool:
        if self.family in ("gemini_generate", "bedrock_converse"):
            return self.path.endswith((":streamGenerateContent", "-stream"))
        return self.body is not None and self.body.get("stream") is True


def parse_call(path: str, query: str, headers: dict[str, str], raw: bytes) -> Call:
    body = _parse_json_object(raw)
    if headers.get("content-type", "").startswith("multipart/form-data"):
        fields = reversed(_FORM_FIELD.findall(raw))
        body = {name.decode(): value.decode() for name, value in fields}
    match = _MODEL_IN_PATH.search(path)
    model = match[match.lastindex or 0] if match else (body or {}).get("model")
    family = next(
        (name for suffix, name in _FORMAT_BY_PATH_SUFFIX.items() if path.endswith(suffix)), None
    )
    return Call(path, headers, body, raw, model if isinstance(model, str) else None, family, query)


def _parse_json_object(raw: bytes) -> Json | None:
    try:
        return msgspec.json.decode(raw, type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
