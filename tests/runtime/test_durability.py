"""Rules, names and attempt records survive the loss of Redis's data, PostgreSQL or a machine."""

import asyncio
import json
import shutil
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from payonce import Identity
from payonce.cli import main
from payonce.config.settings import Settings
from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.reader import LedgerReader
from payonce.runtime.provider import close_all
from payonce.tenants.names import StoredName
from payonce.tenants.postgres_store import PostgresNameStore
from payonce.utils.concurrency import run_sync
from tests.asgi.harness import AppHarness, build_one_dollar_request
from tests.backends.support import open_ready_store
from tests.postgres_server import PostgresServer
from tests.redis_server import RedisServer
from tests.redis_server import wait_until as wait_until

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

OUTBOX_KEY = "payonce:{budget}:outbox"
BLOCK_ADS = {"per": "team", "name": "ads", "limit": 0}


def authorize_team(request):
    alias = request.headers["authorization"].removeprefix("Bearer ")
    return Identity(f"{alias}-key", team=f"{alias}-id", aliases={"team": alias})


class MultiMachineDeployment:
    """Machines in this process, each with its own `PAYONCE_DIR`."""

    def __init__(self, root, redis, ledger):
        self.root = root
        self.settings = {"redis_url": redis.url, "ledger": ledger, "secret": "ab" * 32}

    def create_machine(self, name, **overrides):
        (self.root / name).mkdir(exist_ok=True)
        settings = self.settings | {"cache_enabled": False} | overrides
        machine = AppHarness(self.root / name, authorize=authorize_team, auth=None, **settings)
        # Commands use the system clock.
        machine.clock.set(datetime.now(UTC))
        return machine

    def run_command(self, machine_name, *arguments, exit_code=0):
        settings = self.settings | {"dir": self.root / machine_name / "payonce"}
        environment = {f"PAYONCE_{name.upper()}": str(value) for name, value in settings.items()}
        result = CliRunner().invoke(
            main, list(map(str, arguments)), env=environment, catch_exceptions=False
        )
        assert result.exit_code == exit_code, result.output
        return result.output

    def read_report_teams(self, machine_name):
        report = self.run_command(machine_name, "report", "--json", "--by", "team")
        return {row["team"] for row in json.loads(report)["rows"]}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        yield server
        close_all()


@pytest.fixture
def machines(tmp_path, redis):
    return MultiMachineDeployment(tmp_path, redis, "files")


@pytest.fixture
def pods(tmp_path, redis, postgres):
    return MultiMachineDeployment(tmp_path, redis, postgres.create_database())


async def post_as_team(machine, alias):
    return (await machine.post(build_one_dollar_request(), key=alias)).status_code


async def wait_for_status(machine, alias, expected):
    async with asyncio.timeout(30):
        while await post_as_team(machine, alias) != expected:
            await asyncio.sleep(0.05)


async def block_ads_team(machine):
    """Serve both teams, set a limit of $0 for `ads` through the admin API, and stop all workers."""
    assert [await post_as_team(machine, alias) for alias in ("ads", "search")] == [200, 200]
    assert (
        await machine.request_admin("PUT", "/api/config/budget", json=BLOCK_ADS)
    ).status_code == 200
    close_all()


async def assert_only_ads_is_refused(machine, expected_status=402):
    statuses = [await post_as_team(machine, alias) for alias in ("ads", "search")]
    assert statuses == [expected_status, 200]


@pytest.mark.parametrize("has_new_url", [False, True])
async def test_a_rebuild_restores_rules_and_names_from_postgresql(
    pods, redis, tmp_path, has_new_url
):
    await block_ads_team(pods.create_machine("old"))
    redis.restart()
    with RedisServer(tmp_path / "replacement") as replacement:
        if has_new_url:
            pods.settings["redis_url"] = replacement.url
        assert not pods.read_report_teams("new") & {"ads", "search"}
        assert "rules in force: 1." in pods.run_command("new", "reconcile", "--rebuild")
        assert pods.read_report_teams("new") == {"ads", "search"}
        await assert_only_ads_is_refused(pods.create_machine("another"))
        close_all()


async def test_a_rebuild_restores_rules_and_names_from_another_directory(machines, redis):
    old = machines.create_machine("old")
    await block_ads_team(old)
    redis.restart()
    arguments = ["reconcile", "--rebuild", "--ledger", old.directory / "ledger"]
    machines.run_command("new", *arguments, "--dry-run")
    assert not redis.client.exists("payonce:{budget}:rules", "payonce:{budget}:names")
    machines.run_command("new", *arguments)
    assert machines.read_report_teams("old") == {"ads", "search"}
    await assert_only_ads_is_refused(machines.create_machine("another"))


async def test_a_rebuild_keeps_a_deleted_rule_deleted(machines, redis):
    outdated = machines.create_machine("outdated")
    await block_ads_team(outdated)
    current = machines.create_machine("current")
    await current.request_admin("DELETE", "/api/config/budget", json={"per": "team", "name": "ads"})
    close_all()
    redis.restart()
    output = machines.run_command(
        "current", "reconcile", "--rebuild", "--ledger", outdated.directory
    )
    assert "rules in force: 0." in output
    assert await post_as_team(machines.create_machine("outdated"), "ads") == 200


async def test_an_empty_backup_gets_the_names_that_redis_already_has(machines, pods):
    await block_ads_team(machines.create_machine("old"))
    await pods.create_machine("new").get_budget()
    close_all()
    names = run_sync(PostgresNameStore(LedgerDatabase(pods.settings["ledger"])).get_all())
    assert StoredName("team", "ads-id", "ads") in names.values()


def test_the_postgresql_backup_keeps_the_newest_names_of_each_level(postgres, monkeypatch):
    monkeypatch.setattr("payonce.tenants.postgres_store.MAX_NAMES_PER_LEVEL", 2)
    database = LedgerDatabase(postgres.create_database())
    run_sync(PostgresNameStore(database).add({"team": StoredName("team", "search")}))
    for tag in "abac":
        run_sync(PostgresNameStore(database).add({tag: StoredName("tag", tag)}))
    assert run_sync(PostgresNameStore(database).get_all()).keys() == {"team", "a", "c"}


async def test_a_new_pod_restores_the_rules_to_an_empty_redis(pods, redis):
    await block_ads_team(pods.create_machine("old"))
    redis.restart()
    await assert_only_ads_is_refused(pods.create_machine("new"), 503)
    assert redis.client.exists("payonce:{budget}:rules")


async def test_a_rule_change_cannot_overwrite_an_unread_backup(pods, redis, postgres):
    await block_ads_team(pods.create_machine("old"))
    redis.restart()
    with postgres.stop_temporarily():
        pod = pods.create_machine("new")
        response = await pod.request_admin(
            "PUT", "/api/config/budget", json={"per": "user", "limit": 9}
        )
        assert response.status_code == 503
    await wait_for_status(pod, "ads", 503)


async def test_pods_without_a_budget_serve_while_redis_is_down(pods, redis):
    redis.stop()
    for name in ("first", "second"):
        assert await post_as_team(pods.create_machine(name), "ads") == 200
        close_all()


async def test_a_new_pod_refuses_only_covered_calls_while_redis_is_down(pods, redis):
    await block_ads_team(pods.create_machine("old"))
    redis.stop()
    await assert_only_ads_is_refused(pods.create_machine("new"), 503)


async def test_a_restarted_machine_refuses_only_covered_calls_while_redis_is_down(machines, redis):
    await block_ads_team(machines.create_machine("a", secret=None))
    redis.stop()
    await assert_only_ads_is_refused(machines.create_machine("a", secret=None), 503)


async def test_a_new_pod_without_the_secret_refuses_every_call_while_redis_is_down(pods, redis):
    await block_ads_team(pods.create_machine("old"))
    redis.stop()
    pod = pods.create_machine("new", secret=None)
    assert [await post_as_team(pod, alias) for alias in ("ads", "search")] == [503, 503]


async def test_a_used_ledger_without_a_backup_leaves_the_rules_unknown(pods, redis, postgres):
    await block_ads_team(pods.create_machine("old"))
    postgres.execute_query(pods.settings["ledger"], "DROP TABLE payonce_rule")
    redis.stop()
    assert await post_as_team(pods.create_machine("new"), "ads") == 503


async def test_a_new_pod_reads_the_backup_once_postgresql_is_up(pods, redis, postgres):
    await block_ads_team(pods.create_machine("old"))
    redis.stop()
    with postgres.stop_temporarily():
        pod = pods.create_machine("new")
        assert await post_as_team(pod, "search") == 503
    await wait_for_status(pod, "search", 200)
    assert await post_as_team(pod, "ads") == 503


async def test_a_rebuild_stops_without_the_ledger_of_a_restarted_machine(machines, redis):
    for name in "ab":
        assert await post_as_team(machines.create_machine(name), "ads") == 200
    close_all()
    redis.restart()
    idle = machines.create_machine("b")
    await idle.request_admin("GET", "/api/config/budgets")
    assert "running machine" in machines.run_command("a", "reconcile", "--rebuild", exit_code=1)
    assert "$0.005 spent" in machines.run_command("a", "reconcile", "--rebuild", "--force")


async def test_a_rebuild_needs_a_ledger_copy_from_after_the_loss(machines, redis, tmp_path):
    machine = machines.create_machine("b")
    await post_as_team(machine, "search")
    shutil.copytree(machine.directory / "ledger", tmp_path / "before")
    await post_as_team(machine, "search")
    redis.client.flushall()
    arguments = ["reconcile", "--rebuild", "--ledger"]
    assert "outdated" in machines.run_command("a", *arguments, tmp_path / "before", exit_code=1)
    shutil.copytree(machine.directory / "ledger", tmp_path / "after")
    # No budget covers this call, so it is served while the totals are lost.
    assert await post_as_team(machine, "search") == 200
    assert "$0.01 spent" in machines.run_command("a", *arguments, tmp_path / "after")


async def test_a_rebuild_includes_the_records_that_wait_in_redis(pods, redis, postgres):
    pod = pods.create_machine("old")
    await pod.get_budget()
    with postgres.stop_temporarily():
        assert await post_as_team(pod, "ads") == 200
        close_all()
    assert "$0.005 spent" in pods.run_command("new", "reconcile", "--rebuild")


async def test_records_wait_in_redis_while_postgresql_does_not_respond(pods, redis):
    pod = pods.create_machine("a")
    await pod.get_budget()
    with LedgerDatabase(pods.settings["ledger"]).connect() as connection, connection.transaction():
        connection.execute("LOCK TABLE payonce_attempt")
        assert await post_as_team(pod, "ads") == 200
        wait_until(lambda: redis.client.scard(OUTBOX_KEY) == 1)
    wait_until(lambda: not redis.client.exists(OUTBOX_KEY))
    assert len(list(LedgerReader([LedgerDatabase(pods.settings["ledger"])]).iter_attempts())) == 1


async def test_a_full_redis_outbox_leaves_records_on_disk(
    pods, redis, postgres, monkeypatch, caplog
):
    monkeypatch.setattr("payonce.ledger.redis_outbox.MAX_OUTBOX_BYTES", 8000)
    pod = pods.create_machine("a")
    with postgres.stop_temporarily():
        assert [await post_as_team(pod, "ads") for _ in range(10)] == [200] * 10
        wait_until(lambda: "ledger_buffer_full" in caplog.text)
        assert 0 < sum(map(len, redis.client.smembers(OUTBOX_KEY))) <= 8000
    reader = LedgerReader([LedgerDatabase(pods.settings["ledger"])])
    wait_until(
        lambda: len(list(reader.iter_attempts())) == 10 and not redis.client.exists(OUTBOX_KEY)
    )


def test_the_redis_outbox_takes_at_most_a_tenth_of_maxmemory(redis, tmp_path):
    redis.client.config_set("maxmemory", 10_000_000)
    lines = [bytes([index]) * 100_000 for index in range(12)]
    with open_ready_store(Settings(dir=tmp_path, redis_url=redis.url)) as store:
        for _ in range(2):
            assert run_sync(store.outbox.push_lines(lines)) == 2
        assert len(run_sync(store.outbox.read_lines(acknowledged=lines[:2]))) == 8
        assert run_sync(store.outbox.push_lines(lines[10:])) == 0
