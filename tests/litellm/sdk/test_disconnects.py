import asyncio
import contextvars
import gc
import logging
import weakref

import litellm
import pytest
from litellm.llms.custom_httpx.http_handler import AsyncHTTPHandler

from payonce.ledger.reader import LedgerReader
from tests.litellm.sdk.calls import GPT, MESSAGES, build_deployment
from tests.redis_server import wait_until
from tests.support import read_records

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("uses_router", [False, True])
def test_stream_closed_at_its_finish_reason_is_settled(
    enable_callback, provider, tmp_path, uses_router
):
    async def read_to_finish_reason():
        model = build_deployment("primary", GPT, provider)
        options = {"messages": MESSAGES, "stream": True}
        if uses_router:
            stream = await litellm.Router([model]).acompletion("primary", **options)
        else:
            stream = await litellm.acompletion(**model["litellm_params"], **options)
        async for chunk in stream:
            if chunk.choices[0].finish_reason:
                break
        provider.release()
        await stream.aclose()

    enable_callback(budget_total=1)
    provider.script(events=2, hang_after=4, input_tokens=0, output_tokens=16_000)
    asyncio.run(read_to_finish_reason())
    assert [attempt.cost_usd for attempt in LedgerReader([tmp_path]).iter_attempts()] == ["0.0096"]


@pytest.mark.parametrize("uses_router", [False, True])
def test_abandoned_async_stream_writes_a_request_record(
    enable_callback, provider, tmp_path, uses_router
):
    async def read_first_event():
        deployment = build_deployment("primary", GPT, provider)
        options = {"input": "Hello", "stream": True}
        if uses_router:
            stream = await litellm.Router([deployment]).aresponses(model="primary", **options)
        else:
            stream = await litellm.aresponses(**deployment["litellm_params"], **options)
        await anext(stream)
        # A pooled connection retains such a copy.
        return contextvars.copy_context()

    async def wait_for_request_record():
        context = await asyncio.create_task(read_first_event())
        await asyncio.to_thread(
            wait_until, lambda: gc.collect() >= 0 and read_records(tmp_path, "delivery")
        )
        del context

    enable_callback(budget_total=1)
    provider.script(events=5, hang_after=3)
    asyncio.run(wait_for_request_record())
    assert [record["accepted"] for record in read_records(tmp_path, "delivery")] == [False]
    attempts = read_records(tmp_path, "attempt")
    assert [attempt["settlement_state"] for attempt in attempts] == ["pending"]


def test_stream_with_a_refused_fallback_is_garbage_collected(
    enable_callback, provider, tmp_path, caplog, monkeypatch
):
    async def read_stream():
        # A connection pool retains the request until it is closed.
        monkeypatch.setattr(litellm, "module_level_aclient", AsyncHTTPHandler())
        deployments = [
            build_deployment("primary", "gemini/gemini-2.5-flash", provider),
            build_deployment("expensive", "openai/o1-pro", provider),
        ]
        router = litellm.Router(deployments, fallbacks=[{"primary": ["expensive"]}], num_retries=0)
        stream = await router.aanthropic_messages(
            model="primary", messages=MESSAGES, max_tokens=5000, stream=True
        )
        with pytest.raises(litellm.InternalServerError):
            async for _ in stream:
                pass
        await litellm.module_level_aclient.close()
        monkeypatch.undo()
        return weakref.ref(stream)

    enable_callback(budget_total=1)
    provider.script(status=500)
    # Captured log records would retain the stream through their tracebacks.
    with (
        caplog.at_level(logging.CRITICAL, "LiteLLM"),
        caplog.at_level(logging.CRITICAL, "LiteLLM Router"),
    ):
        stream_ref = asyncio.run(read_stream())
    attempts = read_records(tmp_path, "attempt")
    assert [attempt["settlement_state"] for attempt in attempts] == ["released", "refused"]
    litellm.in_memory_llm_clients_cache.flush_cache()
    wait_until(lambda: gc.collect() >= 0 and stream_ref() is None)
