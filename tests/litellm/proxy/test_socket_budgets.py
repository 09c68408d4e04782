"""Each response on a WebSocket of the LiteLLM proxy is reserved, priced and recorded once."""

import json
import secrets
from decimal import Decimal
from itertools import count

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount, WebSocketRoute
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from payonce.testing import Provider, serve
from tests.asgi.harness import get_fields
from tests.litellm.proxy.conftest import HOST_MODULE
from tests.redis_server import wait_until
from tests.support import ADMIN, ROOT, build_auth_headers, create_litellm_server, read_records

pytestmark = pytest.mark.slow

# gpt-5 costs $0.06 for 6,000 output tokens.
OUTPUT_TOKENS = 6000
USAGE = {"input_tokens": 0, "output_tokens": OUTPUT_TOKENS, "total_tokens": OUTPUT_TOKENS}
CREATE = {"type": "response.create", "input": "Hi", "max_output_tokens": OUTPUT_TOKENS}
response_numbers = count()


class SocketProvider:
    """Serves the Responses, Realtime and Live APIs over WebSockets, and the rest over HTTP."""

    def __init__(self):
        self.response_count = 0
        routes = [WebSocketRoute("/{path:path}", self._serve_socket), Mount("/", Provider())]
        self.app = Starlette(routes=routes)

    async def _serve_socket(self, websocket):
        await websocket.accept()
        is_realtime = websocket.url.path.endswith("/realtime")
        if is_realtime:
            session = {"type": "realtime", "model": websocket.query_params["model"]}
            await websocket.send_json({"type": "session.created", "session": session})
        async for message in websocket.iter_json():
            for event in self._build_events(message, is_realtime):
                await websocket.send_json(event)

    def _build_events(self, message, is_realtime):
        if message["type"] == "session.start":
            yield {"type": "session.started", "session": message["session"] | {"id": "live_1"}}
            for seconds in range(60, 601, 60):
                yield {"type": "session.usage.updated", "usage": {"seconds": seconds}}
        elif message["type"] == "response.create":
            self.response_count += 1
            response = {"id": f"resp_{next(response_numbers)}", "output": []}
            response |= {} if is_realtime else {"model": message["model"]}
            yield {"type": "response.created", "response": response}
            response |= {"status": "completed", "usage": USAGE}
            last_type = "response.done" if is_realtime else "response.completed"
            yield {"type": last_type, "response": response}


@pytest.fixture(scope="module")
def upstream():
    return SocketProvider()


@pytest.fixture(scope="module")
def proxy(upstream, tmp_path_factory):
    with serve(upstream.app) as url:
        openai_params = {"api_base": f"{url}/v1", "api_key": "dummy"}
        own_price = {"input_cost_per_token": 0, "output_cost_per_token": 0.00002}
        deployments = {
            "smart": {"model": "openai/gpt-5", **openai_params},
            "voice": {"model": "openai/gpt-realtime", **openai_params, **own_price},
            "live": {"model": "openai/gpt-live-1", **openai_params},
            "claude": {"model": "anthropic/claude-haiku-4-5", "api_base": url, "api_key": "dummy"},
        }
        config = {
            "model_list": [
                {"model_name": name, "litellm_params": params}
                for name, params in deployments.items()
            ],
            "litellm_settings": {"callbacks": ["payonce.litellm.callback"]},
            "general_settings": {
                "master_key": f"sk-{secrets.token_hex(24)}",
                "enable_openai_websocket_passthrough": True,
                "custom_auth": f"{HOST_MODULE}.authenticate",
            },
        }
        env = {"PAYONCE_BUDGET_PER_TENANT": "0.5", "PYTHONPATH": f"{ROOT}:{ROOT / 'plugin'}"}
        env |= {"OPENAI_API_BASE": url, "OPENAI_API_KEY": "dummy"}
        with create_litellm_server(tmp_path_factory.mktemp("proxy"), config, env) as server:
            yield server


def run_turns(proxy, path, key, message, turn_count):
    """Send `message` once for each turn. Return the completed count and the refusal, if any."""
    url = proxy.url.replace("http", "ws", 1) + path
    with connect(url, additional_headers=build_auth_headers(key)) as websocket:
        for completed_count in range(turn_count):
            websocket.send(json.dumps(message))
            event = {"type": ""}
            while event["type"] not in ("response.completed", "response.done", "error"):
                event = json.loads(websocket.recv(60))
            if event["type"] == "error":
                with pytest.raises(ConnectionClosed, match="1008"):
                    websocket.recv(60)
                return completed_count, event["error"]["code"]
    return turn_count, None


def get_attempts(proxy, group):
    attempts = read_records(proxy.directory, "attempt")
    return [
        attempt
        for attempt in attempts
        if attempt["model_alias"] == group and attempt["settlement_state"] != "refused"
    ]


def wait_until_settled(proxy):
    def is_settled():
        budget = proxy.client.get("/api/config/budget", headers=ADMIN).json()["data"]
        return get_fields(budget, "held", "pending") == ("0", "0")

    wait_until(is_settled)


@pytest.mark.parametrize("query", ["", "?model=smart"])
def test_one_hundred_responses_stop_at_the_budget(proxy, upstream, query):
    upstream.response_count = 0
    recorded_count = len(get_attempts(proxy, "smart"))
    arguments = proxy, f"/v1/responses{query}", f"sk-a{len(query)}", CREATE | {"model": "smart"}
    assert run_turns(*arguments, 100) == (8, "budget_exceeded")
    assert run_turns(*arguments, 1) == (0, "budget_exceeded")
    assert upstream.response_count == 8
    wait_until_settled(proxy)
    costs = [attempt["cost_usd"] for attempt in get_attempts(proxy, "smart")[recorded_count:]]
    assert costs == ["0.06"] * 8


def test_pass_through_socket_stops_at_the_budget(proxy):
    message = CREATE | {"model": "gpt-5"}
    result = run_turns(proxy, "/openai_passthrough/v1/responses", "sk-f", message, 100)
    assert result == (8, "budget_exceeded")
    wait_until_settled(proxy)
    assert [attempt["cost_usd"] for attempt in get_attempts(proxy, "gpt-5")] == ["0.06"] * 8


def test_realtime_responses_use_the_deployment_price(proxy):
    message = {"type": "response.create", "response": {"max_output_tokens": OUTPUT_TOKENS}}
    result = run_turns(proxy, "/v1/realtime?model=voice", "sk-b", message, 100)
    assert result == (4, "budget_exceeded")
    wait_until_settled(proxy)
    assert [attempt["cost_usd"] for attempt in get_attempts(proxy, "voice")] == ["0.12"] * 4


def test_response_that_litellm_fetches_over_http_is_recorded_once(proxy):
    message = CREATE | {"model": "claude", "max_output_tokens": 50}
    assert run_turns(proxy, "/v1/responses", "sk-c", message, 3) == (3, None)
    wait_until_settled(proxy)
    attempts = get_attempts(proxy, "claude")
    states = [get_fields(attempt, "attempt_scope", "settlement_state") for attempt in attempts]
    assert states == [("upstream_call", "settled")] * 3
    assert len({attempt["tenant"] for attempt in attempts}) == 1


def test_live_session_stops_at_the_budget(proxy):
    message = {"type": "session.start", "session": {"model": "live"}}
    assert run_turns(proxy, "/v1/live/sessions", "sk-d", message, 1) == (0, "budget_exceeded")
    wait_until_settled(proxy)
    costs = [Decimal(attempt["cost_usd"]) for attempt in get_attempts(proxy, "live")]
    assert Decimal("0.475") < sum(costs) < Decimal("0.525")


def test_litellm_session_cost_is_not_recorded(proxy):
    run_turns(proxy, "/v1/responses", "sk-e", CREATE | {"model": "smart"}, 1)
    wait_until_settled(proxy)
    attempts = read_records(proxy.directory, "attempt")
    assert "litellm_other" not in {attempt["endpoint_family"] for attempt in attempts}
