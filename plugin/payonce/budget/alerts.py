"""Posts to `PAYONCE_ALERT_URL` when a budget is nearly spent, is spent or refuses an attempt.

A request only registers a candidate alert. The maintenance thread verifies it against the store,
and a separate thread sends it.
"""

import html
import threading
from collections.abc import Callable
from queue import SimpleQueue

from payonce.budget.rules import AppliedBudget
from payonce.budget.store import BudgetStore, BudgetTotals, Reservation
from payonce.formats.values import Json
from payonce.ledger.records import AttemptRecord
from payonce.utils.concurrency import run_sync
from payonce.utils.log import log
from payonce.utils.lru import ThreadSafeLRUCache
from payonce.utils.money import to_nanos, to_usd

_NEARLY_SPENT = "budget_nearly_spent"
_REFUSED = "budget_refused"
# Only for a rule with `on_limit: alert`, which never refuses.
_SPENT = "budget_spent"
_THRESHOLD_PERCENTS = {_NEARLY_SPENT: 80, _SPENT: 100}
_MAX_ENTRIES = 10_000
_CANDIDATES_PER_TICK = 200
# Longer than any budget period, so that each alert is sent once in a period.
_MARKER_TTL = 32 * 86400
_POST_TIMEOUT = 10
_RETRY_DELAYS = (1, 5, 30, 120)


class BudgetAlerter:
    def __init__(
        self, url: str | None, store: BudgetStore, on_error: Callable[[str, object], None]
    ) -> None:
        """Without `url`, the alerts of `watch_budgets` are only logged."""
        self._url = url
        self._store = store
        self._on_error = on_error
        self._candidates: dict[str, tuple[str, AppliedBudget]] = {}
        self._sent_keys = ThreadSafeLRUCache[bool](_MAX_ENTRIES)
        self._budgets_by_attempt = ThreadSafeLRUCache[list[AppliedBudget]](_MAX_ENTRIES)
        self._outbox: SimpleQueue[Json | None] = SimpleQueue()
        self._stop_event = threading.Event()
        self._sender = threading.Thread(
            target=self._send_alerts, name="payonce-alerts", daemon=True
        )

    def record_reservation(
        self,
        reservation: Reservation,
        budgets: list[AppliedBudget],
        totals_by_budget: list[BudgetTotals],
    ) -> None:
        for budget, totals in zip(budgets, totals_by_budget, strict=True):
            if _has_reached(_NEARLY_SPENT, budget, sum(totals) + reservation.amount):
                self._add_candidate(_NEARLY_SPENT, budget)
        self._budgets_by_attempt.put(reservation.attempt_id, budgets)

    def watch_budgets(self, attempt_id: str, budgets: list[AppliedBudget]) -> None:
        """Call after the reservation, with the budgets that have `on_limit: alert`."""
        self._add_threshold_candidates(budgets)
        enforced_budgets = self._budgets_by_attempt.get(attempt_id) or []
        self._budgets_by_attempt.put(attempt_id, enforced_budgets + budgets)

    def record_settlement(self, record: AttemptRecord) -> None:
        """A cost above the estimate may cross the threshold although the reservation did not."""
        if to_nanos(record.cost_usd or 0) > to_nanos(record.estimated_cost_usd or 0):
            self._add_threshold_candidates(self._budgets_by_attempt.get(record.attempt_id) or [])

    def record_refusal(self, budget: AppliedBudget, totals: BudgetTotals) -> None:
        if _has_reached(_NEARLY_SPENT, budget, sum(totals)):
            self._add_candidate(_NEARLY_SPENT, budget)
        self._add_candidate(_REFUSED, budget)

    def run_maintenance(self) -> None:
        for key in list(self._candidates)[:_CANDIDATES_PER_TICK]:
            # Removed first, so that a candidate added during the check is not dropped.
            event, budget = self._candidates.pop(key)
            is_resolved = False
            try:
                is_resolved = self._check_candidate(key, event, budget)
            finally:
                if not is_resolved:
                    self._candidates.setdefault(key, (event, budget))

    def close(self) -> None:
        self._stop_event.set()
        if self._sender.is_alive():
            self._outbox.put(None)
            self._sender.join(2)

    def _add_threshold_candidates(self, budgets: list[AppliedBudget]) -> None:
        for budget in budgets:
            self._add_candidate(_NEARLY_SPENT, budget)
            if not budget.rule.is_enforced:
                self._add_candidate(_SPENT, budget)

    def _add_candidate(self, event: str, budget: AppliedBudget) -> None:
        key = f"{event} {budget.limit.scope} {budget.limit.period} {budget.rule.model}"
        if not budget.rule.is_enforced:
            key += " alert"
        if not self._sent_keys.get(key) and len(self._candidates) < _MAX_ENTRIES:
            self._candidates[key] = (event, budget)

    def _check_candidate(self, key: str, event: str, budget: AppliedBudget) -> bool:
        """Return False if the result depends on reservations that are still open."""
        (totals,) = run_sync(self._store.get_totals_by_limit([budget.limit]))
        if event != _REFUSED and not _has_reached(event, budget, totals.spent + totals.pending):
            return not _has_reached(event, budget, sum(totals))
        is_first_worker = run_sync(self._store.set_marker(key, 1, _MARKER_TTL)) is None
        self._sent_keys.put(key, True)
        alert = _build_alert(event, budget, totals)
        if is_first_worker and not budget.rule.is_enforced:
            # The representation escapes control characters in a name that a client chose.
            log.warning("payonce budget alert: %r", alert["text"])
        if is_first_worker and self._url:
            self._outbox.put(alert)
            if self._sender.ident is None:
                self._sender.start()
        return True

    def _send_alerts(self) -> None:
        while alert := self._outbox.get():
            for delay in (*_RETRY_DELAYS, 0):
                if not self._post_alert(alert) or self._stop_event.wait(delay):
                    break

    def _post_alert(self, alert: Json) -> bool:
        """Return whether to retry, which is safe only if the receiver did not process `alert`."""
        import httpx

        try:
            status = httpx.post(self._url or "", json=alert, timeout=_POST_TIMEOUT).status_code
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            # `str(error)` may contain the URL, which is a secret.
            self._on_error("alert_failed", f"{type(error).__name__}: {alert['text']}")
            return isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        if status >= 300:
            self._on_error("alert_failed", f"status {status}: {alert['text']}")
        return status in (429, 502, 503)


def _has_reached(event: str, budget: AppliedBudget, used_amount: int) -> bool:
    used_amount += budget.host_spend
    return used_amount > 0 and used_amount * 100 >= budget.rule.limit * _THRESHOLD_PERCENTS[event]


def _build_alert(event: str, budget: AppliedBudget, totals: BudgetTotals) -> Json:
    rule = budget.rule
    totals = budget.add_host_spend(totals)
    name = None
    subject = "The total budget"
    if rule.per != "total":
        name = budget.account.display_name
        # Slack parses `<!channel>` and `<url|text>` as markup, and a caller can choose `name`.
        subject = f"The budget of {rule.per} {html.escape(name, quote=False)}"
    if rule.model:
        subject += f" for {rule.model}"
    percent = _THRESHOLD_PERCENTS.get(event)
    action = f"has reached {percent}%" if percent else "has refused a request"
    period = f" in {budget.period_name}" if budget.period_name else ""
    used_usd, limit_usd = to_usd(totals.spent + totals.pending), to_usd(rule.limit)
    return {
        "event": event,
        "text": f"{subject} {action}: ${used_usd} of ${limit_usd}{period}.",
        "per": rule.per,
        "name": name,
        "model": rule.model or None,
        "period": budget.period_name,
        "limit": limit_usd,
        **totals.to_usd_dict(),
    }
