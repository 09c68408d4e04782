"""Response costs, compared with amounts calculated by hand from `TABLE`."""

import json
from decimal import Decimal

import msgspec
import pytest

from payonce.config.policy import Policy
from payonce.ledger.records import AttemptRecord
from payonce.pipeline.repricing import reprice_attempt
from payonce.pricing.prices import PriceResolver
from tests.asgi.harness import create_static_app, get_fields
from tests.asgi.proxies import create_fallback_app
from tests.asgi.sample_requests import build_request
from tests.pricing.tables import BUNDLED
from tests.support import build_chat_body

pytestmark = pytest.mark.slow


def build_price_entry(provider, input_price, output_price, **fields):
    """The prices are in dollars per million tokens."""
    rates = {
        "input_cost_per_token": f"{input_price}e-6",
        "output_cost_per_token": f"{output_price}e-6",
    }
    return {"litellm_provider": provider, "max_output_tokens": 1000, **rates, **fields}


def build_search_fees(low, medium, high):
    fees = {"low": low, "medium": medium, "high": high}
    return {
        "search_context_cost_per_query": {f"search_context_size_{k}": v for k, v in fees.items()}
    }


GEMINI = {
    **build_search_fees(0.035, 0.035, 0.035),
    "cache_read_input_token_cost": 3e-8,
    "cache_read_input_audio_token_cost": 1e-7,
    "input_cost_per_audio_token": 1e-6,
    "google_maps_grounding_cost_per_query": 0.025,
    "regional_endpoint_uplift_multiplier": 1.1,
}
IMAGE_RATES = {"input_cost_per_token": 5e-6, "output_cost_per_image_token": 4e-5}
TABLE = {
    "gpt-5": build_price_entry("openai", 1.25, 10, **build_search_fees(0.01, 0.01, 0.01)),
    "gpt-5-2031-01-01": build_price_entry("openai", 10, 10),
    "gpt-4o-search-preview": build_price_entry(
        "openai", 2.5, 10, **build_search_fees(0.03, 0.035, 0.05)
    ),
    "gpt-image-1": {"litellm_provider": "openai", "mode": "image_generation", **IMAGE_RATES},
    "low/1024-x-1024/gpt-image-1": {
        "litellm_provider": "openai",
        "mode": "image_generation",
        "input_cost_per_image": 0.011,
    },
    "no-fees": build_price_entry("acme", 1, 1),
    "claude-opus-5-5": build_price_entry("anthropic", 4, 20),
    "claude-opus-4-8": build_price_entry("anthropic", 5, 25, max_output_tokens=128_000),
    "gemini-2.5-flash": build_price_entry("gemini", 0.3, 2.5, **GEMINI),
    "gemini/gemini-3-pro-image-preview": build_price_entry(
        "gemini", 2, 12, output_cost_per_image_token=12e-5
    ),
    "perplexity/sonar": build_price_entry(
        "perplexity", 1, 1, **build_search_fees(0.005, 0.008, 0.012)
    ),
    "perplexity/sonar-deep-research": build_price_entry(
        "perplexity",
        2,
        8,
        **build_search_fees(0.005, 0.005, 0.005),
        citation_cost_per_token=2e-6,
        output_cost_per_reasoning_token=3e-6,
    ),
    "bedrock/guardrails": {"guardrail_cost_per_unit": {"contentPolicyUnits": 0.00015}},
}
FLASH = "/v1beta/models/gemini-2.5-flash:generateContent"
GEMINI_BODY = {"contents": [{"parts": [{"text": "Hi"}]}]}


@pytest.fixture
def create_priced_harness(create_harness, tmp_path):
    (tmp_path / "table.json").write_text(json.dumps(TABLE))

    def create_priced_harness(response=None, **settings):
        host = (
            create_static_app(json.dumps(response).encode())
            if isinstance(response, dict)
            else response
        )
        return create_harness(host, price_table=tmp_path / "table.json", **settings)

    return create_priced_harness


def build_chat_response(message=(), **usage):
    choice = {"message": {"content": "Hi", **dict(message)}, "finish_reason": "stop"}
    return {"choices": [choice], "usage": {"prompt_tokens": 1000, "completion_tokens": 100} | usage}


def build_response(*items, **members):
    usage = {"input_tokens": 80, "output_tokens": 50}
    return {"status": "completed", "output": list(items), "usage": usage, **members}


def build_iteration(kind, model, output):
    return {"type": kind, "model": model, "input_tokens": 20_000, "output_tokens": output}


def build_fallback_response(declined_output, category="cyber"):
    steps = [
        build_iteration("message", "claude-opus-5-5", declined_output),
        build_iteration("fallback_message", "claude-opus-4-8", 1000),
    ]
    marker = {"type": "fallback", "trigger": {"category": category}}
    return {
        "model": "claude-opus-4-8",
        "content": [marker, {"type": "text", "text": "Hi"}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 20_000, "output_tokens": 1000, "iterations": steps},
    }


def build_refusal(category):
    usage = {"input_tokens": 1000, "output_tokens": 0}
    return {"stop_reason": "refusal", "stop_details": {"category": category}, "usage": usage}


def build_gemini_response(candidate=(), **usage):
    counters = {"promptTokenCount": 1000, "candidatesTokenCount": 100} | usage
    return {"candidates": [{"finishReason": "STOP", **dict(candidate)}], "usageMetadata": counters}


AUDIO = [{"modality": "AUDIO", "tokenCount": 100_000}]
SEARCH_GROUNDING = {"groundingMetadata": {"webSearchQueries": ["a", "b"]}}
IMAGE = {"type": "image_generation_call", "status": "completed", "quality": "low"}
IMAGE_TOKENS = {"image_gen": {"input_tokens": 0, "output_tokens": 4160}}
SANDBOX = {"type": "code_interpreter_call", "container_id": "c1"}
GPT_5 = build_request("openai_responses", model="gpt-5")
OPUS = build_request("anthropic_messages", model="claude-opus-5-5")
DEEP_RESEARCH_USAGE = {"citation_tokens": 5000, "num_search_queries": 4, "reasoning_tokens": 2000}
COSTS = {
    "an image tool's tokens": (GPT_5, build_response(IMAGE, tool_usage=IMAGE_TOKENS), "0.167"),
    "an image with no tokens": (GPT_5, build_response(IMAGE), "0.0116"),
    "two file searches": (GPT_5, build_response(*[{"type": "file_search_call"}] * 2), "0.0056"),
    "one container, used twice": (GPT_5, build_response(SANDBOX, SANDBOX), "0.0306"),
    "a container that existed": (
        GPT_5,
        build_response(SANDBOX, tools=[{"type": "code_interpreter", "container": "c1"}]),
        "0.0006",
    ),
    "a more expensive snapshot": (GPT_5, build_response(model="gpt-5-2031-01-01"), "0.0013"),
    "a search model": (
        (
            build_chat_body(
                model="gpt-4o-search-preview", web_search_options={"search_context_size": "high"}
            ),
        ),
        build_chat_response(),
        "0.0535",
    ),
    "a provider's fallback": (OPUS, build_fallback_response(900), "0.223"),
    "an unbilled refusal before it": (OPUS, build_fallback_response(0), "0.125"),
    "a billed refusal before it": (OPUS, build_fallback_response(0, "bio"), "0.205"),
    "an unbilled refusal": (OPUS, build_refusal(None), "0"),
    "a billed refusal": (OPUS, build_refusal("bio"), "0.004"),
    "a request fee": (
        (build_chat_body(model="sonar"),),
        build_chat_response(search_context_size="high"),
        "0.0131",
    ),
    "deep research": (
        (build_chat_body(model="sonar-deep-research"),),
        build_chat_response(**DEEP_RESEARCH_USAGE),
        "0.0388",
    ),
    "cached audio": (
        (GEMINI_BODY, FLASH),
        build_gemini_response(
            promptTokenCount=101_000,
            cachedContentTokenCount=100_000,
            promptTokensDetails=AUDIO,
            cacheTokensDetails=AUDIO,
        ),
        "0.01055",
    ),
    "grounding": (
        (GEMINI_BODY, FLASH),
        build_gemini_response(SEARCH_GROUNDING, toolUsePromptTokenCount=9000),
        "0.03555",
    ),
    "another tool's tokens": (
        (GEMINI_BODY, FLASH),
        build_gemini_response(toolUsePromptTokenCount=9000),
        "0.00325",
    ),
    "maps": (
        (GEMINI_BODY, FLASH),
        build_gemini_response({"groundingMetadata": {"groundingChunks": [{"maps": {}}]}}),
        "0.02555",
    ),
    "a region": ((GEMINI_BODY, f"/locations/us-east5{FLASH}"), build_gemini_response(), "0.000605"),
    "an interaction's image": (
        build_request("gemini_interactions", model="gemini-3-pro-image-preview"),
        {
            "status": "completed",
            "usage": {
                "total_input_tokens": 10,
                "total_output_tokens": 1120,
                "output_tokens_by_modality": [{"modality": "image", "tokens": 1120}],
            },
        },
        "0.13442",
    ),
    "a guardrail": (
        ({"messages": []}, "/model/no-fees/converse"),
        {
            "stopReason": "end_turn",
            "usage": {"inputTokens": 10, "outputTokens": 10},
            "trace": {
                "guardrail": {
                    "inputAssessment": {
                        "g": {"invocationMetrics": {"usage": {"contentPolicyUnits": 2}}}
                    }
                }
            },
        },
        "0.00032",
    ),
}


@pytest.mark.parametrize("name", COSTS)
async def test_every_part_of_a_response_is_priced(create_priced_harness, name):
    request_arguments, response, cost = COSTS[name]
    harness = create_priced_harness(response, budget_total=100)
    assert (await harness.post(*request_arguments)).status_code == 200
    assert get_fields(harness.attempt, "cost_usd", "cost_source") == (cost, "table")


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({"cost": 0.042, "cost_details": {"upstream_inference_cost": 0.042}}, "0.042"),
        (
            {"cost": 0.002, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.04}},
            "0.042",
        ),
        ({"cost": {"total_cost": 0.042}}, "0.042"),
        ({"cost_in_usd_ticks": 420_000_000}, "0.042"),
        ({"cost": 0, "is_byok": False}, "0"),
    ],
)
@pytest.mark.parametrize("model", ["gpt-5", "not-in-the-table"])
async def test_a_provider_reported_cost_overrides_the_table(
    create_priced_harness, model, usage, cost
):
    harness = create_priced_harness(build_chat_response(**usage))
    await harness.post(build_chat_body(model=model))
    assert get_fields(harness.attempt, "cost_usd", "cost_source") == (cost, "provider")


@pytest.mark.parametrize("cost", [0, -1, "0.042", True, 1e30, {"total_cost": 1, "currency": "CNY"}])
async def test_an_invalid_provider_cost_falls_back_to_the_table(create_priced_harness, cost):
    harness = create_priced_harness(build_chat_response(cost=cost))
    await harness.post(build_chat_body(model="gpt-5"))
    assert get_fields(harness.attempt, "cost_usd", "cost_source") == ("0.00225", "table")


async def test_the_operator_price_overrides_the_provider_cost(create_priced_harness):
    harness = create_priced_harness(build_chat_response(cost=0.042))
    await harness.post(build_chat_body(model="metered"))
    assert get_fields(harness.attempt, "cost_usd", "cost_source") == ("0.1", "operator")


async def test_a_search_with_no_fee_is_pending_until_it_is_given_one(create_priced_harness):
    harness = create_priced_harness(
        build_response(*[{"type": "web_search_call"}] * 4), budget_total=10
    )
    await harness.post(
        *build_request("openai_responses", model="no-fees", tools=[{"type": "web_search"}])
    )
    assert get_fields(harness.attempt, "settlement_state", "cost_usd") == ("pending", None)
    assert Decimal(harness.attempt["exposure_usd"]) >= 4 * Decimal("0.01")

    stated = {"input_cost_per_token": 1e-6, "output_cost_per_token": 1e-6}
    policy = Policy(prices={"no-fees": stated | {"search_context_cost_per_query": 0.01}})
    record = msgspec.convert(harness.attempt, AttemptRecord)
    assert reprice_attempt(record, PriceResolver(policy, BUNDLED)).nanos == 40_130_000


async def test_a_provider_side_fallback_is_reserved_and_not_stored(create_priced_harness):
    harness = create_priced_harness(build_fallback_response(900), budget_total=10)
    fallbacks = [{"model": "claude-opus-4-8", "max_tokens": 50_000}]
    request_arguments = build_request(
        "anthropic_messages", model="claude-opus-5-5", fallbacks=fallbacks
    )
    assert await harness.post_twice(*request_arguments) == ["miss", "miss"]
    assert Decimal(harness.read_column("attempt", "estimated_cost_usd")[0]) > Decimal("1.25")


@pytest.mark.parametrize(
    "host",
    [None, create_fallback_app({"provider": "openai", "model": "gpt-5"})],
    ids=["unseen", "reported"],
)
async def test_alternative_router_models_are_reserved_priced_and_not_stored(
    create_priced_harness, host
):
    harness = create_priced_harness(host, budget_total=10)
    harness.provider.script(answers_as="claude-opus-4-8")
    assert await harness.post_twice(build_chat_body(model="gpt-5", models=["claude-opus-4-8"])) == [
        "miss",
        "miss",
    ]
    reserved, cost = get_fields(
        harness.read_records("attempt")[0], "estimated_cost_usd", "cost_usd"
    )
    assert (Decimal(reserved) > Decimal("3.2"), cost) == (True, "0.000175")


USAGE = b'"usage":{"prompt_tokens":1000,"completion_tokens":100}'
TEXT = b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n'


@pytest.mark.parametrize(
    "final_events",
    [
        b'data: {"choices":[{"finish_reason":"stop",%s}]}\n\ndata: [DONE]\n\n' % USAGE,
        b'data: {"choices":[{"finish_reason":"stop"}],%s}\n\n' % USAGE,
    ],
    ids=["usage in the choice", "no [DONE]"],
)
async def test_streams_with_nonstandard_final_events_are_settled_and_stored(
    create_priced_harness, final_events
):
    harness = create_priced_harness(
        create_static_app(TEXT, final_events), cache_skip_streaming=False
    )
    assert await harness.post_twice(build_chat_body(model="gpt-5", stream=True)) == ["miss", "hit"]
    assert harness.attempt["cost_usd"] == "0.00225"


@pytest.mark.parametrize(
    ("tokens", "state", "cost"), [(1000, "settled", "0.002"), (3000, "pending", None)]
)
async def test_a_long_prompt_in_a_tier_that_lists_no_price_for_it_stays_pending(
    create_harness, tokens, state, cost
):
    rates = {"input_cost_per_token_priority": 2e-6, "input_cost_per_token_above_2k_tokens": 3e-6}
    price = {"input_cost_per_token": 1e-6, "output_cost_per_token": 0, "max_output_tokens": 1}
    response = build_chat_response(prompt_tokens=tokens) | {"service_tier": "priority"}
    harness = create_harness(
        create_static_app(json.dumps(response).encode()), policy={"prices": {"m": price | rates}}
    )
    await harness.post(build_chat_body("word " * 5000, model="m", service_tier="priority"))
    assert get_fields(harness.attempt, "settlement_state", "cost_usd") == (state, cost)
    if state == "pending":
        assert Decimal(harness.attempt["exposure_usd"]) >= Decimal("0.018")
