import pytest

from payonce.fallback.decision import is_fallback, is_same_model


@pytest.mark.parametrize(
    ("requested", "reported"),
    [
        ("gpt-4o", "gpt-4o-2024-08-06"),
        ("openai/GPT-4o", "gpt-4o"),
        ("gpt-4", "gpt-4-0613"),
        ("claude-sonnet-4-5", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
        ("anthropic/claude-sonnet-4.6", "anthropic/claude-4.6-sonnet-20260217"),
        ("claude-3-5-sonnet-latest", "claude-3-5-sonnet@20241022"),
        ("gemini-flash-latest", "models/gemini-2.5-flash-preview-09-2025"),
        ("llama3", "llama3:latest"),
        ("smol", "/models/smol.gguf"),
    ],
)
def test_a_providers_full_name_is_the_same_model(requested, reported):
    assert is_same_model(requested, reported, {})


@pytest.mark.parametrize(
    ("requested", "reported"),
    [
        ("gpt-4o", "gpt-4o-mini"),
        ("gpt-5", "gpt-5.1"),
        ("o1", "o1-preview"),
        ("gpt-4", "gpt-4-1106-preview"),
        ("gpt-4o-2024-08-06", "gpt-4o-2024-05-13"),
        ("claude-opus-4-5", "claude-opus-5-4"),
        ("gemini-flash-latest", "gemini-2.5-flash-lite"),
        ("llama3:70b", "llama3:8b"),
    ],
)
def test_related_model_is_not_the_same_model(requested, reported):
    assert not is_same_model(requested, reported, {})


def test_aliases_are_followed_to_their_end():
    aliases = {"chat": "fast", "fast": "gpt-4o", "gpt-4o": "chat"}
    assert is_same_model("Chat", "gpt-4o-2024-08-06", aliases)
    assert not is_same_model("chat", "gpt-5", aliases)


@pytest.mark.parametrize(
    ("declared", "failed", "expected"),
    [(None, [], False), (None, ["b"], False), (None, ["a"], True), (False, ["a"], False)],
)
def test_fallback_is_inferred_from_failed_models_unless_declared(declared, failed, expected):
    assert is_fallback("b", declared, failed) is expected
