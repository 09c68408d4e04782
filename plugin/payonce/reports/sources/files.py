"""Opens a DuckDB session over ledger files."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import groupby
from pathlib import Path

import duckdb

from payonce.ledger.reader import MAX_LOCATIONS, LedgerError, ScanStats, list_ledger_files
from payonce.ledger.report_cache import get_cache_path
from payonce.reports.sources.file_session import FileSession, is_updatable
from payonce.reports.sources.parquet import build_parquet_scan, convert_to_parquet
from payonce.reports.sources.parquet_cache import (
    CachedParquetFile,
    LedgerPartition,
    ParquetCacheDirectory,
    compute_version,
    get_file_version,
)
from payonce.reports.sql import OnProgress, SqlSession

# Each thread has its own buffers, and all must fit in `_MEMORY_LIMIT`.
_MAX_THREADS = 4
_MEMORY_LIMIT = "500MB"
# Each Parquet file costs as much to write and scan as about 2 MB of records, so small ledger files
# share one. A change to any of them converts them all again.
_MAX_PARTITION_BYTES = 8 << 20


@contextmanager
def open_file_session(
    sources: Sequence[Path], threads: int | None, progress: OnProgress | None
) -> Iterator[tuple[SqlSession, ScanStats]]:
    threads = threads or min(os.cpu_count() or 1, _MAX_THREADS)
    try:
        with ExitStack() as stack:
            temporary_directory = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="payonce-"))
            )
            connection = stack.enter_context(_connect_duckdb(temporary_directory))
            parts = list(map(_build_partition, _group_files(list_ledger_files(sources))))
            ledger_version = compute_version(*(part.version for part in parts))
            cache_directories = _open_cache_directories(stack, sources, ledger_version, parts)
            converter = _ParquetConverter(
                connection, cache_directories, ParquetCacheDirectory(temporary_directory)
            )
            parquet_files = converter.convert_partitions(parts, threads, progress)

            connection.execute(f"SET threads = {threads}; SET preserve_insertion_order = false")
            cache_directory = next(
                iter(cache_directories.values()), ParquetCacheDirectory(temporary_directory)
            )
            session = FileSession(connection, cache_directory, ledger_version, parts)
            _define_records(session, parquet_files or [converter.convert_empty_file()])
            session.create_repeated_relation()
            yield session, _merge_stats([parquet_file.stats for parquet_file in parquet_files])
    except duckdb.Error as error:
        raise LedgerError(f"cannot query the ledger: {error}") from error
    except OSError as error:
        raise LedgerError(f"cannot read the ledger: {error}") from error


def _group_files(files: Sequence[Path]) -> Iterator[list[Path]]:
    """No group spans two months, so the deletion of a file regroups only the rest of its month."""
    for _, month_files in groupby(files, lambda file: (file.parent, file.name[: len("YYYY-MM")])):
        group: list[Path] = []
        group_bytes = 0
        for file in month_files:
            file_bytes = file.stat().st_size
            if group and group_bytes + file_bytes > _MAX_PARTITION_BYTES:
                yield group
                group, group_bytes = [], 0
            group.append(file)
            group_bytes += file_bytes
        yield group


def _build_partition(files: Sequence[Path]) -> LedgerPartition:
    return LedgerPartition(list(map(str, files)), compute_version(*map(get_file_version, files)))


def _connect_duckdb(temporary_directory: Path) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            # DuckDB estimates Parquet cardinality poorly, and may build a hash table from the
            # entire ledger. With these disabled it builds from the right-hand side, which the
            # queries keep smaller.
            "disabled_optimizers": "join_order,build_side_probe_side",
            "enable_external_file_cache": False,
            "memory_limit": _MEMORY_LIMIT,
            "temp_directory": str(temporary_directory / "spill"),
            "threads": 1,
        }
    )
    # A cached file never changes under its name, and most commands scan each several times.
    connection.execute("SET enable_progress_bar = false; SET parquet_metadata_cache = true")
    return connection


def _open_cache_directories(
    stack: ExitStack, sources: Sequence[Path], ledger_version: str, parts: Sequence[LedgerPartition]
) -> dict[Path, ParquetCacheDirectory]:
    """Open a cache for each directory in `sources`. Individually named files get none."""
    files = list_ledger_files([source for source in sources if source.is_dir()])
    versions = {part.version for part in parts}
    ledger_paths = {path for part in parts for path in part.paths}

    def is_current(cache_directory: ParquetCacheDirectory, name: str, version: str) -> bool:
        if version == ledger_version or version in versions:
            return True
        if cache_directory.find_file(name, ledger_version):
            return False
        return is_updatable(cache_directory.find_file(name, version), ledger_paths)

    cache_directories = {}
    for directory in dict.fromkeys(file.parent for file in files):
        cache_directory = ParquetCacheDirectory(get_cache_path(directory))
        with suppress(OSError):
            cache_directory.path.mkdir(mode=0o700, exist_ok=True)
            lock = cache_directory.acquire_shared_lock(partial(is_current, cache_directory))
            stack.enter_context(lock)
            cache_directories[directory] = cache_directory
    return cache_directories


class _ParquetConverter:
    """Finds or creates each partition's Parquet copy, in its cache or in a temporary directory."""

    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        cache_directories: dict[Path, ParquetCacheDirectory],
        temporary: ParquetCacheDirectory,
    ) -> None:
        self._connection = connection
        self._cache_directories = cache_directories
        self._temporary = temporary

    def convert_partitions(
        self, parts: Sequence[LedgerPartition], threads: int, progress: OnProgress | None
    ) -> list[CachedParquetFile]:
        by_index = {}
        sizes = {}
        for index, part in enumerate(parts):
            cache_directory = self._get_cache_directory(part)
            if parquet_file := cache_directory.find_file(part.files[0].name, part.version):
                by_index[index] = parquet_file
            else:
                sizes[index] = sum(map(os.path.getsize, part.paths))

        # One thread for each partition is faster than all threads on one partition at a time.
        workers = max(1, min(threads, len(sizes)))
        self._connection.execute(f"SET threads = {threads - workers + 1}")
        missing = sorted(sizes, key=sizes.__getitem__, reverse=True)
        converted_bytes = 0
        with ThreadPoolExecutor(workers) as pool:
            converted = pool.map(self._convert_partition, (parts[index] for index in missing))
            for index, parquet_file in zip(missing, converted, strict=True):
                by_index[index] = parquet_file
                converted_bytes += sizes[index]
                if progress:
                    progress(converted_bytes, sum(sizes.values()))
        return [by_index[index] for index in range(len(parts))]

    def convert_empty_file(self) -> CachedParquetFile:
        """Convert an empty file, which supplies the views' columns for an empty ledger."""
        file = self._temporary.path / "empty.jsonl"
        file.touch()
        return self._convert_partition(_build_partition([file]))

    def _convert_partition(self, part: LedgerPartition) -> CachedParquetFile:
        with self._connection.cursor() as cursor:
            write = partial(convert_to_parquet, cursor, part.files)
            cache_directory = self._get_cache_directory(part)
            if cache_directory.is_writable():
                with suppress(OSError, duckdb.IOException):
                    return cache_directory.add_file(part.files[0].name, part.version, write)
            return self._temporary.add_file("copy", part.version, write)

    def _get_cache_directory(self, part: LedgerPartition) -> ParquetCacheDirectory:
        return self._cache_directories.get(part.files[0].parent, self._temporary)


def _define_records(session: SqlSession, parquet_files: Sequence[CachedParquetFile]) -> None:
    session.execute(f"""
        CREATE TEMPORARY VIEW records AS
        SELECT *, file_index AS part,
            (CAST(file_index AS BIGINT) << 40) + file_row_number AS "position"
        FROM {build_parquet_scan(parquet_file.path for parquet_file in parquet_files)}
    """)


def _merge_stats(file_stats: Sequence[ScanStats]) -> ScanStats:
    locations = [location for stats in file_stats for location in stats.locations]
    return ScanStats(
        files=sum(stats.files for stats in file_stats),
        records=sum(stats.records for stats in file_stats),
        non_record_line_count=sum(stats.non_record_line_count for stats in file_stats),
        truncated_line_count=sum(stats.truncated_line_count for stats in file_stats),
        malformed_line_count=sum(stats.malformed_line_count for stats in file_stats),
        locations=locations[:MAX_LOCATIONS],
    )
