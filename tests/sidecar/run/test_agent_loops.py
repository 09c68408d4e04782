"""Claude Code's and Codex's tool loops under a run's budget, and replayed from its cassette."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

from payonce.sidecar.cassette.cassette import CassetteOptions
from tests.sidecar.run.agent_requests import AgentSession
from tests.sidecar.run.support import serve_run
from tests.support import read_records

KEYS = {"ANTHROPIC_API_KEY": "sk-ant-api03-recording", "OPENAI_API_KEY": "sk-recording-key"}
POST_FUNCTIONS = [AgentSession.post_claude_code_turn, AgentSession.post_codex_turn]


@pytest.fixture
def session(tmp_path):
    return AgentSession(tmp_path, tmp_path / "home", datetime.now(UTC).date())


@pytest.mark.parametrize("post_turn", POST_FUNCTIONS)
def test_tool_loop_is_replayed_on_another_machine_and_day(
    environment, provider, session, tmp_path, monkeypatch, post_turn
):
    provider.script(finish="tool_call")
    path = tmp_path / "agent.jsonl"
    with serve_run(environment | KEYS, cassette=CassetteOptions(path)) as sidecar:
        recorded = [post_turn(session, sidecar.environment, turn).text for turn in range(3)]
    path.write_text(path.read_text().replace(str(session.day), "2026-03-04"))

    directory, home = tmp_path / "checkout", tmp_path / "runner"
    directory.mkdir()
    monkeypatch.chdir(directory)
    session = AgentSession(directory, home, session.day, "fish 4", "Asia/Tokyo")
    replay = CassetteOptions(path, is_replay=True)
    with serve_run(environment | {"HOME": str(home)}, cassette=replay) as sidecar:
        assert [post_turn(session, sidecar.environment, turn).text for turn in range(3)] == recorded
    assert provider.count() == 3
    assert sidecar.cassette.finish_run(is_successful=True) == [f"{path}: replayed 3, recorded 0"]


@pytest.mark.parametrize("post_turn", POST_FUNCTIONS)
def test_loop_whose_worst_case_exceeds_the_budget_runs_within_it(
    environment, provider, session, data_directory, post_turn
):
    provider.script(finish="tool_call", output_tokens=4000)
    with serve_run(environment | KEYS, "2") as sidecar:
        for turn in range(100):
            if (response := post_turn(session, sidecar.environment, turn)).is_error:
                break
            assert int(response.headers["x-payonce-output-limit"]) < 128_000
    assert response.json()["error"]["budget"] == "run"
    costs = [record.get("cost_usd") or 0 for record in read_records(data_directory, "attempt")]
    assert 1 < sum(map(Decimal, costs)) <= 2


def test_subscription_recording_sets_claude_codes_default_model(environment, session, tmp_path):
    login = {"CLAUDE_CODE_OAUTH_TOKEN": "sk-ant-oat01-recording"}
    options = CassetteOptions(tmp_path / "agent.jsonl")
    with serve_run(environment | login, cassette=options) as sidecar:
        session.post_claude_code_turn(sidecar.environment, 0).raise_for_status()
    with serve_run(environment, cassette=options._replace(is_replay=True)) as sidecar:
        assert sidecar.environment["ANTHROPIC_DEFAULT_MODEL"] == "claude-opus-5-6"


def test_claude_code_refusal_is_a_billing_error(environment, session):
    """With any other type of error, it repeats the request on older models."""
    with serve_run(environment | KEYS, "0") as sidecar:
        response = session.post_claude_code_turn(sidecar.environment, 0)
    assert (response.status_code, response.json()["error"]["type"]) == (402, "billing_error")


def test_codex_refusal_is_a_400(environment, session):
    """It sends a request six times after a 402."""
    with serve_run(environment | KEYS, "0") as sidecar:
        assert session.post_codex_turn(sidecar.environment, 0).status_code == 400


def test_codex_gets_the_upstreams_status_unchanged(environment, provider, session):
    provider.script(status=429)
    with serve_run(environment | KEYS) as sidecar:
        assert session.post_codex_turn(sidecar.environment, 0).status_code == 429
