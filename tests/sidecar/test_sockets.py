"""Budgets apply to WebSockets, behind both the middleware and `payonce serve`."""

import json

import httpx
import pytest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import WebSocketRoute
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import payonce
from payonce import PayOnceMiddleware, Settings
from payonce.testing import serve
from tests.asgi.harness import get_fields, write_policy
from tests.redis_server import wait_until
from tests.support import ADMIN, build_auth_headers, read_records

pytestmark = pytest.mark.slow

ALICE = "sk-alice-0123456789"
REALTIME = "/v1/realtime?model=m"
GEMINI_LIVE = "/ws/google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent"
# A response reserves $1. With ten audio tokens of input and of output it costs $0.06.
PRICE = {
    "input_cost_per_token": 0,
    "output_cost_per_token": "0.001",
    "input_cost_per_audio_token": "0.002",
    "output_cost_per_audio_token": "0.004",
    "max_output_tokens": 1000,
}
CREATE = {"type": "response.create"}
CREATED = {"type": "response.created", "response": {"id": "r1", "max_output_tokens": "inf"}}


def build_done_event(tokens=10):
    audio = {"audio_tokens": tokens}
    usage = {"input_tokens": tokens, "output_tokens": tokens}
    usage |= {"input_token_details": audio, "output_token_details": audio}
    return {"type": "response.done", "response": {"id": "r1", "usage": usage}}


class MockSocketModel:
    """Sends "hello", then replies to each message with the events in its `reply_events`."""

    def __init__(self):
        self.received_messages = []
        self.app = Starlette(routes=[WebSocketRoute("/{path:path}", self._handle_socket)])

    async def _handle_socket(self, websocket):
        await websocket.accept()
        await websocket.send_text("hello")
        async for message in websocket.iter_json():
            self.received_messages.append(message)
            for event in message["reply_events"]:
                await websocket.send_json(event)


@pytest.fixture
def model():
    return MockSocketModel()


@pytest.fixture
def open_middleware(stack, tmp_path):
    def create_client(app, authorize=None, **settings):
        settings = Settings(dir=tmp_path, admin_token="admin-token", **settings)
        wrapped = PayOnceMiddleware(app, settings=settings, authorize=authorize)
        return stack.enter_context(httpx.Client(base_url=stack.enter_context(serve(wrapped))))

    return create_client


@pytest.fixture
def policy_file(tmp_path):
    return write_policy(tmp_path, {"prices": {"m": PRICE, "scribe": PRICE}})


@pytest.fixture(params=["middleware", "serve"])
def open_metered_app(request, open_middleware, open_relay, model, policy_file):
    create_client = open_middleware if request.param == "middleware" else open_relay
    return lambda **settings: create_client(model.app, policy_file=policy_file, **settings)


def connect_socket(client, path, key=ALICE):
    url = f"ws://{client.base_url.host}:{client.base_url.port}{path}"
    return connect(url, additional_headers=build_auth_headers(key))


def try_handshake(client, path, key=ALICE):
    try:
        with connect_socket(client, path, key) as websocket:
            return websocket.recv(30)
    except InvalidStatus as refusal:
        return refusal.response.status_code


def exchange_messages(client, path, *exchanges):
    """Each exchange is a message and its reply events. Return what the client received."""
    received = []
    with connect_socket(client, path) as websocket:
        websocket.recv(30)
        try:
            for message, *events in exchanges:
                websocket.send(json.dumps(message | {"reply_events": events}))
                for _ in events:
                    received.append(json.loads(websocket.recv(30)))
        except ConnectionClosed as closed:
            received.append(closed.rcvd.code)
    return received


def get_settled_totals(client):
    def read():
        return client.get("/api/config/budget", headers=ADMIN).json()["data"]

    wait_until(lambda: read()["held"] == "0")
    return get_fields(read(), "spent", "pending")


@pytest.mark.parametrize("name", ["budget_total", "budget_per_tenant"])
def test_with_a_spent_budget_only_sockets_that_run_no_model_open(open_metered_app, name, request):
    client = open_metered_app(**{name: 0}, routes={"/mine/responses": "none"})
    for path in ("/v1/responses", "/realtime?model=m", "/v1/x/../realtime/", GEMINI_LIVE):
        assert try_handshake(client, path) == 402
    assert try_handshake(client, "/mine/responses") == "hello"
    expected = 402 if request.node.callspec.params["open_metered_app"] == "serve" else "hello"
    for path in ("/notifications", "/realtime", "/api/chat"):
        assert try_handshake(client, path) == expected


def test_a_rule_for_one_tenant_and_model_does_not_refuse_other_tenants(open_metered_app):
    client = open_metered_app()
    assert try_handshake(client, REALTIME) == "hello"
    rule = {"per": "tenant", "name": ALICE, "model": "m*", "limit": 0}
    client.put("/api/config/budget", json=rule, headers=ADMIN).raise_for_status()
    assert try_handshake(client, REALTIME) == 402
    assert try_handshake(client, REALTIME, "sk-bob") == "hello"


def test_observe_mode_refuses_no_socket(open_metered_app):
    client = open_metered_app(mode="observe", budget_total=0)
    assert exchange_messages(client, REALTIME, (CREATE, CREATED, build_done_event())) == [
        CREATED,
        build_done_event(),
    ]


def test_client_and_server_initiated_responses_are_both_recorded(open_metered_app, tmp_path):
    client = open_metered_app(budget_per_tenant=5, budget_per_request="1.01")
    exchanges = (
        (CREATE, CREATED, build_done_event()),
        ({}, CREATED, {"type": "error", "error": {}}, build_done_event()),
    )
    assert exchange_messages(client, REALTIME, *exchanges) == [*exchanges[0][1:], *exchanges[1][1:]]
    assert get_settled_totals(client) == ("0.12", "0")
    recorded = [
        get_fields(a, "endpoint_family", "cost_usd") for a in read_records(tmp_path, "attempt")
    ]
    assert recorded == [("openai_realtime", "0.06")] * 2


def test_a_response_over_the_budget_never_reaches_the_model(open_metered_app, model):
    client = open_metered_app(budget_per_tenant=2)
    exchange = (CREATE, CREATED, build_done_event(200))
    *_, error, code = exchange_messages(client, REALTIME, exchange, exchange)
    assert (error["error"]["code"], code, len(model.received_messages)) == (
        "budget_exceeded",
        1008,
        1,
    )
    assert get_settled_totals(client) == ("1.2", "0")


def test_a_server_initiated_response_over_the_budget_closes_the_socket(open_metered_app):
    client = open_metered_app(budget_per_tenant="0.5")
    error, code = exchange_messages(
        client, REALTIME, ({}, CREATED, {"type": "response.text.delta"})
    )
    assert (error["error"]["code"], code) == ("budget_exceeded", 1008)
    assert get_settled_totals(client) == ("0", "1")
    assert try_handshake(client, REALTIME) == 402


def test_a_disconnect_leaves_a_response_pending_and_a_rejected_one_is_free(open_metered_app):
    client = open_metered_app(budget_per_tenant=5)
    exchange_messages(client, REALTIME, (CREATE, {"type": "error", "error": {}}), (CREATE, CREATED))
    assert get_settled_totals(client) == ("0", "1")


AUDIO = [{"modality": "AUDIO", "tokenCount": 10}]
LIVE_USAGE = {"promptTokenCount": 10, "responseTokenCount": 10, "responseTokensDetails": AUDIO}
COMPLETED = {"status": "completed", "usage": {"input_tokens": 1, "output_tokens": 40}}
TRANSCRIPTION_SESSION = {"audio": {"input": {"transcription": {"model": "scribe"}}}}
TRANSCRIPT = {
    "type": "conversation.item.input_audio_transcription.completed",
    "usage": {"type": "tokens", "input_tokens": 1, "output_tokens": 40},
}
OTHER_PROTOCOLS = {
    "/v1/responses": (
        CREATE | {"model": "m", "input": "Hi"},
        CREATED,
        {"type": "response.completed", "response": COMPLETED},
    ),
    GEMINI_LIVE: (
        {"setup": {"model": "models/m"}},
        {"serverContent": {"modelTurn": {"parts": [{"text": "Hi"}]}}},
        {"serverContent": {"turnComplete": True}, "usageMetadata": LIVE_USAGE},
    ),
    "/v1/realtime?intent=transcription": ({}, {"session": TRANSCRIPTION_SESSION}, TRANSCRIPT),
}


@pytest.mark.parametrize("path", OTHER_PROTOCOLS)
def test_other_socket_protocols_are_metered(open_metered_app, path):
    client = open_metered_app(budget_per_tenant=5)
    exchange_messages(client, path, OTHER_PROTOCOLS[path])
    assert get_settled_totals(client) == ("0.04", "0")


def test_a_socket_that_authorize_rejects_is_forwarded_to_the_app(open_middleware, model):
    def authorize(connection):
        raise HTTPException(401)

    assert try_handshake(open_middleware(model.app, authorize, budget_total=5), REALTIME) == "hello"


def test_a_reported_attempt_replaces_the_socket_attempt(open_middleware, policy_file, tmp_path):
    async def handle_socket(websocket):
        await websocket.accept()
        await websocket.send_text("hello")
        body = await websocket.receive_json()
        async with payonce.attempt(body, provider="openai", family="openai_responses") as call:
            call.finish(200, COMPLETED)
        for event in body["reply_events"]:
            await websocket.send_json(event)

    app = Starlette(routes=[WebSocketRoute("/v1/responses", handle_socket)])
    client = open_middleware(app, policy_file=policy_file, budget_per_tenant=5)
    exchange_messages(client, "/v1/responses", OTHER_PROTOCOLS["/v1/responses"])
    assert get_settled_totals(client) == ("0.04", "0")
    assert [each["attempt_scope"] for each in read_records(tmp_path, "attempt")] == [
        "upstream_call"
    ]
