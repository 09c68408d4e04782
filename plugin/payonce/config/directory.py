"""Resolves and creates `PAYONCE_DIR`, the directory for a worker's files."""

import os
import stat
import tempfile
from hashlib import sha256
from pathlib import Path

from payonce.config.settings import Settings
from payonce.utils.errors import ConfigError
from payonce.utils.files import create_private_directory

SECRET_FILE = "secret"
# PAYONCE_SECRET is never written to disk. This file has its checksum, to detect a change.
CHECK_FILE = "digest-of-secret"

# A container with a read-only root and no volumes can still write to /dev/shm.
_TEMPORARY_ROOTS = ("/tmp", "/dev/shm")


def resolve_data_directory(settings: Settings) -> Settings:
    """Return `settings` with a writable `dir`, or raise ConfigError.

    With Redis, an external ledger and PAYONCE_SECRET, the directory needs no persistence. A
    temporary directory is then enough for the locks and counters that a machine's workers share.
    """
    write_error = _get_write_error(settings.dir)
    if write_error is None:
        return settings
    message = f"PAYONCE_DIR: cannot write to {settings.dir} ({write_error})"
    missing = _list_missing_settings(settings)
    if missing:
        raise ConfigError(
            f"{message}. Point it at a writable, persistent directory, "
            f"or do without one by setting {', '.join(missing)}"
        )
    # The name is the same for all workers of one service, and differs between services.
    service = repr((settings.dir, _get_secret_values(settings), settings.redis_prefix))
    name = f"payonce-{os.geteuid()}-{sha256(service.encode()).hexdigest()[:16]}"
    for root in filter(None, (os.environ.get("TMPDIR"), *_TEMPORARY_ROOTS)):
        directory = Path(root, name).absolute()
        if _is_own_directory(directory) and _get_write_error(directory) is None:
            return settings.model_copy(update={"dir": directory})
    raise ConfigError(f"{message}, nor to a temporary directory. Mount one, such as an emptyDir")


def ensure_private_directory(directory: Path) -> None:
    """Create `directory` if it is missing. On first use, remove group and other permissions."""
    create_private_directory(directory)
    status = directory.stat()
    is_owned = status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX
    is_used = (directory / SECRET_FILE).exists() or (directory / CHECK_FILE).exists()
    if is_owned and not is_used:
        directory.chmod(status.st_mode & 0o700)


def _list_missing_settings(settings: Settings) -> list[str]:
    missing = []
    if settings.redis_url is None:
        missing.append("PAYONCE_REDIS_URL")
    if settings.ledger == "files":
        missing.append("PAYONCE_LEDGER=postgresql://...")
    if settings.secret is None:
        missing.append("PAYONCE_SECRET")
    return missing


def _get_secret_values(settings: Settings) -> list[str]:
    """Hashed together with the secret, a Redis password cannot be guessed from the name."""
    return [each.get_secret_value() for each in (settings.secret, settings.redis_url) if each]


def _get_write_error(directory: Path) -> str | None:
    try:
        create_private_directory(directory)
        tempfile.TemporaryFile(dir=directory).close()
    except FileExistsError:
        return "a file exists at that path"
    except OSError as error:
        return error.strerror or str(error)
    return None


def _is_own_directory(path: Path) -> bool:
    """Create `path` if needed. In a shared directory, another user may already own that name."""
    try:
        path.mkdir(mode=0o700, exist_ok=True)
        status = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
