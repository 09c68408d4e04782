"""Totals the ledger records of one run, for its exit status and its message on stderr."""

from collections import Counter
from decimal import Decimal

from payonce.ledger.records import (
    AttemptRecord,
    LedgerRecord,
    ReconciliationRecord,
    RequestRecord,
    StoredEntry,
)
from payonce.utils.formatting import format_count, format_dollars


class RunSummary:
    def __init__(self) -> None:
        # The requests that can be model calls, whatever their outcome.
        self.request_count = 0
        self.refusal_reasons: Counter[str] = Counter()
        # By attempt id. None is an unknown amount.
        self._settled_costs: dict[str, str | None] = {}
        self._pending_costs: dict[str, str | None] = {}
        self._attempt_ids_by_entry: dict[str, str] = {}
        self._attempt_ids_by_request: dict[str, str] = {}
        self._savings: list[str | None] = []

    def add_record(self, record: LedgerRecord) -> None:
        if isinstance(record, AttemptRecord):
            self._attempt_ids_by_request[record.request_id] = record.attempt_id
        if isinstance(record, AttemptRecord) and record.settlement_state == "pending":
            amount = record.exposure_usd or record.estimated_cost_usd
            self._pending_costs[record.attempt_id] = amount
        elif isinstance(record, AttemptRecord | ReconciliationRecord):
            self._pending_costs.pop(record.attempt_id, None)
            if record.settlement_state == "settled":
                self._settled_costs[record.attempt_id] = record.cost_usd
        elif isinstance(record, StoredEntry):
            self._attempt_ids_by_entry[record.entry_id] = record.attempt_id or ""
        elif isinstance(record, RequestRecord):
            if record.outcome == "refused":
                self.refusal_reasons[record.reason or "unknown"] += 1
            elif record.outcome in ("hit", "joined", "partial"):
                attempt_id = self._attempt_ids_by_entry.get(record.entry_id or "", "")
                self.add_saving(record.reused_usd or self._settled_costs.get(attempt_id))

    def get_request_cost(self, request_id: str) -> str | None:
        return self._settled_costs.get(self._attempt_ids_by_request.get(request_id, ""))

    def add_saving(self, usd: str | None) -> None:
        """Count a reused response. `usd` is its original cost, or None if that is unknown."""
        self._savings.append(usd)

    def format_lines(self, budget: Decimal | None) -> list[str]:
        costs = [*self._settled_costs.values()]
        costs += [cost for cost in self._pending_costs.values() if cost is None]
        estimates = [cost for cost in self._pending_costs.values() if cost is not None]
        text = f"spent {_format_total(costs, 'call')}"
        if estimates:
            text += f", and an estimated {_format_total(estimates, 'call')} with no reported usage"
        if budget is not None:
            text += f" (budget {format_dollars(budget)})"
        lines = [f"{text}; saved {_format_total(self._savings, 'reused response')}"]
        for reason, count in self.refusal_reasons.items():
            lines.append(f"refused {format_count(count, 'request')} ({reason})")
        return lines


def _format_total(amounts: "list[str | None] | list[str]", noun: str) -> str:
    known = [Decimal(amount) for amount in amounts if amount is not None]
    parts = []
    if known:
        parts.append(f"{format_dollars(sum(known, Decimal()))} on {format_count(len(known), noun)}")
    if unknown_count := len(amounts) - len(known):
        parts.append(f"an unknown amount on {format_count(unknown_count, noun)}")
    return " and ".join(parts) or format_dollars(Decimal())
