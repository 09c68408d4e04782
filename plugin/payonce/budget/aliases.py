"""The aliases that each id has had, so that renaming a team does not bypass a rule on its alias."""

import threading
import time
from collections.abc import Iterable, Mapping
from hashlib import sha256

from payonce.ledger.digests import KeyedDigests
from payonce.tenants.callers import BudgetAccount
from payonce.tenants.names import NameStore, NameWriter, StoredName
from payonce.utils.concurrency import run_sync

# Entries of this level of the name store contain two digests: an id's and an alias's.
_LEVEL = "alias_history"
_MIN_RELOAD_SECONDS = 2
# The reload interval is this many times the duration of a reload, to bound its share of the CPU.
_RELOAD_FACTOR = 200


class AliasHistory:
    """Stores every alias in the name store, and caches those that a rule refers to."""

    def __init__(self, name_store: NameStore) -> None:
        # The digests of aliases, by the digest of the id.
        self.aliases_by_id: dict[str, frozenset[str]] = {}
        self._name_store = name_store
        self._writer = NameWriter(name_store)
        self._loaded_digests: frozenset[str] = frozenset()
        self._reload_time = 0.0
        self._lock = threading.Lock()

    def record_accounts(
        self, accounts: Iterable[BudgetAccount], rule_digests: frozenset[str]
    ) -> bool:
        """Record each account's current alias. Return whether `aliases_by_id` changed."""
        has_changed = False
        for account in accounts:
            if account.alias_digest:
                has_changed |= self._record_alias(
                    account.digest, account.alias_digest, rule_digests
                )
        return has_changed

    def load_aliases(self, digests: KeyedDigests, rule_digests: frozenset[str]) -> bool:
        """Read what other workers have recorded. Return whether `aliases_by_id` changed."""
        has_changed = False
        start_time = time.monotonic()
        is_due = rule_digests != self._loaded_digests or start_time > self._reload_time
        if rule_digests and is_due:
            for digest, alias_digest in find_aliases(run_sync(self._name_store.get_all()), digests):
                # Saving these again prevents their eviction from a full name store.
                if alias_digest in rule_digests:
                    has_changed |= self._record_alias(digest, alias_digest, rule_digests)
            duration = time.monotonic() - start_time
            self._reload_time = start_time + max(_MIN_RELOAD_SECONDS, _RELOAD_FACTOR * duration)
            self._loaded_digests = rule_digests
        return has_changed

    def flush_aliases(self) -> None:
        self._writer.flush()

    def _record_alias(self, digest: str, alias_digest: str, rule_digests: frozenset[str]) -> bool:
        key = sha256(f"{_LEVEL} {digest} {alias_digest}".encode()).hexdigest()
        self._writer.add_if_changed(key, StoredName(_LEVEL, digest, alias_digest))
        if alias_digest not in rule_digests:
            return False
        with self._lock:
            known = self.aliases_by_id.get(digest, frozenset())
            self.aliases_by_id[digest] = known | {alias_digest}
        return alias_digest not in known


def find_aliases(
    names: Mapping[str, StoredName], digests: KeyedDigests
) -> Iterable[tuple[str, str]]:
    for digest, name in names.items():
        if name.alias and name.level == _LEVEL:
            yield name.id, name.alias
        elif name.alias:
            yield digest, digests.hash_name(name.level, name.alias)
