"""Chromium, driven by Playwright. Tests that need it skip where either is missing."""

import re
import shutil
from contextlib import contextmanager

import pytest

_CHROMIUM_ARGUMENTS = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]


@contextmanager
def start_chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not on PATH")
    # The ledger is read at the lowest priority, which takes a while on a busy machine.
    playwright.expect.set_options(timeout=120_000)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=_CHROMIUM_ARGUMENTS)
        yield browser
        browser.close()


def sign_in(page, url, token):
    page.goto(url)
    page.get_by_label("Admin token").fill(token)
    page.keyboard.press("Enter")


def get_panel(page, title):
    return page.get_by_role("region", name=title, exact=True)


def click_button(container, name):
    container.get_by_role("button", name=name, exact=True).click()


def get_dialog(page):
    return page.get_by_role("dialog")


def skip_ledger_queries(page):
    """Keep the proxy from starting its query processes, for a test that needs no ledger."""
    body = {"success": False, "message": "Not requested."}
    pattern = re.compile(r"/console/(overview|advice|refusals)")
    page.route(pattern, lambda route: route.fulfill(status=400, json=body))
