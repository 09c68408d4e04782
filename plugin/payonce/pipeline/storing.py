"""The response that an adapter offers to the cache, and checks for unusual responses."""

from collections import Counter, deque
from collections.abc import Sequence

from msgspec import Struct

from payonce.cache.eligibility import FLAG_BY_UNCACHEABLE_REASON, EffectiveCachePolicy
from payonce.cache.entry import Headers
from payonce.fallback.decision import is_same_model
from payonce.formats.meter import ResponseMeter
from payonce.ledger.records import AttemptRecord
from payonce.pipeline.attempt import Attempt
from payonce.pipeline.parsing import ParsedRequestBody
from payonce.utils.log import log
from payonce.utils.lru import ThreadSafeLRUCache

_MAX_MODELS = 1024
_SAMPLE_COUNT = 20
_MIN_MAJORITY_COUNT = 3


class UpstreamResponse(Struct, frozen=True):
    status: int
    headers: Headers
    # None if it exceeded `CacheLookup.max_response_bytes`.
    body: bytes | None
    uncacheable_reason: str | None
    # The model and the id that the body names, if any.
    model: str = ""
    response_id: str = ""


class ResponseModelStats:
    """Learns which model usually responds to a name that only the host knows."""

    def __init__(self) -> None:
        self._samples: ThreadSafeLRUCache[deque[str]] = ThreadSafeLRUCache(_MAX_MODELS)
        self._warned_names: ThreadSafeLRUCache[bool] = ThreadSafeLRUCache(_MAX_MODELS)

    def record_model(self, requested_model: str, response_model: str) -> str | None:
        """Return the model of the majority of recent responses, once there is one."""
        samples = self._samples.get(requested_model)
        if samples is None:
            samples = deque(maxlen=_SAMPLE_COUNT)
            self._samples.put(requested_model, samples)
        samples.append(response_model)
        counts = Counter(list(samples))
        ((model, count),) = counts.most_common(1)
        return model if count >= _MIN_MAJORITY_COUNT and count * 2 > counts.total() else None

    def log_mismatch(self, requested_model: str, response_model: str) -> None:
        if self._warned_names.get(requested_model) is None:
            self._warned_names.put(requested_model, True)
            names = (requested_model, response_model)
            log.warning(
                "payonce: a response for %r came from %r, so it was not stored. If that is its "
                "usual model, add `%s: %s` under `aliases` in the policy file.",
                *names,
                *(name if name.isprintable() else repr(name) for name in names),
            )


def is_unrelated_response(record: AttemptRecord, meter: ResponseMeter) -> bool:
    """Whether the id, model and usage that `meter` has read all differ from those in `record`."""
    state, usage = meter.state, meter.usage
    if not (usage and state.model and state.response_id and record.provider_response_id):
        return False
    return not (
        state.response_id == record.provider_response_id
        or usage.input_tokens == record.input_tokens
        or is_same_model(record.model_id or "", state.model, {})
    )


def is_allowed_by_policy(
    response: UpstreamResponse,
    parsed_body: ParsedRequestBody,
    policy: EffectiveCachePolicy,
    attempts: Sequence[Attempt],
) -> bool:
    """Whether `policy` allows storing `response` despite its `uncacheable_reason`."""
    if FLAG_BY_UNCACHEABLE_REASON.get(response.uncacheable_reason) not in policy.flags:
        return False
    if response.uncacheable_reason != "truncated":
        return True
    if response.body is None or not has_reached_output_limit(parsed_body, attempts):
        return False
    # A meter reports one reason, so `truncated` may hide a partial tool call or a broken stream.
    meter = ResponseMeter(parsed_body.api_format)
    meter.feed(response.body)
    meter.end()
    meter.state.finish_reasons.discard("truncated")
    meter.state.finish_reasons.add("complete")
    return meter.uncacheable_reason is None


def has_reached_output_limit(parsed_body: ParsedRequestBody, attempts: Sequence[Attempt]) -> bool:
    """False for a response that a full context window, a paused turn or the host truncated."""
    if any(attempt.record.output_limit for attempt in attempts):
        return False
    output_limit = parsed_body.cacheability.output_limit
    output_tokens = attempts[-1].record.output_tokens if attempts else None
    return output_limit is not None and output_tokens is not None and output_tokens >= output_limit
