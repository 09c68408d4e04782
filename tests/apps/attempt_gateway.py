"""A FastAPI gateway that forwards to `UPSTREAM` through `payonce.attempt`."""

import os
from contextlib import asynccontextmanager

import httpx
from fastapi import FastAPI, Request, Response

import payonce


@asynccontextmanager
async def lifespan(app):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(timeout=None, limits=limits) as client:
        yield {"client": client}


async def authorize_caller(connection):
    return connection.headers.get("authorization", "").removeprefix("Bearer ")


def add_worker_header(app):
    async def wrapped_app(scope, receive, send):
        async def send_with_header(message):
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-worker", b"%d" % os.getpid())]
            await send(message)

        await app(scope, receive, send_with_header)

    return wrapped_app


app = FastAPI(lifespan=lifespan)
app.add_middleware(payonce.PayOnceMiddleware, authorize=authorize_caller)
app.add_middleware(add_worker_header)

app_without_authorize = FastAPI()
app_without_authorize.add_middleware(payonce.PayOnceMiddleware)


@app.post("/{path:path}")
async def forward_request(request: Request):
    async with payonce.attempt(await request.json(), provider="openai") as call:
        url = os.environ["UPSTREAM"] + request.url.path
        response = await request.state.client.post(url, json=call.body)
        call.finish(response.status_code, response.content)
    return Response(response.content, response.status_code, media_type="application/json")
