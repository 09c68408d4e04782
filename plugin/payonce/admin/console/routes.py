"""The admin routes that only the console needs. They serve its page, and are no public API."""

from datetime import UTC, datetime
from functools import partial

import msgspec
from starlette.requests import Request

from payonce.admin.budgets import preview_rule
from payonce.admin.cache import preview_purge, purge_by_body
from payonce.admin.console.page import PAGE_PATH
from payonce.admin.console.pending import (
    PendingAttemptLister,
    list_pending,
    preview_release,
    release_attempts,
)
from payonce.admin.console.process import ConsoleQuery, QueryKind, QueryProcess
from payonce.admin.console.result_cache import EncryptedMetadata, QueryResultCache
from payonce.admin.console.view import VIEW_PARAMETERS, parse_bounds, parse_filters
from payonce.admin.requests import AdminRequestError, AdminRoute, decode_body, parse_integer
from payonce.config.settings import MAX_TTL
from payonce.formats.values import Json
from payonce.runtime.runtime import Runtime

_MAX_AGE = 8
# Advice replays every request, and changes slowly.
_ADVICE_MAX_AGE = 120
_MAX_PAGE_SIZE = 100


class _TypedFilter(msgspec.Struct, forbid_unknown_fields=True):
    """Sent in a body: `text` may be an API key, and access logs contain query strings."""

    level: str
    text: str


def build_console_routes() -> dict[str, dict[str, AdminRoute]]:
    # Each cache has its own child process, so a slow advice query never delays the other queries.
    results = QueryResultCache(_MAX_AGE)
    advice_results = QueryResultCache(_ADVICE_MAX_AGE)

    def build_query_route(kind: QueryKind, *parameter_names: str) -> dict[str, AdminRoute]:
        handler = partial(_poll_query, kind, advice_results if kind == "advice" else results)
        return {"GET": AdminRoute(handler, "refresh", *parameter_names)}

    routes = {
        "session": {"GET": AdminRoute(_get_session)},
        "overview": build_query_route("overview", *VIEW_PARAMETERS),
        "advice": build_query_route("advice", *VIEW_PARAMETERS),
        "requests": build_query_route("requests", *VIEW_PARAMETERS, "offset", "limit"),
        "explanation": build_query_route("explanation", "request"),
        "refusals": build_query_route("refusals"),
        "csv": {"GET": AdminRoute(partial(_export_csv, results.process), *VIEW_PARAMETERS, "by")},
        "filter": {
            "POST": AdminRoute(partial(_resolve_filter, results.process), is_read_only=True)
        },
        "pending": {"GET": AdminRoute(partial(list_pending, PendingAttemptLister()))},
        "release": {
            "GET": AdminRoute(preview_release, "cause", "attemptId"),
            "POST": AdminRoute(release_attempts),
        },
        "purge-preview": {"POST": AdminRoute(preview_purge)},
        "purge": {"POST": AdminRoute(purge_by_body)},
        "rule": {"POST": AdminRoute(preview_rule)},
    }
    return {f"{PAGE_PATH}/{name}": methods for name, methods in routes.items()}


async def _get_session(runtime: Runtime, request: Request) -> Json:
    return {
        "mayWrite": request.state.may_write,
        "mode": runtime.settings.mode,
        # Other machines may share the budgets and the cache, but not the ledger.
        "hasLocalLedger": bool(runtime.settings.redis_url) and runtime.settings.ledger == "files",
        "time": runtime.clock(),
        "timezone": runtime.settings.timezone,
        "maxTtlSeconds": MAX_TTL,
    }


async def _poll_query(
    kind: QueryKind, result_cache: QueryResultCache, runtime: Runtime, request: Request
) -> Json:
    query = _build_query(kind, runtime, request)._replace(erasure_time=runtime.erasures.latest_time)
    is_forced = "refresh" in request.query_params
    store = EncryptedMetadata(runtime.store.cache, runtime.digests.secret)
    return await result_cache.get_result(store, query, is_forced=is_forced)


async def _export_csv(process: QueryProcess, runtime: Runtime, request: Request) -> msgspec.Raw:
    return await _run_uncached(process, _build_query("csv", runtime, request))


async def _resolve_filter(process: QueryProcess, runtime: Runtime, request: Request) -> msgspec.Raw:
    typed = await decode_body(request, _TypedFilter)
    query = _build_query("filter", runtime, request)._replace(filters={typed.level: typed.text})
    return await _run_uncached(process, query)


async def _run_uncached(process: QueryProcess, query: ConsoleQuery) -> msgspec.Raw:
    result = await process.run_query(query)
    if result.error:
        raise AdminRequestError(result.error)
    return msgspec.Raw(result.data)


def _build_query(kind: QueryKind, runtime: Runtime, request: Request) -> ConsoleQuery:
    settings = runtime.settings
    parameters = request.query_params
    if settings.ledger == "stdout":
        raise AdminRequestError(
            "With PAYONCE_LEDGER=stdout there is no ledger for the console to read."
        )
    if kind == "explanation":
        return ConsoleQuery(kind, settings, request_id=parameters.get("request", "").strip())
    if kind == "refusals":
        hour = datetime.fromtimestamp(runtime.clock(), UTC).strftime("%Y-%m-%dT%H")
        return ConsoleQuery(kind, settings, current_hour=hour)
    return ConsoleQuery(
        kind,
        settings,
        *parse_bounds(parameters, runtime.clock(), settings.timezone),
        filters=parse_filters(parameters),
        by=parameters.get("by"),
        offset=parse_integer(request, "offset", 0),
        limit=min(parse_integer(request, "limit", _MAX_PAGE_SIZE), _MAX_PAGE_SIZE),
    )
