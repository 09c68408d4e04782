"""Concurrent responses on one WebSocket, and sessions that are billed by time."""

import json
from decimal import Decimal

import httpx
import openai
import pytest
from starlette.applications import Starlette
from starlette.routing import WebSocketRoute
from websockets.exceptions import ConnectionClosed

from payonce import PayOnceMiddleware, Settings
from payonce.asgi.sockets import responses
from payonce.testing import Clock, serve
from tests.asgi.harness import get_fields, write_policy
from tests.sidecar.test_sockets import (
    ALICE,
    CREATE,
    PRICE,
    REALTIME,
    build_done_event,
    connect_socket,
    exchange_messages,
    get_settled_totals,
    model,
    open_metered_app,
    open_middleware,
)
from tests.support import START_TIME, read_records

__all__ = ["model", "open_metered_app", "open_middleware"]

pytestmark = pytest.mark.slow

LIVE = "/v1/live/sessions"
TRANSCRIPT_EVENTS = "conversation.item.input_audio_transcription."
POLICY = {"prices": {"m": PRICE, "timed": {"input_cost_per_second": "0.01"}}}
SESSION = {"session": {"model": "timed"}}
START = {"type": "session.start", **SESSION}
STARTED = {"type": "session.started", **SESSION}
ERROR = {"type": "error", "error": {"type": "invalid_request_error"}}


@pytest.fixture
def policy_file(tmp_path):
    return write_policy(tmp_path, POLICY)


def build_create(model_name, **fields):
    return CREATE | {"model": model_name, "input": "Hi", "max_output_tokens": 10_000, **fields}


def build_created(response_id, **fields):
    return {"type": "response.created", "response": {"id": response_id}, **fields}


def build_completed(response_id, output_tokens, **fields):
    usage = {"input_tokens": 0, "output_tokens": output_tokens}
    response = {"id": response_id, "status": "completed", "usage": usage}
    return {"type": "response.completed", "response": response, **fields}


def build_report(seconds, event_type="session.usage.updated"):
    return {"type": event_type, "usage": {"seconds": seconds}}


def get_costs(directory, count):
    attempts = read_records(directory, "attempt", at_least=count)
    return sorted(get_fields(attempt, "model_id", "cost_usd") for attempt in attempts)


@pytest.mark.parametrize("has_stream_ids", [True, False])
def test_concurrent_responses_are_priced_by_their_own_models(
    open_metered_app, tmp_path, has_stream_ids
):
    first, second = ({"stream_id": name} if has_stream_ids else {} for name in "ab")
    exchange_messages(
        open_metered_app(budget_total=5),
        "/v1/responses",
        (build_create("gpt-5-nano", **first), build_created("r1", **first)),
        (build_create("gpt-5-pro", **second), build_created("r2", **second)),
        ({}, build_completed("r2", 10_000, **second), build_completed("r1", 1000, **first)),
    )
    assert get_costs(tmp_path, 2) == [("gpt-5-nano", "0.0004"), ("gpt-5-pro", "1.2")]


def test_a_stream_can_start_before_one_that_was_requested_earlier(open_metered_app, tmp_path):
    exchange_messages(
        open_metered_app(budget_total=5),
        "/v1/responses",
        (build_create("gpt-5-nano", stream_id="a"),),
        (build_create("gpt-5-pro", stream_id="b"), build_created("r2", stream_id="b")),
        ({}, ERROR | {"stream_id": "a"}, build_completed("r2", 10_000, stream_id="b")),
    )
    assert get_costs(tmp_path, 1) == [("gpt-5-pro", "1.2")]


def test_a_response_that_an_error_ended_is_released_when_the_next_starts(
    open_metered_app, tmp_path
):
    client = open_metered_app(budget_total=5)
    exchange_messages(
        client,
        "/v1/responses",
        (build_create("gpt-5-pro"), build_created("r1"), ERROR),
        (build_create("gpt-5-nano"), build_created("r2"), build_completed("r2", 1000)),
    )
    assert get_settled_totals(client) == ("0.0004", "0")


def test_an_error_about_another_event_keeps_the_reservation(open_metered_app):
    client = open_metered_app(budget_total=5)
    other_error = {"type": "error", "error": {"event_id": "append-1"}}
    exchange_messages(client, REALTIME, (CREATE | {"event_id": "create-1"}, other_error))
    assert Decimal(get_settled_totals(client)[1]) > 0


def test_pipelined_requests_stop_at_the_budget_and_the_admitted_ones_finish(
    open_metered_app, model
):
    client = open_metered_app(budget_per_tenant="20.5", budget_wait=0)
    with connect_socket(client, REALTIME) as websocket:
        websocket.recv(30)
        for _ in range(30):
            websocket.send(json.dumps(CREATE | {"reply_events": []}))
        errors = [json.loads(websocket.recv(30))["error"]["code"] for _ in range(10)]
        websocket.send(json.dumps({"reply_events": [build_created("r1"), build_done_event()] * 20}))
        events = [websocket.recv(30) for _ in range(40)]
        with pytest.raises(ConnectionClosed, match="1008"):
            websocket.recv(30)
    assert (errors, len(events), len(model.received_messages)) == (["budget_busy"] * 10, 40, 21)
    assert get_settled_totals(client) == ("1.2", "0")


@pytest.mark.parametrize("fields", [{"input": "cut \ud83d"}, {"top_p": float("nan")}])
def test_a_request_in_nonstandard_json_is_refused_before_the_app_receives_it(
    open_metered_app, model, fields
):
    client = open_metered_app(budget_total=1)
    (error,) = exchange_messages(client, "/v1/responses", (build_create("gpt-5-pro", **fields), {}))
    assert (error["error"]["code"], model.received_messages) == ("budget_exceeded", [])


def test_the_queue_of_requested_responses_is_bounded(open_middleware, model, monkeypatch):
    monkeypatch.setattr(responses, "MAX_QUEUED_RESPONSES", 2)
    (error,) = exchange_messages(
        open_middleware(model.app), REALTIME, (CREATE,), (CREATE,), (CREATE, {})
    )
    assert (error["error"]["code"], len(model.received_messages)) == ("too_many_responses", 2)


def test_a_live_session_costs_its_final_duration_and_its_delegated_responses(
    open_metered_app, tmp_path
):
    created = {"type": "response.created", "response": {"id": "r1", "model": "m"}}
    delegated = [
        {"type": "response.event", "delegation_id": "d1", "event": event}
        for event in (created, build_completed("r1", 100))
    ]
    decision = {"model": "m", "usage": {"input_tokens": 5, "output_tokens": 2}}
    decided = {"type": "decision.event", "event": {"decision": decision}}
    reports = build_report(20), build_report(45), build_report(100, "session.closed")
    client = open_metered_app(budget_total=5)
    exchange_messages(client, LIVE, (START, STARTED, *delegated, decided, *reports))
    assert get_settled_totals(client) == ("1.102", "0")
    families = {attempt["endpoint_family"] for attempt in read_records(tmp_path, "attempt")}
    assert families == {"openai_live", "openai_responses_socket"}


def test_a_live_session_is_closed_when_its_next_interval_does_not_fit(open_metered_app):
    client = open_metered_app(budget_per_tenant=1)
    reports = [({}, build_report(seconds)) for seconds in range(30, 600, 30)]
    *_, error, code = exchange_messages(client, LIVE, (START, STARTED), *reports)
    assert (error["error"]["code"], code) == ("budget_exceeded", 1008)
    assert get_settled_totals(client) == ("0.9", "0")


def test_a_live_session_whose_first_interval_does_not_fit_never_starts(open_metered_app, model):
    error, code = exchange_messages(
        open_metered_app(budget_per_tenant="0.2"), LIVE, (START, STARTED, {})
    )
    assert (error["error"]["code"], code, model.received_messages) == ("budget_exceeded", 1008, [])


def test_transcription_that_is_priced_by_duration_stops_at_the_budget(open_metered_app):
    client = open_metered_app(budget_per_tenant=1)
    settings = {"input": {"transcription": {"model": "timed"}}}
    created = {"type": "session.created", "session": {"type": "transcription", "audio": settings}}
    item = {"type": f"{TRANSCRIPT_EVENTS}delta"}, build_report(25, f"{TRANSCRIPT_EVENTS}completed")
    exchanges = [({}, event) for event in (created, *item * 9)]
    *_, error, code = exchange_messages(client, "/v1/realtime?model=timed", *exchanges)
    assert (error["error"]["code"], code) == ("budget_exceeded", 1008)
    spent, pending = get_settled_totals(client)
    assert (Decimal("0.75") <= Decimal(spent) < 1, pending) == (True, "0")


@pytest.mark.parametrize(
    ("path", "first_event"),
    [
        (LIVE, STARTED),
        ("/v1/realtime/translations?model=timed", {"type": "session.created", **SESSION}),
        ("/v1/realtime?model=timed", {"type": "session.created", **SESSION}),
        ("/v1/realtime?model=timed&intent=transcription", {"type": f"{TRANSCRIPT_EVENTS}delta"}),
    ],
)
def test_a_silent_session_is_stopped_by_the_clock(model, policy_file, tmp_path, path, first_event):
    clock = Clock(START_TIME)
    settings = Settings(dir=tmp_path, policy_file=policy_file, budget_per_tenant="0.5")
    app = PayOnceMiddleware(model.app, settings=settings, clock=clock)
    with serve(app) as url, connect_socket(httpx.Client(base_url=url), path) as websocket:
        websocket.recv(30)
        websocket.send(json.dumps({"reply_events": [first_event]}))
        websocket.recv(30)
        clock.advance(31)
        assert json.loads(websocket.recv(30))["error"]["code"] == "budget_exceeded"
    attempt = read_records(tmp_path, "attempt", at_least=1)[0]
    assert get_fields(attempt, "cost_usd", "usage_source") == ("0.31", "measured")


def test_the_openai_sdk_runs_a_live_session_at_the_table_price(open_middleware, tmp_path):
    async def run_session(websocket):
        await websocket.accept()
        session = (await websocket.receive_json())["session"]
        await websocket.send_json({"type": "session.started", "session": session})
        await websocket.send_json(build_report(600, "session.closed"))
        await websocket.close()

    client = open_middleware(Starlette(routes=[WebSocketRoute(LIVE, run_session)]), budget_total=5)
    url = f"ws://{client.base_url.host}:{client.base_url.port}/v1"
    with openai.OpenAI(websocket_base_url=url, api_key=ALICE).live.connect() as connection:
        connection.send({"type": "session.start", "session": {"model": "gpt-live-1"}})
        assert [event.type for event in connection] == ["session.started", "session.closed"]
    assert get_settled_totals(client) == ("0.5", "0")
