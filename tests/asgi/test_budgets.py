import asyncio
from collections import Counter
from datetime import datetime
from decimal import Decimal
from hashlib import sha256

import httpx
import pytest

from payonce.runtime.provider import close_all
from tests.asgi.harness import (
    METERED,
    async_wait_until,
    build_one_dollar_request,
    get_fields,
    get_outcome,
)
from tests.asgi.proxies import require_api_key
from tests.asgi.sample_requests import NON_STREAMING, build_request
from tests.support import build_chat_body


async def post_for_statuses(harness, *bodies, **options):
    return [(await harness.post(body, **options)).status_code for body in bodies]


async def test_burst_is_admitted_up_to_the_limit(create_harness):
    harness = create_harness(budget_total=3, budget_wait=0)
    harness.provider.script(hang=True)
    burst = await harness.start_requests(
        *(build_one_dollar_request(str(n)) for n in range(20)), call_count=3
    )
    await async_wait_until(lambda: len(harness.read_records("delivery")) == 17)
    harness.provider.release()
    responses = await burst

    assert Counter(response.status_code for response in responses) == {200: 3, 429: 17}
    assert harness.provider.count() == 3
    error = next(response.json()["error"] for response in responses if response.is_error)
    error_fields = get_fields(error, "code", "limit", "spent", "held", "estimate")
    assert error_fields == ("budget_busy", "3", "0", "3", "1")
    assert get_fields(await harness.get_budget(), "spent", "held", "pending") == ("0.015", "0", "0")


@pytest.mark.parametrize("family", NON_STREAMING)
async def test_refusal_uses_the_endpoints_error_format(create_harness, family):
    harness = create_harness(budget_total=0)
    response = await harness.post(*build_request(family))
    assert (response.status_code, response.headers["x-should-retry"]) == (402, "false")
    error = response.json() if family == "bedrock_converse" else response.json()["error"]
    assert error["status" if family == "gemini_generate" else "code"] == "budget_exceeded"
    assert ("type" in response.json()) == (family == "anthropic_messages")
    assert "total budget" in error["message"]
    assert harness.provider.count() == 0
    assert get_fields(harness.attempt, "settlement_state", "cost_usd") == ("refused", None)
    assert harness.read_column("delivery", "outcome") == ["refused"]


async def test_hit_is_served_from_an_exhausted_budget_after_restart(create_harness):
    await create_harness(budget_total=1).post(build_one_dollar_request())
    close_all()
    harness = create_harness(budget_total=1)
    assert await post_for_statuses(harness, build_one_dollar_request("new")) == [402]
    assert get_outcome(await harness.post(build_one_dollar_request())) == "hit"


async def test_unpriced_model_is_refused_only_under_a_budget(create_harness):
    unbudgeted = create_harness()
    assert await post_for_statuses(unbudgeted, build_chat_body(model="mystery")) == [200]
    assert get_fields(unbudgeted.attempt, "input_tokens", "cost_usd") == (10, None)
    response = await create_harness(budget_total=100).post(build_chat_body("new", model="mystery"))
    assert response.status_code == 402
    assert "'mystery' has no price" in response.json()["error"]["message"]


async def test_tenant_budget_overrides_the_default(create_harness):
    harness = create_harness(
        policy=METERED | {"tenants": {"big": {"budget": 2}, "none": {"budget": 0}}},
        budget_per_tenant=1,
        auth_header="x-tenant",
    )
    expected = {"a": [200, 402], "b": [200, 402], "big": [200, 200], "none": [402, 402]}
    for tenant, expected_statuses in expected.items():
        actual_statuses = await post_for_statuses(
            harness,
            build_one_dollar_request("1"),
            build_one_dollar_request("2"),
            headers={"x-tenant": tenant},
        )
        assert actual_statuses == expected_statuses, tenant
    assert get_fields(await harness.get_budget(tenant="big"), "limit", "spent") == ("2", "0.01")


@pytest.mark.parametrize("name", ["sk-alice", sha256(b"sk-alice").hexdigest()])
async def test_tenant_budget_matches_the_key_or_its_sha256(create_harness, name):
    harness = create_harness(policy=METERED | {"tenants": {name: {"budget": 0}}})
    assert await post_for_statuses(harness, build_one_dollar_request()) == [402]
    assert await post_for_statuses(harness, build_one_dollar_request(), key="sk-bob") == [200]


async def test_the_estimate_is_the_output_limit_times_the_choices(create_harness):
    harness = create_harness(budget_per_request="2.5")
    assert await post_for_statuses(
        harness, build_one_dollar_request(n=2), build_one_dollar_request(n=3)
    ) == [
        200,
        402,
    ]


async def test_output_limit_unknown_to_the_format_does_not_lower_the_estimate(harness):
    await harness.post(*build_request("bedrock_converse", inferenceConfig=None, maxTokens=1))
    assert harness.attempt["output_budget"] > 1000


async def test_a_long_prompt_is_reserved_at_the_long_context_price(create_harness):
    prices = {"input_cost_per_token": "1e-6", "input_cost_per_token_above_200k_tokens": "2e-6"}
    harness = create_harness(policy={"prices": {"long": prices | {"output_cost_per_token": 0}}})
    await harness.post(build_chat_body("word " * 300_000, model="long"))
    assert harness.attempt["input_budget"] >= 300_000
    price = Decimal(harness.attempt["estimated_cost_usd"]) / harness.attempt["input_budget"]
    assert price == Decimal("2e-6")


@pytest.mark.parametrize(
    ("state", "statuses"),
    [("released", [400, 401, 429, 500, 502, 503, 529]), ("pending", [408, 499, 504, 524])],
)
async def test_error_status_determines_the_settlement_state(create_harness, state, statuses):
    harness = create_harness(budget_total=100)
    for status in statuses:
        harness.provider.script(times=1, status=status)
        assert await post_for_statuses(harness, build_one_dollar_request()) == [status]
    assert harness.read_column("attempt", "settlement_state") == [state] * len(statuses)
    pending = "4" if state == "pending" else "0"
    assert get_fields(await harness.get_budget(), "spent", "held", "pending") == ("0", "0", pending)


@pytest.mark.parametrize(
    ("error", "state"),
    [
        (httpx.ConnectError(""), "released"),
        (httpx.ReadTimeout(""), "pending"),
        (KeyError(), "pending"),
    ],
)
async def test_host_exception_is_pending_unless_it_is_a_connect_error(create_harness, error, state):
    async def host(scope, receive, send):
        raise error

    harness = create_harness(lambda _: host, budget_total=1)
    assert await post_for_statuses(harness, build_one_dollar_request()) == [500]
    assert harness.attempt["settlement_state"] == state
    assert harness.read_column("delivery", "accepted") == [False]


async def test_cost_above_the_estimate_is_charged_in_full(create_harness):
    harness = create_harness(budget_total=1)
    harness.provider.script(output_tokens=3000)
    await harness.post(build_one_dollar_request())
    assert (await harness.get_budget())["spent"] == "3"
    metrics = (await harness.request_admin("GET", "/payonce/metrics")).text
    assert 'payonce_estimate_overruns_total{model="metered"} 1.0' in metrics


async def test_an_attempt_that_spans_midnight_settles_in_the_day_that_admitted_it(create_harness):
    harness = create_harness(budget_total=1)
    harness.clock.set(datetime(2031, 3, 14, 23, 59, 59))
    harness.provider.script(hang=True)
    response = await harness.start_requests(build_one_dollar_request())
    harness.clock.advance(2)
    harness.provider.release()
    await response
    assert get_fields(await harness.get_budget(), "period", "spent", "held") == (
        "2031-03-15",
        "0",
        "0",
    )
    harness.clock.advance(-2)
    assert get_fields(await harness.get_budget(), "period", "spent") == ("2031-03-14", "0.005")


@pytest.mark.parametrize(("period", "next_day_status"), [("day", 200), ("month", 402)])
async def test_pending_exposure_counts_until_its_period_ends(
    create_harness, period, next_day_status
):
    harness = create_harness(budget_total=1, budget_period=period)
    harness.provider.script(status=504, times=1)
    assert await post_for_statuses(
        harness, build_one_dollar_request(), build_one_dollar_request()
    ) == [
        504,
        402,
    ]
    harness.clock.advance(86400)
    assert await post_for_statuses(harness, build_one_dollar_request()) == [next_day_status]
    harness.clock.set(datetime(2031, 4, 1))
    assert await post_for_statuses(harness, build_one_dollar_request()) == [200]


async def test_attempt_waits_for_an_open_reservation(create_harness):
    harness = create_harness(budget_total="1.5", budget_wait="10m")
    harness.provider.script(times=1, hang=True)
    responses = await harness.start_requests(
        build_one_dollar_request("1"), build_one_dollar_request("2")
    )
    await asyncio.sleep(0.1)
    assert harness.provider.count() == 1
    harness.provider.release()
    assert [response.status_code for response in await responses] == [200, 200]


async def test_budget_wait_timeout_returns_429(create_harness):
    harness = create_harness(budget_total="1.5", budget_wait="50ms")
    harness.provider.script(hang=True)
    first = await harness.start_requests(build_one_dollar_request("1"))
    busy = await harness.post(build_one_dollar_request("2"))
    assert (busy.status_code, busy.headers["retry-after"]) == (429, "2")
    harness.provider.release()
    await first


async def test_exhausted_budget_is_refused_without_waiting(create_harness):
    harness = create_harness(budget_total=1, budget_wait="10m")
    assert await post_for_statuses(
        harness, build_one_dollar_request("1"), build_one_dollar_request("2")
    ) == [
        200,
        402,
    ]


@pytest.mark.parametrize(
    ("key", "is_disclosed"), [("sk-real", True), ("sk-made-up", False), ("", False)]
)
async def test_total_is_disclosed_only_to_authenticated_callers(create_harness, key, is_disclosed):
    harness = create_harness(
        lambda provider: require_api_key(provider, {}), auth="subrequest", budget_total="0.75"
    )
    response = await harness.post(build_one_dollar_request(), key=key)
    assert (response.status_code, "0.75" in response.text) == (402, is_disclosed)
