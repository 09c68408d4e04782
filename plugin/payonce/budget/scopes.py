"""The stores total each scope by day. An hour, and a budget with no period, get their own scopes.

budget_state.lua recognizes both forms.
"""

from payonce.config.budget_rule import NO_PERIOD
from payonce.ledger.writer import get_period_name

# The periods whose scopes are charged only while a rule at their level has them.
RULE_DEPENDENT_PERIODS = ("hour", NO_PERIOD)
# Pairs of a level and one of those periods.
ExtraPeriods = frozenset[tuple[str, str]]
# Redis keeps a total with no period this long after its last reservation, and SQLite longer.
NO_PERIOD_RETENTION_DAYS = 40


def build_scope(digest: str, period: str, timestamp: str) -> str:
    if period == "hour":
        return f"{digest}@{timestamp[11:13]}"
    return f"~{digest}" if period == NO_PERIOD else digest


def get_stored_period(period: str, timestamp: str) -> str:
    """Return the `BudgetLimit.period` that goes with the result of `build_scope`."""
    if period == NO_PERIOD:
        return ""
    return get_period_name(timestamp, "day" if period == "hour" else period)
