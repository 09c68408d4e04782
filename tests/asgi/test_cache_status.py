"""Why a response was not stored, the rule `override_no_store`, and `only-if-cached`."""

import asyncio
import json

import httpx
import openai
import pytest

from payonce import Refused
from tests.asgi.harness import (
    METERED,
    AppHarness,
    call_app,
    create_static_app,
    get_outcome,
    write_policy,
)
from tests.support import build_chat_body

pytestmark = pytest.mark.anyio

GROQ_HEADERS = {"cache-control": "private, max-age=0, no-store, no-cache, must-revalidate"}
ONLY_IF_CACHED = {"cache-control": "max-age=600, Only-If-Cached"}
FORCED_TOOL_CALL = build_chat_body(
    tools=[{"type": "function", "function": {"name": "grade", "parameters": {"type": "object"}}}],
    tool_choice={"type": "function", "function": {"name": "grade"}},
)


def create_rule_harness(directory, host=None, **rule):
    return AppHarness(directory, host, policy={**METERED, "cache": [rule]})


async def fetch_cache_status(harness, body=None, **options):
    return (await harness.post(body, **options)).headers["cache-status"]


@pytest.mark.parametrize(
    ("body", "behaviour", "detail", "flag"),
    [
        (build_chat_body(), {"headers": GROQ_HEADERS}, "host_no_store", "override_no_store"),
        (FORCED_TOOL_CALL, {"finish": "tool_call"}, "tool_call", "tool_calls"),
    ],
)
@pytest.mark.parametrize("has_rule", [False, True])
async def test_a_rule_lifts_the_reason_in_detail(tmp_path, body, behaviour, detail, flag, has_rule):
    harness = create_rule_harness(tmp_path, **{flag: has_rule})
    harness.provider.script(**behaviour)
    statuses = [await fetch_cache_status(harness, body) for _ in range(2)]
    if has_rule:
        assert statuses == ["payonce; fwd=miss", "payonce; hit; ttl=3600"]
    else:
        assert statuses == [f"payonce; fwd=miss; detail={detail}"] * 2


async def test_an_overridden_response_is_not_served_without_the_rule(tmp_path):
    harness = create_rule_harness(tmp_path, override_no_store=True)
    harness.provider.script(headers=GROQ_HEADERS)
    assert await harness.post_twice() == ["miss", "hit"]
    write_policy(tmp_path, METERED)
    async with asyncio.timeout(30):
        while (status := await fetch_cache_status(harness)).startswith("payonce; hit"):
            await asyncio.sleep(0.05)
    assert status == "payonce; fwd=miss; detail=host_no_store"


async def test_override_no_store_obeys_vary_and_the_request(tmp_path):
    harness = create_rule_harness(tmp_path, override_no_store=True)
    assert await harness.post_twice(headers={"cache-control": "no-store"}) == ["no_store"] * 2
    harness.provider.script(headers={"vary": "*"})
    assert await harness.post_twice() == ["miss"] * 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("behaviour", "detail"),
    [({"headers": GROQ_HEADERS}, "host_no_store"), ({"status": 429}, "error")],
)
async def test_detail_has_a_reason_that_the_headers_show(tmp_path, stream, behaviour, detail):
    harness = create_rule_harness(tmp_path, streams=True)
    harness.provider.script(**behaviour)
    status = await fetch_cache_status(harness, build_chat_body(stream=stream))
    assert status == f"payonce; fwd=miss; detail={detail}"


@pytest.mark.parametrize(("max_bytes", "detail"), [(4096, "truncated"), (16, "too_large")])
async def test_detail_has_the_reason_of_a_chunked_response(tmp_path, max_bytes, detail):
    choice = {"message": {"content": "Hi"}, "finish_reason": "length"}
    content = json.dumps({"choices": [choice]}).encode()
    host = create_static_app(content[:20], content[20:])
    response = await AppHarness(tmp_path, host, cache_max_entry_bytes=max_bytes).post()
    assert response.headers["cache-status"] == f"payonce; fwd=miss; detail={detail}"
    assert response.content == content


async def test_keep_alive_whitespace_is_not_withheld(tmp_path):
    received = []
    received_before_end = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"\n", "more_body": True})
        received_before_end.extend(received)
        await send({"type": "http.response.body", "body": b"{}"})

    async def record_message(message):
        received.append(message.get("body"))

    await call_app(
        AppHarness(tmp_path, lambda provider: app).app, build_chat_body(), record_message
    )
    assert received_before_end == [None, b"\n"]


@pytest.mark.parametrize("settings", [{}, {"host_attempts": True}, {"cache_enabled": False}])
@pytest.mark.parametrize("fields", [{}, {"temperature": 1}, {"stream": True}])
async def test_only_if_cached_makes_no_attempt(tmp_path, settings, fields):
    harness = AppHarness(tmp_path, budget_total="10", **settings)
    response = await harness.post(build_chat_body(**fields), headers=ONLY_IF_CACHED)
    assert (response.status_code, response.json()["error"]["code"]) == (504, "not_cached")
    assert (harness.provider.count(), harness.read_records("attempt")) == (0, [])


async def test_only_if_cached_gets_a_stored_response(tmp_path):
    harness = AppHarness(tmp_path)
    status = await fetch_cache_status(harness, headers=ONLY_IF_CACHED)
    assert status == "payonce; fwd=miss; detail=only_if_cached"
    await harness.post()
    assert await harness.post_twice(headers=ONLY_IF_CACHED) == ["hit", "hit"]


async def test_only_if_cached_sends_no_missing_embedding_input(tmp_path):
    harness = AppHarness(tmp_path)
    body = {"model": "text-embedding-3-small", "input": ["a"]}
    await harness.post(body, "/v1/embeddings")
    partial_body = {**body, "input": ["a", "b"]}
    response = await harness.post(partial_body, "/v1/embeddings", headers=ONLY_IF_CACHED)
    assert (response.status_code, harness.provider.count()) == (504, 1)


async def test_the_sdk_does_not_retry_an_only_if_cached_miss(tmp_path):
    harness = AppHarness(tmp_path)
    http_client = httpx.AsyncClient(transport=httpx.ASGITransport(harness.app))
    client = openai.AsyncOpenAI(api_key="sk-a", base_url="http://site/v1", http_client=http_client)
    with pytest.raises(openai.InternalServerError):
        await client.chat.completions.create(**build_chat_body(), extra_headers=ONLY_IF_CACHED)
    assert harness.read_column("delivery", "reason") == ["not_cached"]


async def test_observe_mode_forwards_only_if_cached(tmp_path):
    response = await AppHarness(tmp_path, mode="observe").post(headers=ONLY_IF_CACHED)
    assert (response.status_code, get_outcome(response)) == (200, "observe")


async def test_a_withheld_chunk_is_sent_when_the_app_pauses(tmp_path, monkeypatch):
    monkeypatch.setattr("payonce.asgi.forwarding._MAX_WITHHOLD_SECONDS", 0.01)
    received, has_received_chunk = [], asyncio.Event()

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"{", "more_body": True})
        await asyncio.wait_for(has_received_chunk.wait(), 60)
        await send({"type": "http.response.body", "body": b"}"})

    async def record_message(message):
        if message.get("body") == b"{":
            has_received_chunk.set()
            # The app's next message must wait for this one.
            await asyncio.sleep(0.05)
        received.append(message.get("body"))

    await call_app(
        AppHarness(tmp_path, lambda provider: app).app, build_chat_body(), record_message
    )
    assert received == [None, b"{", b"}"]


async def test_a_refusal_cancels_the_timer_of_a_withheld_response(tmp_path, monkeypatch):
    monkeypatch.setattr("payonce.asgi.forwarding._MAX_WITHHOLD_SECONDS", 0)
    statuses = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"{", "more_body": True})
        # The timer expires while the attempt is being settled.
        await asyncio.sleep(0)
        raise Refused("No budget.", code="budget_exceeded", status=402)

    async def record_status(message):
        if message["type"] == "http.response.start":
            statuses.append(message["status"])

    await call_app(AppHarness(tmp_path, lambda provider: app).app, build_chat_body(), record_status)
    assert statuses == [402]
