import json

import httpx
import pytest

from payonce import Identity, PayOnceMiddleware, Settings
from payonce.admin.console import process
from payonce.testing import Clock, Provider, serve
from tests.asgi.harness import CHAT, METERED, get_outcome
from tests.browser import start_chromium
from tests.support import ADMIN, START_TIME, build_chat_body

NO_KEEP_ALIVE = httpx.Limits(max_keepalive_connections=0)


class ConsoleHarness:
    """The middleware on a real port. A call costs $1, and each team has $10 a month."""

    def __init__(self, directory, sections=None, **settings):
        directory.mkdir(exist_ok=True)
        self.policy = directory / "policy.yaml"
        budgets = [{"per": "team", "limit": 10, "period": "month"}]
        self.policy.write_text(json.dumps(METERED | {"budgets": budgets} | (sections or {})))
        defaults = {"cache_enabled": True, "policy_file": self.policy, "dir": directory}
        tokens = {"admin_token": "admin-token", "admin_read_token": "read-token"}
        self.settings = Settings(**defaults | tokens | settings)
        self.provider, self.clock = Provider(), Clock(START_TIME)
        self.app = PayOnceMiddleware(
            self.provider, authorize=self.identify_caller, settings=self.settings, clock=self.clock
        )

    def __enter__(self):
        self._serving = serve(self.app)
        self.url = self._serving.__enter__()
        self.console = f"{self.url}/payonce/console"
        self.client = httpx.Client(base_url=self.url, timeout=60, limits=NO_KEEP_ALIVE)
        return self

    def __exit__(self, *error):
        self.client.close()
        self._serving.__exit__(*error)

    async def identify_caller(self, connection):
        team = connection.headers.get("authorization", "nobody")
        key = connection.headers.get("x-api-key")
        return Identity(
            team, team=team, user=f"{team}-bot", key=key, tags=connection.headers.getlist("x-tag")
        )

    def post_chat(self, team, text="Hello", *, times_out=False, script=None, headers=(), **fields):
        fields = {"model": "metered", "max_tokens": 1000} | fields
        script = script or {"output_tokens": fields["max_tokens"]}
        self.provider.reset()
        self.provider.script(**{"status": 504} if times_out else script)
        headers = {"authorization": team} | dict(headers)
        response = self.client.post(CHAT, json=build_chat_body(text, **fields), headers=headers)
        return get_outcome(response) if response.is_success else response.status_code

    def request_admin(self, path, method="GET", headers=ADMIN, **options):
        return self.client.request(method, path, headers=headers, **options)


@pytest.fixture
def create_proxy(tmp_path):
    return lambda **settings: ConsoleHarness(tmp_path / "payonce", **settings)


@pytest.fixture
def proxy(create_proxy):
    with create_proxy() as proxy:
        yield proxy


@pytest.fixture(scope="module")
def browser():
    with start_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, monkeypatch):
    """Fails the test if a script fails, breaks the page's policy, or leaks the token."""
    # At a low priority, a query process is slow while other tests use the machine.
    monkeypatch.setattr(process, "_initialize_child", lambda *arguments: None)
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, errors, urls = context.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") and "-token" not in url for url in urls)
    assert context.storage_state() == {"cookies": [], "origins": []}
    context.close()
