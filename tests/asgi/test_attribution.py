"""Attribution by context, and uncaught refusals."""

import asyncio
import concurrent.futures
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import httpx
import pytest
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route

import payonce
from tests.asgi.harness import (
    CHAT,
    async_wait_until,
    build_one_dollar_request,
    call_app,
    get_fields,
)
from tests.asgi.proxies import PRIMARY, create_handler_app

PASS_THROUGH = Middleware(BaseHTTPMiddleware, lambda request, call_next: call_next(request))


def make_attempt(body, output_tokens=5):
    content = {
        "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 1, "completion_tokens": output_tokens},
    }
    with payonce.attempt(body, **PRIMARY) as attempt:
        attempt.finish(200, content)
    return httpx.Response(200, json=content)


def run_in_raw_thread(function, *args):
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run).start()
    return asyncio.wrap_future(future)


async def test_conversations_with_the_same_last_message_are_charged_separately(create_harness):
    events = []

    async def handle_request(provider, body, path):
        events.append(event := asyncio.Event())
        await event.wait()
        output_tokens = int(body["messages"][0]["content"])
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(None, make_attempt, body, output_tokens)

    harness, tasks = create_harness(create_handler_app(handle_request)), []
    for key, text in (("a", "1"), ("b", "251")):
        body = build_one_dollar_request(text)
        body["messages"].append({"role": "user", "content": "continue"})
        tasks.append(asyncio.create_task(harness.post(body, key=key)))
        await async_wait_until(lambda: len(events) == len(tasks))
    for index in (1, 0):
        events[index].set()
        await tasks[index]
    assert [(await harness.get_budget(tenant=key))["spent"] for key in "ab"] == ["0.001", "0.251"]


async def test_a_pool_thread_does_not_keep_the_previous_request(create_harness):
    async def handle_request(provider, body, path):
        return await asyncio.wrap_future(pool.submit(make_attempt, body=body))

    harness = create_harness(create_handler_app(handle_request))
    with ThreadPoolExecutor(1) as pool:
        await harness.post(build_one_dollar_request())
        await asyncio.wrap_future(pool.submit(make_attempt, build_one_dollar_request()))
    assert list(map(bool, harness.read_column("attempt", "tenant"))) == [True, False]


async def test_a_pool_task_that_outlives_the_response_keeps_its_tenant(create_harness):
    async def handle_request(provider, body, path):
        pool.submit(has_responded.wait)
        futures.append(pool.submit(make_attempt, build_one_dollar_request("Summarize"), 100))
        return await asyncio.to_thread(make_attempt, body)

    harness, has_responded, futures = (
        create_harness(create_handler_app(handle_request)),
        threading.Event(),
        [],
    )
    with ThreadPoolExecutor(1) as pool:
        await harness.post(build_one_dollar_request())
        has_responded.set()
        await asyncio.wrap_future(futures[0])
    assert (await harness.get_budget(tenant="sk-alice"))["spent"] == "0.105"


async def test_other_context_variables_are_not_propagated(harness):
    variable = ContextVar("variable", default="unset")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        variable.set("set")
        assert pool.submit(variable.get).result() == "unset"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="InterpreterPoolExecutor is new in 3.14")
async def test_an_interpreter_pool_works_inside_a_request(create_harness):
    async def handle_request(provider, body, path):
        with concurrent.futures.InterpreterPoolExecutor(1) as pool:
            return httpx.Response(200, json=await asyncio.wrap_future(pool.submit(pow, 2, 5)))

    assert (await create_harness(create_handler_app(handle_request)).post()).json() == 32


async def test_a_call_in_a_raw_thread_is_unattributed(create_harness, caplog):
    harness = create_harness(
        create_handler_app(lambda provider, body, path: run_in_raw_thread(make_attempt, body))
    )
    await harness.post(build_one_dollar_request())
    attempts = [
        (each["attempt_scope"], bool(each["tenant"])) for each in harness.read_records("attempt")
    ]
    assert attempts == [("upstream_call", False), ("host_call", True)]
    assert (await harness.get_budget())["spent"] == "0.01"
    assert "fault call_unattributed" in caplog.text
    assert "part_of" in caplog.text


async def call_model(request):
    async with payonce.attempt(build_one_dollar_request(), **PRIMARY):
        raise AssertionError("the attempt was admitted")


async def call_model_in_task_group(request):
    async with asyncio.TaskGroup() as group:
        group.create_task(call_model(request))


def create_app(endpoint, path="/ask", **options):
    return Starlette(routes=[Route(path, endpoint, methods=["POST"])], **options)


INSTALLATIONS = {
    "wrapped": lambda endpoint, options: payonce.PayOnceMiddleware(create_app(endpoint), **options),
    "debug": lambda endpoint, options: payonce.PayOnceMiddleware(
        create_app(endpoint, debug=True), **options
    ),
    "added": lambda endpoint, options: create_app(
        endpoint, middleware=[Middleware(payonce.PayOnceMiddleware, **options)]
    ),
    "mounted": lambda endpoint, options: Starlette(
        routes=[Mount("", create_app(endpoint))],
        middleware=[Middleware(payonce.PayOnceMiddleware, **options), PASS_THROUGH],
    ),
}


@pytest.mark.parametrize("endpoint", [call_model, call_model_in_task_group])
@pytest.mark.parametrize("installation", INSTALLATIONS)
async def test_an_uncaught_refusal_becomes_its_response(create_harness, installation, endpoint):
    install = INSTALLATIONS[installation]
    harness = create_harness(around=lambda _, options: install(endpoint, options), budget_total=0)
    # The first admin request starts the worker, as the lifespan does in a server.
    await harness.get_budget()
    response = await harness.post({}, "/ask")
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["budget"]) == (
        402,
        "budget_exceeded",
        "total",
    )
    assert "spent" not in response.text


async def test_a_refusal_from_a_raw_thread_releases_the_host_call(create_harness):
    async def endpoint(request):
        await run_in_raw_thread(make_attempt, build_one_dollar_request(max_tokens=2000))

    harness = create_harness(lambda _: create_app(endpoint, CHAT), budget_total="1.5")
    assert (await harness.post(build_one_dollar_request())).status_code == 402
    assert get_fields(await harness.get_budget(), "held", "pending") == ("0", "0")


async def test_a_handled_refusal_keeps_the_response_of_its_handler(create_harness):
    handlers = {payonce.Refused: lambda request, error: JSONResponse("Handled", 500)}
    harness = create_harness(
        lambda _: create_app(call_model, exception_handlers=handlers), budget_total=0
    )
    await harness.get_budget()
    response = await harness.post({}, "/ask")
    assert (response.status_code, response.json()) == (500, "Handled")


async def test_another_exception_still_reaches_the_server_after_its_500(create_harness):
    async def endpoint(request):
        raise LookupError

    async def send(message):
        messages.append(message)

    harness, messages = create_harness(lambda _: create_app(endpoint)), []
    with pytest.raises(LookupError):
        await call_app(harness.app, {}, send, path="/ask")
    assert (messages[0]["status"], messages[1]["body"]) == (500, b"Internal Server Error")


async def test_a_returned_500_is_sent_before_its_background_task(create_harness):
    async def send(message):
        events.append(message["type"])

    events = []
    response = Response("No", 500, background=BackgroundTask(events.append, "background"))
    await call_app(create_harness(lambda _: response).app, {}, send, path="/ask")
    assert events == ["http.response.start", "http.response.body", "background"]
