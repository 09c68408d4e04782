"""Two servers on one store behave as one."""

from collections import Counter

import pytest

from payonce.ledger.digests import load_secret
from tests.faults.harness import CACHE, collect_outcomes, request_admin
from tests.faults.invariants import assert_invariants
from tests.redis_server import wait_until

pytestmark = pytest.mark.slow


def test_a_budget_for_three_of_sixty_requests_admits_exactly_three(harness):
    servers = harness.start_server_pair(PAYONCE_BUDGET_TOTAL="3.5", PAYONCE_BUDGET_WAIT=1)
    harness.provider.script(times=3, hang=True)
    futures = [harness.start_request(servers[n % 2]) for n in range(60)]
    wait_until(lambda: sum(request.done() for request in futures) >= 57)
    harness.provider.wait_for(3)
    harness.provider.release()
    assert Counter(collect_outcomes(futures)) == {"miss": 3, 429: 57}
    assert harness.provider.count() == 3
    assert_invariants(harness)


def test_a_burst_waits_for_reservations_that_end_on_the_other_server(harness):
    servers = harness.start_server_pair(PAYONCE_BUDGET_TOTAL="3.5")
    harness.provider.script(times=3, hang=True)
    futures = [harness.start_request(servers[0]) for _ in range(3)]
    harness.provider.wait_for(3)
    futures += [harness.start_request(servers[1]) for _ in range(12)]
    request_admin(servers[1])
    assert harness.provider.count() == 3
    harness.provider.release()
    assert set(collect_outcomes(futures)) == {"miss"}
    assert_invariants(harness)


def test_identical_requests_across_servers_make_one_upstream_call(harness):
    servers = harness.start_server_pair()
    harness.provider.script(times=1, hang=True)
    futures = [harness.start_request(servers[n % 2], "Same") for n in range(40)]
    harness.provider.wait_for(1)
    for server in servers:
        request_admin(server)
    harness.provider.release()
    outcome_counts = Counter(collect_outcomes(futures))
    assert harness.provider.count() == outcome_counts["miss"] == 1
    assert outcome_counts["joined"] > 20
    assert_invariants(harness)


def test_servers_share_the_secret_entries_counts_purges_and_config(harness):
    one, other = harness.start_server_pair()
    assert load_secret(one.directory) == load_secret(other.directory)

    results = [
        harness.send_request(server, "Same", tenant) for server in (one, other) for tenant in "ab"
    ]
    assert results == ["miss", "miss", "hit", "hit"]
    wait_until(lambda: {"hits": 2, "misses": 2, "size": 2}.items() <= request_admin(one).items())

    assert request_admin(one, method="DELETE", params={"tenant": "a"}) == {"deleted": 1}
    assert [harness.send_request(other, "Same", tenant) for tenant in "ab"] == ["miss", "hit"]

    request_admin(one, f"{CACHE}/config", "PUT", json={"enabled": False})
    wait_until(lambda: harness.send_request(other, "Same", "b") == "bypass")
    request_admin(other, f"{CACHE}/config", "PUT", json={"enabled": True})
    assert_invariants(harness)
