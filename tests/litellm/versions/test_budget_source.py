"""`PAYONCE_BUDGET_SOURCE=litellm` on the proxy. Custom authentication supplies the budgets."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from tests.litellm.sdk.calls import MESSAGES
from tests.litellm.versions.hosts import ProxyHost
from tests.redis_server import wait_until
from tests.support import build_auth_headers

pytestmark = pytest.mark.slow

LEVELS = ["key", "user", "team", "end_user", "tag", "budget_limits"]


def build_budget(level, name, limit):
    """Return the auth fields and the request fields that give `name` a budget of `limit`."""
    window = {"budget_duration": "1h", "max_budget": limit}
    auth_fields = {
        "key": {"max_budget": limit},
        "user": {"user_id": name, "user_max_budget": limit},
        "team": {"team_id": name, "team_max_budget": limit},
        "end_user": {"end_user_id": name, "end_user_max_budget": limit},
        "tag": {},
        "budget_limits": {"budget_limits": [window]},
    }
    tags = {"metadata": {"tags": [f"budget:{limit}:{name}"]}}
    return auth_fields[level], tags if level == "tag" else {}


def send_request(server, key, auth_fields, body_fields=None):
    """The estimate for `chat_to_anthropic` is $0.225, for 15,000 output tokens."""
    identity = json.dumps({"api_key": key, **auth_fields})
    body = {"model": "chat_to_anthropic", "messages": MESSAGES, "max_tokens": 15_000}
    return server.client.post(
        "/v1/chat/completions",
        json=body | (body_fields or {}),
        headers={**build_auth_headers(key), "x-test-identity": identity},
    )


@pytest.mark.parametrize("fields", [["team_id"], ["user_id"], ["team_id", "user_id"]])
def test_key_with_team_or_user_and_no_budget_is_served(server, provider, key, fields):
    response = send_request(server, key, dict.fromkeys(fields, f"id-{key}"))
    assert response.status_code == 200, response.text


@pytest.mark.parametrize("limit", [0.05, 0])
@pytest.mark.parametrize("level", LEVELS[:-1])
def test_fallback_over_budget_is_refused(server, provider, key, level, limit):
    provider.script(times=1, status=404)
    auth_fields, body_fields = build_budget(level, f"id-{key}", limit)
    response = send_request(server, key, auth_fields, {**body_fields, "model": "free"})
    assert not response.is_success
    # Older releases reject a budget of 0 themselves, before the free model is called.
    assert provider.count() <= 1
    if limit:
        assert (response.status_code, provider.count()) == (422, 1)
        assert f"the {level} budget" in response.text


def test_fallback_over_a_budget_window_is_refused(server, provider, key):
    provider.script(times=1, status=404)
    auth_fields, _ = build_budget("budget_limits", key, 0.05)
    response = send_request(server, key, auth_fields | {"max_budget": 10}, {"model": "free"})
    assert (response.status_code, provider.count()) == (422, 1)
    assert "limit $0.05" in response.text


@pytest.mark.parametrize("level", LEVELS)
def test_concurrent_requests_stop_at_the_budget(server, provider, key, level):
    provider.script(output_tokens=15_000)
    budget = build_budget(level, f"id-{key}", 0.5)
    with ThreadPoolExecutor(4) as pool:
        responses = pool.map(lambda _: send_request(server, key, *budget), range(4))
    assert sorted(response.status_code for response in responses) == [200, 200, 422, 422]
    assert provider.count() == 2


def test_spend_that_only_litellm_recorded_counts(server, provider, key):
    team = {"team_id": f"id-{key}", "team_max_budget": 10, "team_spend": 9.9}
    response = send_request(server, key, team)
    assert (response.status_code, provider.count()) == (422, 0)
    assert "spent $9.9" in response.text


@pytest.mark.parametrize("limit", [0.05, 0])
def test_team_key_ignores_its_users_budget(server, provider, key, limit):
    auth_fields = {"team_id": f"id-{key}", "user_id": f"id-{key}", "user_max_budget": limit}
    assert send_request(server, key, auth_fields).status_code == 200


def test_budget_is_enforced_without_the_proxy_patch(server, provider, key):
    host = ProxyHost(server, provider)
    host.set_patch_enabled("proxy", False)
    try:
        response = send_request(server, key, {"max_budget": 0.05})
    finally:
        host.set_patch_enabled("proxy", True)
    assert (response.status_code, provider.count()) == (422, 0)


def test_throttled_key_is_served_where_litellm_throttles(server, provider, key):
    metadata = {"throttle_on_budget_exceeded": True}
    auth_fields = {"max_budget": 0.05, "spend": 1, "rpm_limit": 100, "metadata": metadata}
    has_throttling = find_spec("litellm.proxy.auth.budget_throttle") is not None
    assert send_request(server, key, auth_fields).status_code == (200 if has_throttling else 422)
    team = {"team_id": f"id-{key}", "team_max_budget": 0.05}
    assert send_request(server, key, auth_fields | team).status_code == 422


def test_unreadable_budget_does_not_disable_other_budgets(server, provider, key):
    unreadable = {"max_budget": 1, "spend": float("nan")}
    assert send_request(server, key, unreadable).status_code == 200
    assert "payonce fault budget_source: cannot read a budget of type Key" in server.log
    team = {"team_id": f"id-{key}", "team_max_budget": 0.05}
    assert send_request(server, key, unreadable | team).status_code == 422


def test_budgets_command_lists_litellm_budgets(server, provider, key):
    provider.script(output_tokens=15_000)
    team = {"team_id": key, "team_alias": f"alias-{key}", "team_max_budget": 2, "team_spend": 1}
    _, tags = build_budget("tag", key, 3)
    assert send_request(server, key, team, tags).status_code == 200

    def list_rows():
        command = [sys.executable, "-m", "payonce", "budgets"]
        output = subprocess.check_output(command, env=os.environ | server.env, text=True)
        return sorted(" ".join(line.split()) for line in output.splitlines() if key in line)

    wait_until(lambda: len(list_rows()) == 2, 60)
    assert list_rows() == [
        f"tag budget:3:{key} month 8% $3.00 $0.225 $0.00 $0.00 set in LiteLLM",
        f"team alias-{key} month 61% $2.00 $1.23 $0.00 $0.00 set in LiteLLM",
    ]
