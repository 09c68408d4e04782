"""Derives the probe's outcome from the usage counters of its requests."""

from typing import Literal, NamedTuple

import msgspec

ProbeOutcome = Literal["confirmed", "unsupported", "below_threshold", "unknown", "could_not_probe"]

_QUESTION_TOKENS = 40
_MIN_TOKENS_RANGE = (1024, 4096)


class ProbeStep(msgspec.Struct, frozen=True, kw_only=True):
    """One request and its response. A counter that was not reported is None."""

    name: str
    hint_sent: bool
    status: int
    latency_ms: int
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    replayed: bool = False
    uncacheable_reason: str | None = msgspec.field(default=None, name="flaw")
    error: str | None = None


class ProbeResult(NamedTuple):
    outcome: ProbeOutcome
    reason: str


def evaluate_steps(
    baseline: ProbeStep, write: ProbeStep, read: ProbeStep, min_tokens: int | None
) -> ProbeResult:
    """Evaluate three successful requests by their token counts. Latency is ignored."""
    for step in (baseline, write, read):
        if step.replayed:
            return ProbeResult(
                "unknown",
                f"A response cache replayed the {step.name} response, so its usage is not valid. "
                "Turn that cache off for this key, or probe the provider behind it.",
            )
        if step.uncacheable_reason in ("refused", "incomplete"):
            return ProbeResult(
                "unknown", f"The {step.name} response was {step.uncacheable_reason}."
            )
    if not read.input_tokens:
        return ProbeResult("unknown", "The endpoint reported no input tokens.")

    # Some providers prepend a hidden prompt and report cache reads for it.
    cold_read_tokens = max(baseline.cache_read_tokens or 0, write.cache_read_tokens or 0)
    gain = (read.cache_read_tokens or 0) - cold_read_tokens
    prefix_tokens = max(read.input_tokens - _QUESTION_TOKENS, 0)
    if gain > 0 and gain >= prefix_tokens / 4:
        return ProbeResult(
            "confirmed",
            f"{read.cache_read_tokens} of {read.input_tokens} input tokens came from the prompt "
            "cache when the prefix was repeated.",
        )
    if write.cache_write_tokens or read.cache_write_tokens:
        return ProbeResult(
            "unknown",
            "The prefix was written to the cache but not read back. The requests may have reached "
            "different deployments, or the cache needs a longer --wait.",
        )

    lowest, highest = _MIN_TOKENS_RANGE if min_tokens is None else (min_tokens, min_tokens)
    if prefix_tokens < lowest:
        return ProbeResult(
            "below_threshold",
            f"The prefix has about {prefix_tokens} tokens, and caching starts at {lowest}.",
        )
    if read.cache_read_tokens is None:
        return ProbeResult("unknown", "The endpoint reported no cache-read counter.")
    if read.cache_read_tokens:
        return ProbeResult(
            "unknown",
            f"{read.cache_read_tokens} tokens were read from the cache, against "
            f"{cold_read_tokens} for a new prefix: too small a gain to be the repeated prefix.",
        )
    if prefix_tokens < highest:
        return ProbeResult(
            "unknown",
            f"Nothing was read, but the prefix has about {prefix_tokens} tokens and some "
            f"models need {highest}. Give this model's --min-tokens, or a longer prefix.",
        )
    return ProbeResult(
        "unsupported",
        f"The endpoint read nothing of a repeated prefix of about {prefix_tokens} tokens.",
    )
