"""A model rule applies to that model under any requested name or alias."""

import uuid

import pytest

from tests.asgi.harness import METERED, build_one_dollar_request, write_policy
from tests.redis_server import wait_until

RULE = {"per": "tenant", "model": "meter*", "limit": 2}
PRICES = METERED["prices"] | {"other": METERED["prices"]["metered"]}


@pytest.fixture
def start_app(create_harness, redis_url):
    def start_app(**policy):
        policy |= {"prices": PRICES, "budgets": [RULE]}
        return create_harness(policy=policy, redis_url=redis_url, redis_prefix=uuid.uuid4().hex)

    return start_app


async def post_for_statuses(harness, *models):
    return [
        (await harness.post(build_one_dollar_request(uuid.uuid4().hex, model=model))).status_code
        for model in models
    ]


async def test_an_alias_spends_from_the_budget_of_its_model(start_app):
    harness = start_app(aliases={"Fast[1]": "quick", "quick": "metered", "slow": "other", "a": "a"})
    harness.provider.script(output_tokens=1000)
    models = ("fast[1]", "slow", "metered", "quick", "slow")
    assert await post_for_statuses(harness, *models) == [200, 200, 200, 402, 200]


@pytest.mark.parametrize(
    ("model", "expected_status"),
    [
        ("claude-haiku-4-5-20251001", 402),
        ("vertex_ai/claude-haiku-4-5@20251001", 402),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", 402),
        ("gpt-4o-2024-08-06", 402),
        ("gpt-4o-mini-2024-07-18", 200),
    ],
)
async def test_a_rule_covers_the_dated_snapshots_of_its_model(
    create_harness, model, expected_status
):
    rules = [RULE | {"model": name, "limit": 0} for name in ("claude-haiku-4-5", "gpt-4o")]
    harness = create_harness(policy={"budgets": rules})
    assert await post_for_statuses(harness, model) == [expected_status]


async def test_spend_counts_for_the_response_model(start_app):
    harness = start_app()
    harness.provider.script(times=2, output_tokens=1000, answers_as="metered")
    assert await post_for_statuses(harness, "other", "unknown", "metered", "other") == [
        200,
        200,
        402,
        200,
    ]


async def test_new_alias_includes_its_earlier_spend(start_app, tmp_path, caplog):
    harness = start_app()
    harness.provider.script(output_tokens=1000)
    assert await post_for_statuses(harness, "other", "other", "other") == [200] * 3
    write_policy(tmp_path, METERED | {"budgets": [RULE], "aliases": {"other": "metered"}})
    wait_until(lambda: "changed policy file" in caplog.text)
    listing = await harness.request_admin("GET", "/api/config/budgets")
    assert [budget["spent"] for budget in listing.json()["data"]["budgets"]] == ["3"]
    assert await post_for_statuses(harness, "metered") == [402]


async def test_rule_named_null_is_rejected(start_app):
    response = await start_app().request_admin(
        "PUT", "/api/config/budget", json=RULE | {"name": "null"}
    )
    assert (response.status_code, "leave it out" in response.text) == (400, True)
