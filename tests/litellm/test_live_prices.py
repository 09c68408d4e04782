"""Under LiteLLM, an attempt's cost equals LiteLLM's own `response_cost`."""

import copy

import litellm
import pytest

from payonce import Settings
from payonce.litellm import PayOnceCallback
from payonce.pricing.price import parse_revision
from tests.support import read_records

pytestmark = pytest.mark.slow

RATES = {"input_cost_per_token": 1e-3, "output_cost_per_token": 2e-3}
MODEL_ENTRY = {"litellm_provider": "openai", "mode": "chat", "max_output_tokens": 100, **RATES}


@pytest.fixture
def get_costs(tmp_path, provider, monkeypatch):
    """Return a function that makes a call and returns payonce's cost and LiteLLM's."""
    for name in ("model_cost", "cost_discount_config", "cost_margin_config"):
        monkeypatch.setattr(litellm, name, copy.deepcopy(getattr(litellm, name)))
    litellm.callbacks = [PayOnceCallback(Settings(dir=tmp_path, budget_total=100))]

    def get_costs(model):
        response = litellm.completion(
            model=f"openai/{model}",
            messages=[{"role": "user", "content": "Hi"}],
            api_base=f"{provider.url}/v1",
            api_key="k",
        )
        attempt = read_records(tmp_path, "attempt", at_least=provider.count())[-1]
        return float(attempt["cost_usd"]), response._hidden_params["response_cost"]

    yield get_costs
    litellm.logging_callback_manager._reset_all_callbacks()
    monkeypatch.undo()
    # `register_model` clears LiteLLM's cache of price lookups.
    litellm.register_model({"payonce-test-model": MODEL_ENTRY})


def test_registered_price_change_applies_immediately(get_costs):
    litellm.register_model({"registered-later": MODEL_ENTRY})
    assert get_costs("registered-later") == pytest.approx((0.02, 0.02))
    litellm.register_model({"registered-later": MODEL_ENTRY | {"input_cost_per_token": 2e-3}})
    assert get_costs("registered-later") == pytest.approx((0.03, 0.03))


def test_registered_price_overrides_scheduled_pricing(get_costs):
    price_change = {"effective_at": "2020-01-01T00:00:00Z", "input_cost_per_token": 2e-3}
    litellm.model_cost["scheduled"] = MODEL_ENTRY | {"scheduled_pricing": [price_change]}
    assert get_costs("scheduled") == pytest.approx((0.03, 0.03))
    litellm.register_model({"scheduled": {"input_cost_per_token": 5e-3}})
    assert get_costs("scheduled") == pytest.approx((0.06, 0.06))


@pytest.mark.parametrize(
    ("discounts", "margins", "expected"),
    [
        ({"openai": 0.2}, {}, 0.016),
        ({"anthropic": 0.2}, {"global": 0.1}, 0.022),
        ({"openai": 0.5}, {"openai": {"percentage": 0.1, "fixed_amount": 0.001}}, 0.012),
    ],
)
def test_discounts_and_margins_apply(get_costs, discounts, margins, expected):
    litellm.register_model({"marked-up": MODEL_ENTRY})
    assert get_costs("marked-up") == pytest.approx((0.02, 0.02))
    litellm.cost_discount_config.update(discounts)
    litellm.cost_margin_config.update(margins)
    assert get_costs("marked-up") == pytest.approx((expected, expected))


def test_provider_cost_has_the_discount_without_the_margin(get_costs, tmp_path):
    litellm.register_model({"marked-up": MODEL_ENTRY})
    litellm.cost_discount_config["openai"] = 0.5
    litellm.cost_margin_config["openai"] = {"percentage": 0.2, "fixed_amount": 0.001}
    get_costs("marked-up")
    [attempt] = read_records(tmp_path, "attempt")
    assert (attempt["cost_usd"], attempt["provider_cost_usd"]) == ("0.013", "0.01")


@pytest.mark.parametrize("setting", ["cost_discount_config", "cost_margin_config"])
@pytest.mark.usefixtures("get_costs")
def test_router_attempt_records_its_markup_in_the_pricing_revision(provider, tmp_path, setting):
    params = {"model": "openai/gpt-4o", "api_base": f"{provider.url}/v1", "api_key": "k"}
    router = litellm.Router([{"model_name": "chat", "litellm_params": params}])
    messages = [{"role": "user", "content": "Hi"}]
    router.completion("chat", messages)
    getattr(litellm, setting)["openai"] = 0.5
    router.completion("chat", messages)
    attempts = read_records(tmp_path, "attempt", at_least=2)
    revisions = [parse_revision(attempt["pricing_revision"]) for attempt in attempts]
    assert revisions == [("litellm", False, None), ("litellm", True, None)]
