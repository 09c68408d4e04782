"""`payonce explain`."""

from collections.abc import Sequence
from pathlib import Path

import click

from payonce.cli._common import handle_errors, pause_garbage_collection, print_json, print_warning
from payonce.cli._options import secret_dir_option, sources_argument


@click.command()
@click.argument("request_id")
@sources_argument
@secret_dir_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@pause_garbage_collection()
def explain(
    request_id: str, sources: Sequence[Path], secret_dirs: Sequence[Path], as_json: bool
) -> None:
    """Show one request: its caller, why it missed, and each attempt with its cost.

    REQUEST_ID is the response's X-PayOnce-Request-Id or x-litellm-call-id, or an attempt's id.
    SOURCES are those of `payonce report`.
    """
    import msgspec

    from payonce.cli._ledger_input import load_names, open_ledger_view
    from payonce.config.settings import Settings
    from payonce.ledger.reader import LedgerError
    from payonce.reports.explanation import explain_request
    from payonce.reports.name_lookup import UnknownNameError
    from payonce.reports.pages.requests import render_explanation
    from payonce.reports.pages.shared_text import describe_skipped_lines

    with handle_errors(LedgerError, UnknownNameError, OSError):
        settings = Settings()
        with open_ledger_view(settings, sources, is_lookup=True) as ledger:
            for warning in describe_skipped_lines(ledger.stats):
                print_warning(warning)
            names = load_names(settings, sources, secret_dirs, ())
            explanation = explain_request(ledger, request_id, names, settings.timezone)
    if as_json:
        print_json(msgspec.to_builtins(explanation))
    else:
        click.echo(render_explanation(explanation))
