"""`payonce.request` and `payonce.attempt` in a host with no middleware."""

import asyncio
from contextlib import suppress
from contextvars import copy_context

import httpx
import pytest

import payonce
from tests.asgi.harness import CHAT, METERED, build_one_dollar_request, get_fields, write_policy
from tests.asgi.proxies import BACKUP, PRIMARY, send_attempt
from tests.redis_server import HOST, find_free_ports
from tests.support import read_records

COMPLETION = {
    "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 1, "completion_tokens": 2},
}


@pytest.fixture
def create_request(tmp_path):
    policy = write_policy(tmp_path, METERED)

    def create_request(body, family="openai_chat", tenant=None, **settings):
        settings = payonce.Settings(dir=tmp_path, policy_file=policy, **settings)
        return payonce.request(body, family=family, tenant=tenant, settings=settings)

    return create_request


def test_after_a_timeout_the_fallback_gets_the_transcript_without_hint_or_pointer(
    create_request, provider, tmp_path
):
    provider.script("metered", hang=True)
    messages = [{"role": "user", "content": "One"}, {"role": "user", "content": "Two"}]
    base_body = {"model": "metered", "input": messages[1:], "max_output_tokens": 1000}
    body = base_body | {"previous_response_id": "resp_1", "prompt_cache_key": "k"}
    with create_request(body, "openai_responses", budget_total=2):
        for target, timeout in [(PRIMARY, 0.2), (BACKUP, 30)]:
            with (
                suppress(httpx.TimeoutException),
                payonce.attempt(body, transcript=messages, **target) as call,
            ):
                url, limits = f"{provider.url}/v1/responses", httpx.Timeout(30, read=timeout)
                response = httpx.post(url, json=call.body, timeout=limits)
                call.finish(response.status_code, response.content)

    sent = {call.model: call.body for call in provider.calls}
    assert sent["backup-model"] == base_body | {"model": "backup-model", "input": messages}
    first, second = read_records(tmp_path, "attempt")
    assert first["request_fingerprint"] == second["request_fingerprint"] is not None
    names = ("route_attempt", "usage_state", "input_tokens", "cost_usd", "settlement_state")
    assert get_fields(first, *names) == (1, "unavailable", None, None, "pending")
    assert get_fields(second, *names) == (2, "reported", 10, "0.0025", "settled")
    assert first["error_class"] == second["fallback_reason"] == "timeout"
    assert [delivery["accepted"] for delivery in read_records(tmp_path, "delivery")] == [True]


def test_a_refused_connection_releases_the_reservation(create_request, tmp_path):
    (closed_port,) = find_free_ports(1)
    with (
        pytest.raises(httpx.ConnectError),
        create_request(build_one_dollar_request(), budget_total=1),
        payonce.attempt(build_one_dollar_request(), **PRIMARY) as call,
    ):
        httpx.post(f"http://{HOST}:{closed_port}{CHAT}", json=call.body)
    assert read_records(tmp_path, "attempt")[0]["settlement_state"] == "released"


@pytest.mark.parametrize("content", [COMPLETION, httpx.Response(200, json=COMPLETION).text])
def test_each_tenant_spends_its_own_budget(create_request, content):
    def run_paid_attempt(tenant):
        with (
            create_request(build_one_dollar_request(), tenant=tenant, budget_per_tenant=1),
            payonce.attempt(build_one_dollar_request(), **PRIMARY) as call,
        ):
            call.finish(200, content)

    run_paid_attempt("acme")
    run_paid_attempt("globex")
    with pytest.raises(payonce.Refused) as refused:
        run_paid_attempt("acme")
    assert get_fields(refused.value.details, "budget", "spent") == ("tenant", "0.002")


def test_an_attempt_whose_response_is_never_reported_stays_pending(create_request, tmp_path):
    with (
        create_request(build_one_dollar_request()),
        payonce.attempt(build_one_dollar_request(), **PRIMARY),
    ):
        pass
    (record,) = read_records(tmp_path, "attempt")
    assert get_fields(record, "settlement_state", "error_class") == ("pending", "unreported")


def test_a_body_with_python_values_is_read_as_the_json_it_becomes(create_request, tmp_path):
    for bias in ({50256: -100}, {"50256": -100}):
        body = build_one_dollar_request(logit_bias=bias)
        with create_request(body, budget_total=5), payonce.attempt(body, **PRIMARY) as call:
            call.finish(200, COMPLETION)
    first, second = read_records(tmp_path, "attempt")
    assert first["request_fingerprint"] == second["request_fingerprint"] is not None


def test_a_stream_is_metered_and_its_usage_chunk_hidden(create_request, provider, tmp_path):
    body = build_one_dollar_request(stream=True)
    with (
        create_request(body, budget_total=1),
        payonce.attempt(body, **PRIMARY) as call,
        httpx.stream("POST", provider.url + CHAT, json=call.body) as response,
    ):
        call.start(response.status_code)
        client_bytes = b"".join(map(call.feed, response.iter_bytes(7))) + call.end()
    assert client_bytes.endswith(b"[DONE]\n\n")
    assert b"prompt_tokens" not in client_bytes
    assert read_records(tmp_path, "attempt")[0]["cost_usd"] == "0.005"


def test_a_request_may_span_the_steps_of_a_generator(create_request, tmp_path):
    def run_steps():
        with (
            create_request(build_one_dollar_request()),
            payonce.attempt(build_one_dollar_request(), **PRIMARY) as call,
        ):
            yield
            call.finish(200, COMPLETION)

    generator = run_steps()
    for _ in range(2):
        copy_context().run(next, generator, None)
    assert read_records(tmp_path, "delivery")[0]["accepted"]


async def test_a_cancelled_attempt_stays_pending(create_request, provider, tmp_path):
    async def run():
        async with create_request(build_one_dollar_request()):
            await send_attempt(provider, build_one_dollar_request(), **PRIMARY)

    provider.script(hang=True)
    task = asyncio.create_task(run())
    await asyncio.to_thread(provider.wait_for, 1)
    task.cancel()
    await asyncio.wait([task])
    (record,) = read_records(tmp_path, "attempt")
    assert get_fields(record, "settlement_state", "error_class") == ("pending", "disconnected")


async def test_a_standalone_attempt_creates_its_own_request(provider, tmp_path, monkeypatch):
    monkeypatch.setenv("PAYONCE_DIR", str(tmp_path))
    payonce.pipeline.api._get_provider.cache_clear()
    await send_attempt(provider, build_one_dollar_request(), **BACKUP)
    payonce.pipeline.api._get_provider.cache_clear()
    assert [record["record"] for record in read_records(tmp_path)] == ["attempt", "delivery"]
