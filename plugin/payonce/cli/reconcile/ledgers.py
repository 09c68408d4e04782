"""The ledgers that one run reads and writes, and the selection of attempts from them."""

import os
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import msgspec

from payonce.budget.records import iter_pending_attempts
from payonce.budget.store import BudgetStore
from payonce.cli.reconcile import ReconcileError
from payonce.config.settings import Settings
from payonce.ledger.reader import (
    REPRICE,
    AnyRecord,
    LedgerError,
    LedgerReader,
    LedgerSource,
    ScanStats,
    lacks_cost,
)
from payonce.ledger.records import AttemptRecord, ReconciliationRecord
from payonce.ledger.sources import get_ledger_database
from payonce.ledger.writer import format_timestamp
from payonce.pipeline.reconciling import get_pending_cause
from payonce.utils.files import lock_file, open_private_file

# Several times the interval at which a worker sends its records to PostgreSQL.
_OUTBOX_FLUSH_SECONDS = 2


class LedgerSet:
    """The service's ledger, in files or PostgreSQL, plus `extra_paths` from other machines."""

    def __init__(self, settings: Settings, extra_paths: Sequence[Path]) -> None:
        self.extra_paths = extra_paths
        self.database = get_ledger_database(settings)
        self._data_directory = settings.dir
        self._reader = _ReconciliationReader([])

    @property
    def scan_stats(self) -> ScanStats:
        """The statistics of the most recent scan."""
        return self._reader.stats

    def get_reprice_time(self, attempt_id: str) -> str | None:
        """Return when `--reprice` priced the attempt, according to the most recent scan."""
        return self._reader.repriced.get(attempt_id)

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Keep the lock from the first read to the last write, to serialize concurrent runs."""
        if self.database is not None:
            return self.database.acquire_lock()
        return lock_file(self._data_directory / "run" / "reconcile.lock")

    def read_reconcilable_attempts(
        self, extra_ids: Collection[str] = ()
    ) -> dict[str, AttemptRecord]:
        """Return, in their final state, unpriced and reconciled attempts and `extra_ids`."""
        sources = self._list_file_sources()
        if self.database is not None:
            sources.append(self.database.find_unpriced_attempts(extra_ids))
        self._reader = _ReconciliationReader(sources)
        return {
            attempt.attempt_id: attempt
            for attempt in self._reader.iter_attempts()
            if lacks_cost(attempt)
            or attempt.attempt_id in extra_ids
            or attempt.attempt_id in self._reader.reconciled
        }

    def iter_attempts_since(self, day: str) -> Iterator[AttemptRecord]:
        """Yield the attempts since `day`, including all that the store has already settled."""
        sources = self._list_file_sources()
        if self.database is not None:
            time.sleep(_OUTBOX_FLUSH_SECONDS)
            sources.append(self.database.find_attempts_since(day))
        self._reader = _ReconciliationReader(sources)
        return (attempt for attempt in self._reader.iter_attempts() if attempt.time >= day)

    def write_records(self, records: Sequence[AttemptRecord | ReconciliationRecord]) -> str:
        """Write `records` atomically and return their location."""
        try:
            if self.database is None:
                return str(self._write_file(records))
            self.database.insert(records)
        except (OSError, LedgerError) as error:
            raise ReconcileError(f"cannot write the ledger, so nothing changed: {error}") from None
        return "PostgreSQL"

    def _list_file_sources(self) -> list[LedgerSource]:
        """With a PostgreSQL ledger, the local files have the records from before the migration."""
        if (self._data_directory / "ledger").is_dir():
            return [self._data_directory / "ledger", *self.extra_paths]
        return [*self.extra_paths]

    def _write_file(self, records: Sequence[AttemptRecord | ReconciliationRecord]) -> Path:
        today = format_timestamp(time.time())[:10]
        path = self._data_directory / "ledger" / f"{today}-reconcile-{secrets.token_hex(12)}.jsonl"
        temporary_path = path.with_name(".reconcile.draft")
        with open(open_private_file(temporary_path, os.O_WRONLY | os.O_TRUNC), "wb") as file:
            file.write(msgspec.json.Encoder().encode_lines(records))
            file.flush()
            os.fsync(file.fileno())
        return temporary_path.replace(path)


class _ReconciliationReader(LedgerReader):
    """Tracks which attempts have a reconciliation record, which their final state does not show.

    It skips request and cache entry records, whose ids would use most of the memory.
    """

    def __init__(self, sources: Sequence[LedgerSource]) -> None:
        super().__init__(sources)
        self.reconciled: set[str] = set()
        self.repriced: dict[str, str] = {}

    def scan(self) -> Iterator[AnyRecord]:
        for record in super().scan():
            if type(record) is ReconciliationRecord:
                self.reconciled.add(record.attempt_id)
                if record.source == REPRICE:
                    self.repriced[record.attempt_id] = record.time
                yield record
            elif type(record) is AttemptRecord:
                yield record


class ReconcilableAttempts(NamedTuple):
    by_id: dict[str, AttemptRecord]
    # Ids that are pending in the store but in no ledger, as after a pod's directory is deleted.
    only_in_store: frozenset[str]


def find_attempts(
    ledgers: LedgerSet, store: BudgetStore, attempt_ids: Collection[str] = ()
) -> ReconcilableAttempts:
    """Merge the store's pending attempts with the ledgers' attempts. The ledgers have priority."""
    in_store = {attempt.attempt_id: attempt for attempt in iter_pending_attempts(store)}
    in_ledgers = ledgers.read_reconcilable_attempts({*attempt_ids, *in_store})
    return ReconcilableAttempts(
        in_store | in_ledgers, frozenset(in_store.keys() - in_ledgers.keys())
    )


class AttemptFilter(NamedTuple):
    """An attempt must match every field that is set."""

    ids: frozenset[str] = frozenset()
    since: str | None = None
    before: str | None = None
    model: str | None = None
    cause: str | None = None
    tenant_digests: frozenset[str] | None = None

    def matches(self, attempt: AttemptRecord) -> bool:
        tenants = (attempt.tenant, *(attempt.payers or ()))
        return (
            (not self.ids or attempt.attempt_id in self.ids)
            and (self.since is None or attempt.time >= self.since)
            and (self.before is None or attempt.time < self.before)
            and (self.model is None or self.model in (attempt.model_alias, attempt.model_id))
            and (self.cause is None or self.cause == get_pending_cause(attempt).lower())
            and (self.tenant_digests is None or not self.tenant_digests.isdisjoint(tenants))
        )
