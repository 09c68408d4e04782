"""Compares a prompt with the previous one in its conversation, as a provider's cache does."""

from array import array
from collections.abc import Hashable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from payonce.formats.base import ApiFormat
from payonce.formats.blocks import BLOCK_HINTS
from payonce.formats.message_batches import MIN_BATCH_SIZE, LazyList, split_conversation
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json
from payonce.ledger.records import AttemptRecord
from payonce.pricing.price import ModelPrice
from payonce.pricing.rates import UNIT, round_to_nanos
from payonce.utils.lru import ThreadSafeLRUCache
from payonce.utils.money import to_usd

# The lifetimes of providers' cache entries, in seconds.
DEFAULT_TTL = 300
LONG_TTL = 3600

_MAX_BYTES = 16 << 20
_BYTES_PER_TURN = 1024
_BYTES_PER_PART = 8
_TEXT_TYPES = ("text", "input_text", "output_text")
_SYSTEM_ROLES = ("system", "developer")

_pack = msgspec.msgpack.Encoder(enc_hook=str).encode


class PromptOutline(Struct, frozen=True, gc=False):
    """A digest for each tool, system block and message, in the order of the model's context."""

    # Each field's name and part count. The last one is the conversation.
    fields: tuple[tuple[str, int], ...]
    # Python's `hash` of bytes is SipHash with a random key for each process. None is stored.
    digests: Sequence[int]
    # The encoded size of each part, in bytes.
    sizes: Sequence[int]
    # The number of leading parts that are tools or instructions.
    instruction_count: int

    def locate_part(self, position: int) -> tuple[str, int]:
        """Return the field of the part at `position`, and the part's index in that field."""
        for name, count in self.fields[:-1]:
            if position < count:
                return name, position
            position -= count
        return self.fields[-1][0], position


class ConversationTurn(Struct, frozen=True, gc=False):
    """What is kept of a successful attempt. It has no prompt text."""

    attempt_id: str
    time: float
    model: str
    fields: tuple[tuple[str, int], ...]
    digests: Sequence[int]
    instruction_bytes: int


class PrefixChange(NamedTuple):
    # `model`, or a path such as `system[1]`.
    part: str
    # Fractions of the prompt's bytes: those before `part`, and those that the provider could
    # have read from its cache if `part` had not changed.
    unchanged_share: float
    reusable_share: float


def build_outline(api_format: ApiFormat, body: Json) -> PromptOutline:
    body = api_format.remove_nonce(body)
    conversation_field = next(filter(body.get, api_format.prompt_fields), "")
    fields, digests, sizes = [], array("q"), array("q")
    for name in (*api_format.prefix_fields, conversation_field):
        parts, start = list_parts(body[name]) if name in body else [], len(digests)
        results, remainder = [], parts
        if len(parts) >= MIN_BATCH_SIZE or type(parts) is LazyList:
            batches, remainder = split_conversation(parts)
            results = [batch.analyze(_hash_parts) for batch in batches]
        if remainder:
            results.append(_hash_parts(remainder))
        for part_digests, part_sizes in results:
            digests += part_digests
            sizes += part_sizes
        fields.append((name, len(digests) - start))
    instruction_count = start
    for part in parts:
        if type(part) is not dict or part.get("role") not in _SYSTEM_ROLES:
            break
        instruction_count += 1
    return PromptOutline(tuple(fields), digests, sizes, instruction_count)


def _hash_parts(parts: list[Any]) -> "tuple[array[int], array[int]]":
    """Return the digest and the encoded size of each part."""
    encoded = list(map(_encode_part, _normalize_parts(parts)))
    return array("q", map(hash, encoded)), array("q", map(len, encoded))


def _encode_part(part: Any) -> bytes:
    try:
        return _pack(part)
    except OverflowError:
        # MessagePack's integers are limited to 64 bits.
        return msgspec.json.encode(part, enc_hook=str)


def list_parts(value: Any) -> list[Any]:
    """Return the tools, blocks or messages in a request field. A string is one block."""
    if type(value) is dict:
        # Bedrock's `toolConfig` and Gemini's `systemInstruction` wrap their lists.
        value = value.get("tools") or value.get("parts") or value
    if isinstance(value, list):
        return value
    return [value] if value else []


def _normalize_parts(parts: list[Any]) -> list[Any]:
    """Remove hints, and replace a text block, or a `content` of one, with its text."""
    normalized = []
    for part in parts:
        if type(part) is dict and not (len(part) == 2 and type(part.get("content")) is str):
            if not BLOCK_HINTS.isdisjoint(part):
                part = {name: value for name, value in part.items() if name not in BLOCK_HINTS}
                if not part:
                    continue
            if type(part.get("tool_calls")) is list:
                part = {**part, "tool_calls": _normalize_parts(part["tool_calls"])}
            if type(part.get("content")) is list:
                blocks = _normalize_parts(part["content"])
                is_text = len(blocks) == 1 and type(blocks[0]) is str
                part = {**part, "content": blocks[0] if is_text else blocks}
            elif len(part) == 2 and part.get("type") in _TEXT_TYPES:
                part = part.get("text", part)
        normalized.append(part)
    return normalized


def find_prefix_change(
    previous: ConversationTurn, model: str, outline: PromptOutline
) -> PrefixChange | None:
    """Return None if `outline` repeats the prompt of `previous`, extends it or cuts its end."""
    part, position = "model", 0
    if model == previous.model:
        difference = _find_first_difference(previous, outline)
        if difference is None:
            return None
        part, position = difference

    sizes, start, known = outline.sizes, outline.instruction_count, set(previous.digests)
    unchanged = reusable = sum(sizes[:position])
    if part != "model" and position <= start:
        reusable = max(unchanged, min(sum(sizes[:start]), previous.instruction_bytes))
        position = start
    # The same messages for another model are a comparison of models, not a conversation.
    if part != "model" or len(sizes) > len(previous.digests):
        later_parts = zip(outline.digests[position:], sizes[position:], strict=True)
        reusable += sum(size for digest, size in later_parts if digest in known)
    total = sum(sizes) or 1
    return PrefixChange(part, unchanged / total, reusable / total)


def _find_first_difference(
    previous: ConversationTurn, outline: PromptOutline
) -> tuple[str, int] | None:
    """Return the path of the first part that differs, and its position in `outline`."""
    position = 0
    # The fields differ if the conversation has moved to another API format.
    for (name, count), (_, old_count) in zip(outline.fields, previous.fields, strict=False):
        index = min(count, old_count)
        new = outline.digests[position : position + index]
        old = previous.digests[position : position + index]
        if new != old:
            index = next(each for each in range(index) if new[each] != old[each])
        elif count == old_count or name == outline.fields[-1][0]:
            position += count
            continue
        return f"{name}[{index}]", position + index
    return None


def estimate_change_cost(
    change: PrefixChange, usage: TokenUsage, price: ModelPrice, now: float
) -> int | None:
    """Return the nanodollars paid for reusable tokens, beyond the price of reading them."""
    if usage.input_tokens is None or usage.cache_read_tokens is None:
        return None
    if change.reusable_share <= change.unchanged_share:
        return 0
    read, written = usage.cache_read_tokens, usage.cache_write_tokens or 0
    # With no cache activity, the tokens before the change were not lost to the change.
    kept = read if read or written else round(usage.input_tokens * change.unchanged_share)
    lost = max(round(usage.input_tokens * change.reusable_share) - kept, 0)
    rates = price.get_rates(usage.input_tokens, usage.service_tier, now)
    write_rate = rates.write_1h if usage.cache_write_1h_tokens else rates.write
    premium = min(lost, written) * (write_rate - rates.input)
    amount = max(lost * (rates.input - rates.read) + premium, 0)
    return round_to_nanos(amount * price.markup.factor // UNIT)


class PendingTurn(Struct, gc=False):
    """An attempt whose prompt has been compared, and which awaits its response."""

    turns: ThreadSafeLRUCache[ConversationTurn]
    key: Hashable
    turn: ConversationTurn
    change: PrefixChange | None = None
    seconds_since_previous: float = 0

    def record_response(
        self, record: AttemptRecord, usage: TokenUsage | None, price: ModelPrice | None, ttl: float
    ) -> None:
        """Call for a 2xx response. `ttl` is the lifetime of the provider's cache entries."""
        turn = self.turn
        self.turns.put(self.key, turn, _BYTES_PER_TURN + _BYTES_PER_PART * len(turn.digests))
        if not (self.change and usage and price):
            return
        # An expired entry would not have been read even without the change.
        has_expired = self.seconds_since_previous > (
            LONG_TTL if usage.cache_write_1h_tokens else ttl
        )
        cost = 0 if has_expired else estimate_change_cost(self.change, usage, price, turn.time)
        record.prefix_change_usd = None if cost is None else to_usd(cost)


class ConversationTracker:
    """The latest turn of each conversation in this worker. Every key includes the tenant."""

    def __init__(self) -> None:
        self._turns: ThreadSafeLRUCache[ConversationTurn] = ThreadSafeLRUCache(_MAX_BYTES)

    def compare_prefix(
        self, record: AttemptRecord, outline: PromptOutline, agent_id: str | None, now: float
    ) -> PendingTurn:
        """Set `previous_attempt_id` and `prefix_change` in `record`."""
        tenant, model = record.tenant, record.model_id or ""
        digests, start = outline.digests, outline.instruction_count
        key: Hashable
        if record.session:
            # A digest bounds the size of `agent_id`, which the client chooses.
            key = (tenant, record.session, hash(agent_id))
            previous = self._turns.get(key)
        else:
            # The key is the last two messages. 0 precedes the first, so that a turn of one message
            # matches only the start of a conversation.
            latest_first = [*reversed(digests[start:]), 0]
            key = (tenant, *latest_first[:2])
            previous = self._turns.get_first(zip(repeat(tenant), latest_first, latest_first[1:]))
        instruction_bytes = sum(outline.sizes[:start])
        turn = ConversationTurn(
            record.attempt_id, now, model, outline.fields, digests, instruction_bytes
        )
        if previous is None:
            return PendingTurn(self._turns, key, turn)
        change = find_prefix_change(previous, model, outline)
        record.previous_attempt_id = previous.attempt_id
        record.prefix_change = change.part if change else None
        return PendingTurn(self._turns, key, turn, change, now - previous.time)
