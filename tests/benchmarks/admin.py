"""Measure the latency of each admin route, with few tenants and with many. Needs wrk.

python -m tests.benchmarks.admin [--tenants 10 10000] [--rounds 15]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from tests.benchmarks.load import LoadProfile, warm_cache
from tests.benchmarks.run import APPS, POLICY
from tests.support import ADMIN, ROOT, create_uvicorn_server

CACHE, BUDGET = "/api/config/cache/response", "/api/config/budget"
RULE = {"per": "team", "name": "search", "limit": 50}
CALLS = [
    ("GET", CACHE, None),
    ("GET", "/payonce/metrics", None),
    ("GET", f"{BUDGET}?tenant=Bearer+sk-tenant-1", None),
    ("GET", f"{BUDGET}s?top=100", None),
    ("GET", "/payonce/console/pending", None),
    ("PUT", BUDGET, RULE),
    ("PUT", f"{CACHE}/config", {"ttlSeconds": 600}),
    ("DELETE", f"{CACHE}?tenant=Bearer+sk-tenant-2", None),
]


def measure_request_ms(server, method, path, body):
    started = time.perf_counter()
    server.client.request(method, path, json=body, headers=ADMIN).raise_for_status()
    return (time.perf_counter() - started) * 1000


def measure_routes(tenants, rounds):
    """Return each route's median latency, with one cached response for each tenant."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        policy = Path(temporary_directory, "policy.yaml")
        policy.write_text(json.dumps(POLICY))
        env = {"PAYONCE_CACHE_ENABLED": 1, "PAYONCE_POLICY_FILE": policy, "PYTHONPATH": ROOT}
        with create_uvicorn_server(
            Path(temporary_directory, "server"), f"{APPS}:middleware", env
        ) as server:
            warm_cache(server, LoadProfile(3000, tenants, tenants))
            return [
                statistics.median(measure_request_ms(server, *call) for _ in range(rounds))
                for call in CALLS
            ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, nargs="+", default=[10, 10_000])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    columns = [measure_routes(tenants, options.rounds) for tenants in options.tenants]
    print("| Route |", " | ".join(f"{count:,} tenants, ms" for count in options.tenants), "|")
    print("|-" * (len(columns) + 1) + "|")
    for (method, path, _), *latencies in zip(CALLS, *columns, strict=True):
        route = f"`{method} {path.partition('?')[0]}`"
        print("|", " | ".join([route, *(f"{latency:.1f}" for latency in latencies)]), "|")


if __name__ == "__main__":
    main()
