import json

import pytest

from payonce.runtime.provider import close_all
from tests.asgi.harness import CHAT, get_fields, get_outcome
from tests.asgi.sample_requests import NON_STREAMING, build_request
from tests.support import build_chat_body


async def test_ten_identical_requests_record_one_attempt(harness):
    responses = [await harness.post() for _ in range(10)]

    assert [get_outcome(response) for response in responses] == ["miss"] + ["hit"] * 9
    assert len({response.content for response in responses}) == harness.provider.count() == 1
    request_records, (entry,) = harness.read_records("delivery"), harness.read_records("entry")
    assert [record["request_id"] for record in request_records] == [
        response.headers["x-payonce-request-id"] for response in responses
    ]
    assert {get_fields(record, "entry_id", "accepted") for record in request_records} == {
        (entry["entry_id"], True)
    }
    assert entry["attempt_id"] == harness.attempt["attempt_id"]
    assert harness.attempt["cost_usd"] == (await harness.get_budget())["spent"] == "0.0000045"


@pytest.mark.parametrize("format_name", NON_STREAMING)
async def test_every_format_is_cached_under_any_prefix(harness, format_name):
    body, path = build_request(format_name)
    assert await harness.post_twice(body, f"/eu/gateway{path}") == ["miss", "hit"]
    assert get_fields(harness.attempt, "endpoint_family", "settlement_state") == (
        format_name,
        "settled",
    )


def build_tool_result_body(call_id):
    return build_chat_body(messages=[{"role": "tool", "tool_call_id": call_id, "content": "7"}])


def build_schema_body(*names):
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    return build_chat_body(
        response_format={"type": "json_schema", "json_schema": {"schema": schema}}
    )


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (build_chat_body(num_ctx=2048), build_chat_body(num_ctx=8192)),
        (build_chat_body(system="a"), build_chat_body(system="b")),
        (build_chat_body(instructions="a"), build_chat_body(instructions="b")),
        (build_tool_result_body("call_1"), build_tool_result_body("call_2")),
        (build_chat_body(stop=["\n"]), build_chat_body(stop=[" "])),
        (build_chat_body("Hello"), build_chat_body("Hello ")),
        (build_chat_body(user="ann"), build_chat_body(user="bob")),
        (build_chat_body(cache_salt="a"), build_chat_body(cache_salt="b")),
        (build_chat_body(cache="ephemeral"), build_chat_body(cache="off")),
        (build_schema_body("reason", "verdict"), build_schema_body("verdict", "reason")),
        (build_chat_body(), build_chat_body(stream=True)),
    ],
)
async def test_requests_that_differ_in_one_field_make_two_calls(create_harness, one, other):
    harness = create_harness(cache_skip_streaming=False)
    harness.provider.script(text="{}")
    assert await harness.post_each(one, other, one, other) == ["miss", "miss", "hit", "hit"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"key": "sk-bob"}, "miss"),
        ({"path": f"{CHAT}?api-version=2"}, "miss"),
        ({"path": f"/eu{CHAT}"}, "miss"),
        ({"headers": {"openai-beta": "x"}}, "miss"),
        ({"headers": {"anthropic-version": "x"}}, "miss"),
        ({"headers": {"x-payonce-revision": "2"}}, "miss"),
        ({"headers": {"x-region": "eu"}}, "miss"),
        ({"headers": {"user-agent": "other", "traceparent": "00-1-2-01"}}, "hit"),
        ({"headers": {"x-payonce-prompt-version": "2"}}, "hit"),
    ],
)
async def test_key_covers_only_what_can_affect_the_response(create_harness, options, expected):
    harness = create_harness(cache_key_headers="X-Region")
    await harness.post()
    assert get_outcome(await harness.post(**options)) == expected


async def test_reordered_keys_hit_after_a_restart(create_harness):
    await create_harness().post(build_chat_body())
    close_all()
    reformatted = json.dumps(
        build_chat_body(litellm_trace_id="t"), sort_keys=True, indent=2
    ).encode()
    assert get_outcome(await create_harness().post(reformatted)) == "hit"


async def test_new_policy_revision_invalidates_entries(create_harness):
    await create_harness(policy={"revisions": {"cache": "1"}}).post()
    close_all()
    assert get_outcome(await create_harness(policy={"revisions": {"cache": "2"}}).post()) == "miss"


async def test_forged_fields_do_not_select_another_tenants_entry(harness):
    forged = build_chat_body(
        cache_key="k", preset_cache_key="k", metadata={"tenant": "alice"}, user="alice"
    )
    alice_response = await harness.post(forged)
    bob_response = await harness.post(forged, key="sk-bob", headers={"x-tenant": "alice"})
    assert get_outcome(bob_response) == "miss"
    assert bob_response.content != alice_response.content


async def test_embedding_batch_preserves_its_indexes(harness):
    single = (await harness.post(*build_request("openai_embeddings", input=["a"]))).json()["data"]
    batch = (await harness.post(*build_request("openai_embeddings", input=["b", "a", "c"]))).json()[
        "data"
    ]
    assert [item["index"] for item in batch] == [0, 1, 2]
    assert [item["embedding"] == single[0]["embedding"] for item in batch] == [False, True, False]


async def test_trim_text_applies_only_to_message_text(create_harness):
    harness = create_harness(cache_trim_text=True)
    bodies = (
        build_chat_body("Hi", stop=["\n"]),
        build_chat_body(" Hi\n", stop=["\n"]),
        build_chat_body("Hi", stop=[" "]),
    )
    assert await harness.post_each(*bodies) == ["miss", "hit", "miss"]


async def test_hit_omits_per_call_headers(harness):
    miss, hit = await harness.post(), await harness.post()
    per_call = {"set-cookie", "x-request-id", "x-ratelimit-remaining-requests"}
    assert per_call <= set(miss.headers)
    assert per_call.isdisjoint(hit.headers)
    assert hit.headers["content-type"] == miss.headers["content-type"]


async def test_reads_do_not_extend_the_ttl(create_harness):
    harness = create_harness(cache_ttl="90s")
    assert (await harness.post()).headers["cache-status"] == "payonce; fwd=miss"
    harness.clock.advance(89)
    hit = await harness.post()
    assert get_fields(hit.headers, "cache-status", "age") == ("payonce; hit; ttl=1", "89")
    harness.clock.advance(1)
    assert await harness.post_twice() == ["miss", "hit"]
    assert harness.read_column("delivery", "entry_age") == [None, 89, None, 0]


async def test_oldest_entry_is_evicted(create_harness):
    harness = create_harness(cache_max_size=2)
    assert await harness.post_each(*map(build_chat_body, "aabc")) == ["miss", "hit", "miss", "miss"]
    assert await harness.post_each(*map(build_chat_body, "cba")) == ["hit", "hit", "miss"]
