"""Batches of each endpoint, and batches whose input did not pass through payonce."""

import gzip
import json
from decimal import Decimal

import pytest

import payonce
from tests.asgi.harness import get_fields
from tests.asgi.test_batch_files import (
    FORM,
    MockBatchProvider,
    build_batch_line,
    create_batch_harness,
    get_pending_amount,
    upload_file,
)
from tests.asgi.test_jobs import FILE_BATCH_BODY, POLICY, build_batch_status
from tests.redis_server import RedisServer
from tests.support import build_auth_headers, read_records

__all__ = ["create_batch_harness"]

BATCHES = "/v1/batches"
VIDEO = {"model": "sora-2", "prompt": "A cat", "seconds": "4"}
UNKNOWN_INPUTS = {
    BATCHES: FILE_BATCH_BODY,
    "/v1/batch/jobs": {"endpoint": "/v1/embeddings", "model": "m", "input_files": ["file-2"]},
    "/v1/projects/p/locations/l/batchPredictionJobs": {"model": "m", "inputConfig": {}},
    "/model-invocation-job": {"modelId": "m", "inputDataConfig": {}},
    "/v1beta/models/m:batchGenerateContent": {"batch": {"inputConfig": {"fileName": "files/f2"}}},
}


def build_line(url, body):
    return json.dumps({"custom_id": "1", "method": "POST", "url": url, "body": body}) + "\n"


async def start_batch(harness, max_cost=None, body=FILE_BATCH_BODY, path=BATCHES):
    return await harness.post(
        body, path, headers={"x-payonce-max-cost": max_cost} if max_cost else {}
    )


@pytest.mark.parametrize("path", UNKNOWN_INPUTS)
async def test_an_unknown_input_is_refused_unless_the_header_states_a_cost(
    create_batch_harness, path
):
    host = MockBatchProvider()
    harness = create_batch_harness(host)
    refused = await start_batch(harness, None, UNKNOWN_INPUTS[path], path)
    assert (refused.status_code, host.batch_count) == (402, 0)
    assert "X-PayOnce-Max-Cost" in refused.text
    responses = [await start_batch(harness, "0.75", UNKNOWN_INPUTS[path], path) for _ in range(3)]
    assert [response.status_code for response in responses] == [200, 200, 402]
    assert await get_pending_amount(harness) == Decimal("1.5")


@pytest.mark.parametrize("settings", [{}, {"mode": "observe", "budget_total": 1}])
async def test_an_unknown_input_is_forwarded_where_no_budget_is_enforced(create_harness, settings):
    harness = create_harness(lambda provider: MockBatchProvider(), **settings)
    harness.client.headers["accept-encoding"] = "gzip"
    assert (await start_batch(harness)).status_code == 200


async def test_reported_usage_replaces_the_stated_cost(create_batch_harness):
    harness = create_batch_harness(
        MockBatchProvider(build_batch_status("completed", 10_000, 1000, 100))
    )
    await start_batch(harness, "1.5")
    await harness.client.get(f"{BATCHES}/b1")
    assert get_fields(await harness.get_budget(), "spent", "pending") == ("0.02", "0")


def test_the_attempt_api_takes_the_stated_cost_as_a_parameter(tmp_path):
    settings = payonce.Settings(dir=tmp_path, budget_total=1)
    options = {"provider": "openai", "family": "batches"}
    with payonce.request(FILE_BATCH_BODY, family="batches", settings=settings):
        with pytest.raises(payonce.Refused, match="did not pass through payonce"):
            payonce.attempt(FILE_BATCH_BODY, **options).__enter__()
        with payonce.attempt(FILE_BATCH_BODY, **options, max_cost="0.6") as call:
            call.finish(200, {"id": "b1", "status": "validating"})
    assert read_records(tmp_path, "attempt", at_least=2)[-1]["exposure_usd"] == "0.6"


async def test_the_stated_cost_cannot_lower_an_estimate(create_batch_harness):
    harness = create_batch_harness(MockBatchProvider())
    await upload_file(harness, build_batch_line() * 100)
    await start_batch(harness, "0.01")
    assert await get_pending_amount(harness) > 1


async def test_one_unknown_file_among_known_ones_is_refused(create_batch_harness):
    harness = create_batch_harness(MockBatchProvider())
    await upload_file(harness, build_batch_line())
    body = {"endpoint": "/v1/chat/completions", "input_files": ["file-1", "file-2"]}
    assert (await start_batch(harness, None, body, "/v1/batch/jobs")).status_code == 402


async def test_a_compressed_upload_is_an_unknown_input(create_batch_harness):
    harness = create_batch_harness(MockBatchProvider())
    headers = FORM | {"content-encoding": "gzip"}
    await harness.client.post(
        "/v1/files", content=gzip.compress(build_batch_line() * 1000), headers=headers
    )
    assert (await start_batch(harness)).status_code == 402


@pytest.mark.parametrize("max_cost", ["0", "-1", "NaN", "$5", "1e9", "100000", "1, 2"])
async def test_an_invalid_stated_cost_is_rejected(create_batch_harness, max_cost):
    response = await start_batch(create_batch_harness(MockBatchProvider()), max_cost)
    assert (response.status_code, "X-PayOnce-Max-Cost must be" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("url", "body", "minimum", "maximum"),
    [
        ("/v1/videos", VIDEO, "0.4", "0.4"),
        ("/v1/videos", VIDEO | {"model": None}, "0.4", "0.4"),
        # 8,000 image tokens at the batch price of $20 a million.
        ("/v1/images/generations", {"model": "gpt-image-1", "prompt": "A cat"}, "0.16", "0.161"),
        ("/v1/audio/speech", {"model": "tts-1", "input": "a" * 1000}, "0.015", "0.015"),
        # 1,000 tokens at the batch price of $0.01 a million.
        ("/v1/embeddings", {"model": "text-embedding-3-small", "input": [7] * 995}, "1e-5", "1e-5"),
    ],
)
async def test_each_endpoint_is_reserved_at_its_own_price(
    create_batch_harness, url, body, minimum, maximum
):
    harness = create_batch_harness(MockBatchProvider())
    await upload_file(harness, build_line(url, body))
    await start_batch(harness)
    assert Decimal(minimum) <= await get_pending_amount(harness) <= Decimal(maximum)


@pytest.mark.parametrize(
    ("line_model", "batch_model"), [("sora-2", None), ("a-model-group", "sora-2")]
)
async def test_a_batch_of_one_hundred_videos_is_refused(
    create_batch_harness, line_model, batch_model
):
    host = MockBatchProvider()
    harness = create_batch_harness(host)
    await upload_file(harness, build_line("/v1/videos", VIDEO | {"model": line_model}) * 100)
    response = await start_batch(harness, body=FILE_BATCH_BODY | {"model": batch_model})
    assert (response.status_code, response.json()["error"]["estimate"]) == (402, "40")


@pytest.mark.parametrize(
    ("endpoint", "model", "output_tokens", "cost"),
    [
        ("/v1/images/generations", "gpt-image-1", 10_000, "0.2025"),
        ("/v1/images/edits", "gpt-image-1.5", 10_000, "0.1625"),
        ("/v1/embeddings", "text-embedding-3-small", 0, "0.00001"),
    ],
)
async def test_a_poll_is_priced_by_its_endpoint(
    create_batch_harness, endpoint, model, output_tokens, cost
):
    poll = build_batch_status("completed", 1000, output_tokens, 2) | {
        "endpoint": endpoint,
        "model": model,
    }
    harness = create_batch_harness(MockBatchProvider(poll))
    await start_batch(harness, "1")
    await harness.client.get(f"{BATCHES}/b1")
    assert get_fields(await harness.get_budget(), "spent", "pending") == (cost, "0")


@pytest.fixture(params=["disk", "redis"])
def empty_store_url(request, tmp_path_factory):
    if request.param == "disk":
        yield None
    else:
        with RedisServer(tmp_path_factory.mktemp("redis")) as server:
            yield server.url


@pytest.fixture
def create_harness_with_model_rule(empty_store_url, create_harness):
    def open_with_rule(host, pattern):
        policy = POLICY | {"budgets": [{"per": "tenant", "model": pattern, "limit": 2}]}
        harness = create_harness(lambda provider: host, policy=policy, redis_url=empty_store_url)
        harness.client.headers.update({"accept-encoding": "gzip", **build_auth_headers("sk-alice")})
        return harness

    return open_with_rule


async def test_an_unknown_input_without_a_model_counts_under_a_model_rule(
    create_harness_with_model_rule,
):
    harness = create_harness_with_model_rule(MockBatchProvider(), "gpt-5*")
    assert "did not pass through payonce" in (await start_batch(harness)).text
    responses = [await start_batch(harness, "0.75") for _ in range(3)]
    assert [response.status_code for response in responses] == [200, 200, 402]


async def test_a_known_input_is_not_limited_by_another_models_rule(create_harness_with_model_rule):
    harness = create_harness_with_model_rule(MockBatchProvider(), "gpt-5*")
    await upload_file(harness, build_batch_line() * 300)
    assert (await start_batch(harness)).status_code == 200


@pytest.mark.parametrize("pattern", ["m", "gpt-5*"])
async def test_a_settled_batch_without_a_model_counts_under_every_model_rule(
    create_harness_with_model_rule, pattern
):
    harness = create_harness_with_model_rule(
        MockBatchProvider(build_batch_status("completed", 500_000, 50_000, 100)), pattern
    )
    await start_batch(harness, "1.5")
    await harness.client.get(f"{BATCHES}/b1")
    refused = await start_batch(harness, "1.5")
    assert get_fields(refused.json()["error"], "spent", "pending") == ("1", "0")


class MockBatchProviderWithModel(MockBatchProvider):
    def _build_response(self, request):
        return super()._build_response(request) | {"model": "m"}


@pytest.mark.parametrize(("pattern", "expected_status"), [("m", 402), ("gpt-5*", 200)])
async def test_a_batch_counts_only_under_the_rule_for_the_model_in_its_response(
    create_harness_with_model_rule, pattern, expected_status
):
    harness = create_harness_with_model_rule(MockBatchProviderWithModel(), pattern)
    await start_batch(harness, "1.5")
    assert (await start_batch(harness, "1.5")).status_code == expected_status
