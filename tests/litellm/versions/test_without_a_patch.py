"""With any one patch disabled, budgets are enforced and tenants are isolated."""

import pytest

from payonce.litellm.patches import PATCHES
from tests.litellm.versions.hosts import ZERO_BUDGET_KEY
from tests.litellm.versions.test_formats import ROUTED, parametrize_hosts

pytestmark = pytest.mark.slow

CALL_KINDS = ["chat", "responses", "messages", "messages_to_openai", "embeddings"]


@pytest.fixture(params=[patch.name for patch in PATCHES], autouse=True)
def _disable_patch(request, host):
    host.set_patch_enabled(request.param, False)
    yield
    host.set_patch_enabled(request.param, True)


def has_charged_attempts(host, count):
    """Whether exactly `count` attempts exist, each with a cost or an exposure."""
    attempts = host.read_new_records("attempt", count)
    amounts = [attempt.get("cost_usd") or attempt.get("exposure_usd") for attempt in attempts]
    return len(attempts) == count and all(float(amount) > 0 for amount in amounts)


@parametrize_hosts(CALL_KINDS)
def test_each_tenant_is_budgeted_separately(host, provider, key, kind):
    assert host.send_call(kind, key) != host.send_call(kind, f"{key}-other") or kind == "embeddings"
    assert provider.count() == 2
    assert has_charged_attempts(host, 2)
    assert len({attempt["tenant"] for attempt in host.read_new_records("attempt")}) == 2
    with pytest.raises(Exception, match="would exceed the tenant budget"):
        host.send_call(kind, ZERO_BUDGET_KEY)
    assert provider.count() == 2


@parametrize_hosts(["chat", "messages"])
def test_stream_is_recorded(host, provider, key, kind):
    assert host.send_call(kind, key, stream=True) != host.send_call(
        kind, f"{key}-other", stream=True
    )
    assert has_charged_attempts(host, 2)


@parametrize_hosts(["chat", "messages"], ROUTED)
def test_fallback_is_an_uncached_attempt(host, provider, key, kind):
    provider.script(times=1, status=404)
    host.send_call(kind, key, on_failure="fallback")
    states = sorted(attempt["settlement_state"] for attempt in host.read_new_records("attempt", 2))
    assert states == ["released", "settled"]
    host.send_call(kind, key, on_failure="fallback")
    assert provider.count() == 3
