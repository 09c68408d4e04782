"""Discovery of the primary through Sentinel, before and after a failover."""

import traceback

import pytest

from payonce.budget.store import BudgetTotals
from payonce.config.settings import Settings
from payonce.runtime.stores import open_store
from payonce.utils.errors import ConfigError
from tests.backends.support import (
    build_key,
    build_reservation,
    get_entry,
    get_totals,
    open_ready_store,
    put_entry,
    settle_reservation,
    wait_for_recovery,
)
from tests.redis_server import HOST, RedisServer, find_free_ports, wait_until

pytest.importorskip("redis", reason="payonce[redis] is not installed")


@pytest.mark.slow
def test_the_store_follows_a_failover(tmp_path):
    options = ("--masterauth", "word", "--repl-diskless-sync-delay", 0)
    with (
        RedisServer(tmp_path / "a", *options, password="word") as primary,
        RedisServer(
            tmp_path / "b", *options, "--replicaof", HOST, primary.port, password="word"
        ) as replica,
    ):
        wait_until(lambda: replica.client.info().get("master_link_status") == "up")
        config = f"""sentinel monitor llm {HOST} {primary.port} 1
            sentinel auth-pass llm word
            sentinel down-after-milliseconds llm 500"""
        with RedisServer(tmp_path / "s", password="other", sentinel=config) as sentinel:
            # The first sentinel in the URL is down.
            closed_port = find_free_ports(1)[0]
            hosts = f"{HOST}:{closed_port},{HOST}:{sentinel.port}"
            url = f"redis+sentinel://:word@{hosts}/llm/2?sentinel_password=other"
            with open_ready_store(Settings(dir=tmp_path, redis_url=url)) as store:
                put_entry(store, build_key(1))
                settle_reservation(store, build_reservation(1), "settled", 5)
                assert list(primary.client.info("keyspace")) == ["db2"]
                replication_offset = primary.client.info()["master_repl_offset"]
                wait_until(lambda: replica.client.info()["slave_repl_offset"] >= replication_offset)
                wait_until(lambda: sentinel.client.sentinel_slaves("llm"))
                primary.stop()
                wait_for_recovery(store)
                assert get_entry(store, build_key(1)) is None
                put_entry(store, build_key(1))
                assert get_entry(store, build_key(1)) == b"response"
                settle_reservation(store, build_reservation(2), "settled", 1)
                assert get_totals(store) == BudgetTotals(spent=6)


@pytest.mark.parametrize(
    "url_suffix",
    ["127.0.0.1", "127.0.0.1/llm/x", "127.0.0.1:port/llm", "/llm", "127.0.0.1/llm?x=1"],
)
def test_malformed_url_error_omits_the_password(tmp_path, url_suffix):
    settings = Settings(dir=tmp_path, redis_url=f"redis+sentinel://:hunter2@{url_suffix}")
    with pytest.raises(ConfigError, match="PAYONCE_REDIS_URL") as exc_info:
        open_store(settings)
    assert "hunter2" not in "".join(traceback.format_exception(exc_info.value))
