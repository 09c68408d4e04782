"""The proxy in observe mode, with `PAYONCE_BUDGET_SOURCE=litellm`."""

import json

import pytest

from tests.litellm.injected_faults import CALL_TARGETS, PROXY_TARGETS
from tests.litellm.sdk.calls import MESSAGES
from tests.support import build_auth_headers, read_records

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(start_proxy, tmp_path_factory):
    directory = tmp_path_factory.mktemp("observe")
    with start_proxy(directory, mode="observe", budget_source="litellm") as server:
        yield server


def send_request(server, key, path, *, is_stream=False, **auth_fields):
    body = {"model": "claude", "messages": MESSAGES, "max_tokens": 15_000, "stream": is_stream}
    identity = json.dumps({"api_key": key, "team_id": "team", "user_id": "user", **auth_fields})
    return server.client.post(
        path, json=body, headers={**build_auth_headers(key), "x-test-identity": identity}
    )


def test_team_over_its_litellm_budget_records_would_refuse(server, provider, key):
    response = send_request(server, key, "/v1/chat/completions", team_max_budget=0.05)
    assert response.status_code == 200
    request_id = response.headers["x-payonce-request-id"]
    attempts = read_records(server.directory, "attempt", at_least=1)
    (attempt,) = [attempt for attempt in attempts if attempt["request_id"] == request_id]
    assert attempt["would_refuse"] == "budget_exceeded"


@pytest.mark.parametrize("target", CALL_TARGETS + PROXY_TARGETS)
def test_injected_fault_fails_no_request(server, provider, key, target):
    provider.script(text="~")
    server.client.put("/test/fault", params={"target": target}).raise_for_status()
    try:
        responses = [
            send_request(server, key, path, is_stream=is_stream)
            for path in ("/v1/chat/completions", "/v1/messages")
            for is_stream in (False, True)
        ]
    finally:
        call_count = server.client.delete("/test/fault").json()
    assert call_count > 0
    assert [(r.status_code, "~" in r.text) for r in responses] == [(200, True)] * 4
    assert provider.count() == 4
    assert "payonce fault litellm_integration: InjectedError" in server.log
