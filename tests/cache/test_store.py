"""The `CacheStore` contract, on disk and on Redis."""

import asyncio
import time

import pytest

from payonce.cache.store import MAX_INVALIDATED_RESPONSES
from payonce.utils.concurrency import run_sync
from tests.backends.support import (
    build_key,
    get_entry,
    get_error_code,
    open_ready_store,
    put_entry,
    run_in_processes,
    run_in_threads,
    start_other_worker,
)
from tests.redis_server import wait_until


def test_entry_is_unchanged_after_a_restart(settings):
    value = bytes(range(256)) * 8192
    with open_ready_store(settings) as store:
        assert get_entry(store, build_key(1)) is None
        assert put_entry(store, build_key(1, model="é {x} \0"), value)
    with open_ready_store(settings) as store:
        assert get_entry(store, build_key(1, model="é {x} \0")) == value


def test_reads_do_not_extend_the_ttl(store):
    put_entry(store, build_key(1), ttl=0.2)
    put_entry(store, build_key(2))
    wait_until(lambda: get_entry(store, build_key(1)) is None)
    wait_until(lambda: run_sync(store.cache.count_entries()) == 1)
    assert run_sync(store.cache.purge(None, None, None)) == 1


def test_eviction_follows_the_order_of_the_last_put(settings):
    with open_ready_store(settings, cache_max_size=3) as store:
        for name in (1, 2, 3, 1, 4):
            put_entry(store, build_key(name), ttl=600 - name)
        assert [name for name in range(5) if get_entry(store, build_key(name))] == [1, 3, 4]
        assert run_sync(store.cache.count_entries()) == 3


def test_expired_entries_are_evicted_first(settings):
    with open_ready_store(settings, cache_max_size=2) as store:
        put_entry(store, build_key(1))
        put_entry(store, build_key(2), ttl=0.05)
        wait_until(lambda: run_sync(store.cache.count_entries()) == 1)
        put_entry(store, build_key(3))
        assert get_entry(store, build_key(1))


def test_replaced_entry_counts_once_against_max_bytes(settings):
    with open_ready_store(settings, cache_max_bytes=1000) as store:
        for name in (1, 2, 2, 2):
            put_entry(store, build_key(name), bytes(500))
        assert get_entry(store, build_key(1))
        put_entry(store, build_key(3), bytes(1))
        assert [name for name in range(5) if get_entry(store, build_key(name))] == [2, 3]


def test_oversized_entry_evicts_nothing(settings):
    with open_ready_store(settings, cache_max_bytes=1000) as store:
        put_entry(store, build_key(1))
        assert not put_entry(store, build_key(2), bytes(1001))
        assert get_entry(store, build_key(1))


@pytest.mark.parametrize(
    ("filters", "expected_indexes"),
    [
        ((None, None, None), {0, 1, 2, 3, 4}),
        (("chat", None, None), {0, 1, 2, 3}),
        (("cha", None, None), set()),
        ((None, "llama", None), {0, 1, 4}),
        ((None, "llama:8b", None), {2}),
        ((None, "é%_*.", None), {3}),
        ((None, "%", None), set()),
        ((None, "", None), set()),
        ((None, None, "a"), {0, 2, 4}),
        ((None, None, "007"), {3}),
        ((None, None, "7"), set()),
        (("chat", "llama", "a b"), {1}),
    ],
)
def test_purge_matches_filters_exactly(store, filters, expected_indexes):
    entries = [
        (build_key(0, "chat", "llama"), "a"),
        (build_key(1, "chat", "llama"), "a b"),
        (build_key(2, "chat", "llama:8b"), "a"),
        (build_key(3, "chat", "é%_*."), "007"),
        (build_key(4, "embedding", "llama"), "a"),
    ]
    for name, tenant in entries:
        put_entry(store, name, tenant=tenant)
    generation = run_sync(store.cache.get_generation())
    assert run_sync(store.cache.purge(*filters, dry_run=True)) == len(expected_indexes)
    assert run_sync(store.cache.get_generation()) == generation
    assert run_sync(store.cache.purge(*filters)) == len(expected_indexes)
    assert {
        i for i, (name, _) in enumerate(entries) if not get_entry(store, name)
    } == expected_indexes
    assert run_sync(store.cache.count_entries()) == 5 - len(expected_indexes)


def test_purge_spans_several_batches(store):
    for name in range(1300):
        put_entry(store, build_key(name), tenant="ab"[name % 2])
    assert asyncio.run(store.cache.purge(None, None, "a", dry_run=True)) == 650
    assert asyncio.run(store.cache.purge(None, None, "a")) == 650
    assert [name for name in range(1300) if get_entry(store, build_key(name))] == list(
        range(1, 1300, 2)
    )


def test_put_with_a_generation_from_before_a_purge_is_rejected(settings, store):
    lock = run_sync(store.cache.acquire_lock(build_key(1)))
    assert lock.generation == run_sync(store.cache.get_generation())
    with open_ready_store(settings) as other:
        run_sync(other.cache.purge(None, None, None))
    assert not run_sync(store.cache.put(build_key(1), b"stale", "t", 60, lock.generation))
    assert get_entry(store, build_key(1)) is None
    assert put_entry(store, build_key(1))


def test_entry_version_changes_when_another_worker_changes_the_entry(settings, store):
    with open_ready_store(settings, cache_max_size=1) as other:
        changes = [
            lambda: put_entry(other, build_key(1), b"newer"),
            lambda: put_entry(other, build_key(2)),
            lambda: run_sync(other.cache.purge(None, None, "t")),
        ]
        for change in changes:
            put_entry(store, build_key(1))
            before = store.cache.get_entry_version(build_key(1))
            assert bool(before) == (settings.redis_url is None)
            assert store.cache.get_entry_version(build_key(1)) == before
            change()
            assert get_entry(store, build_key(1)) != b"response"
            assert not before or store.cache.get_entry_version(build_key(1)) != before


def test_concurrent_callers_get_their_own_entries(store):
    for name in range(50):
        put_entry(store, build_key(name), b"%d" % name)

    async def read_entries():
        return await asyncio.gather(*(store.cache.get(build_key(name)) for name in range(51)))

    def read_in_thread(index):
        return (
            asyncio.run(read_entries())
            if index % 2
            else [get_entry(store, build_key(n)) for n in range(51)]
        )

    assert run_in_threads(6, read_in_thread) == [[*(b"%d" % name for name in range(50)), None]] * 6


def _acquire_locks(store, index):
    results = []
    for name in range(50):
        results.append(run_sync(store.cache.acquire_lock(build_key(name))).is_acquired)
        get_error_code(store.run_maintenance)
    return results


@pytest.mark.slow
def test_each_key_has_one_leader_among_processes(settings):
    assert [
        sum(acquired_flags)
        for acquired_flags in zip(*run_in_processes(_acquire_locks, settings), strict=True)
    ] == [1] * 50


@pytest.mark.slow
def test_lock_token_identifies_one_acquisition(settings, store):
    with start_other_worker(settings) as leader:
        first = leader("cache", "acquire_lock", build_key(1))
        second = run_sync(store.cache.acquire_lock(build_key(1)))
        assert (first.is_acquired, second.is_acquired, second.token) == (True, False, first.token)
        assert run_sync(store.cache.is_locked(build_key(1), second.token))
        leader("cache", "release_lock", build_key(1), first.token)
        assert leader("cache", "acquire_lock", build_key(1)).is_acquired
        assert not run_sync(store.cache.is_locked(build_key(1), second.token))


@pytest.mark.slow
def test_lock_lasts_until_its_process_exits(settings, store):
    with start_other_worker(settings) as leader:
        token = leader("cache", "acquire_lock", build_key(1)).token
        time.sleep(3.5)
        assert run_sync(store.cache.is_locked(build_key(1), token))
    wait_until(lambda: not run_sync(store.cache.is_locked(build_key(1), token)))
    assert run_sync(store.cache.acquire_lock(build_key(1))).is_acquired


@pytest.mark.slow
def test_close_releases_the_locks(settings):
    with start_other_worker(settings) as follower:
        follower("cache", "count_entries")
        with open_ready_store(settings) as store:
            assert run_sync(store.cache.acquire_lock(build_key(1))).is_acquired
        assert follower("cache", "acquire_lock", build_key(1)).is_acquired


def put_with_labels(store, name, **labels):
    generation = run_sync(store.cache.get_generation())
    return run_sync(store.cache.put(name, b"response", "t", 600, generation, **labels))


@pytest.mark.parametrize(
    ("response_model", "matching_names", "other_names"),
    [
        ("gpt-4o-2024-08-06", ["gpt-4o", "GPT-4o", "gpt-4o-2024-08-06"], ["gpt-4o-2024-05-13"]),
        ("openrouter/openai/gpt-4o", ["gpt-4o", "openai/gpt-4o"], ["azure/gpt-4o", "gpt-4"]),
        ("gpt-4o-mini", ["gpt-4o-mini", "chat"], ["gpt-4o", "mini"]),
        ("gpt-4.1-2025-04-14", ["gpt-4.1"], ["gpt-4", "1"]),
        ("claude-3-haiku@20240307", ["claude-3-haiku"], ["claude-3"]),
        ("bedrock/us.anthropic.claude-3-haiku-20240307-v1:0", ["claude-3-haiku"], ["bedrock"]),
        ("us.anthropic.claude-opus-4-6-v1", ["claude-opus-4-6"], ["claude-opus-4"]),
        ("openai/small-v2", ["small-v2"], ["small", "openai/small"]),
        ("ollama/llama3:latest", ["llama3"], ["llama"]),
    ],
)
def test_purge_matches_the_response_model(store, response_model, matching_names, other_names):
    for name in matching_names:
        put_with_labels(store, build_key(1, model="chat"), response_models=(response_model,))
        for other in other_names:
            assert run_sync(store.cache.purge(None, other, None)) == 0
        assert run_sync(store.cache.purge(None, name, None)) == 1
        assert get_entry(store, build_key(1, model="chat")) is None


def test_delete_applies_to_every_worker(settings, store):
    for name in range(3):
        put_entry(store, build_key(name))
    before = store.cache.get_entry_version(build_key(0))
    with open_ready_store(settings) as other:
        run_sync(other.cache.delete([build_key(0), build_key(2), build_key("never stored")]))
    assert [name for name in range(3) if get_entry(store, build_key(name))] == [1]
    assert not before or store.cache.get_entry_version(build_key(0)) != before


def test_invalidated_response_cannot_be_read_or_stored(settings, store):
    for name, response_id in enumerate(["resp_1", "resp_1", "resp_10"]):
        put_with_labels(store, build_key(name), response_id=response_id)
    before = store.cache.get_entry_version(build_key(0))
    generation = run_sync(store.cache.get_generation())
    with open_ready_store(settings) as other:
        run_sync(other.cache.invalidate_response("resp_1"))
    assert [name for name in range(3) if get_entry(store, build_key(name))] == [2]
    assert not before or store.cache.get_entry_version(build_key(0)) != before
    assert not run_sync(
        store.cache.put(build_key(3), b"a", "t", 60, generation, response_id="resp_1")
    )
    assert run_sync(store.cache.put(build_key(3), b"a", "t", 60, generation, response_id="resp_3"))


def test_invalidated_response_is_rejected_past_the_tracking_limit(store):
    generation = run_sync(store.cache.get_generation())
    for number in range(MAX_INVALIDATED_RESPONSES + 1):
        run_sync(store.cache.invalidate_response(f"resp_{number}"))
    assert not run_sync(
        store.cache.put(build_key(1), b"a", "t", 60, generation, response_id="resp_0")
    )


def test_metadata_is_independent_of_entries(settings, store):
    run_sync(store.cache.set_metadata("job", b"old", 600))
    run_sync(store.cache.set_metadata("job", b"new", 600))
    run_sync(store.cache.set_metadata("short_ttl", b"x", 0.05))
    with open_ready_store(settings) as other:
        assert (
            run_sync(other.cache.count_entries())
            == run_sync(other.cache.purge(None, None, None))
            == 0
        )
        wait_until(lambda: run_sync(other.cache.get_metadata("short_ttl")) is None)
        assert run_sync(other.cache.get_metadata("job")) == b"new"
        assert run_sync(other.cache.get_metadata("unknown")) is None


def test_oldest_metadata_is_evicted(store, monkeypatch):
    monkeypatch.setattr("payonce.cache.disk_tables.MAX_METADATA_ITEMS", 3)
    monkeypatch.setattr("payonce.cache.redis_store.MAX_METADATA_ITEMS", 3)
    for number in range(5):
        run_sync(store.cache.set_metadata(str(number), b"x", 600 + number))
    assert [n for n in range(5) if run_sync(store.cache.get_metadata(str(n)))] == [2, 3, 4]


def test_a_restored_sample_index_is_taken_next(store):
    def take_indexes(count, sample_count=3):
        take_index = store.cache.take_sample_index
        return [run_sync(take_index(build_key(1), sample_count, 60)) for _ in range(count)]

    assert take_indexes(5) == [0, 1, 2, 0, 1]
    store.cache.restore_sample_index(build_key(1), 0)
    assert take_indexes(3) == [0, 2, 1]
    assert take_indexes(257, sample_count=256) == [*range(256), 0]
