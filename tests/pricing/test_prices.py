import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest

from payonce.config.policy import Policy
from payonce.formats.usage import TokenUsage
from payonce.pricing.cost import calculate_cost, estimate_usage_cost
from payonce.pricing.estimate import RequestPricingOptions, apply_pricing_options
from payonce.pricing.prices import PriceResolver
from tests.pricing.tables import BUNDLED, PRICES, load_litellm_table

SONNET = "claude-sonnet-4-5"
MILLION = 1_000_000


def calculate_test_cost(price, *, billed_output=True, at=None, **counters):
    price = PRICES.find_price(price) if isinstance(price, str) else price
    usage = TokenUsage(**counters)
    return calculate_cost(usage, price, PRICES, billed_output=billed_output, at=at)


def find_deployment_price(**entry):
    return PRICES.find_price("house-model", own=entry)


@pytest.mark.slow
def test_prices_load_without_importing_litellm():
    script = (
        "import sys, payonce.pricing.estimate; from tests.pricing.tables import PRICES;"
        "assert PRICES.find_price('gpt-4o');"
        "assert not {'litellm', 'tiktoken'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("model", "provider", "listed"),
    [
        ("gpt-4o", None, "gpt-4o"),
        ("GPT-4o", "openai", "gpt-4o"),
        ("openai/gpt-4o", None, "gpt-4o"),
        ("gpt-4o", "azure", "azure/gpt-4o"),
        ("azure/gpt-4o", "azure", "azure/gpt-4o"),
        ("ft:gpt-4o-2024-08-06:acme::9x", None, "ft:gpt-4o-2024-08-06"),
        (f"anthropic/{SONNET}", None, SONNET),
        (f"litellm_proxy/anthropic/{SONNET}", None, SONNET),
        (SONNET, "vertex_ai", f"vertex_ai/{SONNET}"),
        ("models/gemini-2.5-flash", None, "gemini/gemini-2.5-flash"),
        ("publishers/google/models/gemini-2.5-flash", None, "gemini-2.5-flash"),
        ("bedrock/converse/us.amazon.nova-pro-v1:0", None, "us.amazon.nova-pro-v1:0"),
        ("bedrock/xx-north-9/amazon.nova-pro-v1:0", None, "amazon.nova-pro-v1:0"),
        ("jp.amazon.nova-pro-v1:0", "bedrock", "eu.amazon.nova-pro-v1:0"),
        (
            "arn:aws:bedrock:us-east-1:1:inference-profile/us.amazon.nova-pro-v1:0",
            None,
            "us.amazon.nova-pro-v1:0",
        ),
        ("mistral-large-latest", None, "mistral/mistral-large-latest"),
        ("ollama_chat/llama3", None, "ollama/llama3"),
    ],
)
def test_common_model_names_resolve_to_their_entry(model, provider, listed):
    assert PRICES.find_price(model, provider).model == listed


@pytest.mark.parametrize(
    ("model", "provider"),
    [
        *((name, None) for name in ("", "/", "sample_spec", "fallback_generalizations")),
        *((name, None) for name in ("gpt-4o-ultra", "ft:gpt-4:acme::1", "acme/gpt-4o")),
        ("gpt-4o", "hosted_vllm"),
        ("openai/" * 100_000, None),
        ("\ud800", None),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_unknown_model_has_no_price(model, provider):
    assert PRICES.find_price(model, provider) is None


def test_only_local_and_free_models_cost_nothing():
    for name in load_litellm_table():
        if (price := PRICES.find_price(name)) and not any(price.rate_table.values()):
            assert price.provider in ("ollama", "lemonade") or name.endswith(":free")
    assert calculate_test_cost("ollama/llama3", input_tokens=9, output_tokens=9) == 0


def test_every_priced_entry_is_found_under_its_own_name():
    for name, entry in load_litellm_table().items():
        if entry.get("input_cost_per_token"):
            assert PRICES.find_price(name).model == name


def test_price_precedence_is_policy_then_deployment_then_table():
    prices = PriceResolver(Policy(prices={"GPT-4O": {"input_cost_per_token": "1e-6"}}), BUNDLED)
    deployment = {"input_cost_per_token": 7e-6, "output_cost_per_token": "0.000002"}
    price = prices.find_price("openai/gpt-4o", own=deployment)
    assert calculate_test_cost(price, input_tokens=1, output_tokens=10) == 21_000
    assert (price.provider, price.max_output_tokens) == ("openai", 16384)
    assert price.revision.startswith("policy:")


def test_entry_with_only_limits_does_not_change_the_rates():
    price = PRICES.find_price(
        "gpt-4o", own={"max_output_tokens": "100", "input_cost_per_token": None}
    )
    assert (price.rate_table, price.max_output_tokens) == (
        PRICES.find_price("gpt-4o").rate_table,
        100,
    )
    assert find_deployment_price(max_output_tokens=100) is None


@pytest.mark.parametrize("junk", [-1, "abc", float("nan"), "inf", True, [1], object()])
def test_invalid_price_is_ignored(junk):
    assert find_deployment_price(input_cost_per_token=junk) is None


def test_override_rescales_derived_rates():
    usage = {"input_tokens": 300_000, "output_tokens": 50, "cache_read_tokens": 900}
    usage |= {"cache_write_tokens": 700, "cache_write_1h_tokens": 200}
    double = PRICES.find_price(
        SONNET, own={"input_cost_per_token": 6e-6, "output_cost_per_token": 3e-5}
    )
    free = PRICES.find_price(SONNET, own={"input_cost_per_token": 0, "output_cost_per_token": 0})
    assert calculate_test_cost(double, **usage) == 2 * calculate_test_cost(SONNET, **usage)
    assert calculate_test_cost(free, **usage, web_searches=2) == 0


def test_aliases_chain_ignore_case_and_may_loop():
    prices = PriceResolver(
        Policy(aliases={"Fast": "small", "small": "gpt-4o-mini", "a": "b", "b": "a"}), BUNDLED
    )
    assert prices.find_price("FAST").model == "gpt-4o-mini"
    assert prices.find_price("fast", "azure").model == "azure/gpt-4o-mini"
    assert prices.find_price("a") is prices.find_price("acme/fast") is None


def test_the_revision_follows_the_content():
    assert (
        PriceResolver(Policy(), BUNDLED).find_price("gpt-4o").revision
        == PRICES.find_price("openai/gpt-4o").revision
    )
    assert (
        find_deployment_price(input_cost_per_token=1e-6).revision
        != find_deployment_price(input_cost_per_token=2e-6).revision
    )


def test_cost_is_exact_and_rounded_up_once():
    price = find_deployment_price(
        input_cost_per_token="1e-10", output_cost_per_token=3.0000000000000004e-07
    )
    assert calculate_test_cost(price, input_tokens=11, output_tokens=0) == 2
    assert calculate_test_cost(price, input_tokens=0, output_tokens=MILLION) == 300 * MILLION


def test_cached_tokens_are_priced_once():
    usage = {"output_tokens": 0, "cache_read_tokens": 17_817}
    assert calculate_test_cost("gpt-4o", input_tokens=17_903, **usage) == 86 * 2500 + 17_817 * 1250
    assert calculate_test_cost("gpt-4o", input_tokens=10, **usage) == 17_817 * 1250


def test_cache_writes_default_to_the_requested_ttl():
    usage = {"input_tokens": 100, "output_tokens": 0, "cache_write_tokens": 100}
    assert calculate_test_cost(SONNET, **usage) == 375_000

    def calculate_one_hour_cost(**more):
        usage_with_options = apply_pricing_options(
            TokenUsage(**usage, **more), RequestPricingOptions(one_hour_cache=True)
        )
        return calculate_cost(
            usage_with_options, PRICES.find_price(SONNET), PRICES, billed_output=True
        )

    assert (calculate_one_hour_cost(), calculate_one_hour_cost(cache_write_1h_tokens=0)) == (
        600_000,
        375_000,
    )


def test_a_missing_counter_or_price_is_no_cost():
    assert (
        calculate_test_cost("gpt-4o", input_tokens=5)
        is calculate_test_cost("gpt-4o", output_tokens=5)
        is None
    )
    assert calculate_test_cost("gpt-4o", input_tokens=5, total_tokens=6) == 22_500
    assert calculate_test_cost("gpt-4o", input_tokens=0, output_tokens=0) == 0
    assert (
        calculate_test_cost(
            find_deployment_price(input_cost_per_token=1e-6), input_tokens=1, output_tokens=1
        )
        is None
    )


def test_embeddings_and_rerank():
    assert (
        calculate_test_cost("text-embedding-3-small", billed_output=False, input_tokens=100) == 2000
    )
    assert calculate_test_cost("rerank-v3.5", billed_output=False, search_units=3) == 6 * MILLION
    assert calculate_test_cost("rerank-v3.5", billed_output=False, input_tokens=3) is None
    assert calculate_test_cost("voyage/rerank-2", billed_output=False, total_tokens=10) == 500


def test_delegated_work_is_priced_as_its_own_model():
    part, usage = (
        TokenUsage(input_tokens=1, output_tokens=1),
        {"input_tokens": 1, "output_tokens": 0},
    )
    assert calculate_test_cost(SONNET, **usage, delegated=(("claude-haiku-4-5", part),)) == 9000
    assert calculate_test_cost(SONNET, **usage, delegated=(("unheard-of", part),)) is None


def test_off_peak_and_scheduled_prices_follow_the_clock():
    price = find_deployment_price(
        input_cost_per_token=2e-9,
        off_peak_pricing={
            "input_cost_per_token": 1e-9,
            "windows": [{"hours_utc": "22:00-02:00", "weekdays": [1, "Tuesday"]}],
        },
        scheduled_pricing=[{"effective_at": "2030-01-09T00:00:00Z", "input_cost_per_token": 5e-9}],
    )

    def calculate_cost_at(day, hour):
        at = datetime(2030, 1, day, hour, tzinfo=UTC).timestamp()
        return calculate_test_cost(price, billed_output=False, input_tokens=1, at=at)

    assert [
        calculate_cost_at(6, 23),
        calculate_cost_at(7, 21),
        calculate_cost_at(7, 22),
        calculate_cost_at(8, 1),
        calculate_cost_at(8, 2),
        calculate_cost_at(9, 1),
    ] == [2, 2, 1, 1, 2, 5]
    assert price.get_max_rates(1).input == price.get_rates(1, at=2e9).input


def test_estimated_cost_includes_a_scheduled_increase():
    rise = {"input_cost_per_token": 5e-9, "output_cost_per_second": 2e-8}
    price = find_deployment_price(
        input_cost_per_token=2e-9,
        output_cost_per_second=1e-8,
        scheduled_pricing=[{"effective_at": "2020-01-01T00:00:00Z", **rise}],
    )
    assert estimate_usage_cost(TokenUsage(input_tokens=1, output_tokens=0), price, PRICES) == 5
    assert calculate_test_cost(price, is_billed_per_unit=True, uses={"output_second": 1}) == 20


@pytest.mark.parametrize(
    "long_context",
    [
        {"input_cost_per_token_above_272k_tokens": 4e-9},
        {"tiered_pricing": [{"range": [272_000, MILLION], "input_cost_per_token": 4e-9}]},
    ],
)
@pytest.mark.parametrize(("tier", "rate"), [(None, 4), ("flex", 4), ("ultrafast", 24)])
def test_extrapolated_tier_rate_is_used_only_in_estimates(long_context, tier, rate):
    price = find_deployment_price(
        input_cost_per_token=2e-9,
        input_cost_per_token_flex=1e-9,
        input_cost_per_token_ultrafast=12e-9,
        **long_context,
    )
    spent = calculate_test_cost(price, billed_output=False, input_tokens=300_000, service_tier=tier)
    assert spent == (None if tier == "ultrafast" else 300_000 * rate)
    usage = TokenUsage(input_tokens=300_000, output_tokens=0, service_tier=tier)
    assert estimate_usage_cost(usage, price, PRICES) == 300_000 * rate


def test_a_twelve_hour_write_has_its_price_in_each_tier_and_context_size():
    entry = load_litellm_table()["gpt-6-astra"]
    for tokens, size_suffix in ((1000, ""), (300_000, "_above_272k_tokens")):
        for tier in ("", "_flex", "_ultrafast"):
            written = {"input_tokens": tokens, "cache_write_1h_tokens": tokens, "output_tokens": 0}
            spent = calculate_test_cost("gpt-6-astra", **written, service_tier=tier[1:])
            listed = entry[f"cache_creation_input_token_cost_above_12hr{size_suffix}{tier}"]
            assert spent == round(tokens * listed * 1e9)


@pytest.mark.parametrize(
    ("model", "maker", "listed"),
    [
        ("openai/gpt-5", "openai", "gpt-5"),
        ("anthropic/claude-sonnet-4.5", "anthropic", "claude-sonnet-4-5"),
        ("google/gemini-2.5-flash", "gemini", "gemini-2.5-flash"),
    ],
)
def test_openrouter_model_uses_the_vendor_list_price(model, maker, listed):
    rates = PRICES.find_price(model, "openrouter").get_rates(1)
    assert rates[:2] == PRICES.find_price(listed, maker).get_rates(1)[:2]


def test_text_usage_short_path_matches_the_general_calculation():
    counters = {"input_tokens": 900, "cache_read_tokens": 300}
    counters |= {"output_tokens": 70, "reasoning_tokens": 20}
    prices = [
        price for name in list(load_litellm_table())[::20] if (price := PRICES.find_price(name))
    ]
    assert sum(price.standard_rates is not None for price in prices) > 50
    for price in prices:
        # `search_context_size` disables the short path and has no cost without a search.
        expected = calculate_test_cost(price, search_context_size="low", **counters)
        assert calculate_test_cost(price, **counters) == expected, price.model
