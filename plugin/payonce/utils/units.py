"""Parsers and pydantic types for durations and dollar amounts."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, Field

_QUANTITY = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})\s*([a-z]*)")
_SECONDS_BY_UNIT = {
    "ms": Decimal("0.001"),
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), Decimal(1)),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), Decimal(60)),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), Decimal(3600)),
    **dict.fromkeys(("d", "day", "days"), Decimal(86400)),
}
_THOUSANDS_SEPARATED = re.compile(
    r"[1-9][0-9]{0,2}(,[0-9]{3})+\.[0-9]+|[1-9][0-9]{0,2}(,[0-9]{3}){2,}"
)


def parse_duration(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = _QUANTITY.fullmatch(value.strip().lower())
    if not match or match[2] not in _SECONDS_BY_UNIT:
        raise ValueError("expected a duration such as 90, 90s, 15m, 1h or 7d")
    return float(Decimal(match[1]) * _SECONDS_BY_UNIT[match[2]])


def parse_usd(value: object) -> object:
    if not isinstance(value, str):
        return value
    amount = value.strip().upper().removeprefix("USD").removesuffix("USD").strip().removeprefix("$")
    if _THOUSANDS_SEPARATED.fullmatch(amount):
        return amount.replace(",", "")
    if "," in amount:
        raise ValueError("a comma can mean decimals or thousands; write 1500 or 1.5")
    return amount.strip()


def _normalize_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


CaseInsensitive = BeforeValidator(_normalize_case)
Seconds = Annotated[float, BeforeValidator(parse_duration), Field(ge=0, allow_inf_nan=False)]
# The bound keeps sums of nanodollars exact in the doubles that Redis scripts compute with.
Usd = Annotated[Decimal, BeforeValidator(parse_usd), Field(ge=0, le=9_000_000)]
