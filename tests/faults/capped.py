"""Sends one large request twice through the middleware, in a process with little memory and time.

python -m tests.faults.capped CASE SIZE prints what happened, as JSON.
"""

import asyncio
import json
import resource
import sys
import time
import zlib
from itertools import chain, repeat

from payonce import PayOnceMiddleware
from payonce.runtime.provider import close_all

MAX_MEMORY_BYTES = 1 << 30
CPU_SECONDS = 15
CHUNK = 1 << 16

REQUEST_PREFIX = b'{"model":"gpt-4o-mini","temperature":0,"max_tokens":5,"messages":[{"content":"'
USAGE = b'"usage":{"prompt_tokens":10,"completion_tokens":5}'
RESPONSE_PREFIX = b'{%s,"choices":[{"finish_reason":"stop","message":{"content":"' % USAGE
EVENT_PREFIX = b'data: {"choices":[{"finish_reason":"stop","delta":{"content":"'
STREAM_END = b'\n\ndata: {"choices":[],%s}\n\ndata: [DONE]\n\n' % USAGE
SMALL_REQUEST, SMALL_RESPONSE = [REQUEST_PREFIX + b'Hi"}]}'], [RESPONSE_PREFIX + b'Hi"}}]}']
STREAM_REQUEST = [REQUEST_PREFIX + b'Hi"}],"stream":true}']


def build_padded_chunks(head, unit, tail, size):
    """Chunks of exactly `size` bytes in all, which share their memory."""
    count, padding_size = divmod(size - len(head) - len(tail), len(unit))
    chunks, rest = divmod(count, CHUNK)
    return [head, *repeat(unit * CHUNK, chunks), unit * rest, b" " * padding_size + tail]


def build_gzip_bomb(head, unit, size):
    """One chunk that inflates to about `size`. After a full flush, each block is the same."""
    compressor, block = zlib.compressobj(wbits=31), unit * ((1 << 20) // len(unit))
    first, each = (
        compressor.compress(x) + compressor.flush(zlib.Z_FULL_FLUSH) for x in (head, block)
    )
    return [first + each * (size >> 20)]


def build_nested_request(depth):
    return [REQUEST_PREFIX + b'Hi"}],"x":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"]


def build_array_case(unit):
    return lambda size: (
        build_padded_chunks(REQUEST_PREFIX + b'Hi"},', unit, b"{}]}", size),
        SMALL_RESPONSE,
    )


# Each case builds the chunks of a request and of its response.
CASES = {
    "request": lambda size: (
        build_padded_chunks(REQUEST_PREFIX, b"a", b'"}]}', size),
        SMALL_RESPONSE,
    ),
    "depth": lambda depth: (build_nested_request(depth), SMALL_RESPONSE),
    "objects": build_array_case(b"{},"),
    "lists": build_array_case(b"[],"),
    "numbers": build_array_case(b"0,"),
    "response": lambda size: (
        SMALL_REQUEST,
        build_padded_chunks(RESPONSE_PREFIX, b"a", b'"}}]}', size),
    ),
    "response_lists": lambda size: (
        SMALL_REQUEST,
        build_padded_chunks(RESPONSE_PREFIX + b'a"}},', b"[],", b"0]}", size),
    ),
    "event": lambda size: (
        STREAM_REQUEST,
        [*build_padded_chunks(EVENT_PREFIX, b"a", b'"}}]}', size), STREAM_END],
    ),
    "document_bomb": lambda size: (SMALL_REQUEST, build_gzip_bomb(RESPONSE_PREFIX, b"a", size)),
    "event_bomb": lambda size: (STREAM_REQUEST, build_gzip_bomb(EVENT_PREFIX, b"a", size)),
    "blank_bomb": lambda size: (STREAM_REQUEST, build_gzip_bomb(b": ping\n\n", b"\n", size)),
}


async def send_request(request, response):
    report = {"reached_host": None, "received": 0, "is_aborted": False}
    encoding = [(b"content-encoding", b"gzip")] if response[0].startswith(b"\x1f\x8b") else []
    unread = chain(request, [None])

    async def run_mock_app(scope, receive, send):
        report["reached_host"], has_more_body = 0, True
        while has_more_body:
            message = await receive()
            report["reached_host"] += len(message["body"])
            has_more_body = message["more_body"]
        await send({"type": "http.response.start", "status": 200, "headers": encoding})
        for chunk in response:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    async def receive():
        chunk = next(unread)
        return {"type": "http.request", "body": chunk or b"", "more_body": chunk is not None}

    async def send(message):
        report["received"] += len(message.get("body", b""))
        if "status" in message:
            cache_status = dict(message["headers"])[b"cache-status"].decode()
            report.update(status=message["status"], cache_status=cache_status)

    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []}
    try:
        await PayOnceMiddleware(run_mock_app, authorize=lambda _: "acme")(scope, receive, send)
    except zlib.error:
        report["is_aborted"] = True
    return report


def main(case, size):
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    request, response = CASES[case](int(size))
    started = time.process_time()
    first, second = (asyncio.run(send_request(request, response)) for _ in range(2))
    close_all()
    report = first | {
        "second_cache_status": second["cache_status"],
        "sent": sum(map(len, response)),
    }
    report["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    report["cpu_seconds"] = round(time.process_time() - started, 1)
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
