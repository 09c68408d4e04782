"""Caches the analyses of a long conversation, in batches of messages, and those of a tool list.

An agent resends both on every turn, and hashing a batch costs much less than decoding and
traversing it. Results are cached under the batch's BLAKE3 digest. Messages are never cached.
"""

from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex, TypeVar

import msgspec
from blake3 import blake3
from msgspec import Raw

from payonce.formats.values import Json
from payonce.utils.lru import ThreadSafeLRUCache

T = TypeVar("T")

# A conversation is split into large batches, and the rest into small ones. Only the messages after
# the last batch are analyzed on every turn.
MIN_BATCH_SIZE = 8
MAX_BATCH_SIZE = 32
_BATCH_SIZES = (MAX_BATCH_SIZE, MIN_BATCH_SIZE)

_pack = msgspec.msgpack.Encoder().encode
_encode_json = msgspec.json.Encoder().encode
_decode_json = msgspec.json.Decoder().decode
# Each value maps a function to its result, for the batch whose digest is the key. A JSON array
# and a MessagePack array differ in their first byte, so the two kinds of key are distinct.
_results_by_digest: ThreadSafeLRUCache[dict[object, Any]] = ThreadSafeLRUCache(4096)


class MessageBatch:
    """`items` are decoded values, or with `is_encoded` they are all `Raw` JSON."""

    def __init__(self, items: list[Any], *, is_encoded: bool = False) -> None:
        self.items = items
        self._is_encoded = is_encoded
        try:
            digest = blake3(_encode_json(items) if is_encoded else _pack(items)).digest()
        except (ValueError, TypeError, RecursionError, OverflowError):
            # An SDK caller's dict can contain any object, and JSON any integer.
            self._results = {}
            return
        results = _results_by_digest.get(digest)
        if results is None:
            # This raises for invalid UTF-8, so a batch with a cached digest can always be decoded.
            self._decode_items()
            # Some results have an element for each item.
            _results_by_digest.put(digest, results := {}, 1 + len(items) // (2 * MAX_BATCH_SIZE))
        self._results = results

    def analyze(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(items, *arguments)`, which must be pure and must not be modified."""
        key = (function, *arguments)
        if key not in self._results:
            self._results[key] = function(self._decode_items(), *arguments)
        result: T = self._results[key]
        return result

    def _decode_items(self) -> list[Any]:
        if self._is_encoded:
            self.items, self._is_encoded = list(map(_decode_json, self.items)), False
        return self.items


class LazyList(list[Any]):
    """An immutable JSON array whose items are decoded by indexing, slicing, iteration or `copy`.

    Other list operations see `Raw` items, which `msgspec.json.encode` writes unchanged.
    """

    def __init__(self, items: list[Raw], batch_sizes: tuple[int, ...]) -> None:
        self.batches, remainder = _create_batches(items, batch_sizes, is_encoded=True)
        self.remainder = list(map(_decode_json, remainder))
        for batch in self.batches:
            self.extend(batch.items)
        self.extend(self.remainder)

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return list(map(self.__getitem__, range(len(self))[index]))
        item = super().__getitem__(index)
        if type(item) is Raw:
            self[index] = item = _decode_json(item)
        return item

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def copy(self) -> list[Any]:
        return list(self)


class _FieldName:
    """A dict key that is compared by identity, so that a duplicate field's value is validated."""

    def __init__(self, _: type, name: str) -> None:
        self.name = name


_decode_fields = msgspec.json.Decoder(
    dict[_FieldName, list[Raw] | Json | str | int | float | bool | None], dec_hook=_FieldName
).decode


def decode_lazily(raw: bytes, conversation_fields: tuple[str, ...], has_tools: bool) -> Json:
    """Decode a JSON object, except the cached batches of `conversation_fields` and of `tools`.

    Raises ValueError or RecursionError if `raw` is not an object in standard JSON.
    """
    body = {}
    for key, value in _decode_fields(raw).items():
        if type(value) is list and value:
            has_batch = len(value) >= MIN_BATCH_SIZE and memoryview(value[0])[0] == ord("{")
            if key.name == "tools" and has_tools:
                value = LazyList(value, (len(value),))
            elif key.name in conversation_fields and has_batch:
                value = LazyList(value, _BATCH_SIZES)
            else:
                value = list(map(_decode_json, value))
        body[key.name] = value
    return body


def split_conversation(messages: list[Any]) -> tuple[list[MessageBatch], list[Any]]:
    """Return the full batches, and the remaining messages. A list of tokens has no batch."""
    if type(messages) is LazyList:
        return messages.batches, messages.remainder
    if len(messages) < MIN_BATCH_SIZE or type(messages[0]) is not dict:
        return [], messages
    return _create_batches(messages, _BATCH_SIZES)


def analyze_tools(tools: list[Any], function: Callable[[list[Any]], T]) -> T:
    """Return the cached result of `function` for a request's entire `tools` list."""
    batch = tools.batches[0] if type(tools) is LazyList else MessageBatch(tools)
    return batch.analyze(function)


def select_candidates(items: list[Any], predicate: Callable[[Any], object]) -> list[Any]:
    """Return `items` without those in a full batch for which the pure `predicate` is false."""
    batches, remainder = split_conversation(items)
    candidates, start = [], 0
    for batch in batches:
        candidates += [items[start + index] for index in batch.analyze(_find_indexes, predicate)]
        start += len(batch.items)
    return candidates + remainder


def _find_indexes(items: list[Any], predicate: Callable[[Any], object]) -> list[int]:
    return [index for index, item in enumerate(items) if predicate(item)]


def _create_batches(
    items: list[Any], sizes: tuple[int, ...], *, is_encoded: bool = False
) -> tuple[list[MessageBatch], list[Any]]:
    """Return as many batches of each of `sizes` as fit, and the remaining items."""
    batches, start = [], 0
    for size in sizes:
        while start + size <= len(items):
            batches.append(MessageBatch(items[start : start + size], is_encoded=is_encoded))
            start += size
    return batches, items[start:]
