"""What the providers should bill, in periods that add up to the days of any time zone."""

from msgspec import Struct

from payonce.reports.ledger import LedgerView
from payonce.reports.selection import RecordFilter


class ExpectedCharge(Struct):
    """The attempts on one provider's model in a quarter hour. Amounts are nanodollars."""

    # In UTC, such as `2027-01-04T09:15`.
    start: str
    provider: str | None
    model: str | None
    unpriced_attempts: int
    input_tokens: int | None
    output_tokens: int | None
    # Before the host's margin.
    cost: int | None
    estimated: int | None
    pending: int | None


def query_expected_charges(ledger: LedgerView, selection: RecordFilter) -> list[ExpectedCharge]:
    """Group by the model that responded. An amount is None if all its attempts are unpriced."""
    rows = ledger.sql.fetch_rows(
        ExpectedCharge,
        f"""
        SELECT quarter_hour AS "start", provider, coalesce(model_id, model_alias) AS model,
            count(nullif(unpriced, false)) AS unpriced_attempts,
            sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens,
            coalesce(
                sum(CASE WHEN state = 'settled' THEN provider_cost END),
                CASE WHEN NOT bool_or(unpriced) THEN 0 END
            ) AS cost,
            sum(estimated) AS estimated,
            coalesce(sum(pending), CASE WHEN NOT bool_or(state = 'pending') THEN 0 END) AS pending
        FROM ledger
        WHERE state IN ('settled', 'pending') AND {selection.build_condition(ledger.sql)}
        GROUP BY 1, 2, 3
        """,
    )
    return sorted(rows, key=repr)
