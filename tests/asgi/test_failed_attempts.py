"""A failed attempt counts against the budget at the amount that could have been billed."""

import asyncio
from decimal import Decimal

import httpx
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import StreamingResponse
from starlette.routing import Route

from payonce.runtime.provider import close_all
from tests.asgi.harness import CHAT, build_one_dollar_request, call_app, get_fields
from tests.asgi.proxies import create_handler_app, create_provider_client, run_fallback_loop
from tests.support import build_auth_headers, build_chat_body

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
GPT_5 = build_chat_body(model="gpt-5", temperature=1)
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
PASSTHROUGH = Middleware(BaseHTTPMiddleware, lambda request, call_next: call_next(request))


def build_claude_request(model, **fields):
    return {"model": model, "max_tokens": 64_000, "messages": GPT_5["messages"], **fields}


async def stream_and_disconnect(harness, body, path, should_disconnect):
    """Read a stream until `should_disconnect(chunk)` is true. Return the status."""
    sent, disconnected = [], asyncio.Event()

    async def send(message):
        sent.append(message)
        if should_disconnect(message.get("body", b"")):
            disconnected.set()

    await call_app(harness.app, body, send, path=path, disconnect_event=disconnected)
    return sent[0]["status"]


def create_raising_host(in_stream, middleware=()):
    """Return a host that raises an exception when the provider returns an error."""

    def host(provider):
        async def call_provider(body):
            async with create_provider_client(provider) as client:
                response = await client.post(CHAT, json=body)
            yield response.raise_for_status().content

        async def handle_route(request):
            chunks = call_provider(await request.json())
            return StreamingResponse(chunks if in_stream else [await anext(chunks)])

        return Starlette(
            routes=[Route(CHAT, handle_route, methods=["POST"])], middleware=middleware
        )

    return host


@pytest.mark.parametrize(
    "host",
    [
        None,
        create_raising_host(False),
        create_raising_host(True),
        create_raising_host(True, [PASSTHROUGH]),
    ],
)
async def test_an_outage_costs_nothing(create_harness, host):
    harness = create_harness(host, budget_per_tenant=5)
    harness.provider.script(times=200, status=500)
    for _ in range(200):
        await harness.post(GPT_5)
    assert (await harness.post(GPT_5)).json()["model"] == "gpt-5"
    assert get_fields(await harness.get_budget(), "pending", "held") == ("0", "0")


async def test_stream_starting_with_an_error_releases_the_budget_for_its_fallback(create_harness):
    async def handle_request(provider, body, path):
        for model in ("claude-opus-4-5", "claude-sonnet-4-5"):
            response = await run_fallback_loop(
                provider, body, path, [{"provider": "anthropic", "model": model}]
            )
            if b"overloaded_error" not in response.content:
                return response
        raise AssertionError

    harness = create_harness(create_handler_app(handle_request), budget_per_tenant=5)
    harness.provider.script("claude-opus-4-5", error_after=0, error=OVERLOADED)
    for _ in range(100):
        response = await harness.post(
            build_claude_request("claude-opus-4-5", stream=True), MESSAGES
        )
        assert "message_stop" in response.text
    assert (await harness.get_budget())["pending"] == "0"


async def test_timeouts_are_pending_at_less_than_their_estimate(create_harness):
    async def handle_request(provider, body, path):
        if len(harness.read_records("attempt")) < 100:
            raise httpx.ReadTimeout("")
        async with create_provider_client(provider) as client:
            return await client.post(path, json=body)

    harness = create_harness(create_handler_app(handle_request), budget_per_tenant=5)
    body = build_claude_request("claude-sonnet-4-5")
    assert [(await harness.post(body, MESSAGES)).status_code for _ in range(101)][-1] == 200
    assert Decimal("1.5") < Decimal((await harness.get_budget())["pending"]) < 2
    attempt = harness.read_records("attempt")[0]
    assert (attempt["cost_usd"], attempt["output_tokens"]) == (None, None)
    assert Decimal(attempt["exposure_usd"]) < 1 > Decimal(attempt["estimated_cost_usd"]) > 0.96


@pytest.mark.parametrize(
    ("body", "path"),
    [
        (build_claude_request("claude-opus-4-5", stream=True), MESSAGES),
        ({"model": "gpt-5", "input": "Hi", "stream": True, "previous_response_id": "r"}, RESPONSES),
    ],
)
async def test_repeated_stream_disconnects_do_not_exhaust_the_budget(create_harness, body, path):
    harness = create_harness(budget_per_tenant=5)
    harness.provider.script(events=50, text="word " * 50, hang_after=8)
    statuses = {
        await stream_and_disconnect(harness, body, path, lambda chunk: b"word" in chunk)
        for _ in range(51)
    }
    assert statuses == {200}
    assert set(harness.read_column("attempt", "settlement_state")) == {"pending"}


async def test_previous_response_id_reserves_its_known_tokens_after_restart(create_harness):
    harness = create_harness(budget_per_tenant=5)
    harness.provider.script(input_tokens=3000, output_tokens=500)
    first = (await harness.post({"model": "gpt-5", "input": "Hi"}, RESPONSES)).json()
    close_all()
    for pointer in (first["id"], "resp_unknown"):
        await harness.post(
            {"model": "gpt-5", "input": "Hi", "previous_response_id": pointer}, RESPONSES
        )
    _, known, unknown = sorted(harness.read_column("attempt", "input_budget"))
    assert 3500 < known < 4500 < 200_000 < unknown


@pytest.fixture
def short_usage_timeout(monkeypatch):
    monkeypatch.setattr("payonce.pipeline.disconnects.STREAM_USAGE_TIMEOUT", 0.01)


@pytest.mark.usefixtures("short_usage_timeout")
@pytest.mark.parametrize(("word", "tokens"), [("the ", 1), ("7f3a9c ", 5), ("語彙", 2)])
async def test_disconnect_before_usage_counts_the_streamed_tokens(create_harness, word, tokens):
    harness = create_harness(budget_per_tenant="0.5")
    text, body = word * (4000 // tokens), GPT_5 | {"stream": True, "max_completion_tokens": 4096}
    harness.provider.script(text=text, events=20, hang_after=22, output_tokens=4000)
    while (
        await stream_and_disconnect(
            harness, body, CHAT, lambda chunk: b'"finish_reason":"stop"' in chunk
        )
        == 200
    ):
        pass
    assert 0.4 <= harness.provider.count() * 4000 * 10e-6 <= 0.5


@pytest.mark.parametrize(
    ("status", "error", "delay"),
    [
        (400, {"error": {"code": "guardrail_intervened", "type": "invalid_request_error"}}, 0),
        (400, {"detail": "No."}, 0.11),
        (422, {"detail": "No."}, 0.11),
    ],
)
async def test_responses_rejected_by_a_guardrail_count_against_the_budget(
    create_harness, status, error, delay
):
    async def apply_guardrail(provider, body, path):
        async with create_provider_client(provider) as client:
            await client.post(path, json=body)
        await asyncio.sleep(delay)
        return httpx.Response(status, json=error)

    harness = create_harness(create_handler_app(apply_guardrail), budget_total="0.05")
    harness.provider.script(output_tokens=1000)
    for _ in range(100):
        await harness.post(GPT_5 | {"max_tokens": 1000})
    assert 3 <= harness.provider.count() <= 5


@pytest.mark.parametrize(
    ("code", "state"), [("context_length_exceeded", "released"), ("content_filter", "pending")]
)
async def test_provider_400_is_classified_by_its_body_regardless_of_latency(harness, code, state):
    error = {"error": {"message": "No.", "type": "invalid_request_error", "code": code}}
    for delay in (0, 0.11):
        harness.provider.script(times=1, status=400, error=error, delay=delay)
        await harness.post(GPT_5)
    assert harness.read_column("attempt", "settlement_state") == [state] * 2


async def test_budget_release_statuses_overrides_the_classification(create_harness):
    harness = create_harness(budget_release_statuses="504")
    for status in (504, 500):
        harness.provider.script(times=1, status=status)
        await harness.post(GPT_5)
    assert harness.read_column("attempt", "settlement_state") == ["released", "pending"]


async def test_a_call_that_is_not_streamed_counts_at_least_its_models_recent_mean(harness):
    harness.provider.script(times=1, output_tokens=9000)
    harness.provider.script(status=504)
    await harness.post_each(GPT_5, GPT_5, GPT_5 | {"stream": True})
    _, non_streamed, streamed = harness.read_column("attempt", "exposure_usd")
    assert (round(Decimal(non_streamed), 2), round(Decimal(streamed), 2)) == (
        Decimal("0.09"),
        Decimal("0.01"),
    )


async def test_a_prefix_that_was_just_read_counts_at_the_cache_read_price(harness):
    body = build_claude_request("claude-opus-4-5", system="The same long instructions. " * 8000)
    harness.provider.script(times=1, input_tokens=40_010, cache_read_tokens=40_000)
    harness.provider.script(status=504)
    for key in ("sk-alice", "sk-alice", "sk-bob"):
        await harness.post(body, MESSAGES, key=key)
    _, warm, cold = harness.read_column("attempt", "exposure_usd")
    assert Decimal(cold) - Decimal(warm) == 40_000 * Decimal("4.5e-6")


async def test_burst_of_cheap_requests_is_fully_admitted(create_harness):
    harness = create_harness(budget_per_tenant=50)
    harness.provider.script(delay=0.05, output_tokens=400)
    responses = await asyncio.gather(*(harness.post(GPT_5) for _ in range(50)))
    assert {response.status_code for response in responses} == {200}


async def test_streams_from_before_a_budget_was_set_count_at_their_cost(create_harness):
    before = create_harness()
    await before.post_each(*[GPT_5 | {"stream": True}] * 40)
    close_all()
    harness = create_harness(budget_per_tenant=5)
    assert (await harness.post(GPT_5)).status_code == 200
    assert (await harness.get_budget())["pending"] == "0"


async def test_background_job_is_settled_once_by_a_poll_with_usage(create_harness):
    harness = create_harness(budget_per_tenant=5)
    harness.provider.script(polls=1, output_tokens=1000, input_tokens=0)
    job = (
        await harness.post({"model": "gpt-5", "input": "Hi", "background": True}, RESPONSES)
    ).json()
    close_all()
    path, headers = f"{RESPONSES}/{job['id']}", build_auth_headers("sk-alice")
    await harness.client.get(path, headers=headers)
    assert (await harness.get_budget())["pending"] == harness.attempt["estimated_cost_usd"]
    for _ in range(3):
        assert (await harness.client.get(path, headers=headers)).json()["status"] == "completed"
    assert get_fields(await harness.get_budget(), "spent", "held", "pending") == ("0.01", "0", "0")
    assert harness.read_column("reconciliation", "cost_usd") == ["0.01"]


async def test_paid_response_has_the_budget_remaining_header(create_harness):
    harness = create_harness(budget_per_tenant=5, budget_total=20)
    miss, hit = (
        await harness.post(build_one_dollar_request()),
        await harness.post(build_one_dollar_request()),
    )
    assert miss.headers["x-payonce-budget-remaining"] == "4.995"
    assert "x-payonce-budget-remaining" not in hit.headers


@pytest.mark.usefixtures("short_usage_timeout")
async def test_disconnect_behind_base_http_middleware_is_recorded_as_disconnected(create_harness):
    harness = create_harness(lambda provider: PASSTHROUGH.cls(provider, *PASSTHROUGH.args))
    harness.provider.script(events=2, hang_after=4)
    await stream_and_disconnect(
        harness, GPT_5 | {"stream": True}, CHAT, lambda chunk: b'"stop"' in chunk
    )
    assert harness.attempt["error_class"] == "disconnected"
    assert Decimal(harness.attempt["exposure_usd"]) > Decimal("0.01")
