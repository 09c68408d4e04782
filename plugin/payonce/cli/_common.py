"""Error handling and output for all commands. `payonce --help` imports it, so keep it light."""

import atexit
import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from payonce.utils.errors import ConfigError, StoreError

if TYPE_CHECKING:
    from rich.console import Console

_UNLIMITED_WIDTH = 2000


@contextmanager
def handle_errors(*error_types: type[Exception]) -> Iterator[None]:
    """Convert `ConfigError`, `StoreError` and `error_types` to a message and exit status 1."""
    expected_errors: tuple[type[Exception], ...] = (ConfigError, *error_types)
    try:
        yield
    except BrokenPipeError:
        # Click handles a closed stdout without printing an error.
        raise
    except StoreError as error:
        message = f"the budget store failed ({error.error_code}: {error})"
        raise click.ClickException(message) from None
    except expected_errors as error:
        raise click.ClickException(str(error)) from None


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """For a command that creates few cycles. Collections take a fifth of a short run's CPU time."""
    # The interpreter's final collection skips frozen objects.
    atexit.register(gc.freeze)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def create_console() -> "Console":
    """Return a console that parses no markup, and wraps lines only on a terminal."""
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    return console


def replace_control_characters(text: str) -> str:
    """Prevent terminal escape injection through names that a caller chose."""
    return "".join(character if character.isprintable() else "?" for character in text)


def print_json(document: object) -> None:
    # `json.dumps` escapes non-ASCII and control characters, which prevents escape injection.
    click.echo(json.dumps(document, indent=2))


def print_warning(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)
