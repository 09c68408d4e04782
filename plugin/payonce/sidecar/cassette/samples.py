"""Assigns recorded responses to the identical requests of one run."""

import asyncio

from payonce.sidecar.cassette.index import CassetteEntry


class SampleSequence:
    """The nth request gets the nth response. After `limit` responses, they are served in turn.

    A model call's recorded `errors` may depend on the account, as a low balance does. They are
    replayed only if no upstream can be called and no other response is left.
    """

    def __init__(
        self, entries: list[CassetteEntry], errors: list[CassetteEntry], limit: int | None
    ) -> None:
        self.entries = entries
        self.errors = errors
        self._limit = limit
        self._served_count = 0
        self._next_sample = max((each.recording.sample + 1 for each in entries), default=0)
        self._pending_samples: set[int] = set()
        self._has_changed = asyncio.Event()

    async def take_entry(self) -> CassetteEntry | None:
        """Return None if a new response is needed. Call `start_sample` before the next await."""
        while True:
            if self._served_count < len(self.entries):
                break
            if self._limit is None or len(self.entries) + len(self._pending_samples) < self._limit:
                return None
            if not self._pending_samples:
                break
            await self._has_changed.wait()
        entry = self.entries[self._served_count % (self._limit or len(self.entries))]
        self._served_count += 1
        return entry

    def start_sample(self) -> int:
        """Return the number of a sample that an upstream call is about to produce."""
        self._pending_samples.add(self._next_sample)
        self._next_sample += 1
        return self._next_sample - 1

    def end_sample(self, sample: int, entry: CassetteEntry | None = None) -> None:
        """Only the first call has an effect. `entry` is None if nothing was recorded."""
        if sample not in self._pending_samples:
            return
        self._pending_samples.remove(sample)
        if entry is not None:
            self.entries.append(entry)
            self._served_count += 1
        self._has_changed.set()
        self._has_changed = asyncio.Event()
