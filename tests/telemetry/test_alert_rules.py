"""examples/alerts.yaml, run by Prometheus's own `promtool test rules`."""

import shutil
import subprocess

import pytest
import yaml

from tests.support import ROOT

UP = {"payonce_added_latency_seconds_count{}": "1+1x60"}
REFUSALS = 'payonce_refusals_total{reason="budget_unavailable",}'
NO_PRICE = 'payonce_refusals_total{reason="no_price",}'
LIMIT = {"payonce_budget_limit_usd{}": "100x60"}


def format_fault_series(name):
    return f'payonce_store_faults_total{{fault="{name}",}}'


# The series, a sample each minute; the minute to look at; and the alerts that then fire.
CASES = [
    ({REFUSALS: "_x10 500x50"} | UP, 12, {"PayOnceBudgetUnavailable"}),
    ({REFUSALS: "_x10 500x50"}, 12, {"PayOnceBudgetUnavailable"}),
    ({REFUSALS: "500x10 501x50"} | UP, 13, {"PayOnceBudgetUnavailable"}),
    ({REFUSALS: "_x10 500x50"} | UP, 20, set()),
    ({REFUSALS: "500x20 stale _x9 500x30"}, 32, set()),
    ({NO_PRICE: "_x10 5+1x50"} | UP, 30, {"PayOnceModelHasNoPrice"}),
    ({format_fault_series("budget_lost"): "_x10 3x50"} | UP, 12, {"PayOnceBudgetLost"}),
    ({format_fault_series("ledger_dropped"): "_x10 3x50"} | UP, 12, {"PayOnceLedgerAtRisk"}),
    ({format_fault_series("policy_invalid"): "_x10 1x50"} | UP, 12, {"PayOnceFault"}),
    (
        {"payonce_budget_spent_usd{}": "80x60", "payonce_pending_exposure_usd{}": "11x60"} | LIMIT,
        40,
        {"PayOnceBudgetNearlySpent", "PayOncePendingExposureHigh"},
    ),
    (
        {
            'payonce_estimate_overruns_total{model="m",}': "0+1x60",
            'payonce_attempts_total{model="m",outcome="settled",}': "0+10x60",
        },
        40,
        {"PayOnceEstimatesTooLow"},
    ),
]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_exactly_the_expected_alerts_fire(tmp_path):
    tests = []
    for series, minute, firing in CASES:
        inputs = [
            {"series": name.replace("}", 'job="payonce",instance="a"}'), "values": values}
            for name, values in series.items()
        ]
        check = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing],
        }
        tests.append({"interval": "1m", "input_series": inputs, "promql_expr_test": [check]})
    path = tmp_path / "tests.yaml"
    rules = str(ROOT / "examples" / "alerts.yaml")
    path.write_text(yaml.safe_dump({"rule_files": [rules], "tests": tests}))
    run = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
