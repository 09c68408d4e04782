"""Traversal of the messages, content blocks and tools of a request, excluding user data."""

import re
from collections.abc import Iterable
from typing import Any

from payonce.formats.message_batches import select_candidates
from payonce.formats.values import Json, as_dict, as_dict_list, as_str, get_text_only_contents

# The fields under which the formats nest their objects. Other fields, such as tool arguments
# or a schema, contain user data with arbitrary field names.
STRUCTURAL_FIELDS = frozenset(
    {
        *("content", "contents", "parts", "output", "citations", "tools", "tool_calls"),
        *("function", "toolResult", "functionResponse", "function_response", "container"),
        *("source", "file", "image_url", "video_url", "input_audio", "audio", "document"),
        *("image", "video", "inlineData", "inline_data", "fileData", "file_data"),
        *("extra_content", "google", "provider_specific_fields"),
        *("tool", "definition", "environment"),
    }
)
# SDKs and gateways merge these into the request that the provider gets.
PASSTHROUGH_FIELDS = ("extra_body", "additionalModelRequestFields")

BLOCK_POINTERS = frozenset({"file_id", "vector_store_ids", "fileUri", "file_uri", "s3Location"})
TOP_LEVEL_HINTS = frozenset(
    {
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("cache_control", "cacheControl", "cache_salt"),
    }
)
BLOCK_HINTS = frozenset({"cache_control", "cacheControl", "prompt_cache_breakpoint", "cachePoint"})
_URL_FIELDS = frozenset(
    {
        *("url", "uri", "fileUri", "file_uri", "file_url", "file_id", "file_data", "data"),
        *("image_url", "audio_url", "video_url", "document_url", "image", "audio", "video"),
    }
)
_SPECIAL_FIELDS = (
    BLOCK_POINTERS
    | BLOCK_HINTS
    | _URL_FIELDS
    | {"container", "container_id", "tools", "definition"}
)
_REFERENCE_TYPES = ("item_reference", "compaction")
_CACHEABLE_TYPES = ("tool_result", "tool_use", "image", "image_url", "document", "search_result")
_INSPECTED_FIELDS = (STRUCTURAL_FIELDS | _SPECIAL_FIELDS) - {"content"}
_REMOTE_URL = re.compile(r"\s{0,20}(https?|gs|s3)://", re.I)
# The `url` of these types is a citation or a server address, which is not downloaded.
_CITING_TYPES = ("web_search", "url_citation", "search_result", "mcp")


def collect_all_blocks(fields: Iterable[object]) -> list[Json]:
    nodes: list[Any] = []
    for value in fields:
        _enqueue_nodes(value, nodes)
    for node in nodes:
        for key, value in as_dict(node).items():
            if is_structure(key, value):
                _enqueue_nodes(value, nodes)
    return as_dict_list(nodes)


def collect_special_blocks(fields: Iterable[object]) -> list[Json]:
    """Return the blocks that may contain a pointer, a cache hint, a URL or a tool."""
    nodes: list[Any] = []
    for value in fields:
        if isinstance(value, list):
            value = select_candidates(value, _has_special_blocks)
        if value and type(value) is not str and get_text_only_contents(value) is None:
            _enqueue_nodes(value, nodes)
    return _select_special_blocks(nodes)


def _has_special_blocks(node: object) -> bool:
    return bool(_select_special_blocks([node]))


def _select_special_blocks(nodes: list[Any]) -> list[Json]:
    """`nodes` is the traversal's queue, and is modified."""
    special_blocks: list[Json] = []
    for node in nodes:
        if not isinstance(node, dict):
            continue
        content = node.get("content")
        if isinstance(content, list):
            nodes += content
        elif isinstance(content, dict):
            nodes.append(content)
        if not _INSPECTED_FIELDS.isdisjoint(node):
            if not _SPECIAL_FIELDS.isdisjoint(node):
                special_blocks.append(node)
            for key, value in node.items():
                if key != "content" and is_structure(key, value):
                    _enqueue_nodes(value, nodes)
        elif content is None and "text" not in node and _is_reference(node):
            special_blocks.append(node)
    return special_blocks


def is_structure(key: str, value: object) -> bool:
    if key == "output":
        return isinstance(value, list)
    return key in STRUCTURAL_FIELDS and isinstance(value, (list, dict))


def list_passthrough_objects(body: Json) -> list[Json]:
    """Return `body` and those of its `PASSTHROUGH_FIELDS` that are objects."""
    if "extra_body" not in body and "additionalModelRequestFields" not in body:
        return [body]
    return [body, *(body[name] for name in PASSTHROUGH_FIELDS if isinstance(body.get(name), dict))]


def has_remote_source(block: Json) -> bool:
    if "s3Location" in block:
        return True
    if _URL_FIELDS.isdisjoint(block) or as_str(block.get("type")).startswith(_CITING_TYPES):
        return False
    for name in _URL_FIELDS.intersection(block):
        value = block[name]
        if _REMOTE_URL.match(as_str(as_dict(value).get("url") or value)):
            return True
    return False


def has_remote_input(inputs: list[Any]) -> bool:
    """Multimodal models accept an object with a URL, or a `gs://` address, instead of a text."""
    while inputs:
        item = inputs.pop()
        if isinstance(item, str):
            if item.startswith(("gs://", "s3://")):
                return True
        elif isinstance(item, dict):
            if has_remote_source(item):
                return True
            inputs += [value for key, value in item.items() if is_structure(key, value)]
        elif isinstance(item, list) and item and type(item[0]) is not int:
            inputs += item
    return False


def add_cache_control(field: str, part: Json, marker: Json) -> list[Json] | None:
    """Return `[part]` with `cache_control` on its last block, or None if that cannot have it."""
    if field == "tools":
        return None if part.get("defer_loading") else [{**part, "cache_control": marker}]
    if field != "messages":
        is_system_block = field == "system" and _accepts_cache_control(part)
        return [{**part, "cache_control": marker}] if is_system_block else None
    content = part.get("content")
    blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
    if not (blocks and _accepts_cache_control(as_dict(blocks[-1]))):
        return None
    return [{**part, "content": [*blocks[:-1], {**blocks[-1], "cache_control": marker}]}]


def _accepts_cache_control(block: Json) -> bool:
    """Anthropic rejects it on a thinking block and on blank text."""
    if block.get("type") == "text":
        return bool(as_str(block.get("text")).strip())
    return block.get("type") in _CACHEABLE_TYPES


def _is_reference(block: Json) -> bool:
    return block.get("type") in _REFERENCE_TYPES or block.keys() == {"id"}


def _enqueue_nodes(value: object, nodes: list[Any]) -> None:
    if isinstance(value, list):
        nodes += value
    else:
        nodes.append(value)
