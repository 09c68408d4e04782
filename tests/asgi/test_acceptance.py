import json

import pytest

from tests.asgi.harness import create_static_app, get_fields, get_outcome
from tests.asgi.sample_requests import GENERATIONS, STREAMS, build_request

COMPLETION = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}


@pytest.mark.parametrize("name", GENERATIONS)
async def test_only_a_complete_response_is_stored(create_harness, name):
    harness = create_harness(cache_skip_streaming=False)
    failures = [{"finish": "length"}, {"finish": "refusal"}, {"text": " "}, {"status": 500}]
    failures += [{"error_after": 2}, {"cut_after": 2}]
    for failure in failures:
        harness.provider.script(times=1, **failure)
        assert get_outcome(await harness.post(*GENERATIONS[name])) == "miss"
        assert harness.read_records("entry") == [], failure
    assert harness.read_column("delivery", "accepted") == [False] * len(failures)
    assert None not in harness.read_column("delivery", "reason")
    assert await harness.post_twice(*GENERATIONS[name]) == ["miss", "hit"]


@pytest.mark.parametrize(("allowed", "second"), [(False, "miss"), (True, "hit")])
@pytest.mark.parametrize("name", [name for name in GENERATIONS if "completions" not in name])
async def test_tool_calls_are_stored_only_where_a_setting_allows(
    create_harness, name, allowed, second
):
    harness = create_harness(cache_skip_streaming=False, cache_tool_calls=allowed)
    harness.provider.script(finish="tool_call")
    assert await harness.post_twice(*GENERATIONS[name]) == ["miss", second]
    assert harness.read_column("delivery", "accepted") == [True, True]


@pytest.mark.parametrize("name", STREAMS)
async def test_a_stream_that_a_host_closes_early_is_not_stored_or_settled(create_harness, name):
    source = create_harness(cache_enabled=False)
    full_body = (await source.post(*STREAMS[name])).content
    harness = create_harness(
        create_static_app(full_body[: len(full_body) // 2]), cache_skip_streaming=False
    )
    assert await harness.post_twice(*STREAMS[name]) == ["miss", "miss"]
    assert sorted(harness.read_column("attempt", "settlement_state")) == [
        "pending",
        "pending",
        "settled",
    ]


@pytest.mark.parametrize("name", STREAMS)
async def test_an_error_after_output_leaves_the_attempt_pending(harness, name):
    harness.provider.script(events=9, error_after=7)
    assert (await harness.post(*STREAMS[name])).status_code == 200
    assert get_fields(harness.attempt, "settlement_state", "output_tokens") == ("pending", None)


@pytest.mark.parametrize("name", [name for name in GENERATIONS if name != "bedrock_converse"])
async def test_a_200_that_starts_with_an_error_is_released(harness, name):
    harness.provider.script(error_after=0)
    assert (await harness.post(*GENERATIONS[name])).status_code == 200
    assert get_fields(harness.attempt, "settlement_state", "output_tokens") == ("released", None)


@pytest.mark.parametrize("body", [b"", b"<html>", b"{}", b"[]", b'{"choices": [{"mess', b"\0\1"])
async def test_an_unparseable_200_is_forwarded_and_not_stored(create_harness, body):
    harness = create_harness(create_static_app(body))
    assert (await harness.post()).content == body
    assert get_outcome(await harness.post()) == "miss"


@pytest.mark.parametrize("data", ["[]", '[{"embedding": []}]', '[{"index": 0}]', "7"])
async def test_embeddings_without_vectors_are_not_stored(create_harness, data):
    harness = create_harness(create_static_app(b'{"data": %s}' % data.encode()))
    assert await harness.post_twice(*build_request("openai_embeddings")) == ["miss", "miss"]


@pytest.mark.parametrize(
    ("reason", "extra", "headers"),
    [
        (None, {"model": "gpt-4o-mini-2024-07-18"}, {}),
        ("fallback", {"model": "claude-haiku-4-5"}, {}),
        ("fallback", {"model": "claude-haiku-4-5", "usage": None}, {}),
        ("fallback", {}, {"x-litellm-attempted-fallbacks": "1"}),
        ("host_no_store", {}, {"cache-control": "private, no-store"}),
        ("too_large", {"padding": "x" * 1000}, {}),
        ("unreadable_answer", {}, {"content-encoding": "snappy"}),
    ],
)
async def test_request_record_has_the_reason_a_response_was_not_stored(
    create_harness, reason, extra, headers
):
    response = COMPLETION | {"usage": {"prompt_tokens": 1, "completion_tokens": 1}} | extra
    host = create_static_app(json.dumps(response).encode(), headers=headers)
    harness = create_harness(host, cache_max_entry_bytes=1000)
    await harness.post()
    assert harness.read_column("delivery", "reason") == [reason]
    assert len(harness.read_records("entry")) == (reason is None)
