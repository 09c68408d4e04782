"""The evidence on which `payonce serve` gives a caller a cache hit."""

import asyncio
import gc
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from payonce import Settings
from payonce.asgi import subrequest
from payonce.pipeline.request import RequestContext
from payonce.sidecar import authorization
from payonce.sidecar.gateway import create_gateway
from payonce.testing import Provider
from tests.asgi.harness import CHAT, get_outcome, write_policy
from tests.asgi.test_memory_bounds import measure_retained_bytes
from tests.redis_server import find_free_ports, wait_until
from tests.sidecar.model_server import APP_ONLY, MODELS, ModelServer, send_chat
from tests.support import build_auth_headers, build_chat_body, read_records

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _disable_minimum_lease(monkeypatch):
    """It follows real time, while the tests advance `clock`."""
    monkeypatch.setattr(authorization, "_MIN_LEASE_SECONDS", 0)


def send_twice(client, *arguments, **options):
    return [send_chat(client, *arguments, **options) for _ in range(2)]


def test_a_route_that_rejects_invalid_keys_authorizes_each_hit(open_gateway, clock, caplog):
    server = ModelServer(MODELS, CHAT)
    client = open_gateway(server)
    assert "GET /v1/models rejects an invalid key" in caplog.text
    assert [send_chat(client, key) for key in ("sk-alice", "sk-bob")] == ["miss", "miss"]
    server.keys.remove("Bearer sk-alice")
    assert [send_chat(client, key) for key in ("sk-alice", None)] == [401, 401]
    clock.advance(1800)
    assert send_chat(client, "sk-bob") == "hit"


def test_the_routes_401_overrides_a_recent_success(open_gateway):
    server = ModelServer()
    client = open_gateway(server)
    assert send_twice(client, "sk-alice") == ["miss", "hit"]
    server.statuses[MODELS] = 401
    assert send_chat(client, "sk-alice") == "not_vouched"


@pytest.mark.parametrize("status", [302, 400, 429, 500])
@APP_ONLY
def test_a_failing_route_authorizes_no_hit(open_gateway, status):
    server = ModelServer(MODELS, CHAT)
    client = open_gateway(server)
    assert send_twice(client, "sk-alice") == ["miss", "hit"]
    server.statuses[MODELS] = status
    assert send_chat(client, "sk-alice") == "not_vouched"


# `guarded_paths` decides which kind of evidence applies.
@pytest.mark.parametrize(("guarded_paths", "delay"), [((CHAT,), 65), ((MODELS, CHAT), 0)])
@pytest.mark.parametrize(
    ("name", "other_headers"),
    [
        ("authorization", {}),
        ("x-auth-token", {}),
        ("x-auth-token", build_auth_headers("EMPTY")),
        ("x-auth-token", build_auth_headers("sk-unchecked")),
        ("x-accesstoken", {}),
        ("key", {}),
        ("cookie", {}),
        ("cookie", build_auth_headers("sk-unchecked")),
    ],
)
@APP_ONLY
def test_a_revoked_credential_loses_its_hits(
    open_gateway, clock, guarded_paths, delay, name, other_headers
):
    server = ModelServer(*guarded_paths, key_header=name)
    server.keys = {"u=alice"}
    client = open_gateway(server)
    headers = {name: "u=alice", **other_headers}
    assert send_twice(client, headers=headers) == ["miss", "hit"]
    assert send_chat(client, headers=other_headers) == 401
    server.keys.clear()
    clock.advance(delay)
    assert send_chat(client, headers=headers) == 401


def test_a_revoked_token_header_gets_401_after_65_seconds(open_gateway, clock):
    server = ModelServer(CHAT, key_header="x-auth-token")
    client = open_gateway(server)
    headers = {"x-auth-token": "Bearer sk-alice"}
    assert send_twice(client, headers=headers) == ["miss", "hit"]
    server.keys.clear()
    clock.advance(65)
    assert send_chat(client, headers=headers) == 401


@pytest.mark.parametrize("name", ["key", "api_key", "access_token"])
@APP_ONLY
def test_a_revoked_query_credential_loses_its_hits(open_gateway, clock, name):
    server = ModelServer(CHAT, key_header=name)
    server.keys = {"alice"}
    client = open_gateway(server)
    assert send_twice(client, path=f"{CHAT}?{name}=alice") == ["miss", "hit"]
    server.keys.clear()
    clock.advance(65)
    assert send_chat(client, path=f"{CHAT}?{name}=alice") == 401


@pytest.mark.parametrize("route_status", [200, 403, 404])
def test_without_a_key_check_a_key_needs_a_2xx_within_60_seconds(open_gateway, clock, route_status):
    server = ModelServer(CHAT, *([MODELS] if route_status != 200 else []))
    server.statuses[MODELS] = route_status
    client = open_gateway(server)
    assert send_chat(client, "sk-alice") == "miss"
    clock.advance(59)
    assert send_chat(client, "sk-alice") == "hit"
    clock.advance(2)
    assert send_twice(client, "sk-alice") == ["not_vouched", "hit"]


@pytest.mark.parametrize(
    ("key", "headers", "max_age"),
    [
        *((key, {}, 600) for key in (None, "EMPTY", "ollama", "sk-no-key-required", "sk-xxx")),
        (None, {"cookie": "AWSALB=12345", "idempotency-key": "12345"}, 600),
        ("EMPTY", {"x-api-key": "sk-alice"}, 60),
    ],
)
@APP_ONLY
def test_without_a_secret_a_2xx_counts_for_10_minutes(open_gateway, clock, key, headers, max_age):
    client = open_gateway(ModelServer())
    assert send_chat(client, key, headers) == "miss"
    clock.advance(max_age - 1)
    assert send_chat(client, key, headers) == "hit"
    clock.advance(2)
    assert send_chat(client, key, headers) == "not_vouched"


@pytest.mark.parametrize(
    "other_request", [{"key": "sk-bob"}, {"model": "gpt-4o"}, {"path": "/chat/completions"}]
)
@APP_ONLY
def test_a_2xx_for_another_key_model_or_path_is_no_evidence(open_gateway, clock, other_request):
    client = open_gateway(ModelServer())
    assert send_chat(client, "sk-alice") == "miss"
    clock.advance(61)
    assert send_chat(client, **{"key": "sk-alice"} | other_request) == "miss"
    assert send_chat(client, "sk-alice") == "not_vouched"


@APP_ONLY
def test_a_2xx_from_the_future_is_no_evidence(open_gateway, clock):
    client = open_gateway(ModelServer())
    assert send_chat(client, "sk-alice") == "miss"
    clock.advance(1000)
    assert send_chat(client, "sk-alice", text="Later") == "miss"
    clock.advance(-900)
    assert send_chat(client, "sk-alice") == "not_vouched"


def test_a_401_for_a_cloud_model_keeps_the_hits_of_local_models(open_gateway):
    server = ModelServer()
    server.statuses["gpt-oss:120b-cloud"] = 401
    client = open_gateway(server)
    assert send_chat(client, "ollama", model="llama3") == "miss"
    assert send_chat(client, "ollama", model="gpt-oss:120b-cloud") == 401
    assert send_chat(client, "ollama", model="llama3") == "hit"


def test_workers_share_successes_and_rejections(open_gateway):
    server = ModelServer(CHAT)
    first_worker, second_worker = open_gateway(server), open_gateway(server)
    assert send_chat(first_worker, "sk-alice") == "miss"
    assert send_chat(second_worker, "sk-alice") == "hit"
    server.keys.clear()
    assert send_chat(second_worker, "sk-alice", text="New") == 401
    assert send_chat(first_worker, "sk-alice") == 401


def test_no_probe_is_a_post(open_gateway, clock):
    server = ModelServer()
    client = open_gateway(server, budget_total=10)
    assert send_chat(client) == "miss"
    for _ in range(3):
        clock.advance(61)
        assert send_chat(client) == "hit"
    assert server.count_requests("POST") == 1


def test_concurrent_requests_of_a_new_key_make_one_call(open_gateway):
    provider = Provider()
    provider.script(hang=True)
    client = open_gateway(provider)
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(send_chat, client, "sk-alice") for _ in range(4)]
        provider.wait_for(1)
        provider.release()
    assert {future.result() for future in futures} <= {"miss", "collapsed", "hit"}
    assert provider.count() == 1


def test_an_open_route_that_is_down_or_busy_does_not_stop_hits(open_gateway, monkeypatch):
    server = ModelServer()
    is_busy = False

    async def app(scope, receive, send):
        while is_busy:
            await asyncio.sleep(0.01)
        await server(scope, receive, send)

    monkeypatch.setattr(subrequest, "_OPEN_ROUTE_TIMEOUT_SECONDS", 0.05)
    client = open_gateway(app)
    assert send_twice(client) == ["miss", "hit"]
    server.statuses[MODELS] = 502
    assert send_chat(client) == "hit"
    is_busy = True
    result = send_chat(client)
    is_busy = False
    assert result == "hit"


@pytest.mark.parametrize("guarded_paths", [(CHAT,), (MODELS, CHAT)])
def test_a_lease_saves_the_subrequest_until_a_401(open_gateway, guarded_paths):
    server = ModelServer(*guarded_paths)
    client = open_gateway(server, auth_lease=60)
    assert send_twice(client, "sk-alice") == ["miss", "hit"]
    request_count = len(server.requests)
    assert send_chat(client, "sk-alice") == "hit" and len(server.requests) == request_count
    server.keys.clear()
    assert send_chat(client, "sk-alice", text="New") == 401
    assert send_chat(client, "sk-alice") == 401


@APP_ONLY
def test_a_lease_does_not_outlast_the_evidence(open_gateway, clock):
    client = open_gateway(ModelServer(), auth_lease=60)
    assert send_chat(client, "sk-alice") == "miss"
    clock.advance(60)
    assert send_chat(client, "sk-alice") == "hit"
    clock.advance(1)
    assert send_chat(client, "sk-alice") == "not_vouched"


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_replayed_conversation_is_stable_after_the_evidence_expires(
    open_gateway, clock, tmp_path, is_streamed
):
    server = ModelServer()
    policy_file = write_policy(tmp_path, {"cache": [{"any_temperature": True, "streams": True}]})
    base_url = open_gateway(server, policy_file=policy_file).base_url.join("/v1")

    def run_conversation():
        messages = []
        with openai.OpenAI(base_url=str(base_url), api_key="sk-local") as sdk:
            for _ in range(5):
                messages.append({"role": "user", "content": "Continue"})
                reply = sdk.chat.completions.create(
                    model="gpt-4o", messages=messages, stream=is_streamed
                )
                if is_streamed:
                    text = "".join(chunk.choices[0].delta.content for chunk in reply)
                else:
                    text = reply.choices[0].message.content
                messages.append({"role": "assistant", "content": text})
        return messages

    recorded_messages = run_conversation()
    clock.advance(63)
    assert run_conversation() == recorded_messages
    assert server.count_requests("POST") == 6
    attempts = read_records(tmp_path, "attempt", at_least=6)
    assert [attempt["settlement_state"] for attempt in attempts] == ["settled"] * 6


@pytest.mark.parametrize("status", [401, 500])
def test_a_stored_sample_never_replaces_an_error(open_gateway, clock, status):
    server = ModelServer()
    client = open_gateway(server, cache_only_deterministic=False)
    assert send_chat(client, "sk-alice", temperature=1) == "miss"
    clock.advance(63)
    server.statuses[CHAT] = status
    response = client.post(
        CHAT, json=build_chat_body(temperature=1), headers=build_auth_headers("sk-alice")
    )
    assert (response.status_code, response.json()) == (status, {"error": {"message": "rejected"}})


def test_without_a_sampling_rule_the_forwarded_response_is_returned(open_gateway, clock):
    client = open_gateway(ModelServer())
    assert send_chat(client, "sk-alice") == "miss"
    clock.advance(63)
    assert (
        client.post(CHAT, json=build_chat_body(), headers=build_auth_headers("sk-alice")).json()[
            "id"
        ]
        == "Sample 2"
    )


def test_an_upstream_that_is_down_at_start_up_is_checked_later(open_gateway, caplog):
    server = ModelServer(CHAT)
    server.statuses[MODELS] = 503
    client = open_gateway(server)
    assert "is unavailable" in caplog.text
    server.statuses.clear()
    assert send_twice(client, "sk-alice") == ["miss", "hit"]


def test_explicit_settings_override_the_defaults(open_gateway, caplog):
    client = open_gateway(ModelServer(CHAT), auth="trusted", cache_enabled=False)
    assert "PAYONCE_AUTH=trusted" in caplog.text
    assert send_chat(client, "sk-alice") == "disabled"


@pytest.mark.parametrize(
    ("target", "settings", "expected_route"),
    [
        ("https://openrouter.ai", {}, "/api/v1/key"),
        ("https://openrouter.ai/api/v1", {}, "/v1/key"),
        ("https://openrouter.ai", {"auth_route": "/me"}, "/me"),
    ],
)
@pytest.mark.anyio
async def test_openrouter_has_its_own_default_route(tmp_path, target, settings, expected_route):
    """`target` is only a name here: the app is in process."""
    server = ModelServer()
    transport = httpx.ASGITransport(
        create_gateway(server, Settings(dir=tmp_path, **settings), target)
    )
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        assert [get_outcome(await client.post(CHAT, json=build_chat_body())) for _ in "12"] == [
            "miss",
            "hit",
        ]
    assert server.requests[-1].url.path == expected_route


@pytest.mark.parametrize(
    "host",
    ["rebound.example", "localhost.example", "127.0.0.1.example:80", "notlocalhost", "a.example"],
)
@APP_ONLY
def test_an_unknown_host_is_rejected_on_every_route(open_gateway, host):
    server = ModelServer()
    client = open_gateway(server, allowed_hosts=["*.a.example"], is_keyless=True)
    assert send_chat(client, headers={"host": host}) == 403
    assert "--allowed-host" in client.get("/payonce/console", headers={"host": host}).text
    assert server.requests == []


def test_an_unknown_host_is_rejected_on_a_websocket(open_gateway):
    url = open_gateway(ModelServer(), allowed_hosts=[]).base_url
    loopback_socket = socket.create_connection((url.host, url.port))
    with loopback_socket, pytest.raises(InvalidStatus, match="403") as error:
        connect("ws://rebound.example/v1/realtime", sock=loopback_socket, proxy=None)
    assert b"--allowed-host" in error.value.response.body


def test_loopback_names_share_entries(open_gateway, request):
    client = open_gateway(ModelServer(), allowed_hosts=["*.a.example"])
    hosts = ("LocalHost:8400", "127.0.0.1", "[::1]:8400", "host.docker.internal", "localhost.")
    assert [send_chat(client, headers={"host": host}) for host in hosts] == ["miss"] + ["hit"] * 4
    assert send_chat(client, headers={"host": "llm.a.example"}) == "miss"
    # An app may serve a different tenant on each subdomain.
    expected = "miss" if request.node.callspec.params["open_gateway"] == "--app" else "hit"
    assert send_chat(client, headers={"host": "acme.localhost"}) == expected


@pytest.mark.parametrize("guarded_paths", [(), (CHAT,), (MODELS, CHAT)])
@pytest.mark.parametrize("name", ["authorization", "x-auth-token"])
@pytest.mark.anyio
async def test_keys_of_1_mb_are_not_retained(tmp_path, guarded_paths, name):
    server = ModelServer(*guarded_paths)
    app = create_gateway(server, Settings(dir=tmp_path, budget_total=10), "app")
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:

        async def send_request(key):
            response = await client.post(
                f"http://localhost{CHAT}", json=build_chat_body(), headers={name: key}
            )
            assert response.status_code == (401 if guarded_paths else 200)
            server.requests.clear()

        assert await measure_retained_bytes(send_request, 10, 1_000_000) < 1_000_000


@pytest.mark.parametrize("status", [401, 502])
def test_a_failed_request_is_freed_without_the_garbage_collector(open_relay, stack, status):
    """`payonce serve` collects rarely, so a reference cycle would retain many large keys."""
    unreachable_url = f"http://127.0.0.1:{find_free_ports(1)[0]}"
    client = open_relay(ModelServer(CHAT) if status == 401 else unreachable_url)

    def count_requests():
        return sum(type(item) is RequestContext for item in gc.get_objects())

    gc.collect()
    gc.disable()
    stack.callback(gc.enable)
    initial_count = count_requests()
    assert {send_chat(client, f"sk-invalid-{index}") for index in range(10)} == {status}
    # An open connection may still refer to its last request.
    wait_until(lambda: count_requests() <= initial_count + 1)
