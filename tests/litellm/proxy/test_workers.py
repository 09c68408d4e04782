"""The proxy with two worker processes."""

import asyncio
import signal
from decimal import Decimal

import httpx
import pytest

from tests.redis_server import wait_until
from tests.support import ADMIN, build_auth_headers, build_chat_body, read_records

pytestmark = pytest.mark.slow

# Each request reserves just over $0.06, so a tenant budget of $0.20 admits three.
LARGE_OUTPUT = {"max_tokens": 100_000}


@pytest.fixture(scope="module")
def proxy(start_proxy, tmp_path_factory):
    directory = tmp_path_factory.mktemp("workers")
    with start_proxy(directory, workers=2, cache_enabled=True, budget_per_tenant="0.20") as proxy:
        proxy.wait_for_workers(2)
        yield proxy


def post_concurrently(proxy, key, bodies, during_requests=None):
    async def post_all():
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=proxy.url, timeout=200, limits=limits) as client:
            posts = (
                client.post("/v1/chat/completions", json=b, headers=build_auth_headers(key))
                for b in bodies
            )
            tasks = [asyncio.create_task(post) for post in posts]
            if during_requests:
                await asyncio.to_thread(during_requests, tasks)
            return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(post_all())


def get_totals(proxy, tenant=None):
    parameters = {"tenant": tenant} if tenant else {}
    data = proxy.client.get("/api/config/budget", params=parameters, headers=ADMIN).json()["data"]
    return {name: Decimal(data[name]) for name in ("spent", "held", "pending")}


def test_budget_for_three_calls_admits_exactly_three(proxy, provider, key):
    provider.script(hang=True)

    def release_when_all_are_decided(tasks):
        wait_until(lambda: sum(task.done() for task in tasks) + provider.count() >= 200, 200)
        provider.release()

    bodies = [build_chat_body(f"Question {n}", **LARGE_OUTPUT) for n in range(200)]
    responses = post_concurrently(proxy, key, bodies, release_when_all_are_decided)
    assert sorted(response.status_code for response in responses) == [200] * 3 + [429] * 197
    assert provider.count() == 3


def test_single_flight_spans_workers(proxy, provider, key):
    provider.script(delay=1)
    assert (
        len(
            {
                response.content
                for response in post_concurrently(proxy, key, [build_chat_body()] * 40)
            }
        )
        == 1
    )
    assert provider.count() == 1


def test_purging_under_load_does_not_exceed_the_budget(proxy, provider, key):
    provider.script(output_tokens=100_000)

    def purge_until_done(tasks):
        while not all(task.done() for task in tasks):
            proxy.client.delete("/api/config/cache/response", headers=ADMIN)

    post_concurrently(
        proxy,
        key,
        [build_chat_body(f"Question {n % 8}", **LARGE_OUTPUT) for n in range(60)],
        purge_until_done,
    )
    assert provider.count() == 3
    assert Decimal("0.18") < get_totals(proxy, key)["spent"] <= Decimal("0.20")


def test_totals_match_the_ledger_after_sigkill(proxy, provider, key):
    provider.script(hang=True)

    def kill(tasks):
        provider.wait_for(1)
        proxy.stop(signal.SIGKILL)

    post_concurrently(proxy, key, [build_chat_body(**LARGE_OUTPUT)], kill)
    proxy.start()
    wait_until(lambda: get_totals(proxy, key)["pending"] > 0)
    attempts = read_records(proxy.directory, "attempt")
    (interrupted,) = [attempt for attempt in attempts if attempt["settlement_state"] == "pending"]
    assert get_totals(proxy) == {
        "spent": sum(Decimal(attempt["cost_usd"] or 0) for attempt in attempts),
        "held": 0,
        "pending": Decimal(interrupted["exposure_usd"]),
    }
