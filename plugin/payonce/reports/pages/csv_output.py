"""CSV that a spreadsheet opens without running a caller's text as a formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import IO

_FORMULA_START = re.compile(r"^(?=\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\n])")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def render_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    output = io.StringIO()
    write_csv(output, header, rows)
    return output.getvalue()


def write_csv(output: IO[str], header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Strings are escaped, so pass a negative amount as a Decimal. None is an empty cell."""
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_format_cell, row) for row in rows)


def _format_cell(value: object) -> object:
    if not isinstance(value, str):
        return f"{value:f}" if isinstance(value, Decimal) else value
    if value[:1].isalnum() and value.isprintable():
        return value
    # Control characters could be terminal escape sequences.
    cell = _CONTROL.sub(lambda control: ascii(control[0])[1:-1], value)
    return _FORMULA_START.sub("'", cell)
