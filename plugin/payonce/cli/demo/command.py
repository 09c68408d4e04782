"""`payonce demo`."""

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path

import click

from payonce.utils.log import log

_USER_VARIABLE_PREFIXES = ("PAYONCE_", "LITELLM_", "OPENAI_", "ANTHROPIC_")
_OFFLINE_VARIABLES = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    # In any other mode, LiteLLM loads the user's .env file.
    "LITELLM_MODE": "PRODUCTION",
    "HF_HUB_OFFLINE": "1",
    "NO_PROXY": "*",
}


@click.command()
@click.option("--console", is_flag=True, help="Open the console on a month of synthetic traffic.")
def demo(console: bool) -> None:
    """Show the cache, a budget and the report. Needs no key and no network."""
    # Must run first: LiteLLM reads the environment at import time.
    _isolate_environment()
    with tempfile.TemporaryDirectory(prefix="payonce-demo-") as temporary_directory:
        if console:
            _run_console_demo(Path(temporary_directory))
        else:
            _run_router_demo(Path(temporary_directory))


def _run_router_demo(directory: Path) -> None:
    from rich.console import Console

    console = Console(highlight=False)
    console.print("payonce demo", style="bold")
    console.print(
        "Real requests go through the plugin and a LiteLLM Router. The provider is a\n"
        "mock on this machine, and its models and prices are fictional."
    )
    with console.status("Loading LiteLLM and sending requests"):
        from payonce.cli.demo.router_demo import print_results, run_steps
        from payonce.reports import print_report

        results = run_steps(directory)
    print_results(results, directory, console)
    print_report(directory, console=console)


def _run_console_demo(directory: Path) -> None:
    from payonce.admin.console.page import PAGE_PATH
    from payonce.cli.demo.console_demo import serve_demo_proxy

    click.echo("Sending a month of five teams' requests through the middleware. The provider is a")
    click.echo("mock on this machine, and the teams, models and prices are fictional.")
    # Each `set_time` call would be logged as a `clock_jump` fault.
    log.setLevel(logging.CRITICAL)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    token = secrets.token_hex(6)
    with suppress(KeyboardInterrupt), serve_demo_proxy(directory, token) as url:
        click.echo(f"\n  Console  {url}{PAGE_PATH}\n  Token    {token}\n\nPress Ctrl-C to stop.")
        if sys.stdout.isatty():
            webbrowser.open(url + PAGE_PATH)
        threading.Event().wait()


def _isolate_environment() -> None:
    for name in list(os.environ):
        if name.upper().startswith(_USER_VARIABLE_PREFIXES) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ.update(_OFFLINE_VARIABLES)
    # LiteLLM would log the scripted timeouts as errors.
    for name in ("LiteLLM", "LiteLLM Router"):
        logging.getLogger(name).disabled = True
