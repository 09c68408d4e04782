"""The cache rule `samples`, on disk and on Redis."""

import asyncio
import uuid

import pytest

from tests.asgi.harness import CACHE, METERED, AppHarness, get_outcome
from tests.asgi.test_disconnects import start_and_disconnect
from tests.support import build_chat_body

pytestmark = pytest.mark.anyio

SAMPLED = build_chat_body(temperature=1)


@pytest.fixture
def create_harness(tmp_path, redis_url):
    """Harnesses from one test are workers that share a store."""
    store = {"redis_url": redis_url, "redis_prefix": uuid.uuid4().hex}

    def create_harness(samples=5, **settings):
        policy = {**METERED, "cache": [{"samples": samples}]}
        return AppHarness(tmp_path, policy=policy, **store | settings)

    return create_harness


async def fetch_ids(harness, count, body=SAMPLED):
    # inspect-ai sends a new `x-irid` with each request.
    responses = [
        await harness.post(body, headers={"x-irid": uuid.uuid4().hex}) for _ in range(count)
    ]
    return [response.json()["id"] for response in responses]


@pytest.mark.parametrize("fields", [{"temperature": 1}, {"temperature": None}, {"n": 2}])
async def test_samples_are_served_in_rotation(create_harness, fields):
    harness, body = create_harness(), build_chat_body(**fields)
    first_run = await fetch_ids(harness, 5, body)
    assert await fetch_ids(harness, 10, body) == first_run * 2
    assert len(set(first_run)) == harness.provider.count() == 5
    assert len(set(harness.read_column("delivery", "request_fingerprint"))) == 1


async def test_concurrent_requests_get_distinct_samples(create_harness):
    harness = create_harness()
    harness.provider.script(hang=True, times=5)
    pending = await harness.start_requests(*[SAMPLED] * 10, call_count=5)
    harness.provider.release()
    ids = [response.json()["id"] for response in await pending]
    assert sorted(ids) == sorted([*set(ids)] * 2)
    second_run = await asyncio.gather(*(harness.post(SAMPLED) for _ in range(5)))
    assert {response.json()["id"] for response in second_run} == set(ids)
    assert harness.provider.count() == 5


async def test_a_deterministic_request_has_one_entry(create_harness):
    assert await create_harness().post_twice() == ["miss", "hit"]


@pytest.mark.parametrize("behaviour", [{"status": 429}, {"finish": "length"}])
async def test_a_retry_fills_the_sample_that_was_not_stored(create_harness, behaviour):
    harness = create_harness(3)
    first_run = await fetch_ids(harness, 2)
    harness.provider.script(times=1, **behaviour)
    await harness.post(SAMPLED)
    first_run += await fetch_ids(harness, 1)
    assert len(set(first_run)) == 3
    assert await fetch_ids(harness, 3) == first_run
    assert harness.provider.count() == 4


async def test_a_retry_after_a_disconnect_gets_the_detached_sample(create_harness):
    harness = create_harness(budget_total="10")
    harness.provider.script(hang=True, times=1)
    client = await start_and_disconnect(harness, SAMPLED)
    harness.provider.release()
    await client.task
    assert await harness.post_twice(SAMPLED) == ["hit", "miss"]


async def test_tenants_rotate_separately(create_harness):
    harness = create_harness(2)
    outcomes = [
        get_outcome(await harness.post(SAMPLED, key=key)) for key in ("sk-alice", "sk-bob") * 3
    ]
    assert outcomes == ["miss"] * 4 + ["hit"] * 2


async def test_a_purge_deletes_every_sample(create_harness):
    harness = create_harness(3)
    first_run = await fetch_ids(harness, 3)
    await harness.request_admin("DELETE", CACHE, params={"model": SAMPLED["model"]})
    assert set(first_run).isdisjoint(await fetch_ids(harness, 3))
