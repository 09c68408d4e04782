"""Checks of the settings, the policy and LiteLLM's callback configuration."""

import os
from collections.abc import Iterator

from payonce.cli.doctor.litellm_config import CALLBACK, LiteLLMConfig
from payonce.config.policy import Policy
from payonce.config.settings import Settings
from payonce.utils.findings import CheckFinding, report_error, report_ok, report_warning
from payonce.utils.formatting import format_count

_FALSE_VALUES = ("", "0", "false", "no", "off", "f", "n")


def has_budgets(settings: Settings, policy: Policy) -> bool:
    limits = (settings.budget_per_request, settings.budget_per_tenant, settings.budget_total)
    if any(limit is not None for limit in limits):
        return True
    return bool(policy.budgets or policy.tenants or settings.budget_source)


def check_settings(
    settings: Settings, policy: Policy, config: LiteLLMConfig | None
) -> Iterator[CheckFinding]:
    cache = "on" if settings.cache_enabled else "off"
    if "cache_enabled" not in settings.model_fields_set:
        cache = "off (on in `payonce serve`)"
    budgets = "budgets are set" if has_budgets(settings, policy) else "no budget is set"
    yield report_ok(f"The settings are valid: the cache is {cache}, and {budgets}.")
    if settings.mode == "observe":
        yield report_warning(
            "PAYONCE_MODE is observe, so nothing is served from the cache or refused.",
            "Unset it once `payonce report` shows what you expect.",
        )
    elif settings.cache_enabled and settings.auth is None and config is None:
        # Not a warning: only the middleware needs PAYONCE_AUTH, and it validates that at start-up.
        yield report_ok(
            "PAYONCE_AUTH is not set, which suits LiteLLM's callback and `payonce serve`. "
            "The middleware then starts only with `authorize=`."
        )


def describe_policy(settings: Settings, policy: Policy) -> Iterator[CheckFinding]:
    if settings.policy_file:
        budgets = format_count(len(policy.budgets) + len(policy.tenants), "budget")
        rules = format_count(len(policy.cache), "cache rule")
        prices = format_count(len(policy.prices), "price")
        yield report_ok(f"{settings.policy_file} is valid: {budgets}, {rules}, {prices}.")


def check_callback(config: LiteLLMConfig) -> Iterator[CheckFinding]:
    callbacks = config.get_callbacks("callbacks")
    logging_callbacks = config.get_callbacks("success_callback") + config.get_callbacks(
        "failure_callback"
    )
    misspelt = [name for name in callbacks if name.partition(".")[0] == "payonce"]
    if config.has_payonce_callback():
        yield report_ok(f"{config.path} loads the callback.")
    elif misspelt:
        yield report_error(
            f"{config.path} names `{misspelt[0]}`, which is not payonce's callback.",
            f"Write `{CALLBACK}`.",
        )
    elif CALLBACK in logging_callbacks:
        yield report_error(
            f"{config.path} has the callback in a list that runs only after a call, so nothing "
            "is cached, budgeted or recorded.",
            "Move it to `litellm_settings.callbacks`.",
        )
    else:
        yield report_warning(
            f"{config.path} does not name payonce's callback.",
            f"Add `callbacks: {CALLBACK}` under `litellm_settings`.",
        )


def check_rust_gateway() -> Iterator[CheckFinding]:
    if os.environ.get("LITELLM_RUST_FIRST", "").strip().lower() not in _FALSE_VALUES:
        yield report_warning(
            "LITELLM_RUST_FIRST is on. With payonce's callback, LiteLLM's Rust gateway hands "
            "requests back to its far slower Python proxy.",
            "To keep its speed, take the callback out and put payonce in front of the gateway: "
            "`payonce serve --upstream http://127.0.0.1:4000 --port 4001`.",
        )
