"""Two replicas under load, through Sentinel failovers and a kill, with no operator."""

import random
import signal
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from decimal import Decimal
from itertools import groupby

import httpx
import pytest
import yaml

from tests.faults.harness import PATH, PRICES, FaultHarness, get_budget
from tests.faults.invariants import assert_invariants
from tests.redis_server import SentinelGroup, wait_until
from tests.support import build_auth_headers, build_chat_body

pytestmark = pytest.mark.slow

SEED = 1
TENANTS = ("acme", "globex", "initech")
MAX_REFUSAL_SECONDS = 30
POLICY = {
    "prices": PRICES | {"long": {"input_cost_per_token": "0", "output_cost_per_token": "0.00001"}},
    # The load threads reserve $1 each, so only the kill exhausts a budget.
    "budgets": [{"per": "tenant", "limit": 7, "period": "month"}],
}
# Reserves $2.77, of which one minute of output is a small part.
LONG_REQUEST = build_chat_body(model="long", max_tokens=277_000, temperature=1)


class LoadGenerator:
    """Two threads for each server. `results` has each tenant's start times and successes."""

    def __init__(self, harness):
        self.results = defaultdict(list)
        self._harness = harness
        self._rng = random.Random(SEED)
        self._workers = {}

    def start_load(self, server):
        stop_event, pool = threading.Event(), ThreadPoolExecutor(2)
        seeds = [self._rng.random() for _ in range(2)]
        futures = [pool.submit(self._send_requests, server, stop_event, seed) for seed in seeds]
        self._workers[server] = stop_event, pool, futures

    def stop_load(self, server):
        stop_event, pool, futures = self._workers[server]
        stop_event.set()
        pool.shutdown()
        for future in futures:
            future.result()

    def wait_for_successes(self):
        """Wait until each tenant has had 4 to 8 more successful requests."""
        start_time, expected_count = time.monotonic(), self._rng.randint(4, 8)

        def count_successes(tenant):
            return sum(is_served for sent, is_served in self.results[tenant] if sent > start_time)

        wait_until(lambda: min(map(count_successes, TENANTS)) >= expected_count, 90)

    def get_longest_refusal(self, tenant):
        """From the start times of requests, so that a slow response does not lengthen it."""
        runs = groupby(sorted(self.results[tenant]), key=lambda result: result[1])
        refusals = [list(run) for is_served, run in runs if not is_served]
        return max((run[-1][0] - run[0][0] for run in refusals), default=0)

    def _send_requests(self, server, stop_event, seed):
        rng = random.Random(seed)
        while not stop_event.wait(rng.uniform(0, 0.2)):
            tenant, start_time = rng.choice(TENANTS), time.monotonic()
            outcome = self._harness.send_request(server, tenant=tenant, stream=rng.random() < 0.25)
            assert outcome is not None, "the connection broke"
            self.results[tenant].append((start_time, isinstance(outcome, str)))


def send_long_request(server):
    with suppress(httpx.TransportError):
        server.client.post(PATH, json=LONG_REQUEST, headers=build_auth_headers("umbrella"))


def test_failovers_and_a_killed_replica_need_no_operator(tmp_path):
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(3))
        redis = stack.enter_context(SentinelGroup(tmp_path / "redis"))
        harness = stack.enter_context(FaultHarness(tmp_path, "sentinel"))
        harness.env["PAYONCE_POLICY_FILE"].write_text(yaml.safe_dump(POLICY))
        harness.env |= {"PAYONCE_REDIS_URL": redis.url, "PAYONCE_BUDGET_WAIT": 0}
        harness.provider.script("long", hang=True)
        harness.provider.script("expensive", delay=0.02)
        live_server, killed_server = harness.serve("a"), harness.serve("b")
        load = LoadGenerator(harness)
        for server in (live_server, killed_server):
            load.start_load(server)
            stack.callback(load.stop_load, server)
        load.wait_for_successes()

        redis.wait_for_replication()
        redis.run_planned_failover()
        load.wait_for_successes()

        redis.wait_for_replication()
        redis.stop_replication()
        load.wait_for_successes()
        # So that each replica has a write to lose, however the load was scheduled.
        for server in harness.servers:
            wait_until(lambda server=server: harness.send_request(server) == "miss")
        redis.run_forced_failover()
        load.wait_for_successes()
        wait_until(lambda: all("replaying" in server.log for server in harness.servers))

        # Replicas do not share a ledger, so an attempt that was recorded but not yet settled
        # would be pending in the budget only. So only long calls are open at the SIGKILL.
        load.stop_load(killed_server)
        for expected_count in (1, 2):
            pool.submit(send_long_request, killed_server)
            wait_until(lambda count=expected_count: harness.provider.count("long") == count)
        wait_until(lambda: Decimal(get_budget(live_server)["held"]) == Decimal("5.54"))
        killed_server.stop(signal.SIGKILL)

        # A third $2.77 does not fit in $7 until the killed server's reservations are pending.
        def is_long_request_served():
            start_time = time.monotonic()
            body = LONG_REQUEST | {"model": "expensive", "max_tokens": 2770}
            status = live_server.client.post(
                PATH, json=body, headers=build_auth_headers("umbrella")
            ).status_code
            assert status in (200, 429, 503)
            assert "budget_lost" not in live_server.log, live_server.log
            load.results["umbrella"].append((start_time, status == 200))
            time.sleep(0.2)
            return status == 200

        assert not is_long_request_served()
        wait_until(is_long_request_served, 90)
        load.wait_for_successes()
        load.stop_load(live_server)

        for tenant in load.results:
            assert load.get_longest_refusal(tenant) <= MAX_REFUSAL_SECONDS
        assert_invariants(harness, "worker_died")
        assert 0 < Decimal(get_budget(live_server)["pending"]) < Decimal("5.54")
        assert not any("budget_lost" in server.log for server in harness.servers)
