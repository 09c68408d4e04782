import pytest

from tests.asgi.harness import CHAT
from tests.asgi.sample_requests import build_request
from tests.support import build_chat_body

ALLOW = {"x-payonce-reuse": "allow"}
FILE = {"type": "file", "file": {"file_id": "file-1"}}


async def test_omitted_temperature_bypasses_the_cache(harness):
    for _ in range(2):
        response = await harness.post(build_chat_body(temperature=None))
        assert response.headers["cache-status"] == "payonce; fwd=bypass; detail=temperature_omitted"
    assert harness.provider.count() == 2
    assert harness.read_column("delivery", "reason") == ["temperature_omitted"] * 2


@pytest.mark.parametrize(
    ("reason", "request_args"),
    [
        ("temperature", (build_chat_body(temperature=0.2), CHAT)),
        ("multiple_choices", (build_chat_body(n=2), CHAT)),
        ("streaming", (build_chat_body(stream=True), CHAT)),
        (
            "temperature_omitted",
            build_request("bedrock_converse", inferenceConfig=None, temperature=0),
        ),
    ],
)
async def test_sampled_and_streamed_requests_bypass_by_default(harness, reason, request_args):
    assert await harness.post_twice(*request_args) == [reason] * 2


@pytest.mark.parametrize(
    ("reason", "request_args"),
    [
        ("server_tools", (build_chat_body(web_search_options={}), CHAT)),
        ("server_tools", (build_chat_body(model="gpt-4o-search-preview"), CHAT)),
        ("server_tools", build_request("openai_responses", tools=[{"type": "web_search"}])),
        ("server_tools", build_request("openai_responses", tools=[{"type": "not_yet_invented"}])),
        (
            "server_tools",
            build_request("anthropic_messages", tools=[{"type": "web_fetch_20250910"}]),
        ),
        ("server_tools", build_request("gemini_generate", tools=[{"googleSearch": {}}])),
        ("server_tools", build_request("gemini_interactions", tools=[{"type": "google_search"}])),
        (
            "server_tools",
            build_request("bedrock_converse", toolConfig={"tools": [{"systemTool": {}}]}),
        ),
        ("provider_state", (build_chat_body([FILE]), CHAT)),
        ("provider_state", (build_chat_body(store=True), CHAT)),
        ("provider_state", build_request("openai_responses", previous_response_id="resp_1")),
        ("provider_state", build_request("openai_responses", conversation="conv_1")),
        ("provider_state", build_request("anthropic_messages", container="c_1")),
        ("provider_state", build_request("gemini_generate", cachedContent="cachedContents/1")),
        ("provider_state", build_request("gemini_interactions", previous_interaction_id="v1_1")),
        ("background", build_request("openai_responses", background=True)),
        ("media_output", (build_chat_body(modalities=["text", "audio"]), CHAT)),
    ],
)
async def test_no_setting_or_header_makes_these_eligible(create_harness, reason, request_args):
    harness = create_harness(cache_only_deterministic=False)
    assert await harness.post_twice(*request_args, headers=ALLOW) == [reason] * 2


@pytest.mark.parametrize(
    "request_args",
    [
        (
            build_chat_body(
                tools=[{"type": "function", "function": {"parameters": {"file_id": "x"}}}]
            ),
            CHAT,
        ),
        build_request("anthropic_messages", tools=[{"name": "lookup", "input_schema": {}}]),
        build_request("gemini_generate", tools=[{"functionDeclarations": [{"name": "lookup"}]}]),
        build_request("rerank", documents=[{"text": "a", "file_id": "our-own-17"}]),
    ],
)
async def test_client_tools_and_user_data_are_cacheable(harness, request_args):
    assert await harness.post_twice(*request_args) == ["miss", "hit"]


async def test_reuse_header_allows_any_temperature_for_one_request(harness):
    assert await harness.post_twice(build_chat_body(temperature=1), headers=ALLOW) == [
        "miss",
        "hit",
    ]
    assert await harness.post_each(build_chat_body(temperature=1)) == ["temperature"]
    assert await harness.post_each(build_chat_body(n=2), headers=ALLOW) == ["multiple_choices"]


async def test_omitted_temperature_is_zero_setting(create_harness):
    harness = create_harness(cache_omitted_temperature_is_zero=True)
    assert await harness.post_twice(build_chat_body(temperature=None)) == ["miss", "hit"]
    assert await harness.post_each(build_chat_body(temperature=1)) == ["temperature"]


async def test_ledger_is_written_with_the_cache_disabled(create_harness):
    harness = create_harness(cache_enabled=False, auth=None)
    assert await harness.post_twice() == ["disabled"] * 2
    assert harness.read_column("attempt", "settlement_state") == ["settled"] * 2


async def test_baseline_cohort_bypasses_only_the_cache(create_harness):
    await create_harness().post(build_chat_body("stored"))
    harness = create_harness(cache_baseline_share=1)
    assert (
        await harness.post_each(
            build_chat_body("stored"), build_chat_body("new"), build_chat_body("new")
        )
        == ["baseline"] * 3
    )
    assert len(harness.read_records("entry")) == 1
    assert harness.read_column("attempt", "cohort").count("baseline") == 3
    assert (await create_harness(cache_baseline_share=1, budget_total=0).post()).status_code == 402


async def test_cohorts_split_eligible_requests_by_the_share(create_harness):
    harness = create_harness(cache_baseline_share=0.25)
    await harness.post(build_chat_body(temperature=1))
    harness.app.runtime_provider.running.random.seed(1)
    await harness.post_each(*[build_chat_body()] * 200)
    ineligible, *cohorts = harness.read_column("delivery", "cohort")
    assert ineligible is None
    assert 30 < cohorts.count("baseline") < 70
    assert harness.provider.count() == cohorts.count("baseline") + 2
