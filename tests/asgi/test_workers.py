"""Real uvicorn processes."""

import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from tests.asgi.harness import (
    CACHE,
    CHAT,
    METERED,
    build_one_dollar_request,
    get_fields,
    get_outcome,
    write_policy,
)
from tests.redis_server import HOST, wait_until
from tests.support import (
    ADMIN,
    ROOT,
    build_auth_headers,
    build_chat_body,
    create_uvicorn_server,
    read_records,
)

pytestmark = pytest.mark.slow

WORKER_COUNT = 4
BUDGETS = {"burst": {"budget": 3}, "cache-deleted": {"budget": 20}}


def create_gateway_server(directory, provider, workers, **env):
    env |= {
        "UPSTREAM": provider.url,
        "UVICORN_TIMEOUT_KEEP_ALIVE": 600,
        # Prevents the supervisor from restarting a worker that is slow under load.
        "UVICORN_TIMEOUT_WORKER_HEALTHCHECK": 120,
        "PAYONCE_CACHE_ENABLED": "true",
        "PAYONCE_HOST_ATTEMPTS": "true",
        "PAYONCE_BUDGET_WAIT": 2,
        "PAYONCE_POLICY_FILE": write_policy(directory, METERED | {"tenants": BUDGETS}),
    }
    return create_uvicorn_server(directory, "tests.apps.attempt_gateway:app", env, workers=workers)


@pytest.fixture(scope="module")
def server(tmp_path_factory, served_provider):
    with create_gateway_server(
        tmp_path_factory.mktemp("workers"), served_provider, WORKER_COUNT
    ) as server:
        server.wait_for_workers(WORKER_COUNT)
        yield server


@contextmanager
def connect_to_each_worker(server, count_per_worker=1):
    """Yield `count_per_worker` single-connection clients for each worker."""
    clients_by_pid = {}

    def connect():
        client = httpx.Client(base_url=server.url, timeout=60, verify=False, limits=limits)
        stack.enter_context(client)
        client.pid = int(client.get("/").headers["x-worker"])
        worker_clients = clients_by_pid.setdefault(client.pid, [])
        worker_clients.append(client)
        if len(worker_clients) == count_per_worker:
            # The kernel distributes connections unevenly, so suspend a worker that has enough.
            os.kill(client.pid, signal.SIGSTOP)

    limits = httpx.Limits(keepalive_expiry=None)
    with ExitStack() as stack:
        try:
            while (
                sum(
                    len(worker_clients) >= count_per_worker
                    for worker_clients in clients_by_pid.values()
                )
                < WORKER_COUNT
            ):
                connect()
        finally:
            for pid in clients_by_pid:
                os.kill(pid, signal.SIGCONT)
        yield [
            client
            for worker_clients in clients_by_pid.values()
            for client in worker_clients[:count_per_worker]
        ]


@pytest.fixture
def clients(server, provider):
    with connect_to_each_worker(server) as clients:
        yield clients


def post_chat(client, body, key="acme"):
    return client.post(CHAT, json=body, headers=build_auth_headers(key))


def get_admin_data(client, path, **params):
    return client.get(path, params=params, headers=ADMIN).json()["data"]


def test_identical_requests_across_workers_make_one_upstream_call(server, provider):
    provider.script(delay=0.5)
    with connect_to_each_worker(server, 5) as all_clients, ThreadPoolExecutor(20) as pool:
        responses = list(
            pool.map(lambda client: post_chat(client, build_chat_body("concurrent")), all_clients)
        )
    assert provider.count() == len({response.content for response in responses}) == 1


def test_a_budget_for_three_of_200_requests_admits_exactly_three(server, provider):
    provider.script(hang=True)
    with connect_to_each_worker(server, 50) as all_clients, ThreadPoolExecutor(200) as pool:
        futures = [
            pool.submit(post_chat, c, build_one_dollar_request(str(n)), "burst")
            for n, c in enumerate(all_clients)
        ]
        try:
            wait_until(lambda: sum(future.done() for future in futures) + provider.count() == 200)
        finally:
            provider.release()
    assert Counter(future.result().status_code for future in futures) == {200: 3, 429: 197}
    assert provider.count() == 3


def test_spend_stays_within_the_budget_if_the_cache_is_deleted(server, provider, clients):
    def send_requests(client):
        return [
            post_chat(client, build_one_dollar_request(str(n % 8)), "cache-deleted").status_code
            for n in range(60)
        ]

    provider.script(output_tokens=1000)
    with ThreadPoolExecutor(WORKER_COUNT) as pool:
        futures = [pool.submit(send_requests, client) for client in clients]
        while not all(future.done() for future in futures):
            server.client.delete(CACHE, headers=ADMIN)
            if provider.count() < 8:
                shutil.rmtree(server.directory / "cache", ignore_errors=True)
    assert {status for future in futures for status in future.result()} == {200, 402}
    assert provider.count() == 20
    assert get_admin_data(clients[0], "/api/config/budget", tenant="cache-deleted")["spent"] == "20"
    for client in clients:
        wait_until(lambda client=client: get_admin_data(client, CACHE)["size"] is not None)


def test_a_purge_is_seen_by_every_worker_at_once(clients):
    for purging_client in clients:
        post_chat(purging_client, build_chat_body("purged"))
        assert {
            get_outcome(post_chat(client, build_chat_body("purged"))) for client in clients
        } == {"hit"}
        before = post_chat(purging_client, build_chat_body("purged")).content
        purging_client.delete(CACHE, headers=ADMIN)
        assert before not in {
            post_chat(client, build_chat_body("purged")).content for client in clients
        }


def test_a_refreshed_response_replaces_the_one_that_every_worker_has_read(clients):
    post_chat(clients[0], build_chat_body("refreshed"))
    for refreshing_client in clients:
        assert {
            get_outcome(post_chat(client, build_chat_body("refreshed"))) for client in clients
        } == {"hit"}
        newer = post_chat(
            refreshing_client, build_chat_body("refreshed", cache={"no-cache": True})
        ).content
        assert {post_chat(client, build_chat_body("refreshed")).content for client in clients} == {
            newer
        }


def test_a_response_in_flight_during_another_workers_purge_is_not_stored(provider, clients):
    provider.script(times=1, hang=True)
    with ThreadPoolExecutor(1) as pool:
        leader = pool.submit(post_chat, clients[0], build_chat_body("in flight"))
        provider.wait_for(1)
        clients[1].delete(CACHE, headers=ADMIN)
        provider.release()
    assert leader.result().status_code == 200
    assert get_outcome(post_chat(clients[2], build_chat_body("in flight"))) == "miss"


def test_counts_and_metrics_are_summed_over_the_workers(clients):
    # A worker publishes its counts when it serves the status, so the last total includes them all.
    *_, hits_before = [get_admin_data(client, CACHE)["hits"] for client in clients]
    for client in clients * 2:
        post_chat(client, build_chat_body(model="gpt-4o"))
    series = 'payonce_response_cache_hits_total{model="gpt-4o",service="chat"} 7.0'
    wait_until(lambda: get_admin_data(clients[0], CACHE)["hits"] == hits_before + 7)
    for client in clients:
        wait_until(lambda c=client: series in c.get("/payonce/metrics", headers=ADMIN).text)


def test_a_config_change_applies_to_all_workers_until_the_service_restarts(server, provider):
    def wait_for_bypass_reason(reason):
        with connect_to_each_worker(server) as clients:
            sampled = build_chat_body(temperature=1)
            wait_until(
                lambda: {get_outcome(post_chat(client, sampled)) for client in clients} == {reason}
            )
            return clients[0].pid

    server.client.put(f"{CACHE}/config", json={"enabled": False}, headers=ADMIN)
    os.kill(wait_for_bypass_reason("disabled"), signal.SIGKILL)
    server.wait_for_workers(WORKER_COUNT + 1)
    wait_for_bypass_reason("disabled")

    server.stop()
    server.start()
    server.wait_for_workers(2 * WORKER_COUNT + 1)
    wait_for_bypass_reason("temperature")


def test_after_sigkill_during_an_attempt_the_reservation_is_pending_and_equals_the_ledger(
    tmp_path, provider
):
    provider.script(times=1)
    provider.script(hang=True)
    with create_gateway_server(tmp_path, provider, 1, PAYONCE_BUDGET_TOTAL=2) as server:
        post_chat(server.client, build_one_dollar_request("settled"))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(post_chat, server.client, build_one_dollar_request("interrupted"))
            provider.wait_for(2)
            server.stop(signal.SIGKILL)
        server.start()

        wait_until(lambda: get_admin_data(server.client, "/api/config/budget")["held"] == "0")
        budget = get_admin_data(server.client, "/api/config/budget")
        settled, pending = read_records(server.directory, "attempt", at_least=2)
        assert get_fields(budget, "spent", "pending") == ("0.005", "1")
        assert (settled["cost_usd"], pending["exposure_usd"]) == ("0.005", "1")
        assert get_fields(pending, "settlement_state", "cost_usd") == ("pending", None)
        assert post_chat(server.client, build_one_dollar_request()).status_code == 402


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("PAYONCE_CACHE_ENABLED", "true", "set PAYONCE_AUTH to one of"),
        ("PAYONCE_CACHE_TTL", "soon", "PAYONCE_CACHE_TTL: expected a duration"),
    ],
)
def test_uvicorn_does_not_start_on_a_bad_configuration(tmp_path, name, value, message):
    command = [sys.executable, "-m", "uvicorn", "tests.apps.attempt_gateway:app_without_authorize"]
    result = subprocess.run(
        [*command, "--host", HOST, "--port", "0"],
        env=os.environ | {name: value, "PAYONCE_DIR": str(tmp_path)},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode != 0
    assert message in result.stderr
