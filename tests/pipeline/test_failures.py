"""The exceptions of common HTTP clients, from real connections on loopback."""

import asyncio
import socket
import threading
import urllib.request

import aiohttp
import httpx
import pytest
import requests

from payonce.pipeline.failures import NEVER_SENT, classify_exception
from tests.redis_server import HOST, find_free_ports
from tests.support import build_chat_body


def post_with_aiohttp(url):
    async def post():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.post(url, json=build_chat_body())

    asyncio.run(post())


CLIENTS = {
    "httpx": lambda url: httpx.post(url, json=build_chat_body()).raise_for_status(),
    "requests": lambda url: requests.post(url, json=build_chat_body()).raise_for_status(),
    "urllib": lambda url: urllib.request.urlopen(
        url, httpx.Request("POST", url, json=build_chat_body()).read()
    ),
    "aiohttp": post_with_aiohttp,
}


def classify_call(client, url):
    try:
        CLIENTS[client](f"{url}/v1/chat/completions")
    except Exception as error:
        return classify_exception(ExceptionGroup("", [error]))
    raise AssertionError("the call succeeded")


@pytest.mark.parametrize("client", CLIENTS)
def test_a_refused_connection_is_classified_as_not_sent(client):
    assert classify_call(client, f"http://{HOST}:{find_free_ports(1)[0]}").error_class == NEVER_SENT


@pytest.mark.parametrize("client", CLIENTS)
def test_an_error_response_keeps_its_status(client, provider):
    provider.script(status=429)
    assert classify_call(client, provider.url)[:2] == (None, 429)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_malformed_response_has_no_status(client):
    def send_response():
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 two hundred\r\n\r\n")
            while connection.recv(65536):
                pass

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=send_response, daemon=True).start()
        failure = classify_call(client, f"http://{HOST}:{listener.getsockname()[1]}")
    assert failure.status is None
    assert failure.error_class not in (None, NEVER_SENT)
