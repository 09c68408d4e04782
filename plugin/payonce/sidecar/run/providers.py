"""The providers that a run serves: their path prefixes, base URL variables and upstreams."""

import os
import re
from base64 import urlsafe_b64decode
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from starlette.types import Scope

from payonce.cache.headers import CREDENTIAL_PARAMETER, get_header, parse_query_parameters
from payonce.config.header_names import CREDENTIAL_HEADERS
from payonce.formats.values import Json, as_dict
from payonce.sidecar.address import UpstreamAddress
from payonce.utils.errors import ConfigError

HOST = "127.0.0.1"
# For a client whose base URL is on its command line, which other users can read. That URL has
# HEADER_TOKEN_SEGMENT in place of the token.
TOKEN_HEADER = "x-payonce-run-token"
HEADER_TOKEN_SEGMENT = "-"
# Its presence also identifies a nested run. Agents hide names with TOKEN from their subprocesses.
TOKEN_VARIABLE = "_PAYONCE_RUN"
UPLOAD_URL_HEADER = b"x-goog-upload-url"
# The scope key for the result of `ProviderRoute.select_upstream`.
UPSTREAM = "payonce.upstream"

_VERSION_SUFFIX = re.compile(r"/v1(beta|alpha)?(/messages)?/*$")
# A browser-style WebSocket has no headers, so OpenAI's SDK sends the key as a subprotocol.
_KEY_SUBPROTOCOL = re.compile(r"openai-insecure-api-key\.([^\s,]+)")
_ENTRA_ISSUER = re.compile(
    rb'"iss": ?"https://(sts\.(windows|chinacloudapi)|login\.(partner\.)?microsoftonline)\.'
)


class ModelProvider(NamedTuple):
    name: str
    default_url: str
    # The first is the one that the provider's own SDKs read.
    url_variables: tuple[str, ...]
    # Matches the start of each key that the provider issues.
    key_pattern: re.Pattern[str]
    version: str
    # The first path segments before which a missing `version` is inserted.
    resources: tuple[str, ...] = ()
    # Clients expect the version in the base URL, and never add it themselves.
    is_version_in_base_url: bool = False

    def insert_version(self, path: str) -> str:
        return self.version + path if path[1:].partition("/")[0] in self.resources else path


OPENAI = ModelProvider(
    "openai",
    "https://api.openai.com/v1",
    ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    re.compile(r"sk-((proj|svcacct|admin|None)-|\w{20}T3BlbkFJ)|ek_"),
    "/v1",
    ("chat", "completions", "embeddings", "models", "responses"),
    is_version_in_base_url=True,
)
ANTHROPIC = ModelProvider(
    "anthropic",
    "https://api.anthropic.com",
    ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
    re.compile("sk-ant-"),
    "/v1",
    ("complete", "files", "messages", "models", "skills"),
)
GEMINI = ModelProvider(
    "gemini",
    "https://generativelanguage.googleapis.com",
    ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_BASE", "GOOGLE_API_BASE_URL"),
    re.compile(r"AIza|AQ\.|ya29\."),
    "/v1beta",
    ("batches", "cachedContents", "files", "interactions", "models", "tunedModels"),
)
PROVIDERS = (OPENAI, ANTHROPIC, GEMINI)


class ProviderRoute(UpstreamAddress):
    """One path prefix of the listener, and its upstream. `source` names the origin of `url`.

    Request paths always include the version, so they do not depend on the upstream's URL.
    """

    def __init__(self, prefix: str, provider: ModelProvider, url: str, source: str) -> None:
        if not provider.is_version_in_base_url:
            url = _VERSION_SUFFIX.sub("", url.strip())
        try:
            super().__init__(url)
        except ConfigError as error:
            raise ConfigError(f"{source}: {error}") from None
        self.prefix = prefix
        self.provider = provider
        self._base_url_suffix = provider.version if provider.is_version_in_base_url else ""
        # The variables that point at this route.
        self.variables: list[str] = []

    async def select_upstream(self, scope: Scope) -> "ProviderRoute":
        """Return the request's upstream. Raises ConfigError if its key may be for another host."""
        return self

    def __str__(self) -> str:
        """Omit the path from logs: in a nested run it contains the outer run's token."""
        return str(self.url.origin())

    @property
    def base_path(self) -> str:
        """The path of the base URL that clients get, after the token."""
        return f"/{self.prefix}{self._base_url_suffix}"

    def build_target(self, scope: Scope) -> bytes:
        raw_path = scope["raw_path"].removeprefix(self._base_url_suffix.encode())
        return super().build_target({"raw_path": raw_path, "query_string": scope["query_string"]})


def find_keys(scope: Scope) -> set[str]:
    values = [value for name, value in scope["headers"] if name in CREDENTIAL_HEADERS]
    parameters = parse_query_parameters(scope["query_string"])
    values += [value for name, value in parameters if name == CREDENTIAL_PARAMETER]
    subprotocols = get_header(scope["headers"], b"sec-websocket-protocol")
    values += [key.encode("latin-1") for key in _KEY_SUBPROTOCOL.findall(subprotocols)]
    return {os.fsdecode(value).removeprefix("Bearer ") for value in values} - {"", "Bearer"}


def is_azure_request(scope: Scope) -> bool:
    """Some OpenAI clients repeat their key in `api-key`. An Entra token is a bearer token."""
    headers = scope["headers"]
    parameters = dict(parse_query_parameters(scope["query_string"]))
    return (
        b"api-version" in parameters
        or b"api-key" in parameters
        or get_header(headers, b"user-agent").startswith("AzureOpenAI/")
        or bool(get_header(headers, b"api-key") and not get_header(headers, b"authorization"))
        or any(map(_is_entra_token, find_keys(scope)))
    )


def _is_entra_token(key: str) -> bool:
    """On a native WebSocket, the issuer of this JWT is the only sign of an Azure client."""
    with suppress(IndexError, ValueError):
        return bool(_ENTRA_ISSUER.search(urlsafe_b64decode(key.split(".")[1] + "==")))
    return False


def read_config(path: Path, parse: Callable[[str], object]) -> Json:
    """A client reports an invalid file itself, and other commands must not fail because of it."""
    try:
        return as_dict(parse(path.read_text()))
    except (OSError, ValueError):
        return {}


def get_upload_path(url: str) -> str:
    """Return the path and query of Gemini's URL for a resumable upload, or an empty string."""
    _, separator, rest = url.partition("/upload/")
    return separator + rest
