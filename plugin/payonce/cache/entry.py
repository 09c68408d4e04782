"""Cache entries: their encrypted encoding, and a reader that keeps them in memory."""

# 6 MB that a process with no cache never needs. Before Python 3.15 they are imported at once.
__lazy_modules__ = ["cryptography.exceptions", "cryptography.hazmat.primitives.ciphers.aead"]

import os
from collections.abc import Callable, Iterable

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from payonce.cache.key import CacheKey
from payonce.cache.store import CacheStore

Headers = list[tuple[bytes, bytes]]

# Headers that describe the body or its use by a browser. Any other may be specific to one call.
_REPLAYED_HEADER_PREFIXES = (
    *(b"content-type", b"content-language", b"content-security-policy", b"cache-control"),
    *(b"access-control-", b"vary", b"strict-transport-security", b"referrer-policy"),
    *(b"x-content-type-options", b"x-frame-options", b"x-accel-buffering"),
)
# In seconds. An entry stored further in the future indicates a clock jump, and is not served.
_MAX_CLOCK_SKEW = 5
_NONCE_BYTES = 12

_MAX_MEMORY_BYTES = 4 << 20
_MAX_MEMORY_ENTRY_BYTES = _MAX_MEMORY_BYTES // 8
# The size of the Python objects around one in-memory entry.
_ENTRY_OVERHEAD_BYTES = 700


class CacheEntry(msgspec.Struct, array_like=True, gc=False):
    id: str
    stored_at: float
    expires_at: float
    status: int
    headers: Headers
    body: bytes
    # The request headers named by the response's `Vary`, and a digest of their values.
    vary_headers: tuple[bytes, ...] = ()
    vary_digest: bytes = b""
    # The cache flags that allowed storing it. A request needs all of them to be served it.
    required_flags: tuple[str, ...] = ()

    def get_remaining_ttl(self, now: float, ttl: float, max_age: float | None) -> float:
        """Return 0 or less if it may not be served. `ttl` is the currently configured TTL."""
        age = now - self.stored_at
        if age < -_MAX_CLOCK_SKEW or (max_age is not None and (age > max_age or not max_age)):
            return 0
        return min(self.expires_at - now, ttl - age)


_encode_entry = msgspec.msgpack.Encoder().encode
_decode_entry = msgspec.msgpack.Decoder(CacheEntry).decode


def select_replay_headers(headers: Iterable[tuple[bytes, bytes]], body: bytes) -> Headers:
    selected = [pair for pair in headers if pair[0].lower().startswith(_REPLAYED_HEADER_PREFIXES)]
    return [*selected, (b"content-length", b"%d" % len(body))]


def encrypt_value(plaintext: bytes, key: CacheKey) -> bytes:
    """Return a random nonce, followed by the AES-256-GCM ciphertext and its tag."""
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(key.encryption_key).encrypt(nonce, plaintext, None)


def decrypt_value(value: bytes, key: CacheKey) -> bytes | None:
    """Return None if `value` is corrupt or was stored under a different key."""
    ciphertext = memoryview(value)[_NONCE_BYTES:]
    try:
        return AESGCM(key.encryption_key).decrypt(value[:_NONCE_BYTES], ciphertext, None)
    except (InvalidTag, ValueError):
        return None


def pack_entry(entry: CacheEntry, key: CacheKey) -> bytes:
    return encrypt_value(_encode_entry(entry), key)


def unpack_entry(value: bytes, key: CacheKey) -> CacheEntry | None:
    plaintext = decrypt_value(value, key)
    return None if plaintext is None else _decode_entry(plaintext)


class EntryReader:
    """Reads an entry from memory while its version in the store is unchanged.

    In a store with no versions, the stored value is its own version, which saves decrypting it.
    It needs no lock, because a race between threads can only drop an in-memory entry.
    """

    def __init__(self, store: CacheStore, record_error: Callable[[str, object], None]) -> None:
        self._store = store
        self._record_error = record_error
        # The version read before each lookup, and the lookup's result. A dict that is cleared when
        # full, because inserting into an LRU cache would be a significant part of a lookup's cost.
        self._results: dict[str, tuple[bytes, CacheEntry | None]] = {}
        self._free_bytes = _MAX_MEMORY_BYTES

    async def get(self, key: CacheKey) -> CacheEntry | None:
        """Return the entry under `key`, which may have expired."""
        version = self._store.get_entry_version(key.name)
        result = self._results.get(key.name)
        if result is not None and result[0] == version:
            return result[1]
        packed = await self._store.get(key.name)
        entry = None
        size = 0
        if packed is not None:
            if not version and result is not None and result[0] == packed:
                return result[1]
            size = len(packed) if version else 2 * len(packed)
            version = version or packed
            entry = unpack_entry(packed, key)
            if entry is None:
                self._record_error("entry_damaged", "it is treated as a miss")
                return None
        if version and size <= _MAX_MEMORY_ENTRY_BYTES:
            if self._free_bytes <= 0:
                self._results = {}
                self._free_bytes = _MAX_MEMORY_BYTES
            self._results[key.name] = (version, entry)
            self._free_bytes -= size + _ENTRY_OVERHEAD_BYTES
        return entry
