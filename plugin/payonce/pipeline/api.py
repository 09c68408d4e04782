"""`payonce.attempt` and `payonce.request`, for a host that runs its own fallback loop."""

import json
from collections.abc import Mapping
from contextlib import suppress
from contextvars import Token
from functools import cache
from time import perf_counter
from types import TracebackType
from typing import Any, Self

import msgspec
from pydantic import BaseModel

from payonce.config.settings import Settings
from payonce.fallback.target import UpstreamTarget
from payonce.formats import API_FORMATS, ApiEndpoint
from payonce.formats.base import ApiFormat
from payonce.formats.meter import ResponseMeter
from payonce.formats.usage import encode_headers
from payonce.formats.values import Json, as_str
from payonce.pipeline.attempt import ERROR_BYTES, Attempt
from payonce.pipeline.context import (
    current_request,
    get_open_request,
    instrument_thread_pools,
    resolve_unattributed_caller,
)
from payonce.pipeline.failures import DISCONNECTED, ClassifiedError, get_error_type
from payonce.pipeline.parsing import analyze_body
from payonce.pipeline.plan import AdmissionOptions
from payonce.pipeline.request import RequestContext
from payonce.pipeline.request_info import RequestInfo
from payonce.runtime.provider import RuntimeProvider, get_only_runtime
from payonce.runtime.runtime import Runtime
from payonce.tenants.callers import EntityId, Identity, add_end_user
from payonce.utils.concurrency import run_sync

_NO_MIDDLEWARE = "no_middleware"
_DEFAULT_FORMAT = "openai_chat"

_get_provider = cache(RuntimeProvider)


class _DualContextManager:
    """Gives an async context manager a `with` form too."""

    async def __aenter__(self) -> Self:
        raise NotImplementedError

    async def __aexit__(
        self, error_type: object, error: BaseException | None, traceback: object
    ) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return run_sync(self.__aenter__())

    def __exit__(
        self, error_type: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        run_sync(self.__aexit__(error_type, error, traceback))


class request(_DualContextManager):
    """Makes the attempts inside it one request, in a host that has no middleware to do that.

    Behind the middleware the request is already one, and `tenant` names a further budget to charge.
    """

    def __init__(
        self,
        body: Json,
        *,
        tenant: str | Identity | None = None,
        session: EntityId | None = None,
        family: str = _DEFAULT_FORMAT,
        settings: Settings | None = None,
    ) -> None:
        self._body = body
        self._identity = tenant if isinstance(tenant, Identity | None) else Identity(tenant)
        self._api_format = _get_api_format(family)
        self._session_name = "" if session is None else str(session)
        self._settings = settings
        self._request: RequestContext | None = None
        self._owns_request = False
        self._token: Token[RequestContext | None] | None = None

    @property
    def entered(self) -> RequestContext:
        if self._request is None:
            raise RuntimeError("`part_of` needs a request that `with` has entered")
        return self._request

    async def __aenter__(self) -> Self:
        instrument_thread_pools()
        outer = get_open_request()
        if outer is None or outer.cache.reason == _NO_MIDDLEWARE:
            self._request = await _open_request(
                self._api_format, self._body, self._identity, self._settings, current_request.get()
            )
            self._owns_request = True
        else:
            self._request = outer
            if self._identity:
                outer.add_payer(self._identity)
        if self._session_name:
            info, callers = self._request.info, self._request.runtime.callers
            caller = callers.assign_session(info.caller, self._session_name)
            self._request.set_info(msgspec.structs.replace(info, caller=caller))
        self._token = current_request.set(self._request)
        return self

    async def __aexit__(
        self, error_type: object, error: BaseException | None, traceback: object
    ) -> None:
        if self._owns_request:
            _close_request(self.entered, error)
        # A server may run each step of a generator in a context of its own.
        with suppress(ValueError):
            if self._token is not None:
                current_request.reset(self._token)


class attempt(_DualContextManager):
    """Admits one upstream call or raises Refused, and settles it on exit.

    Send `call.body` to the target. Then pass the response to `call.finish(status, content)`, or to
    `call.start(status)`, `call.feed(chunk)` and `call.end()` for a stream.
    """

    def __init__(
        self,
        body: Json,
        *,
        provider: str,
        model: str | None = None,
        account: str | None = None,
        region: str | None = None,
        family: str | None = None,
        fallback: bool | None = None,
        transcript: list[Any] | None = None,
        prices: Mapping[str, object] | None = None,
        part_of: request | None = None,
        max_cost: str = "",
    ) -> None:
        self.body = body
        if model is not None and "model" in body:
            self.body = {**body, "model": model}
        model = model or as_str(body.get("model"))
        self._target = UpstreamTarget(model, provider, account, prices, region=region)
        self._api_format = _get_api_format(family) if family else None
        self._fallback = fallback
        self._transcript = transcript
        self._part_of = part_of
        self._max_cost = max_cost
        self._original_body = self.body
        self._own_request: RequestContext | None = None
        self._attempt: Attempt | None = None
        self._meter: ResponseMeter | None = None
        self._failure = ClassifiedError("unreported")

    async def __aenter__(self) -> Self:
        context = await self._find_request()
        try:
            self._attempt = await context.admit(
                self._target,
                self._original_body,
                fallback=self._fallback,
                api_format=self._api_format,
                transcript=lambda _: self._transcript,
                options=AdmissionOptions(max_cost=self._max_cost, ends_itself=True, may_clamp=True),
            )
        except BaseException as error:
            self._close_own_request(error)
            raise
        self.body = self._attempt.take_body()
        return self

    async def __aexit__(
        self, error_type: object, error: BaseException | None, traceback: object
    ) -> None:
        try:
            await self._admitted.finish(error or self._failure)
        finally:
            self._close_own_request(error)

    def finish(
        self,
        status: int,
        content: bytes | bytearray | str | Json | BaseModel,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Report a complete response: decompressed bytes, text, parsed JSON or an SDK's object."""
        self.start(status, headers)
        self.feed(_encode_content(content))
        self.end()

    def start(self, status: int, headers: Mapping[str, str] | None = None) -> None:
        """`headers` are the response's. They may contain its usage or its error type."""
        admitted = self._admitted
        self._failure = ClassifiedError(error_type=get_error_type(headers))
        buffer_limit = ERROR_BYTES if status >= 300 else 0
        self._meter = ResponseMeter(
            admitted.api_format, buffer_limit=buffer_limit, hide_usage=admitted.hides_usage
        )
        self._meter.read_headers(encode_headers(headers or {}))
        admitted.set_response(status, self._meter)

    def feed(self, chunk: bytes) -> bytes:
        """Takes decompressed bytes, and returns those that the client should get."""
        return self._started_meter.feed(chunk)

    def end(self) -> bytes:
        """Report the end of the stream. Returns the remaining bytes for the client."""
        return self._started_meter.end()

    @property
    def _admitted(self) -> Attempt:
        if self._attempt is None:
            raise RuntimeError("enter the attempt with `with` or `async with` first")
        return self._attempt

    @property
    def _started_meter(self) -> ResponseMeter:
        if self._meter is None:
            raise RuntimeError("call start(status) before feed(chunk) or end()")
        return self._meter

    async def _find_request(self) -> RequestContext:
        previous_request = current_request.get() if self._part_of is None else self._part_of.entered
        if previous_request is not None and previous_request.is_open:
            return previous_request
        api_format = self._api_format or _get_api_format(_DEFAULT_FORMAT)
        if self._api_format is None and previous_request is not None:
            api_format = previous_request.info.parsed_body.api_format
        self._own_request = await _open_request(
            api_format, self._original_body, None, None, previous_request
        )
        return self._own_request

    def _close_own_request(self, error: BaseException | None) -> None:
        if self._own_request is not None:
            _close_request(self._own_request, error)


def _encode_content(content: object) -> bytes:
    if isinstance(content, bytes | bytearray):
        return bytes(content)
    if isinstance(content, BaseModel):
        # Google's SDK has the wire names as aliases. An unset field was not in the response.
        content = content.model_dump(by_alias=True, exclude_unset=True, warnings=False)
    if isinstance(content, str):
        return content.encode(errors="replace")
    try:
        return msgspec.json.encode(content, enc_hook=str)
    except UnicodeError:
        return json.dumps(content, default=str).encode()


async def _open_request(
    api_format: ApiFormat,
    body: Json,
    identity: Identity | None,
    settings: Settings | None,
    previous_request: RequestContext | None,
) -> RequestContext:
    """Open a request outside the middleware. `previous_request` started this work, if any did."""
    runtime = await _select_runtime(settings, previous_request)
    caller = None if identity else resolve_unattributed_caller(runtime, previous_request)
    parsed_body = analyze_body(ApiEndpoint(api_format, ""), body, runtime.settings)
    if caller is None:
        identity = add_end_user(identity or Identity("default"), parsed_body.user)
        caller = runtime.callers.resolve_caller(identity, may_reuse=False)
    info = RequestInfo(parsed_body, caller, parsed_body.controls)
    return RequestContext(runtime, info, perf_counter(), _NO_MIDDLEWARE)


def _close_request(context: RequestContext, error: BaseException | None) -> None:
    """Among concurrent attempts, a successful one determines the request's status."""
    attempts = context.attempts
    last = attempts[-1] if attempts else None
    if last is not None and last.record.error_class in (DISCONNECTED, None) and not last.succeeded:
        last = next((each for each in attempts if each.succeeded), last)
    accepted = error is None and last is not None and last.succeeded
    context.close(last.status if last else None, accepted)


async def _select_runtime(
    settings: Settings | None, previous_request: RequestContext | None
) -> Runtime:
    if settings is None:
        if previous_request is not None and not previous_request.runtime.closed:
            return previous_request.runtime
        if runtime := get_only_runtime():
            return runtime
    return await _get_provider(settings).get_runtime()


def _get_api_format(name: str) -> ApiFormat:
    if name not in API_FORMATS:
        raise ValueError(f"unknown family {name!r}; expected one of {', '.join(API_FORMATS)}")
    return API_FORMATS[name]
