"""The admin routes that read, configure and purge the cache."""

from contextlib import suppress
from functools import partial
from typing import Annotated

import msgspec
from starlette.requests import Request

from payonce.admin.requests import (
    AdminRequestError,
    AdminRoute,
    decode_body,
    parse_parameters,
    record_changes,
)
from payonce.audit.records import AuditChange
from payonce.config.settings import AUTH_REQUIRED_MESSAGE, MAX_TTL
from payonce.formats import API_FORMATS
from payonce.formats.values import Json
from payonce.runtime.maintenance import TICK_SECONDS
from payonce.runtime.runtime import Runtime
from payonce.tenants.names import ELLIPSIS
from payonce.utils.concurrency import run_in_thread, run_sync, sleep
from payonce.utils.errors import StoreError
from payonce.utils.log import log

_PATH = "/api/config/cache/response"
_PURGE_FILTERS = ("serviceType", "model", "tenant")
_SERVICES = sorted({api_format.service for api_format in API_FORMATS.values()})
_NonBlank = Annotated[str, msgspec.Meta(pattern=r"\S")]


class _CacheConfigUpdate(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    enabled: bool | msgspec.UnsetType = msgspec.UNSET
    skip_streaming: bool | msgspec.UnsetType = msgspec.UNSET
    only_deterministic: bool | msgspec.UnsetType = msgspec.UNSET
    ttl: Annotated[int, msgspec.Meta(ge=1, le=MAX_TTL)] | msgspec.UnsetType = msgspec.field(
        default=msgspec.UNSET, name="ttlSeconds"
    )


class _PurgeFilter(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    service_type: _NonBlank | None = None
    model: _NonBlank | None = None
    tenant: _NonBlank | None = None


def build_cache_routes(*, can_cache: bool) -> dict[str, dict[str, AdminRoute]]:
    return {
        _PATH: {
            "GET": AdminRoute(_get_status),
            "DELETE": AdminRoute(_purge_by_query, *_PURGE_FILTERS),
        },
        f"{_PATH}/config": {"PUT": AdminRoute(partial(_update_config, can_cache))},
    }


async def _update_config(can_cache: bool, runtime: Runtime, request: Request) -> Json:
    fields = msgspec.structs.asdict(await decode_body(request, _CacheConfigUpdate))
    change = {name: value for name, value in fields.items() if value is not msgspec.UNSET}
    if not change:
        raise AdminRequestError(
            f"give any of {', '.join(_CacheConfigUpdate.__struct_encode_fields__)}"
        )
    if change.get("enabled") and not can_cache:
        raise AdminRequestError(AUTH_REQUIRED_MESSAGE)
    # Another worker may have changed the config since the last maintenance tick.
    await runtime.cache_config.update_config({})
    previous = runtime.cache_config.current
    await runtime.cache_config.update_config({name: int(value) for name, value in change.items()})
    log.warning("payonce cache config changed: %s", change)
    old = {name: type(value)(getattr(previous, name)) for name, value in change.items()}
    await record_changes(runtime, request, AuditChange(action="config", old=old, new=change))
    return await _get_status(runtime, request)


async def _get_status(runtime: Runtime, request: Request) -> Json:
    counts = await _read_counts(runtime)
    config = runtime.cache_config.current
    hits = counts.get("hit", 0)
    misses = counts.get("miss", 0)
    joins = counts.get("joined", 0)
    await runtime.read_gauges()
    return {
        "enabled": bool(config.enabled),
        "ttlSeconds": int(config.ttl),
        "maxSize": runtime.settings.cache_max_size,
        "size": runtime.counters.gauges.get("size"),
        "skipStreaming": bool(config.skip_streaming),
        "onlyDeterministic": bool(config.only_deterministic),
        "hits": hits,
        "misses": misses,
        "joins": joins,
        "hitRatio": hits / (hits + misses + joins) if hits + misses + joins else None,
    }


async def preview_purge(runtime: Runtime, request: Request) -> Json:
    purge_filter = await decode_body(request, _PurgeFilter)
    return {"count": await _run_purge(runtime, request, purge_filter, dry_run=True)}


async def purge_by_body(runtime: Runtime, request: Request) -> Json:
    """For the console: a tenant may be an API key, and access logs contain query strings."""
    purge_filter = await decode_body(request, _PurgeFilter)
    return {"deleted": await _run_purge(runtime, request, purge_filter, dry_run=False)}


async def _purge_by_query(runtime: Runtime, request: Request) -> Json:
    purge_filter = _PurgeFilter(*parse_parameters(request, *_PURGE_FILTERS))
    # Filters sent in a body would otherwise be ignored, and everything purged.
    if await anext(request.stream(), b""):
        raise AdminRequestError("filters go in the query string, not in a body")
    return {"deleted": await _run_purge(runtime, request, purge_filter, dry_run=False)}


async def _run_purge(
    runtime: Runtime, request: Request, purge_filter: _PurgeFilter, *, dry_run: bool
) -> int:
    service, model, tenant = msgspec.structs.astuple(purge_filter)
    service = service and service.lower()
    if service not in (None, *_SERVICES):
        raise AdminRequestError(f"serviceType must be one of {', '.join(_SERVICES)}")
    digests = (
        (None,) if tenant is None else await run_in_thread(_find_tenant_digests, runtime, tenant)
    )
    cache = runtime.store.cache
    count = sum([await cache.purge(service, model, each, dry_run=dry_run) for each in set(digests)])
    if not dry_run:
        log.warning("payonce purged %d cache entries", count)
        filters = {"service": service, "model": model, "per": tenant and "tenant"}
        change = AuditChange(
            action="purge",
            target={name: value for name, value in filters.items() if value},
            digests=tuple(filter(None, digests)),
            old={"entries": count},
            new={"entries": 0},
        )
        await record_changes(runtime, request, change)
    return count


def _find_tenant_digests(runtime: Runtime, name: str) -> tuple[str, ...]:
    """Match `name` also against display names: an alias, or a key's last characters."""
    # Flush this worker's new names. A purge must still work if the store is full.
    with suppress(StoreError):
        runtime.callers.run_maintenance()
    name_variants = (name, name.replace("...", ELLIPSIS))
    displayed = run_sync(runtime.store.names.find_names("tenant", (), name_variants))
    return (*runtime.digests.get_tenant_digests(name), *displayed)


async def _read_counts(runtime: Runtime) -> dict[str, int]:
    """Flush this worker's counts, and return the totals of all workers."""
    await run_in_thread(lambda: run_sync(runtime.cache_config.publish_counts()))
    state = await runtime.cache_config.update_config({})
    # Other workers that share the Redis report on their next maintenance tick.
    if state.workers > 1:
        await sleep(TICK_SECONDS * 1.75)
        state = await runtime.cache_config.update_config({})
    return state.counts
