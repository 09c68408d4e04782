from hashlib import sha256

import pytest

from payonce import Identity
from tests.asgi.harness import CHAT, async_wait_until, write_policy
from tests.asgi.sample_requests import build_request
from tests.support import build_chat_body

DAY = 86400
IMAGE = [{"type": "image_url", "image_url": {"url": "https://example.com/cat.png"}}]
CASES_BY_FLAG = {
    "any_temperature": (build_chat_body(temperature=1), {}, "temperature"),
    "streams": (build_chat_body(stream=True), {}, "streaming"),
    "remote_urls": (build_chat_body(IMAGE), {}, "remote_url"),
    "tool_calls": (build_chat_body(), {"finish": "tool_call"}, "miss"),
    "truncated": (build_chat_body(max_tokens=1), {"finish": "length", "output_tokens": 1}, "miss"),
}


@pytest.fixture
def create_app_with_rules(create_harness):
    return lambda *rules, **settings: create_harness(policy={"cache": list(rules)}, **settings)


async def authorize(connection):
    return Identity("t-1", team="g-1", aliases={"tenant": "evals", "team": "search"})


@pytest.mark.parametrize("flag", CASES_BY_FLAG)
async def test_flag_applies_only_to_its_own_reason_and_tenant(create_app_with_rules, flag):
    body, mock_options, default_outcome = CASES_BY_FLAG[flag]
    other_flags = {name: True for name in CASES_BY_FLAG if name != flag}
    harness = create_app_with_rules({"tenant": "sk-alice", flag: True}, other_flags)
    harness.provider.script(**mock_options)
    assert await harness.post_twice(body) == ["miss", "hit"]
    assert await harness.post_twice(body, key="sk-bob") == [default_outcome] * 2


@pytest.mark.parametrize("flag", CASES_BY_FLAG)
async def test_entry_stored_under_a_flag_requires_that_flag(create_app_with_rules, flag):
    body, mock_options, default_outcome = CASES_BY_FLAG[flag]
    harness = create_app_with_rules({flag: True})
    harness.provider.script(**mock_options)
    assert await harness.post_twice(body) == ["miss", "hit"]
    assert await create_app_with_rules().post_each(body) == [default_outcome]


@pytest.mark.parametrize(
    ("matcher", "outcome"),
    [
        ({"tenant": "t-1"}, "hit"),
        ({"tenant": "evals"}, "hit"),
        ({"team": "g-1"}, "hit"),
        ({"team": "search", "model": "GPT-4o*", "service": "chat"}, "hit"),
        ({"tenant": "search"}, "temperature"),
        ({"team": "evals"}, "temperature"),
        ({"tenant": "evals", "model": "gpt-4o"}, "temperature"),
        ({"service": "embedding"}, "temperature"),
    ],
)
async def test_rule_applies_if_every_matcher_matches(create_app_with_rules, matcher, outcome):
    harness = create_app_with_rules(
        {**matcher, "any_temperature": True}, authorize=authorize, auth=None
    )
    assert (await harness.post_twice(build_chat_body(temperature=1)))[1] == outcome


async def test_tenant_matches_the_sha256_of_an_api_key(create_app_with_rules):
    harness = create_app_with_rules(
        {"tenant": sha256(b"sk-alice").hexdigest().upper(), "streams": True}
    )
    assert await harness.post_twice(build_chat_body(stream=True)) == ["miss", "hit"]


async def test_only_the_first_matching_rule_applies(create_app_with_rules):
    harness = create_app_with_rules({"model": "gpt-4o-mini", "ttl": "1d"}, {"streams": True})
    assert await harness.post_twice(build_chat_body(stream=True)) == ["streaming"] * 2
    assert await harness.post_twice(build_chat_body(stream=True, model="gpt-4o")) == ["miss", "hit"]


async def test_a_rule_can_be_stricter_than_the_settings(create_app_with_rules):
    rules = ({"tenant": "sk-alice", "streams": False}, {"tenant": "sk-bob", "ttl": 0})
    harness = create_app_with_rules(*rules, cache_skip_streaming=False)
    assert await harness.post_twice(build_chat_body(stream=True)) == ["streaming"] * 2
    assert await harness.post_twice(key="sk-bob") == ["no_store"] * 2
    assert await harness.post_twice(build_chat_body(stream=True), key="sk-carol") == ["miss", "hit"]


async def test_entry_is_not_served_to_a_team_without_the_flag(create_app_with_rules):
    async def authorize_by_header(connection):
        return Identity("acme", team=connection.headers["x-request-id"])

    rule = {"team": "a", "tool_calls": True, "ttl": "30d"}
    harness = create_app_with_rules(rule, authorize=authorize_by_header, auth=None)
    harness.provider.script(finish="tool_call")
    assert await harness.post_twice(headers={"x-request-id": "a"}) == ["miss", "hit"]
    assert await harness.post_twice(headers={"x-request-id": "b"}) == ["miss", "miss"]


@pytest.mark.parametrize(
    ("body", "mock_options"),
    [
        (build_chat_body(), {}),
        (build_chat_body(max_tokens=100), {}),
        (build_chat_body(max_tokens=5), {"usage": False}),
        (build_chat_body(max_tokens=5), {"text": ""}),
    ],
)
async def test_response_truncated_below_max_tokens_is_not_stored(
    create_app_with_rules, body, mock_options
):
    harness = create_app_with_rules({"truncated": True})
    harness.provider.script(finish="length", output_tokens=5, **mock_options)
    assert await harness.post_twice(body) == ["miss", "miss"]


@pytest.mark.parametrize(
    "request_args",
    [
        (build_chat_body(max_tokens=5, stream=True), CHAT),
        build_request("anthropic_messages", max_tokens=5),
        build_request("openai_responses", max_output_tokens=5),
    ],
)
async def test_response_truncated_at_max_tokens_is_stored_in_any_format(
    create_app_with_rules, request_args
):
    harness = create_app_with_rules({"truncated": True, "streams": True})
    harness.provider.script(finish="length", output_tokens=5)
    assert await harness.post_twice(*request_args) == ["miss", "hit"]


async def test_no_flag_overrides_server_tools_or_multiple_choices(create_app_with_rules):
    harness = create_app_with_rules(dict.fromkeys(CASES_BY_FLAG, True))
    assert (
        await harness.post_twice(build_chat_body(IMAGE, web_search_options={}))
        == ["server_tools"] * 2
    )
    assert await harness.post_twice(build_chat_body(n=2)) == ["multiple_choices"] * 2


async def test_rule_ttl_applies_only_while_the_rule_exists(create_app_with_rules):
    harness = create_app_with_rules({"ttl": "30d"})
    await harness.post()
    harness.clock.advance(29 * DAY)
    assert await harness.post_each(build_chat_body()) == ["hit"]
    harness.clock.advance(2 * DAY)
    assert await harness.post_each(build_chat_body()) == ["miss"]
    app_without_rule = create_app_with_rules()
    app_without_rule.clock.set(harness.clock() + 7200)
    assert await app_without_rule.post_each(build_chat_body()) == ["miss"]


async def test_only_ignored_fields_are_excluded_from_the_key(create_app_with_rules):
    harness = create_app_with_rules({"ignore": ["user", "metadata.run", "header:X-Session"]})

    async def post_request(user, run, session, suite="a", route="eu"):
        body = build_chat_body(user=user, metadata={"run": run, "suite": suite})
        headers = {"x-session": session, "x-route": route}
        return (await harness.post_each(body, headers=headers))[0]

    assert await post_request("u1", 1, "s1") == "miss"
    assert await post_request("u2", {"deep": ["x" * 100]}, "s2") == "hit"
    assert await post_request("u1", 1, "s1", suite="b") == "miss"
    assert await post_request("u1", 1, "s1", route="us") == "miss"
    assert harness.provider.calls[0].body["metadata"] == {"run": 1, "suite": "a"}


async def test_entry_stored_with_an_ignored_field_requires_the_rule(create_app_with_rules):
    await create_app_with_rules({"ignore": ["metadata"]}).post(build_chat_body(metadata={"run": 1}))
    assert await create_app_with_rules().post_each(
        build_chat_body(), build_chat_body(metadata={"run": 1})
    ) == [
        "miss",
        "miss",
    ]


async def test_ignored_fields_apply_to_per_input_embedding_keys(create_app_with_rules):
    harness = create_app_with_rules({"service": "embedding", "ignore": ["user"]})
    for user, inputs in (("u1", ["a"]), ("u2", ["a", "b"])):
        body = {"model": "text-embedding-3-small", "input": inputs, "user": user}
        await harness.post(body, "/v1/embeddings")
    assert [call.body["input"] for call in harness.provider.calls] == [["a"], ["b"]]


@pytest.mark.slow
async def test_rules_reload_with_the_policy_file(create_app_with_rules, tmp_path):
    harness = create_app_with_rules()
    assert await harness.post_each(build_chat_body(stream=True)) == ["streaming"]
    runtime = harness.app.runtime_provider.running
    write_policy(tmp_path, {"cache": [{"streams": True}]})
    await async_wait_until(lambda: runtime.policy.cache)
    assert await harness.post_twice(build_chat_body(stream=True)) == ["miss", "hit"]
    write_policy(tmp_path, {"cache": []})
    await async_wait_until(lambda: not runtime.policy.cache)
    assert await harness.post_each(build_chat_body(stream=True)) == ["streaming"]


def build_billing_request(format_name, first_line):
    blocks = [{"type": "text", "text": first_line}, {"type": "text", "text": "Be brief."}]
    hello = {"role": "user", "content": "Hello"}
    fields = {
        "anthropic_messages": {"system": blocks},
        "bedrock_converse": {"system": [{"text": first_line}, {"text": "Be brief."}]},
        "gemini_generate": {"systemInstruction": {"parts": [{"text": first_line}]}},
        "openai_responses": {"instructions": f"{first_line}\nBe brief."},
        "openai_chat": {"messages": [{"role": "system", "content": blocks}, hello]},
    }
    return build_request(format_name, **fields[format_name])


@pytest.mark.parametrize(
    "format_name",
    [
        "anthropic_messages",
        "bedrock_converse",
        "gemini_generate",
        "openai_responses",
        "openai_chat",
    ],
)
async def test_billing_nonce_is_excluded_from_digests(harness, format_name):
    line = "x-anthropic-billing-header: cc_version=2.1.7; cc_entrypoint=cli; cch={};"
    body, path = build_billing_request(format_name, line.format("0a1b2"))
    other, _ = build_billing_request(format_name, line.format("ffe01"))
    assert await harness.post_each(body, other, path=path) == ["miss", "hit"]
    await harness.post(other, path, headers={"cache-control": "no-store"})
    assert b"cch=0a1b2;" in harness.provider.calls[0].raw
    one, another = harness.read_column("attempt", "stable_prefix_digest")
    assert one == another is not None


async def test_text_that_resembles_a_nonce_changes_the_key(harness):
    line = "x-anthropic-billing-header: cch={};"
    assert await harness.post_each(
        build_chat_body(line.format(1)), build_chat_body(line.format(2))
    ) == ["miss", "miss"]
    bodies = [build_billing_request("openai_chat", f"Say cch={number};")[0] for number in (1, 2)]
    assert await harness.post_each(*bodies) == ["miss", "miss"]
