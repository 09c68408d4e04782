import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
from fastapi import FastAPI, Request
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Mount

from payonce import PayOnceMiddleware
from payonce.testing import serve
from tests.asgi.harness import CACHE, CHAT, call_app, create_static_app, get_fields, get_outcome
from tests.asgi.proxies import require_api_key
from tests.support import build_chat_body


def wrap_app(host, options):
    return PayOnceMiddleware(host, **options)


def create_starlette_app(host, options):
    return Starlette(routes=[Mount("", host)], middleware=[Middleware(wrap_app, options)])


def create_fastapi_app(host, options):
    app = FastAPI()

    @app.middleware("http")
    async def pass_through(request: Request, call_next):
        return await call_next(request)

    app.mount("", host)
    app.add_middleware(GZipMiddleware, minimum_size=0)
    app.add_middleware(PayOnceMiddleware, **options)
    return app


def create_mounted_app(host, options):
    return Starlette(routes=[Mount("/llm", create_fastapi_app(host, options))])


def wrap_app_twice(host, options):
    return wrap_app(wrap_app(host, options), options)


@pytest.mark.parametrize(
    ("build", "prefix", "root_path"),
    [
        (wrap_app, "", ""),
        (create_starlette_app, "", ""),
        (create_fastapi_app, "", ""),
        (wrap_app_twice, "", ""),
        (create_mounted_app, "/llm", ""),
        (create_fastapi_app, "/gateway", "/gateway"),
    ],
)
async def test_the_middleware_works_in_any_asgi_app(create_harness, build, prefix, root_path):
    harness = create_harness(
        auth="subrequest",
        around=lambda provider, options: build(require_api_key(provider, {}), options),
    )
    harness.client = harness.connect(root_path=root_path)
    assert await harness.post_twice(path=prefix + CHAT, key="sk-real") == ["miss", "hit"]
    assert get_fields(harness.attempt, "attempt_scope", "output_tokens") == ("host_call", 5)
    assert (await harness.request_admin("DELETE", prefix + CACHE)).json()["data"] == {"deleted": 1}


async def test_a_hit_keeps_the_cors_headers_of_its_own_origin(create_harness):
    harness = create_harness(lambda app: CORSMiddleware(app, allow_origins=["https://a.test"]))
    for origin, allowed in [("https://a.test", "https://a.test"), ("https://b.test", None)]:
        await harness.post(headers={"origin": origin})
        hit = await harness.post(headers={"origin": origin})
        assert (get_outcome(hit), hit.headers.get("access-control-allow-origin")) == (
            "hit",
            allowed,
        )


@pytest.mark.parametrize(
    ("kind", "method", "path"),
    [
        ("websocket", None, "/notifications"),
        ("http", "GET", CHAT),
        ("http", "POST", "/v1/files"),
        ("http", "POST", "/v1/moderations"),
        ("http", "POST", "/v1/messages/count_tokens"),
        ("http", "POST", "/v1/threads/1/messages"),
        ("http", "POST", "/survey/responses"),
    ],
)
async def test_an_unmetered_request_reaches_the_app_unchanged(create_harness, kind, method, path):
    async def host(*arguments):
        received.extend(arguments)

    received, harness = (
        [],
        create_harness(lambda _: host, budget_total=0, routes="/survey/responses=none"),
    )
    asgi_arguments = [
        {"type": kind, "method": method, "path": path, "headers": []},
        object(),
        object(),
    ]
    await harness.app(*asgi_arguments)
    # `send` is wrapped, to replace the 500 that precedes an uncaught refusal.
    assert list(map(id, received[:2])) == list(map(id, asgi_arguments[:2]))
    assert harness.read_records() == []


async def test_a_setting_maps_the_hosts_own_path_to_an_api_format(create_harness):
    def host(provider):
        return lambda scope, receive, send: provider(scope | {"path": CHAT}, receive, send)

    harness = create_harness(host, routes="/ask=openai_chat")
    harness.client = harness.connect(root_path="/gateway")
    assert await harness.post_twice(path="/gateway/ask") == ["miss", "hit"]


async def test_a_model_in_the_path_is_the_one_that_is_priced(harness):
    await harness.post(
        build_chat_body(model="gpt-4o-mini"), "/openai/deployments/metered/chat/completions"
    )
    assert get_fields(harness.attempt, "model_alias", "cost_usd") == ("metered", "0.005")


def test_the_hosts_lifespan_runs_as_before(create_harness):
    @asynccontextmanager
    async def lifespan(app):
        events.append("started")
        yield {"greeting": "hello"}
        events.append("stopped")

    def build(provider, options):
        app = FastAPI(lifespan=lifespan)

        @app.post(CHAT)
        def get_greeting(request: Request):
            return request.state.greeting

        app.add_middleware(PayOnceMiddleware, **options)
        return app

    events = []
    with serve(create_harness(around=build).app) as url:
        assert httpx.post(url + CHAT, json=build_chat_body()).json() == "hello"
    assert events == ["started", "stopped"]


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import payonce.pipeline.request", ["starlette", "litellm"]),
        ("from payonce import attempt, request", ["starlette", "litellm"]),
        (
            "from payonce import PayOnceMiddleware as M; M(None).runtime_provider.start()",
            ["litellm"],
        ),
    ],
)
@pytest.mark.slow
def test_unused_frameworks_are_not_imported(tmp_path, statement, absent):
    script = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert set(absent).isdisjoint(loaded.split())


@pytest.mark.parametrize("suffix", ["?", "#x", "/.", "/%2e", "/x/..", "?/embeddings"])
async def test_a_path_that_a_reverse_proxy_would_normalize_is_budgeted(create_harness, suffix):
    harness, sent = create_harness(budget_total=0), []

    async def send(message):
        sent.append(message)

    await call_app(harness.app, build_chat_body(), send, path=CHAT + suffix)
    assert sent[0]["status"] == 402
    assert harness.attempt["endpoint_family"] == "openai_chat"


@pytest.mark.parametrize("route", ["/surveys/*/responses", "/surveys/{id}/responses/"])
async def test_a_route_with_a_parameter_can_be_exempted(create_harness, route):
    harness = create_harness(create_static_app(b"ok"), budget_total=0, routes=f"{route}=none")
    assert (await harness.post({}, "/surveys/7/responses")).text == "ok"
    assert (await harness.post({}, "/v1/responses")).status_code == 402


async def test_outer_middleware_sees_the_scope_keys_that_the_router_sets(create_harness):
    received = []

    def wrap_provider(provider, options):
        inner = create_starlette_app(provider, options)

        async def record_endpoint(scope, receive, send):
            await inner(scope, receive, send)
            received.append(scope.get("endpoint"))

        return record_endpoint

    harness = create_harness(around=wrap_provider)
    await harness.post()
    assert received == [harness.provider]
