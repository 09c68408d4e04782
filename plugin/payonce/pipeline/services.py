"""Selects the collaborators of each pipeline step from a `Runtime`."""

from msgspec import Struct

from payonce.fallback.conversations import ConversationTracker
from payonce.fallback.hints import BreakpointPlanner
from payonce.pipeline.costing import UsageStats
from payonce.pipeline.lookup import CacheServices
from payonce.pipeline.plan import AttemptServices
from payonce.pipeline.provider_responses import ProviderMetadata
from payonce.pipeline.recording import RequestRecorder
from payonce.pipeline.storing import ResponseModelStats
from payonce.runtime.runtime import Runtime


class PipelineServices(Struct, frozen=True):
    """Valid while `key_version` is the runtime's, that is, until its policy or secret changes."""

    key_version: object
    cache: CacheServices
    attempts: AttemptServices
    recorder: RequestRecorder


def build_services(runtime: Runtime, previous: PipelineServices | None) -> PipelineServices:
    """Build the services for the current policy and secret, with the statistics of `previous`."""
    # Read first, so that a concurrent policy reload leaves the result outdated and not mixed.
    key_version = runtime.key_version
    cache = CacheServices(
        settings=runtime.settings,
        is_observe_mode=runtime.is_observe_mode,
        store=runtime.store.cache,
        entries=runtime.entries,
        single_flight=runtime.single_flight,
        config=runtime.cache_config,
        policy_resolver=runtime.cache_rules,
        key_scope=runtime.key_scope,
        revision=runtime.policy.revisions.cache,
        digests=runtime.digests,
        prices=runtime.prices,
        aliases=runtime.aliases,
        model_stats=previous.cache.model_stats if previous else ResponseModelStats(),
        ledger=runtime.ledger,
        counters=runtime.counters,
        clock=runtime.clock,
        rng=runtime.random,
        executor=runtime.large_body_executor,
    )
    attempts = AttemptServices(
        settings=runtime.settings,
        is_observe_mode=runtime.is_observe_mode,
        policy=runtime.policy,
        prices=runtime.prices,
        aliases=runtime.aliases,
        digests=runtime.digests,
        budgets=runtime.budgets,
        secret=runtime.secret,
        usage_stats=previous.attempts.usage_stats if previous else UsageStats(),
        conversations=previous.attempts.conversations if previous else ConversationTracker(),
        planner=previous.attempts.planner if previous else BreakpointPlanner(),
        metadata=ProviderMetadata(runtime.store.cache, runtime.digests, runtime.counters),
        auth_cache=runtime.caller_auth_cache,
        ledger=runtime.ledger,
        counters=runtime.counters,
        tracing=runtime.tracing,
        clock=runtime.clock,
        rng=runtime.random,
        executor=runtime.large_body_executor,
    )
    recorder = RequestRecorder(
        runtime.ledger,
        runtime.counters,
        runtime.tracing,
        runtime.caller_auth_cache,
        runtime.field_names,
        runtime.clock,
    )
    return PipelineServices(key_version, cache, attempts, recorder)
