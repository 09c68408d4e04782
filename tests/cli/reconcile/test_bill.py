"""`payonce reconcile --bill`, with the providers' real columns and synthetic amounts."""

import csv
import io
import json
from datetime import UTC

import msgspec
import pytest
from click.testing import CliRunner

from payonce.cli import main
from payonce.cli.reconcile.bill_parser import read_bill
from payonce.ledger.records import AttemptRecord
from tests.cli.reconcile.support import disk_store_only

pytestmark = disk_store_only
FIRST, SECOND = 1930089600, 1930176000
OPENAI_TIMES = "start_time,end_time,start_time_iso,end_time_iso"
OPENAI_DAY = f"{FIRST},{SECOND},2031-03-01T00:00:00,2031-03-02T00:00:00"
OPENAI_IDLE_DAY = f"{SECOND},{SECOND + 86400},2031-03-02T00:00:00+00:00,2031-03-03T00:00:00+00:00"


def build_openai_page(*results, has_more=False):
    bucket = {"object": "bucket", "start_time": FIRST, "end_time": SECOND, "results": results}
    return json.dumps({"object": "page", "data": [bucket], "has_more": has_more}, indent=1)


def build_openai_cost(value, item):
    return {"amount": {"value": value, "currency": "usd"}, "line_item": item}


def build_anthropic_page(*results):
    times = {"starting_at": "2031-03-01T00:00:00Z", "ending_at": "2031-03-02T00:00:00Z"}
    return json.dumps({"data": [{**times, "results": results}], "has_more": False})


@pytest.fixture(autouse=True)
def ledger(data_directory):
    calls = [
        ("01", "openai", "gpt-5", "1.5"),
        ("01", "azure", "gpt-5", "7"),
        ("01", "anthropic", "claude-3-5-haiku-20241022", "2"),
        ("02", "openai", "gpt-5", "0.25"),
        ("03", "openai", "gpt-5", "9"),
        ("04", "ollama", "llama", None),
    ]
    attempts = [
        AttemptRecord(
            time=f"2031-03-{day}T23:59:59.999Z",
            attempt_id=f"{day}{provider}",
            request_id="r",
            provider=provider,
            model_id=model,
            settlement_state="settled",
            cost_usd=cost,
            input_tokens=1000,
            output_tokens=50,
        )
        for day, provider, model, cost in calls
    ]
    cut = msgspec.structs.replace(
        attempts[3], attempt_id="cut", settlement_state="pending", cost_usd=None
    )
    cut.estimated_cost_usd, cut.exposure_usd = "5", "0.5"
    (data_directory / "ledger").mkdir(parents=True)
    (data_directory / "ledger/all.jsonl").write_bytes(
        msgspec.json.Encoder().encode_lines([*attempts, cut])
    )


def run_bill(bill, *options, status=0):
    arguments = ["reconcile", "--bill", "-", *options]
    result = CliRunner().invoke(main, arguments, input=bill, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def get_bill_rows(bill, *options):
    return [
        tuple(row.values()) for row in json.loads(run_bill(bill, "--json", *options).stdout)["rows"]
    ]


def test_openai_cost_csv_is_compared_with_openai_spend_only():
    bill = (
        f"{OPENAI_TIMES},amount_value,amount_currency,line_item,project_id\n"
        f'{OPENAI_DAY},1.000000000000000000000000000000,usd,"gpt-5-2025-08-07, input",p\n'
        f'{OPENAI_DAY},0E-6176,usd,"gpt-5-2025-08-07, cached input",p\n'
        f'{OPENAI_DAY},0.75,usd,"priority | gpt-5-2025-08-07, output",p\n'
        f"{OPENAI_DAY},0.01,usd,web search tool calls,p\n"
        f"{OPENAI_IDLE_DAY},,,,\n"
    )
    assert get_bill_rows(bill) == [
        ("2031-03-01", "gpt-5", "1.75", "1.5", "0.25", "0"),
        ("2031-03-01", "web search tool calls", "0.01", "0", "0.01", "0"),
        ("2031-03-02", "gpt-5", "0", "0.25", "-0.25", "0.5"),
    ]
    result = run_bill(bill)
    assert "1.76" in result.stdout and "from anthropic, azure" in result.stderr


def test_bill_without_models_is_compared_by_day():
    assert get_bill_rows(build_openai_page(build_openai_cost(1.5, None))) == [
        ("2031-03-01", None, "1.5", "1.5", "0", "0")
    ]


def test_paginated_export_is_read_with_has_more_warning():
    first = build_openai_page(build_openai_cost("1.25", "gpt-5, input"), has_more=True)
    last = build_openai_page(build_openai_cost(0.25, "gpt-5, output"))
    expected = [("2031-03-01", "gpt-5", "1.5", "1.5", "0", "0")]
    assert get_bill_rows(first + last) == get_bill_rows(f"[{first},{last}]") == expected
    assert "has_more" in run_bill(first).stderr and "has_more" not in run_bill(first + last).stderr


@pytest.mark.parametrize(
    "bill",
    [
        "usage_date_utc,model,workspace,token_type,cost_usd,list_price_usd,cost_type\n"
        "2031-03-01,Claude Haiku 3.5,Default,output,2.10,3.00,token\n"
        "2031-03-01,--,Default,--,0.03,,web_search\n",
        build_anthropic_page(
            {"amount": "210", "currency": "USD", "model": "claude-3-5-haiku-20241022"},
            {"amount": "3.0", "currency": "USD", "model": None, "cost_type": "web_search"},
        ),
    ],
    ids=["console, in dollars", "API, in cents"],
)
def test_anthropic_cost_exports_are_read_in_dollars(bill):
    assert get_bill_rows(bill) == [
        ("2031-03-01", "claude-3-5-haiku-20241022", "2.1", "2", "0.1", "0"),
        ("2031-03-01", "web_search", "0.03", "0", "0.03", "0"),
    ]


@pytest.mark.parametrize(
    "bill",
    [
        f"{OPENAI_TIMES},num_model_requests,model,input_tokens,output_tokens,input_cached_tokens\n"
        f"{OPENAI_DAY},2.0,gpt-5-2025-08-07,1100.0,60.0,800.0\n",
        build_openai_page(
            {"num_model_requests": 2, "model": "gpt-5", "input_tokens": 1100, "output_tokens": 60}
        ),
        "usage_date_utc,model_version,workspace,usage_input_tokens_no_cache,"
        "usage_input_tokens_cache_write_5m,usage_input_tokens_cache_write_1h,"
        "usage_input_tokens_cache_read,usage_output_tokens\n"
        "2031-03-01 13:00,claude-3-5-haiku-20241022,Default,100,150,50,800,60\n",
        build_anthropic_page(
            {
                "model": "claude-3-5-haiku-20241022",
                "uncached_input_tokens": 100,
                "cache_creation": {
                    "ephemeral_5m_input_tokens": 150,
                    "ephemeral_1h_input_tokens": 50,
                },
                "cache_read_input_tokens": 800,
                "output_tokens": 60,
            }
        ),
    ],
    ids=["OpenAI's console", "OpenAI's API", "Anthropic's console", "Anthropic's API"],
)
def test_usage_exports_are_compared_in_tokens(bill):
    assert [row[2:] for row in get_bill_rows(bill)] == [(1100, 1000, 60, 50)]


def test_generic_csv_bill_is_parsed():
    bill = (
        "\ufeffAzure, March\r\n\r\n Date ;Model;Cost (USD)\r\n"
        "2031-03-02T00:30:00+01:00; GPT-5 ;$1,007.50\r\n"
        "2031/03/01;gpt-5;-$1000\r\n;;\r\nTotal;;7.5\r\n"
    )
    assert get_bill_rows(bill, "--provider", "Azure") == [
        ("2031-03-01", "gpt-5", "7.5", "7", "0.5", "0")
    ]
    assert [row[3] for row in get_bill_rows(bill)] == ["2", "8.5"]


@pytest.mark.parametrize("delimiter", [";", "\t", "|"])
def test_comma_in_column_title_is_not_the_delimiter(delimiter):
    bill = "Date;Model;Cost, USD\n2031-03-04;llama;3\n".replace(";", delimiter)
    assert [row[:3] for row in get_bill_rows(bill)] == [("2031-03-04", "llama", "3")]


@pytest.mark.parametrize("other_amount", ["0.125", "17.5", "1234.567", "1.5E-05"])
def test_another_row_shows_the_decimal_point_of_a_tab_separated_bill(other_amount):
    bill = f"day\tmodel\tamount\n2031-04-01\ta\t1.250\n2031-04-02\tb\t{other_amount}\n"
    assert get_bill_rows(bill)[0][:3] == ("2031-04-01", "a", "1.25")


def test_unpriced_spend_is_reported_as_unknown():
    bill = "day,model,amount\n2031-03-04,llama,3\n"
    assert get_bill_rows(bill) == [("2031-03-04", "llama", "3", None, None, "0")]
    assert "--reprice" in run_bill(bill).stderr


def test_bill_text_is_escaped():
    bill = "day,model,amount\n2031-04-01,=cmd()[/b],3\n"
    (row,) = csv.DictReader(io.StringIO(run_bill(bill, "--csv").stdout))
    assert row["model"] == "'=cmd()[/b]"
    assert "[/b]" in run_bill(bill).stdout


@pytest.mark.parametrize(
    ("bill", "expected_error"),
    [
        ("day,model,amount\n01/03/2031,m,1\n", "line 2: day '01/03/2031' is ambiguous"),
        ("day,model,amount\n13/03/2031,m,1\n03/14/2031,m,1\n", "is ambiguous"),
        ("day,model,amount\nMarch 2031,m,1\n", "'March 2031' is not a date"),
        ("day,model,amount\n2031-03-01 00:00 IST,m,1\n", "IST' is not a date"),
        ("day;model;amount\n2031-03-01;m;1.250\n", "line 2: amount '1.250' is ambiguous"),
        ("day\tmodel\tamount\n2031-03-01\tm\t1.250\n", "line 2: amount '1.250' is ambiguous"),
        ("day|model|amount\n2031-03-01|m|1.250\n", "line 2: amount '1.250' is ambiguous"),
        ("day,model,amount,\n2031-03-01,m,1,250\n", "line 2: has 4 cells"),
        ("day,model,amount\n2031-03-01,m,\u00a31\n", "is not an amount of US dollars"),
        ("day,model,amount\n2031-03-01,m,1\n2031-03-01,,1\n", "line 3: may be a total"),
        ("day,model,amount\n2031-03-01,m,1\n2031-03-01,Total,5\n", "line 3: may be a total"),
        ("ChargePeriodStart,BilledCost,BillingCurrency\n2031-03-01,1,EUR\n", "is in 'EUR'"),
        ("day;model;amount\n2031-03-01;m;1,250\n", "line 2: amount '1,250' is ambiguous"),
        ("day,model,amount\n2031-03-01,m,1,25\n", "line 2: has 4 cells"),
        ("day,model,amount\n2031-03-01,m,NaN\n", "is not an amount"),
        ("day,model,amount\n2031-03-01,m,\n", "line 2: amount is blank"),
        ("day,model,amount\n,m,1\n", "line 2: day '' is not a date"),
        ("day,model,amount,currency\n2031-03-01,m,1,EUR\n", "is in 'EUR'"),
        ("day,model,amount (EUR)\n2031-03-01,m,1\n", "found no columns"),
        ("day,model,amount\n", "has no rows"),
        ("", "found no columns"),
        ('{"error": {"message": "Invalid key"}}', "found no columns"),
        ('{"data": [{"start_time": 1', "not valid JSON"),
    ],
)
def test_invalid_bill_is_an_error(bill, expected_error):
    assert expected_error in run_bill(bill, status=1).output


def append_attempts(data_directory, *attempts):
    records = [
        AttemptRecord(
            **{"attempt_id": f"extra{index}", "request_id": "r", "settlement_state": "settled"}
            | {"provider": "openai", "model_id": "gpt-5"}
            | fields
        )
        for index, fields in enumerate(attempts)
    ]
    (data_directory / "ledger/extra.jsonl").write_bytes(
        msgspec.json.Encoder().encode_lines(records)
    )


def test_bill_is_compared_with_the_cost_before_the_margin(data_directory):
    call = {"time": "2031-04-01T10:00:00.000Z", "cost_usd": "3", "provider_cost_usd": "2.5"}
    append_attempts(data_directory, call)
    assert get_bill_rows("day,model,amount\n2031-04-01,gpt-5,2.50\n") == [
        ("2031-04-01", "gpt-5", "2.5", "2.5", "0", "0")
    ]


@pytest.mark.parametrize(
    "titles",
    [
        "type,price,amount",
        "type,kind,amount",
        "unit,note,cost",
        "note,total_cost,cost",
        "note,id,Cost (\u20ac)",
        "note,id,Cost (\u00a2)",
        "note,id,cost_cents",
        "note,id,total",
    ],
)
def test_uncertain_cost_column_asks_for_columns(titles):
    output = run_bill(f"day,model,{titles}\n2031-03-04,llama,x,0.0009,1501\n", status=1).output
    assert "--columns" in output and titles.replace(",", ", ") in output


def test_anthropic_api_titles_in_a_csv_ask_for_columns():
    bill = "starting_at,model,amount,currency\n2031-03-04T00:00:00Z,llama,210,USD\n"
    assert "--columns" in run_bill(bill, status=1).output
    assert get_bill_rows(bill, "--columns", "day=starting_at,cents=amount")[0][2] == "2.1"


def test_columns_option_selects_the_columns():
    bill = 'Invoice 7\nWhen,Engine,"Net, USD",amount\n2031-03-04,llama,0.0009,1501\n'
    rows = get_bill_rows(bill, "--columns", "day=When, model=engine,cost=Net, USD")
    assert [row[:3] for row in rows] == [("2031-03-04", "llama", "0.0009")]


def test_columns_option_keeps_the_cents_of_anthropic_json():
    bill = build_anthropic_page({"amount": "210", "currency": "USD"})
    assert get_bill_rows(bill, "--columns", "cost=amount")[0][2] == "2.1"


@pytest.mark.parametrize(
    ("option", "value", "status", "expected_error"),
    [
        ("--columns", "day=day,cost=netto", 1, "no column 'netto'"),
        ("--columns", "day=day,cost=cost_eur", 1, "'cost_eur' is not in US dollars"),
        ("--columns", "day=day,cost=cost_cents", 1, "cents=cost_cents"),
        ("--columns", "day=day,cost=net", 1, "is in 'GBP'"),
        ("--columns", "cost=net", 1, "layout is unknown"),
        ("--columns", "day=day,price=net", 2, "'price' is not"),
        ("--timezone", "Mars/Base", 2, "'Mars/Base' is not an IANA time zone"),
    ],
)
def test_invalid_bill_option_is_named(option, value, status, expected_error):
    bill = "day,net,cost_eur,cost_cents,Billing currency\n2031-03-04,1,1,100,GBP\n"
    assert expected_error in run_bill(bill, option, value, status=status).output


def test_azure_export_is_read_from_its_usd_column():
    bill = "UsageDate,Meter,CostUSD,Cost,Currency\n20310301,gpt 5 Inp,7.5,6,GBP\n"
    assert get_bill_rows(bill, "--provider", "azure") == [
        ("2031-03-01", None, "7.5", "7", "0.5", "0")
    ]


def test_openai_line_items_of_one_model_share_a_row():
    page = build_openai_page(
        build_openai_cost(1, "gpt-image-1 image, output"),
        build_openai_cost(2, "gpt-image-1 text, input"),
        build_openai_cost(4, "Image generation") | {"model": "gpt-image-1"},
    )
    assert [row[1:3] for row in get_bill_rows(page)] == [("gpt-5", "0"), ("gpt-image-1", "7")]


def test_pages_that_the_sdks_serialize_are_read():
    from anthropic.types.beta.organization import BetaAnalyticsCostReportTimeBucket
    from openai.types.admin.organization import UsageCostsResponse

    result = build_openai_cost(1.5, "gpt-5, input") | {
        "object": "organization.costs.result",
        "list_amount": {"value": 9, "currency": "usd"},
        "quantity": 1000,
        "token_type": "total",
    }
    openai_page = UsageCostsResponse.model_validate_json(build_openai_page(result))
    assert get_bill_rows(openai_page.model_dump_json())[0][1:5] == ("gpt-5", "1.5", "1.5", "0")
    page = build_anthropic_page({"amount": "200", "list_amount": "900", "currency": "USD"})
    bucket = BetaAnalyticsCostReportTimeBucket.model_validate(json.loads(page)["data"][0])
    assert get_bill_rows(bucket.model_dump_json())[0][2:5] == ("2", "2", "0")


@pytest.mark.parametrize(
    "days",
    [
        ("2 Jan 2027", "13 Jan 2027"),
        ("02.01.2027", "13.01.2027"),
        ("1/2/2027", "1/13/2027"),
        ("02/01/27", "13/01/27"),
        ("46389", "46400"),
        ("Jan 2, 2027", "2027/01/13 10:00"),
    ],
)
@pytest.mark.parametrize(
    "amounts",
    [
        ("17,5", "1.250"),
        ("17,50 $", "1 250,00 $"),
        ("$17.50", "1,250"),
        ("17.5", "1'250.00"),
        ("1,75E+01", "1250"),
    ],
)
def test_bill_saved_by_a_spreadsheet_reads_like_the_clean_file(days, amounts):
    lines = [f"{day};m;{amount}\n" for day, amount in zip(days, amounts, strict=True)]
    bill = read_bill("".join(["day;model;amount\n", *lines]), {}, UTC)
    assert [(str(charge.start.date()), charge.usd) for charge in bill.charges] == [
        ("2027-01-02", 17.5),
        ("2027-01-13", 1250),
    ]


@pytest.mark.parametrize(
    "total_row",
    ["Total,,3", ",Grand total,3", "2031-03-04,Total,3", "2031-03-04 Total,,3", "2031-03-04,All,3"],
)
def test_total_row_is_not_counted(total_row):
    result = run_bill(f"day,model,cost\n2031-03-04,a,1\n2031-03-04,b,2\n{total_row}\n", "--json")
    assert json.loads(result.stdout)["total"]["billed_usd"] == "3"
    assert "Skipped as totals: line 4" in result.stderr


@pytest.mark.parametrize("credit", ["-2.50", "($2.50)", "2.50-", "\u2212\uff12.5"])
def test_credit_is_negative(credit):
    assert get_bill_rows(f"day,model,cost\n2031-03-04,llama,{credit}\n")[0][2] == "-2.5"


def test_repeated_json_page_is_an_error():
    page = build_openai_page(build_openai_cost(1, "gpt-5, input"))
    assert "repeats result 1" in run_bill(page + page, status=1).output


@pytest.mark.parametrize(
    ("bill", "options"),
    [
        ("day,cost\n2031-03-09,1\n2031-03-10,2\n", ["--timezone", "America/Los_Angeles"]),
        ("day,cost\n2031-03-09T00:00-08:00,1\n2031-03-10T00:00-07:00,2\n", []),
        ("day,cost\n2031-03-09 00:00 UTC-8,1\n2031-03-10 00:00 UTC-7,2\n", []),
        (
            "day,cost\n2031-03-10T06:00Z,1\n2031-03-11T06:00Z,2\n",
            ["--timezone", "America/Los_Angeles"],
        ),
        (
            "start_time,end_time,amount_value\n1930809600,1930892400,1\n1930892400,1930978800,2\n",
            [],
        ),
    ],
    ids=["dates", "offsets", "named offsets", "instants", "OpenAI's buckets"],
)
def test_bill_is_compared_in_its_own_time_zone(data_directory, bill, options):
    # Daylight saving starts on March 9, so that day has 23 hours.
    costs = {
        "09T07:59": "9",
        "10T06:59": "1",
        "10T07:00": "1.5",
        "11T06:59": "0.5",
        "11T07:00": "9",
    }
    calls = [{"time": f"2031-03-{time}:00.000Z", "cost_usd": cost} for time, cost in costs.items()]
    append_attempts(data_directory, *calls)
    assert get_bill_rows(bill, *options) == [
        ("2031-03-09", None, "1", "1", "0", "0"),
        ("2031-03-10", None, "2", "2", "0", "0"),
    ]


@pytest.mark.parametrize(
    "bill",
    [
        "date,model,cost,ccy\n2031-03-01,gpt-5,1,EUR\n",
        "All amounts in EUR\ndate,model,cost\n2031-03-01,gpt-5,1\n",
        "date,model,cost\n2031-03-01,gpt-5,150\nAmounts in cents\n",
        "date,model,spend,metric\n2031-03-01,gpt-5,1500,input_tokens\n",
    ],
)
def test_cost_without_a_unit_is_rejected_if_the_bill_names_another_unit(bill):
    assert "may not be in US dollars" in run_bill(bill, status=1).output


@pytest.mark.parametrize("title", ["cost (micros)", "costMicroUsd", "cents_total", "EUR net"])
def test_cost_title_with_another_unit_is_rejected(title):
    bill = f"date,{title}\n2031-03-01,1500000\n"
    assert title in run_bill(bill, "--columns", f"day=date,cost={title}", status=1).output


@pytest.mark.parametrize("titles", ["amount_usd,amount", "CostInUsd,CostInBillingCurrency"])
def test_dollar_column_is_read_beside_a_local_currency(titles):
    [charge] = read_bill(f"date,{titles},currency\n2031-03-01,5,4,EUR\n", {}, UTC).charges
    assert charge.usd == 5


@pytest.mark.parametrize(
    ("day_title", "total_row"),
    [
        ("date", "2031-03-01,a,Total,3"),
        ("date", "2031-03-31,Amount due,,3"),
        ("usage_date_utc", "2031-03-01,Total,,3"),
    ],
)
def test_total_is_skipped_in_any_column_and_layout(day_title, total_row):
    bill = f"{day_title},model,project,cost_usd\n2031-03-01,a,p,1\n2031-03-01,a,q,2\n{total_row}\n"
    assert [charge.usd for charge in read_bill(bill, {}, UTC).charges] == [1, 2]


def test_total_on_a_day_without_charges_must_equal_the_sum():
    bill = "date,model,cost\n2031-03-01,a,1\n2031-03-01,b,2\n2031-03-31,Total,3.5\n"
    assert "line 4: may be a total" in run_bill(bill, status=1).output


@pytest.mark.parametrize(
    "day", ["13. März 2031", "13-Mär-31", "13 mars 2031", "13 de marzo de 2031"]
)
def test_month_name_is_read_in_other_languages(day):
    [charge] = read_bill(f"day;cost\n{day};1\n", {}, UTC).charges
    assert charge.start.date().isoformat() == "2031-03-13"


@pytest.mark.parametrize("day", ["31-03-13", "2031-03-01 - 2031-03-31"])
def test_short_year_first_date_or_date_range_is_rejected(day):
    assert "is not a date" in run_bill(f"day,cost\n{day},1\n", status=1).output


def test_row_for_several_days_is_not_compared_with_its_first_day():
    bill = "Start date,End date,Net\n2031-03-01,{},1.5\n"
    columns = ("--columns", "day=Start date,cost=Net", "--provider", "openai")
    assert "several days" in run_bill(bill.format("2031-03-31"), *columns, status=1).output
    assert get_bill_rows(bill.format("2031-03-01"), *columns)[0][2:5] == ("1.5", "1.5", "0")
