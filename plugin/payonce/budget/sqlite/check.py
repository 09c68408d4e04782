"""Checks the SQLite budget store read-only. Opening the store would migrate and repair it."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from payonce.backends.sqlite import classify_sqlite_error
from payonce.budget.sqlite.schema import VERSION
from payonce.budget.sqlite.store import DATABASE_FILE, MARKER_FILE
from payonce.config.settings import Settings
from payonce.utils.findings import CheckFinding, report_error, report_ok

_REBUILD_REMEDIATION = "Restore them from the ledger with `payonce reconcile --rebuild`."
_REFUSAL_MESSAGE = "Paid calls under a budget are refused."


def report_lost_totals(location: object) -> CheckFinding:
    return report_error(
        f"The budgets' totals in {location} are lost. {_REFUSAL_MESSAGE}", _REBUILD_REMEDIATION
    )


def check_budget_database(settings: Settings) -> Iterator[CheckFinding]:
    database = settings.dir / DATABASE_FILE
    was_created = (settings.dir / MARKER_FILE).exists()
    if not database.exists():
        if was_created:
            yield report_lost_totals(database)
        return
    for path in sorted(settings.dir.glob(f"{DATABASE_FILE}*")):
        if not os.access(path, os.R_OK | os.W_OK) and path.exists():
            yield report_error(
                f"This user may not write to {path}. {_REFUSAL_MESSAGE}",
                f"Give the service's user all of {settings.dir}, with chown -R and chmod -R u+rw.",
            )
            return
    try:
        with closing(_open_read_only(database)) as db:
            yield _check_contents(db, database, was_created=was_created)
    except sqlite3.Error as error:
        if classify_sqlite_error(error) == "corrupt":
            yield _report_corruption(database)
        else:
            yield report_error(
                f"{database} cannot be read: {error}.",
                "Stop the process that has it locked, or repair its disk.",
            )


def _open_read_only(database: Path) -> sqlite3.Connection:
    # Without a WAL file no process has it open, and `mode=ro` would leave a new WAL file behind.
    option = "mode=ro" if Path(f"{database}-wal").exists() else "immutable=1"
    return sqlite3.connect(f"{database.as_uri()}?{option}", uri=True, timeout=2)


def _check_contents(db: sqlite3.Connection, database: Path, *, was_created: bool) -> CheckFinding:
    if db.execute("PRAGMA quick_check").fetchall() != [("ok",)]:
        return _report_corruption(database)
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        return report_error(
            f"A newer payonce wrote {database}. {_REFUSAL_MESSAGE}", "Upgrade payonce."
        )
    is_lost = was_created if version == 0 else db.execute("SELECT 1 FROM lost").fetchone()
    if is_lost:
        return report_lost_totals(database)
    return report_ok(f"{database} is intact, and has the budgets' totals.")


def _report_corruption(database: Path) -> CheckFinding:
    return report_error(
        f"{database}, with the budgets' totals, is damaged. {_REFUSAL_MESSAGE}",
        _REBUILD_REMEDIATION,
    )
