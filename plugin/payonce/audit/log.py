"""Writes audit records. With PostgreSQL, the file contains only those that are not yet sent."""

import secrets
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import asdict

from payonce.audit.records import (
    AuditChange,
    AuditRecord,
    AuditSource,
    Configuration,
    SourcedChange,
    compare_configuration,
)
from payonce.audit.stores import AuditFile, AuditTable, encode_record
from payonce.config.settings import Settings
from payonce.ledger.reader import LedgerError
from payonce.ledger.sources import get_ledger_database
from payonce.ledger.writer import ErrorCallback, format_timestamp
from payonce.utils.log import log

_MAX_UNRECORDED_CONFIGURATIONS = 100
_STOP_TIMEOUT = 3


class AuditLog:
    def __init__(
        self, settings: Settings, clock: Callable[[], float], on_error: ErrorCallback
    ) -> None:
        self.file = AuditFile(settings.dir)
        database = get_ledger_database(settings)
        self.table = None if database is None else AuditTable(database)
        self.unrecorded_count = 0
        self._service = settings.redis_prefix
        self._clock = clock
        self._on_error = on_error
        # Each has the time at which this worker applied it.
        self._configurations: deque[tuple[str, Configuration]] = deque()
        self._thread: threading.Thread | None = None

    def record_changes(self, source: AuditSource, changes: Iterable[AuditChange]) -> None:
        """Blocks, but never raises: the changes are already applied. A failure is a fault."""
        time = format_timestamp(self._clock())
        records = self._build_records(time, ((source, change) for change in changes))
        if not records:
            return
        stores: list[AuditTable | AuditFile | None] = [self.table, self.file]
        for store in filter(None, stores):
            try:
                store.append_records(records)
                return
            except (OSError, LedgerError) as error:
                cause = error
        self.unrecorded_count += len(records)
        self._on_error("audit_failed", cause)
        for record in records:
            log.error("payonce could not record this change: %s", encode_record(record))

    def queue_configuration(self, configuration: Configuration) -> None:
        """`run_maintenance` records how it differs from the last one that any worker recorded."""
        if len(self._configurations) >= _MAX_UNRECORDED_CONFIGURATIONS:
            self._configurations.pop()
        self._configurations.append((format_timestamp(self._clock()), configuration))

    def run_maintenance(self) -> None:
        if self.table is None:
            self._write_backlog()
        elif (self._configurations or self.file.path.exists()) and not (
            self._thread and self._thread.is_alive()
        ):
            # A PostgreSQL timeout must not delay the maintenance thread.
            self._thread = threading.Thread(
                target=self._write_backlog, name="payonce-audit", daemon=True
            )
            self._thread.start()

    def close(self) -> None:
        if self._thread is not None:
            self._thread.join(_STOP_TIMEOUT)

    def _write_backlog(self) -> None:
        try:
            if self.table is not None and self.file.path.exists():
                unsent = self.file.read_records()
                self.table.append_records(unsent)
                self.file.delete_if_sent(unsent)
            while self._configurations:
                time, configuration = self._configurations[0]
                if configuration or self.table is not None or self.file.path.exists():
                    update = partial(self._compare_history, time, configuration)
                    (self.table or self.file).update_history(update)
                self._configurations.popleft()
        except OSError as error:
            self._on_error("audit_failed", error)
        except LedgerError as error:
            self._on_error("audit_failed" if self.table is None else "ledger_unreachable", error)

    def _compare_history(
        self, time: str, configuration: Configuration, history: list[AuditRecord]
    ) -> list[AuditRecord]:
        history = [record for record in history if record.service == self._service]
        # After an outage, another worker has recorded this one and its successors already.
        if len(self._configurations) > 1 and history and time < history[-1].time:
            return []
        return self._build_records(time, compare_configuration(history, configuration))

    def _build_records(self, time: str, changes: Iterable[SourcedChange]) -> list[AuditRecord]:
        return [
            AuditRecord(
                id=secrets.token_hex(12),
                time=time,
                source=source,
                host=socket.gethostname(),
                service=self._service,
                **asdict(change),
            )
            for source, change in changes
        ]
