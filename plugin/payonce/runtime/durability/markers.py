"""Publishes each running worker's last attempt, which `reconcile --rebuild` must find."""

import socket

from payonce.budget.store import TOTAL, BudgetStore
from payonce.ledger.redis_outbox import LedgerMarker, RedisLedgerMarkers
from payonce.ledger.writer import FileLedger
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import StoreError

MARKER_INTERVAL = 0.5


class MarkerPublisher:
    def __init__(
        self, ledger: FileLedger, markers: RedisLedgerMarkers, budget: BudgetStore
    ) -> None:
        self._ledger = ledger
        self._markers = markers
        self._budget = budget
        # After a restart, the directory still contains the spend of earlier workers.
        self._attempt = ledger.find_recent_attempt()
        self._was_budget_lost = False

    def publish_marker(self) -> None:
        """The marker stops advancing while the totals are lost.

        Calls that no budget covers are still served then, and would outdate every ledger copy.
        """
        last_attempt = self._ledger.last_attempt
        if last_attempt is None and self._attempt is None:
            return
        is_budget_lost = self._is_budget_lost()
        if self._attempt is None or not (is_budget_lost and self._was_budget_lost):
            self._attempt = last_attempt or self._attempt
        self._was_budget_lost = is_budget_lost
        if self._attempt is not None:
            marker = LedgerMarker(
                socket.gethostname(), self._attempt.attempt_id, self._attempt.time
            )
            run_sync(self._markers.publish_marker(marker))

    def _is_budget_lost(self) -> bool:
        try:
            # Any period shows the loss.
            run_sync(self._budget.get_totals(TOTAL, "2000-01"))
        except StoreError as error:
            if error.error_code != "budget_lost":
                raise
            return True
        return False
