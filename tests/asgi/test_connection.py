"""`ClientConnection.watch` beside an app that awaits `receive` itself."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from payonce.asgi import connection
from payonce.asgi.connection import ClientConnection
from tests.asgi.harness import async_wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture
def messages():
    return asyncio.Queue()


@pytest.fixture
async def client(messages, monkeypatch):
    """A connection whose body the app has already received."""
    monkeypatch.setattr(connection, "_WATCH_DELAY_SECONDS", 0.001)
    messages.put_nowait({"type": "http.request", "body": b"{}"})
    client = ClientConnection(messages.get, 100, Mock())
    await client.read_body(b"2", is_authenticated=True)
    await client.receive()
    yield client
    client.close()


async def start_app_listener(client, on_disconnect):
    """Return after the timer of `watch` has expired."""
    listener = asyncio.create_task(client.receive())
    await asyncio.sleep(0)
    client.watch(on_disconnect)
    await asyncio.sleep(0.02)
    return listener


async def test_the_timer_does_not_repeat_while_the_app_listens(client, monkeypatch):
    start_watcher = Mock(wraps=client._start_watcher)
    monkeypatch.setattr(client, "_start_watcher", start_watcher)
    listener = await start_app_listener(client, AsyncMock())
    listener.cancel()
    assert start_watcher.call_count == 1


async def test_a_disconnect_is_detected_after_the_app_cancels_its_receive(client, messages):
    on_disconnect = AsyncMock()
    listener = await start_app_listener(client, on_disconnect)
    listener.cancel()
    await asyncio.wait([listener])
    messages.put_nowait({"type": "http.disconnect"})
    await async_wait_until(lambda: on_disconnect.await_count)
    assert client.is_disconnected
