"""Two servers of two workers each, which share a directory or a Redis."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from uuid import uuid4

import httpx
import pytest

from tests import shared_server
from tests.asgi.harness import CACHE, CHAT, METERED, build_one_dollar_request, write_policy
from tests.redis_server import RedisServer, wait_until
from tests.support import ADMIN, build_auth_headers, create_uvicorn_server, read_records

pytestmark = pytest.mark.slow
BUDGET = "/api/config/budget"


@pytest.fixture(scope="module", params=["disk", "redis"])
def servers(request, tmp_path_factory, served_provider):
    directory = tmp_path_factory.mktemp("fleet")
    env = {
        "UPSTREAM": served_provider.url,
        "UVICORN_TIMEOUT_WORKER_HEALTHCHECK": 120,
        "PAYONCE_CACHE_ENABLED": "true",
        "PAYONCE_HOST_ATTEMPTS": "true",
        "PAYONCE_BUDGET_WAIT": 0.3,
        "PAYONCE_POLICY_FILE": write_policy(directory, {**METERED, "cache": [shared_server.RULE]}),
    }
    with ExitStack() as stack:
        directories = [directory, directory]
        if request.param == "redis":
            env["PAYONCE_REDIS_URL"] = stack.enter_context(RedisServer(directory / "redis")).url
            directories = [directory / "a", directory / "b"]
        app = "tests.apps.attempt_gateway:app"
        servers = [
            stack.enter_context(create_uvicorn_server(server_directory, app, env, workers=2))
            for server_directory in directories
        ]
        for server in servers:
            server.wait_for_workers(2)
        yield servers


def post_concurrently(pool, client, servers, tenant, count):
    """Use `count` connections, so that the requests reach every worker."""
    return [
        pool.submit(
            client.post,
            servers[index % 2].url + CHAT,
            json=build_one_dollar_request(uuid4().hex),
            headers=build_auth_headers(tenant),
        )
        for index in range(count)
    ]


@pytest.fixture
def client():
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    with httpx.Client(timeout=60, limits=limits) as client:
        yield client


def test_a_rule_set_through_one_worker_admits_3_of_200_on_all(servers, provider, client):
    for name, limit in (("burst", 3), ("probe", 0)):
        rule = {"per": "tenant", "name": name, "limit": limit}
        servers[0].client.put(BUDGET, json=rule, headers=ADMIN).raise_for_status()
    with ThreadPoolExecutor(200) as pool:
        refusing_workers = set()

        def has_rule_on_every_worker():
            for future in post_concurrently(pool, client, servers, "probe", 20):
                if future.result().status_code == 402:
                    refusing_workers.add(future.result().headers["x-worker"])
            return len(refusing_workers) == 4

        wait_until(has_rule_on_every_worker)
        initial_count = provider.count()
        provider.script(hang=True)
        futures = post_concurrently(pool, client, servers, "burst", 200)
        try:
            wait_until(
                lambda: (
                    sum(future.done() for future in futures) + provider.count() - initial_count
                    == 200
                )
            )
        finally:
            provider.release()
    assert Counter(future.result().status_code for future in futures) == {200: 3, 429: 197}


def test_samples_rotate_across_workers(servers, provider, client):
    urls = [server.url + CHAT for server in servers]
    shared_server.check_samples_are_distinct(client, provider, urls)


def test_cache_status_counts_every_finished_request(servers, provider, client):
    def count_lookups():
        data = servers[0].client.get(CACHE, headers=ADMIN).json()["data"]
        return data["hits"] + data["misses"] + data["joins"]

    def count_requests():
        directories = {server.directory for server in servers}
        return sum(len(read_records(directory, "delivery")) for directory in directories)

    # Each worker publishes its counts at its next maintenance run.
    wait_until(lambda: count_lookups() == count_requests())
    with ThreadPoolExecutor(12) as pool:
        for _ in range(4):
            initial_count = count_lookups()
            for future in post_concurrently(pool, client, servers, "counted", 12):
                future.result().raise_for_status()
            wait_until(lambda expected=initial_count + 12: count_lookups() == expected)
