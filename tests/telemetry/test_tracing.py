"""Spans, as the real OpenTelemetry SDK exports them."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from payonce.ledger.records import AttemptRecord, RequestRecord
from payonce.telemetry.tracing import SpanRecorder
from tests.asgi.harness import AppHarness
from tests.support import build_chat_body

sdk = pytest.importorskip("opentelemetry.sdk.trace", reason="the OpenTelemetry SDK is missing")
from opentelemetry import trace  # noqa: E402
from opentelemetry.sdk.trace.export import SimpleSpanProcessor  # noqa: E402
from opentelemetry.sdk.trace.export.in_memory_span_exporter import (  # noqa: E402
    InMemorySpanExporter,
)

NOON = "2031-03-01T12:00:00.000Z"
NOON_NANOS = 1930132800 * 10**9
ATTEMPT = AttemptRecord(
    time=NOON,
    attempt_id="a",
    request_id="r",
    tenant="digest",
    provider="bedrock",
    endpoint_family="bedrock_converse",
    model_id="nova",
    latency_ms=250,
    input_tokens=10,
    output_tokens=0,
    cost_usd="0.25",
    settlement_state="settled",
)


@pytest.fixture
def exporter(monkeypatch):
    """The global tracer provider can be set only once, so patch it instead."""
    exporter = InMemorySpanExporter()
    provider = sdk.TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter


def test_an_attempt_is_a_child_of_the_hosts_span_even_from_another_thread(exporter):
    tracing = SpanRecorder()
    with trace.get_tracer("host").start_as_current_span("POST") as host:
        parent = tracing.get_current_span()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tracing.record_span, parent, ATTEMPT).result()
    _, span = exporter.get_finished_spans()
    assert (span.name, span.kind) == ("chat nova", trace.SpanKind.CLIENT)
    assert span.parent == host.get_span_context()
    assert (span.start_time, span.end_time) == (NOON_NANOS, NOON_NANOS + 250_000_000)
    assert dict(span.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "aws.bedrock",
        "gen_ai.request.model": "nova",
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 0,
        "payonce.request_id": "r",
        "payonce.attempt_id": "a",
        "payonce.route_attempt": 1,
        "payonce.settlement_state": "settled",
        "payonce.cost_usd": 0.25,
    }


def test_middleware_spans_contain_no_content_or_name(exporter, tmp_path):
    harness = AppHarness(tmp_path, auth_header="x-tenant")
    harness.provider.script(text="private answer")

    async def post_in_span():
        with trace.get_tracer("host").start_as_current_span("POST"):
            body = build_chat_body("private prompt", user="private-user")
            await harness.post(body, key="private-key", headers={"x-tenant": "private-name"})

    asyncio.run(post_in_span())
    asyncio.run(post_in_span())
    attempt, miss, first, hit, second = spans = exporter.get_finished_spans()
    assert attempt.parent == miss.parent == first.context and hit.parent == second.context
    assert [span.attributes["payonce.outcome"] for span in (miss, hit)] == ["miss", "hit"]
    assert attempt.attributes["gen_ai.usage.output_tokens"] == harness.attempt["output_tokens"]
    written = "".join(span.to_json() for span in spans)
    assert "private" not in written and harness.attempt["tenant"] not in written


def test_a_refusal_is_an_error_span_that_ends_at_the_record_time(exporter):
    tracing = SpanRecorder()
    refused = RequestRecord(
        time=NOON,
        request_id="r",
        outcome="refused",
        reason="budget_exceeded",
        latency_ms=2,
        endpoint_family="openai_embeddings",
    )
    parent = tracing.get_current_span()
    with trace.get_tracer("host").start_as_current_span("another request"):
        tracing.record_span(parent, refused)
    span, _ = exporter.get_finished_spans()
    assert (span.name, span.parent, span.end_time) == ("payonce embeddings", None, NOON_NANOS)
    assert span.status.status_code == trace.StatusCode.ERROR
    assert span.attributes["error.type"] == "budget_exceeded"


def test_a_span_processor_that_raises_fails_no_request(exporter):
    ended = []

    class FailingSpanProcessor(sdk.SpanProcessor):
        def on_end(self, span):
            ended.append(span.name)
            raise RuntimeError

    trace.get_tracer_provider().add_span_processor(FailingSpanProcessor())
    tracing = SpanRecorder()
    tracing.record_span(tracing.get_current_span(), ATTEMPT)
    assert ended == ["chat nova"]


@pytest.mark.slow
def test_opentelemetry_is_not_imported_before_the_host_configures_it():
    script = """
import sys
from payonce.telemetry.tracing import SpanRecorder
tracing = SpanRecorder()
assert tracing.get_current_span() is None
assert not [name for name in sys.modules if name.startswith(("opentelemetry", "psycopg"))]
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
assert tracing.get_current_span() is None
trace.set_tracer_provider(TracerProvider())
assert tracing.get_current_span() is not None
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_cache_writes_use_the_current_attribute_name(exporter):
    tracing = SpanRecorder()
    with trace.get_tracer("host").start_as_current_span("POST"):
        tracing.record_span(
            tracing.get_current_span(), msgspec.structs.replace(ATTEMPT, cache_write_tokens=7)
        )
    span, _ = exporter.get_finished_spans()
    assert span.attributes["gen_ai.usage.cache_write.input_tokens"] == 7
