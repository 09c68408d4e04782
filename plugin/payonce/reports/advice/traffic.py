"""Reduces ledger records to the request fields and costs that a replay needs."""

from collections import Counter
from collections.abc import Hashable, Iterable
from datetime import datetime
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from payonce.formats import API_FORMATS
from payonce.formats.models import is_claude
from payonce.ledger.reader import FinalRecord
from payonce.ledger.records import AttemptRecord, RequestRecord
from payonce.ledger.reuse import ReuseInfo
from payonce.reports.prefix_changes import PrefixChangeRow, TurnGroup, rank_prefix_changes
from payonce.utils.money import to_nanos

T = TypeVar("T", bound=Hashable)

UNBOUNDED = float("inf")
# For a response whose size was not recorded.
_DEFAULT_RESPONSE_BYTES = 4096
_needs_hint = lru_cache(maxsize=1024)(is_claude)


class RequestSource(NamedTuple):
    """The fields that a cache rule matches on. `tenant` and `team` are digests."""

    tenant: str
    team: str | None
    model: str
    service: str


class ReuseProfile(Struct, eq=False):
    """The fields that decide whether a request is cacheable.

    Many requests share one, and it is hashed by identity, which is faster.
    """

    source: RequestSource
    read_flags: frozenset[str]
    # Includes `read_flags`.
    store_flags: frozenset[str]
    max_age: float
    # 0 if the response could not be stored.
    lifetime: float
    # Digests of the label names.
    labels: tuple[str, ...]
    is_sampled: bool


class UnhintedCall(NamedTuple):
    """An upstream call that sent no prompt-cache hint to a model that needs one."""

    model: str
    provider: str | None
    prefix: str
    input_tokens: int
    attempt_id: str
    # The conversation's previous attempt, if this prompt starts with that one's.
    extended_attempt_id: str | None


class ReplayRequest(Struct, gc=False):
    time: float
    profile: ReuseProfile
    # None if no cache rule could make it a hit.
    key: int | None
    label_values: tuple[str, ...]
    inputs: str | None
    bytes: int
    # The share of the prompt that is the stable prefix.
    prefix_share: float
    # Nanodollars: the cost without a cache, and the part of it that the cache saved.
    cost: int = 0
    saved: int = 0
    is_priced: bool = True
    was_hit: bool = False
    call: UnhintedCall | None = None


class RecordedTraffic(NamedTuple):
    # Sorted by time.
    requests: list[ReplayRequest]
    request_count: int
    # None if nothing had a price.
    spent: int | None
    unpriced: int
    # `disabled` or `observe`, if the cache was serving no requests at the last record.
    disabled_mode: str | None
    bypass_reasons: Counter[str]
    prefix_changes: list[PrefixChangeRow]


def collect_traffic(records: Iterable[FinalRecord]) -> RecordedTraffic:
    collector = _TrafficCollector()
    for record in records:
        if type(record) is RequestRecord:
            collector.add_request(record)
        elif type(record) is AttemptRecord:
            collector.add_attempt(record)
    return collector.build_traffic()


class _RequestCost(Struct, gc=False):
    cost: int = 0
    is_priced: bool = True
    has_state: bool = False
    call: UnhintedCall | None = None


class _TrafficCollector:
    """Accepts records in any order."""

    def __init__(self) -> None:
        self._requests: dict[str, ReplayRequest] = {}
        # By request ID, for attempts whose request record has not been read yet.
        self._costs: dict[str, _RequestCost] = {}
        self._by_entry: dict[str, ReplayRequest] = {}
        self._hits: list[tuple[float, str]] = []
        self._interned: dict[Hashable, Hashable] = {}
        self._profiles: dict[Hashable, ReuseProfile] = {}
        self._request_count = 0
        self._spent: int | None = None
        self._latest: tuple[float, str | None] = (0, None)
        self._bypass_reasons: Counter[str] = Counter()
        self._turns: list[TurnGroup] = []

    def add_attempt(self, attempt: AttemptRecord) -> None:
        if attempt.settlement_state in ("released", "refused"):
            return
        if attempt.previous_attempt_id and attempt.settlement_state == "settled":
            usd, model = attempt.prefix_change_usd, attempt.model_id or attempt.model_alias
            turn = TurnGroup(model, attempt.prefix_change, 1, to_nanos(usd) if usd else None)
            self._turns.append(self._intern_value(turn))
        request_cost = self._costs.setdefault(attempt.request_id, _RequestCost())
        if attempt.previous_state_present:
            request_cost.has_state = True
        if attempt.settlement_state == "pending" or attempt.cost_usd is None:
            request_cost.is_priced = False
            return
        cost = to_nanos(attempt.cost_usd)
        request_cost.cost += cost
        self._spent = (self._spent or 0) + cost
        if _needs_hint(attempt.model_id or "") and _lacks_hint(attempt):
            request_cost.call = UnhintedCall(
                self._intern_value(attempt.model_id or ""),
                self._intern_value(attempt.provider),
                self._intern_value(attempt.stable_prefix_digest or ""),
                attempt.input_tokens or 0,
                attempt.attempt_id,
                None if attempt.prefix_change else attempt.previous_attempt_id,
            )

    def add_request(self, record: RequestRecord) -> None:
        self._request_count += 1
        try:
            self._add_record(record, datetime.fromisoformat(record.time).timestamp())
        except (ValueError, ArithmeticError):
            self._bypass_reasons["damaged_record"] += 1

    def build_traffic(self) -> RecordedTraffic:
        for request_id, request_cost in self._costs.items():
            if request_id in self._requests:
                _add_cost(self._requests[request_id], request_cost)
        # Sorted by ID, so that requests with equal times have the same order from any source.
        requests = [self._requests[request_id] for request_id in sorted(self._requests)]
        unpriced = sum(not request.is_priced for request in requests)
        for time, entry_id in sorted(self._hits):
            miss = self._by_entry.get(entry_id)
            if miss is not None:
                requests.append(self._build_hit(miss, time))
        requests.sort(key=attrgetter("time"))
        disabled_mode = self._latest[1]
        return RecordedTraffic(
            requests,
            self._request_count,
            self._spent,
            unpriced,
            disabled_mode,
            self._bypass_reasons,
            rank_prefix_changes(self._turns),
        )

    def _build_hit(self, miss: ReplayRequest, time: float) -> ReplayRequest:
        profile = miss.profile
        if profile.max_age != UNBOUNDED:
            if profile not in self._profiles:
                self._profiles[profile] = replace(profile, max_age=UNBOUNDED)
            profile = self._profiles[profile]
        # A single-flight follower may finish before its leader.
        time = max(time, miss.time)
        return replace(miss, time=time, profile=profile, saved=miss.cost, was_hit=True, call=None)

    def _add_record(self, record: RequestRecord, time: float) -> None:
        if record.outcome in ("hit", "joined"):
            self._update_mode(time, None)
            # The vectors of one hit may come from many entries.
            if record.entry_id and record.inputs is None:
                self._hits.append((time, self._intern_value(record.entry_id)))
            return
        if record.outcome == "refused" or record.reason == "baseline":
            return
        if record.reuse is None:
            self._bypass_reasons["no_reuse_field"] += 1
            return
        reuse = msgspec.convert(record.reuse, ReuseInfo)
        self._update_mode(time, reuse.off)
        if reuse.bypass_reason:
            self._bypass_reasons[reuse.bypass_reason] += 1
        request = self._build_request(record, reuse, time)
        self._requests[record.request_id] = request
        if record.entry_id:
            self._by_entry[record.entry_id] = request
        if record.request_id in self._costs:
            _add_cost(request, self._costs.pop(record.request_id))

    def _build_request(self, record: RequestRecord, reuse: ReuseInfo, time: float) -> ReplayRequest:
        key = int(reuse.request, 16) if reuse.request and not reuse.bypass_reason else None
        # Every input of `_build_profile`.
        profile_key = (
            record.tenant,
            record.team,
            record.model_alias,
            record.endpoint_family,
            reuse.to_read,
            reuse.to_store,
            reuse.unstorable,
            reuse.max_age,
            reuse.lifetime,
            reuse.sampled,
            *reuse.labels,
        )
        profile = self._profiles.get(profile_key)
        if profile is None:
            profile = self._profiles[profile_key] = _build_profile(record, reuse)
        values = tuple(map(reuse.labels.__getitem__, profile.labels)) if reuse.labels else ()
        size = reuse.bytes or _DEFAULT_RESPONSE_BYTES
        request = ReplayRequest(
            time, profile, key, values, reuse.inputs, size, reuse.prefix_share or 0
        )
        if record.reused_usd and record.outcome in ("miss", "partial"):
            request.saved = to_nanos(record.reused_usd)
            request.cost = request.saved
        return request

    def _update_mode(self, time: float, disabled_mode: str | None) -> None:
        latest_time, latest_mode = self._latest
        if time > latest_time or (
            time == latest_time and (disabled_mode or "") > (latest_mode or "")
        ):
            self._latest = (time, disabled_mode)

    def _intern_value(self, value: T) -> T:
        """Return one shared object for all equal values, to save memory."""
        return self._interned.setdefault(value, value)  # type: ignore[return-value]


def _add_cost(request: ReplayRequest, request_cost: _RequestCost) -> None:
    request.cost += request_cost.cost
    request.is_priced = request.is_priced and request_cost.is_priced
    request.call = request.call or request_cost.call
    if request_cost.has_state:
        request.key = None


def _build_profile(record: RequestRecord, reuse: ReuseInfo) -> ReuseProfile:
    labels = tuple(sorted(reuse.labels))
    api_format = API_FORMATS.get(record.endpoint_family or "")
    service = api_format.service if api_format else ""
    source = RequestSource(record.tenant or "", record.team, record.model_alias or "", service)
    lifetime = UNBOUNDED if reuse.lifetime is None else reuse.lifetime
    if reuse.unstorable:
        lifetime = 0
    store_flags = frozenset(reuse.to_read + reuse.to_store)
    max_age = UNBOUNDED if reuse.max_age is None else reuse.max_age
    read_flags = frozenset(reuse.to_read)
    is_sampled = reuse.sampled or "any_temperature" in read_flags
    return ReuseProfile(source, read_flags, store_flags, max_age, lifetime, labels, is_sampled)


def _lacks_hint(attempt: AttemptRecord) -> bool:
    has_cache_usage = attempt.cache_read_tokens or attempt.cache_write_tokens
    return attempt.cache_hint_sent == "none" and not has_cache_usage
