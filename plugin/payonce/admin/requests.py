"""The route type, the error type and the strict request parsing of the admin API."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from msgspec import Raw
from starlette.requests import Request

from payonce.audit.records import AuditChange, AuditSource
from payonce.formats.values import Json
from payonce.runtime.runtime import Runtime
from payonce.utils.concurrency import run_in_thread

BodyType = TypeVar("BodyType")

_MAX_BODY_BYTES = 4096

# A `bytes` result is sent as Prometheus text. Any other is the `data` of a JSON response.
Handler = Callable[[Runtime, Request], Awaitable[Json | Raw | bytes]]


class AdminRequestError(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class AdminRoute:
    """A handler, and the names of the query parameters that it accepts.

    The read token may use a GET route, or one that `is_read_only`.
    """

    def __init__(self, handler: Handler, *parameter_names: str, is_read_only: bool = False) -> None:
        self.is_read_only = is_read_only
        self._handler = handler
        self._parameter_names = parameter_names

    async def __call__(self, runtime: Runtime, request: Request) -> Json | Raw | bytes:
        parse_parameters(request, *self._parameter_names)
        return await self._handler(runtime, request)


def parse_parameters(request: Request, *names: str) -> list[str | None]:
    """Reject unknown, repeated and blank parameters: an ignored filter would widen a change."""
    values: dict[str, str] = {}
    for name, value in request.query_params.multi_items():
        if name not in names:
            expected = ", ".join(names) or "none"
            raise AdminRequestError(f"unknown parameter {name!r}; this route takes {expected}")
        if name in values or not value.strip():
            raise AdminRequestError(f"give {name} once, with a value")
        values[name] = value.strip()
    return [values.get(name) for name in names]


def parse_integer(request: Request, name: str, default: int) -> int:
    value = request.query_params.get(name, str(default)).strip()
    if not (value.isdecimal() and len(value) < 10):
        raise AdminRequestError(f"{name} must be an integer")
    return int(value)


async def decode_body(
    request: Request, body_type: type[BodyType], max_bytes: int = _MAX_BODY_BYTES
) -> BodyType:
    try:
        return msgspec.json.decode(await read_body(request, max_bytes), type=body_type)
    except ValueError as error:
        raise AdminRequestError(str(error)) from None


async def read_body(request: Request, max_bytes: int = _MAX_BODY_BYTES) -> bytes:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise AdminRequestError(f"the body is larger than {max_bytes} bytes")
    return body


def get_audit_source(request: Request) -> AuditSource:
    return "console" if "x-payonce-console" in request.headers else "admin_api"


async def record_changes(runtime: Runtime, request: Request, *changes: AuditChange) -> None:
    await run_in_thread(runtime.audit.record_changes, get_audit_source(request), changes)
