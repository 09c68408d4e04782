"""The inputs of one attempt, which the reserve and settle steps share."""

from collections.abc import Callable
from concurrent.futures import Executor
from random import Random
from typing import NamedTuple

from msgspec import Struct

from payonce.budget.refusal import Refused
from payonce.budget.service import BudgetService
from payonce.config.policy import Policy, PromptCachePolicy
from payonce.config.settings import Settings
from payonce.fallback.conversations import (
    ConversationTracker,
    PendingTurn,
    PromptOutline,
)
from payonce.fallback.hints import BreakpointPlan, BreakpointPlanner
from payonce.fallback.target import (
    Transcript,
    UpstreamTarget,
)
from payonce.formats.base import ApiFormat
from payonce.formats.values import Json
from payonce.ledger.digests import KeyedDigests
from payonce.ledger.records import AttemptRecord
from payonce.ledger.writer import FileLedger
from payonce.pipeline.costing import CostCalculator, CostEstimate, UsageStats
from payonce.pipeline.provider_responses import ProviderMetadata
from payonce.pipeline.request_info import RequestInfo
from payonce.pricing.prices import PriceResolver
from payonce.runtime.secret import SecretManager
from payonce.telemetry.counters import MetricCounters
from payonce.telemetry.tracing import SpanRecorder
from payonce.tenants.auth_cache import CallerAuthCache


class AttemptServices(Struct, frozen=True, kw_only=True):
    """The collaborators of the reserve and settle steps."""

    settings: Settings
    is_observe_mode: bool
    policy: Policy
    prices: PriceResolver
    aliases: dict[str, str]
    digests: KeyedDigests
    budgets: BudgetService
    secret: SecretManager
    usage_stats: UsageStats
    conversations: ConversationTracker
    planner: BreakpointPlanner
    metadata: ProviderMetadata
    auth_cache: CallerAuthCache
    ledger: FileLedger
    counters: MetricCounters
    tracing: SpanRecorder
    clock: Callable[[], float]
    rng: Random
    executor: Executor


class AdmissionOptions(NamedTuple):
    # False charges the call without checking a budget, as for a call that was already made.
    enforce: bool = True
    # False on routes where a missing price is no reason to refuse.
    needs_price: bool = True
    # The host always finishes the attempt, so it may outlive its request.
    ends_itself: bool = False
    # US dollars to reserve for a batch. Overrides the `X-PayOnce-Max-Cost` header.
    max_cost: str = ""
    # The host sends the attempt's body, so `on_limit: clamp` can lower its output limit.
    may_clamp: bool = False
    # The lowered output limit of an earlier attempt, whose request the host sends again.
    output_limit: int | None = None


class AttemptRoute(Struct):
    """The destination of an attempt. The defaults describe a request's first attempt."""

    target: UpstreamTarget
    # The target that stores the request's provider-side state.
    primary_target: UpstreamTarget
    api_format: ApiFormat
    transcript: Transcript | None
    # The attempt covers the entire app call.
    is_host_call: bool
    # It uses another service than its request, such as an embedding for a chat request.
    is_auxiliary_call: bool
    may_add_stream_usage: bool = True
    number: int = 1
    previous_error: str | None = None
    # `target` has another provider or account than `primary_target`.
    crosses_accounts: bool = False
    # The host stated whether this is a fallback.
    is_fallback_declared: bool = False


class AttemptPlan(Struct):
    """What is known about an attempt before its call. `prepare_plan` sets the optional fields."""

    services: AttemptServices
    info: RequestInfo
    route: AttemptRoute
    options: AdmissionOptions
    prompt_cache_policy: PromptCachePolicy | None
    calculator: CostCalculator
    record: AttemptRecord
    body: Json = {}
    estimate: CostEstimate = CostEstimate()
    # The tokens of the stored response that `body` continues.
    history_tokens: int | None = None
    # `body` requests a usage chunk that the client did not request and must not receive.
    hides_usage: bool = False
    # A refusal that applies whatever budget remains.
    refusal: Refused | None = None
    # Set if the policy has chosen prompt cache breakpoints.
    outline: PromptOutline | None = None
    breakpoints: BreakpointPlan | None = None
    # Set if the prompt is long enough for a provider to cache.
    turn: PendingTurn | None = None
