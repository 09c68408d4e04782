"""The name store maps the ledger's digests to names. Names are truncated and API keys masked."""

import itertools
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from payonce.ledger.digests import KeyedDigests
from payonce.utils.concurrency import run_sync
from payonce.utils.identifiers import hash_sha256
from payonce.utils.lru import ThreadSafeLRUCache

MAX_NAMES_PER_LEVEL = 50_000


class StoredName(NamedTuple):
    # A level of `Identity`, `tag` or `session`.
    level: str
    # Masked if it is an API key.
    id: str
    alias: str | None = None

    @property
    def display_name(self) -> str:
        return self.alias or self.id


class NameStore(Protocol):
    async def add(self, names: Mapping[str, StoredName]) -> None:
        """Store `names` by digest. Above `MAX_NAMES_PER_LEVEL`, the oldest are evicted."""

    async def get_all(self) -> dict[str, StoredName]:
        """Return every name by digest."""

    async def find_names(
        self, level: str, digests: Collection[str], display_names: Collection[str]
    ) -> dict[str, StoredName]:
        """Return the names at `level` with one of `digests` or `display_names`."""

    async def delete(self, digests: Collection[str]) -> None: ...

    async def read_tombstones(self, after: float) -> dict[str, float]:
        """Return the time of each erasure later than `after`, by the digest of the erased name."""


# The prefix of a masked key.
ELLIPSIS = "…"

# The tenant id is the API key unless the host supplies another id.
API_KEY_LEVELS = ("key", "tenant")
_MAX_LENGTH = 200
_SHA256_PATTERN = re.compile(r"[0-9a-f]{64}(\+[0-9a-f]{64})*")
# A provider's prefix, or a run of letters and digits longer than any common form of id.
_API_KEY_PATTERN = re.compile(r"^(sk[-_]|gsk_|hf_|xai-|AIza|eyJ|Bearer )|[A-Za-z0-9]{33}")
# A shorter run may be an id, but may also be a key.
_KEY_OR_ID_PATTERN = re.compile(r"(?=[A-Za-z]*[0-9])[A-Za-z0-9]{16}")

_MAX_UNSAVED = 20_000
_FLUSH_BATCH_SIZE = 1000
# Seconds after which a name in use is saved again, in case it was evicted or the store was lost.
REFRESH_INTERVAL = 600


class NameWriter:
    """Buffers writes to the name store, so that no request waits for them."""

    def __init__(self, name_store: NameStore) -> None:
        self._name_store = name_store
        self._unsaved: dict[str, StoredName] = {}
        self._recent: ThreadSafeLRUCache[StoredName] = ThreadSafeLRUCache(
            _MAX_UNSAVED, ttl=REFRESH_INTERVAL
        )

    def add_names(self, names: dict[str, StoredName]) -> bool:
        """Return False if the buffer is full."""
        has_capacity = len(self._unsaved) < _MAX_UNSAVED
        if has_capacity:
            self._unsaved.update(names)
        return has_capacity

    def add_if_changed(self, digest: str, name: StoredName) -> None:
        if self._recent.get(digest) != name and self.add_names({digest: name}):
            self._recent.put(digest, name)

    def discard_names(self, digests: Collection[str]) -> None:
        for digest in digests:
            self._unsaved.pop(digest, None)
            self._recent.delete(digest)

    def flush(self) -> None:
        batch = dict(itertools.islice(self._unsaved.copy().items(), _FLUSH_BATCH_SIZE))
        if batch:
            run_sync(self._name_store.add(batch))
        for digest, name in batch.items():
            if self._unsaved.get(digest) is name:
                self._unsaved.pop(digest, None)


def build_stored_name(level: str, entity_id: str, alias: str | None) -> StoredName:
    if level == "key" or (
        level in API_KEY_LEVELS and _API_KEY_PATTERN.search(entity_id[:_MAX_LENGTH])
    ):
        entity_id = mask_key(entity_id)
    return StoredName(level, _sanitize_name(entity_id), alias and _sanitize_name(alias))


def may_be_api_key(level: str, name: str) -> bool:
    """A heuristic for the `name` of a rule, which may be a plaintext key."""
    return level in API_KEY_LEVELS and bool(
        _API_KEY_PATTERN.search(name) or _KEY_OR_ID_PATTERN.search(name)
    )


def mask_key(key: str) -> str:
    suffix_length = 8 if _SHA256_PATTERN.fullmatch(key) else min(4, len(key) // 2)
    return ELLIPSIS + key[len(key) - suffix_length :]


def get_name_digests(digests: KeyedDigests, level: str, name: str) -> tuple[str, ...]:
    """Return the digest of `name` and, if `level` can be an API key, that of its SHA-256."""
    if level not in API_KEY_LEVELS:
        return (digests.hash_name(level, name),)
    return (digests.hash_name(level, name), digests.hash_name(level, hash_sha256(name)))


def _sanitize_name(text: str) -> str:
    return text[:_MAX_LENGTH].encode(errors="replace").decode()
