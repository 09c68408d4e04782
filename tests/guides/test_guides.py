"""Runs each guide's commands against the mock provider, and checks the documented output."""

import json
import re
from datetime import UTC, datetime

import httpx
import pytest

from payonce import Identity, PayOnceMiddleware, Settings
from payonce.testing import Clock, Provider, serve
from tests.guides.guide import GUIDES, GuideRunner
from tests.postgres_server import PostgresServer
from tests.redis_server import HOST, RedisServer
from tests.support import ROOT, build_auth_headers, build_chat_body, read_records


def test_every_guide_has_a_test():
    expected = {f"test_{page.stem.replace('-', '_')}" for page in GUIDES.glob("*.md")}
    assert expected and expected <= globals().keys()


@pytest.mark.slow
def test_try_it(tmp_path, provider):
    GuideRunner("try-it", tmp_path, provider).run_commands()
    assert provider.count() == 4


@pytest.mark.slow
def test_rag(tmp_path, provider):
    GuideRunner("rag", tmp_path, provider).run_commands()
    embedded = [call.body["input"] for call in provider.calls if "input" in call.body]
    assert embedded == [["Refunds", "Shipping"], ["Warranty"]]


@pytest.mark.slow
def test_evals(tmp_path, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    output = GuideRunner("evals", tmp_path, provider).run_commands()
    assert provider.count() == 6
    samples = [line for line in output.splitlines() if line.startswith(("Sort", "Reverse"))]
    assert samples[0::2] == samples[1::2]
    assert len({text for line in samples for text in line.split("'")[1::2]}) == 6


@pytest.mark.slow
def test_agents(tmp_path, provider, monkeypatch):
    """A script that makes one call replaces the agents."""
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    body = build_chat_body(model="claude-sonnet-4-5", max_tokens=99, system="Be brief. " * 2000)
    (tmp_path / "body.json").write_text(json.dumps(body))
    (tmp_path / "agent.sh").write_text('curl -sf "$ANTHROPIC_BASE_URL/v1/messages" -d @body.json')
    commands = dict.fromkeys(('claude -p "fix the tests"', "python agent.py"), "sh agent.sh")
    output = GuideRunner("agents", tmp_path, provider).run_commands(commands)
    assert [b"cache_control" in call.raw for call in provider.calls] == [False, False, True]
    first, recorded, replayed, _ = re.findall(r"Answer \d+", output)
    assert first != recorded == replayed
    assert len(set(re.findall(r"run-[0-9a-f]{12}", output))) == 2


@pytest.mark.slow
def test_team_budgets(tmp_path, provider):
    """The mock provider replaces the gateway."""
    guide = GuideRunner("team-budgets", tmp_path, provider)
    guide.run_commands({f"http://{HOST}:{guide.ports['8080']}": provider.url})
    keys = [call.headers["authorization"] for call in provider.calls]
    assert keys == ["Bearer key-1", "Bearer key-2"]


def generate_daily_usage(directory, day):
    """A timeout, two paid calls and a hit for one team, and a model with no price for another."""
    provider = Provider()
    provider.script("gpt-4o", times=1, status=504)
    provider.script(input_tokens=1_000_000, output_tokens=100_000)
    clock = Clock()
    clock.set(day)

    def authorize_caller(connection):
        team = connection.headers["authorization"].removeprefix("Bearer ")
        return Identity(team, team=team)

    settings = Settings(dir=directory, cache_enabled=True)
    app = PayOnceMiddleware(provider, authorize=authorize_caller, settings=settings, clock=clock)
    with serve(app) as url, httpx.Client(base_url=f"{url}/v1") as client:
        for text in ("Lost", "One", "Two", "Two"):
            body = build_chat_body(text, model="gpt-4o")
            client.post("/chat/completions", json=body, headers=build_auth_headers("search"))
        client.post(
            "/chat/completions",
            json=build_chat_body(model="house-model"),
            headers=build_auth_headers("ads"),
        )


@pytest.mark.slow
def test_month_end(tmp_path, provider):
    first_day = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0)
    generate_daily_usage(tmp_path / ".payonce", first_day)
    GuideRunner("month-end", tmp_path, provider).run_commands({"2027-01": f"{first_day:%Y-%m}"})
    closed = read_records(tmp_path / ".payonce", "reconciliation")
    assert [record["settlement_state"] for record in closed] == ["settled", "released"]
    assert "$7.00" in (tmp_path / "search.html").read_text()


@pytest.mark.slow
def test_kubernetes(tmp_path, provider):
    """Redis, PostgreSQL and the LiteLLM proxy are real, and `kubectl.py` mocks the cluster.

    Not checked: building the image, the cluster's own schema, the probe and the read-only root.
    """
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    with RedisServer(tmp_path / "redis") as redis, PostgresServer() as postgres:
        servers = {
            "redis://redis:6379": redis.url,
            "postgresql://payonce:PASSWORD@postgres/payonce": postgres.url,
        }
        output = GuideRunner("kubernetes", tmp_path, provider).run_commands(servers)
        rows = postgres.execute_query(postgres.url, "SELECT settlement_state FROM payonce_attempt")
    assert (provider.count(), rows) == (1, [("settled",)])
    assert "$5.00" in output


@pytest.mark.slow
def test_model_server(tmp_path, provider):
    """The mock provider replaces `llama-server`, so only its port option is checked."""
    GuideRunner("model-server", tmp_path, provider).run_commands()
    attempts = read_records(tmp_path / "payonce-data", "attempt")
    assert [attempt["cost_usd"] for attempt in attempts] == ["0.000006"] * 2
