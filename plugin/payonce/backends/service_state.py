"""The runtime config and counters that all worker processes of a service share."""

__lazy_modules__ = ["multiprocessing", "socket"]

import multiprocessing
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from msgspec import Struct


class ServiceState(Struct):
    config: dict[str, int] = {}
    counts: dict[str, int] = {}
    # The number of live workers on all machines. The disk store leaves it at 0.
    workers: int = 0


class ServiceStore(Protocol):
    """Stores the `ServiceState` for as long as a worker, or its supervisor, is running."""

    async def join(self) -> None:
        """Register this process as a worker. The first worker to join resets the state."""

    async def update(self, config: Mapping[str, int], counts: Mapping[str, int]) -> ServiceState:
        """Set `config` values and increment `counts` atomically. Called on every tick."""

    async def agree_on_secret(self, local_secret: bytes, *, is_private: bool = False) -> bytes:
        """Return the store's secret, after storing `local_secret` if there is none.

        With `is_private`, only its checksum is stored. The result for any other secret is then b"".
        """


def get_supervisor_id() -> str:
    """Identify the process that restarts this worker. Return "" if there is none."""
    if not (multiprocessing.parent_process() or "gunicorn.arbiter" in sys.modules):
        return ""
    parent_pid = os.getppid()
    try:
        # A restarted container has the same host name and PIDs, but a later start time.
        stat_fields = Path(f"/proc/{parent_pid}/stat").read_bytes().rpartition(b")")[2].split()
        start_time = int(stat_fields[19])
    except OSError:
        start_time = 0
    return f"{socket.gethostname()}:{parent_pid}:{start_time}"
