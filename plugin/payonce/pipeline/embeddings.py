"""The look-up and store steps for embeddings, which are cached per input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from payonce.budget.refusal import Refused
from payonce.cache.controls import ResponseCacheDirectives, parse_cache_directives
from payonce.cache.embeddings.inputs import select_inputs, split_cost
from payonce.cache.embeddings.response import (
    EmbeddingsResponse,
    MissingVectorsError,
    build_cached_response,
    build_merged_response,
    encode_envelope,
    parse_embeddings_response,
)
from payonce.cache.embeddings.vector import (
    CachedVector,
    VectorOrigin,
    decode_origin,
    hash_keys,
    pack_vectors,
    unpack_vectors,
)
from payonce.cache.entry import CacheEntry
from payonce.cache.headers import remove_headers
from payonce.cache.key import NO_KEY, CacheKey
from payonce.formats.meter import MAX_RESPONSE_BYTES
from payonce.formats.openai_embeddings import get_document
from payonce.formats.values import Json
from payonce.ledger.records import RequestRecord
from payonce.pipeline.attempt import Attempt
from payonce.pipeline.lookup import CacheLookup, CacheServices, build_cache_key, get_response_models
from payonce.pipeline.request_info import RequestInfo
from payonce.pipeline.storing import UpstreamResponse
from payonce.utils.concurrency import run_in_thread
from payonce.utils.money import to_nanos, to_usd

T = TypeVar("T")

# More vectors than this are packed and unpacked in a thread, so as not to block the event loop.
_MAX_INLINE_INPUTS = 32


class MergeResult(NamedTuple):
    """The client's response. With no field set, it is the upstream response unchanged."""

    body: bytes | None = None
    error: Refused | None = None
    # The new vectors are incompatible with the cached ones, so all inputs must be sent again.
    must_resend: bool = False


class EmbeddingsLookup(CacheLookup):
    """An adapter sends `remove_cached_inputs(body)`, and calls `merge_response` before storing."""

    def __init__(
        self, services: CacheServices, info: RequestInfo, reason: str | None, key: CacheKey = NO_KEY
    ) -> None:
        super().__init__(services, info, reason, key)
        assert info.parsed_body.batch is not None
        self._batch = info.parsed_body.batch
        # One key for each input, after `_build_keys`.
        self._keys: list[CacheKey] = []
        self._cached_vectors: dict[CacheKey, CachedVector] = {}
        self._vector_space = ""
        # The indexes of the inputs that go upstream. None if the body is sent unchanged.
        self._missing_indexes: list[int] | None = None
        self._may_split = True
        self._parsed_response: tuple[bytes, EmbeddingsResponse | None] | None = None
        # The original cost of each vector that the client receives, where it is known.
        self._costs: dict[CacheKey, int | None] = {}

    @property
    def needs_merge(self) -> bool:
        return self._generation is not None and self.outcome != "bypass"

    async def read_entry(self) -> CacheEntry | None:
        """Return a hit if every input has a vector. Otherwise keep those found for a merge."""
        origins = await self._read_vectors()
        if len(self._cached_vectors) < len(set(self._keys)):
            return None
        oldest = min((origin.entry for origin in origins), key=lambda entry: entry.stored_at)
        body = b""
        if not self.services.is_observe_mode:
            vectors = [self._cached_vectors[key] for key in self._keys]
            is_repeat = len(origins) == 1 and origins[0].inputs_digest == hash_keys(self._keys)
            body = await self._run_function(build_cached_response, oldest.body, vectors, is_repeat)
        headers = remove_headers(oldest.headers, b"content-length")
        headers.append((b"content-length", b"%d" % len(body)))
        expires_at = min(origin.entry.expires_at for origin in origins)
        return self._serve_entry(replace(oldest, headers=headers, body=body, expires_at=expires_at))

    async def reject_entry(self) -> None:
        self.disable_splitting()
        await super().reject_entry()

    def remove_cached_inputs(self, body: Json) -> Json:
        """Return `body` with only the distinct inputs that have no cached vector."""
        if not (self.needs_merge and self._may_split):
            return body
        missing: dict[CacheKey, int] = {}
        for index, key in enumerate(self._keys):
            if key not in self._cached_vectors:
                missing.setdefault(key, index)
        if not 0 < len(missing) < len(self._keys):
            return body
        self._missing_indexes = list(missing.values())
        if self._cached_vectors:
            self.outcome = "partial"
        return select_inputs(body, self._missing_indexes)

    def disable_splitting(self) -> None:
        """Send every input upstream from now on, and use no cached vector."""
        self._may_split = False
        self._parsed_response = None
        self._missing_indexes = None
        self._cached_vectors = {}
        if self.outcome == "partial":
            self.outcome = "miss"

    async def merge_response(
        self, response: UpstreamResponse, decoded_body: Json | None, attempts: Sequence[Attempt]
    ) -> MergeResult:
        body, sent_keys = response.body or b"", self._sent_keys
        is_error = response.uncacheable_reason == "error" and b'"embedding"' not in body
        if is_error or not (self.needs_merge and 200 <= response.status < 300):
            return MergeResult()
        try:
            parsed = await self._parse_response(body, decoded_body)
        except MissingVectorsError as error:
            return _build_bad_gateway_result(str(error))
        if self._missing_indexes is None:
            return MergeResult()
        if parsed is None and response.uncacheable_reason == "cut":
            return _build_bad_gateway_result("The provider's response ended early.")
        if parsed is None or not self._is_compatible(parsed, response, attempts):
            self.disable_splitting()
            return MergeResult(must_resend=True)
        self._costs |= zip(sent_keys, self._split_attempt_cost(attempts), strict=True)
        arguments = (parsed, sent_keys, self._cached_vectors, self._keys)
        return MergeResult(await self._run_function(build_merged_response, *arguments))

    def record_input_counts(self, record: RequestRecord) -> None:
        if self.outcome == "bypass" and self.would_hit is None:
            return
        reused_keys = self._keys
        if self.would_hit is False:
            reused_keys = [key for key in self._keys if key in self._cached_vectors]
        elif self.outcome in ("miss", "partial"):
            sent_indexes = set(self._sent_indexes)
            reused_keys = [key for index, key in enumerate(self._keys) if index not in sent_indexes]
        record.inputs, record.inputs_reused = len(self._keys), len(reused_keys)
        if costs := [cost for cost in map(self._costs.get, reused_keys) if cost is not None]:
            record.reused_usd = to_usd(sum(costs))

    @property
    def _sent_indexes(self) -> Sequence[int]:
        return self._missing_indexes or range(len(self._keys))

    @property
    def _sent_keys(self) -> list[CacheKey]:
        return [self._keys[index] for index in self._sent_indexes]

    async def _build_keys(self) -> None:
        if not self._keys:
            scope, ignore = self.services.key_scope, self.policy.ignore
            shared_key = build_cache_key(scope, self.info, ignore, with_prompt=False)
            if self._batch.is_large:
                self._keys = await self._run_function(self._batch.build_keys, shared_key)
            else:
                self._keys = self._batch.build_keys(shared_key)

    async def _enable_storing(self) -> None:
        await self._build_keys()
        await super()._enable_storing()
        self.max_response_bytes = MAX_RESPONSE_BYTES

    async def _read_vectors(self) -> list[VectorOrigin]:
        """Keep the vectors that may be served together, and return their origins."""
        await self._build_keys()
        services, keys = self.services, list(dict.fromkeys(self._keys))
        self._cached_vectors = {}
        values = await services.store.get_vectors([key.name for key in keys])
        stored_count = len(values) - values.count(None)
        if not stored_count:
            return []
        vectors = await self._run_function(unpack_vectors, keys, values)
        if len(vectors) < stored_count:
            services.counters.record_error("entry_damaged", "it is treated as a miss")
        packed_origins = {vector.origin for vector in vectors.values()}
        origins = {packed: decode_origin(packed) for packed in packed_origins}
        now = services.clock()
        usable = [each for each in origins.values() if self._get_remaining_ttl(each.entry, now) > 0]
        if not usable:
            return []
        # An alias may have moved to another model, so only the newest vector space is used.
        self._vector_space = max(usable, key=lambda origin: origin.entry.stored_at).vector_space
        usable = [origin for origin in usable if origin.vector_space == self._vector_space]
        entry_ids = {origin.entry.id for origin in usable}
        self._cached_vectors = {
            key: vector
            for key, vector in vectors.items()
            if origins[vector.origin].entry.id in entry_ids
        }
        self._costs = {key: vector.cost for key, vector in self._cached_vectors.items()}
        return usable

    def _is_compatible(
        self, parsed: EmbeddingsResponse, response: UpstreamResponse, attempts: Sequence[Attempt]
    ) -> bool:
        if not self._cached_vectors:
            return True
        if parsed.vector_space != self._vector_space or response.uncacheable_reason == "fallback":
            return False
        if parse_cache_directives(response.headers).rejection_reason == "fallback":
            return False
        return self._is_from_requested_model(response.model, attempts)

    def _split_attempt_cost(self, attempts: Sequence[Attempt]) -> list[int | None]:
        """Return one share for each input that went upstream."""
        lengths = [self._batch.lengths[index] for index in self._sent_indexes]
        cost_usd = attempts[-1].record.cost_usd if attempts else None
        if cost_usd is None:
            return [None] * len(lengths)
        return list(split_cost(to_nanos(cost_usd), lengths))

    def _get_max_body_size(self) -> int:
        """The entry size limit applies to each vector."""
        return self.services.settings.cache_max_entry_bytes * len(self._sent_indexes)

    async def _write_entry(
        self,
        response: UpstreamResponse,
        directives: ResponseCacheDirectives,
        attempts: Sequence[Attempt],
        generation: bytes,
    ) -> str | None:
        keys, body = self._sent_keys, response.body or b""
        try:
            parsed = await self._parse_response(body)
            self._parsed_response = None
        except MissingVectorsError:
            return "incomplete"
        if parsed is None:
            return "unreadable_answer"
        entry = self._build_entry(replace(response, body=encode_envelope(parsed)), directives)
        origin = VectorOrigin(entry, parsed.vector_space, hash_keys(keys))
        items = [{}] * len(keys) if self.services.is_observe_mode else parsed.items
        costs = self._split_attempt_cost(attempts)
        values = await self._run_function(pack_vectors, keys, items, costs, origin)
        is_stored = await self.services.store.put_vectors(
            values,
            self.info.caller.tenant or "",
            entry.expires_at - entry.stored_at,
            generation,
            response_models=get_response_models(response, attempts),
        )
        if not is_stored:
            return "purged"
        self._record_entry(entry, sum(map(len, values.values())), attempts)
        return None

    async def _parse_response(
        self, body: bytes, decoded_body: Json | None = None
    ) -> EmbeddingsResponse | None:
        """Parse `body` only once for the merge and the write."""
        if self._parsed_response is None or self._parsed_response[0] is not body:
            arguments = (body, len(self._sent_indexes), get_document(decoded_body))
            parsed = await self._run_function(parse_embeddings_response, *arguments)
            self._parsed_response = (body, parsed)
        return self._parsed_response[1]

    async def _run_function(self, function: Callable[..., T], *arguments: Any) -> T:
        if len(self._batch.lengths) > _MAX_INLINE_INPUTS:
            return await run_in_thread(function, *arguments, pool=self.services.executor)
        return function(*arguments)


def _build_bad_gateway_result(message: str) -> MergeResult:
    return MergeResult(error=Refused(message, code="incomplete_answer", status=502))
