"""`payonce run`."""

import errno
import os
from decimal import Decimal
from pathlib import Path

import click

from payonce.cli._common import handle_errors, print_warning

# A shell's statuses.
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127


def _parse_budget(ctx: click.Context, param: click.Parameter, value: str | None) -> Decimal | None:
    if value is None:
        return None
    from pydantic import TypeAdapter, ValidationError

    from payonce.utils.units import Usd

    try:
        return TypeAdapter(Usd).validate_python(value)
    except ValidationError:
        raise click.BadParameter("expected US dollars from 0 to 9000000, such as 2.50") from None


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--budget",
    metavar="USD",
    callback=_parse_budget,
    help="The most that the command's calls may cost in total.",
)
@click.option(
    "--cassette",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Replay the responses in this JSON Lines file, and record the rest in it.",
)
@click.option("--replay", is_flag=True, help="Only replay: call no provider, and need no key.")
@click.option(
    "--samples",
    metavar="N",
    type=click.IntRange(min=1),
    help="Use N responses in turn for identical sampled requests, instead of one for each.",
)
@click.option(
    "--mask",
    "masks",
    metavar="REGEX",
    multiple=True,
    help="Exclude this text in requests from matching and from the cassette. Repeatable.",
)
@click.option("--prune", is_flag=True, help="After a successful run, drop the unused recordings.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    *,
    budget: Decimal | None,
    cassette: Path | None,
    replay: bool,
    samples: int | None,
    masks: tuple[str, ...],
    prune: bool,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND with its model calls capped and recorded.

    The exit status is the command's, or 1 if that was 0 after a refusal or a replay miss.
    """
    if cassette is None and (replay or samples or masks or prune):
        raise click.UsageError("--replay, --samples, --mask and --prune need --cassette FILE")
    from payonce.sidecar.run.process import block_signals, exit_with_status, run_process
    from payonce.sidecar.run.runner import RunSidecar

    options = None
    if cassette:
        from payonce.sidecar.cassette.cassette import CassetteOptions

        options = CassetteOptions(cassette, replay, samples, masks, prune)
    block_signals()
    with handle_errors():
        sidecar = RunSidecar(command, os.environ, budget, options)
        with sidecar.serve():
            try:
                if sidecar.executable is None and os.sep not in command[0]:
                    raise FileNotFoundError(errno.ENOENT, "command not found")
                executable = sidecar.executable or command[0]
                status, is_interrupted = run_process(
                    executable, sidecar.command, sidecar.environment
                )
            except OSError as error:
                click.echo(f"Error: {command[0]}: {error.strerror}", err=True)
                exit_with_status(_NOT_FOUND if error.errno == errno.ENOENT else _NOT_EXECUTABLE)

    has_failed = bool(sidecar.summary.refusal_reasons)
    lines = sidecar.summary.format_lines(budget)
    if sidecar.cassette:
        lines += sidecar.cassette.finish_run(
            is_successful=not (status or has_failed or is_interrupted)
        )
        has_failed = has_failed or sidecar.cassette.has_failed
    for line in lines:
        click.echo(f"payonce: {line}", err=True)
    if not (sidecar.summary.request_count or sidecar.summary.refusal_reasons):
        print_warning(
            "no call reached payonce, so none was capped or recorded. The command's client must "
            "read OPENAI_BASE_URL, ANTHROPIC_BASE_URL or GOOGLE_GEMINI_BASE_URL."
        )
    exit_with_status(status or int(has_failed))
