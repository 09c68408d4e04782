"""Measure the CPU time to reserve and settle one attempt, with budgets at three levels.

python -m tests.benchmarks.budgets [--attempts 20000] [--old-pending 3000000] [--redis URL]
"""

import sqlite3
import statistics
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path

import click

from payonce.config.settings import Settings
from payonce.utils.concurrency import run_sync
from tests.backends.support import open_ready_store
from tests.budget.support import BudgetWorker

RULES = [{"per": level, "limit": 10**6, "period": "month"} for level in ("key", "user", "team")]
OLD_ROWS = """
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)
    INSERT INTO attempts SELECT hex(randomblob(12)), 'pending', 1, zeroblob(80), 1 FROM n
"""


@click.command()
@click.option("--attempts", default=20_000)
@click.option("--old-pending", default=0, help="Rows to put in budget.db first.")
@click.option("--redis")
def main(attempts, old_pending, redis):
    with tempfile.TemporaryDirectory() as directory:
        settings = Settings(dir=directory, redis_url=redis, redis_prefix=uuid.uuid4().hex)
        with open_ready_store(settings):
            if old_pending:
                with closing(sqlite3.connect(Path(directory) / "budget.db")) as db, db:
                    db.execute(OLD_ROWS, (old_pending,))
        with open_ready_store(settings) as store:
            worker = BudgetWorker(store, settings, RULES)
            for day in range(1, 31):
                run_sync(worker.spend_usd(day=f"2031-04-{day:02}"))
            micros = []
            for number in range(attempts):
                if number % 200 == 0:
                    store.run_maintenance()
                started = time.thread_time()
                run_sync(worker.spend_usd("0.01", day="2031-04-30"))
                micros.append((time.thread_time() - started) * 1e6)
    percentiles = statistics.quantiles(micros, n=100)
    print(f"median {percentiles[49]:.0f} us, p99 {percentiles[98]:.0f} us")


if __name__ == "__main__":
    main()
