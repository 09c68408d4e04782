"""The Parquet cache next to a ledger directory. Its files can be deleted at any time."""

import fcntl
import os
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import duckdb
import msgspec
from msgspec import Struct

from payonce.ledger.reader import ScanStats
from payonce.reports.sources.columns import build_column_list
from payonce.utils.files import try_lock

# Increment it when the meaning of the cached files or of the views changes.
_LAYOUT_VERSION = 6
# Includes DuckDB's version, because `id_key` depends on its hash function.
_VERSION = f"{_LAYOUT_VERSION} {duckdb.__version__} {build_column_list(str)}"
_CACHE_FILE_NAME = re.compile(r"(?P<source>.*)\.(?P<state>[0-9a-f]{24})\.(parquet|json|draft)")


class LedgerPartition(Struct, array_like=True):
    """Consecutive ledger files of one directory, which share one Parquet copy."""

    paths: list[str]
    version: str

    @property
    def files(self) -> list[Path]:
        return list(map(Path, self.paths))


class CachedParquetFile(Struct):
    """A converted partition or a query result. Only an incremental result has `parts`."""

    path: Path
    stats: ScanStats
    parts: list[LedgerPartition]


class _ParquetManifest(Struct):
    """Written last. A Parquet file is valid only if it matches the manifest's `version`."""

    version: str
    stats: ScanStats
    parts: list[LedgerPartition]


class ParquetCacheDirectory:
    """File names include their source's version, so a lookup never returns stale data."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def is_writable(self) -> bool:
        return os.access(self.path, os.W_OK | os.X_OK)

    def find_file(self, name: str, version: str) -> CachedParquetFile | None:
        path = self.path / f"{name}.{version}.parquet"
        with suppress(OSError, msgspec.DecodeError):
            manifest = msgspec.json.decode(
                path.with_suffix(".json").read_bytes(), type=_ParquetManifest
            )
            if get_file_version(path) == manifest.version and os.access(path, os.R_OK):
                return CachedParquetFile(path, manifest.stats, manifest.parts)
        return None

    def find_latest(self, name: str) -> CachedParquetFile | None:
        """Return the newest valid file for `name`, of any version."""
        with suppress(OSError):
            for path in sorted(self.path.glob(f"{name}.*.json"), key=os.path.getmtime)[::-1]:
                parquet_file = self.find_file(name, path.name.split(".")[-2])
                if parquet_file:
                    return parquet_file
        return None

    def add_file(
        self,
        name: str,
        version: str,
        write: Callable[[Path], ScanStats],
        parts: Sequence[LedgerPartition] = (),
    ) -> CachedParquetFile:
        path = self.path / f"{name}.{version}.parquet"
        temporary_path = self.path / f".{secrets.token_hex(12)}.draft"
        try:
            stats = write(temporary_path)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
        manifest = _ParquetManifest(get_file_version(path), stats, list(parts))
        path.with_suffix(".json").write_bytes(msgspec.json.encode(manifest))
        return CachedParquetFile(path, stats, manifest.parts)

    @contextmanager
    def acquire_shared_lock(self, is_current: Callable[[str, str], bool]) -> Iterator[None]:
        """Protect files in use. The last lock holder deletes those that fail `is_current`."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            yield
        except duckdb.Error:
            # A corrupt cache file would make the next report fail too.
            self._delete_stale_files(descriptor, lambda name, version: False)
            raise
        else:
            self._delete_stale_files(descriptor, is_current)
        finally:
            os.close(descriptor)

    def _delete_stale_files(self, descriptor: int, is_current: Callable[[str, str], bool]) -> None:
        with suppress(OSError):
            if not try_lock(descriptor):
                return
            for path in self.path.iterdir():
                match = _CACHE_FILE_NAME.fullmatch(path.name)
                if match and not is_current(match["source"], match["state"]):
                    path.unlink()


def get_file_version(file: Path) -> str:
    """Includes ctime, which, unlike mtime, cannot be set back after an edit."""
    stat = file.stat()
    return compute_version(file.name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def compute_version(*parts: object) -> str:
    return sha256(repr((_VERSION, parts)).encode()).hexdigest()[:24]
