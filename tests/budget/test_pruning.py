import sqlite3
import time
from contextlib import closing

from payonce.budget.store import BudgetTotals, Reservation
from payonce.config.settings import Settings
from tests.backends.support import (
    DAY,
    build_reservation,
    get_totals,
    open_ready_store,
    reserve_budget,
    settle_reservation,
)
from tests.redis_server import wait_until

OLD_DAY = "2025-12-01"


def test_maintenance_deletes_only_expired_rows(tmp_path):
    with open_ready_store(Settings(dir=tmp_path)) as store:
        for index in range(450):
            old = Reservation(f"old-{index}", OLD_DAY, (str(index),), 1, models="gpt-5")
            settle_reservation(store, old, "pending", 1)
        reserve_budget(store, build_reservation("old-held", day="2025-12-02"), [])
        settle_reservation(store, build_reservation("last-month", day="2026-02-01"), "pending", 2)
        settle_reservation(store, build_reservation("finished"), "settled", 3)
        settle_reservation(store, build_reservation("just-finished"), "settled", 4)
    with closing(sqlite3.connect(tmp_path / "budget.db", isolation_level=None)) as db:
        for pattern, days in (("old-%", 36), ("last-month", 34), ("finished", 0.1)):
            changed = time.time() - days * 86400
            db.execute("UPDATE attempts SET changed = ? WHERE id LIKE ?", (changed, pattern))

        def select_values(query):
            return {value for (value,) in db.execute(query)}

        with open_ready_store(Settings(dir=tmp_path)) as store:
            wait_until(
                lambda: (
                    store.run_maintenance() or len(select_values("SELECT id FROM attempts")) <= 3
                )
            )
            assert select_values("SELECT id FROM attempts") == {
                "old-held",
                "last-month",
                "just-finished",
            }
            assert select_values("SELECT day FROM totals") == {"2025-12-02", "2026-02-01", DAY}
            assert not select_values("SELECT day FROM model_totals")
            assert get_totals(store) == BudgetTotals(spent=7)


def test_maintenance_deletes_a_session_total_past_retention(tmp_path):
    with open_ready_store(Settings(dir=tmp_path)) as store:
        for scope, day in (("~idle", OLD_DAY), ("~active", "2026-02-01"), ("~active", DAY)):
            settle_reservation(
                store, build_reservation(day, payers=(scope,), day=day), "settled", 5
            )
    with open_ready_store(Settings(dir=tmp_path)) as store:
        wait_until(lambda: store.run_maintenance() or not get_totals(store, "~idle", "").spent)
        assert get_totals(store, "~active", "") == BudgetTotals(spent=10)
