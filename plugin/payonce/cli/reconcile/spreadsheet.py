"""Reads CSV as spreadsheets save it. A value that has two readings is an error."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

import dateutil.parser

_MAX_HEADER_LINE = 200
_MAX_USD = 10**9
_MAX_COUNT = 10**15
# 1,234.5, then 1.234,5, then 1 234,5, then 1'234.5.
_LOCALES = ("en_US", "de_DE", "fr_FR", "de_CH")
_MONTH_LANGUAGES = ("de", "fr", "es", "it", "pt", "nl")
# No ledger is older, so an earlier year is a misread date: `27-01-13` is not in 2013.
_MIN_YEAR = 2020
_NUMBER = re.compile(r"-?[0-9.,\s\u2019]{1,80}(E[+-]?[0-9]{1,4})?")
_GROUP_OR_COMMA = re.compile(r"[,\s\u2019]")
_DOLLAR_SIGN = re.compile(r"\s*(US ?\$|USD|\$)\s*")
_UNIX_TIME = re.compile(r"[0-9]{10}([.,]0+)?")
# A spreadsheet's day number, from 2023 to 2064.
_SERIAL_DATE = re.compile(r"(4[5-9]|5[0-9])[0-9]{3}")
_YEAR_LAST_DATE = re.compile(r"([0-9]{1,2}) ?([./-]) ?([0-9]{1,2})\b")
# In locales whose list separator is `;`, that character starts a new cell even inside quotes.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[\s"]*[=+\-@])""")
_WORD = re.compile(r"[^\W\d]{3}")
_NUMBER_OR_DATE = re.compile(r"[0-9][0-9\s.,:/%eE+-]*")


class CsvSheet(NamedTuple):
    titles: list[str]
    delimiter: str
    # A line number, and the line's cells or a parse error message.
    rows: Iterator[tuple[int, list[str] | str]]
    header_line: int


def read_sheet(text: str, is_header: Callable[[set[str]], bool]) -> CsvSheet | None:
    """Read from the first line whose normalized cells `is_header` accepts, or return None.

    `csv.Sniffer` and DuckDB are not used: they misdetect files with title rows or invalid rows.
    """
    lines = io.StringIO(text)
    for number, line in enumerate(islice(lines, _MAX_HEADER_LINE), 1):
        for delimiter in ";\t|,":
            try:
                titles = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            if len(titles) > 1 and is_header(set(map(normalize_title, titles))):
                rows = _iter_rows(lines, delimiter, number, titles)
                return CsvSheet(titles, delimiter, rows, number)
    return None


def _iter_rows(
    lines: Iterator[str], delimiter: str, header_line: int, titles: list[str]
) -> Iterator[tuple[int, list[str] | str]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    width = max(index for index, title in enumerate(titles, 1) if title.strip())
    try:
        for cells in reader:
            number = header_line + reader.line_num
            # An unquoted comma in a number moves its digits into the next column.
            if len(cells) > len(titles) or any(cell[:1].isdigit() for cell in cells[width:]):
                yield number, f"has {len(cells)} cells, and the header has {width}"
            else:
                yield number, cells
    except csv.Error as error:
        yield header_line + reader.line_num, f"is not valid CSV ({error})"


def normalize_title(title: str) -> str:
    """Map `Cost (USD)` and `cost_usd` to one name. Other currencies' signs remain in it."""
    return "".join(char for char in title.lower() if char.isalnum() or is_foreign_sign(char))


def is_foreign_sign(char: str) -> bool:
    return char != "$" and unicodedata.category(char) == "Sc"


def escape_cell(value: str) -> str:
    """Insert `'` where a spreadsheet would evaluate a formula or round a number."""
    if _NUMBER_OR_DATE.fullmatch(value):
        return f"'{value}"
    return _FORMULA.sub("'", value)


def unescape_cell(cell: str) -> str:
    return cell.strip().removeprefix("'")


class NumberParser:
    """Parses a file's numbers in the locales that can read all of its `cells`.

    Its methods raise ValueError with a message that follows the cell's name and value.
    """

    def __init__(self, cells: Iterable[str], delimiter: str) -> None:
        numbers = set(filter(_NUMBER.fullmatch, map(_normalize_number, cells)))
        # With a delimiter other than `,` the decimal mark may be a comma, so `1.250` may be 1250.
        self._is_localized = delimiter not in ("", ",") or any(map(_GROUP_OR_COMMA.search, numbers))
        self._locales: tuple[str, ...] = _LOCALES
        self._is_mixed = False
        if self._is_localized:
            readable = [set(readings) for readings in map(_parse_in_locales, numbers) if readings]
            common = set(_LOCALES).intersection(*readable)
            self._is_mixed = not common
            self._locales = tuple(common) or _LOCALES

    def parse_dollars(self, cell: str) -> Decimal:
        """A credit is negative."""
        amounts = set(self._list_readings(cell))
        if len(amounts) > 1 or (amounts and self._is_mixed and "," in cell):
            raise ValueError(
                "is ambiguous: its separator can mean decimals or thousands; write 1500 or 1.5"
            )
        if not amounts or abs(amount := amounts.pop()) > _MAX_USD:
            raise ValueError("is not an amount of US dollars, such as 0.0125")
        return amount

    def parse_count(self, cell: str) -> int:
        for number in self._list_readings(cell):
            # OpenAI's counts end with `.0`, but three decimals are a thousands group.
            if (
                0 <= number < _MAX_COUNT
                and not number % 1
                and not re.search(r"\.\d{3}", str(number))
            ):
                return int(number)
        raise ValueError("is not a count, such as 1200")

    def _list_readings(self, cell: str) -> list[Decimal]:
        number = _normalize_number(cell)
        if not _NUMBER.fullmatch(number):
            return []
        if not self._is_localized:
            with suppress(ArithmeticError):
                return [Decimal(number)]
            return []
        return [
            value for locale, value in _parse_in_locales(number).items() if locale in self._locales
        ]


def _normalize_number(cell: str) -> str:
    number = _DOLLAR_SIGN.sub("", unicodedata.normalize("NFKC", unescape_cell(cell)).upper())
    # Accounting formats write a credit as `(2.50)` or `2.50-`.
    number = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", number).removeprefix("+")
    return re.sub(r"\s", "\u202f", number.replace("\u2212", "-").replace("'", "\u2019"))


@lru_cache(maxsize=65536)
def _parse_in_locales(number: str) -> dict[str, Decimal]:
    # Imported here, because loading the locale data is slow and most files have plain numbers.
    from babel.numbers import get_group_symbol, parse_decimal

    readings = {}
    for locale in _LOCALES:
        # Babel accepts a decimal point in every locale that does not group digits with it.
        if locale == "fr_FR" and "." in number:
            continue
        with suppress(ValueError, ArithmeticError):
            text = number.replace("\u2019", get_group_symbol("de_CH"))
            readings[locale] = parse_decimal(text, locale, strict=True)
    return readings


class DateParser:
    """Parses a column of dates. The order of day and month is the one that all `cells` fit."""

    def __init__(self, cells: Iterable[str]) -> None:
        dates = list(filter(None, map(_YEAR_LAST_DATE.match, set(cells))))
        # The values of `dayfirst` that remain possible. No locale writes month.day.year.
        self._orders = []
        if all(int(date[3]) <= 12 for date in dates):
            self._orders.append(True)
        if all(int(date[1]) <= 12 and date[2] != "." for date in dates):
            self._orders.append(False)
        self._parsed: dict[str, datetime] = {}

    def parse_time(self, cell: str) -> datetime:
        """The result is naive unless `cell` has an offset or is a Unix time."""
        if cell not in self._parsed:
            orders = self._orders if _YEAR_LAST_DATE.match(cell) else [False]
            readings = {_parse_time(cell, is_day_first=order) for order in orders}
            if len(readings) != 1:
                raise ValueError(
                    "is ambiguous: the file's dates do not show whether the day or the month is "
                    "first; write them as 2027-01-31"
                )
            self._parsed[cell] = readings.pop()
        return self._parsed[cell]


def _parse_time(cell: str, *, is_day_first: bool) -> datetime:
    if _UNIX_TIME.fullmatch(cell):
        return datetime.fromtimestamp(int(cell[:10]), UTC)
    if _SERIAL_DATE.fullmatch(cell):
        return datetime(1899, 12, 30) + timedelta(days=int(cell))
    # dateutil inverts the sign of `UTC+2`, as POSIX does.
    text = re.sub(r"(UTC|GMT)(?=[+-])", "", cell[:80].upper())
    month_names = _load_month_names() if _WORD.search(text) else None
    with suppress(ValueError, OverflowError):
        # A part that `cell` lacks comes from `default`, and then the two results differ.
        first: datetime
        first, second = (
            dateutil.parser.parse(  # type: ignore[no-untyped-call]
                text, month_names, default=default, dayfirst=is_day_first, tzinfos=_get_offset
            )
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 2))
        )
        if first == second and _MIN_YEAR <= first.year < 3000:
            # Raises for an offset of a day or more, as dateutil reads in a range of dates.
            first.utcoffset()
            return first
    raise ValueError("is not a date, such as 2027-01-31 or 2027-01-31T00:00-08:00")


@cache
def _load_month_names() -> dateutil.parser.parserinfo:
    from babel.dates import get_month_names

    class MonthNames(dateutil.parser.parserinfo):
        JUMP = [*dateutil.parser.parserinfo.JUMP, "de"]  # noqa: RUF012
        MONTHS = [  # noqa: RUF012
            (
                *english_names,
                *(
                    get_month_names(width, context, language)[month].rstrip(".")
                    for language in _MONTH_LANGUAGES
                    for width in ("wide", "abbreviated")
                    for context in ("format", "stand-alone")
                ),
            )
            for month, english_names in enumerate(dateutil.parser.parserinfo.MONTHS, 1)
        ]

    return MonthNames()  # type: ignore[no-untyped-call]


def _get_offset(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError(f"the time zone {name!r} is ambiguous")
    return offset
