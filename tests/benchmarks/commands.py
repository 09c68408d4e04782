"""The time and memory of each command, on a tiny ledger and on a large one.

    python -m tests.benchmarks.commands [--records N] [--keep DIR]

Each measurement is a separate process, with precompiled bytecode as in an installed package. The
audit log has one record for each hundred of the ledger.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path

import msgspec

from payonce.audit.records import AuditRecord
from payonce.audit.stores import AuditFile
from payonce.ledger.reader import LedgerReader
from payonce.ledger.records import RequestRecord
from tests.benchmarks.report import DAYS, FIRST_DAY, MODELS, write_ledger, write_names

SMALL_RECORD_COUNT = 100
# The order matters: the first report writes the Parquet cache that later commands read.
COMMANDS = [
    ("--help", "--help"),
    ("report, the first time", "report"),
    ("report, again", "report"),
    ("report --by team --csv", "report --by team --csv"),
    ("report --focus", "report --focus"),
    ("requests, for one hour", f"requests --hour {FIRST_DAY}T00"),
    ("explain", "explain {request_id}"),
    ("advise", "advise"),
    ("reconcile", "reconcile"),
    ("reconcile --bill", "reconcile --bill bill.csv --columns day=Day,model=Model,cost=Cost"),
    ("budgets", "budgets"),
    ("audit", "audit"),
    ("erase --user", "erase --user user-1"),
    ("doctor --skip-litellm", "doctor --skip-litellm"),
    ("prices", "prices"),
]


def write_inputs(directory, record_count):
    """Write what the commands read, and return the ID of a request."""
    if not (directory / "ledger").exists():
        write_ledger(directory, record_count)
    shutil.rmtree(directory / "ledger.compact", ignore_errors=True)
    # Restores the name that an earlier run erased.
    for path in directory.glob("names.db*"):
        path.unlink()
    teams = write_names(directory)["team"]

    days = [FIRST_DAY + timedelta(days=number) for number in range(DAYS)]
    rows = [f"{day},{model},12.50\n" for day in days for _, model, _, _ in MODELS]
    (directory / "bill.csv").write_text("".join(["Day,Model,Cost\n", *rows]))
    changes = [
        AuditRecord(
            action="budget",
            target={"per": "team", "period": "day"},
            digests=(teams[number % len(teams)],),
            new={"limit": str(number), "on_limit": "refuse"},
            id=f"{number:024x}",
            time=f"{days[number % DAYS]}T12:00:00.000Z",
            source="admin_api",
            host="benchmark",
            service="payonce",
        )
        for number in range(record_count // 100)
    ]
    AuditFile(directory).path.write_bytes(msgspec.json.Encoder().encode_lines(changes))
    records = LedgerReader([directory]).scan()
    return next(record.request_id for record in records if type(record) is RequestRecord)


def measure_command(arguments, directory, environment):
    command = [sys.executable, "-m", "payonce", *arguments.split()]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    start_time = time.perf_counter()
    with subprocess.Popen(command, cwd=directory, env=environment, **streams) as process:
        errors = process.stderr.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    if status:
        sys.exit(f"payonce {arguments} failed: {errors}")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return f"{seconds:.2f} s, {usage.ru_utime + usage.ru_stime:.2f} s of CPU, {megabytes:.0f} MB"


def measure_commands(directory, record_count):
    # In another process, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as writer:
        request_id = writer.submit(write_inputs, directory, record_count).result()
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PAYONCE_")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment["PAYONCE_DIR"] = str(directory)
    environment["PAYONCE_BUDGET_PER_TENANT"] = "100"
    return [
        measure_command(arguments.format(request_id=request_id), directory, environment)
        for _, arguments in COMMANDS
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="write the large ledger here, or reuse it")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory:
        # This round only compiles the modules.
        measure_commands(Path(temporary_directory, "tiny"), SMALL_RECORD_COUNT)
        tiny = measure_commands(Path(temporary_directory, "tiny"), SMALL_RECORD_COUNT)
        large = measure_commands(
            (args.keep or Path(temporary_directory, "large")).absolute(), args.records
        )
    print(f"| payonce | {SMALL_RECORD_COUNT} records | {args.records:,} records |\n|-|-|-|")
    for (title, _), small, big in zip(COMMANDS, tiny, large, strict=True):
        print(f"| `{title}` | {small} | {big} |")


if __name__ == "__main__":
    main()
