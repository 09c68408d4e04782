"""Loads the secret that keys all digests, and checks that all workers use the same one.

Budgets are stored by digest, so a different secret would reset every tenant's spend to zero.
"""

import os
import re
from collections.abc import Callable, Iterable
from hashlib import sha256
from pathlib import Path
from typing import NoReturn

from pydantic import SecretStr

from payonce.backends.service_state import ServiceStore
from payonce.config.directory import CHECK_FILE, SECRET_FILE
from payonce.config.settings import Settings
from payonce.ledger.digests import (
    load_secret,
    matches_secret_checksum,
    read_known_secrets,
    replace_secret,
    write_secret_checksum,
)
from payonce.ledger.writer import ErrorCallback
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import ConfigError, StoreError

SECRET_CHANGE_WARNING = "Under another secret, what each tenant has spent would be forgotten"


def decode_secret(configured: SecretStr) -> bytes:
    """Decode 64 hex digits, the format of the secret file. Hash any other text."""
    text = configured.get_secret_value()
    if re.fullmatch(r"[0-9a-fA-F]{64}", text):
        return bytes.fromhex(text)
    return sha256(text.encode(errors="surrogateescape")).digest()


def list_secrets(configured: SecretStr | None, directories: Iterable[Path]) -> list[bytes]:
    """Return every secret that may have keyed the digests in these directories' ledgers."""
    secrets = {secret for directory in directories for secret in read_known_secrets(directory)}
    if configured is not None:
        secrets.add(decode_secret(configured))
    return sorted(secrets)


def validate_directory_secret(directory: Path, configured: bytes | None) -> None:
    """Raise ConfigError if `directory` was used with another secret. Nothing is written."""
    has_file = (directory / SECRET_FILE).exists()
    if has_file:
        stored = _load_secret_file(directory, None)
        if configured not in (None, stored):
            raise ConfigError(
                f"PAYONCE_SECRET differs from {directory / SECRET_FILE}. {SECRET_CHANGE_WARNING}. "
                "Set it to that file's 64 digits, or delete the file to start anew"
            )
    if configured is None:
        is_match = has_file or not (directory / CHECK_FILE).exists()
    else:
        is_match = matches_secret_checksum(directory, configured)
    if not is_match:
        raise ConfigError(
            f"{directory} was last used with a PAYONCE_SECRET that is now missing or different. "
            f"{SECRET_CHANGE_WARNING}. Set it as before, "
            f"or delete {directory / CHECK_FILE} to start anew"
        )


def is_secret_file_missing(directory: Path) -> bool:
    # Check the ledger first: a concurrent worker creates the secret before its first record.
    has_history = any(directory.glob("ledger/*.jsonl"))
    return has_history and not (directory / SECRET_FILE).exists()


def _load_secret_file(directory: Path, current: bytes | None) -> bytes:
    try:
        return load_secret(directory, current)
    except ValueError as error:
        raise ConfigError(str(error)) from None


class SecretManager:
    """Calls `on_change` with each new secret. Budgets must refuse attempts until `is_usable`."""

    def __init__(
        self,
        settings: Settings,
        store: ServiceStore,
        on_change: Callable[[bytes], None],
        on_error: ErrorCallback,
    ) -> None:
        # Whether the store has confirmed the secret.
        self.is_shared = False
        # Whether digests can be matched against the budget rules.
        self.is_usable = False
        self._settings = settings
        self._store = store
        self._on_change = on_change
        self._on_error = on_error
        self._current: bytes | None = None
        self._was_file_missing = False
        # Configured, or agreed with Redis in an earlier run. Either is valid while Redis is down.
        marker_path = settings.dir / "redis" / f"{settings.redis_prefix}.secret.json"
        self._is_established = settings.redis_url is not None and (
            settings.secret is not None
            or (os.path.exists(marker_path) and os.path.exists(settings.dir / SECRET_FILE))
        )

    @property
    def shared(self) -> bytes | None:
        return self._current if self.is_shared else None

    def run_maintenance(self) -> None:
        """Load and verify the secret. At start-up, a ConfigError is fatal."""
        if self._settings.secret is None:
            self._sync_file_secret()
        else:
            self._sync_configured_secret(decode_secret(self._settings.secret))
        self.is_shared = self.is_usable = True

    def _sync_configured_secret(self, configured: bytes) -> None:
        directory = self._settings.dir
        is_starting = self._current is None
        if is_starting:
            validate_directory_secret(directory, configured)
            self._set_secret(configured)
        current = self._current or configured
        shared = run_sync(self._store.agree_on_secret(current, is_private=current == configured))
        if shared == configured:
            self._set_secret(configured)
            write_secret_checksum(directory, configured)
            return
        conflict = (
            "PAYONCE_SECRET differs from the secret stored in Redis under the prefix "
            f"{self._settings.redis_prefix!r}. {SECRET_CHANGE_WARNING}. "
            "Set it as on the other machines, or to "
            f"the 64 digits in their file `{SECRET_FILE}`. "
            "To start anew, change PAYONCE_REDIS_PREFIX"
        )
        if is_starting or not shared:
            self._reject_secret(conflict, is_starting=is_starting)
        # Redis was unreachable at start-up, so the conflict can no longer abort it.
        self._set_secret(shared)
        self._on_error("secret_differs", f"{conflict}. Until then, the one in Redis is used")

    def _sync_file_secret(self) -> None:
        directory = self._settings.dir
        is_starting = self._current is None
        if is_starting:
            self._was_file_missing = is_secret_file_missing(directory)
            validate_directory_secret(directory, None)
        local = _load_secret_file(directory, self._current)
        if is_starting:
            self._set_secret(local)
        shared = run_sync(self._store.agree_on_secret(local))
        if not shared:
            self._reject_secret(
                f"the service under the Redis prefix {self._settings.redis_prefix!r} uses "
                "PAYONCE_SECRET, which Redis does not store. Set it as on the other machines, "
                f"and delete {directory / SECRET_FILE}",
                is_starting=is_starting,
            )
        if shared != local:
            replace_secret(directory, local, shared)
        elif self._was_file_missing:
            self._on_error("secret_lost", "tenants' digests and budgets start anew")
        self._was_file_missing = False
        self._set_secret(shared)

    def _reject_secret(self, message: str, *, is_starting: bool) -> NoReturn:
        if is_starting:
            raise ConfigError(message)
        self.is_shared = self.is_usable = False
        raise StoreError("secret_differs", f"{message}. Until then, paid calls are refused")

    def _set_secret(self, secret: bytes) -> None:
        if secret != self._current:
            self._current = secret
            self._on_change(secret)
        self.is_usable |= self._is_established
