import asyncio

import pytest
from starlette.authentication import AuthCredentials, AuthenticationBackend, BaseUser
from starlette.exceptions import HTTPException
from starlette.middleware.authentication import AuthenticationMiddleware

from payonce import ConfigError, PayOnceMiddleware
from tests.asgi.harness import CHAT, build_one_dollar_request, get_fields, get_outcome
from tests.support import build_chat_body

TEAMS = {"Bearer sk-alice": "acme", "Bearer sk-ann": "acme", "Bearer sk-bob": "globex"}


def get_team(connection):
    return TEAMS.get(connection.headers.get("authorization"))


async def async_get_team(connection):
    return get_team(connection)


async def post_with_keys(harness, *keys):
    return [get_outcome(await harness.post(key=key)) for key in keys]


class UserWithoutIdentity(BaseUser):
    is_authenticated = True


class UserWithIdentity(UserWithoutIdentity):
    identity = None


def wrap_with_authentication(user_class):
    class TeamAuthBackend(AuthenticationBackend):
        async def authenticate(self, connection):
            if team := get_team(connection):
                user = user_class()
                user.__dict__["identity"] = team
                return AuthCredentials(), user
            return None

    return lambda host, options: AuthenticationMiddleware(
        PayOnceMiddleware(host, **options), TeamAuthBackend()
    )


@pytest.mark.parametrize(
    "auth_settings",
    [
        {"auth": None, "authorize": get_team},
        {"auth": None, "authorize": async_get_team},
        {"auth": "trusted", "authorize": lambda connection: async_get_team(connection)},
        {"auth": "tests.asgi.test_auth:get_team"},
        {"auth": "user", "around": wrap_with_authentication(UserWithIdentity)},
    ],
)
async def test_authorize_result_selects_the_tenant(create_harness, auth_settings):
    outcomes = await post_with_keys(
        create_harness(**auth_settings), "sk-alice", "sk-ann", "sk-bob", "x", "x", None
    )
    assert outcomes == ["miss", "hit", "miss"] + ["unknown_caller"] * 3


@pytest.mark.parametrize("around", [None, wrap_with_authentication(UserWithoutIdentity)])
async def test_user_without_an_identity_bypasses_the_cache(create_harness, around, caplog):
    harness = create_harness(auth="user", around=around)
    assert await harness.post_twice() == ["unknown_caller"] * 2
    assert "auth_user_missing" in caplog.text


@pytest.mark.parametrize("status", [401, 403, 429])
async def test_rejected_caller_does_not_get_the_cached_response(create_harness, status):
    async def authorize(connection):
        if harness.provider.count():
            raise HTTPException(status, "Not now", {"Retry-After": "7"})
        return "acme"

    harness = create_harness(authorize=authorize)
    await harness.post()
    response = await harness.post()

    assert (response.status_code, response.headers["retry-after"]) == (status, "7")
    assert (get_outcome(response), response.json()["error"]["message"]) == (
        "not_authorized",
        "Not now",
    )
    assert get_fields(harness.read_records("delivery")[1], "outcome", "status") == (
        "refused",
        status,
    )
    assert harness.provider.count() == len(harness.read_records("attempt")) == 1


@pytest.mark.parametrize("tenant", [True, object(), {"id": 1}])
async def test_invalid_tenant_id_is_an_error(create_harness, tenant):
    harness = create_harness(authorize=lambda connection: tenant)
    assert (await harness.post()).status_code == 500
    assert harness.provider.count() == 0


async def test_trusted_auth_prefers_the_header_then_credentials_then_address(create_harness):
    harness = create_harness(auth_header="X-Tenant")
    for key, tenant, expected in [("a", "t", "miss"), ("b", "t", "hit"), ("a", "u", "miss")]:
        assert get_outcome(await harness.post(key=key, headers={"x-tenant": tenant})) == expected
    assert await post_with_keys(harness, "a", "b", "a") == ["miss", "miss", "hit"]
    addresses = (
        harness.connect(client=(host, 1)) for host in ("192.0.2.1", "192.0.2.2", "192.0.2.1")
    )
    outcomes = [
        get_outcome(await client.post(CHAT, json=build_chat_body())) for client in addresses
    ]
    assert outcomes == ["miss", "miss", "hit"]


@pytest.mark.parametrize("name", ["x-api-key", "api-key", "x-goog-api-key"])
async def test_credential_identifies_the_same_tenant_in_any_header(harness, name):
    await harness.post(key="sk-alice")
    assert get_outcome(await harness.post(key=None, headers={name: "sk-alice"})) == "hit"
    assert get_outcome(await harness.post(key=None, headers={name: "sk-bob"})) == "miss"


async def test_extra_credential_does_not_create_a_new_budget(create_harness):
    harness = create_harness(budget_per_tenant=1)
    await harness.post(build_one_dollar_request())
    responses = await asyncio.gather(
        harness.post(build_one_dollar_request(), headers={"x-api-key": "made-up"}),
        harness.post(build_one_dollar_request(), f"{CHAT}?key=made-up"),
    )
    assert [response.status_code for response in responses] == [402, 402]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"auth": None}, "authorize=.*package.module:function, user, subrequest, trusted"),
        ({"auth": "tests.support:missing"}, "PAYONCE_AUTH: cannot load tests.support:missing"),
        ({"auth": "tests.support:ADMIN"}, "not a function"),
        ({"auth_lease": 5}, "PAYONCE_AUTH_LEASE"),
    ],
)
def test_invalid_auth_setting_raises_config_error(create_harness, settings, message):
    with pytest.raises(ConfigError, match=message):
        create_harness(**settings)
