"""An event loop on which waiting takes no real time."""

import asyncio
import selectors
import sys
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from payonce.budget import reservation
from payonce.runtime.maintenance import MaintenanceThread

# Longer than in production, to save CPU time. With one worker, a settlement wakes every waiter.
_MAINTENANCE_INTERVAL = 1800
_BUDGET_POLL_INTERVAL = 2


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            return super().select()
        self.now += timeout
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._skipping_selector = _SkippingSelector()
        super().__init__(self._skipping_selector)

    def time(self):
        return self._skipping_selector.now

    def run_in_executor(self, executor, function, *args):
        """Run `function` inline, since virtual time would keep advancing during a thread."""
        future = self.create_future()
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)
        return future


@contextmanager
def patch_clocks(loop, midnight):
    """Replace every clock with the loop's, and run maintenance on the loop, not in a thread."""
    original_run_loop = MaintenanceThread._run_loop
    original_start = MaintenanceThread.start

    def tick(maintenance):
        maintenance._run_due_tasks()
        loop.call_later(_MAINTENANCE_INTERVAL, tick, maintenance)

    def start(maintenance):
        original_start(maintenance)
        loop.call_later(_MAINTENANCE_INTERVAL, tick, maintenance)

    def run_after_stop(maintenance):
        maintenance._stopping.wait()
        original_run_loop(maintenance)

    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if (
                name.startswith("payonce.")
                and vars(module).get("perf_counter") is time.perf_counter
            ):
                stack.enter_context(patch.object(module, "perf_counter", loop.time))
        stack.enter_context(patch("time.monotonic", loop.time))
        stack.enter_context(patch("time.time", lambda: midnight + loop.time()))
        stack.enter_context(
            patch.multiple(MaintenanceThread, start=start, _run_loop=run_after_stop)
        )
        stack.enter_context(patch.object(reservation, "_POLL_INTERVAL", _BUDGET_POLL_INTERVAL))
        yield
