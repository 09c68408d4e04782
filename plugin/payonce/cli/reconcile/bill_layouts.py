"""The layouts of the bills that can be read, and the choice of one from a file's columns."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from payonce.cli.reconcile import ReconcileError
from payonce.cli.reconcile.spreadsheet import is_foreign_sign, normalize_title

COLUMNS_HINT = "name its columns with --columns day=TITLE,model=TITLE,cost=TITLE"


class BillLayout(NamedTuple):
    """Column titles are normalized. Only `day`, `cost` and `required` must be in the file."""

    day: str
    cost: str = ""
    required: tuple[str, ...] = ()
    # The exclusive end of the period that starts at `day`.
    end: str = ""
    # The first cell that is not blank applies. Later columns name charges such as a web search.
    models: tuple[str, ...] = ()
    # Their sum is the ledger's `input_tokens`.
    inputs: tuple[str, ...] = ()
    output: str = ""
    currency: str = ""
    is_in_cents: bool = False
    # Set for a provider's own export, whose naive times are in UTC.
    provider: str | None = None
    provider_column: str = ""


_OPENAI = BillLayout("starttime", end="endtime", models=("model", "lineitem"), provider="openai")
_ANTHROPIC = BillLayout(
    "usagedateutc",
    models=("model", "modelversion", "costtype", "description"),
    provider="anthropic",
)
_ANTHROPIC_API = _ANTHROPIC._replace(day="startingat", end="endingat")
_FOCUS = BillLayout(
    "chargeperiodstart", end="chargeperiodend", models=("xmodel",), provider_column="providername"
)
_CSV_LAYOUTS = (
    _OPENAI._replace(cost="amountvalue", currency="amountcurrency"),
    _OPENAI._replace(
        required=("nummodelrequests", "inputtokens"), inputs=("inputtokens",), output="outputtokens"
    ),
    _ANTHROPIC._replace(cost="costusd"),
    _ANTHROPIC._replace(
        required=("usageinputtokensnocache",),
        inputs=tuple(
            f"usageinputtokens{kind}"
            for kind in ("nocache", "cacheread", "cachewrite5m", "cachewrite1h")
        ),
        output="usageoutputtokens",
    ),
    _ANTHROPIC_API._replace(
        required=("uncachedinputtokens",),
        inputs=(
            *("uncachedinputtokens", "cachereadinputtokens"),
            *("cachecreationephemeral5minputtokens", "cachecreationephemeral1hinputtokens"),
        ),
        output="outputtokens",
    ),
    _FOCUS._replace(cost="billedcost", currency="billingcurrency"),
)
# A CSV with these titles may have been converted to dollars, so it has no known unit.
_ANTHROPIC_COST_API = _ANTHROPIC_API._replace(cost="amount", currency="currency", is_in_cents=True)

_PLAIN_DAYS = {"day", "date", "usagedate", "dayutc", "dateutc"}
_PLAIN_MODELS = ("model", "modelname", "modelid")
_DOLLAR_COSTS = {"costusd", "costinusd", "amountusd", "spendusd"}
_PLAIN_COSTS = {"cost", "spend", "amount"}
_COST_TITLE = re.compile(r"cost(?!cent(er|re)|type)|spend|amount(?!currency)")
_CENT_WORDS = {"CENT", "CENTS", "\u00a2"}
_OTHER_UNIT_WORDS = {"TOKENS", "MICRO", "MICROS", "MILLI", "NANO", "NANOS", "THOUSANDS", "CREDITS"}
# Beside one of these, `cost` may be a unit price or may have another unit.
_RIVAL_TITLE = re.compile(r"cost(?!cent(er|re))|spend|amount|price|unit|cents|usd|total(?!token)")
# `amount` may count anything, so every other column must be known not to qualify it.
_DESCRIPTIVE_TITLE = re.compile(
    r"|id|currency|provider|requests|(input|output|total)tokens"
    r"|notes?|comments?|remarks?|memo|region|environment|department|tags?"
    r"|(project|team|user|workspace|account|invoice)(id|name)?"
)


def find_layout(names: Collection[str], *, is_json: bool = False) -> BillLayout | None:
    """`names` are the file's normalized titles. Return None if they fit no layout exactly."""
    for layout in (*_CSV_LAYOUTS, *[_ANTHROPIC_COST_API] * is_json):
        if all(name in names for name in (layout.day, layout.cost, *layout.required) if name):
            return layout
    days = _PLAIN_DAYS.intersection(names)
    costs = _DOLLAR_COSTS.intersection(names) or _PLAIN_COSTS.intersection(names)
    if len(days) != 1 or len(costs) != 1:
        return None
    [day], [cost] = days, costs
    others = set(names) - {day, cost, *_PLAIN_MODELS}
    if cost == "amount" and not all(map(_DESCRIPTIVE_TITLE.fullmatch, others)):
        return None
    if cost in _PLAIN_COSTS and any(map(_RIVAL_TITLE.search, others)):
        return None
    currency = _find_currency_column(cost, names)
    return BillLayout(day, cost, models=_PLAIN_MODELS, currency=currency)


def parse_columns(text: str) -> dict[str, str]:
    """Return the titles in the value of `--columns`, by role."""
    # A title may contain a comma.
    pairs = [pair.partition("=") for pair in re.split(r",(?=\s*\w+\s*=)", text)]
    columns = {role.strip().lower(): title.strip() for role, _, title in pairs}
    for role, title in columns.items():
        if role not in ("day", "model", "cost", "cents") or not normalize_title(title):
            raise ValueError(f"{role!r} is not day=TITLE, model=TITLE, cost=TITLE or cents=TITLE")
    if len(columns) < len(pairs) or {"cost", "cents"} <= columns.keys():
        raise ValueError("give day, model, and cost or cents, at most once each")
    return columns


def apply_columns(
    layout: BillLayout | None, columns: Mapping[str, str], names: Collection[str]
) -> BillLayout:
    """Replace the parts of `layout` that `--columns` names."""
    for role, title in columns.items():
        if normalize_title(title) not in names:
            raise ReconcileError(f"the bill has no column {title!r}, given for {role} in --columns")
    chosen = {role: normalize_title(title) for role, title in columns.items()}
    cost = chosen.get("cost") or chosen.get("cents")
    if layout is None and not (cost and "day" in chosen):
        raise ReconcileError(f"the bill's layout is unknown: {COLUMNS_HINT}")
    if layout is None:
        layout = BillLayout("", models=_PLAIN_MODELS)
    if chosen.get("day", layout.day) != layout.day:
        layout = layout._replace(day=chosen["day"], end="")
    if "model" in chosen:
        layout = layout._replace(models=(chosen["model"],))
    if cost:
        _check_cost_title(columns.get("cost") or columns["cents"], is_in_cents="cents" in chosen)
        layout = layout._replace(
            cost=cost,
            currency=_find_currency_column(cost, names, layout.currency),
            is_in_cents=layout.is_in_cents or "cents" in chosen,
        )
    return layout


def _find_currency_column(cost: str, names: Collection[str], known: str = "") -> str:
    # Azure has `CostUSD` beside `Cost`, and its `Currency` describes only the latter.
    local_costs = (name for name in names if "usd" not in name and _COST_TITLE.search(name))
    if cost.endswith("usd") and any(local_costs):
        return ""
    return known or min(
        (name for name in names if "currency" in name), key=_rank_currency, default=""
    )


def _rank_currency(name: str) -> tuple[bool, int, str]:
    """Sort `BillingCurrency` before `PricingCurrency` and `CostInBillingCurrency`."""
    return not name.startswith(("currency", "billing")), len(name), name


def _check_cost_title(title: str, *, is_in_cents: bool) -> None:
    unit = find_other_unit(title)
    if unit in _CENT_WORDS:
        if not is_in_cents:
            raise ReconcileError(f"the column {title!r} is in cents: give it as cents={title}")
    elif unit:
        raise ReconcileError(f"the column {title!r} is not in US dollars, which the ledger is in")


def find_other_unit(text: str) -> str | None:
    """Return the first word or sign in `text` that names a unit other than the US dollar."""
    from babel.numbers import is_currency

    words: list[str] = re.findall(r"[A-Z]{2,}(?![a-z])|[A-Z]?[a-z]+", text)
    for index, word in enumerate(words, 1):
        unit = word.upper()
        # `all`, `top` and `try` are also currency codes, so only a last word may be in lowercase.
        is_code = (word == unit or index == len(words)) and unit not in ("USD", "ALL")
        # `tokens_cost` is a cost, and `cost_tokens` is not.
        is_unit = unit in _OTHER_UNIT_WORDS and (index == len(words) or unit != "TOKENS")
        if unit in _CENT_WORDS or is_unit or (is_code and is_currency(unit)):
            return unit
    return next(filter(is_foreign_sign, text), None)
