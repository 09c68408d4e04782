import pytest

from tests.asgi.harness import METERED, build_one_dollar_request, get_fields
from tests.asgi.proxies import BACKUP, PRIMARY, create_fallback_app
from tests.asgi.sample_requests import build_request
from tests.support import build_chat_body

SYSTEM_PROMPT = "Follow the rules. " * 400


def build_system_prompt_request(prompt, system_prompt=SYSTEM_PROMPT, **extra):
    messages = [{"role": "system", "content": system_prompt}, {"role": "user", "content": prompt}]
    return build_one_dollar_request(messages=messages, **extra)


def build_policy(**rule):
    return METERED | {"prompt_cache": [{"mode": "explicit", **rule}]}


@pytest.mark.parametrize(
    ("script", "rule", "expected"),
    [
        ({"cache_read_tokens": 9}, {}, "read"),
        ({"cache_read_tokens": 0, "cache_write_tokens": 9}, {}, "write"),
        ({"cache_read_tokens": 9, "cache_write_tokens": 9}, {}, "read_write"),
        ({"cache_read_tokens": 0}, {}, "miss"),
        ({"cache_read_tokens": 0}, {"min_prefix_tokens": 1024}, "ineligible"),
        ({}, {"mode": "none"}, "ineligible"),
        ({}, {}, "unknown"),
        ({"usage": False}, {}, "unknown"),
    ],
)
async def test_the_outcome_comes_from_the_counters_alone(create_harness, script, rule, expected):
    harness = create_harness(policy=build_policy(**rule))
    harness.provider.script(**script)
    await harness.post(build_chat_body(prompt_cache_key="k"))
    assert harness.attempt["cache_outcome"] == expected
    assert (harness.attempt["cache_state"] == "warm") == expected.startswith("read")


@pytest.mark.parametrize(
    ("request_arguments", "hint"),
    [
        (build_request("anthropic_messages", system=SYSTEM_PROMPT), "cache_control"),
        (build_request("bedrock_converse", system=[{"text": SYSTEM_PROMPT}]), "cachePoint"),
        (build_request("openai_responses", instructions=SYSTEM_PROMPT), "prompt_cache_key"),
        (build_request("openai_chat", **build_system_prompt_request("Hi")), "prompt_cache_key"),
        (
            build_request(
                "openai_chat", **build_system_prompt_request("Hi", model="claude-haiku-4-5")
            ),
            "cache_control",
        ),
    ],
)
async def test_a_policy_adds_the_formats_own_hint(create_harness, request_arguments, hint):
    harness = create_harness(
        cache_enabled=False, policy=build_policy(ttl="1h", stable_prefix_revision="r7")
    )
    harness.provider.script(prompt_cache=1024)
    await harness.post_twice(*request_arguments)
    assert harness.read_column("attempt", "cache_outcome") == ["write", "read"]
    recorded = get_fields(
        harness.read_records("attempt")[0], "cache_hint_sent", "stable_prefix_revision"
    )
    assert recorded == (hint, "r7")
    assert (b'"ttl":"1h"' in harness.provider.calls[0].raw) == (hint != "prompt_cache_key")


@pytest.mark.parametrize(
    ("rule", "extra"),
    [
        ({"model": "claude-*"}, {}),
        ({"endpoint_family": "openai_responses"}, {}),
        ({"mode": "implicit"}, {}),
        ({"min_prefix_tokens": 100_000}, {}),
        ({}, {"prompt_cache_key": "the client's own"}),
    ],
)
async def test_no_hint_is_added_where_the_policy_does_not_apply(create_harness, rule, extra):
    harness = create_harness(policy=build_policy(**rule))
    await harness.post(build_system_prompt_request("Hi", **extra))
    assert harness.provider.calls[0].body == build_system_prompt_request("Hi", **extra)


async def test_tenants_do_not_share_a_prompt_cache_key(create_harness):
    harness = create_harness(policy=build_policy())
    for key, prompt in [("sk-alice", "1"), ("sk-alice", "2"), ("sk-bob", "1")]:
        await harness.post(build_system_prompt_request(prompt), key=key)
    first, same, other = (call.body["prompt_cache_key"] for call in harness.provider.calls)
    assert first == same != other


async def test_a_missing_expected_counter_is_recorded(create_harness):
    harness = create_harness(
        policy=build_policy(expected_evidence=["cache_read_tokens", "cache_write_tokens"])
    )
    harness.provider.script(cache_read_tokens=0)
    await harness.post()
    assert harness.attempt["cache_evidence_missing"] == ["cache_write_tokens"]


async def test_the_prefix_digest_changes_with_the_prefix_alone(harness):
    await harness.post_each(
        build_system_prompt_request("1"),
        build_system_prompt_request("2"),
        build_system_prompt_request("1", "It is 12:01."),
    )
    first, same, other = harness.read_column("attempt", "stable_prefix_digest")
    assert first == same != other


@pytest.mark.parametrize(("writes", "hint"), [(True, "cache_control"), (False, "none")])
async def test_a_fallback_gets_its_own_hint_unless_writes_are_forbidden(
    create_harness, writes, hint
):
    rules = build_policy(model="backup-*", hint="cache_control") | {
        "fallback": {"cache_writes": writes}
    }
    harness = create_harness(create_fallback_app(PRIMARY, BACKUP), policy=rules)
    harness.provider.script("metered", status=500)
    await harness.post(build_system_prompt_request("Hi", prompt_cache_key="k"))
    assert harness.read_column("attempt", "cache_hint_sent") == ["prompt_cache_key", hint]
