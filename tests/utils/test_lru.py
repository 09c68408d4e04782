from random import Random

from payonce.utils.lru import ThreadSafeLRUCache


def test_get_returns_the_latest_value_within_the_size_limit():
    rng, cache, latest = Random(1), ThreadSafeLRUCache(100), {}
    for step in range(5000):
        key, size = rng.randrange(60), rng.randint(1, 25)
        if rng.random() < 0.5:
            latest[key] = (step, size)
            cache.put(key, latest[key], size)
            assert cache.get(key) == latest[key]
        else:
            assert cache.get(key) in (None, latest.get(key))
    assert sum(value[1] for value in map(cache.get, latest) if value) <= 100


def test_least_recently_used_item_is_evicted():
    cache = ThreadSafeLRUCache(8)
    cache.put("used", 1)
    cache.put("idle", 2)
    for key in range(100):
        cache.put(key, key)
        assert cache.get("used") == 1
    assert cache.get("idle") is None


def test_oversized_value_is_not_stored():
    cache = ThreadSafeLRUCache(8)
    cache.put("large", 1, 3)
    assert cache.get("large") is None


def test_item_expires_ttl_seconds_after_its_put(monkeypatch):
    cache = ThreadSafeLRUCache(8, ttl=10)
    monkeypatch.setattr("payonce.utils.lru.monotonic", iter([0, 9, 10]).__next__)
    cache.put("key", 1)
    assert [cache.get("key"), cache.get("key")] == [1, None]
