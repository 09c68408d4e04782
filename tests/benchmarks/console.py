"""A hit's p99 with the console closed and open, on a large ledger. Needs Linux and wrk.

python -m tests.benchmarks.console [--records 10000000] [--viewers 3] [--rounds 3] [--seconds 10]

A viewer polls the page's routes at the page's interval. No browser runs, since an operator's is on
another machine. It then times each step from a day to one request. Exits with 1 if the p99 more
than doubles.
"""

import argparse
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import httpx

from payonce import PayOnceMiddleware
from tests.benchmarks.apps import run_baseline_app
from tests.benchmarks.load import LoadProfile, measure_load, warm_cache
from tests.benchmarks.report import DAYS, FIRST_DAY, write_ledger
from tests.support import ADMIN, ServerProcess

HITS = LoadProfile(3000, 1000, 100)
OVERVIEW = "/payonce/console/overview?range=30d"
ADVICE = "/payonce/console/advice?range=30d"
OTHER_PATHS = [
    "/payonce/console/refusals",
    "/api/config/budgets?top=100",
    "/payonce/console/pending",
    "/api/config/cache/response",
]
REFRESH_SECONDS = 5
POLL_SECONDS = 0.1


def create_app():
    """The middleware around the baseline app, with its clock one day after the last record."""
    start_time = datetime.combine(FIRST_DAY + timedelta(days=DAYS), datetime.min.time(), UTC)
    offset = start_time.timestamp() - time.time()

    async def authorize(connection):
        return connection.headers["authorization"]

    return PayOnceMiddleware(
        run_baseline_app, authorize=authorize, clock=lambda: time.time() + offset
    )


@contextmanager
def run_viewers(server, viewers):
    closed = threading.Event()

    def poll(client, path):
        while not closed.is_set():
            client.get(path).raise_for_status()
            closed.wait(REFRESH_SECONDS)

    paths = [OVERVIEW, ADVICE, *OTHER_PATHS] * viewers
    client = httpx.Client(base_url=server.url, headers=ADMIN, timeout=60)
    with client, ThreadPoolExecutor(len(paths)) as pool:
        polls = [pool.submit(poll, client, path) for path in paths]
        try:
            yield
        finally:
            closed.set()
    for each in polls:
        each.result()


def wait_for_query_result(server, path):
    while True:
        data = server.client.get(path, headers=ADMIN).json()["data"]
        if data["error"]:
            raise RuntimeError(f"{path}: {data['error']}")
        if data["figures"] is not None:
            return data["figures"]
        time.sleep(POLL_SECONDS)


def measure_views(server, overview):
    """Return the seconds until each view of an investigation has its first result."""
    durations = {}

    def read_view(name, route, parameters):
        start_time = time.monotonic()
        figures = wait_for_query_result(server, f"/payonce/console/{route}?{urlencode(parameters)}")
        durations[name] = time.monotonic() - start_time
        return figures

    day = {"day": overview["timeline"][0]["group"][0]}
    figures = read_view("A day", "overview", day)
    read_view("A day's requests", "requests", day)
    (team,), (model,) = (figures["by"][level][0]["keys"] for level in ("team", "model"))
    read_view("A day, a team and a model", "overview", day | {"team": team, "model": model})
    hour = {"hour": figures["timeline"][0]["group"][0]}
    request, *_ = read_view("An hour's requests", "requests", hour)["rows"]
    read_view("One request", "explanation", {"request": request["request_id"]})
    start_time = time.monotonic()
    server.client.get("/payonce/console/csv", params=hour, headers=ADMIN).raise_for_status()
    return durations | {"An hour's requests as CSV": time.monotonic() - start_time}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000_000)
    parser.add_argument("--viewers", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=10)
    options = parser.parse_args()
    command = ["uvicorn", "--factory", f"{__spec__.name}:create_app", "--port", "{port}"]
    # uvicorn's default keep-alive timeout equals REFRESH_SECONDS, which would race with a poll.
    command += ["--timeout-keep-alive", "60"]
    env = {"PAYONCE_CACHE_ENABLED": 1, "PAYONCE_CACHE_TTL": "1d", "PAYONCE_BUDGET_PER_TENANT": 1000}

    with tempfile.TemporaryDirectory() as temporary_directory:
        server = ServerProcess(temporary_directory, [*command, "--no-access-log"], env, ready="/")
        write_ledger(server.directory, options.records)

        def measure_p99():
            rounds = range(options.rounds)
            return statistics.median(
                measure_load(server, HITS, options.seconds).p99_ms for _ in rounds
            )

        def measure_stable_p99():
            """Repeat until the p99 stops falling: writing the ledger causes background I/O."""
            before, now = float("inf"), measure_p99()
            while now < 0.9 * before:
                before, now = now, measure_p99()
            return min(before, now)

        with server:
            warm_cache(server, HITS)
            misses = server.client.get("/").text
            results = {"Closed": measure_stable_p99()}
            opened = time.monotonic()

            def time_first_result(path):
                return wait_for_query_result(server, path), time.monotonic() - opened

            with run_viewers(server, options.viewers), ThreadPoolExecutor() as pool:
                # In threads, since the results may arrive before `measure_p99` returns.
                first_results = pool.map(time_first_result, (OVERVIEW, ADVICE))
                results["Open, first reading"] = measure_p99()
                (overview, waited), (_, advice_seconds) = first_results
                results["Open, refreshing"] = measure_p99()
            view_durations = measure_views(server, overview)
            if server.client.get("/").text != misses:
                raise RuntimeError("some of the requests were not hits")

    print("| Console | A hit's p99, ms | Against closed |\n|-|-|-|")
    for name, milliseconds in results.items():
        print(f"| {name} | {milliseconds:.2f} | {milliseconds / results['Closed']:.2f}x |")
    print("\n| View | Seconds |\n|-|-|")
    for name, seconds in view_durations.items():
        print(f"| {name} | {seconds:.2f} |")
    requests = overview["total"]["requests"]
    print(f"\nIt showed {requests:,} requests within {waited:.1f} s of opening, under this load,")
    print(f"and the advice within {advice_seconds:.1f} s.")
    return int(max(results.values()) > 2 * results["Closed"])


if __name__ == "__main__":
    sys.exit(main())
