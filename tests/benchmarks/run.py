"""Measures payonce against a bare ASGI app and LiteLLM, in one run. Needs Linux, wrk and Redis.

python -m tests.benchmarks.run [--rounds 5] [--seconds 2] [--only TEXT]
"""

import argparse
import compileall
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from payonce.testing import Provider
from tests.benchmarks import apps
from tests.benchmarks.load import (
    LoadProfile,
    get_memory_mb,
    measure_load,
    measure_slow_server,
    warm_cache,
)
from tests.redis_server import HOST, RedisServer
from tests.support import ROOT, ServerProcess

APPS = "tests.benchmarks.apps"
KB3, KB100, MB2 = 3_000, 100_000, 2_000_000
SIZES = {KB3: "3 KB", KB100: "100 KB", MB2: "2 MB"}
MANY_KEYS = {
    KB3: LoadProfile(KB3, 1000, 100),
    KB100: LoadProfile(KB100, 100, 20),
    MB2: LoadProfile(MB2, 8, 4),
}
# LiteLLM's local cache has a capacity of 200 responses, of any size.
FEW_KEYS = MANY_KEYS | {KB3: LoadProfile(KB3, 50, 50), KB100: LoadProfile(KB100, 50, 20)}
MISS = {size: LoadProfile(size, 0, 100) for size in SIZES}
REPLAY = LoadProfile(KB3, 4, 2, stream=True)
LIVE = LoadProfile(KB3, 0, 100, stream=True, temperature=1)
OTHER = LoadProfile(KB3, 0, path="/v1/moderations")
MESSAGES = LoadProfile(KB3, 0, 100, path="/v1/messages")
# The fastest cache that LiteLLM has without a server. Releases from 1.116 on have none on disk.
LITELLM_CACHE = "litellm local"
if (Path(find_spec("litellm").origin).parent / "caching/disk_cache.py").exists():
    LITELLM_CACHE = "litellm disk"
# These are measured at the same time on one core, so that both run under the same system load.
# Each slows the other, so the other rows have a LiteLLM that runs alone.
PAIRS = (
    {"callback miss", "litellm, paired"},
    {"callback", f"{LITELLM_CACHE}, paired"},
    {"redis, paired", "redis, unencrypted"},
)
POLICY = {"budgets": [{"per": level, "limit": 10**6} for level in ("tenant", "team", "org")]}


class BenchmarkRow(NamedTuple):
    """The result is (`subject` - `overhead`) / `baseline` in CPU per request, or the inverse."""

    name: str
    subject: tuple
    baseline: tuple
    target: str
    overhead: tuple | None = None


def iter_rows():
    for size, label in SIZES.items():
        for keys, load in (("one key", LoadProfile(size, 1)), ("many keys", MANY_KEYS[size])):
            yield BenchmarkRow(
                f"Middleware hit, {label}, {keys}", ("disk", load), ("floor", load), "<= 2x"
            )
    hit = FEW_KEYS[KB3]
    yield BenchmarkRow("Middleware hit, 3 KB", ("disk", hit), (LITELLM_CACHE, hit), ">= 40x")
    yield BenchmarkRow(
        "Middleware hit on Redis, 3 KB", ("redis", hit), ("litellm redis", hit), ">= 20x"
    )
    # On Redis every hit is decrypted. On disk a worker keeps recent entries in memory.
    yield BenchmarkRow(
        "Encryption, a hit on Redis",
        ("redis, paired", hit),
        ("redis, unencrypted", hit),
        "<= 1.05x",
    )
    yield BenchmarkRow("Stream replay", ("disk", REPLAY), (LITELLM_CACHE, REPLAY), ">= 20x")
    for (size, load), target in zip(MISS.items(), ("<= 5%", "<= 8%", "<= 20%"), strict=True):
        name = f"Middleware miss, {SIZES[size]}"
        yield BenchmarkRow(
            name, ("miss", load), ("litellm", load), target, overhead=("floor", load)
        )
    yield BenchmarkRow(
        "Metering a stream", ("miss", LIVE), ("litellm", LIVE), "<= 10%", ("floor", LIVE)
    )
    for size, label in SIZES.items():
        load, litellm_cache = FEW_KEYS[size], f"{LITELLM_CACHE}, paired"
        yield BenchmarkRow(
            f"Callback hit, {label}", ("callback", load), (litellm_cache, load), "<= 0.7x"
        )
    misses = {SIZES[size]: load for size, load in MISS.items()}
    for label, load in (misses | {"a stream": LIVE, "Messages": MESSAGES}).items():
        target = "<= 1.25x" if load.size == MB2 else "<= 1.08x"
        baseline = ("litellm, paired", load)
        yield BenchmarkRow(f"Callback miss, {label}", ("callback miss", load), baseline, target)
    yield BenchmarkRow("Leased hit, 3 KB", ("leased", hit), (LITELLM_CACHE, hit), ">= 20x")
    yield BenchmarkRow("Another route", ("disk", OTHER), ("floor", OTHER), "<= 1.05x")
    full = ("full", LoadProfile(KB3, 100_000, 100))
    yield BenchmarkRow(
        "Hit with 100,000 entries in use", full, ("sparse", MANY_KEYS[KB3]), "<= 1.5x"
    )


def create_server(name, directory, provider, redis):
    """One uvicorn worker with uvloop and httptools. The server `floor` is the bare ASGI app."""
    (directory / "policy.yaml").write_text(json.dumps(POLICY))
    env = {"PAYONCE_CACHE_ENABLED": 1, "PAYONCE_POLICY_FILE": directory / "policy.yaml"}
    env |= {"PAYONCE_CACHE_SKIP_STREAMING": 0, "PYTHONPATH": ROOT}
    app, ready = f"{APPS}:{'run_baseline_app' if name == 'floor' else 'middleware'}", "/"
    if name == "floor":
        # Otherwise glibc unmaps a large body's pages after each request, which slows the baseline.
        env |= {"MALLOC_TRIM_THRESHOLD_": 1 << 26, "MALLOC_MMAP_THRESHOLD_": 1 << 25}
    elif name.startswith("redis"):
        env |= {"PAYONCE_REDIS_URL": redis.url, "PAYONCE_REDIS_PREFIX": re.sub(r"\W", "", name)}
        if name.endswith("unencrypted"):
            app = f"{APPS}:unencrypted_middleware"
    elif name in ("full", "sparse"):
        env["PAYONCE_CACHE_MAX_SIZE"] = 200_000
    elif name.startswith(("litellm", "callback", "leased")):
        app, ready = "litellm.proxy.proxy_server:app", "/health/liveliness"
        env["CONFIG_FILE_PATH"] = write_litellm_config(name, directory / name, provider, redis)
        env["PAYONCE_AUTH_LEASE"] = 60 if name == "leased" else 0
    options = ["--host", HOST, "--port", "{port}", "--loop", "uvloop", "--http", "httptools"]
    return ServerProcess(
        directory / name, ["uvicorn", app, *options, "--no-access-log"], env, ready=ready
    )


def write_litellm_config(name, directory, provider, redis):
    params = {"model": "openai/gpt-4o-mini", "api_base": f"{provider.url}/v1", "api_key": "key"}
    claude = {"model": "anthropic/claude-haiku-4-5", "api_base": provider.url}
    caches = {
        "litellm disk": {"type": "disk", "disk_cache_dir": str(directory / "cache")},
        "litellm local": {"type": "local"},
        "litellm redis": {"type": "redis", "host": HOST, "port": redis.port},
    }
    settings = {} if name.startswith("litellm") else {"callbacks": "payonce.litellm.callback"}
    name = name.removesuffix(", paired")
    if name in caches:
        # By default it would skip any request of over four messages.
        settings = {
            "cache": True,
            "cache_params": {**caches[name], "max_messages": None, "ttl": 3600},
        }
    config = {
        "model_list": [
            {"model_name": "gpt-4o-mini", "litellm_params": params},
            {"model_name": "claude-haiku-4-5", "litellm_params": params | claude},
        ],
        "litellm_settings": settings,
        "general_settings": {
            "master_key": f"sk-{os.urandom(24).hex()}",
            "custom_auth": f"{APPS}.authenticate",
        },
    }
    directory.mkdir()
    (directory / "config.yaml").write_text(json.dumps(config))
    return directory / "config.yaml"


def measure_servers(servers, load, provider, seconds):
    """Raise if the upstream call count does not match the expected hits or misses."""
    name, server = next(iter(servers.items()))
    is_proxy = "CONFIG_FILE_PATH" in server.env

    def count_upstream_calls():
        return provider.count() if is_proxy else int(server.client.get("/").text)

    configure_provider(provider, load)
    run = measure_load
    if name == "leased":
        # Renew the 60 s leases, which expire while other servers are measured.
        warm_cache(server, load)
    elif is_proxy:
        # LiteLLM has low throughput and infrequent garbage collections, so it needs longer rounds.
        run = measure_slow_server
        seconds *= 5
    before = count_upstream_calls()
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda each: run(each, load, seconds), servers.values()))
    call_count = count_upstream_calls() - before
    requests = sum(result.requests for result in results)
    should_hit = load.keys and name != "floor"
    if call_count if should_hit else call_count < requests:
        raise RuntimeError(f"{name}: {call_count} upstream calls for {requests} of {load}")
    return dict(zip(servers, results, strict=True))


def iter_measurement_groups(cases):
    """Yield the server names to measure together and their load, with compared ones adjacent."""
    for load in sorted({load for _, load in cases}):
        names = {name for name, case_load in cases if case_load == load}
        pairs = [pair for pair in PAIRS if pair <= names]
        for name in sorted(names.difference(*pairs)):
            yield [name], load
        for pair in pairs:
            yield sorted(pair), load


def set_single_core_affinity(server):
    core = max(os.sched_getaffinity(0))
    for thread in os.listdir(f"/proc/{server.process.pid}/task"):
        os.sched_setaffinity(int(thread), {core})


def configure_provider(provider, load):
    provider.reset()
    provider.script(**{"events": apps.EVENTS} if load.stream else {"text": apps.TEXT})


def measure_import_seconds(statement):
    def measure_once(code):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], check=True)
        return time.perf_counter() - started

    return min(measure_once(statement) for _ in range(3)) - min(
        measure_once("pass") for _ in range(3)
    )


def evaluate_target(row, rounds):
    """Return the median ratio with its maximum deviation, and whether it meets the target."""
    ratios = [(cpu[row.subject] - cpu.get(row.overhead, 0)) / cpu[row.baseline] for cpu in rounds]
    ratio, (sign, threshold) = statistics.median(ratios), row.target.split()
    max_deviation = max(abs(each / ratio - 1) for each in ratios)
    value = ratio * 100 if threshold.endswith("%") else 1 / ratio if sign == ">=" else ratio
    is_met = value >= float(threshold[:-1]) if sign == ">=" else value <= float(threshold[:-1])
    result = f"{value:.{0 if value > 30 else 2}f}{threshold[-1]} ±{max_deviation:.0%}"
    return result, "met" if is_met else "MISSED"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--only", default="", help="a pattern for the rows to measure")
    options = parser.parse_args()
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
    # As pip does for LiteLLM, and for payonce when it is not installed from a checkout.
    compileall.compile_dir(ROOT / "plugin", quiet=1)
    selected_rows = [row for row in iter_rows() if re.search(options.only, row.name, re.I)]
    cases = list(
        dict.fromkeys(c for r in selected_rows for c in (r.subject, r.baseline, r.overhead) if c)
    )
    samples = {case: [] for case in cases}
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        provider = stack.enter_context(Provider(record=False))
        redis = stack.enter_context(RedisServer(directory / "redis-server"))
        servers = {
            name: stack.enter_context(create_server(name, directory, provider, redis))
            for name in dict(cases)
        }
        for name in servers.keys() & set().union(*PAIRS):
            set_single_core_affinity(servers[name])
        for name, load in cases:
            configure_provider(provider, load)
            warm_cache(servers[name], load if load.keys else load._replace(keys=1))
        # Each round measures every case, so that a temporary slowdown affects all of them.
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
            for names, load in iter_measurement_groups(cases):
                server_group = {name: servers[name] for name in names}
                for name, result in measure_servers(
                    server_group, load, provider, options.seconds
                ).items():
                    samples[name, load].append(result)
        memory = {
            n: get_memory_mb(s) for n, s in servers.items() if "CONFIG_FILE_PATH" not in s.env
        }

    medians = {
        case: [statistics.median(v) for v in zip(*s, strict=True)] for case, s in samples.items()
    }
    rounds = [{case: s[n].cpu_us for case, s in samples.items()} for n in range(options.rounds)]

    def format_medians(case):
        return "{:,.0f} / {:,.0f} / {:,.1f}".format(*medians[case])

    print("| Path | payonce: CPU µs / per s / p99 ms | Beside | Its figures | Result | Target | |")
    print("|-|-|-|-|-|-|-|")
    for row in selected_rows:
        result, is_met = evaluate_target(row, rounds)
        baseline = [row.baseline[0], format_medians(row.baseline)]
        print(
            "|",
            " | ".join(
                [row.name, format_medians(row.subject), *baseline, result, row.target, is_met]
            ),
            "|",
        )
    print("\nResident memory, MB:", ", ".join(f"{name} {mb:.0f}" for name, mb in memory.items()))
    if not options.only:
        payonce_seconds, litellm_seconds = map(
            measure_import_seconds, ("from payonce import PayOnceMiddleware", "import litellm")
        )
        print(
            f"Import: {payonce_seconds:.2f} s, "
            f"{payonce_seconds / litellm_seconds:.1%} of LiteLLM's {litellm_seconds:.2f} s"
        )


if __name__ == "__main__":
    main()
