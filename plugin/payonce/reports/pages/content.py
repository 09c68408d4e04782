"""Report content as plain text, shared by the terminal and HTML renderers."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

Tone = Literal["gain", "loss", "neutral"]


class PageHeadline(Struct):
    label: str
    amount: str
    detail: str
    tone: Tone = "neutral"


class NextStep(Struct):
    """A suggested action, and the command or setting that performs it."""

    advice: str
    command: str


class PageTable(Struct, kw_only=True):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    total: Sequence[str] = ()
    # The remaining columns are numeric.
    name_column_count: int = 1
    # For each row, a bar length from 0 to 1.
    bars: list[float] = []
    footnote: str = ""


class PageContent(Struct, kw_only=True):
    """For an empty ledger, only `scope` and `provenance` are set."""

    scope: str
    provenance: str
    headlines: list[PageHeadline] = []
    steps: list[NextStep] = []
    caveats: list[str] = []
    tables: list[PageTable] = []
