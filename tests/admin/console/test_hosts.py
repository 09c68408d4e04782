"""The console on LiteLLM's proxy, and on the sidecar with Redis and PostgreSQL."""

import json

import pytest
from click.testing import CliRunner

from payonce.cli import main
from payonce.utils.formatting import format_dollars, format_percent
from tests.asgi.harness import CHAT
from tests.browser import get_dialog, sign_in, start_chromium
from tests.postgres_server import PostgresServer
from tests.redis_server import RedisServer
from tests.support import ServerProcess, build_auth_headers, build_chat_body, create_litellm_server

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

KEY = "sk-0123456789abcdef0123456789abcdef"


def check_console(server):
    for _ in range(2):
        server.client.post(
            CHAT, json=build_chat_body(), headers=build_auth_headers(KEY)
        ).raise_for_status()
    with start_chromium() as browser:
        page = browser.new_page()
        sign_in(page, f"{server.url}/payonce/console", "admin-token")
        expect(page.locator("#totals")).to_contain_text("Hit rate50.0%")
        report = json.loads(CliRunner().invoke(main, ["report", "--json"], env=server.env).stdout)
        total = report["total"]
        expect(page.locator("#totals .figure")).to_have_text(
            [
                format_dollars(total["settled_cost_usd"]),
                format_dollars(report["saving"]["net_usd"]),
                format_percent(total["hit_rate"]),
                format_dollars(total["pending_exposure_usd"]),
            ]
        )
        expect(page.locator("#advice")).to_contain_text("Nothing to suggest")
        page.locator("#models").get_by_role("link", name="gpt-4o-mini").click()
        expect(page.locator("#requests tbody tr")).to_contain_text(["Miss", "Hit"])
        page.locator("#requests tbody a").last.click()
        get_dialog(page).get_by_role("link", name="An earlier request").click()
        expect(get_dialog(page)).to_contain_text(format_dollars(total["settled_cost_usd"]))
        expect(get_dialog(page)).to_contain_text("Attempt 1")
        page.keyboard.press("Escape")
        page.get_by_role("button", name="Purge").click()
        page.get_by_role("button", name="Purge 1 entry").click()
        expect(page.get_by_role("status")).to_have_text("Purged 1 entry.")
        assert KEY not in page.content() + page.url


def test_the_console_works_on_the_litellm_proxy(tmp_path, provider):
    params = {"model": "openai/gpt-4o-mini", "api_base": f"{provider.url}/v1", "api_key": "key"}
    config = {
        "model_list": [{"model_name": "gpt-4o-mini", "litellm_params": params}],
        "litellm_settings": {"callbacks": "payonce.litellm.callback"},
        "general_settings": {"master_key": KEY},
    }
    with create_litellm_server(tmp_path, config, {"PAYONCE_CACHE_ENABLED": 1}) as server:
        check_console(server)


def test_the_console_works_on_the_sidecar_with_shared_stores(tmp_path, provider):
    options = ["--upstream", provider.url, "--port", "{port}", "--workers", 2]
    with RedisServer(tmp_path / "redis") as redis, PostgresServer() as postgres:
        env = {"PAYONCE_REDIS_URL": redis.url, "PAYONCE_LEDGER": postgres.url}
        with ServerProcess(tmp_path, ["payonce", "serve", *options], env) as server:
            check_console(server)
