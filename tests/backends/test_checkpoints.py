"""A checkpoint never starts on a WAL that a writer could reset, which old SQLite mishandles."""

import os
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing

import pytest

from payonce.backends.sqlite import WalCheckpointer
from payonce.utils.files import lock_file

WAL_HEADER_BYTES = 32
FRAME_BYTES = 24 + 4096


@pytest.fixture
def db(tmp_path):
    with closing(sqlite3.connect(tmp_path / "x.db", isolation_level=None)) as db:
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0; CREATE TABLE t (x);"
        )
        # A lock file that is created now may get the WAL's mtime, which would mean no change.
        (tmp_path / "x.db-checkpoint").touch()
        os.utime(tmp_path / "x.db-checkpoint", (0, 0))
        yield db


def count_uncheckpointed_pages(tmp_path):
    """Read the WAL index in a subprocess: closing the file here would release SQLite's locks."""
    script = "import sys; sys.stdout.buffer.write(open(sys.argv[1], 'rb').read(100))"
    index = subprocess.check_output([sys.executable, "-Sc", script, tmp_path / "x.db-shm"])
    wal_page_count, checkpointed_count = struct.unpack("16xI76xI", index)
    return wal_page_count - checkpointed_count


def test_checkpoint_starts_with_uncheckpointed_pages(db, tmp_path, monkeypatch):
    page_counts = []
    connect = sqlite3.connect

    def record_statement(statement):
        if "wal_checkpoint" in statement:
            page_counts.append(count_uncheckpointed_pages(tmp_path))

    def connect_with_trace(*args, **options):
        connection = connect(*args, **options)
        connection.set_trace_callback(record_statement)
        return connection

    db.execute("INSERT INTO t VALUES (zeroblob(17 << 20))")
    db.execute("PRAGMA wal_checkpoint(PASSIVE)")
    assert count_uncheckpointed_pages(tmp_path) == 0
    monkeypatch.setattr(sqlite3, "connect", connect_with_trace)
    WalCheckpointer(tmp_path / "x.db", interval=0).run_maintenance()
    assert len(page_counts) == 2
    assert min(page_counts) > 0
    assert os.path.getsize(tmp_path / "x.db-wal") == WAL_HEADER_BYTES + FRAME_BYTES


def test_checkpoint_is_skipped_while_locked_or_idle(db, tmp_path):
    first, second = (WalCheckpointer(tmp_path / "x.db", interval=0) for _ in range(2))
    with lock_file(tmp_path / "x.db-checkpoint"):
        first.run_maintenance()
    assert count_uncheckpointed_pages(tmp_path) > 1
    first.run_maintenance()
    # The page that reset the WAL.
    assert count_uncheckpointed_pages(tmp_path) == 1
    version = db.execute("PRAGMA data_version").fetchall()
    second.run_maintenance()
    assert db.execute("PRAGMA data_version").fetchall() == version


def test_the_next_writer_does_not_rewrite_the_wal_header(db, tmp_path):
    def read_header():
        return (tmp_path / "x.db-wal").read_bytes()[:WAL_HEADER_BYTES]

    WalCheckpointer(tmp_path / "x.db", interval=0).run_maintenance()
    header = read_header()
    db.execute("INSERT INTO t VALUES (1)")
    assert read_header() == header


def test_resetting_the_wal_causes_no_further_checkpoint(db, tmp_path):
    checkpointer = WalCheckpointer(tmp_path / "x.db", interval=0)
    checkpointer.run_maintenance()
    version = db.execute("PRAGMA data_version").fetchall()
    checkpointer.run_maintenance()
    assert db.execute("PRAGMA data_version").fetchall() == version


def test_resetting_the_wal_truncates_it_to_the_journal_size_limit(db, tmp_path):
    db.execute("INSERT INTO t VALUES (zeroblob(?))", (9 << 20,))
    WalCheckpointer(tmp_path / "x.db", interval=0).run_maintenance()
    assert (tmp_path / "x.db-wal").stat().st_size <= 8 << 20
