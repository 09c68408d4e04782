"""A run's budget, settings and summary."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from payonce.utils.errors import ConfigError
from tests.sidecar.run.support import post_chat, send_request, serve_run
from tests.support import ADMIN, build_auth_headers, build_chat_body, read_records


@pytest.fixture
def one_dollar_calls(provider, tmp_path, monkeypatch):
    price = "{input_cost_per_token: 0, output_cost_per_token: 0.0002}"
    (tmp_path / "policy.yaml").write_text(f"prices: {{dollar: {price}}}")
    monkeypatch.setenv("PAYONCE_POLICY_FILE", "policy.yaml")
    provider.script(output_tokens=5000)


def post_dollar(sidecar, headers=None):
    body = build_chat_body(model="dollar", max_tokens=5000)
    return post_chat(sidecar, body, headers).status_code


@pytest.mark.usefixtures("one_dollar_calls")
class TestBudget:
    def test_covers_every_key_and_session(self, environment):
        with serve_run(environment, "2") as sidecar:
            statuses = [
                post_dollar(sidecar, build_auth_headers(name) | {"x-payonce-session": name})
                for name in "abc"
            ]
        assert statuses == [200, 200, 402]
        spent, refused = sidecar.summary.format_lines(2)
        assert spent == "spent $2.00 on 2 calls (budget $2.00); saved $0.00"
        assert refused.startswith("refused 1 request")

    def test_limits_parallel_calls(self, environment, provider):
        with serve_run(environment, "2") as sidecar, ThreadPoolExecutor(6) as executor:
            statuses = list(executor.map(post_dollar, [sidecar] * 6))
        assert sorted(statuses) == [200] * 2 + [402] * 4
        assert provider.count() == 2

    def test_is_separate_for_each_run(self, environment):
        with serve_run(environment, "1") as first, serve_run(environment, "2") as second:
            assert [post_dollar(first) for _ in range(2)] == [200, 402]
            assert [post_dollar(second) for _ in range(3)] == [200, 200, 402]

    def test_configured_total_also_applies(self, environment, monkeypatch):
        monkeypatch.setenv("PAYONCE_BUDGET_TOTAL", "1")
        for expected in (200, 402):
            with serve_run(environment, "5") as sidecar:
                assert post_dollar(sidecar) == expected

    def test_outer_run_limits_a_nested_run(self, environment, data_directory):
        with serve_run(environment, "1") as outer, serve_run(outer.environment, "5") as inner:
            assert [post_dollar(inner) for _ in range(2)] == [200, 402]
        states = [record["settlement_state"] for record in read_records(data_directory, "attempt")]
        assert states == ["settled", "refused"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("PAYONCE_MODE", "observe", "--budget conflicts"),
        ("PAYONCE_POLICY_FILE", "missing.yaml", "missing.yaml"),
        ("PAYONCE_DIR", "/dev/null/data", "cannot write"),
    ],
)
def test_invalid_setting_prevents_the_command(environment, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message), serve_run(environment, "1"):
        pytest.fail("the command would have started")


def test_admin_routes_are_not_served(environment, monkeypatch):
    monkeypatch.setenv("PAYONCE_ADMIN_TOKEN", "admin-token")
    with serve_run(environment, "1") as sidecar:
        url = f"{sidecar.environment['ANTHROPIC_BASE_URL']}/payonce/budgets"
        assert send_request("GET", url, headers=ADMIN).status_code == 404


def test_cache_is_off_by_default(environment):
    with serve_run(environment) as sidecar:
        assert post_chat(sidecar).json() != post_chat(sidecar).json()


def test_enabled_cache_serves_a_later_run(environment, provider, monkeypatch):
    monkeypatch.setenv("PAYONCE_CACHE_ENABLED", "true")
    provider.script(input_tokens=1_000_000, output_tokens=0)
    lines = []
    for _ in range(2):
        with serve_run(environment) as sidecar:
            assert post_chat(sidecar).json() == post_chat(sidecar).json()
        lines += sidecar.summary.format_lines(None)
    assert lines == [
        "spent $0.15 on 1 call; saved $0.15 on 1 reused response",
        "spent $0.00; saved an unknown amount on 2 reused responses",
    ]


def test_unpriced_call_is_not_reported_as_free(environment):
    with serve_run(environment) as sidecar:
        post_chat(sidecar, build_chat_body(model="unpriced")).raise_for_status()
    assert sidecar.summary.format_lines(None) == ["spent an unknown amount on 1 call; saved $0.00"]


def test_call_in_flight_at_exit_is_recorded_as_pending(
    environment, provider, data_directory, caplog
):
    provider.script(hang=True)
    with ThreadPoolExecutor(1) as executor, serve_run(environment, "1") as sidecar:
        future = executor.submit(post_chat, sidecar)
        provider.wait_for(1)
    assert isinstance(future.exception(), httpx.TransportError)
    (attempt,) = read_records(data_directory, "attempt")
    assert attempt["settlement_state"] == "pending"
    assert "on 1 call with no reported usage" in sidecar.summary.format_lines(None)[0]
    assert not caplog.records


def test_default_directory_is_excluded_from_git(environment, data_directory):
    with serve_run(environment):
        assert (data_directory / ".gitignore").read_text() == "*\n"
