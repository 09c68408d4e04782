"""An asynchronous job is settled by the poll that reports its usage."""

import json
from decimal import Decimal

import pytest
from starlette.responses import Response

import payonce
from payonce.runtime.provider import close_all
from tests.asgi.harness import get_fields
from tests.asgi.proxies import create_provider_client
from tests.support import build_auth_headers, build_chat_body

pytestmark = pytest.mark.slow

PRICE = {
    "input_cost_per_token": "2e-6",
    "output_cost_per_token": "20e-6",
    "input_cost_per_token_batches": "1e-6",
    "output_cost_per_token_batches": "10e-6",
    "input_cost_per_token_above_200k_tokens_batches": "3e-6",
}
POLICY = {"prices": {"m": PRICE}}
FILE_BATCH_BODY = {"input_file_id": "file-1", "endpoint": "/v1/responses"}
MAX_COST = {"x-payonce-max-cost": "1"}
ANTHROPIC_BATCH_PATH = "/v1/messages/batches"


def create_sequence_app(*responses):
    remaining = [
        response if isinstance(response, str) else json.dumps(response) for response in responses
    ]

    async def app(scope, receive, send):
        await Response(remaining.pop(0) if len(remaining) > 1 else remaining[0])(
            scope, receive, send
        )

    return lambda provider: app


def build_batch_status(status, input_tokens, output_tokens, completed):
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    counts = {"completed": completed}
    return {"id": "b1", "model": "m", "status": status, "usage": usage, "request_counts": counts}


def build_inline_batch(count):
    params = build_chat_body(model="m", max_tokens=1000)
    return {"requests": [{"custom_id": f"{n}", "params": params} for n in range(count)]}


def build_result_line(input_tokens):
    usage = {"input_tokens": input_tokens, "output_tokens": 100}
    message = {"model": "m", "stop_reason": "end_turn", "usage": usage}
    return json.dumps({"result": {"type": "succeeded", "message": message}}) + "\n"


async def test_a_finished_batch_counts_once_at_the_price_of_its_short_prompts(create_harness):
    responses = (
        build_batch_status("validating", 0, 0, 0),
        build_batch_status("in_progress", 500, 50, 1),
    )
    host = create_sequence_app(
        *responses, build_batch_status("completed", 1_000_000, 100_000, 1000)
    )
    harness = create_harness(host, policy=POLICY, budget_total=2)
    await harness.post(FILE_BATCH_BODY, "/v1/batches", headers=MAX_COST)
    for spent in ("0", "2", "2"):
        await harness.client.get("/v1/batches/b1", headers=build_auth_headers("sk-alice"))
        assert (await harness.get_budget())["spent"] == spent
    assert harness.read_column("reconciliation", "cost_usd") == ["2"]
    assert (await harness.post(FILE_BATCH_BODY, "/v1/batches", headers=MAX_COST)).status_code == 402


@pytest.mark.parametrize(
    "final_status",
    [
        build_batch_status("completed", 0, 0, 9),
        build_batch_status("completed", 9, 9, 9) | {"model": "x"},
    ],
)
async def test_a_batch_with_no_real_usage_or_no_price_stays_pending(create_harness, final_status):
    harness = create_harness(
        create_sequence_app({"id": "b1", "status": "validating"}, final_status),
        policy=POLICY,
        budget_total=2,
    )
    await harness.post(FILE_BATCH_BODY, "/v1/batches", headers=MAX_COST)
    await harness.client.get("/v1/batches/b1", headers=build_auth_headers("sk-alice"))
    assert (harness.attempt["settlement_state"], harness.read_records("reconciliation")) == (
        "pending",
        [],
    )


@pytest.mark.parametrize(
    ("results", "cost"),
    [(build_result_line(150_000) * 2 + build_result_line(300_000), "1.203"), ("", "0")],
    ids=["one long prompt", "none succeeded"],
)
async def test_an_inline_batch_is_pending_until_its_results_are_fetched(
    create_harness, results, cost
):
    errored = json.dumps({"result": {"type": "errored", "error": {}}})
    host = create_sequence_app({"id": "b1", "processing_status": "in_progress"}, results + errored)
    harness = create_harness(host, policy=POLICY, budget_total=2)
    assert (await harness.post(build_inline_batch(200), ANTHROPIC_BATCH_PATH)).status_code == 402
    assert (await harness.post(build_inline_batch(100), ANTHROPIC_BATCH_PATH)).status_code == 200
    assert 1 < Decimal((await harness.get_budget())["pending"]) < Decimal("1.1")
    await harness.client.get(
        f"{ANTHROPIC_BATCH_PATH}/b1/results", headers=build_auth_headers("sk-alice")
    )
    assert get_fields(await harness.get_budget(), "spent", "pending") == (cost, "0")


async def test_a_background_job_keeps_its_deployments_own_price(create_harness):
    deployment_prices = {"input_cost_per_token": 0, "output_cost_per_token": Decimal("0.00002")}

    def create_app(provider):
        async def app(scope, receive, send):
            if scope["method"] == "GET":
                await provider(scope, receive, send)
                return
            body = json.loads((await receive())["body"])
            attempt = payonce.attempt(body, provider="openai", prices=deployment_prices)
            async with create_provider_client(provider) as client, attempt as call:
                response = await client.post(scope["path"], json=call.body)
                call.finish(response.status_code, response.content)
            await Response(response.content)(scope, receive, send)

        return app

    harness = create_harness(create_app, budget_total=5)
    harness.provider.script(output_tokens=1000)
    job = await harness.post({"model": "gpt-5", "input": "Hi", "background": True}, "/v1/responses")
    close_all()
    await harness.client.get(
        f"/v1/responses/{job.json()['id']}", headers=build_auth_headers("sk-alice")
    )
    assert harness.read_column("reconciliation", "cost_usd") == ["0.02"]


async def test_a_bulk_release_from_the_console_leaves_a_running_job_to_its_poll(create_harness):
    queued = {"id": "resp_1", "model": "m", "status": "queued"}
    usage = {"input_tokens": 50_000, "output_tokens": 80_000}
    harness = create_harness(
        create_sequence_app(queued, queued | {"status": "completed", "usage": usage}), policy=POLICY
    )
    body = {"model": "m", "input": "Hello", "background": True, "max_output_tokens": 100_000}
    await harness.post(body, "/v1/responses")
    release = {"attemptIds": [harness.attempt["attempt_id"]]}
    response = await harness.request_admin("POST", "/payonce/console/release", json=release)
    assert response.json()["data"] == {"released": 0, "runningJobs": 1}
    await harness.client.get("/v1/responses/resp_1", headers=build_auth_headers("sk-alice"))
    assert (await harness.get_budget())["spent"] == "1.7"
