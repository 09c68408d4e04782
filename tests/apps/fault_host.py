"""A minimal proxy behind the middleware, with a clock that tests advance through `/clock`."""

import ctypes
import os
import subprocess
import time

import httpx
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from payonce import PayOnceMiddleware
from payonce.pipeline.context import get_open_request
from payonce.runtime.provider import RuntimeProvider

upstream = httpx.AsyncClient(
    base_url=os.environ["UPSTREAM"],
    timeout=120,
    limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
    trust_env=False,
    verify=False,
)
clock_offset = float(os.environ.get("CLOCK_OFFSET", 0))


def get_time():
    return time.time() + clock_offset


async def authorize(connection):
    return connection.headers["authorization"].removeprefix("Bearer ")


async def forward_request(request):
    headers = {"authorization": request.headers["authorization"], "x-for": get_open_request().id}
    call = upstream.build_request("POST", request.url.path, content=await request.body())
    call.headers.update(headers)
    response = await upstream.send(call, stream=True)

    async def relay_chunks():
        try:
            async for chunk in response.aiter_bytes():
                yield chunk
        finally:
            await response.aclose()

    return StreamingResponse(
        relay_chunks(), response.status_code, media_type=response.headers["content-type"]
    )


async def advance_clock(request):
    global clock_offset
    clock_offset += await request.json()
    return JSONResponse(get_time())


async def get_pid(request):
    return JSONResponse(os.getpid())


def drop_permission_override():
    """Drop CAP_DAC_OVERRIDE. Switching to another user could make the interpreter unreadable."""
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << 1)
    assert libc.capset(header, sets) == 0


def redirect_stderr_to_pipe():
    """RLIMIT_FSIZE would otherwise block writes to the log file too."""
    os.dup2(subprocess.Popen(["cat"], stdin=subprocess.PIPE).stdin.fileno(), 2)


if "OBEY_PERMISSIONS" in os.environ and os.geteuid() == 0:
    drop_permission_override()
if "LOG_THROUGH_A_PIPE" in os.environ:
    redirect_stderr_to_pipe()
if "START_ON_IMPORT" in os.environ:
    RuntimeProvider(clock=get_time).start()

app = Starlette(
    routes=[
        Route("/v1/chat/completions", forward_request, methods=["POST"]),
        Route("/clock", advance_clock, methods=["POST"]),
        Route("/pid", get_pid),
    ],
    middleware=[Middleware(PayOnceMiddleware, authorize=authorize, clock=get_time)],
)
