"""The console's ledger queries. Only its child process imports this."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from payonce.admin.console.process import ConsoleQuery
from payonce.formats.values import Json
from payonce.ledger.periods import PeriodReader, is_file_before
from payonce.ledger.reader import LedgerSource, list_ledger_files
from payonce.ledger.records import RequestRecord
from payonce.ledger.sources import get_ledger_sources
from payonce.reports.advice import compute_advice
from payonce.reports.explanation import RequestExplanation, explain_request
from payonce.reports.ledger import LedgerView, open_ledger
from payonce.reports.name_lookup import UnknownNameError, apply_filters
from payonce.reports.names import NameDirectory, read_name_directory
from payonce.reports.overview import build_overview
from payonce.reports.pages.chargeback import render_chargeback_csv
from payonce.reports.pages.requests import render_requests_csv
from payonce.reports.refusals import BudgetRefusals, query_refusals
from payonce.reports.requests import RequestList, list_requests
from payonce.reports.selection import RecordFilter
from payonce.reports.spend import GROUPS, query_spend
from payonce.tenants.names import StoredName

_GROUPS = tuple(group for group in GROUPS if group not in ("day", "hour"))
_MAX_ROWS = 100
# This process shares the proxy's memory limit, and keeps these requests in memory.
_MAX_REPLAYED = 250_000
_MAX_EXPORTED = 50_000


def read_overview(query: ConsoleQuery) -> Json:
    with _open_selection(query) as (ledger, selection, names):
        overview = build_overview(ledger, selection, _GROUPS, names)
    return {
        **msgspec.structs.asdict(overview),
        "by": {group: rows[:_MAX_ROWS] for group, rows in overview.by.items()},
        "unlisted": {group: len(rows[_MAX_ROWS:]) for group, rows in overview.by.items()},
    }


def read_requests(query: ConsoleQuery) -> RequestList:
    with _open_selection(query, is_lookup=True) as (ledger, selection, names):
        return list_requests(ledger, selection, names, query.limit, query.offset)


def read_explanation(query: ConsoleQuery) -> RequestExplanation:
    with _open_selection(query, is_lookup=True) as (ledger, selection, names):
        return explain_request(ledger, query.request_id, names, selection.timezone)


def read_refusals(query: ConsoleQuery) -> list[BudgetRefusals]:
    with open_ledger(query.settings, threads=1, is_lookup=True) as ledger:
        return query_refusals(ledger, query.current_hour)


def resolve_filter(query: ConsoleQuery) -> str:
    """Return a value that selects the same records as the one filter, and is never an API key."""
    if "request" in query.filters:
        by_id = query._replace(filters={}, request_id=query.filters["request"])
        return read_explanation(by_id).request.request_id
    with _open_selection(query, is_lookup=True) as (ledger, selection, names):
        ((level, text),) = query.filters.items()
        digests = selection.tenant_digests or selection.digests.get(level)
        if not digests:
            return text
        stored_names = names.get_level_names(level)
        matched = {digest: stored_names[digest] for digest in digests if digest in stored_names}
        # No one digest selects all the callers that share an alias or a key's last characters.
        shared = [digest for digest, name in matched.items() if text.casefold() in _fold_name(name)]
        if len(shared) > 1:
            return text
        for digest in [*matched, *digests]:
            with suppress(UnknownNameError):
                apply_filters(selection, {level: digest}, ledger.sql, names)
                return digest
        raise UnknownNameError(f"no {level} of that name is in the ledger")


def export_csv(query: ConsoleQuery) -> Json:
    if query.by is None:
        requests = read_requests(query._replace(limit=_MAX_EXPORTED, offset=0))
        omitted_count = requests.request_count - len(requests.rows)
        return {"csv": render_requests_csv(requests), "omittedCount": omitted_count}
    if query.by not in GROUPS:
        raise UnknownNameError(f"by must be one of {', '.join(GROUPS)}")
    with _open_selection(query) as (ledger, selection, names):
        breakdown = query_spend(ledger, selection, [query.by], names)
    return {"csv": render_chargeback_csv(breakdown), "omittedCount": 0}


def read_advice(query: ConsoleQuery) -> Json:
    """`since` is set where the range has too many requests, and only the latest were replayed."""
    replay_start = _find_replay_start(query)
    advice = compute_advice(query.settings, replay_start or query.since, query.until)
    return {**msgspec.structs.asdict(advice), "since": replay_start}


QUERY_FUNCTIONS = {
    "overview": read_overview,
    "requests": read_requests,
    "explanation": read_explanation,
    "refusals": read_refusals,
    "csv": export_csv,
    "filter": resolve_filter,
    "advice": read_advice,
}


@contextmanager
def _open_selection(
    query: ConsoleQuery, *, is_lookup: bool = False
) -> Iterator[tuple[LedgerView, RecordFilter, NameDirectory]]:
    names = read_name_directory(query.settings)
    period = RecordFilter(query.since, query.until, timezone=query.settings.timezone)
    with open_ledger(query.settings, threads=1, is_lookup=is_lookup) as ledger:
        yield ledger, apply_filters(period, query.filters, ledger.sql, names), names


def _fold_name(name: StoredName) -> tuple[str, str]:
    return name.id.casefold(), name.display_name.casefold()


def _find_replay_start(query: ConsoleQuery) -> str | None:
    counts_by_minute: Counter[str] = Counter()
    start = None
    for source in _sort_latest_first(get_ledger_sources(query.settings)):
        if start and isinstance(source, Path) and is_file_before(source, start):
            continue
        for record in PeriodReader([source], query.since, query.until).scan():
            if type(record) is RequestRecord:
                counts_by_minute[record.time[:16]] += 1
        start = _find_cutoff(counts_by_minute)
    return start


def _sort_latest_first(sources: list[LedgerSource]) -> list[LedgerSource]:
    """A file's name starts with its day."""
    directories = [source for source in sources if isinstance(source, Path)]
    others = [source for source in sources if not isinstance(source, Path)]
    return [*others, *reversed(list_ledger_files(directories))]


def _find_cutoff(counts_by_minute: Counter[str]) -> str | None:
    start = None
    request_count = 0
    for minute in sorted(counts_by_minute, reverse=True):
        request_count += counts_by_minute[minute]
        if request_count > _MAX_REPLAYED and start is not None:
            return f"{start}:00.000Z"
        start = minute
    return None
