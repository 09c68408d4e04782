"""Helpers that create attempts through the real pipeline and run `payonce reconcile`."""

import json
import os
from contextlib import suppress

import pytest
from click.testing import CliRunner

import payonce
from payonce.budget.store import TOTAL
from payonce.cli import main
from payonce.config.settings import Settings
from payonce.ledger.writer import format_timestamp
from payonce.runtime.provider import RuntimeProvider, close_all
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import StoreError
from payonce.utils.money import to_nanos
from tests.support import build_chat_body

POLICY = """
prices:
  cheap:
    input_cost_per_token: 1e-6
    output_cost_per_token: 2e-6
    cache_read_input_token_cost: 1e-7
  expensive: {input_cost_per_token: 1e-5, output_cost_per_token: 2e-5}
"""
RESPONSE = {
    "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 10, "completion_tokens": 5},
}
RESPONSE_COST = to_nanos("0.00002")
disk_store_only = pytest.mark.parametrize("redis", ["disk"], indirect=True)


def make_attempt(
    model="cheap",
    tenant="acme",
    *,
    response=None,
    prices=None,
    region=None,
    error=TimeoutError,
    **changes,
):
    """Return the record of an attempt that raises `error`, or succeeds if `response` is given."""
    body = build_chat_body(model=model, max_tokens=100)
    with (
        suppress(error),
        payonce.request(body, tenant=tenant, settings=Settings(**changes)),
        payonce.attempt(body, provider="openai", prices=prices, region=region) as attempt,
    ):
        if response is None:
            raise error
        attempt.finish(200, response)
    return attempt._admitted.record


def sum_exposure(*attempts):
    return sum(to_nanos(attempt.exposure_usd or attempt.estimated_cost_usd) for attempt in attempts)


def get_totals(tenant=None):
    runtime = RuntimeProvider().start(is_server=False)
    scope = runtime.digests.hash_tenant(tenant) if tenant else TOTAL
    return run_sync(runtime.store.budget.get_totals(scope, format_timestamp(runtime.clock())[:7]))


def run_reconcile(*arguments, file=None, status=0):
    arguments = ["reconcile", *map(str, arguments), *(["-"] if file is not None else [])]
    result = CliRunner().invoke(main, arguments, input=file, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def list_pending_ids(*arguments):
    return [row["attempt_id"] for row in json.loads(run_reconcile("--json", *arguments))["pending"]]


def build_cost_csv(*attempts, cost="0.0001"):
    return "attempt_id,cost_usd\n" + "".join(f"{a.attempt_id},{cost}\n" for a in attempts)


def delete_budget_data(redis, data_directory):
    close_all()
    if redis:
        redis.restart()
    for path in data_directory.glob("budget.db*"):
        path.unlink()
    with pytest.raises(StoreError, match="totals are gone"):
        get_totals()


def add_price(model):
    """Give `model` the price of the model `cheap`."""
    with open(os.environ["PAYONCE_POLICY_FILE"], "a") as policy:
        policy.write(f"  {model}: {{input_cost_per_token: 1e-6, output_cost_per_token: 2e-6}}\n")
