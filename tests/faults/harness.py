"""A harness of real servers, their store and a mock provider, which records every response."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from typing import NamedTuple

import httpx
import yaml

from payonce.testing import Provider
from tests.redis_server import HOST, RedisServer, wait_until
from tests.support import (
    ADMIN,
    ServerProcess,
    build_auth_headers,
    build_chat_body,
    create_uvicorn_server,
)

APP = "tests.apps.fault_host:app"
PATH = "/v1/chat/completions"
CACHE = "/api/config/cache/response"
# Each attempt reserves slightly over $1, and costs $0.00501.
PRICES = {"expensive": {"input_cost_per_token": "0.000001", "output_cost_per_token": "0.001"}}


def build_request_body(text, **fields):
    return build_chat_body(text, model="expensive", max_tokens=1000, **fields)


class ClientExchange(NamedTuple):
    tenant: str
    prompt: str
    response: httpx.Response

    @property
    def outcome(self):
        """hit, miss, joined or bypass; or the status of an error."""
        if self.response.status_code != 200:
            return self.response.status_code
        cache_status = self.response.headers["cache-status"]
        return (
            "joined"
            if "collapsed" in cache_status
            else re.search("hit|miss|bypass", cache_status)[0]
        )

    @property
    def text(self):
        """The response text. Raises if the response is incomplete."""
        if self.response.headers["content-type"].startswith("application/json"):
            return self.response.json()["choices"][0]["message"]["content"]
        *events, last = re.findall("data: (.*)", self.response.text)
        assert last == "[DONE]"
        choices = [choice for event in events for choice in json.loads(event)["choices"]]
        return "".join(choice["delta"].get("content", "") for choice in choices)


class FaultHarness(ExitStack):
    def __init__(self, directory, store):
        super().__init__()
        self.directory, self.store = directory, store
        self.servers, self.exchanges, self.serials = [], [], count()

    def __enter__(self):
        policy = self.directory / "policy.yaml"
        policy.write_text(yaml.safe_dump({"prices": PRICES}))
        self.env = {
            "PAYONCE_CACHE_ENABLED": "true",
            "PAYONCE_CACHE_SKIP_STREAMING": "false",
            "PAYONCE_BUDGET_TOTAL": "1000",
            "PAYONCE_BUDGET_PERIOD": "month",
            "PAYONCE_POLICY_FILE": policy,
        }
        if self.store == "redis":
            self.redis = self.enter_context(RedisServer(self.directory / "redis"))
            self.env["PAYONCE_REDIS_URL"] = self.redis.url
        self.provider = self.enter_context(Provider())
        self.env["UPSTREAM"] = self.provider.url
        self._pool = self.enter_context(ThreadPoolExecutor(64))
        return self

    def serve(self, machine="a", *, workers=1, preload=False, **env):
        """Servers on one `machine` share a PAYONCE_DIR."""
        directory, env = self.directory / machine, self.env | env
        if preload:
            options = ["--bind", f"{HOST}:{{port}}", "--workers", workers, "--preload"]
            options += ["--worker-class", "uvicorn.workers.UvicornWorker"]
            server = ServerProcess(directory, ["gunicorn", APP, *options], env)
        else:
            server = create_uvicorn_server(directory, APP, env, workers=workers)
        # A new connection for each request spreads them over the workers.
        server.client.headers["connection"] = "close"
        self.servers.append(self.enter_context(server))
        self.callback(self.provider.release)
        server.wait_for_workers(workers)
        return server

    def start_server_pair(self, **env):
        """Two servers that share the store: on Redis as two machines, on disk as one."""
        return self.serve(**env), self.serve("b" if self.store == "redis" else "a", **env)

    def send_request(self, server, text=None, tenant="acme", **fields):
        """Return the outcome, or None if the connection failed. `text` defaults to a new prompt."""
        text = text or f"Question {next(self.serials)}"
        try:
            reply = server.client.post(
                PATH, json=build_request_body(text, **fields), headers=build_auth_headers(tenant)
            )
        except httpx.TransportError:
            return None
        self.exchanges.append(exchange := ClientExchange(tenant, text, reply))
        return exchange.outcome

    def start_request(self, *args, **fields):
        return self._pool.submit(self.send_request, *args, **fields)

    def start_mixed_load(self, server, requests=40):
        """Start requests from five tenants with three distinct prompts, some of them streamed."""
        return [
            self.start_request(server, f"Common {n % 3}", f"tenant-{n % 5}", stream=n % 4 == 0)
            for n in range(requests)
        ]

    def rebuild_budget(self):
        first, *others = self.servers
        command = [sys.executable, "-m", "payonce", "reconcile", "--rebuild"]
        command += [f"--ledger={server.directory}" for server in others]
        subprocess.run(command, env=os.environ | first.env, check=True)


def collect_outcomes(futures):
    return [future.result() for future in futures]


def request_admin(server, path=CACHE, method="GET", **options):
    return server.client.request(method, path, headers=ADMIN, **options).json().get("data")


def get_budget(server):
    return request_admin(server, "/api/config/budget")


def get_fault_counts(server):
    metrics = server.client.get("/payonce/metrics", headers=ADMIN).text
    rows = re.findall(r'payonce_store_faults_total\{fault="(\w+)"\} (\d+)', metrics)
    return {name: int(count) for name, count in rows}


def get_fault_codes(server):
    return set(get_fault_counts(server))


def wait_for_fault(server, name):
    wait_until(lambda: f"payonce fault {name}:" in server.log)
