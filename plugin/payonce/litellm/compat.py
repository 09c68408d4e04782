"""Checks the installed LiteLLM release for the required hooks and the optional patches."""

from importlib.metadata import version
from typing import NamedTuple

from litellm.integrations.custom_logger import CustomLogger

from payonce.litellm import patches
from payonce.utils.errors import ConfigError

_REQUIRED_HOOKS = {
    "async_pre_call_deployment_hook": "check each attempt against its budget",
    "async_post_call_success_deployment_hook": "record an attempt",
    "log_pre_api_call": "detect a call that was not checked",
}


class DisabledPatch(NamedTuple):
    patch: str
    cause: str
    lost_features: str


def install_patches() -> None:
    """Raise `ConfigError` if LiteLLM lacks a hook that budget enforcement requires."""
    for hook, purpose in _REQUIRED_HOOKS.items():
        if not hasattr(CustomLogger, hook):
            raise ConfigError(
                f"payonce cannot run on LiteLLM {version('litellm')}: it has no `{hook}`, "
                f"which payonce needs to {purpose}. Install another release of LiteLLM."
            )
    patches.install()


def list_disabled_patches() -> list[DisabledPatch]:
    patches.install()
    return [
        DisabledPatch(patch.name, patch.install_error, patch.lost_features)
        for patch in patches.PATCHES
        if patch.install_error and patch.is_needed()
    ]
