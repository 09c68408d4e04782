import asyncio
from collections import Counter

import pytest

from tests.asgi.harness import CACHE, async_wait_until, get_outcome
from tests.support import build_chat_body


async def start_single_flight(create_harness, request_count=20, leader=None, **settings):
    """Return once the leader has reached the provider and every follower is authorized."""
    connections = []

    async def authorize(connection):
        connections.append(connection)
        return "acme"

    harness = create_harness(authorize=authorize, **settings)
    harness.provider.script(times=1, hang=True, **(leader or {}))
    first = asyncio.ensure_future(harness.post())
    await async_wait_until(harness.provider.count)
    followers = asyncio.gather(*(harness.post() for _ in range(request_count - 1)))
    await async_wait_until(lambda: len(connections) == request_count)
    return harness, first, followers


async def test_twenty_concurrent_identical_requests_make_one_call(create_harness):
    harness, leader, followers = await start_single_flight(create_harness)
    harness.provider.release()
    first, follower_responses = await leader, await followers

    assert harness.provider.count() == 1
    assert {
        (response.headers["cache-status"], response.content) for response in follower_responses
    } == {("payonce; fwd=miss; collapsed", first.content)}
    assert Counter(harness.read_column("delivery", "outcome")) == {"miss": 1, "joined": 19}


async def test_failed_leader_releases_its_followers(create_harness):
    harness, leader, followers = await start_single_flight(create_harness, leader={"status": 500})
    harness.provider.release()
    assert (await leader).status_code == 500
    assert {response.status_code for response in await followers} == {200}


async def test_cancelled_leader_releases_its_followers(create_harness):
    _, leader, followers = await start_single_flight(create_harness, cache_join_wait="1h")
    leader.cancel()
    assert {response.status_code for response in await followers} == {200}


async def test_followers_time_out_on_a_hung_leader(create_harness):
    harness, leader, followers = await start_single_flight(
        create_harness, 3, cache_join_wait="50ms"
    )
    assert {response.status_code for response in await followers} == {200}
    assert not leader.done()
    harness.provider.release()
    await leader


async def test_followers_of_an_uncacheable_response_run_concurrently(create_harness):
    harness, leader, followers = await start_single_flight(
        create_harness, leader={"finish": "length"}
    )
    harness.provider.script(hang=True, finish="length")
    harness.provider.release()
    await async_wait_until(lambda: harness.provider.count() == 20)
    harness.provider.release()
    assert {get_outcome(response) for response in [await leader, *await followers]} == {"miss"}


@pytest.mark.parametrize("second", [{"key": "sk-bob"}, {"headers": {"cache-control": "no-cache"}}])
async def test_other_tenant_or_no_cache_request_does_not_join(harness, second):
    harness.provider.script(times=1, hang=True)
    leader = await harness.start_requests(build_chat_body())
    assert "Answer 2" in (await harness.post(**second)).text
    harness.provider.release()
    await leader


async def test_baseline_cohort_does_not_join(create_harness):
    harness = create_harness(cache_baseline_share=1)
    harness.provider.script(hang=True)
    responses = await harness.start_requests(build_chat_body(), build_chat_body(), call_count=2)
    harness.provider.release()
    assert [get_outcome(response) for response in await responses] == ["baseline"] * 2


async def test_response_requested_before_a_purge_is_not_stored(harness):
    harness.provider.script(times=1, hang=True)
    leader = await harness.start_requests(build_chat_body())
    await harness.request_admin("DELETE", CACHE)
    harness.provider.release()
    await leader
    assert harness.read_column("delivery", "reason") == ["purged"]
    assert await harness.post_twice() == ["miss", "hit"]
