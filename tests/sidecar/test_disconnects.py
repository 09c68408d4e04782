"""Clients that disconnect from `payonce serve`, over real sockets."""

import signal

import pytest

from payonce.ledger.reader import LedgerReader
from tests.disconnecting_client import open_request, read_until
from tests.redis_server import HOST
from tests.support import ServerProcess, build_chat_body, read_records

LONG_REQUEST = build_chat_body(model="gpt-4o", max_tokens=16_000)
LONG_RESPONSE = {"input_tokens": 0, "output_tokens": 16_000}


def test_a_client_that_always_disconnects_stays_within_its_budget(open_relay, provider, tmp_path):
    port = open_relay(provider.url, budget_total=1).base_url.port
    provider.script(hang=True, **LONG_RESPONSE)
    for index in range(6):
        with open_request(port, LONG_REQUEST | {"seed": index}):
            provider.wait_for(index + 1)
        read_records(tmp_path, "attempt", at_least=index + 1)
        provider.release()
        read_records(tmp_path, "delivery", at_least=index + 1)
    assert [attempt.cost_usd for attempt in LedgerReader([tmp_path]).iter_attempts()] == [
        "0.16"
    ] * 6
    with open_request(port, LONG_REQUEST) as connection:
        read_until(connection, b"budget_exceeded")
    with open_request(port, LONG_REQUEST | {"seed": 0}) as connection:
        read_until(connection, b"payonce; hit")


def test_a_stream_is_read_from_its_finish_reason_to_its_usage(open_relay, provider, tmp_path):
    client = open_relay(provider.url, budget_total=1)
    provider.script(events=2, hang_after=4, **LONG_RESPONSE)
    with open_request(client.base_url.port, LONG_REQUEST | {"stream": True}) as connection:
        read_until(connection, b'"stop"')
    # A round trip, during which the server notices the disconnect.
    client.get("/v1/models")
    provider.release()
    (attempt,) = read_records(tmp_path, "attempt", at_least=1)
    assert (attempt["settlement_state"], attempt["cost_usd"]) == ("settled", "0.16")


@pytest.mark.slow
def test_sigterm_cancels_a_detached_call(provider, tmp_path):
    command = ["payonce", "serve", "--upstream", provider.url, "--host", HOST, "--port", "{port}"]
    provider.script(hang=True)
    with ServerProcess(
        tmp_path, [*command, "--grace", 600], {"PAYONCE_BUDGET_TOTAL": "1"}
    ) as server:
        with open_request(server.port, LONG_REQUEST):
            provider.wait_for(1)
        read_records(server.directory, "attempt", at_least=1)
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(30)
        (attempt,) = LedgerReader([server.directory]).iter_attempts()
    assert (attempt.settlement_state, attempt.error_class) == ("pending", "disconnected")
    assert "Traceback" not in server.log
