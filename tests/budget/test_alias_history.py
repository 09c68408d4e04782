"""A rule that names an alias covers every id that has had that alias."""

import pytest

from payonce.budget.listing import list_budgets
from payonce.config.budget_rule import BudgetRule, BudgetSelector
from payonce.tenants.callers import Identity
from payonce.utils.concurrency import run_sync
from tests.budget.support import DAY

RULE = {"per": "team", "name": "ads", "limit": 1}


def spend_dollar(worker, alias, team="t1"):
    return run_sync(worker.spend_usd(identity=Identity("acme", team=team, aliases={"team": alias})))


def flush_names(worker):
    worker.callers.run_maintenance()
    worker.budgets.run_maintenance()


@pytest.mark.parametrize("new_alias", ["marketing", None])
def test_limit_applies_immediately_after_rename(start_worker, new_alias):
    worker = start_worker(RULE)
    assert [spend_dollar(worker, "ads"), spend_dollar(worker, new_alias)] == [200, 402]


def test_limit_applies_after_renaming_back_to_an_earlier_alias(start_worker):
    worker = start_worker(RULE | {"limit": 2})
    assert [spend_dollar(worker, alias) for alias in ("old", "ads", "old")] == [200, 200, 402]


def test_rule_does_not_cover_an_id_that_never_had_the_alias(start_worker):
    worker = start_worker(RULE)
    spend_dollar(worker, "ads")
    assert [spend_dollar(worker, "marketing", "t2") for _ in range(2)] == [200, 200]


def test_rule_added_after_rename_applies_on_another_worker(start_worker):
    first = start_worker()
    for alias in ("ads", "marketing"):
        spend_dollar(first, alias)
        flush_names(first)
    second = start_worker(RULE)
    flush_names(second)
    assert spend_dollar(second, "marketing") == 402


def test_alias_stored_without_history_survives_rename(start_worker):
    first = start_worker()
    first.resolve_caller(Identity("acme", team="t1", aliases={"team": "ads"}))
    first.callers.run_maintenance()
    second = start_worker(RULE)
    flush_names(second)
    assert spend_dollar(second, "marketing") == 200
    flush_names(second)
    third = start_worker(RULE)
    flush_names(third)
    assert spend_dollar(third, "marketing") == 402


def test_api_rule_is_deleted_by_its_former_alias(start_worker):
    worker = start_worker()
    run_sync(worker.budgets.rules.put_rule(BudgetRule(**RULE)))
    assert [spend_dollar(worker, alias) for alias in ("ads", "marketing")] == [200, 402]
    flush_names(worker)
    run_sync(worker.budgets.rules.delete_rule(BudgetSelector(per="team", name="ads")))
    assert spend_dollar(worker, "marketing") == 200


def test_listing_shows_renamed_team_once(start_worker):
    worker = start_worker(RULE)
    for alias in ("ads", "marketing"):
        spend_dollar(worker, alias)
        flush_names(worker)
    reader = start_worker(RULE)
    (row,) = list_budgets(reader.store.budget, reader.budgets.rules, DAY, None, 10)["budgets"]
    assert (row["name"], row["spent"], row["rule"]["name"]) == ("marketing", "1", "ads")
