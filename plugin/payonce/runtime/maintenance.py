"""The background thread for periodic work that may block on a lock or the network."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from payonce.ledger.reader import LedgerError
from payonce.utils.errors import ConfigError, StoreError
from payonce.utils.log import log

TICK_SECONDS = 0.2


class PeriodicTask(NamedTuple):
    run: Callable[[], object]
    # Seconds between runs. A task that fails is retried on the next tick.
    interval: float = 0


class MaintenanceThread:
    def __init__(
        self,
        tasks: Sequence[PeriodicTask],
        on_error: Callable[[str, object], None],
        on_stop: Callable[[], None],
    ) -> None:
        self._tasks = tasks
        self._on_error = on_error
        self._on_stop = on_stop
        self._due_times = [0.0] * len(tasks)
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._run_loop, name="payonce-maintenance", daemon=True
        )

    def start(self) -> None:
        """Run every task once, then start the thread. A ConfigError aborts start-up."""
        try:
            self._run_due_tasks(is_starting=True)
        except ConfigError:
            self._on_stop()
            raise
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(10)

    def _run_loop(self) -> None:
        while not self._stopping.wait(TICK_SECONDS):
            self._run_due_tasks()
        self._run_due_tasks()
        self._on_stop()

    def _run_due_tasks(self, *, is_starting: bool = False) -> None:
        for index, task in enumerate(self._tasks):
            is_due = time.monotonic() >= self._due_times[index]
            if is_due and run_task(task.run, self._on_error, is_starting=is_starting):
                self._due_times[index] = time.monotonic() + task.interval


def run_task(
    task: Callable[[], object],
    on_error: Callable[[str, object], None],
    *,
    is_starting: bool = False,
) -> bool:
    """Return whether `task` succeeded. Only a ConfigError with `is_starting` propagates."""
    try:
        task()
    except StoreError as error:
        on_error(error.error_code, error)
    except LedgerError as error:
        on_error("ledger_unreachable", error)
    except OSError as error:
        on_error("disk_unwritable", error)
    except Exception as error:
        if is_starting and isinstance(error, ConfigError):
            raise
        log.debug("a maintenance task failed", exc_info=True)
        on_error("upkeep", repr(error))
    else:
        return True
    return False
