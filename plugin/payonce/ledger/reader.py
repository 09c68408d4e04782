"""Reads a ledger: validates lines, drops duplicates and applies reconciliations."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from io import BytesIO
from itertools import chain
from pathlib import Path

import msgspec
from msgspec import Struct, field
from msgspec.structs import astuple, replace

from payonce.ledger.records import (
    COUNTERS,
    ESTIMATE,
    SCHEMA,
    WORKER_DIED,
    AttemptRecord,
    ReconciliationRecord,
    RequestRecord,
    StoredEntry,
)

FinalRecord = RequestRecord | StoredEntry | AttemptRecord
AnyRecord = FinalRecord | ReconciliationRecord

# A PAYONCE_DIR, a ledger directory, a file, or an iterable of records such as a database.
LedgerSource = Path | Iterable[AnyRecord]

# The `source` of a reconciliation that prices previously unpriced usage.
REPRICE = "reprice"
SUFFIXES = (".jsonl", ".jsonl.gz")

_BATCH_BYTES = 1 << 18
MAX_LOCATIONS = 5
_DECODE_ERRORS = (msgspec.DecodeError, ValueError, RecursionError)
_RECORD_START = re.compile(rb'\{\s*"record"\s*:\s*"')
_RECORD_KIND = re.compile(rb'"record"\s*:\s*"(?:attempt|delivery|entry|reconciliation)"')
_is_amount = re.compile(r"[0-9]{1,15}(?:\.[0-9]+)?(?:[eE]-[0-9]{1,2})?").fullmatch
_decode: Callable[[bytes], AnyRecord] = msgspec.json.Decoder(AnyRecord).decode


class LedgerError(Exception):
    """The ledger cannot be read. The message gives the location and the cause."""


class ScanStats(Struct):
    """Counters from one scan. Serialized as `reading` in `report --json`."""

    files: int = 0
    records: int = 0
    duplicates: int = 0
    reconciled_attempts: int = 0
    # Such as the host's log output.
    non_record_line_count: int = field(default=0, name="foreign_lines")
    truncated_line_count: int = field(default=0, name="torn_lines")
    malformed_line_count: int = field(default=0, name="damaged_lines")
    # The first `MAX_LOCATIONS` truncated or malformed lines, as `file:line`.
    locations: list[str] = []


class _RecordHeader(Struct):
    record: str
    schema: int


_decode_header = msgspec.json.Decoder(_RecordHeader).decode


def list_ledger_files(sources: Iterable[Path]) -> list[Path]:
    """Each source is a PAYONCE_DIR, a ledger directory or a file."""
    files: dict[Path, None] = {}
    for source in sources:
        if source.is_dir():
            directory = source
            if (source / "ledger").is_dir():
                directory = source / "ledger"
            paths = sorted(path for path in directory.iterdir() if path.name.endswith(SUFFIXES))
        else:
            paths = [source]
        files.update(dict.fromkeys(path.resolve() for path in paths))
    return list(files)


class FileScanner:
    """Parses ledger files, and counts records and skipped lines in `stats`."""

    def __init__(self, stats: ScanStats) -> None:
        self._stats = stats

    def iter_batches(self, path: Path) -> Iterator[list[AnyRecord]]:
        first_line_number = 1
        try:
            for lines in self._iter_lines(path):
                try:
                    batch = _parse_lines(lines)
                except _DECODE_ERRORS:
                    batch = []
                    for line_number, line in enumerate(lines, first_line_number):
                        batch += self._parse_malformed_line(line, f"{path.name}:{line_number}")
                first_line_number += len(lines)
                self._stats.records += len(batch)
                yield batch
        except EOFError:
            self._stats.truncated_line_count += 1
            self._record_location(f"{path.name}:{first_line_number}")
        except (OSError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise LedgerError(f"cannot read {path}: {reason}") from error

    def _iter_lines(self, path: Path) -> Iterator[list[bytes]]:
        with open(path, "rb") as file:
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            stream = gzip.GzipFile(fileobj=file) if is_gzip else file
            partial_line = b""
            # Unlike `read`, `read1` returns a truncated archive's data before it raises EOFError.
            while chunk := stream.read1(_BATCH_BYTES + len(partial_line)):
                lines = BytesIO(chunk).readlines()
                lines[0] = partial_line + lines[0]
                partial_line = b"" if chunk.endswith(b"\n") else lines.pop()
                yield lines
            if partial_line:
                yield [partial_line]

    def _parse_malformed_line(self, line: bytes, location: str) -> list[AnyRecord]:
        """Return the record that follows a log prefix, or count the line as skipped."""
        start = _RECORD_START.search(line)
        text = line[start.start() :] if start else line
        with suppress(*_DECODE_ERRORS):
            return _parse_lines([text])
        with suppress(*_DECODE_ERRORS):
            if (schema := _decode_header(text).schema) > SCHEMA:
                raise LedgerError(
                    f"{location} has schema {schema}, and this version of payonce reads "
                    f"schema {SCHEMA}: upgrade payonce"
                )
        if not line.endswith(b"\n") and (start or line.startswith((b"{", b"\0"))):
            self._stats.truncated_line_count += 1
            self._record_location(location)
        elif start or _RECORD_KIND.search(line):
            self._stats.malformed_line_count += 1
            self._record_location(location)
        elif line.strip():
            self._stats.non_record_line_count += 1
        return []

    def _record_location(self, location: str) -> None:
        if len(self._stats.locations) < MAX_LOCATIONS:
            self._stats.locations.append(location)


def _parse_lines(lines: list[bytes]) -> list[AnyRecord]:
    records = list(map(_decode, lines))
    for record in records:
        if record.schema > SCHEMA:
            raise ValueError("newer schema")
        if type(record) is AttemptRecord and record.settlement_state == "pending":
            _validate_amount(record.estimated_cost_usd)
            _validate_amount(record.exposure_usd)
        elif type(record) is AttemptRecord or type(record) is ReconciliationRecord:
            _validate_amount(record.cost_usd)
    return records


def _validate_amount(amount: str | None) -> None:
    if amount is not None and not _is_amount(amount):
        raise ValueError("not an amount")


class LedgerReader:
    """Reads records from `sources`. `stats` describes the last scan."""

    def __init__(self, sources: Iterable[LedgerSource]) -> None:
        sources = list(sources)
        self.files = list_ledger_files(source for source in sources if isinstance(source, Path))
        self.stats = ScanStats()
        self._record_sources = [source for source in sources if not isinstance(source, Path)]

    def iter_attempts(self) -> Iterator[AttemptRecord]:
        return (record for record in self.iter_records() if isinstance(record, AttemptRecord))

    def iter_records(self) -> Iterator[FinalRecord]:
        """Yield unique records in arbitrary order, with reconciliations applied to attempts."""
        request_ids: set[str] = set()
        entry_ids: set[str] = set()
        attempt_ids: set[str] = set()
        # Attempts that a later line may change. Packed, since they can be most of a ledger.
        unresolved: dict[str, bytes] = {}
        recovered: dict[str, bytes] = {}
        reconciliations: dict[str, ReconciliationRecord] = {}
        duplicate_count = 0

        for record in self.scan():
            if type(record) is RequestRecord:
                if record.request_id not in request_ids:
                    request_ids.add(record.request_id)
                    yield record
                    continue
            elif type(record) is AttemptRecord:
                key = record.attempt_id
                if key not in attempt_ids:
                    if record.error_class == WORKER_DIED:
                        duplicate_count += key in recovered
                        recovered[key] = _pack_attempt(record)
                        continue
                    attempt_ids.add(key)
                    duplicate_count += recovered.pop(key, None) is not None
                    if lacks_cost(record):
                        unresolved[key] = _pack_attempt(record)
                    else:
                        yield record
                    continue
            elif type(record) is StoredEntry:
                if record.entry_id not in entry_ids:
                    entry_ids.add(record.entry_id)
                    yield record
                    continue
            elif type(record) is ReconciliationRecord:
                first = reconciliations.setdefault(record.attempt_id, record)
                if first is record:
                    continue
                reconciliations[record.attempt_id] = min(first, record, key=_get_precedence)
            duplicate_count += 1

        self.stats.duplicates = duplicate_count
        unresolved.update(recovered)
        recovered.clear()
        while unresolved:
            key, packed = unresolved.popitem()
            attempt = _unpack_attempt(packed)
            if lacks_cost(attempt) and key in reconciliations:
                attempt = apply_reconciliation(attempt, reconciliations[key])
                self.stats.reconciled_attempts += 1
            yield attempt

    def scan(self) -> Iterator[AnyRecord]:
        """Yield every valid record as written, including duplicates."""
        self.stats = ScanStats(files=len(self.files))
        scanner = FileScanner(self.stats)
        batches = (batch for path in self.files for batch in scanner.iter_batches(path))
        return chain(chain.from_iterable(batches), self._scan_record_sources())

    def _scan_record_sources(self) -> Iterator[AnyRecord]:
        for record in chain.from_iterable(self._record_sources):
            self.stats.records += 1
            yield record


def lacks_cost(attempt: AttemptRecord) -> bool:
    """Return whether `attempt` is pending or unpriced, and so can be reconciled."""
    if attempt.settlement_state == "settled":
        return attempt.cost_usd is None
    return attempt.settlement_state == "pending"


def apply_reconciliation(
    attempt: AttemptRecord, reconciliation: ReconciliationRecord
) -> AttemptRecord:
    updated = replace(
        attempt,
        settlement_state=reconciliation.settlement_state,
        cost_usd=reconciliation.cost_usd,
        provider_cost_usd=reconciliation.provider_cost_usd or reconciliation.cost_usd,
        pricing_revision=reconciliation.pricing_revision or attempt.pricing_revision,
    )
    if reconciliation.source == ESTIMATE:
        updated.cost_source = ESTIMATE
    for name in COUNTERS:
        count = getattr(reconciliation, name)
        if count is None:
            continue
        setattr(updated, name, count)
        updated.usage_state = "reported"
        if reconciliation.source != REPRICE:
            updated.usage_source = reconciliation.source
    if updated.input_tokens is not None and updated.output_tokens is not None:
        updated.total_tokens = updated.input_tokens + updated.output_tokens
    return updated


def _get_precedence(reconciliation: ReconciliationRecord) -> tuple[bool, str, str]:
    """Sort key: priced first, then earliest. The repr makes ties independent of file order."""
    is_unpriced = reconciliation.settlement_state == "settled" and reconciliation.cost_usd is None
    return is_unpriced, reconciliation.time, repr(reconciliation)


def _pack_attempt(attempt: AttemptRecord) -> bytes:
    return msgspec.json.encode(astuple(attempt))


def _unpack_attempt(packed: bytes) -> AttemptRecord:
    fields = zip(AttemptRecord.__struct_fields__, msgspec.json.decode(packed), strict=True)
    return msgspec.convert(dict(fields), AttemptRecord)
