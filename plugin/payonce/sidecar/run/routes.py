"""Selects a request's upstream from the environment, dotenv files and Anthropic's profiles.

Each base URL variable points at its own route, which relays to the URL that the client would have
used without the run. A key is refused if that URL is unknown.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cache
from pathlib import Path

from starlette.types import Scope

from payonce.cache.headers import get_header
from payonce.formats.values import as_dict, as_str
from payonce.sidecar.run.dotenv_files import (
    DotenvFile,
    check_default_upstream,
    filter_dotenv_files,
    select_dotenv_file,
)
from payonce.sidecar.run.providers import (
    ANTHROPIC,
    PROVIDERS,
    ModelProvider,
    ProviderRoute,
    find_keys,
    is_azure_request,
    read_config,
)
from payonce.utils.concurrency import run_in_thread
from payonce.utils.errors import ConfigError

# The variable that LiteLLM, LangChain and DSPy read if the first is not set.
_FALLBACK_VARIABLES = {
    "OPENAI_API_BASE": "OPENAI_BASE_URL",
    "ANTHROPIC_API_BASE": "ANTHROPIC_BASE_URL",
}


class _VariableRoute(ProviderRoute):
    """The route for the variable `name`. Its own `url` is the provider's default."""

    def __init__(
        self,
        provider: ModelProvider,
        name: str,
        environment: Mapping[str, str],
        files: Sequence[DotenvFile],
    ) -> None:
        prefix = provider.name if name == provider.url_variables[0] else name.lower()
        super().__init__(prefix, provider, provider.default_url, name)
        self.variables.append(name)
        self._name = name
        self._environment = environment
        self._files = files
        self._get_upstream = cache(lambda url, source: ProviderRoute(prefix, provider, url, source))
        self._upstreams_by_token: dict[str, ProviderRoute] = {}
        if url := environment.get(name, "").strip():
            # An invalid URL in the environment prevents the command from starting.
            self._get_upstream(url, name)

    async def select_upstream(self, scope: Scope) -> ProviderRoute:
        name, keys = self._name, find_keys(scope)
        try:
            upstream = self._find_upstream(name, keys)
            if not upstream and name in _FALLBACK_VARIABLES:
                upstream = self._find_upstream(_FALLBACK_VARIABLES[name], keys)
            elif not upstream and name == "ANTHROPIC_BASE_URL":
                upstream = await self._find_profile_upstream(scope)
            elif not upstream and name == "OPENAI_BASE_URL" and not is_azure_request(scope):
                upstream = self._find_litellm_upstream(scope, keys)
            if not upstream:
                check_default_upstream(self._files, self.provider, keys)
        except ConfigError as error:
            message = (
                f"{error}. Set {name} in the environment of payonce run to choose the upstream."
            )
            raise ConfigError(message) from None
        if not upstream and self.provider.name == "openai" and is_azure_request(scope):
            raise ConfigError(
                f"This request is for Azure, but its client read the {name} of payonce run. Pass"
                f" baseURL to AzureOpenAI, or set {name} to"
                " https://RESOURCE.openai.azure.com/openai in the environment of payonce run."
            )
        return upstream or self

    def _find_upstream(self, name: str, keys: Set[str]) -> ProviderRoute | None:
        if url := self._environment.get(name, "").strip():
            return self._get_upstream(url, name)
        files = filter_dotenv_files(self._files, self._environment, keys)
        if file := select_dotenv_file(files, self.provider, name, keys):
            url = file.get_url(name)
            if file.kind != "loaded" and url.rstrip("/") == self.provider.default_url:
                check_default_upstream(self._files, self.provider, keys)
            return self._get_upstream(url, f"{name} in {file.path}")
        return None

    def _find_litellm_upstream(self, scope: Scope, keys: Set[str]) -> ProviderRoute | None:
        """Without OPENAI_BASE_URL, LiteLLM calls OPENAI_API_BASE, and OpenAI's SDK calls OpenAI.

        LiteLLM mostly sends its requests through that SDK, so the client's headers are not proof:
        the key's issuer must agree with them.
        """
        headers = scope["headers"]
        is_litellm = get_header(headers, b"user-agent").lower().startswith(("litellm/", "dspy/"))
        may_be_litellm = is_litellm or get_header(headers, b"x-stainless-raw-response") == "true"
        has_openai_key = any(map(self.provider.key_pattern.match, keys))
        if has_openai_key and not may_be_litellm:
            return None
        upstream = self._find_upstream("OPENAI_API_BASE", keys)
        is_certain = is_litellm or not keys or (may_be_litellm and not has_openai_key)
        if upstream and upstream.url != self.url and not is_certain:
            raise ConfigError("Only OPENAI_API_BASE is set, and this client may not read it")
        return upstream

    async def _find_profile_upstream(self, scope: Scope) -> ProviderRoute | None:
        """Code can select any profile of Anthropic's SDK, so the OAuth token identifies it."""
        token = _get_oauth_token(scope)
        if token and token not in self._upstreams_by_token:
            is_claude_code = get_header(scope["headers"], b"user-agent").startswith("claude-")
            upstream = await run_in_thread(self._resolve_profile, token, is_claude_code)
            self._upstreams_by_token[token] = upstream
        return self._upstreams_by_token.get(token)

    def _resolve_profile(self, token: str, is_claude_code: bool) -> ProviderRoute:
        """The profiles are read for each new token, since the SDK refreshes them."""
        has_custom_url = False
        for path, url, profile_token in _iter_profiles(self._environment):
            if profile_token == token:
                return self._get_upstream(url, f"base_url in {path}")
            has_custom_url |= url.rstrip("/") != ANTHROPIC.default_url
        if ANTHROPIC.key_pattern.match(token) and (is_claude_code or not has_custom_url):
            return self
        raise ConfigError("No Anthropic profile has this OAuth token, so its upstream is unknown")


def build_routes(
    environment: Mapping[str, str], files: Sequence[DotenvFile]
) -> list[ProviderRoute]:
    return [
        _VariableRoute(provider, name, environment, files)
        for provider in PROVIDERS
        for name in provider.url_variables
    ]


def _get_oauth_token(scope: Scope) -> str:
    headers = scope["headers"]
    is_oauth = "oauth-" in get_header(headers, b"anthropic-beta")
    return get_header(headers, b"authorization").removeprefix("Bearer ") if is_oauth else ""


def _iter_profiles(environment: Mapping[str, str]) -> Iterator[tuple[Path, str, str]]:
    """Yield the path, base URL and access token of each profile."""
    # Only the JavaScript SDK reads XDG_CONFIG_HOME.
    directories = [
        Path(environment[name], subdirectory)
        for name, subdirectory in (
            ("ANTHROPIC_CONFIG_DIR", ""),
            ("XDG_CONFIG_HOME", "anthropic"),
            ("HOME", ".config/anthropic"),
        )
        if environment.get(name)
    ]
    for directory in directories:
        for path in sorted(directory.glob("configs/*.json")):
            config = read_config(path, json.loads)
            override = as_str(as_dict(config.get("authentication")).get("credentials_path"))
            credentials_path = os.path.expanduser(override or directory / "credentials" / path.name)
            token = as_str(read_config(Path(credentials_path), json.loads).get("access_token"))
            yield path, as_str(config.get("base_url")) or ANTHROPIC.default_url, token
