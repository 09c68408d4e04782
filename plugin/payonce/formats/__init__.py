"""The API formats. To add one, write a module and list its class in `API_FORMATS`."""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from payonce.formats.anthropic_messages import AnthropicMessages
from payonce.formats.base import ApiFormat
from payonce.formats.batches import BatchCreation
from payonce.formats.bedrock_converse import BedrockConverse
from payonce.formats.cloud_invoke import BedrockInvoke, VertexRawPredict
from payonce.formats.cohere import CohereChat, CohereEmbed
from payonce.formats.gemini_embed import GeminiEmbed
from payonce.formats.gemini_generate import GeminiGenerateContent
from payonce.formats.gemini_interactions import GeminiInteractions
from payonce.formats.generic import DecisionsFormat, SageMakerInvocations, UnknownRoute
from payonce.formats.llama_cpp import LlamaCompletion, LlamaEmbedding, LlamaRerank
from payonce.formats.ollama import OllamaChat, OllamaEmbed, OllamaEmbeddings
from payonce.formats.openai_chat import OpenAIChat
from payonce.formats.openai_compaction import ResponseCompaction
from payonce.formats.openai_completions import OpenAICompletions
from payonce.formats.openai_embeddings import OpenAIEmbeddings
from payonce.formats.openai_media import AudioTranscription, ImageGeneration, SpeechSynthesis
from payonce.formats.openai_responses import OpenAIResponses
from payonce.formats.rerank import RerankFormat
from payonce.formats.values import Json
from payonce.formats.vertex_predict import VertexPredict
from payonce.formats.videos import VideoGeneration

# The first matching path wins, so `OpenAIChat` must precede `OpenAICompletions`.
API_FORMATS: dict[str, ApiFormat] = {
    api_format.name: api_format
    for api_format in (
        OpenAIChat(),
        OpenAICompletions(),
        OpenAIResponses(),
        OpenAIEmbeddings(),
        AnthropicMessages(),
        GeminiGenerateContent(),
        GeminiInteractions(),
        BedrockConverse(),
        RerankFormat(),
        ImageGeneration(),
        SpeechSynthesis(),
        AudioTranscription(),
        VideoGeneration(),
        BatchCreation(),
        ResponseCompaction(),
        BedrockInvoke(),
        VertexRawPredict(),
        VertexPredict(),
        GeminiEmbed(),
        CohereChat(),
        CohereEmbed(),
        OllamaChat(),
        OllamaEmbed(),
        OllamaEmbeddings(),
        LlamaCompletion(),
        LlamaEmbedding(),
        LlamaRerank(),
        SageMakerInvocations(),
        DecisionsFormat(),
        UnknownRoute(),
    )
}

# Some servers, such as those built on Express or ASP.NET, route in any letter case.
_PATH_PATTERNS = [
    (api_format, re.compile(api_format.path.pattern, re.IGNORECASE))
    for api_format in API_FORMATS.values()
]
# Azure and LiteLLM name the model in the path of formats that otherwise carry it in the body.
_MODEL_IN_PREFIX = re.compile(r"/(?:deployments|engines)/(.+)", re.IGNORECASE)
# Bounds the cost of matching a path. Real paths are much shorter.
MAX_PATH_LENGTH = 2048


class ApiEndpoint(NamedTuple):
    api_format: ApiFormat
    path: str
    model: str | None = None
    streamed: bool = False
    # Applies if `api_format.has_ambiguous_path` is true and `matches_body` is false.
    alternative: "ApiEndpoint | None" = None


def resolve_endpoint(path: str) -> ApiEndpoint | None:
    """Return the first format that matches the percent-decoded `path`, under any prefix."""
    return next(_match_path(path), None)


def find_endpoint(path: str, default: ApiEndpoint | None) -> ApiEndpoint | None:
    """Return the formats that match `path` as a chain of alternatives that ends in `default`.

    A format with `has_ambiguous_path` precedes one that the path alone identifies.
    """
    matches = list(_match_path(path))
    endpoint = next(
        (match for match in matches if not match.api_format.has_ambiguous_path), default
    )
    for match in reversed(matches):
        if match.api_format.has_ambiguous_path:
            endpoint = match._replace(alternative=endpoint)
    return endpoint


def select_endpoint(endpoint: ApiEndpoint | None, body: Json | None) -> ApiEndpoint | None:
    """Return the first alternative that accepts `body`, which is None if it was unreadable."""
    while endpoint and endpoint.api_format.has_ambiguous_path:
        if body is not None and endpoint.api_format.matches_body(body):
            break
        endpoint = endpoint.alternative
    return endpoint


def as_forwarded(path: str) -> str:
    """Return the path that results if a reverse proxy appends `path` to its upstream URL."""
    return posixpath.normpath(unquote(re.split("[?#]", path, maxsplit=1)[0]))


def _match_path(path: str) -> Iterator[ApiEndpoint]:
    for path_variant in dict.fromkeys((as_forwarded(path), path.rstrip("/"))):
        tail = path_variant[-MAX_PATH_LENGTH:]
        for api_format, pattern in _PATH_PATTERNS:
            if match := pattern.search(tail):
                groups = match.groupdict()
                model = groups.get("model")
                if not model and (prefix := _MODEL_IN_PREFIX.search(tail, 0, match.start())):
                    model = prefix[1]
                yield ApiEndpoint(api_format, path, model, bool(groups.get("stream")))
