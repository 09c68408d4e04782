import asyncio
import json
import tracemalloc

import pytest

from tests.asgi.harness import (
    async_wait_until,
    build_one_dollar_request,
    call_app,
    get_fields,
    get_outcome,
    get_token_counts,
)
from tests.asgi.sample_requests import GENERATIONS, STREAMS
from tests.benchmarks.agent_sessions import CHAT, build_session
from tests.support import build_chat_body

parametrize_stream_usage = pytest.mark.parametrize("stream_usage", [False, True])


@pytest.mark.parametrize("name", STREAMS)
async def test_stream_is_replayed_unchanged(create_harness, name):
    harness = create_harness(cache_skip_streaming=False)
    harness.provider.script(reasoning="Hm.", input_tokens=30, cache_read_tokens=20, output_tokens=8)
    miss, hit = await harness.post(*STREAMS[name]), await harness.post(*STREAMS[name])
    assert (get_outcome(hit), hit.content) == ("hit", miss.content)
    assert hit.headers["content-type"] == miss.headers["content-type"]
    assert get_token_counts(harness.attempt)[:3] == (30, 8, 20)


@pytest.mark.parametrize("name", GENERATIONS)
async def test_compressed_response_is_cached_uncompressed(create_harness, name):
    harness = create_harness(cache_skip_streaming=False)
    harness.provider.script(gzip=True)
    miss = await harness.post(*GENERATIONS[name], headers={"accept-encoding": "gzip"})
    hit = await harness.post(*GENERATIONS[name], headers={"accept-encoding": "identity"})
    assert miss.headers["content-encoding"] == "gzip"
    assert "content-encoding" not in hit.headers
    assert (get_outcome(hit), hit.content) == ("hit", miss.content)
    assert get_token_counts(harness.attempt)[:2] == (10, 5)


@pytest.mark.parametrize(
    ("offered", "forwarded"),
    [
        ("gzip, deflate", "gzip, deflate"),
        ("br;q=1.0, gzip; q=0.5, zstd", "gzip"),
        ("br, gzip;q=0", "identity"),
        ("*", "identity"),
    ],
)
async def test_accept_encoding_is_limited_to_meterable_encodings(harness, offered, forwarded):
    await harness.post(headers={"accept-encoding": offered})
    assert harness.provider.calls[0].headers["accept-encoding"] == forwarded


@parametrize_stream_usage
async def test_miss_is_forwarded_before_its_stream_ends(create_harness, stream_usage):
    harness = create_harness(cache_skip_streaming=False, stream_usage=stream_usage)
    harness.provider.script(hang_after=2)
    sent = asyncio.Queue()
    request_task = asyncio.create_task(
        call_app(harness.app, build_chat_body(stream=True), sent.put)
    )
    await async_wait_until(lambda: sent.qsize() == 3)
    assert not request_task.done()
    harness.provider.release()
    await request_task
    assert len(harness.read_records("entry")) == 1


@pytest.mark.parametrize("cancelled", [False, True])
async def test_disconnect_mid_stream_leaves_a_pending_exposure(create_harness, cancelled):
    harness = create_harness(cache_skip_streaming=False, budget_total=10)
    harness.provider.script(times=1, hang_after=2)
    sent, disconnect_event = asyncio.Queue(), asyncio.Event()
    request_task = asyncio.create_task(
        call_app(
            harness.app,
            build_one_dollar_request(stream=True),
            sent.put,
            disconnect_event=disconnect_event,
        )
    )
    await async_wait_until(lambda: sent.qsize() == 3)
    request_task.cancel() if cancelled else disconnect_event.set()
    await asyncio.wait([request_task])

    state = get_fields(
        harness.attempt, "usage_state", "settlement_state", "error_class", "cost_usd"
    )
    assert state == ("unavailable", "pending", "disconnected", None)
    assert harness.read_records("entry") == []
    budget = await harness.wait_for_settled_budget()
    assert get_fields(budget, "spent", "pending") == ("0", "1")


@pytest.mark.parametrize("gzip", [False, True])
@pytest.mark.parametrize("setting", [{"budget_total": 10, "stream_usage": False}, {}])
async def test_unrequested_usage_event_is_removed(create_harness, setting, gzip):
    harness = create_harness(cache_skip_streaming=False, **setting)
    harness.provider.script(gzip=gzip)
    miss, hit = (
        await harness.post(build_one_dollar_request(stream=True)),
        await harness.post(build_one_dollar_request(stream=True)),
    )

    assert harness.provider.calls[0].body["stream_options"] == {"include_usage": True}
    assert get_fields(harness.attempt, "settlement_state", "cost_usd") == ("settled", "0.005")
    *events, done = miss.text.strip().split("\n\n")
    assert done == "data: [DONE]"
    assert [len(json.loads(event[5:])["choices"]) for event in events] == [1] * 5
    assert (get_outcome(hit), hit.content) == ("hit", miss.content)


async def test_requested_usage_event_is_forwarded(create_harness):
    response = await create_harness(budget_total=10).post(*STREAMS["chat"])
    assert '"completion_tokens":5' in response.text


async def test_stream_usage_can_be_disabled_without_a_budget(create_harness):
    harness = create_harness(stream_usage=False)
    await harness.post(build_chat_body(stream=True))
    assert harness.provider.calls[0].body == build_chat_body(stream=True)
    assert get_token_counts(harness.attempt) == (None,) * 4


@parametrize_stream_usage
@pytest.mark.parametrize("skipped", [True, False])
@pytest.mark.slow
async def test_uncached_stream_uses_constant_memory(create_harness, stream_usage, skipped):
    async def host(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for number in range(2000):
            event = b'data: {"choices":[{"delta":{"content":"%10000d"}}]}\n\n' % number
            for chunk in (event[:7000], event[7000:]):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    async def count_bytes(message):
        nonlocal received_bytes
        received_bytes += len(message.get("body", b""))

    settings = {"cache_skip_streaming": skipped, "cache_max_entry_bytes": 100_000}
    harness, received_bytes = (
        create_harness(lambda _: host, stream_usage=stream_usage, **settings),
        0,
    )
    await call_app(harness.app, build_chat_body(stream=True), count_bytes)
    tracemalloc.start()
    try:
        await call_app(harness.app, build_chat_body(stream=True), count_bytes)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert received_bytes > 40_000_000
    assert peak < 1_000_000


async def test_adding_stream_options_preserves_the_undecoded_messages(create_harness):
    harness = create_harness()
    bodies = build_session(CHAT, 18)[-2:]
    for body in bodies:
        await harness.post({name: body[name] for name in body if name != "stream_options"})
    assert [call.body for call in harness.provider.calls] == bodies
