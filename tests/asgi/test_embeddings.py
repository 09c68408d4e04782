"""Embeddings are cached per input."""

import asyncio
import json
import random
import sqlite3
import uuid
from contextlib import closing
from decimal import Decimal
from unittest.mock import Mock

import httpx
import pytest

from payonce.formats import openai_embeddings
from payonce.testing import Provider
from tests.asgi.harness import CACHE, create_static_app, get_fields, get_outcome
from tests.redis_server import RedisServer

pytestmark = pytest.mark.anyio

PATH = "/v1/embeddings"
MODEL = "text-embedding-3-small"
# A call costs $0.01 with the mock provider's default of ten tokens.
PRICES = {"prices": {MODEL: {"input_cost_per_token": "0.001", "output_cost_per_token": 0}}}


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server.url


@pytest.fixture(params=["disk", pytest.param("redis", marks=pytest.mark.slow)])
def harness(request, create_harness):
    if request.param == "disk":
        return create_harness(policy=PRICES)
    url = request.getfixturevalue("redis_url")
    return create_harness(policy=PRICES, redis_url=url, redis_prefix=uuid.uuid4().hex)


def post_embeddings(harness, inputs, *, key="sk-alice", headers=None, **options):
    return harness.post(
        {"model": MODEL, "input": inputs, **options}, PATH, key=key, headers=headers
    )


async def fetch_provider_data(inputs, **options):
    """Return the `data` of the mock provider's response, without the middleware."""
    async with httpx.AsyncClient(transport=httpx.ASGITransport(Provider())) as client:
        body = {"model": MODEL, "input": inputs, **options}
        return (await client.post(f"http://provider{PATH}", json=body)).json()["data"]


def get_sent_inputs(harness):
    return [call.body["input"] for call in harness.provider.calls]


@pytest.mark.parametrize("inputs", ["abc", ([1, 2], [1], [2, 1])])
async def test_only_uncached_inputs_are_sent_upstream(harness, inputs):
    a, b, c = inputs
    for options in ({}, {"dimensions": 3}, {"encoding_format": "base64"}):
        harness.provider.reset()
        outcomes = []
        for batch in ([a], [b, a, b, c], [c, b, a], b):
            response = await post_embeddings(harness, batch, **options)
            assert response.json()["data"] == await fetch_provider_data(batch, **options)
            assert int(response.headers["content-length"]) == len(response.content)
            outcomes.append((get_outcome(response), response.json()["usage"]["prompt_tokens"]))
        assert outcomes == [("miss", 10), ("partial", 10), ("hit", 0), ("hit", 0)]
        assert get_sent_inputs(harness) == [[a], [b, c]]


async def test_large_batch_is_merged_in_input_order(harness):
    inputs = [f"text {number}" for number in range(500)]
    outcomes = []
    for batch in (inputs[::2], inputs, inputs[::-1]):
        response = await post_embeddings(harness, batch, dimensions=32)
        assert response.json()["data"] == await fetch_provider_data(batch, dimensions=32)
        outcomes.append(get_outcome(response))
    assert outcomes == ["miss", "partial", "hit"]
    assert get_sent_inputs(harness) == [inputs[::2], inputs[1::2]]


async def test_miss_scans_the_response_once(create_harness, monkeypatch):
    extract_vectors = Mock(wraps=openai_embeddings._extract_vectors)
    monkeypatch.setattr(openai_embeddings, "_extract_vectors", extract_vectors)
    harness = create_harness(policy=PRICES)
    responses = [await post_embeddings(harness, ["a", "b"]) for _ in range(2)]
    assert list(map(get_outcome, responses)) == ["miss", "hit"]
    assert extract_vectors.call_count == 1


async def test_identical_batch_replays_the_full_response(harness):
    harness.provider.script(extra={"meta": {"batch": 2}})
    first, repeated, reordered = [
        await post_embeddings(harness, list(batch)) for batch in ("ab", "ab", "ba")
    ]
    assert (repeated.json(), get_outcome(repeated)) == (first.json(), "hit")
    assert (reordered.json()["usage"]["total_tokens"], "meta" in reordered.json()) == (0, False)


async def test_ledger_records_the_cost_of_reused_inputs(harness):
    for batch in (["a", "bbb"], ["bbb", "c", "c"], ["a", "c"]):
        await post_embeddings(harness, batch)
    names = ("outcome", "inputs", "inputs_reused", "reused_usd")
    assert [
        get_fields(record, *names) for record in harness.read_records("delivery", at_least=3)
    ] == [
        ("miss", 2, 0, None),
        ("partial", 3, 2, "0.0175"),
        ("hit", 2, 2, "0.0125"),
    ]
    assert harness.read_column("attempt", "cost_usd") == ["0.01", "0.01"]


async def test_only_uncached_inputs_are_reserved(create_harness):
    harness = create_harness(policy=PRICES, budget_total="1")
    long_texts = [f"{number} " + "word " * 400 for number in range(4)]
    assert (await post_embeddings(harness, long_texts)).status_code == 402
    for text in long_texts:
        assert (await post_embeddings(harness, [text])).status_code == 200
    assert (await post_embeddings(harness, [*long_texts, "new"])).status_code == 200
    assert Decimal(harness.read_records("attempt")[-1]["estimated_cost_usd"]) < Decimal("0.1")


async def test_vectors_are_isolated_by_tenant(harness):
    await post_embeddings(harness, ["a"])
    await post_embeddings(harness, ["a", "b"], key="sk-bob")
    assert get_sent_inputs(harness) == [["a"], ["a", "b"]]


async def test_batch_with_dependent_inputs_is_not_split(harness):
    await post_embeddings(harness, ["a"])
    batches = (["a"], ["a", "b", "a"], ["a", "b", "a"])
    responses = [await post_embeddings(harness, batch, late_chunking=True) for batch in batches]
    assert list(map(get_outcome, responses)) == ["miss", "miss", "hit"]
    assert get_sent_inputs(harness) == [["a"], ["a"], ["a", "b", "a"]]


async def test_concurrent_overlapping_batches_get_correct_vectors(harness):
    rng = random.Random(1)
    batches = [rng.choices("abcdefghijkl", k=rng.choice([1, 4, 80])) for _ in range(40)]
    responses = await asyncio.gather(*(post_embeddings(harness, batch) for batch in batches))
    for batch, response in zip(batches, responses, strict=True):
        assert response.json()["data"] == await fetch_provider_data(batch)
    assert get_outcome(await post_embeddings(harness, list("abcdefghijkl"))) == "hit"


async def test_concurrent_identical_batches_make_one_call(harness):
    await post_embeddings(harness, ["a"])
    harness.provider.script(delay=0.2)
    responses = await asyncio.gather(*(post_embeddings(harness, ["b", "a"]) for _ in range(5)))
    assert get_sent_inputs(harness) == [["a"], ["b"]]
    assert [response.json()["data"] for response in responses] == [
        await fetch_provider_data(["b", "a"])
    ] * 5


@pytest.mark.parametrize("cached", [[], ["a"]])
async def test_too_few_vectors_return_502(harness, cached):
    await post_embeddings(harness, ["other", *cached])
    harness.provider.script(times=1, extra={"data": await fetch_provider_data(["b"])})
    response = await post_embeddings(harness, ["a", "b", "c"])
    assert response.status_code == 502
    assert "returned 1 vectors for" in response.json()["error"]["message"]
    assert get_fields(harness.read_records("delivery", at_least=2)[-1], "status", "accepted") == (
        502,
        False,
    )
    assert (await post_embeddings(harness, ["a", "b", "c"])).json()[
        "data"
    ] == await fetch_provider_data(["a", "b", "c"])
    assert get_sent_inputs(harness)[-1] == get_sent_inputs(harness)[-2]


@pytest.mark.parametrize("status", [401, 500])
async def test_provider_error_is_forwarded_without_cached_vectors(harness, status):
    await post_embeddings(harness, ["a"])
    harness.provider.script(times=1, status=status)
    response = await post_embeddings(harness, ["a", "b"])
    assert (response.status_code, list(response.json())) == (status, ["error"])
    assert get_outcome(await post_embeddings(harness, ["a", "b"])) == "partial"


async def test_truncated_response_to_a_partial_batch_returns_502(create_harness):
    async def send_truncated_response(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b'{"data": [', "more_body": True})

    harness = create_harness(lambda provider: send_truncated_response)
    assert (await post_embeddings(harness, ["a", "a"])).status_code == 502


async def test_unknown_response_format_resends_the_original_request(create_harness):
    harness = create_harness(create_static_app(b'{"embeddings": ', b"[[1], [1]]}"))
    assert (await post_embeddings(harness, ["a", "a"])).json() == {"embeddings": [[1], [1]]}
    assert len(harness.read_records("attempt")) == 2


@pytest.mark.parametrize(
    "fallback",
    [{"answers_as": "nomic-embed-text"}, {"headers": {"x-litellm-attempted-fallbacks": "1"}}],
)
async def test_fallback_vectors_are_neither_merged_nor_stored(harness, fallback):
    await post_embeddings(harness, ["a"])
    harness.provider.script(times=2, **fallback)
    response = await post_embeddings(harness, ["a", "b"])
    assert (get_outcome(response), len(response.json()["data"])) == ("miss", 2)
    assert get_outcome(await post_embeddings(harness, ["a", "b"])) == "partial"
    assert get_sent_inputs(harness) == [["a"], ["b"], ["a", "b"], ["b"]]
    assert harness.read_column("delivery", "inputs_reused")[:2] == [0, 0]


async def test_vectors_of_a_different_size_replace_cached_vectors(harness):
    await post_embeddings(harness, ["a", "c"])
    harness.provider.script(times=1, extra={"data": await fetch_provider_data(["b"], dimensions=2)})
    harness.provider.script(
        times=1, extra={"data": await fetch_provider_data(["a", "b"], dimensions=2)}
    )
    harness.clock.advance(1)
    for _ in range(2):
        response = await post_embeddings(harness, ["a", "b"])
        assert response.json()["data"] == await fetch_provider_data(["a", "b"], dimensions=2)
    assert get_outcome(await post_embeddings(harness, ["a", "c"])) == "miss"


async def test_compressed_response_is_merged(harness):
    harness.provider.script(gzip=True)
    for batch in (["a"], ["b", "a"], ["a", "b"]):
        assert (await post_embeddings(harness, batch)).json()["data"] == await fetch_provider_data(
            batch
        )
    assert get_sent_inputs(harness) == [["a"], ["b"]]


async def test_entry_limits_do_not_apply_to_vectors(create_harness):
    harness = create_harness(cache_max_size=1, cache_max_entry_bytes=1000)
    batch = list(map(str, range(300)))
    assert [get_outcome(await post_embeddings(harness, batch)) for _ in range(2)] == ["miss", "hit"]


async def test_cache_controls_apply_to_each_vector(harness):
    await post_embeddings(harness, ["short"], cache={"ttl": 10})
    await post_embeddings(harness, ["old"])
    await post_embeddings(harness, ["never"], headers={"cache-control": "no-store"})
    harness.clock.advance(20)
    await post_embeddings(harness, ["new"])
    await post_embeddings(harness, ["short", "old", "never", "new"])
    await post_embeddings(harness, ["old", "new"], headers={"cache-control": "max-age=5"})
    await post_embeddings(harness, ["old", "fresh"], headers={"cache-control": "no-cache"})
    assert get_outcome(await post_embeddings(harness, ["fresh"])) == "hit"
    await harness.request_admin("DELETE", CACHE, params={"model": MODEL})
    await post_embeddings(harness, ["old", "new"])
    assert get_sent_inputs(harness)[4:] == [
        ["short", "never"],
        ["old"],
        ["old", "fresh"],
        ["old", "new"],
    ]


async def test_vector_is_served_only_if_vary_headers_match(harness):
    harness.provider.script(headers={"vary": "x-request-id"})
    for request_id, batch in [("1", ["a"]), ("1", ["a", "b"]), ("2", ["a", "b"])]:
        await post_embeddings(harness, batch, headers={"x-request-id": request_id})
    assert get_sent_inputs(harness) == [["a"], ["b"], ["a", "b"]]


async def test_observe_mode_only_records_reusable_inputs(create_harness):
    harness = create_harness(policy=PRICES, mode="observe")
    batches = [["a"], ["a", "b", "b"], ["b", "a"]]
    for batch in batches:
        raw = json.dumps({"model": MODEL, "input": batch}, indent=1).encode()
        assert (await harness.post(raw, PATH)).json()["data"] == await fetch_provider_data(batch)
        assert harness.provider.calls[-1].raw == raw
    request_records = harness.read_records("delivery", at_least=3)
    observed = [get_fields(record, "would_hit", "inputs_reused") for record in request_records]
    assert observed == [(False, 0), (False, 1), (True, 2)]


@pytest.mark.slow
async def test_200_000_openai_vectors_use_less_than_2_gib_of_disk(create_harness):
    rng = random.Random(1)
    vector = [float(f"{rng.gauss(0, 0.025):.8g}") for _ in range(1536)]
    data = [{"object": "embedding", "index": n, "embedding": vector} for n in range(500)]
    usage = {"prompt_tokens": 100_000, "total_tokens": 100_000}
    response = {"object": "list", "data": data, "model": MODEL, "usage": usage}
    headers = {"content-type": "application/json"}
    harness = create_harness(create_static_app(json.dumps(response).encode(), headers=headers))
    inputs = [f"chunk {n}" for n in range(500)]
    assert [get_outcome(await post_embeddings(harness, inputs)) for _ in range(2)] == [
        "miss",
        "hit",
    ]
    with closing(sqlite3.connect(harness.directory / "cache" / "cache.db")) as db:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        [(size,)] = db.execute(query)
    assert size / 500 * 200_000 < 2 * 2**30
