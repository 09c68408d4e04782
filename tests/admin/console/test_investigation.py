"""From a total to its requests, in Chromium, on files and on Redis with PostgreSQL."""

import csv
import io
import json
import re
from contextlib import ExitStack

import pytest
from click.testing import CliRunner

from payonce.cli import main
from payonce.utils.formatting import format_dollars, format_percent
from tests.admin.console.conftest import ConsoleHarness
from tests.asgi.harness import METERED
from tests.browser import click_button, get_dialog, get_panel, sign_in
from tests.postgres_server import PostgresServer
from tests.redis_server import RedisServer, wait_until

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

FORMULA = "=1+1<img src=x>"
TIMEZONE = "Asia/Kolkata"
ON_FILES = pytest.mark.parametrize("proxy", ["files"], indirect=True)


@pytest.fixture(scope="module", params=["files", "postgres"])
def proxy(request, tmp_path_factory):
    """$1.685 on 14 March and $7 on 15 March in local time. In UTC, all is on 14 March."""
    directory = tmp_path_factory.mktemp("console")
    prices = dict.fromkeys(("metered", "large"), METERED["prices"]["metered"])
    budgets = [
        {"per": "team", "limit": 100, "period": "month"},
        {"per": "team", "name": "capped", "limit": 1, "period": "month"},
    ]
    sections = {"prices": prices, "budgets": budgets, "cache": [{"tenant": "ops", "ttl": 60}]}
    with ExitStack() as stack:
        stores = {}
        if request.param == "postgres":
            stores["redis_url"] = stack.enter_context(RedisServer(directory / "redis")).url
            stores["ledger"] = stack.enter_context(PostgresServer()).url
        proxy = stack.enter_context(
            ConsoleHarness(directory / "payonce", sections, timezone=TIMEZONE, **stores)
        )
        proxy.environment = {"PAYONCE_DIR": str(proxy.settings.dir), "PAYONCE_TIMEZONE": TIMEZONE}
        proxy.environment |= {f"PAYONCE_{name.upper()}": url for name, url in stores.items()}
        proxy.post_chat("capped", max_tokens=750)
        assert proxy.post_chat("capped", "refused", max_tokens=750) == 402
        assert [proxy.post_chat(FORMULA, max_tokens=935) for _ in range(3)] == [
            "miss",
            "hit",
            "hit",
        ]
        proxy.clock.advance(8 * 3600)
        proxy.post_chat("evals", "expensive", model="large", max_tokens=3000)
        proxy.post_chat("search", model="large")
        proxy.clock.advance(3600)
        for _ in range(12):
            proxy.post_chat("evals", temperature=1, max_tokens=250)
        proxy.post_chat("search", "hard", times_out=True)
        wait_until(lambda: count_requests(proxy) == 20)
        yield proxy


def run_command(proxy, *arguments):
    result = CliRunner().invoke(main, arguments, env=proxy.environment, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def count_requests(proxy):
    return json.loads(run_command(proxy, "report", "--json"))["total"]["requests"]


def get_rows(page, title):
    return get_panel(page, title).locator("tbody tr")


def download_csv(page, name):
    with page.expect_download() as download:
        click_button(page, f"Export the {name} as CSV")
    return list(csv.reader(io.StringIO(download.value.path().read_text())))


def test_each_figure_equals_the_report(page, proxy):
    report = json.loads(run_command(proxy, "report", "--json"))
    total, saving = report["total"], report["saving"]
    # Rounding half up gives $8.69, and hits over all requests give 10.0%.
    assert (total["settled_cost_usd"], total["hit_rate"]) == ("8.685", 2 / 7)
    sign_in(page, proxy.console, "read-token")
    expect(page.locator("#totals .figure")).to_have_text(
        [
            format_dollars(total["settled_cost_usd"]),
            format_dollars(saving["net_usd"]),
            format_percent(total["hit_rate"]),
            format_dollars(total["pending_exposure_usd"]),
        ]
    )
    for text in (f"on {total['requests']} requests", format_percent(saving["share_of_baseline"])):
        expect(get_panel(page, "Totals")).to_contain_text(text)
    hit_rates = {row["model"]: row["traffic"]["hit_rate"] for row in report["models"]}
    for title, level in (("Who spent it", "team"), ("Models", "model")):
        rows = json.loads(run_command(proxy, "report", "--by", level, "--json"))["rows"]
        expect(get_rows(page, title)).to_have_count(len(rows))
        for index, row in enumerate(rows):
            name, _, requests, hit_rate, spent, saved = (
                get_rows(page, title).nth(index).locator("td").all_text_contents()
            )
            amounts = [format_dollars(row["cost_usd"]), format_dollars(row["saved_usd"])]
            assert [name, int(requests), spent, saved] == [row[level], row["requests"], *amounts]
            assert level != "model" or hit_rate == format_percent(hit_rates[name])
    (temperature,) = (row for row in report["not_cached"] if row["reason"] == "temperature")
    expect(get_panel(page, "Why requests miss")).to_contain_text(
        f"Bypassed: the temperature is not 0 (temperature){temperature['requests']}"
    )
    for name, level in (("chart", "day"), ("names", "team")):
        expected = run_command(proxy, "report", "--by", level, "--csv")
        assert download_csv(page, name) == list(csv.reader(io.StringIO(expected)))


def test_a_day_in_the_chart_leads_to_its_teams_models_and_requests(page, proxy):
    sign_in(page, proxy.console, "read-token")
    page.locator(".bucket:has(.spent)").last.click()
    expect(get_panel(page, "Totals")).to_contain_text("Spent$7.00")
    expect(get_rows(page, "Who spent it")).to_contain_text(["evals", "search"])
    expect(get_rows(page, "Models")).to_contain_text(["large", "metered"])
    expect(get_rows(page, "Requests").first).to_contain_text(re.compile(r"15 Mar, 01:30.*\$3.00"))
    expect(get_panel(page, "Requests")).to_contain_text("1 to 10 of 15")
    page.get_by_role("link", name="Next").click()
    expect(get_rows(page, "Requests")).to_have_count(5)

    get_panel(page, "Who spent it").get_by_role("link", name="evals").click()
    expect(get_panel(page, "Requests")).to_contain_text("1 to 10 of 13")
    get_panel(page, "Models").get_by_role("link", name="large").click()
    expect(get_panel(page, "Requests")).to_contain_text("1 to 1 of 1")
    get_rows(page, "Requests").get_by_role("link").click()
    expect(get_dialog(page)).to_contain_text(re.compile(r"evals-bot.*Attempt 1: large\$3.00"))

    url = page.url
    page.goto("about:blank")
    sign_in(page, url, "read-token")
    expect(get_dialog(page)).to_contain_text("3,000 output tokens")
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Remove the filter Team: evals").click()
    expect(get_panel(page, "Totals")).to_contain_text("Spent$4.00")
    page.go_back()
    expect(get_panel(page, "Totals")).to_contain_text("Spent$3.00")


def test_the_keyboard_opens_an_hour_of_a_date_range(page, proxy):
    sign_in(page, proxy.console, "read-token")
    page.get_by_label("Dates").check()
    for label in ("First day", "Last day"):
        page.get_by_label(label).fill("2031-03-14")
    click_button(page, "Show")
    expect(get_panel(page, "Totals")).to_contain_text("Spent$1.68")
    page.get_by_role("group", name="over time").focus()
    for key in ["ArrowLeft"] * 6 + ["Enter"]:
        page.keyboard.press(key)
    expect(get_panel(page, "Filters")).to_contain_text("14 Mar 2031, 17:00")
    expect(get_panel(page, "Filters")).to_be_focused()
    expect(get_rows(page, "Requests")).to_have_count(5)
    expect(get_rows(page, "Requests").first).to_contain_text(FORMULA)
    assert page.locator("img").count() == 0
    rows = download_csv(page, "requests")
    expected = run_command(proxy, "requests", "--until", "2031-03-14", "--csv")
    assert rows == list(csv.reader(io.StringIO(expected)))
    assert f"'{FORMULA}" in rows[1]


def test_a_budget_row_leads_to_its_refusals(page, proxy):
    sign_in(page, proxy.console, "read-token")
    rows = get_panel(page, "Budgets").get_by_role("listitem")
    expect(rows.first).to_contain_text(re.compile(r"capped.*75%, with refusals.*\$0.75 of \$1.00"))
    rows.get_by_role("link", name="Refused 1 attempt").click()
    get_rows(page, "Requests").get_by_role("link").click()
    expect(get_dialog(page)).to_contain_text(re.compile(r"Refused.*team.*\$1"))


@ON_FILES
def test_an_unknown_name_or_request_id_is_named_in_the_error(page, proxy):
    sign_in(page, proxy.console, "read-token")
    page.get_by_label("Filter value").fill("serach")
    click_button(page, "Filter")
    expect(get_panel(page, "Filters")).to_contain_text('"serach"')
    page.get_by_label("Filter by").select_option("Request id")
    page.get_by_label("Filter value").fill("no-such-id")
    click_button(page, "Filter")
    expect(get_panel(page, "Filters")).to_contain_text("no-such-id")


@ON_FILES
def test_the_advice_says_to_replace_the_section_of_the_policy_file(page, proxy):
    sign_in(page, proxy.console, "read-token")
    snippet = page.locator(".snippet", has_text="replace each section of the same name")
    expect(snippet).to_contain_text(re.compile("cache:.*tenant: ops", re.DOTALL))


def test_a_miss_reason_leads_to_the_requests_that_it_counts(page, proxy):
    sign_in(page, proxy.console, "read-token")
    row = get_panel(page, "Why requests miss").get_by_role("listitem").filter(has_text="Nothing")
    expect(row).to_contain_text("Nothing stored yet4")
    row.get_by_role("link").click()
    expect(get_panel(page, "Requests")).to_contain_text("1 to 4 of 4")
