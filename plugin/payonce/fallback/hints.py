"""Chooses the prompt cache hints of an `explicit` policy, and adds them to a request.

A write costs more than plain input, so it pays only if a later request reads it. A prefix that
has been sent before always gets a breakpoint. A new one gets it unless recent new ones were not
sent again.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

from msgspec import Struct

from payonce.config.policy import PromptCachePolicy
from payonce.fallback.conversations import LONG_TTL, PromptOutline, list_parts
from payonce.formats.base import ApiFormat
from payonce.formats.models import is_claude
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_dict
from payonce.utils.lru import ThreadSafeLRUCache

_MAX_PREFIXES = 65_536
_MAX_SCOPES = 8192
# Hints stop after this many consecutive unread writes, and are retried in each `_RETRY_INTERVAL`.
_MAX_UNREAD_WRITES = 2
_MAX_FAILED_READS = 3
_RETRY_INTERVAL = 100
# No provider writes a prompt below 512 tokens, so a smaller one is not counted as a write.
_MIN_WRITE_BYTES = 1500
_MIN_BYTES_PER_TOKEN = 3
_RECORDED_PART_COUNT = 8
# How many parts a breakpoint may move back from a part that cannot have one.
_MAX_BACKTRACK = 3


class _SentPrefix(Struct, gc=False):
    time: float = 0
    send_count: int = 0
    # Set while a request that ended with this prefix has not been extended. It is `first` unless
    # that request extended another.
    turn: Literal["first", "later"] | None = None
    # When the provider last reported a read or a write for a breakpoint here.
    cached_at: float = float("-inf")


class _WriteHistory(Struct, gc=False):
    """Counts of consecutive calls, for one tenant and model."""

    new_instructions: int = 0
    new_conversations: int = 0
    # Calls that read nothing although the provider had cached their prefix.
    failed_reads: int = 0


class BreakpointPlan(NamedTuple):
    # Positions of parts, in ascending order. At most three, and providers accept four.
    positions: list[int]
    history: _WriteHistory
    prefixes: list[_SentPrefix]
    expects_read: bool = False
    # Reading more than this fraction of the prompt shows that new instructions were cached already.
    shared_read_share: float = 1

    def record_usage(self, usage: TokenUsage, now: float) -> None:
        read, history = usage.cache_read_tokens or 0, self.history
        if not (read or usage.cache_write_tokens):
            return
        for prefix in self.prefixes:
            prefix.cached_at = now
        if read:
            history.failed_reads = 0
        elif self.expects_read:
            history.failed_reads += 1
        # Another tenant or worker has written the same instructions.
        if read > (usage.input_tokens or read) * self.shared_read_share:
            history.new_instructions = 0


class BreakpointPlanner:
    """Remembers the prefixes that this worker has sent. `payonce advise` replays it too."""

    def __init__(self) -> None:
        self._prefixes: ThreadSafeLRUCache[_SentPrefix] = ThreadSafeLRUCache(_MAX_PREFIXES)
        self._histories: ThreadSafeLRUCache[_WriteHistory] = ThreadSafeLRUCache(_MAX_SCOPES)

    def plan_breakpoints(
        self,
        scope: Hashable,
        digests: Sequence[int],
        sizes: Sequence[int],
        instruction_count: int,
        now: float,
        ttl: float,
    ) -> BreakpointPlan:
        """`scope` identifies the tenant and the model. `sizes` are the parts' sizes in bytes."""
        ends = list(accumulate(sizes))
        last, last_instruction = len(ends) - 1, instruction_count - 1
        if not ends or ends[last] < _MIN_WRITE_BYTES:
            return BreakpointPlan(sorted({last_instruction, last} - {-1}), _WriteHistory(), [])
        history = self._histories.get(scope) or _WriteHistory()
        self._histories.put(scope, history)
        keys = list(accumulate(digests, _chain_digest, initial=hash(scope)))[1:]
        repeated, repeated_prefix = self._find_longest_prefix(keys, now - ttl)
        previous_turn, repeated_prefix.turn = repeated_prefix.turn, None

        # A breakpoint at the previous request's end is read even after more than 20 new blocks,
        # which is as far as a provider looks back from the last one.
        positions = {repeated}
        shared_read_share = 1.0
        if repeated >= last_instruction:
            positions.add(last_instruction)
        else:
            if history.new_instructions % _RETRY_INTERVAL < _MAX_UNREAD_WRITES:
                positions.add(last_instruction)
                repeated_size = ends[repeated] if repeated >= 0 else 0
                shared_read_share = (repeated_size + ends[last_instruction]) / 2 / ends[last]
            history.new_instructions += 1

        if previous_turn == "first":
            history.new_conversations = 0
        if previous_turn:
            positions.add(last)
        elif last_instruction in positions:
            if history.new_conversations % _RETRY_INTERVAL < _MAX_UNREAD_WRITES:
                positions.add(last)
            history.new_conversations += 1

        if history.failed_reads % _RETRY_INTERVAL >= _MAX_FAILED_READS:
            history.failed_reads += 1
            positions.clear()
        positions.discard(-1)

        # To bound the work, only the prefixes at which a later request is likely to diverge.
        recorded = {
            *range(repeated, min(repeated + _RECORDED_PART_COUNT, last)),
            *range(max(instruction_count - _RECORDED_PART_COUNT, 0), instruction_count),
            *(last - 1, last),
        }
        sent = {each: self._mark_sent(keys[each], now, ttl) for each in recorded - {-1}}
        sent[last].turn = "later" if previous_turn else "first"
        if instruction_count and sent[last_instruction].send_count == 2:
            history.new_instructions = 0
        prefixes = [sent[position] for position in positions]
        expects_read = bool(positions) and repeated_prefix.cached_at > now - ttl
        return BreakpointPlan(sorted(positions), history, prefixes, expects_read, shared_read_share)

    def _find_longest_prefix(self, keys: list[int], since: float) -> tuple[int, _SentPrefix]:
        """Return the end position of the longest prefix that was sent after `since`, or -1."""
        for position in reversed(range(len(keys))):
            prefix = self._prefixes.get(keys[position])
            if prefix is not None and prefix.time > since:
                return position, prefix
        return -1, _SentPrefix()

    def _mark_sent(self, key: int, now: float, ttl: float) -> _SentPrefix:
        prefix = self._prefixes.get(key)
        if prefix is None or prefix.time <= now - ttl:
            prefix = _SentPrefix()
        prefix.time = now
        prefix.send_count += 1
        self._prefixes.put(key, prefix)
        return prefix


def _chain_digest(prefix_digest: int, part_digest: int) -> int:
    return hash((prefix_digest, part_digest))


def select_hint(api_format: ApiFormat, policy: PromptCachePolicy, model: str) -> str | None:
    """Return `prompt_cache_key`, the name of a block-level hint, or None if there is no hint."""
    if api_format.default_hint is None:
        return None
    return policy.hint or ("cache_control" if is_claude(model) else api_format.default_hint)


def add_breakpoints(
    api_format: ApiFormat,
    body: Json,
    outline: PromptOutline,
    positions: Iterable[int],
    policy: PromptCachePolicy,
    model: str,
) -> Json:
    """Return `body` with a breakpoint at each of `positions`, or shortly before it.

    `body` has no hints and is not modified.
    """
    marker = {"type": "ephemeral", "ttl": "1h"} if policy.ttl == LONG_TTL else {"type": "ephemeral"}
    limit = len(outline.sizes)
    # Descending, because a breakpoint that is a part of its own shifts the later indexes.
    for position in sorted(positions, reverse=True):
        for candidate in range(min(position, limit - 1), max(position - _MAX_BACKTRACK, -1), -1):
            size = sum(outline.sizes[: candidate + 1])
            if size < policy.min_prefix_tokens * _MIN_BYTES_PER_TOKEN:
                return body
            name, index = outline.locate_part(candidate)
            parts = list_parts(body[name])
            part = parts[index]
            block = {"type": "text", "text": part} if isinstance(part, str) else as_dict(part)
            if block and (marked := api_format.add_cache_breakpoint(name, block, marker, model)):
                body = {**body, name: [*parts[:index], *marked, *parts[index + 1 :]]}
                limit = candidate
                break
    return body
