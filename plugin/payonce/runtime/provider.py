"""Starts, shares and stops the `Runtime` objects of this process."""

import atexit
import os
import threading
import time
from weakref import WeakSet

from payonce.config.directory import resolve_data_directory
from payonce.config.policy_file import load_policy
from payonce.config.settings import Settings
from payonce.runtime.runtime import Clock, Runtime
from payonce.utils.concurrency import run_in_thread


class RuntimeProvider:
    """Starts its runtime on first use, so each child of a forking server gets its own.

    Providers with equal settings share one runtime, which closes when the last of them stops.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        clock: Clock | None = None,
        *,
        is_middleware: bool = False,
    ) -> None:
        self.settings = Settings() if settings is None else settings
        self.policy = load_policy(self.settings.policy_file)
        self.is_middleware = is_middleware
        self._clock = clock or time.time
        # None before `start`, and after `stop`, `close_all` or a fork.
        self.running: Runtime | None = None

    async def get_runtime(self) -> Runtime:
        return self.running or await run_in_thread(self.start)

    def start(self, *, is_server: bool = True) -> Runtime:
        """Blocks on disk and network I/O. On an event loop, use `get_runtime`."""
        with _start_lock:
            settings = resolve_data_directory(self.settings)
            _runtimes[:] = [runtime for runtime in _runtimes if not runtime.closed]
            runtime = self.running or self._find_shared_runtime(settings)
            if runtime is None:
                self.policy = load_policy(settings.policy_file)
                runtime = Runtime(settings, self.policy, self._clock, is_server=is_server)
                _runtimes.append(runtime)
            self.running = runtime
            _started_providers.add(self)
            return runtime

    def stop(self) -> None:
        with _start_lock:
            runtime = self.running
            self.running = None
            is_shared = any(provider.running is runtime for provider in _started_providers)
            if runtime is not None and not is_shared:
                runtime.close()

    def _find_shared_runtime(self, settings: Settings) -> Runtime | None:
        expected = (settings, settings.is_store_chosen, self.policy, self._clock)
        for runtime in _runtimes:
            actual = (
                runtime.settings,
                runtime.settings.is_store_chosen,
                runtime.policy,
                runtime.clock,
            )
            if actual == expected:
                return runtime
        return None


_runtimes: list[Runtime] = []
_started_providers: WeakSet[RuntimeProvider] = WeakSet()
_start_lock = threading.Lock()


def get_only_runtime() -> Runtime | None:
    """Return this process's runtime, or None if it has none or several."""
    running = [runtime for runtime in _runtimes if not runtime.closed]
    return running[0] if len(running) == 1 else None


def has_middleware() -> bool:
    return any(provider.is_middleware and provider.running for provider in list(_started_providers))


@atexit.register
def close_all() -> None:
    _detach_providers()
    for runtime in _runtimes:
        runtime.close()


def _detach_providers() -> None:
    for provider in list(_started_providers):
        provider.running = None


def _reset_after_fork() -> None:
    global _start_lock
    _start_lock = threading.Lock()
    _detach_providers()
    for runtime in _runtimes:
        if not runtime.closed:
            runtime.reset_after_fork()


os.register_at_fork(after_in_child=_reset_after_fork)
