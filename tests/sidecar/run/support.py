"""Serves a run in the test's process, so that the test is the command."""

import asyncio
import os
from contextlib import contextmanager
from decimal import Decimal

import httpx

from payonce.sidecar.run.runner import RunSidecar
from tests.support import build_auth_headers, build_chat_body


def build_environment(upstream_url, **variables):
    """Every provider's upstream is on loopback, and no agent is on PATH."""
    return {
        "PATH": os.devnull,
        "OPENAI_BASE_URL": f"{upstream_url}/v1",
        "ANTHROPIC_BASE_URL": upstream_url,
        "GOOGLE_GEMINI_BASE_URL": upstream_url,
        **{name: str(value) for name, value in variables.items()},
    }


@contextmanager
def serve_run(environment, budget=None, command=("true",), cassette=None):
    sidecar = RunSidecar(command, environment, budget and Decimal(budget), cassette)
    with sidecar.serve():
        yield sidecar


def resolve_url(route, path, headers=()):
    """Return the upstream URL of a request to `route`, without sending it."""
    scope = {"raw_path": path.encode(), "query_string": b"", "headers": list(headers)}
    return asyncio.run(route.select_upstream(scope)).build_url(scope)


def send_request(method, url, **options):
    # Loading the CA certificates would take longer than the request.
    return httpx.request(method, url, verify=False, trust_env=False, timeout=60, **options)


def post_chat(sidecar, body=None, headers=None):
    url = f"{sidecar.environment['OPENAI_BASE_URL']}/chat/completions"
    headers = build_auth_headers("sk-one") | (headers or {})
    return send_request("POST", url, json=body or build_chat_body(), headers=headers)
