"""A copy of the store reveals no response and no vector."""

import base64
from array import array
from unittest.mock import Mock

import pytest

from payonce.cache import entry
from payonce.cache.key import derive_cache_key
from tests.asgi.harness import AppHarness, get_outcome
from tests.support import build_chat_body

pytestmark = pytest.mark.anyio

RESPONSE_TEXT = "The launch date is the ninth of March."
EMBEDDING_BODY = {"model": "text-embedding-3-small", "input": ["a"], "encoding_format": "base64"}


@pytest.fixture
def harness(tmp_path, settings):
    return AppHarness(tmp_path, redis_url=settings.redis_url, redis_prefix=settings.redis_prefix)


def read_stored_bytes(harness, redis):
    """Return the content of every file in the directory, and of every string in Redis."""
    parts = [path.read_bytes() for path in harness.directory.rglob("*") if path.is_file()]
    if redis:
        keys = redis.client.scan_iter(_type="string")
        parts += [key + (redis.client.get(key) or b"") for key in keys]
    stored_bytes = b"".join(parts)
    assert b"rc:" in stored_bytes
    return stored_bytes


async def test_a_stored_response_is_not_in_plaintext(harness, redis):
    harness.provider.script(text=RESPONSE_TEXT)
    responses = [await harness.post(build_chat_body()) for _ in range(2)]
    assert list(map(get_outcome, responses)) == ["miss", "hit"]
    assert RESPONSE_TEXT in responses[1].text
    assert RESPONSE_TEXT.encode() not in read_stored_bytes(harness, redis)


async def test_a_stored_vector_is_not_in_plaintext(harness, redis):
    responses = [await harness.post(EMBEDDING_BODY, "/v1/embeddings") for _ in range(2)]
    assert list(map(get_outcome, responses)) == ["miss", "hit"]
    vector = base64.b64decode(responses[1].json()["data"][0]["embedding"])
    assert any(array("f", vector))
    assert vector not in read_stored_bytes(harness, redis)


def test_the_name_and_the_encryption_key_depend_on_the_secret_and_the_request():
    keys = [
        derive_cache_key("rc:chat:m:digest", secret * 32, request)
        for secret in (b"a", b"b")
        for request in (b"first", b"second")
    ]
    digests = {bytes.fromhex(key.name.removeprefix("rc:chat:m:")) for key in keys}
    assert len(digests | {key.encryption_key for key in keys}) == 8


async def test_an_entry_is_decrypted_again_only_after_it_is_replaced(harness, monkeypatch):
    decrypt_value = Mock(wraps=entry.decrypt_value)
    monkeypatch.setattr(entry, "decrypt_value", decrypt_value)
    for expected_count, headers in enumerate(({}, {"cache-control": "no-cache"}), 1):
        stored = await harness.post(build_chat_body(), headers=headers)
        hits = [await harness.post(build_chat_body()) for _ in range(3)]
        assert {hit.text for hit in hits} == {stored.text}
        assert decrypt_value.call_count == expected_count
