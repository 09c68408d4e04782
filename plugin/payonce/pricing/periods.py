"""Off-peak windows and start times of prices, in LiteLLM's format."""

import re
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from payonce.formats.values import Json, as_dict_list, as_str

_HOURS = re.compile(r"(\d\d?):(\d\d) *- *(\d\d?):(\d\d)")
_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")


class OffPeakSchedule:
    def __init__(self, rules: Json) -> None:
        self._zone: tzinfo = UTC
        with suppress(ValueError, LookupError, OSError):
            self._zone = ZoneInfo(as_str(rules.get("weekday_timezone")))
        self._windows = [
            (int(h1) * 60 + int(m1), int(h2) * 60 + int(m2), window.get("weekdays"))
            for window in [
                {"hours_utc": rules.get("hours_utc")},
                *as_dict_list(rules.get("windows")),
            ]
            for h1, m1, h2, m2 in _HOURS.findall(str(window.get("hours_utc")))
        ]

    def contains_time(self, at: float) -> bool:
        minute = at // 60 % 1440
        day = datetime.fromtimestamp(at, self._zone).weekday()
        return any(
            (start <= minute < end if start < end else not end <= minute < start)
            and (days is None or _contains_weekday(days, day))
            for start, end, days in self._windows
        )


def parse_timestamp(value: object) -> float | None:
    try:
        parsed = datetime.fromisoformat(as_str(value))
    except ValueError:
        return None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def _contains_weekday(days: object, day: int) -> bool:
    names = (str(day + 1), _DAYS[day])
    return isinstance(days, list) and any(str(name).lower()[:3] in names for name in days)
