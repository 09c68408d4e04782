"""The rules of the mock provider's prompt cache."""

import httpx
import pytest

from payonce.testing import Clock, Provider

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def post_blocks(provider, block_count, marked_indexes, **marker):
    """Send `block_count` blocks of 1,024 tokens each."""
    blocks = [{"type": "text", "text": f"{index:4096}"} for index in range(block_count)]
    for index in marked_indexes:
        blocks[index]["cache_control"] = {"type": "ephemeral", **marker}
    body = {"model": "m", "messages": [{"role": "user", "content": blocks}]}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(provider)) as client:
        return await client.post("http://provider/v1/messages", json=body)


@pytest.mark.parametrize(
    ("block_count", "delay", "ttl", "expected"),
    [(20, 299, "5m", 1024), (21, 0, "5m", 0), (1, 301, "5m", 0), (1, 301, "1h", 1024)],
)
async def test_an_entry_is_read_within_its_ttl_and_the_lookback(block_count, delay, ttl, expected):
    clock = Clock()
    provider = Provider(caches_prompts=True, clock=clock)
    await post_blocks(provider, 1, [-1], ttl=ttl)
    clock.advance(delay)
    response = await post_blocks(provider, block_count, [-1])
    assert response.json()["usage"]["cache_read_input_tokens"] == expected


@pytest.mark.parametrize(("count", "status"), [(4, 200), (5, 400)])
async def test_a_fifth_breakpoint_is_rejected(count, status):
    response = await post_blocks(Provider(caches_prompts=True), count, range(count))
    assert response.status_code == status
