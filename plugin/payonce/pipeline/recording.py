"""The record step: a request's metrics and ledger record, with its reuse data for cache advice."""

import heapq
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import msgspec

from payonce.budget.refusal import Refused
from payonce.cache.controls import compute_vary_digest
from payonce.cache.eligibility import (
    FLAG_BY_UNCACHEABLE_REASON,
    EffectiveCachePolicy,
    get_bypass_reason,
    get_required_flags,
)
from payonce.cache.embeddings.inputs import EmbeddingBatch
from payonce.cache.headers import get_header
from payonce.cache.key import BodyParts
from payonce.cache.label_fields import is_label_candidate
from payonce.config.cache_rule import CACHE_FLAGS
from payonce.config.ignored_fields import format_header_name
from payonce.ledger.digests import KeyedDigests
from payonce.ledger.records import RequestRecord
from payonce.ledger.reuse import MAX_INPUTS, MAX_LABELS, SHORT_DIGEST, ReuseInfo
from payonce.ledger.writer import FileLedger, format_timestamp
from payonce.pipeline.attempt import Attempt
from payonce.pipeline.embeddings import EmbeddingsLookup
from payonce.pipeline.lookup import CacheLookup
from payonce.pipeline.request_info import RequestInfo
from payonce.pipeline.storing import UpstreamResponse, has_reached_output_limit
from payonce.telemetry.counters import MetricCounters
from payonce.telemetry.tracing import SpanRecorder
from payonce.tenants.auth_cache import CallerAuthCache
from payonce.tenants.field_names import FieldNameRegistry
from payonce.utils.lru import memoize

_REQUEST_DIGEST_LENGTH = 16
_MAX_CONTENT_LENGTH_DIGITS = 15
# The policy of a cache rule with every flag set, by the value of `multiple_choices`.
_MOST_PERMISSIVE_POLICIES = {
    multiple_choices: EffectiveCachePolicy(True, frozenset(CACHE_FLAGS), multiple_choices, 1)
    for multiple_choices in (False, True)
}

_encode_msgpack = msgspec.msgpack.Encoder().encode


class RequestRecorder:
    def __init__(
        self,
        ledger: FileLedger,
        counters: MetricCounters,
        tracing: SpanRecorder,
        auth_cache: CallerAuthCache,
        field_names: FieldNameRegistry,
        clock: Callable[[], float],
    ) -> None:
        self._ledger = ledger
        self._counters = counters
        self._tracing = tracing
        self._auth_cache = auth_cache
        self._field_names = field_names
        self._clock = clock

    def count_request(self, info: RequestInfo, cache: CacheLookup, accepted: bool) -> None:
        counters, parsed_body = self._counters, info.parsed_body
        if cache.outcome == "bypass":
            counters.counts["bypass", cache.reason or "unknown"] += 1
            return
        model = counters.get_model_label(parsed_body.model, is_successful=accepted)
        outcome = "miss" if cache.outcome == "partial" else cache.outcome
        counters.counts[outcome, parsed_body.api_format.service, model] += 1

    def build_record(
        self,
        request_id: str,
        info: RequestInfo,
        cache: CacheLookup,
        status: int | None,
        accepted: bool,
        start_time: float,
    ) -> RequestRecord:
        caller, parsed_body = info.caller, info.parsed_body
        # CPython builds a dict for a call with over 15 keywords, so the rest are assigned below.
        record = RequestRecord(
            time=format_timestamp(self._clock()),
            request_id=request_id,
            request_fingerprint=cache.get_fingerprint(),
            tenant=caller.tenant,
            key=caller.key,
            user=caller.user,
            team=caller.team,
            org=caller.org,
            outcome=cache.outcome,
            accepted=accepted,
            entry_id=cache.entry.id if cache.entry else None,
            status=status,
            latency_ms=int((perf_counter() - start_time) * 1e6) / 1e3,
            endpoint_family=parsed_body.api_format.name,
            model_alias=parsed_body.model or None,
        )
        record.end_user = caller.end_user
        record.tags = caller.tags
        record.session = caller.session.digest if caller.session else None
        record.host_request_id = info.host_request_id
        record.reason = cache.reason
        record.cohort = cache.cohort
        record.prompt_version = info.controls.prompt_version
        record.would_hit = cache.would_hit
        if isinstance(cache, EmbeddingsLookup):
            cache.record_input_counts(record)
        return record

    def write_record(
        self,
        record: RequestRecord,
        info: RequestInfo,
        cache: CacheLookup,
        attempts: Sequence[Attempt],
        refusal: Refused | None,
        span: object,
    ) -> None:
        if cache.is_served:
            # A hit needs no reuse data: `entry_id` leads to the record of the miss.
            record.entry_age = int(cache.entry_age * 1e3) / 1e3
        elif info.caller.is_accepted or self._may_record_unauthenticated(record, attempts, refusal):
            record.reuse = msgspec.to_builtins(self._build_reuse_info(cache, attempts))
            if refusal is not None:
                record.outcome, record.reason = "refused", refusal.reason
        else:
            return
        self._ledger.write(record)
        if span is not None:
            self._tracing.record_span(span, record)

    def _may_record_unauthenticated(
        self, record: RequestRecord, attempts: Sequence[Attempt], refusal: Refused | None
    ) -> bool:
        """Rate-limit the records of unauthenticated requests that were rejected at no cost."""
        is_rejected = refusal is not None or record.status is None or 300 <= record.status < 500
        is_rejected = is_rejected or any(attempt.is_record_optional for attempt in attempts)
        is_free = all(
            attempt.record.settlement_state in ("released", "refused") or attempt.is_record_optional
            for attempt in attempts
        )
        if not (is_rejected and is_free):
            return True
        is_attempt_refused = bool(attempts) and attempts[-1].record.settlement_state == "refused"
        return self._auth_cache.may_record(is_refusal=is_attempt_refused)

    def _build_reuse_info(self, cache: CacheLookup, attempts: Sequence[Attempt]) -> ReuseInfo:
        """Describe the reuse that other cache rules would have allowed."""
        info, policy, response, directives = (
            cache.info,
            cache.policy,
            cache.response,
            cache.directives,
        )
        cacheability, controls = info.parsed_body.cacheability, info.controls
        reuse = ReuseInfo(prefix_share=info.parsed_body.prefix_share)
        if cache.services.is_observe_mode:
            reuse.off = "observe"
        elif not policy.enabled:
            reuse.off = "disabled"

        most_permissive = _MOST_PERMISSIVE_POLICIES[policy.multiple_choices]
        if bypass_reason := get_bypass_reason(cacheability, controls, most_permissive):
            reuse.bypass_reason = bypass_reason
        elif info.caller.tenant is None or (policy.enabled and not info.caller.may_reuse):
            # While the cache is disabled, the host need not authenticate callers for payonce.
            reuse.bypass_reason = "unknown_caller"
        elif response is None or directives is None or 400 <= response.status < 500:
            reuse.bypass_reason = "error"
        else:
            required_flags = get_required_flags(cacheability, controls)
            reuse.to_read = tuple([flag for flag in required_flags if flag not in policy.flags])
            reuse.sampled = cacheability.sampling_reason is not None
            reuse.max_age = 0 if controls.no_cache else controls.max_age
            reuse.bytes = cache.response_size or _parse_content_length(response)
            if response.uncacheable_reason:
                _set_uncacheable_reason(reuse, cache, response.uncacheable_reason, attempts)
            if attempts and attempts[-1].record.is_fallback:
                reuse.unstorable = "fallback"
            reuse.unstorable = reuse.unstorable or directives.rejection_reason
            reuse.lifetime = controls.ttl
            if controls.ttl is None or (directives.lifetime and directives.lifetime < controls.ttl):
                reuse.lifetime = directives.lifetime
            variant = compute_vary_digest(info.headers, directives.vary_headers)
            self._set_digests(reuse, cache, variant)
        return reuse

    def _set_digests(self, reuse: ReuseInfo, cache: CacheLookup, variant: bytes) -> None:
        """Set a digest for each field that may be a label, and one for the rest of the request."""
        info, digests = cache.info, cache.services.digests
        parsed_body, tenant = info.parsed_body, info.caller.tenant
        parts = parsed_body.parts
        labels, other_fields = _split_labels(parts.packed_options, tuple(info.keyed_headers))
        for name, values in labels.items():
            digest = digests.compute_fingerprint(_encode_msgpack((tenant, name, values)))
            reuse.labels[self._field_names.register_name(digests, name)] = digest[:SHORT_DIGEST]
        prompt = parts.prompt
        if parsed_body.batch is not None:
            prompt = b""
            reuse.inputs = _sample_inputs(digests, parsed_body.batch, tenant)
        request_fields = (
            tenant,
            parsed_body.model,
            info.request_target,
            (cache.services.revision, info.controls.revision),
            prompt,
            parts.fixed,
            other_fields,
            variant,
        )
        digest = digests.compute_fingerprint(_encode_msgpack(request_fields))
        reuse.request = digest[:_REQUEST_DIGEST_LENGTH]


def _parse_content_length(response: UpstreamResponse) -> int | None:
    length = get_header(response.headers, b"content-length")
    return int(length) if length.isdecimal() and len(length) <= _MAX_CONTENT_LENGTH_DIGITS else None


def _set_uncacheable_reason(
    reuse: ReuseInfo, cache: CacheLookup, reason: str, attempts: Sequence[Attempt]
) -> None:
    flag = FLAG_BY_UNCACHEABLE_REASON.get(reason)
    if flag == "truncated" and not has_reached_output_limit(cache.info.parsed_body, attempts):
        flag = None
    if flag is None:
        reuse.unstorable = reason
    elif flag not in cache.policy.flags:
        reuse.to_store = (flag,)


@memoize(256)
def _split_labels(
    packed_options: bytes, headers: tuple[tuple[bytes, bytes], ...]
) -> tuple[dict[str, list[Any]], list[tuple[str, Any]]]:
    """Return the values of the options and headers that may be labels, and the other fields."""
    options = BodyParts(packed_options=packed_options).get_options()
    fields = [(".".join(path), value) for path, value in options]
    fields += [(format_header_name(name), value) for name, value in headers]
    labels: dict[str, list[Any]] = {}
    other_fields = []
    for name, value in fields:
        if is_label_candidate(name) and len(labels) < MAX_LABELS:
            labels.setdefault(name, []).append(value)
        else:
            other_fields.append((name, value))
    return labels, other_fields


def _sample_inputs(digests: KeyedDigests, batch: EmbeddingBatch, tenant: str | None) -> str:
    """Select the inputs with the lowest digests, so that overlapping batches share samples."""
    packed = batch.input_digests
    width = len(packed) // len(batch.lengths)
    inputs = [packed[start : start + width] for start in range(0, len(packed), width)]
    scope = _encode_msgpack(tenant)
    return "".join(
        digests.compute_fingerprint(scope + digest)[:SHORT_DIGEST]
        for digest in heapq.nsmallest(MAX_INPUTS, inputs)
    )
