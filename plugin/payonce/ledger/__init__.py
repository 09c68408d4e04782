"""The usage ledger: record types, writers and the reader."""

from collections.abc import Callable

from payonce.config.settings import Settings
from payonce.ledger.sources import get_ledger_database
from payonce.ledger.writer import ErrorCallback, FileLedger, StdoutLedger


def open_ledger(
    settings: Settings, worker_id: str, clock: Callable[[], float], on_error: ErrorCallback
) -> FileLedger:
    """Create one worker's ledger writer. Does not wait for a database connection."""
    database = get_ledger_database(settings)
    if database is not None:
        from payonce.ledger.postgres.writer import PostgresLedger

        return PostgresLedger(database, settings.dir, worker_id, clock, on_error)
    if settings.ledger == "stdout":
        return StdoutLedger(settings.dir, worker_id, clock, on_error)
    return FileLedger(settings.dir, worker_id, clock, on_error)
