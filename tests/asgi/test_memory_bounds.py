"""Client input is not retained by any in-memory cache, whatever its size."""

import gc
import tracemalloc
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

import payonce
from payonce.tenants.callers import Identity
from payonce.utils.lru import MAX_KEY_BYTES, ThreadSafeLRUCache, memoize
from tests.asgi.harness import CHAT
from tests.asgi.proxies import require_api_key
from tests.support import build_auth_headers, build_chat_body

REQUEST_COUNT = 20
# Under the URL length limit of httpx.
VALUE_BYTES = 60_000

REQUEST_BUILDERS = {
    "key": lambda value: {"headers": build_auth_headers(value)},
    "second key": lambda value: {"headers": {"x-api-key": value}},
    "query key": lambda value: {"path": f"{CHAT}?key={value}"},
    "query": lambda value: {"path": f"{CHAT}?label={value}"},
    "path": lambda value: {"path": f"/{value}{CHAT}"},
    "host": lambda value: {"headers": {"host": value}},
    "cookie": lambda value: {"headers": {"cookie": f"session={value}"}},
    "header name": lambda value: {"headers": {value: "1"}},
    "accept-encoding": lambda value: {"headers": {"accept-encoding": value}},
    "revision": lambda value: {"headers": {"x-payonce-revision": value}},
    "model": lambda value: {"body": build_chat_body(model=value)},
    "user": lambda value: {"body": build_chat_body(user=value)},
    "field name": lambda value: {"body": build_chat_body(**{value: 1})},
}


async def measure_retained_bytes(send_request, request_count, value_bytes):
    """Return the memory still allocated after `send_request` ran with each of the values."""
    await send_request("warm-up")
    tracemalloc.start()
    try:
        for index in range(request_count):
            await send_request(f"{index}-".ljust(value_bytes, "x"))
        await send_request("cool-down")
        # The test client populates this cache.
        urlsplit.cache_clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("location", REQUEST_BUILDERS)
async def test_large_values_in_accepted_requests_are_not_retained(create_harness, location):
    harness = create_harness(policy={"cache": [{"ttl": 60}]})

    async def send_request(value):
        assert (await harness.post(**REQUEST_BUILDERS[location](value))).is_success
        harness.provider.reset()

    retained_bytes = await measure_retained_bytes(send_request, REQUEST_COUNT, VALUE_BYTES)
    assert retained_bytes < REQUEST_COUNT * VALUE_BYTES / 2


async def test_100_invalid_keys_of_1_mb_are_not_retained(create_harness):
    harness = create_harness(
        lambda app: require_api_key(app, {}), auth="subrequest", budget_total=10
    )

    async def send_request(key):
        assert (await harness.post(key=key)).status_code == 401

    assert await measure_retained_bytes(send_request, 100, 1_000_000) < 2_000_000


@pytest.mark.parametrize("wrap_key", [str, Identity, lambda text: (1, (text.encode(),))])
def test_memoize_caches_only_arguments_within_the_size_limit(wrap_key):
    calls = []

    @memoize(8)
    def record_call(key):
        calls.append(key)
        return len(calls)

    small_key, large_key = wrap_key("x"), wrap_key("x" * MAX_KEY_BYTES)
    assert [record_call(key) for key in (small_key, large_key) * 2] == [1, 2, 1, 3]


def test_lru_cache_does_not_store_an_oversized_key():
    cache = ThreadSafeLRUCache(8)
    cache.put(("x" * MAX_KEY_BYTES,), 1)
    assert cache.get(("x" * MAX_KEY_BYTES,)) is None


def test_the_memory_of_a_request_is_linear_in_its_attempt_count(tmp_path):
    body, settings = build_chat_body(), payonce.Settings(dir=tmp_path)

    def measure_open_attempts(attempt_count):
        with payonce.request(body, settings=settings), ExitStack() as attempts:
            tracemalloc.start()
            try:
                for _ in range(attempt_count):
                    attempts.enter_context(payonce.attempt(body, provider="openai"))
                return tracemalloc.get_traced_memory()[0]
            finally:
                tracemalloc.stop()

    measure_open_attempts(1)
    assert measure_open_attempts(400) < 6 * measure_open_attempts(100)
