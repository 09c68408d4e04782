"""Releases, purges, budgets and the connection status, in Chromium."""

import re

import pytest
from click.testing import CliRunner

from payonce import PayOnceMiddleware
from payonce.admin.console.result_cache import QueryResultCache
from payonce.cli import main
from payonce.testing import serve
from tests.asgi.harness import CHAT, METERED
from tests.browser import click_button, get_dialog, get_panel, sign_in, skip_ledger_queries
from tests.support import build_chat_body, read_records

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


class UpstreamCut(Exception):
    pass


def test_a_release_of_one_cause_affects_only_the_previewed_attempts(page, proxy):
    for status, count in ((504, 110), (524, 23)):
        for index in range(count):
            proxy.post_chat("search", f"{index}", script={"status": status}, max_tokens=10)
    skip_ledger_queries(page)
    sign_in(page, proxy.console, "admin-token")
    causes = get_panel(page, "Pending attempts").get_by_role("listitem")
    expect(causes).to_contain_text(
        [re.compile(r"HTTP 504.*110 attempts · \$1.10"), re.compile(r"HTTP 524.*23 attempts")]
    )
    causes.first.get_by_role("button").click()
    expect(get_dialog(page)).to_contain_text(
        re.compile(r"Release 110 attempts\?\s+Cause: HTTP 504.*\$1.10")
    )
    proxy.post_chat("search", "after the preview", times_out=True, max_tokens=10)
    click_button(get_dialog(page), "Release")
    expect(page.get_by_role("status")).to_have_text("Released 110 attempts.")
    expect(causes).to_contain_text(["23 attempts", "1 attempt "])
    assert len(read_records(proxy.settings.dir, "reconciliation", at_least=110)) == 110

    click_button(page, "Release all")
    expect(get_dialog(page)).to_contain_text("Release 24 attempts?")
    click_button(get_dialog(page), "Release")
    expect(get_panel(page, "Pending attempts")).to_contain_text("Nothing is pending")


def test_a_purge_shows_its_count_before_it_is_confirmed(page, create_proxy):
    prices = dict.fromkeys(("small", "small-v2"), METERED["prices"]["metered"])
    with create_proxy(sections={"prices": prices}) as proxy:
        calls = [("a", "small"), ("a", "small-v2"), ("b", "small-v2")]
        for text, model in calls:
            proxy.post_chat("search", text, model=model)
        skip_ledger_queries(page)
        sign_in(page, proxy.console, "admin-token")
        click_button(page, "Purge")
        expect(get_dialog(page)).to_contain_text("the whole cache is purged: 3 entries")
        get_dialog(page).get_by_label("Model").fill("small")
        click_button(get_dialog(page), "Purge 1 entry")
        expect(page.get_by_role("status")).to_have_text("Purged 1 entry.")
        outcomes = [proxy.post_chat("search", text, model=model) for text, model in calls]
        assert outcomes == ["miss", "hit", "hit"]


@pytest.mark.parametrize(
    ("name", "warning"),
    [("serach", "Did you mean “search”?"), ("search", "already has a budget of $10.00 a month")],
)
def test_a_budget_for_an_unknown_or_limited_name_is_saved_after_a_warning(
    page, proxy, name, warning
):
    def list_api_rules():
        rules = proxy.request_admin("/api/config/budgets").json()["data"]["rules"]
        return [(rule["name"], rule["limit"]) for rule in rules if rule["source"] == "api"]

    proxy.post_chat("search")
    skip_ledger_queries(page)
    sign_in(page, proxy.console, "admin-token")
    click_button(page, "Add a budget")
    get_dialog(page).get_by_label("Name").fill(name)
    get_dialog(page).get_by_label("Limit in").fill("3")
    click_button(get_dialog(page), "Save")
    expect(get_dialog(page)).to_contain_text(warning)
    assert list_api_rules() == []
    click_button(get_dialog(page), "Save anyway")
    expect(page.get_by_role("status")).to_have_text("Saved the budget.")
    assert list_api_rules() == [(name, "3")]


def test_a_typed_api_key_is_in_no_url(page, proxy):
    api_key = "sk-0123456789-typed"
    proxy.post_chat(api_key, headers={"x-api-key": api_key})
    proxy.post_chat("search", max_tokens=2000)
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.on("framenavigated", lambda frame: urls.append(frame.url))
    sign_in(page, proxy.console, "admin-token")
    expect(get_panel(page, "Totals")).to_contain_text("Spent$3.00")
    page.get_by_label("Filter value").fill(api_key)
    for level, error in (("Model", "no model named"), ("Request id", "no request")):
        page.get_by_label("Filter by").select_option(level)
        click_button(page, "Filter")
        expect(get_panel(page, "Filters").get_by_role("alert")).to_contain_text(error)
    page.get_by_label("Filter by").select_option("Key")
    click_button(page, "Filter")
    expect(get_panel(page, "Totals")).to_contain_text("Spent$1.00")
    expect(page.locator(".chip")).to_contain_text("…yped")

    click_button(page, "Purge")
    get_dialog(page).get_by_label("Tenant").fill(api_key)
    click_button(get_dialog(page), "Purge 1 entry")
    expect(page.get_by_role("status")).to_have_text("Purged 1 entry.")
    assert any("#key=" in url for url in urls)
    assert not any("0123456789" in url for url in urls)


def test_estimates_are_marked_in_the_totals_the_tables_and_the_chart(page, proxy):
    proxy.post_chat("search", times_out=True)
    proxy.post_chat("search", "paid", max_tokens=2000)
    attempts = read_records(proxy.settings.dir, "attempt", at_least=2)
    environment = {"PAYONCE_DIR": str(proxy.settings.dir)}
    arguments = ["reconcile", "--settle", attempts[0]["attempt_id"]]
    assert CliRunner().invoke(main, arguments, env=environment).exit_code == 0
    sign_in(page, proxy.console, "read-token")
    expect(get_panel(page, "Totals")).to_contain_text("$1.00 is estimated")
    page.get_by_role("group", name="over time").focus()
    for title in ("Who spent it", "Models", "Spend and saving"):
        expect(get_panel(page, title)).to_contain_text("$1.00 estimated")


def test_one_of_two_keys_with_the_same_suffix_can_be_edited(page, create_proxy):
    first, second = ({"x-api-key": f"sk-{name}-0123456789-same"} for name in ("first", "second"))
    with create_proxy(sections={"budgets": [{"per": "key", "limit": 10}]}) as proxy:
        for index, headers in enumerate((first, first, second)):
            proxy.post_chat("search", f"{index}", headers=headers)
        skip_ledger_queries(page)
        sign_in(page, proxy.console, "admin-token")
        rows = get_panel(page, "Budgets").get_by_role("listitem")
        for limit in ("3", "2"):
            rows.filter(has_text="$2.00 of").get_by_role("button").click()
            get_dialog(page).get_by_label("Limit in").fill(limit)
            click_button(get_dialog(page), "Save")
            expect(rows).to_contain_text([f"$2.00 of ${limit}.00", "$1.00 of $10.00"])
        outcomes = [proxy.post_chat("search", "new", headers=each) for each in (first, second)]
        assert outcomes == [402, "miss"]
        rows.first.get_by_role("button").click()
        click_button(get_dialog(page), "Remove")
        expect(rows).to_contain_text(["of $10.00"] * 2)


def test_session_and_hourly_tag_budgets_can_be_added_and_edited(page, create_proxy):
    headers = {"x-payonce-session": "run-7", "x-tag": "nightly"}
    with create_proxy(sections={"budgets": []}) as proxy:
        proxy.post_chat("search", headers=headers)
        skip_ledger_queries(page)
        sign_in(page, proxy.console, "admin-token")
        dialog, rows = get_dialog(page), get_panel(page, "Budgets").get_by_role("listitem")
        for level, action in (("Tag", "Only alert"), ("Session", "Refuse requests")):
            click_button(page, "Add a budget")
            dialog.get_by_label("Period").select_option("Hour")
            dialog.get_by_label("For").first.select_option(level)
            dialog.get_by_label("At the limit").select_option(action)
            dialog.get_by_label("Limit in").fill("5")
            click_button(dialog, "Save")
            expect(dialog).to_be_hidden()
        proxy.post_chat("search", "second", headers=headers)
        click_button(page, "Refresh")
        tag_row = rows.filter(has_text="nightly")
        tag_row.get_by_role("button").click()
        dialog.get_by_label("Limit in").fill("0.5")
        click_button(dialog, "Save")
        expect(tag_row).to_contain_text(re.compile(r"only alerts.*of \$0.50 this hour"))
        assert proxy.post_chat("search", "third", headers=headers) == "miss"

        session_row = rows.filter(has_text=re.compile("session", re.IGNORECASE)).first
        expect(session_row).to_contain_text("$5.00 in all")
        session_row.get_by_role("button").click()
        dialog.get_by_label("Limit in").fill("1")
        click_button(dialog, "Save")
        expect(dialog).to_be_hidden()
        assert proxy.post_chat("search", "fourth", headers=headers) == 402


def test_a_phone_shows_causes_models_and_errors_in_the_terms_of_the_page(page, proxy):
    async def raise_upstream_cut(scope, receive, send):
        if scope["type"] == "http":
            await receive()
            raise UpstreamCut

    with serve(
        PayOnceMiddleware(
            raise_upstream_cut, authorize=proxy.identify_caller, settings=proxy.settings
        )
    ) as url:
        proxy.client.post(url + CHAT, json=build_chat_body(model="metered", max_tokens=1000))
    page.set_viewport_size({"width": 360, "height": 740})
    skip_ledger_queries(page)
    sign_in(page, proxy.console, "admin-token")
    row = get_panel(page, "Pending attempts").locator("tbody tr")
    for text in ("metered", "The call failed: upstream cut"):
        expect(row.get_by_text(text)).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    click_button(page, "Configure")
    get_dialog(page).get_by_label("Keep a response").fill("30")
    get_dialog(page).get_by_label("Unit").select_option("Days")
    click_button(get_dialog(page), "Save")
    expect(get_dialog(page).get_by_role("alert")).to_have_text(
        "A response can be kept for 1 second to 7 days."
    )


def test_the_status_follows_a_hung_proxy(page, proxy):
    proxy.post_chat("search")
    sign_in(page, proxy.console, "read-token")
    expect(get_panel(page, "Totals")).to_contain_text("Spent$1.00")
    # The requests stay open with no response.
    hung_routes = []
    page.route("**/*", lambda route: hung_routes.append(route))
    # Less than the 60 s timeout of the panels' own requests.
    expect(page.locator("#freshness")).to_have_text("Not connected", timeout=50_000)
    expect(get_panel(page, "Totals")).to_contain_text("Spent$1.00")

    page.get_by_label("7 days").check()
    expect(get_panel(page, "Spend and saving")).to_contain_text("The proxy does not respond")
    expect(get_panel(page, "Totals")).not_to_contain_text("$")
    expect(page.locator("#freshness")).to_have_text("Not connected")

    page.unroute_all(behavior="ignoreErrors")
    expect(get_panel(page, "Totals")).to_contain_text("Spent$1.00")
    expect(page.locator("#offline")).to_be_hidden()


def test_refresh_reads_the_ledger_during_the_cooldown(page, create_proxy, monkeypatch):
    # As after one very slow query.
    monkeypatch.setattr(QueryResultCache, "_is_stale", lambda self, result: result is None)
    with create_proxy() as proxy:
        proxy.post_chat("search")
        sign_in(page, proxy.console, "read-token")
        expect(get_panel(page, "Totals")).to_contain_text("Spent$1.00")
        proxy.post_chat("search", "second")
        click_button(page, "Refresh")
        expect(get_panel(page, "Totals")).to_contain_text("Spent$2.00")
