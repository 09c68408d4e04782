"""A body that skips its cached batches gives the same results as one that is decoded in full."""

import json
import math
from contextlib import suppress
from random import Random

import msgspec
import pytest
from blake3 import blake3

from payonce.config.policy import PromptCachePolicy
from payonce.config.settings import Settings
from payonce.fallback.conversations import ConversationTracker, build_outline
from payonce.fallback.hints import add_breakpoints
from payonce.fallback.target import adapt_body_for_target
from payonce.formats import message_batches, resolve_endpoint
from payonce.formats.tokens import measure_request
from payonce.formats.values import InvalidBodyError
from payonce.ledger.records import AttemptRecord
from payonce.pipeline import parsing
from payonce.utils.lru import ThreadSafeLRUCache
from tests.benchmarks.agent_sessions import CHAT, MESSAGES, RESPONSES, build_session
from tests.fuzz.mutations import mutate_bytes, mutate_json

SETTINGS = Settings()
TURN_COUNT = 20
SPECIAL_ITEMS = [
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://a.invalid"}}]},
    {"role": "user", "content": [{"type": "file", "file": {"file_id": "file-1"}}]},
    {"role": "user", "content": [{"type": "text", "text": "a", "cache_control": {"ttl": "1h"}}]},
    {"role": "system", "content": "x-anthropic-billing-header: cch=1f; Be brief."},
    {"type": "item_reference", "id": "msg_1"},
    {"type": "web_search"},
]


def describe_request(path, raw, tracker, settings=SETTINGS):
    """Return everything that the pipeline derives from `raw`."""
    endpoint = resolve_endpoint(path)
    api_format = endpoint.api_format
    parsed_body, body = parsing.parse_body(endpoint, raw, settings)
    results = {"parsed_body": parsed_body}
    if body is None or parsed_body.parse_error:
        return results
    outline = build_outline(api_format, body)
    record = AttemptRecord(time="", attempt_id="", request_id="", tenant="tenant", session="s")
    tracker.compare_prefix(record, outline, None, 0).record_response(record, None, None, 0)
    results |= {
        "scan": api_format.scan_request(body),
        "size": measure_request(body, api_format.block_fields),
        "outline": outline,
        "prefix_change": record.prefix_change,
        "prefix_digest": api_format.hash_prompt_prefix(body),
        "forwarded": msgspec.json.decode(msgspec.json.encode(body)),
    }
    prefix = api_format.encode_prompt_prefix(body)
    assert results["prefix_digest"] == (prefix and blake3(prefix).digest())
    policy = PromptCachePolicy(mode="explicit")
    with suppress(InvalidBodyError):
        hinted = add_breakpoints(api_format, body, outline, [1, 30], policy, "claude-haiku-4-5")
        results["hinted"] = msgspec.json.decode(msgspec.json.encode(hinted))
    results["fallback_body"] = adapt_body_for_target(api_format, body)
    return results


def assert_same_results(path, bodies, monkeypatch, settings=SETTINGS):
    tracker = ConversationTracker()
    lazy_results = [describe_request(path, raw, tracker, settings) for raw in bodies]
    with monkeypatch.context() as patch:
        patch.setattr(parsing, "_MIN_LAZY_BYTES", math.inf)
        patch.setattr(message_batches, "_results_by_digest", ThreadSafeLRUCache(0))
        tracker = ConversationTracker()
        for raw, results in zip(bodies, lazy_results, strict=True):
            for name, expected in describe_request(path, raw, tracker, settings).items():
                assert results[name] == expected, name
    return lazy_results


def mutate_body(rng, body):
    if rng.random() < 0.5:
        return mutate_json(rng, body)
    name = rng.choice([name for name in ("messages", "input", "tools") if name in body])
    if not (isinstance(body[name], list) and body[name]):
        return body
    items = list(body[name])
    index = rng.choice((0, rng.randrange(len(items))))
    items[index] = rng.choice((rng.choice(SPECIAL_ITEMS), mutate_json(rng, items[index])))
    return body | {name: items}


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize("seed", range(6))
def test_lazy_decoding_matches_a_full_decode(path, seed, monkeypatch):
    rng = Random(seed)
    options = {"indent": rng.choice((None, 1)), "ensure_ascii": rng.random() < 0.5}
    bodies = []
    for body in build_session(path, TURN_COUNT, seed)[14:]:
        for _ in range(rng.randrange(3)):
            body = mutate_body(rng, body)
        raw = json.dumps(body, **options).encode()
        # The second copy finds its batches in the cache.
        bodies += [mutate_bytes(rng, raw) if rng.random() < 0.15 else raw] * 2
    assert_same_results(path, bodies, monkeypatch, Settings(cache_trim_text=seed == 0))


@pytest.mark.parametrize(
    ("value", "bypass_reason"),
    [
        (b'"\xff"', "unreadable_body"),
        (b'"\\ud800"', "unreadable_body"),
        (b"1e999", "unreadable_body"),
        (b"[" * 200 + b"]" * 200, "unreadable_body"),
        (b"1" * 30, None),
    ],
    ids=["invalid_utf8", "surrogate", "infinity", "too_deep", "big_integer"],
)
@pytest.mark.parametrize("field", [b'"role":', b'"function":{"name":"tool_0",'])
def test_a_repeated_batch_is_validated_like_a_new_one(value, bypass_reason, field, monkeypatch):
    raw = msgspec.json.encode(build_session(CHAT, TURN_COUNT)[-1])
    raw = raw.replace(field, b'"extra":%b,%b' % (value, field), 1)
    for results in assert_same_results(CHAT, [raw, raw], monkeypatch):
        assert results["parsed_body"].cacheability.bypass_reason == bypass_reason


@pytest.mark.parametrize("shadowed", [b'[{"role":"user"}]', b'["\xff"]', b"[1e999]"])
def test_a_duplicate_field_is_validated_but_the_last_one_applies(shadowed, monkeypatch):
    raw = msgspec.json.encode(build_session(CHAT, TURN_COUNT)[-1])
    bodies = [raw, b'{"messages":%b,%b' % (shadowed, raw[1:])]
    original, duplicate = assert_same_results(CHAT, bodies, monkeypatch)
    assert original["outline"] == duplicate["outline"]


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_a_later_turn_does_not_decode_the_earlier_batches(path, monkeypatch):
    *_, previous, latest = map(msgspec.json.encode, build_session(path, TURN_COUNT))
    endpoint, decoded = resolve_endpoint(path), []

    def analyze_request(raw):
        _, body = parsing.parse_body(endpoint, raw, SETTINGS)
        measure_request(body, endpoint.api_format.block_fields)
        build_outline(endpoint.api_format, body)
        endpoint.api_format.hash_prompt_prefix(body)

    def record_decode(item):
        decoded.append(bytes(item))
        return msgspec.json.decode(item)

    analyze_request(previous)
    monkeypatch.setattr(message_batches, "_decode_json", record_decode)
    analyze_request(latest)
    assert any(b"#_19" in item for item in decoded)
    assert not any(b'#_2"' in item or b"tool_5" in item for item in decoded)
