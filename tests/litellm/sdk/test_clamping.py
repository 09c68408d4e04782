"""`on_limit: clamp` through LiteLLM's SDK and Router."""

import pytest

from payonce import Refused
from tests.asgi.harness import write_policy
from tests.litellm.sdk.calls import CLAUDE, call
from tests.litellm.sdk.test_attempts import create_router, send_call
from tests.support import read_records

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _enable_clamp(enable_callback, tmp_path):
    policy = {"budgets": [{"per": "session", "limit": "0.3", "on_limit": "clamp"}]}
    enable_callback(policy_file=write_policy(tmp_path, policy))


def assert_limits_were_sent(provider, directory, expected_count):
    sent = [
        each.body.get("max_tokens") or each.body["max_completion_tokens"] for each in provider.calls
    ]
    attempts = sorted(read_records(directory, "attempt"), key=lambda each: each["route_attempt"])
    assert sent == [attempt["output_budget"] for attempt in attempts]
    assert len(sent) == expected_count
    assert all(8192 <= limit < 16_000 for limit in sent)
    return sent


@pytest.mark.parametrize("name", ["completion", "acompletion"])
def test_router_clamps_each_retry_and_fallback(provider, tmp_path, name):
    provider.script("claude-sonnet-4-5", status=529)
    router = create_router(provider, CLAUDE, "openai/gpt-5", num_retries=1, retry_after=0)
    send_call(router, name, temperature=1, max_tokens=60_000, litellm_session_id="run")
    primary, retry, fallback = assert_limits_were_sent(provider, tmp_path, 3)
    assert primary == retry < fallback


def test_a_retry_of_the_provider_sdk_reserves_the_lowered_limit(provider, tmp_path):
    provider.script(times=1, status=429, headers={"retry-after-ms": "1"})
    headers = {"X-PayOnce-Session": "run"}
    call(provider, model="openai/gpt-5", temperature=1, max_retries=1, extra_headers=headers)
    assert_limits_were_sent(provider, tmp_path, 2)


def test_a_limit_that_litellm_would_drop_is_not_clamped(provider):
    with pytest.raises(Refused):
        call(
            provider,
            "chat_to_anthropic",
            litellm_session_id="run",
            additional_drop_params=["max_tokens"],
        )
    assert provider.count() == 0
