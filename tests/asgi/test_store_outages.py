"""`PAYONCE_BUDGET_ON_STORE_ERROR`."""

import asyncio
import sqlite3
from contextlib import closing, contextmanager
from functools import partial

import pytest

from tests.asgi.harness import METERED, build_one_dollar_request
from tests.redis_server import RedisServer

POLICY = METERED | {
    "budgets": [{"per": "session", "limit": 3}, {"per": "tenant", "limit": 9, "period": "hour"}]
}


@contextmanager
def lock_database(harness):
    with closing(sqlite3.connect(harness.directory / "budget.db", timeout=30)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def stop_redis(server, harness):
    server.stop()
    yield
    server.start()


@pytest.fixture(params=["disk", "redis"])
def store_outage(request, tmp_path):
    """Yield the settings of a store, and a context manager in which that store is unavailable."""
    if request.param == "disk":
        yield {}, lock_database
        return
    with RedisServer(
        tmp_path / "redis", "--appendonly", "yes", "--appendfsync", "always"
    ) as server:
        yield {"redis_url": server.url}, partial(stop_redis, server)


async def post_for_status(harness):
    response = await harness.post(build_one_dollar_request(), headers={"x-payonce-session": "a"})
    return response.status_code


async def test_allow_serves_calls_during_an_outage_and_counts_them_afterwards(
    create_harness, store_outage
):
    settings, interrupt_store = store_outage
    harness = create_harness(
        policy=POLICY, cache_enabled=False, budget_on_store_error="allow", **settings
    )
    harness.provider.script(output_tokens=1000)
    assert await post_for_status(harness) == 200
    with interrupt_store(harness):
        assert await asyncio.gather(*(post_for_status(harness) for _ in range(2))) == [200, 200]
    async with asyncio.timeout(30):
        while True:
            response = await harness.request_admin("GET", "/api/config/budget?tenant=sk-alice")
            if response.is_success and response.json()["data"]["spent"] == "3":
                break
            await asyncio.sleep(0.05)
    assert await post_for_status(harness) == 402
    assert harness.read_column("attempt", "cost_usd") == ["1", "1", "1", None]


async def test_allow_serves_calls_if_redis_is_down_at_start(create_harness, tmp_path):
    url = RedisServer(tmp_path / "redis").url
    harness = create_harness(policy=POLICY, redis_url=url, budget_on_store_error="allow")
    assert await post_for_status(harness) == 200
