"""A directory, a Redis and a PostgreSQL that commit c12de94 wrote open without loss.

That commit wrote `upgrade_data/c12de94`, with its clock at 2031-03-14 and $1 reserved for each
attempt. Alice (team `search`) spent $0.90 twice and had one hit, one attempt reconciled at $0.25,
one pending at $0.007, one released and one refused. Bob (team `ads`) spent $0.10 and had an attempt
in flight when the worker was killed. The admin API set two rules. `report.json` is that commit's
output. SQLite databases are stored as SQL dumps.
"""

import json
import shutil
import sqlite3
import time
from contextlib import ExitStack, closing
from decimal import Decimal

import pytest
from click.testing import CliRunner

from payonce import Identity
from payonce.cli import main
from payonce.runtime.provider import close_all
from tests.asgi.harness import AppHarness, build_one_dollar_request, get_fields
from tests.postgres_server import PostgresServer
from tests.redis_server import RedisServer
from tests.upgrade_data import GOLDEN_DIRECTORY, load_redis_dump, select_expected_keys

pytestmark = pytest.mark.anyio

TEAMS = {"alice": ("team-1", "search"), "bob": ("team-2", "ads")}
EXPECTED_RULES = {("team", "search", None, "month", "3"), ("user", None, "metered", "week", "20")}
# By name: limit, spent and pending. Crash recovery makes Bob's reservation pending.
EXPECTED_BUDGETS = {
    "search": ("3", "2.05", "0.007"),
    "alice-user": ("20", "2.05", "0.007"),
    "bob-user": ("20", "0.1", "1"),
}


def authorize_user(request):
    name = request.headers["authorization"].removeprefix("Bearer sk-")
    team_id, alias = TEAMS[name]
    return Identity(name, user=f"{name}-user", team=team_id, aliases={"team": alias})


class RestoredDeployment:
    def __init__(self, golden_directory, root):
        self.golden_directory = golden_directory
        self.root = root
        self.directory = root / "payonce"
        self.settings = {}
        self.redis = None

    def create_app(self):
        return AppHarness(self.root, authorize=authorize_user, auth=None, **self.settings)

    def run_command(self, *arguments):
        settings = {"dir": str(self.directory), **self.settings}
        environment = {f"PAYONCE_{name.upper()}": value for name, value in settings.items()}
        result = CliRunner().invoke(main, arguments, env=environment, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(
    params=["disk", *(pytest.param(name, marks=pytest.mark.slow) for name in ("redis", "postgres"))]
)
def deployment(request, tmp_path):
    golden_directory = GOLDEN_DIRECTORY / "c12de94" / request.param
    deployment = RestoredDeployment(golden_directory, tmp_path)
    shutil.copytree(golden_directory / "directory", deployment.directory)
    for dump in list(deployment.directory.glob("*.db.sql")):
        with closing(sqlite3.connect(dump.with_suffix(""))) as database, database:
            database.executescript(dump.read_text())
            if dump.stem == "budget.db":
                # Attempts are pruned by the system clock, 35 days after their last change.
                database.execute("UPDATE attempts SET changed = ?", (time.time(),))
        dump.unlink()
    with ExitStack() as stack:
        if request.param != "disk":
            redis = deployment.redis = stack.enter_context(RedisServer(tmp_path / "redis"))
            load_redis_dump(redis.client, golden_directory / "redis.json")
            deployment.settings["redis_url"] = redis.url
            # The local copy of the rules is keyed by the server's address.
            rules_path = deployment.directory / "redis" / "payonce.rules.json"
            rules_path.write_text(rules_path.read_text().replace(" 6379 ", f" {redis.port} "))
        if request.param == "postgres":
            server = request.getfixturevalue("postgres")
            url = server.create_database()
            server.execute_query(url, (golden_directory / "postgres.sql").read_text())
            deployment.settings |= {"ledger": url, "secret": "ab" * 32}
        yield deployment
        close_all()


async def assert_budgets_match(app):
    assert get_fields(await app.wait_for_settled_budget(), "spent", "pending") == ("2.15", "1.007")
    listing = (await app.request_admin("GET", "/api/config/budgets")).json()["data"]
    rules = {
        get_fields(rule, "per", "name", "model", "period", "limit") for rule in listing["rules"]
    }
    assert rules == EXPECTED_RULES
    budgets = {
        row["name"]: get_fields(row, "limit", "spent", "pending") for row in listing["budgets"]
    }
    assert budgets == EXPECTED_BUDGETS


def test_report_matches_the_golden_report(deployment):
    expected = json.loads((deployment.golden_directory / "report.json").read_text())
    del expected["warnings"]
    actual = json.loads(deployment.run_command("report", "--json", "--by", "team,user,tag"))
    assert [row["team"] for row in expected["rows"]] == ["search", "ads"]
    assert select_expected_keys(actual, expected) == expected


@pytest.mark.slow
@pytest.mark.parametrize("deployment", ["postgres"], indirect=True)
def test_postgres_gains_the_spend_view(deployment, postgres):
    total = json.loads(deployment.run_command("report", "--json", "--by", "team"))["total"]
    query = "SELECT sum(cost_usd), sum(pending_usd) FROM payonce_spend"
    assert postgres.execute_query(deployment.settings["ledger"], query) == [
        (Decimal(total["cost_usd"]), Decimal(total["pending_usd"]))
    ]


async def test_totals_names_and_rules_are_listed(deployment):
    await assert_budgets_match(deployment.create_app())


async def test_a_stored_rule_limits_only_its_team(deployment):
    app = deployment.create_app()
    assert (await app.post(build_one_dollar_request(), key="sk-alice")).status_code == 402
    assert (await app.post(build_one_dollar_request(), key="sk-bob")).status_code == 200


async def test_pending_attempts_can_be_released(deployment):
    pending = json.loads(deployment.run_command("reconcile", "--json"))["pending"]
    assert [row["time"][11:19] for row in pending] == ["12:00:05", "12:00:09"]
    deployment.run_command("reconcile", "--release", "--all")
    assert get_fields(await deployment.create_app().get_budget(), "spent", "pending") == (
        "2.15",
        "0",
    )
