"""Times `payonce explain` and one hour's `payonce requests`, after a first report.

    python tests/benchmarks/explain.py [--records N] [--keep DIR] [--postgres]

Each run is a separate process, start-up included. The ledger takes about 600 bytes a record, and
`--postgres` loads a copy into a temporary server. Exits with 1 when a target is missed. The targets
are for ten million records on two cores.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import msgspec

sys.path.insert(0, str(Path(__file__).parents[2]))

from payonce.ledger.postgres.database import LedgerDatabase, insert_records
from payonce.ledger.reader import FileScanner, LedgerReader, ScanStats, list_ledger_files
from payonce.ledger.records import AttemptRecord, RequestRecord
from tests.benchmarks.report import DAYS, FIRST_DAY, LedgerRecordGenerator, write_ledger
from tests.postgres_server import PostgresServer

RUN_COUNT = 3


class CallIdGenerator(LedgerRecordGenerator):
    """Gives each request a call id, as LiteLLM does.

    It omits null fields, so the files are quicker to write, while their Parquet copy is the same.
    """

    def generate_request(self, now):
        records, call_id = super().generate_request(now), self.generate_id()
        for record in records:
            if isinstance(record, AttemptRecord | RequestRecord):
                record.host_request_id = call_id
        return [
            {name: value for name, value in fields.items() if value is not None}
            for fields in msgspec.to_builtins(records)
        ]


def load_database(server, directory):
    url = server.create_database()
    with LedgerDatabase(url).connect() as connection:
        connection.execute("SET synchronous_commit = off")
        for path in list_ledger_files([directory]):
            for batch in FileScanner(ScanStats()).iter_batches(path):
                insert_records(connection, batch)
        connection.execute("VACUUM ANALYZE")
    return url


def time_command(environment, *arguments):
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "payonce", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{' '.join(arguments)} failed: {result.stderr}")
    return time.perf_counter() - start_time


def list_cases(directory):
    """Return each title, its target in seconds and its arguments."""
    files = list_ledger_files([directory])
    records = LedgerReader([files[len(files) // 2]]).scan()
    by_outcome = {item.outcome: item for item in records if type(item) is RequestRecord}
    miss, hit = by_outcome["miss"], by_outcome.get("hit", by_outcome["bypass"])
    day = FIRST_DAY + timedelta(days=DAYS // 2)
    hour = ("requests", "--since", f"{day}T14:00", "--until", f"{day}T15:00")
    return [
        ("explain a miss", 1, ("explain", miss.request_id)),
        ("explain a hit", 1, ("explain", hit.request_id)),
        ("explain a hit by call id", 1, ("explain", hit.host_request_id or hit.request_id)),
        ("one hour's requests", 2, hour),
        ("one team's, in that hour", 2, (*hour, "--team", "team-1")),
        ("all of that hour as CSV", 2, (*hour, "--csv")),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, default=10_000_000)
    parser.add_argument("--keep", type=Path, help="write the ledger here, or reuse the one here")
    parser.add_argument("--postgres", action="store_true", help="query PostgreSQL, not the files")
    args = parser.parse_args()

    with ExitStack() as stack:
        temporary_directory = stack.enter_context(tempfile.TemporaryDirectory())
        directory = (args.keep or Path(temporary_directory, "home")).absolute()
        if not (directory / "ledger").exists():
            write_ledger(directory, args.records, CallIdGenerator)
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PAYONCE_")}
        # An installed package has bytecode, so no run should compile the source.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        environment["PAYONCE_DIR"] = str(directory)
        cases = list_cases(directory)
        if args.postgres:
            server = stack.enter_context(PostgresServer())
            environment["PAYONCE_LEDGER"] = load_database(server, directory)
            # Commands would otherwise check that each file has been imported.
            (directory / "ledger").rename(directory / "loaded")
            stack.callback((directory / "loaded").rename, directory / "ledger")
        print(f"{'the first report':28} {time_command(environment, 'report', '--csv'):6.2f} s")
        is_met = True
        for title, target, arguments in cases:
            runs = [time_command(environment, *arguments) for _ in range(RUN_COUNT)]
            seconds = statistics.median(runs)
            is_met &= seconds < target
            print(
                f"{title:28} {seconds:6.2f} s", "met" if seconds < target else "MISSED", target, "s"
            )
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
