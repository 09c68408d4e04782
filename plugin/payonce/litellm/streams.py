"""Intercepts reads of a LiteLLM stream, which remains an instance of its original class."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from contextvars import Token
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

from payonce.litellm.isolation import bind_isolation, isolate_hook
from payonce.utils.concurrency import run_sync, suspend_sync_mode


class StreamObserver(Protocol):
    def activate(self) -> Token[Any]:
        """Called before each read, since LiteLLM may call the provider only then."""

    def deactivate(self, token: Token[Any]) -> None: ...

    def on_chunk(self, chunk: object) -> None: ...

    def get_drain_timeout(self) -> float:
        """Seconds for which a stream that is closed early should be read first, or 0."""

    async def on_end(self, error: BaseException | None) -> None: ...


class _StreamHandlers(NamedTuple):
    """Each handler receives the stream's original method. `on_close` gets `__anext__` or None."""

    read: Callable[..., Any]
    fetch: Callable[..., Any]
    on_close: Callable[..., Any]


def is_stream(result: object) -> bool:
    return isinstance(result, (AsyncIterator, Iterator))


def observe_stream(stream: Any, observer: StreamObserver) -> Any:
    is_reading = False

    @bind_isolation
    async def read(source: Callable[[], Any]) -> Any:
        nonlocal is_reading
        try:
            is_reading = True
            token = observer.activate()
            try:
                chunk = await source()
            finally:
                observer.deactivate(token)
        except BaseException as error:
            await observer.on_end(None if isinstance(error, StopAsyncIteration) else error)
            raise
        finally:
            is_reading = False
        observer.on_chunk(chunk)
        return chunk

    @bind_isolation
    async def fetch(source: Callable[[], Any]) -> Any:
        """A Router may open a lazy stream before anyone reads it."""
        if is_reading:
            return await source()
        try:
            token = observer.activate()
            try:
                return await source()
            finally:
                observer.deactivate(token)
        except BaseException as error:
            await observer.on_end(error)
            raise

    @isolate_hook
    async def on_close(source: Callable[[], Any] | None) -> None:
        # A stream also closes itself during its final read, which reports the end.
        if is_reading:
            return
        if source is not None and (timeout := observer.get_drain_timeout()):
            # `read` reports the stream's end, an error or the timeout to the observer.
            with suppress(Exception):
                async with asyncio.timeout(timeout):
                    while True:
                        await read(source)
        await observer.on_end(GeneratorExit())

    return _intercept_stream(stream, _StreamHandlers(read, fetch, on_close))


def replace_chunks(stream: Any, chunks: Iterator[object], is_last: Callable[[object], bool]) -> Any:
    """Yield `chunks` instead of the stream's own, which are consumed only so that LiteLLM logs."""

    async def read(source: Callable[[], Any]) -> Any:
        chunk = next(chunks, None)
        if chunk is None or is_last(chunk):
            with suppress(StopAsyncIteration):
                while True:
                    await source()
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    return _intercept_stream(stream, _StreamHandlers(read, _call_source, _ignore_close))


async def _call_source(source: Callable[[], Any]) -> Any:
    return await source()


async def _ignore_close(source: object) -> None:
    pass


def _intercept_stream(stream: Any, handlers: _StreamHandlers) -> Any:
    if inspect.isasyncgen(stream):
        stream = _AsyncGeneratorWrapper(stream)
    elif inspect.isgenerator(stream):
        stream = _GeneratorWrapper(stream)
    # Each interception has its own subclass and attribute, so that they can be nested.
    subclass = _create_subclass(stream.__class__)
    setattr(stream, subclass.__dict__["_handlers_attribute"], handlers)
    stream.__class__ = subclass
    return stream


@cache
def _create_subclass(base: Any) -> type:
    attribute = f"_payonce_handlers_{len(base.__mro__)}"

    def read_async(self: Any) -> Any:
        return getattr(self, attribute).read(partial(base.__anext__, self))

    def read_sync(self: Any) -> Any:
        async def source() -> Any:
            try:
                with suspend_sync_mode():
                    return base.__next__(self)
            except StopIteration:
                raise StopAsyncIteration from None

        try:
            return run_sync(getattr(self, attribute).read(source))
        except StopAsyncIteration:
            raise StopIteration from None

    async def aclose(self: Any) -> None:
        try:
            await getattr(self, attribute).on_close(lambda: base.__anext__(self))
        finally:
            await base.aclose(self)

    def close(self: Any) -> None:
        base.close(self)
        run_sync(getattr(self, attribute).on_close(None))

    async def fetch_stream(self: Any) -> Any:
        return await getattr(self, attribute).fetch(lambda: base.fetch_stream(self))

    def fetch_sync_stream(self: Any) -> Any:
        async def source() -> Any:
            with suspend_sync_mode():
                return base.fetch_sync_stream(self)

        return run_sync(getattr(self, attribute).fetch(source))

    methods = {"__anext__": read_async, "__next__": read_sync, "aclose": aclose, "close": close}
    methods |= {"fetch_stream": fetch_stream, "fetch_sync_stream": fetch_sync_stream}
    overrides = {name: method for name, method in methods.items() if hasattr(base, name)}
    return type(
        base.__name__,
        (base,),
        {**overrides, "_handlers_attribute": attribute, "__module__": base.__module__},
    )


class _AsyncGeneratorWrapper:
    def __init__(self, source: Any) -> None:
        self._source = source

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        return await anext(self._source)

    async def aclose(self) -> None:
        await self._source.aclose()


class _GeneratorWrapper:
    def __init__(self, source: Any) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._source)


def hide_usage(stream: Any) -> None:
    """Suppress the usage chunk, which payonce requested and the caller did not."""
    for wrapper in (stream, getattr(stream, "completion_stream", None)):
        if wrapper is not None and hasattr(wrapper, "stream_options"):
            wrapper.stream_options = None
            wrapper.send_stream_usage = False
