"""Settlement of a provider's error response to a LiteLLM call."""

import litellm
import pytest

from tests.litellm.sdk.calls import call, list_call_variants
from tests.support import read_records

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "mode"), list_call_variants(["chat", "chat_to_anthropic", "chat_to_bedrock"])
)
def test_slow_400_about_a_tool_is_released(enable_callback, provider, tmp_path, kind, mode):
    enable_callback()
    error = {"message": "Invalid schema for function 'list_blocked_users'."}
    if kind != "chat_to_bedrock":
        error = {"type": "error", "error": error | {"type": "invalid_request_error"}}
    provider.script(status=400, error=error, delay=0.11)
    with pytest.raises(litellm.BadRequestError):
        call(provider, kind, mode)
    assert [attempt["settlement_state"] for attempt in read_records(tmp_path, "attempt")] == [
        "released"
    ]
