"""Copies names from `PAYONCE_DIR` to PostgreSQL, for `payonce_spend` without Redis."""

import threading
import time
from contextlib import suppress

from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.reader import LedgerError
from payonce.tenants.erasures import TOMBSTONE_LEVEL, find_erased_digests
from payonce.tenants.names import NameStore
from payonce.tenants.postgres_store import PostgresNameStore
from payonce.tenants.sqlite_store import SqliteNameStore
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import StoreError
from payonce.utils.identifiers import LEVELS

_COPIED_LEVELS = (*LEVELS, "session", "tag", TOMBSTONE_LEVEL)
_COPY_INTERVAL = 5
# A name's time is read before its transaction, which may wait this long for SQLite's lock.
_OVERLAP_SECONDS = 2
_STOP_TIMEOUT = 3


class NameMirror:
    """Has its own thread, so that a PostgreSQL timeout never delays the maintenance thread."""

    def __init__(self, source: NameStore, url: str) -> None:
        assert isinstance(source, SqliteNameStore)
        self._source = source
        self._target = PostgresNameStore(LedgerDatabase(url))
        self._is_stopping = threading.Event()
        self._thread = threading.Thread(target=self._copy_names, name="payonce-names", daemon=True)
        self._thread.start()

    def stop_thread(self) -> None:
        self._is_stopping.set()
        self._thread.join(_STOP_TIMEOUT)

    def _copy_names(self) -> None:
        copied_until = 0.0
        is_last_pass = False
        while not is_last_pass:
            is_last_pass = self._is_stopping.wait(_COPY_INTERVAL)
            start_time = time.time()
            # The ledger's writer and the name writer already record these failures.
            with suppress(LedgerError, StoreError):
                if names := self._source.read_added_since(copied_until, _COPIED_LEVELS):
                    run_sync(self._target.add(names))
                # An earlier pass may have copied a name after `payonce erase` deleted it there.
                if erased := find_erased_digests(names) - names.keys():
                    run_sync(self._target.delete(erased))
                copied_until = start_time - _OVERLAP_SECONDS
