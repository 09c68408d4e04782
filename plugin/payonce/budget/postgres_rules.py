"""The backup of the admin API's rules in PostgreSQL: one row for each Redis and key prefix."""

import json

from payonce.budget.store import RuleSnapshot
from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.postgres.tables import ATTEMPTS, RULES_TABLE

_UPSERT = f"""
    INSERT INTO {RULES_TABLE} AS stored VALUES (%s, %s, %s, %s) ON CONFLICT (store_id)
    DO UPDATE SET revision = excluded.revision, rules = excluded.rules
    WHERE stored.revision < excluded.revision
"""
_SELECT = f"SELECT revision, rules FROM {RULES_TABLE}"


class PostgresRuleBackup:
    """Every method blocks, and raises `LedgerError` if the database fails."""

    def __init__(self, database: LedgerDatabase, store_id: str, prefix: str) -> None:
        self._database = database
        self._store_id = store_id
        self._prefix = prefix

    def read_snapshot(self) -> RuleSnapshot | None:
        """Return None if the ledger is in use but has no backup, so Redis may have any rules."""
        with self._database.connect() as connection:
            # In this order, because a worker writes the backup before its first attempt.
            has_attempts = connection.execute(f"SELECT 1 FROM {ATTEMPTS.name} LIMIT 1").fetchone()
            row = connection.execute(f"{_SELECT} WHERE store_id = %s", [self._store_id]).fetchone()
        if row is None:
            return None if has_attempts else RuleSnapshot(0, {})
        return RuleSnapshot(row[0], json.loads(row[1]))

    def read_latest_snapshot(self) -> RuleSnapshot:
        """Return this store's rules, else the newest of its prefix: Redis may have a new URL."""
        query = (
            f"{_SELECT} WHERE prefix = %s AND revision > 0 "
            "ORDER BY store_id = %s DESC, revision DESC LIMIT 1"
        )
        with self._database.connect() as connection:
            row = connection.execute(query, [self._prefix, self._store_id]).fetchone()
        return RuleSnapshot(0, {}) if row is None else RuleSnapshot(row[0], json.loads(row[1]))

    def write_snapshot(self, snapshot: RuleSnapshot) -> None:
        """A stored row with a newer revision is not overwritten."""
        # `json.dumps` emits ASCII, which every server encoding can store.
        values = [self._store_id, self._prefix, snapshot.revision, json.dumps(snapshot.rules)]
        with self._database.connect() as connection:
            connection.execute(_UPSERT, values)
