"""Everything that the console offers, in Chromium."""

import re

import pytest

from tests.agent_workload import INSTRUCTIONS, MESSAGES, PROMPT_CACHE, build_agent_body
from tests.browser import click_button, get_dialog, get_panel, sign_in, skip_ledger_queries
from tests.support import read_records

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="alert(1)"></script>'


@pytest.fixture
def used_proxy(proxy):
    """Yesterday $1 was spent. Today $4 was spent and $2 saved, and two calls timed out."""
    proxy.post_chat("evals", "yesterday")
    proxy.clock.advance(86400)
    assert [proxy.post_chat("search") for _ in range(3)] == ["miss", "hit", "hit"]
    for _ in range(3):
        proxy.post_chat("evals", temperature=1)
    for _ in range(2):
        proxy.post_chat("search", "hard", times_out=True)
    return proxy


def test_the_read_token_shows_all_panels_without_write_controls(page, used_proxy):
    sign_in(page, used_proxy.console, " read-token ")
    expect(get_panel(page, "Totals")).to_contain_text(
        re.compile(r"Spent\$5.00on 9 requests.*Saved\$2.0028.6%.*Hit rate33.3%.*Pending\$2.00")
    )
    names = get_panel(page, "Who spent it")
    expect(names.locator("tbody tr")).to_have_text(
        ["evals40.0%$4.00$0.00", "search540.0%$1.00$2.00"]
    )
    names.get_by_label("User", exact=True).check()
    expect(names.locator("tbody tr")).to_contain_text(["evals-bot", "search-bot"])
    expect(get_panel(page, "Budgets").get_by_role("listitem")).to_contain_text(
        ["$4.00 of $10.00 this month", "$1.00 and $2.00 pending of $10.00"]
    )
    expect(get_panel(page, "Why requests miss")).to_contain_text(
        "Bypassed: the temperature is not 0 (temperature)3"
    )
    expect(get_panel(page, "Pending attempts").locator("tbody tr")).to_contain_text(["search"] * 2)
    expect(get_panel(page, "Cache")).to_contain_text("2 of 10,000")

    advice = get_panel(page, "How to save more")
    expect(advice.get_by_role("listitem").first).to_contain_text("$2.00")
    advice.get_by_role("button", name="Copy").last.click()
    assert "any_temperature" in page.evaluate("navigator.clipboard.readText()")
    assert set(page.get_by_role("button").all_inner_texts()) == {
        "Refresh",
        "Sign out",
        "CSV",
        "Filter",
        "Copy",
    }

    page.get_by_label("Today").check()
    expect(get_panel(page, "Totals")).to_contain_text("Spent$4.00")
    used_proxy.post_chat("search", "one more")
    expect(get_panel(page, "Totals")).to_contain_text("Spent$5.00")

    click_button(page, "Sign out")
    expect(page.get_by_label("Admin token")).to_be_focused()
    assert "evals-bot" not in page.content()


def test_the_write_token_can_edit_budgets(page, used_proxy):
    skip_ledger_queries(page)
    sign_in(page, used_proxy.console, "admin-token")
    budgets = get_panel(page, "Budgets")
    click_button(budgets, "Edit the budget of evals")
    get_dialog(page).get_by_label("Limit in").fill("lots")
    click_button(get_dialog(page), "Save")
    expect(get_dialog(page).get_by_role("alert")).to_contain_text("limit")
    get_dialog(page).get_by_label("Limit in").fill("4")
    click_button(get_dialog(page), "Save")
    expect(budgets.get_by_role("listitem").first).to_contain_text(re.compile("evals.*Spent"))
    assert [used_proxy.post_chat("evals", "new"), used_proxy.post_chat("search", "new")] == [
        402,
        "miss",
    ]

    click_button(budgets, "Edit the budget of evals")
    click_button(get_dialog(page), "Remove")
    expect(budgets).to_contain_text("$4.00 of $10.00")
    assert used_proxy.post_chat("evals", "new") == "miss"

    for number in range(4):
        click_button(budgets, "Add a budget")
        get_dialog(page).get_by_label("Name").fill(f"serach-{number}")
        get_dialog(page).get_by_label("Limit in").fill("2.50")
        get_dialog(page).get_by_label("Period").select_option("Day")
        get_dialog(page).get_by_label("Model").fill("gpt-5*")
        click_button(get_dialog(page), "Save")
        click_button(get_dialog(page), "Save anyway")
    click_button(budgets, "Show 1 more")
    expect(budgets.get_by_role("listitem").last).to_contain_text(
        re.compile(r"serach-3.*gpt-5\*.*Name never seen.*\$2.50 today")
    )


def test_the_write_token_can_use_the_cache_and_release_dialogs(page, used_proxy):
    used_proxy.post_chat("evals", "hard", times_out=True)
    skip_ledger_queries(page)
    sign_in(page, used_proxy.console, "admin-token")
    cache, pending = get_panel(page, "Cache"), get_panel(page, "Pending attempts")
    expect(cache).to_contain_text("0 only")
    click_button(cache, "Configure")
    get_dialog(page).get_by_label("any temperature").check()
    get_dialog(page).get_by_label("Keep a response").fill("2")
    click_button(get_dialog(page), "Save")
    expect(cache).to_contain_text(re.compile("2 hours.*Not reused.*Any"))
    assert [used_proxy.post_chat("evals", temperature=1) for _ in range(2)] == ["miss", "hit"]

    click_button(cache, "Purge")
    click_button(get_dialog(page), "Cancel")
    click_button(cache, "Purge")
    get_dialog(page).get_by_label("Tenant").fill("search")
    click_button(get_dialog(page), "Purge 1 entry")
    expect(page.get_by_role("status")).to_have_text("Purged 1 entry.")
    assert [used_proxy.post_chat("search"), used_proxy.post_chat("evals", temperature=1)] == [
        "miss",
        "hit",
    ]
    click_button(cache, "Purge")
    click_button(get_dialog(page), "Purge 3 entries")
    expect(cache).to_contain_text("0 of 10,000")

    pending.get_by_role("row", name="evals").get_by_role("button").click()
    click_button(get_dialog(page), "Release")
    expect(pending.locator("tbody tr")).to_contain_text(["search"] * 2)
    expect(pending.locator("tbody tr")).to_have_count(2)
    click_button(pending, "Release all with the cause: HTTP 504, gateway timeout")
    expect(get_dialog(page)).to_contain_text("$2.00")
    click_button(get_dialog(page), "Release")
    expect(pending).to_contain_text("Nothing is pending")
    expect(get_panel(page, "Budgets")).not_to_contain_text("pending")
    assert len(read_records(used_proxy.settings.dir, "reconciliation", at_least=3)) == 3


def test_the_console_is_usable_by_keyboard(page, used_proxy):
    def move_focus_to(control):
        expect(control).to_be_visible()
        for _ in range(60):
            if control.evaluate("node => node === document.activeElement"):
                return
            page.keyboard.press("Tab")
        pytest.fail("Tab never reached it")

    page.goto(used_proxy.console)
    expect(page.get_by_label("Admin token")).to_be_focused()
    page.keyboard.type("admin-token\n")
    expect(page.get_by_label("30 days")).to_be_focused()
    page.keyboard.press("ArrowLeft")
    expect(page.get_by_label("7 days")).to_be_checked()
    chart = page.get_by_role("group", name="over time")
    move_focus_to(chart)
    expect(chart).to_contain_text("15 MarSpent$4.00Pending$2.00Saved$2.00")
    page.keyboard.press("ArrowLeft")
    expect(chart).to_contain_text("14 MarSpent$1.00")

    edit = page.get_by_role("button", name="Edit the budget of search")
    move_focus_to(edit)
    page.keyboard.press("Enter")
    page.keyboard.type("20\n")
    expect(get_panel(page, "Budgets")).to_contain_text("of $20.00")
    expect(edit).to_be_focused()


def test_names_are_escaped_in_a_narrow_dark_viewport_under_a_path_prefix(page, proxy):
    for name in (MARKUP, "w" * 150):
        proxy.post_chat(name)
        proxy.post_chat(name, "hard", times_out=True)
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    paths = []
    page.on("request", lambda request: paths.append(request.url.removeprefix(proxy.url)))
    sign_in(page, f"{proxy.url}/llm/gateway/payonce/console/", "admin-token")
    for title in ("Who spent it", "Budgets", "Pending attempts"):
        expect(get_panel(page, title)).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 19, 24)")
    assert all(path.startswith("/llm/gateway/") for path in paths)


def test_each_error_or_empty_state_shows_a_message(page, create_proxy):
    with create_proxy(policy_file=None) as proxy:
        for token in ("wrong", "“admin”"):
            sign_in(page, proxy.console, token)
            expect(page.get_by_role("alert")).to_contain_text("not an admin token")
        sign_in(page, proxy.console, "admin-token")
        for text in ("No requests in this range", "No budgets", "Nothing to suggest"):
            expect(page.get_by_text(text).first).to_be_visible()
    expect(page.get_by_role("alert").filter(has_text="The proxy does not respond")).to_be_visible()


def test_an_unreadable_ledger_does_not_break_the_other_panels(page, create_proxy):
    with create_proxy(ledger="stdout") as proxy:
        sign_in(page, proxy.console, "read-token")
        expect(get_panel(page, "Spend and saving")).to_contain_text("PAYONCE_LEDGER=stdout")
        expect(get_panel(page, "Totals")).not_to_contain_text("$0")
        expect(get_panel(page, "Budgets")).to_contain_text(
            re.compile(r"Each team.*\$10.00 a month")
        )


def test_the_advice_ranks_prompt_prefix_changes(page, proxy):
    proxy.provider.script(**PROMPT_CACHE)
    headers = {"authorization": "agents", "x-payonce-session": "run"}
    marker = {"type": "ephemeral"}
    for index in range(4):
        system = [{"type": "text", "text": f"{index} {INSTRUCTIONS}", "cache_control": marker}]
        body = build_agent_body(index, system=system)
        proxy.client.post(MESSAGES, json=body, headers=headers).raise_for_status()
    sign_in(page, proxy.console, "read-token")
    item = get_panel(page, "How to save more").get_by_role("listitem").filter(has_text="system[0]")
    expect(item).to_contain_text(re.compile(r"\$0.0\d+"))
    expect(item).not_to_contain_text("more hit")


def test_the_page_says_when_other_machines_may_have_their_own_ledger(page, create_proxy, redis_url):
    with create_proxy(redis_url=redis_url) as proxy:
        skip_ledger_queries(page)
        sign_in(page, proxy.console, "read-token")
        expect(page.get_by_text("Times in UTC")).to_be_visible()
        expect(page.get_by_text("of this machine only")).to_be_visible(visible=bool(redis_url))
