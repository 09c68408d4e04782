"""Converts ledger files to one Parquet file.

DuckDB parses files of valid records itself, since a second pass in Python would add half to the
time. Other files go through `LedgerReader`, which recovers and counts the invalid lines.
"""

import glob
import gzip
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import get_args

import duckdb
import msgspec
from msgspec import inspect

from payonce.ledger.reader import AnyRecord, LedgerReader, ScanStats
from payonce.ledger.records import COUNTERS, SCHEMA, LedgerRecord
from payonce.reports.sources.columns import (
    AMOUNT_FIELDS,
    BOOLEAN_FIELDS,
    FLOAT_FIELDS,
    HASH_COLUMNS,
    INTEGER_FIELDS,
    RECORD_ID,
    TEXT_FIELDS,
    build_column_list,
    build_id_key,
)
from payonce.reports.sql import quote_literal, quote_literals
from payonce.utils.money import to_nanos, to_usd

# The JSON text of the fields that reports add up. As BIGINT, DuckDB would accept "12" and 11.5.
_PATTERNS = {
    **dict.fromkeys(AMOUNT_FIELDS, r'"[0-9]{1,15}(\.[0-9]{1,9})?"'),
    **dict.fromkeys(COUNTERS, "[0-9]+"),
}
_TYPES = {
    **dict.fromkeys(TEXT_FIELDS, "VARCHAR"),
    **dict.fromkeys((*INTEGER_FIELDS, "schema"), "BIGINT"),
    **dict.fromkeys(FLOAT_FIELDS, "DOUBLE"),
    **dict.fromkeys(BOOLEAN_FIELDS, "BOOLEAN"),
    **dict.fromkeys(_PATTERNS, "JSON"),
}
_MAX_AMOUNT = Decimal("999999999999999.999999999")
# Small row groups fit in the CPU cache, and unique IDs gain nothing from a dictionary.
_FORMAT = """
    FORMAT parquet, COMPRESSION lz4, ROW_GROUP_SIZE 30720,
    DICTIONARY_SIZE_LIMIT 2000, WRITE_BLOOM_FILTER false
"""


def convert_to_parquet(
    connection: duckdb.DuckDBPyConnection, sources: Sequence[Path], target: Path
) -> ScanStats:
    with tempfile.TemporaryDirectory(prefix="payonce-") as directory:
        temporary_path = Path(directory, "records.jsonl")
        with suppress(duckdb.Error, OSError, EOFError, zlib.error):
            source = _concatenate_files(sources, temporary_path)
            _check_archive(source)
            record_count = _copy_records(connection, source, target, is_strict=True)
            return ScanStats(files=len(sources), records=record_count)
        reader = LedgerReader(sources)
        _write_normalized(reader.scan(), temporary_path)
        _copy_records(connection, temporary_path, target, is_strict=False)
    return reader.stats


def _concatenate_files(sources: Sequence[Path], target: Path) -> Path:
    """Return one file with the lines of `sources`. DuckDB takes 4 ms to open each JSON file."""
    if len(sources) == 1:
        return sources[0]
    with target.open("wb") as output:
        for source in sources:
            with gzip.open(source) if source.suffix == ".gz" else source.open("rb") as file:
                shutil.copyfileobj(file, output)
            output.write(b"\n")
    return target


def _check_archive(source: Path) -> None:
    """Raise for a truncated or corrupt gzip file, which DuckDB may read in part with no error."""
    if source.suffix == ".gz":
        with gzip.open(source) as archive:
            archive.seek(0, os.SEEK_END)


def build_parquet_scan(paths: Iterable[Path]) -> str:
    return f"read_parquet([{', '.join(map(_quote_path, paths))}], hive_partitioning = false)"


def _quote_path(path: Path) -> str:
    """Escape `path`, which DuckDB treats as a glob pattern."""
    return quote_literal(glob.escape(str(path)))


def _copy_records(
    connection: duckdb.DuckDBPyConnection, source: Path, target: Path, *, is_strict: bool
) -> int:
    """Return the row count. Without `is_strict`, an integer that overflows becomes null."""
    hashes = ", ".join(f"hash({column}) AS {key}" for column, key in HASH_COLUMNS.items())
    conversions = [
        *(f"{name}[2:-2] AS {name}" for name in AMOUNT_FIELDS),
        *(f"TRY_CAST({name} AS BIGINT) AS {name}" for name in COUNTERS),
    ]
    texts = ", ".join(f"CAST({name} AS VARCHAR) AS {name}" for name in _PATTERNS)
    is_valid = _build_validity_condition() if is_strict else "true"
    statement = f"""
        COPY (
            SELECT {build_column_list(_convert_to_nanos)},
                {build_id_key("record", RECORD_ID)} AS id_key, {hashes}
            FROM (
                SELECT * REPLACE (coalesce("time", '') AS "time", {", ".join(conversions)})
                FROM (
                    SELECT * REPLACE ({texts}) FROM read_json(
                        {_quote_path(source)}, columns = {_TYPES}, format = 'newline_delimited',
                        hive_partitioning = false, ignore_errors = {not is_strict}
                    )
                )
                WHERE CASE WHEN {is_valid} THEN true ELSE error('a record is not valid') END
            )
        ) TO {quote_literal(str(target))} ({_FORMAT})
    """
    [(row_count,)] = connection.execute(statement).fetchall()
    return int(row_count)


@cache
def _build_validity_condition() -> str:
    """Derive the check from the record types, for the fields that reports read."""
    cases = []
    for record_type in inspect.multi_type_info(get_args(AnyRecord)):
        assert isinstance(record_type, inspect.StructType)
        tests = []
        for field in record_type.fields:
            if field.required:
                tests.append(f'"{field.name}" IS NOT NULL')
            for member in getattr(field.type, "types", [field.type]):
                if isinstance(member, inspect.LiteralType) and field.name in _TYPES:
                    choices = quote_literals(map(str, member.values))
                    tests.append(f'("{field.name}" IN ({choices})) IS NOT FALSE')
        cases.append(f"WHEN '{record_type.tag}' THEN {' AND '.join(tests)}")
    return " AND ".join(
        [
            f"CASE record {' '.join(cases)} END",
            f'coalesce("schema", 1) <= {SCHEMA}',
            *(
                f"regexp_full_match({name}, '{text}') IS NOT FALSE"
                for name, text in _PATTERNS.items()
            ),
        ]
    )


def _convert_to_nanos(field: str) -> str:
    # DECIMAL(18, 9) is many times faster, and holds up to a billion dollars.
    return f"""CAST(
        coalesce(TRY_CAST({field} AS DECIMAL(18, 9)), TRY_CAST({field} AS DECIMAL(24, 9)))
        * 1000000000 AS DECIMAL(38, 0)
    )"""


def _write_normalized(records: Iterable[LedgerRecord], path: Path) -> None:
    encode = msgspec.json.Encoder().encode
    with path.open("wb") as file:
        for record in records:
            changes = {}
            for name in AMOUNT_FIELDS:
                amount = getattr(record, name, None)
                if amount is not None:
                    changes[name] = _normalize_amount(amount)
            if getattr(record, "raw_usage", None):
                changes["raw_usage"] = None
            file.write(encode(msgspec.structs.replace(record, **changes)) + b"\n")


def _normalize_amount(usd: str) -> str | None:
    """Return `usd` without an exponent and rounded up to a nanodollar, or None if invalid."""
    with suppress(ArithmeticError):
        if 0 <= Decimal(usd) <= _MAX_AMOUNT:
            return to_usd(to_nanos(usd))
    return None
