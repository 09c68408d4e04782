from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from litellm.proxy._types import UserAPIKeyAuth

from payonce.formats import API_FORMATS
from payonce.litellm.proxy import lease
from payonce.litellm.proxy.lease import get_lease_ttl
from tests import shared_server
from tests.asgi.harness import write_policy
from tests.litellm.proxy.test_proxy import REQUESTS, post
from tests.redis_server import wait_until
from tests.support import ADMIN, build_chat_body, read_records

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def proxy(start_proxy, tmp_path_factory):
    settings = {"cache_skip_streaming": False, "auth_lease": "20s", "litellm_tenant": "team"}
    directory = tmp_path_factory.mktemp("lease")
    settings["policy_file"] = write_policy(directory, {"cache": [{"samples": 5}]})
    with start_proxy(directory, cache_enabled=True, **settings) as proxy:
        yield proxy


def test_samples_rotate_under_a_lease(proxy, provider):
    shared_server.check_samples_are_distinct(proxy.client, provider)


def count_authentications(proxy, key):
    return (proxy.directory.parent / "authenticated").read_text().splitlines().count(key)


@pytest.mark.parametrize(
    ("kind", "stream"),
    [
        ("chat", False),
        ("chat", True),
        ("responses", False),
        ("messages", True),
        ("embeddings", False),
    ],
)
def test_leased_hit_skips_proxy_authentication(proxy, provider, key, kind, stream):
    path, body = REQUESTS[kind]
    responses = [
        post(proxy, key, {**body, "stream": True} if stream else body, path) for _ in range(5)
    ]
    assert len({response.content for response in responses}) == provider.count() == 1
    assert count_authentications(proxy, key) == 1
    ids = {response.headers["x-payonce-request-id"] for response in responses}
    mine = [d for d in read_records(proxy.directory, "delivery") if d["request_id"] in ids]
    assert [d["outcome"] for d in mine] == ["miss"] + ["hit"] * 4
    assert len({(d["entry_id"], d["tenant"]) for d in mine}) == 1


@pytest.mark.parametrize(
    ("suffix", "fields"),
    [("-limited", {}), ("", {"guardrails": ["signature"]}), ("", {"model": "guarded"})],
)
def test_no_lease_is_granted_under_a_rate_limit_or_guardrail(proxy, provider, key, suffix, fields):
    for _ in range(2):
        assert post(proxy, key + suffix, build_chat_body(**fields)).is_success
    assert (count_authentications(proxy, key + suffix), provider.count()) == (2, 1)


@pytest.mark.parametrize(
    "auth_fields",
    [
        {"metadata": {"guardrails": ["signature"]}},
        {"team_metadata": {"policies": ["strict"]}},
        {"metadata": {"model_rpm_limit": {"gpt-4o-mini": 5}}},
        {"tpm_limit": 100},
        {"rpm_limit": 0},
        {"team_member_rpm_limit": 5},
        {"end_user_tpm_limit": 5},
        {"max_parallel_requests": 1},
        {"expires": "2020-01-01T00:00:00"},
    ],
)
def test_restricted_key_gets_no_lease(auth_fields):
    def get_ttl(**auth_fields):
        return get_lease_ttl(UserAPIKeyAuth(**auth_fields), API_FORMATS["openai_chat"], {}, [])

    assert get_ttl(**auth_fields) <= 0 < get_ttl()


def test_revoked_key_is_rejected_after_its_lease_expires(proxy, provider, key):
    post(proxy, key, build_chat_body())
    (proxy.directory.parent / key).touch()
    assert post(proxy, key, build_chat_body()).is_success
    wait_until(lambda: post(proxy, key, build_chat_body()).status_code == 401, 90)
    assert post(proxy, key, build_chat_body()).status_code == 401


def test_key_change_through_the_proxy_revokes_the_lease(proxy, provider, key):
    post(proxy, key, build_chat_body())
    proxy.client.post(f"/test/key/revoke?key={key}").raise_for_status()
    assert post(proxy, key, build_chat_body()).status_code == 401


def test_lease_is_scoped_to_one_key_and_model(proxy, provider, key):
    mine, same_team_key, other_team_key = (
        f"sk-team-{name}" for name in (f"a-{key}", f"a-2{key}", f"b-{key}")
    )
    for caller in (mine, same_team_key, other_team_key):
        post(proxy, caller, build_chat_body(key))
    assert provider.count() == 2
    assert count_authentications(proxy, same_team_key) == 1
    post(proxy, mine, build_chat_body(key, model="claude"))
    assert count_authentications(proxy, mine) == 2


def test_purge_deletes_leased_copies(proxy, provider, key):
    post(proxy, key, build_chat_body())
    proxy.client.delete(f"/api/config/cache/response?tenant={key}", headers=ADMIN)
    assert post(proxy, key, build_chat_body()).headers["cache-status"] == "payonce; fwd=miss"
    assert provider.count() == 2


@pytest.mark.parametrize(
    ("jwt_expiry", "key_expiry", "expected_seconds"),
    [(1002, None, 2), ("1002", 1005, 2), (1005.5, 1003, 3), (None, 1003, 3), ("soon", None, -1000)],
)
def test_lease_ends_at_the_expiry_of_its_jwt_or_key(
    monkeypatch, jwt_expiry, key_expiry, expected_seconds
):
    monkeypatch.setattr(lease, "time", SimpleNamespace(time=lambda: 1000))
    expires = key_expiry and datetime.fromtimestamp(key_expiry, UTC)
    auth = UserAPIKeyAuth(jwt_claims={"sub": "alice", "exp": jwt_expiry}, expires=expires)
    assert get_lease_ttl(auth, API_FORMATS["openai_chat"], {}, []) == expected_seconds
