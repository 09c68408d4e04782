"""Recorded provider traffic, which is stored outside the repository."""

import json
import re

import pytest

from tests.asgi.harness import create_static_app
from tests.asgi.sample_requests import build_request
from tests.support import RECORDED

pytestmark = pytest.mark.skipif(not RECORDED.is_dir(), reason="the recorded traffic is not here")

# Matches the raw text, so that the check is independent of the format adapters.
UNCACHEABLE_PATTERN = re.compile(
    r'"(finish_reason|stop_reason|finishReason|stopReason)":\s*"(length|model_length|max_tokens'
    r"|content_filter|error|refusal|pause_turn|MAX_TOKENS|SAFETY|RECITATION|guardrail_intervened)"
    r'|"status":\s*"(incomplete|failed|queued)"|"refusal":\s*"[^"]|"blockReason"|"error":\s*\{'
)


def read_recordings(name):
    with (RECORDED / name).open() as file:
        return [json.loads(line) for line in file]


def create_replay_harness(create_harness):
    hosts = []

    async def app(scope, receive, send):
        await hosts[-1](None)(scope, receive, send)

    settings = {"cache_skip_streaming": False, "cache_only_deterministic": False}
    # The recordings have a usage chunk whether or not the request set `include_usage`.
    settings["stream_usage"] = False
    return create_harness(lambda _: app, cache_tool_calls=True, **settings), hosts.append


def assert_usage_matches(harness, recordings):
    attempts = harness.read_records("attempt")
    assert len(attempts) == len(recordings)
    for line, attempt in zip(recordings, attempts, strict=True):
        expected = line.get("expected", {})
        assert {name: attempt[name] for name in expected} == expected, line["source"]
        assert attempt["endpoint_family"] == line["family"]


@pytest.mark.slow
@pytest.mark.parametrize("chunk_size", [1 << 30, 61])
async def test_every_exchange_passes_unchanged_and_is_counted_exactly(create_harness, chunk_size):
    (harness, set_app), recordings, stored = (
        create_replay_harness(create_harness),
        read_recordings("exchanges.jsonl"),
        [],
    )
    for line in recordings:
        body = line["body"].encode()
        chunks = [body[offset : offset + chunk_size] for offset in range(0, len(body), chunk_size)]
        headers = {"content-type": line["content_type"]}
        set_app(create_static_app(*chunks, status=line["status"], headers=headers))
        response = await harness.post(line["request"], line["path"], key=line["id"])
        assert (response.status_code, response.content) == (line["status"], body), line["id"]
    assert_usage_matches(harness, recordings)

    for line, delivery in zip(recordings, harness.read_records("delivery"), strict=True):
        if delivery["entry_id"]:
            assert line["status"] == 200 and not UNCACHEABLE_PATTERN.search(line["body"]), line[
                "id"
            ]
            stored.append(line)
    assert len(stored) > len(recordings) / 3
    set_app(create_static_app(status=500))
    for line in stored:
        hit = await harness.post(line["request"], line["path"], key=line["id"])
        if line["family"] == "openai_embeddings":
            # The response is reassembled from the cached vector of each input.
            assert hit.json()["data"] == json.loads(line["body"])["data"]
        else:
            assert hit.text == line["body"]


async def test_every_usage_edge_case_is_counted_exactly(create_harness):
    (harness, set_app), recordings = (
        create_replay_harness(create_harness),
        read_recordings("usage-edge-cases.jsonl"),
    )
    for line in recordings:
        field = "usageMetadata" if line["family"] == "gemini_generate" else "usage"
        set_app(create_static_app(json.dumps({field: line["usage"]}).encode()))
        await harness.post(*build_request(line["family"]))
    assert_usage_matches(harness, recordings)
