"""Opens the ledger for a command, loads its names, and warns about missing data."""

__lazy_modules__ = ["payonce.ledger.postgres.database", "payonce.ledger.postgres.metadata"]

import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from payonce.cli._common import print_warning
from payonce.cli._options import STDIO_PATH
from payonce.config.directory import CHECK_FILE, SECRET_FILE
from payonce.config.settings import Settings
from payonce.ledger.periods import is_file_before
from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.postgres.metadata import list_secret_checksums
from payonce.ledger.reader import LedgerReader, list_ledger_files
from payonce.ledger.records import AttemptRecord
from payonce.ledger.sources import get_ledger_database
from payonce.reports.ledger import LedgerView, open_files, open_postgres
from payonce.reports.name_lookup import apply_filters
from payonce.reports.names import NAMED_LEVELS, NameDirectory, read_stored_names
from payonce.reports.selection import RecordFilter
from payonce.reports.sql import OnProgress
from payonce.runtime.secret import list_secrets
from payonce.tenants.names import StoredName
from payonce.utils.errors import StoreError


@contextmanager
def open_selection(
    sources: Sequence[Path],
    secret_dirs: Sequence[Path],
    period: tuple[str | None, str | None],
    filter_options: Mapping[str, str | None],
    by: Sequence[str] = (),
    *,
    is_lookup: bool = False,
) -> Iterator[tuple[LedgerView, RecordFilter, NameDirectory]]:
    """Open the ledger, and resolve the values of `selection_options`."""
    settings = Settings()
    filters = {name: value for name, value in filter_options.items() if value}
    with open_ledger_view(settings, sources, is_lookup=is_lookup) as ledger:
        names = load_names(settings, sources, secret_dirs, filters)
        selection = RecordFilter(*period, timezone=settings.timezone)
        if not sources:
            warn_about_excluded_records(settings, selection)
            _check_secrets(settings, names, selection, filters, by)
        yield ledger, apply_filters(selection, filters, ledger.sql, names), names


@contextmanager
def open_ledger_view(
    settings: Settings, sources: Sequence[Path], *, is_lookup: bool = False
) -> Iterator[LedgerView]:
    database = None
    if not sources:
        database = get_ledger_database(settings)
    if database is not None:
        with open_postgres(database, is_lookup=is_lookup) as ledger_view:
            yield ledger_view
        return

    with ExitStack() as stack:
        paths = stack.enter_context(open_ledger_paths(settings, sources))
        with _show_progress() as progress:
            ledger_view = stack.enter_context(open_files(paths, progress=progress))
        yield ledger_view


@contextmanager
def open_ledger_paths(settings: Settings, sources: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield `sources`, or `settings.dir`. A path with no ledger files is an error, not $0."""
    if not sources and not settings.dir.is_dir():
        raise click.ClickException(f"no ledger at {settings.dir}: name one, or set PAYONCE_DIR")
    with ExitStack() as stack:
        paths = [
            _copy_pipe_to_file(source, stack) for source in dict.fromkeys(sources or [settings.dir])
        ]
        for path in paths:
            if not list_ledger_files([path]):
                raise click.ClickException(f"no ledger files in {path}")
        yield paths


def load_names(
    settings: Settings,
    sources: Sequence[Path],
    secret_dirs: Sequence[Path],
    filters: Collection[str],
) -> NameDirectory:
    data_directories = list(secret_dirs)
    sources_without_secret = []
    for source in sources:
        data_directory = _find_data_directory(source)
        if data_directory:
            data_directories.append(data_directory)
        else:
            sources_without_secret.append(source)
    if not sources or (sources_without_secret and not secret_dirs):
        data_directories.append(settings.dir)

    stored_names = _read_names(
        settings, [*data_directories, *filter(Path.is_dir, sources_without_secret)]
    )
    name_options = [level.replace("_", "-") for level in filters if level in NAMED_LEVELS]
    try:
        secrets = list_secrets(settings.secret, data_directories)
    except (ValueError, OSError) as error:
        if name_options:
            raise click.ClickException(str(error)) from None
        secrets = []
    if name_options and not secrets and not stored_names:
        raise click.ClickException(
            f"--{name_options[0]} needs the secret that the ledger was written with, and none was "
            "found: set PAYONCE_SECRET, or give --secret-dir with the PAYONCE_DIR that contains it"
        )
    if name_options and not secret_dirs and settings.secret is None:
        for source in sources_without_secret:
            print_warning(
                f"no secret beside {source}. If it was written with another, "
                f"--{name_options[0]} misses its records: give --secret-dir."
            )
    return NameDirectory(stored_names, secrets)


def _read_names(settings: Settings, data_directories: Sequence[Path]) -> dict[str, StoredName]:
    all_store_settings = [
        settings.model_copy(update={"dir": data_directory.absolute(), "redis_url": None})
        for data_directory in dict.fromkeys(data_directories)
    ]
    if settings.redis_url:
        all_store_settings.append(settings)
    stored_names: dict[str, StoredName] = {}
    for store_settings in all_store_settings:
        try:
            stored_names |= read_stored_names(store_settings)
        except StoreError as error:
            print_warning(f"the names cannot be read ({error}), so digests are shown instead.")
    return stored_names


def _find_data_directory(source: Path) -> Path | None:
    """Return the PAYONCE_DIR that is or contains `source`."""
    if source == STDIO_PATH:
        return None
    path = source.resolve()
    if not path.is_dir():
        path = path.parent
    for location in (path, path.parent):
        if (location / SECRET_FILE).is_file() or (location / CHECK_FILE).is_file():
            return location
    return None


def _copy_pipe_to_file(source: Path, stack: ExitStack) -> Path:
    """Return a path that can be read twice: `source`, or a temporary copy if it is a pipe."""
    if source != STDIO_PATH and (source.is_file() or source.is_dir()):
        return source
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="payonce-")), "stdin")
    if source != STDIO_PATH:
        copy = copy.with_name("pipe")
    with click.open_file(str(source), "rb") as stream, copy.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return copy


@contextmanager
def _show_progress() -> Iterator[OnProgress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading the ledger", total=None)
        yield lambda done, size: bar.update(task, completed=done, total=size)


def warn_about_excluded_records(settings: Settings, period: RecordFilter) -> None:
    if settings.ledger == "stdout":
        print_warning(
            f"PAYONCE_LEDGER is stdout, so new records are not in {settings.dir}. "
            "Name the collected log as well."
        )
    database = get_ledger_database(settings)
    directory = settings.dir / "ledger"
    if (
        database is not None
        and directory.is_dir()
        and _has_unimported_files(directory, database, period)
    ):
        print_warning(
            f"{directory} has records of this period that are not in PostgreSQL, and they are left "
            "out. For a running worker to move them in: "
            f"ln {directory}/*.jsonl {settings.dir}/outbox/"
        )


def _check_secrets(
    settings: Settings,
    names: NameDirectory,
    period: RecordFilter,
    filters: Collection[str],
    by: Sequence[str],
) -> None:
    """Warn or fail if the period was written with several secrets and one is unavailable.

    Each secret gives a different digest for the same name.
    """
    database = get_ledger_database(settings)
    if database is None:
        return
    checksums = list_secret_checksums(database.read_metadata(), period.since, period.until)
    if len(checksums) < 2 or checksums <= names.get_secret_checksums():
        return
    cause = f"this period was written with {len(checksums)} secrets, and not all of them are here"
    remediation = (
        "Give --secret-dir with the PAYONCE_DIR of each, or choose a period with one secret"
    )
    if any(level in NAMED_LEVELS for level in filters):
        raise click.ClickException(
            f"{cause}, so a name would miss part of its spend. {remediation}"
        )
    if not by or any(group in NAMED_LEVELS for group in by):
        print_warning(f"{cause}, so one name's spend may be in several rows. {remediation}.")


def _has_unimported_files(directory: Path, database: LedgerDatabase, period: RecordFilter) -> bool:
    """Look up only the first attempt of each file, since a file is imported as a unit."""
    sample_ids = set()
    for file in list_ledger_files([directory]):
        if is_file_before(file, period.since or ""):
            continue
        attempts = (item for item in LedgerReader([file]).scan() if type(item) is AttemptRecord)
        first = next(attempts, None)
        if first is not None and (period.until is None or first.time < period.until):
            sample_ids.add(first.attempt_id)
    return len(list(database.find_attempts_by_id(sample_ids))) < len(sample_ids)
