"""Usage in headers, router fees and unknown batch inputs, through LiteLLM's SDK."""

import litellm
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from payonce import Refused
from payonce.testing import serve
from tests.asgi.harness import get_fields
from tests.litellm.sdk.calls import MESSAGES, run_function
from tests.support import read_records

pytestmark = pytest.mark.slow

BATCH_SOURCE = {"input_file_id": "file-1", "endpoint": "/v1/responses", "completion_window": "24h"}
AWS = {"aws_region_name": "us-east-1", "aws_access_key_id": "id", "aws_secret_access_key": "key"}


async def handle_request(scope, receive, send):
    request = Request(scope, receive)
    await request.body()
    headers = {}
    if request.url.path.endswith("/invoke"):
        body = {"id": "1", "embeddings": [[0.1]], "response_type": "embeddings_floats"}
        headers = {"x-amzn-bedrock-input-token-count": "2000"}
    elif request.url.path.endswith("/batches"):
        body = BATCH_SOURCE | {"id": "b1", "object": "batch", "created_at": 1}
        body["status"] = "validating"
    else:
        choice = {"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
        body = {"id": "1", "created": 1, "model": "gpt-5-mini", "choices": [choice], "usage": usage}
    await JSONResponse(body, headers=headers)(scope, receive, send)


@pytest.fixture(scope="module")
def url():
    with serve(handle_request) as url:
        yield url


@pytest.mark.parametrize("function", ["embedding", "aembedding"])
def test_bedrock_cohere_embedding_usage_comes_from_the_header(
    enable_callback, url, tmp_path, function
):
    enable_callback(budget_total=1)
    model = "bedrock/cohere.embed-english-v3"
    run_function(litellm, function, model=model, input=["Hi"], api_base=url, **AWS)
    (attempt,) = read_records(tmp_path, "attempt", at_least=1)
    assert get_fields(attempt, "input_tokens", "cost_usd") == (2000, "0.0002")


@pytest.mark.parametrize("model", ["azure/model-router", "azure_ai/model_router/my-router"])
def test_model_router_adds_its_fee_to_the_selected_model(enable_callback, url, tmp_path, model):
    enable_callback()
    litellm.completion(model, MESSAGES, api_base=url, api_key="dummy", api_version="2024-10-21")
    (attempt,) = read_records(tmp_path, "attempt", at_least=1)
    assert attempt["cost_usd"] == "0.00059"


@pytest.mark.parametrize("function", ["create_batch", "acreate_batch"])
def test_batch_with_unknown_input_requires_max_cost(enable_callback, url, tmp_path, function):
    enable_callback(budget_total="0.05")
    arguments = BATCH_SOURCE | {"api_base": f"{url}/v1", "api_key": "dummy"}
    with pytest.raises(Refused, match="X-PayOnce-Max-Cost"):
        run_function(litellm, function, **arguments)
    arguments["extra_headers"] = {"X-PayOnce-Max-Cost": "0.03"}
    run_function(litellm, function, **arguments)
    with pytest.raises(Refused, match="exceed the total budget"):
        run_function(litellm, function, **arguments)
    states = [
        attempt["settlement_state"] for attempt in read_records(tmp_path, "attempt", at_least=3)
    ]
    assert sorted(states) == ["pending", "refused", "refused"]
