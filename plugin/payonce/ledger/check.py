"""Read-only checks of the ledger: whether it is writable, and which models had no price."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from payonce.config.settings import Settings
from payonce.formats.generic import UnknownRoute
from payonce.ledger.reader import LedgerReader, list_ledger_files
from payonce.ledger.sources import get_ledger_database
from payonce.ledger.writer import format_timestamp
from payonce.utils.errors import ConfigError
from payonce.utils.findings import CheckFinding, report_error, report_ok, report_warning
from payonce.utils.formatting import format_count

RECENT_DAYS = 7

# Limits the ledger bytes that `count_unpriced_attempts` scans.
_MAX_BYTES = 256 << 20
_STALE_OUTBOX_SECONDS = 300


def check_ledger(settings: Settings) -> Iterator[CheckFinding]:
    if settings.ledger == "stdout":
        yield report_ok("The ledger goes to standard output.")
    elif settings.ledger == "files":
        yield from _check_files(settings.dir / "ledger")
    else:
        yield from _check_postgres(settings)


def count_unpriced_attempts(settings: Settings) -> Counter[tuple[str, str | None]]:
    """Count unpriced attempts by (model, provider). Raises LedgerError or ConfigError."""
    start = time.time() - RECENT_DAYS * 86400
    since = format_timestamp(start)
    if get_ledger_database(settings):
        from payonce.ledger.postgres.check import query_unpriced_attempts

        return query_unpriced_attempts(settings.ledger, since)
    unpriced: Counter[tuple[str, str | None]] = Counter()
    for attempt in LedgerReader(
        _select_recent_files(settings.dir / "ledger", start)
    ).iter_attempts():
        if attempt.endpoint_family == UnknownRoute.name and attempt.usage_state != "reported":
            # An unknown route has no estimate, so without usage no price gives it an amount.
            continue
        has_amount = attempt.cost_usd is not None or attempt.estimated_cost_usd is not None
        is_free = attempt.settlement_state == "released"
        if attempt.model_id and attempt.time >= since and not (has_amount or is_free):
            unpriced[attempt.model_id, attempt.provider] += 1
    return unpriced


def _check_files(directory: Path) -> Iterator[CheckFinding]:
    if not directory.exists():
        return
    if directory.is_dir() and os.access(directory, os.R_OK | os.W_OK | os.X_OK):
        file_count = format_count(len(list_ledger_files([directory])), "file")
        yield report_ok(f"The ledger has {file_count} in {directory}.")
    else:
        yield report_error(
            f"The ledger cannot be written to {directory}.",
            "Make it a directory that the service's user may write to.",
        )


def _check_postgres(settings: Settings) -> Iterator[CheckFinding]:
    try:
        get_ledger_database(settings)
    except ConfigError as error:
        yield report_error(
            f"{error}.", "Fix that, or unset PAYONCE_LEDGER to keep the ledger in files."
        )
        return
    from payonce.ledger.postgres.check import check_database

    yield from check_database(settings)
    outbox = settings.dir / "outbox"
    cutoff = time.time() - _STALE_OUTBOX_SECONDS
    unsent = [
        path
        for modified_at, size, path in _iter_file_stats(outbox)
        if size and modified_at < cutoff
    ]
    if unsent:
        yield report_warning(
            f"{outbox} has {format_count(len(unsent), 'file')} of records that were never sent.",
            "Keep the directory. A worker sends them once it reaches the database.",
        )


def _select_recent_files(directory: Path, start: float) -> list[Path]:
    paths = []
    total_bytes = 0
    for modified_at, size, path in sorted(_iter_file_stats(directory), reverse=True):
        if modified_at < start or total_bytes > _MAX_BYTES:
            break
        paths.append(path)
        total_bytes += size
    return paths


def _iter_file_stats(directory: Path) -> Iterator[tuple[float, int, Path]]:
    """Yield (mtime, size, path) for each file, skipping those that a worker has just deleted."""
    if not directory.is_dir():
        return
    for path in list_ledger_files([directory]):
        with suppress(FileNotFoundError):
            stat = path.stat()
            yield stat.st_mtime, stat.st_size, path
