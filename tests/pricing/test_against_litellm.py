"""A seeded sweep over the table's models, against the installed LiteLLM's own cost."""

import inspect
import random
import time
from collections import Counter
from importlib.metadata import version

import pytest
from packaging.version import Version

from payonce.formats.usage import TokenUsage
from payonce.pricing.cost import calculate_cost
from payonce.pricing.names import normalize_provider
from payonce.pricing.rates import RateKey
from tests.pricing.tables import PRICES, load_litellm_table

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

IS_OLD = Version(version("litellm")) < Version("1.108")
TIERS = ("flex", "priority", "ultrafast")
REGIONS = {
    "openai": ("data_residency", ["eu", "us", "gov"]),
    "vertex_ai": ("vertex_location", ["global", "us-east5"]),
    "bedrock": ("region_name", ["us-east-1", "eu-west-3", "ap-northeast-1", "us-gov-west-1"]),
}


def build_random_usage(rng, entry):
    """Usage of a shape that this model can report."""
    inputs = rng.choice([900, 30_000, 150_000, 200_000, 200_001, 300_000, 600_000])
    provider = normalize_provider(entry["litellm_provider"])

    def draw_count(limit, key=None):
        return rng.randrange(limit) if (not key or entry.get(key)) and rng.random() < 0.6 else 0

    # Older releases take a cache read with no listed price to be free.
    read = draw_count(inputs // 8, "cache_read_input_token_cost" if IS_OLD else None)
    written = draw_count(inputs // 8, "cache_creation_input_token_cost")
    audio = draw_count(inputs // 8, "input_cost_per_audio_token")
    tiers = [tier for tier in TIERS if f"input_cost_per_token_{tier}" in entry]
    counts_searches = provider in ("anthropic", "gemini") or "gemini" in entry["name"]
    counts_searches = counts_searches and provider in ("anthropic", "gemini", "vertex_ai")
    maps = draw_count(3, "google_maps_grounding_cost_per_query") if counts_searches else 0
    options = [(), ("us",), ("fast",), ("us", "fast")] if provider == "anthropic" else [()]
    return TokenUsage(
        input_tokens=inputs,
        output_tokens=rng.randrange(400, 4000),
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=draw_count(written + 1, "cache_creation_input_token_cost_above_1hr"),
        audio_input_tokens=audio,
        cached_audio_tokens=draw_count(min(audio, read) + 1, "cache_read_input_audio_token_cost"),
        image_input_tokens=draw_count(inputs // 8, "input_cost_per_image_token"),
        reasoning_tokens=draw_count(100),
        audio_output_tokens=draw_count(100, "output_cost_per_audio_token"),
        image_output_tokens=draw_count(100, "output_cost_per_image_token"),
        video_output_tokens=draw_count(100, "output_cost_per_video_token"),
        web_searches=draw_count(4, "search_context_cost_per_query") if counts_searches else 0,
        uses={"maps": maps} if maps else {},
        service_tier=rng.choice([None, "default", *tiers]),
        surcharges=rng.choice(options),
    )


def calculate_litellm_cost(litellm, name, provider, usage, region):
    writes = {
        "ephemeral_5m_input_tokens": usage.cache_write_tokens - usage.cache_write_1h_tokens,
        "ephemeral_1h_input_tokens": usage.cache_write_1h_tokens,
    }
    searches = {"web_search_requests": usage.web_searches} if usage.web_searches else {}
    inputs = {
        "cached_tokens": usage.cache_read_tokens,
        "cache_creation_tokens": usage.cache_write_tokens,
        "cache_creation_token_details": writes if usage.cache_write_1h_tokens else None,
        "audio_tokens": usage.audio_input_tokens,
        "image_tokens": usage.image_input_tokens,
        **({} if provider == "anthropic" else searches),
    }
    if usage.cached_audio_tokens:
        inputs["cached_tokens_details"] = {"audio_tokens": usage.cached_audio_tokens}
    if usage.uses:
        inputs["google_maps_grounding_requests"] = usage.uses["maps"]
    theirs = litellm.Usage(
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.output_tokens,
        total_tokens=usage.total_tokens,
        prompt_tokens_details=inputs,
        completion_tokens_details={
            "reasoning_tokens": usage.reasoning_tokens,
            "audio_tokens": usage.audio_output_tokens,
            "image_tokens": usage.image_output_tokens,
            "video_tokens": usage.video_output_tokens,
        },
        server_tool_use=searches if searches and provider == "anthropic" else None,
        inference_geo="us" if "us" in usage.surcharges else None,
        speed="fast" if "fast" in usage.surcharges else None,
    )
    response = litellm.ModelResponse(model=name, usage=theirs)
    where = {REGIONS[provider][0]: region} if region else {}
    if region == "gov":
        where = {"data_residency": "fedramp"}
    if "region_name" in where:
        response._hidden_params = dict(where)
    return 1e9 * litellm.completion_cost(
        response, model=name, custom_llm_provider=provider, service_tier=usage.service_tier, **where
    )


def test_cost_agrees_with_litellm_across_the_table():
    litellm = pytest.importorskip("litellm")
    litellm.suppress_debug_info = True
    takes = inspect.signature(litellm.completion_cost).parameters
    rng = random.Random(4)
    outcomes = Counter()
    unexplained = []
    for name, entry in load_litellm_table().items():
        listed = PRICES.find_price(name)
        if entry.get("mode") not in ("chat", "responses") or not (listed and listed.has_output):
            continue
        provider = normalize_provider(listed.provider)
        argument, regions = REGIONS.get(provider, (None, []))
        for _ in range(2):
            region = rng.choice([None, *regions]) if argument in takes else None
            usage = build_random_usage(rng, entry | {"name": name})
            price = PRICES.find_price(name, provider, None, region)
            before = calculate_cost(usage, price, PRICES, billed_output=True, at=time.time())
            try:
                theirs = calculate_litellm_cost(litellm, name, provider, usage, region)
            except Exception:
                outcomes["LiteLLM has no cost"] += 1
                continue
            # An off-peak window may open between the two calculations.
            after = calculate_cost(usage, price, PRICES, billed_output=True, at=time.time())
            if before is not None and min(abs(before - theirs), abs(after - theirs)) <= 1.01:
                outcomes["equal"] += 1
            elif reason := find_known_difference(name, provider, usage, price):
                outcomes[reason] += 1
            else:
                unexplained.append((name, region, before, round(theirs), usage))
    print(dict(outcomes))
    assert unexplained == []
    assert outcomes["equal"] > 0.9 * outcomes.total() > 3000


def find_known_difference(name, provider, usage, price):
    """docs/pricing.md lists these."""
    kinds = {
        "Fireworks' tiers": provider == "fireworks_ai" and usage.service_tier == "priority",
        "OpenCode's tiers": provider == "opencode" and usage.service_tier in TIERS,
        "a dearer tier with no long-context price": lacks_long_context_price(usage, price),
        "Perplexity's fees and cache prices": provider == "perplexity",
        "another entry's price": name.startswith(("together-ai-", "replicateopenai/"))
        or name.endswith("gemini-exp-1206"),
    }
    if IS_OLD:
        is_google = provider in ("gemini", "vertex_ai")
        is_cached = usage.cache_read_tokens or usage.cache_write_tokens
        kinds |= {
            "old: surcharges on cached tokens": usage.surcharges and is_cached,
            "old: cache prices": usage.cached_audio_tokens
            or (provider == "fireworks_ai" and is_cached)
            or (provider == "bedrock" and usage.cache_write_1h_tokens),
            "old: Google's tiers and searches": is_google
            and (usage.service_tier in ("flex", "priority") or usage.web_searches > 1),
            "old: long-context prices": provider in ("dashscope", "volcengine", "openrouter", "xai")
            and any(slot.above for slot in price.rate_table),
            "old: Together's size classes": provider == "together_ai",
            "old: Bedrock's regions": provider == "bedrock" and f"/{price.region}/" in price.model,
        }
    return next((kind for kind, applies in kinds.items() if applies), None)


def lacks_long_context_price(usage, price):
    context_threshold = max(
        (slot.above for slot in price.rate_table if slot.above < usage.input_tokens), default=0
    )
    is_premium_tier = usage.service_tier in ("priority", "ultrafast")
    return (
        is_premium_tier
        and context_threshold
        and RateKey("input", context_threshold, usage.service_tier) not in price.rate_table
    )
