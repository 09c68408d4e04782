"""The Redis name store: one hash, and for each level a sorted set of digests by age."""

import time
from collections.abc import Collection, Mapping

import msgspec

from payonce.backends.redis_client import RedisPipelineClient
from payonce.backends.redis_scripts import ScriptArgument, load_script
from payonce.tenants.erasures import TOMBSTONE_LEVEL, build_tombstones
from payonce.tenants.names import MAX_NAMES_PER_LEVEL, StoredName
from payonce.utils.identifiers import BUDGET_LEVELS

_ADD_NAMES = load_script("backends/now", "tenants/add_names")
_DELETE_NAMES = load_script("tenants/delete_names")
_READ_NAME_TIME = load_script("tenants/read_name_time")
_SCAN_NAMES = load_script("tenants/scan_names")
_READ_TOMBSTONES = load_script("backends/primary_id", "tenants/read_tombstones")

_MAX_AWAITING_BACKUP = 100_000
# The maximum age of a snapshot under Redis's default `save` setting.
_TOMBSTONE_REPLAY_SECONDS = 3600
# A worker can flush a buffered name for this long after its tombstone was written.
_FLUSH_DELAY_SECONDS = 5

_decode_name = msgspec.json.Decoder(StoredName).decode


class RedisNameStore:
    def __init__(self, client: RedisPipelineClient) -> None:
        self._client = client
        # Added by this worker, by digest. `NameBackup` removes each once it has saved it.
        self.awaiting_backup: dict[str, StoredName] = {}
        self._recent_tombstones: dict[str, float] = {}
        self._primary_id = b""
        self._level_keys = client.build_keys(*(f"names:{level}" for level in BUDGET_LEVELS))

    async def add(self, names: Mapping[str, StoredName]) -> None:
        if len(self.awaiting_backup) < _MAX_AWAITING_BACKUP:
            self.awaiting_backup.update(names)
        by_level: dict[str, list[ScriptArgument]] = {}
        for digest, name in names.items():
            by_level.setdefault(name.level, []).extend((digest, msgspec.json.encode(name)))
        for level, fields in by_level.items():
            keys = self._client.build_keys("names", f"names:{level}")
            await self._client.run_script(_ADD_NAMES, keys, MAX_NAMES_PER_LEVEL, *fields)

    async def delete(self, digests: Collection[str]) -> None:
        for digest in digests:
            self.awaiting_backup.pop(digest, None)
        keys = [*self._client.build_keys("names"), *self._level_keys]
        await self._client.run_script(_DELETE_NAMES, keys, *digests)

    async def find_names(
        self, level: str, digests: Collection[str], display_names: Collection[str]
    ) -> dict[str, StoredName]:
        # There is no index, because a worker of an earlier release would not update it.
        names = await self._scan_names(*digests, *map(msgspec.json.encode, display_names))
        return {
            digest: name
            for digest, name in names.items()
            if name.level == level and (digest in digests or name.display_name in display_names)
        }

    async def read_tombstones(self, after: float) -> dict[str, float]:
        """After a failover, it adds the recent tombstones again, so that workers reapply them."""
        keys = self._client.build_keys(f"names:{TOMBSTONE_LEVEL}")
        primary_id, fields = await self._client.run_script(
            _READ_TOMBSTONES, keys, round(after * 1000)
        )
        if not self._primary_id.startswith(primary_id):
            await self._replay_tombstones()
            self._primary_id = primary_id
        times = {
            key.decode().partition(":")[2]: float(milliseconds) / 1000
            for key, milliseconds in zip(fields[::2], fields[1::2], strict=True)
        }
        min_time = time.time() - _TOMBSTONE_REPLAY_SECONDS
        known = self._recent_tombstones | times
        self._recent_tombstones = {key: added for key, added in known.items() if added > min_time}
        return times

    async def get_all(self) -> dict[str, StoredName]:
        return await self._scan_names("")

    async def _replay_tombstones(self) -> None:
        """Skip each name that a new request has stored since its erasure."""
        digests = []
        for digest, erasure_time in self._recent_tombstones.items():
            milliseconds = await self._client.run_script(_READ_NAME_TIME, self._level_keys, digest)
            if float(milliseconds) / 1000 < erasure_time + _FLUSH_DELAY_SECONDS:
                digests.append(digest)
        await self.add(build_tombstones(digests))

    async def _scan_names(self, *search_terms: ScriptArgument) -> dict[str, StoredName]:
        names: dict[str, StoredName] = {}
        cursor = b"0"
        while True:
            cursor, fields = await self._client.run_script(
                _SCAN_NAMES, self._client.build_keys("names"), cursor, *search_terms
            )
            for digest, name in zip(fields[::2], fields[1::2], strict=True):
                names[digest.decode()] = _decode_name(name)
            if cursor == b"0":
                return names
