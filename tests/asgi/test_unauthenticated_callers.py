"""Requests with invalid keys must not exhaust the budget, the disk or memory."""

import asyncio
import secrets
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from starlette.exceptions import HTTPException
from starlette.responses import Response

from tests.asgi.harness import CHAT, build_one_dollar_request
from tests.asgi.proxies import require_api_key
from tests.support import build_auth_headers, create_uvicorn_server


def generate_invalid_key():
    return f"sk-{secrets.token_hex(8)}"


def create_slow_auth_app(provider):
    guard = require_api_key(provider, {})

    async def app(scope, receive, send):
        await asyncio.sleep(0.05)
        await guard(scope, receive, send)

    return app


@pytest.mark.parametrize(
    "settings", [{"auth": "subrequest"}, {"auth": None, "cache_enabled": False}]
)
async def test_invalid_keys_do_not_block_a_tenant_from_the_total(create_harness, settings):
    async def send_invalid_requests():
        while True:
            await harness.post(build_one_dollar_request(n=30), key=generate_invalid_key())
            await asyncio.sleep(0)

    harness = create_harness(create_slow_auth_app, budget_total="30.5", **settings)
    flood_tasks = [asyncio.create_task(send_invalid_requests()) for _ in range(6)]
    await asyncio.sleep(0.1)
    responses = [
        await harness.post(build_one_dollar_request(str(n)), key="sk-real") for n in range(5)
    ]
    for task in flood_tasks:
        task.cancel()
    await asyncio.wait(flood_tasks)
    assert [response.status_code for response in responses] == [200] * 5


@pytest.mark.parametrize("rejection", ["crash", 400, 403, 500])
async def test_invalid_key_leaves_nothing_pending_after_any_rejection(create_harness, rejection):
    def host(provider):
        async def app(scope, receive, send):
            if b"sk-real" in dict(scope["headers"])[b"authorization"]:
                return await provider(scope, receive, send)
            await asyncio.sleep(0.11)
            if rejection == "crash":
                raise KeyError
            return await Response(status_code=rejection)(scope, receive, send)

        return app

    harness = create_harness(host, auth="subrequest", budget_total=100)
    await asyncio.gather(
        *(
            harness.post(build_one_dollar_request(n=30), key=generate_invalid_key())
            for _ in range(3)
        )
    )
    assert (await harness.get_budget())["pending"] == "0"


async def raise_unauthorized(connection):
    raise HTTPException(401)


async def return_no_identity(connection):
    return None


@pytest.mark.parametrize(
    "settings",
    [
        {"authorize": raise_unauthorized},
        {"authorize": return_no_identity},
        {"auth": None, "cache_enabled": False},
    ],
)
@pytest.mark.slow
async def test_rejected_keys_write_a_bounded_number_of_records(create_harness, settings):
    harness = create_harness(
        lambda provider: require_api_key(provider, {}), budget_total=10, **settings
    )
    for _ in range(300):
        assert (
            await harness.post(build_one_dollar_request(), key=generate_invalid_key())
        ).status_code == 401
    metrics = (await harness.request_admin("GET", "/payonce/metrics")).text
    counter_lines = [line for line in metrics.splitlines() if line.endswith(" 300.0")]
    assert any(line.startswith("payonce_response_cache_bypasses_total") for line in counter_lines)
    assert 0 < len(harness.read_records()) <= 20
    with closing(sqlite3.connect(harness.directory / "budget.db")) as database:
        assert sum(line.startswith("INSERT") for line in database.iterdump()) < 10


async def test_successful_response_authenticates_the_caller(create_harness):
    harness = create_harness(auth=None, cache_enabled=False)
    await harness.post()
    harness.provider.script(status=429)
    for _ in range(50):
        await harness.post()
    assert len(harness.read_records("attempt")) == len(harness.read_records("delivery")) == 51


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the server's memory from /proc")
def test_concurrent_unauthenticated_uploads_use_bounded_memory(tmp_path):
    def upload(_):
        megabyte = b"a" * 1_000_000
        body = [b'{"model":"gpt-4o","messages":[{"content":"', *[megabyte] * 100, b'"}]}']
        return server.client.post(
            CHAT, content=iter(body), headers=build_auth_headers(generate_invalid_key())
        ).status_code

    env = {"PAYONCE_CACHE_ENABLED": "true", "PAYONCE_AUTH": "subrequest"}
    with create_uvicorn_server(tmp_path, "tests.apps.closed_host:app", env) as server:
        with ThreadPoolExecutor(16) as pool:
            assert list(pool.map(upload, range(16))) == [401] * 16
        with open(f"/proc/{server.process.pid}/status") as status:
            peak = next(line for line in status if line.startswith("VmHWM"))
    assert "MemoryError" not in server.log
    assert int(peak.split()[1]) < 900_000
