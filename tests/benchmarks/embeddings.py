"""Measure the CPU time and cache size of a batch of embeddings, compared with a bare app.

    python -m tests.benchmarks.embeddings [--chunks 200000] [--redis URL]

The bare app reads the request, finds each vector in a dict, and encodes the response: once with
Starlette's JSONResponse, as most apps do, and once with msgspec, which is as fast as Python gets.
All are called in this process, so no server's cost is in any measurement.
"""

import argparse
import asyncio
import base64
import random
import statistics
import tempfile
import time
import uuid
from array import array
from pathlib import Path

import msgspec
from starlette.responses import JSONResponse

from payonce import PayOnceMiddleware, Settings

BATCH = 1000
DIMENSIONS = 1536
MODEL = "text-embedding-3-small"


def generate_vectors():
    """OpenAI's SDK requests base64. As floats, OpenAI writes 8 digits and vLLM about 17."""
    rng = random.Random(1)
    singles = [array("f", (rng.gauss(0, 0.025) for _ in range(DIMENSIONS))) for _ in range(BATCH)]
    return {
        "base64": [vector.tobytes() for vector in singles],
        "float, 8 digits": [[float(f"{x:.8g}") for x in vector] for vector in singles],
        "float, 17 digits": [vector.tolist() for vector in singles],
    }


def encode_with_starlette(response):
    for item in response["data"]:
        if isinstance(item["embedding"], bytes):
            item["embedding"] = base64.b64encode(item["embedding"]).decode()
    return JSONResponse(response).body


class BareApp:
    def __init__(self, vectors, encode):
        self._encode = encode
        self.calls = 0
        self._vectors = {f"{number:03d}": vector for number, vector in enumerate(vectors)}

    async def __call__(self, scope, receive, send):
        self.calls += 1
        inputs = msgspec.json.decode((await receive())["body"])["input"]
        data = [
            {"object": "embedding", "index": index, "embedding": self._vectors[text[-3:]]}
            for index, text in enumerate(inputs)
        ]
        usage = {"prompt_tokens": 200 * len(data), "total_tokens": 200 * len(data)}
        body = self._encode({"object": "list", "data": data, "model": MODEL, "usage": usage})
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})


def build_request_body(numbers):
    texts = [f"{'A sentence of a document. ' * 30}{number:09d}" for number in numbers]
    return msgspec.json.encode({"model": MODEL, "input": texts})


async def call_app(app, body, path="/v1/embeddings"):
    """Return the response body and the CPU time in milliseconds."""
    messages = []

    async def receive():
        if messages:
            await asyncio.Event().wait()
        messages.append(None)
        return {"type": "http.request", "body": body}

    async def send(message):
        messages.append(message)

    headers = [(b"authorization", b"Bearer key"), (b"content-length", b"%d" % len(body))]
    scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
    before = time.process_time()
    await app(scope, receive, send)
    return messages[-1]["body"], (time.process_time() - before) * 1000


async def measure_encoding(encoding, vectors, options, directory):
    bare = BareApp(vectors, msgspec.json.encode)
    starlette_app = BareApp(vectors, encode_with_starlette)
    settings = Settings(
        dir=directory,
        cache_enabled=True,
        auth="trusted",
        cache_max_bytes="2GiB",
        redis_url=options.redis,
        redis_prefix=uuid.uuid4().hex,
    )
    cached = PayOnceMiddleware(bare, settings=settings)
    starts = range(0, options.chunks, BATCH)
    for start in starts:
        await call_app(cached, build_request_body(range(start, start + BATCH)))
    for start in starts:
        await call_app(cached, build_request_body(range(start, start + BATCH)))
    assert bare.calls == len(starts), "the corpus does not fit"

    rng = random.Random(2)
    rounds = []
    for _ in range(options.rounds):
        # A new combination of inputs, so only the individual vectors are cached.
        body = build_request_body(rng.sample(range(options.chunks), BATCH))
        expected, bare_ms = await call_app(bare, body)
        response, cached_ms = await call_app(cached, body)
        _, starlette_ms = await call_app(starlette_app, body)
        rounds.append(
            (cached_ms, starlette_ms, cached_ms / starlette_ms, bare_ms, cached_ms / bare_ms)
        )
    assert bare.calls == len(starts) + options.rounds
    assert msgspec.json.decode(response)["data"] == msgspec.json.decode(expected)["data"]

    cached.runtime_provider.stop()

    medians = map(statistics.median, zip(*rounds, strict=True))
    row = "| {} | {:.0f} | {:.0f} | {:.2f} | {:.0f} | {:.2f} |".format(encoding, *medians)
    if not options.redis:
        row += f" {(Path(directory) / 'cache' / 'cache.db').stat().st_size / 2**30:.2f} |"
    print(row, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=5000, help="a multiple of 1,000")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--redis", help="the URL of a server of your own")
    options = parser.parse_args()
    print("| Vectors | Cached, ms | Starlette, ms | Ratio | msgspec, ms | Ratio | File, GiB |")
    print("|-|-|-|-|-|-|-|")
    for encoding, vectors in generate_vectors().items():
        with tempfile.TemporaryDirectory() as directory:
            asyncio.run(measure_encoding(encoding, vectors, options, directory))


if __name__ == "__main__":
    main()
