"""Reads the budgets that the LiteLLM proxy enforces on a request (`PAYONCE_BUDGET_SOURCE`).

LiteLLM's own code selects the budgets, so its rules for team members, organizations and default
end user budgets apply unchanged. The records come from the cache that authentication populates.
"""

import inspect
import math
import re
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from payonce.config.budget_rule import BudgetPeriod
from payonce.litellm.arguments import Kwargs, get_metadata
from payonce.tenants.callers import HostLimit
from payonce.utils.money import to_nanos

ErrorHandler = Callable[[str, object], None]
# LiteLLM's records by level and id.
_Records = dict[tuple[str, str], Any]

_DURATION = re.compile(r"(\d+)\s*(mo|[smhdw])")
_DAYS_PER_UNIT = {"s": 1 / 86400, "m": 1 / 1440, "h": 1 / 24, "d": 1, "w": 7, "mo": 30}
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")

# By `id(auth)`. LiteLLM's auth object is unhashable, and loggers serialize its attributes.
_limits_by_auth: dict[int, tuple[HostLimit, ...]] = {}


def get_limits(auth: Any) -> tuple[HostLimit, ...]:
    """Return what `load_limits` read for this auth object."""
    return _limits_by_auth.get(id(auth), ())


async def load_limits(auth: Any, body: Kwargs, on_error: ErrorHandler) -> None:
    """Read the request's budgets. An unreadable one is skipped and reported to `on_fault`."""
    limits: list[HostLimit] = []
    with _report_errors(on_error, "the request's budgets"):
        records = await _fetch_records(auth, body)
        limits += _find_zero_limits(auth, records)
        for counter in await _fetch_counters(auth, body, records):
            with _report_errors(on_error, f"a budget of type {counter.entity_type}"):
                if counter.max_budget != math.inf:
                    limits.append(await _build_limit(auth, counter, records))
    # Newer releases put a copy of the auth object in the call's metadata.
    for instance in (auth, get_metadata(body).get("user_api_key_auth")):
        if isinstance(instance, type(auth)):
            if id(instance) not in _limits_by_auth:
                weakref.finalize(instance, _limits_by_auth.pop, id(instance))
            _limits_by_auth[id(instance)] = tuple(limits)


@contextmanager
def _report_errors(on_error: ErrorHandler, subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        on_error("budget_source", f"cannot read {subject} from LiteLLM: {error!r}")


async def _fetch_records(auth: Any, body: Kwargs) -> _Records:
    from litellm.proxy import proxy_server
    from litellm.proxy._types import LiteLLM_TeamTable, LiteLLM_UserTable
    from litellm.proxy.auth import auth_checks
    from litellm.proxy.common_utils.http_parsing_utils import get_tags_from_request_body

    stores: Kwargs = {
        "prisma_client": proxy_server.prisma_client,
        "user_api_key_cache": proxy_server.user_api_key_cache,
    }
    records: _Records = {}
    if auth.token:
        records["key", auth.token] = auth
    if auth.team_id:
        team = await _fetch_optional(auth_checks.get_team_object(auth.team_id, **stores))
        records["team", auth.team_id] = team or LiteLLM_TeamTable(
            team_id=auth.team_id, max_budget=auth.team_max_budget, spend=auth.team_spend or 0
        )
    if auth.user_id:
        user = await _fetch_optional(
            auth_checks.get_user_object(auth.user_id, user_id_upsert=False, **stores)
        )
        records["user", auth.user_id] = user or LiteLLM_UserTable(
            user_id=auth.user_id, max_budget=auth.user_max_budget, spend=auth.user_spend or 0
        )
    if auth.end_user_id:
        end_user = await _fetch_optional(
            auth_checks.get_end_user_object(auth.end_user_id, **stores)
        )
        records["end_user", auth.end_user_id] = end_user or SimpleNamespace(
            max_budget=auth.end_user_max_budget
        )
    tags = await auth_checks.get_tag_objects_batch(get_tags_from_request_body(body), **stores)
    return records | {("tag", name): tag for name, tag in tags.items()}


async def _fetch_optional(lookup: Awaitable[Any]) -> Any:
    """Return None for a missing record, for which LiteLLM raises a plain `Exception`.

    Custom authentication needs no database: it states the budgets in the auth object.
    """
    with suppress(Exception):
        return await lookup
    return None


async def _fetch_counters(auth: Any, body: Kwargs, records: _Records) -> list[Any]:
    from litellm.proxy import proxy_server
    from litellm.proxy.spend_tracking.budget_reservation import _get_budget_counters

    arguments: Kwargs = {
        "request_body": body,
        "valid_token": auth,
        "team_object": records.get(("team", auth.team_id)),
        "user_object": records.get(("user", auth.user_id)),
        "end_user_object": records.get(("end_user", auth.end_user_id)),
        "prisma_client": proxy_server.prisma_client,
        "user_api_key_cache": proxy_server.user_api_key_cache,
        "proxy_logging_obj": proxy_server.proxy_logging_obj,
        "apply_user_budget_to_team_keys": _applies_user_budget_to_teams(),
    }
    return list(await _call_with_supported_arguments(_get_budget_counters, arguments))


def _find_zero_limits(auth: Any, records: _Records) -> Iterator[HostLimit]:
    """LiteLLM has no counter for a budget of 0, which must still stop a paid fallback."""
    for (level, entity_id), record in records.items():
        applies = level != "user" or not auth.team_id or _applies_user_budget_to_teams()
        if applies and _get_field(_get_budget(record), "max_budget") == 0:
            yield HostLimit(level, entity_id, 0, 0, is_enforced=not _is_throttled(auth, level))


def _applies_user_budget_to_teams() -> bool:
    from litellm.proxy.proxy_server import general_settings

    return general_settings.get("apply_user_budget_to_team_keys") is True


async def _build_limit(auth: Any, counter: Any, records: _Records) -> HostLimit:
    level = _WORD_BOUNDARY.sub("_", counter.entity_type).lower().replace("organization", "org")
    entity_id = counter.spend_log_entity_id or counter.entity_id
    record = records.get((level, entity_id))
    is_window = counter.window_start is not None
    if is_window:
        duration = counter.entity_id.rpartition(":")[2]
        reset_time = "".join(
            str(_get_field(window, "reset_at"))
            for window in _get_field(record, "budget_limits") or ()
            if _get_field(window, "budget_duration") == duration
        )
        spent = await _fetch_window_spend(counter, duration)
    else:
        duration = _get_field(_get_budget(record), "budget_duration") or ""
        reset_time = str(_get_field(_get_budget(record), "budget_reset_at") or "")
        spent = counter.fallback_spend
    return HostLimit(
        level,
        entity_id,
        to_nanos(str(counter.max_budget)),
        max(to_nanos(str(spent)), 0),
        _get_nearest_period(duration) if record or is_window else "day",
        # A record that LiteLLM read back from Redis has the same time in ISO format.
        reset_time.replace("T", " ")[:19],
        duration if is_window else "",
        is_enforced=is_window or not _is_throttled(auth, level),
    )


async def _fetch_window_spend(counter: Any, duration: str) -> float:
    """Return the spend in LiteLLM's database for one entry of `budget_limits`.

    LiteLLM's live counter also contains the reservations of requests in flight, which payonce
    already counts.
    """
    from litellm.proxy.proxy_server import _authoritative_floor_spend

    arguments = {
        "counter_key": counter.counter_key,
        "window_entity_type": counter.entity_type,
        "window_entity_id": counter.spend_log_entity_id,
        "window_duration": duration,
        "window_start": counter.window_start,
    }
    return await _call_with_supported_arguments(_authoritative_floor_spend, arguments) or 0


def _is_throttled(auth: Any, level: str) -> bool:
    """Whether LiteLLM lowers the key's rate limits at its `max_budget` instead of rejecting it."""
    should_throttle = _import_throttle_check()
    return level == "key" and should_throttle is not None and bool(should_throttle(auth))


@cache
def _import_throttle_check() -> Any:
    """Return None on releases that have no `throttle_on_budget_exceeded`."""
    with suppress(ImportError):
        return import_module("litellm.proxy.auth.budget_throttle").should_throttle_budget_exceeded
    return None


def _call_with_supported_arguments(function: Any, arguments: Kwargs) -> Any:
    """Omit the arguments that an older release of `function` does not have."""
    names = arguments.keys() & _get_parameter_names(function)
    return function(**{name: arguments[name] for name in names})


@cache
def _get_parameter_names(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _get_nearest_period(duration: str) -> BudgetPeriod:
    match = _DURATION.fullmatch(duration.strip())
    if match is None:
        return "month"
    days = int(match[1]) * _DAYS_PER_UNIT[match[2]]
    if days <= 1:
        return "day"
    return "week" if days <= 7 else "month"


def _get_budget(record: Any) -> Any:
    """End users and tags refer to a budget record. Other records contain their budget."""
    is_inline = record is None or hasattr(record, "max_budget")
    return record if is_inline else record.litellm_budget_table


def _get_field(record: Any, name: str) -> Any:
    return record.get(name) if isinstance(record, dict) else getattr(record, name, None)
