"""Spend and savings, grouped by identity, tag, model, provider or time."""

from collections.abc import Sequence

from msgspec import Struct, field

from payonce.ledger.reader import ScanStats
from payonce.reports.entry_costs import (
    HAS_SAVING,
    build_last_provider_table,
    build_savings_source,
    get_savings_dependencies,
)
from payonce.reports.ledger import IS_COUNTED, LedgerView
from payonce.reports.local_time import (
    PERIODS,
    QUARTER_HOUR_KEY,
    UTC_PERIOD_KEYS,
    join_local_period,
    to_local_time,
)
from payonce.reports.names import CALLER_LEVELS, NameDirectory
from payonce.reports.selection import NO_NAME, RecordFilter
from payonce.reports.sql import SqlSession, build_mapping_table, quote_literal
from payonce.utils.money import to_usd

GROUPS = (*CALLER_LEVELS, "tag", "model", "provider", *PERIODS)

_KEYS: dict[str, str] = {
    **{level: f'"{level}"' for level in CALLER_LEVELS},
    "tag": "tags",
    # Prefer the requested name, since a hit has no `model_id`.
    "model": "coalesce(model_alias, model_id)",
    "provider": "coalesce(provider, source_provider, last_provider)",
    **UTC_PERIOD_KEYS,
    "quarter_hour": QUARTER_HOUR_KEY,
}
# The groupings that share one table of daily sums. `end_user` usually has too many values.
_COMMON_GROUPS = ("tenant", "key", "user", "team", "org", "tag", "model")
# Daily sums are faster than raw records only up to `_MIN_ROW_LIMIT` rows, or if each row aggregates
# at least `_RECORDS_PER_SUM` records.
_MIN_ROW_LIMIT = 10_000
_RECORDS_PER_SUM = 20
_SUMS = {
    "requests": "count(outcome)",
    "hits": "count(nullif(outcome = 'hit', false))",
    "refused": "count(nullif(outcome = 'refused', false))",
    "eligible_lookups": "count(nullif(outcome IN ('hit', 'joined', 'partial', 'miss'), false))",
    "reuses": f"count(nullif({HAS_SAVING}, false))",
    "valued_reuses": "count(saved)",
    "would_hit": "count(nullif(would_hit, false))",
    "calls": "count(nullif(state IN ('settled', 'pending'), false))",
    "calls_with_input": "count(CASE WHEN state IN ('settled', 'pending') THEN input_tokens END)",
    "calls_with_output": "count(CASE WHEN state IN ('settled', 'pending') THEN output_tokens END)",
    "priced_settled": "count(settled)",
    "priced_pending": "count(pending)",
    "pending_attempts": "count(nullif(state = 'pending', false))",
    "input_tokens": "sum(CASE WHEN state IN ('settled', 'pending') THEN input_tokens END)",
    "output_tokens": "sum(CASE WHEN state IN ('settled', 'pending') THEN output_tokens END)",
    "cost": "sum(settled)",
    "estimated": "sum(estimated)",
    "pending": "sum(pending)",
    "pending_worst_case": "sum(pending_worst_case)",
    "saved": "sum(saved)",
}


class SpendRow(Struct, kw_only=True):
    """A value is None if none of its terms is known. Sums exclude the counted unknowns."""

    # A name for each grouping, or None for records without one.
    group: tuple[str | None, ...]
    # For each grouping: the stored id behind the name, and the value that selects it as a filter.
    ids: tuple[str | None, ...]
    keys: tuple[str, ...]
    requests: int
    hits: int
    refused: int
    # The denominator of the hit rate.
    eligible_lookups: int
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: str | None
    pending_usd: str | None
    saved_usd: str | None
    pending_worst_case_usd: str | None
    # The part of `cost_usd` that `reconcile --settle` closed at its exposure.
    estimated_usd: str
    pending_attempts: int
    unpriced_attempts: int
    # The unpriced attempts that are settled, and so have usage for `reconcile --reprice`.
    repriceable_attempts: int
    attempts_without_usage: int
    uncounted_reuses: int
    would_hit: int


class SpendBreakdown(Struct, kw_only=True):
    """The total counts each request once. By `tag`, the rows count it under each of its tags."""

    selection: RecordFilter
    by: tuple[str, ...]
    first_record: str | None
    last_record: str | None
    total: SpendRow
    requests_with_several_tags: int
    rows: list[SpendRow]
    stats: ScanStats = field(name="reading")


def query_spend(
    ledger: LedgerView, selection: RecordFilter, by: Sequence[str], names: NameDirectory
) -> SpendBreakdown:
    """`by` contains any of `GROUPS`. Rows sort by time, then by descending cost."""
    sql = ledger.sql
    is_local = selection.timezone != "UTC"
    columns = ["quarter_hour" if is_local and group in PERIODS else group for group in by]
    grouped_table = grouped = _build_grouped_table(sql, selection, list(dict.fromkeys(columns)))
    sums = ", ".join(f"coalesce(sum({name}), 0) AS {name}" for name in _SUMS)
    time_range = "min(first_time) AS first_time, max(last_time) AS last_time"
    [total] = sql.fetch_rows(dict, f"SELECT {sums}, {time_range} FROM {grouped}")

    multi_tag_count = 0
    if "tag" in by:
        tag_table = _build_tag_table(sql, grouped)
        # An attempt may be in the period while its request record is not.
        [multi_tag_count] = sql.fetch_column(f"""
            SELECT CAST(coalesce(sum(greatest(requests, 1)), 0) AS bigint) FROM {grouped}
            WHERE "tag" IN (SELECT tags FROM {tag_table} GROUP BY tags HAVING count(*) > 1)
        """)
        grouped += f' LEFT JOIN {tag_table} ON tags = "tag"'

    keys = []
    for group in by:
        if is_local and group in PERIODS:
            key, join = join_local_period(sql, grouped_table, group, selection.timezone)
        else:
            key, join = _build_merged_key(sql, group, names)
        keys.append(key)
        grouped += join
    key_list = ", ".join(f"{key} AS key_{index}" for index, key in enumerate(keys))
    results = sql.fetch_rows(
        dict, f"SELECT {key_list}, {sums} FROM {grouped} GROUP BY {_format_positions(by)}"
    )
    rows = []
    for row in results:
        values = {group: row[f"key_{index}"] for index, group in enumerate(by)}
        spend = _build_spend_row(values, row, names)
        # Hours with different offsets do not sort as text.
        hour = to_local_time(values.get("hour"), "UTC")
        times = (values.get("day") or "", hour.timestamp() if hour else 0)
        rows.append(((times, -row["cost"], -row["requests"], repr(spend.group), spend.keys), spend))
    rows.sort(key=lambda pair: pair[0])
    return SpendBreakdown(
        selection=selection,
        by=tuple(by),
        first_record=total["first_time"],
        last_record=total["last_time"],
        total=_build_spend_row({}, total, names),
        requests_with_several_tags=multi_tag_count,
        rows=[spend for _, spend in rows],
        stats=ledger.stats,
    )


def _build_grouped_table(sql: SqlSession, selection: RecordFilter, by: Sequence[str]) -> str:
    if sql.has_persistent_cache and _can_use_daily_sums(selection, by):
        days = _build_daily_sums(sql, selection, by)
        if days and not _is_day_split(sql, days, selection):
            return _regroup_daily_sums(sql, days, selection, by)
    source = build_savings_source(sql)
    if "provider" in by:
        source += f"""
            LEFT JOIN {build_last_provider_table(sql)}
            ON routed_request_id = CASE WHEN record = 'delivery' THEN request_id END
        """
    query = f"""
        SELECT {_build_select_list(by)} FROM {source}
        WHERE {IS_COUNTED} AND {selection.build_condition(sql)}
        GROUP BY {_format_positions(by)}
    """
    # Do not cache a relative period such as the last hour, since it never recurs.
    if selection.is_day_aligned():
        return sql.get_cached_table(query)
    return sql.get_temporary_table(query)


def _can_use_daily_sums(selection: RecordFilter, by: Sequence[str]) -> bool:
    """Daily sums are per partition, but a request's attempts may be in another one."""
    if selection.model or selection.provider or selection.outcome or selection.reason:
        return False
    return selection.is_day_aligned() and "provider" not in by


def _build_daily_sums(sql: SqlSession, selection: RecordFilter, by: Sequence[str]) -> str | None:
    """Return a FROM item with the columns that `selection` tests, or None if it is too large."""
    # A local day does not begin at midnight UTC.
    period = "day" if selection.timezone == "UTC" else "quarter_hour"
    needed = {*by, *selection.digests, period}
    if selection.tenant_digests is not None:
        needed.add("tenant")
    groups: Sequence[str] = (*_COMMON_GROUPS, period)
    if not needed.issubset(groups) or _has_many_sums(sql, groups):
        groups = sorted(needed)
        if _has_many_sums(sql, groups):
            return None
    query = f"""
        SELECT {_build_select_list(groups)}, part
        FROM {build_savings_source(sql)} WHERE {IS_COUNTED}
        GROUP BY {_format_positions(groups)}, part
    """
    days = sql.get_incremental_table(query, *get_savings_dependencies(sql))
    filter_columns = 'first_time AS "time"'
    if "tag" in groups:
        filter_columns += ', "tag" AS tags'
    return f"(SELECT *, {filter_columns} FROM {days}) AS days"


def _has_many_sums(sql: SqlSession, groups: Sequence[str]) -> bool:
    """Estimate the row count with DuckDB functions."""
    keys = ", ".join(["part", *(_KEYS[group] for group in groups)])
    counts = sql.get_incremental_table(f"""
        SELECT part, count(*) AS records, approx_count_distinct(hash({keys})) AS sums
        FROM records GROUP BY part
    """)
    row_limit = f"greatest({_MIN_ROW_LIMIT}, sum(records) / {_RECORDS_PER_SUM})"
    return sql.fetch_column(f"SELECT sum(sums) > {row_limit} FROM {counts}") == [True]


def _is_day_split(sql: SqlSession, days: str, selection: RecordFilter) -> bool:
    """Even a midnight bound can split a day, since a truncated timestamp sorts before it."""
    for bound in map(quote_literal, filter(None, (selection.since, selection.until))):
        if sql.fetch_column(
            f"SELECT 1 FROM {days} WHERE first_time < {bound} AND last_time >= {bound}"
        ):
            return True
    return False


def _regroup_daily_sums(
    sql: SqlSession, days: str, selection: RecordFilter, by: Sequence[str]
) -> str:
    keys = ", ".join(f'"{group}"' for group in by)
    sums = ", ".join(f"sum({name}) AS {name}" for name in _SUMS)
    return sql.get_temporary_table(f"""
        SELECT {keys}, {sums}, min(first_time) AS first_time, max(last_time) AS last_time
        FROM {days} WHERE {selection.build_condition(sql)} GROUP BY {_format_positions(by)}
    """)


def _build_select_list(by: Sequence[str]) -> str:
    keys = ", ".join(f'{_KEYS[group]} AS "{group}"' for group in by)
    # Parquet would round a sum of DuckDB's widest integer type.
    sums = ", ".join(f"CAST({total} AS DECIMAL(38, 0)) AS {name}" for name, total in _SUMS.items())
    return f'{keys}, {sums}, min("time") AS first_time, max("time") AS last_time'


def _build_tag_table(sql: SqlSession, grouped: str) -> str:
    """Return a row for each tag in each list. Tags are digests, with no comma or quote."""
    return sql.get_temporary_table(f"""
        SELECT DISTINCT tags, nullif(one_tag, '') AS one_tag FROM (
            SELECT tags, unnest(string_to_array(translate(tags, '[]" ', ''), ',')) AS one_tag
            FROM (SELECT DISTINCT "tag" AS tags FROM {grouped}) AS lists
        ) AS tagged
    """)


def _build_merged_key(sql: SqlSession, group: str, names: NameDirectory) -> tuple[str, str]:
    """Return the key and the join that merge a name's digests, one for each secret."""
    column = f'"{group}"'
    if group == "tag":
        column = "one_tag"
    pairs = [
        (other, first)
        for first, *others in names.list_equivalent_digests(group)
        for other in others
    ]
    if not pairs:
        return column, ""
    merged = build_mapping_table(sql, pairs)
    return (
        f"coalesce({merged}.target, {column})",
        f" LEFT JOIN {merged} ON {merged}.original = {column}",
    )


def _format_positions(by: Sequence[str]) -> str:
    return ", ".join(str(position) for position in range(1, len(by) + 1))


def _build_spend_row(
    values: dict[str, str | None], sums: dict[str, int], names: NameDirectory
) -> SpendRow:
    calls = sums["calls"]
    unpriced = calls - sums["priced_settled"] - sums["priced_pending"]
    pending = sums["pending_attempts"]
    return SpendRow(
        group=tuple(names.get_display_name(*item) for item in values.items()),
        ids=tuple(names.get_id(*item) for item in values.items()),
        keys=tuple(value or NO_NAME for value in values.values()),
        requests=sums["requests"],
        hits=sums["hits"],
        refused=sums["refused"],
        eligible_lookups=sums["eligible_lookups"],
        input_tokens=_get_known_total(
            sums["input_tokens"], sums["calls_with_input"], item_count=calls
        ),
        output_tokens=_get_known_total(
            sums["output_tokens"], sums["calls_with_output"], item_count=calls
        ),
        cost_usd=_format_known_usd(sums["cost"], sums["priced_settled"], item_count=unpriced),
        pending_usd=_format_known_usd(sums["pending"], sums["priced_pending"], item_count=pending),
        saved_usd=_format_known_usd(
            sums["saved"], sums["valued_reuses"], item_count=sums["reuses"]
        ),
        pending_worst_case_usd=_format_known_usd(
            sums["pending_worst_case"], sums["priced_pending"], item_count=pending
        ),
        estimated_usd=to_usd(sums["estimated"]),
        pending_attempts=pending,
        unpriced_attempts=unpriced,
        repriceable_attempts=calls - pending - sums["priced_settled"],
        attempts_without_usage=calls - sums["calls_with_input"],
        uncounted_reuses=sums["reuses"] - sums["valued_reuses"],
        would_hit=sums["would_hit"],
    )


def _get_known_total(total: int, known_count: int, item_count: int) -> int | None:
    """Return `total`, or None if there are items and none has a known value."""
    if item_count and not known_count:
        return None
    return total


def _format_known_usd(total: int, known_count: int, item_count: int) -> str | None:
    if _get_known_total(total, known_count, item_count) is None:
        return None
    return to_usd(total)
