"""The ledger's state in Redis: records that wait for PostgreSQL, and each worker's last attempt."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from payonce.backends.redis_client import RedisPipelineClient
from payonce.backends.redis_scripts import load_script

MAX_OUTBOX_BYTES = 64 << 20
OUTBOX_BATCH_SIZE = 500

_PUSH = load_script("ledger/push")
_TAKE = load_script("ledger/take")
_MARKERS = load_script("backends/now", "ledger/markers")


class LedgerMarker(NamedTuple):
    """The last attempt in a running worker's ledger. An input that lacks it is incomplete."""

    hostname: str
    attempt_id: str
    time: str


class RedisOutbox:
    """A bounded set of ledger lines. Adding a line twice stores it once."""

    def __init__(self, link: RedisPipelineClient) -> None:
        self._link = link
        self._keys = link.build_keys("outbox", "outbox:bytes")

    async def push_lines(self, lines: Sequence[bytes]) -> int:
        """Return how many of `lines` were rejected because the outbox is full."""
        return int(await self._link.run_script(_PUSH, self._keys, MAX_OUTBOX_BYTES, *lines))

    def push_line_nowait(self, line: bytes) -> None:
        """Queue `line` ahead of this worker's next budget write. Never blocks or raises."""
        self._link.send_script(_PUSH, self._keys, MAX_OUTBOX_BYTES, line)

    async def read_lines(self, acknowledged: Sequence[bytes] = ()) -> list[bytes]:
        """Remove the `acknowledged` lines, and return a batch of the rest without removing it."""
        return list(
            await self._link.run_script(_TAKE, self._keys, OUTBOX_BATCH_SIZE, *acknowledged)
        )


class RedisLedgerMarkers:
    def __init__(self, link: RedisPipelineClient) -> None:
        self._link = link
        self._keys = link.build_keys("ledgers")
        self._published = b""

    async def publish_marker(self, marker: LedgerMarker) -> None:
        """Replace this worker's previous marker. It expires after a minute."""
        encoded = msgspec.json.encode(marker)
        await self._link.run_script(_MARKERS, self._keys, self._published, encoded)
        self._published = encoded

    async def read_markers(self) -> list[LedgerMarker]:
        members = await self._link.run_script(_MARKERS, self._keys)
        return [msgspec.json.decode(member, type=LedgerMarker) for member in members]
