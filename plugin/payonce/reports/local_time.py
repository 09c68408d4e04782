"""Converts the ledger's UTC timestamps to a report's time zone.

SQL groups records by UTC quarter hour, and `zoneinfo` labels each quarter hour. Every UTC offset in
use is a multiple of 15 minutes, and both databases then share one time zone database.
"""

from contextlib import suppress
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from payonce.reports.sql import SqlSession, build_mapping_table

PERIODS = ("day", "hour")
UTC_PERIOD_KEYS = {
    "day": """nullif(substr("time", 1, 10), '')""",
    "hour": """nullif(substr("time", 1, 13), '')""",
}
QUARTER_HOUR_KEY = """substr("time", 1, 14) || CASE
    WHEN substr("time", 15, 1) < '3' THEN
        CASE WHEN substr("time", 15, 2) < '15' THEN '00' ELSE '15' END
    WHEN substr("time", 15, 2) < '45' THEN '30' ELSE '45'
END"""


def to_local_time(timestamp: str | None, timezone: str) -> datetime | None:
    """Return None if `timestamp`, which is in UTC, is invalid."""
    with suppress(ValueError, OverflowError):
        parsed_time = datetime.fromisoformat(timestamp or "")
        if parsed_time.tzinfo is None:
            parsed_time = parsed_time.replace(tzinfo=UTC)
        return parsed_time.astimezone(UTC if timezone == "UTC" else ZoneInfo(timezone))
    return None


def format_local_time(timestamp: str, timezone: str) -> str:
    """Return ISO 8601 with an offset. In UTC, or if it is invalid, `timestamp` is unchanged."""
    local_time = to_local_time(timestamp, timezone)
    if local_time is None or timezone == "UTC":
        return timestamp
    return local_time.isoformat(timespec="milliseconds")


def format_period_label(time: datetime, period: str, timezone: str) -> str:
    """Return the label of the day or hour that contains `time`."""
    label = time.astimezone(ZoneInfo(timezone)).isoformat(timespec="hours")
    if period == "day":
        return label[:10]
    # The offset distinguishes the two hours that repeat when daylight saving ends.
    return label[:13] if timezone == "UTC" else label


def join_local_period(sql: SqlSession, source: str, period: str, timezone: str) -> tuple[str, str]:
    """Return the key and the join that give `source`'s column `quarter_hour` a local `period`."""
    labels = []
    for quarter_hour in sql.fetch_column(f"SELECT DISTINCT quarter_hour FROM {source}"):
        if local_time := to_local_time(quarter_hour, timezone):
            labels.append((quarter_hour, format_period_label(local_time, period, timezone)))
    table = build_mapping_table(sql, sorted(labels))
    return (
        f"local_{period}.target",
        f" LEFT JOIN {table} AS local_{period} ON local_{period}.original = quarter_hour",
    )
