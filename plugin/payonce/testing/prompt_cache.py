"""The mock provider's prompt cache."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.json import encode

from .calls import Call, Json

_HINTS = {
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "prompt_cache_breakpoint",
    "cache_control",
    "cacheControl",
    "cachePoint",
}
_USER_DATA = {"properties", "metadata", "args", "arguments"}
_PROMPT_FIELDS = (
    *("tools", "toolConfig", "system", "instructions", "systemInstruction", "system_instruction"),
    *("messages", "input", "contents"),
)
_BREAKPOINTS = {"cache_control", "cachePoint"}
_NEEDS_HINT = ("anthropic_messages", "bedrock_converse")
_BYTES_PER_TOKEN = 4
_MAX_BREAKPOINTS = 4
_LOOKBACK_BLOCKS = 20
_DEFAULT_TTL = 300
_LONG_TTL = 3600
_MAX_ENTRIES = 1_000_000


def find_hint_names(value: Any) -> Iterator[str]:
    """Yield the names of the prompt-cache hints in a request body."""
    if isinstance(value, list):
        for item in value:
            yield from find_hint_names(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name in _HINTS:
                yield name
            elif name not in _USER_DATA and not (name == "input" and isinstance(item, dict)):
                yield from find_hint_names(item)


class MockPromptCache:
    """Simulates a provider's prefix cache over tools, system blocks and message blocks.

    A request with breakpoints writes the prefix that ends at each, and reads the longest prefix
    that ends at most `_LOOKBACK_BLOCKS` before one. Without any, only formats that cache implicitly
    use the cache, at every block.
    """

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._expiry_times: dict[int, float] = {}

    def count_tokens(self, call: Call, min_tokens: int) -> tuple[int, int, int]:
        """Return the input, cache-read and cache-write token counts of `call`."""
        total = len(call.raw) // _BYTES_PER_TOKEN
        keys, token_counts, ttls = [], [], {}
        key, size = hash((call.family, call.model)), 0
        for role, block in _iter_blocks(call.body or {}):
            if "cachePoint" not in block:
                data = _encode_block(block)
                key, size = hash((key, role, data)), size + len(data)
                keys.append(key)
                token_counts.append(min(size // _BYTES_PER_TOKEN, total))
            if keys and (marker := block.get("cache_control") or block.get("cachePoint")):
                is_long = isinstance(marker, dict) and marker.get("ttl") == "1h"
                ttls[len(keys) - 1] = _LONG_TTL if is_long else _DEFAULT_TTL
        if keys and "cache_control" in (call.body or {}):
            ttls.setdefault(len(keys) - 1, _DEFAULT_TTL)
        if not ttls and call.family not in _NEEDS_HINT and "claude" not in (call.model or ""):
            ttls = dict.fromkeys(range(len(keys)), _DEFAULT_TTL)

        now, read, end = self._clock(), 0, 0
        cached = {index for index, key in enumerate(keys) if self._expiry_times.get(key, 0) > now}
        if len(self._expiry_times) > _MAX_ENTRIES:
            self._expiry_times.clear()
        for index, ttl in ttls.items():
            if token_counts[index] < min_tokens:
                continue
            for found in cached.intersection(range(index - _LOOKBACK_BLOCKS + 1, index + 1)):
                read = max(read, token_counts[found])
                self._expiry_times[keys[found]] = now + ttl
            self._expiry_times[keys[index]] = now + ttl
            end = token_counts[index]
        return total, read, end - read


def find_breakpoint_error(body: Json) -> str | None:
    """Return the error that Anthropic gives for the `cache_control` markers in `body`, if any."""
    marked = [block for _, block in _iter_blocks(body) if not _BREAKPOINTS.isdisjoint(block)]
    if len(marked) + ("cache_control" in body) > _MAX_BREAKPOINTS:
        return f"A maximum of {_MAX_BREAKPOINTS} blocks with cache_control may be provided."
    for block in marked:
        if block.get("type") in ("thinking", "redacted_thinking") or block.get("text") == "":
            return "cache_control cannot be set for thinking blocks or empty text blocks."
    return None


def _iter_blocks(body: Json) -> Iterator[tuple[str, Json]]:
    """Yield each block of the prompt with its role or field, in the order of the context."""
    for name in _PROMPT_FIELDS:
        for item in _list_items(body.get(name)):
            content = item.get("content") or item.get("parts") or item.get("tools")
            if content and "type" not in item and not {"tool_calls", "cache_control"} & item.keys():
                yield from ((str(item.get("role")), block) for block in _list_items(content))
            else:
                yield name, item


def _list_items(value: Any) -> list[Json]:
    items = value if isinstance(value, list) else [value] if value else []
    return [item if isinstance(item, dict) else {"text": item} for item in items]


def _encode_block(block: Json) -> bytes:
    text = block.get("text", block.get("content"))
    if isinstance(text, str) and "tool_calls" not in block:
        return text.encode()
    return encode({name: value for name, value in block.items() if name not in _HINTS})
