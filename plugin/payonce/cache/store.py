"""The interface of a cache store, and the helpers that its implementations share.

An entry is a response or the vector of one embedding input. Both count against `cache_max_bytes`.
Only responses count against `cache_max_size`.

A store evicts expired entries first, then the oldest. A cyclic workload slightly larger than the
cache would then never hit, so storing a recently evicted key evicts a random entry instead.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2s
from typing import Protocol

from msgspec import Struct

from payonce.utils.lru import memoize

# At this many invalidated response ids, a store clears them and starts a new generation.
MAX_INVALIDATED_RESPONSES = 1000
MAX_METADATA_ITEMS = 100_000

_MAX_BATCH_COUNT = 200
_MAX_BATCH_BYTES = 256 << 10
# Examples: gpt-4o-2024-08-06, gpt-4-0613, claude-3-haiku@20240307.
_VERSION_SUFFIX = re.compile(
    r"([-@](\d{4}-\d\d-\d\d|\d{8}|\d\d-\d{4}|\d\d-\d\d|\d{3,4})|[-:@]latest)$"
)
# Bedrock's revision, as in claude-3-haiku-20240307-v1:0 or anthropic.claude-opus-4-6-v1. Elsewhere
# `-v2` names a different model.
_BEDROCK_REVISION = re.compile(r"(.*)-v\d+:\d+|(.*anthropic\.claude-.+)-v\d+")
# Examples: openai/gpt-4o, openrouter/openai/gpt-4o, us.anthropic.claude-3-haiku.
_PROVIDER_PREFIX = re.compile(r"[^/]*/|[a-z-]+\.")
_MAX_PREFIXES = 4
_MAX_NAME_LENGTH = 256


class LockResult(Struct, gc=False):
    # Identifies the current acquisition of the lock, by the caller or by another process.
    token: bytes
    is_acquired: bool
    # Changes with every purge.
    generation: bytes


class CacheStore(Protocol):
    async def get(self, key: str) -> bytes | None: ...

    def get_entry_version(self, key: str) -> bytes:
        """Return a token that changes whenever `get(key)` may, except by expiry.

        Never blocks or raises. Returns b"" if the store does not track versions.
        """

    async def put(
        self,
        key: str,
        value: bytes,
        tenant: str,
        ttl: float,
        generation: bytes,
        *,
        response_models: tuple[str, ...] = (),
        response_id: str | None = None,
    ) -> bool:
        """Store a response. `purge` matches `response_models` as well as the model in `key`.

        Returns False if `generation` is stale, `response_id` was invalidated, or `value` exceeds
        the cache's capacity.
        """

    async def get_vectors(self, keys: Sequence[str]) -> list[bytes | None]: ...

    async def put_vectors(
        self,
        values: Mapping[str, bytes],
        tenant: str,
        ttl: float,
        generation: bytes,
        *,
        response_models: tuple[str, ...] = (),
    ) -> bool:
        """Like `put`, for the vectors of one model. Returns False if any was not stored."""

    async def delete(self, keys: Sequence[str]) -> None:
        """Delete the responses under `keys`, for every worker."""

    async def invalidate_response(self, response_id: str) -> None:
        """Delete the entries stored with `response_id`, and reject later `put` calls with it."""

    async def set_metadata(self, name: str, value: bytes, ttl: float) -> None:
        """Store `value` under `name` for `ttl` seconds, exempt from `purge` and the size limits.

        Above `MAX_METADATA_ITEMS`, the oldest items are evicted.
        """

    async def get_metadata(self, name: str) -> bytes | None: ...

    async def take_sample_index(self, key: str, count: int, ttl: float) -> int:
        """Atomically move the first index of the queue of `key` to its end, and return it.

        All workers share the queue, which starts as `range(count)`. It is kept for at least `ttl`
        seconds after its last use, unless `MAX_METADATA_ITEMS` other uses follow.
        """

    def restore_sample_index(self, key: str, index: int) -> None:
        """Move `index` back to the front of the queue of `key`. Never blocks or raises."""

    async def get_generation(self) -> bytes: ...

    async def acquire_lock(self, key: str) -> LockResult:
        """Try to take the single-flight lock of `key`, which this process must not own."""

    async def is_locked(self, key: str, token: bytes) -> bool:
        """Whether another live process still owns the lock that it acquired with `token`."""

    def release_lock(self, key: str, token: bytes) -> None:
        """Release the caller's lock. Never blocks or raises."""

    async def purge(
        self, service: str | None, model: str | None, tenant: str | None, *, dry_run: bool = False
    ) -> int:
        """Delete the entries that match every filter that is not None. Returns their count.

        With `dry_run`, only count them.
        """

    async def count_entries(self) -> int:
        """Return the number of unexpired responses."""


def split_into_batches(values: Mapping[str, bytes], max_bytes: int) -> Iterator[dict[str, bytes]]:
    """A batch exceeds `max_bytes` only if it consists of a single value."""
    max_bytes = min(max_bytes, _MAX_BATCH_BYTES)
    batch: dict[str, bytes] = {}
    batch_bytes = 0
    for key, value in values.items():
        if batch and (len(batch) == _MAX_BATCH_COUNT or batch_bytes + len(value) > max_bytes):
            yield batch
            batch = {}
            batch_bytes = 0
        batch[key] = value
        batch_bytes += len(value)
    if batch:
        yield batch


def hash_label(text: str) -> str:
    return blake2s(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()


def hash_model_name(name: str) -> str:
    return hash_label(name.lower())


@memoize(256)
def build_model_labels(key_prefix: str, response_models: tuple[str, ...]) -> str:
    """Return the comma-separated hashes of the model names by which `purge` matches an entry.

    `key_prefix` is the entry's key without its digest: `rc:{service}:{model}`.
    """
    names = (key_prefix.removeprefix("rc:").partition(":")[2], *response_models)
    variants = {variant for name in names for variant in _list_name_variants(name.lower())}
    return ",".join(sorted(map(hash_label, variants)))


def _list_name_variants(name: str) -> set[str]:
    """Return `name` with and without its provider prefixes and its version suffix."""
    variants = {name}
    if len(name) > _MAX_NAME_LENGTH:
        return variants
    if revision := _BEDROCK_REVISION.fullmatch(name):
        variants.add(revision[1] or revision[2] or name)
    for _ in range(_MAX_PREFIXES):
        prefixes = filter(None, map(_PROVIDER_PREFIX.match, variants))
        variants |= {prefix.string[prefix.end() :] for prefix in prefixes}
    return variants | {_VERSION_SUFFIX.sub("", variant) for variant in variants}
