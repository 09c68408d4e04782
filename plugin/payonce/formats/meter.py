"""Incremental parsing of a response body: its usage, its finish reason and an optional copy."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

from payonce.formats.base import ApiFormat
from payonce.formats.error_billing import classify_error_billing, parse_error_fields
from payonce.formats.framing import MAX_EVENT_BYTES, StreamEvent, StreamFraming, StreamFramingError
from payonce.formats.openai_chat import is_usage_only
from payonce.formats.parse_state import FinishReason, ResponseParseState
from payonce.formats.tokens import estimate_token_count
from payonce.formats.usage import TokenUsage, apply_billing_headers, parse_billing_headers
from payonce.formats.values import Json, as_dict, as_str, normalize_json

MAX_RESPONSE_BYTES = 256 << 20
READABLE_ENCODINGS = ("identity", "gzip", "deflate")

_FRAMING_PREFIX_BYTES = 16
_MAX_ID_LENGTH = 2048
# `normalize_json` is slow, and runs on the event loop.
_MAX_NORMALIZED_BYTES = 1 << 20
_DECOMPRESSION_STEP = 1 << 20
# A stream of one repeated event has a ratio of about 200, a decompression bomb of 1,000.
_MAX_COMPRESSION_RATIO = 500
# `state.output` is counted and released after this many stream bytes.
_OUTPUT_COUNT_INTERVAL = 1 << 18
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_LF, _CR = b"\n\r"
_NO_USAGE = TokenUsage()
# In descending severity.
_FAILURES: tuple[FinishReason, ...] = ("error", "refused", "truncated", "incomplete", "media")


def is_accepted(status: int | None, uncacheable_reason: str | None) -> bool:
    """Whether the client received a complete, usable response, even if it is not cacheable."""
    return (
        status is not None
        and 200 <= status < 300
        and uncacheable_reason in (None, "tool_call", "media", "fallback")
    )


class ResponseMeter:
    """Retains one event, plus at most `buffer_limit` bytes of the decompressed body."""

    def __init__(
        self,
        api_format: ApiFormat,
        encoding: str = "",
        *,
        buffer_limit: int = 0,
        hide_usage: bool = False,
    ) -> None:
        self.api_format = api_format
        self.state = ResponseParseState()
        encoding = encoding.strip().lower() or "identity"
        self._is_unreadable = encoding not in READABLE_ENCODINGS
        self._decompressor = None if encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB)
        # If true, the client must receive the results of `feed` and `end`, not the original bytes.
        self.rewrites = hide_usage and not self._is_unreadable
        self._decompression_quota = 2 * _DECOMPRESSION_STEP
        self._framing: StreamFraming | None = None
        self._document_chunks: list[bytes] = []
        self._document_size = 0
        self._is_document = False
        self._buffer_capacity = buffer_limit
        self._buffer: list[bytes] = []
        # The result of `decode_response` for `body`, if that is one JSON document.
        self.decoded_body: Json | None = None
        self._is_closed = False
        self._has_malformed_json = False
        self._uncounted_bytes = 0
        self._first_error: Json = {}
        # The bytes before the JSON of the latest event, if that was a complete text event.
        self._text_event_prefix = b""

    def read_headers(self, headers: Iterable[tuple[bytes, bytes]]) -> None:
        """Call with the response headers, before `feed`."""
        self.state.billing_headers = parse_billing_headers(headers)

    def feed(self, chunk: bytes) -> bytes:
        if self._decompressor is None:
            return chunk if self.feed_text_event(chunk) else self._read_chunk(chunk)
        if self._is_unreadable and not self.rewrites:
            return b""
        try:
            outputs = map(self._read_chunk, self._decompress_chunk(chunk))
            return b"".join([output for output in outputs if self.rewrites])
        except zlib.error:
            self._is_unreadable = True
            if self.rewrites:
                # The remainder cannot be sent, so the client must see an aborted response.
                raise
            return b""

    def feed_text_event(self, chunk: bytes) -> bool:
        """Fast path of `feed`, for one text event that is framed like the previous event.

        Such a chunk is forwarded unchanged. Any other returns False and changes nothing.
        """
        prefix = self._text_event_prefix
        if not (prefix and chunk.startswith(prefix) and chunk.endswith(b"\n\n")):
            return False
        data = chunk[len(prefix) : -2]
        if _LF in data or _CR in data or not self.api_format.read_text_event(data, self.state):
            return False
        self._uncounted_bytes += len(chunk)
        if self._uncounted_bytes > _OUTPUT_COUNT_INTERVAL:
            # The next chunk goes through `_read_chunk`, which counts the output.
            self._text_event_prefix = b""
        if self._buffer_capacity >= 0:
            self._append_to_buffer(chunk)
        return True

    def end(self) -> bytes:
        """Call when the transport reports the end of the body."""
        self._is_closed = True
        if self._is_unreadable:
            return b""
        if self._framing is None:
            document = b"".join(self._document_chunks)
            self._document_chunks = []
            response = self._parse_json(document)
            if response is not None:
                self.api_format.read_response(response, self.state)
                # A normalized `response` differs from `document`, so it must not be merged.
                if self._buffer and not self._has_malformed_json:
                    self._buffer, self.decoded_body = [document], response
            return b""
        try:
            output = self._read_events(self._framing.finish())
        except StreamFramingError:
            self._is_unreadable = True
            return b""
        if (self.api_format.terminates_on_close and self._are_choices_finished) or (
            self._may_omit_done and self.state.raw_usage
        ):
            self.state.terminal = True
        return self._append_to_buffer(output) if self.rewrites else b""

    @property
    def finished(self) -> bool:
        """Whether the response is complete. Until then, reported usage is a running count."""
        if self._is_unreadable:
            return False
        return self.state.terminal or (self._is_closed and self._may_omit_done)

    @property
    def usage(self) -> TokenUsage | None:
        if not self.finished or self.state.is_running:
            return None
        return self.running_usage

    @property
    def running_usage(self) -> TokenUsage | None:
        """The usage reported so far, which may be too low unless `finished` is true."""
        state = self.state
        usage = self.api_format.get_total_usage(state) if state.raw_usage else _NO_USAGE
        if state.billing_headers:
            usage = apply_billing_headers(usage, state.billing_headers)
        return None if usage.is_empty else usage

    @property
    def billed_model(self) -> str:
        return self.state.billing_headers.get("model") or self.state.model

    @property
    def observed_output_tokens(self) -> int:
        """An upper estimate of the text, reasoning, tool arguments and media received so far."""
        if self._is_document and self._document_chunks:
            # A partial document cannot be parsed, so all of it counts as text.
            return estimate_token_count(b"".join(self._document_chunks)).at_most
        return self.state.count_output_tokens()

    @property
    def failed_before_output(self) -> bool:
        """Whether a 200 response contains an unbilled error before any output or usage."""
        if self._is_unreadable or self._has_malformed_json:
            return False
        if "error" not in self.state.finish_reasons or self.observed_output_tokens:
            return False
        reported = self.running_usage
        if reported and (reported.input_tokens or reported.output_tokens):
            return False
        return classify_error_billing(200, parse_error_fields(200, self._first_error)) != "billed"

    @property
    def uncacheable_reason(self) -> str | None:
        state = self.state
        if self._is_unreadable:
            return "unreadable_answer"
        for reason in _FAILURES:
            if reason in state.finish_reasons:
                return reason
        if not state.terminal:
            return "unreadable_answer" if self._is_document and self._is_closed else "cut"
        if self._has_malformed_json:
            return "unreadable_answer"
        if "tool_call" in state.finish_reasons:
            return "tool_call"
        if not state.has_content:
            return "empty"
        if not self._are_choices_finished:
            return "incomplete"
        return "fallback" if state.fell_back else None

    @property
    def is_stream(self) -> bool:
        return self._framing is not None

    @property
    def is_buffer_exceeded(self) -> bool:
        return self._buffer_capacity < 0

    @property
    def body(self) -> bytes | None:
        """The decompressed body that the client received, or None if above `buffer_limit`."""
        return b"".join(self._buffer) if self._buffer_capacity >= 0 else None

    @property
    def _are_choices_finished(self) -> bool:
        return bool(self.state.finish_reasons) and not self.state.unfinished_choices

    @property
    def _may_omit_done(self) -> bool:
        """Some servers close a stream after its finish reason, without `[DONE]`."""
        has_error = self._has_malformed_json or "error" in self.state.finish_reasons
        return (
            self.api_format.requires_include_usage and self._are_choices_finished and not has_error
        )

    def _decompress_chunk(self, chunk: bytes) -> Iterator[bytes]:
        assert self._decompressor is not None
        while self._decompression_quota > 0:
            output = self._decompressor.decompress(chunk, _DECOMPRESSION_STEP)
            tail = self._decompressor.unconsumed_tail
            consumed_bytes = len(chunk) - len(tail)
            self._decompression_quota += consumed_bytes * _MAX_COMPRESSION_RATIO - len(output)
            if not output:
                return
            yield output
            chunk = tail
        raise zlib.error(f"the response's compression ratio exceeds {_MAX_COMPRESSION_RATIO}")

    def _read_chunk(self, chunk: bytes) -> bytes:
        if self._is_unreadable:
            return chunk
        if self._framing is None:
            self._document_chunks.append(chunk)
            self._document_size += len(chunk)
            if not self._is_document and (start := chunk.lstrip()[:_FRAMING_PREFIX_BYTES]):
                self._framing = self.api_format.select_framing(start)
                self._is_document = self._framing is None
            if self._framing is None:
                if self._document_size > MAX_RESPONSE_BYTES:
                    self._is_unreadable = True
                    self._document_chunks = []
                return self._append_to_buffer(chunk)
            # Earlier chunks were whitespace, which has already been returned.
            self._document_chunks = []
        framing = self._framing
        self._uncounted_bytes += len(chunk)
        if self._uncounted_bytes > _OUTPUT_COUNT_INTERVAL:
            self.state.count_output_tokens()
            self._uncounted_bytes = 0
        try:
            output = self._read_events(framing.feed(chunk))
            self._is_unreadable = len(framing.pending) > MAX_EVENT_BYTES
        except StreamFramingError:
            output = b""
            self._is_unreadable = True
        if self._is_unreadable:
            output += framing.pending
            framing.pending.clear()
        if self._is_unreadable or framing.pending or self._decompressor:
            self._text_event_prefix = b""
        return self._append_to_buffer(output if self.rewrites else chunk)

    def _read_events(self, events: list[StreamEvent]) -> bytes:
        api_format, state = self.api_format, self.state
        forwarded = []
        is_text: object = False
        for event in events:
            data = event.data
            if event.is_error:
                state.finish_reasons.add("error")
            # `read_text_event` ignores the model and the id, so both must be known already.
            is_text = state.model and state.response_id and api_format.read_text_event(data, state)
            if data == b"[DONE]":
                api_format.read_done(state)
            elif not is_text and data and (parsed := self._parse_json(data)) is not None:
                api_format.read_event(parsed, state)
                if self.rewrites and is_usage_only(parsed):
                    continue
            if self.rewrites:
                forwarded.append(event.raw)
        self._text_event_prefix = b""
        if is_text and event.raw.endswith(data + b"\n\n"):
            self._text_event_prefix = event.raw[: -len(data) - 2]
        return b"".join(forwarded)

    def _parse_json(self, document: bytes) -> Json | None:
        try:
            parsed = self.api_format.decode_response(document)
        except (ValueError, RecursionError):
            # Its usage may still be readable, but the response is not stored.
            parsed, self._has_malformed_json = None, True
            if len(document) <= _MAX_NORMALIZED_BYTES:
                with suppress(ValueError, RecursionError):
                    parsed = self.api_format.decode_response(normalize_json(document))
        if not isinstance(parsed, dict):
            self._has_malformed_json = True
            return None
        state = self.state
        if parsed.get("error") or parsed.get("type") in ("error", "response.failed"):
            state.finish_reasons.add("error")
            self._first_error = self._first_error or parsed
        if not (state.model and state.response_id):
            inner = parsed.get("message") or parsed.get("response") or parsed.get("interaction")
            source = as_dict(inner) or parsed
            state.model = state.model or as_str(source.get("model") or source.get("modelVersion"))
            response_id = as_str(source.get("id") or source.get("responseId"))
            state.response_id = state.response_id or response_id[:_MAX_ID_LENGTH]
        return parsed

    def _append_to_buffer(self, chunk: bytes) -> bytes:
        if self._buffer_capacity >= 0:
            self._buffer_capacity -= len(chunk)
            self._buffer.append(chunk)
            if self._buffer_capacity < 0:
                self._buffer.clear()
        return chunk
