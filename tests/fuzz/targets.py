"""Each target yields its generated input, then raises if a parser violates an invariant."""

import json
import re
import zlib
from contextlib import suppress
from itertools import pairwise

import msgspec

from payonce.cache.controls import NO_CONTROLS, merge_header_controls
from payonce.cache.headers import HeaderClassifier, hash_credentials
from payonce.config.header_names import CONTROL_HEADERS
from payonce.config.policy import Policy, PromptCachePolicy
from payonce.config.settings import Settings
from payonce.fallback.conversations import build_outline
from payonce.fallback.hints import add_breakpoints
from payonce.fallback.target import adapt_body_for_target
from payonce.formats import resolve_endpoint
from payonce.formats.meter import ResponseMeter
from payonce.formats.values import InvalidBodyError, decode_request_json
from payonce.pipeline.parsing import parse_body
from payonce.pricing.batches import estimate_batch
from payonce.pricing.cost import calculate_cost
from payonce.pricing.estimate import estimate_request_cost
from payonce.pricing.prices import PriceResolver, PriceTable
from payonce.testing.calls import parse_call
from payonce.testing.mock_response import build_response
from payonce.testing.prompt_cache import MockPromptCache
from payonce.testing.replies import render_reply
from payonce.testing.scripts import MockBehaviour
from payonce.utils.errors import ConfigError
from payonce.utils.money import to_nanos
from tests.fuzz.mutations import mutate_bytes, mutate_json

TEXT = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
THOUGHT = {"type": "thinking", "thinking": "Hm", "signature": "c2ln"}
TURNS = [{"role": "system", "content": [TEXT, IMAGE]}, {"role": "assistant", "content": [THOUGHT]}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {}}}}}]
GEMINI = {
    "contents": [{"parts": [{"text": "Hi"}, {"inlineData": {"mimeType": "a/b", "data": "AA"}}]}],
    "generationConfig": {"temperature": 0, "maxOutputTokens": 9},
}
CONVERSE = {"messages": TURNS, "inferenceConfig": {"maxTokens": 9}, "toolConfig": {"tools": TOOLS}}
BODIES = {
    "/v1/chat/completions": {"messages": TURNS, "tools": TOOLS, "n": 1, "cache": {"ttl": 5}},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 9, "options": {"cacheSalt": ""}},
    "/v1/responses": {"input": TURNS, "tools": TOOLS, "instructions": "Be brief"},
    "/v1/embeddings": {"input": ["a", "b"]},
    "/v1/messages": {"messages": TURNS, "system": [TEXT], "tools": TOOLS, "max_tokens": 9},
    "/v1beta/models/m:generateContent": GEMINI,
    "/v1beta/models/m:streamGenerateContent": GEMINI,
    "/v1beta/interactions": {"input": [TEXT], "generation_config": {"temperature": 0}},
    "/model/m/converse": CONVERSE,
    "/model/m/converse-stream": CONVERSE,
    "/v2/rerank": {"query": "q", "documents": ["a", {"text": "b"}]},
}
MODELS = ("gpt-4o-mini", "claude-sonnet-4-5", "gemini-2.5-pro", "text-embedding-3-small", "none")
HEADER_VALUES = (b'max-age="5", no-cache', b"Bearer k", b"AWS4-X Credential=a/b", b"allow", b"12")
HEADER_NAMES = (
    *sorted(CONTROL_HEADERS),
    b"Authorization",
    b"content-length",
    b"openai-beta",
    b"api-key",
)
SETTINGS = {
    "cache_ttl": (b"90", b"1.5 h", b"7d"),
    "ledger_retention": (b"30 days",),
    "budget_total": (b"$1,500.25", b"1e3 USD", b"0.5"),
    "cache_max_bytes": (b"1.5GiB", b"100"),
    "budget_release_statuses": (b"400-407, 503",),
    "routes": (b"/a=rerank,/b=none",),
}

defaults = Settings()
prices = PriceResolver(Policy(), PriceTable(defaults))


def _build_response(random, *, stream):
    path = random.choice([*BODIES])
    body = {**BODIES[path], "stream": stream, "stream_options": {"include_usage": True}}
    call = parse_call(path, random.choice(("", "alt=sse")), {}, json.dumps(body).encode())
    finish = random.choice(("stop", "stop", "length", "refusal", "tool_call"))
    behaviour = MockBehaviour(
        finish=finish, reasoning="Hm", cache_read_tokens=3, cache_write_tokens=2
    )
    return resolve_endpoint(path).api_format, render_reply(
        build_response(call, behaviour, 1, MockPromptCache())
    ).chunks


def _mutate_inside(random, chunk):
    with suppress(AttributeError, ValueError):
        before, document, after = re.fullmatch(rb"([^{]*)(\{.*\})(\s*)", chunk, re.S).groups()
        return before + json.dumps(mutate_json(random, json.loads(document))).encode() + after
    return chunk


def _run_meter(api_format, chunks, **options):
    meter = ResponseMeter(api_format, buffer_limit=1 << 20, **options)
    for chunk in chunks:
        meter.feed(chunk)
    meter.end()
    return meter


def _check_usage(random, api_format, found):
    if found is None:
        return
    counters = [v for name, v in msgspec.structs.asdict(found).items() if name.endswith("tokens")]
    assert all(value is None or (type(value) is int and value >= 0) for value in counters)
    if price := prices.find_price(random.choice(MODELS)):
        cost = calculate_cost(
            found, price, prices, billed_output=api_format.service == "chat", at=0
        )
        assert cost is None or 0 <= cost < 2**63


def fuzz_streams(random):
    """Chunk boundaries and compression change neither the parse result nor the buffered body."""
    api_format, chunks = _build_response(random, stream=random.random() < 0.8)
    at = random.randrange(len(chunks))
    chunks[at] = _mutate_inside(random, chunks[at]) if chunks[at][:1] != b"\0" else chunks[at]
    data = mutate_bytes(random, b"".join(chunks)) if random.random() < 0.5 else b"".join(chunks)
    yield api_format.name, data
    unsplit = _run_meter(api_format, [data])
    assert unsplit.uncacheable_reason or unsplit.body == data
    _check_usage(random, api_format, unsplit.usage)
    msgspec.json.encode(unsplit.state.raw_usage)
    for encoding, wire in (("", data), ("gzip", zlib.compress(data, wbits=31))):
        cuts = sorted(random.randint(0, len(wire)) for _ in range(random.choice((1, 5, 200))))
        wire_chunks = [wire[a:b] for a, b in pairwise([0, *cuts, len(wire)])]
        split = _run_meter(api_format, wire_chunks, encoding=encoding)
        assert (split.uncacheable_reason, split.usage) == (
            unsplit.uncacheable_reason,
            unsplit.usage,
        )
        assert split.uncacheable_reason or split.body == data
    damaged = [mutate_bytes(random, wire)]
    _run_meter(api_format, damaged, encoding="gzip")
    with suppress(zlib.error):
        _run_meter(api_format, damaged, encoding="gzip", hide_usage=True)


def fuzz_usage(random):
    api_format, chunks = _build_response(random, stream=False)
    raw = _run_meter(api_format, chunks).state.raw_usage
    for _ in range(random.randint(1, 6)):
        raw = mutate_json(random, raw)
    yield api_format.name, raw
    if isinstance(raw, dict):
        _check_usage(random, api_format, api_format.parse_usage(raw))


def fuzz_requests(random):
    """A body is either rejected with a reason, or can be priced and adapted for a fallback."""
    endpoint = resolve_endpoint(random.choice([*BODIES]))
    body = {"model": "m", "temperature": 0, **BODIES[endpoint.path]}
    for _ in range(random.randint(1, 6)):
        body = mutate_json(random, body)
    raw = json.dumps(body).encode()
    raw = mutate_bytes(random, raw) if random.random() < 0.1 else raw
    yield endpoint.path, raw
    request, body = parse_body(endpoint, raw, defaults)
    if body is None:
        assert request.parse_error and request.cacheability.bypass_reason
        return
    api_format, price = endpoint.api_format, prices.find_price(random.choice(MODELS))
    scan = api_format.scan_request(body)
    with suppress(InvalidBodyError):
        if api_format.service == "batch":
            cold, _ = estimate_batch(api_format, body, (), price, prices)
        else:
            cold = estimate_request_cost(api_format, body, scan, price, prices)
        assert cold.input_tokens >= 0 and (cold.unpriced or not price or cold.cost >= 0)
    api_format.encode_prompt_prefix(body)
    outline = build_outline(api_format, body)
    if not scan.hints:
        policy, positions = PromptCachePolicy(mode="explicit"), range(len(outline.sizes))
        add_breakpoints(api_format, body, outline, positions, policy, "claude-sonnet-4-5")
    assert not api_format.scan_request(adapt_body_for_target(api_format, body)).hints
    assert dict(api_format.scan_request(api_format.remove_hints(body)).hints).keys() <= {
        "cache_salt"
    }
    assert body == decode_request_json(raw)[0]


def fuzz_headers(random):
    """No header raises, and none undoes a `no-store` that came before it."""
    pairs = [
        (random.choice(HEADER_NAMES), mutate_bytes(random, random.choice(HEADER_VALUES)))
        for _ in range(random.randint(1, 4))
    ]
    query = mutate_bytes(random, b"key=a%20b&alt=sse")
    yield pairs, query
    found = HeaderClassifier(()).classify_headers(pairs, query)
    hash_credentials(found.credentials)
    controls = merge_header_controls(
        NO_CONTROLS, [(b"cache-control", b"no-store"), *found.controls]
    )
    assert controls.no_store and 0 <= (controls.max_age or 0) < float("inf")
    msgspec.json.encode(controls)


def fuzz_settings(random):
    """A duration, size or amount is in range, or stops start-up with the setting's name."""
    name = random.choice([*SETTINGS])
    value = mutate_bytes(random, random.choice(SETTINGS[name])).decode(errors="replace")
    yield name, value
    try:
        parsed = Settings(**{name: value})
    except ConfigError as error:
        assert name.upper() in str(error)
    else:
        assert 1 <= parsed.cache_ttl <= 604800
        assert 0 <= to_nanos(parsed.budget_total or 0) < 2**53


TARGETS = {
    "streams": fuzz_streams,
    "usage": fuzz_usage,
    "requests": fuzz_requests,
    "headers": fuzz_headers,
    "settings": fuzz_settings,
}
