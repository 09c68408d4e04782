"""`payonce.attempt` on routes that the middleware does not meter, under uvicorn."""

import json
import socket
from urllib.parse import urlsplit

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

import payonce
from payonce.testing import serve
from tests.asgi.harness import CHAT
from tests.support import build_chat_body, read_records

pytestmark = pytest.mark.slow

COMPLETION = {
    "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 1, "completion_tokens": 5},
}


async def call_model(request=None):
    async with payonce.attempt(build_chat_body(), provider="openai", model="gpt-4o") as attempt:
        attempt.finish(200, COMPLETION)
    return JSONResponse(COMPLETION)


async def call_model_in_socket(websocket):
    if "accept" in websocket.query_params:
        await websocket.accept()
    await call_model()


def serve_app(directory, **settings):
    routes = [Route(path, call_model, methods=["POST"]) for path in (CHAT, "/ask")]
    routes += [WebSocketRoute(path, call_model_in_socket) for path in ("/ask", "/v1/responses")]
    settings = payonce.Settings(dir=directory, **settings)
    return serve(payonce.PayOnceMiddleware(Starlette(routes=routes), settings=settings))


@pytest.mark.parametrize("path", ["/ask", "/v1/responses"])
def test_an_uncaught_refusal_denies_the_handshake(tmp_path, path):
    with (
        serve_app(tmp_path, budget_total="0.00001") as url,
        pytest.raises(InvalidStatus) as raised,
    ):
        connect(url.replace("http", "ws") + path, proxy=None)
    response = raised.value.response
    assert response.status_code == 402
    assert json.loads(response.body)["error"]["code"] == "budget_exceeded"


@pytest.mark.parametrize("path", ["/ask", "/v1/responses"])
def test_an_uncaught_refusal_is_an_error_event_on_an_open_socket(tmp_path, path):
    with (
        serve_app(tmp_path, budget_total="0.00001") as url,
        connect(f"{url.replace('http', 'ws')}{path}?accept", proxy=None) as websocket,
    ):
        event = json.loads(websocket.recv(30))
        with pytest.raises(ConnectionClosedError) as raised:
            websocket.recv(30)
    assert (event["type"], event["status"], event["error"]["budget"]) == ("error", 402, "total")
    assert (raised.value.rcvd.code, raised.value.rcvd.reason) == (1008, "budget_exceeded")


def test_a_request_does_not_inherit_the_previous_tenant_of_its_connection(tmp_path):
    body = json.dumps(build_chat_body())
    pipelined_requests = (
        f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer sk-alice\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}"
        "POST /ask HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer sk-bob\r\n"
        "Content-Length: 0\r\nConnection: close\r\n\r\n"
    )
    with (
        serve_app(tmp_path) as url,
        socket.create_connection(("127.0.0.1", urlsplit(url).port), 30) as connection,
        connection.makefile("rb") as responses,
    ):
        connection.sendall(pipelined_requests.encode())
        assert responses.read().count(b"200 OK") == 2
    tenants = [attempt.get("tenant") for attempt in read_records(tmp_path, "attempt", at_least=2)]
    assert [tenant is None for tenant in tenants] == [False, True]
