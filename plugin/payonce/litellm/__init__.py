"""The LiteLLM adapter: a callback for the SDK, the Router and the proxy."""

from typing import TYPE_CHECKING

from payonce.litellm.hooks import PayOnceCallback
from payonce.litellm.refusal import LiteLLMRefusal

if TYPE_CHECKING:
    callback: PayOnceCallback

__all__ = ["LiteLLMRefusal", "PayOnceCallback", "callback"]


def __getattr__(name: str) -> PayOnceCallback:
    """Create `callback` lazily, so a program with its own settings never reads the environment."""
    if name != "callback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    instance = globals()[name] = PayOnceCallback()
    return instance
