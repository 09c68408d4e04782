"""Requests and responses through the relay, and the settlement of calls that fail."""

import asyncio
import gzip
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import openai
import pytest
from msgspec.json import encode
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route, WebSocketRoute
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from payonce import PayOnceMiddleware, Settings
from payonce.sidecar.address import UpstreamAddress
from payonce.sidecar.relay import RelayApp
from payonce.testing import serve
from payonce.utils.errors import ConfigError
from tests.asgi.harness import CHAT, get_outcome
from tests.redis_server import HOST, find_free_ports, wait_until
from tests.support import ADMIN, build_auth_headers, build_chat_body, read_records

pytestmark = pytest.mark.slow

METHODS = ["GET", "POST", "PUT", "DELETE", "PATCH", "OPTIONS"]


def create_app(endpoint):
    return Starlette(routes=[Route("/{path:path}", endpoint, methods=METHODS)])


async def send_request_echo(request: Request):
    target = request.scope["raw_path"] + b"?" + request.scope["query_string"]
    observed = {
        "method": request.method,
        "target": target.decode(),
        "headers": dict(request.headers),
    }
    return JSONResponse(observed | {"body": (await request.body()).hex()})


def test_the_official_sdk_gets_a_miss_a_hit_and_a_stream(open_relay, provider, tmp_path):
    client = openai.OpenAI(base_url=f"{open_relay(provider.url).base_url}/v1", api_key="none")
    first, second = (client.chat.completions.create(**build_chat_body()) for _ in range(2))
    assert first == second and provider.count() == 1
    chunks = client.chat.completions.create(**build_chat_body(stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks).startswith("Answer")
    attempts = read_records(tmp_path, "attempt", at_least=2)
    assert [attempt["settlement_state"] for attempt in attempts] == ["settled", "settled"]


def test_max_forwards_is_decremented_and_obeyed(open_relay):
    client = open_relay(create_app(send_request_echo))
    forwarded = client.options("/", headers={"max-forwards": "2"})
    assert forwarded.json()["headers"]["max-forwards"] == "1"
    local = client.options("/", headers={"max-forwards": "0"})
    assert (local.status_code, local.content) == (200, b"")


def test_gateways_with_different_upstreams_share_no_entries(open_relay, provider):
    clients = [open_relay(url) for url in (provider.url, f"{provider.url}/other", provider.url)]
    outcomes = [get_outcome(client.post(CHAT, json=build_chat_body())) for client in clients]
    assert outcomes == ["miss", "miss", "hit"]


@pytest.mark.parametrize("method", METHODS)
def test_a_request_is_forwarded_unchanged(open_relay, method):
    client = open_relay(create_app(send_request_echo))
    target = "/files/a%2Fb//c%20d?x=%7B1%7D&x=2+3&empty"
    headers = {"x-name": "Zoë".encode(), "cookie": "a=1", "connection": "x-hop", "x-hop": "1"}
    request = httpx.Request(
        method, f"{client.base_url}{target}", headers=headers, content=b"\0\xff"
    )
    observed = client.send(request).json()
    assert (observed["method"], observed["target"], observed["body"]) == (method, target, "00ff")
    assert observed["headers"].pop("host") != client.base_url.netloc.decode()
    name = "Zoë".encode().decode("latin-1")
    assert observed["headers"].pop("via") == "1.1 payonce"
    assert observed["headers"] == {"x-name": name, "cookie": "a=1", "content-length": "2"}


def test_a_large_chunked_upload_is_forwarded_completely(open_relay):
    parts = [bytes([number]) * 100_000 for number in range(20)]
    observed = (
        open_relay(create_app(send_request_echo)).post("/v1/files", content=iter(parts)).json()
    )
    assert bytes.fromhex(observed["body"]) == b"".join(parts)


def test_a_response_is_relayed_unchanged(open_relay):
    compressed = gzip.compress(b"text")

    async def send_compressed_response(request):
        response = Response(compressed, 418, {"content-encoding": "gzip"})
        response.set_cookie("a", "1")
        response.set_cookie("b", "2")
        return response

    client = open_relay(create_app(send_compressed_response))
    with client.stream("GET", "/") as response:
        assert (response.status_code, b"".join(response.iter_raw())) == (418, compressed)
    assert len(response.headers.get_list("set-cookie")) == 2
    assert client.head("/").headers["content-length"] == str(len(compressed))


def test_a_304_with_a_content_length_is_relayed(open_relay, stack, caplog):
    class NotModifiedHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(304)
            self.send_header("content-length", "1000")
            self.end_headers()

    server = stack.enter_context(HTTPServer((HOST, 0), NotModifiedHandler))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    stack.callback(server.shutdown)
    client = open_relay(f"http://{HOST}:{server.server_port}")
    assert [client.get("/index.html").status_code for _ in range(2)] == [304, 304]
    assert "Exception" not in caplog.text


@pytest.mark.parametrize(("server", "connections"), [("llama.cpp", 3), ("other", 1)])
def test_connections_are_reused_except_to_llama_cpp(open_relay, server, connections):
    async def get_client_port(request):
        response = JSONResponse(request.client.port)
        response.raw_headers.append((b"server", server.encode()))
        return response

    client = open_relay(create_app(get_client_port))
    assert len({client.get("/").json() for _ in range(3)}) == connections


def test_a_redirect_is_not_followed_and_a_cookie_is_not_stored(open_relay):
    observed = []

    async def redirect(request):
        observed.append((request.url.path, request.headers.get("cookie")))
        return Response(None, 307, {"location": "/elsewhere", "set-cookie": "session=alice"})

    client = open_relay(create_app(redirect))
    observed.clear()
    for _ in range(2):
        assert httpx.get(f"{client.base_url}/here").headers["location"] == "/elsewhere"
    assert observed == [("/here", None)] * 2


@pytest.mark.parametrize(
    ("base", "path", "expected"),
    [
        ("/", "/v1/models", "/v1/models"),
        ("/v1", "/v1/models", "/v1/models"),
        ("/v1/", "/models", "/v1/models"),
        ("/openai/v1", "/v1/models", "/openai/v1/models"),
        ("/openai", "/v1/models", "/openai/v1/models"),
        ("", "//other/x", "//other/x"),
        ("", "@other/x", "/@other/x"),
    ],
)
def test_the_request_path_is_appended_to_the_upstream_path(base, path, expected):
    scope = {"raw_path": path.encode(), "query_string": b""}
    url = UpstreamAddress(f" HTTP://127.0.0.1:9{base}\r\n").build_url(scope)
    assert (url.host, url.port, url.raw_path) == (HOST, 9, expected)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "localhost:8080",
        "ftp://x",
        "http://",
        "http://x:port",
        "http://u:secret@x",
        "http://x?a",
    ],
)
def test_an_invalid_upstream_url_is_rejected_without_exposing_its_password(url):
    with pytest.raises(ConfigError) as error:
        UpstreamAddress(url)
    assert "secret" not in str(error.value)


def test_an_upstream_that_is_down_gives_502_and_releases_the_reservation(open_relay, tmp_path):
    client = open_relay(f"http://{HOST}:{find_free_ports(1)[0]}", budget_total=1)
    response = client.post(CHAT, json=build_chat_body(), headers=build_auth_headers("sk-a"))
    assert (response.status_code, response.json()["error"]["code"]) == (502, "upstream_unreachable")
    (attempt,) = read_records(tmp_path, "attempt", at_least=1)
    assert attempt["settlement_state"] == "released"
    budget = client.get("/api/config/budget", headers=ADMIN).json()["data"]
    assert (budget["held"], budget["pending"], budget["spent"]) == ("0", "0", "0")
    assert client.get("/v1/models").status_code == 502


def test_a_dropped_call_is_not_sent_again_and_stays_pending(open_relay, stack, tmp_path):
    listener = stack.enter_context(socket.create_server((HOST, 0)))
    request_lines = []

    def drop_connections():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    request_lines.append(connection.recv(65536).split(b" HTTP/")[0].decode())

    threading.Thread(target=drop_connections, daemon=True).start()
    client = open_relay(f"http://{HOST}:{listener.getsockname()[1]}")
    request_lines.clear()
    assert (
        client.post(CHAT, json=build_chat_body(), headers=build_auth_headers("sk-a")).status_code
        == 502
    )
    assert client.delete("/v1/files/1").json()["error"]["code"] == "upstream_failed"
    assert request_lines == [f"POST {CHAT}", "DELETE /v1/files/1"]
    assert read_records(tmp_path, "attempt", at_least=1)[0]["settlement_state"] == "pending"


def test_a_truncated_response_is_relayed_truncated_and_not_stored(open_relay, provider):
    client = open_relay(provider.url, cache_skip_streaming=False)
    provider.script(times=1, cut_after=2)
    with pytest.raises(httpx.RemoteProtocolError):
        client.post(CHAT, json=build_chat_body(stream=True))
    assert [
        get_outcome(client.post(CHAT, json=build_chat_body(stream=True))) for _ in range(2)
    ] == ["miss", "hit"]


def test_a_stream_succeeds_if_the_upstream_rejects_stream_options(open_relay, provider):
    provider.script(reject_fields=("stream_options",))
    response = open_relay(provider.url).post(CHAT, json=build_chat_body(stream=True))
    assert response.status_code == 200 and response.text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("streams", [False, True])
def test_the_upstream_call_is_cancelled_when_the_client_disconnects(open_relay, tmp_path, streams):
    started, ended = threading.Event(), threading.Event()

    async def yield_event_then_block():
        try:
            yield 'data: {"choices": [{"index": 0, "delta": {"content": "Hi"}}]}\n\n'
            await asyncio.Event().wait()
        finally:
            ended.set()

    async def wait_for_disconnect(request):
        if b"messages" not in await request.body():
            return Response(None, 400)
        started.set()
        if streams:
            return StreamingResponse(yield_event_then_block(), media_type="text/event-stream")
        await request.receive()
        ended.set()
        return Response()

    client = open_relay(create_app(wait_for_disconnect), budget_total=1, on_disconnect="cancel")
    request = httpx.Request("POST", "/", json=build_chat_body(stream=streams))
    with socket.create_connection((HOST, client.base_url.port), 30) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(request.content)}\r\n\r\n"
        connection.sendall(head.encode() + request.content)
        assert started.wait(30)
        received = b""
        while streams and b'"Hi"' not in received:
            received += connection.recv(65536)
    assert ended.wait(30)
    (attempt,) = read_records(tmp_path, "attempt", at_least=1)
    assert (attempt["settlement_state"], attempt["error_class"]) == ("pending", "disconnected")


@pytest.mark.parametrize("budget", [None, 10])
def test_a_disconnect_before_the_upstream_call_releases_the_attempt(provider, tmp_path, budget):
    relay = RelayApp(UpstreamAddress(provider.url))
    app = PayOnceMiddleware(relay, settings=Settings(dir=tmp_path, budget_total=budget))
    messages = [
        {"type": "http.disconnect"},
        {"type": "http.request", "body": encode(build_chat_body())},
    ]
    scope = {"type": "http", "method": "POST", "path": CHAT, "raw_path": CHAT.encode()}

    async def receive():
        return messages.pop() if len(messages) > 1 else messages[0]

    async def send(message):
        pass

    async def disconnect_immediately():
        await app(scope | {"query_string": b"", "headers": []}, receive, send)
        await relay({"type": "lifespan"}, receive, send)

    asyncio.run(disconnect_immediately())
    (attempt,) = read_records(tmp_path, "attempt", at_least=1)
    assert (attempt["settlement_state"], provider.count()) == ("released", 0)


def test_a_partial_upload_reaches_the_upstream_as_a_disconnect(open_relay):
    events = []

    async def store(request):
        try:
            async for _ in request.stream():
                events.append("part")
            events.append("complete")
        except ClientDisconnect:
            events.append("disconnected")
        return Response()

    client = open_relay(create_app(store))
    events.clear()
    with socket.create_connection((HOST, client.base_url.port)) as connection:
        connection.sendall(b"PUT /f HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n")
        connection.sendall(b"4\r\nhalf\r\n")
        wait_until(lambda: events)
    wait_until(lambda: events[-1] != "part")
    assert events[-1] == "disconnected"


def test_websocket_messages_denials_and_close_codes_are_relayed(open_relay, stack):
    async def handle_socket(websocket):
        if websocket.url.path == "/moved":
            return await websocket.send_denial_response(Response(None, 307, {"location": "/live"}))
        if websocket.headers.get("authorization") != "Bearer sk-a":
            return await websocket.send_denial_response(Response(None, 401))
        await websocket.accept("realtime")
        await websocket.send_text((await websocket.receive_text()).upper())
        await websocket.send_bytes((await websocket.receive_bytes())[::-1])
        return await websocket.close(4001, "done")

    upstream = stack.enter_context(
        serve(Starlette(routes=[WebSocketRoute("/{name}", handle_socket)]))
    )
    url = f"ws://{HOST}:{open_relay(upstream).base_url.port}"
    options = {"additional_headers": build_auth_headers("sk-a"), "subprotocols": ["realtime"]}
    with connect(f"{url}/live", **options) as websocket:
        websocket.send("hi")
        websocket.send(b"12")
        assert (websocket.subprotocol, websocket.recv(), websocket.recv()) == (
            "realtime",
            "HI",
            b"21",
        )
        with pytest.raises(ConnectionClosed, match=r"4001.*done"):
            websocket.recv()
    with pytest.raises(InvalidStatus, match="401"):
        connect(f"{url}/live")
    with pytest.raises(InvalidStatus, match="307"):
        connect(f"{url}/moved", **options)
