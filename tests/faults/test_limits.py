"""Each stated limit, just under and just over, with 1 GB of memory and 15 s of CPU time."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, read_records

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux"),
]

MB = 1 << 20


@pytest.fixture
def run_case(tmp_path):
    def run_case(case, size, budget="1000"):
        directory = tmp_path / f"{case}-{size}-{budget}"
        env = {
            "PAYONCE_DIR": str(directory),
            "PAYONCE_BUDGET_TOTAL": budget,
            "PAYONCE_CACHE_ENABLED": "true",
            "PAYONCE_CACHE_SKIP_STREAMING": "false",
        }
        command = [sys.executable, "-m", "tests.faults.capped", case, str(size)]
        child = subprocess.run(command, env=os.environ | env, cwd=ROOT, capture_output=True)
        assert child.returncode == 0, child.stderr.decode()[-500:]
        attempt = read_records(directory, "attempt")[0]
        return json.loads(child.stdout) | {"settlement": attempt["settlement_state"]}

    return run_case


def is_cached(report):
    return report["second_cache_status"].startswith("payonce; hit")


@pytest.mark.parametrize(
    ("case", "limit", "status", "reason"),
    [("request", 128 * MB, 413, "too_large"), ("depth", 128, 400, "unreadable_body")],
)
def test_past_a_limit_a_request_skips_the_cache_or_is_refused_under_a_budget(
    run_case, case, limit, status, reason
):
    assert is_cached(run_case(case, limit))
    refused = run_case(case, limit + 1)
    assert (refused["status"], refused["reached_host"]) == (status, None)
    passed = run_case(case, limit + 1, budget="")
    assert (passed["status"], passed["second_cache_status"]) == (
        200,
        f"payonce; fwd=bypass; detail={reason}",
    )
    assert passed["reached_host"] > limit


def test_a_depth_of_one_million_is_refused(run_case):
    assert run_case("depth", 1_000_000)["status"] == 400


def test_a_request_of_a_million_token_ids_is_cached(run_case):
    assert is_cached(run_case("numbers", 2_000_000))


@pytest.mark.parametrize("case", ["objects", "lists"])
def test_a_request_of_very_many_tiny_values_is_refused_before_it_is_parsed(run_case, case):
    assert run_case(case, 128 * MB)["status"] == 413


def test_a_response_past_the_stored_size_is_forwarded_and_settled_but_not_stored(run_case):
    assert is_cached(run_case("response", 8 * MB))
    over = run_case("response", 8 * MB + 1)
    assert (over["received"], over["settlement"], is_cached(over)) == (8 * MB + 1, "settled", False)


@pytest.mark.parametrize(("case", "limit"), [("event", 32 * MB), ("response", 256 * MB)])
def test_a_response_over_the_parse_limit_is_forwarded_and_stays_pending(run_case, case, limit):
    assert run_case(case, limit)["settlement"] == "settled"
    over = run_case(case, limit + 1)
    assert (over["received"], over["settlement"]) == (over["sent"], "pending")


@pytest.mark.parametrize("case", ["document_bomb", "event_bomb", "blank_bomb", "response_lists"])
def test_a_response_that_would_exhaust_the_process_stays_pending(run_case, case):
    report = run_case(case, 128 * MB if case == "response_lists" else 1024 * MB)
    assert (report["status"], report["settlement"], is_cached(report)) == (200, "pending", False)
    assert report["received"] == report["sent"] or report["is_aborted"]
