"""`payonce advise`."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

import click

from payonce.cli._common import handle_errors, pause_garbage_collection, print_json
from payonce.cli._options import (
    secret_dir_option,
    since_option,
    sources_argument,
    until_option,
    validate_time_range,
)
from payonce.utils.formatting import format_count, format_dollars, format_percent

if TYPE_CHECKING:
    from payonce.config.settings import Settings
    from payonce.reports.advice import AdviceReport

_NO_REQUESTS_MESSAGE = "No requests to replay: the ledger has none in this period."

_WIDTH = 100
_INDENT = " " * 24
_AUTH_REQUIRED_MESSAGE = (
    "The middleware's cache also needs `authorize=` or PAYONCE_AUTH, which say who may get a "
    "cached response. Under the LiteLLM proxy, its own keys do."
)
_RANKING_EXPLANATION = (
    "Each line is what you would lose by leaving just that change out. Changes depend on each "
    "other, so the lines do not add up."
)


@click.command()
@sources_argument
@since_option
@until_option
@secret_dir_option
@click.option("--json", "as_json", is_flag=True, help="Print the advice as JSON.")
@pause_garbage_collection()
def advise(
    sources: Sequence[Path],
    since: str | None,
    until: str | None,
    secret_dirs: Sequence[Path],
    as_json: bool,
) -> None:
    """Say what to turn on, and what it would have saved.

    Replays the ledger, even one written with the cache off or in observe mode, and prints the
    lines to paste. Run it with the service's own PAYONCE_ variables, so that it knows your
    settings and your policy file.

    SOURCES are PAYONCE_DIRs, ledger directories or ledger files, or - for standard input. The
    default is the database in $PAYONCE_LEDGER, else $PAYONCE_DIR, or .payonce.
    """
    from payonce.cli import _ledger_input
    from payonce.config.settings import Settings
    from payonce.ledger.reader import LedgerError
    from payonce.ledger.sources import get_ledger_database
    from payonce.reports.advice import compute_advice
    from payonce.reports.selection import RecordFilter

    validate_time_range(since, until)
    with handle_errors(LedgerError, OSError):
        settings = Settings()
        with ExitStack() as stack:
            paths = []
            if sources or get_ledger_database(settings) is None:
                paths = stack.enter_context(_ledger_input.open_ledger_paths(settings, sources))
            if not sources:
                _ledger_input.warn_about_excluded_records(settings, RecordFilter(since, until))
            names = _ledger_input.load_names(settings, sources, secret_dirs, ())
            advice = compute_advice(settings, since, until, sources=paths, names=names)

    if as_json:
        items = [
            {"change": item.change, "hits": item.hits, "saving_usd": item.saving_usd}
            for item in advice.items
        ]
        print_json({"advice": items})
        messages = advice.notes + [
            f"{item.change}: {item.risk}" for item in advice.items if item.merges_samples
        ]
        if not advice.requests:
            messages = [_NO_REQUESTS_MESSAGE, *messages]
        for message in messages:
            click.echo(f"Note: {message}", err=True)
    else:
        click.echo("\n".join(_format_advice(advice, settings)))


def _format_advice(advice: "AdviceReport", settings: "Settings") -> Iterator[str]:
    if not advice.requests:
        yield _NO_REQUESTS_MESSAGE
        yield from advice.notes
        return
    spent = format_dollars(advice.spent_usd, "an unknown amount")
    yield f"Replayed {format_count(advice.requests, 'request')}, which cost {spent}."
    messages = list(advice.notes)
    if len(advice.items) == 1:
        yield "Nothing to advise: no change would have saved more."
    else:
        yield from _format_ranking(advice)
        messages.insert(0, _RANKING_EXPLANATION)
    if "PAYONCE_CACHE_ENABLED=true" in advice.variables and settings.auth is None:
        messages.append(_AUTH_REQUIRED_MESSAGE)
    for message in messages:
        yield ""
        yield textwrap.fill(message, _WIDTH)

    if advice.variables:
        yield "\n# Set these variables, and restart:"
        yield from advice.variables
    if advice.policy and settings.policy_file:
        yield "\n# In the policy file, these replace the sections of the same name:"
    elif advice.policy:
        yield "\n# Save this as a file, and name it in PAYONCE_POLICY_FILE."
        yield "# If the service has one already, run this command again with that variable set."
        yield "# The output then includes your rules, and replaces the sections of the same name."
    if advice.policy:
        yield advice.policy.rstrip("\n")


def _format_ranking(advice: "AdviceReport") -> Iterator[str]:
    combined, *changes = advice.items
    saving = format_dollars(combined.saving_usd, "an unknown amount")
    if combined.saving_usd and Decimal(advice.spent_usd or 0):
        share = Decimal(combined.saving_usd) / Decimal(advice.spent_usd or 0)
        saving += f" ({format_percent(float(share))})"
    hits = format_count(combined.hits, "more hit")
    yield f"All the advice together would have saved {saving}, with {hits}."
    yield ""
    yield f"{'Saving':>12}{'Hits':>10}  Change"
    printed_risks = set()
    for item in changes:
        yield f"{format_dollars(item.saving_usd, 'unknown'):>12}{item.hits:>10,}  {item.change}"
        if item.risk not in printed_risks:
            printed_risks.add(item.risk)
            risk = f"Risk: {item.risk}"
            yield textwrap.fill(risk, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT)
