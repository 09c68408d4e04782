"""Spend and saving reports from the ledger.

`sources/` and `ledger.py` expose files or PostgreSQL as SQL views. `spend.py` and `summary.py`
query them, and `pages/` renders the results.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from payonce.reports.saving import OperatingCosts

if TYPE_CHECKING:
    from rich.console import Console

__all__ = ["OperatingCosts", "print_report"]


def print_report(
    directory: Path, operating: OperatingCosts | None = None, console: "Console | None" = None
) -> None:
    # Imported lazily, or every module of this package would load DuckDB and Rich.
    from payonce.config.settings import Settings
    from payonce.reports.ledger import open_files
    from payonce.reports.names import NameDirectory, read_stored_names
    from payonce.reports.pages.full_report import build_report_content
    from payonce.reports.pages.terminal import print_terminal
    from payonce.reports.summary import build_report

    names = NameDirectory(read_stored_names(Settings(dir=directory, redis_url=None)))
    with open_files([directory]) as ledger:
        report = build_report(ledger, operating=operating, names=names)
    print_terminal(build_report_content(report), console)
