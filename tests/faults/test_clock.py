"""A clock that jumps."""

import pytest

from tests.faults.harness import wait_for_fault
from tests.faults.invariants import assert_invariants

pytestmark = pytest.mark.slow

DAY = 86400


def advance_clock(server, seconds):
    server.client.post("/clock", json=seconds)


def test_a_forward_or_backward_jump_serves_no_stale_entry_and_moves_no_spend(harness):
    server = harness.serve(PAYONCE_LEDGER_RETENTION="1d")
    harness.send_request(server, "Before")
    harness.provider.script(times=1, hang=True)
    in_flight = harness.start_request(server)
    harness.provider.wait_for(2)

    advance_clock(server, 400 * DAY)
    wait_for_fault(server, "clock_jump")
    harness.provider.release()
    assert in_flight.result() == "miss"
    assert [harness.send_request(server, "Before") for _ in range(2)] == ["miss", "hit"]

    advance_clock(server, -400 * DAY)
    assert harness.send_request(server, "Before") == "miss"
    assert_invariants(harness, "clock_jump")
