"""The admin routes that read and change budgets."""

import difflib
import json
from decimal import Decimal
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import Request

from payonce.admin.requests import (
    AdminRequestError,
    AdminRoute,
    parse_integer,
    parse_parameters,
    read_body,
    record_changes,
)
from payonce.audit.records import describe_rule_change
from payonce.budget.listing import get_budget_status, list_budgets
from payonce.budget.rule_manager import BudgetRuleManager, RuleError
from payonce.config.budget_rule import BudgetRule, BudgetSelector
from payonce.config.section import NULLS, fold_keys, format_validation_error
from payonce.formats.values import Json
from payonce.ledger.writer import format_timestamp
from payonce.runtime.runtime import Runtime
from payonce.utils.concurrency import run_in_thread, run_sync
from payonce.utils.identifiers import BUDGET_LEVELS
from payonce.utils.log import log

SelectorType = TypeVar("SelectorType", bound=BudgetSelector)

_DEFAULT_TOP = 1000


async def _get_budget(runtime: Runtime, request: Request) -> Json:
    (tenant,) = parse_parameters(request, "tenant")
    timestamp = format_timestamp(runtime.clock())
    period = runtime.settings.budget_period
    return await run_in_thread(
        get_budget_status, runtime.store.budget, runtime.budgets.rules, timestamp, period, tenant
    )


async def _list_budgets(runtime: Runtime, request: Request) -> Json:
    per, _ = parse_parameters(request, "per", "top")
    per = per and per.lower()
    if per not in (None, "total", *BUDGET_LEVELS):
        raise AdminRequestError(f"per must be one of total, {', '.join(BUDGET_LEVELS)}")
    count = parse_integer(request, "top", _DEFAULT_TOP)
    await run_in_thread(runtime.callers.run_maintenance)
    timestamp = format_timestamp(runtime.clock())
    return await run_in_thread(
        list_budgets, runtime.store.budget, runtime.budgets.rules, timestamp, per, count
    )


async def _put_rule(runtime: Runtime, request: Request) -> Json:
    requested_rule = _validate_fields(BudgetRule, _parse_object(await read_body(request)))
    await run_in_thread(runtime.callers.run_maintenance)
    try:
        # Run in a thread, because it rebuilds the rule set.
        old_rule, _ = await run_in_thread(
            lambda: run_sync(runtime.budgets.rules.preview_rule(requested_rule))
        )
        rule, is_known = await run_in_thread(
            lambda: run_sync(runtime.budgets.rules.put_rule(requested_rule))
        )
    except RuleError as error:
        raise AdminRequestError(str(error)) from None
    log.warning("payonce budget set: %s", rule.to_json())
    await record_changes(runtime, request, describe_rule_change(old_rule, rule))
    return rule.to_json() | {"unknownName": not is_known}


async def preview_rule(runtime: Runtime, request: Request) -> Json:
    """Describe what a PUT of the same body would do, and change nothing."""
    requested_rule = _validate_fields(BudgetRule, _parse_object(await read_body(request)))
    await run_in_thread(runtime.callers.run_maintenance)
    try:
        return await run_in_thread(_preview_rule, runtime.budgets.rules, requested_rule)
    except RuleError as error:
        raise AdminRequestError(str(error)) from None


def _preview_rule(manager: BudgetRuleManager, rule: BudgetRule) -> Json:
    existing, is_known = run_sync(manager.preview_rule(rule))
    suggestions = []
    if rule.name and not is_known:
        stored_names = run_sync(manager.name_store.get_all()).values()
        known = [name.display_name for name in stored_names if name.level == rule.per]
        suggestions = difflib.get_close_matches(rule.name, known, n=1)
    return {
        "existing": existing and existing.to_json(),
        "unknownName": not is_known,
        "suggestion": next(iter(suggestions), None),
    }


async def _delete_rule(runtime: Runtime, request: Request) -> Json:
    body = await read_body(request)
    if body and request.query_params:
        raise AdminRequestError("name the rule in the body or in the query string, not in both")
    fields = _parse_object(body) if body else dict(request.query_params)
    # Ignore these, so that the body of a PUT is also valid for DELETE.
    fields.pop("limit", None)
    fields.pop("on_limit", None)
    selector = _validate_fields(BudgetSelector, fields)
    try:
        deleted = await run_in_thread(lambda: run_sync(runtime.budgets.rules.delete_rule(selector)))
    except RuleError as error:
        raise AdminRequestError(str(error)) from None
    for rule in deleted:
        log.warning("payonce budget deleted: %s", rule.to_json())
    await record_changes(runtime, request, *(describe_rule_change(rule, None) for rule in deleted))
    return {"deleted": len(deleted)}


def _parse_object(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body, parse_float=Decimal, object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise AdminRequestError(f"the body is not a rule in JSON: {error}") from None
    if not isinstance(fields, dict):
        raise AdminRequestError('give one rule, such as {"per": "team", "limit": 50}')
    return fields


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return fold_keys(dict(pairs))


def _validate_fields(model_type: type[SelectorType], fields: dict[str, Any]) -> SelectorType:
    for key in ("name", "model"):
        # `jq` prints "null" for a missing field. That must not apply one team's limit to all.
        if fields.get(key) and fields[key] in NULLS:
            raise AdminRequestError(
                f"{key} is the text {fields[key]!r}; leave it out to cover every {key}"
            )
    try:
        return model_type.model_validate(fields)
    except ValidationError as error:
        raise AdminRequestError(
            format_validation_error(error).removeprefix("top level: ")
        ) from None


BUDGET_ROUTES = {
    "/api/config/budget": {
        "GET": AdminRoute(_get_budget, "tenant"),
        "PUT": AdminRoute(_put_rule),
        "DELETE": AdminRoute(_delete_rule, *BudgetRule.model_fields),
    },
    "/api/config/budgets": {"GET": AdminRoute(_list_budgets, "per", "top")},
}
