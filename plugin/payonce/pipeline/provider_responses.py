"""Metadata about the responses, jobs and files that a provider stores, shared by all workers."""

from contextlib import suppress
from typing import NamedTuple

import msgspec

from payonce.cache.store import CacheStore
from payonce.formats.batches import MAX_FILES, get_inline_requests, get_input_file_ids
from payonce.formats.values import Json
from payonce.ledger.digests import KeyedDigests
from payonce.ledger.records import AttemptRecord
from payonce.pipeline.costing import CostCalculator, DeferredPricing
from payonce.pricing.batches import BatchSize
from payonce.telemetry.counters import MetricCounters
from payonce.utils.errors import StoreError

_HISTORY_TTL = 86400
# Providers keep a batch's results for about a month.
_JOB_TTL = 30 * 86400


class BatchInput(NamedTuple):
    """The uploaded files of a batch. `is_complete` is False if some input was never seen."""

    files: list[BatchSize]
    is_complete: bool


class PendingJob(NamedTuple):
    record: AttemptRecord
    pricing: DeferredPricing


class ProviderMetadata:
    """Each item is keyed by the provider's id. A store error reads as a missing item."""

    def __init__(self, store: CacheStore, digests: KeyedDigests, counters: MetricCounters) -> None:
        self._store = store
        self._digests = digests
        self._counters = counters

    async def record_history(self, record: AttemptRecord) -> None:
        """A later request that continues this response pays for its tokens as input."""
        if record.input_tokens is not None and record.output_tokens is not None:
            value = b"%d" % (record.input_tokens + record.output_tokens)
            await self._set_item("history", record.provider_response_id or "", value, _HISTORY_TTL)

    async def get_history_tokens(self, response_id: str) -> int | None:
        value = await self._get_item("history", response_id)
        return int(value) if value else None

    async def record_job(self, record: AttemptRecord, calculator: CostCalculator) -> None:
        """A background job reports its usage to a later poll, possibly in another worker."""
        job = PendingJob(record, calculator.build_deferred_pricing())
        value = msgspec.json.encode(job, enc_hook=str)
        await self._set_item("job", record.provider_response_id or "", value, _JOB_TTL)

    async def has_job(self, response_id: str) -> bool:
        return bool(await self._get_item("job", response_id))

    async def get_job(self, response_id: str) -> PendingJob | None:
        value = await self._get_item("job", response_id)
        return msgspec.json.decode(value, type=PendingJob) if value else None

    async def delete_job(self, response_id: str) -> None:
        await self._set_item("job", response_id, b"", 1)

    async def record_batch_file(self, file_id: str, size: BatchSize) -> None:
        """A request that creates a batch contains only the id of its input file."""
        await self._set_item("file", file_id, msgspec.json.encode(size), _JOB_TTL)

    async def get_batch_file_size(self, file_id: str) -> BatchSize | None:
        value = await self._get_item("file", file_id)
        return msgspec.json.decode(value, type=BatchSize) if value else None

    async def load_batch_input(self, body: Json) -> BatchInput:
        sizes = [await self.get_batch_file_size(file_id) for file_id in get_input_file_ids(body)]
        files = [size for size in sizes if size is not None]
        has_input = bool(files or get_inline_requests(body))
        return BatchInput(files, is_complete=has_input and len(files) == len(sizes) <= MAX_FILES)

    def _build_key(self, kind: str, item_id: str) -> str:
        return f"{kind}:{self._digests.compute_fingerprint(item_id.encode(errors='replace'))}"

    async def _set_item(self, kind: str, item_id: str, value: bytes, ttl: float) -> None:
        try:
            await self._store.set_metadata(self._build_key(kind, item_id), value, ttl)
        except StoreError as error:
            self._counters.record_error(error.error_code, error)

    async def _get_item(self, kind: str, item_id: str) -> bytes | None:
        with suppress(StoreError):
            return await self._store.get_metadata(self._build_key(kind, item_id))
        return None
