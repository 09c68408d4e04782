import asyncio
import gc
import json
import threading

import litellm
import pytest
from litellm.integrations.custom_logger import CustomLogger
from pydantic import BaseModel
from starlette.responses import Response

from payonce import Refused
from payonce.litellm import request_body, request_info
from payonce.testing import serve
from tests.asgi.harness import write_policy
from tests.litellm.sdk.calls import (
    CALL_KINDS,
    GPT,
    MESSAGES,
    TEXT_KINDS,
    build_deployment,
    call,
    list_call_variants,
    run_function,
)
from tests.redis_server import wait_until
from tests.support import read_records

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("kind", "mode"), list_call_variants(CALL_KINDS))
def test_repeated_call_is_a_hit(enable_callback, provider, tmp_path, kind, mode):
    enable_callback(budget_total="10")
    provider.script("rerank-v3.5", raw_usage={"search_units": 1})
    assert call(provider, kind, mode) == call(provider, kind, mode)
    assert provider.count() == 1
    (attempt,) = read_records(tmp_path, "attempt")
    assert (attempt["settlement_state"], attempt["usage_source"]) == ("settled", "provider")
    request_records = read_records(tmp_path, "delivery")
    assert [(d["outcome"], d["accepted"]) for d in request_records] == [
        ("miss", True),
        ("hit", True),
    ]


@pytest.mark.parametrize(("kind", "mode"), list_call_variants(TEXT_KINDS))
def test_stream_is_replayed_with_identical_chunks(enable_callback, provider, tmp_path, kind, mode):
    enable_callback(budget_total="10", cache_skip_streaming=False)
    provider.script(events=3, reasoning=None if kind == "completions" else "Thinking.")
    assert call(provider, kind, mode, stream=True) == call(provider, kind, mode, stream=True)
    assert provider.count() == 1
    (attempt,) = read_records(tmp_path, "attempt")
    assert (attempt["settlement_state"], attempt["input_tokens"]) == ("settled", 10)
    request_records = read_records(tmp_path, "delivery")
    assert [(d["outcome"], d["accepted"]) for d in request_records] == [
        ("miss", True),
        ("hit", True),
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("kind", "mode"), list_call_variants(["chat", "responses", "messages"]))
def test_litellm_logs_a_hit_at_zero_cost(
    enable_callback, provider, spend_logger, kind, mode, stream, monkeypatch
):
    def is_logged():
        return len(spend_logger.costs_by_call_id) >= count

    monkeypatch.setattr(
        "tests.litellm.sdk.calls.wait_for_logs", lambda: asyncio.to_thread(wait_until, is_logged)
    )
    enable_callback(cache_skip_streaming=False)
    litellm.callbacks.append(spend_logger)
    for count in (1, 2):  # noqa: B007
        call(provider, kind, mode, stream=stream)
        wait_until(is_logged)
    first, second = spend_logger.costs_by_call_id.values()
    assert (first[0], second[0], second[1] or 0) == (False, True, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_response_with_an_unpaired_surrogate_is_returned_and_not_stored(
    enable_callback, tmp_path, stream
):
    enable_callback(cache_skip_streaming=False)
    field_name = "delta" if stream else "message"
    choice = {"index": 0, field_name: {"content": "cut \ud83d"}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    document = json.dumps({"id": "1", "model": "gpt-4o-mini", "choices": [choice], "usage": usage})
    app = Response(document, media_type="application/json")
    if stream:
        app = Response(f"data: {document}\n\ndata: [DONE]\n\n", media_type="text/event-stream")
    arguments = {"model": GPT, "messages": MESSAGES, "temperature": 0, "stream": stream}
    with serve(app) as url:
        result = run_function(litellm, "completion", api_base=url, api_key="key", **arguments)
    assert (result[0] if stream else result)["choices"][0][field_name]["content"] == "cut \ud83d"
    assert [record["settlement_state"] for record in read_records(tmp_path, "attempt")] == [
        "settled"
    ]
    assert read_records(tmp_path, "entry") == []


def test_tenant_comes_from_metadata_or_the_credential(enable_callback, provider):
    enable_callback()
    for extra in [{"metadata": {"payonce_tenant": name}} for name in "aba"]:
        call(provider, **extra)
    assert provider.count() == 2
    for key in ("one", "two", "one"):
        call(provider, api_key=key)
    assert provider.count() == 4


class ResponseSchema(BaseModel):
    value: str


@pytest.mark.parametrize(
    "change",
    [
        {"num_ctx": 2048},
        {"extra_body": {"num_ctx": 2048}},
        {"stop": [" "]},
        {"user": "someone"},
        {"response_format": ResponseSchema},
        {"extra_headers": {"OpenAI-Project": "other"}},
        {"extra_headers": {"X-PayOnce-Revision": "2"}},
        {"model": "openai/gpt-4o"},
        {"litellm_system_prompt": "Be brief."},
    ],
)
def test_output_affecting_argument_changes_the_key(enable_callback, provider, change):
    enable_callback()
    # A response is stored only if it satisfies `response_format`.
    provider.script(text='{"value": "yes"}')
    for extra in ({}, change, change):
        call(provider, **extra)
    assert provider.count() == 2


def test_positional_arguments_are_in_the_key(enable_callback, provider):
    enable_callback()
    connection = {"api_base": f"{provider.url}/v1", "api_key": "k", "temperature": 0}
    for text in ("a", "b", "a"):
        litellm.completion(GPT, [{"role": "user", "content": text}], **connection)
    assert provider.count() == 2


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(
    "control",
    [
        {"options": {"cacheSalt": "s"}},
        {"extra_body": {"cacheSalt": "s"}},
        {"cache": {"no-cache": True}},
        {"cache": {"no-store": True}},
        {"caching": False},
    ],
)
def test_bypassed_call_records_an_attempt(enable_callback, provider, tmp_path, mode, control):
    enable_callback(budget_total="1")
    call(provider, mode=mode)
    call(provider, mode=mode, **control)
    assert provider.count() == len(read_records(tmp_path, "attempt")) == 2
    assert provider.calls[1].body == provider.calls[0].body


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["chat", "chat_to_anthropic", "responses", "messages"])
@pytest.mark.parametrize("finish", ["length", "refusal", "tool_call"])
def test_only_complete_responses_are_stored(
    enable_callback, provider, tmp_path, kind, stream, finish
):
    enable_callback(cache_skip_streaming=False)
    provider.script(finish=finish)
    call(provider, kind, stream=stream)
    assert len(read_records(tmp_path, "attempt")) == 1
    assert read_records(tmp_path, "entry") == []


def test_partial_embedding_hit_preserves_input_order(enable_callback, provider):
    enable_callback()
    (first,) = call(provider, "embeddings", input=["a"])["data"]
    items = call(provider, "embeddings", input=["b", "a", "c"])["data"]
    assert [item["index"] for item in items] == [0, 1, 2]
    assert items[1]["embedding"] == first["embedding"] != items[0]["embedding"]


def test_concurrent_identical_requests_make_one_call(enable_callback, provider, tmp_path):
    enable_callback()
    provider.script(delay=0.3)
    router = litellm.Router([build_deployment("fast", GPT, provider)])

    async def send_concurrently():
        calls = (router.acompletion("fast", MESSAGES, temperature=0) for _ in range(20))
        return await asyncio.gather(*calls)

    assert (
        len({response.id for response in asyncio.run(send_concurrently())}) == provider.count() == 1
    )
    assert len(read_records(tmp_path, "delivery")) == 20


def test_changing_the_model_of_a_group_is_a_miss(enable_callback, provider):
    enable_callback()
    for model in (GPT, GPT, "openai/gpt-4o"):
        router = litellm.Router([build_deployment("fast", model, provider)])
        run_function(router, "completion", model="fast", messages=MESSAGES, temperature=0)
    assert [call.model for call in provider.calls] == ["gpt-4o-mini", "gpt-4o"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("kind", "mode"), list_call_variants(["chat", "responses", "messages"]))
def test_litellm_cache_is_bypassed_with_a_warning(
    enable_callback, provider, caplog, kind, mode, stream
):
    litellm_cache = litellm.cache = litellm.Cache()
    enable_callback()
    for key in ("a", "b"):
        call(provider, kind, mode, api_key=key, stream=stream)
    assert provider.count() == 2
    assert litellm.cache is litellm_cache
    assert not litellm_cache.cache.cache_dict
    assert "LiteLLM's own response cache" in caplog.text


def test_unregistered_callback_has_no_effect(enable_callback, provider, tmp_path):
    enable_callback()
    litellm.callbacks = []
    litellm.cache = litellm.Cache()
    call(provider, mode="sync", api_key="a")
    call(provider, mode="sync", api_key="b")
    assert provider.count() == 1
    assert read_records(tmp_path) == []


def test_garbage_collected_stream_stays_pending(enable_callback, provider, tmp_path):
    enable_callback(budget_total="1", cache_skip_streaming=False)
    provider.script(events=5, hang_after=2)
    connection = {"api_base": f"{provider.url}/v1", "api_key": "k"}
    next(litellm.completion(GPT, MESSAGES, temperature=0, stream=True, **connection))
    wait_until(lambda: gc.collect() >= 0 and read_records(tmp_path, "delivery"))
    (attempt,) = read_records(tmp_path, "attempt")
    assert (attempt["settlement_state"], attempt["input_tokens"]) == ("pending", None)
    assert read_records(tmp_path, "entry") == []


def test_header_credential_identifies_a_tenant(enable_callback, provider):
    enable_callback()
    for token in "aba":
        call(provider, extra_headers={"Authorization": f"Bearer {token}"})
    assert provider.count() == 2


@pytest.mark.parametrize(("metadata", "calls"), [({}, 2), ({"payonce_tenant": "a"}, 1)])
def test_token_provider_does_not_identify_a_tenant(enable_callback, provider, metadata, calls):
    enable_callback()
    azure = {"model": "azure/gpt-4o", "api_base": provider.url, "api_key": None}
    for fetch in (lambda: "a", lambda: "b"):
        call(provider, **azure, azure_ad_token_provider=fetch, metadata=dict(metadata))
    assert provider.count() == calls


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_response_that_fails_validation_is_not_served(
    enable_callback, provider, spend_logger, mode
):
    enable_callback()
    litellm.callbacks.append(spend_logger)
    provider.script(times=1, text="Not JSON")
    provider.script(text='{"value": "yes"}')
    strict = {"response_format": ResponseSchema, "enable_json_schema_validation": True}
    with pytest.raises(litellm.JSONSchemaValidationError):
        call(provider, mode=mode, **strict)
    for _ in range(2):
        assert "yes" in call(provider, mode=mode, **strict)["choices"][0]["message"]["content"]
    assert provider.count() == 2
    wait_until(lambda: len(spend_logger.costs_by_call_id) == 2)
    costs_by_call_id = sorted(
        (is_hit, bool(cost)) for is_hit, cost in spend_logger.costs_by_call_id.values()
    )
    assert costs_by_call_id == [(False, True), (True, False)]


def test_other_deployment_hook_runs_once_on_a_hit(enable_callback, provider):
    class SignatureHook(CustomLogger):
        async def async_post_call_success_deployment_hook(self, request_data, response, call_type):
            response.choices[0].message.content += " Signed."

    enable_callback()
    litellm.callbacks.append(SignatureHook())
    assert call(provider) == call(provider)
    assert provider.count() == 1


def test_v2_deployment_hook_runs_once_on_a_hit(enable_callback, provider):
    v2 = pytest.importorskip("litellm.integrations.custom_logger_v2")

    class SignatureHook(v2.CustomLoggerV2):
        @v2.on(
            v2.Hook.post_deployment_success, reads={v2.Field.response}, writes={v2.Field.response}
        )
        async def sign_response(self, view, ctx):
            response = view.response.model_copy(deep=True)
            response.choices[0].message.content += " Signed."
            return v2.Patch().set(v2.Field.response, response)

    enable_callback()
    litellm.callbacks.append(SignatureHook())
    contents = [call(provider)["choices"][0]["message"]["content"] for _ in range(2)]
    assert [content.count("Signed.") for content in contents] == [1, 1]
    assert provider.count() == 1


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_call_with_many_values_is_analyzed_off_the_event_loop(
    enable_callback, provider, monkeypatch, mode
):
    thread_names = []

    def record_thread(function):
        def run_and_record(*arguments):
            thread_names.append(threading.current_thread().name)
            return function(*arguments)

        return run_and_record

    monkeypatch.setattr(request_body, "copy_as_json", record_thread(request_body.copy_as_json))
    monkeypatch.setattr(request_info, "analyze_body", record_thread(request_info.analyze_body))
    enable_callback(budget_total="10")
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}] * 2100}]
    first, second = (call(provider, mode=mode, messages=messages) for _ in range(2))
    assert (second, provider.count()) == (first, 1)
    assert thread_names == ["payonce-bulk_0" if mode == "async" else "MainThread"] * 4


def test_complete_response_hit_is_not_a_stream(enable_callback, provider):
    enable_callback(cache_skip_streaming=False)
    arguments = {"api_base": f"{provider.url}/v1", "api_key": "k", "temperature": 0}
    first, second = (
        litellm.completion(GPT, MESSAGES, stream=True, complete_response=True, **arguments)
        for _ in range(2)
    )
    assert (second.choices[0].message, provider.count()) == (first.choices[0].message, 1)


@pytest.mark.parametrize("name", ["responses", "aresponses", "aanthropic_messages"])
def test_provider_metadata_is_in_the_key(enable_callback, provider, name):
    enable_callback()
    arguments = {
        **CALL_KINDS["responses" if "responses" in name else "messages"][2],
        "temperature": 0,
    }
    router = litellm.Router([build_deployment("fast", arguments.pop("model"), provider)])
    for user in "aba":
        run_function(router, name, model="fast", metadata={"user_id": user}, **arguments)
    assert provider.count() == 2


@pytest.mark.parametrize(("mode", "stream"), [("sync", False), ("async", False), ("async", True)])
def test_samples_are_served_in_rotation(enable_callback, provider, tmp_path, mode, stream):
    enable_callback(
        policy_file=write_policy(tmp_path, {"cache": [{"samples": 3, "streams": True}]})
    )
    provider.script(times=1, status=404)
    with pytest.raises(litellm.NotFoundError):
        call(provider, mode=mode, temperature=1, stream=stream)
    results = [call(provider, mode=mode, temperature=1, stream=stream) for _ in range(6)]
    assert results[:3] == results[3:]
    assert len(set(map(str, results))) == provider.count() - 1 == 3


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_only_if_cached_makes_no_attempt(enable_callback, provider, tmp_path, mode):
    enable_callback(budget_total="10")
    headers = {"Cache-Control": "only-if-cached"}
    with pytest.raises(Refused, match="only-if-cached"):
        call(provider, mode=mode, extra_headers=headers)
    assert (provider.count(), read_records(tmp_path, "attempt")) == (0, [])
    assert call(provider, mode=mode) == call(provider, mode=mode, extra_headers=headers)
