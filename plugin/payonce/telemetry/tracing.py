"""Records requests and attempts as spans, if the host has configured OpenTelemetry."""

import sys
from collections.abc import Callable
from typing import Any

from payonce.ledger.records import AttemptRecord, RequestRecord
from payonce.utils.log import log

TRACE_MODULE = "opentelemetry.trace"


class SpanRecorder:
    """Does not import OpenTelemetry until the host has imported it."""

    def __init__(self) -> None:
        self._emit: Callable[[Any, AttemptRecord | RequestRecord], None] | None = None

    def get_current_span(self) -> object | None:
        """Return the host's span, as `parent` for `record_span`. None if tracing is off."""
        trace = sys.modules.get(TRACE_MODULE)
        if trace is None:
            return None
        if self._emit is None and not self._attach_provider(trace):
            return None
        parent: object = trace.get_current_span()
        return parent

    def record_span(self, parent: object, record: AttemptRecord | RequestRecord) -> None:
        """Thread-safe. `parent` may also be a span that the host passed explicitly."""
        if self._emit is None:
            return
        try:
            self._emit(parent, record)
        except Exception:
            # The host's span processors run in this call, and must not fail a request.
            log.debug("a span could not be recorded", exc_info=True)

    def _attach_provider(self, trace: Any) -> bool:
        try:
            provider = trace.get_tracer_provider()
            if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
                return False
        except AttributeError:
            # Another thread has only partly imported `opentelemetry.trace`.
            return False
        from payonce.telemetry.spans import SpanWriter

        self._emit = SpanWriter(provider).emit_span
        return True
