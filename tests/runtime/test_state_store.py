"""The `ServiceStore` contract, on disk and on Redis."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from payonce.backends.service_state import ServiceState
from payonce.budget.store import BudgetTotals
from payonce.runtime.stores import open_store
from payonce.utils.concurrency import run_sync
from tests.backends.support import (
    SPAWN,
    build_key,
    build_reservation,
    get_entry,
    get_totals,
    open_ready_store,
    put_entry,
    run_in_processes,
    run_in_threads,
    settle_reservation,
    start_other_worker,
    start_process,
    update_state,
)
from tests.redis_server import wait_until

pytestmark = pytest.mark.slow


def _increment_counts(store, index):
    run_sync(store.service.join())
    run_in_threads(5, lambda _: [update_state(store, counts={"hits": 1}) for _ in range(10)])
    update_state(store, {f"from{index}": index})


def test_concurrent_updates_are_not_lost(settings, store):
    run_sync(store.service.join())
    with ThreadPoolExecutor(1) as pool:
        race = pool.submit(run_in_processes, _increment_counts, settings)
        wait_until(lambda: update_state(store) and race.done(), 200)
    race.result()
    assert update_state(store) == ServiceState({f"from{i}": i for i in range(4)}, {"hits": 200})


def test_service_state_persists_until_the_last_worker_exits(settings):
    with open_ready_store(settings) as first_worker:
        run_sync(first_worker.service.join())
        with open_ready_store(settings) as second_worker:
            run_sync(second_worker.service.join())
            state = update_state(second_worker, {"enabled": 0}, {"hits": 2})
        with open_ready_store(settings) as restarted:
            run_sync(restarted.service.join())
            assert update_state(restarted) == state == ServiceState({"enabled": 0}, {"hits": 2})
    with open_ready_store(settings) as new_service:
        run_sync(new_service.service.join())
        assert update_state(new_service) == ServiceState()


def test_a_command_does_not_affect_the_service_state_lifetime(settings, store):
    with open_ready_store(settings) as worker:
        run_sync(worker.service.join())
        update_state(worker, {"enabled": 0})
        with open_ready_store(settings) as command:
            update_state(command)
        assert update_state(store).config == {"enabled": 0}
    with open_ready_store(settings) as new_service:
        run_sync(new_service.service.join())
        assert update_state(new_service) == ServiceState()


def test_service_state_persists_across_a_supervised_worker_restart(settings):
    with start_other_worker(settings) as worker:
        worker("service", "join")
        worker("service", "update", {"enabled": 0}, {})
    with start_other_worker(settings) as worker:
        worker("service", "join")
        assert worker("service", "update", {}, {}).config == {"enabled": 0}

    def is_state_reset():
        with open_ready_store(settings) as new_service:
            run_sync(new_service.service.join())
            return update_state(new_service) == ServiceState()

    wait_until(is_state_reset)


def test_the_first_secret_is_kept(store):
    assert run_sync(store.service.agree_on_secret(b"\0\xffsecret")) == b"\0\xffsecret"


def _run_forking_parent(settings, pipe):
    parent = open_store(settings)
    parent.run_maintenance()
    ready, finish = threading.Event(), threading.Event()

    def write_and_wait():
        settle_reservation(parent, build_reservation("parent"), "settled", 1)
        put_entry(parent, build_key("parent"))
        ready.set()
        finish.wait()
        parent.close()

    (thread := threading.Thread(target=write_and_wait)).start()
    ready.wait()
    token = run_sync(parent.cache.acquire_lock(build_key(1))).token
    local_end, remote_end = SPAWN.Pipe()
    if not os.fork():
        try:
            local_end.close()
            parent.reset_after_fork()
            with open_ready_store(settings) as child:
                settle_reservation(child, build_reservation("before"), "settled", 10)
                remote_end.send(run_sync(child.cache.is_locked(build_key(1), token)))
                pipe.recv()
                pipe.send(
                    (
                        settle_reservation(child, build_reservation("after"), "settled", 100),
                        put_entry(child, build_key("after")),
                    )
                )
                pipe.recv()
        finally:
            os._exit(0)
    remote_end.close()
    pipe.send((local_end.recv(), get_totals(parent)))
    finish.set()
    thread.join()
    parent.close()


def test_a_forked_child_uses_the_store_independently_of_its_parent(settings):
    local_end, remote_end = SPAWN.Pipe()
    with local_end, start_process(_run_forking_parent, settings, remote_end) as parent:
        remote_end.close()
        assert local_end.recv() == (True, BudgetTotals(spent=11))
        parent.join()
        # SQLite deletes the WAL file when what it considers the last connection closes.
        with open_ready_store(settings) as short_lived_store:
            get_totals(short_lived_store)
        local_end.send("go on")
        assert local_end.recv() == (True, True)
        with open_ready_store(settings) as store:
            assert get_totals(store) == BudgetTotals(spent=111)
            assert get_entry(store, build_key("after"))
