"""Reports on what the middleware itself wrote, checked against the same traffic with no cache."""

import json
import random
from decimal import Decimal

import pytest
from click.testing import CliRunner
from starlette.requests import Request

from payonce import Identity
from payonce.cli import main
from payonce.runtime.provider import close_all
from tests.asgi.harness import CHAT, AppHarness, write_policy
from tests.postgres_server import PostgresServer
from tests.reports.support import run_csv_report, run_json_report
from tests.support import build_auth_headers, build_chat_body

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

SECRET = "ab" * 32
TEAMS = ["search", "=1+1", "it's \"<b>[red]é", "a,b"]
PRICE = {"input_cost_per_token": "0.001", "output_cost_per_token": "0.002"}
POLICY = {"prices": {"talk": PRICE, "embed": PRICE}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def authorize(connection):
    number = int(connection.headers["authorization"].removeprefix("Bearer "))
    return Identity(f"app-{number}", team=TEAMS[number], tags=["prod", TEAMS[number]])


def create_per_input_billing_app(provider):
    async def app(scope, receive, send):
        if scope["path"] != "/v1/embeddings":
            return await provider(scope, receive, send)
        request = Request(scope, receive)
        provider.script(times=1, input_tokens=10 * len((await request.json())["input"]))

        async def replay_body():
            return {"type": "http.request", "body": await request.body()}

        return await provider(scope, replay_body, send)

    return app


async def send_traffic(directory, *, has_incomplete_attempts=False, **settings):
    """Questions and batches of inputs that often repeat. Every input costs the same."""
    directory.mkdir()
    settings |= {"authorize": authorize, "auth": None, "secret": SECRET}
    harness = AppHarness(directory, create_per_input_billing_app, policy=POLICY, **settings)
    rng = random.Random(1)
    for number in range(120):
        harness.clock.advance(1)
        path = CHAT
        body = build_chat_body(f"Question {rng.randrange(5)}", model="talk", max_tokens=50)
        if number % 2:
            path = "/v1/embeddings"
            inputs = [f"text {item}" for item in rng.sample(range(10, 22), rng.randrange(1, 5))]
            body = {"model": "embed", "input": inputs}
        await harness.post(body, path, key=str(rng.randrange(len(TEAMS))))
    if has_incomplete_attempts:
        for _ in range(2):
            await harness.post(build_chat_body(model="homemade"), key="0")
        harness.provider.script(times=1, usage=False)
        for _ in range(2):
            harness.clock.advance(1)
            await harness.post(build_chat_body("No usage", model="talk", max_tokens=50), key="1")
        harness.provider.script(times=1, cut_after=1)
        await harness.post(
            build_chat_body("Cut", model="talk", max_tokens=50, stream=True), key="2"
        )
        harness.provider.script(times=1, polls=1)
        job = {"model": "talk", "input": "Hi", "background": True, "max_output_tokens": 50}
        started = (await harness.post(job, "/v1/responses", key="3")).json()
        for _ in range(3):
            await harness.client.get(
                f"/v1/responses/{started['id']}", headers=build_auth_headers("3")
            )
    close_all()
    return harness


def build_environment(harness):
    return {
        "PAYONCE_DIR": str(harness.directory),
        "PAYONCE_LEDGER": harness.settings.ledger,
        "PAYONCE_POLICY_FILE": str(harness.settings.policy_file),
        "PAYONCE_SECRET": SECRET,
    }


def run_command(harness, *arguments):
    result = CliRunner().invoke(
        main, arguments, env=build_environment(harness), catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


def sum_by_team_and_model(harness, *columns):
    rows = run_csv_report("--by", "team,model", env=build_environment(harness))
    return {(r["team"], r["model"]): sum(Decimal(r[name]) for name in columns) for r in rows}


def get_advised_saving(harness):
    return Decimal(json.loads(run_command(harness, "advise", "--json"))["advice"][0]["saving_usd"])


async def test_cost_plus_saving_equals_the_uncached_cost(tmp_path):
    uncached = await send_traffic(tmp_path / "off", cache_enabled=False)
    cached = await send_traffic(tmp_path / "on")
    assert "partial" in cached.read_column("delivery", "outcome")
    expected = sum_by_team_and_model(uncached, "cost_usd")
    assert sum_by_team_and_model(cached, "cost_usd", "saved_usd") == expected
    assert {team for team, _ in expected} == {"search", "'=1+1", *TEAMS[2:]}


async def test_predicted_savings_equal_the_actual_saving(tmp_path):
    uncached = await send_traffic(tmp_path / "off", cache_enabled=False)
    observed = await send_traffic(tmp_path / "observe", mode="observe")
    cached = await send_traffic(tmp_path / "on")
    saved = sum(sum_by_team_and_model(cached, "saved_usd").values())

    assert sum_by_team_and_model(observed, "cost_usd") == sum_by_team_and_model(
        uncached, "cost_usd"
    )
    assert not any(sum_by_team_and_model(observed, "saved_usd", "hits").values())
    report = run_json_report(env=build_environment(observed))
    assert Decimal(report["saving"]["net_usd"]) == 0
    assert Decimal(report["observed"]["would_save_usd"]) == saved
    assert get_advised_saving(observed) == saved
    assert get_advised_saving(uncached) == saved
    assert get_advised_saving(cached) == 0


@pytest.mark.parametrize("mode", ["enforce", "observe"])
async def test_files_and_postgresql_agree_before_and_after_reconciling(tmp_path, mode):
    def collect_outputs(harness):
        env = build_environment(harness)
        full_report = run_json_report(env=env) | {"reading": None}
        groups = ["team,model", "tag,day", "provider,tenant"]
        rows = [run_csv_report("--by", by, env=env) for by in groups]
        selected = [run_csv_report("--tag", team, "--model", "embed", env=env) for team in TEAMS]
        return full_report, rows, selected, run_command(harness, "advise")

    def reconcile(harness):
        write_policy(harness.directory.parent, {"prices": POLICY["prices"] | {"homemade": PRICE}})
        assert "Priced" in run_command(harness, "reconcile", "--reprice")
        assert "Released" in run_command(harness, "reconcile", "--release", "--all")
        close_all()

    with PostgresServer() as postgres:
        in_files = await send_traffic(tmp_path / "a", has_incomplete_attempts=True, mode=mode)
        shared = await send_traffic(
            tmp_path / "b", has_incomplete_attempts=True, mode=mode, ledger=postgres.url
        )
        before = collect_outputs(in_files)
        assert before[0]["total"]["pending_attempts"] == 2
        assert collect_outputs(shared) == before
        reconcile(in_files)
        reconcile(shared)
        after = collect_outputs(in_files)
        assert collect_outputs(shared) == after
    assert after[0]["total"]["pending_attempts"] == after[0]["total"]["unpriced_attempts"] == 0
