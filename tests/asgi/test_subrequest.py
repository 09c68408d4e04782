import pytest

from payonce.asgi import authorization_cache as lease
from payonce.testing import Clock
from tests.asgi.harness import get_outcome
from tests.asgi.proxies import require_api_key
from tests.support import build_auth_headers, build_chat_body

KEY = "sk-real-1"


@pytest.fixture
def rejection_statuses():
    return {}


@pytest.fixture
def create_guarded_app(create_harness, rejection_statuses):
    def create_guarded_app(headers=None, **settings):
        return create_harness(
            lambda app: require_api_key(app, rejection_statuses, headers),
            auth="subrequest",
            **settings,
        )

    return create_guarded_app


@pytest.mark.parametrize("status", [401, 429])
async def test_every_hit_sends_an_auth_subrequest(create_guarded_app, rejection_statuses, status):
    harness = create_guarded_app()
    assert await harness.post_twice(key=KEY) == ["miss", "hit"]
    assert get_outcome(await harness.post(key="sk-real-2")) == "miss"
    rejection_statuses[KEY] = status
    response = await harness.post(key=KEY)
    assert (response.status_code, get_outcome(response), response.content) == (
        status,
        "not_vouched",
        b"",
    )


async def test_follower_is_authorized_like_a_hit(create_guarded_app, rejection_statuses):
    harness = create_guarded_app()
    harness.provider.script(hang=True)
    responses = await harness.start_requests(build_chat_body(), build_chat_body(), key=KEY)
    rejection_statuses[KEY] = 401
    harness.provider.release()
    assert sorted(response.status_code for response in await responses) == [200, 401]


async def test_route_that_accepts_an_invalid_credential_authorizes_no_hit(create_harness, caplog):
    assert await create_harness(auth="subrequest").post_twice() == ["miss", "not_vouched"]
    assert "/v1/models did not reject an invalid credential" in caplog.text


async def test_route_that_checks_only_the_key_format_authorizes_no_hit(create_harness):
    class PrefixOnlyKeyCheck(dict):
        def get(self, key, default):
            return None if key.startswith("sk-") else 401

    harness = create_harness(
        lambda app: require_api_key(app, PrefixOnlyKeyCheck()), auth="subrequest"
    )
    assert await harness.post_twice() == ["miss", "not_vouched"]


async def test_missing_auth_route_authorizes_no_hit(create_harness):
    assert await create_harness(auth="subrequest", auth_route="/me").post_twice() == [
        "miss",
        "not_vouched",
    ]


async def test_unrecognized_credential_bypasses_the_cache(create_harness):
    harness = create_harness(auth="subrequest")
    assert await harness.post_twice(key=None, headers={"cookie": "s=1"}) == ["unknown_caller"] * 2


async def test_cached_authorization_skips_subrequests_until_it_expires(
    create_guarded_app, rejection_statuses, monkeypatch
):
    harness = create_guarded_app(auth_lease=60)
    await harness.post_twice(key=KEY)
    rejection_statuses[KEY] = 401
    assert get_outcome(await harness.post(key=KEY)) == "hit"
    advanced_clock = Clock(lease.time.perf_counter() + 60)
    monkeypatch.setattr(lease, "time", type("Time", (), {"perf_counter": advanced_clock}))
    assert (await harness.post(key=KEY)).status_code == 401


async def test_cached_authorization_applies_to_one_model(create_guarded_app, rejection_statuses):
    harness = create_guarded_app(auth_lease=60)
    await harness.post_each(
        build_chat_body(model="gpt-4o"), build_chat_body(), build_chat_body(), key=KEY
    )
    rejection_statuses[KEY] = 401
    assert (await harness.post(build_chat_body(model="gpt-4o"), key=KEY)).status_code == 401


async def test_authorization_is_not_cached_under_a_rate_limit(
    create_guarded_app, rejection_statuses
):
    harness = create_guarded_app({"X-RateLimit-Remaining": "3"}, auth_lease=60)
    assert await harness.post_twice(key=KEY) == ["miss", "hit"]
    rejection_statuses[KEY] = 429
    assert (await harness.post(key=KEY)).status_code == 429


async def test_host_rejection_clears_the_cached_authorization(
    create_guarded_app, rejection_statuses
):
    harness = create_guarded_app(auth_lease=60)
    await harness.post_twice(key=KEY)
    rejection_statuses[KEY] = 401
    await harness.post(build_chat_body("new"), key=KEY)
    assert (await harness.post(key=KEY)).status_code == 401


@pytest.mark.parametrize(("caller_key", "status"), [("sk-real-admin", 401), ("invalid-key", 200)])
async def test_accepted_key_change_clears_the_cached_authorization(
    create_guarded_app, rejection_statuses, caller_key, status
):
    harness = create_guarded_app(auth_lease=60)
    await harness.post_twice(key=KEY)
    rejection_statuses[KEY] = 401
    await harness.client.post("/key/delete", headers=build_auth_headers(caller_key))
    assert (await harness.post(key=KEY)).status_code == status
