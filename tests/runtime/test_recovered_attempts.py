"""An attempt that crash recovery made pending gets its real outcome from its owner."""

import asyncio
import time
from contextlib import closing

import msgspec
import pytest
from starlette.responses import Response

from payonce.budget.recovery import CrashRecovery
from payonce.budget.store import BudgetTotals, Reservation
from payonce.config.settings import Settings
from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.reader import LedgerReader
from payonce.ledger.records import WORKER_DIED, AttemptRecord
from payonce.ledger.writer import FileLedger
from payonce.runtime.provider import close_all
from payonce.utils.concurrency import run_sync
from payonce.utils.money import NANO
from tests.asgi.harness import AppHarness, build_one_dollar_request
from tests.backends.support import DAY, get_totals, open_ready_store, reserve_budget
from tests.postgres_server import PostgresServer
from tests.redis_server import RedisServer
from tests.redis_server import wait_until as wait_until
from tests.runtime.test_durability import MultiMachineDeployment

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def redis(tmp_path, monkeypatch):
    monkeypatch.setattr("payonce.budget.recovery._RECONNECT_GRACE_PERIOD", 0)
    monkeypatch.setattr("payonce.budget.recovery._LEDGER_SEARCH_INTERVAL", 1)
    monkeypatch.setattr("payonce.runtime.runtime.RECOVERY_INTERVAL", 0)
    with RedisServer(tmp_path / "redis") as server:
        yield server
        close_all()


async def test_a_record_that_reaches_postgresql_late_replaces_the_estimate(tmp_path, redis):
    record = AttemptRecord(time=DAY, attempt_id="attempt", request_id="r", estimated_cost_usd="1")
    reservation = Reservation(
        "attempt", DAY, (), NANO, "killed", time.time(), msgspec.json.encode(record)
    )
    settings = Settings(dir=tmp_path / "killed", redis_url=redis.url)
    with PostgresServer() as postgres, open_ready_store(settings) as store:
        database_url = postgres.create_database()
        await (
            MultiMachineDeployment(tmp_path, redis, database_url)
            .create_machine("survivor")
            .get_budget()
        )
        with postgres.stop_temporarily():
            reserve_budget(store, reservation)
            run_sync(store.budget.send_heartbeat("killed"))
            store.budget.close()
            wait_until(lambda: get_totals(store) == BudgetTotals(pending=NANO))
        database = LedgerDatabase(database_url)
        wait_until(lambda: [each.error_class for each in database] == [WORKER_DIED])
        database.insert([msgspec.structs.replace(record, settlement_state="settled", cost_usd="2")])
        wait_until(lambda: get_totals(store) == BudgetTotals(spent=2 * NANO))
        close_all()


async def test_a_paused_workers_withdrawal_releases_the_recovered_attempt(tmp_path, redis):
    settings = Settings(dir=tmp_path / "survivor", redis_url=redis.url)

    def recover_reservations():
        with closing(FileLedger(settings.dir, "survivor", time.time, print)) as ledger:
            reservations = run_sync(store.budget.list_reservations())
            CrashRecovery(settings.dir, "survivor")._settle_orphans(
                reservations, store.budget, ledger
            )

    async def reject_after_recovery(scope, receive, send):
        await asyncio.to_thread(recover_reservations)
        await Response(status_code=401)(scope, receive, send)

    options = {"auth": None, "cache_enabled": False, "budget_total": 10, "redis_url": redis.url}
    with open_ready_store(settings) as store:
        harness = AppHarness(tmp_path, lambda provider: reject_after_recovery, **options)
        assert (await harness.post(build_one_dollar_request())).status_code == 401
        assert (await harness.wait_for_settled_budget())["pending"] == "0"
    (attempt,) = LedgerReader([harness.directory, settings.dir]).iter_attempts()
    assert attempt.settlement_state == "released"
    # Most withdrawals write no attempt record, so a reconciliation must close the recovered one.
    assert harness.read_column("reconciliation", "attempt_id") == [attempt.attempt_id]
