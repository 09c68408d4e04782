"""A cached response is served only to a request for which the host would return it."""

import asyncio
import sys
from itertools import count

import httpx
import pytest
from starlette.responses import Response

from payonce import PayOnceMiddleware, Settings
from payonce.runtime.provider import close_all
from payonce.testing import Provider
from tests.asgi.harness import CHAT, METERED, create_static_app, get_outcome
from tests.asgi.proxies import create_handler_app, create_provider_client, send_attempt
from tests.asgi.sample_requests import build_request
from tests.support import build_auth_headers, build_chat_body

RESPONSE_BODY = b'{"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}'
EVENTS = b'data: {"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}\n\n'


def get_fixed_tenant(connection):
    return "acme"


def create_rejecting_host(name, wrong, status, headers=None):
    """Create a host that returns `status` if the header `name` equals `wrong`."""

    async def app(scope, receive, send):
        is_wrong = dict(scope["headers"]).get(name.encode()) == wrong.encode()
        response = (
            Response(status_code=status) if is_wrong else Response(RESPONSE_BODY, headers=headers)
        )
        await response(scope, receive, send)

    return lambda provider: app


async def test_vary_authorization_separates_the_keys_of_one_tenant(
    create_harness,
):
    host = create_rejecting_host(
        "authorization", "Bearer sk-intern", 403, {"vary": "Authorization"}
    )
    harness = create_harness(host, authorize=get_fixed_tenant)
    assert await harness.post_twice(key="sk-lead") == ["miss", "hit"]
    assert (await harness.post(key="sk-intern")).status_code == 403
    assert get_outcome(await harness.post(key="sk-lead")) == "hit"


@pytest.mark.parametrize(
    ("caller_header", "provider_header"),
    [
        ("authorization", "x-api-key"),
        ("x-api-key", "x-goog-api-key"),
        ("x-team-key", "api-key"),
        ("x-tenant-id", "authorization"),
    ],
)
async def test_wrong_provider_key_gets_401(create_harness, caller_header, provider_header):
    harness = create_harness(
        create_rejecting_host(provider_header, "wrong", 401), authorize=get_fixed_tenant
    )
    right, wrong = ({caller_header: "virtual", provider_header: key} for key in ("right", "wrong"))
    assert await harness.post_twice(key=None, headers=right) == ["miss", "hit"]
    assert (await harness.post(key=None, headers=wrong)).status_code == 401


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("host", "eu.test", "us.test"),
        ("x-route", "a", "b"),
        ("x-forwarded-host", "eu.test", "us.test"),
        ("forwarded", "for=192.0.2.1;host=eu.test", "for=192.0.2.1;host=us.test"),
        ("x-forwarded-user", "ann", "bob"),
        ("x-amzn-oidc-identity", "ann", "bob"),
        ("cf-access-authenticated-user-email", "ann@a.test", "bob@a.test"),
        ("x-envoy-original-path", "/eu", "/us"),
        ("cookie", "AWSALB=1; session=ann", "AWSALB=1; session=bob"),
        ("accept-language", "en", "de"),
        ("accept", "application/json", "application/x-ndjson"),
    ],
)
async def test_header_that_may_affect_the_response_is_in_the_key(harness, name, one, other):
    outcomes = [
        get_outcome(await harness.post(headers={name: value})) for value in (one, other) * 2
    ]
    assert outcomes == ["miss", "miss", "hit", "hit"]


@pytest.mark.parametrize(
    "template",
    [
        {"host": "API.test:800{}"},
        {"cookie": "AWSALB={0}; theme=dark; AWSALBCORS={0}; __cf_bm={0}; BIGipServerpool={0}"},
        {"x-claude-code-session-id": "{}", "x-stainless-retry-count": "{}", "user-agent": "a/{}"},
        {"session_id": "{}", "conversation_id": "{}", "x-codex-turn-metadata": "{}"},
        {"idempotency-key": "{}", "x-request-id": "{}", "traceparent": "00-{}-1-01"},
        {"x-forwarded-for": "192.0.2.{}", "x-real-ip": "192.0.2.{}", "x-forwarded-port": "{}"},
        {"forwarded": 'for=192.0.2.{0};host="a.test:{0}"', "x-envoy-attempt-count": "{}"},
        {"x-amzn-trace-id": "Root={}", "x-amz-cf-id": "{}", "cf-ray": "{}", "x-azure-ref": "{}"},
        {"authorization": "AWS4-HMAC-SHA256 Credential=AKID/{}, Signature=1", "x-amz-date": "{}"},
    ],
)
async def test_neutral_headers_are_excluded_from_the_key(harness, template):
    sent = [{name: value.format(n) for name, value in template.items()} for n in (1, 2)]
    assert [get_outcome(await harness.post(headers=headers)) for headers in sent] == ["miss", "hit"]


@pytest.mark.parametrize(
    ("headers", "second_outcome"),
    [
        ({"vary": "Accept-Encoding, Origin, X-Workspace"}, "hit"),
        ({"vary": "*"}, "miss"),
        ({"cache-control": "Private, max-age=60"}, "miss"),
        ({"cache-control": "no-cache"}, "miss"),
        ({"cache-control": "max-age=0"}, "miss"),
        ({"cache-control": "max-age=0, s-maxage=60"}, "hit"),
        ({"cache-control": "max-age=60", "age": "60"}, "miss"),
    ],
)
async def test_response_cache_directives_are_applied(create_harness, headers, second_outcome):
    assert await create_harness(create_static_app(RESPONSE_BODY, headers=headers)).post_twice() == [
        "miss",
        second_outcome,
    ]


async def test_vary_applies_to_a_neutral_header(create_harness):
    harness = create_harness(create_static_app(RESPONSE_BODY, headers={"vary": "User-Agent"}))
    outcomes = [get_outcome(await harness.post(headers={"user-agent": name})) for name in "aab"]
    assert outcomes == ["miss", "hit", "miss"]


async def test_no_cache_on_an_event_stream_is_ignored(create_harness):
    headers = {"content-type": "text/event-stream", "cache-control": "no-cache"}
    host = create_static_app(EVENTS, b"data: [DONE]\n\n", headers=headers)
    harness = create_harness(host, cache_skip_streaming=False)
    assert await harness.post_twice(build_chat_body(stream=True)) == ["miss", "hit"]


async def test_response_max_age_expires_the_entry(create_harness):
    harness = create_harness(
        create_static_app(RESPONSE_BODY, headers={"cache-control": "max-age=1"})
    )
    assert await harness.post_twice() == ["miss", "hit"]
    harness.clock.advance(2)
    assert get_outcome(await harness.post()) == "miss"


@pytest.mark.parametrize(
    ("url", "expected"),
    [("https://a.test/cam.png", ["remote_url"] * 2), ("data:image/png;base64,AA", ["miss", "hit"])],
)
async def test_request_with_a_remote_url_bypasses_the_cache(harness, url, expected):
    assert (
        await harness.post_twice(
            build_chat_body([{"type": "image_url", "image_url": {"url": url}}])
        )
        == expected
    )


async def test_deleted_response_id_invalidates_its_entry(harness):
    body, path = build_request("openai_responses")
    stored = (await harness.post(body, path)).json()
    assert get_outcome(await harness.post(body, path)) == "hit"
    deleted = await harness.client.delete(
        f"{path}/{stored['id']}", headers=build_auth_headers("sk-alice")
    )
    assert deleted.is_success
    assert await harness.post_twice(body, path) == ["miss", "hit"]


def create_routing_host(*models):
    """Create a host that replaces the requested model with each of `models` in turn."""
    numbers = count()

    async def handle_request(provider, body, path):
        model = models[min(next(numbers), len(models) - 1)]
        async with create_provider_client(provider) as client:
            return await client.post(path, json=body | {"model": model})

    return create_handler_app(handle_request)


@pytest.mark.parametrize(
    ("requested_model", "fallback", "primary"),
    [
        ("gpt-4o", "llama3:8b", "gpt-4o-2024-08-06"),
        ("gpt-5", "gpt-5.1", "gpt-5"),
        ("gemini-flash-latest", "gemini-2.5-flash-lite", "gemini-2.5-flash"),
        ("mistral-large-latest", "llama3:8b", "mistral-large-2411"),
    ],
)
async def test_response_from_another_model_is_not_stored(
    create_harness, caplog, requested_model, fallback, primary
):
    harness = create_harness(create_routing_host(fallback, fallback, primary))
    models = [
        (await harness.post(build_chat_body(model=requested_model))).json()["model"]
        for _ in range(4)
    ]
    assert models == [fallback, fallback, primary, primary]
    assert harness.provider.count() == 3
    assert caplog.text.count(f"`{requested_model}: {fallback}` under `aliases`") == 1


async def test_alias_makes_a_renamed_model_cacheable(create_harness):
    policy = METERED | {"aliases": {"metered": "/models/tiny.gguf"}}
    harness = create_harness(create_routing_host("/models/tiny.gguf"), policy=policy)
    assert await harness.post_twice(build_chat_body(model="metered")) == ["miss", "hit"]


async def test_unpriced_model_name_resolves_to_its_most_frequent_response_model(create_harness):
    harness = create_harness(
        create_routing_host("gpt-4o", "gpt-4o", "gpt-4o", "llama3:8b", "gpt-4o")
    )
    first, second = build_chat_body("1", model="chat"), build_chat_body("2", model="chat")
    assert await harness.post_each(*[first] * 4) == ["miss", "miss", "miss", "hit"]
    assert await harness.post_each(*[second] * 3) == ["miss", "miss", "hit"]
    assert (await harness.post(second)).json()["model"] == "gpt-4o"


async def test_undeclared_fallback_attempt_is_not_stored(create_harness):
    host = create_handler_app(
        lambda *args: send_attempt(*args, provider="ollama", model="llama3:8b")
    )
    assert await create_harness(host).post_twice(build_chat_body(model="gpt-4o")) == [
        "miss",
        "miss",
    ]


async def post_chat(app, port=80):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        return get_outcome(await client.post(f"http://site:{port}{CHAT}", json=build_chat_body()))


@pytest.mark.parametrize(("overrides", "second"), [({}, "miss"), ({"dir": ".payonce"}, "hit")])
async def test_two_apps_share_entries_only_in_an_explicit_directory(
    tmp_path, monkeypatch, overrides, second
):
    monkeypatch.chdir(tmp_path)
    settings = Settings(cache_enabled=True, **overrides)
    one, other = (
        PayOnceMiddleware(Provider(), authorize=lambda _: 1, settings=settings) for _ in range(2)
    )
    assert [await post_chat(app) for app in (one, one, other)] == ["miss", "hit", second]


async def test_default_directory_isolates_programs_by_command_and_port(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = PayOnceMiddleware(
        Provider(), authorize=get_fixed_tenant, settings=Settings(cache_enabled=True)
    )
    assert [await post_chat(app), await post_chat(app, 81)] == ["miss", "miss"]
    close_all()
    assert await post_chat(app) == "hit"
    close_all()
    monkeypatch.setattr(sys, "argv", ["uvicorn", "other:app"])
    assert await post_chat(app) == "miss"


async def test_app_shutdown_does_not_affect_another_apps_requests(harness, caplog):
    async def handle_lifespan(scope, receive, send):
        for _ in range(2):
            await send({"type": f"{(await receive())['type']}.complete"})

    harness.provider.script(hang=True)
    responses = await harness.start_requests(build_chat_body())
    other = PayOnceMiddleware(handle_lifespan, settings=harness.settings, clock=harness.clock)
    events = asyncio.Queue()
    for kind in ("startup", "shutdown"):
        events.put_nowait({"type": f"lifespan.{kind}"})
    await other({"type": "lifespan"}, events.get, asyncio.Queue().put)
    await harness.get_budget()
    harness.provider.release()
    await responses
    assert harness.attempt["settlement_state"] == "settled"
    assert get_outcome(await harness.post()) == "hit"
    assert "worker_died" not in caplog.text


async def test_cookie_caller_with_a_wrong_provider_key_gets_401(create_harness):
    harness = create_harness(
        create_rejecting_host("authorization", "Bearer wrong", 401), authorize=get_fixed_tenant
    )
    session = {"cookie": "session=1"}
    assert await harness.post_twice(key="right", headers=session) == ["miss", "hit"]
    assert (await harness.post(key="wrong", headers=session)).status_code == 401


async def test_few_fallbacks_do_not_become_the_primary_of_an_unpriced_model(create_harness):
    harness = create_harness(create_routing_host(*["own-llama"] * 10, "llama3:8b"))
    await harness.post_each(*(build_chat_body(str(n), model="own-llama") for n in range(10)))
    assert await harness.post_each(*[build_chat_body(model="own-llama")] * 5) == ["miss"] * 5
