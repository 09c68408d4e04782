"""Each paid call has one funded attempt, whichever thread or task makes it."""

import asyncio
import json
from collections import Counter
from itertools import permutations

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.routing import Route

import payonce
from tests.asgi.harness import (
    CHAT,
    METERED,
    async_wait_until,
    build_one_dollar_request,
    call_app,
    get_fields,
    get_outcome,
)
from tests.asgi.proxies import (
    BACKUP,
    PRIMARY,
    create_handler_app,
    create_provider_client,
    send_attempt,
)
from tests.support import build_chat_body

COMPLETION = {
    "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 1, "completion_tokens": 5},
}
EMBEDDINGS = "openai_embeddings"


def run_sync_attempt(body):
    with payonce.attempt(body, **PRIMARY) as attempt:
        attempt.finish(200, COMPLETION)
    return httpx.Response(200, json=COMPLETION)


def create_executor_app(rewrite):
    async def handle_request(provider, body, path):
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(None, run_sync_attempt, rewrite(body))

    return create_handler_app(handle_request)


def add_system_message(body):
    return body | {"messages": [{"role": "system", "content": "Be brief."}, *body["messages"]]}


def apply_prompt_template(body):
    return build_one_dollar_request(f"Question: {body['messages'][0]['content']}\nAnswer:")


@pytest.mark.parametrize("host_attempts", [False, True])
@pytest.mark.parametrize("rewrite", [dict, add_system_message, apply_prompt_template])
async def test_an_attempt_in_an_executor_is_attributed_to_its_request(
    create_harness, host_attempts, rewrite
):
    harness = create_harness(
        create_executor_app(rewrite), host_attempts=host_attempts, budget_total=10
    )
    body = build_one_dollar_request("What is the time?")
    await asyncio.gather(*(harness.post(body, key=key) for key in ("a", "b", "c")))
    attempts = harness.read_records("attempt")
    assert [attempt["attempt_scope"] for attempt in attempts] == ["upstream_call"] * 3
    assert {a["request_id"] for a in attempts} == set(harness.read_column("delivery", "request_id"))
    assert {(await harness.get_budget(tenant=key))["spent"] for key in "abc"} == {"0.005"}
    assert (await harness.get_budget())["spent"] == "0.015"


async def complete_requests_in_order(create_harness, make_call, order, **settings):
    """Send one body as three tenants, and complete the requests one at a time in `order`."""
    start_events = []

    async def handle_request(provider, body, path):
        start_events.append(start_event := asyncio.Event())
        await start_event.wait()
        return await asyncio.get_running_loop().run_in_executor(None, make_call, body)

    harness = create_harness(create_handler_app(handle_request), budget_total=10, **settings)
    requests = []
    for key in "abc":
        requests.append(
            asyncio.create_task(
                harness.post(build_one_dollar_request("What is the time?"), key=key)
            )
        )
        await async_wait_until(lambda: len(start_events) == len(requests))
    for index in order:
        start_events[index].set()
        assert (await requests[index]).status_code == 200
    return harness


@pytest.mark.parametrize("host_attempts", [False, True])
@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
async def test_threads_that_finish_out_of_order_record_one_attempt_each(
    create_harness, order, host_attempts
):
    harness = await complete_requests_in_order(
        create_harness, run_sync_attempt, order, host_attempts=host_attempts
    )
    assert harness.read_column("attempt", "attempt_scope") == ["upstream_call"] * 3
    assert set(harness.read_column("attempt", "request_id")) == set(
        harness.read_column("delivery", "request_id")
    )
    assert {(await harness.get_budget(tenant=key))["spent"] for key in "abc"} == {"0.005"}
    assert get_fields(await harness.get_budget(), "spent", "held", "pending") == ("0.015", "0", "0")


async def test_an_unreported_call_is_charged_to_its_own_tenant(create_harness):
    unreported = COMPLETION | {"usage": {"prompt_tokens": 1, "completion_tokens": 7}}
    calls = iter([run_sync_attempt, *[lambda body: httpx.Response(200, json=unreported)] * 2])
    harness = await complete_requests_in_order(
        create_harness, lambda body: next(calls)(body), (0, 1, 2)
    )
    assert [(await harness.get_budget(tenant=key))["spent"] for key in "abc"] == [
        "0.005",
        *["0.007"] * 2,
    ]


async def test_an_unattributed_call_counts_only_against_the_total_budget(create_harness):
    harness = create_harness(budget_total="1.007", budget_per_tenant=1)
    harness.provider.script(hang=True)
    other = await harness.start_requests(
        build_chat_body("Unrelated", model="metered", max_tokens=5)
    )
    loop = asyncio.get_running_loop()
    await loop.run_in_executor(None, run_sync_attempt, build_one_dollar_request("A nightly job"))
    harness.provider.release()
    await other
    with pytest.raises(payonce.Refused, match="total budget"):
        await loop.run_in_executor(
            None, run_sync_attempt, build_one_dollar_request("A nightly job")
        )
    assert Counter(map(bool, harness.read_column("attempt", "tenant"))) == {True: 1, False: 2}
    assert (await harness.get_budget(tenant="sk-alice"))["spent"] == "0.005"


@pytest.mark.parametrize(("second", "second_outcome"), [(PRIMARY, "hit"), (BACKUP, "miss")])
async def test_concurrent_attempts_are_not_fallbacks(create_harness, second, second_outcome):
    async def send_concurrently(provider, body, path):
        provider.script(times=2, delay=0.01)
        return (
            await asyncio.gather(*(send_attempt(provider, body, **t) for t in (PRIMARY, second)))
        )[1]

    harness = create_harness(create_handler_app(send_concurrently))
    await harness.post(build_one_dollar_request())
    fallback_fields = [
        get_fields(a, "is_fallback", "fallback_reason") for a in harness.read_records("attempt")
    ]
    assert fallback_fields == [(False, None)] * 2
    assert get_outcome(await harness.post(build_one_dollar_request())) == second_outcome


@pytest.mark.parametrize("is_cancelled", [True, False])
async def test_attempts_that_wait_for_budget_end_with_their_request(create_harness, is_cancelled):
    tasks = []

    async def send_hedged_attempts(provider, body, path):
        tasks.extend(asyncio.create_task(send_attempt(provider, body, **PRIMARY)) for _ in range(4))
        await async_wait_until(provider.count)
        await asyncio.sleep(0.1)
        for task in tasks[1:] if is_cancelled else ():
            task.cancel()
        return httpx.Response(504)

    harness = create_harness(
        create_handler_app(send_hedged_attempts),
        budget_total="1.5",
        budget_wait="10m",
        host_attempts=True,
    )
    harness.provider.script(hang=True)
    await harness.post(build_one_dollar_request())
    harness.provider.release()
    first, *rest = await asyncio.gather(*tasks, return_exceptions=True)

    expected_error = asyncio.CancelledError if is_cancelled else payonce.Refused
    assert (first.status_code, set(map(type, rest))) == (200, {expected_error})
    assert harness.provider.count() == 1
    budget = await harness.wait_for_settled_budget()
    assert get_fields(budget, "spent", "pending") == ("0.005", "0")


async def test_a_sync_attempt_on_the_event_loop_does_not_wait_for_budget(create_harness):
    async def run_nested_attempt(provider, body, path):
        async with payonce.attempt(body, **PRIMARY):
            return run_sync_attempt(body)

    harness = create_harness(
        create_handler_app(run_nested_attempt), budget_total="1.5", budget_wait="10m"
    )
    assert (await harness.post(build_one_dollar_request())).status_code == 429


class DisconnectableClient:
    """One request in progress. Setting `disconnect_event` disconnects its client."""

    def __init__(self, harness, body=None):
        self.sent, self.disconnect_event = [], asyncio.Event()
        self.task = asyncio.create_task(
            call_app(
                harness.app,
                body or build_chat_body(),
                self._send,
                disconnect_event=self.disconnect_event,
            )
        )

    async def _send(self, message):
        self.sent.append(message)


def create_app_ignoring_disconnects(provider):
    """Like most apps, this one does not listen for `http.disconnect`."""

    async def relay(provider, body, path):
        async with create_provider_client(provider) as client:
            return await client.post(path, json=body)

    return create_handler_app(relay)(provider)


@pytest.mark.parametrize("leader_disconnects", [True, False])
@pytest.mark.slow
async def test_retries_bypass_a_hung_leader_and_disconnected_joiners_make_no_call(
    create_harness, leader_disconnects
):
    harness = create_harness(create_app_ignoring_disconnects, cache_join_wait="1h")
    harness.provider.script(times=1, hang=True)
    leader = DisconnectableClient(harness)
    await async_wait_until(harness.provider.count)
    joiners = [DisconnectableClient(harness) for _ in range(19)]
    await asyncio.sleep(0.6)
    for client in [*joiners, leader] if leader_disconnects else joiners:
        client.disconnect_event.set()
    await asyncio.gather(*(joiner.task for joiner in joiners))
    assert harness.provider.count() == 1

    retries = await asyncio.gather(*(harness.post() for _ in range(20)))
    assert {retry.status_code for retry in retries} == {200}
    assert harness.provider.count() == 2
    harness.provider.release()
    await leader.task


async def test_one_joiner_becomes_leader_when_the_leader_disconnects(create_harness):
    harness = create_harness(create_app_ignoring_disconnects, cache_join_wait="1h")
    harness.provider.script(times=1, hang=True)
    leader = DisconnectableClient(harness)
    await async_wait_until(harness.provider.count)
    joiners = asyncio.gather(*(harness.post() for _ in range(5)))
    await asyncio.sleep(0.05)
    leader.disconnect_event.set()
    assert len({joiner.content for joiner in await joiners}) == 1
    assert harness.provider.count() == 2
    harness.provider.release()
    await leader.task


async def test_no_call_starts_for_a_client_that_disconnects_during_the_budget_wait(create_harness):
    harness = create_harness(budget_total="1.5", budget_wait="10m")
    harness.provider.script(hang=True)
    first = await harness.start_requests(build_one_dollar_request("1"))
    waiting = DisconnectableClient(harness, build_one_dollar_request("2"))
    waiting.disconnect_event.set()
    await waiting.task
    harness.provider.release()
    await first
    assert harness.provider.count() == 1


@pytest.mark.parametrize(
    "invalid_fields", [{"temperature": "0"}, {"messages": "Hi"}, {"max_tokens": 1.5}]
)
@pytest.mark.parametrize("host_attempts", [False, True])
async def test_a_salt_is_removed_from_a_body_with_a_field_of_the_wrong_type(
    create_harness, invalid_fields, host_attempts
):
    harness = create_harness(host_attempts=host_attempts)
    await harness.post_twice(
        build_chat_body(cacheSalt="secret", options={"cacheSalt": "secret"}, **invalid_fields)
    )
    assert [sent.body for sent in harness.provider.calls] == [build_chat_body(**invalid_fields)] * 2


async def test_a_body_that_is_a_memoryview_is_served_and_settled(create_harness):
    content = httpx.Response(200, json=COMPLETION).content
    harness = create_harness(lambda _: Response(memoryview(content)), budget_total=1)
    assert [(await harness.post(build_one_dollar_request())).content for _ in range(2)] == [
        content
    ] * 2
    assert get_fields(await harness.get_budget(), "spent", "held") == ("0.005", "0")


@pytest.mark.parametrize("forces_pathsend", [False, True])
async def test_a_response_from_a_file_is_served_and_leaves_no_reservation(
    create_harness, tmp_path, forces_pathsend
):
    async def send_file_path(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.pathsend", "path": str(file)})

    def wrap_app(provider, options):
        inner = payonce.PayOnceMiddleware(
            send_file_path if forces_pathsend else FileResponse(file), **options
        )
        extensions = {"extensions": {"http.response.pathsend": {}}}
        return lambda scope, receive, send: inner(scope | extensions, receive, send)

    file = tmp_path / "response.json"
    file.write_bytes(httpx.Response(200, json=COMPLETION).content)
    harness = create_harness(around=wrap_app, budget_total=1)
    client = DisconnectableClient(harness, build_one_dollar_request())
    await client.task
    assert client.sent[-1].get("path") == str(file) or client.sent[-1]["body"] == file.read_bytes()
    assert (await harness.get_budget())["held"] == "0"
    assert harness.attempt["settlement_state"] == ("pending" if forces_pathsend else "settled")


@pytest.mark.parametrize("reports_attempts", [False, True])
async def test_a_stream_is_retried_if_the_app_rejects_stream_options(
    create_harness, reports_attempts
):
    host = (
        create_handler_app(lambda *arguments: send_attempt(*arguments, **PRIMARY))
        if reports_attempts
        else None
    )
    harness = create_harness(host, host_attempts=reports_attempts)
    harness.provider.script(reject_fields=("stream_options",))
    for _ in range(2):
        assert (await harness.post(build_one_dollar_request(stream=True))).text.endswith(
            "[DONE]\n\n"
        )
    assert ["stream_options" in sent.body for sent in harness.provider.calls] == [True, False] * 2
    assert harness.read_column("attempt", "settlement_state")[0] == "released"
    assert harness.read_column("delivery", "status") == [200, 200]


@pytest.mark.parametrize(
    ("status", "error", "call_count"),
    [
        (400, {"type": "invalid_request_error", "message": "No."}, 2),
        (400, {"param": "stream_options", "message": "No."}, 2),
        (400, {"param": "temperature", "message": "Unknown parameter: stream_options"}, 1),
        (400, {"code": "content_filter", "message": "stream_options"}, 1),
        (429, {"type": "rate_limit_error", "message": "stream_options"}, 1),
        (500, {"type": "server_error", "message": "stream_options"}, 1),
    ],
)
async def test_structured_fields_decide_the_retry_of_a_stream(harness, status, error, call_count):
    harness.provider.script(status=status, error={"error": error})
    response = await harness.post(build_one_dollar_request(stream=True))
    assert (response.status_code, response.json()) == (status, {"error": error})
    assert harness.provider.count() == call_count


def create_faulty_relay(defect):
    """Return a `host` factory whose app has a `defect` that an added `stream_options` triggers."""

    def create_app(provider):
        async def handle_request(request):
            body = await request.json()
            if defect == "signature" and "stream_options" in body:
                return Response(status_code=401)
            if defect == "keywords":
                (lambda model, temperature, messages, max_tokens, stream: None)(**body)
            async with create_provider_client(provider) as client:
                response = await client.post(CHAT, json=body)
            if response.is_error:
                return Response(response.content, 502)
            return StreamingResponse(iter_events(response.text))

        return Starlette(routes=[Route(CHAT, handle_request, methods=["POST"])])

    async def iter_events(text):
        for event in text.strip().split("\n\n"):
            if defect == "choices" and "{" in event:
                assert json.loads(event[5:])["choices"][0]
            yield event + "\n\n"

    return create_app


@pytest.mark.parametrize("defect", ["signature", "keywords", "choices", "502"])
async def test_an_app_that_fails_on_stream_options_still_completes_the_stream(
    create_harness, defect
):
    harness = create_harness(create_faulty_relay(defect))
    if defect == "502":
        harness.provider.script(reject_fields=("stream_options",))
    for _ in range(2):
        response = await harness.post(
            build_one_dollar_request(stream=True), headers={"content-digest": "sha-256=:a:"}
        )
        assert response.text.endswith("[DONE]\n\n")
    # An app that fails on the usage chunk has already received the full response.
    assert ("stream_options" in harness.provider.calls[-1].body) is (defect == "choices")


@pytest.mark.parametrize("field", ["foo", "stream_options", "include_usage"])
async def test_a_bad_request_does_not_disable_include_usage(harness, field):
    harness.provider.script(times=2, reject_fields=(field,))
    await harness.post(build_one_dollar_request(stream=True, **{field: {"foo": 1}}))
    await harness.post(build_one_dollar_request(stream=True))
    assert harness.read_column("attempt", "settlement_state")[-1] == "settled"


async def test_an_embedding_attempt_does_not_replace_the_unreported_chat_call(create_harness):
    async def embed_then_generate(provider, body, path):
        embedding_body = {"model": "text-embedding-3-small", "input": "Hello"}
        await send_attempt(
            provider, embedding_body, "/v1/embeddings", provider="openai", family=EMBEDDINGS
        )
        async with create_provider_client(provider) as client:
            return await client.post(path, json=body)

    harness = create_harness(create_handler_app(embed_then_generate))
    assert await harness.post_twice(build_one_dollar_request()) == ["miss", "hit"]
    assert set(harness.read_column("attempt", "endpoint_family")) == {"openai_chat", EMBEDDINGS}


async def test_prompts_with_the_same_suffix_are_attributed_separately(create_harness):
    def charge_by_prompt_length(body):
        tokens = len(body["messages"][0]["content"])
        response = COMPLETION | {"usage": {"prompt_tokens": 1, "completion_tokens": tokens}}
        with payonce.attempt(body, **PRIMARY) as attempt:
            attempt.finish(200, response)
        return httpx.Response(200, json=response)

    async def handle_request(provider, body, path):
        # The later request's call comes first.
        await asyncio.sleep(0.05 if body["messages"][0]["content"].startswith("a") else 0)
        return await asyncio.get_running_loop().run_in_executor(None, charge_by_prompt_length, body)

    harness, template = create_harness(create_handler_app(handle_request)), "x" * 99
    await asyncio.gather(
        harness.post(build_one_dollar_request("a" + template), key="a"),
        harness.post(build_one_dollar_request("b" * 401 + template), key="b"),
    )
    assert [(await harness.get_budget(tenant=key))["spent"] for key in "ab"] == ["0.1", "0.5"]


async def test_part_of_attributes_each_queued_call_to_its_own_tenant(create_harness):
    queue, workers = asyncio.Queue(), []

    async def process_queue(provider):
        while True:
            body, request, response = await queue.get()
            response.set_result(await send_attempt(provider, body, **PRIMARY, part_of=request))

    async def handle_request(provider, body, path):
        workers.append(workers[0] if workers else asyncio.create_task(process_queue(provider)))
        async with payonce.request(body) as request:
            queue.put_nowait((body, request, response := asyncio.Future()))
            return await response

    harness = create_harness(create_handler_app(handle_request))
    for key in "abc":
        await harness.post(build_one_dollar_request(f"From {key}"), key=key)
    workers[0].cancel()
    assert {(await harness.get_budget(tenant=key))["spent"] for key in "abc"} == {"0.005"}


async def test_the_team_that_a_handler_supplies_is_charged(create_harness):
    async def handle_request(provider, body, path):
        async with payonce.request(body, tenant=payonce.Identity("acme", team="search")):
            return await send_attempt(provider, body, **PRIMARY)

    policy = METERED | {"budgets": [{"per": "team", "limit": 1}]}
    harness = create_harness(create_handler_app(handle_request), policy=policy)
    assert [(await harness.post(build_one_dollar_request(n))).status_code for n in "12"] == [
        200,
        402,
    ]


async def test_end_user_budgets_are_separate_for_each_tenant(create_harness):
    harness = create_harness(
        policy=METERED | {"budgets": [{"per": "end_user", "name": "7", "limit": 1}]}
    )
    responses = [
        await harness.post(build_one_dollar_request(str(n), user=7), key=key)
        for n, key in enumerate("aab")
    ]
    assert [response.status_code for response in responses] == [200, 402, 200]


async def test_a_timeout_of_an_unidentified_caller_counts_against_the_budget(create_harness):
    async def handle_request(provider, body, path):
        await asyncio.sleep(0.11)
        raise httpx.ReadTimeout("")

    harness = create_harness(
        create_handler_app(handle_request), authorize=lambda _: None, budget_total=1
    )
    assert [(await harness.post(build_one_dollar_request())).status_code for _ in range(2)] == [
        500,
        402,
    ]
