"""Budgets by session, tag and hour, and `on_limit: alert`, on both stores."""

import asyncio
import json
import time
import uuid
from contextlib import suppress
from datetime import datetime

import pytest
from click.testing import CliRunner

from payonce import Identity, Refused, attempt, request
from payonce.cli import main
from payonce.config.budget_rule import BudgetRule
from payonce.runtime.provider import close_all
from tests.asgi.harness import (
    METERED,
    async_wait_until,
    build_one_dollar_request,
    create_static_app,
    get_fields,
)
from tests.budget.test_alerts import receiver  # noqa: F401

BUDGET = "/api/config/budget"
HOUR, DAY = 3600, 86400
USAGE_BY_FAMILY = {
    "anthropic_messages": {"input_tokens": 1, "output_tokens": 1000},
    "openai_chat": {"prompt_tokens": 1, "completion_tokens": 1000},
}


def authorize_with_tags(connection):
    headers = connection.headers
    return Identity(headers["authorization"], tags=headers.get("x-tags", "").split())


@pytest.fixture
def create_app(create_harness, redis_url):
    """Each request reserves and costs $1."""

    def create_app(*rules, **settings):
        settings = {"redis_url": redis_url, "redis_prefix": uuid.uuid4().hex} | settings
        policy = METERED | {"budgets": list(rules)}
        harness = create_harness(
            policy=policy, authorize=authorize_with_tags, auth=None, cache_enabled=False, **settings
        )
        harness.provider.script(output_tokens=1000)
        return harness

    return create_app


async def post_for_status(harness, session="", tags="", key="sk-alice", **fields):
    headers = {"x-payonce-session": session, "x-tags": tags}
    response = await harness.post(build_one_dollar_request(**fields), key=key, headers=headers)
    return response.status_code


async def put_rule(harness, **rule):
    return (await harness.request_admin("PUT", BUDGET, json=rule)).json()


async def list_budgets(harness, per):
    response = await harness.request_admin("GET", "/api/config/budgets", params={"per": per})
    return response.json()["data"]["budgets"]


def run_command(harness, *arguments):
    settings = harness.settings
    env = {"PAYONCE_DIR": str(settings.dir), "PAYONCE_POLICY_FILE": str(settings.policy_file)}
    if settings.redis_url:
        env["PAYONCE_REDIS_URL"] = settings.redis_url.get_secret_value()
        env["PAYONCE_REDIS_PREFIX"] = settings.redis_prefix
    result = CliRunner().invoke(main, arguments, env=env)
    assert result.exit_code == 0, result.output
    return result.stdout


async def test_a_session_budget_spans_months_and_belongs_to_one_tenant(create_app):
    harness = create_app({"per": "session", "limit": 2})
    assert await post_for_status(harness, "a") == 200
    harness.clock.advance(25 * DAY)
    assert [await post_for_status(harness, name) for name in "aab"] == [200, 402, 200]
    assert await post_for_status(harness, "a", key="sk-bob") == 200
    assert [await post_for_status(harness) for _ in range(3)] == [200] * 3
    refused = harness.read_records("attempt")[2]
    assert refused["refused_by"] == {
        "per": "session",
        "scope": refused["session"],
        "period": None,
        "model": None,
        "limit_usd": "2",
        "spent_usd": "2",
        "held_usd": "0",
        "pending_usd": "0",
    }


async def test_each_tag_has_one_budget_across_tenants(create_app):
    harness = create_app({"per": "tag", "limit": 2}, {"per": "tag", "name": "ci", "limit": 1})
    assert await post_for_status(harness, tags="nightly ci") == 200
    statuses = [
        await post_for_status(harness, tags=tags, key="sk-bob")
        for tags in ("nightly ci", "nightly", "nightly", "")
    ]
    assert statuses == [402, 200, 402, 200]


@pytest.mark.parametrize("level", ["tenant", "key", "tag"])
async def test_an_hourly_budget_resets_on_the_hour(create_app, level):
    harness = create_app({"per": level, "limit": 1, "period": "hour", "model": "meter*"})
    statuses = []
    for seconds in (0, HOUR - 1, 1, 0, DAY):
        harness.clock.advance(seconds)
        statuses.append(await post_for_status(harness, tags="nightly"))
    assert statuses == [200, 402, 200, 402, 200]
    (row,) = await list_budgets(harness, level)
    assert get_fields(row, "period", "current", "spent") == ("hour", "2031-03-15T13", "1")


async def test_a_local_rule_without_a_period_never_resets(create_app):
    harness = create_app()
    runtime = await harness.app.runtime_provider.get_runtime()
    runtime.budgets.rules.add_local_rule(BudgetRule(per="tag", name="run-1", limit=1))
    assert await post_for_status(harness, tags="run-1") == 200
    harness.clock.set(datetime(2031, 4, 1))
    assert [await post_for_status(harness, tags=tag) for tag in ("run-1", "run-2")] == [402, 200]


async def test_an_end_user_budget_limits_messages_by_metadata_user_id(create_app):
    harness = create_app({"per": "end_user", "limit": 1})
    bodies = [build_one_dollar_request(metadata={"user_id": name}) for name in ("a", "a", "b")]
    responses = [await harness.post(body, "/v1/messages") for body in bodies]
    assert [response.status_code for response in responses] == [200, 402, 200]
    error = responses[1].json()["error"]
    assert get_fields(error, "type", "code") == ("billing_error", "budget_exceeded")
    assert error["message"].endswith("The model is metered.")


async def test_the_admin_api_sets_lists_and_deletes_a_session_rule(create_app):
    harness = create_app()
    await post_for_status(harness, "runaway")
    rule = {"per": "session", "name": "runaway", "limit": 1, "on_limit": "Clamp"}
    stored = (await put_rule(harness, **rule))["data"]
    assert get_fields(stored, "period", "on_limit", "unknownName") == (None, "clamp", False)
    assert [await post_for_status(harness, name) for name in ("runaway", "other")] == [402, 200]
    (row,) = await list_budgets(harness, "session")
    assert get_fields(row, "name", "period", "current", "spent") == ("runaway", None, None, "1")
    deleted = await harness.request_admin("DELETE", BUDGET, json=rule)
    assert deleted.json()["data"] == {"deleted": 1}
    assert await post_for_status(harness, "runaway") == 200


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"period": "day"}, "has no period"), ({"on_limit": "clmap"}, "reject, clamp, alert")],
)
async def test_an_invalid_session_rule_is_rejected(harness, fields, message):
    assert message in json.dumps(await put_rule(harness, per="session", limit=1, **fields))


async def test_only_sessions_and_tags_under_a_rule_are_tracked_past_the_limit(
    create_app, monkeypatch
):
    monkeypatch.setattr("payonce.budget.cardinality.MAX_NAMES_PER_LEVEL", 2)
    rules = [{"per": level, "name": "e", "limit": 9} for level in ("session", "tag")]
    harness = create_app(*rules)
    for name in "abcde":
        await post_for_status(harness, name, name)
    for level in ("session", "tag"):
        await put_rule(harness, per=level, limit=9)
        assert sorted(row["name"] for row in await list_budgets(harness, level)) == list("abe")


async def test_an_alert_rule_reports_each_threshold_and_never_refuses(create_app, receiver):  # noqa: F811
    receiver.may_respond.set()
    rule = {"per": "tag", "name": "nightly", "limit": 2, "period": "hour", "on_limit": "alert"}
    harness = create_app(rule, alert_url=receiver.url)
    assert [await post_for_status(harness, tags="nightly") for _ in range(3)] == [200] * 3
    assert await post_for_status(harness, tags="nightly", model="unpriced") == 200
    await async_wait_until(lambda: len(receiver.alerts) == 2)
    assert sorted(get_fields(alert, "event", "name", "period") for alert in receiver.alerts) == [
        (event, "nightly", "2031-03-14T12") for event in ("budget_nearly_spent", "budget_spent")
    ]


async def test_an_alert_rule_is_logged_and_lifts_no_limit(create_app, caplog):
    harness = create_app(
        {"per": "session", "limit": 2}, {"per": "session", "limit": 1, "on_limit": "alert"}
    )
    assert [await post_for_status(harness, "a") for _ in range(3)] == [200, 200, 402]
    await async_wait_until(lambda: "session a has reached 100%" in caplog.text)


async def test_an_alert_rule_does_not_replace_the_admin_apis_enforced_rule(create_app):
    harness = create_app()
    await put_rule(harness, per="session", limit=1)
    alert_rule = {"per": "session", "limit": 5, "on_limit": "alert"}
    response = await harness.request_admin("PUT", BUDGET, json=alert_rule)
    assert response.status_code == 400
    assert "delete that rule first" in response.json()["message"]
    assert [await post_for_status(harness, "a") for _ in range(2)] == [200, 402]
    await harness.request_admin("DELETE", BUDGET, json={"per": "session"})
    await put_rule(harness, **alert_rule)
    await put_rule(harness, **alert_rule | {"limit": 6})
    assert await post_for_status(harness, "a") == 200


async def test_rebuild_restores_session_tag_and_hourly_totals(create_app):
    harness = create_app(
        {"per": "session", "limit": 5, "on_limit": "clamp"},
        {"per": "tag", "limit": 5, "period": "hour"},
    )
    now = time.time()
    # The commands read the system clock, which may pass the hour while they run.
    for seconds in (-39 * DAY, 0, HOUR):
        harness.clock.set(now + seconds)
        assert await post_for_status(harness, "long", "nightly") == 200
    await asyncio.to_thread(close_all)
    await asyncio.to_thread(run_command, harness, "reconcile", "--rebuild")
    rows = (await asyncio.to_thread(run_command, harness, "budgets")).splitlines()[1:]
    assert [row.split() for row in rows] == [
        ["session", "long", "none", "60%", "$5.00", "$3.00", "$0.00", "$0.00", "clamps"],
        ["tag", "nightly", "hour", "20%", "$5.00", "$1.00", "$0.00", "$0.00"],
    ]


async def test_a_refused_fallback_names_its_model_and_keeps_the_litellm_call_id(create_harness):
    send_first_error = create_static_app(status=503, headers={"x-litellm-call-id": "call-1"})(None)

    async def app(scope, receive, send):
        with suppress(Refused):
            async with attempt(build_one_dollar_request(), provider="openai", fallback=True):
                pass
        await send_first_error(scope, receive, send)

    policy = METERED | {"budgets": [{"per": "key", "limit": "0.05"}]}
    response = await create_harness(lambda _: app, policy=policy, host_attempts=True).post()
    assert (response.status_code, response.headers["x-litellm-call-id"]) == (402, "call-1")
    assert response.json()["error"]["message"].endswith("metered, as a fallback from gpt-4o-mini.")


async def call_own_loop(harness, body, **options):
    """Return whether the attempt was admitted. It costs $1."""
    options = {"tenant": "acme", "family": "anthropic_messages"} | options
    with suppress(Refused):
        async with (
            request(body, settings=harness.settings, **options),
            attempt(body, provider="anthropic") as call,
        ):
            call.finish(200, {"usage": USAGE_BY_FAMILY[options["family"]]})
            return True
    return False


@pytest.mark.parametrize("family", ["anthropic_messages", "openai_chat"])
async def test_an_end_user_budget_limits_a_request_without_the_middleware(create_app, family):
    harness = create_app({"per": "end_user", "limit": 1})
    results = []
    for tenant, name in (("acme", "a"), ("acme", "a"), ("acme", "b"), ("other", "a")):
        fields = {"user": name} if family == "openai_chat" else {"metadata": {"user_id": name}}
        body = build_one_dollar_request(**fields)
        results.append(await call_own_loop(harness, body, tenant=tenant, family=family))
    assert results == [True, False, True, True]


@pytest.mark.parametrize("session", [uuid.UUID(int=1), 0])
async def test_a_session_name_may_be_a_uuid_or_an_integer(create_app, session):
    harness, body = create_app({"per": "session", "limit": 1}), build_one_dollar_request()
    results = [await call_own_loop(harness, body, session=name) for name in (session, str(session))]
    assert results == [True, False]


async def test_a_further_payer_adds_its_tags_to_those_of_the_caller(create_harness):
    async def app(scope, receive, send):
        body = build_one_dollar_request()
        async with (
            request(body, tenant=Identity("jobs", tags=["nightly"])),
            attempt(body, provider="openai"),
        ):
            await create_static_app()(None)(scope, receive, send)

    policy = METERED | {"budgets": [{"per": "tag", "name": "nightly", "limit": "0.5"}]}
    harness = create_harness(lambda _: app, policy=policy, authorize=authorize_with_tags, auth=None)
    assert await post_for_status(harness, tags="web") == 402
    assert len(harness.attempt["tags"]) == 2


@pytest.mark.parametrize(("originator", "statuses"), [("codex_exec", (503, 400)), ("", (429, 402))])
async def test_codex_gets_a_status_that_it_retries_only_if_the_budget_is_busy(
    create_harness, originator, statuses
):
    harness = create_harness(budget_per_tenant="1", budget_wait=0, cache_enabled=False)
    body, headers = build_one_dollar_request(), {"originator": originator}
    harness.provider.script(hang=True, output_tokens=1000)
    pending = await harness.start_requests(body)
    busy = await harness.post(body, headers=headers)
    harness.provider.release()
    await pending
    spent = await harness.post(body, headers=headers)
    assert (busy.status_code, spent.status_code) == statuses
    codes = [each.json()["error"]["code"] for each in (busy, spent)]
    assert codes == ["budget_busy", "budget_exceeded"]
