"""Detects the writes that a failover dropped and that no running worker can replay."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from heapq import nlargest
from pathlib import Path

from payonce.budget.redis_journal import WritePosition
from payonce.budget.store import HEARTBEAT_TIMEOUT
from payonce.utils.files import SharedJsonFile

MAX_TRACKED_WRITERS = 200
# Seconds that other writers have to reach a new primary and replay their writes.
REPLAY_TIMEOUT = HEARTBEAT_TIMEOUT

# The position after each writer's last write, by writer id.
Checkpoints = dict[str, WritePosition]


class CheckpointTracker:
    """Tracks every writer's checkpoint, which the server must have again after a reconnect.

    The file stores the local writers' checkpoints, for a process that starts after they stopped.
    """

    def __init__(self, path: Path, writer_id: str) -> None:
        self._file = SharedJsonFile(path, Checkpoints, dict)
        self._writer_id = writer_id
        self._lock = threading.Lock()
        self._observed: Checkpoints = {}
        with suppress(OSError):
            self._observed = self._file.read()
        self._saved: WritePosition | None = None
        self._unverified: Checkpoints = {}
        self._deadline = 0.0

    def record_checkpoints(self, checkpoints: Mapping[str, WritePosition]) -> None:
        with self._lock:
            self._observed.update(checkpoints)
            self._observed = _trim_checkpoints(self._observed)

    def start_verification(self) -> None:
        with self._lock:
            # An earlier verification may be unfinished, and its checkpoints may be higher.
            self._unverified = self._observed | {
                writer_id: max(position, self._observed.get(writer_id, position))
                for writer_id, position in self._unverified.items()
            }
            self._deadline = time.monotonic() + REPLAY_TIMEOUT

    def get_unverified(self) -> Checkpoints:
        return self._unverified

    def finish_verification(self, verified: Checkpoints) -> None:
        """Does nothing if a reconnect has started another one since `get_unverified`."""
        with self._lock:
            if self._unverified is verified:
                self._unverified = {}

    def is_replay_overdue(self) -> bool:
        return time.monotonic() >= self._deadline

    def save_checkpoint(self) -> None:
        position = self._observed.get(self._writer_id)
        if position is not None and position != self._saved:
            update = {self._writer_id: position}
            # `PAYONCE_DIR` may be read-only.
            with suppress(OSError):
                self._file.update(lambda saved: _trim_checkpoints(saved | update))
            self._saved = position


def _trim_checkpoints(checkpoints: Checkpoints) -> Checkpoints:
    if len(checkpoints) <= 2 * MAX_TRACKED_WRITERS:
        return checkpoints
    return dict(nlargest(MAX_TRACKED_WRITERS, checkpoints.items(), key=lambda item: item[1]))
