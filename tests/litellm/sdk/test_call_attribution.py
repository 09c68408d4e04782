"""Attribution of calls and entries to tenants, also with the middleware and the callback."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import litellm
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from payonce import PayOnceMiddleware
from payonce.testing import serve
from tests.litellm.sdk.calls import GPT, MESSAGES, build_deployment, call, run_function
from tests.redis_server import wait_until
from tests.support import build_auth_headers, build_chat_body, read_records

pytestmark = pytest.mark.slow

PATH = "/v1/chat/completions"


def serve_route(handle_request, callback):
    app = Starlette(routes=[Route(PATH, handle_request, methods=["POST"])])
    return serve(PayOnceMiddleware(app, settings=callback.runtime_provider.settings))


@pytest.mark.parametrize("through_router", [False, True])
def test_executor_call_is_recorded_once_for_its_tenant(
    enable_callback, provider, tmp_path, through_router
):
    deployment = build_deployment("gpt-4o-mini", GPT, provider)
    complete = partial(litellm.completion, **deployment["litellm_params"])
    if through_router:
        complete = partial(litellm.Router([deployment]).completion, model="gpt-4o-mini")

    async def handle_request(request):
        send_call = partial(complete, messages=(await request.json())["messages"], temperature=0)
        response = await asyncio.get_running_loop().run_in_executor(None, send_call)
        return JSONResponse(response.model_dump())

    with serve_route(handle_request, enable_callback(auth="trusted", budget_total="10")) as url:
        responses = [
            httpx.post(url + PATH, json=build_chat_body(), headers=build_auth_headers(key))
            for key in "aba"
        ]
    first, other, repeat = (response.json()["id"] for response in responses)
    assert first == repeat != other
    attempts = read_records(tmp_path, "attempt")
    request_records = read_records(tmp_path, "delivery")
    assert (provider.count(), len(request_records)) == (2, 3)
    assert [a["tenant"] for a in attempts] == [d["tenant"] for d in request_records[:2]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("through_router", [False, True])
def test_out_of_order_threads_record_one_attempt_each(
    enable_callback, provider, tmp_path, through_router, stream
):
    deployment = build_deployment("gpt-4o-mini", GPT, provider)
    complete = partial(litellm.completion, **deployment["litellm_params"])
    if through_router:
        complete = partial(litellm.Router([deployment]).completion, model="gpt-4o-mini")
    events = []

    def send_call(messages):
        events.append(event := threading.Event())
        event.wait(30)
        if not stream:
            return complete(messages=messages)
        chunks = complete(messages=messages, stream=True, stream_options={"include_usage": True})
        return litellm.stream_chunk_builder(list(chunks))

    async def handle_request(request):
        messages = (await request.json())["messages"]
        response = await asyncio.get_running_loop().run_in_executor(None, send_call, messages)
        return JSONResponse(response.model_dump())

    callback = enable_callback(auth="trusted", budget_total="10")
    with serve_route(handle_request, callback) as url, ThreadPoolExecutor(3) as pool:
        responses = []
        for key in "abc":
            post = partial(
                httpx.post,
                url + PATH,
                json=build_chat_body(),
                headers=build_auth_headers(key),
                timeout=30,
            )
            responses.append(pool.submit(post))
            wait_until(lambda: len(events) == len(responses))
        for index in (1, 0, 2):
            events[index].set()
            responses[index].result().raise_for_status()
    attempts = read_records(tmp_path, "attempt")
    assert [attempt["attempt_scope"] for attempt in attempts] == ["upstream_call"] * 3
    assert {attempt["settlement_state"] for attempt in attempts} == {"settled"}
    assert len({attempt["tenant"] for attempt in attempts} - {None}) == provider.count() == 3


def test_direct_provider_call_is_checked_against_the_budget(enable_callback, provider):
    async def handle_request(request):
        async with httpx.AsyncClient() as client:
            response = await client.post(provider.url + PATH, json=await request.json())
        return JSONResponse(response.json())

    def get_status(number):
        return httpx.post(
            url + PATH, json=build_chat_body(str(number)), headers=build_auth_headers("a")
        ).status_code

    callback = enable_callback(auth="trusted", budget_total="0")
    with serve_route(handle_request, callback) as url, ThreadPoolExecutor(30) as pool:
        assert set(pool.map(get_status, range(30))) == {402}
    assert provider.count() == 0


@pytest.mark.parametrize("name", ["x-lang", "user-agent"])
def test_configured_header_is_in_the_key(enable_callback, provider, name):
    enable_callback(cache_key_headers=name)
    for language in ("en", "de", "en"):
        call(provider, extra_headers={name: language})
    assert provider.count() == 2


def test_trace_id_is_not_in_the_key(enable_callback, provider):
    enable_callback()
    for trace in "ab":
        call(provider, extra_headers={"traceparent": trace, "Idempotency-Key": trace})
    assert provider.count() == 1


@pytest.mark.parametrize("through_router", [False, True])
def test_forwarded_provider_key_is_in_the_key(enable_callback, provider, through_router):
    enable_callback()
    deployment = build_deployment(GPT, GPT, provider)
    target = litellm.Router([deployment]) if through_router else litellm
    for key in ("right", "wrong"):
        arguments = {**deployment["litellm_params"], "api_key": key, "temperature": 0}
        run_function(
            target, "acompletion", **arguments, messages=MESSAGES, metadata={"tenant": "acme"}
        )
    assert provider.count() == 2


def test_attempt_records_end_user_and_tags(enable_callback, provider, tmp_path):
    enable_callback()
    call(provider, user="ann", metadata={"tags": ["search", "beta"]}, litellm_call_id="call-1")
    (attempt,) = read_records(tmp_path, "attempt")
    assert attempt["end_user"] is not None
    assert (len(attempt["tags"]), attempt["host_request_id"]) == (2, "call-1")


def test_route_that_appends_a_message_records_one_attempt_per_request(
    enable_callback, provider, tmp_path
):
    params = build_deployment("gpt-4o-mini", GPT, provider)["litellm_params"]

    async def handle_request(request):
        messages = [*(await request.json())["messages"], {"role": "system", "content": "Be brief."}]
        complete = partial(litellm.completion, **params, messages=messages)
        response = await asyncio.get_running_loop().run_in_executor(None, complete)
        return JSONResponse(response.model_dump())

    with serve_route(handle_request, enable_callback(auth="trusted")) as url:
        for key in "abcde":
            httpx.post(
                url + PATH, json=build_chat_body(), headers=build_auth_headers(key), timeout=30
            ).raise_for_status()
    attempts = read_records(tmp_path, "attempt")
    assert [attempt["attempt_scope"] for attempt in attempts] == ["upstream_call"] * 5


def test_conversations_with_the_same_last_message_are_charged_separately(
    enable_callback, provider, tmp_path
):
    params = build_deployment("gpt-4o-mini", GPT, provider)["litellm_params"]
    events = []

    def complete(messages):
        events.append(event := threading.Event())
        event.wait(30)
        return litellm.completion(**params, messages=messages)

    async def handle_request(request):
        messages = (await request.json())["messages"]
        response = await asyncio.get_running_loop().run_in_executor(None, complete, messages)
        return JSONResponse(response.model_dump())

    expected, futures = {}, []
    with (
        serve_route(handle_request, enable_callback(auth="trusted")) as url,
        ThreadPoolExecutor(2) as pool,
    ):
        for key in "ab":
            body = build_chat_body(key)
            body["messages"].append({"role": "user", "content": "continue"})
            post = partial(
                httpx.post, url + PATH, json=body, headers=build_auth_headers(key), timeout=30
            )
            futures.append(pool.submit(post))
            wait_until(lambda: len(events) == len(futures))
        for index, output_tokens in ((1, 251), (0, 1)):
            provider.script(times=1, output_tokens=output_tokens)
            events[index].set()
            expected[futures[index].result().headers["x-payonce-request-id"]] = output_tokens
    attempts = read_records(tmp_path, "attempt")
    assert {attempt["request_id"]: attempt["output_tokens"] for attempt in attempts} == expected
