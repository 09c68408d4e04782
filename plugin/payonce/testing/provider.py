"""The mock provider."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Self

from .calls import Call
from .connection import Message, MockClientDisconnected, MockConnection, Receive, ReleaseEvent, Send
from .mock_response import MockResponse, build_response
from .prompt_cache import MockPromptCache
from .replies import HttpReply, build_json_reply, build_rejection, render_reply
from .response_store import MockResponseStore, build_incomplete_response
from .scripts import BehaviourScript, MockBehaviour, consume_script
from .server import serve
from .wire import interactions, responses

_STORED_FORMATS = {
    "openai_responses": responses.build_body,
    "gemini_interactions": interactions.build_body,
}
_MIN_CACHED_TOKENS = 1024
_MIN_CACHED_BYTES = 4096
_MODELS = {
    "object": "list",
    "data": [{"id": "stand-in", "object": "model", "created": 0, "owned_by": "payonce"}],
}


class Provider:
    """A mock model provider that counts its calls and fails as scripted.

    It is an ASGI app, and in a `with` block it serves itself at `url`. With `record=False`, calls
    are counted but `calls` stays empty. With `caches_prompts`, a request of 4 KiB or more behaves
    as with `prompt_cache=1024` unless its script sets another value. `clock` expires those entries.
    """

    def __init__(
        self,
        *,
        record: bool = True,
        caches_prompts: bool = False,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.calls: list[Call] = []
        self._record = record
        self._caches_prompts = caches_prompts
        self._clock = clock
        self._counts: Counter[str | None] = Counter()
        self._serial = 0
        self._scripts: list[BehaviourScript] = []
        self._cache = MockPromptCache(self._clock)
        self._stored = MockResponseStore()
        self._release_event = ReleaseEvent()
        self._lock = threading.Condition()
        self._exit_stack = ExitStack()
        self._url: str | None = None

    @property
    def url(self) -> str:
        if self._url is None:
            raise RuntimeError("a Provider has a URL only inside its `with` block")
        return self._url

    def __enter__(self) -> Self:
        self._url = self._exit_stack.enter_context(serve(self))
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()
        self._exit_stack.close()
        self._url = None

    def script(self, model: str | None = None, times: int | None = None, **behaviour: Any) -> None:
        """Set a `MockBehaviour` for the next `times` calls to `model`; None means all, or any.

        Scripts do not combine: the earliest match with remaining calls is used.
        """
        if times is not None and times < 0:
            raise ValueError("times must not be negative")
        with self._lock:
            self._scripts.append(BehaviourScript(model, times, MockBehaviour(**behaviour)))

    def count(self, model: str | None = None) -> int:
        with self._lock:
            return self._counts.total() if model is None else self._counts[model]

    def wait_for(self, n: int, timeout: float = 30) -> None:
        """Block until `n` calls have arrived. From async code, use `asyncio.to_thread`."""
        with self._lock:
            if not self._lock.wait_for(lambda: self.count() >= n, timeout):
                raise TimeoutError(f"{self.count()} of {n} calls arrived within {timeout} s")

    def release(self) -> None:
        """End the hangs, stalls and delays of current calls. Later calls follow their script."""
        with self._lock:
            release_event = self._release_event
            self._release_event = ReleaseEvent()
        release_event.set()

    def reset(self) -> None:
        """Release and clear all calls, scripts and cached prefixes. Serial numbers continue."""
        with self._lock:
            self.calls.clear()
            self._counts.clear()
            self._scripts.clear()
            self._cache = MockPromptCache(self._clock)
            self._stored = MockResponseStore()
            self.release()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for phase in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{phase}.complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["method"] == "POST" and not scope["path"].endswith("/cancel"):
            with suppress(MockClientDisconnected):
                await self._handle_call(MockConnection(scope, receive, send))
        else:
            reply = self._handle_lookup(scope["method"], scope["path"])
            await MockConnection(scope, receive, send).send_reply(reply, self._release_event)

    async def _handle_call(self, connection: MockConnection) -> None:
        call = await connection.read_call()
        with self._lock:
            self._serial += 1
            self._counts[call.model] += 1
            if self._record:
                self.calls.append(call)
            # Read under the lock, so that a `release` directly after `wait_for` is not missed.
            release_event = self._release_event
            serial = self._serial
            behaviour = consume_script(self._scripts, call.model)
            self._lock.notify_all()

        is_cached = self._caches_prompts and len(call.raw) >= _MIN_CACHED_BYTES
        if is_cached and behaviour.prompt_cache is None:
            behaviour = replace(behaviour, prompt_cache=_MIN_CACHED_TOKENS)
        if behaviour.hang or behaviour.delay:
            await connection.wait_for_release(
                release_event, None if behaviour.hang else behaviour.delay
            )
        reply = build_rejection(call, behaviour)
        if reply is None:
            reply = self._build_success_reply(build_response(call, behaviour, serial, self._cache))
        headers = {
            "x-request-id": f"req_{serial}",
            "x-ratelimit-remaining-requests": str(9999 - serial % 9999),
            "set-cookie": f"__cf_bm={serial}; Path=/",
        }
        await connection.send_reply(
            reply.add_headers(headers | (behaviour.headers or {})), release_event
        )

    def _build_success_reply(self, response: MockResponse) -> HttpReply:
        in_background = response.request.get("background") is True
        build_body = _STORED_FORMATS.get(response.call.family or "")
        if build_body and (self._record or in_background):
            result = build_body(response)
            with self._lock:
                self._stored.store_response(result, response.behaviour.polls)
            if in_background and not response.call.streamed:
                return build_json_reply(200, build_incomplete_response(result, "queued"))
        return render_reply(response)

    def _handle_lookup(self, method: str, path: str) -> HttpReply:
        if method == "GET" and path.endswith("/models"):
            return build_json_reply(200, _MODELS)
        with self._lock:
            stored = self._stored.handle_request(method, path)
        if stored is None:
            return build_json_reply(404, {"error": {"message": "No such endpoint."}})
        return build_json_reply(200, stored)
