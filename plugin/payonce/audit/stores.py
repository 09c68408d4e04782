"""The audit log's file and PostgreSQL table. Ledger retention deletes from neither."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from payonce.audit.records import AUDIT_SCHEMA, CONFIGURED_SOURCES, AuditRecord
from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.postgres.tables import AUDIT_TABLE
from payonce.ledger.reader import LedgerError
from payonce.utils.files import lock_file, open_private_file

if TYPE_CHECKING:
    from psycopg import Connection

AUDIT_FILE = "audit.log"

# Receives the records of the policy file and the settings, and returns the records to add.
HistoryUpdate = Callable[[list[AuditRecord]], Sequence[AuditRecord]]

_HISTORY_LOCK = int.from_bytes(b"audit")
_INSERT = f"""
    INSERT INTO {AUDIT_TABLE} (id, time, source, record) VALUES (%s, %s, %s, %s)
    ON CONFLICT DO NOTHING
"""
_SELECT = f"SELECT record FROM {AUDIT_TABLE} WHERE %s OR source = ANY(%s) ORDER BY position"


class _AuditRecordHeader(msgspec.Struct):
    schema: int


class AuditFile:
    """JSON Lines. Every method blocks, and raises OSError if the disk fails."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / AUDIT_FILE
        # The line numbers that the last read skipped.
        self.malformed_lines: list[int] = []
        self._lock_path = directory / "run" / "audit.lock"

    def append_records(self, records: Sequence[AuditRecord]) -> None:
        with lock_file(self._lock_path):
            self._append_lines(records)

    def update_history(self, update: HistoryUpdate) -> None:
        with lock_file(self._lock_path):
            history = [each for each in self.read_records() if each.source in CONFIGURED_SOURCES]
            if records := update(history):
                self._append_lines(records)

    def read_records(self) -> list[AuditRecord]:
        try:
            lines = self.path.read_bytes().splitlines()
        except FileNotFoundError:
            lines = []
        records = list(map(_decode_record, lines))
        self.malformed_lines = [number for number, each in enumerate(records, 1) if each is None]
        return [record for record in records if record is not None]

    def delete_if_sent(self, sent: Sequence[AuditRecord]) -> None:
        """Keep the file if it has other records too: sending a record again has no effect."""
        with lock_file(self._lock_path):
            if self.read_records() == sent:
                self.path.unlink(missing_ok=True)

    def _append_lines(self, records: Sequence[AuditRecord]) -> None:
        with open(open_private_file(self.path, os.O_RDWR | os.O_APPEND), "ab") as file:
            size = os.fstat(file.fileno()).st_size
            # A full disk may have truncated the last line.
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                file.write(b"\n")
            file.write("".join(f"{encode_record(record)}\n" for record in records).encode())
            file.flush()
            os.fsync(file.fileno())


class AuditTable:
    """Every method blocks, and raises `LedgerError` if the database fails."""

    def __init__(self, database: LedgerDatabase) -> None:
        self._database = database

    def append_records(self, records: Sequence[AuditRecord]) -> None:
        with self._database.connect() as connection, connection.transaction():
            _insert_records(connection, records)

    def update_history(self, update: HistoryUpdate) -> None:
        with self._database.connect() as connection, connection.transaction():
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [_HISTORY_LOCK])
            _insert_records(connection, update(_select_records(connection, is_complete=False)))

    def read_records(self) -> list[AuditRecord]:
        with self._database.connect() as connection:
            return _select_records(connection, is_complete=True)


def encode_record(record: AuditRecord) -> str:
    """Return ASCII, which every server encoding can store."""
    return json.dumps(msgspec.to_builtins(record), separators=(",", ":"))


def _decode_record(line: bytes | str) -> AuditRecord | None:
    try:
        fields = json.loads(line)
        if (schema := msgspec.convert(fields, _AuditRecordHeader).schema) > AUDIT_SCHEMA:
            raise LedgerError(f"the audit log has records of schema {schema}: upgrade payonce")
        return msgspec.convert(fields, AuditRecord)
    except (ValueError, msgspec.ValidationError):
        return None


def _insert_records(connection: "Connection", records: Iterable[AuditRecord]) -> None:
    if rows := [(each.id, each.time, each.source, encode_record(each)) for each in records]:
        connection.cursor().executemany(_INSERT, rows)


def _select_records(connection: "Connection", *, is_complete: bool) -> list[AuditRecord]:
    rows = connection.execute(_SELECT, [is_complete, list(CONFIGURED_SOURCES)])
    return [record for (line,) in rows if (record := _decode_record(line))]
