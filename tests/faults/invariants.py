"""Invariants that are asserted after every fault."""

import re
import time
from collections import Counter
from decimal import Decimal

from payonce.ledger.reader import LedgerReader
from payonce.ledger.records import WORKER_DIED, AttemptRecord
from tests.faults.harness import get_budget, get_fault_codes
from tests.redis_server import wait_until

REFUSALS = {402: "budget_exceeded", 429: "budget_busy", 503: "budget_unavailable"}


def assert_invariants(harness, *fault_codes, ledgers=None):
    """Call after the fault ends. The first running server must have reported `fault_codes`."""
    running = [server for server in harness.servers if server.process.poll() is None]
    for server in running:
        wait_until(lambda server=server: _has_working_cache(harness, server))
    _assert_responses_match_requests(harness)
    sources = ledgers or [server.directory for server in harness.servers]
    _retry_assertion(_assert_budget_matches_ledger, harness, running[0], sources)
    if fault_codes:
        _retry_assertion(_assert_faults_reported, running[0], fault_codes)
    for server in harness.servers:
        assert "payonce fault upkeep" not in server.log


def _has_working_cache(harness, server):
    text = f"Recovered {next(harness.serials)}"
    return [harness.send_request(server, text), harness.send_request(server, text)] == [
        "miss",
        "hit",
    ]


def _assert_responses_match_requests(harness):
    for exchange in harness.exchanges:
        if exchange.outcome in REFUSALS:
            assert exchange.response.json()["error"]["code"] == REFUSALS[exchange.outcome]
            assert ("retry-after" in exchange.response.headers) == (exchange.outcome != 402)
        else:
            assert exchange.outcome in ("hit", "miss", "joined", "bypass"), exchange.response.text
            serial = int(re.fullmatch(r"Answer (\d+)\.", exchange.text)[1])
            call = harness.provider.calls[serial - 1]
            assert call.headers["authorization"] == f"Bearer {exchange.tenant}"
            assert call.body["messages"][0]["content"] == exchange.prompt


def _assert_budget_matches_ledger(harness, server, sources):
    reader = LedgerReader(sources)
    written = [record for record in reader.scan() if isinstance(record, AttemptRecord)]
    attempt_ids = [record.attempt_id for record in written if record.error_class != WORKER_DIED]
    assert len(attempt_ids) == len(set(attempt_ids)), "an attempt was recorded twice"
    assert reader.stats.malformed_line_count == reader.stats.truncated_line_count == 0

    attempts = list(reader.iter_attempts())
    call_counts = Counter(call.headers["x-for"] for call in harness.provider.calls)
    assert set(call_counts.values()) == {1}, "one request was generated twice"
    funded = [a for a in attempts if a.settlement_state in ("settled", "pending")]
    assert call_counts.keys() <= {a.request_id for a in funded}, "a call is unfunded or unrecorded"

    totals = get_budget(server)
    assert totals, "the budget cannot be read"
    spent, held, pending = (Decimal(totals[name]) for name in ("spent", "held", "pending"))
    current = [a for a in funded if a.time.startswith(totals["period"])]
    assert held == 0
    assert spent == sum(Decimal(a.cost_usd) for a in current if a.cost_usd)
    assert pending == sum(Decimal(a.exposure_usd) for a in current if not a.cost_usd)
    assert spent + pending <= Decimal(totals["limit"] or "inf")


def _assert_faults_reported(server, fault_codes):
    assert set(fault_codes) <= get_fault_codes(server)
    workers = server.log.count("Application startup complete")
    for name in fault_codes:
        assert 1 <= server.log.count(f"payonce fault {name}:") <= workers


def _retry_assertion(assertion, *args, timeout=20):
    """Retry for `timeout` seconds: backlogs and crash recovery need several maintenance runs."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        try:
            return assertion(*args)
        except AssertionError:
            time.sleep(0.05)
    return assertion(*args)
