"""A response costs the same under LiteLLM and `payonce.attempt` as in the middleware."""

import asyncio
import json
from decimal import Decimal

import litellm
import pytest

import payonce
from payonce.formats import resolve_endpoint
from tests.asgi.harness import CHAT, AppHarness, create_static_app, get_fields
from tests.asgi.test_costs import (
    COSTS,
    TABLE,
    build_chat_response,
    build_fallback_response,
    build_response,
)
from tests.litellm.fixed_response import serve_fixed_response
from tests.litellm.sdk.calls import MESSAGES, run_function
from tests.support import build_chat_body, read_records

pytestmark = pytest.mark.slow

# The LiteLLM provider prefix for each non-OpenAI model family.
PROVIDERS = {"claude": "anthropic", "sonar": "perplexity", "gemini": "gemini"}
COST_CASES = {
    name: row for name, row in COSTS.items() if name not in ("a region", "a guardrail")
} | {
    "a router's own cost": (
        (build_chat_body(model="openrouter/openai/gpt-5"),),
        build_chat_response(cost=0.042, cost_details={"upstream_inference_cost": 0.042}),
        "0.042",
    )
}
# LiteLLM's functions that lead to a call in each format.
FUNCTIONS = {
    "openai_chat": ("completion", "acompletion"),
    "openai_responses": ("responses", "aresponses"),
    "anthropic_messages": ("completion", "acompletion", "aanthropic_messages"),
    "gemini_generate": ("completion", "acompletion", "agenerate_content"),
}


def get_format_name(name):
    _, *path = COST_CASES[name][0]
    return resolve_endpoint(path[0] if path else CHAT).api_format.name


def add_provider_prefix(model):
    return model if "/" in model else f"{PROVIDERS.get(model.partition('-')[0], 'openai')}/{model}"


def add_required_fields(format_name, response, model):
    """Add the fields without which LiteLLM rejects the response."""
    if format_name == "gemini_generate":
        content = {"role": "model", "parts": [{"text": "Hi"}]}
        return response | {"candidates": [{"content": content} | response["candidates"][0]]}
    identity = {"id": "response_1", "model": model}
    if format_name == "anthropic_messages":
        return identity | {"type": "message", "role": "assistant", "content": []} | response
    if format_name == "openai_responses":
        output = [{"id": f"item_{n}"} | item for n, item in enumerate(response["output"])]
        usage = response["usage"] | {"total_tokens": 130}
        return identity | {"created_at": 1} | response | {"output": output, "usage": usage}
    return identity | {"created": 1} | response


def build_events(format_name, response):
    if format_name == "openai_responses":
        return [{"type": "response.completed", "response": response}]
    if format_name == "openai_chat":
        [choice] = response["choices"]
        text = response | {"choices": [{"index": 0, "delta": choice["message"]}], "usage": None}
        return [text, response | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}]
    if format_name != "anthropic_messages":
        return [response]
    start = {"content": [], "stop_reason": None, "usage": {"input_tokens": 1, "output_tokens": 1}}
    events = [{"type": "message_start", "message": response | start}]
    for index, block in enumerate(response["content"]):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events.append({"type": "content_block_stop", "index": index})
    stop = {name: response.get(name) for name in ("stop_reason", "stop_details")}
    events.append({"type": "message_delta", "delta": stop, "usage": response["usage"]})
    return [*events, {"type": "message_stop"}]


def encode_response(format_name, response, model, stream):
    response = add_required_fields(format_name, response, model)
    if not stream:
        return json.dumps(response).encode()
    lines = [
        f"event: {event.get('type')}\n" * ("type" in event) + f"data: {json.dumps(event)}\n\n"
        for event in build_events(format_name, response)
    ]
    return "".join(lines).encode() + b"data: [DONE]\n\n" * (format_name == "openai_chat")


@pytest.fixture(scope="module")
def server():
    with serve_fixed_response() as server:
        yield server


@pytest.fixture
def call_litellm(server, enable_callback, monkeypatch):
    """Calls LiteLLM's SDK, or its Router where the function is async, at the prices in TABLE."""
    for name, entry in TABLE.items():
        rates = {key: float(value) for key, value in entry.items() if "e-6" in str(value)[-3:]}
        for spelling in {name, f"gemini/{name}" if name.startswith("gemini-") else name}:
            monkeypatch.setitem(litellm.model_cost, spelling, {"mode": "chat"} | entry | rates)
    enable_callback(budget_total=100, cache_skip_streaming=False, cache_only_deterministic=False)

    def call_litellm(function, format_name, model, response, stream=False, **extra):
        server.response_body = encode_response(
            format_name, response, model.rpartition("/")[2], stream
        )
        base = f"http://127.0.0.1:{server.server_port}"
        connection = {"model": add_provider_prefix(model), "api_base": base, "api_key": "dummy"}
        prompt = {"messages": MESSAGES, "max_tokens": 100}
        if function.endswith("responses"):
            prompt = {"input": "Hi"}
        elif function == "agenerate_content":
            prompt = {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}
        if stream and function == "agenerate_content":
            function = "agenerate_content_stream"
        elif stream:
            prompt["stream"] = True
        if not function.startswith("a"):
            return run_function(litellm, function, **connection, **prompt, **extra)
        router = litellm.Router([{"model_name": "m", "litellm_params": connection}], num_retries=0)
        return run_function(router, function, model="m", **prompt, **extra)

    return call_litellm


@pytest.mark.parametrize("stream", [False, True], ids=["non_streaming", "streaming"])
@pytest.mark.parametrize(
    ("name", "function"),
    [
        (name, function)
        for name in COST_CASES
        for function in FUNCTIONS.get(get_format_name(name), ())
    ],
)
def test_response_is_fully_priced_under_litellm(call_litellm, tmp_path, name, function, stream):
    (body, *_), response, cost = COST_CASES[name]
    options = {key: body[key] for key in ("web_search_options",) if key in body}
    call_litellm(
        function,
        get_format_name(name),
        body.get("model", "gemini-2.5-flash"),
        response,
        stream,
        **options,
    )
    [attempt] = read_records(tmp_path, "attempt", at_least=1)
    assert get_fields(attempt, "settlement_state", "cost_usd") == ("settled", cost)


@pytest.mark.parametrize("stream", [False, True], ids=["non_streaming", "streaming"])
def test_search_without_a_fee_is_pending_under_litellm(call_litellm, tmp_path, stream):
    response_body = build_response(*[{"type": "web_search_call"}] * 4)
    call_litellm(
        "aresponses",
        "openai_responses",
        "no-fees",
        response_body,
        stream,
        tools=[{"type": "web_search"}],
    )
    [attempt] = read_records(tmp_path, "attempt", at_least=1)
    assert get_fields(attempt, "settlement_state", "cost_usd") == ("pending", None)
    assert Decimal(attempt["exposure_usd"]) >= Decimal("0.04")


@pytest.mark.parametrize("stream", [False, True], ids=["non_streaming", "streaming"])
@pytest.mark.parametrize("function", ["completion", "acompletion"])
def test_provider_fallback_is_reserved_on_each_uncached_call(
    call_litellm, server, tmp_path, function, stream
):
    arguments = {"extra_body": {"fallbacks": [{"model": "claude-opus-4-8", "max_tokens": 50_000}]}}
    for _ in range(2):
        call_litellm(
            function,
            "anthropic_messages",
            "claude-opus-5-5",
            build_fallback_response(900),
            stream,
            **arguments,
        )
    attempts = read_records(tmp_path, "attempt")
    assert server.request_body["fallbacks"] == arguments["extra_body"]["fallbacks"]
    assert [attempt["cost_usd"] for attempt in attempts] == ["0.223"] * 2
    assert Decimal(attempts[0]["estimated_cost_usd"]) > Decimal("1.25")


@pytest.mark.parametrize("stream", [False, True], ids=["non_streaming", "streaming"])
@pytest.mark.parametrize(
    "name", [name for name in COST_CASES if get_format_name(name) in FUNCTIONS]
)
def test_host_reported_attempt_has_the_same_cost(tmp_path, name, stream):
    (body, *path), response, cost = COST_CASES[name]
    model = body.get("model", "gemini-2.5-flash")
    response_body = encode_response(
        get_format_name(name), response, model.rpartition("/")[2], stream
    )

    provider_name, _, provider_model = add_provider_prefix(model).partition("/")

    def create_app(provider):
        async def app(scope, receive, send):
            async with payonce.attempt(body, provider=provider_name, model=provider_model) as call:
                call.finish(200, response_body)
            await create_static_app(response_body)(provider)(scope, receive, send)

        return app

    (tmp_path / "table.json").write_text(json.dumps(TABLE))
    harness = AppHarness(
        tmp_path, create_app, price_table=tmp_path / "table.json", budget_total=100
    )
    assert asyncio.run(harness.post(body, *path)).status_code == 200
    assert get_fields(harness.attempt, "attempt_scope", "cost_usd") == ("upstream_call", cost)
