"""A cache or budget database that is corrupt, locked or deleted, and entries that are damaged."""

import os
import pickle
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from diskcache.core import MODE_PICKLE

from tests.faults.harness import collect_outcomes, request_admin, wait_for_fault
from tests.faults.invariants import assert_invariants
from tests.redis_server import wait_until

pytestmark = pytest.mark.slow

SERVED = {"hit", "miss", "joined"}


def open_database(server, name="cache/cache.db"):
    return closing(sqlite3.connect(server.directory / name, isolation_level=None))


def corrupt_database(path):
    """Overwrite in place, so that a server with the database open reads the corrupt data."""
    for file in path.parent.glob(f"{path.name}*"):
        with file.open("r+b") as opened:
            opened.write(os.urandom(file.stat().st_size))


def edit_entries(harness, server, edit):
    """`edit` maps the list of stored values to what replaces them."""
    if harness.store == "redis":
        keys = harness.redis.client.keys("payonce:{cache}:rc:*")
        for key, value in zip(keys, edit(harness.redis.client.mget(keys)), strict=True):
            harness.redis.client.set(key, value, keepttl=True)
        return
    with open_database(server) as db:
        keys, values = zip(*db.execute("SELECT key, value FROM Cache"), strict=True)
        for row in zip(edit(values), keys, strict=True):
            db.execute("UPDATE Cache SET value = ? WHERE key = ?", row)


def test_a_corrupt_cache_is_a_miss_and_is_replaced(disk_harness):
    server, other = disk_harness.start_server_pair()
    collect_outcomes(disk_harness.start_mixed_load(server))
    corrupt_database(server.directory / "cache" / "cache.db")
    assert (
        set(
            collect_outcomes(
                disk_harness.start_mixed_load(server) + disk_harness.start_mixed_load(other)
            )
        )
        <= SERVED
    )
    assert_invariants(disk_harness, "cache_corrupt")

    def is_new_entry_shared():
        text = f"Shared {next(disk_harness.serials)}"
        return [disk_harness.send_request(each, text) for each in (server, other)] == [
            "miss",
            "hit",
        ]

    # Each worker uses the deleted database until its next maintenance run reopens it.
    wait_until(is_new_entry_shared)


def test_a_locked_cache_serves_every_request(disk_harness):
    server = disk_harness.serve()
    disk_harness.send_request(server, "Stored")
    with open_database(server) as db:
        db.execute("BEGIN EXCLUSIVE")
        assert disk_harness.send_request(server, "Stored") == "hit"
        assert set(collect_outcomes(disk_harness.start_mixed_load(server))) == {"miss"}
    assert_invariants(disk_harness, "cache_locked")


def test_spend_stays_within_the_budget_if_the_cache_is_deleted_under_load(harness):
    harness.provider.script(output_tokens=1000)
    server = harness.serve(PAYONCE_BUDGET_TOTAL="20.5")
    for _ in range(4):
        load = harness.start_mixed_load(server)
        load[0].result()
        if harness.store == "disk":
            shutil.rmtree(server.directory / "cache", ignore_errors=True)
        elif keys := harness.redis.client.keys("payonce:{cache}:*"):
            harness.redis.client.delete(*keys)
        collect_outcomes(load)
    assert harness.provider.count() == 20
    if harness.store == "disk":
        wait_for_fault(server, "cache_deleted")
    server.stop()
    harness.serve()
    assert_invariants(harness)


def test_a_damaged_entry_and_another_tenants_entry_are_misses(harness):
    server = harness.serve()
    edits = [
        lambda values: values[::-1],
        lambda values: [value[: len(value) // 2] for value in values],
        lambda values: [value[:99] + bytes([value[99] ^ 1]) + value[100:] for value in values],
        lambda values: [b"" for _ in values],
    ]
    for edit in [*edits, list]:
        assert [harness.send_request(server, "Same", tenant) for tenant in ("a", "b")] == [
            "miss",
            "miss",
        ]
        edit_entries(harness, server, edit)
    assert harness.send_request(server, "Same", "a") == "hit"
    assert_invariants(harness, "entry_damaged")


def test_a_row_that_is_marked_as_a_pickle_is_a_miss_and_nothing_is_loaded(disk_harness, tmp_path):
    class FileCreatingPickle:
        def __reduce__(self):
            return Path.touch, (tmp_path / "loaded",)

    server = disk_harness.serve()
    disk_harness.send_request(server, "Stored")
    with open_database(server) as db:
        db.execute(
            "UPDATE Cache SET mode = ?, value = ?",
            (MODE_PICKLE, pickle.dumps(FileCreatingPickle())),
        )
    assert [disk_harness.send_request(server, "Stored") for _ in range(2)] == ["miss", "hit"]
    assert not (tmp_path / "loaded").exists()
    assert_invariants(disk_harness, "entry_damaged")


def test_a_locked_budget_refuses_paid_work_and_serves_hits(disk_harness):
    server = disk_harness.serve()
    disk_harness.send_request(server, "Stored")
    with open_database(server, "budget.db") as db:
        db.execute("BEGIN EXCLUSIVE")
        assert [disk_harness.send_request(server), disk_harness.send_request(server, "Stored")] == [
            503,
            "hit",
        ]
    assert_invariants(disk_harness, "budget_locked")


@pytest.mark.parametrize(
    ("damage", "fault"), [(Path.unlink, "budget_lost"), (corrupt_database, "budget_corrupt")]
)
def test_a_damaged_budget_refuses_paid_work_until_it_is_rebuilt(disk_harness, damage, fault):
    server = disk_harness.serve()
    disk_harness.send_request(server, "Stored")
    damage(server.directory / "budget.db")
    wait_until(lambda: disk_harness.send_request(server) == 503)
    assert disk_harness.send_request(server, "Stored") == "hit"
    disk_harness.rebuild_budget()
    assert_invariants(disk_harness, fault)


def test_a_server_that_cannot_read_the_admin_apis_rules_refuses_paid_work(disk_harness):
    server = disk_harness.serve(PAYONCE_BUDGET_TOTAL="")
    disk_harness.send_request(server, "Stored")
    request_admin(server, "/api/config/budget", "PUT", json={"per": "tenant", "limit": 0})
    server.stop()
    rules = server.directory / "budget-rules.json"
    rules.write_bytes(rules.read_bytes()[:-9])
    server.start()
    assert [disk_harness.send_request(server), disk_harness.send_request(server, "Stored")] == [
        503,
        "hit",
    ]
    rules.unlink()
    assert_invariants(disk_harness, "budget_rules")
