"""The state of one client request, with one method for each step of the pipeline.

An adapter parses the body and constructs a `RequestContext`. It then calls `look_up`, `admit` and
`Attempt.finish` for each upstream call, `store` and `close`. It assigns to no attribute.

An attempt is one upstream call with its budget reservation. The host is the application that
payonce runs in. A host call is an attempt that covers the host's entire handling of the request.
It is withdrawn if an inner adapter, such as the LiteLLM callback, reports each upstream call.
"""

import sys
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter

from msgspec.structs import replace

from payonce.budget.refusal import NOT_CACHED, Refused
from payonce.cache.entry import CacheEntry, Headers
from payonce.cache.key import NO_KEY, CacheKey
from payonce.fallback.target import Transcript, UpstreamTarget
from payonce.formats.base import ApiFormat
from payonce.formats.values import Json
from payonce.pipeline import retries
from payonce.pipeline.admission import create_plan, generate_id
from payonce.pipeline.attempt import Attempt, AttemptState
from payonce.pipeline.embeddings import EmbeddingsLookup, MergeResult
from payonce.pipeline.lookup import CacheLookup
from payonce.pipeline.plan import AdmissionOptions, AttemptRoute
from payonce.pipeline.request_info import RequestInfo
from payonce.pipeline.services import PipelineServices, build_services
from payonce.pipeline.storing import UpstreamResponse
from payonce.runtime.detached_calls import DetachedCall
from payonce.runtime.runtime import Runtime
from payonce.telemetry.tracing import TRACE_MODULE
from payonce.tenants.callers import Identity, ResolvedCaller
from payonce.utils.errors import StoreError
from payonce.utils.identifiers import LEVELS
from payonce.utils.money import to_usd

# Returns whether the caller may receive a cached response.
HitAuthorizer = Callable[[], Awaitable[bool]]

_DEFAULT_OPTIONS = AdmissionOptions()
_services_by_runtime: dict[Runtime, PipelineServices] = {}


def get_services(runtime: Runtime) -> PipelineServices:
    """Return the pipeline's collaborators, which are built once for each policy and secret."""
    services = _services_by_runtime.get(runtime)
    if services is None or services.key_version is not runtime.key_version:
        for other in list(_services_by_runtime):
            if other.closed:
                _services_by_runtime.pop(other, None)
        services = _services_by_runtime[runtime] = build_services(runtime, services)
    return services


class RequestContext:
    # These defaults are class attributes, so that a cache hit does not initialize them.
    is_open = True
    is_disconnected = False
    # An inner adapter reports this request's upstream calls, so no attempt means no call.
    are_attempts_reported = False
    attempts: tuple[Attempt, ...] = ()
    # The latest attempt that covers the entire app call, even if it was withdrawn.
    host_call: Attempt | None = None
    # The reason why the request or its latest attempt was refused.
    refusal: Refused | None = None
    # The target that stores the request's provider-side state.
    _primary_target: UpstreamTarget | None = None
    _may_add_stream_usage = True
    _detached_call: DetachedCall | None = None
    _wait_seconds = 0.0

    def __init__(
        self,
        runtime: Runtime,
        info: RequestInfo,
        started: float,
        reason: str | None = None,
        key: CacheKey = NO_KEY,
    ) -> None:
        """`started` is a `perf_counter` value, and `reason` a reason to bypass the cache.

        `key` is the cache key, if the adapter has kept it from an identical request.
        """
        self.runtime = runtime
        self.info = info
        self.started = started
        self._services = services = get_services(runtime)
        self.key_version = services.key_version
        self.id = generate_id(services.cache.rng)
        lookup_class = CacheLookup if info.parsed_body.batch is None else EmbeddingsLookup
        self.cache = lookup_class(services.cache, info, reason, key)
        self._span = (
            services.attempts.tracing.get_current_span() if TRACE_MODULE in sys.modules else None
        )
        # Never held across an await. Reentrant, because a finalizer can run at any point.
        self._lock = threading.RLock()

    def set_info(self, info: RequestInfo) -> None:
        """Replace `info`. After a lookup, this does not change the cache key."""
        self.info = info
        if self.cache.outcome == "bypass" and not self.cache.max_response_bytes:
            lookup_class = CacheLookup if info.parsed_body.batch is None else EmbeddingsLookup
            self.cache = lookup_class(self._services.cache, info, self.cache.reason)

    def add_payer(self, identity: Identity) -> None:
        """Charge later attempts to the budgets of `identity` too."""
        payer = self.runtime.callers.resolve_caller(identity)
        self.info = replace(self.info, caller=_merge_callers(self.info.caller, payer))

    # Look up

    async def look_up(
        self,
        authorize_hit: HitAuthorizer | None = None,
        *,
        join: bool = True,
        on_wait: Callable[[], None] | None = None,
    ) -> CacheEntry | None:
        """Return the entry to serve, or None if the request must go upstream.

        With `join`, a miss waits for an identical request in flight and calls `on_wait` meanwhile.
        """
        cache = self.cache
        if not cache.check_eligibility():
            return None
        try:
            if cache.has_samples:
                await cache.select_sample()
            if cache.services.is_observe_mode:
                await cache.simulate_lookup()
            elif self.info.controls.no_cache:
                await cache.prepare_refresh()
            elif await cache.read_entry() is None:
                wait_start = perf_counter()
                await cache.handle_miss(partial(self._should_wait, on_wait) if join else None)
                self._wait_seconds += perf_counter() - wait_start
                # If the request ended during the wait, it had no lock to release at that time.
                if self.is_disconnected or not self.is_open:
                    cache.restore_sample()
                    cache.release_lock(is_abandoned=True)
        except StoreError as error:
            cache.record_store_error(error)
        if authorize_hit is not None and cache.entry is not None:
            wait_start = perf_counter()
            if not await authorize_hit():
                cache.set_bypass("not_vouched")
            self._wait_seconds += perf_counter() - wait_start
        return cache.entry

    async def peek(self) -> CacheEntry | None:
        """Return a hit, if there is one. Misses and rotating samples are left to `look_up`."""
        cache = self.cache
        if self.info.controls.no_cache or cache.services.is_observe_mode or cache.has_samples:
            return None
        try:
            return await cache.read_entry() if cache.check_eligibility() else None
        except StoreError:
            return None

    async def reject_entry(self) -> None:
        """Turn a hit that the host cannot use into a miss, whose response replaces the entry."""
        await self.cache.reject_entry()

    def bypass_cache(self, reason: str) -> None:
        """Call instead of `look_up`."""
        self.cache.set_bypass(reason)

    def _should_wait(self, on_wait: Callable[[], None] | None) -> bool:
        if on_wait is not None:
            on_wait()
        return self.is_open and not self.is_disconnected

    # Reserve

    def reject_uncached(self) -> None:
        """Raise the 504 that RFC 9111 specifies for `only-if-cached`, except in observe mode."""
        if not self.cache.services.is_observe_mode:
            message = "This request has `Cache-Control: only-if-cached`, and is not a cache hit."
            self.refusal = Refused(message, code=NOT_CACHED, status=504)
            raise self.refusal

    async def admit(
        self,
        target: UpstreamTarget,
        body: Json | None,
        *,
        fallback: bool | None = None,
        api_format: ApiFormat | None = None,
        transcript: Transcript | None = None,
        is_host_call: bool = False,
        options: AdmissionOptions = _DEFAULT_OPTIONS,
    ) -> Attempt:
        """Reserve budget for one upstream call, or raise Refused.

        `body` is None if it is unreadable. If `fallback` is None, it is inferred from `attempts`.
        """
        if self.info.controls.only_if_cached and options.enforce:
            self.reject_uncached()
        request_format = self.info.parsed_body.api_format
        api_format = api_format or request_format
        # For example, an embedding call that the host makes for a chat request.
        is_auxiliary_call = api_format.service != request_format.service
        if not (is_host_call or is_auxiliary_call):
            await self.mark_attempts_reported()
        # A request can outlive a policy reload, and each attempt uses the current prices.
        services = get_services(self.runtime).attempts
        route = AttemptRoute(
            target, target, api_format, transcript, is_host_call, is_auxiliary_call
        )
        route.may_add_stream_usage = self._may_add_stream_usage
        with self._lock:
            earlier = self.attempts
            if earlier or fallback is not None or target.is_fallback:
                retries.update_route(route, earlier, self._primary_target, fallback)
            if route.target.is_fallback or not is_auxiliary_call:
                self._primary_target = route.primary_target
            fingerprint, cohort = self.cache.get_fingerprint(), self.cache.cohort
            plan = create_plan(services, self.info, route, options, self.id, fingerprint, cohort)
            attempt = Attempt(plan, self._span)
            timeout = services.settings.budget_wait
            if earlier or self.host_call:
                timeout -= retries.sum_wait_seconds(earlier, self.host_call)
            self.attempts = (*earlier, attempt)
            if is_host_call:
                self.host_call = attempt
            if self.is_open:
                self.refusal = None
            if self.is_disconnected or not self.is_open:
                attempt.cancel_admission()
        try:
            await attempt.reserve_budget(body, timeout, earlier)
        except Refused as refusal:
            self.refusal = refusal
            raise
        if self.host_call and not (is_host_call or attempt.record.output_limit):
            # An inner adapter may send the body that was clamped for `host_call`.
            host_record = self.host_call.record
            if attempt.record.output_budget == host_record.output_budget:
                attempt.record.output_limit = host_record.output_limit
        return attempt

    async def mark_attempts_reported(self, api_format: ApiFormat | None = None) -> None:
        """An inner adapter reports the upstream calls in `api_format`, so withdraw `host_call`."""
        if api_format and api_format.service != self.info.parsed_body.api_format.service:
            return
        self.are_attempts_reported = True
        with self._lock:
            host_call = self.host_call
            if host_call is None or host_call.state is not AttemptState.RUNNING:
                return
            if host_call in self.attempts:
                self.attempts = tuple(each for each in self.attempts if each is not host_call)
                self._primary_target = None
        await host_call.withdraw()

    def disable_stream_usage(self) -> None:
        """Omit the added `stream_options` from this request's later attempts."""
        self._may_add_stream_usage = False

    # Store

    def store(self, response: UpstreamResponse) -> Awaitable[None]:
        """Store `response` if it is cacheable, and release the single-flight lock."""
        return self.cache.store_response(response, self.attempts)

    def release_lock(self) -> None:
        """Release the single-flight lock without storing a response."""
        self.cache.release_lock()

    # Record

    def record_latency(self, since: float) -> None:
        """Record the latency added since `since`, a `perf_counter` value.

        Single-flight, authorization and budget waits are excluded.
        """
        latency = perf_counter() - since - self._wait_seconds
        for attempt in self.attempts:
            latency -= attempt.wait_seconds
        self.cache.services.counters.add_latency(max(latency, 0))

    def build_response_headers(self, status: int) -> Headers:
        """Return the cache status, request id and remaining budget headers."""
        headers = self.cache.build_status_headers(status)
        headers.append((b"x-payonce-request-id", self.id.encode()))
        # A caller that the host rejected must not learn the total budget.
        if self.attempts and status < 300:
            remaining = self.attempts[-1].remaining_budget
            if remaining is not None:
                headers.append((b"x-payonce-budget-remaining", to_usd(remaining).encode()))
            if limit := self.attempts[-1].record.output_limit:
                headers.append((b"x-payonce-output-limit", b"%d" % limit))
        return headers

    def reject_request(self, refusal: Refused) -> None:
        """Close the request with `refusal` as its response."""
        self.refusal = refusal
        self.close(refusal.status, False)

    def close(self, status: int | None, accepted: bool) -> None:
        """End the attempts and write the request record. Only the first call has an effect."""
        with self._lock:
            if not self.is_open:
                return
            self.is_open = False
        cache, info, recorder = self.cache, self.info, self._services.recorder
        recorder.count_request(info, cache, accepted)
        if self._detached_call is not None:
            self._detached_call.end()
        for attempt in self.attempts:
            if attempt.state is not AttemptState.ENDED or attempt.record.error_class:
                attempt.handle_request_close(is_accepted=accepted)
        if not cache.is_served:
            if not accepted or (cache.outcome == "miss" and cache.entry is None):
                cache.restore_sample()
            cache.release_lock(is_abandoned=status is None)
        record = recorder.build_record(self.id, info, cache, status, accepted, self.started)
        if self._detached_call is not None and not info.parsed_body.cacheability.streamed:
            # The response may have been stored, but this client never received it.
            record.accepted = False
        refusal = None if accepted else self.refusal
        recorder.write_record(record, info, cache, self.attempts, refusal, self._span)

    # Embeddings

    def remove_cached_inputs(self, body: Json) -> Json:
        """Return `body` without the inputs whose vectors are cached."""
        if not isinstance(self.cache, EmbeddingsLookup):
            return body
        return self.cache.remove_cached_inputs(body)

    def disable_splitting(self) -> None:
        """Call before an attempt at another model, whose vectors differ from the cached ones."""
        if isinstance(self.cache, EmbeddingsLookup):
            self.cache.disable_splitting()

    async def merge_cached_embeddings(
        self, response: UpstreamResponse, decoded_body: Json | None
    ) -> MergeResult:
        """Merge the cached vectors into `response`. `decoded_body` is that of its meter."""
        if not isinstance(self.cache, EmbeddingsLookup):
            return MergeResult()
        return await self.cache.merge_response(response, decoded_body, self.attempts)

    @property
    def is_split(self) -> bool:
        """Whether to call `remove_cached_inputs`, and `merge_cached_embeddings` before `store`."""
        return isinstance(self.cache, EmbeddingsLookup) and self.cache.needs_merge

    # Disconnects

    @property
    def may_detach(self) -> bool:
        services = self._services.attempts
        return services.settings.on_disconnect == "detach" and not services.is_observe_mode

    @property
    def is_detached(self) -> bool:
        """The client has disconnected, and the host must not receive the disconnect yet."""
        return self._detached_call is not None and self._detached_call.is_active

    def mark_disconnected(self) -> None:
        """Cancel single-flight and budget waits. A running upstream call continues."""
        with self._lock:
            self.is_disconnected = True
        # The client of a stream may disconnect after it has received the complete response.
        if self.is_open and not self.info.parsed_body.cacheability.streamed:
            self.cache.restore_sample()
        if not self.is_detached:
            self.cache.release_lock(is_abandoned=True)
        for attempt in self.attempts:
            attempt.cancel_admission()

    async def handle_disconnect(self) -> None:
        """Detach the running calls whose usage is needed, and make their reservations pending."""
        if self.is_disconnected:
            return
        attempts = self.attempts if self.is_open else ()
        timeout = max((attempt.get_detach_timeout() for attempt in attempts), default=0)
        if timeout and self.may_detach:
            # The single-flight lock is kept meanwhile, so that a retry joins the detached call.
            release_lock = partial(self.cache.release_lock, is_abandoned=True)
            detached_calls, tenant = self.runtime.detached_calls, self.info.caller.tenant
            self._detached_call = detached_calls.start_call(tenant, timeout, release_lock)
        self.mark_disconnected()
        for attempt in attempts:
            await attempt.mark_pending()

    async def wait_while_detached(self) -> None:
        """Call `handle_disconnect`, and return when the host should receive the disconnect."""
        await self.handle_disconnect()
        if self._detached_call is not None:
            await self._detached_call.wait_until_ended()

    def recheck_detached_call(self) -> None:
        """End a detached call that continued only until its upstream status arrived."""
        call = self._detached_call
        if call is not None and not any(each.get_detach_timeout() for each in self.attempts):
            call.end()


def _merge_callers(caller: ResolvedCaller, other: ResolvedCaller) -> ResolvedCaller:
    """Add the tenant and tags of `other` to `caller`, and its accounts at the missing levels."""
    levels = [level for level in LEVELS if getattr(caller, level) is None]
    names = {level: getattr(other, level) for level in levels if level != "tenant"}
    added = [account for account in other.accounts if account.level in (*levels, "tenant", "tag")]
    accounts = {account.digest: account for account in (*added, *caller.accounts)}
    return replace(
        caller,
        payers=tuple(dict.fromkeys(caller.payers + other.payers)),
        accounts=tuple(accounts.values()),
        tags=tuple(dict.fromkeys((caller.tags or ()) + (other.tags or ()))) or None,
        **names,
    )
