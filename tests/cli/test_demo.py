"""`payonce demo` in a subprocess, with user settings that it must ignore."""

import os
import re
import subprocess
import sys

import pytest

from tests.browser import sign_in, start_chromium

pytestmark = pytest.mark.slow

# Logs and blocks every DNS lookup or connection whose host is not loopback.
PROGRAM = """
import sys

def guard(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            print("reached for", host, file=sys.stderr)
            raise OSError("no network")

sys.addaudithook(guard)
sys.modules["fastapi"] = sys.modules["redis"] = None
from payonce.cli import main
main(["demo"])
"""


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="module")
def demo(data_directory):
    env = {name: value for name, value in os.environ.items() if not name.startswith("LITELLM_")}
    env |= {
        "TMPDIR": str(data_directory),
        "PAYONCE_DIR": str(data_directory / "mine"),
        "COLUMNS": "80",
    }
    env |= {"PAYONCE_BUDGET_TOTAL": "0", "payonce_misspelt": "1", "LITELLM_LOG": "DEBUG"}
    command = [sys.executable, "-c", PROGRAM]
    result = subprocess.run(command, env=env, cwd=data_directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def parse_rows(demo):
    return [re.split(r" {2,}", line.strip()) for line in demo.stdout.splitlines()]


def test_demo_prints_outcomes_with_provider_call_counts(demo):
    assert "mock" in demo.stdout
    assert [row[2:] for row in parse_rows(demo) if row[0].isdigit()][:6] == [
        ["acme", "miss", "1", "Answer 1."],
        ["acme", "hit", "0", "Answer 1."],
        ["globex", "miss", "1", "Answer 2."],
        ["acme", "bypass", "1", "Answer 3."],
        ["acme", "miss", "2", "Answer 5."],
        ["initech", "refused", "1", "budget_exceeded"],
    ]


def test_demo_prints_fallback_states_after_timeout(demo):
    assert [row[3:-2] for row in parse_rows(demo) if row[0] in ("5", "6")][2:] == [
        ["timeout", "pending"],
        ["settled"],
        ["timeout", "pending"],
        ["budget_exceeded", "refused"],
    ]


def test_demo_ends_with_report(demo):
    assert demo.stdout.index("budget_exceeded") < demo.stdout.index("payonce report")
    assert ["Attempts dispatched", "6"] in parse_rows(demo) and ["Hits", "1"] in parse_rows(demo)


def test_demo_has_no_side_effects(demo, data_directory):
    assert demo.stderr == ""
    assert demo.stdout.startswith("payonce demo\n") and "LiteLLM.Info" not in demo.stdout
    assert list(data_directory.iterdir()) == []


def test_console_opens_on_a_month_of_several_teams(tmp_path):
    command = [sys.executable, "-m", "payonce", "demo", "--console"]
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}, "text": True}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
    try:
        lines = (line.split() for line in process.stdout)
        url = next(parts[1] for parts in lines if parts[:1] == ["Console"])
        token = next(lines)[1]
        with start_chromium() as browser:
            from playwright.sync_api import expect

            page = browser.new_page()
            sign_in(page, url, token)
            expect(page.locator("#names tbody tr")).to_have_count(5)
            expect(page.locator("#budgets li")).to_have_count(5)
            expect(page.locator("#pending tbody tr")).to_have_count(3)
            expect(page.locator("#advice li").first).to_be_visible()
            expect(page.locator(".bucket:has(.spent)")).to_have_count(30)
    finally:
        # A background job ignores SIGINT, so send SIGTERM.
        process.terminate()
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, errors, list(tmp_path.iterdir())) == (0, "", [])
