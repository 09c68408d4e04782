"""Server CPU per request: `payonce serve` against other gateways. Needs Linux and wrk.

python -m tests.benchmarks.gateways [--portkey DIR] [--litellm VENV] [--baseline PLUGIN]

DIR is where `npm install @portkey-ai/gateway` ran. VENV is a virtual environment with
`litellm[proxy]==1.114.3` and `litellm-proxy==1.114.3`. PLUGIN is the `plugin` directory of another
commit. A peer that is not given is left out. Portkey 1.15.2 fails each stream unless
`@hono/node-server@1.13` is installed with it.
"""

import argparse
import asyncio
import json
import secrets
import statistics
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from payonce.testing import Provider
from tests.benchmarks.apps import STREAM, STREAM_BY_PATH, TEXT, run_baseline_app
from tests.benchmarks.load import LoadProfile, measure_load, warm_cache
from tests.redis_server import HOST
from tests.support import ServerProcess, create_uvicorn_server

MISS = LoadProfile(3000, 0, 100)
HIT = LoadProfile(3000, 1000, 100)
MESSAGES = MISS._replace(path="/v1/messages")
AGENT_TURN = LoadProfile(250_000, 0, stream=True, temperature=1)
MESSAGES_TURN = AGENT_TURN._replace(path="/v1/messages")
# Portkey's gateway has no option for its address, and would listen on all of them.
ON_LOOPBACK = f"""
const {{ prototype }} = require("net").Server, listen = prototype.listen;
prototype.listen = function (port, ...rest) {{
  return listen.call(this, port, "{HOST}", rest.pop());
}};
"""
# The payonce case, the peer, and the maximum ratio of their CPU times.
COMPARISONS = [
    ("serve, miss", "Portkey", 0.5),
    ("serve, leased hit", "Portkey", 0.2),
    ("serve, miss on Messages", "LiteLLM Rust, Messages", 0.9),
    ("serve, agent turn", "Portkey, agent turn", 0.5),
    ("serve, agent turn on Messages", "LiteLLM Rust, agent turn on Messages", 0.9),
    *((f"serve, {name}", f"baseline, {name}", None) for name in ("miss", "agent turn")),
]


class GatewayCase(NamedTuple):
    name: str
    server: ServerProcess
    load: LoadProfile


class ExternalServer(ServerProcess):
    """A server that is not a Python module."""

    def __init__(self, directory, command, env=None, *, ready):
        super().__init__(directory, command, env, ready=ready, cwd=directory)
        self._command = [str(part).format(port=self.port) for part in command]


async def run_stream_app(scope, receive, send):
    """Send each event in a TCP segment of its own, as a provider does."""
    if scope.get("method") != "POST":
        await run_baseline_app(scope, receive, send)
        return
    while (await receive()).get("more_body"):
        pass
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for event in STREAM_BY_PATH.get(scope["path"], STREAM):
        await send({"type": "http.response.body", "body": event, "more_body": True})
        await asyncio.sleep(0.001)
    await send({"type": "http.response.body"})


def start_payonce_cases(stack, directory, provider, stream_url, name="serve", **env):
    """With the cache, two budgets and the ledger on."""

    def start_server(url, **extra_env):
        command = ["payonce", "serve", "--upstream", url, "--port", "{port}"]
        server_directory = tempfile.mkdtemp(dir=directory)
        return stack.enter_context(ServerProcess(server_directory, command, env | extra_env))

    env |= {"PAYONCE_BUDGET_PER_TENANT": 10**6, "PAYONCE_BUDGET_TOTAL": 10**6}
    miss_server, stream_server = start_server(provider.url), start_server(stream_url)
    yield GatewayCase(f"{name}, miss", miss_server, MISS)
    yield GatewayCase(f"{name}, agent turn", stream_server, AGENT_TURN)
    if name == "serve":
        yield GatewayCase("serve, miss on Messages", miss_server, MESSAGES)
        yield GatewayCase("serve, agent turn on Messages", stream_server, MESSAGES_TURN)
        yield GatewayCase(
            "serve, leased hit", start_server(provider.url, PAYONCE_AUTH_LEASE=60), HIT
        )


def start_portkey_cases(stack, directory, provider, stream_url, installed):
    script = installed / "node_modules/@portkey-ai/gateway/build/start-server.js"
    command = [
        "node",
        "--require",
        directory / "loopback.cjs",
        script,
        "--port={port}",
        "--headless",
    ]
    server = ExternalServer(directory, command, {"NODE_ENV": "production"}, ready="/")
    (directory / "loopback.cjs").write_text(ON_LOOPBACK)
    stack.enter_context(server)
    for name, url, load in (
        ("Portkey", provider.url, MISS),
        ("Portkey, agent turn", stream_url, AGENT_TURN),
    ):
        headers = ("x-portkey-provider: openai", f"x-portkey-custom-host: {url}/v1")
        yield GatewayCase(name, server, load._replace(headers=headers))


def start_rust_case(stack, directory, venv, name, upstream_url, load):
    key = f"sk-{secrets.token_hex(24)}"
    params = {"model": "anthropic/claude-haiku-4-5", "api_base": upstream_url, "api_key": "key"}
    config = {
        "model_list": [{"model_name": "claude-haiku-4-5", "litellm_params": params}],
        "general_settings": {"master_key": key},
    }
    command = [venv / "bin/litellm", "--config", "config.yaml", "--host", HOST, "--port", "{port}"]
    env = {"LITELLM_RUST_FIRST": 1, "LITELLM_LOCAL_MODEL_COST_MAP": True}
    server_directory = Path(tempfile.mkdtemp(dir=directory))
    server = ExternalServer(server_directory, command, env, ready="/health/liveliness")
    (server_directory / "config.yaml").write_text(json.dumps(config))
    stack.enter_context(server)
    load = load._replace(headers=(f"Authorization: Bearer {key}",))
    return GatewayCase(f"LiteLLM Rust, {name}", find_gateway_process(server), load)


def find_gateway_process(server):
    """LiteLLM's supervisor starts the Rust gateway and a Python proxy. We measure the first."""
    for listing in Path(f"/proc/{server.process.pid}/task").glob("*/children"):
        for pid in listing.read_text().split():
            if Path(f"/proc/{pid}/comm").read_text().strip() == "litellm-gateway":
                attributes = {"url": server.url, "directory": server.directory, "log": server.log}
                return SimpleNamespace(process=SimpleNamespace(pid=int(pid)), **attributes)
    raise RuntimeError(f"LiteLLM started no Rust gateway:\n{server.log[-2000:]}")


def measure_case(case, provider, seconds):
    """Raise if the upstream call count does not match the expected hits or misses."""
    if case.load.stream:
        # The streams that wrk aborts at the end are a smaller share of a longer round.
        return measure_load(case.server, case.load, 3 * seconds)
    if case.load.keys:
        # Renew the authorization leases, which expire while other servers are measured.
        warm_cache(case.server, case.load)
    before = provider.count()
    result = measure_load(case.server, case.load, seconds)
    call_count = provider.count() - before
    # The mock provider checks no keys, so each key needs one upstream 2xx a minute.
    if call_count > case.load.tenants if case.load.keys else call_count < result.requests:
        raise RuntimeError(
            f"{case.name}: {call_count} upstream calls for {result.requests} requests"
        )
    return result


def print_report(samples):
    print("| Gateway | CPU µs | Requests a second | p99 ms |\n|-|-|-|-|")
    for name, case_samples in samples.items():
        medians = map(statistics.median, zip(*case_samples, strict=True))
        print("| {} | {:,.0f} | {:,.0f} | {:,.1f} |".format(name, *medians))
    print()
    for subject, peer, target in COMPARISONS:
        if subject in samples and peer in samples:
            pairs = zip(samples[subject], samples[peer], strict=True)
            ratio = statistics.median(a.cpu_us / b.cpu_us for a, b in pairs)
            target_status = ""
            if target:
                target_status = f" (target {target}x: {'met' if ratio <= target else 'MISSED'})"
            print(f"{subject}: {ratio:.2f}x the CPU of {peer}{target_status}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--portkey", type=Path)
    parser.add_argument("--litellm", type=Path)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--no-streams", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        provider = stack.enter_context(Provider(record=False))
        provider.script(text=TEXT)
        stream_server = create_uvicorn_server(directory, f"{__spec__.name}:run_stream_app")
        stream_url = stack.enter_context(stream_server).url
        upstreams = (provider, stream_url)
        cases = list(start_payonce_cases(stack, directory, *upstreams))
        if options.baseline:
            path = options.baseline.absolute()
            cases += start_payonce_cases(stack, directory, *upstreams, "baseline", PYTHONPATH=path)
        if options.portkey:
            installed = options.portkey.absolute()
            cases += start_portkey_cases(stack, directory / "portkey", *upstreams, installed)
        if options.litellm:
            start_case = partial(start_rust_case, stack, directory, options.litellm.absolute())
            cases.append(start_case("Messages", provider.url, MESSAGES))
            cases.append(start_case("agent turn on Messages", stream_url, MESSAGES_TURN))
        cases = [case for case in cases if not (options.no_streams and case.load.stream)]
        samples = {case.name: [] for case in cases}
        # The first round is a warm-up for Node's JIT compiler and is discarded.
        for number in range(options.rounds + 1):
            print(f"round {number} of {options.rounds}", file=sys.stderr)
            for case in cases:
                result = measure_case(case, provider, options.seconds)
                if number:
                    samples[case.name].append(result)
    print_report(samples)


if __name__ == "__main__":
    main()
