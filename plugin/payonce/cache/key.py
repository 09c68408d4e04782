"""The cache key. Two requests share one only if nothing that can affect the response differs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from blake3 import blake3

from payonce.config.ignored_fields import MAX_PATH_SEGMENTS
from payonce.formats.base import ApiFormat
from payonce.formats.clients import CLIENT_BODY_FIELDS, identify_client
from payonce.formats.message_batches import MIN_BATCH_SIZE, analyze_tools, split_conversation
from payonce.formats.values import MAX_VALUES, InvalidBodyError, Json

FORMAT_VERSION = 4
MAX_DEPTH = 128

_TRACING_FIELDS = frozenset({"litellm_call_id", "litellm_trace_id", "litellm_session_id"})
_CONTAINER_TYPES = frozenset({dict, list})
_FIXED_SIZE_TYPES = frozenset({type(None), bool, float})
_STRING_TYPE = frozenset({str})
# Above these limits options are hashed together, because many `BodyParts` are kept in memory.
_MAX_OPTIONS = 64
_MAX_NESTED_OPTIONS = 32
_MAX_OPTIONS_BYTES = 3072
_MAX_INLINE_STRING_LENGTH = 32

# A field's path, and its value or the digest of its value.
Option = tuple[tuple[str, ...], Any]
# See `ClientProfile.remove_item_ids`.
_ItemFilter = Callable[[list[Any]], list[Any]] | None

_pack = msgspec.msgpack.Encoder().encode
_pack_sorted = msgspec.msgpack.Encoder(order="sorted").encode
_unpack_options = msgspec.msgpack.Decoder(list[Option]).decode
_NO_OPTIONS = _pack([])


class CacheKey(NamedTuple):
    # `rc:{service}:{model}:{digest}`. This is the only part that a store receives.
    name: str
    encryption_key: bytes


NO_KEY = CacheKey("", b"")


class KeyScope(NamedTuple):
    """The inputs of every cache key that do not come from the request."""

    secret: bytes
    program_id: bytes
    revision: str | None
    # Entries from observe mode have no body, so they are separate.
    is_observe_mode: bool


class BodyParts(NamedTuple):
    """A request body, split so that a cache rule can exclude single options from the key."""

    # The digest of the messages or inputs.
    prompt: bytes = b""
    # The digest of the model, the tools and the instructions.
    fixed: bytes = b""
    packed_options: bytes = _NO_OPTIONS
    # The number of bytes hashed for `prompt` and `fixed`.
    size: int = 0

    def compute_digest(self) -> bytes:
        return blake3(self.prompt + self.fixed + self.packed_options).digest()

    def get_options(self) -> list[Option]:
        """Return the fields outside `prompt` and `fixed`, sorted by path."""
        return _unpack_options(self.packed_options)


def split_body_parts(
    api_format: ApiFormat, body: Json, *, trim_text: bool = False, prompt_digest: bytes = b""
) -> BodyParts:
    """Split and hash `body`. If `prompt_digest` is given, the prompt is not hashed again."""
    body = api_format.remove_nonce(body)
    item_filter = None
    if not CLIENT_BODY_FIELDS.isdisjoint(body) and (client := identify_client(body)):
        body = client.remove_per_run_fields(body) if client.remove_per_run_fields else body
        item_filter = client.remove_item_ids
    try:
        if trim_text:
            body = _strip_message_text(api_format, body)
        return _build_body_parts(api_format, body, prompt_digest, item_filter)
    except TypeError:
        return _build_body_parts(api_format, _copy_as_json(body), prompt_digest, item_filter)


def format_cache_key(service: str, model: str, *parts: object) -> str:
    """Return a request's digest with its prefix. It is never stored: see `derive_cache_key`.

    MessagePack prefixes each part with its type and length, so the encoding is unambiguous.
    """
    return f"rc:{service}:{model}:{blake3(_pack((FORMAT_VERSION, parts))).hexdigest()}"


def derive_cache_key(name: str, secret: bytes, data: bytes, name_bytes: int = 32) -> CacheKey:
    """Derive a key from `secret` and `data`, with the prefix of `name`.

    The two halves of BLAKE3's output are independent, so the stored name reveals nothing about
    the encryption key.
    """
    derived = blake3(data, key=secret).digest(64)
    return CacheKey(f"{name.rpartition(':')[0]}:{derived[:name_bytes].hex()}", derived[32:])


def build_sample_key(key: CacheKey, index: int) -> CacheKey:
    """Return the key of a request's sample number `index`. Sample 0 uses `key` itself."""
    return derive_cache_key(*key, b"sample %d" % index) if index else key


def _build_body_parts(
    api_format: ApiFormat, body: Json, prompt_digest: bytes, item_filter: _ItemFilter
) -> BodyParts:
    prompt_fields: Json = {}
    fixed_fields: Json = {}
    option_fields: Json = {}
    for name, value in body.items():
        if name in api_format.prompt_fields:
            prompt_fields[name] = value
        elif name == "model" or name in api_format.prefix_fields:
            fixed_fields[name] = value
        elif name == "cache" and isinstance(value, dict | None):
            # These are the cache controls. A value of any other type is a provider's option.
            continue
        elif name not in _TRACING_FIELDS:
            option_fields[name] = value
    packed_options = _pack_options(option_fields)
    if packed_options is None:
        fixed_fields |= option_fields
        packed_options = _NO_OPTIONS
    prompt_size = 0
    if not prompt_digest:
        prompt_digest, prompt_size = _hash_prompt(prompt_fields, item_filter)
    fixed_digest, fixed_size = _hash_fixed_fields(fixed_fields)
    return BodyParts(prompt_digest, fixed_digest, packed_options, prompt_size + fixed_size)


def _hash_prompt(fields: Json, input_filter: _ItemFilter) -> tuple[bytes, int]:
    """Like `_hash_fields`, but the batches of a long conversation have their own cached digests."""
    batch_results = []
    for name in sorted(fields):
        if not isinstance(items := fields[name], list):
            continue
        item_filter = input_filter if name == "input" else None
        if len(items) >= MIN_BATCH_SIZE:
            batches, items = split_conversation(items)
            batch_results += [batch.analyze(_hash_messages, name, item_filter) for batch in batches]
        fields[name] = item_filter(items) if item_filter else items
    digest, size = _hash_fields(fields, MAX_DEPTH)
    for batch_digest, batch_size in batch_results:
        digest = blake3(b"batch" + batch_digest + digest).digest()
        size += batch_size
    return digest, size


def _hash_messages(messages: list[Any], name: str, item_filter: _ItemFilter) -> tuple[bytes, int]:
    return _hash_fields({name: item_filter(messages) if item_filter else messages}, MAX_DEPTH)


def _hash_fixed_fields(fields: Json) -> tuple[bytes, int]:
    """Like `_hash_fields`, but a list of `tools` has its own cached digest."""
    if not isinstance(fields.get("tools"), list):
        return _hash_fields(fields, MAX_DEPTH)
    tools_digest, tools_size = analyze_tools(fields.pop("tools"), _hash_tools)
    digest, size = _hash_fields(fields, MAX_DEPTH)
    # Both sizes include the one-byte header of a map.
    return blake3(b"tools" + tools_digest + digest).digest(), tools_size + size - 1


def _hash_tools(tools: list[Any]) -> tuple[bytes, int]:
    return _hash_fields({"tools": tools}, MAX_DEPTH)


def _pack_options(fields: Json) -> bytes | None:
    """Return None if `fields` exceeds `_MAX_OPTIONS` or `_MAX_OPTIONS_BYTES`."""
    if len(fields) > _MAX_OPTIONS or not _STRING_TYPE.issuperset(map(type, fields)):
        return None
    options: list[Option] = []
    for name in sorted(fields):
        options += _flatten_option((name,), fields[name])
    packed = _pack(options)
    return packed if len(packed) <= _MAX_OPTIONS_BYTES else None


def _flatten_option(path: tuple[str, ...], value: Any) -> list[Option]:
    """Keep a value no larger than a digest, descend into a small object, and hash the rest."""
    value_type = type(value)
    if (
        value_type in _FIXED_SIZE_TYPES
        or (value_type is int and abs(value) < 1 << 63)
        or (value_type is str and len(value) <= _MAX_INLINE_STRING_LENGTH)
    ):
        return [(path, value)]
    if len(path) < MAX_PATH_SEGMENTS and path[-1] != "properties" and _is_small_object(value):
        options: list[Option] = []
        for name in sorted(value):
            options += _flatten_option((*path, name), value[name])
            if len(options) > _MAX_NESTED_OPTIONS:
                break
        else:
            return options
    digest, _ = _hash_fields({path[-1]: value}, MAX_DEPTH + 1 - len(path))
    return [(path, digest)]


def _is_small_object(value: object) -> bool:
    return (
        type(value) is dict
        and 0 < len(value) <= _MAX_NESTED_OPTIONS
        and _STRING_TYPE.issuperset(map(type, value))
    )


def _hash_fields(fields: Json, max_depth: int) -> tuple[bytes, int]:
    """Return the digest of `fields` and the number of bytes hashed."""
    property_orders: list[list[str]] = []
    if _has_json_schema(fields, max_depth):
        _collect_property_orders(fields, property_orders)
    try:
        encoded = _pack_sorted(fields)
    except OverflowError:
        # MessagePack is faster than JSON, but its integers are limited to 64 bits.
        encoded = msgspec.json.encode(fields, order="sorted")
    hasher = blake3(encoded)
    if property_orders:
        hasher.update(_pack(property_orders))
    return hasher.digest(), len(encoded)


def _copy_as_json(body: Json) -> Json:
    """Convert what an SDK caller's dict has and JSON lacks, such as `logit_bias`'s integer keys."""
    try:
        copy: Json = msgspec.json.decode(msgspec.json.encode(body))
    except (TypeError, RecursionError) as error:
        raise InvalidBodyError(f"the body cannot be written as JSON ({error})") from None
    return copy


def _has_json_schema(fields: Json, max_depth: int) -> bool:
    """Whether any nested object has `properties`. Raises InvalidBodyError past `max_depth`.

    The traversal is breadth-first, which avoids a function call for each node.
    """
    has_schema = "properties" in fields
    children = list(fields.values())
    for _ in range(max_depth):
        if _CONTAINER_TYPES.isdisjoint(map(type, children)):
            return has_schema
        level = [child for child in children if type(child) in _CONTAINER_TYPES]
        # Only an SDK caller's dict with a reference cycle has more than `MAX_VALUES` nodes.
        if len(level) > MAX_VALUES:
            break
        children = []
        for node in level:
            if type(node) is dict:
                has_schema = has_schema or "properties" in node
                children += node.values()
            else:
                children += node
    raise InvalidBodyError(f"the JSON is nested more than {MAX_DEPTH} levels deep")


def _collect_property_orders(node: Json | list[Any], orders: list[list[str]]) -> None:
    """The order of a schema's `properties` affects the output, and sorted encoding discards it."""
    children: Any = node
    if isinstance(node, dict):
        if isinstance(node.get("properties"), dict):
            orders.append(list(node["properties"]))
        children = [node[name] for name in sorted(node)]
    for child in children:
        if type(child) in _CONTAINER_TYPES:
            _collect_property_orders(child, orders)


def _strip_message_text(api_format: ApiFormat, body: Json) -> Json:
    """Strip whitespace from chat messages only, not from completion prompts or embedding inputs."""
    if api_format.service != "chat":
        return body
    copy = _copy_as_json(body)
    for block in api_format.get_all_blocks(copy):
        for name in ("content", "text"):
            if isinstance(block.get(name), str):
                block[name] = block[name].strip()
    return copy
