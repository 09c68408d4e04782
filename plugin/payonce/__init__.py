"""Pay once for each response, and know what you paid."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from payonce.asgi.middleware import PayOnceMiddleware
    from payonce.budget.refusal import Refused
    from payonce.config.settings import Settings
    from payonce.pipeline.api import attempt, request
    from payonce.tenants.callers import Identity
    from payonce.utils.errors import ConfigError

__all__ = [
    "ConfigError",
    "Identity",
    "PayOnceMiddleware",
    "Refused",
    "Settings",
    "attempt",
    "request",
]

# Imported on first access, so that importing `payonce` does not import a web framework.
_MODULES = {
    "ConfigError": "utils.errors",
    "Identity": "tenants.callers",
    "PayOnceMiddleware": "asgi.middleware",
    "Refused": "budget.refusal",
    "Settings": "config.settings",
    "attempt": "pipeline.api",
    "request": "pipeline.api",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'payonce' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"payonce.{_MODULES[name]}"), name)
    return value
