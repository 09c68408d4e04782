"""Checks the age of the price table, and that each configured or used model has a price."""

import os
from collections.abc import Iterator
from pathlib import Path

from payonce.cli.doctor.configuration import has_budgets
from payonce.cli.doctor.litellm_config import ConfiguredDeployment, LiteLLMConfig
from payonce.config.budget_rule import build_model_names, matches_model_names
from payonce.config.policy import Policy
from payonce.config.settings import Settings
from payonce.formats.values import as_str
from payonce.ledger.check import RECENT_DAYS, count_unpriced_attempts
from payonce.ledger.reader import LedgerError
from payonce.pricing.price import ModelPrice
from payonce.pricing.prices import (
    PriceResolver,
    PriceTable,
    get_refreshed_table_path,
    get_table_age,
    parse_table,
)
from payonce.pricing.regions import parse_region
from payonce.utils.errors import ConfigError
from payonce.utils.findings import (
    CheckFinding,
    report_error,
    report_ok,
    report_skipped,
    report_warning,
)
from payonce.utils.formatting import format_count

_MAX_TABLE_AGE_DAYS = 30
_MAX_LISTED_MODELS = 10
_REFRESH_COMMAND = "`payonce prices refresh`"
_ADD_PRICE_REMEDIATION = "Give it an entry under `aliases` or `prices` in the policy file."
# In other modes, such as images and speech, a missing price causes no refusal.
_PRICE_REQUIRED_MODES = ("", "chat", "completion", "responses", "embedding", "rerank")


def check_prices(
    settings: Settings, policy: Policy, config: LiteLLMConfig | None
) -> Iterator[CheckFinding]:
    yield from _check_refreshed_table(settings)
    try:
        prices = PriceResolver(policy, PriceTable(settings))
    except ConfigError as error:
        yield report_error(f"{error}.", "Point it at a table in LiteLLM's format, or unset it.")
        return
    yield _check_table_age(settings)
    is_enforced = has_budgets(settings, policy) and settings.mode == "enforce"
    deployments = config.list_deployments() if config else []
    if config:
        yield from _check_deployments(
            deployments, policy, _load_litellm_table(settings), is_enforced
        )
    yield from _check_policy(policy, prices, is_enforced)
    yield from _check_budget_rules(policy, prices, deployments)
    yield from _check_ledger(settings, prices)


def _check_refreshed_table(settings: Settings) -> Iterator[CheckFinding]:
    path = get_refreshed_table_path(settings)
    if settings.price_table is None and path.is_file():
        try:
            parse_table(path.read_bytes())
        except ValueError as error:
            yield report_warning(f"{path} is ignored: {error}.", f"Run {_REFRESH_COMMAND}.")


def _check_table_age(settings: Settings) -> CheckFinding:
    age = get_table_age(settings)
    if age is None:
        return report_warning("There is no price table.", f"Run {_REFRESH_COMMAND}.")
    message = f"The price table: {age}."
    if age.days <= _MAX_TABLE_AGE_DAYS:
        return report_ok(message)
    if age.source == "own":
        return report_warning(message, f"Bring {age.path} up to date.")
    return report_warning(
        message, f"Run {_REFRESH_COMMAND}. The callback uses LiteLLM's own table instead."
    )


def _load_litellm_table(settings: Settings) -> PriceTable:
    """Return LiteLLM's table: the refreshed one, unless LITELLM_LOCAL_MODEL_COST_MAP is set."""
    changes: dict[str, Path | None] = {"price_table": None}
    if os.environ.get("LITELLM_LOCAL_MODEL_COST_MAP", "").lower() == "true":
        changes["dir"] = settings.dir / "without-a-refreshed-table"
    return PriceTable(settings.model_copy(update=changes))


def _check_deployments(
    deployments: list[ConfiguredDeployment], policy: Policy, table: PriceTable, is_enforced: bool
) -> Iterator[CheckFinding]:
    prices = PriceResolver(policy, table)
    # An ordered set: deployments of one model in several accounts give the same finding.
    findings: dict[CheckFinding, None] = {}
    priced_count = 0
    for deployment in deployments:
        finding = _check_deployment(deployment, prices, table, is_enforced)
        if finding:
            findings[finding] = None
        else:
            priced_count += 1
    if priced_count:
        yield report_ok(
            f"Models in LiteLLM's config that have a price: {priced_count} of {len(deployments)}."
        )
    yield from findings


def _check_deployment(
    deployment: ConfiguredDeployment, prices: PriceResolver, table: PriceTable, is_enforced: bool
) -> CheckFinding | None:
    if not deployment.model:
        return report_skipped(
            f"`{deployment.group}` names no model, or a variable that is not set."
        )
    price = _resolve_deployment_price(deployment, prices)
    if price.has_input:
        return None
    table_entry = table.get_entry(price.model) or {}
    mode = as_str(deployment.settings.get("mode") or table_entry.get("mode"))
    needs_price = mode in _PRICE_REQUIRED_MODES
    if price.fees and not (mode and needs_price):
        return None
    if table_entry and not needs_price:
        # The model may be priced per pixel or page, in which case LiteLLM's cost is recorded.
        return None
    if "*" in deployment.model:
        return report_skipped(
            f"`{deployment.model}` is a wildcard, so its models are known only in use."
        )
    return _report_missing_price(
        f"`{deployment.group}` ({deployment.model}) has no price",
        "Set `base_model`, or `input_cost_per_token` and `output_cost_per_token`, in its "
        f"`model_info`. If the model is new, upgrade LiteLLM or run {_REFRESH_COMMAND}.",
        is_enforced and needs_price,
    )


def _resolve_deployment_price(
    deployment: ConfiguredDeployment, prices: PriceResolver
) -> ModelPrice:
    """Parse the provider from the name: LiteLLM's lookup starts a login for some providers."""
    settings = deployment.settings
    provider = as_str(settings.get("custom_llm_provider")) or None
    model = deployment.model
    if provider is None and "/" in model:
        provider = model.partition("/")[0]
    model = as_str(settings.get("base_model")) or model.removeprefix(f"{provider}/")
    region = as_str(settings.get("aws_region_name") or settings.get("vertex_location")).lower()
    url_region = parse_region(as_str(settings.get("api_base")))
    return prices.resolve_price(model, provider, settings, region or url_region)


def _check_policy(
    policy: Policy, prices: PriceResolver, is_enforced: bool
) -> Iterator[CheckFinding]:
    findings = []
    for alias, model in policy.aliases.items():
        if not _is_priced(prices, alias):
            subject = f"The alias `{alias}` leads to `{model}`, which has no price"
            remediation = f"Correct the name, add it under `prices`, or run {_REFRESH_COMMAND}."
            findings.append(_report_missing_price(subject, remediation, is_enforced))
    for model in policy.prices:
        if not _is_priced(prices, model):
            subject = f"`{model}` is under `prices`, but has no price for its input"
            findings.append(
                _report_missing_price(subject, "Add `input_cost_per_token`.", is_enforced)
            )
    yield from findings
    if not findings and (policy.aliases or policy.prices):
        yield report_ok("Each alias and model in the policy file has a price.")


def _check_budget_rules(
    policy: Policy, prices: PriceResolver, deployments: list[ConfiguredDeployment]
) -> Iterator[CheckFinding]:
    names = [*policy.aliases, *policy.aliases.values(), *policy.prices]
    for group, model, settings in deployments:
        names += [group, model, as_str(settings.get("base_model"))]
    known_names = build_model_names(*names)
    is_list_complete = bool(deployments) and "*" not in known_names
    for pattern in dict.fromkeys(rule.model for rule in policy.budgets if rule.model):
        if matches_model_names(pattern, known_names):
            continue
        if is_list_complete:
            yield report_warning(
                f"The budget for `{pattern}` covers no model in LiteLLM's config.",
                "Correct its `model` in the policy file.",
            )
        elif not set(pattern) & set("*?[") and not _is_priced(prices, pattern):
            yield report_warning(
                f"There is a budget for `{pattern}`, which has no price.",
                f"Correct its name. If it is right: {_ADD_PRICE_REMEDIATION}",
            )


def _check_ledger(settings: Settings, prices: PriceResolver) -> Iterator[CheckFinding]:
    """Report unpriced models only as warnings, since a caller may send any model name."""
    try:
        unpriced = count_unpriced_attempts(settings)
    except (LedgerError, ConfigError) as error:
        yield report_skipped(f"The ledger was not searched for models with no price: {error}.")
        return
    reprice = "`payonce reconcile --reprice` to price what was spent."
    for (model, provider), attempts in unpriced.most_common(_MAX_LISTED_MODELS):
        occurrences = f"{format_count(attempts, 'attempt')} of the last {RECENT_DAYS} days"
        remediation = f"{_ADD_PRICE_REMEDIATION} Then run {reprice}"
        if _is_priced(prices, model, provider):
            remediation = f"It has one now. Run {reprice}"
        yield report_warning(f"`{model[:100]}` had no price in {occurrences}.", remediation)
    if len(unpriced) > _MAX_LISTED_MODELS:
        yield report_skipped(
            f"{len(unpriced) - _MAX_LISTED_MODELS:,} more such models are not listed."
        )


def _is_priced(prices: PriceResolver, model: str, provider: str | None = None) -> bool:
    price = prices.resolve_price(model, provider)
    return price.has_input or bool(price.fees)


def _report_missing_price(subject: str, remediation: str, is_enforced: bool) -> CheckFinding:
    if is_enforced:
        return report_error(f"{subject}, so under a budget its requests are refused.", remediation)
    return report_warning(f"{subject}, so its cost may be missing from the ledger.", remediation)
