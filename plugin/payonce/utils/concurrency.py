"""Waiting primitives that work with and without an event loop.

The core is written once, as coroutines that wait only through this module. `run_sync` runs them
for a synchronous caller by switching the thread to sync mode, where these primitives block.
"""

__lazy_modules__ = ["asyncio"]

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class _ThreadMode(threading.local):
    is_sync = False


thread_mode = _ThreadMode()


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    previous_mode, thread_mode.is_sync = thread_mode.is_sync, True
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        thread_mode.is_sync = previous_mode
    coroutine.close()
    raise RuntimeError("a coroutine passed to run_sync awaited an event loop")


@contextmanager
def suspend_sync_mode() -> Iterator[None]:
    """Leave sync mode to call a host's synchronous code, which may run its own event loop."""
    previous_mode, thread_mode.is_sync = thread_mode.is_sync, False
    try:
        yield
    finally:
        thread_mode.is_sync = previous_mode


async def sleep(seconds: float) -> None:
    if thread_mode.is_sync:
        time.sleep(seconds)
    else:
        await asyncio.sleep(seconds)


async def run_in_thread(function: Callable[..., T], *args: Any, pool: Executor | None = None) -> T:
    if thread_mode.is_sync:
        return function(*args)
    return await asyncio.get_running_loop().run_in_executor(pool, function, *args)


async def wait_for_future(future: Future[Any], timeout: float) -> None:
    """Return when `future` is done or after `timeout` seconds, without cancelling it."""
    if thread_mode.is_sync:
        wait([future], timeout)
        return
    # One wrapper for each loop. A wrapper for each call would accumulate callbacks on `future`.
    loop = asyncio.get_running_loop()
    wrappers = vars(future).setdefault("wrappers", {})
    if loop not in wrappers:
        wrappers[loop] = asyncio.wrap_future(future)
    await asyncio.wait([wrappers[loop]], timeout=timeout)


def would_block_event_loop() -> bool:
    """Whether this thread is in sync mode and also runs an event loop."""
    if not thread_mode.is_sync:
        return False
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
