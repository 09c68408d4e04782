"""Generate load on one server and measure its CPU time and latency."""

import itertools
import json
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx

_SCRIPT = Path(__file__).with_suffix(".lua")
_PROSE = "the of and a to in is that for it as with on be by this are from at or an which function"
_TOKENS = [*_PROSE.split(), '"quoted"', "naïve", "2027", "config.yaml", "(see below)", "list:\n-"]
# Replaced by the key index in each request body.
_KEY_PLACEHOLDER = "##########"
# The same headers as load.lua, so that requests hit the entries that it stored.
_HEADERS = {"accept": "application/json", "content-type": "application/json"}
_TOOL_COUNT = 20
_unused_keys = itertools.count(10**7, 10**6)


class LoadProfile(NamedTuple):
    size: int
    # 0 keys: no request repeats.
    keys: int
    tenants: int = 1
    stream: bool = False
    path: str = "/v1/chat/completions"
    temperature: float = 0
    # Each as "Name: value". An Authorization header here replaces the tenants' keys.
    headers: tuple = ()
    # The request has tools, and its conversation consists of tool calls and their results.
    uses_tools: bool = False


class LoadSample(NamedTuple):
    cpu_us: float
    per_second: float
    p99_ms: float
    requests: int


def build_body(load):
    """Build a system prompt and messages of about 1 KB each, or 10 KB from a size of 1 MB."""
    rng, message_size = random.Random(load.size), 900 if load.size < 10**6 else 9000

    def generate_text():
        return " ".join(rng.choices(_TOKENS, k=message_size))[:message_size]

    roles = itertools.chain(["system"], itertools.cycle(["user", "assistant"]))
    messages = [
        {"role": next(roles), "content": generate_text()}
        for _ in range(load.size // (message_size + 80))
    ]
    messages.append({"role": "user", "content": f"Question {_KEY_PLACEHOLDER}"})
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if load.stream else {}
    body = {"model": "gpt-4o-mini", "temperature": load.temperature, "messages": messages}
    if load.uses_tools:
        body["tools"] = [_build_tool(index, generate_text()) for index in range(_TOOL_COUNT)]
        del messages[2 : 2 + 2 * _TOOL_COUNT]
        for index in range(2, len(messages) - 2, 2):
            function = {"name": "tool_1", "arguments": json.dumps({"field_1": f"src/{index}.py"})}
            call = {"id": f"call_{index}", "type": "function", "function": function}
            messages[index]["tool_calls"] = [call]
            messages[index + 1] |= {"role": "tool", "tool_call_id": call["id"]}
    if load.path.endswith("/messages"):
        body |= {"model": "claude-haiku-4-5", "max_tokens": 1000}
        body["system"] = messages.pop(0)["content"]
    return json.dumps(streaming | body, ensure_ascii=False, separators=(",", ":")).encode()


def _build_tool(index, description):
    fields = {f"field_{n}": {"type": "string", "description": description[:80]} for n in range(8)}
    schema = {"type": "object", "properties": fields, "required": ["field_1"]}
    function = {"name": f"tool_{index}", "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def warm_cache(server, load):
    _run_wrk(server, load, 600, "warmup")
    _wait_until_idle(server)


def measure_load(server, load, seconds):
    before = _get_cpu_seconds(server)
    output = _run_wrk(server, load, seconds)
    used = _get_cpu_seconds(server) - before
    _wait_until_idle(server)
    requests, microseconds, p99, failed = map(int, output.rpartition("result")[2].split())
    if failed or not requests:
        raise RuntimeError(f"{failed} of {requests} requests failed:\n{server.log[-2000:]}")
    return LoadSample(used / requests * 1e6, requests / microseconds * 1e6, p99 / 1000, requests)


def measure_slow_server(server, load, seconds):
    """Measure without wrk, whose aborted final requests would skew a slow server's result."""
    body = build_body(load)
    keys = itertools.cycle(range(load.keys)) if load.keys else itertools.count(next(_unused_keys))

    def send_requests_until(deadline):
        latencies = []
        while (started := time.perf_counter()) < deadline:
            key = next(keys)
            headers = _HEADERS | {"authorization": f"Bearer sk-tenant-{key % load.tenants}"}
            content = body.replace(_KEY_PLACEHOLDER.encode(), b"%010d" % key)
            client.post(load.path, content=content, headers=headers).raise_for_status()
            latencies.append(time.perf_counter() - started)
        return latencies

    connections = _get_connection_count(load)
    with httpx.Client(base_url=server.url, timeout=60) as client:
        before, start = _get_cpu_seconds(server), time.perf_counter()
        with ThreadPoolExecutor(connections) as pool:
            each = pool.map(send_requests_until, [start + seconds] * connections)
            latencies = sorted(itertools.chain.from_iterable(each))
    elapsed, requests = time.perf_counter() - start, len(latencies)
    # LiteLLM logs a request after sending its response.
    _wait_until_idle(server)
    used = _get_cpu_seconds(server) - before
    p99 = latencies[requests * 99 // 100]
    return LoadSample(used / requests * 1e6, requests / elapsed, p99 * 1000, requests)


def get_memory_mb(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def _run_wrk(server, load, seconds, *mode):
    body = server.directory.parent / f"body-{server.process.pid}.json"
    body.write_bytes(build_body(load))
    connections = _get_connection_count(load)
    first = 0 if load.keys else next(_unused_keys)
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s", "-s", _SCRIPT]
    options += [f"-H{header}" for header in load.headers]
    arguments = [body, load.keys, load.tenants, first, *mode]
    command = ["wrk", *options, server.url + load.path, "--", *arguments]
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout


def _get_connection_count(load):
    """Slow requests get few connections, since those that wrk aborts also use CPU time."""
    return 2 if load.stream or load.size > 10**6 else 16


def _get_cpu_seconds(server):
    """User and system time of all the server's threads, by the kernel's clock for that process."""
    return time.clock_gettime((~server.process.pid << 3) | 2)


def _wait_until_idle(server):
    for _ in range(200):
        before = _get_cpu_seconds(server)
        time.sleep(0.1)
        if _get_cpu_seconds(server) - before < 0.025:
            return
