"""Counts the attempts that each budget has refused in its current period."""

from datetime import datetime, timedelta

from msgspec import Struct

from payonce.reports.ledger import LedgerView
from payonce.reports.sql import quote_literal

_BUDGET_FIELDS = ("per", "scope", "period", "model")


class BudgetRefusals(Struct):
    """The first four fields are those of `RefusingBudget`."""

    per: str
    scope: str | None
    period: str | None
    model: str | None
    count: int
    first_time: str
    last_time: str


def query_refusals(ledger: LedgerView, current_hour: str) -> list[BudgetRefusals]:
    """`current_hour` is in UTC, like the budgets' periods.

    A budget that has no period is counted from the start of the week or month, whichever is first.
    """
    today = datetime.fromisoformat(current_hour).date()
    starts = {
        "hour": current_hour,
        "day": str(today),
        "week": str(today - timedelta(days=today.weekday())),
        "month": str(today.replace(day=1)),
    }
    cases = " ".join(f"WHEN '{name}' THEN {quote_literal(time)}" for name, time in starts.items())
    fields = [
        f"""(CAST(refused_by AS json) ->> '{name}') AS "{name}" """ for name in _BUDGET_FIELDS
    ]
    return ledger.sql.fetch_rows(
        BudgetRefusals,
        f"""
        SELECT per, scope, "period", model, count(*) AS "count",
            min("time") AS first_time, max("time") AS last_time
        FROM (
            SELECT "time", {", ".join(fields)} FROM ledger
            WHERE record = 'attempt' AND state = 'refused' AND refused_by IS NOT NULL
                AND "time" >= {quote_literal(min(starts.values()))}
        ) AS refusals
        WHERE "time" >= CASE "period" {cases} ELSE '' END
        GROUP BY 1, 2, 3, 4
        """,
    )
