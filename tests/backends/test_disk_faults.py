"""Failure modes specific to the disk stores."""

import shutil
import sqlite3
from contextlib import closing

import diskcache
import pytest

from payonce.budget.store import TOTAL, BudgetTotals, SettlementUpdate
from payonce.config.settings import Settings
from payonce.runtime.stores import open_store
from payonce.utils.concurrency import run_sync
from tests.backends.support import (
    DAY,
    HIGH_LIMITS,
    build_key,
    build_reservation,
    get_entry,
    get_error_code,
    get_totals,
    open_ready_store,
    put_entry,
    run_in_threads,
    settle_reservation,
    wait_for_recovery,
)


def connect_sqlite(path):
    return closing(sqlite3.connect(path, isolation_level=None))


@pytest.mark.parametrize("change", ["mode = 4", "value = 'text'", "mode = 2, filename = 'x'"])
def test_row_that_is_not_raw_bytes_is_not_loaded(disk_store, tmp_path, change):
    put_entry(disk_store, build_key(1))
    with connect_sqlite(tmp_path / "cache" / "cache.db") as db:
        db.execute(f"UPDATE Cache SET {change}")
    assert not get_entry(disk_store, build_key(1))
    assert put_entry(disk_store, build_key(1))
    assert get_entry(disk_store, build_key(1)) == b"response"


def test_purge_by_model_deletes_rows_from_version_0_1_0(tmp_path):
    with diskcache.Cache(tmp_path / "cache", eviction_policy="none") as old:
        old.set(build_key(1, model="chat"), b"old", expire=600, tag="t")
    with open_ready_store(Settings(dir=tmp_path)) as store:
        assert get_entry(store, build_key(1, model="chat")) == b"old"
        assert put_entry(store, build_key(2))
        assert run_sync(store.cache.purge(None, "gpt-4o", None)) == 1


def test_locked_database_fails_only_writes(disk_store, tmp_path):
    put_entry(disk_store, build_key(1))
    with connect_sqlite(tmp_path / "cache" / "cache.db") as db:
        db.execute("BEGIN IMMEDIATE")
        assert get_error_code(lambda: put_entry(disk_store, build_key(2))) == "cache_locked"
        assert run_in_threads(1, lambda _: get_entry(disk_store, build_key(1))) == [b"response"]
    assert put_entry(disk_store, build_key(2))


def test_full_database_raises_cache_full(disk_store):
    put_entry(disk_store, build_key(1))
    disk_store.cache._tables._sql("PRAGMA max_page_count = 50")
    assert (
        get_error_code(lambda: put_entry(disk_store, build_key(2), bytes(1 << 20))) == "cache_full"
    )
    disk_store.run_maintenance()
    assert get_entry(disk_store, build_key(1))


def test_entry_version_changes_after_the_database_is_deleted(disk_store, tmp_path):
    put_entry(disk_store, build_key(1))
    shutil.rmtree(tmp_path / "cache")
    with open_ready_store(Settings(dir=tmp_path)):
        version = disk_store.cache.get_entry_version(build_key(1))
        assert get_entry(disk_store, build_key(1)) == b"response"
        wait_for_recovery(disk_store)
        assert disk_store.cache.get_entry_version(build_key(1)) != version


def test_corrupt_database_is_replaced(tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "cache.db").write_bytes(b"garbage" * 1000)
    with closing(open_store(Settings(dir=tmp_path))) as store:
        assert get_error_code(store.run_maintenance) == "cache_corrupt"
        assert put_entry(store, build_key(1))


def test_deleted_directory_resets_both_stores(disk_store, tmp_path):
    put_entry(disk_store, build_key(1))
    old_generation = run_sync(disk_store.cache.get_generation())
    run_sync(disk_store.cache.purge(None, None, None))
    settle_reservation(disk_store, build_reservation(1), "settled", 5)
    shutil.rmtree(tmp_path)
    assert get_error_code(disk_store.run_maintenance) == "cache_deleted"
    assert not run_sync(disk_store.cache.put(build_key(1), b"stale", "t", 60, old_generation))
    assert put_entry(disk_store, build_key(2))
    assert (
        get_error_code(disk_store.budget.reserve(build_reservation(2), HIGH_LIMITS))
        == "budget_lost"
    )


@pytest.mark.parametrize(
    ("content", "error_code"), [(b"", "budget_lost"), (b"x" * 999, "budget_corrupt")]
)
def test_damaged_budget_database_rejects_reservations_until_rebuilt(tmp_path, content, error_code):
    with open_ready_store(Settings(dir=tmp_path)) as store:
        settle_reservation(store, build_reservation(1), "settled", 5)
    (tmp_path / "budget.db").write_bytes(content)
    with closing(open_store(Settings(dir=tmp_path))) as store:
        assert (
            get_error_code(store.run_maintenance)
            or get_error_code(store.budget.get_totals(TOTAL, DAY))
        ) == error_code
        assert get_error_code(store.budget.reserve(build_reservation(2), HIGH_LIMITS))
        run_sync(store.budget.rebuild([SettlementUpdate(build_reservation(1), "settled", 5)]))
        assert get_totals(store) == BudgetTotals(spent=5)
