import pytest

from payonce.formats import API_FORMATS

URL = "https://example.com/a"


def is_live_request(api_format, body, model):
    api_format = API_FORMATS[api_format]
    return api_format.is_live(api_format.scan_request(body), model)


def build_body(block, field="messages", key="content"):
    return {field: [{"role": "user", key: [block]}]}


@pytest.mark.parametrize(
    ("api_format", "body"),
    [
        ("openai_chat", build_body({"type": "image_url", "image_url": {"url": URL}})),
        ("openai_chat", build_body({"type": "image_url", "image_url": URL.upper()})),
        ("openai_chat", build_body({"type": "audio_url", "audio_url": {"url": URL}})),
        ("openai_chat", build_body({"type": "file", "file": {"file_id": "gs://bucket/a"}})),
        ("openai_responses", build_body({"type": "input_file", "file_url": URL}, "input")),
        (
            "anthropic_messages",
            build_body({"type": "document", "source": {"type": "url", "url": URL}}),
        ),
        ("gemini_generate", build_body({"fileData": {"fileUri": URL}}, "contents", "parts")),
        ("gemini_interactions", {"input": [{"type": "video", "uri": URL}]}),
        (
            "bedrock_converse",
            build_body({"video": {"source": {"s3Location": {"uri": "s3://b/a"}}}}),
        ),
        ("openai_embeddings", {"input": ["text", {"image": URL}]}),
        ("openai_embeddings", {"input": "gs://bucket/a.png"}),
        ("rerank", {"query": "q", "documents": [{"image": URL}]}),
    ],
)
def test_a_url_that_the_provider_would_fetch_is_found(api_format, body):
    assert API_FORMATS[api_format].scan_request(body).has_remote_url


@pytest.mark.parametrize(
    ("api_format", "body"),
    [
        ("openai_chat", build_body({"type": "text", "text": URL})),
        (
            "openai_chat",
            build_body({"type": "image_url", "image_url": {"url": "data:image/png;b"}}),
        ),
        ("anthropic_messages", build_body({"type": "tool_use", "input": {"url": URL}})),
        ("anthropic_messages", build_body({"type": "web_search_result", "url": URL})),
        ("openai_embeddings", {"input": [URL, [1, 2]]}),
    ],
)
def test_url_in_text_is_not_a_remote_url(api_format, body):
    assert not API_FORMATS[api_format].scan_request(body).has_remote_url


SEARCH = {"type": "web_search_20250305"}


@pytest.mark.parametrize(
    ("api_format", "body"),
    [
        ("openai_responses", {"input": [{"type": "additional_tools", "tools": [SEARCH]}]}),
        (
            "openai_responses",
            {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]},
        ),
        (
            "anthropic_messages",
            build_body({"type": "tool_addition", "tool": {"definition": SEARCH}}),
        ),
        ("bedrock_converse", {"additionalModelRequestFields": {"tools": [SEARCH]}}),
        ("bedrock_converse", {"toolConfig": {"tools": [{"systemTool": {"name": "x"}}]}}),
        ("openai_chat", {"extra_body": {"plugins": [{"id": "web"}]}}),
        ("gemini_generate", {"tools": {"googleSearch": {}}}),
    ],
)
def test_a_server_tool_is_found_wherever_it_is_declared(api_format, body):
    assert is_live_request(api_format, body, "model")


@pytest.mark.parametrize("environment", [{"environment": {"type": "local"}}, {}])
def test_a_shell_that_the_client_runs_is_no_server_tool(environment):
    assert not is_live_request(
        "openai_responses", {"tools": [{"type": "shell"} | environment]}, "m"
    )


@pytest.mark.parametrize(
    ("model", "is_live"),
    [
        *(
            (name, True)
            for name in ("sonar-pro", "gpt-5-search-api", "groq/compound", "a/b:online")
        ),
        *((name, True) for name in ("o3-deep-research", "gpt-4o-mini-search-preview-2025-03-11")),
        *(
            (name, False)
            for name in ("product-search-rewriter", "sonarqube-helper", "perplexity-eval")
        ),
        *(
            (name, False)
            for name in ("compound-names", "ft:gpt-4o:acme:search:1", "my-deep-research")
        ),
    ],
)
def test_only_known_search_models_are_live(model, is_live):
    assert is_live_request("openai_chat", {}, model) is is_live
