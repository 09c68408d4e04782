"""Renders a report in a terminal. Strings are wrapped in `Text` to disable Rich markup."""

from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from payonce.reports.pages.content import PageContent, PageTable

_COLOURS = {"gain": "green", "loss": "red", "neutral": "default"}
# Rich takes about a millisecond to lay out each row.
_MAX_ROWS = 200
_MIN_NAME_WIDTH = 12


def print_terminal(content: PageContent, console: Console | None = None) -> None:
    console = console or Console()
    console.print(Text.assemble(("payonce report", "bold"), "  ", content.scope))
    for headline in content.headlines:
        amount = (headline.amount, f"bold {_COLOURS[headline.tone]}")
        console.print()
        console.print(Text.assemble((f"{headline.label}: ", "bold"), amount))
        console.print(Text(headline.detail))
    if content.caveats:
        console.print()
        console.print(_build_list([("!", Text(caveat)) for caveat in content.caveats], "yellow"))
    if content.steps:
        steps = [
            (f"{number}.", Text.assemble(f"{step.advice}:\n", (step.command, "bold")))
            for number, step in enumerate(content.steps, 1)
        ]
        console.print()
        console.print(Text("What to do next", "bold cyan"))
        console.print(_build_list(steps, "cyan"))
    for table in content.tables:
        print_table(table, console)
    console.print()
    console.print(Text(content.provenance))


def _build_list(items: Sequence[tuple[str, Text]], marker_style: str) -> RichTable:
    grid = RichTable.grid(padding=(0, 1))
    grid.add_column(style=marker_style)
    grid.add_column(overflow="fold")
    for marker, item in items:
        grid.add_row(marker, item)
    return grid


def print_table(content: PageTable, console: Console) -> None:
    rows = content.rows[:_MAX_ROWS]
    table = _build_rich_table(content, rows, console.width)
    console.print()
    console.print(Text(content.title, "bold cyan"))
    console.print(table, crop=False)
    if len(content.rows) > len(rows):
        hidden_count = len(content.rows) - len(rows)
        console.print(Text(f"The total includes {hidden_count:,} more rows: --csv has them all."))
    if content.footnote:
        console.print(Text(content.footnote, "dim"))


def _build_rich_table(
    content: PageTable, rows: Sequence[Sequence[str]], max_width: int
) -> RichTable:
    lines = [line for line in (content.header, content.total, *rows) if line]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    value_widths = widths[content.name_column_count :]
    name_widths = [min(width, _MIN_NAME_WIDTH) for width in widths[: content.name_column_count]]
    min_table_width = sum(name_widths) + sum(value_widths) + len(widths) - 1
    padding = int(sum(widths) + len(widths) + len(value_widths) <= max_width)

    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    for title in content.header[: content.name_column_count]:
        table.add_column(Text(title), overflow="fold")
    for title, width in zip(content.header[content.name_column_count :], value_widths, strict=True):
        table.add_column(Text(title), justify="right", no_wrap=True, min_width=width + padding)
    for row in rows:
        table.add_row(*map(Text, row))
    if content.total:
        table.add_row(*map(Text, content.total), style="bold")
    # Overflow the terminal instead of truncating numbers or wrapping names below `_MIN_NAME_WIDTH`.
    if min_table_width > max_width:
        table.width = min_table_width
    return table
