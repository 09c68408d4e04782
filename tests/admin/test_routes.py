import pytest

from tests.asgi.harness import CACHE, build_one_dollar_request, get_fields, get_outcome
from tests.asgi.sample_requests import build_request
from tests.support import build_auth_headers, build_chat_body

CONFIG = f"{CACHE}/config"
READS = [("GET", CACHE), ("GET", "/api/config/budget"), ("GET", "/payonce/metrics")]
READS += [("GET", "/api/config/budgets")]
WRITES = [("PUT", CONFIG), ("DELETE", CACHE)]
WRITES += [("PUT", "/api/config/budget"), ("DELETE", "/api/config/budget")]


async def test_with_no_token_set_no_route_is_served(create_harness):
    harness = create_harness(admin_token=None)
    assert {(await harness.request_admin(*route)).status_code for route in READS + WRITES} == {404}


@pytest.mark.parametrize("route", READS + WRITES)
async def test_each_route_needs_its_role(create_harness, route):
    harness = create_harness(admin_token=None, admin_read_token="reader")
    invalid_headers = [
        {},
        build_auth_headers(""),
        build_auth_headers("reade"),
        {"authorization": "Basic reader"},
    ]
    for headers in invalid_headers:
        assert (await harness.client.request(*route, headers=headers)).status_code == 401
    reader = await harness.client.request(*route, headers=build_auth_headers("reader"))
    assert reader.status_code == (200 if route in READS else 403)


@pytest.mark.parametrize(("method", "path"), READS + WRITES)
async def test_each_route_rejects_an_unknown_parameter(harness, method, path):
    response = await harness.request_admin(method, f"{path}?tennant=x", json={"enabled": False})
    assert (response.status_code, "'tennant'" in response.text) == (400, True)
    assert await harness.post_twice() == ["miss", "hit"]


async def test_a_config_change_rejects_a_tenant_parameter(harness):
    response = await harness.request_admin("PUT", f"{CONFIG}?tenant=x", json={"enabled": False})
    assert response.status_code == 400
    assert await harness.post_twice() == ["miss", "hit"]


async def test_the_status_reports_counts_and_hit_ratio(harness):
    expected = {"enabled": True, "ttlSeconds": 3600, "maxSize": 10_000, "size": 0, "joins": 0}
    expected |= {"skipStreaming": True, "onlyDeterministic": True}
    expected |= {"hits": 0, "misses": 0, "hitRatio": None}
    assert (await harness.request_admin("GET", CACHE)).json() == {"success": True, "data": expected}
    await harness.post_each(*[build_chat_body()] * 4, build_chat_body(temperature=1))
    data = (await harness.request_admin("GET", CACHE)).json()["data"]
    assert get_fields(data, "size", "hits", "misses", "hitRatio") == (1, 3, 1, 0.75)


async def test_a_config_change_updates_only_the_given_fields(create_harness):
    harness = create_harness(cache_enabled=False)
    await harness.request_admin("PUT", CONFIG, json={"enabled": True, "onlyDeterministic": False})
    response = await harness.request_admin("PUT", CONFIG, json={"skipStreaming": False})
    assert get_fields(response.json()["data"], "enabled", "ttlSeconds") == (True, 3600)
    assert await harness.post_twice(build_chat_body(temperature=1, stream=True)) == ["miss", "hit"]


async def test_a_lowered_ttl_applies_to_stored_entries(harness):
    await harness.post()
    harness.clock.advance(10)
    await harness.request_admin("PUT", CONFIG, json={"ttlSeconds": 10})
    assert get_outcome(await harness.post()) == "miss"


async def test_the_cache_cannot_be_enabled_without_authorization(create_harness):
    harness = create_harness(cache_enabled=False, auth=None)
    response = await harness.request_admin("PUT", CONFIG, json={"enabled": True})
    assert (response.status_code, "PAYONCE_AUTH" in response.text) == (400, True)


async def test_bad_input_is_a_400_that_changes_nothing(harness):
    await harness.post()
    bodies = ['{"ttlSeconds": 0}', '{"ttlSeconds": 604801}', '{"ttlSeconds": "60"}', "{}", "", "[]"]
    bodies += ['{"enabled": false, "maxSize": 5}', '{"enabled": null}', '{"enabled": 0}', "{"]
    queries = ["serviceType=images", "model=", "modle=x", "model=a&model=b"]
    responses = [await harness.request_admin("PUT", CONFIG, content=body) for body in bodies]
    responses += [await harness.request_admin("DELETE", f"{CACHE}?{query}") for query in queries]
    responses.append(await harness.request_admin("DELETE", CACHE, json={"model": "x"}))
    results = {(a.status_code, *get_fields(a.json(), "success", "errorCode")) for a in responses}
    assert results == {(400, False, "INVALID_REQUEST")}
    assert get_outcome(await harness.post()) == "hit"


@pytest.mark.parametrize(
    ("query", "purged"),
    [
        ("", {0, 1, 2, 3}),
        ("model=llama3", {0, 2, 3}),
        ("model=llama3:8b", {1}),
        ("model=llama%25", set()),
        ("serviceType=embedding", {2}),
        ("tenant=sk-bob", {3}),
        ("serviceType=chat&model=llama3&tenant=sk-alice", {0}),
    ],
)
async def test_a_purge_deletes_only_matching_entries(harness, query, purged):
    async def post_all():
        return [
            await harness.post(build_chat_body(model="llama3")),
            await harness.post(build_chat_body(model="llama3:8b")),
            await harness.post(*build_request("openai_embeddings", model="llama3")),
            await harness.post(build_chat_body(model="llama3"), key="sk-bob"),
        ]

    await post_all()
    assert (await harness.request_admin("DELETE", f"{CACHE}?{query}")).json()["data"][
        "deleted"
    ] == len(purged)
    assert {
        n for n, response in enumerate(await post_all()) if get_outcome(response) == "miss"
    } == purged


async def test_a_purge_works_while_the_cache_is_off(harness):
    await harness.post()
    await harness.request_admin("PUT", CONFIG, json={"enabled": False})
    assert get_outcome(await harness.post()) == "disabled"
    assert (await harness.request_admin("DELETE", CACHE)).json()["data"] == {"deleted": 1}


async def test_a_tenant_budget_reports_spent_reserved_and_pending_separately(create_harness):
    harness = create_harness(budget_per_tenant=10)
    for behaviour in ({}, {"status": 504}, {"hang": True}):
        harness.provider.script(times=1, **behaviour)
    await harness.post_each(build_one_dollar_request("1"), build_one_dollar_request("2", n=2))
    running = await harness.start_requests(build_one_dollar_request("3"), call_count=3)
    names = ("limit", "spent", "held", "pending")
    assert get_fields(await harness.get_budget(tenant="sk-alice"), *names) == (
        "10",
        "0.005",
        "1",
        "2",
    )
    assert get_fields(await harness.get_budget(tenant="sk-bob"), *names) == ("10", "0", "0", "0")
    harness.provider.release()
    await running
