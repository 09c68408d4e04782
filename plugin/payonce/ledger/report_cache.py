"""The location and retention of the Parquet copies that reports make of ledger files."""

import os
from pathlib import Path

from payonce.utils.files import try_lock

# A copy has the name of its first ledger file, which starts with that file's day.
_COPY_PATTERN = "????-??-??-*"


def get_cache_path(directory: Path) -> Path:
    # Keep derived files out of a PAYONCE_DIR's ledger directory.
    if directory.name == "ledger":
        return directory.with_name("ledger.compact")
    return directory / ".compact"


def delete_copies_before(directory: Path, day: str) -> None:
    """Also deletes the cached query results. Does nothing while a report uses the cache."""
    # Reports resolve symlinks too.
    cache_path = get_cache_path(directory.resolve())
    copies = set(cache_path.glob(_COPY_PATTERN))
    retained = {path for path in copies if path.name[:10] >= day}
    if retained == copies:
        return
    descriptor = os.open(cache_path, os.O_RDONLY)
    try:
        if try_lock(descriptor):
            for path in set(cache_path.iterdir()) - retained:
                path.unlink()
    finally:
        os.close(descriptor)
