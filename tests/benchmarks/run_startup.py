"""The wall time from starting `payonce run` to its command, to a first response, and to its exit.

    python -m tests.benchmarks.run_startup [--rounds N]

Bytecode is precompiled, as in an installed package. The target for the command's start is 1 s.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from payonce.testing import Provider
from tests.sidecar.run.support import build_environment
from tests.support import build_chat_body

SCRIPT = 'echo; curl -sf -o /dev/null "$OPENAI_BASE_URL/chat/completions" -d "$0" && echo'
EVENTS = ("The command starts", "It has its first response", "payonce exits")


def measure_events(environment):
    command = [sys.executable, "-m", "payonce", "run", "--budget", "1", "--"]
    command += ["sh", "-c", SCRIPT, json.dumps(build_chat_body())]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    start_time = time.perf_counter()
    with subprocess.Popen(command, env=environment, **streams) as process:
        seconds = [time.perf_counter() - start_time for _ in process.stdout]
        if process.wait():
            sys.exit(f"payonce run failed: {process.stderr.read().decode()}")
    return [*seconds, time.perf_counter() - start_time]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory, Provider() as provider:
        environment = build_environment(
            provider.url,
            PATH=os.environ["PATH"],
            HOME=directory,
            PAYONCE_DIR=f"{directory}/data",
            PYTHONPYCACHEPREFIX=f"{directory}/bytecode",
        )
        # This round only compiles the modules.
        measure_events(environment)
        rounds = [measure_events(environment) for _ in range(args.rounds)]
    print("| Event | Median | Maximum |\n|-|-|-|")
    for event, seconds in zip(EVENTS, zip(*rounds, strict=True), strict=True):
        print(f"| {event} | {statistics.median(seconds):.2f} s | {max(seconds):.2f} s |")


if __name__ == "__main__":
    main()
