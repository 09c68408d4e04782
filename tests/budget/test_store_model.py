"""Under any order of reserves, settlements, rebuilds and replays, totals are the records' sums."""

import itertools
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import replace

from payonce.budget.store import TOTAL, BudgetLimit, BudgetTotals, Reservation, SettlementUpdate
from payonce.config.budget_rule import build_model_names, join_model_names, matches_model_names
from payonce.config.settings import Settings
from payonce.ledger.writer import get_period_name
from payonce.utils.concurrency import run_sync
from tests.backends.support import open_ready_store, reserve_budget, settle_reservation

DAYS = ["2026-03-29", "2026-03-31", "2026-04-01"]
PERIODS = [*DAYS, "2026-03", "2026-04", "2026-W13", "2026-W14"]
PATTERNS = ["", "gpt-5*", "*-[!4]", "g?t-4.1", "c[l-m]aude*", "chat\nclaude-4"]
MODELS = [(), ("gpt-5",), ("azure/GPT-4.1", "chat"), ("gpt-4x1",), ("claude-4",)]
SCOPES = [TOTAL, "a", "b"]
MAX_AMOUNT = 9 * 10**15

amounts = st.integers(0, 20) | st.integers(MAX_AMOUNT - 20, MAX_AMOUNT)
reservations = st.builds(
    Reservation,
    attempt_id=st.sampled_from("12345678"),
    day=st.sampled_from(DAYS),
    payers=st.sampled_from([(), ("a",), ("b",), ("a", "b")]),
    amount=amounts,
    models=st.sampled_from([build_model_names(*names) for names in MODELS]),
)
ACCOUNTS = [
    BudgetLimit(scope, period, 0, pattern)
    for scope, period, pattern in itertools.product(SCOPES, PERIODS, PATTERNS)
    if scope != TOTAL or not pattern
]
limits = st.lists(
    st.builds(
        lambda limit, amount: limit._replace(amount=amount), st.sampled_from(ACCOUNTS), amounts
    ),
    max_size=2,
)
conditions = st.sampled_from([None, None, (), ("held",), ("pending",), ("held", "pending")])


class BudgetStoreMachine(RuleBasedStateMachine):
    def __init__(self, settings):
        super().__init__()
        self.stack = ExitStack()
        # Operations alternate between two workers.
        self.stores = itertools.cycle(
            [self.stack.enter_context(open_ready_store(settings)) for _ in "ab"]
        )
        self.records = {}
        self.history = []

    def teardown(self):
        self.stack.close()

    def sum_records(self, limit):
        matching = [
            record
            for record in self.records.values()
            if limit.scope in (TOTAL, *record.reservation.payers)
            and limit.period
            in (
                get_period_name(record.reservation.day, period)
                for period in ("day", "week", "month")
            )
            and matches_model_names(limit.model, record.reservation.models)
        ]
        states = ("settled", "held", "pending")
        return BudgetTotals(
            *(
                sum(record.amount for record in matching if record.state == state)
                for state in states
            )
        )

    @rule(reservation=reservations, limits=limits)
    def reserve(self, reservation, limits):
        self.history.append(lambda: self.reserve(reservation, limits))
        refusal = None
        if reservation.attempt_id not in self.records:
            limit_totals = ((limit, self.sum_records(limit)) for limit in limits)
            refusal = next(
                (
                    (limit, totals)
                    for limit, totals in limit_totals
                    if sum(totals) + reservation.amount > limit.amount
                ),
                None,
            )
            if refusal is None:
                self.records[reservation.attempt_id] = SettlementUpdate(
                    reservation, "held", reservation.amount
                )
        assert reserve_budget(next(self.stores), reservation, limits) == refusal

    @rule(
        reservation=reservations,
        state=st.sampled_from(["settled", "pending"]),
        amount=amounts,
        only_from=conditions,
    )
    def settle(self, reservation, state, amount, only_from):
        self.history.append(lambda: self.settle(reservation, state, amount, only_from))
        if old := self.records.get(reservation.attempt_id):
            is_open = old.state in ("held", "pending") and old.state != state
            is_changed = is_open and (only_from is None or old.state in only_from)
        else:
            is_changed = only_from is None
        if is_changed:
            stored = reservation
            if old:
                stored = replace(
                    old.reservation,
                    models=join_model_names(old.reservation.models, reservation.models),
                )
            self.records[reservation.attempt_id] = SettlementUpdate(stored, state, amount)
        assert (
            settle_reservation(next(self.stores), reservation, state, amount, only_from)
            == is_changed
        )

    @rule(reservation=reservations, only_from=conditions)
    def release(self, reservation, only_from):
        self.settle(reservation, "released", 0, only_from)

    @rule(name=st.sampled_from("12345678"))
    def withdraw(self, name):
        if name in self.records and self.records[name].state == "held":
            del self.records[name]
        run_sync(next(self.stores).budget.withdraw(name))

    @rule(reservation=reservations, cost=amounts)
    def reconcile(self, reservation, cost):
        self.settle(reservation, "settled", cost, ("pending",))

    @precondition(lambda self: self.history)
    @rule(index=st.integers(0, 100))
    def replay(self, index):
        self.history[index % len(self.history)]()

    @rule(dropped_id=st.sampled_from("12345678"))
    def rebuild(self, dropped_id):
        self.records = {
            name: record
            for name, record in self.records.items()
            if name != dropped_id or record.state == "held"
        }
        updates = [record for record in self.records.values() if record.state != "held"]
        run_sync(next(self.stores).budget.rebuild(updates * 2))

    @rule()
    def run_maintenance(self):
        next(self.stores).run_maintenance()

    @invariant()
    def check_totals(self):
        store = next(self.stores)
        assert run_sync(store.budget.get_totals_by_limit(ACCOUNTS)) == list(
            map(self.sum_records, ACCOUNTS)
        )
        pending = {
            record.reservation.attempt_id: record.amount
            for record in self.records.values()
            if record.state == "pending"
        }
        assert {
            record.reservation.attempt_id: record.amount
            for record in run_sync(store.budget.list_pending(0))[1]
        } == pending
        held = {record.reservation for record in self.records.values() if record.state == "held"}
        assert set(run_sync(store.budget.list_reservations())) == held


@pytest.mark.slow
def test_store_matches_the_reference_model(redis_url, tmp_path):
    names = (f"run{number}" for number in itertools.count())

    def create_machine():
        name = next(names)
        return BudgetStoreMachine(
            Settings(dir=tmp_path / name, redis_url=redis_url, redis_prefix=name)
        )

    run_state_machine_as_test(
        create_machine,
        settings=settings(
            max_examples=15,
            stateful_step_count=40,
            derandomize=True,
            phases=[Phase.generate, Phase.shrink],
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
