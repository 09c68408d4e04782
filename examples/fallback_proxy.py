"""A plain httpx proxy that runs its own fallback loop, with `payonce.attempt` around each call.

    export PRIMARY_URL=https://api.openai.com/v1 PRIMARY_KEY=sk-...
    export FALLBACK_URL=https://api.mistral.ai/v1 FALLBACK_KEY=...
    export CLIENT_KEYS='{"key-1": "acme"}'
    PAYONCE_BUDGET_PER_TENANT=5 uvicorn examples.fallback_proxy:app

Clients request the model `chat`, streamed or not.
"""

import json
import os
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, NamedTuple

import httpx
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

import payonce


class ProviderTarget(NamedTuple):
    provider: str
    model: str
    url: str
    key: str


env = os.environ
TENANTS: dict[str, str] = json.loads(env["CLIENT_KEYS"])
TARGETS = [
    ProviderTarget("openai", "gpt-4o-mini", env["PRIMARY_URL"], env["PRIMARY_KEY"]),
    ProviderTarget("mistral", "mistral-large-latest", env["FALLBACK_URL"], env["FALLBACK_KEY"]),
]
client = httpx.AsyncClient(timeout=float(env.get("UPSTREAM_TIMEOUT", 60)))


async def authorize_caller(connection: HTTPConnection) -> str:
    key = connection.headers.get("authorization", "").removeprefix("Bearer ")
    if key not in TENANTS:
        raise HTTPException(401, "Unknown API key")
    return TENANTS[key]


async def handle_chat(request: Request) -> ASGIApp:
    try:
        body = await request.json()
    except ValueError:
        body = None
    if not isinstance(body, dict) or body.get("model") != "chat":
        return build_error_response(400, 'Send a JSON object with "model": "chat".')
    # The loop is itself the response, so that an attempt stays open while its stream is sent.
    return partial(try_each_target, body)


async def try_each_target(body: dict[str, Any], scope: Scope, receive: Receive, send: Send) -> None:
    for target in TARGETS:
        is_streaming = False
        try:
            async with (
                payonce.attempt(body, provider=target.provider, model=target.model) as attempt,
                client.stream(
                    "POST",
                    f"{target.url}/chat/completions",
                    json=attempt.body,
                    headers={"authorization": f"Bearer {target.key}"},
                ) as response,
            ):
                status, media_type = response.status_code, response.headers.get("content-type")
                attempt.start(status)
                if response.is_success and body.get("stream"):
                    is_streaming = True
                    stream = StreamingResponse(
                        relay_chunks(attempt, response), status, media_type=media_type
                    )
                    return await stream(scope, receive, send)
                content = b"".join([chunk async for chunk in relay_chunks(attempt, response)])
        except (httpx.TransportError, payonce.Refused):
            # A fallback is impossible once part of a response has been sent to the client.
            if is_streaming:
                raise
            continue
        if status < 500 and status not in (408, 429):
            return await Response(content, status, media_type=media_type)(scope, receive, send)
    # If the last attempt was refused, the middleware sends that refusal in place of this.
    return await build_error_response(502, "No provider responded.")(scope, receive, send)


async def relay_chunks(attempt: payonce.attempt, response: httpx.Response) -> AsyncIterator[bytes]:
    async for chunk in response.aiter_bytes():
        yield attempt.feed(chunk)
    yield attempt.end()


def build_error_response(status: int, message: str) -> Response:
    return JSONResponse({"error": {"message": message}}, status)


app = Starlette(routes=[Route("/v1/chat/completions", handle_chat, methods=["POST"])])
# Without host_attempts the middleware would look for a price of `chat` itself.
settings = payonce.Settings(host_attempts=True)
app.add_middleware(payonce.PayOnceMiddleware, authorize=authorize_caller, settings=settings)
