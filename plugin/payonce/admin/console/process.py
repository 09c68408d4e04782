"""Runs ledger queries in a low-priority child process, so that they never delay a request."""

import asyncio
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, Literal, NamedTuple

import msgspec

from payonce.config.settings import Settings
from payonce.ledger.reader import LedgerError
from payonce.reports.name_lookup import UnknownNameError
from payonce.utils.concurrency import run_in_thread
from payonce.utils.errors import ConfigError
from payonce.utils.log import log

QueryKind = Literal["overview", "advice", "requests", "explanation", "refusals", "csv", "filter"]

# Only the child imports these.
_QUERIES_MODULE = "payonce.admin.console.queries"
_DUCKDB_MODULE = "payonce.reports.sources.files"
# Starting the child costs more than most queries, so it is reused until this timeout.
_IDLE_TIMEOUT = 90
# A tenth of a contended core. At 19 it is a seventieth, and a query can take minutes.
_NICE_VALUE = 10
_MAX_PRIORITY_ATTEMPTS = 50
_STOPPED_MESSAGE = "The process that reads the ledger stopped early."


class ConsoleQuery(NamedTuple):
    kind: QueryKind
    settings: Settings
    # In UTC. `since` is included and `until` is not.
    since: str | None = None
    until: str | None = None
    filters: Mapping[str, str] = {}
    # The grouping of a CSV export, or None to export the requests.
    by: str | None = None
    offset: int = 0
    limit: int | None = None
    request_id: str = ""
    # In UTC, such as 2027-01-04T09. It selects the current period of each budget.
    current_hour: str = ""
    # Part of the result's key, so that no earlier result shows an erased name.
    erasure_time: float | None = None


class ConsoleQueryResult(msgspec.Struct, frozen=True):
    # Encoded JSON, which the worker forwards without parsing it.
    data: bytes = msgspec.field(default=b"null", name="figures")
    error: str | None = None
    duration: float = msgspec.field(default=0, name="seconds")
    end_time: float = msgspec.field(default=0, name="ended")


class QueryProcess:
    """A pool of one process, which is replaced after a crash."""

    def __init__(self) -> None:
        self._executor: Any = None
        self._lock = threading.Lock()

    async def run_query(self, query: ConsoleQuery) -> ConsoleQueryResult:
        try:
            child_pid, result = await run_in_thread(self._submit_query, query)
            try:
                return await asyncio.wrap_future(result)
            except asyncio.CancelledError:
                # If the event loop is closing, the interpreter would wait for the query at exit.
                child_pid.add_done_callback(partial(_interrupt_query, result))
                raise
        except Exception:
            log.exception("a console query failed")
            self._kill_child()
            return ConsoleQueryResult(error=_STOPPED_MESSAGE)

    def _submit_query(self, query: ConsoleQuery) -> tuple[Future[int], Future[ConsoleQueryResult]]:
        """Return the child's pid, which is available once the query starts, and the result."""
        # Unlike the standard library's pool, loky does not run the host's `__main__` again.
        from loky import ProcessPoolExecutor

        needs_duckdb = query.kind != "advice" and query.settings.ledger == "files"
        with self._lock:
            # Hypercorn's workers are daemonic, which forbids children. Ours exits when orphaned.
            multiprocessing.current_process().daemon = False
            executor = self._executor = self._executor or ProcessPoolExecutor(  # type: ignore[no-untyped-call]
                max_workers=1,
                timeout=_IDLE_TIMEOUT,
                initializer=_initialize_child,
                initargs=(os.getpid(), needs_duckdb),
                env={"PYTHONSAFEPATH": "1"},
            )
            return executor.submit(os.getpid), executor.submit(_execute_query, query)

    def _kill_child(self) -> None:
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown(wait=False, kill_workers=True)


def _interrupt_query(result: Future[ConsoleQueryResult], child_pid: Future[int]) -> None:
    """Send SIGTERM. After SIGKILL, the query's temporary files would remain."""
    if not result.done() and child_pid.exception() is None:
        with suppress(ProcessLookupError):
            os.kill(child_pid.result(), signal.SIGTERM)


def _initialize_child(parent_pid: int, needs_duckdb: bool) -> None:
    # Import first: at a low priority, imports are slow on a busy machine.
    import_module(_QUERIES_MODULE)
    if needs_duckdb:
        import_module(_DUCKDB_MODULE)
    _lower_process_priority()
    # KeyboardInterrupt lets a running query remove its temporary files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_stop_when_orphaned, args=(parent_pid,), daemon=True).start()


def _lower_process_priority() -> None:
    os.nice(_NICE_VALUE)
    # With Linux autogroup scheduling, a nice value applies only within a session. Start a new
    # session and lower its priority too, or the child would compete equally with other services.
    with suppress(OSError), open("/proc/self/autogroup", "wb", buffering=0) as autogroup_file:
        os.setsid()
        for _ in range(_MAX_PRIORITY_ATTEMPTS):
            try:
                autogroup_file.write(b"%d" % _NICE_VALUE)
                return
            except BlockingIOError:
                # The kernel allows ten such writes per second, system-wide.
                time.sleep(0.1)


def _stop_when_orphaned(parent_pid: int) -> None:
    # The first signal may only interrupt a query. The next one ends the idle process.
    while True:
        time.sleep(1)
        if os.getppid() != parent_pid:
            os.kill(os.getpid(), signal.SIGTERM)


def _execute_query(query: ConsoleQuery) -> ConsoleQueryResult:
    start_time = time.monotonic()
    try:
        data = import_module(_QUERIES_MODULE).QUERY_FUNCTIONS[query.kind](query)
    except (ConfigError, LedgerError, OSError, UnknownNameError) as error:
        return ConsoleQueryResult(error=str(error), duration=time.monotonic() - start_time)
    except KeyboardInterrupt:
        # loky would raise it in the parent, where it stops the event loop.
        return ConsoleQueryResult(error=_STOPPED_MESSAGE)
    return ConsoleQueryResult(msgspec.json.encode(data), duration=time.monotonic() - start_time)
