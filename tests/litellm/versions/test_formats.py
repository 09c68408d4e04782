"""Behaviour that every LiteLLM release must have, for every API format and host."""

import pytest

from tests.litellm.sdk.calls import CALL_KINDS, TEXT_KINDS
from tests.litellm.versions.hosts import ZERO_BUDGET_KEY

pytestmark = pytest.mark.slow

HOSTS = ("sdk-sync", "sdk-async", "router-sync", "router-async", "proxy")
ROUTED = ("router-sync", "router-async", "proxy")
# A sync Router makes these calls itself, with no retry or fallback.
UNROUTED_WHEN_SYNC = ("completions", "responses", "responses_to_anthropic", "rerank")


def parametrize_hosts(kinds, hosts=HOSTS, *, extra_cases=()):
    def is_supported(host, kind):
        if host == "router-sync" and kind in UNROUTED_WHEN_SYNC:
            return False
        return CALL_KINDS[kind][0] or not host.endswith("-sync")

    cases = [(host, kind) for host in hosts for kind in kinds if is_supported(host, kind)]
    return pytest.mark.parametrize(("host", "kind"), [*cases, *extra_cases], indirect=["host"])


def read_settlement_states(host, count):
    attempts = host.read_new_records("attempt", count)
    attempts.sort(key=lambda attempt: (attempt["time"], attempt["route_attempt"]))
    return [attempt["settlement_state"] for attempt in attempts]


def read_outcomes(host, count):
    return [(d["outcome"], d["accepted"]) for d in host.read_new_records("delivery", count)]


def script_rerank_usage(provider):
    provider.script("rerank-v3.5", raw_usage={"search_units": 1})


@parametrize_hosts(CALL_KINDS)
def test_repeated_call_is_a_hit_only_for_its_tenant(host, provider, key, kind):
    script_rerank_usage(provider)
    assert host.send_call(kind, key) == host.send_call(kind, key)
    assert provider.count() == 1
    host.send_call(kind, f"{key}-other")
    assert provider.count() == 2
    assert read_outcomes(host, 3) == [("miss", True), ("hit", True), ("miss", True)]
    assert read_settlement_states(host, 2) == ["settled", "settled"]
    for attempt in host.read_new_records("attempt"):
        assert attempt["usage_source"] == "provider"
        assert attempt["host_request_id"]


@parametrize_hosts(TEXT_KINDS)
def test_metered_stream_is_replayed(host, provider, key, kind):
    provider.script(events=3)
    assert host.send_call(kind, key, stream=True) == host.send_call(kind, key, stream=True)
    assert provider.count() == 1
    assert read_outcomes(host, 2) == [("miss", True), ("hit", True)]
    (attempt,) = host.read_new_records("attempt")
    assert (attempt["settlement_state"], attempt["output_tokens"]) == ("settled", 5)


@parametrize_hosts(CALL_KINDS)
def test_exhausted_budget_refuses_the_call(host, provider, kind):
    with pytest.raises(Exception, match="would exceed the tenant budget"):
        host.send_call(kind, ZERO_BUDGET_KEY)
    assert provider.count() == 0
    assert read_outcomes(host, 1) == [("refused", False)]


@parametrize_hosts(
    CALL_KINDS, ROUTED, extra_cases=[("sdk-sync", "chat"), ("sdk-async", "chat_to_anthropic")]
)
def test_retry_is_another_attempt_of_the_request(host, provider, key, kind):
    provider.script(times=1, status=503)
    script_rerank_usage(provider)
    host.send_call(kind, key, on_failure="retry")
    assert provider.count() == 2
    assert read_settlement_states(host, 2) == ["released", "settled"]
    assert read_outcomes(host, 1) == [("miss", True)]


@parametrize_hosts(CALL_KINDS, ROUTED, extra_cases=[("sdk-sync", "chat"), ("sdk-async", "chat")])
def test_fallback_is_an_uncached_attempt(host, provider, key, kind):
    provider.script(times=1, status=404)
    script_rerank_usage(provider)
    host.send_call(kind, key, on_failure="fallback")
    assert read_settlement_states(host, 2) == ["released", "settled"]
    assert read_outcomes(host, 1) == [("miss", True)]
    host.send_call(kind, key, on_failure="fallback")
    assert provider.count() == 3


# The newest proxy reads a Responses stream to its end, even after a disconnect.
@parametrize_hosts(
    ["chat", "responses", "messages"],
    ("sdk-async", "router-async"),
    extra_cases=[("proxy", "chat"), ("proxy", "messages")],
)
def test_abandoned_stream_stays_pending(host, provider, key, kind):
    provider.script(events=12, hang_after=9)
    host.send_and_disconnect(kind, key, stream=True)
    assert read_settlement_states(host, 1) == ["pending"]
    assert read_outcomes(host, 1) == [("miss", False)]


@parametrize_hosts(["chat", "responses", "messages", "embeddings"], ("sdk-async", "router-async"))
def test_cancelled_call_stays_pending(host, provider, key, kind):
    provider.script(hang=True)
    host.send_and_disconnect(kind, key, stream=False)
    assert read_settlement_states(host, 1) == ["pending"]
    assert read_outcomes(host, 1) == [("miss", False)]
