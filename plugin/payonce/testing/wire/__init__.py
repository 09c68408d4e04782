"""Renders a `MockResponse` in each provider's wire format."""

from collections.abc import Callable
from typing import NamedTuple

from ..calls import Json
from ..mock_response import MockResponse
from . import anthropic, chat, converse, gemini, interactions, media, responses, retrieval
from .framing import EncodedStream


class WireFormat(NamedTuple):
    build_body: Callable[[MockResponse], Json | bytes]
    build_stream: Callable[[MockResponse], EncodedStream] | None
    build_error: Callable[[int, str], Json]
    build_error_headers: Callable[[int], dict[str, str]] = lambda status: {}


FORMATS = {
    "openai_chat": WireFormat(chat.build_body, chat.build_stream, chat.build_error),
    "openai_completions": WireFormat(
        chat.build_legacy_body, chat.build_legacy_stream, chat.build_error
    ),
    "openai_responses": WireFormat(responses.build_body, responses.build_stream, chat.build_error),
    "openai_embeddings": WireFormat(retrieval.build_embeddings, None, chat.build_error),
    "anthropic_messages": WireFormat(
        anthropic.build_body, anthropic.build_stream, anthropic.build_error
    ),
    "gemini_generate": WireFormat(gemini.build_body, gemini.build_stream, gemini.build_error),
    "gemini_interactions": WireFormat(
        interactions.build_body, interactions.build_stream, interactions.build_error
    ),
    "bedrock_converse": WireFormat(
        converse.build_body,
        converse.build_stream,
        converse.build_error,
        converse.build_error_headers,
    ),
    "openai_compaction": WireFormat(responses.build_compaction, None, chat.build_error),
    "openai_images": WireFormat(media.build_images, None, chat.build_error),
    "openai_speech": WireFormat(media.build_speech, None, chat.build_error),
    "openai_transcription": WireFormat(media.build_transcription, None, chat.build_error),
    "rerank": WireFormat(retrieval.build_rerank, None, retrieval.build_rerank_error),
}
