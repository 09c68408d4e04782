"""Measure the CPU time of a ledger write, and one worker's throughput to PostgreSQL.

python -m tests.benchmarks.ledger [RECORDS]
"""

import sys
import tempfile
import time
from pathlib import Path

from payonce.config.settings import Settings
from payonce.ledger import open_ledger
from payonce.ledger.records import RequestRecord
from payonce.ledger.writer import format_timestamp
from tests.postgres_server import PostgresServer


def measure_writes(destination, count):
    now = format_timestamp(time.time())
    records = [RequestRecord(time=now, request_id=f"{n:024x}", outcome="hit") for n in range(count)]
    with tempfile.TemporaryDirectory() as directory:
        ledger = open_ledger(Settings(ledger=destination, dir=directory), "w", time.time, print)
        start_time, start_thread_time, start_process_time = (
            time.time(),
            time.thread_time(),
            time.process_time(),
        )
        for record in records:
            ledger.write(record)
        write_seconds = time.thread_time() - start_thread_time
        while any(Path(directory).glob("outbox/*")):
            time.sleep(0.05)
        print(
            f"{destination.partition(':')[0]}: {write_seconds / count * 1e6:.1f} us CPU a write, "
            f"{(time.process_time() - start_process_time) / count * 1e6:.1f} us in all, "
            f"{count / (time.time() - start_time):,.0f} records a second"
        )
        ledger.close()


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 200_000
    measure_writes("files", count)
    with PostgresServer() as server:
        measure_writes(server.url, count)
