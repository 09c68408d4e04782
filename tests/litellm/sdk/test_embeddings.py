"""Failures, retries and fallbacks of a partially cached embedding batch."""

import httpx
import litellm
import pytest
from litellm.integrations.custom_logger import CustomLogger
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from payonce import PayOnceMiddleware
from payonce.testing import serve
from tests.litellm.sdk.calls import build_deployment, call, run_function
from tests.support import build_auth_headers, read_records

SMALL = "openai/text-embedding-3-small"
LARGE = "openai/text-embedding-3-large"
SYNC_AND_ASYNC = pytest.mark.parametrize("name", ["embedding", "aembedding"])


def get_sent_inputs(provider):
    return [call.body["input"] for call in provider.calls]


def create_router(provider, model=SMALL, *, retries=0, **params):
    primary = build_deployment("embed", model, provider, **params)
    models = [primary, build_deployment("spare", LARGE, provider)]
    fallbacks = [{"embed": ["spare"]}]
    return litellm.Router(models, fallbacks=fallbacks, num_retries=retries, disable_cooldowns=True)


@SYNC_AND_ASYNC
def test_fallback_receives_every_input(enable_callback, provider, tmp_path, name):
    enable_callback()
    router = create_router(provider)
    run_function(router, name, model="embed", input=["a"])
    provider.script("text-embedding-3-small", times=1, status=404)
    for _ in range(3):
        assert len(run_function(router, name, model="embed", input=["a", "b"])["data"]) == 2
    assert get_sent_inputs(provider) == [["a"], ["b"], ["a", "b"], ["b"]]
    assert len(read_records(tmp_path, "attempt")) == 4


@pytest.mark.slow
def test_partial_request_is_stored_after_a_retry(enable_callback, provider):
    enable_callback()
    router = create_router(provider, retries=1)
    run_function(router, "aembedding", model="embed", input=["a"])
    # The OpenAI SDK inside makes two retries of its own first.
    provider.script(times=3, status=500, headers={"retry-after-ms": "1"})
    first, second = (
        run_function(router, "aembedding", model="embed", input=["a", "b"]) for _ in range(2)
    )
    assert first["data"] == second["data"]
    assert get_sent_inputs(provider) == [["a"], *[["b"]] * 4]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_missing_vectors_raise_an_error(enable_callback, provider, tmp_path, mode):
    enable_callback()
    one = call(provider, "embeddings", mode, input=["a"])["data"]
    provider.script(times=1, extra={"data": one})
    with pytest.raises(litellm.APIError, match="1 vectors for 2 inputs") as raised:
        call(provider, "embeddings", mode, input=["a", "b", "c"])
    assert raised.value.status_code == 502
    assert len(call(provider, "embeddings", mode, input=["a", "b", "c"])["data"]) == 3
    assert get_sent_inputs(provider) == [["a"], ["b", "c"], ["b", "c"]]
    accepted = [record["accepted"] for record in read_records(tmp_path, "delivery", at_least=3)]
    assert accepted == [True, False, True]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_dimension_mismatch_resends_every_input(enable_callback, provider, tmp_path, mode):
    enable_callback()
    call(provider, "embeddings", mode, input=["a"])
    short = [{"object": "embedding", "index": n, "embedding": [0.5, n]} for n in range(2)]
    provider.script(times=1, extra={"data": short[:1]})
    provider.script(times=1, extra={"data": short})
    assert call(provider, "embeddings", mode, input=["a", "b"])["data"] == short
    assert get_sent_inputs(provider) == [["a"], ["b"], ["a", "b"]]
    assert [record["settlement_state"] for record in read_records(tmp_path, "attempt")] == [
        "settled"
    ] * 3
    assert [record["outcome"] for record in read_records(tmp_path, "delivery")] == ["miss", "miss"]


@pytest.mark.parametrize(
    "params",
    [{"extra_body": {"late_chunking": True}}, {"model": "openai/embed-context-1"}],
)
def test_contextual_embedding_deployment_receives_full_batches(enable_callback, provider, params):
    enable_callback()
    router = create_router(provider, **params)
    for batch in (["a", "b"], ["b"], ["a", "c", "c"]):
        run_function(router, "aembedding", model="embed", input=batch)
    assert get_sent_inputs(provider) == [["a", "b"], ["b"], ["a", "c", "c"]]


def test_input_changes_by_a_later_hook_reach_the_provider(enable_callback, provider):
    class MaskingHook(CustomLogger):
        async def async_pre_call_deployment_hook(self, kwargs, call_type):
            return {**kwargs, "input": [text.replace("Ann", "X") for text in kwargs["input"]]}

    enable_callback()
    litellm.callbacks.append(MaskingHook())
    call(provider, "embeddings", input=["a"])
    assert len(call(provider, "embeddings", input=["a", "Ann"])["data"]) == 2
    assert get_sent_inputs(provider) == [["a"], ["X"]]


@pytest.mark.slow
def test_fallback_behind_the_middleware_receives_every_input(enable_callback, provider, tmp_path):
    async def embed(request):
        result = await router.aembedding(**await request.json())
        return JSONResponse(result.model_dump())

    router = create_router(provider)
    settings = enable_callback(auth="trusted").runtime_provider.settings
    routes = [Route("/v1/embeddings", embed, methods=["POST"])]
    app = PayOnceMiddleware(Starlette(routes=routes), settings=settings)
    with serve(app) as url:

        def send_call(batch):
            body = {"model": "embed", "input": batch}
            return httpx.post(
                f"{url}/v1/embeddings", json=body, headers=build_auth_headers("key")
            ).json()

        send_call(["a"])
        assert len(send_call(["b", "a"])["data"]) == 2
        provider.script("text-embedding-3-small", status=404)
        assert len(send_call(["a", "c"])["data"]) == 2
    assert get_sent_inputs(provider) == [["a"], ["b"], ["c"], ["c"], ["a", "c"], ["a", "c"]]
    assert len(read_records(tmp_path, "attempt")) == 6
    assert len(read_records(tmp_path, "entry")) == 2
