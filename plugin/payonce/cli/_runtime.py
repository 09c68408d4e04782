"""Starts a `Runtime` for a command that works on a service's stores."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from payonce.config.directory import resolve_data_directory
from payonce.config.settings import Settings
from payonce.runtime.provider import RuntimeProvider
from payonce.runtime.runtime import Runtime
from payonce.utils.formatting import format_count


def load_service_settings() -> Settings:
    settings = Settings()
    if not (settings.redis_url or settings.dir.is_dir()):
        raise click.ClickException(f"nothing is stored in {settings.dir}: set PAYONCE_DIR")
    return settings


@contextmanager
def open_runtime(settings: Settings) -> Iterator[Runtime]:
    """Fails on exit if a change could not be written to the audit log."""
    if settings.ledger == "stdout":
        # Start-up may write records of recovered attempts. Store them in files, not on stdout.
        settings = resolve_data_directory(settings).model_copy(update={"ledger": "files"})
    runtime_provider = RuntimeProvider(settings)
    runtime = runtime_provider.start(is_server=False)
    earlier_count = runtime.audit.unrecorded_count
    try:
        yield runtime
    finally:
        runtime_provider.stop()
    if count := runtime.audit.unrecorded_count - earlier_count:
        raise click.ClickException(
            f"the command took effect, but {format_count(count, 'change')} could not be written "
            "to the audit log"
        )
