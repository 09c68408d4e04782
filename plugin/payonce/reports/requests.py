"""The requests behind a total, most expensive first."""

import json
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import groupby
from operator import itemgetter
from typing import Any

from msgspec import Struct

from payonce.ledger.reader import ScanStats
from payonce.ledger.records import ESTIMATE
from payonce.reports.ledger import IS_COUNTED, LedgerView
from payonce.reports.local_time import format_local_time, to_local_time
from payonce.reports.names import CALLER_LEVELS, NameDirectory
from payonce.reports.saving import to_optional_usd
from payonce.reports.selection import MAX_REQUEST_DURATION, RecordFilter, shift_bound
from payonce.reports.sql import SqlSession

# A row of the view `ledger`, by column name.
LedgerRow = dict[str, Any]

_COLUMNS = ", ".join(
    f'"{name}"'
    for name in (
        *("record", "time", "request_id", "attempt_id", *CALLER_LEVELS, "tags", "outcome"),
        *("reason", "status", "latency_ms", "model_alias", "model_id", "provider", "route_attempt"),
        *("state", "settled", "pending", "unpriced", "reconciled_by"),
        *("input_tokens", "output_tokens"),
    )
)


class RequestRow(Struct, kw_only=True):
    """As in `SpendRow`, a sum is None if none of its terms is known."""

    request_id: str
    # Of its first record: an attempt's admission, or the end of a request with no attempt.
    time: str
    # None if the request is still running, or its worker died.
    outcome: str | None
    reason: str | None
    status: int | None
    model: str | None
    # Of the last dispatched attempt.
    provider: str | None
    tenant: str | None
    key: str | None
    user: str | None
    team: str | None
    org: str | None
    end_user: str | None
    session: str | None
    tags: list[str]
    # The id behind each name above, by level, where the name store has it.
    ids: dict[str, str]
    attempts: int
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: str | None
    pending_usd: str | None
    pending_attempts: int
    unpriced_attempts: int
    estimated_attempts: int
    # The request crosses a bound of the selection, and the sums cover only the attempts inside.
    is_split: bool = False


class RequestList(Struct):
    selection: RecordFilter
    # Before `limit` and `offset` apply.
    request_count: int
    rows: list[RequestRow]
    stats: ScanStats


def list_requests(
    ledger: LedgerView,
    selection: RecordFilter,
    names: NameDirectory,
    limit: int | None = None,
    offset: int = 0,
) -> RequestList:
    request_count, rows = query_requests(ledger, selection, names, limit, offset)
    return RequestList(selection, request_count, list(rows), ledger.stats)


def query_requests(
    ledger: LedgerView,
    selection: RecordFilter,
    names: NameDirectory,
    limit: int | None = None,
    offset: int = 0,
) -> tuple[int, Iterator[RequestRow]]:
    """Count and stream the requests that `query_spend` counts, whose amounts add up to its total.

    The order is by settled plus pending cost, then unpriced before free, then by id.
    """
    sql = ledger.sql
    selected = selection.build_condition(sql)
    # Only numbers are aggregated, since DuckDB cannot spill string aggregates to disk.
    totals = sql.get_temporary_table(f"""
        SELECT request_id AS listed_id, sum(coalesce(settled, pending, 0)) AS amount,
            count(nullif(unpriced, false)) AS unpriced_count,
            count(outcome) AS request_record_count
        FROM ledger WHERE {selected} AND {IS_COUNTED} GROUP BY 1
    """)
    [request_count] = sql.fetch_column(f"SELECT count(*) FROM {totals}")
    order = 'amount DESC, unpriced_count DESC, listed_id COLLATE "C"'
    page = sql.get_temporary_table(f"""
        SELECT * FROM {totals} ORDER BY {order}
        LIMIT {request_count if limit is None else min(limit, request_count)}
        OFFSET {min(offset, request_count)}
    """)
    later_outcomes = _find_later_outcomes(sql, page, selection.until)
    records = sql.iter_rows(f"""
        SELECT {_COLUMNS} FROM ledger JOIN {page} ON listed_id = request_id
        WHERE {selected} ORDER BY {order}
    """)
    return request_count, _iter_request_rows(records, later_outcomes, selection, names)


def _iter_request_rows(
    records: Iterator[LedgerRow],
    later_outcomes: dict[str, LedgerRow],
    selection: RecordFilter,
    names: NameDirectory,
) -> Iterator[RequestRow]:
    for _, group in groupby(records, itemgetter("request_id")):
        request_records = list(group)
        row = build_request_row(request_records, names, selection.timezone)
        row.is_split = any(_has_started_before(item, selection.since) for item in request_records)
        if later := later_outcomes.get(row.request_id):
            row.outcome, row.reason, row.status = later["outcome"], later["reason"], later["status"]
            row.is_split = True
        yield row


def build_request_row(
    records: Sequence[LedgerRow], names: NameDirectory, timezone: str
) -> RequestRow:
    """`records` are one request's attempts and request record, of which any may be missing."""
    attempts = sort_attempts(records)
    request = next((item for item in records if item["record"] == "delivery"), None)
    caller = request or attempts[0]
    dispatched = [item for item in attempts if item["state"] != "refused"]
    charged = [item for item in attempts if item["state"] in ("settled", "pending")]
    pending = [item for item in charged if item["state"] == "pending"]
    priced = [item for item in charged if item["settled"] is not None or item["unpriced"]]
    caller_names: dict[str, Any] = {
        level: names.get_display_name(level, caller[level]) for level in CALLER_LEVELS
    }
    ids = {level: names.get_id(level, caller[level]) for level in CALLER_LEVELS}
    tags = dict.fromkeys(json.loads(caller["tags"] or "[]"))
    return RequestRow(
        request_id=caller["request_id"],
        time=format_local_time(min(item["time"] for item in records), timezone),
        outcome=request["outcome"] if request else None,
        reason=request["reason"] if request else None,
        status=request["status"] if request else None,
        model=caller["model_alias"] or (attempts[0]["model_id"] if attempts else None),
        provider=dispatched[-1]["provider"] if dispatched else None,
        **caller_names,
        tags=[names.get_display_name("tag", tag) or "" for tag in tags],
        ids={level: id_ for level, id_ in ids.items() if id_},
        attempts=len(dispatched),
        input_tokens=_sum_known(charged, "input_tokens"),
        output_tokens=_sum_known(charged, "output_tokens"),
        cost_usd=to_optional_usd(_sum_known(priced, "settled")),
        pending_usd=to_optional_usd(_sum_known(pending, "pending")),
        pending_attempts=len(pending),
        unpriced_attempts=sum(item["unpriced"] for item in charged),
        estimated_attempts=sum(item["reconciled_by"] == ESTIMATE for item in charged),
    )


def sort_attempts(records: Sequence[LedgerRow]) -> list[LedgerRow]:
    """Return the attempts among `records`, in the order in which they were made."""
    return sorted(
        (item for item in records if item["record"] == "attempt"),
        key=lambda item: (item["route_attempt"] or 1, item["time"], item["attempt_id"]),
    )


def _sum_known(records: Sequence[LedgerRow], column: str) -> int | None:
    values = [item[column] for item in records if item[column] is not None]
    return sum(values) if values or not records else None


def _has_started_before(record: LedgerRow, since: str | None) -> bool:
    """Return whether `record` is a request record whose attempts may precede `since`."""
    if not since or record["outcome"] in (None, "hit", "joined"):
        return False
    end, bound = to_local_time(record["time"], "UTC"), to_local_time(since, "UTC")
    if end is None or bound is None:
        return False
    return bool((end - bound) / timedelta(milliseconds=1) < (record["latency_ms"] or 0))


def _find_later_outcomes(sql: SqlSession, page: str, until: str | None) -> dict[str, LedgerRow]:
    """Return the request records written after `until`, for the requests in the table `page`."""
    unfinished = f"SELECT listed_id FROM {page} WHERE request_record_count = 0"
    if not until or not sql.fetch_column(f"{unfinished} LIMIT 1"):
        return {}
    later = RecordFilter(until, shift_bound(until, MAX_REQUEST_DURATION))
    records = sql.iter_rows(f"""
        SELECT request_id, outcome, reason, status FROM records
        WHERE record = 'delivery' AND {later.build_condition(sql)}
            AND request_id IN ({unfinished})
    """)
    return {record["request_id"]: record for record in records}
