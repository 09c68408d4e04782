"""Resolves the ledger's location from the settings."""

__lazy_modules__ = ["payonce.ledger.postgres.database"]

from payonce.config.settings import Settings
from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.reader import LedgerSource


def get_ledger_database(settings: Settings) -> LedgerDatabase | None:
    if settings.ledger in ("files", "stdout"):
        return None
    return LedgerDatabase(settings.ledger)


def get_ledger_sources(settings: Settings) -> list[LedgerSource]:
    """Return the `sources` argument for a `LedgerReader`."""
    return [get_ledger_database(settings) or settings.dir]
