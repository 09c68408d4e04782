"""Behaviour specific to Redis: the network, ACLs, eviction, restarts and clusters."""

import asyncio
import shutil
import subprocess
import traceback
from contextlib import ExitStack, closing

import pytest

from payonce.backends.service_state import ServiceState
from payonce.budget.store import TOTAL, BudgetLimit, BudgetTotals, Reservation, SettlementUpdate
from payonce.config.settings import Settings
from payonce.runtime.stores import open_store
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import ConfigError, StoreError
from tests.backends.support import (
    DAY,
    HIGH_LIMITS,
    build_key,
    build_reservation,
    get_entry,
    get_error_code,
    get_totals,
    open_ready_store,
    put_entry,
    reserve_budget,
    run_in_threads,
    settle_reservation,
    update_state,
    wait_for_recovery,
)
from tests.redis_server import HOST, RedisServer, wait_until

pytest.importorskip("redis", reason="payonce[redis] is not installed")

pytestmark = pytest.mark.slow

BUDGET_STATE_KEY, BUDGET_EXPIRY_KEY = "payonce:{budget}:book", "payonce:{budget}:due"
HOUR_MS = 3_600_000


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path / "server") as server:
        yield server


@pytest.fixture
def open_machine(server, tmp_path):
    return lambda name: open_ready_store(Settings(dir=tmp_path / name, redis_url=server.url))


@pytest.fixture
def store(open_machine):
    with open_machine("a") as store:
        yield store


def assert_store_operations(store):
    run_sync(store.service.join())
    assert run_sync(store.service.agree_on_secret(b"secret")) == b"secret"
    assert update_state(store, {"ttl": 5}, {"hit": 1}) == ServiceState({"ttl": 5}, {"hit": 1})
    lock = run_sync(store.cache.acquire_lock(build_key(1)))
    store.run_maintenance()
    assert run_sync(store.cache.is_locked(build_key(1), lock.token))
    assert put_entry(store, build_key(1)) and put_entry(store, build_key(2), tenant="other")
    store.cache.release_lock(build_key(1), lock.token)
    assert run_sync(store.cache.purge(None, None, "other")) == 1
    assert [get_entry(store, build_key(1)), get_entry(store, build_key(2))] == [b"response", None]
    assert reserve_budget(store, build_reservation(1)) is None
    run_sync(store.budget.rebuild([SettlementUpdate(build_reservation(2), "settled", 3)]))
    assert settle_reservation(store, build_reservation(1), "pending", 10)
    assert get_totals(store) == BudgetTotals(spent=3, pending=10)


def is_budget_lost(store):
    return (
        get_error_code(store.budget.reserve(build_reservation("probe", 0), HIGH_LIMITS))
        == "budget_lost"
    )


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@127.0.0.1:port",
        "redis://:hunter2/x@127.0.0.1",
        "redis://user:1/hunter2@127.0.0.1",
        "redis://user:1#hunter2@127.0.0.1",
        "redis://user:1?hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1?hunter2=1",
        "redis://:hunter2@[::1",
        "redis://:hunter2@",
        "unix://:hunter2@",
    ],
)
def test_malformed_url_error_omits_the_password(tmp_path, url):
    settings = Settings(dir=tmp_path, redis_url=url)
    with pytest.raises(ConfigError, match="PAYONCE_REDIS_URL") as exc_info:
        open_store(settings)
    assert "hunter2" not in "".join(traceback.format_exception(exc_info.value))


def test_authentication_error_omits_the_password(tmp_path):
    with RedisServer(tmp_path, password="hunter2") as server:
        with open_ready_store(Settings(dir=tmp_path, redis_url=f"{server.url}/3")) as store:
            assert_store_operations(store)
        assert server.client.dbsize() == 0
        wrong = Settings(dir=tmp_path, redis_url=server.url.replace("hunter2", "hunter3"))
        with closing(open_store(wrong)) as store, pytest.raises(StoreError) as exc_info:
            store.run_maintenance()
    assert exc_info.value.error_code == "redis_error"
    assert "hunter" not in str(exc_info.value)


def test_unix_socket_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("s")
    with (
        RedisServer(directory, "--unixsocket", directory / "s"),
        open_ready_store(Settings(dir=directory, redis_url=f"unix://{directory}/s")) as store,
    ):
        assert_store_operations(store)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_tls_verifies_the_certificate(tmp_path):
    pem = tmp_path / "server.pem"
    request = (
        f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:{HOST}"
    )
    result = subprocess.run([*request.split(), "-keyout", "-"], capture_output=True, check=True)
    pem.write_bytes(result.stdout)
    with RedisServer(tmp_path, certificate=pem) as server:
        with open_ready_store(Settings(dir=tmp_path, redis_url=server.url)) as store:
            assert_store_operations(store)
        settings_without_ca = Settings(dir=tmp_path, redis_url=server.url.partition("?")[0])
        with closing(open_store(settings_without_ca)) as store:
            wait_until(lambda: get_error_code(store.run_maintenance) == "redis_down")


def test_acl_user_needs_only_keys_under_the_prefix(server, tmp_path):
    foreign_keys = {b"payonce2:x": b"1", build_key(2).encode(): b"2"}
    server.client.mset(foreign_keys)
    acl_rules = "~payonce:* +@read +@write +@scripting +time -@dangerous -scan -randomkey"
    server.client.execute_command("ACL SETUSER app on >word", *acl_rules.split())
    url = server.url.replace("//", "//app:word@")
    with open_ready_store(Settings(dir=tmp_path, redis_url=url)) as store:
        assert_store_operations(store)
        run_sync(store.cache.purge(None, None, None))
    remaining_keys = [
        name for name in server.client.scan_iter() if not name.startswith(b"payonce:{")
    ]
    assert {name: server.client.get(name) for name in remaining_keys} == foreign_keys


def test_scripts_declare_every_key_that_they_access(server, tmp_path):
    with (
        server.client.monitor() as monitor,
        open_ready_store(Settings(dir=tmp_path, redis_url=server.url, cache_max_size=2)) as store,
    ):
        assert_store_operations(store)
        cache = store.cache
        generation = run_sync(cache.get_generation())
        for name in range(5):
            run_sync(
                cache.put(build_key(name), b"x", "t", 60, generation, response_id=f"resp_{name}")
            )
        run_sync(cache.put_vectors({build_key(9): b"x"}, "t", 0.001, generation))
        run_sync(cache.get_vectors([build_key(9)]))
        run_sync(cache.invalidate_response("resp_4"))
        run_sync(cache.delete([build_key(3)]))
        run_sync(cache.set_metadata("n", b"x", 60))
        run_sync(cache.get_metadata("n"))
        store.run_maintenance()
        server.client.echo("done")
        access_count = 0
        declared_keys = set()
        while (line := monitor.next_command())["command"] != "ECHO done":
            arguments = line["command"].split(" ")
            accessed_keys = {word for word in arguments if word.startswith("payonce:{")}
            if line["client_type"] == "lua":
                assert accessed_keys <= declared_keys, arguments
                access_count += len(accessed_keys)
            else:
                declared_keys = accessed_keys
        assert access_count > 100


def test_prefixes_are_isolated(server, store, tmp_path):
    assert_store_operations(store)
    with open_ready_store(
        Settings(dir=tmp_path / "a", redis_url=server.url, redis_prefix="b")
    ) as other:
        assert get_entry(other, build_key(1)) is None
        assert_store_operations(other)


def test_state_counts_live_workers(open_machine, store):
    run_sync(store.service.join())
    with open_machine("b") as other:
        run_sync(other.service.join())
        assert run_sync(store.service.update({}, {})).workers == 2
    wait_until(lambda: run_sync(store.service.update({}, {})).workers == 1)


def test_store_works_with_an_unwritable_directory(server, tmp_path):
    (tmp_path / "file").touch()
    settings = Settings(dir=tmp_path / "file" / "unwritable", redis_url=server.url)
    with closing(open_store(settings)) as store:
        store.cache.run_maintenance()
        run_sync(store.service.join())
        assert run_sync(store.service.agree_on_secret(b"secret")) == b"secret"
        assert put_entry(store, build_key(1))
        assert get_entry(store, build_key(1)) == b"response"


def test_hit_takes_one_round_trip(server, store):
    put_entry(store, build_key(1))
    get_entry(store, build_key(1))
    server.client.config_resetstat()
    assert get_entry(store, build_key(1))
    # The second read is this INFO command.
    assert server.client.info("stats")["total_reads_processed"] == 2


def test_entries_expire_without_maintenance(server, store):
    put_entry(store, build_key(1), ttl=0.1)
    wait_until(lambda: not list(server.client.scan_iter("*rc:*")))


def test_flushed_script_is_reloaded_and_runs_once(server, store):
    update_state(store, counts={"hit": 1})
    server.client.script_flush()
    assert update_state(store, counts={"hit": 1}).counts == {"hit": 2}


def test_store_recovers_when_the_server_starts_later(server, tmp_path):
    server.stop()
    with closing(open_store(Settings(dir=tmp_path, redis_url=server.url))) as store:
        assert get_error_code(store.run_maintenance) == "redis_down"
        with pytest.raises(StoreError) as exc_info:
            reserve_budget(store, build_reservation(1))
        assert (exc_info.value.error_code, exc_info.value.uncertain) == ("redis_down", False)
        store.cache.release_lock(build_key(1), b"token")
        server.start()
        assert get_error_code(store.cache.get(build_key(1))) == "redis_down"
        wait_for_recovery(store)
        assert_store_operations(store)


def test_calls_to_a_suspended_server_time_out_without_resending(server, store):
    put_entry(store, build_key(1))
    update_state(store, counts={"hit": 1})

    async def send_concurrent_calls():
        update_task = asyncio.ensure_future(store.service.update({}, {"hit": 1}))
        reads = [asyncio.ensure_future(store.cache.get(build_key(1))) for _ in range(300)]
        await asyncio.sleep(0)
        assert not any(call.done() for call in reads)
        return await asyncio.gather(update_task, *reads, return_exceptions=True)

    with server.suspend():
        errors = asyncio.run(send_concurrent_calls())
        assert {error.error_code for error in errors} == {"redis_timeout"}
        assert errors[0].uncertain
        with pytest.raises(StoreError) as exc_info:
            store.service.update({}, {"hit": 100}).send(None)
        assert not exc_info.value.uncertain
        assert get_error_code(store.run_maintenance) == "redis_timeout"
    wait_for_recovery(store)
    assert get_entry(store, build_key(1)) == b"response"
    assert update_state(store).counts["hit"] in (1, 2)


def test_timed_out_reservation_is_undone_by_its_release(server, store):
    with server.suspend(), pytest.raises(StoreError) as exc_info:
        reserve_budget(store, build_reservation(1))
    assert exc_info.value.uncertain
    wait_for_recovery(store)
    settle_reservation(store, build_reservation(1), "released", 0)
    assert get_totals(store) == BudgetTotals()


def test_cancelled_call_does_not_affect_other_calls(server, store):
    put_entry(store, build_key(1), b"one")
    put_entry(store, build_key(2), b"two")

    async def cancel_first_call():
        first, second = (asyncio.ensure_future(store.cache.get(build_key(n))) for n in (1, 2))
        await asyncio.sleep(0)
        first.cancel()
        return await second

    assert asyncio.run(cancel_first_call()) == b"two"


def test_server_at_maxmemory_rejects_only_new_data(server, store):
    put_entry(store, build_key(1))
    reserve_budget(store, build_reservation(1))
    server.client.config_set("maxmemory", 1)
    assert get_error_code(lambda: put_entry(store, build_key(1), b"new")) == "redis_error"
    assert get_error_code(store.budget.reserve(build_reservation(2), HIGH_LIMITS)) == "redis_error"
    assert get_entry(store, build_key(1)) == b"response"
    assert settle_reservation(store, build_reservation(1), "settled", 4)
    assert run_sync(store.cache.purge(None, None, None)) == 1
    assert get_totals(store) == BudgetTotals(spent=4)


@pytest.mark.parametrize("evicted", ["index", "order", "deadlines"])
def test_purge_survives_eviction_of_an_index_key(server, store, evicted):
    before = run_sync(store.cache.get_generation())
    put_entry(store, build_key(1))
    server.client.delete(f"payonce:{{cache}}:{evicted}")
    run_sync(store.cache.purge(None, None, "t"))
    assert get_entry(store, build_key(1)) is None
    server.client.delete(f"payonce:{{cache}}:{evicted}")
    assert not run_sync(store.cache.put(build_key(1), b"stale", "t", 60, before))
    assert put_entry(store, build_key(1))
    assert run_sync(store.cache.count_entries()) == 1


def test_maintenance_enforces_a_lowered_max_size(server, store, tmp_path):
    for name in range(700):
        put_entry(store, build_key(name))
    with open_ready_store(
        Settings(dir=tmp_path, redis_url=server.url, cache_max_size=5)
    ) as smaller:
        smaller.run_maintenance()
    assert len(list(server.client.scan_iter("*rc:*"))) == 5


@pytest.mark.parametrize("evicted", ["book", "holds", "due"])
def test_evicted_budget_key_is_budget_lost_until_rebuilt(server, open_machine, store, evicted):
    reserve_budget(store, build_reservation(1))
    settle_reservation(store, build_reservation(2), "settled", 5)
    server.client.delete(f"payonce:{{budget}}:{evicted}")
    with open_machine("new") as new:
        assert is_budget_lost(new) and is_budget_lost(store)
        run_sync(new.budget.rebuild([SettlementUpdate(build_reservation(2), "settled", 5)]))
    settle_reservation(store, build_reservation(1), "settled", 1)
    assert get_totals(store) == BudgetTotals(spent=6)


def test_eviction_under_memory_pressure_is_budget_lost(server, store):
    settle_reservation(store, build_reservation(1), "settled", 5)
    server.client.config_set("maxmemory-policy", "allkeys-random")
    server.client.config_set("maxmemory", server.client.info()["used_memory"] + (1 << 20))
    for name in range(10_000):
        server.client.set(name, bytes(50_000))
        if not server.client.exists(BUDGET_STATE_KEY):
            break
    server.client.config_set("maxmemory", 0)
    assert is_budget_lost(store)


def test_empty_restart_is_detected_by_a_later_process(server, open_machine):
    with open_machine("a") as store:
        settle_reservation(store, build_reservation(1), "settled", 5)
    server.restart()
    with open_machine("a") as store, open_machine("new") as new:
        assert is_budget_lost(store) and is_budget_lost(new)


def test_empty_restart_is_detected_at_the_next_maintenance_of_an_old_machine(
    server, open_machine, store
):
    settle_reservation(store, build_reservation(1), "settled", 5)
    with open_machine("stopped"):
        pass
    server.restart()
    with open_machine("new") as new:
        wait_for_recovery(store)
        assert is_budget_lost(new)
        run_sync(new.budget.rebuild([SettlementUpdate(build_reservation(1), "settled", 5)]))
    with open_machine("stopped") as restarted_store:
        assert get_totals(restarted_store) == get_totals(store) == BudgetTotals(spent=5)


@pytest.mark.parametrize("rebuilt_since", [False, True])
def test_restart_from_an_older_snapshot_is_budget_lost(server, open_machine, rebuilt_since):
    with open_machine("a") as store:
        run_sync(store.budget.rebuild([SettlementUpdate(build_reservation(1), "settled", 5)]))
        server.client.save()
        if rebuilt_since:
            run_sync(store.budget.rebuild([]))
        settle_reservation(store, build_reservation(2), "settled", 5)
    server.restart()
    with open_machine("a") as store:
        assert is_budget_lost(store)
        run_sync(store.budget.rebuild([]))
        assert not is_budget_lost(store)


def test_restart_from_a_current_snapshot_keeps_the_totals(server, store):
    settle_reservation(store, build_reservation(1), "settled", 5)
    server.client.save()
    server.restart()
    wait_for_recovery(store)
    assert get_totals(store) == BudgetTotals(spent=5)


def test_data_loss_during_a_rebuild_fails_the_rebuild(server, store):
    def generate_updates():
        server.client.flushall()
        yield SettlementUpdate(build_reservation(1), "settled", 5)

    assert get_error_code(store.budget.rebuild(generate_updates())) == "budget_lost"
    assert is_budget_lost(store)


def test_budget_state_with_a_newer_version_is_not_modified(server, store):
    server.client.hset(BUDGET_STATE_KEY, "version", 2)
    before = server.client.hgetall(BUDGET_STATE_KEY)
    assert get_error_code(store.budget.reserve(build_reservation(1), HIGH_LIMITS)) == "redis_error"
    assert get_error_code(store.budget.rebuild([])) == "redis_error"
    assert server.client.hgetall(BUDGET_STATE_KEY) == before


def test_a_session_total_expires_40_days_after_its_last_reservation(server, store):
    def advance_clock(days):
        server.client.hincrby(BUDGET_STATE_KEY, "clock", days * 24 * HOUR_MS)
        store.run_maintenance()

    def charge_session(attempt_id, scope):
        reservation = Reservation(attempt_id, DAY, (scope,), 10, models="gpt-5")
        reserve_budget(store, reservation)
        settle_reservation(store, reservation, "settled", 5)

    charge_session("1", "~idle")
    charge_session("2", "~active")
    advance_clock(30)
    charge_session("3", "~active")
    advance_clock(11)
    assert get_totals(store, "~active", "") == BudgetTotals(spent=10)
    assert not [name for name in server.client.hkeys(BUDGET_STATE_KEY) if b"~idle" in name]


def test_records_are_pruned_by_elapsed_time_despite_a_clock_jump(server, store):
    def advance_clock(hours):
        server.client.hincrby(BUDGET_STATE_KEY, "clock", hours * HOUR_MS)
        store.run_maintenance()

    initial_field_count = server.client.hlen(BUDGET_STATE_KEY)
    settle_reservation(store, build_reservation(1), "settled", 5)
    settle_reservation(store, build_reservation(2), "pending", 7)
    reserve_budget(store, build_reservation(3, day="2026-04-01"))
    server.client.hincrby(BUDGET_STATE_KEY, "tended", -9000 * HOUR_MS)
    store.run_maintenance()
    assert not settle_reservation(store, build_reservation(1), "settled", 5)
    advance_clock(2)
    assert server.client.zscore(BUDGET_EXPIRY_KEY, "attempt 1") is None
    advance_clock(32 * 24)
    assert get_totals(store) == BudgetTotals(spent=5, pending=7)
    advance_clock(10 * 24)
    assert get_totals(store, TOTAL, "2026-04") == BudgetTotals(held=10)
    settle_reservation(store, build_reservation(3), "released", 0)
    advance_clock(41 * 24)
    assert (server.client.hlen(BUDGET_STATE_KEY), server.client.zcard(BUDGET_EXPIRY_KEY)) == (
        initial_field_count,
        0,
    )
    assert not is_budget_lost(store)


def test_existing_secret_takes_precedence_after_an_empty_restart(server, open_machine):
    def agree_on_secret(name, local_secret):
        with open_machine(name) as store:
            return run_sync(store.service.agree_on_secret(local_secret))

    assert [agree_on_secret("a", b"first"), agree_on_secret("b", b"second")] == [b"first", b"first"]
    server.restart()
    assert agree_on_secret("new", b"third") == b"third"
    assert [agree_on_secret("b", b"first"), agree_on_secret("new", b"third")] == [
        b"first",
        b"first",
    ]


def test_workers_restore_the_config_after_an_empty_restart(server, store):
    run_sync(store.service.join())
    update_state(store, {"enabled": 0}, {"hit": 2})
    server.restart()
    wait_for_recovery(store)
    assert update_state(store, counts={"hit": 1}) == ServiceState({"enabled": 0}, {"hit": 3})


@pytest.fixture
def cluster(tmp_path):
    """Primaries for the cache, the budget and the service, then a replica of the first."""
    options = ("--cluster-node-timeout", 1000, "--repl-diskless-sync-delay", 0)
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(RedisServer(tmp_path / f"node{n}", *options, cluster=True))
            for n in range(4)
        ]

        def run_cluster_command(node, *arguments):
            return node.client.execute_command("CLUSTER", *arguments)

        budget, service = (
            run_cluster_command(nodes[0], "KEYSLOT", tag) for tag in ("budget", "service")
        )
        other_slots = sorted(set(range(16384)) - {budget, service})
        for node, slots in zip(nodes, (other_slots, [budget], [service]), strict=False):
            run_cluster_command(node, "ADDSLOTS", *slots)
        for index, node in enumerate(nodes):
            for other in nodes[:index]:
                run_cluster_command(node, "MEET", HOST, other.port, other.bus_port)
        wait_until(
            lambda: all(b"cluster_state:ok" in run_cluster_command(node, "INFO") for node in nodes)
        )
        run_cluster_command(nodes[3], "REPLICATE", run_cluster_command(nodes[0], "MYID"))
        wait_until(lambda: nodes[3].client.info().get("master_link_status") == "up")
        wait_until(lambda: all(b"slave" in run_cluster_command(node, "NODES") for node in nodes))
        yield nodes


def test_cluster_store_survives_the_loss_of_its_seed_node(cluster, tmp_path):
    with (
        open_ready_store(Settings(dir=tmp_path / "a", redis_url=cluster[0].url)) as store,
        open_ready_store(Settings(dir=tmp_path / "b", redis_url=cluster[3].url)) as other,
    ):
        assert_store_operations(store)
        assert all(node.client.dbsize() for node in cluster[:3])
        limits = [BudgetLimit(TOTAL, DAY, 13 + 50)]
        results = run_in_threads(
            40, lambda n: reserve_budget((store, other)[n % 2], build_reservation(f"x{n}"), limits)
        )
        assert results.count(None) == 5

        wait_until(lambda: cluster[3].client.dbsize() == cluster[0].client.dbsize())
        cluster[0].stop()
        wait_for_recovery(store)
        assert get_entry(store, build_key(1)) is None
        put_entry(store, build_key(1))
        assert get_entry(store, build_key(1)) == b"response"
        assert get_totals(store) == BudgetTotals(spent=3, held=50, pending=10)
