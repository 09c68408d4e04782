"""The arguments and options that the commands that read the ledger share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from payonce.cli._common import handle_errors

STDIO_PATH = Path("-")
_FILTER_HELP = {
    "tenant": "A tenant's name, alias or API key.",
    "key": "An API key or its alias.",
    "user": "A user's id or alias.",
    "team": "A team's id or alias.",
    "org": "An organisation's id or alias.",
    "end-user": "An end user's id.",
    "session": "A session's id.",
    "tag": "A tag.",
    "model": "A model's alias or id.",
    "provider": "A provider.",
    "outcome": "hit, joined, partial, miss, bypass or refused.",
    "reason": "Why it was bypassed, refused or not stored, such as budget_exceeded.",
    "hour": "One row of `--by hour`, such as 2027-01-04T14.",
}


def _read_timezone() -> str:
    from payonce.config.settings import Settings

    with handle_errors():
        return Settings().timezone


def _parse_time_bound(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None
    from payonce.reports.selection import parse_bound

    timezone = _read_timezone()
    try:
        return parse_bound(value, end=param.name == "until", timezone=timezone)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _parse_month_option(
    ctx: click.Context, param: click.Parameter, value: str | None
) -> tuple[str, str] | None:
    if value is None:
        return None
    from payonce.reports.selection import parse_month

    timezone = _read_timezone()
    try:
        return parse_month(value, timezone)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _parse_name(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> str | None:
    if not values:
        return None
    # The option has `multiple=True` because Click would silently drop all but the last value.
    if len(values) > 1:
        hint = f"; --by {param.name} shows several side by side"
        raise click.BadParameter("give it once" + hint * (param.name not in ("outcome", "reason")))
    normalized = values[0].strip()
    if not normalized:
        raise click.BadParameter("must not be empty")
    return normalized.encode(errors="replace").decode()


def resolve_period(
    month: tuple[str, str] | None, since: str | None, until: str | None
) -> tuple[str | None, str | None]:
    if month and (since or until):
        raise click.UsageError("give either --month, or --since and --until")
    validate_time_range(since, until)
    return month or (since, until)


def validate_time_range(since: str | None, until: str | None) -> None:
    if since and until and since >= until:
        raise click.UsageError("--since must be earlier than --until")


sources_argument = click.argument(
    "sources", nargs=-1, type=click.Path(exists=True, allow_dash=True, path_type=Path)
)
since_option = click.option(
    "--since",
    metavar="WHEN",
    callback=_parse_time_bound,
    help="A date, a timestamp, a time of day (14:00) or a span (7d).",
)
until_option = click.option(
    "--until", metavar="WHEN", callback=_parse_time_bound, help="Likewise; a date includes its day."
)
secret_dir_option = click.option(
    "--secret-dir",
    "secret_dirs",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The PAYONCE_DIR with the secret and the names, if it is not beside the ledger.",
)


def selection_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the period, the filters and `--secret-dir` to `command`."""
    month_option = click.option(
        "--month", metavar="YYYY-MM", callback=_parse_month_option, help="One calendar month."
    )
    filter_options = [
        click.option(f"--{name}", metavar="NAME", multiple=True, callback=_parse_name, help=text)
        for name, text in _FILTER_HELP.items()
    ]
    for option in [month_option, since_option, until_option, *filter_options, secret_dir_option][
        ::-1
    ]:
        command = option(command)
    return command
