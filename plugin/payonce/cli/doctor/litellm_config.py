"""Finds and parses the config.yaml of a LiteLLM proxy."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from payonce.formats.values import Json, as_dict, as_str
from payonce.utils.errors import ConfigError

CALLBACK = "payonce.litellm.callback"

_DEFAULT_FILE_NAMES = ("config.yaml", "config.yml", "litellm_config.yaml", "litellm-config.yaml")
_SECTIONS = ("model_list", "litellm_settings", "general_settings")
_ENVIRONMENT_PREFIX = "os.environ/"


class ConfiguredDeployment(NamedTuple):
    group: str
    # LiteLLM's model name, such as `azure/my-deployment`. Empty if its variable is not set.
    model: str
    # `model_info` overridden by `litellm_params`. Contains credentials: never print it.
    settings: Json


class LiteLLMConfig:
    """Raises ConfigError if the file, or one that it includes, cannot be read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._document = _read_yaml(path)
        for name in _as_list(self._document.get("include")):
            for key, value in _read_yaml(path.parent / str(name)).items():
                existing = self._document.get(key)
                if isinstance(value, list) and isinstance(existing, list):
                    value = existing + value
                self._document[key] = value

    @property
    def is_for_litellm(self) -> bool:
        return any(section in self._document for section in _SECTIONS)

    def get_environment_variables(self) -> dict[str, str]:
        """Return the variables that the proxy sets before it loads a callback."""
        variables = _resolve_variables(self._document.get("environment_variables"))
        return {name: str(value) for name, value in variables.items()}

    def get_callbacks(self, setting: str) -> list[str]:
        names = as_dict(self._document.get("litellm_settings")).get(setting)
        return [name for name in _as_list(names) if isinstance(name, str)]

    def find_callback_file(self, callback: str) -> Path | None:
        """Return the path of the callback's module, if it is in the config's directory."""
        module = callback.rpartition(".")[0]
        path = self.path.parent / f"{module.replace('.', '/')}.py"
        return path if os.path.isfile(path) else None

    def has_payonce_callback(self) -> bool:
        """Search the user's modules as text, since importing them could have side effects."""
        names = self.get_callbacks("callbacks")
        files = filter(None, map(self.find_callback_file, names))
        return CALLBACK in names or any(b"payonce.litellm" in file.read_bytes() for file in files)

    def list_deployments(self) -> list[ConfiguredDeployment]:
        deployments = []
        for entry in map(as_dict, _as_list(self._document.get("model_list"))):
            settings = _resolve_variables(entry.get("model_info")) | _resolve_variables(
                entry.get("litellm_params")
            )
            model = as_str(settings.get("model")).strip()
            deployments.append(
                ConfiguredDeployment(str(entry.get("model_name", model)), model, settings)
            )
        return deployments


def find_config(config_path: Path | None) -> LiteLLMConfig | None:
    explicit_path = config_path or os.environ.get("CONFIG_FILE_PATH", "").strip()
    if explicit_path:
        config = LiteLLMConfig(Path(explicit_path).expanduser())
        if not config.is_for_litellm:
            raise ConfigError(f"{explicit_path} has no `model_list`, so it is not a LiteLLM config")
        return config
    for path in map(Path, _DEFAULT_FILE_NAMES):
        # The file may belong to another program and use YAML tags that `safe_load` rejects.
        if path.is_file() and _contains_section_name(path):
            config = LiteLLMConfig(path)
            if config.is_for_litellm:
                return config
    return None


def _contains_section_name(path: Path) -> bool:
    content = path.read_bytes()
    return any(section.encode() in content for section in _SECTIONS)


def _read_yaml(path: Path) -> Json:
    try:
        with path.open("rb") as file:
            return as_dict(yaml.safe_load(file))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's own message may quote a credential.
        mark = getattr(error, "problem_mark", None)
        if mark is None:
            raise ConfigError(f"{path} is not valid YAML") from None
        location = f"line {mark.line + 1}, column {mark.column + 1}"
        raise ConfigError(f"{path} is not valid YAML at {location}") from None


def _as_list(value: object) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, list):
        return value
    return [value]


def _resolve_variables(section: object) -> Json:
    """Return `section` with each `os.environ/NAME` substituted and None values removed."""
    values = {}
    for name, value in as_dict(section).items():
        if isinstance(value, str) and value.startswith(_ENVIRONMENT_PREFIX):
            value = os.environ.get(value.removeprefix(_ENVIRONMENT_PREFIX))
        if value is not None:
            values[str(name)] = value
    return values
