"""Metadata that machines share through the ledger database, so that it survives pod restarts."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from payonce.config.settings import Settings
from payonce.ledger.digests import compute_secret_checksum

if TYPE_CHECKING:
    from psycopg import Connection

# A write replaces a value only with a list that compares greater.
SharedMetadata = Mapping[str, list[int]]

METADATA_TABLE = "payonce_note"
CREATE_METADATA_TABLE = (
    f"CREATE TABLE {METADATA_TABLE} (name text PRIMARY KEY, numbers bigint[] NOT NULL)"
)


def read_metadata(connection: "Connection") -> SharedMetadata:
    return dict(connection.execute(f"SELECT name, numbers FROM {METADATA_TABLE}").fetchall())


def write_metadata(connection: "Connection", name: str, numbers: list[int]) -> None:
    statement = (
        f"INSERT INTO {METADATA_TABLE} AS stored VALUES (%s, %s) ON CONFLICT (name) "
        "DO UPDATE SET numbers = excluded.numbers WHERE stored.numbers < excluded.numbers"
    )
    connection.execute(statement, [name, numbers])


def get_store_id(settings: Settings) -> str:
    """Identify a Redis and its key prefix: services that share a ledger may each have their own."""
    assert settings.redis_url is not None
    url = urlsplit(settings.redis_url.get_secret_value())
    location = (url.netloc.rpartition("@")[2], url.path.strip("/") or "0", settings.redis_prefix)
    return sha256(repr(location).encode()).hexdigest()[:32]


def build_secret_metadata_key(secret: bytes, day: str) -> str:
    """Return the metadata key which records that `secret` was in use on `day`."""
    return f"secret {day} {compute_secret_checksum(secret).hex()}"


def list_secret_checksums(keys: Iterable[str], since: str | None, until: str | None) -> set[str]:
    """Return the checksums of the secrets in use on any day of `since <= time < until`."""
    checksums = set()
    for name in keys:
        if not name.startswith("secret "):
            continue
        _, day, checksum = name.split()
        has_begun = since is None or since[:10] <= day
        has_ended = until is not None and until <= f"{day}T00:00:00.000"
        if has_begun and not has_ended:
            checksums.add(checksum)
    return checksums
