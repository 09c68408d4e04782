"""Estimates the saving from prompt-cache hints, for models that require explicit ones."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from payonce.config.policy import Policy
from payonce.fallback.conversations import DEFAULT_TTL, LONG_TTL
from payonce.fallback.hints import BreakpointPlanner
from payonce.formats.usage import TokenUsage
from payonce.pricing.prices import PriceResolver
from payonce.pricing.rates import round_to_nanos
from payonce.reports.advice.traffic import ReplayRequest, UnhintedCall

# The minimum cacheable prefix. It differs by model version, and these are the highest values.
_MIN_TOKENS = 4096
_MIN_SONNET_TOKENS = 1024
_BYTES_PER_TOKEN = 4


class PromptCacheFinding(NamedTuple):
    # Nanodollars, net of the cost of cache writes.
    saved: int
    model: str
    ttl: int
    reads: int


class _ReplayedPrompt(NamedTuple):
    """A prompt rebuilt from the ledger: its instructions, then one part for each turn."""

    time: float
    tenant: str
    call: UnhintedCall
    # The previous turn, if this prompt extends it.
    previous: "_ReplayedPrompt | None"
    instruction_tokens: int

    def list_prefixes(self) -> list[tuple[str, int]]:
        """Return the id and the token count of each prefix, from the shortest."""
        prefixes = [(self.call.attempt_id, self.call.input_tokens)]
        turn = self.previous
        while turn is not None:
            prefixes.append((turn.call.attempt_id, turn.call.input_tokens))
            turn = turn.previous
        return [(self.call.prefix, self.instruction_tokens), *reversed(prefixes)]


def find_prompt_cache_savings(
    requests: Sequence[ReplayRequest], policy: Policy, prices: PriceResolver
) -> list[PromptCacheFinding]:
    findings = []
    for model, prompts in _rebuild_prompts(requests).items():
        if _has_policy(policy, model):
            continue
        best = max(_replay_prompts(prompts, ttl, prices) for ttl in (DEFAULT_TTL, LONG_TTL))
        if best.saved > 0:
            findings.append(best)
    return findings


def _rebuild_prompts(requests: Sequence[ReplayRequest]) -> dict[str, list[_ReplayedPrompt]]:
    """Return the prompts of the calls that had no hint, by model."""
    calls = [(request, request.call) for request in requests if request.call]
    tokens: dict[str, int] = {}
    for request, call in calls:
        estimate = int(call.input_tokens * request.prefix_share)
        tokens[call.prefix] = min(estimate, tokens.get(call.prefix, estimate))

    by_model: defaultdict[str, list[_ReplayedPrompt]] = defaultdict(list)
    by_attempt: dict[str | None, _ReplayedPrompt] = {}
    for request, call in calls:
        previous = by_attempt.get(call.extended_attempt_id)
        if previous and previous.call.input_tokens > call.input_tokens:
            previous = None
        tenant = request.profile.source.tenant
        prompt = _ReplayedPrompt(request.time, tenant, call, previous, tokens[call.prefix])
        by_attempt[call.attempt_id] = prompt
        by_model[call.model].append(prompt)
    return by_model


def _has_policy(policy: Policy, model: str) -> bool:
    """Return whether the policy already enables or disables hints for `model`."""
    endpoint_families = {item.endpoint_family or "" for item in policy.prompt_cache}
    found = (policy.find_prompt_cache_policy(family, model) for family in endpoint_families)
    return any(item is not None and item.mode != "implicit" for item in found)


def _replay_prompts(
    prompts: Sequence[_ReplayedPrompt], ttl: int, prices: PriceResolver
) -> PromptCacheFinding:
    """Run the policy's own planner against a model of the provider's cache."""
    model = prompts[0].call.model
    min_tokens = _MIN_SONNET_TOKENS if "sonnet" in model.lower() else _MIN_TOKENS
    providers = {prompt.call.provider for prompt in prompts}
    by_provider = {name: prices.find_price(model, name) for name in providers}
    planner = BreakpointPlanner()
    expiry_times: dict[tuple[str | None, str], float] = {}
    saved = read_count = 0
    for prompt in prompts:
        time, provider, input_tokens = prompt.time, prompt.call.provider, prompt.call.input_tokens
        if (price := by_provider[provider]) is None:
            continue
        ids, ends = zip(*prompt.list_prefixes(), strict=True)
        sizes = [(end - start) * _BYTES_PER_TOKEN for start, end in pairwise((0, *ends))]
        scope = (prompt.tenant, provider)
        plan = planner.plan_breakpoints(scope, list(map(hash, ids)), sizes, 1, time, ttl)
        read = written = 0
        for position in plan.positions:
            if ends[position] < min_tokens:
                continue
            if expiry_times.get((provider, ids[position]), time) > time:
                read = ends[position]
            written = ends[position] - read
            # A read resets the entry's TTL too.
            expiry_times[provider, ids[position]] = time + ttl
        plan.record_usage(
            TokenUsage(
                input_tokens=input_tokens, cache_read_tokens=read, cache_write_tokens=written
            ),
            time,
        )
        rates = price.get_rates(input_tokens, at=time)
        write_rate = rates.write_1h if ttl == LONG_TTL else rates.write
        saved += read * (rates.input - rates.explicit_read) - written * (write_rate - rates.input)
        read_count += read > 0
    return PromptCacheFinding(round_to_nanos(saved), model, ttl, read_count)
