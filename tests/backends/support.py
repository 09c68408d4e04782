"""Helpers that open stores and call them from threads and processes."""

import hashlib
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

from payonce.backends.service_state import ServiceState
from payonce.budget.store import TOTAL, BudgetLimit, Reservation, SettlementUpdate
from payonce.runtime.stores import open_store
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import StoreError
from tests.redis_server import wait_until

DAY, MONTH = "2026-03-14", "2026-03"
HIGH_LIMITS = [BudgetLimit(TOTAL, DAY, 10**12)]
SPAWN = multiprocessing.get_context("spawn")


@contextmanager
def open_ready_store(settings, **changes):
    with closing(open_store(settings.model_copy(update=changes))) as store:
        wait_for_recovery(store)
        yield store


def get_error_code(action):
    try:
        action() if callable(action) else run_sync(action)
    except StoreError as error:
        return error.error_code
    return None


def wait_for_recovery(store):
    wait_until(lambda: get_error_code(store.run_maintenance) is None)


def build_key(name, service="chat", model="m"):
    return f"rc:{service}:{model}:{hashlib.sha256(str(name).encode()).hexdigest()}"


def put_entry(store, key, value=b"response", tenant="t", ttl=600):
    return run_sync(
        store.cache.put(key, value, tenant, ttl, run_sync(store.cache.get_generation()))
    )


def get_entry(store, key):
    return run_sync(store.cache.get(key))


def build_reservation(name, amount=10, payers=("t",), day=DAY):
    return Reservation(str(name), day, payers, amount)


def reserve_budget(store, reservation, limits=HIGH_LIMITS):
    """Return None on success, else the first limit that would be exceeded and its totals."""
    is_reserved, results = run_sync(store.budget.reserve(reservation, limits))
    if is_reserved:
        return None
    pairs = zip(limits, results, strict=True)
    return next(
        (limit, totals)
        for limit, totals in pairs
        if sum(totals) + reservation.amount > limit.amount
    )


def settle_reservation(store, reservation, state, amount, only_from=None):
    return run_sync(store.budget.settle(SettlementUpdate(reservation, state, amount), only_from))


def get_totals(store, scope=TOTAL, period=DAY):
    return run_sync(store.budget.get_totals(scope, period))


def update_state(store, config=None, counts=None):
    state = run_sync(store.service.update(config or {}, counts or {}))
    return ServiceState(state.config, state.counts)


def run_in_threads(count, action):
    barrier = threading.Barrier(count)

    def run_action(index):
        barrier.wait()
        return action(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run_action, range(count)))


def _run_at_barrier(action, settings, index, barrier, results):
    barrier.wait()
    with open_ready_store(settings) as store:
        barrier.wait()
        results.put(action(store, index))
        barrier.wait()


def run_in_processes(action, settings, count=4):
    """Run `action` concurrently in `count` processes, each with its own open store."""
    barrier, results = SPAWN.Barrier(count, timeout=90), SPAWN.Queue()
    with ExitStack() as stack:
        for index in range(count):
            stack.enter_context(
                start_process(_run_at_barrier, action, settings, index, barrier, results)
            )
        results = [results.get(timeout=90) for _ in range(count)]
        for child in multiprocessing.active_children():
            if child.name == "_run_at_barrier":
                child.join(30)
    return results


@contextmanager
def start_process(target, *args):
    child = SPAWN.Process(target=target, args=args, name=target.__name__)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


def _serve_store_calls(settings, pipe):
    with open_ready_store(settings) as store:
        while True:
            if pipe.poll(0.1):
                store_name, method_name, args = pipe.recv()
                result = getattr(getattr(store, store_name), method_name)(*args)
                pipe.send(result and run_sync(result))
            get_error_code(store.run_maintenance)


@contextmanager
def start_other_worker(settings):
    """Yield a function that calls the store of another process, which is killed on exit."""
    parent_pipe, child_pipe = SPAWN.Pipe()

    def call_store(store_name, method_name, *args):
        parent_pipe.send((store_name, method_name, args))
        return parent_pipe.recv()

    with start_process(_serve_store_calls, settings, child_pipe):
        child_pipe.close()
        yield call_store
