"""A SQL session that caches query results as Parquet, and updates them for each partition."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path

import duckdb

from payonce.ledger.reader import ScanStats
from payonce.reports.sources.columns import HASH_COLUMNS, build_id_key
from payonce.reports.sources.parquet import build_parquet_scan
from payonce.reports.sources.parquet_cache import (
    CachedParquetFile,
    LedgerPartition,
    ParquetCacheDirectory,
    compute_version,
)
from payonce.reports.sql import SqlSession, build_table_name, quote_literal

_ALL_REPEATED_KEYS = "SELECT id_key FROM records GROUP BY id_key HAVING count(*) > 1"


class FileSession(SqlSession):
    """`parts` lists the partitions, indexed by the column `part`."""

    has_persistent_cache = True

    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        cache_directory: ParquetCacheDirectory,
        version: str,
        parts: Sequence[LedgerPartition],
    ) -> None:
        super().__init__(connection)
        self._cache_directory = cache_directory
        self._version = version
        self._parts = parts

    def build_id_condition(self, column: str, id_: str) -> str:
        if column in HASH_COLUMNS:
            condition = f"{HASH_COLUMNS[column]} = hash({quote_literal(id_)})"
        else:
            kind = quote_literal(column.removesuffix("_id"))
            condition = f"id_key = {build_id_key(kind, quote_literal(id_))}"
        # Scan one column first, so that the others are read only from the files with a match.
        parts = self.fetch_column(f"SELECT DISTINCT part FROM records WHERE {condition}")
        return f"{_build_partition_condition(parts)} AND {condition}"

    def get_cached_table(self, query: str) -> str:
        name = build_table_name(query)
        if not self._load_cached_table(name):
            self._cache_table(name, query)
        return name

    def get_incremental_table(self, query: str, *dependencies: str) -> str:
        name = build_table_name(query)
        if self._load_cached_table(name):
            return name
        parts = self._compute_partition_versions(dependencies)
        previous = self._cache_directory.find_latest(name)
        if previous:
            changed = _build_partition_condition(_find_changed_partitions(parts, previous))
            query = f"""
                SELECT * FROM {build_parquet_scan([previous.path])}
                WHERE part < {len(parts)} AND NOT {changed}
                UNION ALL
                SELECT * FROM ({query}) WHERE {changed}
            """
        self._cache_table(name, query, parts)
        return name

    def create_repeated_relation(self) -> None:
        """Create `repeated`: the `part` and `id_key` of each record whose id is not unique."""
        name = "repeated"
        if self._load_cached_table(name):
            return
        keys = _ALL_REPEATED_KEYS
        previous = self._cache_directory.find_latest(name)
        if previous:
            changed = _find_changed_partitions(self._parts, previous)
            # The query below sorts the records with these keys, so it is faster only for few files.
            if len(changed) * 4 <= len(self._parts):
                keys = f"""
                    SELECT id_key FROM {build_parquet_scan([previous.path])}
                    UNION ALL
                    SELECT id_key FROM records WHERE {_build_partition_condition(changed)}
                """
        query = f"""
            SELECT part, id_key FROM records WHERE id_key IN ({keys})
            QUALIFY count(*) OVER (PARTITION BY id_key) > 1
        """
        self._cache_table(name, query, self._parts)

    def _compute_partition_versions(self, dependencies: Sequence[str]) -> list[LedgerPartition]:
        """Return partitions whose versions also cover their rows in `dependencies`."""
        hashes = []
        for query in dependencies:
            hash_query = f"SELECT part, sum(hash(input)) FROM ({query}) AS input GROUP BY part"
            hashes.append(dict(self._connection.execute(hash_query).fetchall()))
        return [
            LedgerPartition(
                part.paths,
                compute_version(part.version, [by_part.get(index) for by_part in hashes]),
            )
            for index, part in enumerate(self._parts)
        ]

    def _load_cached_table(self, name: str) -> bool:
        if name not in self._tables:
            parquet_file = self._cache_directory.find_file(name, self._version)
            if parquet_file:
                self._create_relation(
                    name, f"VIEW {name} AS FROM {build_parquet_scan([parquet_file.path])}"
                )
        return name in self._tables

    def _cache_table(self, name: str, query: str, parts: Sequence[LedgerPartition] = ()) -> None:
        try:
            parquet_file = self._cache_directory.add_file(
                name, self._version, partial(self._write_parquet, query), parts
            )
        except (OSError, duckdb.IOException):
            self._create_relation(name, f"TABLE {name} AS {query}")
        else:
            self._create_relation(
                name, f"VIEW {name} AS FROM {build_parquet_scan([parquet_file.path])}"
            )

    def _create_relation(self, name: str, definition: str) -> None:
        self.execute(f"CREATE TEMPORARY {definition}")
        self._tables.add(name)

    def _write_parquet(self, query: str, path: Path) -> ScanStats:
        self.execute(
            f"COPY ({query}) TO {quote_literal(str(path))} (FORMAT parquet, COMPRESSION lz4)"
        )
        return ScanStats()


def is_updatable(result: CachedParquetFile | None, ledger_paths: Collection[str]) -> bool:
    """Return whether to retain a stale result. Data from a deleted file must not remain."""
    if result is None or not result.parts:
        return False
    return all(path in ledger_paths for part in result.parts for path in part.paths)


def _find_changed_partitions(
    parts: Sequence[LedgerPartition], previous: CachedParquetFile
) -> list[int]:
    previous_by_index = dict(enumerate(previous.parts))
    return [index for index, part in enumerate(parts) if previous_by_index.get(index) != part]


def _build_partition_condition(indexes: Iterable[int]) -> str:
    index_list = ", ".join(map(str, indexes))
    if not index_list:
        return "false"
    return f"part IN ({index_list})"
