"""Conversion between integer nanodollars (internal) and decimal strings of dollars (external)."""

from decimal import ROUND_CEILING, Decimal

NANO = 10**9


def to_nanos(usd: Decimal | str | int) -> int:
    """Round up to a whole nanodollar."""
    if type(usd) is str:
        # The results of `to_usd` need no rounding.
        dollars, _, fraction = usd.partition(".")
        if len(fraction) <= 9 and (dollars + fraction).isdecimal():
            return int(dollars + fraction.ljust(9, "0"))
    return int((Decimal(usd) * NANO).to_integral_value(ROUND_CEILING))


def to_usd(nanos: int) -> str:
    dollars, fraction = divmod(abs(nanos), NANO)
    return f"{'-' if nanos < 0 else ''}{dollars}.{fraction:09d}".rstrip("0").rstrip(".")
