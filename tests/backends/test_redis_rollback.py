"""A failover or an older snapshot reverts no acknowledged purge, erasure or config change."""

from contextlib import ExitStack

import pytest

from payonce.config.settings import Settings
from payonce.runtime.erasure_watcher import ErasureWatcher
from payonce.tenants.erasures import build_tombstones
from payonce.tenants.names import StoredName
from payonce.utils.concurrency import run_sync
from tests.backends.support import (
    build_key,
    get_entry,
    get_error_code,
    open_ready_store,
    put_entry,
    update_state,
    wait_for_recovery,
)
from tests.redis_server import HOST, RedisServer, wait_until

pytest.importorskip("redis", reason="payonce[redis] is not installed")

pytestmark = pytest.mark.slow


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path / "server", "--repl-diskless-sync-delay", 0) as server:
        yield server


@pytest.fixture
def open_worker(server, tmp_path):
    with ExitStack() as stack:

        def open_joined_store(url=server.url):
            store = stack.enter_context(open_ready_store(Settings(dir=tmp_path, redis_url=url)))
            run_sync(store.service.join())
            return store

        yield open_joined_store


@pytest.fixture
def replica(server, tmp_path):
    with RedisServer(tmp_path / "replica", "--replicaof", HOST, server.port) as replica:
        wait_until(lambda: replica.client.info()["master_link_status"] == "up")
        yield replica


def purge_tenant(store):
    assert run_sync(store.cache.purge(None, None, "t")) == 1


def test_a_promoted_replica_serves_no_entry_whose_purge_it_missed(server, replica, open_worker):
    command = open_worker()
    put_entry(command, build_key(1))
    wait_until(lambda: replica.client.exists(f"payonce:{{cache}}:{build_key(1)}"))
    replica.client.replicaof("NO", "ONE")
    purge_tenant(command)
    assert get_entry(open_worker(replica.url), build_key(1)) is None


def test_the_first_read_after_a_rollback_misses_a_purged_entry(server, open_worker):
    worker, command = open_worker(), open_worker()
    put_entry(worker, build_key(1))
    server.client.save()
    purge_tenant(command)
    server.restart()
    assert get_entry(worker, build_key(1)) is None


def test_a_purge_on_the_old_primary_covers_entries_on_the_new_one(server, replica, open_worker):
    late_worker = open_worker()
    put_entry(late_worker, build_key(1))
    replica.client.replicaof("NO", "ONE")
    early_worker = open_worker(replica.url)
    put_entry(early_worker, build_key(1))
    purge_tenant(late_worker)
    # As a provider's address does, the late worker's URL now refers to the new primary.
    server.stop()
    replica.client.config_set("port", server.port)
    wait_until(lambda: get_error_code(late_worker.cache.run_maintenance) is None)
    assert get_entry(late_worker, build_key(1)) is None


def test_a_new_worker_misses_a_purged_entry_after_a_failback(
    server, replica, open_worker, tmp_path
):
    with open_ready_store(Settings(dir=tmp_path, redis_url=server.url)) as worker:
        put_entry(worker, build_key(1))
    wait_until(lambda: replica.client.exists(f"payonce:{{cache}}:{build_key(1)}"))
    replica.client.replicaof("NO", "ONE")
    server.client.replicaof(HOST, replica.port)
    wait_until(lambda: server.client.info()["master_link_status"] == "up")
    server.client.replicaof("NO", "ONE")
    run_sync(open_worker(replica.url).cache.purge(None, None, "t"))
    assert server.client.exists(f"payonce:{{cache}}:{build_key(1)}")
    assert get_entry(open_worker(), build_key(1)) is None


def test_a_promotion_drops_entries_and_values_without_a_reconnect(server, open_worker):
    worker = open_worker()
    vectors = {build_key(number, "embedding"): b"vector" for number in range(1500)}
    generation = run_sync(worker.cache.get_generation())
    assert run_sync(worker.cache.put_vectors(vectors, "t", 600, generation))
    server.client.replicaof(HOST, server.port)
    server.client.replicaof("NO", "ONE")
    wait_for_recovery(worker)
    assert not any(run_sync(worker.cache.get_vectors(list(vectors))))
    assert server.client.keys("payonce:{cache}:rc:*") == []


def test_a_failover_frees_values_in_batches_and_logs_the_entry_count(server, open_worker, caplog):
    worker = open_worker()
    for batch in range(2):
        vectors = {build_key((batch, number), "embedding"): b"vector" for number in range(6000)}
        generation = run_sync(worker.cache.get_generation())
        assert run_sync(worker.cache.put_vectors(vectors, "t", 600, generation))
        server.client.replicaof(HOST, server.port)
        server.client.replicaof("NO", "ONE")
        wait_for_recovery(worker)
        assert server.client.scard("payonce:{cache}:discarded") == 0
    assert caplog.text.count("dropped 6000 cache entries") == 2
    wait_until(lambda: wait_for_recovery(worker) or not server.client.keys("payonce:{cache}:rc:*"))
    remaining_keys = set(server.client.keys("payonce:{cache}:*"))
    assert remaining_keys == {b"payonce:{cache}:index", b"payonce:{cache}:primary-id"}


@pytest.mark.parametrize("is_promoted", [False, True])
def test_a_new_replica_and_an_expired_backlog_keep_entries(
    server, open_worker, tmp_path, is_promoted
):
    if is_promoted:
        server.client.replicaof(HOST, server.port)
        server.client.replicaof("NO", "ONE")
    worker = open_worker()
    put_entry(worker, build_key(1))
    purge_tenant(worker)
    put_entry(worker, build_key(2))
    with RedisServer(tmp_path / "replica", "--replicaof", HOST, server.port) as replica:
        wait_until(lambda: replica.client.info()["master_link_status"] == "up")
        wait_for_recovery(worker)
    server.client.config_set("repl-backlog-ttl", 1)
    wait_until(lambda: not server.client.info()["repl_backlog_active"])
    server.client.client_kill_filter(_type="normal")
    wait_for_recovery(worker)
    assert get_entry(worker, build_key(2)) == get_entry(open_worker(), build_key(2)) == b"response"


def test_a_server_without_the_info_command_keeps_entries(open_worker, tmp_path):
    with RedisServer(tmp_path / "managed", "--rename-command", "INFO", "") as server:
        worker = open_worker(server.url)
        put_entry(worker, build_key(1))
        purge_tenant(worker)
        put_entry(worker, build_key(2))
        wait_for_recovery(worker)
        assert get_entry(open_worker(server.url), build_key(2)) == b"response"
        assert run_sync(worker.names.read_tombstones(0)) == {}


def test_a_reconnect_to_the_same_primary_keeps_entries(server, open_worker):
    worker = open_worker()
    put_entry(worker, build_key(1))
    purge_tenant(worker)
    put_entry(worker, build_key(2))
    server.client.client_kill_filter(_type="normal")
    wait_for_recovery(worker)
    assert get_entry(worker, build_key(2)) == get_entry(open_worker(), build_key(2)) == b"response"


@pytest.mark.parametrize("is_tombstone_lost", [True, False])
def test_a_worker_repeats_an_erasure_after_a_rollback(server, open_worker, is_tombstone_lost):
    names = open_worker().names
    watcher = ErasureWatcher(names, lambda digests: None, None)
    watcher.apply_tombstones()
    run_sync(names.add({"erased": StoredName("user", "a"), "kept": StoredName("user", "b")}))
    server.client.save()
    run_sync(names.add(build_tombstones(["erased"])))
    if not is_tombstone_lost:
        server.client.save()
    watcher.apply_tombstones()
    server.restart()
    for _ in range(2):
        watcher.apply_tombstones()
    assert run_sync(names.get_all()).keys() == {"kept", *build_tombstones(["erased"])}


def test_a_restart_keeps_a_name_that_was_stored_again_after_its_erasure(server, open_worker):
    names = open_worker().names
    watcher = ErasureWatcher(names, lambda digests: None, None)
    watcher.apply_tombstones()
    run_sync(names.add(build_tombstones(["reused"])))
    one_minute_ago = (server.client.time()[0] - 60) * 1000
    server.client.zadd("payonce:{budget}:names:erased", {"erased:reused": one_minute_ago})
    watcher.apply_tombstones()
    run_sync(names.add({"reused": StoredName("user", "a")}))
    server.client.save()
    server.restart()
    for _ in range(2):
        watcher.apply_tombstones()
    assert "reused" in run_sync(names.get_all())


def test_workers_restore_the_latest_value_of_each_config_field(server, open_worker):
    writer, outdated = open_worker(), open_worker()
    update_state(outdated, {"enabled": 1, "ttl": 60})
    server.client.save()
    update_state(writer, {"enabled": 0, "ttl": 120})
    server.restart()
    update_state(outdated, {"ttl": 180})
    assert update_state(writer).config == {"enabled": 0, "ttl": 180}
    assert update_state(outdated).config == {"enabled": 0, "ttl": 180}
