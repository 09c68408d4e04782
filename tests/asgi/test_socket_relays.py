"""Apps that relay a socket with one task for each direction, which may outlive the app's call."""

import asyncio
import json

from tests.asgi.harness import get_fields
from tests.sidecar.test_sockets import CREATE, CREATED, PRICE, build_done_event

POLICY = {"prices": {"m": PRICE}}
ACCEPT = {"type": "websocket.accept"}


def build_send_message(content):
    return {"type": "websocket.send", "text": json.dumps(content)}


async def open_socket(harness):
    """Open a WebSocket on which every `receive` returns a `response.create` event."""

    async def receive():
        return {"type": "websocket.receive", "text": json.dumps(CREATE)}

    async def send(message):
        pass

    scope = {"type": "websocket", "path": "/v1/realtime", "query_string": b"model=m"}
    await harness.app(scope | {"headers": [(b"authorization", b"Bearer sk-alice")]}, receive, send)


async def get_settled_totals(harness):
    return get_fields(await harness.wait_for_settled_budget(), "spent", "pending")


async def test_a_message_admitted_as_the_app_returns_leaves_no_reservation(create_harness):
    receive_tasks = []

    async def app(scope, receive, send):
        await send(ACCEPT)
        receive_tasks.append(asyncio.create_task(receive()))
        await asyncio.sleep(0)

    harness = create_harness(lambda provider: app, policy=POLICY, budget_total=5)
    await open_socket(harness)
    message = await receive_tasks[0]
    assert await get_settled_totals(harness) == ("0", "0")
    assert message["type"] == "websocket.disconnect"


async def test_responses_that_are_relayed_after_the_app_has_ended_leave_no_reservation(
    create_harness,
):
    sends = []

    async def app(scope, receive, send):
        await send(ACCEPT)
        sends.append(send)

    harness = create_harness(lambda provider: app, policy=POLICY, budget_total=5)
    await open_socket(harness)
    await sends[0](build_send_message(CREATED))
    assert await get_settled_totals(harness) == ("0", "1")


async def test_a_socket_opens_where_authorize_reads_what_only_http_requests_have(create_harness):
    def authorize(connection):
        return connection.state.tenant

    async def app(scope, receive, send):
        await send(ACCEPT)
        await send(build_send_message(CREATED))
        await send(build_send_message(build_done_event()))

    harness = create_harness(
        lambda provider: app, policy=POLICY, budget_total=5, authorize=authorize
    )
    await open_socket(harness)
    assert await get_settled_totals(harness) == ("0.06", "0")
