"""`payonce doctor`."""

import signal
import sys
from contextlib import closing
from pathlib import Path

import click


@click.command()
@click.option(
    "--config",
    type=click.Path(path_type=Path, readable=False),
    help="LiteLLM's config file. Default: CONFIG_FILE_PATH, else a config.yaml here.",
)
@click.option("--skip-litellm", is_flag=True, help="Skip the slow smoke test of LiteLLM.")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def doctor(config: Path | None, skip_litellm: bool, as_json: bool) -> None:
    """Check the settings, stores, prices and LiteLLM, and suggest a fix for each problem.

    Run it with the service's PAYONCE_ settings and as its user. It changes no budget or ledger,
    and calls no provider. The exit status is 1 if it finds a problem.
    """
    from payonce.cli.doctor.output import count_statuses, print_sections, print_sections_json
    from payonce.cli.doctor.runner import run_checks
    from payonce.utils.log import log

    # The findings already include whatever would be logged.
    log.disabled = True
    # Raise KeyboardInterrupt on SIGTERM, so that the subprocess and its files are cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with closing(run_checks(config, with_smoke_test=not skip_litellm)) as section_iterator:
        if as_json:
            sections = list(section_iterator)
            print_sections_json(sections)
        else:
            sections = print_sections(section_iterator)
    if count_statuses(sections)["problem"]:
        sys.exit(1)
