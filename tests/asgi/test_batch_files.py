"""A batch reserves the estimate of its requests, whether they were uploaded or inline."""

import json
import tracemalloc
from decimal import Decimal

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from payonce import PayOnceMiddleware
from payonce.runtime.provider import close_all
from tests.asgi.harness import get_fields
from tests.asgi.test_jobs import FILE_BATCH_BODY, POLICY, build_batch_status
from tests.support import build_auth_headers, build_chat_body

FORM = {"content-type": "multipart/form-data; boundary=x"}
GEMINI_BATCH_PATH = "/v1beta/models/m:batchGenerateContent"
GEMINI_REQUEST = {
    "request": {
        "contents": [{"parts": [{"text": "Hi"}]}],
        "generationConfig": {"maxOutputTokens": 1000},
    }
}


def build_batch_line(text="Hello", **fields):
    """Return one JSONL request whose estimate is slightly over $0.01."""
    body = build_chat_body(text, **{"model": "m", "max_tokens": 1000, **fields})
    item = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(item).encode() + b"\n"


class MockBatchProvider:
    """Accepts uploads and starts batches. `poll` is the response to every GET."""

    def __init__(self, poll=None):
        self.received_bytes, self.batch_count, self._poll_response = 0, 0, poll

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        async for chunk in request.stream():
            self.received_bytes += len(chunk)
        response = JSONResponse(self._build_response(request))
        if "br" in request.headers["accept-encoding"]:
            response = Response(b"\x1b\x03", headers={"content-encoding": "br"})
        await response(scope, receive, send)

    def _build_response(self, request):
        path = request.url.path
        if request.method == "GET":
            return self._poll_response
        if path.endswith("/parts"):
            return {"id": "part_1", "object": "upload.part"}
        if path.endswith("/complete"):
            return {"id": "upload_1", "object": "upload", "file": {"id": "file-1"}}
        if path.startswith("/upload/"):
            return {"file": {"name": "files/f1"}}
        if path.endswith("/files"):
            return {"id": "file-1", "object": "file"}
        self.batch_count += 1
        return (
            {"name": "batches/b1"}
            if path == GEMINI_BATCH_PATH
            else {"id": "b1", "status": "validating"}
        )


@pytest.fixture
def create_batch_harness(create_harness):
    def build(host, **settings):
        harness = create_harness(
            lambda provider: host, policy=POLICY, budget_per_tenant=2, **settings
        )
        harness.client.headers.update(
            {"accept-encoding": "gzip, br", **build_auth_headers("sk-alice")}
        )
        return harness

    return build


async def upload_file(harness, content, path="/v1/files"):
    files = {"file": ("batch.jsonl", content)}
    (await harness.client.post(path, files=files, data={"purpose": "batch"})).raise_for_status()


async def iter_chunks(content, size):
    for start in range(0, len(content), size):
        yield content[start : start + size]


async def get_pending_amount(harness):
    return Decimal((await harness.get_budget())["pending"])


async def test_file_batches_stop_at_the_budget_until_their_usage_is_reported(create_batch_harness):
    host = MockBatchProvider(build_batch_status("completed", 10_000, 1000, 100))
    harness = create_batch_harness(host)
    await upload_file(harness, (build_batch_line() * 100).rstrip())
    close_all()
    statuses = [(await harness.post(FILE_BATCH_BODY, "/v1/batches")).status_code for _ in range(2)]
    assert (statuses, host.batch_count) == ([200, 402], 1)
    assert 1 < await get_pending_amount(harness) < Decimal("1.1")
    await harness.client.get("/v1/batches/b1")
    assert get_fields(await harness.get_budget(), "spent", "pending") == ("0.02", "0")
    assert (await harness.post(FILE_BATCH_BODY, "/v1/batches")).status_code == 200


async def test_a_line_with_an_unpaired_surrogate_is_reserved(create_batch_harness):
    harness = create_batch_harness(MockBatchProvider())
    await upload_file(harness, build_batch_line("cut \ud83d") * 300)
    assert (await harness.post(FILE_BATCH_BODY, "/v1/batches")).status_code == 402


@pytest.mark.parametrize(("pattern", "status"), [("m", 402), ("other", 200)])
async def test_a_budget_for_one_model_covers_a_batch_of_its_requests(
    create_batch_harness, pattern, status
):
    harness = create_batch_harness(MockBatchProvider())
    rule = {"per": "tenant", "model": pattern, "limit": "0.5"}
    (await harness.request_admin("PUT", "/api/config/budget", json=rule)).raise_for_status()
    await upload_file(harness, build_batch_line() * 100)
    assert (await harness.post(FILE_BATCH_BODY, "/v1/batches")).status_code == status


async def test_a_poll_without_a_model_is_priced_by_the_model_in_the_file(create_batch_harness):
    harness = create_batch_harness(
        MockBatchProvider(build_batch_status("completed", 10_000, 1000, 100) | {"model": None})
    )
    await upload_file(harness, build_batch_line() * 100)
    await harness.post(FILE_BATCH_BODY, "/v1/batches")
    await harness.client.get("/v1/batches/b1")
    assert get_fields(await harness.get_budget(), "spent", "pending") == ("0.02", "0")


async def test_a_batch_with_no_completed_request_releases_its_reservation(create_batch_harness):
    harness = create_batch_harness(
        MockBatchProvider({"id": "b1", "status": "failed", "request_counts": {"completed": 0}})
    )
    await upload_file(harness, build_batch_line() * 100)
    await harness.post(FILE_BATCH_BODY, "/v1/batches")
    await harness.client.get("/v1/batches/b1")
    assert get_fields(await harness.get_budget(), "spent", "pending") == ("0", "0")


@pytest.mark.parametrize("final_fields", [{"status": "completed"}, {"output_file_id": "file-2"}])
async def test_counts_that_a_gateway_filled_with_zeros_do_not_make_a_batch_free(
    create_batch_harness, final_fields
):
    counts = {"total": 0, "completed": 0, "failed": 0}
    harness = create_batch_harness(
        MockBatchProvider(
            {"id": "b1", "status": "cancelled", "request_counts": counts} | final_fields
        )
    )
    await upload_file(harness, build_batch_line() * 100)
    await harness.post(FILE_BATCH_BODY, "/v1/batches")
    await harness.client.get("/v1/batches/b1")
    assert await get_pending_amount(harness) > 1


async def test_a_part_that_passes_two_middleware_layers_is_estimated_once(create_harness):
    def wrap_twice(provider, options):
        return PayOnceMiddleware(PayOnceMiddleware(MockBatchProvider(), **options), **options)

    harness = create_harness(around=wrap_twice, policy=POLICY, budget_total=5)
    await upload_file(harness, build_batch_line() * 100, "/v1/uploads/upload_1/parts")
    await harness.post({"part_ids": ["part_1"]}, "/v1/uploads/upload_1/complete")
    await harness.post(FILE_BATCH_BODY, "/v1/batches")
    assert 1 < await get_pending_amount(harness) < Decimal("1.1")


@pytest.mark.parametrize("size", [1, 7, 1000])
async def test_the_estimate_does_not_depend_on_the_chunk_size(create_batch_harness, size):
    host = MockBatchProvider()
    harness = create_batch_harness(host)
    malformed_lines = (
        b'[1]\n{"cut\n\xff\x00\n{"body": 3}\n'
        + build_batch_line(max_tokens="many")
        + build_batch_line(messages=3)
    )
    content = (
        b"\xef\xbb\xbf"
        + build_batch_line()
        + malformed_lines
        + b" "
        + build_batch_line().replace(b"\n", b"\r\n")
        + build_batch_line()[:-1]
    )
    await harness.client.post("/v1/files", content=iter_chunks(content, size), headers=FORM)
    assert host.received_bytes == len(content)
    await harness.post(FILE_BATCH_BODY, "/v1/batches")
    assert Decimal("0.03") < await get_pending_amount(harness) < Decimal("0.045")


@pytest.mark.parametrize("content", [b"%PDF-1.7", build_batch_line(model="unpriced")])
async def test_a_file_that_cannot_be_priced_refuses_nothing(create_batch_harness, content):
    harness = create_batch_harness(MockBatchProvider())
    await upload_file(harness, content)
    assert (await harness.post(FILE_BATCH_BODY, "/v1/batches")).status_code == 200
    assert harness.attempt["estimated_cost_usd"] is None


async def test_an_oversized_line_is_estimated_at_the_full_context_window(create_batch_harness):
    harness = create_batch_harness(MockBatchProvider(), max_request_bytes=100_000)
    content = build_batch_line() + build_batch_line("word " * 4_000_000)
    await upload_file(harness, b"")
    tracemalloc.start()
    await harness.client.post("/v1/files", content=iter_chunks(content, 65_536), headers=FORM)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(content) / 4
    await harness.post(FILE_BATCH_BODY, "/v1/batches")
    assert Decimal("0.2") < await get_pending_amount(harness) < Decimal("0.3")


async def test_the_parts_of_a_large_file_add_up(create_batch_harness):
    harness = create_batch_harness(MockBatchProvider())
    for _ in range(2):
        await upload_file(harness, build_batch_line() * 100, "/v1/uploads/upload_1/parts")
    await harness.post({"part_ids": ["part_1"]}, "/v1/uploads/upload_1/complete")
    assert (await harness.post(FILE_BATCH_BODY, "/v1/batches")).status_code == 402


async def test_requests_without_a_model_are_priced_by_the_model_of_the_batch(create_batch_harness):
    harness = create_batch_harness(MockBatchProvider())
    content = (json.dumps(GEMINI_REQUEST) + "\n").encode() * 100
    await harness.client.post("/upload/v1beta/files?upload_id=u1", content=content)
    body = {"batch": {"input_config": {"file_name": "files/f1"}}}
    assert [(await harness.post(body, GEMINI_BATCH_PATH)).status_code for _ in range(2)] == [
        200,
        402,
    ]
    assert 1 < await get_pending_amount(harness) < Decimal("1.1")


async def test_an_inline_gemini_batch_is_pending_until_a_poll_returns_its_results(
    create_batch_harness,
):
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100}
    results = [{"response": {"usageMetadata": usage}}] * 2 + [{"error": {"code": 3}}]
    output = {"inlinedResponses": {"inlinedResponses": results}}
    harness = create_batch_harness(
        MockBatchProvider({"name": "batches/b1", "done": True, "response": output})
    )
    body = {"batch": {"inputConfig": {"requests": {"requests": [GEMINI_REQUEST] * 100}}}}
    assert [(await harness.post(body, GEMINI_BATCH_PATH)).status_code for _ in range(2)] == [
        200,
        402,
    ]
    await harness.client.get("/v1beta/batches/b1")
    assert get_fields(await harness.get_budget(), "spent", "pending") == ("0.004", "0")
