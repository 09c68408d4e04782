"""The proxy encodes file ids, and its batch files name a model group instead of a model."""

import openai
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from payonce.testing import serve
from tests.asgi.test_batch_files import build_batch_line
from tests.support import create_litellm_server

pytestmark = pytest.mark.slow

KEY = "sk-the-master-key-of-this-test-0123456789"
SOURCE = {"endpoint": "/v1/chat/completions", "completion_window": "24h"}
MODEL = {"model": "smart"}
FILE = {"id": "file-1", "object": "file", "bytes": 1, "filename": "f", "purpose": "batch"}
BATCH = {"id": "batch_1", "object": "batch", "input_file_id": "file-1", **SOURCE}


async def handle_request(scope, receive, send):
    request = Request(scope, receive)
    await request.body()
    response = BATCH | {"status": "validating"}
    if request.url.path.endswith("/files"):
        response = FILE | {"status": "uploaded"}
    await JSONResponse(response | {"created_at": 1})(scope, receive, send)


def test_batches_from_a_file_stop_at_the_budget(tmp_path):
    with serve(handle_request) as url:
        params = {"model": "openai/gpt-5", "api_base": f"{url}/v1", "api_key": "dummy"}
        config = {
            "model_list": [{"model_name": "smart", "litellm_params": params}],
            "litellm_settings": {"callbacks": ["payonce.litellm.callback"]},
            "general_settings": {"master_key": KEY},
        }
        with create_litellm_server(tmp_path, config, {"PAYONCE_BUDGET_TOTAL": 1}) as proxy:
            client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=KEY, max_retries=0)
            content = ("batch.jsonl", build_batch_line(model="smart") * 150)
            file = client.files.create(file=content, purpose="batch", extra_body={"model": "smart"})
            assert file.id != FILE["id"]
            with pytest.raises(openai.APIStatusError, match="did not pass through payonce"):
                client.batches.create(input_file_id="file-2", **SOURCE, extra_body=MODEL)
            headers = {"X-PayOnce-Max-Cost": "0.01"}
            client.batches.create(
                input_file_id="file-2", **SOURCE, extra_body=MODEL, extra_headers=headers
            )
            client.batches.create(input_file_id=file.id, **SOURCE)
            with pytest.raises(openai.APIStatusError, match="exceed the total budget"):
                client.batches.create(input_file_id=file.id, **SOURCE)
