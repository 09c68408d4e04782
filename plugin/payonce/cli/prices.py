"""`payonce prices`: shows the age of the price table, or refreshes it."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from payonce.cli._common import handle_errors
from payonce.utils.files import create_private_directory
from payonce.utils.formatting import format_count

if TYPE_CHECKING:
    from payonce.config.settings import Settings

_DEFAULT_SOURCE_URL = (
    "https://raw.githubusercontent.com/BerriAI/litellm/main/model_prices_and_context_window.json"
)
_MAX_BYTES = 64 << 20
_TIMEOUT_SECONDS = 30
_directory_option = click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="The workers' directory. The default is PAYONCE_DIR.",
)


@click.group(invoke_without_command=True)
@_directory_option
@click.pass_context
def prices(context: click.Context, directory: Path | None) -> None:
    """Show how old the price table is, or refresh it."""
    from payonce.pricing.prices import get_table_age

    context.obj = directory
    if context.invoked_subcommand is None:
        age = get_table_age(_load_settings(directory))
        click.echo(f"The price table: {age} ({age.path})" if age else "There is no price table.")


@prices.command()
@click.option(
    "--from",
    "source",
    default=_DEFAULT_SOURCE_URL,
    metavar="FILE_OR_URL",
    help="A table in LiteLLM's format. The default is the one that LiteLLM publishes.",
)
@_directory_option
@click.pass_context
def refresh(context: click.Context, source: str, directory: Path | None) -> None:
    """Get today's prices. Running workers use them within seconds."""
    import httpx

    from payonce.pricing.prices import get_refreshed_table_path, parse_table

    settings = _load_settings(directory or context.obj)
    if settings.price_table:
        raise click.ClickException(
            f"PAYONCE_PRICE_TABLE is set, so a refreshed table would not be used. "
            f"Replace {settings.price_table} instead."
        )
    path = get_refreshed_table_path(settings)
    try:
        document = _fetch_table(source.strip())
        entry_count = len(parse_table(document))
    except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise click.ClickException(
            f"{source}: {error}. The current prices are unchanged."
        ) from None
    try:
        _write_atomically(path, document)
    except OSError as error:
        raise click.ClickException(f"{path} cannot be written: {error}") from None
    click.echo(f"Saved {format_count(entry_count, 'entry', 'entries')} to {path}")


def _load_settings(directory: Path | None) -> "Settings":
    from payonce.config.settings import Settings

    with handle_errors():
        return Settings(dir=directory) if directory else Settings()


def _fetch_table(source: str) -> bytes:
    import httpx

    document = bytearray()
    if source.lower().startswith(("http://", "https://")):
        with httpx.stream(
            "GET", source, timeout=_TIMEOUT_SECONDS, follow_redirects=True
        ) as response:
            if not response.is_success:
                raise ValueError(f"the server returned status {response.status_code}")
            for chunk in response.iter_bytes():
                document += chunk
                if len(document) > _MAX_BYTES:
                    break
    else:
        with Path(source).expanduser().open("rb") as file:
            document += file.read(_MAX_BYTES + 1)
    if len(document) > _MAX_BYTES:
        raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MB")
    return bytes(document)


def _write_atomically(path: Path, document: bytes) -> None:
    """Write by rename, so that no worker reads a partial file."""
    create_private_directory(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        temporary_path = Path(directory) / path.name
        temporary_path.write_bytes(document)
        os.replace(temporary_path, path)
