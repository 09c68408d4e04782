"""Digests for client-defined field and header names, which must not appear in the ledger."""

import time

from payonce.ledger.digests import KeyedDigests
from payonce.tenants.names import REFRESH_INTERVAL, NameStore, StoredName
from payonce.utils.concurrency import run_sync

LEVEL = "field"

_DIGEST_LENGTH = 12
# The limit for each `REFRESH_INTERVAL`, since a client can send a new name in every request.
_MAX_NAMES = 1000


class FieldNameRegistry:
    """Saves each name to the name store, where `payonce advise` finds it."""

    def __init__(self, name_store: NameStore) -> None:
        self._name_store = name_store
        self._digests_by_name: dict[tuple[KeyedDigests, str], str] = {}
        self._unsaved: dict[str, StoredName] = {}
        self._next_refresh_time = time.monotonic() + REFRESH_INTERVAL

    def register_name(self, digests: KeyedDigests, name: str) -> str:
        digest = self._digests_by_name.get((digests, name))
        if digest is None:
            digest = digests.hash_name(LEVEL, name)[:_DIGEST_LENGTH]
            if max(len(self._digests_by_name), len(self._unsaved)) < _MAX_NAMES:
                self._digests_by_name[digests, name] = digest
                self._unsaved[digest] = StoredName(LEVEL, name)
        return digest

    def run_maintenance(self) -> None:
        if time.monotonic() > self._next_refresh_time:
            self._next_refresh_time = time.monotonic() + REFRESH_INTERVAL
            self._digests_by_name = {}
        batch = self._unsaved.copy()
        if batch:
            run_sync(self._name_store.add(batch))
        for digest in batch:
            del self._unsaved[digest]
