"""The responses that payonce generates: cache hits and refusals."""

import json
from http import HTTPStatus
from time import perf_counter

import msgspec
from starlette.exceptions import HTTPException
from starlette.types import Scope, Send

from payonce.asgi.auth import identify_by_credentials
from payonce.budget.refusal import NOT_CACHED, Refused
from payonce.cache.controls import NO_CONTROLS
from payonce.cache.entry import CacheEntry, Headers
from payonce.cache.headers import RequestHeaders
from payonce.formats import ApiEndpoint
from payonce.formats.base import ApiFormat
from payonce.formats.clients import identify_originator
from payonce.pipeline.parsing import build_unreadable_body
from payonce.pipeline.request import RequestContext
from payonce.pipeline.request_info import RequestInfo
from payonce.runtime.runtime import Runtime


async def send_bytes(send: Send, status: int, body: bytes, headers: Headers) -> None:
    headers = [(b"content-length", b"%d" % len(body)), *headers]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def send_json(send: Send, status: int, content: object, headers: Headers) -> None:
    headers = [(b"content-type", b"application/json"), *headers]
    await send_bytes(send, status, msgspec.json.encode(content), headers)


async def send_cached_response(send: Send, request: RequestContext, entry: CacheEntry) -> None:
    headers = entry.headers + request.build_response_headers(entry.status)
    request.record_latency(request.started)
    request.close(entry.status, True)
    await send({"type": "http.response.start", "status": entry.status, "headers": headers})
    await send({"type": "http.response.body", "body": entry.body})


def get_cors_headers(headers: Headers) -> Headers:
    """A refusal that replaces a host's response keeps these, or a browser could not read it."""
    return [pair for pair in headers if pair[0].lower().startswith(b"access-control-")]


async def refuse_request(
    send: Send, request: RequestContext, refusal: Refused, headers: Headers
) -> None:
    """Close `request` and send `refusal` as its response."""
    headers = [*headers, *request.build_response_headers(refusal.status)]
    request.reject_request(refusal)
    client = identify_originator(request.info.headers)
    http_status = client.refusal_statuses.get(refusal.status) if client else None
    await send_refusal(send, request.info.parsed_body.api_format, refusal, headers, http_status)


async def send_auth_error(
    send: Send,
    runtime: Runtime,
    endpoint: ApiEndpoint,
    scope: Scope,
    headers: RequestHeaders,
    error: HTTPException,
) -> None:
    """Record and send the `error` that the app's `authorize` function raised."""
    auth_result = identify_by_credentials(scope, headers.credentials, may_reuse=False)
    caller = auth_result.resolve_caller(runtime, is_accepted=False)
    info = RequestInfo(build_unreadable_body(endpoint, ""), caller, NO_CONTROLS)
    request = RequestContext(runtime, info, perf_counter(), "not_authorized")
    status = error.status_code
    code = HTTPStatus(status).name.lower() if status in list(HTTPStatus) else "error"
    detail: object = error.detail
    message = detail if isinstance(detail, str) else json.dumps(detail, default=str)
    refusal = Refused(message, code=code, reason="not_authorized", status=status)
    error_headers = [
        (name.lower().encode(), value.encode("latin-1"))
        for name, value in (error.headers or {}).items()
    ]
    await refuse_request(send, request, refusal, error_headers)


async def send_refusal(
    send: Send,
    api_format: ApiFormat,
    refusal: Refused,
    headers: Headers,
    http_status: int | None = None,
) -> None:
    """Send `refusal` in the error schema of `api_format`. `http_status` overrides its status."""
    status, code = refusal.status, refusal.code
    headers = list(headers)
    if refusal.retry_after is not None:
        headers.append((b"retry-after", b"%d" % refusal.retry_after))
    elif (status < 500 and status != 429) or code == NOT_CACHED:
        headers.append((b"x-should-retry", b"false"))
    if api_format.provider_family == "bedrock":
        headers.append((b"x-amzn-errortype", code.encode()))
    error = api_format.build_error_body(status, code, refusal.message, refusal.details)
    await send_json(send, http_status or status, error, headers)
