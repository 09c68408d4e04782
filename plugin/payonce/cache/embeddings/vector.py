"""Cached vectors and their encrypted encoding."""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256

import msgspec

from payonce.cache.embeddings.packing import (
    VectorEncoding,
    create_compressor,
    pack_embedding,
    unpack_embedding,
)
from payonce.cache.entry import CacheEntry, decrypt_value, encrypt_value
from payonce.cache.key import CacheKey
from payonce.formats.openai_embeddings import Members, decode_members
from payonce.formats.values import Json

_OPENAI_ITEM = b'{"object":"embedding","index":0,"embedding":0}'


class VectorOrigin(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The provider response that contained a vector."""

    # Its body is the response's JSON without the vectors.
    entry: CacheEntry
    # Only vectors of the same space are comparable, and may be merged into one response.
    vector_space: str
    # `hash_keys` of the keys of the response's inputs.
    inputs_digest: bytes


class CachedVector(msgspec.Struct, array_like=True, gc=False):
    # An encoded `VectorOrigin`. It is identical for all vectors of a response, and decoded once.
    origin: bytes
    # Its share of the response's cost in nanodollars, or None if unknown.
    cost: int | None
    # The item's JSON with 0 for its index and embedding. Empty if it equals `_OPENAI_ITEM`.
    members: bytes
    encoding: VectorEncoding
    data: memoryview


decode_origin = lru_cache(maxsize=1024)(msgspec.msgpack.Decoder(VectorOrigin).decode)
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(CachedVector).decode


def hash_keys(keys: Sequence[CacheKey]) -> bytes:
    return sha256("".join([key.name for key in keys]).encode()).digest()[:8]


def pack_vectors(
    keys: Sequence[CacheKey],
    items: Sequence[Members],
    costs: Sequence[int | None],
    origin: VectorOrigin,
) -> dict[str, bytes]:
    """Return the value to store under each key's name, from the `items` of one response."""
    packed_origin = _encode(origin)
    compressor = create_compressor()
    values = {}
    for key, item, cost in zip(keys, items, costs, strict=True):
        members = msgspec.json.encode({**item, "index": 0, "embedding": 0})
        if members == _OPENAI_ITEM:
            members = b""
        encoding, data = pack_embedding(memoryview(item.get("embedding", b"")), compressor)
        packed = _encode(CachedVector(packed_origin, cost, members, encoding, memoryview(data)))
        values[key.name] = encrypt_value(packed, key)
    return values


def unpack_vectors(
    keys: Sequence[CacheKey], values: Sequence[bytes | None]
) -> dict[CacheKey, CachedVector]:
    """Omit each value that is absent, corrupt or was stored under a different key."""
    vectors = {}
    for key, value in zip(keys, values, strict=True):
        if value is not None and (plaintext := decrypt_value(value, key)) is not None:
            vectors[key] = _decode(plaintext)
    return vectors


def build_item(vector: CachedVector) -> Json:
    """Return the vector as an item of a response's `data`, with `index` 0."""
    embedding = unpack_embedding(vector.encoding, vector.data)
    if vector.members:
        return {**decode_members(vector.members), "embedding": embedding}
    return {"object": "embedding", "index": 0, "embedding": embedding}
