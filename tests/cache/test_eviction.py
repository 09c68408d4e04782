"""Eviction order, and the limits that vectors share with responses."""

import random

import pytest

from payonce.utils.concurrency import run_sync
from tests.backends.support import build_key, get_entry, open_ready_store, put_entry
from tests.redis_server import wait_until


def put_vectors(store, values, tenant="t", ttl=600, **labels):
    generation = run_sync(store.cache.get_generation())
    return run_sync(store.cache.put_vectors(values, tenant, ttl, generation, **labels))


def get_vectors(store, keys):
    return run_sync(store.cache.get_vectors(keys))


def count_pass_hits(store, names):
    hits = 0
    for name in names:
        if get_entry(store, build_key(name)):
            hits += 1
        else:
            assert put_entry(store, build_key(name))
    return hits


def test_cyclic_workload_slightly_above_max_size_mostly_hits(settings):
    with open_ready_store(settings, cache_max_size=100) as store:
        hits = [count_pass_hits(store, range(110)) for _ in range(12)]
        assert min(hits[1:]) > 110 * 0.6
        assert run_sync(store.cache.count_entries()) == 100


def test_new_working_set_replaces_the_old_in_one_pass(settings):
    with open_ready_store(settings, cache_max_size=100) as store:
        for _ in range(3):
            count_pass_hits(store, range(110))
        for names in (range(200, 300), range(400, 500), range(200, 300)):
            count_pass_hits(store, names)
            assert count_pass_hits(store, names) >= 95


def test_cyclic_vector_workload_slightly_above_max_bytes_mostly_hits(settings):
    keys = [build_key(name, "embedding") for name in range(1100)]
    with open_ready_store(settings, cache_max_bytes=100_000) as store:
        for index in range(4):
            misses = 0
            for start in range(0, 1100, 20):
                batch = keys[start : start + 20]
                values = dict(zip(batch, get_vectors(store, batch), strict=True))
                missing = {name: bytes(100) for name in batch if not values[name]}
                assert put_vectors(store, missing)
                misses += len(missing)
            assert index == 0 or misses < 1100 * 0.4


def test_vectors_count_only_against_max_bytes(settings):
    vectors = {build_key(name, "embedding"): b"%100d" % name for name in range(700)}
    with open_ready_store(settings, cache_max_size=1, cache_max_bytes=70_008) as store:
        put_entry(store, build_key("response"))
        assert put_vectors(store, vectors)
        assert get_vectors(store, [*vectors, build_key("other")]) == [*vectors.values(), None]
        assert get_entry(store, build_key("response"))
        assert run_sync(store.cache.count_entries()) == 1
        put_vectors(store, {build_key("one more", "embedding"): b"x"})
        assert get_entry(store, build_key("response")) is None


def test_ttl_and_purge_apply_to_vectors(store):
    keys = [build_key(name, "embedding", "embed") for name in range(4)]
    generation = run_sync(store.cache.get_generation())
    put_vectors(store, {keys[0]: b"v"}, ttl=0.05)
    put_vectors(store, {keys[1]: b"v"}, tenant="other")
    put_vectors(store, {keys[2]: b"v"}, response_models=("openai/text-embedding-3-small",))
    put_vectors(store, {keys[3]: b"v"})
    wait_until(lambda: get_vectors(store, keys) == [None, b"v", b"v", b"v"])
    assert run_sync(store.cache.purge("chat", None, None)) == 0
    assert run_sync(store.cache.purge(None, None, "other")) == 1
    assert run_sync(store.cache.purge("embedding", "text-embedding-3-small", None)) == 1
    assert not run_sync(store.cache.put_vectors({keys[0]: b"stale"}, "t", 60, generation))
    assert get_vectors(store, keys) == [None, None, None, b"v"]


@pytest.mark.parametrize("seed", range(2))
def test_every_put_is_stored_within_the_limits(settings, seed):
    rng = random.Random(seed)
    responses = [build_key(name) for name in range(12)]
    vectors = [build_key(name, "embedding") for name in range(30)]
    with open_ready_store(settings, cache_max_size=8, cache_max_bytes=2000) as store:
        for _ in range(120):
            value = rng.randbytes(rng.randint(1, 300))
            if rng.random() < 0.6:
                name = rng.choice(responses)
                put_entry(store, name, value)
                assert get_entry(store, name) == value
            else:
                names = rng.sample(vectors, 3)
                put_vectors(store, dict.fromkeys(names, value))
                assert get_vectors(store, names) == [value] * 3
            stored_values = list(filter(None, (get_entry(store, name) for name in responses)))
            assert len(stored_values) == run_sync(store.cache.count_entries()) <= 8
            assert (
                sum(map(len, [*stored_values, *filter(None, get_vectors(store, vectors))])) <= 2000
            )
