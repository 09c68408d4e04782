import codecs
import gzip
import json
import zlib

import brotli
import pytest
from compression import zstd
from google.genai.types import GenerateContentResponse
from openai.types.chat import ChatCompletion
from starlette.responses import Response

import payonce
from tests.asgi.harness import create_static_app, get_outcome
from tests.support import build_chat_body, read_records

COMPRESSORS = {
    "gzip": gzip.compress,
    "ZSTD": zstd.compress,
    "deflate": zlib.compress,
    "br": lambda data: brotli.compress(data, quality=1),
    "gzip, zstd": lambda data: zstd.compress(gzip.compress(data)),
}


def encode_chat(*args, **fields):
    return json.dumps(build_chat_body(*args, **fields)).encode()


def decompress_requests(provider):
    """Wrap the mock provider in an app that accepts gzip."""

    async def app(scope, receive, send):
        message = await receive()
        if dict(scope["headers"]).get(b"content-encoding") == b"gzip":
            message = {**message, "body": gzip.decompress(message["body"])}
        messages = [message]

        async def receive_decompressed():
            return messages.pop() if messages else await receive()

        await provider(scope, receive_decompressed, send)

    return app


@pytest.mark.parametrize("encoding", COMPRESSORS)
@pytest.mark.parametrize("text_length", [10, 300_000])
async def test_a_compressed_body_has_the_key_of_its_plain_form(
    create_harness, encoding, text_length
):
    harness = create_harness(budget_total=10)
    raw = encode_chat("a " * text_length)
    await harness.post(raw)
    response = await harness.post(
        COMPRESSORS[encoding](raw), headers={"content-encoding": encoding}
    )
    assert get_outcome(response) == "hit"


@pytest.mark.parametrize("encoding", ["utf-8", "gzip", "deflate"])
async def test_plain_json_with_a_wrong_content_encoding_is_settled(create_harness, encoding):
    harness = create_harness(budget_total=10)
    response = await harness.post(encode_chat(), headers={"content-encoding": encoding})
    assert (response.status_code, harness.attempt["settlement_state"]) == (200, "settled")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_compressed_body_is_settled_under_a_budget(create_harness, stream):
    harness = create_harness(decompress_requests, budget_total=10)
    raw = gzip.compress(encode_chat(stream=stream))
    response = await harness.post(raw, headers={"content-encoding": "gzip"})
    assert (response.status_code, harness.attempt["settlement_state"]) == (200, "settled")


async def test_a_compressed_stream_request_is_retried_without_stream_options(create_harness):
    harness = create_harness(decompress_requests, budget_total=10)
    harness.provider.script(reject_fields=("stream_options",))
    body = gzip.compress(encode_chat(stream=True))
    response = await harness.post(body, headers={"content-encoding": "gzip"})
    assert response.text.endswith("[DONE]\n\n")
    assert ["stream_options" in call.body for call in harness.provider.calls] == [True, False]


async def test_a_compressed_embeddings_request_is_resent_with_every_input(create_harness):
    harness = create_harness(create_static_app(b'{"embeddings": [[1], [1]]}'))
    body = gzip.compress(b'{"model": "text-embedding-3-small", "input": ["a", "a"]}')
    response = await harness.post(body, "/v1/embeddings", headers={"content-encoding": "gzip"})
    assert response.json() == {"embeddings": [[1], [1]]}
    assert len(harness.read_records("attempt")) == 2


@pytest.mark.parametrize("encoding", COMPRESSORS)
async def test_a_body_that_inflates_past_the_limit_gets_413(create_harness, encoding):
    harness = create_harness(max_request_bytes=1 << 20)
    raw = COMPRESSORS[encoding](encode_chat("a" * (8 << 20)))
    response = await harness.post(raw, headers={"content-encoding": encoding})
    assert (response.status_code, harness.provider.count()) == (413, 0)
    assert "decompressed body is larger than 1048576 bytes" in response.text


def accept_any_json(provider):
    """Wrap the mock provider in an app that parses as leniently as FastAPI."""

    async def app(scope, receive, send):
        raw = (await receive())["body"]
        body = json.loads(raw.decode(json.detect_encoding(raw), "replace"))
        normalized = encode_chat(stream=body.get("stream") in (True, "true"))
        if "stream_options" in body:
            normalized = encode_chat(stream=True, stream_options=body["stream_options"])
        messages = [{"type": "http.request", "body": normalized}]

        async def receive_normalized():
            return messages.pop() if messages else await receive()

        await provider(scope, receive_normalized, send)

    return app


IRREGULAR_BODIES = {
    "utf8_bom": codecs.BOM_UTF8 + encode_chat(),
    "utf16": encode_chat().decode().encode("utf-16"),
    "invalid_utf8": encode_chat("@").replace(b"@", b"\xff"),
    "unpaired_surrogate": encode_chat("cut \ud83d"),
    "unpaired_surrogate_in_stream": encode_chat("cut \ud83d", stream=True),
    "unpaired_surrogate_in_user": encode_chat(user="\ud800"),
    "nan": encode_chat(top_p=float("nan")),
    "string_limit": encode_chat(max_tokens="100"),
    "fractional_limit": encode_chat(max_tokens=99.5),
    "string_temperature": encode_chat(temperature="0"),
    "string_stream": encode_chat(stream="true"),
    "padded_limit": encode_chat(max_tokens=" 100 "),
    "temperature_without_leading_zero": encode_chat(temperature=".5"),
    "word_stream": encode_chat(stream="no"),
    "string_false_stream": encode_chat(stream="false"),
}


@pytest.mark.parametrize("name", IRREGULAR_BODIES)
async def test_an_irregular_body_is_settled_under_a_budget(create_harness, name):
    harness = create_harness(accept_any_json, budget_total=10)
    response = await harness.post(IRREGULAR_BODIES[name])
    assert (response.status_code, harness.attempt["settlement_state"]) == (200, "settled")
    if "limit" in name:
        assert harness.attempt["output_budget"] == 100


async def test_different_unpaired_surrogates_share_no_entry(create_harness):
    harness = create_harness(accept_any_json)
    bodies = [encode_chat(text) for text in ("\ufffd", "\ud83d", "\ud83e")]
    assert await harness.post_each(*bodies) == ["miss", "unreadable_body", "unreadable_body"]


def test_payonce_attempt_admits_an_unpaired_surrogate(tmp_path):
    body = build_chat_body(messages=[{"role": "system", "content": "cut \ud83d"}], max_tokens="100")
    settings = payonce.Settings(dir=tmp_path, budget_total=10)
    with payonce.request(body, settings=settings), payonce.attempt(body, provider="openai") as call:
        assert call.body["messages"][0]["content"] == "cut \ufffd"


async def test_the_refusal_of_a_body_without_a_model_names_the_field(create_harness):
    response = await create_harness(budget_total=10).post({"content": "Hello"}, "/embeddings")
    assert response.status_code == 402
    assert "has no `model`" in response.json()["error"]["message"]


def build_chat_response(text="Hello", **fields):
    choice = {"index": 0, "message": {"content": text}, "finish_reason": "stop", **fields}
    return {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(build_chat_response("cut \ud83d")).encode(),
        json.dumps(build_chat_response("@")).encode().replace(b"@", b"\xe2\x82"),
        json.dumps(build_chat_response(logprobs=[float("-inf")])).encode(),
    ],
    ids=["unpaired_surrogate", "invalid_utf8", "infinity"],
)
async def test_a_nonstandard_json_response_is_settled_but_not_stored(create_harness, content):
    harness = create_harness(create_static_app(content))
    responses = [await harness.post(), await harness.post()]
    assert [response.content for response in responses] == [content, content]
    assert harness.read_column("attempt", "settlement_state") == ["settled", "settled"]
    assert harness.read_column("attempt", "output_tokens") == [5, 5]


GEMINI_RESPONSE = {
    "candidates": [{"content": {"parts": [{"text": "Hello"}]}, "finishReason": "STOP"}],
    "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5},
}


@pytest.mark.parametrize(
    ("family", "content"),
    [
        ("openai_chat", bytearray(json.dumps(build_chat_response()).encode())),
        ("openai_chat", build_chat_response("cut \ud83d")),
        ("openai_chat", ChatCompletion.construct(**build_chat_response())),
        ("gemini_generate", GenerateContentResponse.model_validate(GEMINI_RESPONSE)),
    ],
    ids=["bytearray", "unpaired_surrogate", "openai_object", "gemini_object"],
)
def test_payonce_attempt_settles_each_type_of_content(tmp_path, family, content):
    body, settings = build_chat_body(), payonce.Settings(dir=tmp_path)
    with (
        payonce.request(body, family=family, settings=settings),
        payonce.attempt(body, provider="openai") as call,
    ):
        call.finish(200, content)
    (record,) = read_records(tmp_path, "attempt")
    assert (record["settlement_state"], record["output_tokens"]) == ("settled", 5)


@pytest.mark.parametrize(
    ("path", "build_body"),
    [
        ("/v1/images/generations", lambda count: {"model": "gpt-image-1", "n": count}),
        (
            "/v1/videos/generations",
            lambda count: {"model": "grok-imagine-video", "prompt": "A", "duration": count},
        ),
        (
            "/v1beta/models/veo-3.1-generate-preview:predictLongRunning",
            lambda count: {"instances": [{"prompt": "A"}], "parameters": {"sampleCount": count}},
        ),
    ],
)
async def test_a_media_count_in_a_string_has_the_estimate_of_the_number(
    create_harness, path, build_body
):
    harness = create_harness(create_static_app(b"{}"))
    for count in (1, 4, "4"):
        await harness.post(build_body(count), path)
    single, from_number, from_string = harness.read_column("attempt", "estimated_cost_usd")
    assert single != from_number == from_string


@pytest.mark.parametrize("level", [0, 6])
async def test_a_raw_deflate_body_has_the_key_of_its_plain_form(create_harness, level):
    harness = create_harness(budget_total=10)
    await harness.post(encode_chat())
    raw = zlib.compress(encode_chat(), level, wbits=-zlib.MAX_WBITS)
    response = await harness.post(raw, headers={"content-encoding": "deflate"})
    assert get_outcome(response) == "hit"


async def test_a_nonstandard_embeddings_response_is_not_merged(create_harness):
    async def return_nan_vectors(scope, receive, send):
        inputs = json.loads((await receive())["body"])["input"]
        data = [
            {"object": "embedding", "index": index, "embedding": [float(text)]}
            for index, text in enumerate(inputs)
        ]
        content = {"object": "list", "data": data, "usage": {"prompt_tokens": 2, "total_tokens": 2}}
        await Response(json.dumps(content), media_type="application/json")(scope, receive, send)

    harness = create_harness(lambda _: return_nan_vectors)
    body = {"model": "text-embedding-3-small"}
    await harness.post(body | {"input": ["1"]}, "/v1/embeddings")
    for _ in range(2):
        response = await harness.post(body | {"input": ["1", "nan"]}, "/v1/embeddings")
        assert [str(item["embedding"]) for item in response.json()["data"]] == ["[1.0]", "[nan]"]


@pytest.mark.parametrize("path", ["/v1/videos", "/v1/videos/video_1/remix"])
@pytest.mark.parametrize("model_selector", [{}, {"model": "sora-2"}])
async def test_a_video_without_a_model_is_reserved_at_the_default_model(
    create_harness, path, model_selector
):
    policy = {"budgets": [{"per": "tenant", "limit": 1, **model_selector}]}
    harness = create_harness(create_static_app(b'{"id":"video_2"}'), policy=policy)
    responses = [await harness.post({"prompt": "A cat"}, path) for _ in range(2)]
    assert [response.status_code for response in responses] == [200, 402]
    assert harness.read_column("attempt", "exposure_usd") == ["0.8", None]
