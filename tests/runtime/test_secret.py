"""PAYONCE_SECRET, and what happens when it disagrees with a secret that is stored."""

import pytest

from payonce.config.settings import Settings
from payonce.runtime.provider import RuntimeProvider
from payonce.utils.errors import ConfigError
from tests.redis_server import RedisServer, wait_until

HEX_SECRET, TEXT_SECRET = "ab" * 32, "a passphrase of more than thirty-two characters"


def compute_digest(**settings):
    """Start a runtime with `settings`, and return its digest of one tenant."""
    provider = RuntimeProvider(Settings(**settings))
    digest = provider.start(is_server=False).digests.hash_tenant("acme")
    provider.stop()
    return digest


def test_the_digits_of_a_secret_file_give_the_same_digests(tmp_path):
    before = compute_digest(dir=tmp_path / "old")
    digits = (tmp_path / "old/secret").read_text()
    assert compute_digest(dir=tmp_path / "old", secret=digits) == before
    assert compute_digest(dir=tmp_path / "new", secret=digits.upper()) == before


def test_a_passphrase_secret_is_never_written_to_disk(tmp_path):
    assert compute_digest(dir=tmp_path / "a", secret=TEXT_SECRET) == compute_digest(
        dir=tmp_path / "b", secret=TEXT_SECRET
    )
    assert compute_digest(dir=tmp_path / "c", secret=HEX_SECRET) != compute_digest(
        dir=tmp_path / "a", secret=TEXT_SECRET
    )
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert HEX_SECRET.encode() not in written and TEXT_SECRET.encode() not in written


@pytest.mark.parametrize(
    ("first", "second", "file"),
    [
        (None, HEX_SECRET, "secret"),
        (HEX_SECRET, TEXT_SECRET, "digest-of-secret"),
        (HEX_SECRET, None, "digest-of-secret"),
    ],
)
def test_a_changed_secret_stops_start_up_until_the_file_is_deleted(tmp_path, first, second, file):
    before = compute_digest(dir=tmp_path, secret=first)
    with pytest.raises(ConfigError, match="would be forgotten") as error:
        compute_digest(dir=tmp_path, secret=second)
    assert str(tmp_path / file) in str(error.value) and HEX_SECRET not in str(error.value)
    assert compute_digest(dir=tmp_path, secret=first) == before
    (tmp_path / file).unlink()
    assert compute_digest(dir=tmp_path, secret=second) != before


@pytest.mark.slow
def test_a_new_machine_cannot_replace_the_secret_in_redis(tmp_path, caplog):
    with RedisServer(tmp_path / "redis") as redis:
        before = compute_digest(dir=tmp_path / "a", redis_url=redis.url, secret=HEX_SECRET)
        with pytest.raises(ConfigError, match="differs from the secret stored in Redis"):
            compute_digest(dir=tmp_path / "b", redis_url=redis.url, secret=TEXT_SECRET)
        assert compute_digest(dir=tmp_path / "b", redis_url=redis.url, secret=HEX_SECRET) == before
        with pytest.raises(ConfigError, match="uses PAYONCE_SECRET, which Redis does not store"):
            compute_digest(dir=tmp_path / "c", redis_url=redis.url)

        redis.client.save()
        redis.stop()
        runtime = RuntimeProvider(
            Settings(dir=tmp_path / "d", redis_url=redis.url, secret=TEXT_SECRET)
        ).start()
        assert not runtime.secret.is_shared
        redis.start()
        wait_until(lambda: "secret_differs" in caplog.text)
        assert not runtime.secret.is_usable
        runtime.close()


@pytest.mark.slow
def test_a_configured_secret_replaces_the_one_in_redis_with_its_checksum(tmp_path):
    key = "payonce:{service}:secret"
    with RedisServer(tmp_path / "redis") as redis:
        before = compute_digest(dir=tmp_path / "file", redis_url=redis.url)
        digits = (tmp_path / "file/secret").read_text().strip()
        secret = bytes.fromhex(digits)
        assert redis.client.hget(key, "secret") == secret

        # An earlier release writes its secret whenever the field is missing.
        for written in (secret, secret, b"another secret"):
            redis.client.hset(key, "secret", written)
            assert compute_digest(dir=tmp_path / "a", redis_url=redis.url, secret=digits) == before
            assert set(redis.client.hgetall(key)) == {b"since", b"checksum"}

        assert compute_digest(dir=tmp_path / "file", redis_url=redis.url) == before
        assert set(redis.client.hgetall(key)) == {b"since", b"checksum"}
