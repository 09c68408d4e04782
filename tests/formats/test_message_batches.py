"""The analyses of a long conversation do not depend on what is cached."""

import json

import pytest

from payonce.config.settings import Settings
from payonce.formats import message_batches, resolve_endpoint
from payonce.formats.message_batches import MAX_BATCH_SIZE, MIN_BATCH_SIZE
from payonce.formats.tokens import measure_request
from payonce.pipeline.parsing import analyze_body, parse_body
from tests.support import build_chat_body

ENDPOINT = resolve_endpoint("/v1/chat/completions")
SETTINGS = Settings()
MESSAGE_COUNT = 2 * MAX_BATCH_SIZE + 2 * MIN_BATCH_SIZE + 5
# At the edges of a large batch, in a small one, and after the last.
INDEXES = [0, MAX_BATCH_SIZE - 1, MAX_BATCH_SIZE, 2 * MAX_BATCH_SIZE, MESSAGE_COUNT - 1]


def build_conversation(**replacements):
    messages = [{"role": "user", "content": f"turn {index}"} for index in range(MESSAGE_COUNT)]
    if replacements:
        messages[replacements["index"]]["content"] = replacements["content"]
    return build_chat_body(messages=messages)


def analyze_json(body, **options):
    return parse_body(ENDPOINT, json.dumps(body, **options).encode(), SETTINGS)[0]


def test_a_conversation_has_one_digest_however_it_is_encoded_or_cached():
    body = build_conversation()
    message_batches._results_by_digest.clear()
    digests = [analyze_json(body).digest, analyze_json(body).digest]
    digests.append(analyze_json(body, sort_keys=True, indent=1).digest)
    digests.append(analyze_body(ENDPOINT, body, SETTINGS).digest)
    assert len(set(digests)) == 1


def test_each_message_and_the_order_of_batches_change_the_digest():
    bodies = [build_conversation(index=index, content="other") for index in range(MESSAGE_COUNT)]
    swapped, size = build_conversation(), MAX_BATCH_SIZE
    messages = swapped["messages"]
    messages[: 2 * size] = messages[size : 2 * size] + messages[:size]
    bodies += [build_conversation(), swapped]
    assert len({analyze_json(body).digest for body in bodies}) == len(bodies)


@pytest.mark.parametrize("index", INDEXES)
def test_a_remote_url_is_found_in_a_cached_batch(index):
    image = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    body = build_conversation(index=index, content=[image])
    reasons = [analyze_json(body).cacheability.bypass_reason for _ in range(2)]
    assert reasons == ["remote_url", "remote_url"]


@pytest.mark.parametrize("index", INDEXES)
def test_an_sdk_caller_may_modify_its_messages_between_calls(index):
    body = build_conversation()
    digest = analyze_body(ENDPOINT, body, SETTINGS).digest
    size = measure_request(body, ("messages",))
    body["messages"][index]["content"] = "a longer text " * 100
    assert analyze_body(ENDPOINT, body, SETTINGS).digest != digest
    assert measure_request(body, ("messages",)).text > size.text + 250


def test_a_batch_with_an_integer_beyond_64_bits_is_analyzed():
    first, second = (build_conversation(index=1, content=[{"n": 2**70 + n}]) for n in (0, 1))
    assert analyze_json(first).digest != analyze_json(second).digest
