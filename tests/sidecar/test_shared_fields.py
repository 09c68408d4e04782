"""Fields that several callers of `payonce serve` have in common do not merge those callers."""

import pytest
from starlette.responses import Response

from payonce.testing import Provider
from tests.asgi.harness import CHAT
from tests.sidecar.model_server import APP_ONLY, ModelServer, send_chat
from tests.support import build_auth_headers

pytestmark = [pytest.mark.slow, APP_ONLY]


@pytest.mark.parametrize(
    "templates",
    [
        {"authorization": "Bearer unused", "ocp-apim-subscription-key": "secret-{}"},
        {"authorization": "Bearer secret-{}", "x-api-key": "dummy"},
        {"x-auth-token": "secret-{}", "x-auth-method": "oauth2"},
        {"x-auth-request-email": "user-{}@example.com", "x-auth-request-groups": "staff"},
        {"cookie": "PHPSESSID=secret-{}; sidebar_state=expanded; has_session=false"},
        {"cookie": "next-auth.session-token.0=secret-{}; next-auth.callback-url=%2Fchat"},
    ],
)
def test_a_shared_field_is_not_a_shared_budget(open_gateway, templates):
    provider = Provider()
    provider.script(output_tokens=1000)
    client = open_gateway(provider, budget_per_tenant="0.015")

    def send_as_user(index, text):
        headers = {name: template.format(index) for name, template in templates.items()}
        messages = [{"role": "user", "content": text}]
        return send_chat(client, None, headers, model="gpt-4o", max_tokens=1000, messages=messages)

    assert [send_as_user(index, "First") for index in range(2)] == ["miss", "miss"]
    assert [send_as_user(index, "Second") for index in range(2)] == [402, 402]


def test_a_placeholder_key_does_not_authorize_hits_for_another_address(open_gateway, monkeypatch):
    server = ModelServer()

    async def check_address(scope, receive, send):
        is_rejected = scope.get("path") == CHAT and scope["client"][0] != "192.0.2.1"
        await (Response(status_code=403) if is_rejected else server)(scope, receive, send)

    monkeypatch.setenv("FORWARDED_ALLOW_IPS", "127.0.0.1")
    client = open_gateway(check_address)
    results = [
        send_chat(
            client, headers={"x-forwarded-for": f"192.0.2.{index}", **build_auth_headers("EMPTY")}
        )
        for index in (1, 1, 2, 1)
    ]
    assert results == ["miss", "hit", 403, "hit"]


@pytest.mark.parametrize("trusted_proxies", ["", "127.0.0.1"])
@pytest.mark.parametrize(("name", "prefix"), [("x-real-ip", ""), ("forwarded", "for=")])
def test_clients_of_a_proxy_without_x_forwarded_for_share_no_entry(
    open_gateway, monkeypatch, trusted_proxies, name, prefix
):
    monkeypatch.setenv("FORWARDED_ALLOW_IPS", trusted_proxies)
    client = open_gateway(ModelServer())
    results = [send_chat(client, headers={name: f"{prefix}192.0.2.{index}"}) for index in (1, 2)]
    assert results == ["unknown_caller"] * 2
