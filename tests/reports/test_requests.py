from decimal import Decimal

import pytest

from payonce import Identity
from payonce.ledger.postgres.database import LedgerDatabase
from payonce.ledger.reader import LedgerReader
from payonce.reports.explanation import explain_request
from payonce.reports.ledger import open_files, open_postgres
from payonce.reports.name_lookup import apply_filters
from payonce.reports.names import NameDirectory
from payonce.reports.requests import list_requests
from payonce.reports.selection import RecordFilter
from payonce.reports.spend import GROUPS, query_spend
from payonce.runtime.provider import close_all
from payonce.tenants.names import StoredName
from payonce.utils.money import to_nanos
from tests.asgi.harness import AppHarness, build_one_dollar_request
from tests.postgres_server import PostgresServer
from tests.reports.support import encode_lines, generate_records

NAMES = NameDirectory(
    {
        digest: StoredName(level, digest)
        for level, digests in {"tenant": "abc", "team": ("t1", "t2"), "tag": "xy"}.items()
        for digest in digests
    }
)
SELECTIONS = [
    (RecordFilter(), {}),
    (RecordFilter("2026-02-28T05:00", "2026-03-02"), {"team": "t1", "tag": "x"}),
    (RecordFilter(timezone="Asia/Kolkata"), {"day": "2026-03-01", "tenant": "(none)"}),
    (RecordFilter(), {"outcome": "miss", "model": "gpt"}),
]


@pytest.fixture(scope="module")
def records():
    return generate_records(1, requests=150)


@pytest.fixture(scope="module")
def ledger_file(records, tmp_path_factory):
    path = tmp_path_factory.mktemp("ledger") / "day.jsonl"
    path.write_bytes(encode_lines(records))
    return path


@pytest.fixture(scope="module")
def ledger(ledger_file):
    with open_files([ledger_file]) as view:
        yield view


@pytest.fixture(scope="module")
def postgres():
    with PostgresServer() as server:
        yield server


def select_requests(ledger, period, filters, **options):
    selection = apply_filters(period, filters, ledger.sql, NAMES)
    return list_requests(ledger, selection, NAMES, **options)


def sum_amounts(rows, name):
    return sum(to_nanos(getattr(row, name) or 0) for row in rows)


@pytest.mark.parametrize(("period", "filters"), SELECTIONS)
def test_requests_add_up_to_the_report(ledger, period, filters):
    requests = select_requests(ledger, period, filters)
    total = query_spend(ledger, requests.selection, ["model"], NAMES).total
    assert to_nanos(total.cost_usd) > 0
    for name in ("cost_usd", "pending_usd"):
        assert sum_amounts(requests.rows, name) == to_nanos(getattr(total, name))
    for name in ("input_tokens", "pending_attempts", "unpriced_attempts"):
        assert sum(getattr(row, name) or 0 for row in requests.rows) == getattr(total, name)


@pytest.mark.parametrize("group", ["team", "tag", "day", "hour"])
def test_row_key_selects_the_requests_of_that_row(ledger, group):
    period = RecordFilter(timezone="Asia/Kathmandu")
    for row in query_spend(ledger, period, [group], NAMES).rows[:3]:
        requests = select_requests(ledger, period, {group: row.keys[0]})
        assert requests.rows
        assert sum_amounts(requests.rows, "cost_usd") == to_nanos(row.cost_usd or 0)


def test_requests_are_sorted_by_settled_plus_pending_cost(ledger):
    rows = select_requests(ledger, RecordFilter(), {}).rows
    amounts = [to_nanos(row.cost_usd or 0) + to_nanos(row.pending_usd or 0) for row in rows]
    assert amounts == sorted(amounts, reverse=True)
    assert len({row.request_id for row in rows}) == len(rows) == 150


def test_limit_and_offset_select_a_page(ledger):
    rows = select_requests(ledger, RecordFilter(), {}).rows
    page = select_requests(ledger, RecordFilter(), {}, limit=7, offset=140)
    assert (page.request_count, page.rows) == (150, rows[140:147])


def test_explanation_resolves_attempts_as_the_reader_does(ledger, ledger_file):
    attempts = sorted(LedgerReader([ledger_file]).iter_attempts(), key=lambda item: item.attempt_id)
    for expected in attempts[:25]:
        details = explain_request(ledger, expected.request_id, NAMES).attempts
        [actual] = [item for item in details if item.attempt_id == expected.attempt_id]
        assert actual.state == expected.settlement_state
        assert actual.input_tokens == expected.input_tokens
        assert (actual.cost_usd and to_nanos(actual.cost_usd)) == (
            expected.cost_usd and to_nanos(expected.cost_usd)
        )


@pytest.mark.slow
@pytest.mark.parametrize("is_lookup", [True, False])
def test_postgres_and_files_give_the_same_results(postgres, ledger, records, is_lookup):
    database = LedgerDatabase(postgres.create_database())
    database.insert(records)
    with open_postgres(database, is_lookup=is_lookup) as actual:
        for period, filters in SELECTIONS:
            expected = select_requests(ledger, period, filters)
            assert select_requests(actual, period, filters).rows == expected.rows
        for id_ in [f"r{number}" for number in range(15)]:
            assert explain_request(actual, id_, NAMES) == explain_request(ledger, id_, NAMES)
        period = RecordFilter(timezone="Asia/Kolkata")
        assert (
            query_spend(actual, period, GROUPS, NAMES).rows
            == query_spend(ledger, period, GROUPS, NAMES).rows
        )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_spend_view_totals_equal_the_report(postgres, seed):
    url = postgres.create_database()
    LedgerDatabase(url).insert(generate_records(seed))
    with open_postgres(LedgerDatabase(url)) as ledger:
        rows = query_spend(ledger, RecordFilter(), ["day", "team"], NAMES).rows
    query = """
        SELECT to_char(time AT TIME ZONE 'UTC', 'YYYY-MM-DD'), team_digest,
            sum(cost_usd), sum(pending_usd), sum(input_tokens)
        FROM payonce_spend WHERE state IN ('settled', 'pending') GROUP BY 1, 2
    """
    actual = {
        (day, team): [amount or 0 for amount in sums]
        for day, team, *sums in postgres.execute_query(url, query)
    }
    assert actual == {
        row.group: [Decimal(x or 0) for x in (row.cost_usd, row.pending_usd, row.input_tokens)]
        for row in rows
    }


@pytest.mark.slow
@pytest.mark.anyio
async def test_spend_view_has_names_without_redis(postgres, tmp_path):
    url = postgres.create_database()

    async def authorize(request):
        return Identity("acme", team="search", tags=["nightly"])

    app = AppHarness(tmp_path, ledger=url, authorize=authorize, auth=None)
    headers = {"X-PayOnce-Session": "run-1"}
    await app.post(build_one_dollar_request(), headers=headers)
    close_all()
    query = "SELECT team_name, session_name, tags, cost_usd FROM payonce_spend"
    assert postgres.execute_query(url, query) == [
        ("search", "run-1", ["nightly"], Decimal("0.005"))
    ]
