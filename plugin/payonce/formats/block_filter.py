"""Removal of prompt cache hints and encrypted reasoning from a request body."""

from collections.abc import Set
from typing import Any

from payonce.formats.blocks import BLOCK_HINTS, PASSTHROUGH_FIELDS, TOP_LEVEL_HINTS, is_structure
from payonce.formats.values import Json, as_str

# LiteLLM converts this field into `cache_control` on the blocks that it selects.
INJECTED_HINTS = "cache_control_injection_points"
# A pseudo field name that selects the blocks and items that contain only reasoning.
REASONING_BLOCKS = "<reasoning>"
# LiteLLM appends this separator and Gemini's signature to the id of a tool call.
SIGNATURE_SEPARATOR = "__thought__"

_HINTS = TOP_LEVEL_HINTS | BLOCK_HINTS | {INJECTED_HINTS}
_ENCRYPTED_FIELDS = frozenset(
    {
        *("signature", "thoughtSignature", "thought_signature", "thought_signatures"),
        *("thinking_blocks", "reasoning_details", "reasoning_items"),
        *("encrypted_content", "encrypted_index"),
    }
)
# `cache_salt` isolates a caller in a shared prompt cache, so its own provider must receive it.
REMOVABLE_HINTS = _HINTS - {"cache_salt"}
PROVIDER_SPECIFIC_FIELDS = (
    _HINTS | _ENCRYPTED_FIELDS | {REASONING_BLOCKS, SIGNATURE_SEPARATOR, "fallback_credit_token"}
)

_REASONING_TYPES = frozenset({"thinking", "redacted_thinking", "reasoning", "thought"})
# OpenAI rejects such an item if it has an `id` and the preceding reasoning item is missing.
_REASONING_DEPENDENT_TYPES = frozenset({"message", "function_call", "custom_tool_call"})
_ID_FIELDS = frozenset({"id", "tool_call_id", "call_id", "tool_use_id"})


class BlockFilter:
    """Copies a body without `removed_fields`. User data with the same field names is preserved."""

    def __init__(self, block_fields: tuple[str, ...], removed_fields: Set[str]) -> None:
        self._block_fields = block_fields
        self._removed_fields = removed_fields

    def filter_body(self, body: Json) -> Json:
        filtered = {}
        for name, value in body.items():
            if name in self._block_fields:
                filtered[name] = self.filter_node(value)
            elif name in PASSTHROUGH_FIELDS and isinstance(value, dict):
                filtered[name] = self.filter_body(value)
            elif name not in self._removed_fields or name in _ENCRYPTED_FIELDS:
                filtered[name] = value
        return filtered

    def filter_node(self, node: Any) -> Any:
        if isinstance(node, dict):
            return self._filter_block(node)
        if not isinstance(node, list):
            return node
        items = []
        is_reasoning_removed = False
        for item in node:
            if not isinstance(item, dict):
                items.append(item)
            elif self._is_removed(item):
                is_reasoning_removed = is_reasoning_removed or item.get("type") == "reasoning"
            else:
                filtered = self._filter_block(item)
                if is_reasoning_removed and as_str(item.get("type")) in _REASONING_DEPENDENT_TYPES:
                    filtered.pop("id", None)
                if not _is_emptied_message(item, filtered):
                    items.append(filtered)
        return items

    def _filter_block(self, block: Json) -> Json:
        filtered = {}
        for key, value in block.items():
            if key in self._removed_fields:
                continue
            if is_structure(key, value):
                value = self.filter_node(value)
            elif (
                key in _ID_FIELDS and SIGNATURE_SEPARATOR in self._removed_fields and as_str(value)
            ):
                value = value.partition(SIGNATURE_SEPARATOR)[0]
            filtered[key] = value
        return filtered

    def _is_removed(self, block: Json) -> bool:
        if block and self._removed_fields >= block.keys():
            return True
        return REASONING_BLOCKS in self._removed_fields and (
            as_str(block.get("type")) in _REASONING_TYPES
            or "reasoningContent" in block
            or block.get("thought") is True
        )


def _is_emptied_message(original: Json, filtered: Json) -> bool:
    """Whether the message contained only reasoning. Providers reject one without content."""
    return (
        "role" in original
        and not filtered.get("tool_calls")
        and any(original.get(key) and not filtered[key] for key in ("content", "parts"))
    )
