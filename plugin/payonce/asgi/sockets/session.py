"""One WebSocket to a model, from its handshake to its close, in the middleware or the proxy."""

import re
from contextvars import ContextVar

import msgspec
from starlette.datastructures import QueryParams
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from payonce.asgi.auth import AuthResult
from payonce.asgi.base import HANDLED_SCOPE_KEY
from payonce.asgi.responses import refuse_request
from payonce.asgi.sockets.admission import SocketAdmission, SocketDeployment
from payonce.asgi.sockets.duration import DurationTracker
from payonce.asgi.sockets.responses import ResponseTracker
from payonce.budget.refusal import Refused, redact_total_amounts
from payonce.cache.headers import get_session_name
from payonce.formats.sockets import SocketFormat, TimedSession
from payonce.formats.values import Json, as_dict, as_str, decode_request_json, has_too_many_values
from payonce.pipeline.context import current_request
from payonce.pipeline.request import RequestContext
from payonce.runtime.runtime import Runtime
from payonce.tenants.callers import ResolvedCaller

_SWITCHING_PROTOCOLS = 101
_GOING_AWAY = 1001
_POLICY_VIOLATION = 1008
# The first bytes can be a byte order mark, or the null bytes of UTF-16 or UTF-32.
_OBJECT_START = re.compile(rb"[\0\xbb\xbf\xef\xfe\xff]{0,7}\s*{")

current_session: ContextVar["SocketSession | None"] = ContextVar("payonce_socket", default=None)


def get_query_model(scope: Scope) -> str:
    query = QueryParams(scope.get("query_string", b""))
    return query.get("model") or query.get("deployment") or ""


class SocketSession:
    """Messages pass unchanged. A refusal after the handshake is an error event, then a close.

    With `auth_result` None, metering starts when the host calls `attach` with the caller.
    """

    def __init__(
        self,
        runtime: Runtime,
        auth_result: AuthResult | None,
        api_formats: tuple[SocketFormat, ...],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        # The request that the client's latest `response.create` opened.
        self.latest_request: RequestContext | None = None
        self._runtime = runtime
        self._api_formats = api_formats
        self._scope = scope
        self._receive = receive
        self._send = send
        self._model = get_query_model(scope)
        self._admission = SocketAdmission(
            runtime, auth_result, get_session_name(scope.get("headers", ()))
        )
        self._handshake: RequestContext | None = None
        self._trackers: list[ResponseTracker | DurationTracker] = []
        # A host may read the first message to choose a deployment, before it calls `attach`.
        self._first_message: Json | None = None
        self._has_server_event = False
        # Raised by `attach`. It replaces the host's next message, unless a fallback is attached.
        self._attach_refusal: Refused | None = None
        # Set by a refusal. The socket closes once the responses in flight have ended.
        self._close_reason = ""
        self._is_refused = False
        self._has_ended = False

    @property
    def is_metered(self) -> bool:
        return bool(self._trackers) and not self._has_ended

    async def run(self, app: ASGIApp) -> None:
        if self._admission.has_caller:
            self._handshake = self._admission.open_request(self._api_formats[0], self._model, {})
        # Calls that the app reports from inside the socket then belong to its tenant.
        request_token = current_request.set(self._handshake)
        session_token = current_session.set(self)
        try:
            if self._handshake is None or await self._check_handshake(self._handshake):
                self._scope[HANDLED_SCOPE_KEY] = True
                await app(self._scope, self._check_and_receive, self._meter_and_send)
        finally:
            self._has_ended = True
            current_request.reset(request_token)
            current_session.reset(session_token)
            if self._handshake is not None:
                self._handshake.close(403, False)
            for tracker in self._trackers:
                tracker.close()

    async def attach(
        self, caller: ResolvedCaller | None, deployment: SocketDeployment | None
    ) -> None:
        """Set the host's caller and deployment. Raise Refused if a budget refuses them."""
        admission = self._admission
        if self._runtime.settings.host_attempts and self._handshake is not None:
            return
        if deployment and deployment == admission.deployment and not self._attach_refusal:
            # The host passes one call through several hooks.
            return
        admission.deployment = deployment
        admission.host_caller = caller
        if caller is None or self._has_server_event:
            return
        for tracker in self._trackers:
            await tracker.withdraw_queued()
        self._create_trackers()
        self._attach_refusal = None
        request = admission.open_request(self._api_formats[0], self._model, {})
        try:
            await admission.check_budget(request)
            request.close(_SWITCHING_PROTOCOLS, True)
            if self._first_message is not None:
                await self._admit_message(self._first_message)
        except Refused as refusal:
            request.reject_request(refusal)
            self._attach_refusal = refusal
            raise
        finally:
            request.close(None, False)

    async def _check_handshake(self, handshake: RequestContext) -> bool:
        """Deny the handshake and return False if a budget is spent."""

        async def send_denial(message: Message) -> None:
            await self._send({**message, "type": f"websocket.{message['type']}"})

        try:
            await self._admission.check_budget(handshake)
        except Refused as error:
            refusal = self._redact_refusal(error)
            if "websocket.http.response" in (self._scope.get("extensions") or ()):
                await refuse_request(send_denial, handshake, refusal, [])
            else:
                handshake.reject_request(refusal)
                await self._send({"type": "websocket.close", "code": _POLICY_VIOLATION})
            return False
        return True

    async def _check_and_receive(self) -> Message:
        while True:
            message = await self._receive()
            is_data = message["type"] == "websocket.receive"
            is_admitted = not is_data or self._is_refused or await self._check_message(message)
            if self._is_refused:
                return {"type": "websocket.disconnect", "code": _POLICY_VIOLATION}
            if self._has_ended and is_data:
                # It has no reservation, so a task that the app left running must not forward it.
                return {"type": "websocket.disconnect", "code": _GOING_AWAY}
            if is_admitted:
                return message

    async def _check_message(self, message: Message) -> bool:
        """Return whether the app may receive `message`."""
        if not self._trackers and self._first_message is not None:
            return True
        content = _parse_object(_get_payload(message))
        if self._first_message is None:
            self._first_message = content
        try:
            await self._admit_message(content)
        except Refused as refusal:
            await self._send_refusal(refusal, content)
            await self._close_if_idle()
            return False
        return True

    async def _admit_message(self, content: Json) -> None:
        for tracker in self._trackers:
            if request := await tracker.on_client_message(content):
                self.latest_request = request
                if self._admission.host_caller is None:
                    # An attempt that the app reports for this message replaces the reservation.
                    current_request.set(request)

    async def _meter_and_send(self, message: Message) -> None:
        if message["type"] == "websocket.accept":
            self._on_accept()
        elif self._attach_refusal is not None:
            await self._close_with(self._attach_refusal)
        elif self._trackers and message["type"] == "websocket.send":
            await self._meter_event(_get_payload(message))
        if not self._is_refused:
            await self._send(message)
            if message["type"] == "websocket.send":
                await self._close_if_idle()

    async def _meter_event(self, raw: bytes) -> None:
        event = _parse_object(raw)
        if not event:
            return
        self._has_server_event = True
        self._first_message = {}
        try:
            for tracker in self._trackers:
                await tracker.on_server_event(event, raw)
        except Refused as refusal:
            await self._close_with(refusal)

    def _on_accept(self) -> None:
        if self._handshake is not None:
            self._handshake.close(_SWITCHING_PROTOCOLS, True)
            if not (self._runtime.settings.host_attempts or self._trackers):
                self._create_trackers()

    def _create_trackers(self) -> None:
        admission, model = self._admission, self._model
        self._trackers = [
            DurationTracker(admission, api_format, model, self._runtime.clock, self._close_with)
            if isinstance(api_format, TimedSession)
            else ResponseTracker(admission, api_format, model)
            for api_format in self._api_formats
        ]

    def _redact_refusal(self, refusal: Refused) -> Refused:
        is_total = refusal.details.get("budget") == "total"
        if is_total and not self._admission.get_caller().is_accepted:
            return redact_total_amounts(refusal)
        return refusal

    async def _send_refusal(self, refusal: Refused, refused_message: Json) -> None:
        self._close_reason = refusal.code
        refusal = self._redact_refusal(refusal)
        event = self._api_formats[0].build_error_body(
            refusal.status, refusal.code, refusal.message, refusal.details
        )
        event |= {"type": "error", "status": refusal.status}
        if stream_id := as_str(refused_message.get("stream_id")):
            event["stream_id"] = stream_id
        await self._send({"type": "websocket.send", "text": msgspec.json.encode(event).decode()})

    async def _close_if_idle(self) -> None:
        is_closing = self._close_reason and not self._is_refused
        if is_closing and all(tracker.is_idle for tracker in self._trackers):
            self._is_refused = True
            await self._send_close()

    async def _close_with(self, refusal: Refused) -> None:
        if not self._is_refused:
            self._is_refused = True
            await self._send_refusal(refusal, {})
            await self._send_close()

    async def _send_close(self) -> None:
        reason = self._close_reason
        await self._send({"type": "websocket.close", "code": _POLICY_VIOLATION, "reason": reason})


def _get_payload(message: Message) -> bytes:
    payload: str | None = message.get("text")
    if payload is None:
        return bytes(message.get("bytes") or b"")
    return payload.encode(errors="replace")


def _parse_object(raw: bytes) -> Json:
    """Return an empty dict for anything but a JSON object, such as raw audio."""
    if not _OBJECT_START.match(raw):
        # `decode_request_json` would decode all of `raw` as text before it fails.
        return {}
    try:
        return {} if has_too_many_values(raw) else as_dict(decode_request_json(raw)[0])
    except (ValueError, RecursionError):
        return {}
