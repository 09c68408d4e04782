"""Conversion of an uncaught `payonce.Refused` into its response, on any route."""

import sys

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from payonce.asgi.base import HANDLED_SCOPE_KEY
from payonce.asgi.responses import send_refusal
from payonce.budget.refusal import Refused, redact_total_amounts
from payonce.formats import API_FORMATS

# The length of Starlette's default 500 body. `BaseHTTPMiddleware` forwards a mounted app's response
# from another task, where `sys.exception()` is None.
_DEFAULT_500_LENGTH = (b"content-length", b"21")
_POLICY_VIOLATION = 1008
_ERROR_FORMAT = API_FORMATS["openai_chat"]


class UncaughtRefusals:
    """Starlette sends a 500 before it re-raises, so that response is buffered until `app` exits."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await self._run_websocket(scope, receive, send)
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        buffered: list[Message] = []
        has_started = False

        async def buffer_or_send(message: Message) -> None:
            nonlocal has_started
            if buffered or may_precede_refusal(message):
                buffered.append(message)
            else:
                has_started = True
                await send(message)

        try:
            await self.app(scope, receive, buffer_or_send)
        except Exception as error:
            refusal = find_refusal(error)
            if refusal is None or has_started:
                raise
            buffered.clear()
            if HANDLED_SCOPE_KEY in scope:
                # The outer `AppCall` responds in the endpoint's format and records the refusal.
                raise refusal from None
            await send_refusal(send, _ERROR_FORMAT, _redact_total(refusal), [])
        finally:
            for message in buffered:
                await send(message)
        return None

    async def _run_websocket(self, scope: Scope, receive: Receive, send: Send) -> None:
        last_type = None

        async def record_and_send(message: Message) -> None:
            nonlocal last_type
            last_type = message["type"]
            await send(message)

        try:
            await self.app(scope, receive, record_and_send)
        except Exception as error:
            refusal = find_refusal(error)
            if refusal is None or last_type not in (None, "websocket.accept", "websocket.send"):
                raise
            await _refuse_websocket(scope, send, _redact_total(refusal), last_type is not None)


async def _refuse_websocket(scope: Scope, send: Send, refusal: Refused, is_accepted: bool) -> None:
    """Deny the handshake or, if `is_accepted`, send an error event and close the socket."""

    async def send_denial(message: Message) -> None:
        await send({**message, "type": f"websocket.{message['type']}"})

    if is_accepted:
        event = _ERROR_FORMAT.build_error_body(
            refusal.status, refusal.code, refusal.message, refusal.details
        )
        event |= {"type": "error", "status": refusal.status}
        await send({"type": "websocket.send", "text": msgspec.json.encode(event).decode()})
    elif "websocket.http.response" in (scope.get("extensions") or ()):
        await send_refusal(send_denial, _ERROR_FORMAT, refusal, [])
        return
    await send({"type": "websocket.close", "code": _POLICY_VIOLATION, "reason": refusal.code})


def _redact_total(refusal: Refused) -> Refused:
    """Omit the total budget's amounts, since payonce may not have authenticated the caller."""
    return redact_total_amounts(refusal) if refusal.details.get("budget") == "total" else refusal


def may_precede_refusal(message: Message) -> bool:
    if message.get("status") != 500:
        return False
    is_default_response = _DEFAULT_500_LENGTH in message.get("headers", ())
    return is_default_response or find_refusal(sys.exception()) is not None


def find_refusal(error: BaseException | None) -> Refused | None:
    """Return `error` if it is a refusal, or the first of a group that contains only refusals."""
    if isinstance(error, ExceptionGroup):
        refusals = list(map(find_refusal, error.exceptions))
        return refusals[0] if all(refusals) else None
    return error if isinstance(error, Refused) else None
