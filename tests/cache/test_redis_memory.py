"""The cache never uses the Redis memory that budgets need."""

import asyncio

import pytest

from payonce.budget.store import BudgetTotals
from payonce.config.settings import Settings
from payonce.utils.concurrency import run_sync
from tests.asgi.harness import AppHarness, get_outcome
from tests.backends.support import (
    build_key,
    build_reservation,
    get_entry,
    get_error_code,
    get_totals,
    open_ready_store,
    put_entry,
    reserve_budget,
    settle_reservation,
)
from tests.redis_server import RedisServer
from tests.support import build_chat_body

pytestmark = pytest.mark.slow


def simulate_misses(store, count, size):
    for name in range(count):
        assert reserve_budget(store, build_reservation(name)) is None
        settle_reservation(store, build_reservation(name), "settled", 1)
        get_error_code(lambda name=name: put_entry(store, build_key(name), bytes(size)))
        if name % 300 == 299:
            store.run_maintenance()
    assert get_totals(store) == BudgetTotals(spent=count)


@pytest.mark.parametrize(
    ("policy", "count", "size"),
    [
        ("noeviction", 1200, 8200),
        ("allkeys-random", 1200, 8200),
        ("volatile-lru", 600, 33_000),
        ("allkeys-lru", 100, 300_000),
        ("noeviction", 4000, 700),
    ],
)
def test_cache_stays_below_maxmemory(tmp_path, policy, count, size):
    with (
        RedisServer(tmp_path, "--maxmemory", "6mb", "--maxmemory-policy", policy) as server,
        open_ready_store(Settings(dir=tmp_path, redis_url=server.url)) as store,
    ):
        simulate_misses(store, count, size)
        assert get_entry(store, build_key(count - 1)) == bytes(size)
        assert server.client.info()["evicted_keys"] == 0
        assert "errorstat_OOM" not in server.client.info("errorstats")


def test_budgeted_requests_succeed_on_a_small_server(tmp_path):
    async def send_requests(harness):
        statuses = {(await harness.post(build_chat_body(f"{n}"))).status_code for n in range(1200)}
        return statuses, get_outcome(await harness.post(build_chat_body("1199")))

    with RedisServer(tmp_path / "server", "--maxmemory", "6mb") as server:
        harness = AppHarness(tmp_path, redis_url=server.url, budget_total=100)
        harness.provider.script(text="word " * 1640)
        assert asyncio.run(send_requests(harness)) == ({200}, "hit")
        harness.app.runtime_provider.stop()


def test_oversized_write_causes_no_server_eviction(tmp_path):
    with (
        RedisServer(tmp_path, "--maxmemory", "6mb", "--maxmemory-policy", "allkeys-lru") as server,
        open_ready_store(Settings(dir=tmp_path, redis_url=server.url)) as store,
    ):
        settle_reservation(store, build_reservation(1), "settled", 1)
        assert not put_entry(store, build_key(1), bytes(7 << 20))
        vectors = {build_key(name, "embedding"): bytes(6200) for name in range(2000)}
        run_sync(store.cache.put_vectors(vectors, "t", 60, run_sync(store.cache.get_generation())))
        assert any(run_sync(store.cache.get_vectors(list(vectors))))
        assert server.client.info()["evicted_keys"] == 0


def test_cache_shrinks_when_the_acl_denies_info(tmp_path):
    with RedisServer(tmp_path, "--maxmemory", "6mb") as server:
        acl_rules = "~payonce:* +@read +@write +@scripting +time -@dangerous"
        server.client.execute_command("ACL SETUSER app on >word", *acl_rules.split())
        url = server.url.replace("//", "//app:word@")
        with open_ready_store(Settings(dir=tmp_path, redis_url=url)) as store:
            simulate_misses(store, 1200, 8200)
            assert get_entry(store, build_key(1199))


def test_reservation_shrinks_the_cache_on_a_full_server(tmp_path):
    with (
        RedisServer(tmp_path, "--maxmemory", "6mb") as server,
        open_ready_store(Settings(dir=tmp_path, redis_url=server.url)) as store,
    ):
        simulate_misses(store, 200, 8200)
        server.client.config_set("maxmemory", server.client.info()["used_memory"] - 100_000)
        assert reserve_budget(store, build_reservation("next")) is None
