"""The relay's connections: response framing, reuse, back-pressure, TLS and tunnels."""

import asyncio
import ssl
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
import uvloop
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from yarl import URL

from payonce.sidecar import client
from payonce.sidecar.address import UpstreamAddress
from payonce.sidecar.connection import UpstreamConnection, UpstreamDisconnectError
from payonce.sidecar.relay import RelayApp
from tests.redis_server import HOST

OK = b"HTTP/1.1 200 OK\r\n"
RESPONSE = OK + b"content-length: 2\r\n\r\nok"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n"
OTHER_RESPONSE = OK + b"content-length: 5\r\n\r\nother"


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run_coroutine(request, caplog):
    """An exception in a protocol's callback is only logged, so the log must have no error."""
    yield lambda coroutine: request.param(asyncio.wait_for(coroutine, 60))
    assert [record for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


class RawServer:
    """Sends `response` verbatim after each request head."""

    def __init__(self, response=RESPONSE, *, closes=False):
        self.response, self.closes = response, closes
        self.heads, self.writers = [], []
        self.connection_ended = asyncio.Event()

    async def handle_connection(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                self.heads.append(await reader.readuntil(b"\r\n\r\n"))
                writer.write(self.response)
                if self.closes:
                    break
        writer.close()
        self.connection_ended.set()

    @asynccontextmanager
    async def listen(self, ssl_context=None):
        async def accept(reader, writer):
            self.writers.append(writer)
            await self.handle_connection(reader, writer)

        server = await asyncio.start_server(accept, HOST, 0, ssl=ssl_context)
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()
            for writer in self.writers:
                writer.transport.abort()


class TunnelServer(RawServer):
    """A forward proxy that connects every tunnel to one loopback port."""

    def __init__(self, upstream_port):
        super().__init__()
        self.upstream_port = upstream_port

    async def handle_connection(self, reader, writer):
        async def copy_bytes(source, destination):
            with suppress(OSError):
                while data := await source.read(65536):
                    destination.write(data)
            destination.transport.abort()

        self.heads.append(await reader.readuntil(b"\r\n\r\n"))
        upstream_reader, upstream_writer = await asyncio.open_connection(HOST, self.upstream_port)
        writer.write(OK + b"\r\n")
        await asyncio.gather(
            copy_bytes(reader, upstream_writer), copy_bytes(upstream_reader, writer)
        )


@asynccontextmanager
async def open_relay(server, ssl_context=None, host=HOST):
    async with server.listen(ssl_context) as port:
        relay = RelayApp(UpstreamAddress(f"{'https' if ssl_context else 'http'}://{host}:{port}"))
        yield relay
        await relay.close()


async def send_request(relay, method="GET", headers=(), parts=(b"",)):
    """Return the response's status and body."""
    messages, requests = [], asyncio.Queue()
    for index, part in enumerate(parts, 1):
        requests.put_nowait({"type": "http.request", "body": part, "more_body": index < len(parts)})

    async def collect_message(message):
        messages.append(message)
        if message.get("more_body"):
            # A slow client, so that the upstream's bytes arrive before they are read.
            await asyncio.sleep(0.002)

    scope = {"type": "http", "method": method, "raw_path": b"/", "query_string": b""}
    await relay(scope | {"headers": list(headers)}, requests.get, collect_message)
    return messages[0]["status"], b"".join(message.get("body", b"") for message in messages)


@pytest.mark.parametrize(
    ("response", "connection_count"),
    [
        (RESPONSE, 1),
        (b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n" + RESPONSE, 1),
        (CHUNKED + b"1;a=b\r\no\r\n1 \r\nk\r\n0\r\nx-trailer: 1\r\n\r\n", 1),
        (RESPONSE.replace(b"\r\n", b"\n"), 1),
        (RESPONSE.replace(b"1.1", b"1.0"), 2),
        (RESPONSE.replace(OK, OK + b"connection: close\r\n"), 2),
        (RESPONSE + OTHER_RESPONSE, 2),
        (RESPONSE + b"HTT", 2),
        (RESPONSE + b"excess", 2),
    ],
)
def test_connection_is_reused_only_after_exactly_one_response(
    run_coroutine, response, connection_count
):
    async def send_two_requests():
        async with open_relay(server) as relay:
            return [await send_request(relay) for _ in range(2)]

    server = RawServer(response)
    assert run_coroutine(send_two_requests()) == [(200, b"ok")] * 2
    assert len(server.writers) == connection_count


@pytest.mark.parametrize("cause", ["unsolicited_response", "expiry", "head", "upload"])
def test_next_request_gets_a_new_connection(run_coroutine, monkeypatch, cause):
    async def send_two_requests():
        async with open_relay(server) as relay:
            method = "HEAD" if cause == "head" else "GET"
            server.response = RESPONSE.removesuffix(b"ok") if cause == "head" else RESPONSE
            await send_request(relay, method, parts=[b"a", b"b"] if cause == "upload" else [b""])
            if cause == "unsolicited_response":
                server.writers[0].write(OTHER_RESPONSE)
            await server.connection_ended.wait()
            server.response = RESPONSE
            return await send_request(relay)

    monkeypatch.setattr(client, "_KEEP_ALIVE_TIMEOUT", 0.01 if cause == "expiry" else 600)
    server = RawServer()
    assert run_coroutine(send_two_requests()) == (200, b"ok")
    assert len(server.writers) == 2


@pytest.mark.parametrize("status", [204, 304])
def test_late_body_of_a_bodyless_status_does_not_reach_the_next_request(run_coroutine, status):
    async def send_two_requests():
        async with open_relay(server) as relay:
            await send_request(relay)
            server.response = RESPONSE
            server.writers[0].write(OTHER_RESPONSE)
            return await send_request(relay)

    server = RawServer(
        b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n" % (status, len(OTHER_RESPONSE))
    )
    assert run_coroutine(send_two_requests()) == (200, b"ok")


@pytest.mark.parametrize("uses_tls", [False, True])
@pytest.mark.parametrize("body", [b"", b"x" * 3_000_000], ids=["empty", "large"])
def test_body_without_framing_ends_with_the_connection(
    run_coroutine, server_context, body, uses_tls
):
    async def send_one_request():
        async with open_relay(server, server_context if uses_tls else None, "localhost") as relay:
            return await send_request(relay)

    server = RawServer(OK + b"\r\n" + body, closes=True)
    assert run_coroutine(send_one_request()) == (200, body)


@pytest.mark.parametrize("response", [RESPONSE[:-1], CHUNKED + b"2\r\nok\r\n"])
def test_truncated_body_raises(run_coroutine, response):
    async def send_one_request():
        async with open_relay(RawServer(response, closes=True)) as relay:
            with pytest.raises(UpstreamDisconnectError):
                await send_request(relay)

    run_coroutine(send_one_request())


@pytest.mark.parametrize(
    "response",
    [
        OK + b"x: " + b"1" * 300_000,
        RESPONSE.replace(b"200", b"999"),
        b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: other\r\n\r\n",
    ],
    ids=["endless_header", "unknown_status", "upgrade"],
)
def test_invalid_head_gives_502_without_waiting_for_a_close(run_coroutine, response):
    async def send_one_request():
        async with open_relay(RawServer(response)) as relay:
            return await send_request(relay)

    status, body = run_coroutine(send_one_request())
    assert status == 502 and b"upstream_failed" in body


@pytest.mark.parametrize(
    ("method", "headers", "parts", "expected"),
    [
        ("GET", [], [b""], []),
        ("POST", [], [b""], [b"content-length: 0"]),
        ("POST", [(b"content-length", b"9")], [b"ab"], [b"content-length: 2"]),
        ("POST", [(b"transfer-encoding", b"chunked")], [b"ab"], [b"content-length: 2"]),
        ("POST", [(b"content-length", b"2")], [b"a", b"b"], [b"content-length: 2"]),
        ("POST", [], [b"a", b"b"], [b"transfer-encoding: chunked"]),
    ],
)
def test_request_has_the_framing_header_of_its_body(method, headers, parts, expected):
    async def send_one_request():
        async with open_relay(server) as relay:
            await send_request(relay, method, headers, parts)

    server = RawServer()
    asyncio.run(send_one_request())
    assert server.heads[0].split(b"\r\n")[2:-2] == [b"via: 1.1 payonce", *expected]


def test_header_with_a_line_break_is_not_sent():
    async def send_one_request():
        async with open_relay(server) as relay:
            with pytest.raises(ValueError, match="line break"):
                await send_request(relay, headers=[(b"x", b"1\r\ny: 2")])

    server = RawServer()
    asyncio.run(send_one_request())
    assert server.heads == []


def test_unread_body_pauses_reading(run_coroutine):
    async def read_slowly():
        async with RawServer(OK + b"\r\n" + bytes(3_000_000)).listen() as port:
            loop = asyncio.get_running_loop()
            transport, connection = await loop.create_connection(UpstreamConnection, HOST, port)
            connection.write_request("GET", b"GET / HTTP/1.1\r\n\r\n")
            while transport.is_reading():
                await connection.wait_for_data()
            assert len(connection.read_body()) < 1_000_000
            assert transport.is_reading()
            connection.close()

    run_coroutine(read_slowly())


@pytest.fixture
def server_context(tmp_path, monkeypatch):
    """A TLS context with a trusted certificate for `localhost` and `upstream.invalid`."""
    key, now = Ed25519PrivateKey.generate(), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    validity = (now - timedelta(days=1), now + timedelta(days=1))
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *validity)
    names = x509.SubjectAlternativeName(map(x509.DNSName, ["localhost", "upstream.invalid"]))
    certificate = builder.add_extension(names, critical=False).sign(key, None)
    pem, path = serialization.Encoding.PEM, tmp_path / "server.pem"
    private_key = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.write_bytes(certificate.public_bytes(pem) + private_key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    client._load_ssl_context.cache_clear()
    yield context
    client._load_ssl_context.cache_clear()


@pytest.mark.parametrize(
    ("host", "is_trusted", "expected"),
    [("localhost", True, 200), (HOST, True, 502), ("localhost", False, 502)],
)
def test_certificate_and_host_name_are_verified(
    run_coroutine, server_context, monkeypatch, host, is_trusted, expected
):
    async def send_one_request():
        async with open_relay(server, server_context, host) as relay:
            return await send_request(relay)

    if not is_trusted:
        monkeypatch.setenv("SSL_CERT_FILE", "")
    server = RawServer()
    assert run_coroutine(send_one_request())[0] == expected
    assert len(server.heads) == (expected == 200)


@pytest.mark.parametrize("proxy_scheme", ["http", "https"])
def test_tunnel_is_reused_and_only_the_proxy_gets_its_password(
    run_coroutine, server_context, proxy_scheme
):
    async def send_two_requests():
        async with AsyncExitStack() as stack:
            proxy = TunnelServer(await stack.enter_async_context(server.listen(server_context)))
            proxy_context = server_context if proxy_scheme == "https" else None
            port = await stack.enter_async_context(proxy.listen(proxy_context))
            address = UpstreamAddress("https://upstream.invalid")
            address.proxy = URL(f"{proxy_scheme}://user:password@localhost:{port}")
            relay = RelayApp(address)
            stack.push_async_callback(relay.close)
            assert [await send_request(relay) for _ in range(2)] == [(200, body)] * 2
            return proxy.heads

    body = bytes(1_000_000)
    server = RawServer(OK + b"content-length: %d\r\n\r\n" % len(body) + body)
    (head,) = run_coroutine(send_two_requests())
    assert b"Proxy-Authorization: Basic dXNlcjpwYXNzd29yZA==" in head
    expected = b"GET / HTTP/1.1\r\nhost: upstream.invalid\r\nvia: 1.1 payonce\r\n\r\n"
    assert server.heads == [expected] * 2


def test_upload_larger_than_the_write_buffer_arrives_completely(run_coroutine):
    class UploadServer(RawServer):
        async def handle_connection(self, reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            self.body = await reader.readexactly(len(body))
            writer.write(RESPONSE)

    async def send_upload():
        async with open_relay(server) as relay:
            headers = [(b"content-length", b"%d" % len(body))]
            return await send_request(relay, "PUT", headers, parts)

    parts = [bytes([index]) * 5_000_000 for index in range(3)]
    server, body = UploadServer(), b"".join(parts)
    assert run_coroutine(send_upload()) == (200, b"ok")
    assert server.body == body


@pytest.mark.slow
def test_server_imports_no_library_of_an_unused_feature():
    script = "import payonce.sidecar.server, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"aiohttp", "duckdb", "httpx", "litellm", "yaml"}.isdisjoint(loaded)
