"""Which tenant `payonce serve` charges: a credential or an address, never a header's claim."""

import logging
from hashlib import sha256

import pytest
from starlette.responses import Response

from payonce import ConfigError, Settings
from payonce.sidecar.gateway import create_gateway
from payonce.testing import Provider
from tests.asgi.harness import CHAT, get_outcome
from tests.sidecar.model_server import APP_ONLY, MODELS, ModelServer, send_chat
from tests.support import ADMIN, build_auth_headers, build_chat_body

pytestmark = pytest.mark.slow

# Enough for one call of 1,000 tokens.
LIMIT = "0.015"


@pytest.fixture
def upstream():
    provider = Provider()
    provider.script(output_tokens=1000)
    return provider


def send_paid_chat(client, key, text="Hello", **headers):
    body = build_chat_body(text, model="gpt-4o", max_tokens=1000)
    response = client.post(
        CHAT, json=body, headers=(build_auth_headers(key) if key else {}) | headers
    )
    return get_outcome(response) if response.is_success else response.status_code


def build_forwarded_header(address):
    return {"x-forwarded-for": address}


@pytest.mark.parametrize("trusted_proxies", ["", "127.0.0.1", "*"])
def test_a_forwarded_address_never_equals_a_keys_tenant(open_gateway, monkeypatch, trusted_proxies):
    monkeypatch.setenv("FORWARDED_ALLOW_IPS", trusted_proxies)
    client = open_gateway(ModelServer(CHAT), auth="trusted")
    assert [send_chat(client, "sk-alice") for _ in range(2)] == ["miss", "hit"]
    headers = build_forwarded_header(sha256(b"sk-alice").hexdigest())
    assert send_chat(client, headers=headers) == 401
    assert send_chat(open_gateway(ModelServer(CHAT)), headers=headers) == 401


@pytest.mark.parametrize("options", [{}, {"is_keyless": True}, {"auth": "trusted"}])
@APP_ONLY
def test_an_untrusted_x_forwarded_for_gets_the_peers_budget_and_no_hits(
    open_gateway, upstream, caplog, options
):
    client = open_gateway(upstream, budget_per_tenant=LIMIT, **options)
    results = [
        send_paid_chat(client, None, **build_forwarded_header(f"192.0.2.{n}")) for n in range(3)
    ]
    assert results == ["unknown_caller", 402, 402]
    assert send_paid_chat(client, None) == 402
    assert "proxy_untrusted" in caplog.text and "FORWARDED_ALLOW_IPS" in caplog.text


def test_an_untrusted_x_forwarded_for_does_not_affect_a_caller_with_a_key(open_gateway, caplog):
    client = open_gateway(ModelServer(CHAT))
    headers = build_forwarded_header("192.0.2.1")
    assert [send_chat(client, "sk-alice", headers) for _ in range(2)] == ["miss", "hit"]
    assert "proxy_untrusted" not in caplog.text


@pytest.mark.parametrize("value", ["unknown", "", "203.0.113.1,"])
@APP_ONLY
def test_an_x_forwarded_for_with_no_address_gets_no_hits(
    open_gateway, upstream, monkeypatch, value
):
    monkeypatch.setenv("FORWARDED_ALLOW_IPS", "127.0.0.1")
    client = open_gateway(upstream, is_keyless=True)
    headers = build_forwarded_header(value)
    assert [send_chat(client, headers=headers) for _ in range(2)] == ["unknown_caller"] * 2


def test_each_address_from_a_trusted_proxy_is_a_tenant(open_gateway, upstream, monkeypatch):
    monkeypatch.setenv("FORWARDED_ALLOW_IPS", "10.0.0.1, 127.0.0.0/8")
    client = open_gateway(upstream, budget_per_tenant=LIMIT)
    addresses = ("192.0.2.1", "192.0.2.2", "192.0.2.2, 192.0.2.1", "::ffff:192.0.2.2")
    results = [
        send_paid_chat(client, None, **build_forwarded_header(address)) for address in addresses
    ]
    assert results == ["miss", "miss", "hit", "hit"]


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("authorization", "Bearer sk-user-{}"),
        ("x-auth-token", "token-{}"),
        ("cookie", "theme=dark; has_session=true; session=user-{}"),
    ],
)
def test_six_credentials_from_one_address_have_six_budgets(open_gateway, upstream, name, template):
    client = open_gateway(upstream, budget_per_tenant=LIMIT)
    all_headers = [{name: template.format(index)} for index in range(6)]
    assert [send_paid_chat(client, None, **headers) for headers in all_headers] == ["miss"] * 6
    assert [send_paid_chat(client, None, "More", **headers) for headers in all_headers] == [402] * 6


@pytest.mark.parametrize(
    ("first_headers", "second_headers"),
    [
        ({"cookie": "session=alice"}, {"cookie": "session=alice; theme=dark"}),
        ({"cookie": "session=alice"}, {"cookie": "session=alice; other_token=12345"}),
        ({"x-auth-token": "alice"}, {"x-auth-token": "alice", "x-other-key": "12345"}),
        ({"x-auth-token": "alice"}, {"x-auth-token": "alice", **build_auth_headers("dummy")}),
        (
            build_auth_headers("sk-alice"),
            {"x-auth-token": "12345", **build_auth_headers("sk-alice")},
        ),
        ({"cookie": "theme=light"}, {"cookie": "theme=dark"}),
    ],
)
@APP_ONLY
def test_an_extra_header_or_cookie_opens_no_new_budget(
    open_gateway, upstream, first_headers, second_headers
):
    client = open_gateway(upstream, budget_per_tenant=LIMIT)
    assert send_paid_chat(client, None, **first_headers) == "miss"
    assert send_paid_chat(client, None, "More", **second_headers) == 402


def test_keys_that_share_a_token_header_have_separate_budgets(open_gateway, upstream):
    client = open_gateway(upstream, budget_per_tenant=LIMIT)
    headers = {"x-gateway-token": "shared", "cookie": "session=shared"}
    assert [send_paid_chat(client, key, **headers) for key in ("sk-a", "sk-b")] == ["miss", "miss"]


def test_under_auth_none_all_keys_of_an_address_are_one_tenant(open_gateway, upstream, clock):
    client = open_gateway(upstream, is_keyless=True, budget_per_tenant=LIMIT)
    assert send_paid_chat(client, "sk-first") == "miss"
    clock.advance(1800)
    assert [send_paid_chat(client, "sk-second"), send_paid_chat(client, None)] == ["hit", "hit"]
    assert send_paid_chat(client, "sk-third", "More") == 402


def test_auth_none_conflicts_with_the_auth_setting(upstream):
    with pytest.raises(ConfigError, match="--auth none conflicts with PAYONCE_AUTH=trusted"):
        create_gateway(upstream, Settings(auth="trusted"), "app", is_keyless=True)


@pytest.mark.parametrize(
    ("guarded_paths", "options", "expects_warning"),
    [
        ((CHAT,), {"budget_per_tenant": 1}, True),
        ((CHAT,), {"budget_per_tenant": 1, "budget_total": 10}, False),
        ((CHAT,), {}, False),
        ((CHAT, MODELS), {"budget_per_tenant": 1}, False),
        ((), {"budget_per_tenant": 1, "is_keyless": True}, False),
    ],
)
@APP_ONLY
def test_start_up_warns_if_unchecked_keys_are_the_only_budget_limit(
    open_gateway, caplog, guarded_paths, options, expects_warning
):
    open_gateway(ModelServer(*guarded_paths), **options)
    warnings = [record.getMessage() for record in caplog.records if record.levelno > logging.INFO]
    assert ["only per-key budgets" in warning for warning in warnings] == [True] * expects_warning


def test_keys_that_the_server_checks_never_share_a_budget(open_relay, upstream):
    keys = [f"sk-{n}" for n in range(8)]

    async def require_key(scope, receive, send):
        key = dict(scope.get("headers", ())).get(b"authorization", b"").decode()
        if scope["type"] == "http" and key.removeprefix("Bearer ") not in keys:
            await Response(status_code=401)(scope, receive, send)
        else:
            await upstream(scope, receive, send)

    client = open_relay(require_key, budget_per_tenant=LIMIT)
    assert [send_paid_chat(client, key) for key in keys] == ["miss"] * 8


@pytest.mark.parametrize("display_name", ["…1111", "...1111"])
def test_a_tenant_is_purged_by_the_name_that_the_console_shows(open_relay, upstream, display_name):
    client = open_relay(upstream)
    keys = ("sk-alice-0123456789-1111", "sk-bob-0123456789-2222")
    assert [send_paid_chat(client, key) for key in keys] == ["miss", "miss"]
    client.delete("/api/config/cache/response", params={"tenant": display_name}, headers=ADMIN)
    assert [send_paid_chat(client, key) for key in keys] == ["miss", "hit"]
