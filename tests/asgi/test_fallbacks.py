"""A host that runs its own loop with `payonce.attempt`, behind the middleware."""

import asyncio
from contextvars import Context
from copy import deepcopy

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import StreamingResponse

import payonce
from tests.asgi.harness import CHAT, METERED, build_one_dollar_request, get_fields, get_outcome
from tests.asgi.proxies import (
    BACKUP,
    PRIMARY,
    create_fallback_app,
    create_handler_app,
    create_provider_client,
    run_fallback_loop,
    send_attempt,
)
from tests.asgi.sample_requests import build_request

FREE = PRIMARY | {"model": "free", "prices": dict.fromkeys(METERED["prices"]["metered"], 0)}


@pytest.fixture
def create_fallback_harness(create_harness):
    def create_fallback_harness(*targets, status=500, **settings):
        harness = create_harness(
            create_fallback_app(*targets or (PRIMARY, BACKUP)), host_attempts=True, **settings
        )
        harness.provider.script((targets or [PRIMARY])[0]["model"], times=1, status=status)
        return harness

    return create_fallback_harness


@pytest.mark.parametrize("host_attempts", [False, True])
async def test_reported_attempts_replace_the_hosts_call(create_harness, host_attempts):
    harness = create_harness(
        create_fallback_app(PRIMARY), host_attempts=host_attempts, budget_total=1
    )
    assert await harness.post_twice(build_one_dollar_request()) == ["miss", "hit"]
    assert get_fields(harness.attempt, "attempt_scope", "route_attempt") == ("upstream_call", 1)
    assert get_fields(await harness.get_budget(), "spent", "held") == ("0.005", "0")


@pytest.mark.parametrize("host_attempts", [False, True])
async def test_a_stream_that_the_host_relays_settles_once_and_is_stored(
    create_harness, host_attempts
):
    def create_app(provider):
        async def relay(body):
            async with (
                create_provider_client(provider) as client,
                payonce.attempt(body, **PRIMARY) as call,
            ):
                response = await client.post(CHAT, json=call.body)
                call.start(response.status_code)
                for chunk in response.iter_bytes(50):
                    yield call.feed(chunk)
                yield call.end()

        async def app(scope, receive, send):
            body = await Request(scope, receive).json()
            await StreamingResponse(relay(body))(scope, receive, send)

        return app

    harness = create_harness(
        create_app, host_attempts=host_attempts, budget_total=1, cache_skip_streaming=False
    )
    miss, hit = (
        await harness.post(build_one_dollar_request(stream=True)),
        await harness.post(build_one_dollar_request(stream=True)),
    )
    assert (get_outcome(hit), hit.text) == ("hit", miss.text)
    assert "prompt_tokens" not in miss.text
    assert get_fields(harness.attempt, "attempt_scope", "cost_usd") == ("upstream_call", "0.005")


async def test_a_host_that_fails_to_report_is_still_charged(create_harness, caplog):
    harness = create_harness(host_attempts=True)
    await harness.post(build_one_dollar_request())
    assert get_fields(harness.attempt, "attempt_scope", "cost_usd") == ("host_call", "0.005")
    assert "attempt_unreported" in caplog.text


async def test_the_primary_is_used_again_once_it_recovers(create_fallback_harness):
    harness = create_fallback_harness()
    models = [(await harness.post(build_one_dollar_request())).json()["model"] for _ in range(3)]
    assert models == ["backup-model", "metered", "metered"]
    assert harness.read_column("delivery", "reason") == ["fallback", None, None]


async def test_an_attempt_after_a_model_refusal_is_a_fallback(create_harness):
    harness = create_harness(create_fallback_app(PRIMARY, BACKUP))
    harness.provider.script("metered", finish="refusal")
    await harness.post(build_one_dollar_request(prompt_cache_key="k"))
    assert "prompt_cache_key" not in harness.provider.calls[1].body
    assert harness.read_column("delivery", "reason") == ["fallback"]


async def test_a_canned_response_of_the_app_is_not_stored(create_harness):
    async def return_canned_response(provider, body, path):
        await send_attempt(provider, body, path, **PRIMARY)
        choice = {"message": {"content": "Sorry, try later."}, "finish_reason": "stop"}
        return httpx.Response(200, json={"choices": [choice]})

    harness = create_harness(create_handler_app(return_canned_response))
    harness.provider.script(status=500)
    assert await harness.post_twice(build_one_dollar_request()) == ["miss", "miss"]


async def test_a_retry_keeps_its_hints_and_its_response_is_stored(create_fallback_harness):
    harness = create_fallback_harness(PRIMARY, PRIMARY)
    assert await harness.post_twice(build_one_dollar_request(prompt_cache_key="k")) == [
        "miss",
        "hit",
    ]
    assert harness.read_column("attempt", "cache_hint_sent") == ["prompt_cache_key"] * 2


async def test_a_paid_fallback_is_never_called_once_the_budget_is_spent(create_fallback_harness):
    harness = create_fallback_harness(FREE, BACKUP, budget_total=0)
    response = await harness.post(build_one_dollar_request())
    assert (response.status_code, response.json()["error"]["code"]) == (402, "budget_exceeded")
    assert [call.model for call in harness.provider.calls] == ["free"]
    assert harness.read_column("attempt", "settlement_state") == ["released", "refused"]


async def test_a_cheaper_fallback_is_admitted_after_a_refusal(create_fallback_harness):
    harness = create_fallback_harness(budget_total="0.5")
    assert (await harness.post(build_one_dollar_request())).json()["model"] == "backup-model"
    assert harness.read_column("attempt", "fallback_reason") == [None, "budget_exceeded"]
    assert harness.read_column("delivery", "outcome") == ["miss"]


async def test_a_fallback_with_no_price_is_refused_by_name(create_fallback_harness):
    harness = create_fallback_harness(
        PRIMARY, {"provider": "backup", "model": "mystery"}, budget_total=10
    )
    assert "'mystery' has no price" in (await harness.post(build_one_dollar_request())).text
    assert harness.provider.count("mystery") == 0


@pytest.mark.parametrize(("limit", "status"), [("1.5", 200), ("1.49", 402)])
async def test_the_request_budget_covers_all_attempts(create_fallback_harness, limit, status):
    harness = create_fallback_harness(status=504, budget_per_request=limit)
    assert (await harness.post(build_one_dollar_request())).status_code == status


async def test_a_refusal_that_the_host_does_not_catch_still_reaches_the_client(create_harness):
    host = create_handler_app(
        lambda *request_arguments: send_attempt(*request_arguments, **PRIMARY)
    )
    response = await create_harness(host, host_attempts=True, budget_total=0).post(
        build_one_dollar_request()
    )
    assert (response.status_code, get_outcome(response)) == (402, "miss")


@pytest.mark.parametrize("second", [BACKUP, PRIMARY | {"account": "other"}])
async def test_hints_are_absent_from_the_fallbacks_body_only(create_harness, second):
    async def handle_request(provider, body, path):
        before = deepcopy(body)
        response = await run_fallback_loop(provider, body, path, [PRIMARY, second])
        assert body == before
        return response

    harness = create_harness(create_handler_app(handle_request))
    harness.provider.script(times=1, status=500)
    block = {"type": "text", "text": "Hello"}
    hinted = build_one_dollar_request(
        [block | {"cache_control": {"type": "ephemeral"}}], prompt_cache_key="k"
    )
    assert (await harness.post(hinted)).status_code == 200
    sent = [call.body for call in harness.provider.calls]
    assert sent == [hinted, build_one_dollar_request([block], model=second["model"])]


async def test_encrypted_reasoning_is_removed_and_the_conversation_preserved(
    create_fallback_harness,
):
    harness = create_fallback_harness()
    encrypted_item = {"type": "reasoning", "encrypted_content": "gAAA", "summary": []}
    portable_items = [
        {"role": "user", "content": "Hello"},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "7"},
    ]
    await harness.post(
        *build_request(
            "openai_responses", input=[portable_items[0], encrypted_item, *portable_items[1:]]
        )
    )
    assert [encrypted_item in call.body["input"] for call in harness.provider.calls] == [
        True,
        False,
    ]
    assert harness.provider.calls[1].body["input"] == portable_items


@pytest.mark.parametrize(
    "request_arguments",
    [
        build_request("openai_responses", previous_response_id="resp_1"),
        build_request("openai_responses", conversation={"id": "conv_1"}),
        build_request(
            "openai_responses", input=[{"content": [{"type": "input_file", "file_id": "f"}]}]
        ),
        build_request("anthropic_messages", container="c_1"),
    ],
)
async def test_state_that_the_fallback_cannot_resolve_is_refused(
    create_fallback_harness, request_arguments
):
    harness = create_fallback_harness()
    assert (await harness.post(*request_arguments)).json()["error"]["code"] == "state_not_portable"
    assert harness.provider.count() == 1
    assert harness.read_column("attempt", "previous_state_present") == [True, True]
    assert harness.read_column("attempt", "state_pointer_forwarded") == [True, False]


async def test_unportable_messages_request_has_the_type_that_stops_claude_code(
    create_fallback_harness,
):
    request_arguments = build_request("anthropic_messages", container="c_1")
    response = await create_fallback_harness().post(*request_arguments)
    assert (response.status_code, response.json()["error"]["type"]) == (422, "billing_error")


async def test_a_transcript_replaces_a_pointer_to_history_but_not_to_a_file(
    create_fallback_harness,
):
    transcript = [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]
    harness = create_fallback_harness(PRIMARY, BACKUP | {"transcript": transcript})
    response = await harness.post(*build_request("openai_responses", previous_response_id="resp_1"))
    assert "cannot resolve file_id" in response.text


async def test_an_explicit_fallback_loses_its_hints_and_is_not_stored(create_harness):
    harness = create_harness(create_fallback_app(BACKUP | {"fallback": True}))
    assert await harness.post_twice(build_one_dollar_request(prompt_cache_key="k")) == [
        "miss",
        "miss",
    ]
    assert harness.read_column("attempt", "cache_hint_sent") == ["none"] * 2


@pytest.mark.parametrize(("tenant", "status"), [(None, 200), ("acme", 200), ("broke", 402)])
async def test_payonce_request_behind_the_middleware_counts_once(create_harness, tenant, status):
    async def handle_request(provider, body, path):
        async with payonce.request(body, tenant=tenant, settings=harness.settings):
            return await send_attempt(provider, body, path, **PRIMARY)

    harness = create_harness(
        create_handler_app(handle_request), policy=METERED | {"tenants": {"broke": {"budget": 0}}}
    )
    assert (await harness.post(build_one_dollar_request())).status_code == status
    assert (len(harness.read_records("delivery")), len(harness.read_records("attempt"))) == (1, 1)


async def test_a_refusal_reaches_the_client_if_the_app_then_raises(create_harness):
    async def raise_after_attempt(provider, body, path):
        await run_fallback_loop(provider, body, path, [PRIMARY])
        raise RuntimeError("No provider responded.")

    harness = create_harness(
        create_handler_app(raise_after_attempt), host_attempts=True, budget_total=0
    )
    response = await harness.post(build_one_dollar_request())
    assert (response.status_code, response.json()["error"]["code"]) == (402, "budget_exceeded")
    assert harness.read_column("delivery", "status") == [402]


async def test_hints_are_removed_for_another_provider_after_a_model_refusal(create_harness):
    harness = create_harness(
        create_fallback_app(PRIMARY, PRIMARY | {"provider": "azure"}), host_attempts=True
    )
    harness.provider.script(times=1, finish="refusal")
    await harness.post(build_one_dollar_request(prompt_cache_key="k"))
    assert ["prompt_cache_key" in call.body for call in harness.provider.calls] == [True, False]


async def test_an_unreported_fallback_is_priced_as_itself_and_not_stored(create_harness):
    async def call_other_model(provider, body, path):
        async with create_provider_client(provider) as client:
            return await client.post(path, json=body | {"model": "gpt-4o"})

    harness = create_harness(create_handler_app(call_other_model))
    assert await harness.post_twice(build_one_dollar_request()) == ["miss", "miss"]
    assert harness.read_column("attempt", "model_id") == ["gpt-4o"] * 2
    assert harness.read_column("delivery", "reason") == ["fallback"] * 2


@pytest.mark.parametrize("scenario", ["after_response", "other_context"])
async def test_work_outside_the_request_context_is_charged_to_the_same_tenant(
    create_harness, scenario
):
    tasks, has_responded = [], asyncio.Event()

    async def send_after_response(provider, body):
        await has_responded.wait()
        return await send_attempt(provider, body, **PRIMARY)

    async def handle_request(provider, body, path):
        first = await send_attempt(provider, body, **PRIMARY)
        async with payonce.request(body) as parent_request:
            if scenario == "after_response":
                tasks.append(asyncio.create_task(send_after_response(provider, body)))
            else:
                coroutine = send_attempt(provider, body, part_of=parent_request, **PRIMARY)
                await asyncio.create_task(coroutine, context=Context())
        return first

    harness = create_harness(create_handler_app(handle_request), host_attempts=True)
    await harness.post(build_one_dollar_request())
    has_responded.set()
    await asyncio.gather(*tasks)
    first, second = harness.read_column("attempt", "tenant")
    assert first == second
