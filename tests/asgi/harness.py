"""An in-process harness: the middleware around an ASGI app, with a mock provider and clock."""

import asyncio

import httpx
import yaml

from payonce import PayOnceMiddleware, Settings
from payonce.testing import Clock, Provider
from tests.support import ADMIN, START_TIME, build_auth_headers, build_chat_body, read_records

CHAT = "/v1/chat/completions"
CACHE = "/api/config/cache/response"

# Input is free, so a request reserves exactly $0.001 for each token of its output limit.
METERED = {"prices": {"metered": {"input_cost_per_token": 0, "output_cost_per_token": "0.001"}}}


def build_one_dollar_request(text="Hello", **fields):
    """Reserves $1, and costs $0.005 with the mock provider's default response."""
    return build_chat_body(text, **{"model": "metered", "max_tokens": 1000, **fields})


def write_policy(directory, policy):
    path = directory / "policy.yaml"
    path.write_text(yaml.safe_dump(policy))
    return path


class AppHarness:
    """`host(provider)` builds the inner app; `around(provider, options)` builds the outer app."""

    def __init__(self, directory, host=None, *, around=None, policy=METERED, **settings):
        self.directory = directory / "payonce"
        self.clock = Clock(START_TIME)
        self.provider = Provider(clock=self.clock)
        authorize = settings.pop("authorize", None)
        defaults = {"cache_enabled": True, "auth": "trusted", "admin_token": "admin-token"}
        self.settings = Settings(
            dir=self.directory, policy_file=write_policy(directory, policy), **defaults | settings
        )
        options = {"authorize": authorize, "settings": self.settings, "clock": self.clock}
        if around:
            self.app = around(self.provider, options)
        else:
            self.app = PayOnceMiddleware(host(self.provider) if host else self.provider, **options)
        self.client = self.connect()

    def connect(self, **options):
        transport = httpx.ASGITransport(self.app, raise_app_exceptions=False, **options)
        return httpx.AsyncClient(transport=transport, base_url="http://site")

    async def post(self, body=None, path=CHAT, *, key="sk-alice", headers=None):
        body = build_chat_body() if body is None else body
        content = {"json" if isinstance(body, dict) else "content": body}
        headers = {**(build_auth_headers(key) if key else {}), **(headers or {})}
        return await self.client.post(path, headers=headers, **content)

    async def post_each(self, *bodies, **options):
        return [get_outcome(await self.post(body, **options)) for body in bodies]

    async def post_twice(self, body=None, path=CHAT, **options):
        return await self.post_each(body, body, path=path, **options)

    async def start_requests(self, *bodies, call_count=1, **options):
        """Start the requests, and return once `call_count` calls have reached the provider."""
        responses = asyncio.gather(*(self.post(body, **options) for body in bodies))
        await asyncio.to_thread(self.provider.wait_for, call_count)
        return responses

    async def request_admin(self, method, path, **options):
        return await self.client.request(method, path, headers=ADMIN, **options)

    async def get_budget(self, **params):
        return (await self.request_admin("GET", "/api/config/budget", params=params)).json()["data"]

    async def wait_for_settled_budget(self):
        """Wait until no amount is reserved. After a cancellation, a background thread settles."""
        async with asyncio.timeout(10):
            while (budget := await self.get_budget())["held"] != "0":
                await asyncio.sleep(0.01)
        return budget

    def read_records(self, kind=None, **options):
        return read_records(self.directory, kind, **options)

    def read_column(self, kind, name):
        return [record[name] for record in self.read_records(kind)]

    @property
    def attempt(self):
        (record,) = self.read_records("attempt")
        return record


def get_outcome(response):
    """`hit`, `miss`, `collapsed`, or the reason for a bypass."""
    cache_status = response.headers["cache-status"]
    if "fwd=miss" in cache_status or "fwd=partial" in cache_status:
        cache_status = cache_status.partition("; detail=")[0]
    last_parameter = cache_status.rpartition("; ")[2]
    return "hit" if last_parameter.startswith("ttl=") else last_parameter.rpartition("=")[2]


def get_fields(record, *names):
    return tuple(record[name] for name in names)


def get_token_counts(record):
    return get_fields(
        record, "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"
    )


def create_static_app(*chunks, status=200, headers=None):
    """Return a `host` factory whose app sends the same response to every request."""
    raw_headers = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": status, "headers": raw_headers})
        for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    return lambda provider: app


async def async_wait_until(predicate):
    async with asyncio.timeout(30):
        while not predicate():
            await asyncio.sleep(0.005)


async def call_app(app, body, send, *, path=CHAT, disconnect_event=None):
    """Call `app` with no buffering client. Setting `disconnect_event` sends `http.disconnect`."""
    pending_messages = [
        {"type": "http.request", "body": httpx.Request("POST", "/", json=body).content}
    ]

    async def receive():
        if pending_messages:
            return pending_messages.pop()
        await (disconnect_event or asyncio.Event()).wait()
        return {"type": "http.disconnect"}

    headers = [(b"authorization", b"Bearer sk-alice")]
    await app({"type": "http", "method": "POST", "path": path, "headers": headers}, receive, send)
