"""`payonce report --focus`."""

import csv
import io
import json
from decimal import Decimal

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from payonce.cli import main
from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.records import ESTIMATE, AttemptRecord, ReconciliationRecord
from tests.postgres_server import PostgresServer
from tests.reports.support import encode_lines, generate_records, run_json_report, run_report

# The columns that FOCUS 1.2 requires of every dataset. Only ChargeClass is null for usage.
MANDATORY_COLUMNS = {
    *("BilledCost", "BillingAccountId", "BillingAccountName", "BillingCurrency"),
    *("BillingPeriodEnd", "BillingPeriodStart", "ChargeCategory", "ChargeClass"),
    *("ChargeDescription", "ChargePeriodEnd", "ChargePeriodStart", "ContractedCost"),
    *("EffectiveCost", "InvoiceIssuerName", "ListCost", "PricingQuantity", "PricingUnit"),
    *("ProviderName", "PublisherName", "ServiceCategory", "ServiceName"),
}
CALL = AttemptRecord(
    time="2027-01-31T20:00:00.000Z",
    attempt_id="call",
    request_id="r",
    provider="openai",
    model_id="gpt-5",
    settlement_state="settled",
    cost_usd="3",
    provider_cost_usd="2.5",
    input_tokens=10,
)
PENDING = replace(CALL, settlement_state="pending", cost_usd=None, provider_cost_usd=None)
RECORDS = [
    CALL,
    replace(PENDING, attempt_id="pending", exposure_usd="7"),
    replace(PENDING, attempt_id="unpriced", settlement_state="settled"),
    replace(PENDING, attempt_id="estimate", exposure_usd="0.5", input_tokens=None),
    ReconciliationRecord(
        attempt_id="estimate", settlement_state="settled", source=ESTIMATE, cost_usd="0.5"
    ),
]


@pytest.fixture
def write_ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("PAYONCE_DIR", str(tmp_path))
    (tmp_path / "ledger").mkdir()
    return lambda records: (tmp_path / "ledger/all.jsonl").write_bytes(encode_lines(records))


def export_rows(**options):
    return list(csv.DictReader(io.StringIO(run_report("--focus", **options).stdout)))


def compare_bill(bill, *options, env=None):
    arguments = ["reconcile", "--json", "--bill", "-", *options]
    result = CliRunner().invoke(main, arguments, input=bill, env=env)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_every_row_has_the_mandatory_columns(write_ledger):
    write_ledger(generate_records(0, requests=60))
    rows = export_rows()
    assert rows[0].keys() >= MANDATORY_COLUMNS
    assert all(row[name] for row in rows for name in MANDATORY_COLUMNS - {"ChargeClass"})
    expected = Decimal(run_json_report()["total"]["settled_cost_usd"])
    assert sum(Decimal(row["x_CostWithMargin"]) for row in rows) == expected


def test_unknown_costs_are_left_out_and_estimates_are_marked(write_ledger):
    write_ledger(RECORDS)
    names = ("BilledCost", "x_CostWithMargin", "x_InputTokens", "x_OutputTokens", "x_IsEstimate")
    assert [tuple(row[name] for name in names) for row in export_rows()] == [
        ("0.500000000", "0.500000000", "", "", "true"),
        ("2.500000000", "3.000000000", "10", "", "false"),
    ]
    notes = run_report("--focus").stderr
    assert "1 attempt with a pending cost" in notes and "1 attempt with no price" in notes


def test_periods_follow_the_report_time_zone(write_ledger):
    write_ledger([CALL])
    [row] = export_rows(env={"PAYONCE_TIMEZONE": "Asia/Kolkata"})
    assert row["BillingPeriodStart"] == row["ChargePeriodStart"] == "2027-01-31T18:30:00Z"
    assert row["BillingPeriodEnd"] == "2027-02-28T18:30:00Z"


def test_caller_text_is_not_a_formula(write_ledger):
    write_ledger([replace(CALL, model_id='=cmd("a,b")', tags=('"',))])
    [row] = export_rows()
    assert row["ServiceName"] == row["x_Model"] == """'=cmd("a,b")"""
    assert json.loads(row["Tags"]) == {'"': True}
    assert len(compare_bill(run_report("--focus").stdout)["rows"]) == 1


@pytest.mark.parametrize("timezone", ["UTC", "Asia/Kolkata", "America/Los_Angeles"])
def test_export_read_as_a_bill_has_no_difference(write_ledger, timezone):
    write_ledger(generate_records(1, requests=60))
    comparison = compare_bill(run_report("--focus", env={"PAYONCE_TIMEZONE": timezone}).stdout)
    assert Decimal(comparison["total"]["billed_usd"]) > 0
    assert {row["difference_usd"] for row in comparison["rows"]} - {None} == {"0"}


def test_provider_option_selects_rows_of_a_focus_bill(write_ledger):
    write_ledger([CALL, replace(CALL, attempt_id="other", provider="azure")])
    total = compare_bill(run_report("--focus").stdout, "--provider", "azure")["total"]
    assert (total["billed_usd"], total["ledger_usd"]) == ("2.5", "2.5")


def test_focus_rejects_another_format():
    assert "--focus" in run_report("--focus", "--by", "team", status=2).output


@pytest.mark.slow
def test_postgres_gives_the_same_export_and_comparison(write_ledger):
    records = [*generate_records(0, requests=60), *RECORDS]
    write_ledger(records)
    export = run_report("--focus").stdout
    with PostgresServer() as postgres:
        LedgerDatabase(postgres.url).insert(records)
        environment = {"PAYONCE_LEDGER": postgres.url}
        assert run_report("--focus", env=environment).stdout == export
        assert compare_bill(export, env=environment) == compare_bill(export)
