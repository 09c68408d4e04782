"""Clients that disconnect while their call runs, through the middleware and `payonce.attempt`."""

import asyncio
import json
from contextlib import suppress
from decimal import Decimal

import pytest
from starlette.responses import Response

import payonce
from payonce.formats.generic import UnknownRoute
from payonce.ledger.reader import LedgerReader
from payonce.pipeline import disconnects
from payonce.runtime.detached_calls import MAX_DETACHED_CALLS_PER_TENANT
from tests.asgi.harness import CHAT, async_wait_until, get_fields, get_outcome
from tests.asgi.proxies import create_provider_client, send_attempt
from tests.support import build_auth_headers, build_chat_body

# It reserves $0.16 and a little more for its input. Its exposure is about $0.01.
LONG_REQUEST = build_chat_body(model="gpt-4o", max_tokens=16_000)
LONG_RESPONSE = {"input_tokens": 0, "output_tokens": 16_000}


class DisconnectingClient:
    """One request, with a server that follows ASGI 2.4 if `send_raises`."""

    def __init__(self, harness, body=LONG_REQUEST, *, key="sk-alice", path=CHAT, send_raises=False):
        self.received = b""
        self._send_raises = send_raises
        self._closed, self._was_reported = asyncio.Event(), asyncio.Event()
        request = harness.client.build_request(
            "POST", path, json=body, headers=build_auth_headers(key)
        )
        headers = [(name.lower(), value) for name, value in request.headers.raw]
        self._unread_messages = [{"type": "http.request", "body": request.content}]
        scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
        self.task = asyncio.create_task(self._run_app(harness.app, scope))

    async def disconnect(self):
        self._closed.set()
        await self._was_reported.wait()

    async def _run_app(self, app, scope):
        with suppress(BrokenPipeError):
            await app(scope, self._receive, self._send)

    async def _receive(self):
        if self._unread_messages:
            return self._unread_messages.pop()
        await self._closed.wait()
        self._was_reported.set()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        if self._send_raises and self._closed.is_set():
            raise BrokenPipeError
        self.received += message.get("body", b"")


async def start_and_disconnect(harness, body=LONG_REQUEST, **options):
    call_count = harness.provider.count()
    client = DisconnectingClient(harness, body, **options)
    await async_wait_until(lambda: harness.provider.count() > call_count or client.task.done())
    if not client.task.done():
        await client.disconnect()
    return client


def create_attempt_host(provider):
    """An app that reports its call with `payonce.attempt` and cancels it at a disconnect."""

    async def app(scope, receive, send):
        body = json.loads((await receive())["body"])
        call = asyncio.create_task(send_attempt(provider, body, provider="openai"))
        disconnect = asyncio.create_task(receive())
        await asyncio.wait([call, disconnect], return_when=asyncio.FIRST_COMPLETED)
        disconnect.cancel()
        if not call.cancel():
            await Response(call.result().content)(scope, receive, send)
        await asyncio.wait([call])

    return app


def read_final_attempts(harness):
    return list(LedgerReader([harness.directory]).iter_attempts())


HOSTS = pytest.mark.parametrize("host", [None, create_attempt_host])


@HOSTS
@pytest.mark.parametrize("send_raises", [False, True])
async def test_usage_replaces_the_exposure_of_a_detached_call(create_harness, host, send_raises):
    harness = create_harness(host, budget_total=1)
    harness.provider.script(hang=True, **LONG_RESPONSE)
    client = await start_and_disconnect(harness, send_raises=send_raises)
    budget = await harness.wait_for_settled_budget()
    assert (
        0 < Decimal(budget["pending"]) == Decimal(harness.attempt["exposure_usd"]) < Decimal("0.1")
    )

    harness.provider.release()
    await client.task
    assert get_fields(await harness.get_budget(), "spent", "held", "pending") == ("0.16", "0", "0")
    assert get_fields(harness.attempt, "settlement_state", "error_class") == (
        "pending",
        "disconnected",
    )
    (reconciliation,) = harness.read_records("reconciliation")
    assert get_fields(reconciliation, "source", "output_tokens") == ("provider", 16_000)
    assert [attempt.cost_usd for attempt in read_final_attempts(harness)] == ["0.16"]
    assert harness.read_column("delivery", "accepted") == [False]
    assert (get_outcome(await harness.post(LONG_REQUEST)), harness.provider.count()) == ("hit", 1)


@HOSTS
async def test_a_client_that_always_disconnects_stays_within_its_budget(create_harness, host):
    harness = create_harness(host, budget_per_tenant=1)
    harness.provider.script(hang=True, **LONG_RESPONSE)
    for index in range(10):
        client = await start_and_disconnect(harness, LONG_REQUEST | {"seed": index})
        harness.provider.release()
        await client.task
    assert harness.provider.count() == 6


async def test_a_retry_joins_the_detached_call(create_harness):
    harness = create_harness(budget_total=1)
    harness.provider.script(times=1, hang=True)
    client = await start_and_disconnect(harness)
    retry = asyncio.create_task(harness.post(LONG_REQUEST))
    await asyncio.sleep(0.1)
    harness.provider.release()
    await client.task
    assert get_outcome(await retry) in ("collapsed", "hit")
    assert harness.provider.count() == 1


@HOSTS
@pytest.mark.parametrize(
    ("settings", "body"),
    [
        ({}, LONG_REQUEST),
        ({"budget_total": 1, "on_disconnect": "cancel"}, LONG_REQUEST),
        ({"budget_total": 1, "mode": "observe"}, LONG_REQUEST),
        ({"budget_total": 1}, LONG_REQUEST | {"stream": True}),
    ],
)
async def test_a_call_that_is_not_detached_is_cancelled(create_harness, host, settings, body):
    harness = create_harness(host, **settings)
    harness.provider.script(hang=True)
    await (await start_and_disconnect(harness, body)).task
    assert get_fields(harness.attempt, "settlement_state", "error_class") == (
        "pending",
        "disconnected",
    )
    assert harness.read_records("reconciliation") == []


@pytest.mark.parametrize(("model", "state"), [("gpt-4o", "pending"), ("metered", "settled")])
async def test_only_an_openai_responses_call_is_cancelled(create_harness, model, state):
    harness = create_harness(budget_total=10)
    harness.provider.script(hang=True)
    body = {"model": model, "input": "Hello", "max_output_tokens": 1000}
    client = await start_and_disconnect(harness, body, path="/v1/responses")
    await harness.wait_for_settled_budget()
    if state == "settled":
        harness.provider.release()
    await client.task
    assert [attempt.settlement_state for attempt in read_final_attempts(harness)] == [state]


async def test_calls_past_a_tenants_detached_limit_are_cancelled(create_harness):
    harness = create_harness(budget_per_tenant=1, cache_enabled=False)
    harness.provider.script(hang=True)
    detached = [await start_and_disconnect(harness) for _ in range(MAX_DETACHED_CALLS_PER_TENANT)]
    await (await start_and_disconnect(harness)).task
    detached.append(await start_and_disconnect(harness, key="sk-bob"))
    harness.provider.release()
    await asyncio.gather(*(client.task for client in detached))

    client = await start_and_disconnect(harness)
    harness.provider.release()
    await client.task
    states = [attempt.settlement_state for attempt in read_final_attempts(harness)]
    assert (states.count("settled"), states.count("pending")) == (18, 1)


async def test_a_detached_call_is_cancelled_at_its_timeout(create_harness, monkeypatch):
    monkeypatch.setattr(disconnects, "DETACHED_CALL_TIMEOUT", 0.05)
    harness = create_harness(budget_total=1)
    harness.provider.script(times=1, hang=True)
    await (await start_and_disconnect(harness)).task
    assert (await harness.get_budget())["pending"] == harness.attempt["exposure_usd"]
    assert get_outcome(await harness.post(LONG_REQUEST)) == "miss"


async def test_a_rejection_releases_a_detached_call(create_harness):
    harness = create_harness(budget_total=1)
    harness.provider.script(hang=True, status=429)
    client = await start_and_disconnect(harness)
    await harness.wait_for_settled_budget()
    harness.provider.release()
    await client.task
    assert get_fields(await harness.get_budget(), "spent", "pending") == ("0", "0")
    assert [attempt.settlement_state for attempt in read_final_attempts(harness)] == ["released"]


@pytest.mark.parametrize("settings", [{"budget_total": 1}, {}])
async def test_a_stream_is_read_from_its_finish_reason_to_its_usage(create_harness, settings):
    harness = create_harness(**settings)
    harness.provider.script(events=2, hang_after=4, **LONG_RESPONSE)
    client = DisconnectingClient(harness, LONG_REQUEST | {"stream": True})
    await async_wait_until(lambda: b'"stop"' in client.received)
    await client.disconnect()
    await asyncio.sleep(0.05)
    harness.provider.release()
    await client.task
    assert get_fields(harness.attempt, "settlement_state", "cost_usd") == ("settled", "0.16")


async def test_usage_counts_if_the_app_reads_a_stream_after_the_disconnect(create_harness):
    def create_host(provider):
        async def app(scope, receive, send):
            body = json.loads((await receive())["body"])
            async with (
                create_provider_client(provider) as client,
                payonce.attempt(body, provider="openai") as call,
            ):
                response = await client.post(CHAT, json=call.body)
                call.finish(response.status_code, response.content)

        return app

    harness = create_harness(create_host, budget_total=1)
    harness.provider.script(hang=True, **LONG_RESPONSE)
    client = await start_and_disconnect(harness, LONG_REQUEST | {"stream": True})
    await harness.wait_for_settled_budget()
    harness.provider.release()
    await client.task
    assert get_fields(await harness.get_budget(), "spent", "pending") == ("0.16", "0")


UNAUTHENTICATED = {"auth": None, "cache_enabled": False}
JUST_UNDER_HALF = "4.999999999"


@pytest.mark.parametrize("on_disconnect", ["detach", "cancel"])
async def test_unauthenticated_disconnects_leave_half_of_the_total(create_harness, on_disconnect):
    harness = create_harness(budget_total=10, on_disconnect=on_disconnect, **UNAUTHENTICATED)
    harness.provider.script(times=3, hang=True, status=401)
    clients = []
    for index, choice_count in enumerate((998, 400, 400)):
        body = build_chat_body(model="gpt-4o", max_tokens=1000, n=choice_count)
        clients.append(await start_and_disconnect(harness, body, key=f"sk-invalid-{index}"))
        assert (await harness.wait_for_settled_budget())["pending"] == JUST_UNDER_HALF
    assert (await harness.post(LONG_REQUEST)).status_code == 200
    harness.provider.release()
    await asyncio.gather(*(client.task for client in clients))
    assert (await harness.get_budget())["pending"] == {"detach": "0", "cancel": JUST_UNDER_HALF}[
        on_disconnect
    ]


async def test_an_unauthenticated_stream_is_cancelled_at_its_status(create_harness):
    harness = create_harness(budget_total=10, **UNAUTHENTICATED)
    harness.provider.script(hang=True, hang_after=1)
    client = await start_and_disconnect(harness, LONG_REQUEST | {"stream": True})
    await harness.wait_for_settled_budget()
    assert not client.task.done()
    harness.provider.release()
    await client.task
    # The status has authenticated the caller.
    await (await start_and_disconnect(harness, LONG_REQUEST | {"stream": True})).task
    assert harness.read_column("attempt", "settlement_state") == ["pending", "pending"]


async def test_a_2xx_status_lifts_the_exposure_cap_of_a_disconnected_stream(create_harness):
    harness = create_harness(budget_total=10, **UNAUTHENTICATED)
    harness.provider.script(hang=True, hang_after=1)
    body = build_chat_body(model="gpt-4o", max_tokens=1000, n=800, stream=True)
    client = await start_and_disconnect(harness, body)
    assert (await harness.wait_for_settled_budget())["pending"] == JUST_UNDER_HALF
    harness.provider.release()
    await client.task
    released, pending = harness.read_records("attempt")
    assert [each["attempt_id"] for each in harness.read_records("reconciliation")] == [
        released["attempt_id"]
    ]
    assert Decimal(pending["exposure_usd"]) >= 8
    async with asyncio.timeout(30):
        while (await harness.get_budget())["pending"] != pending["exposure_usd"]:
            await asyncio.sleep(0.02)


@pytest.mark.parametrize(
    "settings", [{}, {"budget_total": 100}, {"budget_total": 100, "on_disconnect": "cancel"}]
)
async def test_unauthenticated_disconnects_are_within_the_ledger_limit(create_harness, settings):
    harness = create_harness(**settings, **UNAUTHENTICATED)
    harness.provider.script(hang=True, status=401)
    clients = [DisconnectingClient(harness, key=f"sk-invalid-{index}") for index in range(200)]
    await async_wait_until(lambda: harness.provider.count() == len(clients))
    await asyncio.gather(*(client.disconnect() for client in clients))
    await harness.wait_for_settled_budget()
    harness.provider.release()
    await asyncio.gather(*(client.task for client in clients))
    assert 0 < len(harness.read_records()) <= 20


async def test_a_priced_call_on_an_unknown_route_is_detached_and_settled(create_harness):
    def create_gateway(provider, options):
        def call_chat_route(scope, receive, send):
            return provider({**scope, "path": CHAT}, receive, send)

        return payonce.PayOnceMiddleware(call_chat_route, default_format=UnknownRoute(), **options)

    harness = create_harness(around=create_gateway, budget_total=1)
    harness.provider.script(hang=True, **LONG_RESPONSE)
    client = await start_and_disconnect(harness, path="/ask")
    await async_wait_until(lambda: harness.read_records("attempt"))
    harness.provider.release()
    await client.task
    assert (await harness.wait_for_settled_budget())["spent"] == "0.16"
