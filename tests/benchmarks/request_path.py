"""Compares the middleware's CPU time per request between source trees, with no server in front.

python -m tests.benchmarks.request_path [OTHER_PLUGIN_DIRECTORY] [--rounds 15] [--trace WORKLOAD]

Each tree runs in its own process, and their rounds alternate.
"""

import argparse
import asyncio
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from tests.benchmarks import agent_sessions, apps
from tests.benchmarks.load import LoadProfile, build_body

ROOT = Path(__file__).parents[2]
POLICY = {"budgets": [{"per": level, "limit": 10**6} for level in ("tenant", "team", "org")]}
TENANT_COUNT = 20
# As uvicorn reports them.
ASGI_VERSIONS = {"version": "3.0", "spec_version": "2.3"}
SERIAL_PLACEHOLDER = b"#" * 10


class RequestWorkload(NamedTuple):
    load: LoadProfile
    requests_per_round: int
    concurrency: int = 1
    # Each round is a new agent session, whose conversation grows with every request.
    is_session: bool = False


def build_session_workload(path):
    return RequestWorkload(LoadProfile(0, 0, path=path), agent_sessions.TURN_COUNT, is_session=True)


WORKLOADS = {
    "hit": RequestWorkload(LoadProfile(3_000, 100), 3000),
    "miss": RequestWorkload(LoadProfile(3_000, 0), 320),
    "concurrent_miss": RequestWorkload(LoadProfile(3_000, 0), 320, 16),
    "stream": RequestWorkload(LoadProfile(3_000, 0, stream=True, temperature=1), 40),
    "agent_turn": RequestWorkload(LoadProfile(250_000, 0, stream=True, temperature=1), 20),
    "tool_turn": RequestWorkload(
        LoadProfile(250_000, 0, stream=True, temperature=1, uses_tools=True), 20
    ),
    "chat_session": build_session_workload(agent_sessions.CHAT),
    "messages_session": build_session_workload(agent_sessions.MESSAGES),
    "responses_session": build_session_workload(agent_sessions.RESPONSES),
}


class WorkloadDriver:
    """Calls an ASGI app directly with the requests of one workload."""

    def __init__(self, app, workload, first_serial):
        self.app = app
        self.workload = workload
        self.serials = itertools.count(first_serial)

    @cached_property
    def templates(self):
        load = self.workload.load
        if self.workload.is_session:
            return list(map(msgspec.json.encode, agent_sessions.build_session(load.path)))
        return [build_body(load)]

    async def send_request(self):
        serial, turn = divmod(next(self.serials), len(self.templates))
        if self.workload.load.keys:
            serial %= self.workload.load.keys
        body = self.templates[turn].replace(SERIAL_PLACEHOLDER, b"%010d" % serial)
        messages = [{"type": "http.request", "body": body}]

        async def receive():
            return messages.pop() if messages else await asyncio.Future()

        async def send(message):
            assert message.get("status", 200) == 200

        headers = [
            (b"host", b"localhost"),
            (b"authorization", b"Bearer tenant-%d" % (serial % TENANT_COUNT)),
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(body)),
        ]
        scope = {"type": "http", "method": "POST", "path": self.workload.load.path}
        scope |= {"headers": headers, "query_string": b"", "asgi": ASGI_VERSIONS}
        await self.app(scope, receive, send)

    async def measure_round(self):
        """Return the CPU time of all threads per request, in microseconds."""
        _, request_count, concurrency, _ = self.workload

        async def send_requests():
            for _ in range(request_count // concurrency):
                await self.send_request()
                await asyncio.sleep(0)

        start = time.process_time()
        await asyncio.gather(*(send_requests() for _ in range(concurrency)))
        return (time.process_time() - start) / request_count * 1e6

    async def count_calls_by_file(self):
        """Count the Python calls that one request makes in each file of the package."""
        package_directory = str(Path(sys.modules["payonce"].__file__).parent) + os.sep
        call_counts = Counter()

        def record_call(frame, event, _):
            if event == "call" and frame.f_code.co_filename.startswith(package_directory):
                call_counts[frame.f_code.co_filename.removeprefix(package_directory)] += 1

        sys.setprofile(record_call)
        try:
            await self.send_request()
        finally:
            sys.setprofile(None)
        return call_counts


async def run_child():
    """Read one command from each line of stdin, and print its result as JSON."""
    app = apps.middleware
    drivers = {
        name: WorkloadDriver(app, workload, index * 10**8)
        for index, (name, workload) in enumerate(WORKLOADS.items())
    }
    for line in sys.stdin:
        method, name = line.split()
        print(json.dumps(await getattr(drivers[name], method)()), flush=True)


class BenchmarkProcess:
    """A process that runs the middleware of one source tree, with its data in `directory`."""

    def __init__(self, plugin_directory, directory):
        directory.mkdir()
        (directory / "policy.yaml").write_text(json.dumps(POLICY))
        env = {
            "PYTHONPATH": f"{plugin_directory}{os.pathsep}{ROOT}",
            "PAYONCE_DIR": str(directory / "data"),
            "PAYONCE_POLICY_FILE": str(directory / "policy.yaml"),
            "PAYONCE_CACHE_ENABLED": "true",
        }
        command = [sys.executable, "-m", __spec__.name, "--child"]
        self.process = subprocess.Popen(
            command, env=os.environ | env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def call(self, method, workload_name):
        print(method, workload_name, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate()


def print_comparison(children, workload_name, round_count):
    rounds = [
        [child.call("measure_round", workload_name) for child in children]
        for _ in range(round_count + 1)
    ][1:]
    medians = [f"{statistics.median(times):9.1f} us" for times in zip(*rounds, strict=True)]
    ratios = [times[0] / times[-1] for times in rounds]
    print(f"{workload_name:18}", *medians, f"  ratio {statistics.median(ratios):.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", nargs="*", type=Path, help="the plugin directory of another tree")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--trace", choices=WORKLOADS, help="list the calls of one request by file")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return asyncio.run(run_child())
    with tempfile.TemporaryDirectory() as directory:
        trees = [ROOT / "plugin", *options.other]
        children = [
            BenchmarkProcess(tree, Path(directory, str(index))) for index, tree in enumerate(trees)
        ]
        if options.trace:
            children[0].call("measure_round", options.trace)
            call_counts = Counter(children[0].call("count_calls_by_file", options.trace))
            print(*(f"{count:5} {name}" for name, count in sorted(call_counts.items())), sep="\n")
            print(f"{call_counts.total()} calls in {len(call_counts)} files")
        else:
            for name in options.only:
                print_comparison(children, name, options.rounds)
        for child in children:
            child.close()
    return None


if __name__ == "__main__":
    main()
