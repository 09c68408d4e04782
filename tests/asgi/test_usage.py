import json
from decimal import Decimal

import pytest

from tests.asgi.harness import create_static_app, get_fields, get_token_counts
from tests.asgi.sample_requests import build_request


async def test_anthropic_input_includes_cache_reads_and_writes(harness):
    raw = {"input_tokens": 5, "output_tokens": 7, "cache_read_input_tokens": 128_955}
    raw["cache_creation_input_tokens"] = 1253
    harness.provider.script(raw_usage=raw)
    await harness.post(*build_request("anthropic_messages"))
    assert get_token_counts(harness.attempt) == (130_213, 7, 128_955, 1253)
    assert get_fields(harness.attempt, "raw_usage", "cache_outcome") == (raw, "read_write")


async def test_openai_input_is_not_counted_twice_and_only_its_uncached_part_pays_in_full(harness):
    harness.provider.script(input_tokens=17_903, cache_read_tokens=17_817, output_tokens=0)
    await harness.post()
    assert get_token_counts(harness.attempt) == (17_903, 0, 17_817, None)
    assert Decimal(harness.attempt["cost_usd"]) == 86 * Decimal("15e-8") + 17_817 * Decimal("75e-9")


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ({"input_tokens": 0, "output_tokens": 0}, (0, 0, "reported", "settled", "0")),
        ({"usage": False}, (None, None, "unavailable", "pending", None)),
        ({"raw_usage": {"prompt_tokens": 9}}, (9, None, "reported", "pending", None)),
        (
            {"raw_usage": {"prompt_tokens": -1, "completion_tokens": "7"}},
            (None, None, "unavailable", "pending", None),
        ),
    ],
)
async def test_zero_counts_are_recorded_and_unknown_counts_are_null(harness, script, expected):
    harness.provider.script(**script)
    await harness.post()
    names = ("input_tokens", "output_tokens", "usage_state", "settlement_state", "cost_usd")
    assert get_fields(harness.attempt, *names) == expected


async def test_a_search_that_the_response_reports_is_paid_for(create_harness):
    usage = {"input_tokens": 10, "output_tokens": 5}
    for requests in (0, 2):
        tool_usage = {"web_search": {"num_requests": requests}}
        response = {"status": "completed", "usage": usage, "tool_usage": tool_usage}
        harness = create_harness(create_static_app(json.dumps(response).encode()))
        await harness.post(*build_request("openai_responses", model="gpt-4o-search-preview"))
    cost_without_search, cost_with_searches = sorted(
        map(Decimal, harness.read_column("attempt", "cost_usd"))
    )
    assert cost_with_searches - cost_without_search >= Decimal("0.02")
