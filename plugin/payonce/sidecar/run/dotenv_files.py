"""Reads the dotenv files that a command may load, and finds the one that has a request's URL."""

import logging
import os
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Literal, NamedTuple

from dotenv import dotenv_values
from dotenv.main import resolve_variables

from payonce.sidecar.run.agents import find_options
from payonce.sidecar.run.providers import ModelProvider
from payonce.utils.errors import ConfigError

# These load each `--env-file` that precedes the script, and give precedence to the last.
_RUNTIMES = ("bun", "deno", "node", "tsx", "uv")
_TEMPLATE_NAMES = {"example", "sample", "template", "dist"}


class DotenvFile(NamedTuple):
    path: str
    # Not interpolated, since an untrusted file could obtain any value from the environment.
    values: dict[str, str]
    # "loaded": the command is known to load it. "named": its arguments or environment name it.
    # "local" and "base": `.env.local` and `.env`. "other": a file such as `.env.production`.
    kind: Literal["loaded", "named", "local", "base", "other"]

    def has_keys(self, keys: Set[str]) -> bool:
        return keys <= {*self.values.values()}

    def get_url(self, name: str) -> str:
        url = Template(self.values[name]).safe_substitute(self.values)
        if "${" in url:
            raise ConfigError(f"{name} in {self.path}: expected only variables that the file sets")
        return url

    def interpolate_values(self) -> dict[str, str]:
        values = resolve_variables(self.values.items(), override=True)
        return {name: value for name, value in values.items() if value}


def read_dotenv_files(command: Sequence[str], environment: Mapping[str, str]) -> list[DotenvFile]:
    """Read each `--env-file`, and the files in this directory and beside the nearest `.env`.

    The result is in order of precedence.
    """
    logging.getLogger("dotenv.main").setLevel(logging.ERROR)
    options = find_options(command, ("--env-file", "--env-file-if-exists"))
    script_index = _find_script_index(command, options.keys())
    candidates = [
        DotenvFile(path, {}, "loaded" if index < script_index else "named")
        for index, path in reversed(options.items())
    ]
    directories = (Path(), *Path.cwd().parents)
    base_directory = next((each for each in directories if os.path.isfile(each / ".env")), Path())
    candidates += [DotenvFile(".env.local", {}, "local")]
    candidates += [DotenvFile(str(base_directory / ".env"), {}, "base")]
    names = {name for argument in command for name in re.findall(r"[\w.-]+", argument)}
    # NODE_ENV=test selects `.env.test`.
    names |= {f".env.{value}" for name, value in environment.items() if name.endswith("_ENV")}
    candidates += [
        DotenvFile(str(path), {}, "named" if path.name in names else "other")
        for directory in (Path(), base_directory)
        for pattern in (".env.*", "*.env")
        for path in sorted(directory.glob(pattern))
        if _TEMPLATE_NAMES.isdisjoint(path.name.split("."))
    ]
    files: dict[str, DotenvFile] = {}
    for file in candidates:
        # The command reports an unreadable file itself. Reading a named pipe would consume it.
        with suppress(OSError):
            if file.path not in files and Path(file.path).is_file():
                # Node.js loads a file that is not valid UTF-8.
                with open(file.path, encoding="utf-8-sig", errors="replace") as stream:
                    values = dotenv_values(stream=stream, interpolate=False)
                file.values.update((name, value) for name, value in values.items() if value)
                files[file.path] = file
    return list(files.values())


def _find_script_index(command: Sequence[str], option_indexes: Set[int]) -> int:
    """Return the index of a runtime's script, or 0 if `command` is not one of `_RUNTIMES`."""
    if Path(command[0]).name not in _RUNTIMES:
        return 0
    indexes = (
        index
        for index, each in enumerate(command)
        if index and index not in option_indexes and each != "run" and not each.startswith("-")
    )
    return next(indexes, len(command))


def filter_dotenv_files(
    files: Sequence[DotenvFile], environment: Mapping[str, str], keys: Set[str]
) -> list[DotenvFile]:
    """Omit each file of kind "other", unless only such a file can be the source of `keys`."""
    default_files = [file for file in files if file.kind != "other"]
    if keys <= {*environment.values()} or any(file.has_keys(keys) for file in default_files):
        return default_files
    return [file for file in files if file.kind != "other" or file.has_keys(keys)]


def select_dotenv_file(
    files: Sequence[DotenvFile], provider: ModelProvider, name: str, keys: Set[str]
) -> DotenvFile | None:
    """Return the file whose variable `name` has the URL for `keys`, or None if no file applies.

    The command may load any one of `files` over `.env`, with or without `.env.local`. Raises
    ConfigError unless all such combinations that could yield `keys` have the same URL. A file may
    be untrusted, so its URL gets only its own keys, unless that URL is the provider's own.
    """
    url_files = [file for file in files if name in file.values]
    if not url_files or not keys or url_files[0].kind == "loaded":
        return next(iter(url_files), None)
    base_files = [file for file in files if file.kind == "base"]
    local_files = [file for file in files if file.kind == "local"]
    combinations = [[*local, file, *base_files] for file in files for local in ([], local_files)]
    combinations = [
        each
        for each in combinations
        if keys <= {*ChainMap(*(file.values for file in each)).values()}
    ] or [[file] for file in url_files]
    selected_files = [
        next((file for file in each if name in file.values), None) for each in combinations
    ]
    default_url = provider.default_url
    urls = {file.get_url(name).rstrip("/") if file else default_url for file in selected_files}
    if urls <= {default_url}:
        return next(filter(None, selected_files), None)
    paths = ", ".join(dict.fromkeys(file.path for file in selected_files if file))
    if len(urls) > 1:
        raise ConfigError(f"{name} in {paths} may or may not apply to this request's key")
    for file in selected_files:
        if file and file.has_keys(keys):
            return file
    raise ConfigError(f"{name} in {paths} gets only the keys that are written in the same file")


def check_default_upstream(
    files: Sequence[DotenvFile], provider: ModelProvider, keys: Set[str]
) -> None:
    """Raise ConfigError if `provider` did not issue `keys`, and a file's URL may be for them.

    The provider would reject such a key, so the command probably loads that file.
    """
    if all(map(provider.key_pattern.match, keys)):
        return
    prefixes = tuple(name.partition("_")[0] for name in provider.url_variables)
    for file in files:
        has_other_key = not file.has_keys(keys) and any(
            name.startswith(prefixes) and name.endswith(("_KEY", "_TOKEN")) for name in file.values
        )
        if file.kind != "other" or has_other_key:
            continue
        for name in provider.url_variables:
            if file.values.get(name, provider.default_url).rstrip("/") != provider.default_url:
                raise ConfigError(
                    f"{name} in {file.path} may apply to this request's key, which does not have"
                    f" the format of a key for {provider.default_url}"
                )
