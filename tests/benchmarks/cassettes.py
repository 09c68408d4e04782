"""The CPU time to load a cassette, and to explain a replay miss.

python -m tests.benchmarks.cassettes [--requests N]
"""

import argparse
import asyncio
import random
import tempfile
import time
from pathlib import Path

import msgspec

from payonce.sidecar.cassette.cassette import Cassette, CassetteOptions
from payonce.sidecar.cassette.file import RecordedRequest, RecordedResponse, Recording
from payonce.sidecar.cassette.requests import IncomingRequest

PATH = "/v1/chat/completions"
MASKS = (r"run-[0-9a-f]{8}", r"\d\d:\d\d:\d\d")
WORDS = [f"word{index}" for index in range(1000)]


def build_body(rng):
    """About 2.5 KB: instructions, a tool and two turns."""
    messages = [
        {"role": role, "content": " ".join(rng.choices(WORDS, k=70))}
        for role in ("system", "user", "assistant", "user")
    ]
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "read", "parameters": parameters}}]
    return {"model": "gpt-4o", "temperature": 0.7, "messages": messages, "tools": tools}


def write_cassette(path, request_count, rng):
    """Every second response is a stream of 30 events."""
    event = 'data: {"id":"chatcmpl-1","choices":[{"index":0,"delta":{"content":"word "}}]}\n\n'
    body = msgspec.json.encode({"choices": [{"message": {"content": "word " * 200}}]})
    responses = [
        RecordedResponse(200, "application/json", msgspec.Raw(body)),
        RecordedResponse(200, "text/event-stream", chunks=[event] * 30),
    ]
    with path.open("wb") as file:
        for index in range(request_count):
            request = RecordedRequest("openai", "POST", PATH, body=build_body(rng))
            file.write(msgspec.json.encode(Recording(1, request, responses[index % 2])) + b"\n")


async def explain_miss(cassette, rng):
    body = msgspec.json.encode(build_body(rng))
    lookup = await cassette.look_up(IncomingRequest("openai", "POST", PATH, b"", [], body))
    assert "nearest recording" in await cassette.record_miss(lookup)


def measure_cpu_time(title, function):
    start = time.process_time()
    result = function()
    print(f"| {title} | {time.process_time() - start:.3f} |")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=10_000)
    request_count = parser.parse_args().requests
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "llm.jsonl")
        write_cassette(path, request_count, rng)
        print(f"| {request_count:,} requests, {path.stat().st_size / 1e6:.0f} MB | CPU, s |\n|-|-|")

        def load_cassette(masks=()):
            return Cassette(CassetteOptions(path, is_replay=True, masks=masks), {}, 1 << 20)

        measure_cpu_time(
            "Load, with two masks that the recordings predate", lambda: load_cassette(MASKS)
        )
        cassette = measure_cpu_time("Load", load_cassette)
        for title in ("Explain the first miss", "Explain another"):
            measure_cpu_time(title, lambda: asyncio.run(explain_miss(cassette, rng)))


if __name__ == "__main__":
    main()
