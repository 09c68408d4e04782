"""`payonce budgets`."""

from decimal import Decimal
from typing import TYPE_CHECKING

import click

from payonce.cli._common import (
    create_console,
    handle_errors,
    print_json,
    replace_control_characters,
)
from payonce.utils.identifiers import BUDGET_LEVELS

if TYPE_CHECKING:
    from rich.table import Table

    from payonce.formats.values import Json

_AMOUNT_FIELDS = ("limit", "spent", "pending", "held")
_UNKNOWN_NAME_MESSAGE = "no request has had this name"
_MESSAGE_BY_ACTION = {"clamp": "clamps", "alert": "only alerts"}


@click.command()
@click.option(
    "--per",
    type=click.Choice(("total", *BUDGET_LEVELS), case_sensitive=False),
    help="List only this level.",
)
@click.option("--top", type=click.IntRange(min=1), default=1000, help="List at most this many.")
@click.option("--json", "as_json", is_flag=True, help="List as JSON.")
def budgets(per: str | None, top: int, as_json: bool) -> None:
    """List budgets, nearest to the limit first.

    Run it with the service's PAYONCE_ settings, since those define some of the limits.
    """
    from payonce.budget.listing import list_budgets
    from payonce.cli._runtime import load_service_settings, open_runtime
    from payonce.ledger.writer import format_timestamp

    with handle_errors(OSError):
        settings = load_service_settings()
        with open_runtime(settings) as runtime:
            timestamp = format_timestamp(runtime.clock())
            listing = list_budgets(runtime.store.budget, runtime.budgets.rules, timestamp, per, top)

    if as_json:
        print_json(listing)
    else:
        _print_budgets(listing, has_budget_source=settings.budget_source is not None)


def _print_budgets(listing: "Json", *, has_budget_source: bool) -> None:
    console = create_console()
    rows = listing["budgets"]
    if rows:
        console.print(_build_table(rows))
    elif listing["rules"]:
        console.print("Nothing has been spent under these rules in this period:")
        for rule in listing["rules"]:
            article = "an" if rule["period"] == "hour" else "a"
            period = f" {article} {rule['period']}" if rule["period"] else ""
            console.print(f"  {_format_amount(rule['limit'])}{period} per {_format_scope(rule)}")
    elif has_budget_source:
        console.print("No paid request has had a budget from LiteLLM in this period.")
    else:
        console.print("No budget is set. See `budgets` in the policy file.")
        console.print("If your service has some, run this with its PAYONCE_ variables.")
    if listing["count"] > len(rows):
        console.print(f"{listing['count'] - len(rows)} more; raise --top to see them.")


def _build_table(rows: list["Json"]) -> "Table":
    from rich.table import Column, Table

    amount_columns = [
        Column(name.title(), justify="right", no_wrap=True) for name in ("used", *_AMOUNT_FIELDS)
    ]
    table = Table(
        Column("Budget", overflow="fold"), "Period", *amount_columns, "", box=None, pad_edge=False
    )
    for row in rows:
        amounts = (_format_amount(row[name]) for name in _AMOUNT_FIELDS)
        message = _MESSAGE_BY_ACTION.get(row["rule"]["on_limit"], "")
        if row["unknownName"]:
            message = _UNKNOWN_NAME_MESSAGE
        if row["rule"]["source"] == "host":
            message = "set in LiteLLM"
        period = row["period"] or "none"
        table.add_row(_format_scope(row), period, f"{row['used']:.0%}", *amounts, message)
    return table


def _format_scope(row: "Json") -> str:
    text = " ".join(filter(None, (row["per"], row["name"])))
    if row["model"]:
        text += f" for {row['model']}"
    return replace_control_characters(text)


def _format_amount(amount: str) -> str:
    value = Decimal(amount)
    if 0 < value < 1 and value != round(value, 2):
        return f"${value:.3g}" if value >= Decimal("0.000001") else f"${amount}"
    return f"${value:,.2f}"
