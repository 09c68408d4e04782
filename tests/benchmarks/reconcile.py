"""The CPU time and memory of `payonce reconcile`, on disk and on Redis.

python -m tests.benchmarks.reconcile [ATTEMPTS]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from payonce.ledger.records import AttemptRecord, RequestRecord
from payonce.ledger.writer import FileLedger, format_timestamp
from tests.redis_server import RedisServer


def write_ledger(directory, count):
    """A fifth of the attempts are pending, and late.csv settles them."""
    ledger = FileLedger(directory, "w", time.time, print)
    rows = ["attempt_id,cost_usd"]
    for number in range(count):
        shared = {
            "time": format_timestamp(time.time()),
            "request_id": f"{number:024x}",
            "tenant": "t",
        }
        settlement = {"settlement_state": "settled", "cost_usd": "0.001"}
        if number % 5 == 0:
            settlement = {"estimated_cost_usd": "0.01"}
            rows.append(f"a{number:023x},0.001")
        ledger.write(AttemptRecord(attempt_id=f"a{number:023x}", **shared, **settlement))
        ledger.write(RequestRecord(outcome="miss", **shared))
    ledger.close()
    (directory / "late.csv").write_text("\n".join(rows))


def measure_reconcile(directory, count, **env):
    write_ledger(directory, count)
    env = os.environ | env | {"PAYONCE_DIR": str(directory), "PAYONCE_SECRET": "ab" * 32}
    for argument in ("--rebuild", "--json", "late.csv"):
        command = [sys.executable, "-m", "payonce", "reconcile", argument]
        process = subprocess.Popen(command, env=env, cwd=directory, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        seconds = usage.ru_utime + usage.ru_stime
        print(f"{directory.name} {argument}: {seconds:.1f} s, {usage.ru_maxrss >> 10} MB")


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 100_000
    with tempfile.TemporaryDirectory() as directory, RedisServer(Path(directory, "db")) as redis:
        measure_reconcile(Path(directory, "disk"), count)
        measure_reconcile(Path(directory, "redis"), count, PAYONCE_REDIS_URL=redis.url)
