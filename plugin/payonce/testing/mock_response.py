"""The format-independent content of a mock response."""

import base64
from dataclasses import dataclass

from .calls import Call, Json
from .prompt_cache import MockPromptCache
from .scripts import MockBehaviour, MockFinishReason

TOOL_NAME = "lookup"


@dataclass(frozen=True, slots=True)
class MockResponse:
    """The format-independent content of a response. A cache counter that is None is omitted."""

    call: Call
    behaviour: MockBehaviour
    serial: int
    deltas: list[str]
    input_tokens: int
    cache_read_tokens: int | None
    cache_write_tokens: int | None

    @property
    def request(self) -> Json:
        return self.call.body or {}

    @property
    def model(self) -> str:
        return self.behaviour.answers_as or self.call.model or "stand-in"

    @property
    def choice_count(self) -> int:
        n = self.request.get("n")
        return n if isinstance(n, int) and 1 <= n <= 128 else 1

    @property
    def finish(self) -> MockFinishReason:
        return self.behaviour.finish

    @property
    def text(self) -> str:
        return "".join(self.deltas)

    @property
    def reasoning(self) -> str | None:
        return self.behaviour.reasoning

    @property
    def signature(self) -> str:
        return base64.b64encode(f"sealed-{self.serial}".encode()).decode()

    @property
    def arguments(self) -> Json:
        return {"serial": self.serial}

    @property
    def uncached_tokens(self) -> int:
        return max(
            0, self.input_tokens - (self.cache_read_tokens or 0) - (self.cache_write_tokens or 0)
        )

    @property
    def output_tokens(self) -> int:
        return self.behaviour.output_tokens

    @property
    def reasoning_tokens(self) -> int:
        return self.output_tokens // 2 if self.reasoning else 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def build_usage(self, counters: Json, field: str = "usage") -> Json:
        """Return the usage field and the extra fields, as `behaviour` specifies them."""
        extra = self.behaviour.extra or {}
        if not self.behaviour.usage:
            return dict(extra)
        raw = self.behaviour.raw_usage
        return {field: remove_none_values(counters) if raw is None else raw, **extra}


def remove_none_values(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def build_response(
    call: Call, behaviour: MockBehaviour, serial: int, cache: MockPromptCache
) -> MockResponse:
    read, write = behaviour.cache_read_tokens, behaviour.cache_write_tokens
    total = 10 + (read or 0) + (write or 0)
    if behaviour.prompt_cache is not None:
        total, read, write = cache.count_tokens(call, behaviour.prompt_cache)
    if behaviour.input_tokens is not None:
        total = behaviour.input_tokens
    return MockResponse(
        call, behaviour, serial, _build_deltas(behaviour, serial), total, read, write
    )


def _build_deltas(behaviour: MockBehaviour, serial: int) -> list[str]:
    text, count = behaviour.text, behaviour.events
    if text is None:
        if count is None:
            return ["Answer", f" {serial}", "."]
        # The deltas are numbered because LiteLLM aborts a stream that repeats one chunk.
        return [f"Answer {serial}.", *(f" Part {part}." for part in range(2, count + 1))]
    count = count or max(1, min(3, len(text)))
    return [text[len(text) * i // count : len(text) * (i + 1) // count] for i in range(count)]
