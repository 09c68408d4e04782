"""Keeps attempt records in Redis while PostgreSQL is down, so that they outlive their machine."""

import msgspec

from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.postgres.writer import PostgresLedger, insert_or_print
from payonce.ledger.records import AttemptRecord, ReconciliationRecord
from payonce.ledger.redis_outbox import OUTBOX_BATCH_SIZE, RedisOutbox
from payonce.ledger.writer import ErrorCallback, encode_record
from payonce.utils.concurrency import run_sync

_decode_record = msgspec.json.Decoder(AttemptRecord | ReconciliationRecord).decode


class SharedOutbox:
    def __init__(
        self,
        ledger: PostgresLedger,
        outbox: RedisOutbox,
        database: LedgerDatabase,
        on_error: ErrorCallback,
    ) -> None:
        self._ledger = ledger
        self._outbox = outbox
        self._database = database
        self._on_error = on_error
        # Reaches Redis before the attempt's settlement, and so before the client's response ends.
        ledger.on_stalled_write = lambda record: outbox.push_line_nowait(encode_record(record))

    def push_unsent_records(self) -> None:
        """Also covers records from before the stall was detected, or while Redis was down too."""
        if not self._ledger.is_stalled:
            return
        unsent = self._ledger.get_unsent_records()
        for start in range(0, len(unsent), OUTBOX_BATCH_SIZE):
            batch = unsent[start : start + OUTBOX_BATCH_SIZE]
            lines = [encode_record(record) for _, record in batch]
            if rejected_count := run_sync(self._outbox.push_lines(lines)):
                self._on_error(
                    "ledger_buffer_full",
                    f"the outbox in Redis is full, so {rejected_count} more records wait for "
                    "PostgreSQL in PAYONCE_DIR only",
                )
            self._ledger.discard_unsent_records(batch[-1][0])

    def drain_records(self) -> None:
        """Move every worker's records to PostgreSQL. A line is removed only after its commit."""
        lines = run_sync(self._outbox.read_lines())
        if not lines:
            return
        with self._database.connect() as connection:
            while lines:
                insert_or_print(connection, list(map(_decode_record, lines)), self._on_error)
                lines = run_sync(self._outbox.read_lines(acknowledged=lines))
