"""The patch class, and a wrapper that lets one coroutine handle sync and async functions."""

import functools
from collections.abc import Callable
from typing import Any

from payonce.litellm.isolation import isolate_wrapper
from payonce.utils.concurrency import run_sync, suspend_sync_mode
from payonce.utils.log import log


class LiteLLMPatch:
    """An optional patch, inactive unless a payonce callback is in `litellm.callbacks`.

    `apply` must raise before it changes anything if LiteLLM is incompatible. `is_needed` returns
    whether this release has the patched code. `lost_features` describes the effect of disabling the
    patch.
    """

    def __init__(
        self,
        name: str,
        *,
        lost_features: str,
        apply: Callable[[], None],
        is_needed: Callable[[], bool] = lambda: True,
    ) -> None:
        self.name = name
        self.lost_features = lost_features
        self.is_needed = is_needed
        self.is_enabled = False
        self.install_error: str | None = None
        self._apply = apply
        self._is_applied = False

    def install(self) -> None:
        if self._is_applied or self.install_error or not self.is_needed():
            return
        try:
            self._apply()
        except Exception as error:
            self.disable(f"it is incompatible with this LiteLLM: {error!r}")
            return
        self._is_applied = True
        self.is_enabled = True

    def disable(self, cause: str = "it was disabled") -> None:
        self.is_enabled = False
        self.install_error = cause
        log.warning(
            "payonce: the LiteLLM patch `%s` is off (%s). Budgets are still enforced. Lost: %s",
            self.name,
            cause,
            self.lost_features,
        )

    def enable(self) -> None:
        self.install_error = None
        self.is_enabled = self._is_applied
        self.install()


def wrap_with_coroutine(handler: Any, function: Any, *, is_async: bool) -> Any:
    """Return a wrapper that calls `handler(run, ...)`, where `await run(...)` calls `function`."""
    handler = isolate_wrapper(handler)

    async def call_sync(*args: Any, **kwargs: Any) -> Any:
        with suspend_sync_mode():
            return function(*args, **kwargs)

    async def wrap_async(*args: Any, **kwargs: Any) -> Any:
        return await handler(function, *args, **kwargs)

    def wrap_sync(*args: Any, **kwargs: Any) -> Any:
        return run_sync(handler(call_sync, *args, **kwargs))

    return functools.wraps(function)(wrap_async if is_async else wrap_sync)
