"""Parses the console's view, a range of days and filters, from a query string."""

from collections.abc import Mapping
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

from payonce.admin.requests import AdminRequestError
from payonce.reports.name_lookup import FILTERS
from payonce.reports.selection import parse_period

VIEW_PARAMETERS = ("range", "from", "to", *FILTERS)

_PERIOD_FILTERS = ("hour", "day")
_DAYS_IN_RANGE = {"today": 1, "7d": 7, "30d": 30}


def parse_bounds(parameters: Mapping[str, str], now: float, timezone: str) -> tuple[str, str]:
    """Return `since` and `until` in UTC. An hour or a day replaces the range."""
    labels = [parameters[name] for name in _PERIOD_FILTERS if name in parameters][:1]
    labels = labels or _get_first_and_last_day(parameters, now, timezone)
    try:
        since, until = parse_period(labels[0], timezone)[0], parse_period(labels[-1], timezone)[1]
    except ValueError as error:
        raise AdminRequestError(str(error)) from None
    if since >= until:
        raise AdminRequestError(f"The first day, {labels[0]}, is after the last, {labels[-1]}.")
    return since, until


def parse_filters(parameters: Mapping[str, str]) -> dict[str, str]:
    """Return the filters that `parse_bounds` does not apply."""
    names = (name for name in FILTERS if name not in _PERIOD_FILTERS)
    return {name: parameters[name] for name in names if name in parameters}


def _get_first_and_last_day(parameters: Mapping[str, str], now: float, timezone: str) -> list[str]:
    today: date = datetime.fromtimestamp(now, ZoneInfo(timezone)).date()
    day_counts = _DAYS_IN_RANGE | {"month": today.day}
    day_count = day_counts.get(parameters.get("range", "30d"))
    if day_count is None:
        raise AdminRequestError(f"range must be one of {', '.join(day_counts)}")
    first_day = today - timedelta(days=day_count - 1)
    return [parameters.get("from", str(first_day)), parameters.get("to", str(today))]
