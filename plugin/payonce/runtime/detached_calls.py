"""Calls that continue after their client has disconnected, so that their usage is reported."""

import asyncio
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType

MAX_DETACHED_CALLS_PER_TENANT = 16


class DetachedCall:
    """The interval during which a disconnect is withheld from the host.

    `on_end` is called once on the current event loop, after `timeout` seconds or after `end`.
    """

    def __init__(self, timeout: float, on_end: Callable[[], None]) -> None:
        self.is_active = True
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()
        self._timer = self._loop.call_later(timeout, self.end)

    def end(self) -> None:
        """Safe to call repeatedly, from any thread and from a signal handler."""
        self.is_active = False
        # A closed event loop raises RuntimeError, and has no waiter to notify.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._notify_waiters)

    async def wait_until_ended(self) -> None:
        await self._ended.wait()

    def _notify_waiters(self) -> None:
        if not self._ended.is_set():
            self._timer.cancel()
            self._ended.set()
            self._on_end()


class DetachedCalls:
    """The detached calls of one worker, which bounds their number and ends them at shutdown."""

    def __init__(self) -> None:
        self._tenant_by_call: dict[DetachedCall, str | None] = {}
        self._is_shutting_down = False
        self._has_signal_handlers = False

    def start_call(
        self, tenant: str | None, timeout: float, on_end: Callable[[], None]
    ) -> DetachedCall | None:
        """Return None if `tenant` is at its limit or the server is shutting down."""
        self.install_signal_handlers()
        call_count = list(self._tenant_by_call.values()).count(tenant)
        if self._is_shutting_down or call_count >= MAX_DETACHED_CALLS_PER_TENANT:
            return None

        def remove_call() -> None:
            del self._tenant_by_call[call]
            on_end()

        call = DetachedCall(timeout, remove_call)
        self._tenant_by_call[call] = tenant
        return call

    def end_all_calls(self) -> None:
        for call in list(self._tenant_by_call):
            call.end()

    def install_signal_handlers(self) -> None:
        """Chain onto the server's SIGINT and SIGTERM handlers.

        Servers wait for running requests before they send `lifespan.shutdown`, so the signal is
        the only notice of a shutdown that a detached call would otherwise delay.
        """
        if self._has_signal_handlers or threading.current_thread() is not threading.main_thread():
            return
        self._has_signal_handlers = True
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            server_handler = signal.getsignal(signal_number)
            if callable(server_handler):
                signal.signal(signal_number, partial(self._handle_signal, server_handler))

    def _handle_signal(
        self,
        server_handler: Callable[[int, FrameType | None], object],
        signal_number: int,
        frame: FrameType | None,
    ) -> None:
        self._is_shutting_down = True
        self.end_all_calls()
        server_handler(signal_number, frame)
