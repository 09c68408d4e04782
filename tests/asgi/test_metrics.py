from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from payonce.telemetry.counters import MAX_MODELS
from tests.asgi.harness import build_one_dollar_request
from tests.support import build_chat_body


async def scrape_metrics(harness):
    families = text_string_to_metric_families(
        (await harness.request_admin("GET", "/payonce/metrics")).text
    )
    return {
        (sample.name.removeprefix("payonce_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


async def test_metrics_count_hits_misses_attempts_tokens_and_costs(create_harness):
    harness = create_harness(budget_total="1.5")
    harness.provider.script(times=1, cache_read_tokens=4)
    harness.provider.script(times=1, status=504)
    await harness.post_each(
        *[build_one_dollar_request()] * 3,
        build_one_dollar_request(temperature=1),
        build_one_dollar_request("refused"),
    )
    expected = {
        ("response_cache_hits_total", "metered", "chat"): 2,
        ("response_cache_misses_total", "metered", "chat"): 2,
        ("response_cache_bypasses_total", "temperature"): 1,
        ("response_cache_entries",): 1,
        ("attempts_total", "metered", "settled"): 1,
        ("attempts_total", "metered", "pending"): 1,
        ("attempts_total", "metered", "refused"): 1,
        ("tokens_total", "input", "metered"): 14,
        ("tokens_total", "cache_read", "metered"): 4,
        ("tokens_total", "cache_write", "metered"): None,
        ("settled_cost_usd_total", "metered"): 0.005,
        ("pending_exposure_usd",): 1,
        ("refusals_total", "budget_exceeded"): 1,
        ("prompt_cache_outcomes_total", "metered", "read"): 1,
        ("added_latency_seconds_count",): 4,
    }
    samples = await scrape_metrics(harness)
    assert {series: samples.get(series) for series in expected} == expected


async def test_metrics_are_in_the_default_prometheus_registry(harness):
    await harness.post_twice()
    labels = {"service": "chat", "model": "gpt-4o-mini"}
    assert REGISTRY.get_sample_value("payonce_response_cache_hits_total", labels) == 1


async def test_invented_model_names_cannot_grow_the_labels_without_bound(harness):
    harness.provider.script(times=5, status=404)
    await harness.post_each(
        *(build_chat_body(model=f"invented-{n}") for n in range(MAX_MODELS + 50))
    )
    labels = {label for series in await scrape_metrics(harness) for label in series[1:]}
    assert "invented-0" not in labels
    assert sum(label.startswith("invented") for label in labels) == MAX_MODELS
    assert labels.isdisjoint(harness.read_column("attempt", "tenant"))
