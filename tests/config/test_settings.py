from decimal import Decimal

import pytest

from payonce import ConfigError, Settings


def test_the_defaults_disable_the_cache_and_budgets():
    expected = {"cache_enabled": False, "cache_ttl": 3600, "cache_max_size": 10_000}
    expected |= {"cache_only_deterministic": True, "cache_skip_streaming": True, "auth_lease": 0}
    expected |= {"budget_total": None, "budget_period": "day", "admin_token": None}
    assert Settings().model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("cache_ttl", "90", 90),
        ("cache_ttl", "90s", 90),
        ("cache_ttl", "15m", 900),
        ("cache_ttl", '"1 Hour"\r', 3600),
        ("cache_ttl", "7d", 604_800),
        ("cache_ttl", "", 3600),
        ("cache_max_bytes", "2MiB", 2 << 20),
        ("budget_total", "$1,500.10", Decimal("1500.10")),
        ("budget_total", "0", 0),
        ("budget_period", "Month", "month"),
        ("budget_release_statuses", "400-402, 503", {400, 401, 402, 503}),
        ("auth", "Trusted", "trusted"),
        ("routes", "/ask/=OpenAI_Chat, /x=none", {"/ask": "openai_chat", "/x": "none"}),
    ],
)
def test_values_are_parsed_leniently(monkeypatch, name, text, value):
    monkeypatch.setenv(f"PAYONCE_{name.upper()}", text)
    assert getattr(Settings(), name) == value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("CACHE_TTL", ttl) for ttl in ("0", "8d", "-1", "1h30m", "inf")),
        *(("BUDGET_TOTAL", usd) for usd in ("-1", "1,500", "nan", "ten", "1e30")),
        ("CACHE_ENABLED", "maybe"),
        ("CACHE_MAX_SIZE", "0"),
        ("CACHE_BASELINE_SHARE", "10"),
        ("BUDGET_PERIOD", "year"),
        ("BUDGET_RELEASE_STATUSES", "200"),
        ("BUDGET_RELEASE_STATUSES", "499-400"),
        ("AUTH", "none"),
        ("AUTH_LEASE", "61"),
        ("ROUTES", "/ask=chat"),
        ("REDIS_URL", "localhost"),
    ],
)
def test_an_invalid_value_error_names_the_variable(monkeypatch, name, text):
    monkeypatch.setenv(f"PAYONCE_{name}", text)
    with pytest.raises(ConfigError, match=f"^PAYONCE_{name}: "):
        Settings()


def test_a_misspelt_name_stops_start_up_with_a_suggestion(monkeypatch):
    monkeypatch.setenv("PAYONCE_BUDGET_TOTL", "5")
    with pytest.raises(ConfigError, match=r"PAYONCE_BUDGET_TOTL .* mean PAYONCE_BUDGET_TOTAL"):
        Settings()


def test_kubernetes_service_variables_are_ignored(monkeypatch):
    for name in ("SERVICE_HOST", "PORT", "REDIS_PORT_6379_TCP_ADDR"):
        monkeypatch.setenv(f"PAYONCE_{name}", "x")
    assert Settings().redis_url is None


def test_no_secret_is_shown_in_an_error_or_a_repr():
    with pytest.raises(ConfigError) as error:
        Settings(redis_url="user:hunter2@host")
    assert "hunter2" not in f"{error.value}{Settings(admin_token='hunter2')!r}"
