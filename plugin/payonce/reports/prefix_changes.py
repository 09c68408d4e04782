"""Ranks the parts of prompts whose changes defeated a provider's prompt cache."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from msgspec import Struct

from payonce.reports.selection import RecordFilter
from payonce.reports.sql import SqlSession
from payonce.utils.formatting import format_dollars, format_percent, sanitize_text
from payonce.utils.money import to_usd


class TurnGroup(NamedTuple):
    """Settled attempts that have a previous attempt. `part` is None if nothing changed."""

    model: str | None
    part: str | None
    turn_count: int
    # Nanodollars. None if no attempt has a known cost.
    cost: int | None


class PrefixChangeRow(Struct):
    model: str | None
    part: str
    changed_turns: int
    # The model's attempts whose previous attempt is known.
    turns: int
    cost_usd: str | None


def query_prefix_changes(sql: SqlSession, selection: RecordFilter) -> list[PrefixChangeRow]:
    """Return each changed part of each model's prompts, with the most expensive first."""
    groups = sql.fetch_rows(
        TurnGroup,
        f"""
        SELECT coalesce(nullif(model_id, ''), model_alias) AS model, prefix_change AS part,
            count(*) AS turn_count, sum(prefix_change_cost) AS cost
        FROM ledger WHERE {selection.build_condition(sql)} AND has_previous AND state = 'settled'
        GROUP BY 1, 2
        """,
    )
    return rank_prefix_changes(groups)


def rank_prefix_changes(groups: Iterable[TurnGroup]) -> list[PrefixChangeRow]:
    """`groups` may repeat a model and a part."""
    turn_counts: Counter[str | None] = Counter()
    by_part: defaultdict[tuple[str | None, str], list[TurnGroup]] = defaultdict(list)
    for group in groups:
        turn_counts[group.model] += group.turn_count
        if group.part:
            by_part[group.model, group.part].append(group)
    rows = []
    for (model, part), members in by_part.items():
        costs = [group.cost for group in members if group.cost is not None]
        changed_turns = sum(group.turn_count for group in members)
        cost_usd = to_usd(sum(costs)) if costs else None
        rows.append(PrefixChangeRow(model, part, changed_turns, turn_counts[model], cost_usd))
    return sorted(
        rows, key=lambda row: (-Decimal(row.cost_usd or 0), -row.changed_turns, repr(row))
    )


def list_costly_changes(rows: list[PrefixChangeRow], limit: int) -> list[PrefixChangeRow]:
    return [row for row in rows[:limit] if Decimal(row.cost_usd or 0)]


def describe_prefix_change(row: PrefixChangeRow) -> str:
    share = format_percent(row.changed_turns / row.turns)
    cost = format_dollars(row.cost_usd, "an unknown amount")
    return (
        f"`{sanitize_text(row.part)}` changed on {share} of turns, which cost {cost} "
        f"({sanitize_text(row.model)})"
    )
