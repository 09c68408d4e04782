"""Deletes expired rows from budget.db.

Scans take no write lock, and deletes run in small batches, so that requests are not blocked.
"""

import time
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from sqlite3 import Connection

from payonce.budget.store import PENDING_DAYS, TOTAL

_SECONDS_PER_DAY = 86400
_FINISHED_RETENTION_SECONDS = 3600
# Last month's totals stay readable for all of this month.
_TOTALS_RETENTION_DAYS = 62
_SCAN_BATCH_SIZE = 5000
_DELETE_BATCH_SIZE = 50
_STEPS_PER_TICK = 15
_PAUSE_SECONDS = 0.003
_PRUNE_INTERVAL = 600

_IS_EXPIRED = "state != 'held' AND changed < iif(state = 'pending', :pending, :finished)"
_SELECT_EXPIRED_ATTEMPTS = f"""
    SELECT rowid FROM attempts WHERE rowid > :after AND rowid <= :last AND {_IS_EXPIRED}
    ORDER BY rowid LIMIT {_DELETE_BATCH_SIZE}
"""
_DELETE_ATTEMPTS = f"DELETE FROM attempts WHERE rowid BETWEEN :first AND :last AND {_IS_EXPIRED}"
_SELECT_EXPIRED_SCOPES = f"""
    SELECT scope FROM totals WHERE scope >= ? AND day < ? AND held = 0
    ORDER BY scope LIMIT {_DELETE_BATCH_SIZE}
"""
_DELETE_TOTALS = "DELETE FROM totals WHERE scope = ? AND day < ? AND held = 0"
_DELETE_MODEL_TOTALS = "DELETE FROM model_totals WHERE scope = ? AND day < ? AND held = 0"


class RowPruner:
    def __init__(self, get_connection: Callable[[], Connection]) -> None:
        self._get_connection = get_connection
        self._clock_offset = time.time() - time.monotonic()
        self._next_prune_time = 0.0
        self._newest_day = ""
        self._steps = self._iter_steps()

    def run_maintenance(self) -> None:
        steps = self._steps
        # If a step fails, typically on a lock, the next tick restarts from the first step.
        self._steps = self._iter_steps()
        for _ in range(_STEPS_PER_TICK):
            has_deleted = next(steps, None)
            if has_deleted is None:
                steps = self._iter_steps()
                break
            if has_deleted:
                time.sleep(_PAUSE_SECONDS)
        self._steps = steps

    def _iter_steps(self) -> Iterator[bool]:
        """Yield after each step whether it acquired the write lock."""
        query = "SELECT coalesce(max(day), '') FROM totals WHERE scope = ?"
        ((newest_day,),) = self._get_connection().execute(query, (TOTAL,)).fetchall()
        if newest_day and newest_day != self._newest_day:
            yield from self._prune_totals(date.fromisoformat(newest_day))
            self._newest_day = newest_day
        if time.monotonic() > self._next_prune_time:
            yield from self._prune_attempts()
            self._get_connection().execute(
                "DELETE FROM marks WHERE expires < ?", (self._get_time(),)
            )
            self._next_prune_time = time.monotonic() + _PRUNE_INTERVAL

    def _prune_attempts(self) -> Iterator[bool]:
        now = self._get_time()
        cutoffs = {
            "pending": now - PENDING_DAYS * _SECONDS_PER_DAY,
            "finished": now - _FINISHED_RETENTION_SECONDS,
        }
        query = "SELECT min(rowid) FROM attempts WHERE rowid > ?"
        after = 0
        while first := self._get_connection().execute(query, (after,)).fetchall()[0][0]:
            window = {"after": after, "last": first + _SCAN_BATCH_SIZE}
            rows = (
                self._get_connection()
                .execute(_SELECT_EXPIRED_ATTEMPTS, cutoffs | window)
                .fetchall()
            )
            after = window["last"]
            if rows:
                span = {"first": rows[0][0], "last": rows[-1][0]}
                self._get_connection().execute(_DELETE_ATTEMPTS, cutoffs | span)
            if len(rows) == _DELETE_BATCH_SIZE:
                after = rows[-1][0]
            yield bool(rows)

    def _prune_totals(self, newest_day: date) -> Iterator[bool]:
        today = min(newest_day, date.fromtimestamp(self._get_time()))
        cutoff_day = (today - timedelta(days=_TOTALS_RETENTION_DAYS)).isoformat()
        scope = ""
        while (
            rows := self._get_connection()
            .execute(_SELECT_EXPIRED_SCOPES, (scope, cutoff_day))
            .fetchall()
        ):
            db = self._get_connection()
            keys = {(old_scope, cutoff_day) for (old_scope,) in rows}
            db.execute("BEGIN IMMEDIATE")
            with db:
                db.executemany(_DELETE_TOTALS, keys)
                db.executemany(_DELETE_MODEL_TOTALS, keys)
            (scope,) = rows[-1]
            yield True

    def _get_time(self) -> float:
        """Return the wall clock time, ignoring forward jumps, which would expire valid rows."""
        return min(time.time(), self._clock_offset + time.monotonic())
