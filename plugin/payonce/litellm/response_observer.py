"""Meters one HTTP response from the provider's original bytes.

LiteLLM's results lose information: missing usage becomes zeros or an estimate, and an unknown
finish reason becomes `stop`.
"""

import re
import weakref
from collections.abc import Generator, Mapping
from typing import Any

from payonce.formats import API_FORMATS, resolve_endpoint
from payonce.formats.base import ApiFormat
from payonce.formats.meter import ResponseMeter
from payonce.formats.usage import (
    TokenUsage,
    encode_headers,
    get_header_counters,
    parse_billing_headers,
)
from payonce.formats.values import sum_counts
from payonce.pipeline import failures
from payonce.pipeline.attempt import ERROR_BYTES, Attempt

_COUNTER = re.compile(rb'"\w{0,40}(?:[Tt]oken|[Cc]ount|units)\w{0,40}" ?: ?(\d{1,12})')
_EXCERPT_BYTES = 4096


def resolve_api_format(path: str) -> ApiFormat | None:
    endpoint = resolve_endpoint(path)
    if endpoint:
        return endpoint.api_format
    return API_FORMATS["anthropic_messages"] if path.endswith("/messages") else None


class ResponseObserver:
    """Finishes `attempt`, unless `waits_for_cost` defers that until LiteLLM reports a cost.

    If `api_format` is None, only excerpts of the body are retained, for `verify_usage`.
    """

    def __init__(
        self, attempt: Attempt, api_format: ApiFormat | None, *, waits_for_cost: bool
    ) -> None:
        self.connect_error: BaseException | None = None
        self._attempt = attempt
        self._api_format = api_format
        self._waits_for_cost = waits_for_cost
        self._reader: weakref.ref[Generator[bytes, None, None]] | None = None
        self._is_error = False
        self._error_body = b""
        self._error_type = ""
        self._body_excerpt = b""
        self._previous_parts_count = 0
        # The sum over all parts of an embeddings call, where a header counts the input.
        self._header_input_tokens: int | None = None

    @property
    def is_batch_part(self) -> bool:
        """Some embedding APIs take one input per request, so a POST after a 200 is no retry."""
        return self._attempt.is_open and self._attempt.status == 200 and not self._api_format

    @property
    def has_finish_reason(self) -> bool:
        meter = self._attempt.meter
        return bool(meter and meter.state.finish_reasons and self._attempt.is_open)

    def start_next_part(self) -> None:
        self._previous_parts_count = self._total_count
        self._body_excerpt = b""

    def set_reader(self, reader: Generator[bytes, None, None]) -> None:
        self._reader = weakref.ref(reader)

    def close_reader(self) -> None:
        """Close a sync stream, which LiteLLM may stop reading just before its end."""
        reader: Any = self._reader and self._reader()
        if reader is not None and not reader.gi_running:
            reader.close()

    def on_headers(self, status: int, headers: Mapping[str, str]) -> None:
        attempt = self._attempt
        self._is_error = not 200 <= status < 300
        if self._is_error:
            self._error_type = failures.get_error_type(headers)
        if self._api_format is None and attempt.api_format.service == "embedding":
            counters = get_header_counters(parse_billing_headers(encode_headers(headers)))
            input_tokens = counters.get("inputTokenCount")
            self._header_input_tokens = sum_counts(self._header_input_tokens, input_tokens)
        # A failed part must not release the reservation, because earlier parts were billed.
        if attempt.status is not None:
            return
        meter = None
        if self._api_format and not self._is_error:
            meter = ResponseMeter(self._api_format)
            meter.read_headers(encode_headers(headers))
        provider_family = self._api_format.provider_family if self._api_format else None
        attempt.set_response(status, meter, provider_family=provider_family)

    async def on_chunk(self, chunk: bytes) -> None:
        meter = self._attempt.meter
        if self._is_error:
            self._error_body = (self._error_body + chunk)[:ERROR_BYTES]
        elif meter is None:
            rest = chunk[_EXCERPT_BYTES:][-_EXCERPT_BYTES:]
            self._body_excerpt = (
                self._body_excerpt[-_EXCERPT_BYTES:] + chunk[:_EXCERPT_BYTES] + rest
            )
        else:
            meter.feed(chunk)
            # SDKs stop reading at the last event.
            if meter.finished and not self._waits_for_cost:
                await self._attempt.finish()

    async def on_end(self) -> None:
        attempt = self._attempt
        if self._is_error:
            error_class = "part_failed" if attempt.status == 200 else None
            failure = failures.ClassifiedError(
                error_class, attempt.status, self._error_body, self._error_type
            )
            await attempt.finish(failure)
        elif attempt.meter:
            attempt.meter.end()
            if not self._waits_for_cost:
                await attempt.finish()

    async def on_error(self, error: BaseException) -> None:
        attempt = self._attempt
        if isinstance(error, GeneratorExit) and self._is_output_complete:
            await self.on_end()
        elif not isinstance(error, Exception):
            attempt.abandon(error)
        elif (
            attempt.status is None and failures.classify_exception(error)[0] == failures.NEVER_SENT
        ):
            # The attempt stays open, because a reconnection is part of the same attempt.
            self.connect_error = error
        else:
            await attempt.finish(error)

    def verify_usage(self, usage: TokenUsage | None) -> TokenUsage | None:
        """Return LiteLLM's `usage` only if each count also appears in the provider's response."""
        if self._header_input_tokens:
            return TokenUsage(input_tokens=self._header_input_tokens)
        if usage is None or usage.cache_write_tokens:
            return None
        counts = {}
        for name in ("input_tokens", "output_tokens", "cache_read_tokens", "search_units"):
            if getattr(usage, name):
                counts[name] = getattr(usage, name)
        reported = set(map(int, _COUNTER.findall(self._body_excerpt)))
        if self._previous_parts_count:
            reported = {self._total_count}
        if not counts or not reported.issuperset(counts.values()):
            return None
        return TokenUsage(**counts)

    @property
    def _is_output_complete(self) -> bool:
        """In a format with no terminal event, LiteLLM may stop reading at the finish reason."""
        meter = self._attempt.meter
        return bool(meter and meter.api_format.terminates_on_close and meter.state.finish_reasons)

    @property
    def _total_count(self) -> int:
        return self._previous_parts_count + sum(map(int, _COUNTER.findall(self._body_excerpt)))
