import os
import time

import pytest

from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.records import ReconciliationRecord
from tests.cli.doctor.support import (
    OTHER_SECRET,
    SECRET,
    build_attempt,
    get_only_finding,
    list_findings,
    run_service,
    set_settings,
)
from tests.postgres_server import PASSWORD, PostgresServer
from tests.redis_server import RedisServer

pytestmark = pytest.mark.slow


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path / "redis", password="hunter2") as server:
        set_settings(redis_url=server.url)
        yield server


@pytest.fixture(scope="module")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def database(postgres):
    url = postgres.create_database()
    set_settings(ledger=url)
    return url


def dump_persistent_keys(redis):
    client = redis.client
    return {key: client.dump(key) for key in client.scan_iter() if client.pttl(key) == -1}


def test_redis_keys_are_not_modified(redis):
    assert list_findings("problem") == []
    assert dump_persistent_keys(redis) == {}
    run_service()
    before = dump_persistent_keys(redis)
    assert list_findings("problem") == []
    assert dump_persistent_keys(redis) == before != {}


def test_lost_redis_totals_are_reported_without_writes(redis):
    run_service()
    redis.client.flushall()
    assert "payonce reconcile --rebuild" in get_only_finding("problem")
    assert dump_persistent_keys(redis) == {}


def test_another_secret_in_redis_is_a_problem(redis, tmp_path):
    set_settings(secret=SECRET)
    run_service()
    set_settings(dir=tmp_path / "another-machine")
    assert list_findings("problem") == []
    set_settings(secret=OTHER_SECRET)
    assert "the secret stored in Redis" in get_only_finding("problem")


def test_redis_that_cannot_be_used_is_a_problem(redis):
    set_settings(redis_url=redis.url.replace("hunter2", "hunter3"))
    assert "Correct the user and the password" in get_only_finding("problem")
    assert "hunter" not in get_only_finding("problem")
    set_settings(redis_url=redis.url)
    redis.client.config_set("maxmemory", 1)
    assert "memory" in get_only_finding("problem")
    redis.stop()
    assert "Start the server" in get_only_finding("problem")


def test_password_in_redis_error_is_redacted(tmp_path):
    with RedisServer(tmp_path / "redis", "--rename-command", "AUTH", "") as server:
        set_settings(redis_url=server.url.replace("//", "//:hunter2@"))
        assert "***" in get_only_finding("problem")
        assert "hunter2" not in get_only_finding("problem")


def test_redis_that_may_lose_budgets_is_a_warning_under_a_budget(redis):
    redis.client.config_set("maxmemory", "100mb")
    redis.client.config_set("maxmemory-policy", "allkeys-lru")
    assert list_findings("warning") == []
    set_settings(budget_total=5)
    restart, eviction = list_findings("warning")
    assert "appendonly yes" in restart
    assert "volatile-lru" in eviction


def test_no_postgres_table_is_created(postgres, database):
    assert list_findings("problem") == list_findings("warning") == []
    assert (
        postgres.execute_query(database, "SELECT 1 FROM pg_tables WHERE tablename ~ 'payonce'")
        == []
    )


def test_wrong_postgres_password_is_not_printed(database):
    set_settings(ledger=database.replace(PASSWORD, "hunter2"))
    assert "password authentication failed" in get_only_finding("problem")
    assert "hunter2" not in str(list_findings("problem") + list_findings("skipped"))


def test_role_that_may_not_write_is_a_problem(postgres, database):
    postgres.execute_query(database, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    postgres.execute_query(database, f"CREATE ROLE guest LOGIN PASSWORD '{PASSWORD}'")
    set_settings(ledger=database.replace("//payonce:", "//guest:"))
    assert "may not create" in get_only_finding("problem")
    LedgerDatabase(database).insert([])
    assert "may not write" in get_only_finding("problem")
    postgres.execute_query(
        database, "GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA public TO guest"
    )
    assert list_findings("problem") == []
    postgres.execute_query(database, "ALTER TABLE payonce_entry DROP COLUMN revision")
    assert "lacks columns" in get_only_finding("problem")
    postgres.execute_query(database, "ALTER ROLE guest SET default_transaction_read_only = on")
    assert "read-only" in get_only_finding("problem")


def test_missing_grant_on_any_table_is_named(postgres, database):
    LedgerDatabase(database).insert([])
    postgres.execute_query(database, f"CREATE ROLE worker LOGIN PASSWORD '{PASSWORD}'")
    set_settings(ledger=database.replace("//payonce:", "//worker:"), ledger_retention="90d")
    for level, grant in [
        ("problem", "UPDATE ON payonce_note"),
        ("problem", "INSERT ON payonce_name"),
        ("problem", "DELETE ON payonce_entry"),
        ("warning", "DELETE ON payonce_name"),
    ]:
        postgres.execute_query(database, "GRANT ALL ON ALL TABLES IN SCHEMA public TO worker")
        postgres.execute_query(database, f"REVOKE {grant} FROM worker")
        assert f"Grant it {grant.replace(' ON ', ' on ')}." in get_only_finding(level)


def test_models_with_no_price_are_found_in_postgres(database):
    now = time.time()
    repriced = ReconciliationRecord(
        attempt_id="a", settlement_state="settled", source="x", cost_usd="1"
    )
    records = [
        *(build_attempt("mystery", now) for _ in range(2)),
        build_attempt("mystery", now - 8 * 86400),
        build_attempt("mystery", now, attempt_id="a"),
        build_attempt("gpt-4o", now, cost_usd="1"),
        build_attempt("gpt-4o", now, settlement_state="pending", endpoint_family="unknown_route"),
    ]
    LedgerDatabase(database).insert([*records, repriced])
    assert "`mystery` had no price in 2 attempts" in get_only_finding("warning")


def test_unusable_directory_passes_with_shared_stores(redis, database, data_directory, tmp_path):
    data_directory.write_text("")
    os.environ["TMPDIR"] = str(tmp_path)
    assert "PAYONCE_SECRET" in get_only_finding("problem")
    set_settings(secret=SECRET)
    run_service()
    assert list_findings("problem") == list_findings("warning") == []


def test_records_that_were_never_sent_are_a_warning(database, data_directory):
    (data_directory / "outbox").mkdir(parents=True)
    unsent = data_directory / "outbox" / "2027-01-01-worker-0001.jsonl"
    unsent.write_text("{}\n")
    assert list_findings("warning") == []
    os.utime(unsent, (0, 0))
    assert "never sent" in get_only_finding("warning")
