"""A `BudgetService` on a real store, without a host or a maintenance thread."""

import uuid

import msgspec

from payonce.budget.refusal import Refused
from payonce.budget.service import BudgetService
from payonce.config.policy import Policy
from payonce.ledger.digests import KeyedDigests
from payonce.ledger.records import AttemptRecord
from payonce.telemetry.counters import MetricCounters
from payonce.tenants.callers import CallerResolver, Identity

DIGESTS = KeyedDigests(bytes(32))
# A Tuesday.
DAY = "2031-04-01"
ANN = Identity("acme", key="a" * 64, user="ann", team="t1", org="o1", end_user="e1")


class BudgetWorker:
    def __init__(self, store, settings, rules):
        self.store = store
        self.counters = MetricCounters(settings.dir)
        self.callers = CallerResolver(DIGESTS, store.names)
        self.budgets = BudgetService(
            store.budget, store.rules, store.names, settings, self.counters, "worker", lambda: 0
        )
        self.set_rules(*rules)

    def set_rules(self, *rules):
        self.budgets.apply_policy(Policy.model_validate({"budgets": rules}), DIGESTS)

    def close(self):
        self.budgets.close()

    def resolve_caller(self, identity, **options):
        return self.callers.resolve_caller(identity, **options)

    async def reserve_usd(
        self, usd=1, identity=ANN, *, caller=None, day=DAY, record=None, **options
    ):
        """Return the attempt's record, or raise `Refused`."""
        caller = caller or self.resolve_caller(identity)
        levels = ("tenant", "key", "user", "team", "org", "end_user")
        attempt = AttemptRecord(
            time=f"{day}T12:00:00.000Z",
            attempt_id=uuid.uuid4().hex,
            request_id="request",
            estimated_cost_usd=None if usd is None else str(usd),
            **{level: getattr(caller, level) for level in levels},
            **{"model_id": "gpt-5"} | (record or {}),
        )
        self.remaining_budget = await self.budgets.reserve(attempt, caller, **options)
        return attempt

    async def settle_attempt(self, record, state="settled", **fields):
        await self.budgets.settle(msgspec.structs.replace(record, settlement_state=state, **fields))

    async def spend_usd(self, usd=1, identity=ANN, **options):
        """Reserve and settle `usd`. Return the HTTP status that a client would receive."""
        try:
            record = await self.reserve_usd(usd, identity, **options)
        except Refused as refusal:
            self.last_refusal = refusal
            return refusal.status
        await self.settle_attempt(record, cost_usd=record.estimated_cost_usd)
        return 200
