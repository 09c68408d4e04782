"""The longest stall of the event loop, and the CPU time, for misses with large bodies.

    python -m tests.benchmarks.stalls [--rounds 7]

The stall is measured around an app that sends a prepared response. The CPU time is compared with
a bare app that encodes its response with msgspec. All are called in this process.
"""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time

import msgspec

from payonce import PayOnceMiddleware, Settings
from tests.benchmarks import apps
from tests.benchmarks.embeddings import (
    BATCH,
    BareApp,
    build_request_body,
    call_app,
    generate_vectors,
)

BLOCK_COUNT = 15_000
_serials = itertools.count()


def build_block_body():
    serial = next(_serials)
    texts = (f"Line {index:05d} of a file, revision {serial:06d}." for index in range(BLOCK_COUNT))
    message = {"role": "user", "content": [{"type": "text", "text": text} for text in texts]}
    return msgspec.json.encode({"model": "gpt-4o-mini", "temperature": 0, "messages": [message]})


def build_embeddings_body():
    start = next(_serials) * BATCH
    return build_request_body(range(start, start + BATCH))


async def measure_stall(app, body, path):
    """Return the longest interval between two iterations of the event loop, in milliseconds."""
    call = asyncio.create_task(call_app(app, body, path))
    times = [time.perf_counter()]
    while not call.done():
        await asyncio.sleep(0.001)
        times.append(time.perf_counter())
    await call
    return max(later - earlier for earlier, later in itertools.pairwise(times)) * 1000


async def print_row(name, prepared_app, bare_app, build_body, path, round_count):
    rounds = []
    with tempfile.TemporaryDirectory() as directory:
        settings = Settings(dir=directory, cache_enabled=True, auth="trusted", budget_total=10**6)
        wrapped = [PayOnceMiddleware(app, settings=settings) for app in (prepared_app, bare_app)]
        for _ in range(round_count + 1):
            stall_ms = await measure_stall(wrapped[0], build_body(), path)
            _, miss_ms = await call_app(wrapped[1], build_body(), path)
            _, bare_ms = await call_app(bare_app, build_body(), path)
            rounds.append((stall_ms, miss_ms, bare_ms, miss_ms / bare_ms))
        for middleware in wrapped:
            middleware.runtime_provider.stop()
    medians = map(statistics.median, zip(*rounds[1:], strict=True))
    print("| {} | {:.0f} | {:.0f} | {:.1f} | {:.2f} |".format(name, *medians), flush=True)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    round_count = parser.parse_args().rounds
    print("| Request | Longest stall, ms | Miss, ms | Bare app, ms | Ratio |\n|-|-|-|-|-|")
    app, name = apps.run_baseline_app, f"{len(build_block_body()) // 1000} KB in 15,000 blocks"
    await print_row(name, app, app, build_block_body, "/v1/chat/completions", round_count)
    for encoding, vectors in generate_vectors().items():
        bare_app = BareApp(vectors, msgspec.json.encode)
        response, _ = await call_app(bare_app, build_embeddings_body())
        prepared_app = BareApp(vectors, lambda _, response=response: response)
        name = f"1,000 embeddings, {encoding}"
        await print_row(
            name, prepared_app, bare_app, build_embeddings_body, "/v1/embeddings", round_count
        )


if __name__ == "__main__":
    asyncio.run(main())
