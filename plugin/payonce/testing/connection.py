"""The mock provider's ASGI I/O: reading a request, waiting, and sending the reply."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import Future
from typing import Any

from .calls import Call, parse_call
from .replies import HttpReply
from .server import ConnectionCut

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class MockClientDisconnected(Exception):
    pass


class ReleaseEvent:
    """A one-shot event that any thread can set and any event loop can await."""

    def __init__(self) -> None:
        self.future: Future[None] = Future()
        # A running future cannot be cancelled, so one waiter's timeout does not affect the others.
        self.future.set_running_or_notify_cancel()

    def set(self) -> None:
        self.future.set_result(None)


class MockConnection:
    def __init__(self, scope: Message, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send

    async def read_call(self) -> Call:
        parts = []
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise MockClientDisconnected
            parts.append(message.get("body", b""))
            if not message.get("more_body"):
                break
        scope = self._scope
        headers = {k.decode("latin-1").lower(): v.decode("latin-1") for k, v in scope["headers"]}
        query = scope.get("query_string", b"").decode("latin-1")
        return parse_call(scope["path"], query, headers, b"".join(parts))

    async def wait_for_release(
        self, release_event: ReleaseEvent, timeout: float | None = None
    ) -> None:
        released = asyncio.wrap_future(release_event.future)
        disconnected = asyncio.ensure_future(self._wait_for_disconnect())
        try:
            done, _ = await asyncio.wait(
                (released, disconnected), timeout=timeout, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            released.cancel()
            disconnected.cancel()
        if disconnected in done:
            raise MockClientDisconnected

    async def _wait_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            await asyncio.sleep(0.01)

    async def send_reply(self, reply: HttpReply, release_event: ReleaseEvent) -> None:
        headers = [(name.encode(), value.encode()) for name, value in reply.headers.items()]
        send = self._send
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        chunks = reply.chunks[: reply.abort_index]
        pause_index = None if reply.pause_index is None else min(reply.pause_index, len(chunks))
        if reply.abort_index is not None or pause_index == len(chunks):
            chunks.append(b"")
        for index, chunk in enumerate(chunks):
            if index == pause_index:
                await self.wait_for_release(release_event)
            is_last = index == len(chunks) - 1
            if is_last and reply.abort_index is not None:
                raise ConnectionCut("the mock provider was scripted to drop the connection")
            await send({"type": "http.response.body", "body": chunk, "more_body": not is_last})
