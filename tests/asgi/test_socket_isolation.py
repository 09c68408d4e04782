"""In observe mode, an exception while a client's message is metered does not fail its WebSocket."""

import json
from types import SimpleNamespace

from payonce import PayOnceMiddleware, Settings
from payonce.asgi.sockets.session import SocketSession
from payonce.litellm import isolation
from payonce.litellm.proxy.middleware import IsolatedProxyMiddleware


async def test_every_message_reaches_the_proxy_once_if_metering_raises(tmp_path, monkeypatch):
    messages = [{"type": "websocket.receive", "text": json.dumps({"index": n})} for n in range(3)]
    unread, received, metered = list(messages), [], []

    async def raise_error(session, content):
        metered.append(content)
        raise ZeroDivisionError

    async def run_proxy(scope, receive, send):
        received.extend([await receive() for _ in messages])

    async def receive_message():
        return unread.pop(0)

    plugin = PayOnceMiddleware(
        run_proxy, settings=Settings(dir=tmp_path, mode="observe")
    ).runtime_provider
    monkeypatch.setattr(
        isolation, "get_active_callback", lambda: SimpleNamespace(runtime_provider=plugin)
    )
    monkeypatch.setattr(SocketSession, "_admit_message", raise_error)
    layer = IsolatedProxyMiddleware(run_proxy, plugin, lambda: True)
    await layer({"type": "websocket", "path": "/v1/responses"}, receive_message, None)
    assert received == messages
    assert metered[0] == {"index": 0}
