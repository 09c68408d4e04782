"""The look-up and store steps: one request's use of the cache and of its single-flight lock."""

from asyncio import CancelledError
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from payonce.cache.controls import (
    ResponseCacheDirectives,
    compute_vary_digest,
    parse_cache_directives,
)
from payonce.cache.eligibility import (
    FLAG_BY_UNCACHEABLE_REASON,
    CachePolicyResolver,
    get_bypass_reason,
    get_required_flags,
)
from payonce.cache.entry import CacheEntry, EntryReader, Headers, pack_entry, select_replay_headers
from payonce.cache.json_output import matches_json_schema
from payonce.cache.key import (
    NO_KEY,
    CacheKey,
    KeyScope,
    build_sample_key,
    derive_cache_key,
    format_cache_key,
)
from payonce.cache.runtime_config import RuntimeCacheConfig
from payonce.cache.single_flight import SingleFlight, SingleFlightLock
from payonce.cache.store import CacheStore
from payonce.config.ignored_fields import format_header_name, is_ignored
from payonce.config.settings import Settings
from payonce.fallback.decision import is_same_model
from payonce.ledger.digests import KeyedDigests
from payonce.ledger.records import Cohort, RequestOutcome, StoredEntry
from payonce.ledger.writer import FileLedger, format_timestamp
from payonce.pipeline.admission import generate_id
from payonce.pipeline.attempt import Attempt
from payonce.pipeline.parsing import MAX_MODEL_NAME
from payonce.pipeline.request_info import RequestInfo
from payonce.pipeline.storing import ResponseModelStats, UpstreamResponse, is_allowed_by_policy
from payonce.pricing.prices import PriceResolver
from payonce.telemetry.counters import MetricCounters
from payonce.utils.concurrency import run_in_thread
from payonce.utils.errors import StoreError

_MAX_REVISION_LENGTH = 200
_FINGERPRINT_LENGTH = 32
# An identical request will probably be uncacheable for the same reason, so it need not wait.
_RECURRING_REASONS = frozenset(
    {"truncated", "refused", "tool_call", "empty", "media", "too_large", "host_no_store"}
)


class CacheServices(Struct, frozen=True, kw_only=True):
    """The collaborators of the look-up and store steps."""

    settings: Settings
    is_observe_mode: bool
    store: CacheStore
    entries: EntryReader
    single_flight: SingleFlight
    config: RuntimeCacheConfig
    policy_resolver: CachePolicyResolver
    key_scope: KeyScope
    revision: str | None
    digests: KeyedDigests
    prices: PriceResolver
    aliases: dict[str, str]
    model_stats: ResponseModelStats
    ledger: FileLedger
    counters: MetricCounters
    clock: Callable[[], float]
    rng: Random
    executor: Executor


def build_cache_key(
    key_scope: KeyScope,
    info: RequestInfo,
    ignore: tuple[str, ...] = (),
    *,
    with_prompt: bool = True,
) -> CacheKey:
    """Define what a cache key covers. `ignore` lists the fields that a cache rule omits."""
    parsed_body, headers = info.parsed_body, info.keyed_headers
    body: object = parsed_body.digest
    if ignore or not with_prompt:
        parts = parsed_body.parts
        headers = [pair for pair in headers if not is_ignored(format_header_name(pair[0]), ignore)]
        options = [
            pair for pair in parts.get_options() if not is_ignored(".".join(pair[0]), ignore)
        ]
        # `ignore` is part of the key, so an entry stored under a rule is not found without it.
        body = (with_prompt and parts.prompt, parts.fixed, options, ignore)
    request_digest = format_cache_key(
        parsed_body.api_format.service,
        parsed_body.model,
        key_scope,
        info.caller.tenant,
        info.request_target,
        headers,
        info.controls.revision,
        body,
    )
    return derive_cache_key(request_digest, key_scope.secret, request_digest.encode())


class CacheLookup:
    # These defaults are class attributes, so that a cache hit does not initialize them.
    outcome: RequestOutcome = "bypass"
    is_served = False
    cohort: Cohort | None = None
    # The entry that was served or stored.
    entry: CacheEntry | None = None
    entry_age = 0.0
    # Set only in observe mode, where an entry has no body and is never served.
    would_hit: bool | None = None
    # How much of the response an adapter should buffer. 0 if it will not be stored.
    max_response_bytes = 0
    # The response that was offered to `store_response`, without its body.
    response: UpstreamResponse | None = None
    response_size: int | None = None
    directives: ResponseCacheDirectives | None = None
    _remaining_ttl = 0.0
    # The key of the request's sample queue and the index that it took, until that is restored.
    _sample: tuple[str, int] | None = None
    # Why a response will not be stored, if that is known before it ends.
    _expected_reason: str | None = None
    _fingerprint: str | None = None
    _lock: SingleFlightLock | None = None
    # The store's purge generation at the miss. None if the response may not be stored.
    _generation: bytes | None = None

    def __init__(
        self, services: CacheServices, info: RequestInfo, reason: str | None, key: CacheKey = NO_KEY
    ) -> None:
        self.services = services
        self.info = info
        parsed_body = info.parsed_body
        self.policy = services.policy_resolver.resolve_policy(
            services.config.current, info.caller, parsed_body.model, parsed_body.api_format.service
        )
        # `NO_KEY` until the request is eligible, or its record needs a fingerprint.
        self.key = key
        # Why the cache was bypassed, or why the response was not stored.
        self.reason = reason

    # Look up

    def check_eligibility(self) -> bool:
        """Set `reason` if the request must bypass the cache. Otherwise build `key`."""
        services, info = self.services, self.info
        self.reason = get_bypass_reason(info.parsed_body.cacheability, info.controls, self.policy)
        if self.reason is None and not info.caller.may_reuse:
            self.reason = "unknown_caller"
        if self.reason is None and (baseline_share := services.settings.cache_baseline_share):
            if self.cohort is None:
                self.cohort = "baseline" if services.rng.random() < baseline_share else "cache"
            if self.cohort == "baseline":
                self.reason = "baseline"
        if self.reason is not None:
            return False
        if self.key is NO_KEY:
            self.key = build_cache_key(services.key_scope, info, self.policy.ignore)
        return True

    @property
    def has_samples(self) -> bool:
        """Whether identical requests receive several stored responses in rotation."""
        cacheability = self.info.parsed_body.cacheability
        return self.policy.sample_count > 1 and cacheability.sampling_reason is not None

    async def select_sample(self) -> None:
        """Replace `key` with the key of the next sample, which has its own single flight."""
        # The ledger identifies the request, so all its samples have one fingerprint.
        self.get_fingerprint()
        key, policy = self.key, self.policy
        index = await self.services.store.take_sample_index(
            key.name, policy.sample_count, policy.ttl
        )
        self._sample, self.key = (key.name, index), build_sample_key(key, index)

    def restore_sample(self) -> None:
        """Give this request's sample to the next request, so that a retry repeats no other."""
        sample, self._sample = self._sample, None
        if sample is not None:
            self.services.store.restore_sample_index(*sample)

    async def read_entry(self) -> CacheEntry | None:
        """Return the stored entry if it may be served, which makes the request a hit."""
        entry = await self.services.entries.get(self.key)
        return None if entry is None else self._serve_entry(entry)

    async def handle_miss(self, should_wait: Callable[[], bool] | None) -> None:
        """Acquire the single-flight lock, or wait for its holder while `should_wait`."""
        single_flight = self.services.single_flight
        self.outcome = "miss"
        if self.info.controls.only_if_cached:
            return
        may_join = self.info.controls.max_age != 0 and not single_flight.is_uncacheable(
            self.key.name
        )
        if should_wait and may_join:
            self._lock = await single_flight.acquire_or_wait(self.key.name, should_wait)
            # A new lock holder reads again too, since the previous one may just have stored.
            if await self.read_entry():
                if self._lock is None:
                    self.outcome = "joined"
                self.release_lock()
                return
        await self._enable_storing()

    async def prepare_refresh(self) -> None:
        """Skip the stored entry, and let the new response replace it."""
        self.set_bypass("no_cache")
        await self._enable_storing()

    async def simulate_lookup(self) -> None:
        """In observe mode, set `would_hit` without serving the entry."""
        if not self.info.controls.no_cache:
            self.would_hit = await self.read_entry() is not None
        self.set_bypass("observe")
        if not self.would_hit:
            await self._enable_storing()

    async def reject_entry(self) -> None:
        self.outcome, self.is_served, self.entry, self._lock = "miss", False, None, None
        with suppress(StoreError):
            await self._enable_storing()

    def set_bypass(self, reason: str) -> None:
        self.outcome, self.is_served, self.entry, self.reason = "bypass", False, None, reason

    def record_store_error(self, error: StoreError) -> None:
        self.services.counters.record_error(error.error_code, error)
        self.set_bypass("cache_fault")
        if not (self.info.controls.no_cache or self.services.is_observe_mode):
            self.outcome = "miss"

    def release_lock(self, *, is_abandoned: bool = False) -> None:
        if self._lock is not None:
            self._lock.release(is_abandoned=is_abandoned)

    def get_fingerprint(self) -> str | None:
        """Return the keyed digest that represents `key` in the ledger."""
        services, info = self.services, self.info
        if self._fingerprint is None and info.parsed_body.parse_error is None:
            if self.key is NO_KEY:
                self.key = build_cache_key(services.key_scope, info, self.policy.ignore)
            self._fingerprint = self.key.name[-_FINGERPRINT_LENGTH:]
        return self._fingerprint

    def build_status_headers(self, status: int) -> Headers:
        """`status` is the response's HTTP status."""
        if self.outcome == "hit":
            value = b"payonce; hit; ttl=%d" % self._remaining_ttl
            return [(b"cache-status", value), (b"age", b"%d" % self.entry_age)]
        forward_reason: str = self.outcome
        detail = self.reason
        if self.outcome == "joined":
            forward_reason = "miss; collapsed"
        elif self.outcome == "bypass":
            forward_reason = "request" if detail == "no_cache" else "bypass"
            detail = detail or "unknown"
        elif detail is None and status >= 300:
            detail = "only_if_cached" if self.info.controls.only_if_cached else "error"
        detail = detail or self._expected_reason
        text = f"payonce; fwd={forward_reason}" + (f"; detail={detail}" if detail else "")
        return [(b"cache-status", text.encode())]

    async def _enable_storing(self) -> None:
        lock = self._lock
        self._generation = lock.generation if lock else await self.services.store.get_generation()
        self.max_response_bytes = self.services.settings.cache_max_entry_bytes

    def _serve_entry(self, entry: CacheEntry) -> CacheEntry | None:
        now = self.services.clock()
        self._remaining_ttl = self._get_remaining_ttl(entry, now)
        if self._remaining_ttl <= 0:
            return None
        self.outcome, self.is_served, self.entry = "hit", True, entry
        self.entry_age = max(now - entry.stored_at, 0.0)
        return entry

    def _get_remaining_ttl(self, entry: CacheEntry, now: float) -> float:
        """Return 0 or less if this request may not receive `entry`."""
        info, vary_headers = self.info, entry.vary_headers
        if vary_headers and entry.vary_digest != compute_vary_digest(info.headers, vary_headers):
            return 0
        if entry.required_flags and not self.policy.flags.issuperset(entry.required_flags):
            return 0
        return entry.get_remaining_ttl(now, self.policy.ttl, info.controls.max_age)

    # Store

    def check_partial_response(self, headers: Headers, *, is_too_large: bool) -> None:
        """Find the reason for `Cache-Status` when the headers are sent before the response ends."""
        reason = self._parse_directives(headers).rejection_reason
        self._expected_reason = reason or ("too_large" if is_too_large else None)

    async def store_response(self, response: UpstreamResponse, attempts: Sequence[Attempt]) -> None:
        """Store `response` if it is cacheable, and release the single-flight lock."""
        services, parsed_body = self.services, self.info.parsed_body
        generation, self._generation, self.max_response_bytes = self._generation, None, 0
        self.response = replace(response, body=None)
        if response.body:
            self.response_size = len(response.body)
        try:
            self.directives = directives = self._parse_directives(response.headers)
            if generation is None:
                return
            reason = self._get_rejection_reason(response, directives, attempts)
            needs_validation = reason is None and response.uncacheable_reason != "tool_call"
            if needs_validation and parsed_body.json_schema is not None:
                arguments = (parsed_body.api_format, response.body, parsed_body.json_schema)
                if not await run_in_thread(matches_json_schema, *arguments, pool=services.executor):
                    reason = "invalid_json"
            if reason is None:
                reason = await self._write_entry(response, directives, attempts, generation)
            elif reason in _RECURRING_REASONS:
                services.single_flight.mark_uncacheable(self.key.name)
            if reason in ("fallback", "too_large", "invalid_json"):
                self.response = replace(self.response, uncacheable_reason=reason)
            self.reason = self.reason or reason
        except StoreError as error:
            services.counters.record_error(error.error_code, error)
            self.reason = self.reason or "cache_fault"
        finally:
            self.release_lock()

    def _parse_directives(self, headers: Headers) -> ResponseCacheDirectives:
        is_overridden = "override_no_store" in self.policy.flags
        return parse_cache_directives(headers, override_no_store=is_overridden)

    def _get_rejection_reason(
        self,
        response: UpstreamResponse,
        directives: ResponseCacheDirectives,
        attempts: Sequence[Attempt],
    ) -> str | None:
        reason, parsed_body = response.uncacheable_reason, self.info.parsed_body
        if reason and not is_allowed_by_policy(response, parsed_body, self.policy, attempts):
            return reason
        if directives.rejection_reason:
            return directives.rejection_reason
        if not self._is_from_requested_model(response.model, attempts):
            return "fallback"
        if response.body is None or len(response.body) > self._get_max_body_size():
            return "too_large"
        if self.info.controls.ttl == 0:
            return "no_store"
        return None if self.services.config.current.enabled else "disabled"

    def _get_max_body_size(self) -> int:
        settings = self.services.settings
        return min(settings.cache_max_entry_bytes, settings.cache_max_bytes)

    def _is_from_requested_model(self, response_model: str, attempts: Sequence[Attempt]) -> bool:
        attempts = [attempt for attempt in attempts if not attempt.route.is_auxiliary_call]
        if not attempts:
            return True
        last = attempts[-1]
        # After a failed attempt, the host made up the response.
        if last.record.is_fallback or last.record.error_class:
            return False
        if last.is_host_call:
            return not response_model or self._is_requested_model(response_model, is_reported=False)
        if last.route.is_fallback_declared:
            return True
        # Any of the concurrent attempts may have produced the response.
        candidates = [each for each in attempts if each is last or each.overlaps_latest]
        if len({each.target.model for each in candidates if not each.failed}) > 1:
            return False
        return self._is_requested_model(last.target.model, is_reported=True)

    def _is_requested_model(self, model: str, *, is_reported: bool) -> bool:
        services, requested_model = self.services, self.info.parsed_body.model
        model = model[:MAX_MODEL_NAME]
        is_equal = model == requested_model
        is_same = is_equal or is_same_model(requested_model, model, services.aliases)
        if services.prices.find_price(requested_model) is None:
            # Only the host knows this name, so it means the model that usually responds to it.
            usual_model = services.model_stats.record_model(requested_model, model)
            is_same = is_equal or (model == usual_model if usual_model else is_same or is_reported)
        if not is_same:
            services.model_stats.log_mismatch(requested_model, model)
        return is_same

    async def _write_entry(
        self,
        response: UpstreamResponse,
        directives: ResponseCacheDirectives,
        attempts: Sequence[Attempt],
        generation: bytes,
    ) -> str | None:
        """Return None if the entry was stored, or else the reason."""
        entry = self._build_entry(response, directives)
        stores_responses = self.info.parsed_body.api_format.stores_responses
        try:
            is_stored = await self.services.store.put(
                self.key.name,
                pack_entry(entry, self.key),
                self.info.caller.tenant or "",
                entry.expires_at - entry.stored_at,
                generation,
                response_models=get_response_models(response, attempts),
                response_id=response.response_id if stores_responses else None,
            )
        except CancelledError:
            # The write is already submitted. Without a record, its hits would show no saving.
            self._record_entry(entry, len(entry.body), attempts)
            raise
        if not is_stored:
            return "purged"
        self._record_entry(entry, len(entry.body), attempts)
        return None

    def _build_entry(
        self, response: UpstreamResponse, directives: ResponseCacheDirectives
    ) -> CacheEntry:
        services, info = self.services, self.info
        now = services.clock()
        ttl = min(filter(None, (self.policy.ttl, info.controls.ttl, directives.lifetime)))
        required_flags = get_required_flags(info.parsed_body.cacheability, info.controls)
        if response.uncacheable_reason in FLAG_BY_UNCACHEABLE_REASON:
            required_flags.append(FLAG_BY_UNCACHEABLE_REASON[response.uncacheable_reason])
        if directives.is_overridden:
            required_flags.append("override_no_store")
        body = b"" if services.is_observe_mode else response.body or b""
        return CacheEntry(
            id=generate_id(services.rng),
            stored_at=now,
            expires_at=now + ttl,
            status=response.status,
            headers=select_replay_headers(response.headers, body),
            body=body,
            vary_headers=directives.vary_headers,
            vary_digest=compute_vary_digest(info.headers, directives.vary_headers),
            required_flags=tuple(required_flags),
        )

    def _record_entry(self, entry: CacheEntry, size: int, attempts: Sequence[Attempt]) -> None:
        services, info = self.services, self.info
        if services.is_observe_mode:
            return
        self.entry = entry
        revision = "/".join(filter(None, (services.revision, info.controls.revision)))
        record = StoredEntry(
            time=format_timestamp(entry.stored_at),
            entry_id=entry.id,
            attempt_id=attempts[-1].record.attempt_id if attempts else None,
            tenant=info.caller.tenant,
            model_alias=info.parsed_body.model or None,
            bytes=size,
            deadline=format_timestamp(entry.expires_at),
            revision=revision[:_MAX_REVISION_LENGTH] or None,
        )
        services.ledger.write(record)


def get_response_models(response: UpstreamResponse, attempts: Sequence[Attempt]) -> tuple[str, ...]:
    """Return the model names by which a purge finds the entry."""
    return tuple(filter(None, (response.model, attempts[-1].target.model if attempts else "")))
