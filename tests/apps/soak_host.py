"""A minimal mock provider that writes the tenant and the prompt into each response."""

import msgspec

from payonce import PayOnceMiddleware

USAGE = {"prompt_tokens": 20, "completion_tokens": 10}
encode = msgspec.json.encode


async def authorize(connection):
    return connection.headers["authorization"]


def build_response(tenant, body):
    """Return the status and the body. The prompt `fail N` returns status N."""
    prompt = body.get("input") or body["messages"][0]["content"]
    if prompt.startswith("fail "):
        return int(prompt[5:]), b'{"error":{"message":"requested failure"}}'
    marker = f"<{tenant}|{prompt}>"
    if "input" in body:
        # Only the vectors of an embeddings response are cached, so the vector encodes `marker`.
        vector = list(marker.ljust(150, ".").encode())
        return 200, encode({"data": [{"index": 0, "embedding": vector}], "usage": USAGE})
    marker += "." * 600
    choice = {
        "delta" if "stream" in body else "message": {"content": marker},
        "finish_reason": "stop",
    }
    response = encode({"choices": [choice], "usage": USAGE})
    return 200, b"data: %s\n\ndata: [DONE]\n\n" % response if "stream" in body else response


async def run_mock_app(scope, receive, send):
    if scope["type"] == "lifespan":
        for phase in ("startup", "shutdown"):
            await receive()
            await send({"type": f"lifespan.{phase}.complete"})
        return
    status, response = 404, b""
    if scope["method"] == "POST":
        body = msgspec.json.decode((await receive())["body"])
        status, response = build_response(dict(scope["headers"])[b"authorization"].decode(), body)
    headers = [(b"content-length", b"%d" % len(response))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": response})


app = PayOnceMiddleware(run_mock_app, authorize=authorize)
