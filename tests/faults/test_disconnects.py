"""Clients that disconnect at each stage of a request."""

import pytest

from tests.disconnecting_client import open_request, read_until
from tests.faults.harness import build_request_body, collect_outcomes, get_budget, request_admin
from tests.faults.invariants import assert_invariants
from tests.redis_server import wait_until
from tests.support import read_records

pytestmark = pytest.mark.slow


def open_connection(server, text, *, unsent=0, **fields):
    """Send a request without its last `unsent` bytes."""
    return open_request(server.port, build_request_body(text, **fields), unsent_bytes=unsent)


def test_a_disconnect_during_the_request_body_costs_nothing(disk_harness):
    harness, server = disk_harness, disk_harness.serve()
    for unsent in (1, 50, 150):
        open_connection(server, "Incomplete", unsent=unsent).close()
    assert harness.send_request(server, "Incomplete") == "miss"
    assert harness.provider.count() == 1
    assert_invariants(harness)
    assert "Traceback" not in server.log


def test_a_disconnect_during_the_response_stays_pending_and_stores_nothing(harness):
    server = harness.serve(PAYONCE_ON_DISCONNECT="cancel")
    stages = [(True, 0), (True, 2), (True, 5), (False, 1)]
    for number, (stream, events) in enumerate(stages):
        harness.provider.script(times=1, hang_after=events)
        with open_connection(server, f"Stage {number}", stream=stream) as client:
            read_until(client, b"{" if events else b"\r\n\r\n")
        attempt = read_records(server.directory, "attempt", at_least=2 * number + 1)[-1]
        assert attempt["error_class"] == "disconnected"
        assert (attempt["usage_state"], attempt["settlement_state"]) == ("unavailable", "pending")
        assert harness.send_request(server, f"Stage {number}", stream=stream) == "miss"
    assert_invariants(harness)


def test_usage_replaces_the_exposure_of_a_detached_call(harness):
    server = harness.serve()
    harness.provider.script(times=1, hang=True)
    with open_connection(server, "Detached"):
        harness.provider.wait_for(1)
    wait_until(lambda: get_budget(server)["pending"] != "0")
    harness.provider.release()
    read_records(server.directory, "delivery", at_least=1)
    assert get_budget(server)["pending"] == "0"
    with open_connection(server, "Detached") as client:
        read_until(client, b"payonce; hit")
    assert_invariants(harness)


def test_a_disconnected_leader_or_joiner_does_not_block_other_joiners(harness):
    server = harness.serve()
    harness.provider.script(times=1, hang=True)
    with open_connection(server, "Same"):
        harness.provider.wait_for(1)
        joiners = [harness.start_request(server, "Same") for _ in range(5)]
        open_connection(server, "Same").close()
        request_admin(server)
    harness.provider.release()
    assert set(collect_outcomes(joiners)) <= {"joined", "miss", "hit"}
    assert_invariants(harness)
    read_records(server.directory, "delivery", at_least=len(harness.exchanges) + 2)


def test_a_disconnect_at_the_last_event_or_during_a_hit_is_charged_once(harness):
    server = harness.serve()
    with open_connection(server, "Whole", stream=True) as client:
        read_until(client, b"[DONE]")
    (attempt,) = read_records(server.directory, "attempt", at_least=1)
    assert attempt["settlement_state"] == "settled"
    harness.send_request(server, "Stored")
    for _ in range(10):
        open_connection(server, "Stored").close()
    assert harness.send_request(server, "Stored") == "hit"
    with open_connection(server, "Stored") as client:
        read_until(client, b"payonce; hit")
    assert harness.provider.count() == 2
    assert_invariants(harness)
