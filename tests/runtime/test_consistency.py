"""Stateless workers detect lost budgets and differing secrets through PostgreSQL."""

import json
import shutil
from itertools import count

import pytest
from click.testing import CliRunner

from payonce.cli import main
from payonce.runtime.provider import close_all
from tests.asgi.harness import AppHarness, build_one_dollar_request
from tests.postgres_server import PostgresServer
from tests.redis_server import RedisServer, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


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


@pytest.fixture
def create_pod(postgres, tmp_path):
    url = postgres.create_database()
    numbers = count()

    def create_pod(**settings):
        directory = tmp_path / f"pod-{next(numbers)}"
        directory.mkdir()
        return AppHarness(directory, **{"ledger": url, "cache_enabled": False, **settings})

    yield create_pod
    close_all()


def build_settings(redis, **settings):
    return {"redis_url": redis.url, "secret": "ab" * 32, "budget_total": 5, **settings}


async def post_and_stop(harness):
    status = (await harness.post(build_one_dollar_request())).status_code
    close_all()
    return status


def run_command(harness, *arguments, **variables):
    env = {
        "PAYONCE_LEDGER": harness.settings.ledger,
        "PAYONCE_DIR": str(harness.directory),
        **variables,
    }
    return CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)


async def test_a_redis_data_loss_between_pods_refuses_calls_until_a_rebuild(create_pod, redis):
    assert await post_and_stop(create_pod(**build_settings(redis))) == 200
    assert await post_and_stop(create_pod(**build_settings(redis))) == 200
    redis.restart()
    harness = create_pod(**build_settings(redis))
    assert await post_and_stop(harness) == 503
    assert harness.provider.count() == 0

    shutil.rmtree(harness.directory)
    variables = {"PAYONCE_REDIS_URL": redis.url, "PAYONCE_SECRET": "ab" * 32}
    assert run_command(harness, "reconcile", "--rebuild", **variables).exit_code == 0
    assert await post_and_stop(create_pod(**build_settings(redis))) == 200


async def test_a_data_loss_is_detected_once_postgresql_recovers(
    create_pod, redis, postgres, caplog
):
    assert await post_and_stop(create_pod(**build_settings(redis))) == 200
    redis.restart()
    postgres.stop()
    harness = create_pod(**build_settings(redis))
    try:
        assert (await harness.post(build_one_dollar_request())).status_code == 200
    finally:
        postgres.start()
    wait_until(lambda: "budget_lost" in caplog.text)
    assert await post_and_stop(harness) == 503


async def test_services_with_separate_budgets_can_share_a_ledger(create_pod, redis, tmp_path):
    with RedisServer(tmp_path / "other") as other:
        for settings in [
            build_settings(redis),
            build_settings(redis, redis_prefix="second"),
            build_settings(other),
            build_settings(redis),
        ]:
            assert await post_and_stop(create_pod(**settings)) == 200


async def test_a_tenant_report_requires_every_secret_in_the_ledger(create_pod, caplog):
    first, second = create_pod(), create_pod()
    await post_and_stop(first)
    assert "secret_differs" not in caplog.text
    await post_and_stop(second)
    assert "secret_differs" in caplog.text

    assert "2 secrets" in run_command(first, "report", "--by", "tenant").stderr
    assert "secrets" not in run_command(first, "report", "--by", "model").stderr
    tenant_arguments = ["report", "--tenant", "sk-alice", "--json"]
    refused = run_command(first, *tenant_arguments)
    assert refused.exit_code == 1
    assert "--secret-dir" in refused.stderr
    full_report = run_command(first, *tenant_arguments, "--secret-dir", str(second.directory))
    assert json.loads(full_report.stdout)["total"]["settled_cost_usd"] == "0.01"
    assert run_command(first, *tenant_arguments, "--since", "2031-03-15").exit_code == 0


async def test_machines_with_one_secret_get_no_warning(create_pod, caplog):
    harnesses = [create_pod(secret="ab" * 32), create_pod(secret="ab" * 32)]
    for harness in harnesses:
        await post_and_stop(harness)
    report = run_command(
        harnesses[0], "report", "--tenant", "sk-alice", "--json", PAYONCE_SECRET="ab" * 32
    )
    assert json.loads(report.stdout)["total"]["requests"] == 2
    assert "secret" not in caplog.text + report.stderr
