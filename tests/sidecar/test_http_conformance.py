"""`payonce serve` as a reverse proxy: raw headers, redirects, forward proxies and CORS."""

import json
import socket
import socketserver
import threading

import httpx
import pytest
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, RedirectResponse
from starlette.routing import Route, WebSocketRoute
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from payonce.sidecar.address import UpstreamAddress
from payonce.utils.errors import ConfigError
from tests.asgi.harness import CHAT
from tests.redis_server import HOST
from tests.support import build_auth_headers, build_chat_body, read_records

pytestmark = pytest.mark.slow

CHOICE = {"index": 0, "message": {"content": "Hi"}, "finish_reason": "stop"}
USAGE = {"prompt_tokens": 10, "completion_tokens": 5}
COMPLETION = json.dumps({"choices": [CHOICE], "usage": USAGE}).encode()


def build_response(extra_headers=b"", status=b"200 OK"):
    head = b"HTTP/1.1 %s\r\nconnection: close\r\ncontent-length: %d\r\n" % (status, len(COMPLETION))
    return head + extra_headers + b"\r\n" + COMPLETION


@pytest.fixture
def start_raw_server(stack):
    """Start a loopback server that sends `response` verbatim. Returns its address and requests."""

    def start(response):
        request_heads = []

        class RawResponseHandler(socketserver.StreamRequestHandler):
            def handle(self):
                lines = list(iter(lambda: self.rfile.readline().rstrip(b"\r\n"), b""))
                request_heads.append(lines)
                for line in lines:
                    if line.lower().startswith(b"content-length:"):
                        self.rfile.read(int(line.partition(b":")[2]))
                self.wfile.write(response)

        server = stack.enter_context(socketserver.TCPServer((HOST, 0), RawResponseHandler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return f"{HOST}:{server.server_address[1]}", request_heads

    return start


@pytest.fixture
def set_proxy_variables(monkeypatch):
    def set_variables(proxy, no_proxy=HOST):
        for name, value in {
            "http_proxy": proxy,
            "https_proxy": proxy,
            "no_proxy": no_proxy,
        }.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)

    return set_variables


@pytest.mark.parametrize("value", [b"caf\xe9", "café".encode(), b"\x80\xff"])
def test_non_ascii_header_values_are_relayed_byte_for_byte(open_relay, start_raw_server, value):
    address, request_heads = start_raw_server(build_response(b"x-name: %s\r\n" % value))
    client = open_relay(f"http://{address}", auth="trusted")
    for response in (
        client.get("/", headers={"x-name": value}),
        client.post(CHAT, json=build_chat_body(), headers={"x-name": value}),
    ):
        assert (b"x-name", value) in response.headers.raw
    assert [b"x-name: " + value in head for head in request_heads] == [True, True]


def test_response_has_exactly_one_date_header(open_relay, provider):
    client = open_relay(provider.url, auth="trusted")
    responses = [client.post(CHAT, json=build_chat_body()) for _ in range(2)]
    assert [len(response.headers.get_list("date")) for response in responses] == [1, 1]


def test_response_with_200_headers_is_relayed_and_settled(open_relay, start_raw_server, tmp_path):
    headers = b"".join(b"x-header-%d: 1\r\n" % index for index in range(200))
    address, _ = start_raw_server(build_response(headers))
    client = open_relay(f"http://{address}", auth="trusted", budget_total=1)
    response = client.post(CHAT, json=build_chat_body())
    assert (response.content, response.headers["x-header-199"]) == (COMPLETION, "1")
    assert read_records(tmp_path, "attempt", at_least=1)[0]["settlement_state"] == "settled"


CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n"
MALFORMED_RESPONSES = {
    "too_many_headers": build_response(b"x: 1\r\n" * 2000),
    "oversized_header": build_response(b"x: %s\r\n" % (b"1" * 100_000)),
    "no_colon": build_response(b"no colon\r\n"),
    "two_lengths": build_response(b"content-length: 1\r\n"),
    "control_character": CHUNKED + b"x: \x01\r\n\r\n0\r\n\r\n",
    "invalid_chunk_size": CHUNKED + b"\r\nzz\r\n",
    "no_body": CHUNKED + b"\r\n",
    "invalid_status": build_response(status=b"2000 OK"),
    "not_http": COMPLETION,
}


@pytest.mark.parametrize("name", MALFORMED_RESPONSES)
def test_malformed_response_is_never_released(open_relay, start_raw_server, tmp_path, name):
    address, _ = start_raw_server(MALFORMED_RESPONSES[name])
    client = open_relay(f"http://{address}", cache_enabled=False, budget_total=1)
    with pytest.raises(httpx.HTTPError):
        client.post(
            CHAT, json=build_chat_body(), headers=build_auth_headers("sk-a")
        ).raise_for_status()
    (attempt,) = read_records(tmp_path, "attempt", at_least=1)
    assert attempt["settlement_state"] == "pending" and float(attempt["exposure_usd"]) > 0


def test_invalid_chunk_in_mid_stream_aborts_the_response(open_relay, stack, tmp_path):
    listener = stack.enter_context(socket.create_server((HOST, 0)))
    first_chunk_received = threading.Event()

    def send_chunks():
        connection = stack.enter_context(listener.accept()[0])
        connection.recv(65536)
        connection.sendall(CHUNKED + b"\r\n3\r\n:\n\n\r\n")
        first_chunk_received.wait(30)
        connection.sendall(b"zz\r\n")

    threading.Thread(target=send_chunks, daemon=True).start()
    client = open_relay(f"http://{HOST}:{listener.getsockname()[1]}", auth="trusted")
    with (
        client.stream("POST", CHAT, json=build_chat_body(stream=True)) as response,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        for _ in response.iter_raw():
            first_chunk_received.set()
    assert read_records(tmp_path, "attempt", at_least=1)[0]["settlement_state"] == "pending"


def test_redirect_to_the_upstream_stays_behind_the_proxy(open_relay, provider, tmp_path):
    async def redirect_to_chat(request):
        return RedirectResponse(request.url.replace(path=CHAT))

    app = Starlette(routes=[Route("/old", redirect_to_chat, methods=["POST"])])
    app.mount("/", provider)
    client = open_relay(app, auth="trusted")
    response = client.post("/old?a=1", json=build_chat_body(), follow_redirects=True)
    assert (response.status_code, response.url) == (200, client.base_url.join(f"{CHAT}?a=1"))
    states = [
        record["settlement_state"] for record in read_records(tmp_path, "attempt", at_least=2)
    ]
    assert states == ["released", "settled"]


@pytest.mark.parametrize(
    ("upstream", "location", "expected"),
    [
        ("http://up.test:81", "http://UP.test:81/a%2Fb?c=1#d", "/a%2Fb?c=1#d"),
        ("http://up.test:81", "//up.test:81", "/"),
        ("http://up.test:81", "ws://up.test:81/a", "/a"),
        ("http://up.test:81", "http://up.test:81//other.test/a", "/.//other.test/a"),
        ("https://up.test", "http://up.test/a", "/a"),
        ("https://up.test/openai/v1", "/openai/v1/models", "/v1/models"),
        ("https://up.test/openai", "https://up.test:443/openai/a", "/a"),
        ("https://up.test/openai", "https://up.test/openai2/a", None),
        ("http://up.test:81", "http://up.test:82/a", None),
        ("http://up.test", "http://up.test.other.test/a", None),
        ("http://up.test", "http://up.test:port/a", None),
        ("http://up.test", "../a", None),
    ],
)
def test_location_is_rewritten_only_under_the_upstream_url(upstream, location, expected):
    assert UpstreamAddress(upstream).rewrite_location(location) == (expected or location)


def test_websocket_handshake_response_is_relayed(open_relay):
    async def accept_or_deny(websocket):
        if websocket.url.path == "/denied":
            denial = JSONResponse({"error": "slow down"}, 429, {"retry-after": "7"})
            await websocket.send_denial_response(denial)
        else:
            cookies = [(b"set-cookie", b"a=1"), (b"set-cookie", b"b=2")]
            await websocket.accept(headers=[(b"x-codex-turn-state", b"abc"), *cookies])
            await websocket.close()

    client = open_relay(Starlette(routes=[WebSocketRoute("/{path:path}", accept_or_deny)]))
    url = f"ws://{HOST}:{client.base_url.port}"
    with connect(f"{url}/v1/responses") as websocket:
        assert websocket.response.headers["x-codex-turn-state"] == "abc"
        assert websocket.response.headers.get_all("set-cookie") == ["a=1", "b=2"]
    with pytest.raises(InvalidStatus) as error:
        connect(f"{url}/denied")
    denial = error.value.response
    assert (denial.status_code, denial.headers["retry-after"]) == (429, "7")
    assert json.loads(denial.body) == {"error": "slow down"}


@pytest.mark.parametrize("template", ["{}", "http://{}", "user:password@{}"])
def test_http_proxy_is_used(open_relay, start_raw_server, set_proxy_variables, template):
    address, request_heads = start_raw_server(build_response())
    set_proxy_variables(template.format(address))
    response = open_relay("http://upstream.invalid", auth="trusted").post(
        CHAT, json=build_chat_body()
    )
    assert response.content == COMPLETION
    (head,) = request_heads
    assert head[0] == f"POST http://upstream.invalid{CHAT} HTTP/1.1".encode()
    assert (b"Proxy-Authorization: Basic dXNlcjpwYXNzd29yZA==" in head) == ("@" in template)


def test_rejected_connect_is_released(open_relay, start_raw_server, set_proxy_variables, tmp_path):
    address, request_heads = start_raw_server(build_response(status=b"503 Unavailable"))
    set_proxy_variables(address)
    response = open_relay("https://upstream.invalid", auth="trusted").post(
        CHAT, json=build_chat_body()
    )
    assert response.json()["error"]["code"] == "upstream_unreachable"
    assert request_heads[0][0] == b"CONNECT upstream.invalid:443 HTTP/1.1"
    assert read_records(tmp_path, "attempt", at_least=1)[0]["settlement_state"] == "released"


@pytest.mark.parametrize(
    ("upstream", "no_proxy", "is_proxied"),
    [
        ("http://llm.test:8000", "other.test, llm.test:8000", False),
        ("http://llm.test:8000", "llm.test:9000", True),
        ("https://a.llm.test", ".llm.test:443", False),
        ("http://llm.test", "*", False),
        ("http://llm.test", "192.0.2.0/24", True),
        ("http://192.0.2.7:8000", "llm.test, 192.0.2.0/24", False),
        ("http://192.0.2.7:8000", "192.0.2.7:8000", False),
        ("http://192.0.2.7:8000", "192.0.2.128/25", True),
        ("http://[2001:db8::7]:8000", "2001:db8::/32", False),
        ("http://[2001:db8::7]:8000", "[2001:db8::7]:8000", False),
        ("http://localhost:8000", "llm.test", False),
    ],
)
def test_no_proxy_matches_ports_and_networks(set_proxy_variables, upstream, no_proxy, is_proxied):
    set_proxy_variables(f"{HOST}:3128", no_proxy)
    assert (UpstreamAddress(upstream).proxy is not None) == is_proxied


def test_unsupported_proxy_is_a_config_error_that_omits_the_password(set_proxy_variables):
    set_proxy_variables(f"socks5://user:secret@{HOST}:1080")
    with pytest.raises(ConfigError, match="HTTPS_PROXY") as error:
        UpstreamAddress("https://llm.test")
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("origin", "expected"), [("https://app.test", "https://app.test"), ("https://other.test", None)]
)
def test_refusal_follows_the_cors_policy_of_the_upstream(open_relay, provider, origin, expected):
    app = CORSMiddleware(provider, allow_origins=["https://app.test"], allow_methods=["POST"])
    client = open_relay(app, auth="trusted", budget_total=0)
    response = client.post(CHAT, json=build_chat_body(), headers={"origin": origin})
    assert (response.status_code, provider.count()) == (402, 0)
    assert response.headers.get("access-control-allow-origin") == expected
