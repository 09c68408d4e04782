import gzip
import json

import pytest

from tests.asgi.harness import CHAT, get_outcome
from tests.support import build_chat_body


def encode_chat(**fields):
    return json.dumps(build_chat_body(**fields)).encode()


BODIES = {
    "empty": b"",
    "not_json": b"model=gpt-4o",
    "truncated": encode_chat()[:-1],
    "array": b"[1]",
    "model": encode_chat(model=["gpt-4o"]),
    "messages": encode_chat(messages="Hello"),
    "stream": encode_chat(stream="perhaps"),
    "temperature": encode_chat(temperature="low"),
    "temperature_false": encode_chat(temperature=False),
    "limit": encode_chat(max_tokens="many"),
    "deep": b'{"a":' * 500 + b"1" + b"}" * 500,
    "very_deep": b"[" * 200_000,
    "compressed": gzip.compress(encode_chat(), mtime=0)[:-12],
}


def post_bad_body(harness, name):
    headers = {"content-encoding": "gzip"} if name == "compressed" else {}
    return harness.post(BODIES[name], headers=headers)


@pytest.mark.parametrize("name", BODIES)
async def test_unreadable_body_is_forwarded_unchanged(harness, name):
    assert [get_outcome(await post_bad_body(harness, name)) for _ in range(2)] == [
        "unreadable_body"
    ] * 2
    assert [call.raw for call in harness.provider.calls] == [BODIES[name]] * 2


@pytest.mark.parametrize("name", BODIES)
async def test_unreadable_body_gets_400_under_a_budget(create_harness, name):
    harness = create_harness(budget_total=10)
    response = await post_bad_body(harness, name)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_request")
    assert "cannot be checked against the budget" in response.text
    assert harness.provider.count() == 0


async def test_deeply_nested_embeddings_body_gets_400(create_harness):
    nested = b'"extra_body":{' * 3000 + b'"a":1' + b"}" * 3000
    raw = b'{"model":"text-embedding-3-small","input":["a"],%s}' % nested
    response = await create_harness(budget_total=10).post(raw, "/v1/embeddings")
    assert response.status_code == 400
    assert "nested more than 128 levels" in response.text


@pytest.mark.parametrize("chunked", [False, True])
async def test_oversized_body_bypasses_the_cache_or_gets_413(create_harness, chunked):
    raw = encode_chat(text="x" * 5000)

    async def iter_chunks():
        for offset in range(0, len(raw), 700):
            yield raw[offset : offset + 700]

    harness = create_harness(max_request_bytes=1000)
    assert get_outcome(await harness.post(iter_chunks() if chunked else raw)) == "too_large"
    assert harness.provider.calls[0].raw == raw
    budgeted = create_harness(max_request_bytes=1000, budget_total=10)
    assert (await budgeted.post(iter_chunks() if chunked else raw)).status_code == 413


async def test_disconnect_during_upload_makes_no_attempt(harness):
    messages = [{"type": "http.disconnect"}, {"type": "http.request", "more_body": True}]

    async def receive():
        return messages.pop()

    await harness.app(
        {"type": "http", "method": "POST", "path": CHAT, "headers": []}, receive, None
    )
    assert (harness.provider.count(), harness.read_records("attempt")) == (0, [])
