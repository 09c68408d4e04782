"""`SqliteBudgetStore` and its queries. Each function that writes runs inside a transaction."""

import itertools
import os
import sqlite3
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from sqlite3 import Connection
from typing import Any

import msgspec

from payonce.backends.sqlite import (
    SQLITE_ERRORS,
    GroupCommitter,
    LockRetry,
    ThreadLocalConnections,
    WalCheckpointer,
    classify_sqlite_error,
    delete_database,
)
from payonce.budget.sqlite.pruning import RowPruner
from payonce.budget.sqlite.schema import migrate_schema
from payonce.budget.store import (
    CLAIM_SECONDS,
    TOTAL,
    UNAUTHENTICATED,
    BudgetLimit,
    BudgetTotals,
    Reservation,
    ReservationState,
    ReserveResult,
    SettlementUpdate,
    expand_period,
)
from payonce.config.budget_rule import join_model_names, matches_model_names
from payonce.utils.errors import StoreError, build_budget_lost_error
from payonce.utils.files import get_inode, lock_file

DATABASE_FILE = "budget.db"
# Distinguishes a deleted database from one that was never created.
MARKER_FILE = "budget.exists"

_REBUILD_BATCH_SIZE = 1000
# SQLite allows 500 terms in a compound SELECT.
_MAX_LIMITS_PER_QUERY = 100
# The index of each state's column in `BudgetTotals`. A released amount is not stored.
_COLUMN_INDEXES = {"settled": 0, "held": 1, "pending": 2, "released": 3}

_ON_CONFLICT_ADD = """
    ON CONFLICT DO UPDATE SET spent = spent + excluded.spent, held = held + excluded.held,
    pending = pending + excluded.pending
"""
_IS_EMPTY = "scope = ? AND day = ? AND NOT (spent OR held OR pending)"
# A month, YYYY-MM, sorts just before its days, and '~' after them.
_IS_IN_PERIOD = "scope = ? AND day BETWEEN ? AND ? || '~'"
_SUM_TOTALS = f"""
    SELECT coalesce(sum(spent), 0), coalesce(sum(held), 0), coalesce(sum(pending), 0)
    FROM totals WHERE {_IS_IN_PERIOD}
"""
_SUM_BY_MODEL = f"""
    SELECT models, sum(spent), sum(held), sum(pending) FROM model_totals WHERE {_IS_IN_PERIOD}
    GROUP BY models
"""
_SELECT_PENDING = """
    SELECT rowid, amount, hold, changed FROM attempts WHERE rowid > ? AND state = 'pending'
    ORDER BY rowid LIMIT 1000
"""

_encode_reservation = msgspec.msgpack.Encoder().encode
_decode_reservation = msgspec.msgpack.Decoder(Reservation).decode

# A function of this module, followed by its arguments after the connection.
_Write = tuple[Any, ...]


class SqliteBudgetStore:
    def __init__(self, directory: Path) -> None:
        self._database = directory / DATABASE_FILE
        self._marker_path = directory / MARKER_FILE
        self._setup_lock_path = directory / "run" / "budget.lock"
        self._connections = ThreadLocalConnections(self._database)
        self._inode: int | None = None
        self._retry = LockRetry("budget", 2)
        self._checkpointer = WalCheckpointer(self._database, interval=1)
        self._write = GroupCommitter(self._commit_writes, self._retry).submit_write
        self._pruner = RowPruner(self._get_connection)

    async def reserve(
        self, reservation: Reservation, limits: Sequence[BudgetLimit], rank: int | None = None
    ) -> ReserveResult:
        result: ReserveResult = await self._write((_reserve_amount, reservation, limits, rank))
        return result

    async def settle(
        self, update: SettlementUpdate, only_from: Sequence[ReservationState] | None = None
    ) -> bool:
        return bool(await self._write((_apply_update, update, only_from)))

    async def withdraw(self, attempt_id: str) -> bool:
        await self._write((_delete_reservation, attempt_id))
        return False

    async def get_totals(self, scope: str, period: str) -> BudgetTotals:
        return (await self.get_totals_by_limit([BudgetLimit(scope, period, 0)]))[0]

    async def get_totals_by_limit(self, limits: Sequence[BudgetLimit]) -> list[BudgetTotals]:
        return await self._retry.run(lambda: _select_totals(self._get_connection(), limits))

    async def list_reservations(self) -> list[Reservation]:
        return await self._retry.run(lambda: _select_reservations(self._get_connection()))

    async def list_pending(self, cursor: int) -> tuple[int, list[SettlementUpdate]]:
        return await self._retry.run(lambda: _select_pending(self._get_connection(), cursor))

    async def set_marker(
        self, name: str, value: int, ttl: int, *, replace: bool = False
    ) -> int | None:
        previous: int | None = await self._write((_upsert_marker, name, value, ttl, replace))
        return previous

    async def rebuild(self, updates: Iterable[SettlementUpdate]) -> None:
        token = os.urandom(16)
        await self._retry.run(self._replace_if_corrupt)
        await self._write((_start_rebuild, token))
        iterator = iter(updates)
        while batch := list(itertools.islice(iterator, _REBUILD_BATCH_SIZE)):
            await self._write((_apply_updates, batch))
            await self._retry.run(self._checkpointer.run_maintenance)
        await self._write((_finish_rebuild, token))

    def run_maintenance(self) -> None:
        try:
            if self._inode is None or get_inode(self._database) != self._inode:
                self._open_database()
            self._checkpointer.run_maintenance()
            self._pruner.run_maintenance()
        except SQLITE_ERRORS as error:
            if classify_sqlite_error(error) != "locked":
                raise self._retry.build_store_error(error) from error

    def close(self) -> None:
        self._connections.close()

    def _open_database(self) -> None:
        with lock_file(self._setup_lock_path):
            # SQLite would silently open the file read-only, for the connection's lifetime.
            for path in self._database.parent.glob(f"{self._database.name}*"):
                if not os.access(path, os.W_OK, effective_ids=True) and path.exists():
                    raise StoreError("budget_unavailable", f"{path} is read-only")
            if get_inode(self._database) is None:
                delete_database(self._database)
            with closing(sqlite3.connect(self._database, timeout=2)) as db:
                existed_before = self._marker_path.exists() or self._inode is not None
                migrate_schema(db, existed_before=existed_before)
            self._marker_path.touch()
            self._connections.invalidate_all()
            self._inode = get_inode(self._database)

    def _replace_if_corrupt(self) -> None:
        try:
            with closing(sqlite3.connect(self._database, timeout=2)) as db:
                is_intact = db.execute("PRAGMA quick_check").fetchall() == [("ok",)]
        except sqlite3.DatabaseError as error:
            if classify_sqlite_error(error) != "corrupt":
                raise
            is_intact = False
        if not is_intact:
            self.close()
            self._database.replace(self._database.with_suffix(".corrupt"))
        self._open_database()

    def _get_connection(self) -> Connection:
        if self._inode is None:
            raise StoreError("budget_unavailable", f"{self._database} cannot be opened")
        return self._connections.get()

    def _commit_writes(self, writes: list[_Write]) -> list[Any]:
        db = self._get_connection()
        db.execute("BEGIN IMMEDIATE")
        with db:
            results = [function(db, *args) for function, *args in writes]
            # The `with` block would compile the statement again for each transaction.
            db.execute("COMMIT")
        return results


def _reserve_amount(
    db: Connection, reservation: Reservation, limits: Sequence[BudgetLimit], rank: int | None
) -> ReserveResult:
    totals_by_limit = _select_totals(db, limits)
    amount = reservation.amount
    # The amount of the total budget that is claimed by a lower rank, or by the same rank.
    priority_claim = peer_claim = 0
    if rank is not None:
        query = "SELECT rank, amount FROM claim WHERE rank <= ? AND abs(? - made) < ?"
        for claim_rank, claim_amount in db.execute(query, (rank, time.time(), CLAIM_SECONDS)):
            if claim_rank < rank:
                priority_claim = claim_amount
            else:
                peer_claim = claim_amount

    is_within_limits = True
    may_claim = rank is not None and not priority_claim
    for limit, (spent, held, pending) in zip(limits, totals_by_limit, strict=True):
        available_amount = limit.amount - amount - spent - pending
        is_total = limit.scope == TOTAL
        if is_total:
            held += priority_claim
        if held > available_amount:
            is_within_limits = False
            may_claim = may_claim and is_total and available_amount >= 0

    if not is_within_limits:
        query = "SELECT 1 FROM attempts WHERE id = ?"
        is_known = bool(db.execute(query, (reservation.attempt_id,)).fetchall())
        if may_claim and not is_known:
            claim = (rank, max(amount, peer_claim), time.time())
            db.execute("REPLACE INTO claim VALUES (1, ?, ?, ?)", claim)
        return ReserveResult(is_known, totals_by_limit)
    if 0 < peer_claim <= amount:
        db.execute("DELETE FROM claim")
    _insert_attempt(db, reservation, "held", amount)
    return ReserveResult(True, totals_by_limit)


def _apply_update(
    db: Connection, update: SettlementUpdate, only_from: Sequence[ReservationState] | None
) -> bool:
    reservation, state, amount = update
    query = "SELECT rowid, state, amount, hold FROM attempts WHERE id = ?"
    row = db.execute(query, (reservation.attempt_id,)).fetchone()
    if row is None:
        return only_from is None and _insert_attempt(db, reservation, state, amount)
    rowid, old_state, old_amount, encoded = row
    if old_state not in ("held", "pending") or old_state == state:
        return False
    if only_from is not None and old_state not in only_from:
        return False
    old = new = _decode_reservation(encoded)
    if state == "pending" or reservation.models != old.models:
        models = join_model_names(old.models, reservation.models)
        new = msgspec.structs.replace(old, record_json=reservation.record_json, models=models)
    db.execute(
        "UPDATE attempts SET state = ?, amount = ?, hold = ?, changed = ? WHERE rowid = ?",
        (
            state,
            amount,
            _encode_reservation(new) if state == "pending" else b"",
            time.time(),
            rowid,
        ),
    )
    if new.models == old.models:
        _add_to_totals(db, old, (old_state, -old_amount), (state, amount))
    else:
        _add_to_totals(db, new, (state, amount))
        _add_to_totals(db, old, (old_state, -old_amount))
    return True


def _apply_updates(db: Connection, updates: Sequence[SettlementUpdate]) -> None:
    for update in updates:
        _apply_update(db, update, None)


def _delete_reservation(db: Connection, attempt_id: str) -> None:
    # The unary plus makes SQLite use the index on `id`, not the one on `state`.
    query = "DELETE FROM attempts WHERE id = ? AND +state = 'held' RETURNING hold"
    for (encoded,) in db.execute(query, (attempt_id,)).fetchall():
        reservation = _decode_reservation(encoded)
        _add_to_totals(db, reservation, ("held", -reservation.amount))


def _insert_attempt(
    db: Connection, reservation: Reservation, state: ReservationState, amount: int
) -> bool:
    """Return False if the attempt id already exists."""
    encoded = _encode_reservation(reservation) if state in ("held", "pending") else b""
    row = (reservation.attempt_id, state, amount, encoded, time.time())
    if not db.execute("INSERT OR IGNORE INTO attempts VALUES (?, ?, ?, ?, ?)", row).rowcount:
        return False
    _add_to_totals(db, reservation, (state, amount))
    return True


def _add_to_totals(db: Connection, reservation: Reservation, *changes: tuple[str, int]) -> None:
    """Apply each (state, amount) in `changes` to every row that `reservation` is charged to."""
    deltas = [0, 0, 0, 0]
    for state, amount in changes:
        deltas[_COLUMN_INDEXES[state]] += amount
    spent, held, pending, _ = deltas
    if not (spent or held or pending):
        return
    day, models = reservation.day, reservation.models
    scopes = (TOTAL, *reservation.payers)
    upsert = _build_upsert("totals", 4, len(scopes))
    db.execute(upsert, (day, spent, held, pending, *scopes))
    model_scopes = reservation.payers if models else ()
    if UNAUTHENTICATED in model_scopes:
        model_scopes = tuple(scope for scope in model_scopes if scope != UNAUTHENTICATED)
    if model_scopes:
        upsert = _build_upsert("model_totals", 5, len(model_scopes))
        db.execute(upsert, (day, models, spent, held, pending, *model_scopes))
    # Delete rows that are now zero, so that invalid keys and model names do not accumulate.
    if max(deltas) <= 0:
        db.executemany(f"DELETE FROM totals WHERE {_IS_EMPTY}", [(scope, day) for scope in scopes])
        db.executemany(
            f"DELETE FROM model_totals WHERE {_IS_EMPTY} AND models = ?",
            [(scope, day, models) for scope in model_scopes],
        )


@lru_cache(maxsize=64)
def _build_upsert(table: str, shared_count: int, scope_count: int) -> str:
    """Build one statement whose parameters are `shared_count` columns, then each row's scope."""
    shared = ", ".join(f"?{index + 1}" for index in range(shared_count))
    rows = ", ".join(f"(?{shared_count + index + 1}, {shared})" for index in range(scope_count))
    # An error rolls back the transaction anyway, and `OR FAIL` needs no statement journal.
    return f"INSERT OR FAIL INTO {table} VALUES {rows} {_ON_CONFLICT_ADD}"


def _select_totals(db: Connection, limits: Sequence[BudgetLimit]) -> list[BudgetTotals]:
    totals_by_limit = []
    for start in range(0, len(limits), _MAX_LIMITS_PER_QUERY):
        batch = limits[start : start + _MAX_LIMITS_PER_QUERY]
        parameters: list[str] = []
        for limit in batch:
            days = expand_period(limit.period)
            parameters += (limit.scope, days[0], days[-1])
        rows = db.execute(_build_totals_query(len(batch)), parameters).fetchall()
        if len(rows) > len(batch):
            raise build_budget_lost_error()
        for limit, row in zip(batch, rows, strict=True):
            totals = _select_model_totals(db, limit) if limit.model else BudgetTotals(*row)
            totals_by_limit.append(totals)
    return totals_by_limit


@lru_cache(maxsize=_MAX_LIMITS_PER_QUERY)
def _build_totals_query(limit_count: int) -> str:
    """Build a query with one row for each limit, and an extra row if the totals are lost."""
    return " UNION ALL ".join([*[_SUM_TOTALS] * limit_count, "SELECT 0, 0, 0 FROM lost"])


def _select_model_totals(db: Connection, limit: BudgetLimit) -> BudgetTotals:
    days = expand_period(limit.period)
    rows = db.execute(_SUM_BY_MODEL, (limit.scope, days[0], days[-1]))
    matching = [amounts for models, *amounts in rows if matches_model_names(limit.model, models)]
    return BudgetTotals(*map(sum, zip(*matching, strict=True)))


def _select_reservations(db: Connection) -> list[Reservation]:
    rows = db.execute("SELECT hold FROM attempts WHERE state = 'held'")
    return [_decode_reservation(encoded) for (encoded,) in rows]


def _select_pending(db: Connection, cursor: int) -> tuple[int, list[SettlementUpdate]]:
    next_cursor = 0
    updates = []
    for rowid, amount, encoded, changed_at in db.execute(_SELECT_PENDING, (cursor,)):
        next_cursor = rowid
        stored = _decode_reservation(encoded)
        reservation = msgspec.structs.replace(stored, created_at=stored.created_at or changed_at)
        updates.append(SettlementUpdate(reservation, "pending", amount))
    return next_cursor, updates


def _upsert_marker(db: Connection, name: str, value: int, ttl: int, replace: bool) -> int | None:
    now = time.time()
    query = "SELECT max(value) FROM marks WHERE name = ? AND expires > ?"
    previous: int | None = db.execute(query, (name, now)).fetchall()[0][0]
    if replace or previous is None or value >= previous:
        db.execute("REPLACE INTO marks VALUES (?, ?, ?)", (name, value, now + ttl))
    return previous


def _start_rebuild(db: Connection, token: bytes) -> None:
    db.execute("DELETE FROM lost")
    db.execute("INSERT INTO lost VALUES (?)", (token,))
    db.execute("DELETE FROM attempts WHERE state != 'held'")
    db.execute("DELETE FROM totals")
    db.execute("DELETE FROM model_totals")
    for reservation in _select_reservations(db):
        _add_to_totals(db, reservation, ("held", reservation.amount))


def _finish_rebuild(db: Connection, token: bytes) -> None:
    """Raise if `token` was replaced: the totals were lost again or a later rebuild started."""
    if not db.execute("DELETE FROM lost WHERE rebuild = ?", (token,)).rowcount:
        raise build_budget_lost_error()
