"""The schema of budget.db.

Migrations only add tables, which keeps rolling restarts and downgrades working. `VERSION` changes
only if an earlier release could not use the database.
"""

import sqlite3

from payonce.budget.store import PENDING_DAYS
from payonce.utils.errors import StoreError

VERSION = 1
# Each commit appends whole pages to the WAL, so use the smallest size that fits a reservation.
_PRAGMAS = "PRAGMA page_size = 2048; PRAGMA journal_mode = WAL; PRAGMA secure_delete = OFF;"
# `attempts.hold` is the serialized reservation, and `changed` is the time of the last update.
# `held` is the reserved amount. A row in `lost` means that the totals must be rebuilt.
_INITIAL_TABLES = f"""
    CREATE TABLE attempts (
        id TEXT NOT NULL UNIQUE, state TEXT NOT NULL, amount INTEGER NOT NULL,
        hold BLOB NOT NULL, changed REAL NOT NULL
    );
    CREATE INDEX held ON attempts (state) WHERE state = 'held';
    CREATE TABLE totals (
        scope TEXT, day TEXT, spent INTEGER, held INTEGER, pending INTEGER,
        PRIMARY KEY (scope, day)
    ) WITHOUT ROWID;
    CREATE TABLE lost (rebuild BLOB);
    PRAGMA user_version = {VERSION};
"""
# `model_totals` breaks each row of `totals` down by model.
# `claim` has at most one row: the amount of the total budget that is set aside for a blocked
# reservation, with its priority (`rank`) and timestamp (`made`). `marks` is for `set_marker`.
_ADDED_TABLES = """
    CREATE TABLE model_totals (
        scope TEXT, day TEXT, models TEXT, spent INTEGER, held INTEGER, pending INTEGER,
        PRIMARY KEY (scope, day, models)
    ) WITHOUT ROWID;
    CREATE TABLE claim (only INTEGER PRIMARY KEY, rank INTEGER, amount INTEGER, made REAL);
    CREATE TABLE marks (name TEXT PRIMARY KEY, value INTEGER, expires REAL) WITHOUT ROWID;
"""
# Version 0.1 never pruned pending attempts. Copying the recent rows is faster than deleting.
_PRUNE_OLD_ATTEMPTS = f"""
    CREATE TEMP TABLE retained AS SELECT * FROM attempts
        WHERE state = 'held' OR changed > strftime('%s') - {PENDING_DAYS} * 86400;
    DELETE FROM attempts;
    INSERT INTO attempts SELECT * FROM retained;
    DROP TABLE retained;
"""


def migrate_schema(db: sqlite3.Connection, *, existed_before: bool) -> None:
    """Migrate in one transaction. With `existed_before`, an empty database is marked as lost."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise StoreError("budget_unavailable", "a newer payonce wrote budget.db")
    if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'model_totals'").fetchall():
        return
    script = _PRUNE_OLD_ATTEMPTS
    if version == 0:
        script = _INITIAL_TABLES
        if existed_before:
            script += "INSERT INTO lost VALUES (NULL);"
    db.executescript(f"{_PRAGMAS} BEGIN IMMEDIATE; {script} {_ADDED_TABLES} COMMIT;")
