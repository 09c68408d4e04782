"""Reads a Router's deployments and builds the upstream target of a call."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from payonce.fallback.target import UpstreamTarget
from payonce.formats.values import Json, as_dict
from payonce.litellm.arguments import (
    ACCOUNT_PARAMS,
    Kwargs,
    get_metadata,
    get_model_override,
    resolve_model,
)
from payonce.litellm.base import get_proxy_server
from payonce.litellm.prices import LIVE_TABLE, get_region
from payonce.litellm.request_body import OUTPUT_LIMIT_FIELDS
from payonce.pricing.entries import is_price_key
from payonce.utils.lru import memoize


def get_proxy_router() -> Any:
    return getattr(get_proxy_server(), "llm_router", None)


def list_deployments(router: Any, group: str | None) -> list[Json]:
    """Return the deployments of `group`, or all deployments if it is None."""
    if not router:
        return []
    # `get_model_list` is deprecated in releases that have `registry`.
    get_deployments = (
        router.registry().deployments if hasattr(router, "registry") else router.get_model_list
    )
    return get_deployments(group) or []


def describe_group(group_deployments: list[Json]) -> list[str]:
    """Return part of the cache key, so that changing a group's models invalidates its entries."""
    params = [deployment["litellm_params"] for deployment in group_deployments]
    return sorted(f"{entry.get('model')} {entry.get('api_base')}" for entry in params)


def build_target(
    router: Any, kwargs: Kwargs, known_deployments: Iterable[Json] = ()
) -> UpstreamTarget:
    """`router` is searched only if the call's deployment is not in `known_deployments`."""
    settings = _get_deployment_settings(router, kwargs, known_deployments)
    configured = _get_price_overrides(settings, kwargs)
    model, provider = resolve_model(kwargs)
    account = tuple(kwargs.get(name) for name in ACCOUNT_PARAMS)
    deployment = kwargs.get("deployment_id")
    other_model = get_model_override(kwargs) or (
        deployment != configured.get("deployment_id") and deployment
    )
    if other_model and other_model != model:
        # The provider and the route decide which model responds, so neither price applies.
        return UpstreamTarget(f"{model} or {other_model}", provider, account)
    priced_model = configured.get("base_model") or model
    region = get_region(kwargs, provider)
    return UpstreamTarget(
        priced_model, provider, account, configured, region=region, table=LIVE_TABLE
    )


def _get_deployment_settings(
    router: Any, kwargs: Kwargs, known_deployments: Iterable[Json]
) -> Json:
    """Return the configuration of the call's deployment, or {} if `router` does not have it."""
    deployment_id = as_dict(kwargs.get("model_info")).get("id")
    if not router or deployment_id is None:
        return {}
    # Search the call's group first, since a Router may have thousands of deployments.
    groups = (get_metadata(kwargs).get("model_group"), None)
    listed = (deployment for group in groups for deployment in list_deployments(router, group))
    for deployment in chain(known_deployments, listed):
        if deployment["model_info"].get("id") == deployment_id:
            return {
                **deployment["model_info"],
                **_select_model_settings(deployment["litellm_params"]),
            }
    return {}


def _get_price_overrides(settings: Json, kwargs: Kwargs) -> Json:
    """In the proxy, `kwargs` may come from a client, so only `settings` can set a price."""
    if not settings and not get_proxy_server():
        settings = {**as_dict(kwargs.get("model_info")), **_select_model_settings(kwargs)}
    return {
        name: value
        for name, value in settings.items()
        if value is not None and _is_price_setting(name)
    }


def _select_model_settings(values: Json) -> Json:
    """Omit output limits: in call arguments they are defaults, not the model's maximum."""
    return {
        name: value
        for name, value in values.items()
        if value is not None and name not in OUTPUT_LIMIT_FIELDS
    }


@memoize(2048)
def _is_price_setting(name: str) -> bool:
    return name in ("base_model", "deployment_id") or is_price_key(name)
