"""OpenAI Embeddings."""

import re
from typing import NamedTuple

import msgspec

from payonce.formats.base import ApiFormat
from payonce.formats.parse_state import ResponseParseState
from payonce.formats.usage import TokenUsage
from payonce.formats.values import MAX_VALUES, Json, as_dict, parse_count

# A JSON object with unparsed members. As Python floats, vectors take ten times the memory.
Members = dict[str, msgspec.Raw]


class EmbeddingsDocument(NamedTuple):
    # Its `data` may lack the vectors, so use `items`.
    members: Members
    # None if `data` is absent or null.
    items: list[Members] | None


decode_members = msgspec.json.Decoder(Members).decode
_decode_items = msgspec.json.Decoder(list[Members] | None).decode
_EMPTY_VECTORS = (b"", b"[]", b'""', b"null")
_VECTOR_START = re.compile(rb'"embedding"\s*:\s*(\[|")')
# The delimiter that ends a vector, and the bytes that a plain string or a flat list of finite
# numbers lacks.
_VECTOR_SYNTAX = {b"[": (b"]", b'["{NIn'), b'"': (b'"', b"\\")}
# A shorter vector is cheaper to parse than to extract.
_MIN_EXTRACTED_BYTES = 256


def decode_embeddings(document: bytes) -> EmbeddingsDocument:
    """Raises ValueError or RecursionError unless `document` is an object in OpenAI's format."""
    skeleton, vectors = _extract_vectors(document)
    decoded = _decode_document(skeleton)
    items = decoded.items or []
    embeddings = [item.get("embedding") for item in items]
    if embeddings != [msgspec.Raw(b'{"":%d}' % index) for index in range(len(vectors))]:
        # Some vectors were not extracted, or were not those of the items.
        return _decode_document(document) if vectors else decoded
    for item, vector in zip(items, vectors, strict=True):
        item["embedding"] = msgspec.Raw(vector)
    return decoded


def get_document(response: Json | None) -> EmbeddingsDocument | None:
    """Return the document if `response` is from `OpenAIEmbeddings.decode_response`."""
    document = as_dict(response).get("document")
    return document if isinstance(document, EmbeddingsDocument) else None


def count_vectors(items: list[Members]) -> int:
    """Count the items whose `embedding` is present and not empty."""
    return sum(
        bytes(memoryview(item.get("embedding", b""))[:4]) not in _EMPTY_VECTORS for item in items
    )


def _decode_document(document: bytes) -> EmbeddingsDocument:
    # Commas are not counted, because those of a vector create no objects.
    if len(document) > MAX_VALUES and sum(map(document.count, b"{:")) > MAX_VALUES // 2:
        raise ValueError(f"the response has more than {MAX_VALUES // 2} objects and members")
    members = decode_members(document)
    return EmbeddingsDocument(members, _decode_items(members.get("data", b"null")))


def _extract_vectors(document: bytes) -> tuple[bytes, list[memoryview]]:
    """Return `document` with `{"": n}` in place of the nth long vector, and those vectors.

    Searching for a vector's end is many times faster than parsing it, which holds the GIL.
    """
    view = memoryview(document)
    pieces: list[bytes | memoryview] = []
    vectors: list[memoryview] = []
    copied_end = position = 0
    while match := _VECTOR_START.search(document, position):
        delimiter, excluded = _VECTOR_SYNTAX[match[1]]
        start, position = match.start(1), document.find(delimiter, match.end()) + 1
        if position - start < _MIN_EXTRACTED_BYTES:
            break
        if any(document.find(byte, start + 1, position - 1) >= 0 for byte in excluded):
            break
        pieces += (view[copied_end:start], b'{"":%d}' % len(vectors))
        vectors.append(view[start:position])
        copied_end = position
    return b"".join([*pieces, view[copied_end:]]) if vectors else document, vectors


class OpenAIEmbeddings(ApiFormat):
    name = "openai_embeddings"
    provider_family = "openai"
    service = "embedding"
    path = re.compile(r"/embeddings$")
    prompt_fields = ("input",)

    def decode_response(self, document: bytes) -> object:
        decoded = decode_embeddings(document)
        response = {
            name: msgspec.json.decode(decoded.members.get(name, b"null"))
            for name in ("model", "usage", "error")
        }
        return {**response, "document": decoded}

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        state.terminal = True
        state.raw_usage = as_dict(response.get("usage")) or None
        state.finish_reasons.add("complete")
        document = get_document(response)
        items = (document and document.items) or []
        state.has_content = 0 < count_vectors(items) == len(items)

    def parse_usage(self, raw: Json) -> TokenUsage:
        return TokenUsage(
            input_tokens=parse_count(raw.get("prompt_tokens"), raw.get("total_tokens")),
            output_tokens=parse_count(raw.get("completion_tokens")),
            total_tokens=parse_count(raw.get("total_tokens")),
            cache_read_tokens=parse_count(
                as_dict(raw.get("prompt_tokens_details")).get("cached_tokens")
            ),
        )
