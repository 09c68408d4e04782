"""Detects lost budgets and differing secrets from the metadata in a PostgreSQL ledger."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from payonce.budget.store import BudgetStore
from payonce.config.settings import Settings
from payonce.ledger.digests import compute_secret_checksum
from payonce.ledger.postgres.metadata import (
    SharedMetadata,
    build_secret_metadata_key,
    get_store_id,
    list_secret_checksums,
)
from payonce.ledger.writer import ErrorCallback, FileLedger, format_timestamp
from payonce.runtime.secret import SecretManager


@runtime_checkable
class RemoteBudgetStore(Protocol):
    """A budget store on a server, which can lose its data while no worker is running."""

    def get_position(self) -> Sequence[int]:
        """Return the store's write position at this worker's last access."""

    def verify_position(self, position: Sequence[int]) -> None:
        """Mark the totals as lost if the store is behind `position`."""


class ConsistencyChecker:
    """Inactive unless the ledger is in PostgreSQL. `is_server` is False for a CLI command."""

    def __init__(
        self,
        settings: Settings,
        ledger: FileLedger,
        budget: BudgetStore,
        secret: SecretManager,
        clock: Callable[[], float],
        on_error: ErrorCallback,
        *,
        is_server: bool,
    ) -> None:
        self._ledger = ledger
        self._budget = budget
        self._secret = secret
        self._clock = clock
        self._on_error = on_error
        self._is_server = is_server
        self._budget_key = _build_budget_key(settings)
        self._has_compared = False
        self._secret_key: str | None = None

    def run_maintenance(self) -> None:
        metadata = self._ledger.get_metadata()
        if metadata is None:
            return
        if isinstance(self._budget, RemoteBudgetStore):
            self._sync_budget_position(self._budget, metadata)
        if self._is_server and self._secret.shared is not None:
            self._check_secret(self._secret.shared, metadata)

    def _sync_budget_position(self, budget: RemoteBudgetStore, metadata: SharedMetadata) -> None:
        # Compare before writing, or an emptied server's position would overwrite the evidence.
        if not self._has_compared and self._budget_key in metadata:
            budget.verify_position(metadata[self._budget_key])
        self._has_compared = True
        self._ledger.set_metadata(self._budget_key, list(budget.get_position()))

    def _check_secret(self, secret: bytes, metadata: SharedMetadata) -> None:
        today = format_timestamp(self._clock())[:10]
        key = build_secret_metadata_key(secret, today)
        if key == self._secret_key:
            return
        self._secret_key = key
        self._ledger.set_metadata(key, [])
        if list_secret_checksums(metadata, today, None) - {compute_secret_checksum(secret).hex()}:
            self._on_error(
                "secret_differs",
                "another secret was used with this PostgreSQL ledger today, so one name has two "
                "digests there. Give every machine the same PAYONCE_SECRET",
            )


def _build_budget_key(settings: Settings) -> str:
    """The key includes the store id, because services with separate budgets may share a ledger."""
    if settings.redis_url is None:
        return ""
    return f"budgets {get_store_id(settings)}"
