"""Redis down, hanging and coming back."""

import pytest

from tests.faults.harness import collect_outcomes, get_fault_codes, request_admin, wait_for_fault
from tests.faults.invariants import assert_invariants
from tests.redis_server import wait_until

pytestmark = pytest.mark.slow


def test_while_redis_hangs_paid_work_is_refused_and_what_was_in_flight_settles_once(redis_harness):
    harness, server = redis_harness, redis_harness.serve()
    harness.provider.script(times=3, hang=True)
    in_flight = [harness.start_request(server) for _ in range(3)]
    harness.provider.wait_for(3)
    with harness.redis.suspend():
        harness.provider.release()
        assert set(collect_outcomes(harness.start_mixed_load(server))) == {503}
        assert collect_outcomes(in_flight) == ["miss"] * 3
        assert request_admin(server, method="DELETE") is None
    assert harness.provider.count() == 3
    assert_invariants(harness, "redis_timeout")


def test_a_restart_that_loses_nothing_needs_no_operator(redis_harness):
    harness, server = redis_harness, redis_harness.serve()
    harness.provider.script(times=1, hang=True)
    in_flight = harness.start_request(server)
    harness.provider.wait_for(1)
    harness.redis.client.save()
    harness.redis.stop()
    harness.provider.release()
    assert [in_flight.result(), harness.send_request(server)] == ["miss", 503]
    harness.redis.start()
    assert_invariants(harness, "redis_down")


def test_an_empty_restart_refuses_paid_work_until_a_rebuild_from_all_ledgers(redis_harness):
    harness, servers = redis_harness, redis_harness.start_server_pair()
    collect_outcomes(harness.start_mixed_load(servers[0]) + harness.start_mixed_load(servers[1]))
    harness.redis.restart()
    for server in servers:
        wait_for_fault(server, "budget_lost")
        assert harness.send_request(server) == 503
    harness.rebuild_budget()
    assert_invariants(harness, "budget_lost")


def test_without_a_budget_an_empty_restart_refuses_nothing_and_is_no_budget_fault(redis_harness):
    harness, server = redis_harness, redis_harness.serve(PAYONCE_BUDGET_TOTAL="")
    harness.send_request(server)
    harness.redis.stop()
    assert set(collect_outcomes(harness.start_mixed_load(server))) == {"miss"}
    harness.redis.start()
    wait_until(lambda: harness.send_request(server, "Again") == "hit")
    assert "budget_lost" not in get_fault_codes(server)
    harness.rebuild_budget()
    assert_invariants(harness, "redis_down")


def test_a_server_started_before_redis_refuses_paid_work_until_it_connects(redis_harness):
    redis_harness.redis.stop()
    server = redis_harness.serve()
    assert redis_harness.send_request(server) == 503
    redis_harness.redis.start()
    assert_invariants(redis_harness, "redis_down")


def test_a_new_machine_that_cannot_read_the_admin_apis_rules_refuses_paid_work(redis_harness):
    redis_harness.redis.stop()
    server = redis_harness.serve(PAYONCE_BUDGET_TOTAL="")
    assert redis_harness.send_request(server) == 503
    assert redis_harness.provider.count() == 0
    redis_harness.redis.start()
    wait_until(lambda: redis_harness.send_request(server) == "miss")


def test_a_new_machine_with_no_write_token_has_no_rules_to_wait_for(redis_harness):
    redis_harness.redis.stop()
    server = redis_harness.serve(PAYONCE_BUDGET_TOTAL="", PAYONCE_ADMIN_TOKEN="")
    assert redis_harness.send_request(server) == "miss"


def test_a_machine_with_a_cached_empty_rule_set_starts_without_redis(redis_harness):
    server = redis_harness.serve(PAYONCE_BUDGET_TOTAL="")
    redis_harness.send_request(server)
    server.stop()
    redis_harness.redis.stop()
    server.start()
    assert redis_harness.send_request(server, "Again") == "miss"


def test_an_admin_api_rule_applies_to_a_server_started_during_a_redis_outage(redis_harness):
    harness, server = redis_harness, redis_harness.serve(PAYONCE_BUDGET_TOTAL="")
    harness.send_request(server)
    request_admin(
        server, "/api/config/budget", "PUT", json={"per": "tenant", "name": "acme", "limit": 0}
    )
    server.stop()
    harness.redis.client.save()
    harness.redis.stop()
    server.start()
    assert harness.send_request(server) == 503
    harness.redis.start()
    wait_until(lambda: harness.send_request(server) == 402)
    assert harness.send_request(server, tenant="other") == "miss"
    assert harness.provider.count() == 2
