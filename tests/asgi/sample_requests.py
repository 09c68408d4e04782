"""A cacheable request in each wire format, as its path and body."""

from tests.support import build_chat_body

GEMINI = "/v1beta/models/gemini-2.5-flash"
BEDROCK = "/model/anthropic.claude-haiku-4-5-20251001-v1:0"

NON_STREAMING = {
    "openai_chat": ("/v1/chat/completions", build_chat_body()),
    "openai_completions": (
        "/v1/completions",
        {"model": "gpt-3.5-turbo-instruct", "temperature": 0, "prompt": "Hello"},
    ),
    "openai_responses": ("/v1/responses", {"model": "gpt-4o", "temperature": 0, "input": "Hello"}),
    "anthropic_messages": (
        "/v1/messages",
        build_chat_body(model="claude-haiku-4-5", max_tokens=100),
    ),
    "gemini_generate": (
        f"{GEMINI}:generateContent",
        {"contents": [{"parts": [{"text": "Hello"}]}], "generationConfig": {"temperature": 0}},
    ),
    "gemini_interactions": (
        "/v1beta/interactions",
        {"model": "gemini-2.5-flash", "input": "Hello", "generation_config": {"temperature": 0}},
    ),
    "bedrock_converse": (
        f"{BEDROCK}/converse",
        {
            "messages": [{"role": "user", "content": [{"text": "Hello"}]}],
            "inferenceConfig": {"temperature": 0},
        },
    ),
    "openai_embeddings": ("/v1/embeddings", {"model": "text-embedding-3-small", "input": ["a"]}),
    "rerank": ("/v2/rerank", {"model": "rerank-v3.5", "query": "q", "documents": ["a", "b"]}),
}


def build_request(family, **fields):
    """Return (body, path), the argument order of `AppHarness.post`."""
    path, body = NON_STREAMING[family]
    return body | fields, path


_USAGE = {"stream_options": {"include_usage": True}}
STREAMS = {
    "chat": build_request("openai_chat", stream=True, **_USAGE),
    "completions": build_request("openai_completions", stream=True, **_USAGE),
    "responses": build_request("openai_responses", stream=True),
    "messages": build_request("anthropic_messages", stream=True),
    "gemini_sse": (NON_STREAMING["gemini_generate"][1], f"{GEMINI}:streamGenerateContent?alt=sse"),
    "gemini_array": (NON_STREAMING["gemini_generate"][1], f"{GEMINI}:streamGenerateContent"),
    "interactions": build_request("gemini_interactions", stream=True),
    "converse": (NON_STREAMING["bedrock_converse"][1], f"{BEDROCK}/converse-stream"),
}
GENERATIONS = {name: build_request(name) for name in list(NON_STREAMING)[:-2]} | STREAMS
