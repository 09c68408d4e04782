"""Reads the rows of a bill in CSV or JSON, and selects its layout."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from payonce.cli.reconcile import ReconcileError
from payonce.cli.reconcile.bill_layouts import (
    COLUMNS_HINT,
    BillLayout,
    apply_columns,
    find_layout,
    find_other_unit,
)
from payonce.cli.reconcile.cost_file import is_json
from payonce.cli.reconcile.spreadsheet import normalize_title, read_sheet, unescape_cell
from payonce.utils.formatting import sanitize_text

_WHITESPACE = re.compile(r"\s*")
# Numbers are decoded as strings, so that no amount is converted to a float.
_decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
_UNIT_CELL = re.compile(r"[A-Z]{3}|eur|gbp|[^\w\s]|(?i:\w*[ _]?(tokens|cents|credits))")
_BLANK_CELLS = ("", "--", "NULL")


class BillFile(NamedTuple):
    # The original column titles, by normalized title.
    titles: dict[str, str]
    # By location, such as `line 2`: the cells that are not blank, or a parse error message.
    rows: dict[str, dict[str, str] | str]
    # Empty for JSON.
    delimiter: str = ""
    # The last page has `has_more: true`.
    has_more: bool = False
    # The lines above the header.
    title_lines: tuple[str, ...] = ()


def read_bill_file(text: str, columns: Mapping[str, str]) -> tuple[BillFile, BillLayout]:
    """`columns` has the titles that `--columns` gave, by role."""
    file = _read_json(text) if is_json(text) else _read_csv(text, columns)
    layout = find_layout(file.titles, is_json=not file.delimiter)
    if columns:
        layout = apply_columns(layout, columns, file.titles)
    if layout is None:
        titles = sanitize_text(", ".join(file.titles.values()) or "none", 600)
        raise ReconcileError(
            f"found no columns that are certainly a day and a cost (the bill has: {titles}). Give "
            f"OpenAI's or Anthropic's export, FOCUS or day,model,amount in UTF-8, or {COLUMNS_HINT}"
        )
    if not (layout.currency or layout.provider or "cents" in columns):
        _check_implied_unit(file, layout, is_cost_named="cost" in columns)
    return file, layout


def _check_implied_unit(file: BillFile, layout: BillLayout, *, is_cost_named: bool) -> None:
    """Reject a cost whose title has no unit, if a title line, a footer or a cell has another."""
    title = file.titles.get(layout.cost, "")
    if "usd" in layout.cost or "$" in title:
        return
    texts = set(file.title_lines)
    for row in file.rows.values():
        if isinstance(row, dict) and len(row) == 1:
            texts.update(row.values())
        elif isinstance(row, dict):
            texts.update(
                cell
                for name, cell in row.items()
                # `--columns` settles what a cell such as `tokens` means, but not a currency code.
                if name not in layout.models
                and (len(cell) <= 3 or not is_cost_named)
                and _UNIT_CELL.fullmatch(cell)
            )
    for text in sorted(texts):
        if find_other_unit(text):
            raise ReconcileError(
                f'the bill says "{sanitize_text(text.strip())}", so {title!r} may not be in US '
                f"dollars. If it is, rename the column to cost_usd. If not, convert it or "
                f"{COLUMNS_HINT}"
            )


def _read_csv(text: str, columns: Mapping[str, str]) -> BillFile:
    requested = set(map(normalize_title, columns.values()))
    header_tests: list[Callable[[set[str]], bool]] = [
        requested.issubset if requested else lambda names: find_layout(names) is not None,
        # These only find the titles for the error message.
        lambda names: not requested.isdisjoint(names),
        lambda names: len(names) > 2,
    ]
    sheet = next(filter(None, (read_sheet(text, test) for test in header_tests)), None)
    if sheet is None:
        return BillFile({}, {})
    title_lines = tuple(text.split("\n", sheet.header_line)[: sheet.header_line - 1])
    names = list(map(normalize_title, sheet.titles))
    file = BillFile({}, {}, sheet.delimiter, title_lines=title_lines)
    for name, title in zip(names, sheet.titles, strict=True):
        if name and name in file.titles:
            raise ReconcileError(f"the bill has the column {title!r} twice")
        file.titles[name] = title.strip()
    file.titles.pop("", None)
    for number, cells in sheet.rows:
        if isinstance(cells, str):
            file.rows[f"line {number}"] = cells
        # Concatenated exports repeat the header row.
        elif cells != sheet.titles:
            file.rows[f"line {number}"] = {
                name or "untitled": cell
                for name, cell in zip(names, map(unescape_cell, cells), strict=False)
                if cell not in _BLANK_CELLS
            }
    return file


def _read_json(text: str) -> BillFile:
    """Read OpenAI's or Anthropic's pages of time buckets, each with a list of results."""
    file = BillFile({}, {})
    locations: dict[str, str] = {}
    try:
        for page in _iter_pages(text):
            file = file._replace(has_more=page.get("has_more") is True)
            for bucket in _as_object_list(page.get("data", page)):
                for result in _as_object_list(bucket.get("results") or {}):
                    cells = dict(_flatten_object(bucket)) | dict(_flatten_object(result))
                    row = {normalize_title(title): cell for title, cell in cells.items()}
                    file.titles.update(zip(row, cells, strict=False))
                    location = f"result {len(file.rows) + 1}"
                    first = locations.setdefault(repr(cells), location) if result else location
                    file.rows[location] = row
                    if first != location:
                        file.rows[location] = f"repeats {first}; remove the duplicate page"
    except (ValueError, RecursionError) as error:
        raise ReconcileError(f"the bill is not valid JSON: {error}") from None
    if "rbacgroupid" in file.titles:
        raise ReconcileError("rows by rbac_group_id overlap; export the bill without that grouping")
    return file


def _iter_pages(text: str) -> Iterator[dict[str, Any]]:
    """Accept one page, a JSON array of pages, or concatenated pages."""
    position = 0
    while True:
        space = _WHITESPACE.match(text, position)
        assert space is not None
        if space.end() == len(text):
            return
        value, position = _decoder.raw_decode(text, space.end())
        yield from _as_object_list(value)


def _as_object_list(value: object) -> list[dict[str, Any]]:
    if isinstance(value, dict):
        return [value]
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return value
    raise ValueError("expected an object or a list of objects")


def _flatten_object(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """`amount.value` in the API is `amount_value` in the console's CSV."""
    for key, item in value.items():
        if isinstance(item, dict):
            yield from _flatten_object(item, f"{prefix}{key}.")
        elif isinstance(item, str):
            yield prefix + key, item
