"""The console's routes, without a browser."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest

from payonce import Settings
from payonce.admin.console import process, queries, routes
from payonce.admin.console.process import ConsoleQuery, ConsoleQueryResult
from payonce.admin.console.result_cache import QueryResultCache
from payonce.admin.console.routes import build_console_routes
from payonce.ledger.records import RequestRecord
from payonce.reports.name_lookup import UnknownNameError
from tests.redis_server import wait_until
from tests.reports.support import encode_lines
from tests.support import build_auth_headers, read_records

pytestmark = pytest.mark.slow

CONSOLE = "/payonce/console"
READER = build_auth_headers("read-token")
INVALID_VIEWS = [
    ("overview?range=year", "range must be"),
    ("overview?rnage=7d", "rnage"),
    ("overview?range=", "range"),
    ("overview?from=2031-02-30", "2031-02-30"),
    ("overview?from=2031-03-02&to=2031-03-01", "is after the last"),
    ("overview?hour=noon", "noon"),
    ("requests?offset=-1", "offset"),
]


def get_overview(proxy, range_name="30d"):
    return proxy.request_admin(f"{CONSOLE}/overview?range={range_name}").json()["data"]


def wait_for_overview(proxy, range_name="30d"):
    wait_until(lambda: get_overview(proxy, range_name)["figures"], 120)
    return get_overview(proxy, range_name)


def list_query_processes():
    listings = Path("/proc/self/task").glob("*/children")
    children = {int(pid) for listing in listings for pid in listing.read_text().split()}
    return {pid for pid in children if b"popen_loky" in Path(f"/proc/{pid}/cmdline").read_bytes()}


def test_the_page_is_public_with_a_strict_content_security_policy(proxy):
    for path in (CONSOLE, f"/a/prefix{CONSOLE}/"):
        page = httpx.get(proxy.url + path)
        assert page.status_code == 200 and "admin-token" not in page.text
        policy = page.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy


def test_without_an_admin_token_there_is_no_console(create_proxy):
    with create_proxy(admin_token=None, admin_read_token=None) as proxy:
        assert httpx.get(proxy.console).status_code == 404


@pytest.mark.parametrize(
    "route", [path.removeprefix(f"{CONSOLE}/") for path in build_console_routes()]
)
def test_the_data_routes_require_a_token(proxy, route):
    assert (
        proxy.request_admin(f"{CONSOLE}/{route}", headers=build_auth_headers("wrong")).status_code
        == 401
    )


def test_the_write_token_releases_an_attempt_once(proxy):
    proxy.post_chat("search", times_out=True)
    (attempt,) = proxy.request_admin(f"{CONSOLE}/pending", headers=READER).json()["data"][
        "attempts"
    ]

    def post_release(**options):
        body = {"attemptIds": [attempt["id"], "unknown"]}
        return proxy.request_admin(f"{CONSOLE}/release", "POST", json=body, **options)

    assert post_release(headers=READER).status_code == 403
    assert [post_release().json()["data"]["released"] for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("body", [b"", b"{}", b'{"attemptIds": []}', b'{"attemptIds": "all"}'])
def test_a_release_must_name_its_attempts(proxy, body):
    assert proxy.request_admin(f"{CONSOLE}/release", "POST", content=body).status_code == 400


@pytest.mark.parametrize(("query", "expected"), INVALID_VIEWS)
def test_an_invalid_view_is_rejected_with_its_cause(proxy, query, expected):
    response = proxy.request_admin(f"{CONSOLE}/{query}")
    assert response.status_code == 400 and expected in response.json()["message"]


def test_a_range_covers_full_days_up_to_today(proxy):
    proxy.post_chat("search", "last month")
    proxy.clock.advance(20 * 86400)
    proxy.post_chat("search", "today")
    overviews = {
        range_name: wait_for_overview(proxy, range_name)
        for range_name in ("today", "7d", "30d", "month")
    }
    assert [each["figures"]["total"]["cost_usd"] for each in overviews.values()] == [
        "1",
        "1",
        "2",
        "1",
    ]
    assert overviews["month"]["figures"]["periods"] == ["2031-04-01", "2031-04-02", "2031-04-03"]
    assert overviews["today"]["figures"]["timeline"][0]["group"] == [
        overviews["today"]["figures"]["periods"][12]
    ]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="it reads Linux's /proc")
def test_workers_share_one_query_at_low_priority(create_proxy, monkeypatch):
    monkeypatch.setattr(routes, "_MAX_AGE", 10**6)
    before = list_query_processes()
    with create_proxy() as first, create_proxy() as second:
        first.post_chat("search")
        assert wait_for_overview(first)["figures"] == get_overview(second)["figures"]
        (child,) = list_query_processes() - before
        assert os.getpriority(os.PRIO_PROCESS, child) == 10
        if Path("/proc/self/autogroup").exists():
            assert Path(f"/proc/{child}/autogroup").read_text().endswith("nice 10\n")
            assert os.getsid(child) == child

        os.kill(child, signal.SIGKILL)
        assert "stopped early" in wait_until(lambda: get_overview(first, "7d")["error"])
        assert wait_for_overview(first, "today")["figures"]["total"]["requests"] == 1


@pytest.mark.parametrize(
    ("max_replayed", "since", "hits"), [(5, None, 4), (3, "2031-03-14T12:02:00.000Z", 2)]
)
def test_advice_replays_only_the_latest_requests(proxy, monkeypatch, max_replayed, since, hits):
    monkeypatch.setattr(queries, "_MAX_REPLAYED", max_replayed)
    for _ in range(5):
        proxy.post_chat("evals", temperature=1)
        proxy.clock.advance(60)
    read_records(proxy.settings.dir, "delivery", at_least=5)
    advice = queries.read_advice(ConsoleQuery("advice", proxy.settings, "2031-03-01"))
    assert (advice["since"], advice["items"][0].hits) == (since, hits)


@pytest.mark.parametrize(("max_replayed", "since"), [(3, "2031-03-18"), (6, "2031-03-15")])
def test_advice_replays_the_latest_requests_of_several_days(
    tmp_path, monkeypatch, max_replayed, since
):
    monkeypatch.setattr(queries, "_MAX_REPLAYED", max_replayed)
    for number in range(14, 21):
        day = f"2031-03-{number}"
        record = RequestRecord(time=f"{day}T12:00:00.000Z", request_id=day, outcome="miss")
        (tmp_path / f"{day}-{'0' * 12}-0000.jsonl").write_bytes(encode_lines([record]))
    advice = queries.read_advice(ConsoleQuery("advice", Settings(dir=tmp_path), "2031-03-01"))
    assert (advice["since"], advice["requests"]) == (f"{since}T12:00:00.000Z", max_replayed)


def test_advice_does_not_read_the_days_before_the_latest_requests(proxy, monkeypatch):
    monkeypatch.setattr(queries, "_MAX_REPLAYED", 1)
    for _ in range(2):
        proxy.post_chat("evals", temperature=1)
        proxy.clock.advance(60)
    read_records(proxy.settings.dir, "delivery", at_least=2)
    # Reading this line is an error.
    earlier = proxy.settings.dir / "ledger" / f"2031-03-13-{'0' * 12}-0000.jsonl"
    earlier.write_text('{"record":"delivery","schema":99}\n')
    advice = queries.read_advice(ConsoleQuery("advice", proxy.settings, "2031-03-01"))
    assert advice["requests"] == 1


@pytest.mark.parametrize(("age", "expected"), [(30, False), (61, True)])
def test_the_cooldown_after_a_slow_query_is_at_most_a_minute(age, expected):
    result = ConsoleQueryResult(duration=150, end_time=time.time() - age)
    assert QueryResultCache(8)._is_stale(result) is expected


def test_a_typed_filter_resolves_to_a_value_that_selects_the_same_records(proxy):
    def build_query(kind, key):
        return ConsoleQuery(kind, proxy.settings, "2031-03-01", "2031-04-01", {"key": key})

    for name in ("first", "second"):
        proxy.post_chat("search", name, headers={"x-api-key": f"sk-{name}-0123456789-same"})
    proxy.request_admin("/api/config/budgets")
    read_records(proxy.settings.dir, "delivery", at_least=2)
    for text, request_count in (("sk-first-0123456789-same", 1), ("…same", 2)):
        value = queries.resolve_filter(build_query("filter", text))
        assert "0123456789" not in value
        assert queries.read_requests(build_query("requests", value)).request_count == request_count


@pytest.mark.parametrize("body", [b"", b'{"tenant": " "}', b'{"team": "search"}'])
def test_a_purge_with_an_invalid_filter_is_rejected(proxy, body):
    assert proxy.request_admin(f"{CONSOLE}/purge", "POST", content=body).status_code == 400


def test_the_read_token_cannot_purge(proxy):
    assert proxy.request_admin(f"{CONSOLE}/purge", "POST", READER, json={}).status_code == 403


def test_an_export_by_an_unknown_grouping_is_rejected(proxy):
    with pytest.raises(UnknownNameError, match="by must be one of"):
        queries.export_csv(ConsoleQuery("csv", proxy.settings, by="colour"))


def test_the_admin_routes_do_not_import_duckdb():
    code = "import sys, payonce.admin.routes; sys.exit('duckdb' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def interrupt_own_query(query):
    from payonce.admin.console import process, queries

    queries.QUERY_FUNCTIONS["csv"] = lambda query: signal.raise_signal(signal.SIGTERM)
    return process._execute_query(query)


async def test_sigterm_to_the_query_process_does_not_stop_the_event_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "_execute_query", interrupt_own_query)
    result = await process.QueryProcess().run_query(ConsoleQuery("csv", Settings(dir=tmp_path)))
    assert "stopped early" in result.error


def create_directory_and_sleep(query):
    with tempfile.TemporaryDirectory(dir=query.settings.dir):
        time.sleep(300)


async def test_a_cancelled_query_removes_its_temporary_files(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "_execute_query", create_directory_and_sleep)
    settings = Settings(dir=tmp_path)
    task = asyncio.create_task(process.QueryProcess().run_query(ConsoleQuery("csv", settings)))
    await asyncio.to_thread(wait_until, lambda: any(tmp_path.iterdir()), 120)
    task.cancel()
    await asyncio.wait([task])
    wait_until(lambda: not any(tmp_path.iterdir()), 120)
