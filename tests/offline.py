"""Environment variables that keep the HTTP clients of the tests away from real hosts."""

import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from tempfile import NamedTemporaryFile
from threading import Thread

import certifi

from tests.redis_server import HOST

PROXY_VARIABLES = ("all_proxy", "http_proxy", "https_proxy", "no_proxy")


class RejectingProxyHandler(BaseHTTPRequestHandler):
    """Has no `do_*` method, so it answers every request with status 501."""

    def log_message(self, *arguments):
        pass


def start_rejecting_proxy():
    """Send the requests for every host except loopback to a mock proxy."""
    server = ThreadingHTTPServer((HOST, 0), RejectingProxyHandler)
    Thread(target=server.serve_forever, kwargs={"poll_interval": None}, daemon=True).start()
    for name in [name for name in os.environ if name.lower() in PROXY_VARIABLES]:
        del os.environ[name]
    os.environ["HTTP_PROXY"] = os.environ["HTTPS_PROXY"] = f"http://{HOST}:{server.server_port}"
    os.environ["NO_PROXY"] = f"{HOST},127.0.0.2,localhost,::1"


def trust_one_certificate():
    """Set `SSL_CERT_FILE` to a temporary file, and return the file.

    An httpx client loads the CA bundle three times, which takes 50 ms. An empty one is an error.
    """
    certificate, footer, _ = certifi.contents().partition("-----END CERTIFICATE-----")
    bundle = NamedTemporaryFile("w", suffix=".pem")  # noqa: SIM115
    print(certificate + footer, file=bundle, flush=True)
    os.environ["SSL_CERT_FILE"] = bundle.name
    return bundle
