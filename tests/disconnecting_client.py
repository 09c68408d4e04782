"""An HTTP request on a plain socket, which a test can close at any point."""

import json
import socket

from tests.redis_server import HOST


def open_request(port, body, path="/v1/chat/completions", *, key="acme", unsent_bytes=0):
    content = json.dumps(body)
    request = (
        f"POST {path} HTTP/1.1\r\nhost: {HOST}\r\nauthorization: Bearer {key}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(content)}\r\n\r\n{content}"
    ).encode()
    connection = socket.create_connection((HOST, port), timeout=30)
    connection.sendall(request[: len(request) - unsent_bytes])
    return connection


def read_until(connection, marker):
    received = b""
    while marker not in received:
        chunk = connection.recv(65536)
        assert chunk, f"the connection closed before {marker!r}: {received!r}"
        received += chunk
