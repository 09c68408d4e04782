"""Reads the model, headers, tenant and credentials from a LiteLLM call's arguments."""

import inspect
import os
from contextlib import suppress
from hashlib import sha256
from typing import Any

import litellm

from payonce.cache.entry import Headers
from payonce.config.header_names import CREDENTIAL_HEADERS
from payonce.formats.values import Json, as_dict, as_str
from payonce.utils.lru import memoize

Kwargs = dict[str, Any]

# Together these identify the provider account.
ACCOUNT_PARAMS = (
    *("api_base", "base_url", "api_key", "organization", "litellm_credential_name", "client_id"),
    *("aws_access_key_id", "aws_role_name", "aws_profile_name", "aws_region_name"),
    *("vertex_project", "vertex_ai_project", "vertex_location", "vertex_ai_location"),
)
# Other authentication parameters. Prefixes cover those that new LiteLLM releases add.
_AUTH_PARAMS = ("api_version", "custom_llm_provider", "client_secret", "tenant_id", "region_name")
_AUTH_PREFIXES = (
    *("aws_", "vertex_", "azure_", "anthropic_", "openai_", "oauth_", "token_exchange_"),
    *("github_copilot_", "chatgpt_"),
)
# The attributes in which an OpenAI SDK client stores its token provider function.
_TOKEN_PROVIDER_ATTRIBUTES = ("_azure_ad_token_provider", "_api_key_provider")


def bind_arguments(function: Any, args: tuple[object, ...], kwargs: Kwargs) -> Kwargs:
    if not args:
        return kwargs
    return dict(zip(_get_positional_names(function), args, strict=False)) | kwargs


@memoize(256)
def _get_positional_names(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    # Some async functions declare only `*args`, which they pass to the sync function.
    sync_function = getattr(litellm, function.__name__.removeprefix("a"), None)
    if names or sync_function is None or not inspect.iscoroutinefunction(function):
        return names
    return _get_positional_names(sync_function)


def get_metadata(kwargs: Kwargs) -> Json:
    """Return LiteLLM's metadata. If `litellm_metadata` is set, `metadata` is for the provider."""
    return as_dict(kwargs.get("litellm_metadata") or kwargs.get("metadata"))


def _merge_headers(kwargs: Kwargs) -> Json:
    provider_headers = as_dict(kwargs.get("provider_specific_header")).get("extra_headers")
    return (
        as_dict(kwargs.get("headers"))
        | as_dict(kwargs.get("extra_headers"))
        | as_dict(provider_headers)
    )


def get_extra_headers(kwargs: Kwargs) -> Headers:
    """Return the headers that the caller adds to the provider request."""
    pairs = _merge_headers(kwargs).items()
    return [(str(name).lower().encode(), str(value).encode()) for name, value in pairs]


def get_tags(kwargs: Kwargs) -> list[str]:
    tags = get_metadata(kwargs).get("tags") or kwargs.get("tags")
    if not isinstance(tags, list):
        return []
    return [tag for tag in tags if isinstance(tag, str)]


def resolve_model(kwargs: Kwargs) -> tuple[str, str | None]:
    base = kwargs.get("api_base") or kwargs.get("base_url")
    return _resolve_provider(
        as_str(kwargs.get("model")), as_str(kwargs.get("custom_llm_provider")), as_str(base)
    )


@memoize(1024)
def _resolve_provider(model: str, provider: str, base: str) -> tuple[str, str | None]:
    # LiteLLM raises the same error to the caller when it makes the call.
    with suppress(Exception):
        model, provider, _, _ = litellm.get_llm_provider(model, provider or None, base or None)
    return model, provider or None


def get_connection_params(kwargs: Kwargs) -> list[str]:
    """Return the caller's server and account parameters. Store only a hash of these secrets."""
    names = (
        *ACCOUNT_PARAMS,
        *_AUTH_PARAMS,
        *sorted(n for n in kwargs if n.startswith(_AUTH_PREFIXES)),
    )
    params = [f"{name}={kwargs[name]}" for name in names if _is_static_value(kwargs.get(name))]
    client = kwargs.get("client")
    base = str(getattr(client, "base_url", litellm.api_base))
    if client is not None:
        params.append(hash_credential(kwargs)[0])
        params += [str(getattr(client, name, None)) for name in ("api_key", "organization")]
    return [*params, base, get_model_alias(kwargs)]


def _is_static_value(value: object) -> bool:
    """Exclude token provider functions, which may be recreated for each call."""
    return bool(value) and not callable(value)


def get_model_alias(kwargs: Kwargs) -> str:
    """Return the entry in `litellm.model_alias_map`, which applies to chat and text completions."""
    return as_str(as_dict(litellm.model_alias_map).get(as_str(kwargs.get("model"))))


def get_tenant(kwargs: Kwargs) -> str | None:
    """Return the tenant that an SDK caller set in the metadata."""
    for metadata in (as_dict(kwargs.get("litellm_metadata")), as_dict(kwargs.get("metadata"))):
        name = metadata.get("payonce_tenant", metadata.get("tenant"))
        if name not in (None, ""):
            return str(name)
    return None


def hash_credential(kwargs: Kwargs) -> tuple[str, bool]:
    """Return a hash of the provider credential, and whether that hash is unique to it."""
    _, provider = resolve_model(kwargs)
    client = getattr(kwargs.get("client"), "__dict__", {})
    secret = (
        kwargs.get("api_key")
        or client.get("_azure_ad_token")
        or getattr(kwargs.get("client"), "api_key", None)
        or kwargs.get("aws_access_key_id")
        or kwargs.get("vertex_credentials")
        or kwargs.get("azure_ad_token")
        or litellm.api_key
        or os.environ.get(f"{provider}_API_KEY".upper())
        or provider
    )
    # A credential header overrides `api_key` in the provider request.
    headers = as_dict(client.get("_custom_headers")) | _merge_headers(kwargs)
    header_credentials = [
        value for name, value in headers.items() if name.lower().encode() in CREDENTIAL_HEADERS
    ]
    # The identity behind a token provider function is unknown.
    has_token_provider = kwargs.get("azure_ad_token_provider") or any(
        map(client.get, _TOKEN_PROVIDER_ATTRIBUTES)
    )
    return sha256(
        "+".join(map(str, (secret, *header_credentials))).encode()
    ).hexdigest(), not has_token_provider


def get_model_override(kwargs: Kwargs) -> str:
    return as_str(as_dict(kwargs.get("extra_body")).get("model"))
