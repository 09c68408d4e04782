"""The callback's base class, and access to the registered callback and the running proxy."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import litellm
from litellm.integrations.custom_logger import CustomLogger

from payonce.cache.headers import HeaderClassifier
from payonce.formats.values import Json
from payonce.pipeline.context import attempt_reporters
from payonce.runtime.provider import RuntimeProvider
from payonce.utils.log import log

# Called with a request body and a tenant name. Returns the conversation, or None if it is unknown.
TranscriptSource = Callable[[Json, str], list[Any] | None]


class BaseCallback(CustomLogger):
    """The part of `PayOnceCallback` that the other modules of the adapter depend on."""

    def __init__(
        self, runtime_provider: RuntimeProvider, transcript: TranscriptSource | None
    ) -> None:
        super().__init__()
        self.runtime_provider = runtime_provider
        self.transcript = transcript
        self.header_classifier = HeaderClassifier(runtime_provider.settings.cache_key_headers)
        self._reported_cache: object = None

    @property
    def is_caching(self) -> bool:
        """Whether payonce's cache is serving responses, in which case LiteLLM's must not."""
        runtime = self.runtime_provider.running
        settings = self.runtime_provider.settings
        is_enabled = runtime.cache_config.current.enabled if runtime else settings.cache_enabled
        return is_enabled and settings.mode != "observe"

    def warn_if_litellm_cache_enabled(self) -> None:
        if (
            litellm.cache is not None
            and litellm.cache is not self._reported_cache
            and self.is_caching
        ):
            self._reported_cache = litellm.cache
            log.warning(
                "payonce: LiteLLM's own response cache is configured. Its keys ignore tenants, so "
                "while payonce's cache is on it neither stores nor serves responses."
            )


def get_active_callback() -> BaseCallback | None:
    for callback in litellm.callbacks:
        if isinstance(callback, BaseCallback):
            return callback
    return None


attempt_reporters.append(get_active_callback)


def get_proxy_server() -> ModuleType | None:
    """Return `litellm.proxy.proxy_server` if this process runs the proxy."""
    module = sys.modules.get("litellm.proxy.proxy_server")
    app = getattr(module, "app", None)
    if app is None or app.middleware_stack is None:
        return None
    return module
