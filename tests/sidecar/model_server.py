"""A mock model server with configurable key checks."""

import json

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tests.asgi.harness import CHAT, get_outcome
from tests.support import build_auth_headers, build_chat_body

MODELS = "/v1/models"
# For tests with many cases whose logic does not depend on the relay.
APP_ONLY = pytest.mark.parametrize("open_gateway", ["--app"], indirect=True)


class ModelServer:
    """Requires one of `keys` on `guarded_paths`. Each response has a distinct text.

    `statuses` forces a status for a path or a model. It has no lifespan.
    """

    def __init__(self, *guarded_paths, key_header="authorization"):
        self.guarded_paths = guarded_paths
        self.keys = {"Bearer sk-alice", "Bearer sk-bob"}
        self.statuses = {}
        self.requests = []
        self._key_header = key_header

    def count_requests(self, method):
        return sum(request.method == method for request in self.requests)

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        self.requests.append(request)
        body = json.loads(await request.body() or "{}")
        path = request.url.path
        key = request.headers.get(self._key_header) or request.query_params.get(self._key_header)
        status = self.statuses.get(path) or self.statuses.get(body.get("model")) or 200
        if path in self.guarded_paths and key not in self.keys:
            status = 401
        response = JSONResponse({"error": {"message": "rejected"}} if status != 200 else {}, status)
        if status == 200 and request.method == "POST":
            response = _build_completion(body, f"Sample {self.count_requests('POST')}")
        await response(scope, receive, send)


def _build_completion(body, text):
    message = {"role": "assistant", "content": text}
    usage = {"prompt_tokens": 10, "completion_tokens": 5}
    fields = {"id": text, "model": body.get("model"), "usage": usage}
    if not body.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return JSONResponse({**fields, "object": "chat.completion", "choices": [choice]})
    choice = {"index": 0, "delta": message, "finish_reason": "stop"}
    chunk = json.dumps({**fields, "object": "chat.completion.chunk", "choices": [choice]})
    return Response(f"data: {chunk}\n\ndata: [DONE]\n\n", media_type="text/event-stream")


def send_chat(client, key=None, headers=None, path=CHAT, **fields):
    """Return the cache outcome, or the status of an error."""
    headers = (headers or {}) | (build_auth_headers(key) if key else {})
    response = client.post(path, json=build_chat_body(**fields), headers=headers)
    return get_outcome(response) if response.is_success else response.status_code
