"""Read-only checks of PAYONCE_DIR and the secret, and the list of the stores' own checks."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from payonce.budget.rule_file import FileRuleStore
from payonce.budget.sqlite.check import check_budget_database
from payonce.cli.doctor import configuration
from payonce.config.directory import SECRET_FILE, resolve_data_directory
from payonce.config.policy import Policy
from payonce.config.settings import Settings
from payonce.ledger.check import check_ledger
from payonce.runtime.disk_stores import RULES_FILE
from payonce.runtime.secret import (
    SECRET_CHANGE_WARNING,
    decode_secret,
    is_secret_file_missing,
    validate_directory_secret,
)
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import ConfigError, StoreError
from payonce.utils.findings import CheckFinding, report_error, report_ok, report_warning

MOUNT_TABLE = Path("/proc/self/mounts")

_MIN_FREE_BYTES = 100 << 20
_NETWORK_TYPES = re.compile(
    r"nfs\d?|cifs|smb\w*|ceph|lustre|afs|gpfs|beegfs"
    r"|fuse\.(sshfs|glusterfs|ceph-fuse|s3fs|gcsfuse|blobfuse2?|juicefs|rclone)"
)
# The mount table writes a space as \040.
_OCTAL_ESCAPE = re.compile(r"\\([0-7]{3})")


def list_store_checks(settings: Settings, policy: Policy) -> list[Iterator[CheckFinding]]:
    checks = [check_file_system(settings.dir), check_secret(settings)]
    if settings.redis_url is None:
        checks += [check_budget_database(settings), check_admin_rules(settings)]
    else:
        checks.append(_check_redis(settings, policy))
    checks.append(check_ledger(settings))
    return checks


def check_directory(settings: Settings) -> tuple[CheckFinding, Settings | None]:
    """Return the finding and a worker's effective settings, or None if it would not start."""
    directory = settings.dir
    if _can_create_directory(directory):
        return report_ok(
            f"{directory} does not exist yet. The first worker will create it."
        ), settings
    try:
        resolved = resolve_data_directory(settings)
    except ConfigError as error:
        return report_error(
            f"{error}.", "Run this and the service as a user who may write there."
        ), None
    if resolved.dir != directory:
        message = f"{directory} is read-only. It has no durable state, so {resolved.dir} is used."
        return report_ok(message), resolved
    return _check_free_space(directory), resolved


def _check_free_space(directory: Path) -> CheckFinding:
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < _MIN_FREE_BYTES:
        return report_warning(
            f"The disk of {directory} has only {free_bytes >> 20} MB free.",
            "Free disk space, lower PAYONCE_CACHE_MAX_BYTES or set PAYONCE_LEDGER_RETENTION.",
        )
    return report_ok(f"{directory} is writable, with {free_bytes / (1 << 30):,.1f} GB free.")


def check_secret(settings: Settings) -> Iterator[CheckFinding]:
    path = settings.dir / SECRET_FILE
    configured_secret = decode_secret(settings.secret) if settings.secret else None
    try:
        validate_directory_secret(settings.dir, configured_secret)
    except ConfigError as error:
        yield report_error(f"{error}.", "Restore the secret. No worker starts until then.")
        return
    if path.exists() and path.stat().st_mode & 0o004 and settings.dir.stat().st_mode & 0o001:
        yield report_warning(f"Every user of this machine can read {path}.", f"chmod 600 {path}")
    if configured_secret:
        yield report_ok("The secret is PAYONCE_SECRET.")
    elif path.exists():
        yield report_ok(f"The secret is in {path}.")
    elif settings.redis_url is None and is_secret_file_missing(settings.dir):
        yield report_error(
            f"{path} is missing, though the ledger was written with it. {SECRET_CHANGE_WARNING}.",
            "Restore it from a backup. Otherwise the next worker makes a new one.",
        )


def _can_create_directory(directory: Path) -> bool:
    if os.path.lexists(directory):
        return False
    nearest = next(parent for parent in directory.parents if os.path.lexists(parent))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def check_file_system(directory: Path) -> Iterator[CheckFinding]:
    """Only Linux has `MOUNT_TABLE`. `directory` need not exist."""
    if not MOUNT_TABLE.exists():
        return
    types = _parse_mount_table(MOUNT_TABLE.read_text(errors="surrogateescape"))
    resolved = directory.resolve()
    mount_type = next((types[path] for path in (resolved, *resolved.parents) if path in types), "")
    if _NETWORK_TYPES.fullmatch(mount_type):
        yield report_warning(
            f"{directory} is on a network file system ({mount_type}). SQLite and file locks are "
            "unreliable there, so budgets can be corrupted or exceeded.",
            "Put PAYONCE_DIR on a local disk. To share budgets between machines, set "
            "PAYONCE_REDIS_URL.",
        )


def _parse_mount_table(table: str) -> dict[Path, str]:
    """Return the file system type by mount point. A later mount hides an earlier one."""
    types = {}
    for line in table.splitlines():
        _, escaped_path, mount_type, *_ = line.split(" ")
        path = _OCTAL_ESCAPE.sub(lambda match: chr(int(match[1], 8)), escaped_path)
        types[Path(path)] = mount_type
    return types


def check_admin_rules(settings: Settings) -> Iterator[CheckFinding]:
    if not settings.dir.is_dir():
        return
    try:
        run_sync(FileRuleStore(settings.dir / RULES_FILE).get_all())
    except StoreError as error:
        yield report_error(
            f"The budgets that were set through the admin API cannot be read: {error}.",
            "Restore the file, or delete it and set them again.",
        )


def _check_redis(settings: Settings, policy: Policy) -> Iterator[CheckFinding]:
    try:
        from payonce.budget.redis_check import check_redis
    except ImportError:
        yield report_error("PAYONCE_REDIS_URL needs redis-py.", "pip install 'redis[hiredis]'")
        return
    secret = decode_secret(settings.secret) if settings.secret else None
    yield from check_redis(
        settings, secret, has_budgets=configuration.has_budgets(settings, policy)
    )
