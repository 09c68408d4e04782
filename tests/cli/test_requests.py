"""`payonce requests` and `payonce explain`."""

import csv
import io
import json
import shutil
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from click.testing import CliRunner

from payonce.cli import main
from payonce.ledger.records import ESTIMATE, ReconciliationRecord
from payonce.runtime.provider import close_all
from tests.asgi.harness import METERED, AppHarness, build_one_dollar_request
from tests.reports.support import DataDirectoryBuilder, encode_lines

PENDING = {"settlement_state": "pending", "estimated_cost_usd": "9", "exposure_usd": "0.5"}


@pytest.fixture
def builder(tmp_path):
    return DataDirectoryBuilder(tmp_path / "r")


def run_command(directory, *arguments, status=0, **environment):
    environment["PAYONCE_DIR"] = str(directory)
    result = CliRunner().invoke(main, arguments, env=environment, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def list_rows(directory, *options, **environment):
    return json.loads(run_command(directory, "requests", "--json", *options, **environment))["rows"]


def explain_text(directory, request_id):
    return " ".join(run_command(directory, "explain", request_id).split())


@pytest.mark.anyio
async def test_response_header_leads_to_the_explanation(tmp_path):
    policy = METERED | {"budgets": [{"per": "end_user", "limit": 1, "period": "day"}]}
    app = AppHarness(tmp_path, policy=policy)
    bodies = [build_one_dollar_request(text, user="ann") for text in ("a", "a", "b")]
    bodies.append(build_one_dollar_request(temperature=1))
    responses = [await app.post(body, headers={"X-PayOnce-Session": "run-1"}) for body in bodies]
    close_all()
    ids = [response.headers["x-payonce-request-id"] for response in responses]
    miss, hit, refused, bypass = (explain_text(app.directory, id_) for id_ in ids)

    assert "End user ann Session run-1" in miss
    assert "Miss: no usable response" in miss
    assert "Attempt 1: metered" in miss
    assert f"Saved $0.005 Paid for by {ids[0]} Hit:" in hit
    assert (
        "Refused by the end user budget of ann: limit $1 per day, spent $0.005, held $0, "
        "pending $0, estimate $1." in refused
    )
    assert "the temperature is not 0 (temperature)" in bypass
    rows = list_rows(app.directory, "--session", "run-1", "--reason", "budget_exceeded")
    assert [row["request_id"] for row in rows] == [ids[2]]


def test_table_marks_pending_estimated_and_unknown_costs(builder):
    builder.add_request("miss", {})
    builder.add_request("miss", PENDING, "0.25")
    builder.add_request("miss", PENDING)
    builder.add_request("hit")
    estimate = ReconciliationRecord(
        attempt_id="r3-1", settlement_state="settled", source=ESTIMATE, cost_usd="0.5"
    )
    (builder.directory / "ledger" / "late.jsonl").write_bytes(encode_lines([estimate]))
    lines = [line.split() for line in run_command(builder.directory, "requests").splitlines()]
    assert [(line[0], " ".join(line[8:])) for line in lines if line and line[0][0] == "r"] == [
        ("r2", "$0.25 + $0.50 pending"),
        ("r3", "$0.50 estimated"),
        ("r1", "unknown"),
        ("r4", "$0.00"),
    ]
    assert "Cost $0.50 estimated Reconciled by estimate" in explain_text(builder.directory, "r3")
    assert "Tokens not reported Cost unknown (no price)" in explain_text(builder.directory, "r1")


def test_unknown_cost_is_an_empty_csv_cell(builder):
    builder.add_request("miss", {})
    [row] = csv.DictReader(io.StringIO(run_command(builder.directory, "requests", "--csv")))
    assert (row["cost_usd"], row["input_tokens"], row["unpriced_attempts"]) == ("", "", "1")


def test_csv_escapes_formulas(builder):
    team = builder.add_name("team", "@id", "=1+1")
    builder.add_request("miss", "1", team=team, model_alias="=cmd()\x1b")
    [row] = csv.DictReader(io.StringIO(run_command(builder.directory, "requests", "--csv")))
    assert (row["team"], row["team_id"], row["model"]) == ("'=1+1", "'@id", "'=cmd()\\x1b")


def test_limit_keeps_the_most_expensive(builder):
    for cost in "132":
        builder.add_request("miss", cost)
    assert [row["cost_usd"] for row in list_rows(builder.directory, "--limit", "2")] == ["3", "2"]


def test_request_across_an_hour_counts_where_its_attempt_is(builder):
    attempt = {"cost_usd": "2", "time": "2027-01-15T13:59:59.000Z"}
    fields = {"latency_ms": 3000}
    builder.add_request("miss", attempt, request_fields=fields, time="2027-01-15T14:00:02.000Z")
    for hour, cost in [("13", "2"), ("14", "0")]:
        [row] = list_rows(builder.directory, "--hour", f"2027-01-15T{hour}", "--outcome", "miss")
        assert (row["outcome"], row["cost_usd"], row["is_split"]) == ("miss", cost, True)


def test_time_of_day_means_today_in_the_time_zone(builder):
    builder.add_request("hit")
    days = {datetime.now(ZoneInfo("Asia/Kolkata")).date()}
    options = ("requests", "--json", "--since", "9:00", "--until", "14:00")
    output = run_command(builder.directory, *options, PAYONCE_TIMEZONE="Asia/Kolkata")
    days.add(datetime.now(ZoneInfo("Asia/Kolkata")).date())
    assert json.loads(output)["selection"]["since"] in {f"{day}T03:30:00.000" for day in days}


def test_attempt_id_finds_its_request(builder):
    builder.add_request("miss", PENDING, "1")
    explanation = json.loads(run_command(builder.directory, "explain", "r1-2", "--json"))
    assert [item["cost_text"] for item in explanation["attempts"]] == ["$0.50 pending", "$1.00"]


def test_request_without_a_request_record_is_explained(builder):
    builder.add_request("miss", PENDING)
    path = builder.directory / "ledger" / "day.jsonl"
    path.write_bytes(path.read_bytes().partition(b"\n")[2])
    assert "its worker died" in explain_text(builder.directory, "r1")


@pytest.mark.parametrize(
    ("arguments", "environment", "expected"),
    [
        (("explain", "it's\0"), {}, 'no request with the id "it\'s?"'),
        (("explain", "call"), {}, '2 requests have the call id "call"'),
        (("requests", "--outcome", "hits"), {}, 'no outcome is named "hits"'),
        (("requests", "--hour", "14"), {}, "'14' is not a day"),
        (("requests", "--since", "7d"), {"PAYONCE_TIMEZONE": "Mars/Base"}, "'Mars/Base' is not"),
        (("explain", "r1"), {"PAYONCE_TIMEZONE": "../etc"}, "'../etc' is not"),
    ],
)
def test_bad_input_is_named_in_the_error(builder, arguments, environment, expected):
    for _ in range(2):
        builder.add_request("miss", "1", host_request_id="call")
    assert expected in run_command(builder.directory, *arguments, status=1, **environment)


@pytest.mark.parametrize("option", ["--org", "--end-user", "--session"])
def test_report_and_requests_take_the_same_filters(builder, option):
    level = option[2:].replace("-", "_")
    caller = {level: builder.add_name(level, "one")}
    builder.add_request("miss", "1", **caller)
    builder.add_request("miss", "2")
    builder.add_request("bypass", "4", request_fields={"reason": "streaming"}, **caller)
    filters = (option, "one", "--hour", "2027-01-15T12", "--outcome", "miss")
    report = run_command(builder.directory, "report", "--by", level, "--json", *filters)
    assert json.loads(report)["total"]["cost_usd"] == "1"
    assert [row["cost_usd"] for row in list_rows(builder.directory, *filters)] == ["1"]


def test_secret_dir_supplies_the_names_of_a_copied_ledger(builder, tmp_path):
    builder.add_request("miss", "1", team=builder.add_name("team", "t1", "search"))
    copy = shutil.copy(builder.directory / "ledger" / "day.jsonl", tmp_path / "copy.jsonl")
    arguments = ("explain", "r1", str(copy), "--secret-dir", str(builder.directory))
    assert "search (t1)" in run_command(tmp_path / "other", *arguments)
