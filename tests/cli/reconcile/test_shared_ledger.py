"""`payonce reconcile` on a new pod, with Redis, PostgreSQL and the secret."""

import json
import shutil

import pytest

from payonce.budget.store import BudgetTotals
from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.reader import LedgerReader
from payonce.runtime.provider import close_all
from payonce.utils.money import to_nanos
from tests.cli.reconcile.support import (
    RESPONSE,
    add_price,
    build_cost_csv,
    delete_budget_data,
    get_totals,
    list_pending_ids,
    make_attempt,
    run_reconcile,
    sum_exposure,
)
from tests.postgres_server import PostgresServer

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("redis", ["redis"], indirect=True)]


def test_every_action_works_without_the_pod_that_made_the_attempts(
    redis, data_directory, monkeypatch
):
    with PostgresServer() as postgres:
        monkeypatch.setenv("PAYONCE_LEDGER", postgres.url)
        monkeypatch.setenv("PAYONCE_SECRET", "ab" * 32)
        paid, released, remaining = make_attempt(), make_attempt(), make_attempt(tenant="globex")
        make_attempt("homemade", response=RESPONSE)
        close_all()
        shutil.rmtree(data_directory)

        assert list_pending_ids("--tenant", "globex") == [remaining.attempt_id]
        add_price("homemade")
        for _ in range(2):
            run_reconcile(file=build_cost_csv(paid))
            run_reconcile("--release", released.attempt_id)
            run_reconcile("--reprice")
        expected = BudgetTotals(to_nanos("0.00012"), 0, sum_exposure(remaining))
        assert get_totals() == expected
        assert postgres.execute_query(
            postgres.url, "SELECT count(*) FROM payonce_reconciliation"
        ) == [(3,)]
        costs = [
            item.cost_usd for item in LedgerReader([LedgerDatabase(postgres.url)]).iter_attempts()
        ]
        assert sorted(filter(None, costs)) == ["0.00002", "0.0001"]
        bill = run_reconcile(
            "--json", "--bill", file=f"day,model,amount\n{paid.time[:10]},cheap,1\n"
        )
        assert json.loads(bill.splitlines()[0])["total"]["ledger_usd"] == "0.00012"

        delete_budget_data(redis, data_directory)
        run_reconcile("--rebuild")
        assert get_totals() == expected
        run_reconcile("--settle", "--tenant", "globex")
        expected = BudgetTotals(expected.spent + expected.pending, 0, 0)
        assert get_totals() == expected
        assert list_pending_ids() == []
        assert not (data_directory / "ledger").exists()

        close_all()
        postgres.stop()
        assert "the ledger's database failed" in run_reconcile("--release", "--all", status=1)
        assert get_totals() == expected
        close_all()
