"""Record filters and their SQL conditions."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

from msgspec import Struct

from payonce.reports.local_time import format_local_time
from payonce.reports.sql import SqlSession, quote_literal, quote_literals

# As a filter's value: the records that have no name at that level.
NO_NAME = "(none)"
# How far a query looks beyond its period for the other records of a request.
MAX_REQUEST_DURATION = timedelta(days=1)

_TIME_OF_DAY = re.compile(r"[0-9]{1,2}:")
_DURATION = re.compile(r"([0-9]+) *([smhdw])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class RecordFilter(Struct, frozen=True):
    """Times come from `parse_bound`; `since` is included and `until` is not."""

    since: str | None = None
    until: str | None = None
    tenant_digests: tuple[str, ...] | None = None
    model: str | None = None
    provider: str | None = None
    # By level (except `tenant`) or `tag`. A record must match one digest of each.
    digests: dict[str, tuple[str, ...]] = {}
    # Display text for the keys of `digests`, where the name is safe to print.
    labels: dict[str, str] = {}
    # Fields of the request record. They select whole requests, with their attempts and entries.
    outcome: str | None = None
    reason: str | None = None
    # Sets the days and hours by which records are grouped.
    timezone: str = "UTC"

    def is_day_aligned(self) -> bool:
        bounds = filter(None, (self.since, self.until))
        local_bounds = (format_local_time(bound, self.timezone) for bound in bounds)
        return all(bound[10:23] in ("", "T00:00:00.000") for bound in local_bounds)

    def build_condition(self, sql: SqlSession) -> str:
        """Return a WHERE condition on `ledger`. For entries, use `build_entry_condition`."""
        return " AND ".join([*self._list_conditions(sql), *self._list_request_conditions(sql)])

    def build_entry_condition(self, sql: SqlSession) -> str:
        """Entries record only a tenant, so other levels match on the entry's attempt."""
        owner_conditions = [
            f"attempt_id IN (SELECT attempt_id FROM records WHERE record = 'attempt' AND {test})"
            for test in self._list_request_conditions(sql)
        ]
        return " AND ".join(["record = 'entry'", *self._list_conditions(sql), *owner_conditions])

    def _list_request_conditions(self, sql: SqlSession) -> list[str]:
        """Return the conditions that apply only to request and attempt records."""
        conditions = [build_digest_condition(*item) for item in self.digests.items()]
        reason = f"CASE WHEN record = 'delivery' THEN coalesce(reason, '{NO_NAME}') END"
        fields = {"outcome": self.outcome, reason: self.reason}
        tests = [f"{name} = {quote_literal(value)}" for name, value in fields.items() if value]
        if tests:
            period = RecordFilter(
                shift_bound(self.since, -MAX_REQUEST_DURATION),
                shift_bound(self.until, MAX_REQUEST_DURATION),
            )
            ids = sql.get_temporary_table(f"""
                SELECT request_id FROM records
                WHERE {period.build_condition(sql)} AND {" AND ".join(tests)}
            """)
            conditions.append(f"request_id IN (SELECT request_id FROM {ids})")
        return conditions

    def _list_conditions(self, sql: SqlSession) -> list[str]:
        conditions = ["true"]
        if self.since:
            conditions.append(f'"time" >= {quote_literal(self.since)}')
        if self.until:
            conditions.append(f'"time" < {quote_literal(self.until)}')
        if self.tenant_digests is not None:
            conditions.append(build_digest_condition("tenant", self.tenant_digests))
        if self.model:
            alias_condition = f"model_alias = {quote_literal(self.model)}"
            conditions.append(
                _build_target_condition(
                    sql, alias_condition, f"model_id = {quote_literal(self.model)}"
                )
            )
        if self.provider:
            conditions.append(
                _build_target_condition(sql, "false", f"provider = {quote_literal(self.provider)}")
            )
        return conditions


def build_digest_condition(level: str, digests: Collection[str]) -> str:
    if NO_NAME in digests:
        return "coalesce(tags, '[]') = '[]'" if level == "tag" else f'"{level}" IS NULL'
    if level != "tag":
        return f'"{level}" IN ({quote_literals(digests)})'
    conditions = [
        f"""strpos(tags, '"' || {quote_literal(digest)} || '"') > 0""" for digest in digests
    ]
    return f"({' OR '.join(conditions) or 'false'})"


def _build_target_condition(sql: SqlSession, alias_condition: str, upstream_condition: str) -> str:
    """Match the requests for a model or provider, their entries, and hits on those entries."""
    attempts = (
        f"FROM records WHERE record = 'attempt' AND ({alias_condition} OR {upstream_condition})"
    )
    entries = sql.get_temporary_table(f"""
        SELECT entry_id FROM records
        WHERE record = 'entry' AND attempt_id IN (SELECT attempt_id {attempts})
    """)
    # One list for both ID types, since PostgreSQL is quadratic on `IN (...) OR IN (...)`.
    own_id = "CASE WHEN record = 'entry' THEN 'e' || entry_id ELSE 'r' || request_id END"
    ids = sql.get_temporary_table(f"""
        SELECT {own_id} AS id FROM records WHERE {alias_condition} OR {upstream_condition}
        UNION ALL
        SELECT {own_id} FROM records WHERE entry_id IN (SELECT entry_id FROM {entries})
    """)
    return f"{own_id} IN (SELECT id FROM {ids})"


def parse_bound(text: str, *, end: bool = False, timezone: str = "UTC") -> str:
    """Parse a date, a timestamp, a time of today or a duration before now into a UTC timestamp.

    If `end` is true, a date means the end of that day. `timezone` applies unless `text` has one.
    """
    text = text.strip()
    duration = _DURATION.fullmatch(text.lower())
    try:
        if duration:
            parsed_time = datetime.now(UTC) - timedelta(
                seconds=int(duration[1]) * _SECONDS[duration[2]]
            )
        elif _TIME_OF_DAY.match(text):
            today = datetime.now(ZoneInfo(timezone)).date()
            parsed_time = datetime.fromisoformat(f"{today}T{'0' * (text[1] == ':')}{text}")
        else:
            parsed_time = datetime.fromisoformat(text)
            if end and _is_date(text):
                parsed_time += timedelta(days=1)
        return _format_bound(parsed_time, timezone)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not a date (2026-03-01), a timestamp (2026-03-01T09:30), "
            "a time of day (09:30) or a span (7d)"
        ) from None


def parse_month(text: str, timezone: str = "UTC") -> tuple[str, str]:
    """The `since` and `until` of a calendar month."""
    try:
        start = datetime.strptime(text.strip(), "%Y-%m")
        end = (start + timedelta(days=31)).replace(day=1)
        return _format_bound(start, timezone), _format_bound(end, timezone)
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is not a month, such as 2027-01") from None


def parse_period(label: str, timezone: str = "UTC") -> tuple[str, str]:
    """The `since` and `until` of a report row's `day` or `hour`."""
    label = label.strip()
    try:
        since = _format_bound(datetime.fromisoformat(label), timezone)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{label!r} is not a day (2027-01-04) or an hour (2027-01-04T09)"
        ) from None
    if _is_date(label):
        return since, parse_bound(label, end=True, timezone=timezone)
    return since, shift_bound(since, timedelta(hours=1)) or "~"


def shift_bound(bound: str | None, shift: timedelta) -> str | None:
    """Return None, which is unbounded, if `bound` is None or the result is out of range."""
    with suppress(ValueError, OverflowError):
        return _format_bound(datetime.fromisoformat(bound or "") + shift, "UTC")
    return None


def _format_bound(time: datetime, timezone: str) -> str:
    if time.tzinfo is None:
        time = time.replace(tzinfo=ZoneInfo(timezone))
    return time.astimezone(UTC).replace(tzinfo=None).isoformat(timespec="milliseconds")


def _is_date(text: str) -> bool:
    try:
        date.fromisoformat(text)
    except ValueError:
        return False
    return True
