"""Arguments that change the provider request or the provider account."""

import contextlib

import litellm
import openai
import pytest

from payonce import Refused
from tests.litellm.sdk.calls import CLAUDE, GPT, MESSAGES, build_deployment, call, run_function
from tests.support import read_records

pytestmark = pytest.mark.slow

MODES = pytest.mark.parametrize("mode", ["sync", "async"])


@pytest.mark.parametrize(
    ("kind", "limit", "override"),
    [
        ("chat", "max_tokens", {"additional_drop_params": ["max_tokens"]}),
        ("responses", "max_output_tokens", {"additional_drop_params": ["max_output_tokens"]}),
        ("responses_to_anthropic", "max_output_tokens", {"additional_drop_params": ["max_tokens"]}),
        ("responses_to_anthropic", "max_output_tokens", {"max_tokens": 60_000}),
        ("chat_to_gemini", "max_tokens", {"max_output_tokens": 60_000}),
        ("chat_to_gemini", "max_tokens", {"candidate_count": 100}),
        ("chat_to_bedrock", "max_tokens", {"maxTokens": 10_000}),
    ],
)
def test_reservation_uses_the_effective_output_limit(
    enable_callback, provider, kind, limit, override
):
    enable_callback(budget_total="0.002", cache_enabled=False)
    call(provider, kind, **{limit: 16})
    with pytest.raises(Refused):
        call(provider, kind, **{limit: 16}, **override)
    assert provider.count() == 1


@pytest.mark.parametrize("name", ["completion", "acompletion"])
def test_deployment_max_tokens_is_not_the_model_maximum(enable_callback, provider, name):
    enable_callback(budget_total="0.002", cache_enabled=False)
    router = litellm.Router([build_deployment("chat", GPT, provider, max_tokens=16)], num_retries=0)
    run_function(router, name, model="chat", messages=MESSAGES)
    with pytest.raises(Refused):
        run_function(router, name, model="chat", messages=MESSAGES, max_tokens=None)
    assert provider.count() == 1


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("messages", {"additional_drop_params": ["max_completion_tokens"]}),
        ("chat_to_gemini", {"max_tokens": 16, "max_output_tokens": 99, "candidate_count": 2}),
    ],
)
def test_effective_output_limit_does_not_change_the_request(enable_callback, provider, kind, extra):
    litellm.callbacks = []
    call(provider, kind, **extra)
    enable_callback(budget_total="10")
    call(provider, kind, **extra)
    without, with_payonce = provider.calls
    assert with_payonce.raw == without.raw


def test_unencodable_prompt_bypasses_the_cache(enable_callback, provider, tmp_path):
    enable_callback()
    messages = [{"role": "user", "content": "a" * 2000 + "\ud800"}]
    with contextlib.suppress(litellm.InternalServerError, litellm.BadRequestError):
        call(provider, messages=messages)
    assert [d["outcome"] for d in read_records(tmp_path, "delivery")] == ["bypass"]


@MODES
@pytest.mark.parametrize("name", ["aws_secret_access_key", "aws_session_token"])
def test_wrong_aws_secret_is_a_miss(enable_callback, provider, mode, name):
    enable_callback()
    for secret in ("right", "wrong", "right"):
        call(provider, "chat_to_bedrock", mode, **{name: secret})
    assert provider.count() == 2


@pytest.mark.parametrize("name", ["azure_ad_token", "azure_password", "client_secret"])
def test_wrong_azure_credential_is_a_miss(enable_callback, provider, name):
    enable_callback()
    azure = {"model": "azure/gpt-4o-mini", "api_base": provider.url}
    for secret in ("right", "wrong", "right"):
        call(provider, **azure, metadata={"tenant": "acme"}, **{name: secret})
    assert provider.count() == 2


def test_client_with_a_wrong_key_is_a_miss(enable_callback, provider):
    enable_callback()
    for key in ("right", "wrong", "right"):
        client = openai.OpenAI(base_url=f"{provider.url}/v1", api_key=key)
        litellm.completion(GPT, MESSAGES, temperature=0, client=client, metadata={"tenant": "acme"})
    assert provider.count() == 2


@MODES
def test_litellm_cache_does_not_share_transcriptions(enable_callback, provider, mode):
    litellm.cache = litellm.Cache()
    enable_callback()
    name = "transcription" if mode == "sync" else "atranscription"
    for tenant in "ab":
        connection = build_deployment(tenant, "openai/whisper-1", provider)["litellm_params"]
        run_function(litellm, name, file=("a.wav", b"RIFF"), **connection)
    assert provider.count() == 2


@MODES
def test_global_fallback_is_recorded_under_its_own_provider(
    enable_callback, provider, tmp_path, monkeypatch, mode
):
    enable_callback(budget_total="10")
    backup = build_deployment("backup", CLAUDE, provider)["litellm_params"]
    monkeypatch.setattr(litellm, "model_fallbacks", [backup])
    provider.script(times=1, status=404)
    for _ in range(2):
        call(provider, mode=mode)
    attempts = read_records(tmp_path, "attempt")
    assert [a["settlement_state"] for a in attempts] == ["released", "settled", "settled"]
    assert [a["provider"] for a in attempts] == ["openai", "anthropic", "openai"]
    assert len(read_records(tmp_path, "delivery")) == 2


@MODES
def test_global_fallback_is_checked_after_an_unsent_primary(
    enable_callback, provider, monkeypatch, mode
):
    enable_callback(budget_total="0.001")
    backup = build_deployment("backup", CLAUDE, provider)["litellm_params"]
    monkeypatch.setattr(litellm, "model_fallbacks", [backup])
    with pytest.raises(Refused):
        call(provider, mode=mode, max_tokens=1000, thinking={"type": "disabled"})
    assert provider.count() == 0
