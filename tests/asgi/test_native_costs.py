"""Usage in headers, router fees, and native routes that cost what Chat Completions does."""

import json

import pytest

from tests.asgi.harness import create_static_app, get_fields
from tests.support import build_chat_body

CHAT = "/v1/chat/completions"
BEDROCK_COUNTERS = {
    "x-amzn-bedrock-input-token-count": "600",
    "X-Amzn-Bedrock-Cache-Read-Input-Token-Count": "400",
    "x-amzn-bedrock-output-token-count": "100",
}
PRICE = {
    "input_cost_per_token": "1e-6",
    "cache_read_input_token_cost": "1e-7",
    "output_cost_per_token": "1e-5",
    "input_cost_per_token_priority": "2e-6",
    "cache_read_input_token_cost_priority": "2e-7",
    "output_cost_per_token_priority": "2e-5",
    "max_output_tokens": 1000,
}
MODEL = "acme.m"
POLICY = {"prices": {MODEL: PRICE}}
INVOKE = f"/model/{MODEL}/invoke"
GEMINI = f"/v1beta/models/{MODEL}:generateContent"
VERTEX = f"/v1/projects/p/locations/global/publishers/anthropic/models/{MODEL}:rawPredict"
# Every response below reports 1,000 input tokens, 400 of them cached, and 100 output tokens.
CHAT_USAGE = {
    "prompt_tokens": 1000,
    "completion_tokens": 100,
    "prompt_tokens_details": {"cached_tokens": 400},
}
CHAT_RESPONSE = {"choices": [{"finish_reason": "stop"}], "usage": CHAT_USAGE}
MESSAGES_USAGE = {"input_tokens": 600, "cache_read_input_tokens": 400, "output_tokens": 100}
MESSAGES_RESPONSE = {"type": "message", "stop_reason": "end_turn", "usage": MESSAGES_USAGE}
RESPONSES_USAGE = {
    "input_tokens": 1000,
    "output_tokens": 100,
    "input_tokens_details": {"cached_tokens": 400},
}
GEMINI_USAGE = {
    "promptTokenCount": 1000,
    "cachedContentTokenCount": 400,
    "candidatesTokenCount": 70,
    "thoughtsTokenCount": 30,
}
CONVERSE_USAGE = {"inputTokens": 600, "cacheReadInputTokens": 400, "outputTokens": 100}
LLAMA_CPP_RESPONSE = {
    "tokens_evaluated": 1000,
    "tokens_predicted": 100,
    "timings": {"cache_n": 400, "prompt_n": 600},
}
OLLAMA_RESPONSE = {
    "done": True,
    "prompt_eval_count": 1000,
    "prompt_eval_cached_count": 400,
    "eval_count": 100,
}
NATIVE_RESPONSES = {
    "openai chat": (CHAT, CHAT_RESPONSE, {}),
    "openai responses": ("/v1/responses", {"status": "completed", "usage": RESPONSES_USAGE}, {}),
    "anthropic": ("/v1/messages", MESSAGES_RESPONSE, {}),
    "vertex anthropic": (VERTEX, MESSAGES_RESPONSE, {}),
    "gemini": (GEMINI, {"usageMetadata": GEMINI_USAGE}, {}),
    "bedrock converse": (f"/model/{MODEL}/converse", {"usage": CONVERSE_USAGE}, {}),
    "bedrock anthropic": (INVOKE, MESSAGES_RESPONSE, BEDROCK_COUNTERS),
    "bedrock mistral": (INVOKE, {"outputs": [{"text": "Hi"}]}, BEDROCK_COUNTERS),
    "bedrock chat": (INVOKE, {"choices": [{"finish_reason": "stop"}]}, BEDROCK_COUNTERS),
    "llama.cpp": ("/completion", LLAMA_CPP_RESPONSE, {}),
    "ollama": ("/api/chat", OLLAMA_RESPONSE, {}),
}


@pytest.fixture
def record_attempt(create_harness):
    async def record(path, request_body, response, headers=None, policy=POLICY):
        harness = create_harness(
            create_static_app(json.dumps(response).encode(), headers=headers), policy=policy
        )
        (await harness.post(request_body, path)).raise_for_status()
        return harness.attempt

    return record


@pytest.mark.parametrize("provider", NATIVE_RESPONSES)
async def test_a_native_route_costs_what_chat_completions_does(record_attempt, provider):
    path, response, headers = NATIVE_RESPONSES[provider]
    attempt = await record_attempt(
        path, build_chat_body(model=MODEL, prompt="Hi"), response, headers
    )
    counters = get_fields(attempt, "input_tokens", "cache_read_tokens", "output_tokens", "cost_usd")
    assert counters == (1000, 400, 100, "0.00164")


@pytest.mark.parametrize(
    ("provider", "header", "requested_tier", "cost"),
    [
        ("bedrock anthropic", {"x-amzn-bedrock-service-tier": "priority"}, None, "0.00328"),
        ("gemini", {"x-gemini-service-tier": "priority"}, None, "0.00328"),
        ("gemini", {"x-gemini-service-tier": "standard"}, "priority", "0.00164"),
        ("gemini", {}, "SERVICE_TIER_PRIORITY", "0.00328"),
        ("openai chat", {"x-edenai-cost": "0.5"}, None, "0.00164"),
        ("bedrock anthropic", {"x-amzn-bedrock-performanceconfig-latency": "optimized"}, "", None),
    ],
)
async def test_a_header_selects_the_price(record_attempt, provider, header, requested_tier, cost):
    path, response, _ = NATIVE_RESPONSES[provider]
    body = build_chat_body(model=MODEL, service_tier=requested_tier)
    assert (await record_attempt(path, body, response, header))["cost_usd"] == cost


@pytest.mark.parametrize("images", [[], [{"width": 1}]])
async def test_cohere_embeddings_on_bedrock_are_counted_by_their_header(record_attempt, images):
    path = "/model/cohere.embed-english-v3/invoke"
    headers = {"x-amzn-bedrock-input-token-count": "2000"}
    response = {"embeddings": [[0.1]], "images": images}
    attempt = await record_attempt(path, {"texts": ["Hi"]}, response, headers)
    assert get_fields(attempt, "input_tokens", "output_tokens", "cost_usd") == (
        2000,
        None,
        "0.0002",
    )


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (MODEL, "0"),
        (MODEL, "-5"),
        (MODEL, "many"),
        (MODEL, "9" * 99),
        ("cohere.rerank-v3-5:0", "9"),
    ],
)
async def test_a_header_that_cannot_price_the_call_leaves_it_pending(record_attempt, model, count):
    headers = {"x-amzn-bedrock-input-token-count": count}
    attempt = await record_attempt(f"/model/{model}/invoke", {"prompt": "Hi"}, {}, headers)
    assert get_fields(attempt, "settlement_state", "cost_usd") == ("pending", None)


async def test_a_cost_in_a_header_is_the_providers_cost(record_attempt):
    attempt = await record_attempt(
        CHAT, build_chat_body(), CHAT_RESPONSE, {"x-edenai-cost": "0.5"}, {}
    )
    assert get_fields(attempt, "cost_usd", "cost_source") == ("0.5", "provider")


async def test_guardrail_units_cost_the_same_on_invoke_and_converse(record_attempt):
    assessment = {"invocationMetrics": {"usage": {"contentPolicyUnits": 10}}}
    trace = {"guardrail": {"input": {"g": assessment}, "outputs": [{"g": assessment}]}}
    response = MESSAGES_RESPONSE | {"amazon-bedrock-trace": trace}
    # Twenty units cost $0.003.
    assert (await record_attempt(INVOKE, build_chat_body(), response))["cost_usd"] == "0.00464"


@pytest.mark.parametrize(
    ("requested_model", "body_model", "headers", "cost"),
    [
        ("gpt-5-mini", "gpt-5-mini", {}, "0.00036"),
        ("my-deployment", "my-deployment", {"x-ms-served-model": "gpt-5-mini"}, "0.00036"),
        # The router adds $0.14 for a million input tokens.
        ("model-router", "gpt-5-mini", {}, "0.0005"),
        ("routing-alias", "gpt-5-mini", {}, "0.0005"),
        ("model-router", "model-router", {"x-ms-served-model": "gpt-5-mini"}, "0.0005"),
        ("azure/model-router", "an-unknown-model", {}, None),
    ],
)
async def test_azure_costs_the_model_that_ran_and_the_router_fee(
    record_attempt, requested_model, body_model, headers, cost
):
    policy = {"aliases": {"routing-alias": "azure/model-router"}}
    response = CHAT_RESPONSE | {"model": body_model}
    attempt = await record_attempt(
        CHAT, build_chat_body(model=requested_model), response, headers, policy
    )
    assert attempt["cost_usd"] == cost
