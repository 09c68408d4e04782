"""Settlement of error responses, and the retry after a rejected `stream_options`."""

import asyncio
from contextlib import suppress

import httpx
import openai
import pydantic
import pytest
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

import payonce
from payonce.sidecar.address import UpstreamAddress
from payonce.sidecar.relay import RelayApp
from payonce.testing import serve
from tests.asgi.harness import CHAT, build_one_dollar_request, create_static_app
from tests.asgi.proxies import (
    PRIMARY,
    create_fallback_app,
    create_handler_app,
    create_provider_client,
)
from tests.asgi.sample_requests import NON_STREAMING


def build_schema_error(tool_name):
    message = f"Invalid schema for function '{tool_name}'."
    return {"error": {"message": message, "type": "invalid_request_error"}}


@pytest.fixture
def is_slow(monkeypatch):
    """Every response exceeds the elapsed-time thresholds, so only structured fields release it."""
    monkeypatch.setattr("payonce.budget.failure_billing._QUICK_SERVER_ERROR_SECONDS", -1)
    monkeypatch.setattr("payonce.budget.failure_billing._QUICK_REJECTION_SECONDS", -1)


@pytest.mark.parametrize(
    "host", [None, create_fallback_app(PRIMARY)], ids=["middleware", "attempt"]
)
@pytest.mark.parametrize("tool_name", ["list_users", "list_blocked_users"])
async def test_a_400_about_a_tool_is_released(create_harness, host, tool_name):
    harness = create_harness(host)
    harness.provider.script(status=400, error=build_schema_error(tool_name))
    await harness.post(build_one_dollar_request())
    assert harness.attempt["settlement_state"] == "released"


@pytest.mark.parametrize(
    ("host", "expected"), [(None, "pending"), (create_fallback_app(PRIMARY), "released")]
)
async def test_a_slow_generic_400_is_pending_only_if_it_is_the_apps_own(
    create_harness, is_slow, host, expected
):
    harness = create_harness(host)
    harness.provider.script(status=400, error=build_schema_error("list_blocked_users"))
    await harness.post(build_one_dollar_request())
    assert harness.attempt["settlement_state"] == expected


async def test_a_slow_generic_400_from_a_relayed_upstream_is_released(
    create_harness, is_slow, provider
):
    provider.script(status=400, error=build_schema_error("list_blocked_users"))
    harness = create_harness(lambda _: RelayApp(UpstreamAddress(provider.url)))
    with serve(harness.app) as url:
        await asyncio.to_thread(httpx.post, url + CHAT, json=build_one_dollar_request())
    assert harness.attempt["settlement_state"] == "released"


async def call_bedrock(provider, body, path):
    async with (
        create_provider_client(provider) as client,
        payonce.attempt(body, provider="bedrock", model="amazon.nova-lite-v1:0") as attempt,
    ):
        response = await client.post(path, json=attempt.body)
        attempt.finish(response.status_code, response.content, response.headers)
    return response


@pytest.mark.parametrize(
    "host", [None, create_handler_app(call_bedrock)], ids=["middleware", "attempt"]
)
async def test_a_slow_bedrock_400_is_released_by_its_header(create_harness, is_slow, host):
    harness = create_harness(host)
    harness.provider.script(status=400)
    path, body = NON_STREAMING["bedrock_converse"]
    await harness.post(body, path)
    assert harness.attempt["settlement_state"] == "released"


@pytest.mark.parametrize(
    ("first_event", "expected"), [(b"", "released"), (b'data: {"choices": [{\n\n', "pending")]
)
async def test_an_error_event_is_released_only_if_all_earlier_events_were_parsed(
    create_harness, first_event, expected
):
    harness = create_harness(
        create_static_app(first_event + b'data: {"error": {"type": "server_error"}}\n\n')
    )
    await harness.post(build_one_dollar_request(stream=True))
    assert harness.attempt["settlement_state"] == expected


def create_streaming_host(style):
    """Return a host that sends its 200 before it calls the provider."""

    def create_app(provider):
        async def generate_chunks(body):
            async with create_provider_client(provider) as client:
                if style == "sdk":
                    base_url = "http://provider/v1"
                    sdk = openai.AsyncOpenAI(api_key="k", base_url=base_url, http_client=client)
                    async for chunk in await sdk.chat.completions.create(**body):
                        yield f"data: {chunk.model_dump_json()}\n\n"
                    yield "data: [DONE]\n\n"
                else:
                    yield (await client.post(CHAT, json=body)).content

        async def endpoint(request):
            return StreamingResponse(generate_chunks(await request.json()))

        return Starlette(routes=[Route(CHAT, endpoint, methods=["POST"])])

    return create_app


@pytest.mark.parametrize("style", ["sdk", "bytes"])
async def test_a_started_stream_is_retried_without_stream_options(create_harness, style):
    harness = create_harness(create_streaming_host(style))
    harness.provider.script(reject_fields=("stream_options",))
    with serve(harness.app) as url:
        response = await asyncio.to_thread(
            httpx.post, url + CHAT, json=build_one_dollar_request(stream=True)
        )
    assert response.text.startswith("data: ")
    assert response.text.endswith("[DONE]\n\n")
    assert ["stream_options" in call.body for call in harness.provider.calls] == [True, False]
    assert harness.read_column("attempt", "settlement_state") == ["released", "pending"]


async def test_a_started_stream_relays_the_error_of_its_retry(create_harness):
    harness, error = (
        create_harness(create_streaming_host("bytes")),
        build_schema_error("list_users"),
    )
    harness.provider.script(status=400, error=error)
    assert (await harness.post(build_one_dollar_request(stream=True))).json() == error
    assert harness.provider.count() == 2


class StrictRequest(pydantic.BaseModel, extra="forbid"):
    model: str
    messages: list
    max_tokens: int
    temperature: float
    stream: bool


def create_buffering_host(check_request=None, check_response=None):
    """Return a host that reads the provider's full response, and wraps an error in a 502."""

    def create_app(provider):
        async def endpoint(request):
            body = await request.json()
            if check_request:
                check_request(body)
            async with create_provider_client(provider) as client:
                response = await client.post(CHAT, json=body)
            if check_response:
                check_response(response)
            return Response(response.content, 502 if response.is_error else 200)

        return Starlette(routes=[Route(CHAT, endpoint, methods=["POST"])])

    return create_app


@pytest.mark.parametrize(
    ("check_response", "error_type"),
    [
        (lambda response: response.content + "text", TypeError),
        (lambda response: StrictRequest(model=response.text), pydantic.ValidationError),
    ],
    ids=["TypeError", "ValidationError"],
)
async def test_an_exception_after_a_paid_call_is_pending_and_not_retried(
    create_harness, monkeypatch, check_response, error_type
):
    monkeypatch.setattr("payonce.asgi.host_failure._KEY_LOOKUP_SECONDS", -1)
    harness = create_harness(create_buffering_host(check_response=check_response))
    with suppress(error_type):
        await harness.post(build_one_dollar_request(stream=True))
    assert harness.provider.count() == 1
    assert harness.read_column("attempt", "settlement_state") == ["pending"]


async def test_a_strict_request_model_is_retried_without_stream_options(create_harness):
    harness = create_harness(create_buffering_host(check_request=StrictRequest.model_validate))
    assert (await harness.post(build_one_dollar_request(stream=True))).text.endswith("[DONE]\n\n")
    assert ["stream_options" in call.body for call in harness.provider.calls] == [False]


@pytest.mark.parametrize(
    "error",
    [
        {"object": "error", "type": "BadRequestError", "param": None, "code": 400},
        {"error": {"code": 400, "status": "INVALID_ARGUMENT"}},
    ],
    ids=["vllm", "gemini"],
)
async def test_a_wrapped_400_with_a_numeric_code_is_retried(create_harness, error):
    harness = create_harness(create_buffering_host())
    harness.provider.script(times=1, status=400, error=error)
    assert (await harness.post(build_one_dollar_request(stream=True))).text.endswith("[DONE]\n\n")
    assert ["stream_options" in call.body for call in harness.provider.calls] == [True, False]
