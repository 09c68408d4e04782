"""The baseline app, the middleware around it, and the `custom_auth` of the LiteLLM proxies."""

import json
from functools import cache

from tests.benchmarks import agent_sessions

EVENTS = 500

_USAGE = {"prompt_tokens": 700, "completion_tokens": EVENTS, "total_tokens": 700 + EVENTS}
_HEAD = {"id": "chatcmpl-benchmark", "created": 1, "model": "gpt-4o-mini"}
TEXT = "The quick answer, at about the length of a paragraph. " * 15
_MESSAGE = {"index": 0, "message": {"role": "assistant", "content": TEXT}, "finish_reason": "stop"}
RESPONSE_BODY = json.dumps({**_HEAD, "choices": [_MESSAGE], "usage": _USAGE}).encode()


def _encode_event(choices, **fields):
    chunk = {**_HEAD, "object": "chat.completion.chunk", "choices": choices, **fields}
    return b"data: %s\n\n" % json.dumps(chunk).encode()


STREAM = [
    *(_encode_event([{"index": 0, "delta": {"content": f" word{n}"}}]) for n in range(EVENTS)),
    _encode_event([{"index": 0, "delta": {}, "finish_reason": "stop"}]),
    _encode_event([], usage=_USAGE),
    b"data: [DONE]\n\n",
]
STREAM_BY_PATH = {
    agent_sessions.MESSAGES: agent_sessions.build_messages_stream(EVENTS),
    agent_sessions.RESPONSES: agent_sessions.build_responses_stream(EVENTS),
}
_JSON = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(RESPONSE_BODY))]
_SSE = [(b"content-type", b"text/event-stream")]
call_count = 0


async def run_baseline_app(scope, receive, send):
    """Read the body and send a fixed response. A GET returns the number of calls so far."""
    global call_count
    if scope["type"] != "http":
        return
    if scope["method"] == "GET":
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"%d" % call_count})
        return
    call_count += 1
    first = message = await receive()
    while message.get("more_body"):
        message = await receive()
    if first.get("body", b"").startswith(b'{"stream"'):
        await send({"type": "http.response.start", "status": 200, "headers": _SSE})
        for event in STREAM_BY_PATH.get(scope["path"], STREAM):
            await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body"})
    else:
        await send({"type": "http.response.start", "status": 200, "headers": _JSON})
        await send({"type": "http.response.body", "body": RESPONSE_BODY})


def __getattr__(name):
    """Build `middleware` lazily, so that the baseline process does not import payonce."""
    if name not in ("middleware", "unencrypted_middleware"):
        raise AttributeError(name)
    from payonce import Identity, PayOnceMiddleware

    if name == "unencrypted_middleware":
        from payonce.cache import entry

        entry.encrypt_value = entry.decrypt_value = lambda value, key: value

    @cache
    def get_identity(key):
        return Identity(key, team=key[-1], org="acme")

    async def authorize(connection):
        return get_identity(connection.headers["authorization"])

    return PayOnceMiddleware(run_baseline_app, authorize=authorize)


async def authenticate(request, api_key):
    from litellm.proxy._types import UserAPIKeyAuth

    return UserAPIKeyAuth(api_key=api_key, team_id=api_key[-1], org_id="acme")
