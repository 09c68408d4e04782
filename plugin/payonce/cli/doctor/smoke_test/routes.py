"""The routes that the smoke test checks, and the request body for each."""

from typing import NamedTuple

from payonce.formats.values import Json

_GPT = "openai/gpt-4o-mini"
_CLAUDE = "anthropic/claude-sonnet-4-5"
_CHAT_BODY = {
    "messages": [{"role": "user", "content": "Hello"}],
    "temperature": 0,
    "max_tokens": 50,
}
_TOKEN_PRICES = {
    "input_cost_per_token": 1e-6,
    "output_cost_per_token": 2e-6,
    "max_output_tokens": 1000,
}

# The subprocess option that skips the pass-through route.
WITHOUT_PASS_THROUGH = "--without-pass-through"

# Fixed prices, so that the smoke test still passes if LiteLLM's table drops a model.
PRICES = {
    "gpt-4o-mini": _TOKEN_PRICES,
    "claude-sonnet-4-5": _TOKEN_PRICES,
    "gpt-3.5-turbo-instruct": _TOKEN_PRICES,
    "gemini-2.5-flash": _TOKEN_PRICES,
    "text-embedding-3-small": {"input_cost_per_token": 1e-6},
    "rerank-v3.5": {"input_cost_per_query": 0.002},
}


class SmokeTestRoute(NamedTuple):
    title: str
    model: str
    # The path on the proxy. `{model}` is replaced with the model group.
    path: str
    # The Router's method. None for a route that only the proxy has, which has no fallback.
    method: str | None
    body: Json
    is_cached: bool = True
    # Whether the request is a multipart form with an audio file.
    is_upload: bool = False

    @property
    def group(self) -> str:
        return self.title.lower().replace(" ", "-")

    @property
    def failing_group(self) -> str:
        """A model group whose fallback is `group`."""
        return f"{self.group}-failing"


ROUTES = (
    SmokeTestRoute("Chat", _GPT, "/v1/chat/completions", "acompletion", _CHAT_BODY),
    SmokeTestRoute(
        "Chat stream", _GPT, "/v1/chat/completions", "acompletion", {**_CHAT_BODY, "stream": True}
    ),
    SmokeTestRoute(
        "Completions",
        "text-completion-openai/gpt-3.5-turbo-instruct",
        "/v1/completions",
        "atext_completion",
        {"prompt": "Hello", "temperature": 0, "max_tokens": 50},
    ),
    SmokeTestRoute(
        "Responses", _GPT, "/v1/responses", "aresponses", {"input": "Hello", "temperature": 0}
    ),
    SmokeTestRoute("Messages", _CLAUDE, "/v1/messages", "aanthropic_messages", _CHAT_BODY),
    SmokeTestRoute(
        "Messages stream",
        _CLAUDE,
        "/v1/messages",
        "aanthropic_messages",
        {**_CHAT_BODY, "stream": True},
    ),
    SmokeTestRoute(
        "Embeddings",
        "openai/text-embedding-3-small",
        "/v1/embeddings",
        "aembedding",
        {"input": ["a", "b"]},
    ),
    SmokeTestRoute(
        "Rerank",
        "cohere/rerank-v3.5",
        "/v1/rerank",
        "arerank",
        {"query": "q", "documents": ["a", "b"]},
    ),
    SmokeTestRoute(
        "Images",
        "openai/gpt-image-1",
        "/v1/images/generations",
        "aimage_generation",
        {"prompt": "A dot"},
        is_cached=False,
    ),
    SmokeTestRoute(
        "Speech",
        "openai/tts-1",
        "/v1/audio/speech",
        "aspeech",
        {"input": "Hello", "voice": "alloy"},
        is_cached=False,
    ),
    SmokeTestRoute(
        "Transcription",
        "openai/whisper-1",
        "/v1/audio/transcriptions",
        "atranscription",
        {},
        is_cached=False,
        is_upload=True,
    ),
    SmokeTestRoute(
        "Compaction",
        _GPT,
        "/v1/responses/compact",
        "acompact_responses",
        {"input": "Hello"},
        is_cached=False,
    ),
    SmokeTestRoute(
        "Native Gemini",
        "gemini/gemini-2.5-flash",
        "/v1beta/models/{model}:generateContent",
        "agenerate_content",
        {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]},
        is_cached=False,
    ),
    SmokeTestRoute(
        "Pass-through",
        _CLAUDE,
        "/passed/v1/messages",
        None,
        {**_CHAT_BODY, "model": "claude-sonnet-4-5"},
        is_cached=False,
    ),
)
