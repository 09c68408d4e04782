"""Points Codex and Claude Code at a run. Their config files override the base URL variables."""

import json
import os
import re
import shlex
import shutil
import sys
import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from starlette.types import Scope

from payonce.cache.headers import get_header
from payonce.formats.values import Json, as_dict, as_str
from payonce.sidecar.run.providers import (
    ANTHROPIC,
    HEADER_TOKEN_SEGMENT,
    OPENAI,
    TOKEN_HEADER,
    TOKEN_VARIABLE,
    ProviderRoute,
    find_keys,
    read_config,
)
from payonce.utils.identifiers import hash_sha256

# The exit status of `wrapper.py` with which the agent runs without the launcher's options.
# With 0 it runs with them, and with any other status it does not run.
OTHER_UPSTREAM_STATUS = 3
_CHATGPT_URL = "https://chatgpt.com/backend-api/codex"
_PACKAGE_RUNNERS = ("bunx", "node", "npx", "pnpx")
_CODEX_CONFIG_OPTIONS = ("-c", "--config")
# An enclosing run sets these to its own routes, through which a nested run's calls must pass.
_CODEX_URL_VARIABLE = "_PAYONCE_RUN_CODEX_URL"
_CLAUDE_URL_VARIABLE = "_PAYONCE_RUN_CLAUDE_URL"


class AgentLauncher(NamedTuple):
    program: str
    route: ProviderRoute
    # Identifies the upstream that the agent's own config and options select.
    upstream: str
    # Gets the listener's origin and the command's environment. The result contains no token.
    build_options: Callable[[str, Mapping[str, str]], list[str]]
    # The user's options that `build_options` overrides, and so must follow.
    overridden_options: tuple[str, ...]


class _CodexRoute(ProviderRoute):
    """Codex's built-in provider. OPENAI_BASE_URL gets only OPENAI_API_KEY.

    Codex itself ignores that URL, and sends any other key to ChatGPT or to OpenAI.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        url = environment.get("OPENAI_BASE_URL", "").strip() or OPENAI.default_url
        super().__init__("codex", OPENAI, url, "OPENAI_BASE_URL")
        self._allowed_keys = {environment.get("OPENAI_API_KEY", "")}
        self._chatgpt_route = ProviderRoute(self.prefix, OPENAI, _CHATGPT_URL, "")
        self._openai_route = ProviderRoute(self.prefix, OPENAI, OPENAI.default_url, "")

    async def select_upstream(self, scope: Scope) -> ProviderRoute:
        if get_header(scope["headers"], b"chatgpt-account-id"):
            return self._chatgpt_route
        return self if find_keys(scope) <= self._allowed_keys else self._openai_route


def create_launchers(
    command: Sequence[str], environment: Mapping[str, str], directory: Path
) -> list[AgentLauncher]:
    """Return a launcher for each agent that is `command` or is on PATH, and that needs options."""
    launchers = []
    for program, create in _LAUNCHER_FACTORIES.items():
        start = _find_arguments_start(command, program)
        if start or shutil.which(program, path=environment.get("PATH")):
            launchers.append(create(command[start:] if start else (), environment, directory))
    return [launcher for launcher in launchers if launcher]


def apply_launchers(
    launchers: Sequence[AgentLauncher],
    command: Sequence[str],
    environment: dict[str, str],
    origin: str,
    directory: Path,
    refusal_log: Path | None,
) -> list[str]:
    """Return `command` with its agent's options. Wrappers on PATH add them for its subprocesses.

    With `refusal_log`, a wrapper refuses an agent that selects another upstream, and logs it there.
    """
    arguments, search_path = list(command), environment.get("PATH", os.defpath)
    for program in _LAUNCHER_FACTORIES:
        launcher = next((each for each in launchers if each.program == program), None)
        options = launcher.build_options(origin, environment) if launcher else []
        if launcher and (start := _find_arguments_start(command, program)):
            overridden = find_options(command[start:], launcher.overridden_options)
            index = start + max(overridden, default=-1) + 1
            arguments[index:index] = options
        if (launcher or refusal_log) and (executable := shutil.which(program, path=search_path)):
            digest = hash_sha256(launcher.upstream if launcher else "")
            check_arguments = [digest, str(refusal_log or ""), program]
            wrapper = directory / "bin" / program
            wrapper.parent.mkdir(exist_ok=True)
            wrapper.write_text(_build_wrapper_script(check_arguments, Path(executable), options))
            wrapper.chmod(0o700)
            environment["PATH"] = f"{wrapper.parent}{os.pathsep}{search_path}"
    return arguments


def _build_wrapper_script(check_arguments: list[str], executable: Path, options: list[str]) -> str:
    check = [sys.executable, "-P", "-m", "payonce.sidecar.run.wrapper", *check_arguments]
    program = shlex.quote(str(executable.absolute()))
    return (
        f'#!/bin/sh\n{shlex.join(check)} "$@" && exec {program} {shlex.join(options)} "$@"\n'
        f'[ $? = {OTHER_UPSTREAM_STATUS} ] && exec {program} "$@"\n'
    )


def _create_codex_launcher(
    arguments: Sequence[str], environment: Mapping[str, str], directory: Path
) -> AgentLauncher | None:
    home = _get_config_directory(environment, "CODEX_HOME", ".codex")
    config = _load_codex_config(home, arguments)
    name = as_str(config.get("model_provider")) or "openai"
    url = as_str(as_dict(as_dict(config.get("model_providers")).get(name)).get("base_url"))
    fields: Json = {f"env_http_headers.{TOKEN_HEADER}": TOKEN_VARIABLE}
    if "--oss" in arguments or not (url or name == "openai"):
        # A built-in provider other than OpenAI, such as a local model server.
        return None
    if name == "openai":
        # The built-in provider accepts no headers, so an equivalent one replaces it.
        name = "payonce"
        url = as_str(config.get("openai_base_url"))
        fields["name"] = "OpenAI"
        has_login = (home / "auth.json").exists() or "cli_auth_credentials_store" in config
        if has_login or environment.get("CODEX_API_KEY") or not environment.get("OPENAI_API_KEY"):
            fields["requires_openai_auth"] = True
        else:
            fields["env_key"] = "OPENAI_API_KEY"
    if route_url := environment.get(_CODEX_URL_VARIABLE, url):
        route = ProviderRoute("codex", OPENAI, route_url, "Codex's URL")
    else:
        route = _CodexRoute(environment)
    route.variables.append(_CODEX_URL_VARIABLE)

    def build_options(origin: str, _: Mapping[str, str]) -> list[str]:
        values = fields | {"base_url": f"{origin}/{HEADER_TOKEN_SEGMENT}{route.base_path}"}
        overrides = {f"model_providers.{name}.{key}": value for key, value in values.items()}
        overrides["model_provider"] = name
        return [f"--config={key}={json.dumps(value)}" for key, value in overrides.items()]

    return AgentLauncher("codex", route, f"{name} {url}", build_options, _CODEX_CONFIG_OPTIONS)


def _load_codex_config(home: Path, arguments: Sequence[str]) -> Json:
    """Merge config.toml, the selected profile and the `--config` options."""
    config = read_config(home / "config.toml", tomllib.loads)
    profiles = find_options(arguments, ("-p", "--profile")).values()
    if profile := [as_str(config.get("profile")), *profiles][-1]:
        config = _merge_configs(config, as_dict(as_dict(config.get("profiles")).get(profile)))
        config = _merge_configs(config, read_config(home / f"{profile}.config.toml", tomllib.loads))
    for override in find_options(arguments, _CODEX_CONFIG_OPTIONS).values():
        key, _, value = override.partition("=")
        # Codex reads a value that is not TOML as a string.
        for line in (override, f"{key}={json.dumps(value.strip())}"):
            with suppress(tomllib.TOMLDecodeError):
                config = _merge_configs(config, tomllib.loads(line))
                break
    return config


def _create_claude_launcher(
    arguments: Sequence[str], environment: Mapping[str, str], directory: Path
) -> AgentLauncher | None:
    """CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST would disable a stored login and `apiKeyHelper` too."""
    home = _get_config_directory(environment, "CLAUDE_CONFIG_DIR", ".claude")
    option_settings: Json = {}
    for value in find_options(arguments, ("--settings",)).values():
        with suppress(ValueError, OSError):
            is_json = value.lstrip().startswith("{")
            option_settings = as_dict(json.loads(value if is_json else Path(value).read_text()))
    settings: Json = {}
    for path in (home / "settings.json", ".claude/settings.json", ".claude/settings.local.json"):
        settings = _merge_configs(settings, read_config(Path(path), json.loads))
    settings = _merge_configs(settings, option_settings)
    if not (url := as_str(as_dict(settings.get("env")).get("ANTHROPIC_BASE_URL"))):
        return None
    source = "ANTHROPIC_BASE_URL in Claude Code's settings"
    route = ProviderRoute("claude", ANTHROPIC, environment.get(_CLAUDE_URL_VARIABLE, url), source)
    route.variables.append(_CLAUDE_URL_VARIABLE)

    def build_options(_: str, command_environment: Mapping[str, str]) -> list[str]:
        override = {"env": {"ANTHROPIC_BASE_URL": command_environment[_CLAUDE_URL_VARIABLE]}}
        path = directory / "claude-settings.json"
        path.write_text(json.dumps(_merge_configs(option_settings, override)))
        return ["--settings", str(path)]

    return AgentLauncher("claude", route, url, build_options, ("--settings",))


_LAUNCHER_FACTORIES = {"codex": _create_codex_launcher, "claude": _create_claude_launcher}


def _find_arguments_start(command: Sequence[str], program: str) -> int | None:
    """Return the index after the name of `program`, if `command` runs it directly or as by npx."""
    index = 0
    if Path(command[0]).name in _PACKAGE_RUNNERS:
        index = next((i for i, each in enumerate(command) if i and not each.startswith("-")), 0)
    is_program = re.fullmatch(rf"{program}(-code)?(\.js|@.+)?", Path(command[index]).name)
    return index + 1 if is_program else None


def find_options(arguments: Sequence[str], names: Sequence[str]) -> dict[int, str]:
    """Return each value of the option with one of `names`, by the index of its argument."""
    values = {}
    for index, argument in enumerate(takewhile("--".__ne__, arguments)):
        name, separator, value = argument.partition("=")
        if index and arguments[index - 1] in names:
            values[index] = argument
        elif separator and name in names:
            values[index] = value
    return values


def _get_config_directory(environment: Mapping[str, str], variable: str, name: str) -> Path:
    return Path(environment.get(variable) or Path(environment.get("HOME", ""), name))


def _merge_configs(config: Json, overrides: Json) -> Json:
    return config | {
        key: _merge_configs(as_dict(config.get(key)), value) if isinstance(value, dict) else value
        for key, value in overrides.items()
    }
