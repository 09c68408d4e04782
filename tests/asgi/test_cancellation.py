"""A request may be cancelled in any event loop iteration, even during a store write."""

import asyncio
import itertools
import json
from functools import partial

import anyio
import pytest
from starlette.requests import Request

from tests.asgi.harness import build_one_dollar_request, call_app, create_static_app
from tests.asgi.test_batch_files import build_batch_line, upload_file
from tests.asgi.test_jobs import FILE_BATCH_BODY, POLICY


async def discard_message(message):
    pass


async def cancel_after_iterations(iteration_count, function, cancel_method="task"):
    """Return whether `function` was still running. A cancel scope also cancels later awaits."""
    scope = anyio.CancelScope()

    async def run_in_scope():
        with scope:
            await function()

    task = asyncio.create_task(run_in_scope())
    for _ in range(iteration_count):
        await asyncio.sleep(0)
    was_running = not task.done()
    (task if cancel_method == "task" else scope).cancel()
    await asyncio.wait([task])
    return was_running


@pytest.mark.parametrize("cancel_method", ["task", "scope"])
async def test_cancellation_keeps_the_budget_and_cache_consistent_with_the_ledger(
    create_harness, cancel_method
):
    harness = create_harness(budget_total=1000)
    await harness.post(build_one_dollar_request("Start the worker"))
    bodies = []
    for iteration_count in itertools.count(1):
        bodies.append(build_one_dollar_request(f"After {iteration_count} iterations"))
        if not await cancel_after_iterations(
            iteration_count,
            lambda: call_app(harness.app, bodies[-1], discard_message),
            cancel_method,
        ):
            break
    for body in bodies:
        await call_app(harness.app, body, discard_message)

    budget = await harness.wait_for_settled_budget()
    costs = [float(cost or 0) for cost in harness.read_column("attempt", "cost_usd")]
    assert float(budget["spent"]) == pytest.approx(sum(costs))
    hit_entry_ids = {
        each["entry_id"] for each in harness.read_records("delivery") if each["outcome"] == "hit"
    }
    assert hit_entry_ids and hit_entry_ids <= set(harness.read_column("entry", "entry_id"))


async def test_a_batch_that_was_started_is_settled_by_its_poll(create_harness):
    numbers = itertools.count()
    batch_ids = []

    async def host(scope, receive, send):
        if scope["path"] == "/v1/files":
            await Request(scope, receive).body()
            response = {"id": "file-1"}
        elif scope["method"] == "POST":
            batch_ids.append(f"b{next(numbers)}")
            response = {"id": batch_ids[-1], "status": "validating"}
        else:
            response = {"id": scope["path"].rpartition("/")[2], "status": "failed"}
            response["request_counts"] = {"completed": 0}
        await create_static_app(json.dumps(response).encode())(None)(scope, receive, send)

    harness = create_harness(lambda provider: host, policy=POLICY, budget_total=1000)
    await upload_file(harness, build_batch_line())
    start = partial(call_app, harness.app, FILE_BATCH_BODY, discard_message, path="/v1/batches")
    for iteration_count in itertools.count(1):
        if not await cancel_after_iterations(iteration_count, start):
            break
    assert (await harness.wait_for_settled_budget())["pending"] != "0"
    for batch_id in batch_ids:
        await harness.client.get(f"/v1/batches/{batch_id}")
    assert (await harness.get_budget())["pending"] == "0"
