"""One call of the app after a miss: reserve, forward, then meter, settle and store the response."""

import asyncio
from collections.abc import Awaitable
from time import perf_counter
from typing import Self

import msgspec
from starlette.types import ASGIApp, Message, Scope, Send

from payonce.asgi.base import HANDLED_SCOPE_KEY
from payonce.asgi.connection import ClientConnection
from payonce.asgi.encodings import replace_accept_encoding, select_accept_encoding
from payonce.asgi.host_failure import HostFailure, is_index_error, is_relayed_usage_rejection
from payonce.asgi.responses import get_cors_headers, refuse_request
from payonce.asgi.uncaught_refusals import find_refusal, may_precede_refusal
from payonce.budget.refusal import Refused, redact_total_amounts
from payonce.cache.controls import remove_salt
from payonce.cache.entry import Headers
from payonce.cache.headers import get_header, remove_headers
from payonce.fallback.target import UpstreamTarget
from payonce.formats.meter import ResponseMeter, is_accepted
from payonce.formats.values import Json
from payonce.pipeline.attempt import ERROR_BYTES, AttemptError
from payonce.pipeline.context import current_request
from payonce.pipeline.failures import DISCONNECTED, NEVER_SENT, ClassifiedError
from payonce.pipeline.plan import AdmissionOptions
from payonce.pipeline.request import HitAuthorizer, RequestContext
from payonce.pipeline.storing import UpstreamResponse, is_unrelated_response
from payonce.pricing.regions import parse_region
from payonce.utils.lru import memoize

# Scope key: the exception that caused the app's error response.
FAILURE = "payonce.failure"
# Scope key: the app's upstream request is not sent yet, so a disconnect cancels it.
IS_UNSENT = "payonce.is_unsent"
# Scope key: the app relays a server's response unchanged, and makes no call of its own.
RELAYED = "payonce.relayed"

# These describe the client's bytes, so they are removed if the body is rewritten.
_BODY_HEADERS = (b"content-length", b"content-encoding", b"transfer-encoding")
# With these extensions the server sends a file itself, and no meter can read it.
_UNMETERED_EXTENSIONS = frozenset({"http.response.pathsend", "http.response.zerocopysend"})
# Starlette sends this body before it re-raises the exception.
_UNHANDLED_ERROR_BODY = b"Internal Server Error"
_SHORT_ERROR_BYTES = 1024
# A response whose body arrives for longer than this is no longer withheld for `Cache-Status`.
_MAX_WITHHOLD_SECONDS = 2
# The ASGI version of uvicorn, and the last whose `send` does not raise after a disconnect.
_NON_RAISING_VERSION = "2.3"

_get_region = memoize(256)(parse_region)


class CallerChecks(msgspec.Struct, frozen=True):
    # Returns whether the caller may see the total budget's amounts. With None, any caller may.
    authorize: HitAuthorizer | None = None
    # The app rejected the caller in a subrequest.
    is_rejected: bool = False


class AppCall:
    """`options` are those of the attempt that covers the entire app call, or None for no attempt.

    If the app fails because of the added `stream_options`, the client receives nothing and
    `must_retry` is set. `body` is the client's, if it is parsed already.
    """

    status: int | None = None
    must_retry = False
    # The client has received `http.response.start`.
    _has_started = False
    # The client has received payonce's own response instead of the app's.
    _is_replaced = False
    _is_finished = False
    _has_sent_body = False
    # The body of the app's 200 is a provider's error that `stream_options` may have caused.
    _is_relayed_rejection = False
    _meter: ResponseMeter | None = None
    # `_meter`, once the client has received part of the body and nothing is buffered any more.
    _stream_meter: ResponseMeter | None = None
    _start_message: Message | None = None
    # Sends the withheld part of a response after `_MAX_WITHHOLD_SECONDS`.
    _flush_task: asyncio.Task[None] | None = None
    # The client's body and scope, if the call can be retried.
    _original_request: tuple[bytes, Scope] | None = None
    # A 500 response that is withheld until the app exits, in case a `Refused` caused it.
    _withheld_500: list[Message] | None = None

    def __init__(
        self,
        request: RequestContext,
        client: ClientConnection,
        body: Json | None,
        scope: Scope,
        send: Send,
        options: AdmissionOptions | None,
        checks: CallerChecks,
    ) -> None:
        self._request = request
        self._client = client
        self._body = body
        self._scope = scope
        self._send = send
        self._may_send_raise = scope.get("asgi", {}).get("spec_version") != _NON_RAISING_VERSION
        self._options = options
        self._checks = checks
        self._start_time = perf_counter()
        self._headers: Headers = []
        self._buffered_messages: list[Message] = []
        parsed_body = request.info.parsed_body
        self._may_retry = (
            parsed_body.cacheability.streamed and parsed_body.api_format.requires_include_usage
        )
        if self._may_retry or parsed_body.batch is not None:
            self._original_request = (client.get_body(), dict(scope))

    def create_retry(self) -> Self:
        """Restore the client's original request, and return the call that forwards it."""
        assert self._original_request is not None
        client, scope = self._client, self._scope
        client.replace_body(self._original_request[0])
        scope.clear()
        scope.update(self._original_request[1])
        retry = type(self)(
            self._request, client, None, scope, self._send, self._options, self._checks
        )
        retry._may_retry, retry._has_started = False, self._has_started
        return retry

    @property
    def is_accepted(self) -> bool:
        return is_accepted(self.status, self._meter.uncacheable_reason if self._meter else "error")

    # The request

    async def run(self, app: ASGIApp) -> None:
        request, scope, client = self._request, self._scope, self._client
        original_headers = scope["headers"]
        client.watch(self._handle_disconnect)
        token = current_request.set(request)
        try:
            self._prepare_scope(await self._admit_request())
            await app(scope, client.receive, self.send_message)
        except Exception as error:
            if not await self._handle_exception(error):
                raise
        except BaseException as error:
            if request.host_call:
                request.host_call.abandon(error)
            raise
        else:
            if not self._is_finished:
                await self._release_withheld_500()
                await self._finish_response(DISCONNECTED if client.is_disconnected else "cut")
            if self._start_message or self._buffered_messages:
                await self._flush_messages()
        finally:
            if self._flush_task:
                self._flush_task.cancel()
            scope["headers"] = original_headers
            scope.pop(HANDLED_SCOPE_KEY, None)
            current_request.reset(token)

    async def _admit_request(self) -> Json | None:
        """Reserve budget, and return the body for the app if it differs from the client's."""
        request, parsed_body = self._request, self._request.info.parsed_body
        services = request.cache.services
        if parsed_body.is_decompression_bomb and not services.is_observe_mode:
            message = f"This request is too large: {parsed_body.parse_error}."
            raise Refused(message, code="request_too_large", status=413)
        if request.info.controls.only_if_cached:
            request.reject_uncached()
        original, self._body = self._body, None
        if original is None and (self._options or parsed_body.has_salt_field or request.is_split):
            original = await self._client.decode_body(parsed_body, services.executor)
        body = original
        if body is not None and parsed_body.batch is not None:
            body = request.remove_cached_inputs(body)
        is_readable = body is not None and not parsed_body.parse_error
        if self._options:
            target = UpstreamTarget(parsed_body.model, region=_get_region(self._scope["path"]))
            attempt = await request.admit(
                target, body if is_readable else None, is_host_call=True, options=self._options
            )
            if is_readable:
                body = attempt.take_body()
                return None if body is original else body
        body = body and remove_salt(body)
        return None if body is original else body

    def _prepare_scope(self, body: Json | None) -> None:
        """Edit the scope in place, since outer middleware reads what the app's router adds."""
        request, scope = self._request, self._scope
        if not request.cache.services.is_observe_mode:
            headers = list(scope["headers"])
            if body is not None:
                encoded_body = msgspec.json.encode(body)
                self._client.replace_body(encoded_body)
                headers = remove_headers(headers, *_BODY_HEADERS)
                headers.append((b"content-length", b"%d" % len(encoded_body)))
            hides_usage = request.host_call is not None and request.host_call.hides_usage
            accepted = select_accept_encoding(get_header(headers, b"accept-encoding"), hides_usage)
            scope["headers"] = replace_accept_encoding(headers, accepted) if accepted else headers
        extensions = scope.get("extensions")
        if extensions and not _UNMETERED_EXTENSIONS.isdisjoint(extensions):
            names = extensions.keys() - _UNMETERED_EXTENSIONS
            scope["extensions"] = {name: extensions[name] for name in names}
        scope[HANDLED_SCOPE_KEY] = True
        request.record_latency(request.started)

    # The response

    def send_message(self, message: Message) -> Awaitable[None]:
        """The app's `send`. It is synchronous to save a coroutine for each text event."""
        meter = self._stream_meter
        if (
            meter
            and message.get("more_body")
            and meter.feed_text_event(bytes(message.get("body", b"")))
        ):
            return self._send_to_client(message) if self._may_send_raise else self._send(message)
        return self._handle_message(message)

    async def _handle_message(self, message: Message) -> None:
        if self._is_replaced or self.must_retry:
            return
        if self._withheld_500:
            self._withheld_500.append(message)
        elif message["type"] == "http.response.start":
            is_first_500 = message["status"] == 500 and self._withheld_500 is None
            if is_first_500 and may_precede_refusal(message):
                self._withheld_500 = [message]
            else:
                await self._handle_start(message)
        elif message["type"] == "http.response.body" and self._meter is not None:
            await self._handle_body(message, self._meter)
        else:
            await self._stop_flush_task()
            await self._flush_messages()
            await self._send(message)

    async def _handle_start(self, message: Message) -> None:
        request, host_call = self._request, self._request.host_call
        self.status = status = message["status"]
        self._headers = headers = list(message.get("headers", ()))
        if request.refusal and status >= 400 and not request.cache.services.is_observe_mode:
            # Apps report their first failure, but this refusal is what ended the request.
            call_id = [pair for pair in headers if pair[0].lower() == b"x-litellm-call-id"]
            await self._send_refusal(request.refusal, get_cors_headers(headers) + call_id)
            return
        hides_usage = host_call is not None and host_call.hides_usage and status < 300
        buffer_limit = ERROR_BYTES if status >= 300 else request.cache.max_response_bytes
        if hides_usage and not buffer_limit:
            # The body may be an error about the added `stream_options`.
            buffer_limit = _SHORT_ERROR_BYTES
        self._meter = ResponseMeter(
            request.info.parsed_body.api_format,
            get_header(headers, b"content-encoding"),
            buffer_limit=buffer_limit,
            # A response that has started declared no `Content-Encoding`, so it is decoded too.
            hide_usage=hides_usage or self._has_started,
        )
        self._meter.read_headers(headers)
        self._start_message = message
        if host_call:
            host_call.set_response(status, self._meter)
            if request.is_disconnected and host_call.is_open:
                request.recheck_detached_call()
        # With a Content-Length, the headers wait for the settlement and the remaining budget.
        if not (get_header(headers, b"content-length") or self._must_buffer() or self._may_store()):
            await self._flush_messages()

    async def _handle_body(self, message: Message, meter: ResponseMeter) -> None:
        request, is_last = self._request, not message.get("more_body")
        chunk = bytes(message.get("body", b""))
        is_unhandled_error = self.status == 500 and chunk == _UNHANDLED_ERROR_BODY
        if chunk and not is_unhandled_error:
            if self._may_retry and self.status == 200 and not self._has_sent_body:
                self._is_relayed_rejection = is_relayed_usage_rejection(chunk)
            self._has_sent_body = True
        client_chunk = meter.feed(chunk)
        # BaseHTTPMiddleware also sends a final message after a disconnect or an exception in the
        # stream. It then raises the exception, as Starlette does after its own 500.
        is_interrupted = request.is_disconnected and meter.running_usage is None
        expects_exception = is_unhandled_error or (self.status == 200 and not self._has_sent_body)
        if is_last and not (is_interrupted and meter.is_stream):
            client_chunk += meter.end()
        if meter.rewrites:
            message = {**message, "body": client_chunk}
        is_incomplete = expects_exception or not is_last
        if self._may_retry and is_incomplete and self._must_buffer() and meter.body is not None:
            self._buffered_messages.append(message)
            return
        if not is_last and self._start_message and self._must_withhold(chunk, meter):
            self._buffered_messages.append(message)
            self._flush_task = self._flush_task or asyncio.create_task(self._flush_after_delay())
            return
        if self._flush_task:
            await self._stop_flush_task()
        # Settle and write the records before sending the final message. Clients disconnect at a
        # stream's last event, but a response is stored only after its final message.
        is_final = is_last or (not request.cache.max_response_bytes and meter.finished)
        if is_final and not expects_exception:
            await self._finish_response(
                DISCONNECTED if is_interrupted and not meter.finished else None
            )
            if self.must_retry:
                return
            request.close(self.status, self.is_accepted)
        if self._has_sent_body or is_last:
            self._may_retry = False
            self._stream_meter = None if is_last else meter
        if self._start_message or self._buffered_messages:
            await self._flush_messages()
        await self._send_to_client(message)

    async def _finish_response(self, error: AttemptError) -> None:
        """Settle and store, once. `error` is None if the response is complete."""
        if self._is_finished or self._is_replaced:
            return
        self._is_finished = True
        if self._flush_task:
            await self._stop_flush_task()
        request, meter, status = self._request, self._meter, self.status or 500
        error = self._scope.get(FAILURE) or error
        is_early_exception = isinstance(error, Exception) and not self._has_sent_body
        if (self.status or 0) >= 400 or is_early_exception or self._is_relayed_rejection:
            await self._finish_failed_call(error)
        elif request.host_call:
            await request.host_call.finish(error)
        if self.must_retry:
            return
        uncacheable_reason: str | None = "error"
        if meter is not None and 200 <= status < 300:
            uncacheable_reason = meter.uncacheable_reason
            if request.host_call not in request.attempts:
                await self._charge_if_unreported(status, meter)
        response = UpstreamResponse(status, self._headers, None, uncacheable_reason)
        if meter is not None and request.cache.max_response_bytes:
            model, response_id = meter.state.model, meter.state.response_id
            response = UpstreamResponse(
                status, self._headers, meter.body, uncacheable_reason, model, response_id
            )
        await self._store_response(response)

    def _store_response(self, response: UpstreamResponse) -> Awaitable[None]:
        return self._request.store(response)

    def _must_buffer(self) -> bool:
        """Whether the response is an error that a retry may replace."""
        return self._may_retry and ((self.status or 0) >= 400 or self._is_relayed_rejection)

    def _may_store(self) -> bool:
        """Whether a response that is not a stream may be stored, which `Cache-Status` reports."""
        request = self._request
        is_streamed = request.info.parsed_body.cacheability.streamed
        return bool(request.cache.max_response_bytes) and not is_streamed

    def _must_withhold(self, chunk: bytes, meter: ResponseMeter) -> bool:
        """Whether to delay `chunk` and the headers until the response is stored or rejected."""
        # Some providers send whitespace to keep the client from timing out.
        is_exempt = chunk.isspace() or meter.is_stream or meter.is_buffer_exceeded
        return self._may_store() and not is_exempt

    async def _flush_after_delay(self) -> None:
        await asyncio.sleep(_MAX_WITHHOLD_SECONDS)
        await self._flush_messages()

    async def _stop_flush_task(self) -> None:
        """Cancel the task, or wait for it if it has begun to send, so that no message overtakes."""
        task, self._flush_task = self._flush_task, None
        if task and self._start_message:
            task.cancel()
        elif task:
            await task

    async def _flush_messages(self) -> None:
        start, self._start_message = self._start_message, None
        if self._is_replaced or self.must_retry:
            return
        # A retry continues the response that the first call started.
        if start is not None and not self._has_started:
            self._has_started = True
            headers, cache = self._headers, self._request.cache
            if self._meter and cache.max_response_bytes:
                cache.check_partial_response(headers, is_too_large=self._meter.is_buffer_exceeded)
            if self._meter and self._meter.rewrites:
                headers = remove_headers(headers, b"content-length", b"content-encoding")
            headers = headers + self._request.build_response_headers(start["status"])
            await self._send_to_client({**start, "headers": headers})
        while self._buffered_messages:
            await self._send_to_client(self._buffered_messages.pop(0))

    async def _send_to_client(self, message: Message) -> None:
        try:
            await self._send(message)
        except OSError:
            await self._request.handle_disconnect()
            if not self._request.is_detached:
                raise

    # Failures

    async def _handle_disconnect(self) -> None:
        if self._scope.get(IS_UNSENT):
            self._request.mark_disconnected()
        await self._request.wait_while_detached()

    async def _handle_exception(self, error: Exception) -> bool:
        """Return False if `error` must propagate to the server."""
        request = self._request
        await self._stop_flush_task()
        refusal = find_refusal(error) if self.status is None else None
        if refusal is None:
            await self._release_withheld_500()
        if refusal := refusal or (error if isinstance(error, Refused) else None):
            if self._is_replaced or self._has_started:
                return self._is_replaced
            if request.host_call:
                # Another request's attempt was refused, so this one ends like an error response.
                failure = ClassifiedError(status=refusal.status, is_from_app=True)
                await request.host_call.finish(failure)
            await self._send_refusal(refusal, [])
            return True
        if self._is_usage_chunk_error(error):
            await self.send_message({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
            return True
        if request.refusal and self.status is None:
            await self._send_refusal(request.refusal, [])
        await self._finish_response(error)
        await self._flush_messages()
        return self.must_retry

    def _is_usage_chunk_error(self, error: Exception) -> bool:
        """Whether the app failed on `choices[0]` of the usage chunk, after the last content."""
        request, meter = self._request, self._meter
        if self._is_finished or not (self._has_started and meter and meter.state.finish_reasons):
            return False
        attempts = filter(None, (request.host_call, *request.attempts))
        return any(attempt.hides_usage for attempt in attempts) and is_index_error(error)

    async def _release_withheld_500(self) -> None:
        messages, self._withheld_500 = self._withheld_500 or [], []
        for message in messages:
            await self.send_message(message)

    async def _send_refusal(self, refusal: Refused, headers: Headers) -> None:
        self._is_replaced = True
        authorize = self._checks.authorize
        if refusal.details.get("budget") == "total" and authorize and not await authorize():
            refusal = redact_total_amounts(refusal)
        await refuse_request(self._send, self._request, refusal, headers)

    async def _finish_failed_call(self, error: AttemptError) -> None:
        request = self._request
        body = (self._meter.body if self._meter else None) or b""
        seconds, is_from_app = perf_counter() - self._start_time, RELAYED not in self._scope
        failure = HostFailure(self.status, self._headers, body, error, seconds, is_from_app)
        if request.host_call:
            cause = failure.classify_error(request, is_caller_rejected=self._checks.is_rejected)
            if not self._has_sent_body and (cause.status or cause.error_class == NEVER_SENT):
                # The app chose the status, and the exception shows the provider's.
                request.host_call.set_response(None)
            await request.host_call.finish(cause)
        if self._may_retry and failure.should_retry_without_usage(request):
            self.must_retry = True
            request.disable_stream_usage()

    async def _charge_if_unreported(self, status: int, meter: ResponseMeter) -> None:
        """Charge a successful response that belongs to no reported attempt."""
        request, parsed_body = self._request, self._request.info.parsed_body
        records = [each.record for each in request.attempts if not each.route.is_auxiliary_call]
        if records and not all(is_unrelated_response(record, meter) for record in records):
            return
        if not records and request.are_attempts_reported:
            return
        detail = f"the app responded to {self._scope['path']!r} and reported no attempt"
        request.cache.services.counters.record_error("attempt_unreported", detail)
        options = AdmissionOptions(enforce=False, ends_itself=True)
        target = UpstreamTarget(parsed_body.model)
        attempt = await request.admit(target, None, is_host_call=True, options=options)
        attempt.set_response(status, meter)
        await attempt.finish()
