"""Many workers on one directory: forked, and starting all at once."""

import pytest

from payonce.ledger.digests import KeyedDigests, read_known_secrets
from tests.faults.harness import collect_outcomes, get_fault_codes
from tests.faults.invariants import assert_invariants
from tests.support import read_records

pytestmark = pytest.mark.slow


def test_eight_workers_start_on_an_empty_directory_with_one_secret(harness):
    server = harness.serve(workers=8, preload=True)
    assert set(collect_outcomes([harness.start_request(server) for _ in range(64)])) == {"miss"}
    (secret,) = read_known_secrets(server.directory)
    assert {r["tenant"] for r in read_records(server.directory)} == {
        KeyedDigests(secret).hash_tenant("acme")
    }
    assert server.log.count("Booting worker") == 8
    assert not get_fault_codes(server) - {"redis_timeout", "cache_locked"}
    assert_invariants(harness)


def test_workers_that_are_forked_from_a_running_one_share_no_identity(harness):
    server = harness.serve(workers=3, preload=True, START_ON_IMPORT=1)
    assert None not in collect_outcomes(harness.start_mixed_load(server, 120))
    ids = [r["request_id"] for r in read_records(server.directory, "delivery", at_least=120)]
    assert len(set(ids)) == 120
    assert len(list(server.directory.glob("run/workers/*"))) == 4
    assert_invariants(harness)


def test_a_lost_secret_is_reported_as_a_fault(disk_harness):
    server = disk_harness.serve()
    disk_harness.send_request(server, "Stored")
    server.stop()
    (server.directory / "secret").unlink()
    server.start()
    assert disk_harness.send_request(server, "Stored") == "miss"
    assert get_fault_codes(server) == {"secret_lost"}
