"""Listing and changing budgets while the service runs."""

import json
from hashlib import sha256

import pytest
from click.testing import CliRunner

from payonce import Identity
from payonce.cli import main
from payonce.runtime.provider import close_all
from tests.asgi.harness import (
    METERED,
    async_wait_until,
    build_one_dollar_request,
    get_fields,
    write_policy,
)
from tests.backends.support import open_ready_store
from tests.redis_server import RedisServer

BUDGET = "/api/config/budget"
TEAMS = {"per": "team", "limit": 10, "period": "month"}


def authorize_team(connection):
    """The key `sk-search` belongs to the team with the id `id-search` and the alias `search`."""
    key = connection.headers["authorization"].removeprefix("Bearer ")
    team = key.removeprefix("sk-")
    hashed = sha256(key.encode()).hexdigest()
    return Identity("acme", team=f"id-{team}", key=hashed, aliases={"team": team})


@pytest.fixture
def create_team_app(create_harness):
    def create_team_app(*rules, **settings):
        policy = METERED | {"budgets": list(rules)}
        return create_harness(
            policy=policy, authorize=authorize_team, auth=None, cache_enabled=False, **settings
        )

    return create_team_app


async def post_for_status(harness, key="sk-search"):
    return (await harness.post(build_one_dollar_request(), key=key)).status_code


async def put_rule(harness, **rule):
    response = await harness.request_admin("PUT", BUDGET, json=rule)
    assert response.status_code == 200, response.text
    return response.json()["data"]


async def list_budgets(harness, query=""):
    return (await harness.request_admin("GET", f"{BUDGET}s?{query}")).json()["data"]


async def read_stored_names(harness):
    await list_budgets(harness)
    with open_ready_store(harness.settings) as store:
        return (await store.names.get_all()).values()


async def test_routes_for_one_name_do_not_read_all_names(create_team_app, monkeypatch):
    harness = create_team_app()
    assert await post_for_status(harness) == 200
    runtime = await harness.app.runtime_provider.get_runtime()
    monkeypatch.setattr(runtime.budgets.rules, "sync_aliases", lambda: None)
    monkeypatch.setattr(runtime.store.names, "get_all", None)
    rule = TEAMS | {"name": "search"}
    assert (await put_rule(harness, **rule))["unknownName"] is False
    response = await harness.request_admin("DELETE", BUDGET, json=rule | {"name": "id-search"})
    assert response.json()["data"] == {"deleted": 1}
    response = await harness.request_admin("GET", f"{BUDGET}?tenant=acme")
    assert response.json()["data"]["spent"] == "0.005"
    response = await harness.request_admin("DELETE", "/api/config/cache/response?tenant=acme")
    assert response.json()["data"] == {"deleted": 0}


@pytest.mark.parametrize("name", ["a\ud800", "a\0b"])
async def test_a_rule_name_with_an_invalid_character_is_no_server_error(create_team_app, name):
    harness = create_team_app()
    assert await post_for_status(harness) == 200
    body = json.dumps(TEAMS | {"name": name})
    response = await harness.request_admin("PUT", BUDGET, content=body)
    assert response.status_code in (200, 400)


async def test_a_rule_persists_until_it_is_deleted(create_team_app):
    harness = create_team_app(TEAMS)
    rule = TEAMS | {"name": "search", "limit": 1}
    assert await post_for_status(harness) == 200
    assert (await put_rule(harness, **rule))["unknownName"] is False
    assert (await post_for_status(harness), await post_for_status(harness, "sk-ads")) == (402, 200)
    close_all()
    harness = create_team_app(TEAMS)
    assert await post_for_status(harness) == 402
    for deleted in (1, 0):
        assert (await harness.request_admin("DELETE", BUDGET, json=rule)).json()["data"][
            "deleted"
        ] == deleted
    assert await post_for_status(harness) == 200


async def test_the_latest_rule_wins_whether_it_names_the_id_or_the_alias(create_team_app):
    harness = create_team_app(TEAMS | {"name": "id-search", "limit": 2})
    await post_for_status(harness)
    for name, limit, expected in (
        ("id-search", 0, 402),
        ("search", 50, 200),
        ("id-search", 0, 402),
    ):
        await put_rule(harness, **TEAMS | {"name": name, "limit": limit})
        assert await post_for_status(harness) == expected
    await harness.request_admin("DELETE", f"{BUDGET}?per=team&name=search")
    assert [rule["source"] for rule in (await list_budgets(harness))["rules"]] == ["policy"]


async def test_a_raw_key_is_never_exposed(create_team_app, caplog):
    harness = create_team_app()
    await post_for_status(harness, "open-sesame")
    await put_rule(harness, per="key", name="open-sesame", limit=0)
    await put_rule(harness, per="key", name="never-yet-used", limit=0)
    await put_rule(harness, per="tenant", name="sk-of-a-tenant", limit=0)
    assert [await post_for_status(harness, key) for key in ("open-sesame", "never-yet-used")] == [
        402,
        402,
    ]
    listing = await list_budgets(harness)
    output = (
        caplog.text + json.dumps(listing) + (harness.directory / "budget-rules.json").read_text()
    )
    assert not any(key in output for key in ("open-sesame", "never-yet-used", "sk-of-a-tenant"))
    for row in listing["budgets"]:
        await put_rule(harness, per=row["per"], name=row["name"], limit=5)
    assert [rule["limit"] for rule in (await list_budgets(harness))["rules"]] == ["5"] * 3
    assert await post_for_status(harness, "open-sesame") == 200


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"per": "teem", "limit": 0}', "'teem' is not one of"),
        ('{"per": "team", "limit": 0, "period": "year"}', "'year' is not one of"),
        ('{"per": "team", "limit": 0, "nmae": "ads"}', "unknown key 'nmae'"),
        ('{"per": "team", "limit": 0, "name": " "}', "name is blank"),
        ('{"per": "team", "limit": 0, "name": true}', "name"),
        ('{"per": "team", "limit": 0, "name": "\\ud800"}', "name"),
        ('{"per": "team", "limit": 0, "name": "...nope"}', "matches 0"),
        ('{"per": "team", "limit": -1}', "limit"),
        ('{"per": "team", "limit": NaN}', "limit"),
        ('{"per": "team", "limit": 1e999999}', "limit"),
        ('{"per": "team", "limit": false}', "limit"),
        ('{"per": "team", "limit": 9, "limit": 0}', "twice"),
        ('{"per": "team"}', "limit"),
        ('[{"per": "team", "limit": 0}]', "one rule"),
        ("[" * 4000, "JSON"),
        ("", "JSON"),
    ],
    ids=lambda value: value[:40],
)
async def test_an_invalid_rule_is_rejected_with_its_cause(create_team_app, body, cause):
    harness = create_team_app()
    response = await harness.request_admin("PUT", BUDGET, content=body)
    assert (response.status_code, cause in response.json()["message"]) == (400, True)
    assert (await list_budgets(harness))["rules"] == []


async def test_keys_with_the_same_suffix_do_not_share_a_rule(create_harness):
    harness = create_harness(cache_enabled=False)
    await post_for_status(harness, "sk-first-key-of-two-1234")
    (display_name,) = [
        name.display_name for name in await read_stored_names(harness) if name.level == "tenant"
    ]
    await put_rule(harness, per="tenant", name=display_name, limit=0)
    assert await post_for_status(harness, "sk-first-key-of-two-1234") == 402
    assert await post_for_status(harness, "sk-other-key-of-two-1234") == 200
    response = await harness.request_admin(
        "PUT", BUDGET, json={"per": "tenant", "name": display_name, "limit": 9}
    )
    assert (response.status_code, "matches 2" in response.text) == (400, True)


async def test_a_rule_is_normalized(create_team_app):
    rule = await put_rule(
        create_team_app(), Per=" End-User ", name=42, LIMIT="$1,000.10", period="Week"
    )
    assert get_fields(rule, "per", "name", "limit", "period") == (
        "end_user",
        "42",
        "1000.1",
        "week",
    )


async def test_the_listing_is_sorted_by_usage_with_unknown_names_marked(
    create_team_app, monkeypatch
):
    harness = create_team_app(TEAMS, TEAMS | {"name": "ads", "limit": 2}, TEAMS | {"name": "serch"})
    harness.provider.script(output_tokens=1000)
    for key in ("sk-search", "sk-search", "sk-ads"):
        await post_for_status(harness, key)
    listing = await list_budgets(harness)
    assert [
        get_fields(row, "name", "spent", "used", "unknownName") for row in listing["budgets"]
    ] == [
        ("ads", "1", 0.5, False),
        ("search", "2", 0.2, False),
        ("serch", "0", 0, True),
    ]
    assert (await list_budgets(harness, "top=1"))["budgets"] == listing["budgets"][:1]
    assert (await list_budgets(harness, "per=user"))["count"] == 0

    monkeypatch.setenv("PAYONCE_DIR", str(harness.directory))
    monkeypatch.setenv("PAYONCE_POLICY_FILE", str(harness.settings.policy_file))
    monkeypatch.setattr("payonce.ledger.writer.format_timestamp", lambda _: "2031-03-14")
    assert json.loads(CliRunner().invoke(main, ["budgets", "--json"]).stdout) == listing
    lines = CliRunner().invoke(main, ["budgets"]).stdout.splitlines()
    assert lines[1].split()[:6] == ["team", "ads", "month", "50%", "$2.00", "$1.00"]
    assert ["no request has had" in line for line in lines[1:]] == [False, False, True]


async def test_only_a_valid_policy_file_edit_applies(create_team_app, tmp_path, caplog):
    harness = create_team_app()
    assert await post_for_status(harness) == 200
    write_policy(tmp_path, METERED | {"budgets": [TEAMS | {"limit": 0}]})
    await async_wait_until(lambda: "has read the changed policy file" in caplog.text)
    while await post_for_status(harness) == 200:
        pass
    write_policy(tmp_path, METERED | {"budgets": [TEAMS | {"per": "teem"}]})
    await async_wait_until(lambda: "'teem' is not one of" in caplog.text)
    assert await post_for_status(harness) == 402


@pytest.mark.slow
async def test_a_redis_outage_gives_503_with_retry_after(create_team_app, tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        harness = create_team_app(TEAMS, redis_url=server.url)
        assert await post_for_status(harness) == 200
    response = await harness.post(build_one_dollar_request())
    assert (response.status_code, response.json()["error"]["code"]) == (503, "budget_unavailable")
    assert int(response.headers["retry-after"]) > 0
    assert (await harness.request_admin("PUT", BUDGET, json=TEAMS)).status_code == 503
