"""`payonce serve` meters every POST and WebSocket that is not known to be free."""

import json

import httpx
import openai
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from payonce import PayOnceMiddleware, Settings
from payonce.sidecar.gateway import create_gateway
from payonce.testing import serve
from tests.asgi.harness import get_fields, write_policy
from tests.support import ADMIN, build_auth_headers, build_chat_body, read_records

pytestmark = pytest.mark.slow

PRICE = {"input_cost_per_token": "0.001", "output_cost_per_token": "0.002"}
POLICY = {"prices": {"m": PRICE | {"max_output_tokens": 100}}}
HEADERS = build_auth_headers("sk-alice-0123456789")
CHAT_USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
TOKEN_USAGE = {"input_tokens": 10, "output_tokens": 5}


def encode_events(*events, template="data: {}\n\n"):
    return "".join(template.format(json.dumps(event)) for event in events)


class MockUpstream:
    """Returns `content` for every POST and PUT, and echoes WebSocket messages."""

    def __init__(self, content="{}", status=200):
        self.request_bodies = []

        async def send_content(request):
            self.request_bodies.append(await request.body())
            return Response(content, status)

        async def return_messages(websocket):
            await websocket.accept()
            async for message in websocket.iter_text():
                await websocket.send_text(message)

        self.app = Starlette(
            routes=[
                Route("/{path:path}", send_content, methods=["POST", "PUT"]),
                WebSocketRoute("/{path:path}", return_messages),
            ]
        )


@pytest.fixture
def open_proxy(open_relay, tmp_path):
    def open_with_policy(app, **settings):
        policy_file = write_policy(tmp_path, POLICY)
        return open_relay(app, auth="trusted", policy_file=policy_file, **settings)

    return open_with_policy


def get_spent(client):
    return client.get("/api/config/budget", headers=ADMIN).json()["data"]["spent"]


def connect_socket(client, path):
    return connect(str(client.base_url.join(path)).replace("http", "ws", 1), proxy=None)


def test_paid_and_unknown_routes_are_refused_once_the_budget_is_spent(open_proxy):
    upstream = MockUpstream()
    client = open_proxy(upstream.app, budget_total=0)
    paths = [
        *("/invocations", "/v1/decisions", "/v1/systemone", "/pooling", "/score", "/generate"),
        *("/inference/v1/generate", "/v1/chat/completions/batch", "/api/embeddings", "/api/chat"),
        *("/V1/Chat/Completions", "/v1/realtime/client_secrets", "/v1/threads/runs", "/", "/new"),
        *("/pooling%3F/tokenize", "/v1/files/%2E%2E/score", "/v1/fine_tuning/jobs/1/resume"),
    ]
    for body in (json.dumps(build_chat_body()), "{}", "not JSON"):
        statuses = {path: client.post(path, content=body).status_code for path in paths}
        expected = dict.fromkeys(paths, 402)
        if body == "not JSON":
            expected |= {"/V1/Chat/Completions": 400, "/api/embeddings": 400}
        assert statuses == expected
    assert client.put("/generate", json={"text": "Hi"}).status_code == 402
    assert upstream.request_bodies == []


def test_free_routes_are_forwarded_unrecorded_once_the_budget_is_spent(open_proxy, tmp_path):
    client = open_proxy(MockUpstream().app, budget_total=0, routes="/Mine/*=none")
    paths = [
        *("/v1/responses/resp_1/cancel", "/v1beta/batches/1:cancel", "/v1/messages/count_tokens"),
        *("/v1beta/models/m:countTokens", "/TOKENIZE", "/api/show", "/api/pull", "/slots/0"),
        *("/api/blobs/sha256:00", "/v1/load_lora_adapter", "/flush_cache", "/v1/files", "/mine/a"),
        "/openai/assistants",
    ]
    statuses = {path: client.post(path, json={"model": "m"}).status_code for path in paths}
    assert statuses == dict.fromkeys(paths, 200)
    assert client.put("/hicache/storage-backend", json={}).status_code == 200
    assert read_records(tmp_path) == []


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"usage": CHAT_USAGE}),
        json.dumps({"usage": {"prompt_tokens": 20}}),
        json.dumps({"usage": {"total_tokens": 20}}),
        json.dumps({"usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5}}),
        json.dumps({"meta": {"billed_units": TOKEN_USAGE}}),
        json.dumps(
            [
                {"meta_info": {"id": "a", "prompt_tokens": 5, "completion_tokens": 2}},
                {"meta_info": {"id": "b", "prompt_tokens": 5, "completion_tokens": 3}},
            ]
        ),
        encode_events(
            {"meta_info": {"id": "a", "prompt_tokens": 10, "completion_tokens": 1}},
            {"meta_info": {"id": "a", "prompt_tokens": 10, "completion_tokens": 5}},
        ),
        encode_events(
            {"message": {"usage": {"input_tokens": 10, "output_tokens": 1}}},
            {"usage": {"input_tokens": None, "output_tokens": 5}},
        ),
        encode_events({"done": False}, {"prompt_eval_count": 10, "eval_count": 5}, template="{}\n"),
        json.dumps({"choices": [{"text": "Hi"}], "usage": CHAT_USAGE}),
    ],
    ids=[
        *("chat", "input_only", "total_only", "gemini", "cohere", "sglang_batch"),
        *("sglang_stream", "anthropic_stream", "ndjson", "no_finish_reason"),
    ],
)
def test_unknown_route_is_settled_at_its_reported_usage(open_proxy, tmp_path, content):
    upstream = MockUpstream(content)
    client = open_proxy(upstream.app, budget_total="0.03")
    body = b'{"model": "m",  "temperature": 0}'
    responses = [client.post("/v9/new", content=body, headers=HEADERS) for _ in range(3)]
    assert [response.status_code for response in responses] == [200, 200, 402]
    assert responses[0].text == content and upstream.request_bodies == [body, body]
    attempt = read_records(tmp_path, "attempt", at_least=1)[0]
    assert get_fields(attempt, "endpoint_family", "cost_usd") == ("unknown_route", "0.02")


@pytest.mark.parametrize(("content", "status"), [("{}", 200), (b"\xff\x00", 200), (b"", 204)])
def test_unknown_route_without_usage_counts_nothing(open_proxy, tmp_path, content, status):
    client = open_proxy(MockUpstream(content, status).app, budget_total="0.001")
    for _ in range(2):
        assert client.post("/v9/new", json={"model": "m"}, headers=HEADERS).status_code == status
    attempt = read_records(tmp_path, "attempt", at_least=2)[0]
    assert get_fields(attempt, "cost_usd", "exposure_usd", "error_class") == (None, None, None)
    assert get_spent(client) == "0"


@pytest.mark.parametrize("stream", [False, True])
def test_invocations_is_reserved_and_settled_like_chat(open_proxy, provider, tmp_path, stream):
    async def forward_to_chat(scope, receive, send):
        path = "/v1/chat/completions"
        await provider(scope | {"path": path, "raw_path": path.encode()}, receive, send)

    client = open_proxy(forward_to_chat, budget_total=1)
    response = client.post(
        "/invocations", json=build_chat_body(model="m", stream=stream), headers=HEADERS
    )
    assert response.status_code == 200
    (attempt,) = read_records(tmp_path, "attempt", at_least=1)
    assert get_fields(attempt, "endpoint_family", "cost_usd") == ("invocations", "0.02")
    assert float(attempt["estimated_cost_usd"]) > 0.2


def test_decisions_is_priced_at_the_rates_of_that_route(open_proxy, tmp_path):
    usage = {"input_tokens": 1000, "input_tokens_details": {}, "output_tokens": 1000}
    content = json.dumps({"answers": [], "model": "gpt-6-luna", "usage": usage})
    client = open_proxy(MockUpstream(content).app, budget_total="0.01")
    with openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="sk-alice") as sdk:
        questions = [{"type": "predicate", "instructions": "Is it a greeting?"}]
        sdk.decisions.with_raw_response.create(model="gpt-6-luna", input="Hi", questions=questions)
    (attempt,) = read_records(tmp_path, "attempt", at_least=1)
    assert get_fields(attempt, "endpoint_family", "cost_usd") == ("decisions", "0.0001")


def test_api_embeddings_is_ollama_or_openai_by_its_body(open_proxy, tmp_path):
    client = open_proxy(MockUpstream('{"embedding": [0.5]}').app, budget_total=1)
    bodies = [{"model": "unpriced", field: "Hi"} for field in ("prompt", "input")]
    assert [client.post("/api/embeddings", json=body).status_code for body in bodies] == [200, 402]
    families = [
        record["endpoint_family"] for record in read_records(tmp_path, "attempt", at_least=2)
    ]
    assert families == ["ollama_embeddings", "openai_embeddings"]


def test_app_mode_checks_only_requests_that_name_a_model(stack, tmp_path):
    settings = Settings(dir=tmp_path, auth="trusted", budget_total=0)
    url = stack.enter_context(serve(create_gateway(MockUpstream().app, settings, "app:app")))
    client = stack.enter_context(httpx.Client(base_url=url))
    for path in ("/ask", "/api/chat"):
        assert client.post(path, json={"model": "m"}).status_code == 402
        assert client.post(path, json={"name": "m"}).status_code == 200
    assert client.post("/tokenize", json={"model": "m"}).status_code == 200
    with connect_socket(client, "/notifications") as websocket:
        websocket.send("ping")
        assert websocket.recv() == "ping"
    with pytest.raises(InvalidStatus, match="402"):
        connect_socket(client, "/talk?model=m")


def test_middleware_does_not_meter_unknown_routes(stack, tmp_path):
    app = PayOnceMiddleware(MockUpstream().app, settings=Settings(dir=tmp_path, budget_total=0))
    url = stack.enter_context(serve(app))
    assert httpx.post(f"{url}/ask", json={"model": "m"}).status_code == 200
    assert httpx.post(f"{url}/V1/CHAT/completions", json=build_chat_body()).status_code == 402


def test_unknown_socket_is_refused_once_the_budget_is_spent(open_proxy):
    client = open_proxy(MockUpstream().app, budget_total=0, routes="/events=none")
    for path in ("/v1/live/sessions", "/v1beta/interactions/live", "/new"):
        with pytest.raises(InvalidStatus, match="402"):
            connect_socket(client, path)
    with connect_socket(client, "/events") as websocket:
        websocket.send("ping")
        assert websocket.recv() == "ping"


def test_unknown_socket_is_charged_its_reported_usage_until_the_budget_is_spent(open_proxy):
    client = open_proxy(MockUpstream().app, budget_total="0.03")
    usage_event = json.dumps({"usage": TOKEN_USAGE})
    with connect_socket(client, "/new?model=m") as websocket:
        for message in ("plain text", '{"type": "delta"}', usage_event, usage_event):
            websocket.send(message)
            assert websocket.recv() == message
        assert get_spent(client) == "0.04"
        websocket.send(usage_event)
        with pytest.raises(ConnectionClosed, match="1008"):
            list(iter(lambda: websocket.recv(10), None))
