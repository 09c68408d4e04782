"""Resolves the caller from the `UserAPIKeyAuth` object of LiteLLM's authentication."""

import re
from types import SimpleNamespace
from typing import Any

from payonce.formats.clients import parse_metadata_user
from payonce.formats.values import Json, as_dict, as_str
from payonce.litellm.arguments import Kwargs, get_metadata, get_tags
from payonce.litellm.proxy.budget_source import get_limits
from payonce.runtime.runtime import Runtime
from payonce.tenants.callers import Identity, ResolvedCaller
from payonce.utils.identifiers import Level, hash_sha256

_HASHED = re.compile(r"[0-9a-f]{64}")
_HASHED_JWT_PREFIX = "hashed-jwt-"
_HEALTH_CHECK_ACCOUNT = "litellm-internal-health-check"


def get_auth(kwargs: Kwargs) -> Any:
    """Return the auth object in a call's metadata. A client can forge JSON, but not this object."""
    auth = get_metadata(kwargs).get("user_api_key_auth")
    return auth if hasattr(auth, "team_id") else None


def build_queue_auth(kwargs: Kwargs) -> Any:
    """The queue route runs no hooks, but overwrites these metadata fields with its caller's."""
    metadata = as_dict(kwargs.get("metadata"))
    return SimpleNamespace(
        api_key=metadata.get("user_api_key_hash"),
        user_id=metadata.get("user_api_key_user_id"),
        team_id=metadata.get("user_api_key_team_id"),
    )


def is_health_check(auth: Any) -> bool:
    return auth is not None and auth.api_key == _HEALTH_CHECK_ACCOUNT


def get_key_hash(auth: Any) -> str | None:
    key: str | None = auth.api_key or _get_fields(auth).get("token")
    if key and key.startswith(_HASHED_JWT_PREFIX):
        # The token's hash changes at each refresh.
        key = _get_jwt_subject(auth) or key
    if key and not _HASHED.fullmatch(key):
        return hash_sha256(key)
    return key


def _get_jwt_subject(auth: Any) -> str | None:
    """Return `ISSUER#SUBJECT` of the JWT that LiteLLM verified. An issuer URL has no fragment."""
    claims = as_dict(_get_fields(auth).get("jwt_claims"))
    return f"{claims.get('iss', '')}#{claims['sub']}" if claims.get("sub") else None


def resolve_tenant(auth: Any, level: str) -> tuple[str, str] | None:
    """Return the tenant's level and name. If `level` is unset, use the key, then the user."""
    names = {
        "key": _get_jwt_subject(auth) or get_key_hash(auth),
        "user": auth.user_id,
        "team": auth.team_id,
    }
    for candidate in (level, "key", "user"):
        if names[candidate]:
            return candidate, names[candidate]
    return None


def resolve_auxiliary_caller(runtime: Runtime, auth: Any, kwargs: Kwargs) -> ResolvedCaller:
    """For a guardrail's call, a health check or an unknown route. It bypasses the cache."""
    level_and_name = auth and resolve_tenant(auth, runtime.settings.litellm_tenant)
    if not level_and_name:
        return runtime.callers.resolve_caller("litellm", may_reuse=False)
    return resolve_caller(runtime, auth, kwargs, level_and_name[1], may_reuse=False)


def resolve_caller(
    runtime: Runtime, auth: Any, kwargs: Kwargs, tenant: str, *, may_reuse: bool
) -> ResolvedCaller:
    fields = _get_fields(auth)
    key = get_key_hash(auth)
    aliases: dict[Level, str | None] = {
        "key": fields.get("key_alias") or fields.get("key_name"),
        "user": fields.get("user_email"),
        "team": fields.get("team_alias"),
        "org": fields.get("organization_alias"),
    }
    ids: dict[Level, str | None] = {"key": key, "user": auth.user_id, "team": auth.team_id}
    for level, entity_id in ids.items():
        if entity_id == tenant:
            aliases["tenant"] = aliases[level]
    identity = Identity(
        tenant,
        key=key,
        user=auth.user_id,
        team=auth.team_id,
        org=fields.get("org_id"),
        end_user=_get_end_user(fields, kwargs),
        tags=[*_get_assigned_tags(fields), *get_tags(kwargs)],
        aliases=aliases,
    )
    return runtime.callers.resolve_caller(identity, may_reuse=may_reuse, limits=get_limits(auth))


def _get_assigned_tags(auth_fields: Json) -> list[str]:
    """LiteLLM appends these to the request's own tags, where `MAX_TAGS` could drop them."""
    names = ("metadata", "team_metadata", "project_metadata")
    return [tag for name in names for tag in get_tags(as_dict(auth_fields.get(name)))]


def _get_end_user(auth_fields: Json, kwargs: Kwargs) -> Any:
    """LiteLLM copies Anthropic's `metadata.user_id` to `end_user_id`, with any session id in it."""
    end_user = auth_fields.get("end_user_id") or as_str(kwargs.get("user"))
    return parse_metadata_user({"user_id": end_user}) or end_user


def _get_fields(row: object) -> Json:
    return row if isinstance(row, dict) else getattr(row, "__dict__", {})
