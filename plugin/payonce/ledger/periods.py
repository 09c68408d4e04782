"""A ledger reader for a time range, which skips the files of earlier days."""

__lazy_modules__ = ["payonce.ledger.postgres.database"]

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.reader import AnyRecord, LedgerReader, LedgerSource, list_ledger_files
from payonce.ledger.records import ReconciliationRecord

# The name format of `FileLedger`, which opens a new file before it writes a later day's record.
_WORKER_FILE_NAME = re.compile(r"(?P<day>\d{4}-\d\d-\d\d)-[0-9a-f]{12}-\d{4,}\.jsonl(\.gz)?")


class PeriodReader(LedgerReader):
    """Reads `since <= time < until`, and applies reconciliations from any time."""

    def __init__(
        self, sources: Iterable[LedgerSource], since: str | None, until: str | None
    ) -> None:
        self._since = since or ""
        # "~" sorts after every timestamp.
        self._until = until or "~"
        super().__init__(
            selected for source in sources for selected in self._select_sources(source)
        )

    def scan(self) -> Iterator[AnyRecord]:
        records = super().scan()
        is_bounded = (self._since, self._until) != ("", "~")
        return self._filter_records(records) if is_bounded else records

    def _filter_records(self, records: Iterable[AnyRecord]) -> Iterator[AnyRecord]:
        for record in records:
            if self._since <= record.time < self._until or type(record) is ReconciliationRecord:
                yield record

    def _select_sources(self, source: LedgerSource) -> Iterable[LedgerSource]:
        if isinstance(source, LedgerDatabase):
            return [source.find_records_between(self._since, self._until)]
        if isinstance(source, Path):
            return [
                file
                for file in list_ledger_files([source])
                if not is_file_before(file, self._since)
            ]
        return [source]


def is_file_before(file: Path, timestamp: str) -> bool:
    """Return whether the file name shows that all its records predate `timestamp`."""
    match = _WORKER_FILE_NAME.fullmatch(file.name)
    return match is not None and match["day"] < timestamp[:10]
