"""Parsing and assembling embeddings responses."""

from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO
from typing import NamedTuple

import msgspec

from payonce.cache.embeddings.vector import CachedVector, build_item
from payonce.cache.key import CacheKey
from payonce.fallback.decision import normalize_model_name
from payonce.formats.openai_embeddings import (
    EmbeddingsDocument,
    Members,
    count_vectors,
    decode_embeddings,
    decode_members,
)
from payonce.formats.values import Json, as_str

_MAX_STORED_MEMBER_BYTES = 400
_ZERO_USAGE = {"prompt_tokens": 0, "total_tokens": 0}

_decode_index = msgspec.json.Decoder(int | None).decode
_encode = msgspec.json.Encoder().encode


class MissingVectorsError(Exception):
    """The provider returned too few vectors. The message is sent to the client."""


class EmbeddingsResponse(NamedTuple):
    # Its `data` may lack the vectors, so use `items`.
    members: Members
    # One for each input, in the order of the inputs.
    items: list[Members]
    # The model and the size of its vectors.
    vector_space: str


def parse_embeddings_response(
    body: bytes, input_count: int, document: EmbeddingsDocument | None = None
) -> EmbeddingsResponse | None:
    """Return one item for each input, or None if `body` is not in OpenAI's format.

    `document` is the result of `decode_embeddings(body)`, if a meter has computed it.
    """
    try:
        members, items = document or decode_embeddings(body)
        if items is None:
            return None
        indexes = [_decode_index(item.get("index", b"null")) or 0 for item in items]
        model = as_str(msgspec.json.decode(members.get("model", b"null")))
    except (ValueError, RecursionError):
        return None
    if not all("embedding" in item for item in items):
        return None
    vector_count = count_vectors(items)
    if vector_count < input_count:
        raise MissingVectorsError(
            f"The provider returned {vector_count} vectors for {input_count} inputs."
        )
    if len(items) > input_count:
        return None
    # Some servers omit `index`, or set it to 0 in every item.
    if any(indexes):
        items_by_index = dict(zip(indexes, items, strict=True))
        if items_by_index.keys() != set(range(input_count)):
            return None
        items = [items_by_index[index] for index in range(input_count)]
    return EmbeddingsResponse(
        members, items, _describe_vector_space(model, bytes(items[0]["embedding"]))
    )


def encode_envelope(response: EmbeddingsResponse) -> bytes:
    """Encode the response's short members, which are stored with each of its vectors."""
    members = {**response.members, "data": msgspec.Raw(b"[]")}
    return _encode(
        {name: raw for name, raw in members.items() if len(raw) < _MAX_STORED_MEMBER_BYTES}
    )


def build_merged_response(
    provider_response: EmbeddingsResponse,
    sent_keys: Sequence[CacheKey],
    cached_vectors: Mapping[CacheKey, CachedVector],
    keys: Sequence[CacheKey],
) -> bytes:
    """Merge the response for `sent_keys` with `cached_vectors`, in the order of `keys`."""
    new_items = dict(zip(sent_keys, provider_response.items, strict=True))
    items = (new_items.get(key) or build_item(cached_vectors[key]) for key in keys)
    return _encode_response(provider_response.members, items)


def build_cached_response(
    envelope: bytes, vectors: Iterable[CachedVector], is_repeat: bool
) -> bytes:
    """`is_repeat` means that the inputs equal those of the response that `envelope` is from."""
    members: Json = decode_members(envelope)
    if not is_repeat:
        # Its lists and objects, such as the usage, describe other inputs.
        members = {name: raw for name, raw in members.items() if bytes(raw)[:1] not in b"[{"}
        members["usage"] = _ZERO_USAGE
    return _encode_response(members, map(build_item, vectors))


def _encode_response(members: Json, items: Iterable[Json]) -> bytes:
    """Encode item by item, because one call of the encoder holds the GIL until it returns."""
    # Valid JSON contains no NUL.
    head, _, tail = _encode({**members, "data": msgspec.Raw(b"[\0]")}).partition(b"\0")
    # Unlike a `join`, this needs no second copy of the response.
    output = BytesIO()
    for index, item in enumerate(items):
        output.write(b"," if index else head)
        output.write(_encode({**item, "index": index}))
    output.write(tail)
    return output.getvalue()


def _describe_vector_space(model: str, embedding: bytes) -> str:
    name = normalize_model_name(model[:_MAX_STORED_MEMBER_BYTES])
    if embedding.startswith(b'"'):
        return f"{name} {len(msgspec.json.decode(embedding))} characters"
    if embedding[1:].lstrip().startswith(b"[") or not embedding.startswith(b"["):
        # One vector for each token, or a sparse one: the size differs from input to input.
        return name
    return f"{name} {embedding.count(b',') + 1} numbers"
