"""Formats names, amounts and counts for display."""

from decimal import Decimal

_MAX_NAME_LENGTH = 64


def sanitize_text(value: str | None, limit: int = _MAX_NAME_LENGTH) -> str:
    """Truncate client-supplied text, and escape control and bidirectional characters."""
    if not value:
        return "(none)"
    displayed = "".join(map(_escape_unprintable, value[:limit]))
    if len(value) > limit:
        displayed += "…"
    return displayed


def format_dollars(usd: str | Decimal | None, missing: str = "undefined") -> str:
    """Format with two decimals, or with three significant digits for small amounts."""
    if usd is None:
        return missing
    amount = Decimal(usd)
    if amount < 0:
        return "-" + format_dollars(-amount)
    if not amount:
        return "$0.00"
    decimal_count = max(2, 2 - amount.adjusted())
    integer_part, _, fraction = f"{amount:,.{decimal_count}f}".partition(".")
    return f"${integer_part}.{fraction.rstrip('0'):0<2}"


def format_percent(rate: float | None, missing: str = "undefined") -> str:
    if rate is None:
        return missing
    return f"{rate:.1%}"


def format_count(number: int, noun: str, plural: str = "") -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural or noun + 's'}"


def format_quantity(number: int | None, separator: str = "") -> str:
    """Abbreviate `number`, such as 1.2M. None becomes a dash."""
    if number is None:
        return "-"
    for unit, size in (("T", 10**12), ("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if number >= size:
            return f"{number / size:.1f}{separator}{unit}"
    return f"{number}{separator}"


def format_dollar_range(bounds: tuple[str, str]) -> str:
    return f"{format_dollars(bounds[0])} to {format_dollars(bounds[1])}"


def format_minute(time: str) -> str:
    return sanitize_text(time[:16].replace("T", " "))


def _escape_unprintable(character: str) -> str:
    if character.isprintable():
        return character
    return ascii(character)[1:-1]
