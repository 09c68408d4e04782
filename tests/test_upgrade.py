"""Data that version 0.1.0 stored opens without loss.

That version wrote the files in `upgrade_data`, on 2031-03-14 by its clock, at $1 an attempt. Alice
spent $0.90 twice, then had an attempt left pending and one released. Bob spent $0.10, and had an
attempt in flight when the worker was killed.
"""

import shutil
import sqlite3
import time
from contextlib import closing

import msgspec
import pytest

from payonce.budget.records import build_settlement_update, iter_pending_attempts
from payonce.budget.sqlite.schema import migrate_schema
from payonce.ledger.digests import KeyedDigests, load_secret
from payonce.utils.concurrency import run_sync
from tests.asgi.harness import METERED, AppHarness, build_one_dollar_request, get_fields
from tests.backends.support import open_ready_store
from tests.redis_server import RedisServer, wait_until
from tests.upgrade_data import GOLDEN_DIRECTORY, load_redis_dump

GOLDEN_DATA_DIRECTORY = GOLDEN_DIRECTORY / "0.1.0"
AMOUNT_FIELDS = ("spent", "held", "pending")


@pytest.fixture(autouse=True)
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["disk", pytest.param("redis", marks=pytest.mark.slow)])
def redis_url(request, tmp_path):
    """Restore the golden data into `tmp_path`, and into Redis for the `redis` parameter."""
    shutil.copytree(GOLDEN_DATA_DIRECTORY / request.param, tmp_path / "payonce")
    if request.param == "disk":
        with closing(sqlite3.connect(tmp_path / "payonce" / "budget.db")) as db, db:
            db.executescript((GOLDEN_DATA_DIRECTORY / "budget.sql").read_text())
            # Attempts are pruned by the system clock, 35 days after their last change.
            db.execute("UPDATE attempts SET changed = ?", (time.time(),))
        yield None
        return
    with RedisServer(tmp_path / "redis") as server:
        load_redis_dump(server.client, GOLDEN_DATA_DIRECTORY / "redis.json")
        yield server.url


async def test_migrated_spent_and_pending_amounts_count_against_budgets(tmp_path, redis_url):
    policy = METERED | {"budgets": [{"per": "tenant", "limit": "3.5", "period": "week"}]}
    harness = AppHarness(tmp_path, redis_url=redis_url, policy=policy)
    assert get_fields(await harness.get_budget(tenant="sk-alice"), *AMOUNT_FIELDS) == (
        "1.8",
        "0",
        "1",
    )
    assert get_fields(await harness.get_budget(tenant="sk-bob"), *AMOUNT_FIELDS) == (
        "0.1",
        "0",
        "1",
    )
    assert (await harness.post(build_one_dollar_request(), key="sk-alice")).status_code == 402
    assert (await harness.post(build_one_dollar_request(), key="sk-bob")).status_code == 200
    assert get_fields(await harness.get_budget(), *AMOUNT_FIELDS) == ("1.905", "0", "2")


@pytest.mark.parametrize("redis_url", ["disk"], indirect=True)
async def test_migration_prunes_old_attempts_but_no_reservation_or_total(tmp_path, redis_url):
    with closing(sqlite3.connect(tmp_path / "payonce" / "budget.db", isolation_level=None)) as db:
        db.execute("UPDATE attempts SET changed = changed - 36 * 86400")
        migrate_schema(db, existed_before=True)
        assert db.execute("SELECT state FROM attempts").fetchall() == [("held",)]
    assert get_fields(await AppHarness(tmp_path).get_budget(), *AMOUNT_FIELDS) == ("1.9", "0", "2")


async def test_the_secret_and_the_ledger_files_are_unchanged(tmp_path, redis_url):
    harness = AppHarness(tmp_path, redis_url=redis_url)
    before = harness.read_records()
    stored = {path: path.read_bytes() for path in harness.directory.glob("ledger/*")}
    secret = load_secret(harness.directory)
    await harness.post(build_one_dollar_request())
    assert load_secret(harness.directory) == secret
    assert {path: path.read_bytes() for path in stored} == stored
    added = [record for record in harness.read_records("attempt") if record not in before]
    alice_digest = KeyedDigests(secret).get_tenant_digests("sk-alice")[1]
    assert before[0]["tenant"] == alice_digest
    assert {(record["tenant"] == alice_digest, record["error_class"]) for record in added} == {
        (True, None),
        (False, "worker_died"),
    }


async def test_old_pending_attempts_are_listed_and_released_from_the_store(tmp_path, redis_url):
    harness = AppHarness(tmp_path, redis_url=redis_url)
    await harness.get_budget()
    pending = [r for r in harness.read_records("attempt") if r["settlement_state"] == "pending"]
    with open_ready_store(harness.settings) as store:
        listed = wait_until(lambda: list(iter_pending_attempts(store.budget)))
        assert {(r.attempt_id, r.tenant, r.time[:10], r.estimated_cost_usd) for r in listed} == {
            (r["attempt_id"], r["tenant"], "2031-03-14", "1") for r in pending
        }
        for record in listed:
            released = msgspec.structs.replace(record, settlement_state="released")
            assert run_sync(
                store.budget.settle(build_settlement_update(released), only_from=("pending",))
            )
    assert get_fields(await harness.get_budget(), *AMOUNT_FIELDS) == ("1.9", "0", "0")


@pytest.mark.parametrize("redis_url", ["disk"], indirect=True)
async def test_a_worker_of_the_earlier_release_can_share_the_database(tmp_path, redis_url):
    """The earlier release runs these two statements at start-up and to record $1."""
    harness = AppHarness(tmp_path, budget_total=100)
    await harness.post(build_one_dollar_request())
    with closing(sqlite3.connect(harness.directory / "budget.db", isolation_level=None)) as db:
        assert db.execute("PRAGMA user_version").fetchall() == [(1,)]
        db.execute(
            "INSERT INTO totals VALUES ('*', '2031-03-14', 1000000000, 0, 0) "
            "ON CONFLICT DO UPDATE SET spent = spent + excluded.spent"
        )
    assert get_fields(await harness.get_budget(), *AMOUNT_FIELDS) == ("2.905", "0", "2")
