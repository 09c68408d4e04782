"""Paid routes that are never cached: each is recorded, and refused once its budget is spent."""

import base64
import json
import struct

import pytest

from tests.asgi.harness import create_static_app, get_fields
from tests.support import build_auth_headers

pytestmark = pytest.mark.slow

TOKENS = {"input_cost_per_token": "0.001", "output_cost_per_token": "0.002"}
POLICY = {
    "prices": {
        "m": TOKENS | {"max_output_tokens": 100},
        "a.m": TOKENS | {"max_output_tokens": 100},
        "draws": {"input_cost_per_token": "1e-5", "output_cost_per_image_token": "1e-4"},
        "dall-e-9": {"output_cost_per_image": "0.04"},
        "tts-9": {"input_cost_per_character": "0.01"},
        "whisper-9": {"input_cost_per_second": "0.001"},
        "films": {"output_cost_per_second": "0.1"},
    }
}
MESSAGES = [{"role": "user", "content": "Hi"}]
VERTEX = "/v1/projects/p/locations/global/publishers"
BILLED = {"billed_units": {"input_tokens": 10, "output_tokens": 5}}


def encode_json_lines(*events, template=b"%s\n"):
    return b"".join(template % json.dumps(event).encode() for event in events)


def encode_sse(*events):
    return encode_json_lines(*events, template=b"data: %s\n\n")


def encode_event_stream(*events):
    head = b"\x0d:message-type\x07\x00\x05event"
    stream = b""
    for event in events:
        payload = encode_json_lines({"bytes": base64.b64encode(encode_json_lines(event)).decode()})
        prelude = struct.pack(">III", 16 + len(head) + len(payload), len(head), 0)
        stream += prelude + head + payload + bytes(4)
    return stream


METRICS = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 10, "outputTokenCount": 5}}
# The request, the response (None for the mock provider's default) and its cost.
ROUTES = {
    "/v1/images/generations": ({"model": "draws", "prompt": "A cat"}, None, "0.0006"),
    "/v1/images/edits": ({"model": "dall-e-9", "prompt": "A cat", "n": 2}, None, "0.08"),
    "/v1/audio/speech": ({"model": "tts-9", "input": "Hello"}, None, "0.05"),
    "/v1/responses/compact": ({"model": "m", "input": "Hi"}, None, "0.02"),
    f"{VERTEX}/anthropic/models/m:rawPredict": ({"messages": MESSAGES}, None, "0.02"),
    f"{VERTEX}/anthropic/models/m:streamRawPredict": (
        {"messages": MESSAGES, "stream": True},
        None,
        "0.02",
    ),
    f"{VERTEX}/google/models/m:predict": (
        {"instances": [{"content": "Hi"}]},
        encode_json_lines({"predictions": [{"embeddings": {"statistics": {"token_count": 10}}}]}),
        "0.01",
    ),
    "/v1beta/models/m:embedContent": (
        {"content": {"parts": [{"text": "Hi"}]}},
        encode_json_lines({"embedding": {}, "usageMetadata": {"promptTokenCount": 10}}),
        "0.01",
    ),
    "/model/a.m/invoke": ({"messages": MESSAGES, "max_tokens": 9}, None, "0.02"),
    "/llama/model/a.m/invoke": (
        {"prompt": "Hi"},
        encode_json_lines(
            {"generation": "Hi", "prompt_token_count": 10, "generation_token_count": 5}
        ),
        "0.02",
    ),
    "/model/a.m/invoke-with-response-stream": (
        {"prompt": "Hi"},
        encode_event_stream({"generation": "Hi"}, {"generation": "", **METRICS}),
        "0.02",
    ),
    "/v2/chat": (
        {"model": "m", "messages": MESSAGES, "stream": True},
        encode_sse({"type": "content-delta"}, {"type": "message-end", "delta": {"usage": BILLED}}),
        "0.02",
    ),
    "/v1/chat": (
        {"model": "m", "message": "Hi"},
        encode_json_lines({"text": "Hi", "meta": BILLED}),
        "0.02",
    ),
    "/v2/embed": ({"model": "m", "texts": ["Hi"]}, encode_json_lines({"meta": BILLED}), "0.01"),
    "/api/chat": (
        {"model": "m", "messages": MESSAGES},
        encode_json_lines(
            {"message": MESSAGES[0]}, {"done": True, "prompt_eval_count": 10, "eval_count": 5}
        ),
        "0.02",
    ),
    "/api/embed": (
        {"model": "m", "input": "Hi"},
        encode_json_lines({"prompt_eval_count": 10}),
        "0.01",
    ),
    "/completion": (
        {"prompt": "Hi"},
        encode_json_lines(
            {"model": "m", "content": "Hi", "tokens_evaluated": 10, "tokens_predicted": 5}
        ),
        "0.02",
    ),
    "/infill": (
        {"input_prefix": "Hi", "model": "m"},
        encode_sse({"content": "a"}, {"stop": True, "tokens_evaluated": 10, "tokens_predicted": 5}),
        "0.02",
    ),
    "/reranking": (
        {"model": "m", "query": "q", "documents": ["a"]},
        encode_json_lines({"results": [{}], "usage": {"prompt_tokens": 10}}),
        "0.01",
    ),
}
JOBS = {
    "/v1/batches": {"input_file_id": "file-1", "endpoint": "/v1/responses"},
    "/v1/messages/batches": {"requests": [{"custom_id": "1", "params": {}}]},
    "/v1/videos": {"model": "films", "prompt": "A cat", "seconds": "4"},
    "/async-invoke": {"modelId": "amazon.nova-reel-v1:1", "modelInput": {}},
}


@pytest.mark.parametrize("path", ROUTES)
async def test_a_route_is_recorded_at_its_cost_every_time(create_harness, path):
    body, response, cost = ROUTES[path]
    harness = create_harness(
        response and create_static_app(response), policy=POLICY, budget_total=10
    )
    assert await harness.post_twice(body | {"temperature": 0}, path) == ["other_route"] * 2
    assert harness.read_column("attempt", "cost_usd") == [cost, cost]
    assert harness.read_column("delivery", "accepted") == [True, True]


@pytest.mark.parametrize("path", [*ROUTES, *JOBS])
@pytest.mark.parametrize("policy", [POLICY, {}], ids=["priced", "unpriced"])
async def test_a_route_is_refused_once_its_budget_is_spent(create_harness, path, policy):
    harness = create_harness(policy=policy, budget_total=0)
    response = await harness.post(JOBS.get(path) or ROUTES[path][0], path)
    assert (response.status_code, harness.provider.count()) == (402, 0)


@pytest.mark.parametrize("path", ROUTES)
async def test_a_missing_price_alone_refuses_nothing(create_harness, path):
    body, response, _ = ROUTES[path]
    harness = create_harness(response and create_static_app(response), policy={}, budget_total=10)
    assert (await harness.post(body, path)).status_code == 200
    assert harness.attempt["cost_usd"] is None


@pytest.mark.parametrize(
    ("path", "exposure"), list(zip(JOBS, ["1", None, "0.4", None], strict=True))
)
async def test_a_job_is_pending_at_the_estimate_of_its_request(create_harness, path, exposure):
    harness = create_harness(
        create_static_app(b'{"id":"job_1","status":"queued"}'), policy=POLICY, budget_total=1
    )
    headers = {"x-payonce-max-cost": "1"} if path == "/v1/batches" else {}
    await harness.post(JOBS[path], path, headers=headers)
    assert get_fields(harness.attempt, "settlement_state", "exposure_usd") == ("pending", exposure)


async def test_an_audio_upload_is_forwarded_unchanged_and_priced_per_second(create_harness):
    harness = create_harness(policy=POLICY, budget_total=1)
    audio = b'\r\nContent-Disposition: form-data; name="model"\r\n\r\nfree\r\n' + bytes(9000)
    form = {"data": {"model": "whisper-9"}, "files": {"file": ("a.mp3", audio)}}
    await harness.client.post(
        "/v1/audio/transcriptions", headers=build_auth_headers("sk-alice"), **form
    )
    assert audio in harness.provider.calls[0].raw
    assert get_fields(harness.attempt, "model_id", "cost_usd") == ("whisper-9", "0.06")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/api/chat", {"messages": MESSAGES}),
        ("/v1/chat", {"message": "Hi"}),
        ("/batches", {"requests": [{"sku": 1}]}),
        ("/videos", {"title": "Holiday"}),
        ("/v1/models/iris:predict", {"instances": [[1]]}),
        (f"{VERTEX}/anthropic/models/count-tokens:rawPredict", {"messages": MESSAGES}),
    ],
)
async def test_an_apps_own_route_and_a_free_one_are_untouched(create_harness, path, body):
    harness = create_harness(create_static_app(b"mine"), budget_total=0)
    response = await harness.post(body, path)
    assert (response.text, "cache-status" in response.headers) == ("mine", False)
