"""A FastAPI gateway in front of one provider, with the middleware and `authorize=`.

export UPSTREAM_URL=https://api.openai.com/v1 UPSTREAM_KEY=sk-...
export CLIENT_KEYS='{"key-1": "acme", "key-2": "globex"}'
PAYONCE_CACHE_ENABLED=true uvicorn examples.fastapi_app:app
"""

import json
import os
from collections.abc import AsyncIterator

import httpx
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.requests import HTTPConnection
from fastapi.responses import StreamingResponse

from payonce import PayOnceMiddleware

TENANTS: dict[str, str] = json.loads(os.environ["CLIENT_KEYS"])
upstream = httpx.AsyncClient(
    base_url=os.environ["UPSTREAM_URL"],
    headers={
        "authorization": f"Bearer {os.environ['UPSTREAM_KEY']}",
        "content-type": "application/json",
    },
    timeout=60,
)


async def authorize_caller(connection: HTTPConnection) -> str:
    """A hit never reaches the routes, so key checks and rate limits belong here."""
    key = connection.headers.get("authorization", "").removeprefix("Bearer ")
    if key not in TENANTS:
        raise HTTPException(401, "Unknown API key")
    return TENANTS[key]


app = FastAPI(dependencies=[Depends(authorize_caller)])
app.add_middleware(PayOnceMiddleware, authorize=authorize_caller)


@app.post("/v1/chat/completions")
@app.post("/v1/embeddings")
async def forward_request(request: Request) -> StreamingResponse:
    path = request.url.path.removeprefix("/v1")
    upstream_request = upstream.build_request("POST", path, content=await request.body())
    response = await upstream.send(upstream_request, stream=True)
    media_type = response.headers.get("content-type")
    return StreamingResponse(relay_chunks(response), response.status_code, media_type=media_type)


async def relay_chunks(response: httpx.Response) -> AsyncIterator[bytes]:
    try:
        async for chunk in response.aiter_bytes():
            yield chunk
    finally:
        await response.aclose()
