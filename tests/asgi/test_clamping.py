"""`on_limit: clamp` in the middleware and in `payonce.attempt`."""

import json
from decimal import Decimal

import pytest

import payonce
from tests.asgi.harness import CHAT, async_wait_until, get_fields, get_outcome
from tests.support import build_chat_body

SESSION = {"X-PayOnce-Session": "run"}
# Input is free, so $2 pays for 20,000 tokens of `agent`.
PRICES = {
    "agent": {"input_cost_per_token": 0, "output_cost_per_token": "0.0001"},
    "cheap": {"input_cost_per_token": 0, "output_cost_per_token": "0.00005"},
    "long": {"input_cost_per_token": "0.001", "output_cost_per_token": "0.0001"},
}


def build_policy(limit=2, **sections):
    prices = {name: price | {"max_output_tokens": 64_000} for name, price in PRICES.items()}
    rule = {"per": "session", "limit": limit, "on_limit": "clamp"}
    return {"prices": prices, "budgets": [rule], **sections}


def build_agent_body(text="Hello", **fields):
    return build_chat_body(text, **{"model": "agent", "max_tokens": 32_000, **fields})


def get_sent_body(harness):
    return harness.provider.calls[-1].body


MESSAGES = [{"role": "user", "content": "Hello"}]
CONTENTS = [{"role": "user", "parts": [{"text": "Hello"}]}]
GEMINI = "/v1beta/models/agent:generateContent"
CHAT_BODY = {"model": "agent", "messages": MESSAGES}


@pytest.mark.parametrize(
    ("path", "body", "expected_changes"),
    [
        (CHAT, CHAT_BODY, {"max_completion_tokens": 10_000}),
        (CHAT, CHAT_BODY | {"max_tokens": 32_000}, {"max_tokens": 10_000}),
        (CHAT, CHAT_BODY | {"max_tokens": "32000"}, {"max_tokens": 10_000}),
        (CHAT, CHAT_BODY | {"max_tokens": 32_000.5}, {"max_tokens": 10_000}),
        ("/v1/responses", {"model": "agent", "input": "Hello"}, {"max_output_tokens": 10_000}),
        (GEMINI, {"contents": CONTENTS}, {"generationConfig": {"maxOutputTokens": 10_000}}),
        (
            GEMINI,
            {
                "contents": CONTENTS,
                "generation_config": {"thinkingConfig": {"thinkingBudget": 30_000}},
            },
            {
                "generation_config": {
                    "thinkingConfig": {"thinkingBudget": 5000},
                    "maxOutputTokens": 10_000,
                }
            },
        ),
        (
            "/v1/messages",
            CHAT_BODY
            | {"max_tokens": 32_000, "thinking": {"type": "enabled", "budget_tokens": 31_999}},
            {"max_tokens": 10_000, "thinking": {"type": "enabled", "budget_tokens": 5000}},
        ),
        (
            "/v1/messages",
            CHAT_BODY
            | {"max_tokens": 32_000, "thinking": {"type": "enabled", "budget_tokens": 9000}},
            {"max_tokens": 10_000},
        ),
    ],
)
async def test_the_limit_is_what_half_of_the_budget_pays_for(
    create_harness, path, body, expected_changes
):
    harness = create_harness(policy=build_policy())
    response = await harness.post(body, path, headers=SESSION)
    assert response.headers["x-payonce-output-limit"] == "10000"
    assert get_sent_body(harness) == body | expected_changes
    assert get_fields(harness.attempt, "output_limit", "estimated_cost_usd") == (10_000, "1")


async def test_the_input_is_reserved_before_the_budget_is_halved(create_harness):
    harness = create_harness(policy=build_policy(3))
    await harness.post(build_agent_body("word " * 300, model="long"), headers=SESSION)
    input_cost = harness.attempt["input_budget"] * Decimal("0.001")
    assert 0 < input_cost < 1
    assert get_sent_body(harness)["max_tokens"] == (3 - input_cost) / 2 // Decimal("0.0001")


async def test_the_limit_is_shared_among_choices(create_harness):
    harness = create_harness(policy=build_policy(4))
    await harness.post(build_agent_body(n=2), headers=SESSION)
    assert (get_sent_body(harness)["max_tokens"], harness.attempt["estimated_cost_usd"]) == (
        10_000,
        "2",
    )


async def test_a_request_that_fits_is_unchanged(create_harness):
    harness = create_harness(policy=build_policy())
    body = build_agent_body(max_tokens=20_000)
    response = await harness.post(body, headers=SESSION)
    assert get_sent_body(harness) == body
    assert "x-payonce-output-limit" not in response.headers


@pytest.mark.parametrize(("limit", "status"), [("0.8192", 200), ("0.8191", 402)])
async def test_the_limit_is_never_below_8192_tokens(create_harness, limit, status):
    harness = create_harness(policy=build_policy(limit))
    response = await harness.post(build_agent_body(), headers=SESSION)
    assert (response.status_code, harness.attempt["output_budget"]) == (status, 8192)
    if status == 402:
        assert "8192 output tokens" in response.json()["error"]["message"]
        assert (harness.provider.calls, harness.attempt["output_limit"]) == ([], None)


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"content-digest": "sha-256=:abc:"}, "the body is signed"),
        ({"chatgpt-account-id": "account"}, "ChatGPT's backend"),
    ],
)
async def test_a_body_that_cannot_change_is_refused(create_harness, headers, cause):
    harness = create_harness(policy=build_policy())
    response = await harness.post(build_agent_body(), headers=SESSION | headers)
    assert response.status_code == 402
    assert cause in response.json()["error"]["message"]


async def test_a_reject_rule_is_not_clamped_for(create_harness):
    policy = build_policy(100)
    policy["budgets"].append({"per": "tenant", "limit": 2})
    response = await create_harness(policy=policy).post(build_agent_body(), headers=SESSION)
    assert (response.status_code, response.json()["error"]["budget"]) == (402, "tenant")


async def test_a_complete_response_is_stored_under_the_unclamped_request(create_harness):
    harness = create_harness(policy=build_policy())
    await harness.post(build_agent_body(), headers=SESSION)
    response = await harness.post(build_agent_body())
    assert get_outcome(response) == "hit"
    assert "x-payonce-output-limit" not in response.headers


async def test_concurrent_requests_stay_within_the_budget(create_harness):
    harness = create_harness(policy=build_policy(3), budget_wait=0, cache_enabled=False)
    harness.provider.script(hang=True)
    bodies = [build_agent_body(str(index)) for index in range(4)]
    responses = await harness.start_requests(*bodies, call_count=2, headers=SESSION)
    await async_wait_until(lambda: len(harness.read_records("attempt")) == 2)
    harness.provider.release()
    assert sorted(response.status_code for response in await responses) == [200, 200, 429, 429]
    # The second request may calculate its limit before or after the first one's reservation.
    limits = sorted(call.body["max_tokens"] for call in harness.provider.calls)
    assert limits in ([8192, 15_000], [15_000, 15_000])


@pytest.mark.parametrize(("limit", "expected"), [(2, None), ("0.5", "budget_exceeded")])
async def test_observe_mode_predicts_only_refusals_that_a_clamp_cannot_prevent(
    create_harness, limit, expected
):
    harness = create_harness(policy=build_policy(limit), mode="observe")
    await harness.post(build_agent_body(), headers=SESSION)
    assert get_sent_body(harness) == build_agent_body()
    assert get_fields(harness.attempt, "would_refuse", "output_limit") == (expected, None)


async def test_each_attempt_of_a_fallback_loop_is_clamped_at_its_own_price(create_harness):
    harness = create_harness(policy=build_policy())
    body, limits = build_agent_body(max_tokens=64_000), []
    async with payonce.request(body, tenant="acme", session="run", settings=harness.settings):
        for model in ("agent", "agent", "cheap"):
            async with payonce.attempt(body, provider="openai", model=model) as call:
                limits.append(call.body["max_tokens"])
                call.finish(429, {"error": {"code": "rate_limit_exceeded"}})
    assert limits == [10_000, 10_000, 20_000]


@pytest.mark.parametrize("choice_count", [1, 4])
async def test_a_response_truncated_by_the_lower_limit_is_not_stored(create_harness, choice_count):
    policy = build_policy(2 * choice_count, cache=[{"truncated": True}])
    harness = create_harness(policy=policy, cache_only_deterministic=False)
    harness.provider.script(finish="length", output_tokens=10_000 * choice_count)
    response = await harness.post(build_agent_body(n=choice_count), headers=SESSION)
    assert response.headers["x-payonce-output-limit"] == "10000"
    assert get_outcome(await harness.post(build_agent_body(n=choice_count))) != "hit"
    # The second response reaches the client's own limit only if there are several choices.
    assert len(harness.read_records("entry")) == (choice_count > 1)


async def test_an_agent_without_an_output_limit_runs_until_a_small_budget_is_spent(create_harness):
    harness = create_harness(policy=build_policy(), cache_enabled=False)
    harness.provider.script(output_tokens=1100)
    body = {"model": "agent", "input": "Fix the tests", "stream": True}
    headers = {"session-id": "codex"}
    statuses = [
        (await harness.post(body, "/v1/responses", headers=headers)).status_code for _ in range(12)
    ]
    assert statuses == [200] * 11 + [402]
    assert (await harness.get_budget())["spent"] == "1.21"


async def test_a_websocket_response_is_refused_and_not_clamped(create_harness):
    sent_messages = []

    async def app(scope, receive, send):
        await send({"type": "websocket.accept"})
        await receive()

    async def receive():
        event = {"type": "response.create", "model": "agent", "input": "Hello"}
        return {"type": "websocket.receive", "text": json.dumps(event)}

    async def send(message):
        sent_messages.append(message)

    harness = create_harness(lambda provider: app, policy=build_policy())
    headers = [(b"authorization", b"Bearer sk-alice"), (b"session-id", b"codex")]
    await harness.app(
        {"type": "websocket", "path": "/v1/responses", "headers": headers}, receive, send
    )
    assert get_fields(harness.attempt, "settlement_state", "output_budget") == ("refused", 64_000)
    assert "session budget" in str(sent_messages)


async def test_a_cdn_signature_header_does_not_prevent_a_clamp(create_harness):
    headers = SESSION | {"x-vercel-proxy-signature": "Bearer ab"}
    response = await create_harness(policy=build_policy()).post(build_agent_body(), headers=headers)
    assert (response.status_code, response.headers["x-payonce-output-limit"]) == (200, "10000")


async def test_bedrock_reasoning_config_is_lowered_with_the_limit(create_harness):
    harness = create_harness(policy=build_policy())
    reasoning_config = {"type": "enabled", "budget_tokens": 20_000}
    body = {
        "messages": [{"role": "user", "content": [{"text": "Hello"}]}],
        "inferenceConfig": {"maxTokens": 32_000},
        "additionalModelRequestFields": {"reasoning_config": reasoning_config},
    }
    await harness.post(body, "/model/agent/converse", headers=SESSION)
    sent_fields = get_sent_body(harness)["additionalModelRequestFields"]
    assert sent_fields == {"reasoning_config": reasoning_config | {"budget_tokens": 5000}}


async def test_an_inner_attempt_records_the_limit_that_the_middleware_lowered(create_harness):
    def create_app(provider):
        async def app(scope, receive, send):
            message = await receive()
            chunks = []

            async def replay_body():
                return message

            async def forward_message(response_message):
                chunks.append(response_message)

            async with payonce.attempt(json.loads(message["body"]), provider="openai") as call:
                await provider(scope, replay_body, forward_message)
                call.finish(200, b"".join(each.get("body", b"") for each in chunks))
            for each in chunks:
                await send(each)

        return app

    policy = build_policy(8, cache=[{"truncated": True}])
    harness = create_harness(create_app, policy=policy, cache_only_deterministic=False)
    harness.provider.script(finish="length", output_tokens=40_000)
    response = await harness.post(build_agent_body(n=4), headers=SESSION)
    assert response.headers["x-payonce-output-limit"] == "10000"
    assert (harness.attempt["output_limit"], harness.read_records("entry")) == (10_000, [])
