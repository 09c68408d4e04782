"""The scripted behaviours of the mock provider."""

from dataclasses import dataclass
from typing import Literal, get_args

from .calls import Json

MockFinishReason = Literal["stop", "length", "refusal", "tool_call"]


@dataclass(frozen=True, slots=True, kw_only=True)
class MockBehaviour:
    """The keyword arguments of `Provider.script`.

    The `*_after` values count all stream events, not only text deltas. A non-streaming response is
    cut or stalled halfway through its body, and `error_after` makes it an error with status 200.
    `input_tokens` includes cache reads and writes, and `output_tokens` includes reasoning.
    """

    status: int = 200
    delay: float = 0
    hang: bool = False
    cut_after: int | None = None
    hang_after: int | None = None
    error_after: int | None = None
    finish: MockFinishReason = "stop"
    text: str | None = None
    reasoning: str | None = None
    events: int | None = None
    input_tokens: int | None = None
    output_tokens: int = 5
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    usage: bool = True
    raw_usage: Json | None = None
    gzip: bool = False
    reject_hints: bool = False
    prompt_cache: int | None = None
    error: Json | None = None
    answers_as: str | None = None
    extra: Json | None = None
    headers: dict[str, str] | None = None
    reject_fields: tuple[str, ...] = ()
    polls: int = 0

    def __post_init__(self) -> None:
        if self.finish not in get_args(MockFinishReason):
            raise ValueError(
                f"finish must be one of {get_args(MockFinishReason)}, not {self.finish!r}"
            )
        if self.events is not None and self.events < 1:
            raise ValueError("events must be at least 1")


_DEFAULT = MockBehaviour()


@dataclass(slots=True)
class BehaviourScript:
    model: str | None
    remaining_calls: int | None
    behaviour: MockBehaviour


def consume_script(scripts: list[BehaviourScript], model: str | None) -> MockBehaviour:
    """Use one call of the first matching script that has calls remaining."""
    for script in scripts:
        if script.model in (None, model) and script.remaining_calls != 0:
            if script.remaining_calls is not None:
                script.remaining_calls -= 1
            return script.behaviour
    return _DEFAULT
