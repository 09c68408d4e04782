"""A Redis client for one hash slot, shared by every thread and event loop of the process.

A dedicated thread sends all queued calls as one pipeline, in order, and wakes each event loop once
for all its replies. Under concurrency this is faster than redis-py's own clients.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from redis import exceptions

from payonce.backends.redis_node import ConnectHook, RedisNodeConnection
from payonce.backends.redis_scripts import LuaScript, ScriptArgument, ScriptCall
from payonce.backends.redis_url import RedisEndpoint, SentinelEndpoint
from payonce.utils.concurrency import thread_mode
from payonce.utils.errors import StoreError

# A timeout is split into steps, so that a pause of this process consumes only one step.
_TIMEOUT_STEPS = 5
_NO_REPLY = object()

# Runs on the connection's thread for each successful reply, even after the caller's timeout.
ReplyHook = Callable[[Any], None]


class RedisOutOfMemoryError(StoreError):
    """The server rejected a script's first write, so the script changed nothing."""


class _PendingCall:
    reply: Any = _NO_REPLY
    is_sent = False
    is_abandoned = False
    # An asynchronous caller waits on `future`, and a synchronous caller on `lock`.
    loop: asyncio.AbstractEventLoop | None = None
    future: asyncio.Future[None]
    lock: "threading.Lock | None" = None

    def __init__(self, command: ScriptCall, on_reply: ReplyHook | None = None) -> None:
        self.command = command
        self.on_reply = on_reply


class RedisPipelineClient:
    def __init__(
        self,
        endpoint: RedisEndpoint | SentinelEndpoint,
        prefix: str,
        timeout: float,
        free_memory: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """After an out-of-memory error, a call awaits `free_memory` and is retried once."""
        self._free_memory = free_memory
        self.prefix = prefix.encode()
        self._timeout = timeout
        self._connection = RedisNodeConnection(endpoint, self.prefix)
        self._queue: SimpleQueue[list[_PendingCall] | None] = SimpleQueue()
        self._calls_by_loop: dict[asyncio.AbstractEventLoop, list[_PendingCall]] = {}
        self._last_error: StoreError | None = None
        self._is_closed = False
        self._thread = threading.Thread(
            target=self._process_queue, name="payonce-redis", daemon=True
        )
        self._thread.start()

    def build_keys(self, *names: str) -> list[bytes]:
        return [self.prefix + name.encode() for name in names]

    def set_connect_hook(self, hook: ConnectHook) -> None:
        self._connection.on_connect = hook

    async def run_script(
        self,
        script: LuaScript,
        keys: Sequence[bytes],
        *args: ScriptArgument,
        timeout: float | None = None,
        on_reply: ReplyHook | None = None,
    ) -> Any:
        """After a connection error or timeout, this fails fast until `run_probe` succeeds."""
        error = self._last_error
        if error is not None:
            raise StoreError(error.error_code, error)
        command = ScriptCall(script, keys, args)
        try:
            return await self._submit_call(
                _PendingCall(command, on_reply), timeout or self._timeout
            )
        except RedisOutOfMemoryError:
            if self._free_memory is None:
                raise
            with suppress(StoreError):
                await self._free_memory()
        return await self._submit_call(_PendingCall(command, on_reply), timeout or self._timeout)

    async def run_probe(
        self,
        script: LuaScript,
        keys: Sequence[bytes],
        *args: ScriptArgument,
        on_reply: ReplyHook | None = None,
    ) -> Any:
        if self._is_closed:
            raise StoreError("redis_down", "the store is closed")
        return await self._submit_call(
            _PendingCall(ScriptCall(script, keys, args), on_reply), self._timeout
        )

    def send_script(self, script: LuaScript, keys: Sequence[bytes], *args: ScriptArgument) -> None:
        """Queue the script without waiting for its reply. Never raises."""
        if self._last_error is None:
            self._queue.put([_PendingCall(ScriptCall(script, keys, args))])

    def close(self) -> None:
        if not self._is_closed:
            self._mark_closed()
            self._queue.put(None)
            self._thread.join(self._timeout)

    def reset_after_fork(self) -> None:
        # The connection is not closed: its lock may be owned by a thread lost in the fork.
        self._mark_closed()

    def _mark_closed(self) -> None:
        self._is_closed = True
        self._last_error = StoreError("redis_down", "the store is closed")

    async def _submit_call(self, call: _PendingCall, timeout: float) -> Any:
        if thread_mode.is_sync:
            call.lock = lock = threading.Lock()
            lock.acquire()
            self._queue.put([call])
            any(lock.acquire(timeout=timeout / _TIMEOUT_STEPS) for _ in range(_TIMEOUT_STEPS))
        else:
            call.loop = loop = asyncio.get_running_loop()
            self._enqueue_from_loop(call, loop)
            for _ in range(_TIMEOUT_STEPS):
                call.future = loop.create_future()
                timer = loop.call_later(timeout / _TIMEOUT_STEPS, _resolve_futures, (call,))
                try:
                    await call.future
                finally:
                    timer.cancel()
                if call.reply is not _NO_REPLY:
                    break
        reply = call.reply
        if reply is _NO_REPLY:
            # The thread sets `is_sent`, then reads `is_abandoned`: one side sees the other's flag.
            call.is_abandoned = True
            reply = StoreError("redis_timeout", f"no reply in {timeout} s", uncertain=call.is_sent)
            self._last_error = StoreError(reply.error_code, reply)
        if isinstance(reply, StoreError):
            raise reply
        return reply

    def _enqueue_from_loop(self, call: _PendingCall, loop: asyncio.AbstractEventLoop) -> None:
        """Queue one loop iteration's calls together, because waking the thread is expensive."""
        if loop not in self._calls_by_loop:
            self._calls_by_loop[loop] = []
            loop.call_soon(lambda: self._queue.put(self._calls_by_loop.pop(loop)))
        self._calls_by_loop[loop].append(call)

    def _process_queue(self) -> None:
        groups: list[list[_PendingCall] | None] = []
        while None not in groups:
            groups = [self._queue.get()]
            groups += [self._queue.get() for _ in range(self._queue.qsize())]
            calls = [call for group in groups for call in group or () if not call.is_abandoned]
            if calls:
                self._execute_calls(calls)
                _notify_callers(calls)
        self._connection.disconnect()

    def _execute_calls(self, calls: list[_PendingCall]) -> None:
        try:
            self._connection.connect()
            for call in calls:
                call.is_sent = True
            calls = [call for call in calls if not call.is_abandoned]
            if not calls:
                return
            for index, reply in self._connection.execute_pipeline([call.command for call in calls]):
                call = calls[index]
                if not (call.is_abandoned or self._is_closed):
                    self._last_error = None
                if call.on_reply and not isinstance(reply, Exception):
                    call.on_reply(reply)
                call.reply = _convert_reply(reply)
        except Exception as error:
            self._connection.disconnect()
            error_code = _classify_error(error)
            self._last_error = StoreError(error_code, error)
            for call in calls:
                if call.reply is _NO_REPLY:
                    call.reply = StoreError(error_code, error, uncertain=call.is_sent)


def _convert_reply(reply: Any) -> Any:
    if isinstance(reply, exceptions.OutOfMemoryError):
        return RedisOutOfMemoryError("redis_error", reply)
    if isinstance(reply, Exception):
        return StoreError("redis_error", reply)
    return reply


def _classify_error(error: Exception) -> str:
    if isinstance(error, exceptions.TimeoutError):
        return "redis_timeout"
    if isinstance(error, exceptions.AuthenticationError):
        return "redis_error"
    if isinstance(error, exceptions.ConnectionError | OSError):
        return "redis_down"
    return "redis_error"


def _notify_callers(calls: list[_PendingCall]) -> None:
    calls_by_loop: dict[asyncio.AbstractEventLoop, list[_PendingCall]] = {}
    for call in calls:
        if call.loop is not None:
            calls_by_loop.setdefault(call.loop, []).append(call)
        elif call.lock is not None:
            call.lock.release()
    for loop, loop_calls in calls_by_loop.items():
        # Raises RuntimeError if the loop has closed.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(_resolve_futures, loop_calls)


def _resolve_futures(calls: Sequence[_PendingCall]) -> None:
    for call in calls:
        if not call.future.done():
            call.future.set_result(None)
